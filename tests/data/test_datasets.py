"""Preparing, caching, mixing and sharing rows."""

import collections
import dataclasses
import errno
import fcntl
import json
import os
import pickle
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from data.data_kit import CHATML, Labeller, all_rows, chat, load, make_tokenizer, tool, write_chats, write_rows

from mydataset import SupervisedDataset
from shardtune.data import prepare
from shardtune.errors import UserError
from shardtune.options.data import DatasetOptions
from shardtune.world import World


def questions(dataset):
    label = Labeller()
    texts = (label.decode(dataset.samples(row)[0].input_ids) for row in range(len(dataset)))
    return [text.split("\n")[1].removesuffix("<|im_end|>") for text in texts]


def test_a_second_run_tokenises_nothing_and_any_change_does(tmp_path, preparations):
    path = write_chats(tmp_path / "a.jsonl", 5)
    first, _ = load(path)
    moved, _ = load(write_chats(tmp_path / "elsewhere" / "b.jsonl", 5), num_proc=1, seed=1)
    assert (all_rows(moved), moved.fingerprint, len(preparations)) == (all_rows(first), first.fingerprint, 1)
    changes = {
        "--max_length": load(path, max_length=99),
        "--no_mask": load(path, no_mask=True),
        "--columns": load(path, columns={"messages": "messages"}),
        "tokenizer": load(path, tokenizer=make_tokenizer(plain=["q1"])),
        "chat template": load(path, tokenizer=make_tokenizer("\n." + CHATML)),
        "--train_dataset": load(write_chats(tmp_path / "a.jsonl", 5, "z")),
    }
    assert len(preparations) == 1 + len(changes)
    for key, (dataset, _) in changes.items():
        assert {name for name, _ in dataset.fingerprint.items() ^ first.fingerprint.items()} == {key}


def test_a_failure_leaves_nothing_in_the_cache(tmp_path, token_cache):
    load(path := write_chats(tmp_path / "a.jsonl", 5))
    (cached,) = token_cache.glob("*.tokens")
    with pytest.raises(UserError, match="line 1"):
        load(write_rows(tmp_path / "bad.jsonl", [{"messages": 3}]))
    assert list(token_cache.glob("*.tokens*")) == [cached]
    with pytest.raises(UserError, match=r"Cannot write the token cache.*--cache_dir"):
        load(path, cache_dir=path)


