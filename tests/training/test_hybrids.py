"""Recurrent layers on prefix trees, and folded rows, against each sample run alone."""

import functools
import inspect
import itertools
import re
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from support import faults, plain, tiny

from benchmarks.tiny_configs import build_tiny
from shardtune.data.batching.packing import pack
from shardtune.data.sample import Sample
from shardtune.model import fast_path
from shardtune.model.activations import count_saved_bytes
from shardtune.model.kernels import recurrence
from shardtune.model.kernels.layout import LEAST_HANDED_TOKENS, Layout, follow
from shardtune.model.objective import FastPath
from shardtune.model.token_losses import TokenLosses
from shardtune.options.model import FastPathOptions
from shardtune.world import World

TREE, FOLDED = FastPath("tree", "blocks", "chunked"), FastPath(loss="chunked", folded=True)


def make_samples():
    """States handed on twice, short shared runs, one-token branches, a repeat, a prefix of a row, and two roots."""
    random = np.random.RandomState(0)
    first, second, short, *tails = (random.randint(0, 250, size) for size in (35, 33, 2, 20, 1, 1, 5, 9, 4))
    rows = [
        *([first, second, tail] for tail in tails[:3]),
        *([first, short, tail] for tail in (tails[3], tails[4], tails[4])),
        [first, second[:7]],
        [short, tails[5]],
        [short, tails[0]],
    ]
    return [Sample(row, np.arange(len(row)) > 0) for row in (np.concatenate(row, dtype=np.int32) for row in rows)]


def differentiate(model, losses):
    model.zero_grad()
    (losses @ torch.linspace(0.5, 1.5, len(losses))).backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    return gradients | {"losses": losses.detach() / losses.numel()}


def assert_exact(model, path):
    samples, losses = make_samples(), []
    for ids in (torch.from_numpy(sample.input_ids).long() for sample in samples):
        logits = model(input_ids=ids[None], use_cache=False).logits[0]
        losses.append(F.cross_entropy(logits[:-1], ids[1:], reduction="none"))
    expected = differentiate(model, torch.cat(losses))
    objective = TokenLosses(model, None, torch.float32, World()).train()
    objective.take_path(path)
    plain.assert_close(differentiate(model, objective(pack(samples, path.batching))), expected)


@pytest.mark.parametrize(
    ("family", "path"),
    [
        *[(family, TREE) for family in ("qwen3_next", "nemotron_h", "lfm2", "stablelm")],
        ("falcon_h1", FastPath("packed", "blocks", "chunked")),
        *[(family, FOLDED) for family in ("qwen4_exp_text", "dots3_note_text", "llama4_text")],
    ],
)
def test_losses_and_gradients_are_those_of_each_sample_alone(family, path):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers is older than the family")
    assert_exact(build_tiny(family), path)


def test_folded_rows_give_their_mlps_and_scans_each_token_once():
    model, samples, shapes = build_tiny("qwen3_5_text"), make_samples(), []
    objective = TokenLosses(model, None, torch.float32, World())
    objective.take_path(FOLDED)
    layers = model.model.layers
    for module in (layers[0].linear_attn.out_proj, layers[0].mlp.up_proj, layers[3].self_attn.q_proj):
        module.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape[:2]))
    objective(pack(samples, "padded"))
    assert shapes == [pack(samples, "tree").input_ids.shape] * 3


def test_a_long_prefix_is_scanned_once_and_a_short_one_by_each_branch():
    layout = Layout(pack(make_samples(), "tree").tree, torch.device("cpu"))
    levels = [sorted(len(run.tokens) for run in call) for call in layout.plan_scans(is_ragged=True).calls]
    assert LEAST_HANDED_TOKENS <= 33 and levels == [[6, 22, 35], [7, 11, 33], [1, 1, 20]]


def test_flash_linear_attention_gets_each_level_in_one_call():
    """A stand-in with its contract: runs end to end in one row, and an fp32 state for each."""
    model, calls = build_tiny("qwen3_5_text"), []
    file = sys.modules[type(model).__module__]
    scan = file.torch_chunk_gated_delta_rule

    def kernel(q, k, v, g, beta, initial_state=None, output_final_state=False, cu_seqlens=None, **others):
        settings = {"use_qk_l2norm_in_kernel": others["use_qk_l2norm_in_kernel"], "output_final_state": True}
        if cu_seqlens is None:
            return scan(q, k, v, g, beta, **settings)
        calls.append((cu_seqlens, others["cu_seqlens_cpu"]))
        assert len(q) == 1 and cu_seqlens.dtype == torch.long and cu_seqlens[-1] == q.size(1)
        states = [None] * (len(cu_seqlens) - 1) if initial_state is None else initial_state.split(1)
        with follow(None):
            results = [
                scan(*(values[:, start:end] for values in (q, k, v, g, beta)), initial_state=state, **settings)
                for (start, end), state in zip(itertools.pairwise(cu_seqlens), states, strict=True)
            ]
        outputs, last_states = zip(*results, strict=True)
        return torch.cat(outputs, dim=1), torch.cat(last_states) if output_final_state else None

    with mock.patch.object(file, "torch_chunk_gated_delta_rule", kernel), mock.patch.object(recurrence, "has_fla"):
        assert_exact(model, TREE)
    assert [len(starts) - 1 for starts, _ in calls[:3]] == [3, 3, 3]
    assert len(calls) >= 9 and len({id(starts) for call in calls for starts in call}) == 6  # its cache goes by identity


