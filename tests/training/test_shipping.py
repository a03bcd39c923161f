"""What a run reports is true of the 16-bit files that it ships, and those keep what it learnt."""

import contextlib
import json
import re
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from support import groups, pairs, plain, tiny
from support.runs import read_weights

import infer
from shardtune.inference.load import load_trained
from shardtune.inference.options import ServingOptions
from shardtune.model.rounding import dither, round_stochastically
from shardtune.options.model import read_adapter_record

HALVES = [torch.bfloat16, torch.float16]
SMALL_STEPS = {"learning_rate": 2e-5, "global_batch_size": 10, "num_train_epochs": 2, "save_steps": 0}
WIDE = {"hidden_size": 128, "intermediate_size": 256}  # the rounding's noise averages out over many weights


def measure(folder, rows):
    with torch.no_grad():
        return plain.compute_loss(plain.load(folder), tiny.make_tokenizer(), rows).item()


def make_weights(dtype):
    weights = torch.randn(1_200_000, generator=torch.Generator().manual_seed(0))
    return torch.cat([weights, torch.tensor([0, -0.0, 1, -2, 1e-7, torch.finfo(dtype).max])]).to(dtype)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("share", [0.002, -0.002, 0.3])
def test_both_roundings_keep_the_mean_of_an_update_that_the_nearest_value_loses(dtype, share):
    base = make_weights(dtype)[:-6]
    update = share * torch.finfo(dtype).eps / 2 * base.float()
    assert torch.equal((base + update).to(dtype)[base.abs() > 1e-3], base[base.abs() > 1e-3])
    dither(dithered := base.float(), dtype, "w")
    for rounded in (round_stochastically(base + update, dtype, "w"), (dithered + update).to(dtype)):
        kept = ((rounded.float() - base.float()) / base.float())[base != 0].mean() / (update / base)[base != 0].mean()
        assert kept == pytest.approx(1, abs=0.06)  # 1,700 values move by the smallest share


@pytest.mark.parametrize("dtype", HALVES)
def test_untouched_values_stay_bit_for_bit_and_a_shard_rounds_as_the_whole_does(dtype):
    base = make_weights(dtype)
    assert torch.equal(round_stochastically(base.float(), dtype, "w").view(torch.int16), base.view(torch.int16))
    dither(dithered := base.float(), dtype, "w")
    assert torch.equal(dithered.to(dtype), base) and not torch.equal(dithered, base.float())
    whole = round_stochastically(dithered[:-1], dtype, "w")
    assert torch.equal(round_stochastically(dithered[777:-1], dtype, "w", offset=777), whole[777:])
    assert not torch.equal(round_stochastically(dithered[:-1], dtype, "another"), whole)
    dither(dithered, dtype, "w", sign=-1)
    assert torch.equal(dithered, base.float())


@pytest.fixture(scope="module")
def settings(models, data):
    source = models("llama", torch.bfloat16, **WIDE)
    return SMALL_STEPS | {"model_name_or_path": source, "eval_dataset": data / "train.jsonl"}


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_whole_export_keeps_the_gain_and_has_the_reported_loss(train, settings, dtype):
    rows, source = tiny.make_rows(10), settings["model_name_or_path"]
    run, exact = train(2, dtype=dtype, **settings), train(save_dtype="fp32", **settings)
    before, after, best = (measure(folder, rows) for folder in (source, run.folder / "final", exact.folder / "final"))
    nearest = plain.load(exact.folder / "final").bfloat16().float()
    assert before - plain.compute_loss(nearest, tiny.make_tokenizer(), rows) < 0.5 * (before - best)
    assert before - after > 0.95 * (before - best)
    reported = run.metrics[-1]["eval_train_loss"]
    assert reported == pytest.approx(after, rel=1e-5 if dtype == "fp32" else 1e-3)
    assert f"{reported:.4f} at step 2" in (run.folder / "final/README.md").read_text()
    unseen = tiny.make_tokenizer().encode("XYZ")
    table = "model.embed_tokens.weight"
    assert torch.equal(run.weights()[table][unseen], read_weights(source)[table][unseen])


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_the_export_is_the_same_on_any_ranks_and_evaluating_leaves_training_alone(train, settings, dtype):
    settings = settings | {"dtype": dtype, "save_steps": 1, "eval_steps": 1}
    run = train(2, **settings)
    for num_ranks in (1, 3):
        again = train(num_ranks, resume=run.folder / "step_2", **settings)
        plain.assert_close(again.weights(), run.weights(), tolerance=0)
    plain.assert_close(run.weights("step_2"), run.weights(), tolerance=0)
    unevaluated = train(2, **settings | {"eval_dataset": None, "eval_steps": None, "save_steps": 0})
    plain.assert_close(unevaluated.weights(), run.weights(), tolerance=0)