def test_what_killed_runs_left_in_the_cache_is_removed_once_it_is_old(tmp_path, token_cache):
    token_cache.mkdir()
    for name in (".old.partial", "old.tokens-partial", ".recent.partial"):
        (token_cache / name).touch()
        if "old" in name:
            os.utime(token_cache / name, (0, 0))
    load(write_chats(tmp_path / "a.jsonl", 2))
    assert [path.name for path in token_cache.glob("*partial")] == [".recent.partial"]


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_the_cache_works_on_a_file_system_without_locks(tmp_path, token_cache, monkeypatch, number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert questions(load(write_chats(tmp_path / "a.jsonl", 2))[0]) == ["q0", "q1"]
    assert len(list(token_cache.glob("*.tokens"))) == 1


def test_parallel_workers_give_the_same_rows_and_the_first_error(tmp_path, monkeypatch):
    monkeypatch.setattr(prepare, "_CHUNK_BYTES", 500)
    rows = [{"messages": chat(f"q{n}", "a" * (n % 40 + 1))} if n % 50 != 49 else {"odd": 1} for n in range(200)]
    path = write_rows(tmp_path / "a.jsonl", rows)
    one, two = (load(path, num_proc=n, skip_bad_rows=True, cache_dir=str(tmp_path / str(n)))[0] for n in (1, 2))
    assert all_rows(one) == all_rows(two)
    assert [two.locate(row)[1] for row in range(len(two))] == [n for n in range(200) if n % 50 != 49]
    with pytest.raises(UserError, match=r"a\.jsonl, line 50: .*--skip_bad_rows"):
        load(path, num_proc=2)


def test_losses_are_reported_on_every_run(tmp_path, capsys):
    path = tmp_path / "a.jsonl"
    write_rows(path, [{"messages": chat(*pair)} for pair in [("q", "a"), ("q", "7" * 99), ("7" * 99, "a")]])
    path.write_text(path.read_text() + "{broken\n")
    for how in ("tokenised", "cached"):
        assert len(load(path, max_length=40, skip_bad_rows=True)[0]) == 2
        report = capsys.readouterr().err
        for part in (how, "of 4 rows read", "1 cut at", "1 dropped because", "1 skipped as bad", "a.jsonl, line 4"):
            assert part in report
    with pytest.raises(UserError, match=r"no row to train.*3 dropped because --max_length.*"):
        load(path, max_length=3, skip_bad_rows=True)


def test_unicode_line_separators_stay_inside_their_row(tmp_path):
    reply, label = "a\u2028b\u2029c\x85d", Labeller()
    dataset, _ = load(write_rows(tmp_path / "a.jsonl", [{"messages": chat("q", reply)}]))
    assert len(dataset) == 1 and label.replies(dataset.samples(0)) == [reply + "<|im_end|>"]


def test_a_row_renders_the_same_alone_or_among_rows_with_other_tools(tmp_path):
    rows = [{"messages": chat("q", "a"), "tools": [tool("f", field)]} for field in ("x", "y")]
    alone = [all_rows(load(write_rows(tmp_path / "one.jsonl", [row]), sample_format="chatml")[0])[0] for row in rows]
    assert all_rows(load(write_rows(tmp_path / "both.jsonl", rows), sample_format="chatml")[0]) == alone


def test_eval_sets_have_distinct_names_and_all_their_labels(tmp_path):
    rows = [{"messages": chat(f"q{n}", "7" * 29)} for n in range(4)]
    paths = tuple(write_rows(tmp_path / name, rows) for name in ("a/val.jsonl", "b/val.jsonl", "validation.jsonl"))
    train, eval_sets = load(paths[0], eval_dataset=paths, eval_fraction=0.25, mask_mode=1)
    assert list(eval_sets) == ["a_val", "b_val", "validation_2", "validation"]
    assert {dataset.samples(0)[0].num_labels for dataset in eval_sets.values()} == {30}
    assert train.samples(0)[0].num_labels == 14


def test_weights_repeat_or_thin_each_entry_and_never_touch_held_out_rows(tmp_path):
    paths = [write_chats(tmp_path / f"{name}.jsonl", 20, name) for name in "abc"]
    counts = collections.Counter(questions(load(*paths, dataset_weights=("2", "0.25", "1.5"))[0]))
    copies = {name: sorted(count for text, count in counts.items() if text[0] == name) for name in "abc"}
    assert copies == {"a": [2] * 20, "b": [1] * 5, "c": [1] * 10 + [2] * 10}

    def split(seed):
        train, eval_sets = load(*paths, dataset_weights=("3", "1", "1"), eval_fraction=0.2, seed=seed)
        return set(questions(train)), questions(eval_sets["validation"])

    train, held_out = split(0)
    assert (len(train), len(held_out), len(train | set(held_out))) == (48, 12, 60)
    assert split(0) == (train, held_out) != split(1)


def test_the_pieces_of_a_text_are_held_out_together(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"text": str(digit) * 30} for digit in range(5)])
    train, eval_sets = load(path, max_length=8, eval_fraction=0.01)
    origins = [{data.locate(row)[1] for row in range(len(data))} for data in (train, eval_sets["validation"])]
    assert (len(train), [len(rows) for rows in origins], origins[0] & origins[1]) == (20, [4, 1], set())
    with pytest.raises(UserError, match="at least two rows"):
        load(write_chats(tmp_path / "one.jsonl", 1), eval_fraction=0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset_weights": ("1", "2")}, "--dataset_weights takes one number"),
        ({"dataset_weights": ("x",)}, "--dataset_weights takes one number"),
        ({"dataset_weights": ("0",)}, "--dataset_weights takes one number"),
        ({"streaming": True, "eval_fraction": 0.1}, "Set it to 0, and give --eval_dataset"),
        ({"no_mask": True, "mask_mode": 1}, "Keep one"),
        ({"min_completion_tokens": 1024, "max_length": 1024}, "below --max_length"),
        ({"template_kwargs": {"tools": 1}}, "cannot set tools"),
        ({"given": frozenset({"shuffle_buffer"})}, "needs --streaming"),
    ],
)
def test_options_that_make_no_sense(options, message):
    with pytest.raises(UserError, match=message):
        DatasetOptions(train_dataset=("a.jsonl",), **options).check()


