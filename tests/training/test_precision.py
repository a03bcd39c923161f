"""The loss, the number types, the optimizer and the schedule."""

import json
import math
import shutil
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
from support import faults, plain, tiny
from support.runs import read_weights

import sft
from shardtune.options.parse import parse_options, spell_options
from shardtune.options.schedule import follows_metric
from shardtune.options.training import TrainingOptions
from shardtune.run.checkpoints.optimizers import TrainingTensors
from shardtune.world import World

ROWS = tiny.make_rows(10)


def test_steps_equal_a_plain_loop(train, models, tmp_path):
    """Clipping, AdamW, weight decay and the schedule, over several steps."""
    run = train(
        2,
        global_batch_size=10,
        num_train_epochs=4,
        weight_decay=0.3,
        max_grad_norm=0.5,
        learning_rate=1e-3,
        lr_scheduler_type="cosine",
        warmup_steps=2,
        micro_batch_tokens=200,
        faults=[(faults.note_types,)],
    )
    model, tokenizer = plain.load(models()), tiny.make_tokenizer()
    groups = [
        {"params": [w for w in model.parameters() if w.ndim == ndim], "weight_decay": 0.3 * (ndim - 1)}
        for ndim in (1, 2)
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-3)
    schedule = transformers.get_scheduler("cosine", optimizer, 2, 4)
    for row in run.metrics:
        loss = plain.compute_loss(model, tokenizer, ROWS)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        assert norm > 0.5
        expected = (loss.item(), norm.item(), schedule.get_last_lr()[0])
        assert (row["loss"], row["total_grad_norm"], row["learning_rate"]) == pytest.approx(expected, rel=1e-4)
        optimizer.step(), schedule.step(), optimizer.zero_grad()
    plain.assert_close(run.weights(), model.state_dict())
    assert sorted(run.notes["groups"]) == [(0.0, 5), (0.3, 16)]


def test_no_empty_optimizer_group(train):
    assert train(lora=True, weight_decay=0.1, max_steps=1, faults=[(faults.note_types,)]).notes["groups"] == [(0.1, 28)]


def test_a_short_last_step_is_a_mean_over_its_own_labels(train, models):
    run = train(2, global_batch_size=9, learning_rate=0, record_gradients=True)
    assert sum(run.column("tokens")) == sum(len(plain.encode(tiny.make_tokenizer(), row)[0]) for row in ROWS)
    alone = [plain.compute_gradients(models(), tiny.make_tokenizer(), [row]) for row in ROWS]
    loss, gradients = min(alone, key=lambda pair: abs(pair[0] - run.metrics[1]["loss"]))
    assert run.metrics[1]["loss"] == pytest.approx(loss, rel=1e-5)
    plain.assert_close(run.gradients[1], gradients)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bf16", 0.1), ("fp16", 0.02)])
@pytest.mark.parametrize("family", ["llama_tied", "gemma2"])
def test_16_bit_compute(train, models, family, dtype, tolerance):
    run = train(
        2,
        model_name_or_path=models(family),
        dtype=dtype,
        global_batch_size=10,
        micro_batch_tokens=200,
        record_gradients=True,
        faults=[(faults.note_types,)],
    )
    loss, gradients = plain.compute_gradients(models(family), tiny.make_tokenizer(), ROWS)
    assert run.metrics[0]["loss"] == pytest.approx(loss, rel=tolerance / 20)
    plain.assert_close(run.gradients[0], gradients, tolerance)
    assert run.path["batching"] == "tree" and run.path["loss"] == "chunked"
    assert run.notes["trained"] == run.notes["rotary"] == {torch.float32}


def test_a_frozen_base_is_16_bits(train):
    run = train(2, lora=True, dtype="bf16", max_steps=2, faults=[(faults.note_types,)])
    assert (run.notes["frozen"], run.notes["trained"]) == ({torch.bfloat16}, {torch.float32})


def test_norms_of_a_bf16_checkpoint_move_at_a_small_rate(train, models):
    source = models("llama", torch.bfloat16)
    run = train(
        model_name_or_path=source, dtype="bf16", learning_rate=1e-5, save_dtype="fp32", faults=[(faults.note_types,)]
    )
    assert (run.weights()["model.norm.weight"] != read_weights(source)["model.norm.weight"].float()).all()
    assert run.notes["trained"] == run.notes["rotary"] == {torch.float32}


