"""decide.py against branches run one by one through plain transformers and peft."""

import functools
import json
import shutil
from pathlib import Path

import pytest
import torch
from files.file_kit import make_age
from support import faults, groups, plain, tiny
from support.commands import finish, start
from support.ranks import ROOT

import infer
import mydataset

COUNTS = (2, 8, 3, 5, 2)
VALIDATION = groups.make_rows([2, 3, 4] * 3, seed=1)


@pytest.fixture(scope="module")
def case(decide, models, tmp_path_factory):
    """Return the settings of one step from a trained scorer, and the loss and gradients that it must have."""

    @functools.cache
    def build(family="llama", lora=False, counts=COUNTS, no_option_list=False):
        settings = {"model_name_or_path": models(family), "lora": lora, "no_option_list": no_option_list}
        trained = decide(global_batch_size=7, save_steps=0, **settings).folder / "final"
        rows = groups.make_rows(counts, seed=2)
        settings |= {"init_adapter" if lora else "model_name_or_path": trained, "global_batch_size": len(rows)}
        settings["train_dataset"] = tiny.write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", rows)
        return settings, *groups.compute_gradients(trained, rows)

    return build


def check(decide, case, num_ranks, **others):
    settings, loss, gradients = case
    run = decide(num_ranks, record_gradients=True, faults=[(groups.keep_order,)], save_steps=0, **settings, **others)
    assert run.column("loss") == [pytest.approx(loss, rel=1e-5)]
    plain.assert_close(run.gradients[0], gradients)
    return run


@pytest.mark.parametrize(
    ("lora", "num_ranks", "others"),
    [
        (True, 1, {}),
        (False, 2, {}),
        (False, 2, {"micro_batch_tokens": 64}),  # which splits groups
        (True, 2, {"micro_batch_tokens": 64}),
        (
            True,
            2,
            {"batching": "packed", "micro_batch_tokens": 300, "cpu_offload": "on", "activation_checkpointing": "on"},
        ),
        (False, 1, {"batching": "padded"}),
        (False, 2, {"cp_size": 2}),
    ],
)
def test_loss_and_gradients_equal_those_of_separate_branches(decide, case, lora, num_ranks, others):
    run = check(decide, case("llama", lora), num_ranks, **others)
    assert run.path["batching"] == others.get("batching", "packed" if "cp_size" in others else "tree")


@pytest.mark.parametrize("num_ranks", [1, 2])
def test_a_group_of_77_options_is_exact_in_a_twentieth_of_the_tokens(decide, case, num_ranks):
    (row,) = check(decide, case(counts=(77,)), num_ranks).metrics
    assert row["computed_tokens"] < row["tokens"] / 20


@pytest.mark.parametrize("family", ["llama_tied", "gemma2", "moe", "gpt2", "no_sdpa"])
def test_other_families(decide, case, family):
    path = check(decide, case(family), 2).path
    assert path["folded"] if family == "no_sdpa" else path["batching"] == "tree"


def test_without_the_option_list(decide, case):
    check(decide, case(no_option_list=True), 2, micro_batch_tokens=48)


def test_a_hybrid_shares_prefixes_and_lora_reaches_its_linear_attention(decide, case):
    run = check(decide, case("hybrid", True), 2, micro_batch_tokens=256)
    assert run.path["batching"] == "tree"
    assert any("linear_attn.in_proj_qkv.lora_B" in name for name in run.gradients[0])


def test_under_lora_only_the_head_and_six_rows_train_besides(decide, models):
    weights = decide(lora=True, model_name_or_path=models("llama_tied")).weights()
    assert sorted(tuple(value.shape) for name, value in weights.items() if "lora_" not in name) == [(1, 32), (6, 32)]


def test_a_split_group_is_previewed_with_the_dropout_that_it_trains_with(decide):
    settings = {"lora": True, "lora_init": "olora", "lora_dropout": 0.5, "micro_batch_tokens": 16, "max_steps": 1}
    run = decide(faults=[(groups.note_scores,)], **settings)
    previewed, trained = run.notes[False], run.notes[True]
    assert len(previewed) > 5 and all(torch.equal(*pair) for pair in zip(previewed, trained, strict=False))


