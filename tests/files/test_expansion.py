"""Parquet and Arrow files that expand without bound are refused within little memory. Honest ones are read."""

import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from files.file_kit import ROOT, read_fields

from shardtune.files import archives, arrow_rows
from shardtune.files.arrow_sizes import count_longest_row, measure

MEGABYTE = "x" * 2**20
# The limits are a sixteenth of the real ones here, so that the files are quick to write.
UNDER_A_CAP = """
import json, os, resource, sys, psutil
os.environ["ARROW_DEFAULT_MEMORY_POOL"] = "system"  # mimalloc reserves a gigabyte at once
from shardtune.files import faults
faults.MAX_ROW_CHARS //= 16
faults.FREE_EXPANSION_BYTES //= 16
import pyarrow as pa
from shardtune.errors import UserError
from shardtune.files.arrow_rows import read_arrow
resource.setrlimit(resource.RLIMIT_AS, [psutil.Process().memory_info().vms + 2**30] * 2)
for path in sys.argv[1:]:
    with open(path, "rb") as file:
        try:
            outcome = repr(next(read_arrow(file, path.split(".")[-1], file.peek(), "FILE", 0)))[:50]
        except UserError as error:
            outcome = str(error)
    print(json.dumps([outcome, pa.default_memory_pool().max_memory()]))
"""


def as_list(values, num_short_rows=0):
    return pa.LargeListArray.from_arrays([*range(num_short_rows + 1), len(values)], values)


def repeat(value, count):
    return pa.DictionaryArray.from_arrays(np.zeros(count, np.int32), value)


def write_arrow(path, table, open_writer=pa.ipc.new_file, compression=None):
    with open_writer(path, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table)
    return path


