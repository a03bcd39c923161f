"""The commands of mydataset.py, and training on what `freeze` wrote."""

import errno
import json
import shutil
from pathlib import Path

import pytest
from data.data_kit import CHATML, Labeller, all_rows, chat, load, make_tokenizer, write_chats, write_rows
from files.file_kit import make_age
from transformers import AutoTokenizer

import mydataset
from shardtune.data.encode import Encoder
from shardtune.data.frozen import write_frozen
from shardtune.data.load import list_sources
from shardtune.errors import UserError
from shardtune.files.age import is_age
from shardtune.options.data import DatasetOptions

FIXTURE = Path(__file__).parent / "frozen_v1"


@pytest.fixture
def run(tmp_path, capsys):
    make_tokenizer().save_pretrained(tmp_path / "tokenizer")

    def run_command(*words):
        mydataset.main([*map(str, words), "--tokenizer_path", str(tmp_path / "tokenizer")])
        return capsys.readouterr()

    return run_command


def test_json_is_one_line_per_sequence_and_nothing_else(tmp_path, run):
    rows = [{"messages": chat("q", "a")}, {"messages": chat("7" * 50, "a")}, {"txt": "7" * 40}]
    output = run("inspect", write_rows(tmp_path / "a.jsonl", rows), "--json", "--max_length", 32)
    lines = [json.loads(line) for line in output.out.splitlines()]
    assert [line["row"] for line in lines] == [0, 2, 2] and "1 dropped" in output.err
    label = Labeller()
    context, reply = label.served(chat("q")), label.tokenizer.encode("a<|im_end|>")
    assert lines[0] == {"row": 0, "input_ids": context + reply, "labels": [-100] * len(context) + reply}


def test_the_summary_has_counts_sharing_and_marked_labels(tmp_path, run):
    text = run("inspect", write_rows(tmp_path / "a.jsonl", [{"messages": chat("q\x1b", "same")}] * 4)).out
    assert "rows       4\n" in text and "shared     75%" in text and "\x1b" not in text
    assert text.count("assistant\n[[same<|im_end|>]]") == 3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Start with a command"),
        (["frieze"], "Did you mean freeze"),
        (["inspect", __file__], "--tokenizer_path is required"),
        (["freeze", __file__, "--output_dir", str(FIXTURE)], "never overwrites"),
        (["freeze", "--train-dataset", __file__, "--output_dir", "x", "--mask_mode", "1"], "acts during training"),
    ],
)
def test_mistakes_end_with_one_message(words, message, capsys):
    with pytest.raises(SystemExit, match="1"):
        mydataset.main(words)
    assert message in capsys.readouterr().err


@pytest.fixture
def frozen(tmp_path, run):
    run("freeze", write_chats(tmp_path / "a.jsonl", 40), "--output_dir", tmp_path / "frozen", "--last_turn_only")
    return tmp_path / "frozen"


def test_training_on_frozen_data_tokenises_nothing(tmp_path, frozen, monkeypatch):
    train, eval_sets = load(tmp_path / "a.jsonl", eval_fraction=0.05)
    monkeypatch.delattr(Encoder, "encode_row")
    thawed, thawed_evals = load(frozen, eval_dataset=(str(frozen),))
    assert (all_rows(thawed), len(thawed), list(thawed_evals)) == (all_rows(train), 38, ["validation"])
    assert all_rows(thawed_evals["validation"]) == all_rows(eval_sets["validation"])
    assert load(shutil.copytree(frozen, tmp_path / "moved"))[0].fingerprint == thawed.fingerprint


def test_a_validation_split_that_is_written_to_later_keeps_its_rows(frozen):
    (rows,) = load(frozen)[1].values()
    before = all_rows(rows)
    with open(Path(frozen) / "validation.tokens", "r+b") as file:
        file.write(bytes(64))
    assert all_rows(rows) == before


def test_frozen_data_refuses_another_encoding(frozen):
    for options, message in [
        ({"max_length": 512}, "--max_length 131072, not 512"),
        ({"no_mask": True}, "--no_mask its default, not true"),
        ({"tokenizer": make_tokenizer(plain=["extra"])}, "another tokenizer"),
        ({"tokenizer": make_tokenizer("." + CHATML)}, "another chat template"),
        ({"streaming": True}, "Remove --streaming"),
    ]:
        with pytest.raises(UserError, match=message):
            load(frozen, **options)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("train.tokens", lambda data: b"\x07" + data[1:], "train.tokens has changed"),
        ("validation.tokens", lambda data: data[:-1], "validation.tokens has changed"),
        ("manifest.json", lambda data: data[:-9], "missing or damaged"),
        ("manifest.json", lambda data: data.replace(b'"version": 1', b'"version": 3'), "newer shardtune"),
    ],
)
def test_frozen_data_refuses_a_changed_file(frozen, name, change, message):
    (frozen / name).write_bytes(change((frozen / name).read_bytes()))
    with pytest.raises(UserError, match=message):
        load(frozen)


def test_freezing_protected_data_writes_only_ciphertext(tmp_path, run, token_cache, monkeypatch):
    plain, locked, folder = write_chats(tmp_path / "a.jsonl", 4), tmp_path / "a.jsonl.age", tmp_path / "frozen"
    locked.write_bytes(make_age(Path(plain).read_bytes(), "pw"))
    monkeypatch.setattr("shardtune.data.frozen.encrypt_bytes", make_age)  # the same format, without seconds of scrypt
    monkeypatch.setenv("PASS", "pw")
    run("freeze", locked, "--output_dir", folder, "--eval_fraction", 0)
    assert sorted(path.name for path in folder.iterdir()) == ["manifest.json", "train.tokens.age"]
    assert is_age((folder / "train.tokens.age").read_bytes()) and not list(token_cache.glob("*.tokens"))
    assert [source.protected for source in list_sources(DatasetOptions(train_dataset=(str(folder),)))] == [True]
    assert all_rows(load(folder, password="pw")[0]) == all_rows(load(plain)[0])


def test_freezing_fills_an_empty_folder_and_leaves_nothing_after_a_failure(tmp_path):
    def fail():
        raise OSError(errno.ENOSPC, "No space left")
        yield

    (folder := tmp_path / "frozen").mkdir()
    with pytest.raises(UserError, match=r"Cannot write.*No space left"):
        write_frozen(folder, [("train", fail())], {}, [], None, {})
    assert list(tmp_path.rglob("*")) == [folder]
    write_frozen(folder, [("train", [])], {}, [], None, {})
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["frozen", "manifest.json", "train.tokens"]


def test_format_version_1_still_opens():
    """Never regenerate this folder: it stands for data that users have frozen."""
    label = Labeller(AutoTokenizer.from_pretrained(FIXTURE / "tokenizer"))
    train, eval_sets = load(FIXTURE, tokenizer=label.tokenizer, max_length=64)
    assert [label.replies(train.samples(row)) for row in range(len(train))] == [
        ["one<|im_end|>", "two<|im_end|>"],
        ["23</s>"],
    ]
    assert label.replies(eval_sets["held"].samples(0)) == ["three<|im_end|>"]
