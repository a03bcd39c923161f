"""What makes a step cheap, what `auto` chooses, and the low-bit paths. Nothing here is timed."""

import collections
import json
import sys

import psutil
import pytest
import torch
from support import faults, plain, tiny, watchers
from support.commands import finish, fork_python

from shardtune.model.kernels import matmul
from shardtune.model.kernels.recompute import recompute

SPLIT = {"global_batch_size": 10, "num_train_epochs": 2, "micro_batch_tokens": 1, "save_steps": 0}


@pytest.mark.parametrize("lora", [False, True])
def test_collectives_and_waits_in_a_step(train, lora):
    """Two layers and the root are three groups. Under LoRA the root has nothing to train.

    Without resharding, a small adapter is one group.
    """
    once, each = (
        train(2, lora=lora, reshard=reshard, faults=[(watchers.count_second_step,)], **SPLIT).notes["counts"]
        for reshard in ("off", "on")
    )
    count, trained = once.pop("micro_batches"), 2 if lora else 3
    assert count > 2
    # The all-reduces carry the losses, the gradient's norm and, between hosts, the wish to stop or save.
    groups = 1 if lora else 3
    assert once == {"all_gather": groups, "reduce_scatter": groups, "all_reduce": 3, "waits": 1, "host_reads": 1}
    assert (each["all_gather"], each["reduce_scatter"], each["waits"]) == (5 * count, trained * count, 1)


def test_the_head_runs_on_labels_only_and_a_frozen_one_just_once(train):
    full, frozen = (
        train(lora=lora, batching="packed", faults=[(watchers.count_head_products,)], **SPLIT).notes["rows"]
        for lora in (False, True)
    )
    encoded = (plain.encode(tiny.make_tokenizer(), row)[1] for row in tiny.make_rows(10))
    num_labels = sum(label != -100 for labels in encoded for label in labels[1:])
    assert (frozen, full) == (2 * num_labels, 4 * num_labels)  # logits and a gradient; or logits twice, and two


def test_context_parallelism_cuts_a_ranks_activations(train, tmp_path):
    rows = tiny.write_rows(tmp_path / "long.jsonl", [{"txt": "abcdefg " * 250}])
    settings = {
        "train_dataset": rows,
        "max_length": 2048,
        "save_steps": 0,
        "batching": "packed",
        "faults": [(watchers.count_saved_bytes,)],
    }
    assert train(2, cp_size=2, **settings).notes["bytes"] <= 0.6 * train(2, **settings).notes["bytes"]


def test_recomputing_saves_memory_by_count_or_by_layer_type(train, models):
    settings = {
        "model_name_or_path": models("hybrid"),
        "max_steps": 1,
        "save_steps": 0,
        "faults": [(watchers.count_saved_bytes,)],
    }
    none, full, linear, every = (
        train(activation_checkpointing=choice, **settings).notes["bytes"]
        for choice in ("off", "full_attention", "linear_attention", "on")
    )
    assert none > full > linear > every
    train(activation_checkpointing="linear", fails="linear_attention", **settings)
    train(activation_checkpointing=3, fails="more than the model's 2 layers")


def test_a_recomputed_pass_that_fails_does_not_spoil_the_next():
    weight = torch.ones(2, requires_grad=True)
    with pytest.raises(IndexError) as kept:
        recompute(lambda inputs: inputs.square()[5], weight)
    (3 * weight).square().sum().backward()
    assert weight.grad.tolist() == [18, 18] and kept.value.__traceback__


def test_compiled_layers_serve_every_shape_and_layer(train, models):
    settings = {
        "global_batch_size": 3,
        "num_train_epochs": 2,
        "lora": True,
        "lora_target_modules": "up_proj",
        "activation_checkpointing": 1,
        "save_steps": 0,
    }
    run = train(compile=True, faults=[(watchers.count_graphs,)], **settings)
    assert len(set(run.column("computed_tokens"))) > 4
    assert run.notes["graphs"][1] > 0 and len(set(run.notes["graphs"][1:])) == 1, "nothing compiles after step 1"
    deeper = train(
        compile=True, model_name_or_path=models(num_hidden_layers=4), faults=[(watchers.count_graphs,)], **settings
    )
    assert set(deeper.notes["graphs"]) == {run.notes["graphs"][-1]}
    assert run.column("loss") == pytest.approx(train(**settings).column("loss"), rel=1e-4)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("lora", [False, True])
def test_onednn_gives_the_same_step_on_any_processor(train, models, lora):
    settings = {
        "model_name_or_path": models("qwen2"),
        "lora": lora,
        "max_steps": 1,
        "save_steps": 0,
        "record_gradients": True,
    }
    with_it, without = (train(faults=[(watchers.use_onednn, on)], **settings) for on in (True, False))
    assert with_it.path["fused_linears"]
    plain.assert_close(with_it.gradients[0], without.gradients[0])
    assert not matmul.prefers_onednn(torch.device("cuda"), torch.float32)


def test_siblings_share_one_down_projection(train):
    run = train(
        lora=True, lora_init="standard", lora_r=5, max_steps=1, save_steps=0, faults=[(watchers.note_products,)]
    )
    ranks = [width for inner, width in run.notes["products"] if inner == tiny.SIZES["hidden_size"]]
    assert (ranks.count(15), ranks.count(10)) == (2, 2), "in each layer, one for q, k and v, and one for gate and up"


