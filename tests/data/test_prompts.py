"""--eval_fraction keeps the rows of one prompt on one side."""

import json

import pytest
from data.data_kit import assistant, chat, load, make_tokenizer, user, write_chats, write_rows
from data.test_labels import FORGETFUL, think_tokenizer

import mydataset
from shardtune.data import store
from shardtune.data.load import load_datasets
from shardtune.data.pairs import PairFormat
from shardtune.data.tokenizer import make_chat_format
from shardtune.decisions.encode import make_decision_format
from shardtune.decisions.options import FreezeDecisionsOptions
from shardtune.errors import UserError
from shardtune.inference.held_out import Rows, Selection
from shardtune.options.data import DatasetOptions
from shardtune.world import World

SYSTEM = {"role": "system", "content": "Be brief."}
# Each makes variant v of prompt p.
KINDS = {
    "copies": lambda p, v: {"messages": chat(f"q{p}", "a")},
    "other answers": lambda p, v: {"messages": [SYSTEM, *chat(f"q{p}", f"a{v}")]},
    "other later turns": lambda p, v: {"messages": chat(f"q{p}", "a", f"and {v}?", "b")},
    "given after each turn": lambda p, v: {"messages": chat(f"q{p}", "a", "b", "c", "d", "e")[: 2 * v + 2]},
    "after a greeting": lambda p, v: {"messages": chat("Hi", "Hello", "Help", "Yes?", f"q{p}", f"a{v}")},
    "weights": lambda p, v: {"messages": [user(f"q{p}"), assistant("a", weight=v + 1)]},
    "texts in pieces": lambda p, v: {"text": f"{'7' * 200} text {p} {'8' * 100}"},
    "ids that are all labels": lambda p, v: {"input_ids": [5, 6, 10 + p], "labels": [5, 6, 10 + p]},
}


def write_variants(path, make):
    return write_rows(path, [make(number % 20, number // 20) for number in range(60)])


def list_origins(rows):
    return {rows.locate(row)[1] for row in range(len(rows))}


def assert_apart(datasets):
    trained, held = list_origins(datasets[0]), list_origins(datasets[1]["validation"])
    assert len(held) == 15 and len(trained) == 45
    assert not {row % 20 for row in trained} & {row % 20 for row in held}


@pytest.mark.parametrize("kind", KINDS)
def test_a_prompt_is_on_one_side(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(store, "_CACHED_TOKENS", 100)
    path = write_variants(tmp_path / "a.jsonl", KINDS[kind])
    assert_apart(load(path, eval_fraction=0.25, max_length=128, takes_weights=True))


@pytest.mark.parametrize("options", [{"no_mask": True}, {"last_turn_only": True}, {"dataset_weights": ("2.5",)}])
def test_labels_and_repeats_do_not_matter(tmp_path, options):
    assert_apart(load(write_variants(tmp_path / "a.jsonl", KINDS["after a greeting"]), eval_fraction=0.25, **options))


def test_rows_of_several_sequences(tmp_path):
    def make(p, v):
        return {"messages": [user(f"q{p}"), assistant("a", reasoning_content="hm"), *chat(f"and {v}?", "b")]}

    datasets = load(
        write_variants(tmp_path / "a.jsonl", make), tokenizer=think_tokenizer(FORGETFUL), eval_fraction=0.25
    )
    assert len(datasets[0].samples(0)) == 2
    assert_apart(datasets)


@pytest.mark.parametrize(
    "make",
    [
        lambda p, v: {"prompt": chat(f"q{p}"), "chosen": [assistant(f"a{v}")], "rejected": [assistant(f"b{v}")]},
        lambda p, v: {"prompt": chat(f"q{p}"), "completion": [assistant(f"a{v}")], "label": bool(v)},
    ],
)
def test_pairs_and_rated_replies(tmp_path, make):
    options = DatasetOptions(train_dataset=(write_variants(tmp_path / "a.jsonl", make),), eval_fraction=0.25)
    options.check()
    pairs = PairFormat.extend(make_chat_format(make_tokenizer(), options), takes_rated=True)
    assert_apart(load_datasets(options, pairs, None, World()))


@pytest.mark.parametrize(
    "make",
    [
        lambda p, v: {"description": f"q{p}", "options": ["a", f"b{v}"], "label": 0},
        lambda p, v: {"description": "Which is true?", "options": [f"a{p}", "b"][:: (-1) ** v], "label": v % 2},
    ],
)
def test_decisions(tmp_path, make):
    path = write_variants(tmp_path / "a.jsonl", make)
    options = FreezeDecisionsOptions(train_dataset=(path,), output_dir="", given=frozenset({"eval_fraction"}))
    options.eval_fraction = 0.25
    options.check()
    assert_apart(load_datasets(options, make_decision_format(make_tokenizer(), options), None, World()))


def test_copies_in_other_files_and_freezing(tmp_path):
    make_tokenizer().save_pretrained(tmp_path / "model")
    paths = ",".join(write_chats(tmp_path / f"{name}.jsonl", 20) for name in "abc")
    flags = [f"--tokenizer_path={tmp_path / 'model'}", f"--output_dir={tmp_path / 'frozen'}", "--eval_fraction=0.25"]
    mydataset.main(["freeze", paths, *flags])
    assert_apart(load(tmp_path / "frozen"))


def test_distinct_prompts_are_held_out_as_rows_are(tmp_path):
    paths = [write_chats(tmp_path / f"{name}.jsonl", 30, name) for name in "ab"]
    by_prompts, by_rows = (load(*paths, eval_fraction=0.2, eval_split=split)[1] for split in ("prompts", "rows"))
    assert list_origins(by_prompts["validation"]) == list_origins(by_rows["validation"])


def test_a_bare_greeting_joins_no_rows_and_is_trained(tmp_path):
    rows = [{"messages": chat("Hi", "Hello", *[f"q{n}", "a"][: 2 * (n >= 5)])} for n in range(25)]
    held = list_origins(load(write_rows(tmp_path / "a.jsonl", rows), eval_fraction=0.6)[1]["validation"])
    assert len(held) == 15 and min(held) >= 5


@pytest.mark.parametrize(
    ("prompts", "num_held"), [("a" * 40, 0), ("ab" * 20, 0), ("abcde" * 8, 8), ("a" * 36 + "bcde", 4)]
)
def test_few_prompts(tmp_path, prompts, num_held):
    path = write_rows(tmp_path / "a.jsonl", [{"messages": chat(p, f"a{n}")} for n, p in enumerate(prompts)])
    if num_held:
        assert len(load(path, eval_fraction=0.1)[1]["validation"]) == num_held
    else:
        with pytest.raises(UserError, match=r"about 4 of 40 rows .* have the same prompt.*--eval_split rows"):
            load(path, eval_fraction=0.1)


@pytest.mark.parametrize("split", ["prompts", "rows"])
def test_evaluate_finds_what_a_run_held_out(tmp_path, split):
    """An earlier release split by rows, and recorded no --eval_split."""
    path = write_variants(tmp_path / "a.jsonl", KINDS["copies"])
    train, eval_sets = load(path, eval_fraction=0.25, eval_split=split, max_length=1024)
    run = {"options": {"train_dataset": [path], "eval_fraction": 0.25}, "fingerprint": train.fingerprint}
    (tmp_path / "run_config.json").write_text(json.dumps(run))
    selection = Selection.from_run(tmp_path, None, (), {})
    found = Rows(selection, make_chat_format(make_tokenizer(), selection.options), None).choose()
    assert set(found.tolist()) == list_origins(eval_sets["validation"])
    assert ("--eval_split" in train.fingerprint) == (split == "prompts")
