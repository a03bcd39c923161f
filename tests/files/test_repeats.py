"""Data that is stored once but would be read many times."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from files.file_kit import JSONL, make_age, read, read_fields, write

from shardtune.errors import UserError
from shardtune.files import arrow_rows
from shardtune.files.sources import find_sources


def repeat(num_bytes, count):
    return pa.DictionaryArray.from_arrays([0] * count, ["x" * num_bytes])


def test_a_repeated_parquet_value_is_expanded_a_row_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(arrow_rows, "MAX_ROW_CHARS", 2**16)
    pq.write_table(pa.table({"text": repeat(2**17, 200)}), tmp_path / "a.parquet", store_schema=False)
    with (tmp_path / "a.parquet").open("rb") as file:
        assert {batch.num_rows for batch in arrow_rows._read_parquet(file, "a", 0)} == {1}
    assert ["larger than the limit" in row.error for row in read(tmp_path / "a.parquet")] == [True] * 200


def test_a_parquet_row_that_repeats_a_value_is_refused_unexpanded(tmp_path):
    messages = pa.StructArray.from_arrays([repeat(2**20, 400)], ["content"])
    column = pa.ListArray.from_arrays([*range(101), 400], messages)
    pq.write_table(pa.table({"messages": column}), tmp_path / "a.parquet", store_schema=False)
    with pytest.raises(UserError, match="row group 1: the row is larger"):
        read(tmp_path / "a.parquet")


@pytest.mark.parametrize("dictionary_bytes", [200, 2**20])
def test_measuring_dictionaries_changes_no_row(tmp_path, dictionary_bytes):
    chats = [[{"role": "user", "content": f"q{n}"}] * (n % 3) if n % 7 else None for n in range(300)]
    columns = {
        "messages": pa.array(chats),
        "empty": pa.array([None] * 300, pa.string()),
        "large": pa.array([["a", None]] * 300, pa.large_list(pa.large_string())),
        "fixed": pa.array([["a", "b"]] * 300, pa.list_(pa.string(), 2)),
        "map": pa.array([[("k", "v")]] * 300, pa.map_(pa.string(), pa.string())),
        "json": pa.array(['{"a": 1}'] * 300, pa.json_()),
        "category": repeat(1, 300),
    }
    path, rest = tmp_path / "a.parquet", {"map": {"k": "v"}, "json": {"a": 1}, "category": "x"}
    pq.write_table(pa.table(columns), path, 200, dictionary_pagesize_limit=dictionary_bytes, write_batch_size=10)
    rest |= {"empty": None, "large": ["a", None], "fixed": ["a", "b"]}
    assert read_fields(path) == [{"messages": chat, **rest} for chat in chats]


def test_a_glob_does_not_take_a_file_and_its_encrypted_copy(tmp_path):
    write(tmp_path / "a.jsonl", JSONL)
    write(tmp_path / "a.jsonl.age", make_age(JSONL))
    with pytest.raises(UserError, match="count twice"):
        find_sources(f"{tmp_path}/a.*")
