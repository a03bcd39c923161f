"""Streaming gives the prepared rows, in an order that a saved state continues exactly."""

import collections
import json

import pytest
from data.data_kit import Labeller, all_rows, as_lists, chat, load, write_chats, write_rows

from shardtune.data.encode import RowEncoder
from shardtune.data.load import list_sources
from shardtune.errors import UserError
from shardtune.options.data import DatasetOptions


def take_epoch(stream, num_rows=4):
    epoch, rows = stream.epoch, []
    while stream.epoch == epoch:
        taken = stream.take(num_rows)
        assert len(taken) == num_rows or (taken and stream.epoch > epoch)
        rows += map(as_lists, taken)
    return rows


@pytest.fixture
def entries(tmp_path):
    for shard in "ab":
        write_chats(tmp_path / "shards" / f"{shard}.jsonl", 7, shard)
    mixed = [{"text": "0123456789" * 9}, {"odd": 1}, {"messages": chat("long", "7" * 99)}, {"text": "short"}]
    return str(tmp_path / "shards"), write_rows(tmp_path / "mixed.jsonl", mixed)


OPTIONS = {"max_length": 48, "skip_bad_rows": True, "mask_mode": 1, "dataset_weights": ("1", "2")}


@pytest.mark.parametrize("num_rows", [1, 2, 5])
def test_each_epoch_is_the_prepared_rows_in_a_new_order(entries, token_cache, num_rows):
    stream, _ = load(*entries, streaming=True, shuffle_buffer=6, **OPTIONS)
    first = take_epoch(stream, num_rows)
    assert "of 18 rows read, 1 cut at --max_length; 1 longer than --max_length and split; 1 skip" in stream.report()
    second = take_epoch(stream, num_rows)
    assert not token_cache.exists()
    assert first != second and sorted(first) == sorted(second) == sorted(all_rows(load(*entries, **OPTIONS)[0]))
    assert first == take_epoch(load(*entries, streaming=True, shuffle_buffer=6, **OPTIONS)[0], 100)


def test_a_buffer_of_one_keeps_the_file_order(entries):
    assert take_epoch(load(entries[0], streaming=True, shuffle_buffer=1)[0]) == all_rows(load(entries[0])[0])


@pytest.mark.parametrize("shuffle_buffer", [1, 5, 100])
def test_restoring_at_any_step_continues_exactly(entries, shuffle_buffer):
    stream, resumed = (load(*entries, streaming=True, shuffle_buffer=shuffle_buffer, **OPTIONS)[0] for _ in range(2))

    def step(stream):
        return [as_lists(row) for row in stream.take(2)], stream.epoch, stream.report()

    states, steps = zip(*[(json.dumps(stream.state()), step(stream)) for _ in range(26)], strict=True)
    assert steps[-1][1] == 2
    for start in range(23):
        resumed.restore(json.loads(states[start]))
        assert tuple(step(resumed) for _ in range(4)) == steps[start : start + 4]
    with pytest.raises(UserError, match="version 2"):
        resumed.restore({"version": 2})


def test_only_a_buffer_of_rows_is_read_ahead(tmp_path, monkeypatch):
    path, encoded, encode_row = write_chats(tmp_path / "a.jsonl", 500), [], RowEncoder.encode_row
    monkeypatch.setattr(RowEncoder, "encode_row", lambda *args: (encoded.append(1), encode_row(*args))[1])
    stream, _ = load(path, streaming=True, shuffle_buffer=10)
    stream.take(300)
    assert (len(encoded), len(stream.state()["buffer"])) == (310, 10)
    stream.restore(stream.state())
    assert len(encoded) == 320


def test_entries_are_mixed_by_weight_throughout_the_epoch(tmp_path):
    paths = write_chats(tmp_path / "a.jsonl", 400, "X"), write_chats(tmp_path / "b.jsonl", 50, "Y")
    stream, _ = load(*paths, streaming=True, shuffle_buffer=8, dataset_weights=("0.5", "2"))
    label = Labeller()
    names = ["X" if "X" in label.decode(row[0][0]) else "Y" for row in take_epoch(stream)]
    assert names.count("Y") == 100 and 170 < names.count("X") < 230
    for start in range(0, 240, 60):
        assert 12 < collections.Counter(names[start : start + 60])["Y"] < 30


def test_the_fingerprint_follows_the_data(tmp_path):
    def fingerprint(name, prefix):
        return load(write_chats(tmp_path / name, 3, prefix), streaming=True)[0].fingerprint

    assert fingerprint("a.jsonl", "x") == fingerprint("b.jsonl", "x") != fingerprint("a.jsonl", "y")


def test_what_cannot_be_streamed(tmp_path):
    (tmp_path / "a.jsonl.enc").write_bytes(bytes(40))
    with pytest.raises(UserError, match=r"is protected.*Remove --streaming"):
        list_sources(DatasetOptions(train_dataset=(str(tmp_path / "a.jsonl.enc"),), streaming=True))
    with pytest.raises(UserError, match=r"no row to train on.*3 dropped"):
        load(write_chats(tmp_path / "b.jsonl", 3), streaming=True, max_length=2)
