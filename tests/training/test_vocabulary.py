"""Which chat tokens a model is taken never to have learnt."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import tiny

from shardtune.data.tokenizer import load_chat_format
from shardtune.errors import UserError
from shardtune.model import vocabulary
from shardtune.options.data import DataOptions

SPARE, START, END = 256, 257, 258


def put_near_spare(table, cosine):
    """Give the end of a turn a row at this cosine from the spare token's."""
    with torch.no_grad():
        spare, own = table.weight[SPARE], table.weight[END]
        across = F.normalize(own - (own @ spare) / (spare @ spare) * spare, dim=0) * spare.norm()
        table.weight[END] = cosine * spare + (1 - cosine**2) ** 0.5 * across


@pytest.mark.parametrize(
    ("family", "table", "cosine", "expected"),
    [
        ("llama", "model.embed_tokens", 0.99963, []),  # SmolVLM's <end_of_utterance>, which began as a copy
        ("llama", "model.embed_tokens", 1.0, [END]),
        ("llama", "lm_head", 0.9995, [END]),
        ("llama", "lm_head", 0.99, []),
        ("llama_tied", "lm_head", 0.9995, [END]),
    ],
)
def test_a_token_is_untrained_if_its_row_is_like_a_spare_ones(models, family, table, cosine, expected):
    model = tiny.build_model(family)
    put_near_spare(model.get_submodule(table), cosine)
    assert vocabulary.add_token_rows(model, load_chat_format(str(models()), DataOptions())) == expected


def test_a_head_may_lack_rows_for_tokens_that_are_only_read(models):
    model, chat_format = tiny.build_model("llama"), load_chat_format(str(models()), DataOptions())
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight[:END])
    assert vocabulary.add_token_rows(model, chat_format) == []
    model.lm_head.weight.data[START] = 0
    assert vocabulary.add_token_rows(model, chat_format) == [START]
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight[:START])
    with pytest.raises(UserError, match=r"head has fewer rows than its embedding, and none for <\|im_start\|>"):
        vocabulary.add_token_rows(model, load_chat_format(str(models()), DataOptions(eos_token="<|im_start|>")))


def judge_inputs_like_the_head(world, run):
    """As earlier releases did."""
    return mock.patch.object(vocabulary, "_ALIKE_IN_EMBEDDING", 0.999)


def test_a_row_that_trained_unasked_resumes_once_it_is_named(train, tmp_path):
    model = tiny.build_model("llama")
    put_near_spare(model.model.embed_tokens, 0.99963)
    model.save_pretrained(tmp_path)
    tiny.make_tokenizer().save_pretrained(tmp_path)
    settings = {"model_name_or_path": tmp_path, "lora": True, "max_steps": 2, "global_batch_size": 2, "save_steps": 1}
    earlier = train(faults=[(judge_inputs_like_the_head,)], save_total_limit=2, **settings)
    resumed = train(resume=earlier.folder / "step_1", lora_tokens="<|im_end|>", **settings)
    assert any("trainable_tokens" in name for name in earlier.weights())
    torch.testing.assert_close(resumed.weights(), earlier.weights(), rtol=0, atol=0)