def test_a_bf16_checkpoint_computes_in_fp32_as_if_loaded_so(train, models):
    """Gemma's embedding scale is a buffer, and sqrt(32) is not a bf16 number."""
    source = models("gemma2", torch.bfloat16)
    run = train(model_name_or_path=source, global_batch_size=10, record_gradients=True)
    plain.assert_close(run.gradients[0], plain.compute_gradients(source, tiny.make_tokenizer(), ROWS)[1])


def test_an_fp16_overflow_on_one_rank_is_skipped_by_all(train):
    settings = {"fp16": True, "global_batch_size": 10, "num_train_epochs": 3, "save_steps": 1, "save_total_limit": 3}
    run = train(2, faults=[(faults.poison_gradient, [2], 1)], **settings)
    assert run.column("loss_scale") == [65536, 65536, 32768]
    assert run.metrics[1]["total_grad_norm"] is None
    plain.assert_close(run.weights("step_2"), run.weights("step_1"), tolerance=0)
    resumed = train(2, resume=run.folder / "step_2", **settings)
    assert resumed.column("loss_scale") == [65536, 65536, 32768]
    plain.assert_close(resumed.weights(), run.weights(), tolerance=0)


def test_the_balancing_loss_is_the_models_own(train, models, tmp_path):
    source = models("moe", router_aux_loss_coef=0.5)
    run = train(2, model_name_or_path=source, train_dataset=tiny.write_rows(tmp_path / "one.jsonl", ROWS[3:4]),
                activation_checkpointing="on", record_gradients=True)  # the second rank runs only a filler  # fmt: skip
    model, (ids, labels) = plain.load(source), plain.encode(tiny.make_tokenizer(), ROWS[3])
    output = model(input_ids=torch.tensor([ids]), labels=torch.tensor([labels]), output_router_logits=True)
    output.loss.backward()
    assert run.metrics[0]["balancing_loss"] == pytest.approx(output.aux_loss.item(), rel=1e-5)
    assert run.metrics[0]["loss"] == pytest.approx((output.loss - 0.5 * output.aux_loss).item(), rel=1e-5)
    plain.assert_close(run.gradients[0], {name: weight.grad for name, weight in model.named_parameters()})


def test_the_balancing_loss_does_not_grow_with_accumulation(train, models):
    settings = {"model_name_or_path": models("moe", router_aux_loss_coef=0.5), "global_batch_size": 10}
    whole = train(batching="packed", micro_batch_tokens=4096, **settings).metrics[0]["balancing_loss"]
    padded = train(batching="padded", micro_batch_tokens=4096, **settings).metrics[0]["balancing_loss"]
    split = train(2, batching="packed", micro_batch_tokens=1, **settings).metrics[0]["balancing_loss"]
    assert whole > 1 and (padded, split) == pytest.approx((whole, whole), rel=0.05)


def test_ranks_that_use_different_experts_do_not_hang(train, tmp_path):
    from support import looped_experts

    torch.manual_seed(0)
    model = looped_experts.LoopedForCausalLM(looped_experts.LoopedConfig(**tiny.SIZES, initializer_range=0.2))
    model.config.auto_map = {"AutoConfig": "looped.LoopedConfig", "AutoModelForCausalLM": "looped.LoopedForCausalLM"}
    model.save_pretrained(tmp_path)
    tiny.make_tokenizer().save_pretrained(tmp_path)
    shutil.copy(looped_experts.__file__, tmp_path / "looped.py")
    train(model_name_or_path=tmp_path, fails="--trust_remote_code")
    run = train(
        2,
        model_name_or_path=tmp_path,
        trust_remote_code=True,
        global_batch_size=10,
        micro_batch_tokens=1,
        reshard="on",
        record_gradients=True,
    )
    plain.compute_loss(model, tiny.make_tokenizer(), ROWS).backward()
    expected = {name: torch.zeros_like(w) if w.grad is None else w.grad for name, w in model.named_parameters()}
    plain.assert_close(run.gradients[0], expected)
    assert (run.folder / "final/looped.py").exists()


@pytest.mark.parametrize("settings", [{}, {"per_device_eval_batch_size": 1, "batching": "padded"}])
def test_each_eval_row_counts_once(train, models, tmp_path, settings):
    three, one = tiny.write_rows(tmp_path / "a/val.jsonl", ROWS[1:4]), tiny.write_rows(tmp_path / "one.jsonl", ROWS[:1])
    run = train(2, eval_dataset=f"{three},{one}", max_steps=1, **settings)
    model = plain.load(run.folder / "final")
    for name, rows in (("val", ROWS[1:4]), ("one", ROWS[:1])):
        expected = plain.compute_loss(model, tiny.make_tokenizer(), rows).item()
        assert run.metrics[0][f"eval_{name}_loss"] == pytest.approx(expected, rel=1e-5)