def test_options_are_shuffled_in_training_only_and_resume_is_exact(decide, decisions):
    settings = {"lora": True, "lora_dropout": 0.2, "global_batch_size": 7, "num_train_epochs": 3, "save_steps": 1}
    settings |= {"eval_dataset": decisions / "val.jsonl", "micro_batch_tokens": 80}
    settings |= {"faults": [(groups.note_groups,), (faults.save_only_at, 2)]}
    whole = decide(2, **settings)
    first, second = (sorted(step, key=lambda g: (g[0], sorted(g[1]))) for step in whole.notes["training"][:2])
    assert first != second and all(a[1][a[2]] == b[1][b[2]] for a, b in zip(first, second, strict=True))
    assert [answer for _, _, answer in whole.notes["evaluation"][0]] == [row["label"] for row in VALIDATION]
    resumed = decide(2, resume=whole.folder / "step_2", **settings)
    plain.assert_close(resumed.weights(), whole.weights(), tolerance=0)
    assert (resumed.folder / "final/scorer.json").read_text() == (whole.folder / "final/scorer.json").read_text()
    assert decide(1, resume=whole.folder / "step_2", **settings).notes["training"] == whole.notes["training"][2:]
    decide(2, resume=whole.folder / "step_2", no_option_list=True, fails="--no_option_list changed", **settings)


@pytest.mark.parametrize(
    ("family", "settings", "name"),
    [
        ("llama", {}, "final"),
        ("llama_tied", {"lora": True, "lora_init": "olora"}, "final"),
        ("llama_tied", {"lora": True, "save_merged": True}, "merged"),
        ("llama", {"keep_best": True, "best_metric": "eval_val_accuracy/cohort/card_error"}, "final"),
        ("hybrid", {"lora": True}, "final"),
        ("scaled_logits", {}, "final"),
        ("llava", {}, "final"),
        ("llama", {"lora": True, "load_in_4bit": True}, "final"),
    ],
)
def test_the_reloaded_export_reproduces_the_logged_metrics(decide, decisions, models, family, settings, name):
    settings = settings | {"model_name_or_path": models(family), "eval_dataset": decisions / "val.jsonl"}
    run = decide(
        2, global_batch_size=2, learning_rate=3e-3, save_steps=None if "keep_best" in settings else 0, **settings
    )
    logged = run.metrics[-1]
    if "keep_best" in settings:
        logged = max(run.metrics, key=lambda row: row[settings["best_metric"]])
        assert logged["step"] == run.progress["best_step"] < 4
    scorer = infer.load_scorer(run.folder / name)
    choices = scorer([{key: row[key] for key in ("description", "options")} for row in VALIDATION])
    hits = [choice.selected == row["label"] for choice, row in zip(choices, VALIDATION, strict=True)]
    assert sum(hits) / 9 == logged["eval_val_accuracy"] and scorer.temperature == logged["eval_val_temperature"]
    scores = [torch.tensor(choice.probabilities, dtype=torch.float64).log() * scorer.temperature for choice in choices]
    loss = sum(-own.log_softmax(0)[row["label"]] for own, row in zip(scores, VALIDATION, strict=True)) / 9
    assert loss.item() == pytest.approx(logged["eval_val_loss"], rel=1e-4)
    if family.startswith("llama") and "load_in_4bit" not in settings:
        expected = groups.score(groups.load(run.folder / name), run.folder / name, VALIDATION[2])
        assert choices[2].probabilities == pytest.approx((expected / scorer.temperature).softmax(0).tolist(), abs=1e-4)


def test_merging_a_scorer_afterwards_keeps_its_temperature(decide, decisions):
    run = decide(lora=True, eval_dataset=decisions / "val.jsonl", save_steps=0)
    assert f"--init_adapter {run.folder}/final --dry_run --save_merged" in run.output
    merging = decide(lora=True, init_adapter=run.folder / "final", dry_run=True, save_merged=True)
    adapter, merged = infer.load_scorer(run.folder / "final"), infer.load_scorer(merging.folder / "merged")
    assert merged.temperature == adapter.temperature != 1
    assert merged(VALIDATION)[0].probabilities == pytest.approx(adapter(VALIDATION)[0].probabilities, abs=1e-5)
    trained_on = decide(init_adapter=run.folder / "final", save_steps=0)
    assert json.loads((trained_on.folder / "final/scorer.json").read_text())["temperature"] == 1


def test_an_export_of_format_1_scores_as_it_did():
    fixture = Path(__file__).with_name("scorer_v1")
    (choice,) = infer.load_scorer(fixture)([{"text": "abc"}])
    assert choice.probabilities == pytest.approx(json.loads((fixture / "expected.json").read_text()), abs=1e-5)