def test_what_expands_past_the_limits_is_refused_before_it_is_expanded(tmp_path):
    zeros, text = pa.array(np.zeros(2**22, np.int8)), pa.array([MEGABYTE])
    nulls = pa.Array.from_buffers(pa.null(), 2**30, [None])
    runs = pa.RunEndEncodedArray.from_arrays([2**20], text)
    view = text.cast(pa.string_view()).buffers()
    views = pa.Array.from_buffers(pa.string_view(), 9999, [None, pa.py_buffer(view[1].to_pybytes() * 9999), view[2]])
    long_text = pa.array([MEGABYTE * 48])
    row, file = "row is larger than the limit", "over 500 times its size"
    parquet = [
        ([as_list(zeros)], {}, row),
        ([as_list(zeros, 5000)], {"data_page_version": "2.0"}, row),
        ([as_list(as_list(pa.nulls(2**22)))], {}, row),
        ([as_list(zeros[: 2**17])] * 20, {}, row),
        ([as_list(repeat(text, 9999))], {}, row),
        ([repeat(text, 9999)], {}, file),
        ([pa.ListArray.from_arrays(range(0, 2**22 + 1, 2**17), zeros)], {}, file),
        ([pa.concat_arrays([long_text, pa.array(["a"] * 99)])], {"compression": "zstd"}, file),
    ]
    arrow = [
        (as_list(nulls), row),
        (as_list(pa.StructArray.from_arrays([nulls], ["a"]), 100), row),
        (pa.FixedSizeListArray.from_arrays(nulls, 2**30), row),
        (as_list(runs), row),
        (as_list(repeat(text, 9999)), row),
        (as_list(repeat(as_list(nulls[:9999]), 9999)), row),
        (as_list(pa.ListViewArray.from_arrays([0] * 9999, [1] * 9999, text)), row),
        (as_list(pa.UnionArray.from_dense(zeros[:9999], zeros[:9999].cast(pa.int32()), [text])), row),
        (as_list(views), row),
        *((column, file) for column in (runs, repeat(text, 9999), views, nulls)),
    ]
    cases = {}
    for number, (columns, settings, reason) in enumerate(parquet):
        table = pa.table(columns, [f"c{index}" for index in range(len(columns))])
        pq.write_table(table, path := tmp_path / f"{number}.parquet", store_schema=False, **settings)
        cases[path] = reason
    for number, (column, reason) in enumerate(arrow):
        cases[write_arrow(tmp_path / f"{number}.arrow", pa.table({"a": column}))] = reason
    for open_writer in (pa.ipc.new_file, pa.ipc.new_stream):
        for number, column in enumerate([long_text, repeat(long_text, 1)]):
            path = tmp_path / f"{open_writer.__name__}{number}.arrow"
            cases[write_arrow(path, pa.table({"a": column}), open_writer, "zstd")] = file
    run = subprocess.run([sys.executable, "-c", UNDER_A_CAP, *cases], cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    for (path, reason), line in zip(cases.items(), run.stdout.splitlines(), strict=True):
        outcome, peak_bytes = json.loads(line)
        assert reason in outcome and peak_bytes < 2**25, path.name


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("compression", ["none", "snappy", "gzip", "brotli", "zstd", "lz4"])
def test_the_longest_row_is_counted_across_pages(tmp_path, version, compression):
    for longest in (5, 3000):
        lists = [list(range(n % 4)) if n % 9 else None for n in range(400)]
        lists[77] = list(range(longest))
        table = pa.table({"flat": lists, "nested": [[[str(n) for n in own or []], ["a"]] for own in lists]})
        settings = {"data_page_size": 100, "write_batch_size": 50, "write_page_checksum": True}
        pq.write_table(table, tmp_path / "a", data_page_version=version, compression=compression, **settings)
        group = pq.read_metadata(tmp_path / "a").row_group(0)
        with (tmp_path / "a").open("rb") as file:
            assert [count_longest_row(file, group.column(n), n + 1) for n in (0, 1)] == [longest, longest + 1]


def test_a_slice_is_measured_without_its_neighbours():
    texts = pa.array([MEGABYTE, "a" * 1000, MEGABYTE])
    for array in (
        texts,
        texts.cast(pa.string_view()),
        texts.dictionary_encode(),
        pa.RunEndEncodedArray.from_arrays([1, 2, 3], texts),
        pa.FixedSizeListArray.from_arrays(texts, 1),
        pa.ListViewArray.from_arrays([0, 1, 2], [1, 1, 1], texts),
        pa.MapArray.from_arrays([0, 1, 2, 3], pa.array(list("abc")), texts),
        pa.UnionArray.from_sparse(pa.array([0] * 3, pa.int8()), [texts]),
        pa.UnionArray.from_dense(pa.array([0] * 3, pa.int8()), pa.array([0, 1, 2], pa.int32()), [texts]),
    ):
        assert 1000 <= measure(array.slice(1, 1), 2**30) < 1200, array.type


def test_honest_repeats_are_read_far_past_the_free_size(tmp_path, monkeypatch):
    monkeypatch.setattr(arrow_rows, "MAX_ROW_CHARS", 2**17)
    monkeypatch.setattr(archives, "FREE_EXPANSION_BYTES", 2**17)
    rows = [{"system": "s" * 20_000, "attention_mask": [1] * 500, "prompt": str(n)} for n in range(500)]
    table = pa.Table.from_pylist(rows)
    pq.write_table(table, tmp_path / "a.parquet")
    delta = {"use_dictionary": False, "column_encoding": {"system": "DELTA_BYTE_ARRAY"}}
    pq.write_table(table, tmp_path / "b.parquet", **delta)
    write_arrow(tmp_path / "a.arrow", table, pa.ipc.new_file, "lz4")
    table = table.set_column(0, "system", table["system"].dictionary_encode())
    write_arrow(tmp_path / "b.arrow", table, pa.ipc.new_stream, "lz4")
    for name in ("a.parquet", "b.parquet", "a.arrow", "b.arrow"):
        assert read_fields(tmp_path / name) == rows, name
