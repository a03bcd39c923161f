"""infer.py evaluate on preferences, against plain transformers and against what dpo.py logs."""

import json
import shlex
from unittest import mock

import numpy as np
import pytest
import torch
from files.file_kit import make_age
from support import pairs, plain, tiny
from support.pictures import needs_images

import infer
from benchmarks.tiny_images import save_pictures, save_tiny
from shardtune.files.encryption import decrypt_bytes
from shardtune.inference.comparison import compare, estimate_share
from shardtune.model.token_losses import TokenLosses
from shardtune.options.parse import spell_options

PAIRS = pairs.make_pairs(12)
LOGGED = ("reward_accuracy", "reward_margin", "chosen_reward", "rejected_reward", "chosen_logp", "rejected_logp")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, rated = tmp_path_factory.mktemp("pairs"), pairs.rate(PAIRS)
    rows = {"pairs": PAIRS, "mixed": rated[:9] + PAIRS[9:], "bad": [row for row in rated if not row["label"]]}
    return {name: tiny.write_rows(folder / f"{name}.jsonl", own) for name, own in rows.items()}


@pytest.fixture(scope="module")
def dpo(train, files):
    usual = {"train_dataset": files["pairs"], "eval_fraction": 0.5, "global_batch_size": 3, "save_steps": 0}
    return lambda **settings: train(script="dpo", **usual | settings)


@pytest.fixture(scope="module")
def tuned(dpo):
    return dpo(lora=True).folder / "final"


@pytest.fixture
def evaluate(capsys):
    def run(**settings):
        capsys.readouterr()
        infer.main(["evaluate", *spell_options(settings)])
        printed = capsys.readouterr()
        return json.loads(printed.out) if settings.get("json") else printed.err + printed.out

    return run


@torch.no_grad()
def score_plainly(folder):
    """Return each side's log-probability and length, as [pairs, 2]."""
    model = plain.load(folder)
    scores = [[pairs.score(model, row["prompt"], row[side]) for side in ("chosen", "rejected")] for row in PAIRS]
    return np.array([[(logp.item(), length) for logp, length in row] for row in scores]).transpose(2, 0, 1)


def once(values):
    return np.column_stack([values, np.ones(len(values))])


def test_pairs_are_ranked_as_plain_transformers_does(evaluate, tuned, models, files, tmp_path):
    settings = {"model_name_or_path": tuned, "against": models(), "dataset": files["pairs"], "beta": 0.5}
    report = evaluate(**settings, json=True, output=tmp_path / "rows.jsonl", max_new_tokens=1)
    scores = [score_plainly(tuned), score_plainly(models())]
    margins = [logps @ [1, -1] for logps, _ in scores]
    for found, own, (logps, lengths) in zip((report, report["against"]), margins, scores, strict=True):
        assert found["accuracy"] == np.mean(own > 0) and found["margin"] == pytest.approx(own.mean(), abs=1e-4)
        assert found["accuracy_by_mean"] == np.mean(logps / lengths @ [1, -1] > 0)
        assert found["loss"] == pytest.approx(-logps[:, 0].sum() / lengths[:, 0].sum(), rel=1e-5)
    rewards = 0.5 * (margins[0] - margins[1])
    assert report["difference"]["margin"] == pytest.approx(compare(*map(once, margins)), abs=1e-4)
    assert report["interval"]["reward_margin"] == pytest.approx(compare(once(rewards), once(0 * rewards)), abs=1e-4)
    assert report["reward_accuracy"] == np.mean(rewards > 0) != report["accuracy"]
    assert report["num_shorter_chosen"] == sum(len(row["chosen"]) < len(row["rejected"]) for row in PAIRS)
    assert [row["row"] for row in report["misranked_rows"]] == [n for n in np.argsort(rewards)[:5] if rewards[n] < 0]
    written = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    assert [row["reward_margin"] for row in written] == pytest.approx(rewards, abs=1e-4)
    assert [[reply["reference"] for reply in row["replies"]] for row in written] == [[row["chosen"]] for row in PAIRS]
    table = " ".join(evaluate(**settings).split())
    assert "--beta 0.5" in table and f"reward_margin {rewards.mean():.4f}" in table