def test_frozen_streamed_and_encrypted_rows_train_alike(decide, decisions, models, tmp_path, capsys):
    rows = [row | {"language": f"secret{row['language']}"} for row in groups.make_rows([2, 8, 3, 5])]
    path, frozen = tiny.write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "frozen"
    expected = decide(train_dataset=path, eval_dataset=path, no_option_list=True)
    flags = [f"--tokenizer_path={models()}", f"--eval_dataset={path}", "--no_option_list", f"--output_dir={frozen}"]
    mydataset.main(["freeze", str(path), "--decisions", *flags])
    (tmp_path / "rows.jsonl.age").write_bytes(make_age(path.read_bytes(), "open"))
    (tmp_path / "password").write_text("open")
    locked = dict.fromkeys(("train_dataset", "eval_dataset"), f"{path}.age") | {"password_file": tmp_path / "password"}
    for settings in ({"train_dataset": frozen}, {"train_dataset": path, "streaming": True, "max_steps": 1}, locked):
        run = decide(no_option_list=True, **settings)
        assert run.column("loss") == pytest.approx(expected.column("loss"))
    assert run.column("eval_rows_accuracy/language/1") == expected.column("eval_rows_accuracy/language/secretde") != []
    assert not any(b"secret" in file.read_bytes() for file in run.folder.rglob("*") if file.is_file())
    decide(train_dataset=frozen, fails="frozen with --no_option_list true")
    decide(train_dataset=frozen, script="sft", fails="holds decisions")


def test_the_preset_trains_under_torchrun_and_infer_scores_the_result(models, tmp_path, capsys):
    settings = {"config": ROOT / "configs/decide_demo.yaml", "model_name_or_path": models(), "max_steps": 2}
    status, output = finish(start("one_node.sh", settings | {"output_dir": tmp_path}, script="decide.py", NPROC=2))
    assert status == 0 and output.count("infer.py score") == 1, output
    shutil.copy(ROOT / "examples/helpdesk_eval.csv", tmp_path / "new.csv")
    (tmp_path / "bare.csv").write_text("text\nI forgot my password\n")
    flags = ["score", f"--model_name_or_path={tmp_path / 'final'}"]
    infer.main([*flags, f"--dataset={tmp_path / 'new.csv'},{tmp_path / 'bare.csv'}", "--json"])
    printed = capsys.readouterr()
    lines = [json.loads(line) for line in printed.out.splitlines()]
    assert len(lines) == 13 and "Over 12 rows with labels" in printed.err
    for line in lines:
        assert list(line) == ["selected", "probabilities"] and len(line["probabilities"]) == 6
        assert line["probabilities"][line["selected"]] == max(line["probabilities"])
    infer.main([*flags, f"--dataset={tmp_path / 'bare.csv'}"])
    labels = json.loads((tmp_path / "final/scorer.json").read_text())["labels"]
    assert capsys.readouterr().out.split("\t")[2] == labels[lines[-1]["selected"]] + "\n"


def test_an_eval_table_takes_the_training_labels_even_frozen_and_keeps_protected_ones_off_the_disk(
    decide, models, tmp_path
):
    (train := tmp_path / "train.csv").write_text("text,label\na,secret\nb,x\nc,y\n")
    (held_out := tmp_path / "val.csv").write_text("text,label\nd,x\ne,new\n")
    flags = [f"--tokenizer_path={models()}", "--eval_fraction=0", f"--output_dir={tmp_path / 'frozen'}"]
    mydataset.main(["freeze", str(train), "--decisions", *flags])
    for data in (train, tmp_path / "frozen"):
        run = decide(train_dataset=data, eval_dataset=held_out)
        assert run.column("eval_val_chance_accuracy") == [1 / 4]
        assert infer.load_scorer(run.folder / "final").labels == ("secret", "x", "y")
    (tmp_path / "train.csv.age").write_bytes(make_age(train.read_bytes(), "open"))
    (tmp_path / "password").write_text("open")
    settings = {"password_file": tmp_path / "password", "cache_dir": tmp_path / "cache", "eval_dataset": held_out}
    run = decide(2, train_dataset=f"{train}.age", **settings)
    assert run.column("eval_val_chance_accuracy") == [1 / 4]
    assert sorted(path.suffix for path in (tmp_path / "cache").iterdir()) == [".encrypted", ".lock"]
    assert "secret" not in (run.folder / "final/scorer.json").read_text()
