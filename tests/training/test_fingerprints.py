"""Any changed weight is noticed, by any number of ranks."""

from unittest import mock

import pytest
import torch
import transformers
from support.copies import copy_with_a_change

from shardtune.model import files as fingerprint
from shardtune.model.parts import fingerprint_weights, sample_weights


def read_share(world, paths):
    model = transformers.AutoModelForCausalLM.from_pretrained(paths[world.rank])
    with mock.patch.object(fingerprint, "hash_values", side_effect=fingerprint.hash_values) as spy:
        return fingerprint_weights(model), sum(call.args[0].nbytes for call in spy.call_args_list)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_the_last_value_of_every_stored_tensor_counts(models, dtype, monkeypatch):
    monkeypatch.setattr(fingerprint, "_PIECE_VALUES", 1000)
    model = transformers.AutoModelForCausalLM.from_pretrained(models(), dtype=dtype)
    model.register_buffer("router_bias", torch.zeros(3))
    seen = [fingerprint_weights(model)]
    assert fingerprint_weights(model) == seen[0]
    for tensor in model.state_dict().values():
        tensor.view(-1)[-1] += 1
        seen.append(fingerprint_weights(model))
    assert len(set(seen)) == len(seen)


def test_ranks_share_the_reading_of_one_copy_and_not_of_two(ranks, models, tmp_path):
    ((alone, num_bytes),) = ranks[1].call(read_share, [models()])
    hashes, shares = zip(*ranks[2].call(read_share, [models(), models()]), strict=True)
    assert hashes == (alone, alone) and sum(shares) == num_bytes and max(shares) < 0.6 * num_bytes
    first, second = ranks[2].call(read_share, [models(), copy_with_a_change(models(), tmp_path / "other")])
    assert first[0] == alone != second[0]


def test_joined_samples_fit_their_fingerprints(models):
    first, second = (transformers.AutoModelForCausalLM.from_pretrained(models(name)) for name in ("llama", "qwen3"))
    joined = fingerprint_weights(first) + fingerprint_weights(second)
    assert fingerprint.fits(sample_weights(first) + sample_weights(second), joined)
    assert not fingerprint.fits(sample_weights(first) + sample_weights(first), joined)


def test_a_resume_refuses_a_fine_tune_of_the_embedding(train, models, tmp_path):
    checkpoint, other = train(max_steps=1).folder / "step_1", copy_with_a_change(models(), tmp_path / "other")
    train(max_steps=1, resume=checkpoint, model_name_or_path=other, fails="the model changed")
    train(2, per_rank={1: {"model_name_or_path": other}}, fails="differs from rank 0 in the model")