def test_a_resume_in_another_compute_type_ships_what_was_learnt(train, settings):
    rows, before = tiny.make_rows(10), measure(settings["model_name_or_path"], tiny.make_rows(10))
    for first, second in (("fp32", "bf16"), ("bf16", "fp32")):
        run = train(**settings | {"dtype": first, "save_steps": 2})
        again = train(resume=run.folder / "step_2", dtype=second, **settings)
        gains = [before - measure(each.folder / "final", rows) for each in (run, again)]
        assert gains[1] == pytest.approx(gains[0], rel=0.05)
        unseen, table = tiny.make_tokenizer().encode("XYZ"), "model.embed_tokens.weight"
        assert torch.equal(again.weights()[table][unseen], run.weights()[table][unseen])


def test_a_best_step_that_is_exported_anew_in_another_type_is_evaluated_again(train, settings, tmp_path):
    settings = settings | {"keep_best": True, "best_metric": "eval_train_token_accuracy", "eval_steps": 1}
    settings |= {"output_dir": tmp_path / "run", "resume": True, "save_steps": 1}
    first = train(**settings)
    before = first.metrics[0]["eval_train_loss"]
    run = train(2, save_dtype="fp32", **settings)
    after = measure(run.folder / "final", tiny.make_rows(10))
    assert run.progress["best_step"] == 1 and f"{after:.4f} at step 1, which is exported" in run.output
    assert run.metrics[-1]["eval_train_loss"] == pytest.approx(after, rel=1e-6) != before


def test_a_merged_model_keeps_the_gain_and_its_card_has_its_own_loss(train, settings, tmp_path):
    rows = tiny.make_rows(10)
    run = train(2, lora=True, lora_r=16, save_merged=True, lora_modules_to_save="norm", **settings)
    folders = (settings["model_name_or_path"], run.folder / "final", run.folder / "merged")
    before, adapted, merged = (measure(folder, rows) for folder in folders)
    assert run.metrics[-1]["eval_train_loss"] == pytest.approx(adapted, rel=1e-5)
    assert before - merged > 0.95 * (before - adapted)
    assert run.progress["merged"]["eval_train_loss"] == pytest.approx(merged, rel=1e-6) != adapted
    (shown,) = re.findall(r"eval_train_loss.* \| (\S+) at step 2 \|", (run.folder / "merged/README.md").read_text())
    assert float(shown) == pytest.approx(merged, abs=6e-5) and f"eval_train_loss {shown}" in run.output
    infer.main(["merge", f"--model_name_or_path={run.folder / 'final'}", f"--output_dir={tmp_path / 'merged'}"])
    plain.assert_close(read_weights(tmp_path / "merged"), run.weights("merged"), tolerance=0)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("script", ["dpo", "distill", "decide", "draft"])
def test_every_scripts_export_keeps_small_updates(train, models, settings, tmp_path, script, dtype):
    source = settings["model_name_or_path"]
    own = {
        "dpo": {"train_dataset": tiny.write_rows(tmp_path / "pairs.jsonl", pairs.make_pairs(10))},
        "distill": {"teacher_model_name_or_path": models("qwen2")},
        "decide": {"train_dataset": tiny.write_rows(tmp_path / "groups.jsonl", groups.make_rows([3] * 10))},
        "draft": {"method": "standalone", "draft_model_path": source, "model_name_or_path": models(), "lora_r": None},
    }[script]
    if script == "draft":
        own["acceptance_steps"] = 0  # decoding changes no weight, and takes most of the time
    settings = settings | {"script": script, "eval_dataset": None, "lora_dropout": None, "dtype": dtype} | own
    exact, rounded = (train(save_dtype=dtype, **settings).weights() for dtype in ("fp32", "bf16"))
    base = {name: weight.float() for name, weight in read_weights(source).items() if ".layers." in name}
    wanted, kept = (torch.cat([(each[name] - base[name]).flatten() for name in base]) for each in (exact, rounded))
    assert kept @ wanted / (wanted @ wanted) == pytest.approx(1, abs=0.05)


def test_evaluation_in_16_bits_sees_an_adapters_small_change(train, settings):
    rows, changes = tiny.make_rows(10), {"learning_rate": 3e-6, "dtype": "bf16", "eval_on_start": True}
    run = train(lora=True, lora_r=16, **settings | changes)
    gain = measure(settings["model_name_or_path"], rows) - measure(run.folder / "final", rows)
    first, *_, last = run.column("eval_train_loss")
    assert first - last == pytest.approx(gain, rel=0.25)