@pytest.mark.parametrize(
    "settings",
    [
        {"beta": 0.3, "config_overrides": "rms_norm_eps=0.1"},
        {"loss_type": "ipo", "length_normalize": True, "init_adapter": "tuned"},
        {"loss_type": "simpo"},
        {"loss_type": "orpo", "train_dataset": "mixed", "skip_bad_rows": True},
        {"loss_type": "kto", "train_dataset": "mixed", "ref_model_name_or_path": "tuned"},
        {"lora": True, "load_in_4bit": True},
        {"lora": True, "sample_format": "fourfourml", "model_name_or_path": "with spare rows"},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_the_command_that_a_run_ends_with_gives_what_it_logged(dpo, tuned, models, files, capsys, settings):
    paths = {"tuned": tuned, "mixed": files["mixed"], "with spare rows": models(vocab_size=320)}
    run = dpo(**{name: paths.get(value, value) for name, value in settings.items()})
    (command,) = (line for line in run.output.splitlines() if line.startswith("Compare it with"))
    infer.main([*shlex.split(command.partition("infer.py ")[2]), "--json", "--max_new_tokens", "1"])
    report, logged = json.loads(capsys.readouterr().out), run.metrics[-1]
    expected = {name: logged[f"eval_validation_{name}"] for name in LOGGED}
    assert {name: report[name] for name in LOGGED} == pytest.approx(expected, abs=1e-4)
    assert abs(expected["reward_margin"]) > 1e-3
    assert "low" in report.get("interval", report["difference"])["reward_margin"]


def test_a_prompt_is_computed_once_for_both_replies(evaluate, models, tmp_path):
    rows = [{"prompt": letter * 100, "chosen": "x", "rejected": "y"} for letter in "abcde"]
    path, batches, forward = tiny.write_rows(tmp_path / "rows.jsonl", rows), [], TokenLosses.forward

    def note(model, batch, *others):
        if len(batch.samples[0]) > 100:  # and so not the self-check's
            batches.append(batch)
        return forward(model, batch, *others)

    with mock.patch.object(TokenLosses, "forward", note):  # the budget holds one side, and not quite both
        evaluate(model_name_or_path=models(), dataset=path, micro_batch_tokens=1)
    assert [batch.num_tokens - len(batch.samples[0]) for batch in batches] == [2] * 5


def test_ties_count_as_wrong_and_are_named(evaluate, files, tmp_path):
    model = tiny.build_model("llama")
    model.lm_head.weight.data.zero_()
    for each in (model, tiny.make_tokenizer()):
        each.save_pretrained(tmp_path)
    rows = [{"prompt": "p", "chosen": "a", "rejected": rejected} for rejected in ("b", "bb")]
    settings = {"model_name_or_path": tmp_path, "dataset": tiny.write_rows(tmp_path / "rows.jsonl", rows)}
    report = evaluate(**settings, against=tmp_path, json=True)
    assert (report["accuracy"], report["num_ties"], report["reward_accuracy"]) == (0.5, 1, 0)


def test_a_shares_interval_stays_within_0_and_1():
    assert estimate_share(once([1] * 8)) == pytest.approx({"value": 1, "low": 0.6306, "high": 1}, abs=1e-4)
    assert estimate_share(once([0, 0, 1]))["low"] == 0 and estimate_share(once([1]))["low"] is None


@mock.patch("shardtune.inference.evaluate.encrypt_bytes", make_age)  # the real work factor costs seconds
def test_protected_replies_that_are_all_bad_have_rewards_and_no_loss(evaluate, tuned, models, files, tmp_path):
    (path := tmp_path / "bad.jsonl.age").write_bytes(make_age(files["bad"].read_bytes(), "key"))
    (key := tmp_path / "key").write_text("key")
    settings = {"dataset": path, "password_file": key, "loss_type": "kto"}
    table = evaluate(model_name_or_path=tuned, against=models(), max_new_tokens=1, output=tmp_path / "out", **settings)
    assert "rejected_reward" in table and "\nloss  " not in table and "\naccuracy " not in table
    rows = [json.loads(line) for line in decrypt_bytes((tmp_path / "out.age").read_bytes(), "key", "").splitlines()]
    assert [row["reward_accuracy"] for row in rows] == [row["rejected_reward"] < 0 for row in rows] and len(rows) == 4


def test_another_vocabulary_is_compared_on_accuracy_alone(evaluate, models, files, tmp_path):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["ab"])
    for each in (tiny.build_model("llama", vocab_size=260), tokenizer):
        each.save_pretrained(tmp_path)
    report = evaluate(model_name_or_path=models(), against=tmp_path, dataset=files["pairs"], json=True)
    assert set(report["difference"]) == {"accuracy", "accuracy_by_mean"} and "reward_margin" not in report


def test_rewards_are_only_the_runs_own_beside_its_reference(evaluate, tuned, data, capsys):
    assert "not measured from the run's own reference" in evaluate(
        model_name_or_path=tuned, held_out=True, against=tuned
    )
    assert "reward_accuracy" not in evaluate(model_name_or_path=tuned, held_out=True, json=True)
    for rows, message in (({"held_out": True}, "takes no --beta"), ({"dataset": data / "val.jsonl"}, "rows are none")):
        with pytest.raises(SystemExit):
            evaluate(model_name_or_path=tuned, beta=1, **rows)
        assert message in capsys.readouterr().err


def test_a_grpo_run_is_refused_with_a_way_that_gives_the_bases_rewards(evaluate, train, tmp_path, capsys):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": letter, "answer": "a"} for letter in "abcd"])
    (file := tmp_path / "mine.py").write_text("def first(completion_ids, **_): return [i[0] for i in completion_ids]")
    settings = {"script": "grpo", "train_dataset": rows, "reward": f"{file}:first", "eval_fraction": 0.5}
    settings |= {"max_new_tokens": 2, "num_generations": 2, "eval_on_start": True, "save_steps": 0}
    run = train(**settings)
    with pytest.raises(SystemExit):
        evaluate(model_name_or_path=run.folder / "final", held_out=True)
    assert "--dry_run and --eval_on_start" in capsys.readouterr().err
    assert train(**settings, dry_run=True).column("eval_validation_reward") == run.column("eval_validation_reward")[:1]
    assert "exact_match" in evaluate(model_name_or_path=run.folder / "final", dataset=rows, max_new_tokens=2, json=True)


def test_a_table_of_pairs_is_read_as_its_run_read_it(evaluate, dpo, tmp_path):
    lines = ["Our pairs,2025", "chosen,rejected", *(f"{letter} is good,{letter} is bad" for letter in "abcd")]
    (path := tmp_path / "pairs.csv").write_text("\n".join(lines))
    run = dpo(train_dataset=path, loss_type="simpo", cache_dir=tmp_path / "cache")
    report = evaluate(model_name_or_path=run.folder / "final", held_out=True, json=True)
    assert report["reward_margin"] == pytest.approx(run.metrics[-1]["eval_validation_reward_margin"], abs=1e-4)
    assert evaluate(model_name_or_path=run.folder / "final", dataset=path, json=True)["num_pairs"] == 4


CHAT = [{"role": "user", "content": "p"}, {"role": "assistant", "content": "good"}]


@pytest.mark.parametrize(
    ("columns", "is_pair"),
    [
        ({"prompt": "p", "chosen": CHAT, "rejected": [CHAT[0], CHAT[1] | {"content": "bad"}]}, True),
        ({"rejected_response": "bad"}, True),
        ({"rejected": "no"}, False),
    ],
)
def test_a_chat_that_has_a_rejected_reply_is_ranked(evaluate, models, tmp_path, columns, is_pair):
    path = tiny.write_rows(tmp_path / "rows.jsonl", [{"messages": CHAT} | columns])
    report = evaluate(model_name_or_path=models(), dataset=path, json=True)
    assert ("accuracy" in report) == is_pair and report["num_labels"] == len("good") + 1


@needs_images
def test_sides_that_differ_only_in_their_picture_are_scored_as_in_training(evaluate, dpo, tmp_path):
    save_tiny("llava", model := tmp_path / "model")
    save_pictures(tmp_path)
    first, second = sorted(path.name for path in tmp_path.glob("*.png"))[:2]
    rows = [{"messages": CHAT, "images": [first], "rejected_images": [second]}]
    path = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    (logged,) = dpo(model_name_or_path=model, train_dataset=path, eval_fraction=0).metrics
    report = evaluate(model_name_or_path=model, dataset=path, json=True, max_new_tokens=1)
    margin = logged["chosen_logp"] - logged["rejected_logp"]
    assert report["margin"] == pytest.approx(margin, abs=2e-5) and abs(margin) > 1e-3 and report["num_pictures"] == 2