def test_fused_lora_equals_pefts_with_dropout(train):
    settings = {"lora": True, "lora_dropout": 0.3, "max_steps": 1, "save_steps": 0, "record_gradients": True}
    fused, pefts = train(**settings), train(faults=[(watchers.leave_linears_unfused,)], **settings)
    assert (fused.path["fused_linears"], pefts.path["fused_linears"]) == (True, False)
    plain.assert_close(fused.gradients[0], pefts.gradients[0])
    assert fused.column("total_grad_norm") != train(**settings | {"lora_dropout": 0}).column("total_grad_norm")


def test_the_estimate_is_near_pytorchs_tracker(tmp_path):
    """8B's widths with fewer layers, on 8 fake ranks. benchmarks/memory_check.py has the whole sizes."""
    (script := tmp_path / "track.py").write_text(
        "from benchmarks.memory_check import *\n"
        "for settings in (LARGE | RECOMPUTED, LARGE | LORA):\n"
        "    estimate, tracked, _ = run_apart(track_peak, LLAMA_8B | {'num_hidden_layers': 4}, 8, settings)\n"
        "    print(estimate / tracked)"
    )
    status, output = finish(fork_python(script))
    assert status == 0 and list(map(float, output.split()[-2:])) == pytest.approx([1, 1], abs=0.15), output


LOW_BIT = {"global_batch_size": 5, "num_train_epochs": 2, "save_steps": 2, "learning_rate": 3e-3,
           "faults": [(faults.save_only_at, 2)]}  # fmt: skip


@pytest.mark.parametrize("settings", [{}, {"cpu_offload": "on", "lora": True, "lora_r": 1}])
def test_8_bit_adam_follows_adamw_and_resumes(train, settings):
    settings = LOW_BIT | settings | {"optim": "adamw_8bit", "weight_decay": 0.1}
    run, exact = train(2, **settings), train(2, **settings | {"optim": "adamw", "save_steps": 0})
    assert run.column("loss") == pytest.approx(exact.column("loss"), rel=5e-3) and run.column("loss") != exact.column(
        "loss"
    )
    plain.assert_close(train(2, resume=run.folder / "step_2", **settings).weights(), run.weights(), tolerance=0)
    resumed, start = train(3, resume=run.folder / "step_2", **settings), run.weights("step_2")
    found, expected = (
        torch.cat([(each.weights()[key] - start[key]).flatten() for key in start]) for each in (resumed, run)
    )
    plain.assert_close({"change": found}, {"change": expected}, tolerance=0.05)  # its blocks are rounded again


@pytest.mark.parametrize("reshard", ["on", "off"])
def test_qlora_equals_lora_on_the_rounded_base_and_resumes(train, data, reshard):
    settings = LOW_BIT | {
        "lora": True,
        "load_in_4bit": True,
        "save_merged": True,
        "reshard": reshard,
        "lora_init": "standard",
    }
    if reshard == "on" and torch.__version__ < "2.12":
        train(fails="only in torch 2.12 or newer", **settings)
        return
    rounded = train(dry_run=True, **settings).folder / "merged"
    settings |= {"eval_dataset": data / "val.jsonl", "record_gradients": True}
    run = train(2, **settings)
    dense = train(
        2, **settings | {"model_name_or_path": rounded, "load_in_4bit": False, "lora_init": "standard", "save_steps": 0}
    )
    plain.assert_close(run.gradients[1], dense.gradients[1])
    assert len(plain.load(rounded).model.layers[0].mlp.up_proj.weight.flatten()[:64].unique()) <= 16
    loss = plain.compute_loss(plain.load(run.folder / "merged"), tiny.make_tokenizer(), tiny.make_rows(3, seed=1))
    assert loss.item() == pytest.approx(run.metrics[-1]["eval_val_loss"], rel=1e-5)
    plain.assert_close(train(2, resume=run.folder / "step_2", **settings).weights(), run.weights(), tolerance=0)


def test_timed_steps_a_trace_and_threads(train):
    run = train(2, timed_steps=2, profile_step=5, cpu_threads=2, numa_affinity=sys.platform == "linux")
    assert "2 steps: " in run.output and "tokens/s" in run.output and not (run.folder / "final").exists()
    assert all(row["utilisation"] > 0 for row in run.metrics) and run.config["hardware"]["cpu_threads"] == 2
    events = collections.Counter(
        event["name"] for event in json.loads((run.folder / "trace.json").read_text())["traceEvents"]
    )
    assert events["Optimizer.step#AdamW.step"] == 1


def test_a_rank_is_not_left_on_torchruns_single_thread(train):
    assert train(cpu_threads=None, max_steps=1).config["hardware"]["cpu_threads"] == len(
        psutil.Process().cpu_affinity()
    )


@pytest.mark.parametrize("settings", [{}, {"lora": True, "sample_format": "fourfourml"}])
def test_nothing_keeps_whole_weights_alive_after_sharding(train, settings):
    assert (
        train(2, reshard="on", max_steps=1, save_steps=0, faults=[(watchers.note_whole_weights,)], **settings).notes[
            "alive"
        ]
        == 0
    )