@pytest.mark.parametrize("changes", [{}, {"use_dora": True, "lora_init": "standard", "learning_rate": 1e-4}])
def test_an_adapter_keeps_its_gain_when_it_is_run_in_16_bits_or_as_its_card_says(train, settings, changes):
    run = train(lora=True, lora_r=16, eval_on_start=True, **settings | {"learning_rate": 3e-6} | changes)
    final, (first, *_, last) = run.folder / "final", run.column("eval_train_loss")
    rows, tokenizer = tiny.make_rows(10), tiny.make_tokenizer()
    with torch.no_grad(), contextlib.chdir(final):
        exec(re.findall(r"(?s)```python\n(.*?)```", (final / "README.md").read_text())[0], loaded := {})
        assert plain.compute_loss(loaded["model"], tokenizer, rows).item() == pytest.approx(last, rel=1e-5)
        served = load_trained(ServingOptions(model_name_or_path=str(final), dtype="bf16"))
        assert not isinstance(served, peft.PeftModel) and served.dtype == torch.bfloat16
        assert first - plain.compute_loss(served.float(), tokenizer, rows) == pytest.approx(first - last, rel=0.25)


def test_frozen_weights_are_exported_as_they_were_whatever_the_compute_type(train, models):
    run = train(2, dtype="bf16", freeze_parameters="mlp", max_steps=1, save_steps=0)
    for name, weight in read_weights(models()).items():
        assert torch.equal(run.weights()[name], weight) == ("mlp" in name), name


@pytest.mark.parametrize("method", ["olora", "pissa"])
def test_dropout_and_weight_decay_reach_only_the_change_from_the_start(train, models, method):
    settings = {"lora_dropout": 0.5, "weight_decay": 10, "global_batch_size": 10, "num_train_epochs": 2}
    run = train(2, lora=True, lora_init=method, save_steps=0, learning_rate=0.01, max_grad_norm=1e-20, **settings)
    assert run.column("loss") == pytest.approx([measure(models(), tiny.make_rows(10))] * 2, rel=1e-5)


@pytest.mark.parametrize("changes", [{"load_in_4bit": True}, {"config_overrides": {"rope_theta": 50.0}}])
def test_an_adapter_brings_the_base_that_it_was_trained_on(train, data, tmp_path, changes):
    settings = {"eval_dataset": data / "val.jsonl", "save_steps": 0, "max_steps": 1}
    run = train(lora=True, lora_dropout=0.25, sample_format="fourfourml", **settings, **changes)
    reported, final = run.metrics[-1]["eval_val_loss"], run.folder / "final"
    infer.main(["merge", f"--model_name_or_path={final}", f"--output_dir={tmp_path / 'merged'}"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(final)
    loss = plain.compute_loss(plain.load(tmp_path / "merged"), tokenizer, tiny.make_rows(3, seed=1))
    assert loss.item() == pytest.approx(reported, rel=1e-5)
    card = (final / "README.md").read_text()
    assert "from_pretrained" not in card and "vllm" not in card + run.output and "infer merge" in card
    again = train(init_adapter=final, lora_r=None, lora_dropout=None, eval_on_start=True, **settings)
    assert again.metrics[0]["eval_val_loss"] == pytest.approx(reported, rel=1e-5)
    assert json.loads((again.folder / "final/adapter_config.json").read_text())["lora_dropout"] == 0.25


def test_an_adapters_record_of_format_1_is_read(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "adapter_record_v1", tmp_path / "adapter")
    (folder / "adapter_config.json").write_text('{"lora_dropout": 0.0}')
    expected = {"load_in_4bit": True, "quantize_experts": False, "lora_dropout": 0.25}
    assert read_adapter_record(folder) == expected | {"config_overrides": {"rope_theta": 50.0}}


def test_the_default_warm_up_and_expert_rank_fit_the_run(train, models):
    settings = {"lora": True, "lora_r": 8, "warmup_steps": None, "global_batch_size": 1, "save_steps": 0}
    run = train(model_name_or_path=models("moe"), num_train_epochs=2, **settings)
    assert run.column("learning_rate")[:4] == pytest.approx([0, 0.005, 0.01, 0.01]) and "warning" not in run.output
    ranks = {"experts" in name: len(weight) for name, weight in run.weights().items() if "lora_A" in name}
    assert ranks == {False: 2 * 8, True: 2 * 4 * (8 // 2)}  # OLoRA doubles them; 4 experts, of which a token uses 2