def test_max_steps_ends_the_run_and_the_schedule(train, data):
    run = train(
        global_batch_size=4,
        num_train_epochs=9,
        max_steps=7,
        lr_scheduler_type="linear",
        logging_steps=3,
        eval_dataset=data / "val.jsonl",
        eval_steps=5,
        save_steps=5,
    )
    assert run.column("step") == [3, 5, 6, 7]
    assert run.column("learning_rate") == pytest.approx([1e-2 * (8 - step) / 7 for step in (3, 5, 6, 7)])
    assert [row["step"] for row in run.metrics if "eval_val_loss" in row] == [5, 7]
    assert sorted(path.name for path in run.folder.glob("step_*")) == ["step_5", "step_7"]


def test_epochs_end_the_run_first_and_may_be_fractions(train):
    run = train(
        2,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        num_train_epochs=1.5,
        max_steps=99,
        warmup_steps=None,
        warmup_ratio=0.4,
    )
    assert run.config["choices"]["global_batch_size"] == 4
    assert run.column("learning_rate") == pytest.approx([0, 5e-3, 1e-2, 1e-2, 1e-2])


@pytest.mark.parametrize("name", [kind.value for kind in transformers.SchedulerType])
@pytest.mark.parametrize("num_steps", [2, 40])
def test_every_schedule_of_transformers_scales_each_groups_rate_and_resumes(name, num_steps):
    settings = {"model_name_or_path": "m", "train_dataset": "d", "lr_scheduler_type": name, "warmup_steps": 2}
    options = parse_options(TrainingOptions, spell_options(settings))

    def build():
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD([{"params": [model.weight]}, {"params": [model.bias], "lr": 0.04}], lr=0.01)
        scheduler = sft.build_scheduler(optimizer, options, num_steps)
        return optimizer, scheduler, TrainingTensors(model, model, [optimizer], [scheduler], None, World())

    (optimizer, scheduler, tensors), rates = build(), []
    for step in range(1, num_steps + 1):
        rates.append([group["lr"] for group in optimizer.param_groups])
        optimizer.step()
        scheduler.step(*[float(step)] * follows_metric(scheduler))
        tensors.collect(state := SimpleNamespace(step=step, choices={"memory": {"shard_size": 1}}, stored_version=3))
        state = SimpleNamespace(**json.loads(json.dumps(vars(state))))
        resumed, _, loaded = build()
        with warnings.catch_warnings(action="ignore"):
            loaded.load(mock.Mock(state=state))
        assert resumed.state_dict() == optimizer.state_dict()
    first, second = zip(*rates, strict=True)
    assert all(math.isfinite(rate) and rate >= 0 for rate in first)
    if num_steps == 40:
        assert (max(first), max(second)) == pytest.approx((0.01, 0.04), rel=0.1)
        assert (first[-1] < max(first)) == (not name.startswith("constant"))


def test_label_options_reach_training_only(train, data):
    usual, thinned, unmasked = (
        train(global_batch_size=10, learning_rate=0, eval_dataset=data / "train.jsonl", **settings).metrics[0]
        for settings in ({}, {"mask_mode": 1}, {"no_mask": True})
    )
    assert usual["loss"] == pytest.approx(usual["eval_train_loss"]) == thinned["eval_train_loss"]
    assert len({round(row["loss"], 4) for row in (usual, thinned, unmasked)}) == 3


def test_shared_labels_count_once_for_each_sample(train, models, tmp_path):
    """Plain text that begins alike shares labelled positions too. The head also runs in several chunks here."""
    rows = [{"txt": "the same start, " + end} for end in ("one", "other", "one")]
    run = train(
        train_dataset=tiny.write_rows(tmp_path / "t.jsonl", rows),
        model_name_or_path=models("head_bias"),
        record_gradients=True,
        faults=[(faults.shrink_loss_chunks,)],
    )
    plain.assert_close(run.gradients[0], plain.compute_gradients(models("head_bias"), tiny.make_tokenizer(), rows)[1])
    assert (run.metrics[0]["tokens"], run.metrics[0]["computed_tokens"]) == (62, 25)


def test_a_frozen_weight_that_the_model_keeps_in_fp32_is_not_rounded(train, models):
    source = models("wide_router")
    run = train(2, model_name_or_path=source, dtype="bf16", max_steps=1)
    biases = {name: value for name, value in read_weights(source).items() if "e_score_correction_bias" in name}
    plain.assert_close({name: run.weights()[name] for name in biases}, biases, tolerance=0)
