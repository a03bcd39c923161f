"""`--max_length auto`, the warnings before step 1, mistyped paths, and eval sets that a resumed run adds."""

import re
import shutil

import huggingface_hub
import pytest
import torch
from support import faults, plain, tiny

import infer
import mydataset
import sft
from shardtune.errors import UserError
from shardtune.files.paths import is_local, refuse_mistyped
from shardtune.model.footprint import Footprint
from shardtune.model.memory import GIB, USABLE, choose_plan, limit_to_memory
from shardtune.options.parse import parse_options, spell_options
from shardtune.options.training import TrainingOptions


def parse(**settings):
    return parse_options(TrainingOptions, spell_options(settings))


def list_warnings(run):
    return re.findall(r"(?m)^warning: .*", run.output)


def test_a_resumed_run_keeps_autos_length_on_other_hardware_and_may_add_an_eval_set(train, data, tmp_path):
    long_row = {"messages": [{"role": "user", "content": "a" * 1100}, {"role": "assistant", "content": "b"}]}
    path = tiny.write_rows(tmp_path / "long.jsonl", [*tiny.make_rows(9), long_row])
    settings = {"config": "lora", "train_dataset": path, "global_batch_size": 4, "eval_fraction": 0.2, "lora_r": 2}
    first = train(2, save_steps=1, **settings)
    assert "--max_length auto is 2,048: the model's positions." in first.output and "cut" not in first.output
    assert first.config["options"]["max_length"] == 2048 and not list_warnings(first)

    settings |= {"faults": [(faults.leave_little_memory, 10**6)], "save_steps": 0}
    short = train(dry_run=True, **settings)
    assert "--max_length auto is 512" in short.output and "memory is short" in list_warnings(short)[0]
    settings |= {"resume": first.folder / "step_1", "eval_dataset": data / "val.jsonl"}
    resumed = train(**settings)
    assert "--max_length auto is 2,048: what the resumed run began with." in resumed.output
    plain.assert_close(resumed.weights(), first.weights())
    assert len(resumed.column("eval_val_loss")) == 1 and "sought anew" not in resumed.output
    assert resumed.column("eval_validation_loss") == pytest.approx(first.column("eval_validation_loss"), rel=1e-4)


def test_auto_is_the_longest_that_fits_and_spares_cpu_offload(defaults, models):
    def choose(free_bytes):
        options = parse(**defaults | {"model_name_or_path": models(max_position_embeddings=50_000)}, max_length="auto")
        footprint = Footprint(sft.build_weightless(options), options, torch.bfloat16, "cuda")
        options = limit_to_memory(footprint, options, 1, free_bytes)
        plans = (choose_plan(footprint, options, int(options.max_length * more), 1, free_bytes) for more in (1, 1.5))
        fits = [not plan.cpu_offload and footprint.count_peak_bytes(plan) <= free_bytes * USABLE for plan in plans]
        return options.max_length, fits

    assert choose(GIB)[0] == 50_000
    (less, fits_less), (more, fits_more) = choose(GIB // 100), choose(GIB // 25)
    assert 1024 < less < more < 50_000 and fits_less == fits_more == [True, False]


def test_a_long_row_is_trained_whole_and_does_not_enlarge_the_micro_batches(train, tmp_path):
    long_row = {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b" * 1900}]}
    path = tiny.write_rows(tmp_path / "long.jsonl", [*tiny.make_rows(9), long_row])
    run = train(train_dataset=path, global_batch_size=10, save_steps=0)
    assert "micro-batches of up to 1,024 tokens" in run.output and "cut" not in run.output


def test_an_estimate_says_what_auto_would_be(defaults, capsys):
    sft.main(spell_options(defaults | {"config": "lora", "estimate": True}))
    assert re.search(r"Length: +--max_length auto is 2,048: .* up to \d{3} tokens", capsys.readouterr().out)


def test_the_sibling_scripts_take_auto_and_warn(train, models, tmp_path):
    settings = {"dry_run": True, "warmup_steps": 99}
    rows = [{"description": "a", "options": ["b", "c"], "label": 0}]
    scorer = train(script="decide", train_dataset=tiny.write_rows(tmp_path / "a.jsonl", rows), **settings)
    for run in (scorer, train(script="draft", method="medusa", **settings)):
        assert run.config["options"]["max_length"] == 2048 and "warning: the warm-up is 99 steps" in run.output


def test_each_warning_names_an_option_that_cures_it(train):
    settings = {"lora": True, "lora_r": 8, "lora_alpha": 16, "global_batch_size": 4, "max_steps": 7, "dry_run": True}
    warnings = list_warnings(train(2, warmup_steps=15, max_length=64, **settings))
    cures = {"warmup_ratio": 0.1, "num_train_epochs": 3, "max_length": "auto"}
    for warning, (name, value) in zip(warnings, cures.items(), strict=True):
        assert f"Use --{name} {value}" in warning
    assert "15 steps and the run 3" in warnings[0]
    assert not list_warnings(train(warmup_steps=None, lora_dropout=None, **settings | cures))
    (warning,) = list_warnings(train(streaming=True, **settings))
    assert "ends the run after step 3" in warning


@pytest.fixture
def outputs(tmp_path, monkeypatch, models):
    """Work beside outputs/final. Whatever asked the Hub would fail with another message."""
    shutil.copytree(models(), tmp_path / "outputs/final")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / ".hub"))


@pytest.mark.parametrize("typed", ["outputs/finl", "output/final"])
@pytest.mark.parametrize(
    ("main", "words"),
    [
        (infer.main, "chat --prompt hi --model_name_or_path {typed}"),
        (infer.main, "evaluate --held_out --model_name_or_path {typed}"),
        (infer.main, "evaluate --dataset {rows} --model_name_or_path outputs/final --against {typed}"),
        (infer.main, "merge --output_dir merged --model_name_or_path {typed}"),
        (infer.main, "score --dataset {rows} --model_name_or_path {typed}"),
        (infer.main, "regenerate --dataset {rows} --output new.jsonl --model_name_or_path {typed}"),
        (infer.main, "dump --train_dataset {rows} --output_dir dump --top_k 2 --model_name_or_path {typed}"),
        (infer.main, "speculate --dataset {rows} --model_name_or_path outputs/final --draft_model_path {typed}"),
        (sft.main, "--estimate --model_name_or_path {typed}"),
        (sft.main, "--estimate --model_name_or_path outputs/final --init_adapter {typed}"),
        (mydataset.main, "inspect {rows} --tokenizer_path {typed}"),
        (mydataset.main, "inspect {typed} --tokenizer_path outputs/final"),
    ],
)
def test_a_mistyped_path_is_named_as_such(outputs, data, main, words, typed, capsys):
    with pytest.raises(SystemExit):
        main(words.format(typed=typed, rows=data / "val.jsonl").split())
    assert "does not exist. Did you mean outputs/final?" in capsys.readouterr().err


def test_a_hub_name_is_no_mistyped_path(outputs, tmp_path):
    (tmp_path / "gpt2-tuned").mkdir()
    assert not any(map(is_local, ["gpt2", "Qwen/Qwen3-8B", "someone/final"]))
    (tmp_path / "Qwen").mkdir()
    with pytest.raises(UserError, match="hf download Qwen/Qwen3-8B"):
        refuse_mistyped("Qwen/Qwen3-8B")
    (tmp_path / ".hub/models--Qwen--Qwen3-8B").mkdir(parents=True)
    refuse_mistyped("Qwen/Qwen3-8B")