def test_a_flash_linear_attention_that_raises_is_turned_off_with_its_cure(capsys):
    model = build_tiny("qwen3_5_text")
    file = sys.modules[type(model).__module__]
    torch_form = inspect.unwrap(file.torch_chunk_gated_delta_rule)

    def refuse(_):
        raise RuntimeError("Please upgrade Triton to >= 3.7.1")

    @functools.wraps(torch_form)  # as transformers wraps the installed kernel
    def kernel(*args, **kwargs):
        output, state = torch_form(*args, **kwargs)
        if output.requires_grad:
            output.register_hook(refuse)
        return output, state

    objective = TokenLosses(model, None, torch.float32, World())
    with (
        mock.patch.object(file, "torch_chunk_gated_delta_rule", kernel),
        mock.patch.object(recurrence, "has_fla", return_value=True),
        mock.patch.object(fast_path, "has_fla", return_value=True),
    ):
        assert fast_path.choose_fast_path(objective, FastPathOptions(), 256, World()).batching == "tree"
    assert re.search("Turned off flash-linear-attention.*upgrade Triton to >= 3.7.1", capsys.readouterr().err)


def test_the_kernel_for_a_whole_mamba_layer_is_passed_over():
    """It only runs in training mode, where the self-check cannot see it."""
    model = build_tiny("bamba")
    whole = mock.Mock(side_effect=AssertionError, spec=[])
    with mock.patch.object(sys.modules[type(model).__module__], "mamba2_split_conv1d_scan_combined", whole):
        assert_exact(model, TREE)


def test_a_run_on_trees_evaluates_as_one_on_padded_rows_which_resumes_on_them(train, models, data):
    settings = {"model_name_or_path": models("hybrid"), "eval_dataset": data / "val.jsonl", "max_steps": 2}
    settings |= {"global_batch_size": 3, "save_steps": 1, "save_total_limit": 2, "micro_batch_tokens": 256}
    padded, tree = train(faults=[(faults.break_scans, "leak")], **settings), train(**settings)
    resumed = train(resume=padded.folder / "step_1", **settings)
    assert (tree.path["batching"], padded.path["batching"], resumed.path) == ("tree", "padded", padded.path)
    for run in (tree, resumed):
        assert run.metrics[-1]["eval_val_loss"] == pytest.approx(padded.metrics[-1]["eval_val_loss"], rel=1e-5)


@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h"])
def test_the_memory_count_is_near_what_a_recurrent_module_saves(family):
    if family == "nemotron_h" and transformers.__version__.startswith("5.17."):
        pytest.xfail("its Mamba-2 saves a fifth less than is counted")
    config, storages = transformers.AutoConfig.for_model(family), {}

    def note(tensor):
        if not isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter):
            storages[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
        return tensor

    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        module = recurrence.Mixers(model, config).scanning[0]
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            module(torch.empty(1, 512, config.hidden_size, dtype=torch.bfloat16, requires_grad=True))
    counted, _ = count_saved_bytes(module, config, config.hidden_size, torch.bfloat16, "cpu", False, fused_mlps=[])
    assert counted == pytest.approx(sum(storage.nbytes() for storage in storages.values()) / 512, rel=0.15)


@pytest.mark.parametrize(("family", "batching"), [("moshi", "tree"), ("jamba", "padded")])
def test_odd_families_share_prefixes(train, tmp_path, family, batching):
    """Moshi's embedding has a row more than its head. Jamba's scan takes no first state."""
    build_tiny(family).save_pretrained(tmp_path)
    tiny.make_tokenizer().save_pretrained(tmp_path)
    run = train(model_name_or_path=tmp_path, max_steps=1, global_batch_size=2, micro_batch_tokens=128, save_steps=0)
    assert (run.path["batching"], run.path["folded"]) == (batching, batching == "padded")