def test_the_public_class_feeds_a_data_loader(tmp_path):
    forgetful = CHATML.replace("{{ m.content }}", "{{ '!' if loop.last and m.role != 'user' }}{{ m.content }}")
    path = write_rows(tmp_path / "a.jsonl", [{"messages": chat("q", "1", "q", "22")}, {"messages": chat("q", "333")}])
    dataset = SupervisedDataset(Path(path), make_tokenizer(forgetful), max_length=64)
    replies = [dataset.tokenizer.decode(item["labels"][item["labels"] != -100]) for item in dataset]
    assert replies == ["!1<|im_end|>", "!22<|im_end|>", "!333<|im_end|>"]
    assert [dataset.locate(index)[1] for index in range(3)] == [0, 0, 1]
    assert all_rows(pickle.loads(pickle.dumps(dataset))) == all_rows(dataset)
    (batch,) = torch.utils.data.DataLoader(dataset, batch_size=3, collate_fn=dataset.collate)
    assert batch["attention_mask"].sum(1).tolist() == dataset.measure_rows().tolist()
    assert (batch["labels"][batch["attention_mask"] == 0] == -100).all()
    assert len(SupervisedDataset(path, make_tokenizer(forgetful), last_turn_only=True)) == 2
    with pytest.raises(UserError, match="--overlong takes truncate"):
        SupervisedDataset(path, make_tokenizer(), overlong="cut")


@dataclasses.dataclass
class ThreadWorld(World):
    """Ranks as threads, so that several nodes fit in a quick test."""

    barrier: threading.Barrier = None
    box: list = None

    def gather(self, value):
        self.box[self.rank] = value
        self.barrier.wait()
        values = list(self.box)
        self.barrier.wait()
        return values

    def agree(self, *values):
        return list(map(max, zip(*self.gather(values), strict=True)))

    def broadcast(self, value, source=0):
        return self.gather(value)[source]


def run_on_two_nodes(function):
    barrier, box = threading.Barrier(4, timeout=30), [None] * 4
    worlds = [ThreadWorld(rank, 4, rank % 2, 2, barrier=barrier, box=box) for rank in range(4)]
    own = threading.local()
    ranks = types.SimpleNamespace(is_initialized=lambda: True, get_rank=lambda: own.rank)  # for `announce`

    def run(world):
        own.rank = world.rank
        return function(world)

    with mock.patch("shardtune.world.dist", ranks), ThreadPoolExecutor(4) as pool:
        return [future.exception() or future.result() for future in [pool.submit(run, w) for w in worlds]]


@pytest.mark.parametrize("shared_disk", [True, False])
def test_each_disk_is_prepared_once(tmp_path, preparations, capsys, shared_disk):
    path = write_chats(tmp_path / "a.jsonl", 9)

    def prepare_rank(world):
        cache_dir = str(tmp_path / f"cache{0 if shared_disk else world.rank // 2}")
        train, _ = load(path, world=world, cache_dir=cache_dir, eval_fraction=0.3)
        return json.dumps([train.fingerprint, all_rows(train)])

    assert len(set(run_on_two_nodes(prepare_rank))) == 1
    assert len(preparations) == (1 if shared_disk else 2)
    assert capsys.readouterr().err.count("9 rows") == 1


def test_a_fault_on_one_node_ends_every_rank(tmp_path):
    paths = [write_chats(tmp_path / "a.jsonl", 3), write_rows(tmp_path / "b.jsonl", [{"messages": 3}])]
    results = run_on_two_nodes(lambda world: load(paths[world.rank // 2], world=world))
    assert all(isinstance(error, UserError) and "On rank 2" in str(error) for error in results)


def test_nodes_that_tokenise_the_same_data_differently_are_refused(tmp_path):
    path, dated = write_chats(tmp_path / "a.jsonl", 3), "{{ strftime_now('%f') }}" + CHATML

    def prepare_rank(world):
        return load(path, world=world, tokenizer=make_tokenizer(dated), cache_dir=str(tmp_path / str(world.rank // 2)))

    assert all("made different tokens" in str(error) for error in run_on_two_nodes(prepare_rank))
