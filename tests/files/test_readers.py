"""Every format gives the same rows, however it was saved, or an error that says where and why."""

import bz2
import csv
import gzip
import importlib
import io
import json
import lzma
import os
import pickle
import subprocess
import sys
import tarfile
import tracemalloc
import zipfile
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from files.file_kit import JSONL, ROOT, ROWS, make_age, make_enc, read, read_fields, to_jsonl, write
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shardtune.errors import UserError
from shardtune.files import archives, json_rows, json_values, tables, text
from shardtune.files.rows import read_rows
from shardtune.files.sources import find_sources
from shardtune.options.files import FileOptions

zstd = importlib.import_module(archives.ZSTD)
quick = settings(
    derandomize=True, database=None, max_examples=60, deadline=None, suppress_health_check=list(HealthCheck)
)


def to_table(rows, **dialect):
    out = io.StringIO()
    writer = csv.DictWriter(out, list(rows[0]), **({"lineterminator": "\n"} | dialect))
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


def to_parquet(rows):
    out = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), out, row_group_size=2)
    return out.getvalue()


def to_arrow(rows, open_writer=pa.ipc.new_file):
    out, table = io.BytesIO(), pa.Table.from_pylist(rows)
    with open_writer(out, table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    return out.getvalue()


def to_zip(members):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return out.getvalue()


TEXT_FORMATS = {
    "lines.jsonl": to_jsonl,
    "lines.json": to_jsonl,
    "lines.txt": to_jsonl,
    "no_suffix": to_jsonl,
    "array.json": json.dumps,
    "pretty.jsonl": lambda rows: json.dumps(rows, indent=2, ensure_ascii=False),
    "wrapped.json": lambda rows: json.dumps({"version": 1, "tags": ["a"], "data": rows, "info": {}}, indent=1),
    "jq.json": lambda rows: "\n".join(json.dumps(row, indent=2) for row in rows),
    "commas.csv": to_table,
    "semicolons.csv": lambda rows: to_table(rows, delimiter=";"),
    "quoted.csv": lambda rows: to_table(rows, quoting=csv.QUOTE_ALL),
    "tabs.tsv": lambda rows: to_table(rows, delimiter="\t"),
}
FORMATS = {name: lambda rows, dump=dump: dump(rows).encode() for name, dump in TEXT_FORMATS.items()} | {
    "rows.parquet": to_parquet,
    "file.arrow": to_arrow,
    "stream.arrow": lambda rows: to_arrow(rows, pa.ipc.new_stream),
}
WRAPPERS = {
    "": lambda name, data: data,
    ".gz": lambda name, data: gzip.compress(data[:9]) + gzip.compress(data[9:]),
    ".zst": lambda name, data: zstd.compress(data[:9]) + zstd.compress(data[9:]),
    ".bz2": lambda name, data: bz2.compress(data),
    ".xz": lambda name, data: lzma.compress(data, preset=0),
    ".zip": lambda name, data: to_zip({name: data, "README.md": "notes", f"__MACOSX/._{name}": "\0"}),
    ".enc": lambda name, data: make_enc(data),
    ".gz.enc": lambda name, data: make_enc(gzip.compress(data)),
}
cells = st.text(st.sampled_from("ab é漢😀\n\t,;|\"'\\{[\u2028\u2029\x85\x0c")).map(lambda cell: cell + "x")
some_rows = st.lists(st.fixed_dictionaries({"question": cells, "answer": cells}), min_size=1, max_size=5)


@pytest.mark.parametrize("suffix", WRAPPERS)
def test_every_format_reads_inside_every_wrapper(tmp_path, suffix):
    for name, dump in FORMATS.items():
        assert read_fields(write(tmp_path / (name + suffix), WRAPPERS[suffix](name, dump(ROWS)))) == ROWS, name


@pytest.mark.parametrize("name", ["lines.jsonl", "commas.csv", "rows.parquet"])
def test_age_goes_around_any_format(tmp_path, name):
    assert read_fields(write(tmp_path / f"{name}.gz.age", make_age(gzip.compress(FORMATS[name](ROWS))))) == ROWS


@quick
@given(rows=some_rows, start=st.integers(0, 6))
def test_any_text_survives_any_format_and_start_skips_exactly(tmp_path, rows, start):
    for name, dump in FORMATS.items():
        path = write(tmp_path / name, dump(rows))
        whole = read(path)
        assert [(row.index, row.fields) for row in whole] == list(enumerate(rows)), name
        assert read(path, start) == whole[start:] == pickle.loads(pickle.dumps(whole[start:]))


@given(data=st.data(), name=st.sampled_from(list(FORMATS)), suffix=st.sampled_from(["", ".gz", ".zst", ".zip"]))
@settings(quick, max_examples=400)
def test_damage_spoils_only_the_rows_that_it_touches_or_gives_a_user_error(tmp_path, data, name, suffix):
    content = bytearray(WRAPPERS[suffix](name, FORMATS[name](ROWS)))
    assert read_fields(write(tmp_path / (name + suffix), bytes(content))) == ROWS
    at, length = data.draw(st.integers(0, len(content) - 1)), data.draw(st.sampled_from([0, 1, 5, 9999]))
    content[at : at + length] = data.draw(st.binary(max_size=2))
    path = write(tmp_path / (name + suffix), bytes(content))
    try:
        rows = read(path)
        assert all(row.error is None or row.fields == {} for row in rows)
        if suffix in (".gz", ".zip"):  # their checksums leave nothing between whole and refused
            assert [row.fields for row in rows] == ROWS
        elif name == "lines.jsonl" and not suffix:
            lines = zip(ROWS, JSONL.splitlines(), strict=True)
            assert all(row in [own.fields for own in rows] for row, line in lines if line in content.splitlines())
    except UserError as error:
        assert str(path) in str(error) and "gauche" not in str(error)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_encodings_and_line_ends_change_nothing(tmp_path, encoding, newline):
    for name, dump in TEXT_FORMATS.items():
        content = f"\n{dump(ROWS)}\n \n".replace("\n", newline).encode(encoding)
        assert read_fields(write(tmp_path / name, content)) == ROWS, name


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp1251", "Где находится вокзал?"),
        ("cp1250", "Zażółć gęślą jaźń"),
        ("cp1250", "Příliš žluťoučký kůň"),
        ("cp1254", "Istasyon nasıl bulunur?"),
        ("cp1253", "Πού είναι ο σταθμός;"),
        ("gbk", "火车站在哪里"),
        ("shift_jis", "駅はどこですか"),
        ("euc_kr", "기차역이 어디예요"),
        ("mac_roman", "Où est le général"),
    ],
)
def test_other_code_pages_are_detected_or_named(tmp_path, capsys, encoding, words):
    path = write(tmp_path / "a.txt", words.encode(encoding))
    assert read_fields(path, encoding=encoding) == [{"text": words}]
    assert read_fields(write(tmp_path / "b.txt", words), encoding=encoding) == [{"text": words}]
    assert capsys.readouterr().err == ""
    assert read_fields(path) == [{"text": words}]
    note = capsys.readouterr().err
    assert f"{path} is not UTF-8" in note and "--encoding" in note and words not in note


@pytest.mark.parametrize(
    ("encoding", "question", "answer"),
    [
        ("cp1250", "Unde este gara?", "Este lângă piaţă, după pod. Mulţumesc şi o zi bună!"),
        ("cp1250", "Hol van a pályaudvar?", "Menjen előre, és a híd után forduljon balra. Egyszerű."),
        ("cp1257", "Kur yra stotis?", "Ji yra prie upės, už bažnyčios. Ačiū, kad klausėte."),
        ("cp1257", "Kur ir stacija?", "Tā ir pie upes, aiz baznīcas. Ejiet taisni līdz tiltam."),
        ("iso8859_2", "Gdzie jest dworzec?", "Proszę iść prosto, a później skręcić w lewą stronę."),
        ("cp1252", "How much is it?", "It’s £5 – that’s “cheap”."),
        ("cp1252", "Où est le café ?", "\x1b[32mÀ gauche\x1b[0m, après l'église."),
    ],
)
def test_a_code_page_gives_the_right_letters_in_every_format(tmp_path, encoding, question, answer):
    rows = [{"question": question, "answer": answer}]
    for name, dump in TEXT_FORMATS.items():
        assert read_fields(write(tmp_path / name, dump(rows).encode(encoding))) == rows, name


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_named_encoding_leaves_unicode_files_alone(tmp_path, encoding):
    assert read_fields(write(tmp_path / "a.jsonl", to_jsonl(ROWS).encode(encoding)), encoding="cp1251") == ROWS


def test_utf8_rows_survive_being_joined_to_western_ones(tmp_path):
    assert read_fields(write(tmp_path / "a.jsonl", to_jsonl(ROWS * 3).encode("cp1252") + JSONL)) == ROWS * 4


def test_another_code_page_may_begin_after_the_first_mebibyte(tmp_path):
    content = (b"Where is the station? " * 45 + b"\n") * 1100 + "Где находится вокзал?\n".encode("cp1251")
    path = write(tmp_path / "a.txt", content)
    for encoding in (None, "cp1251"):
        assert read_fields(path, text_rows="line", encoding=encoding)[-1] == {"text": "Где находится вокзал?"}


def test_zstd_with_a_long_window_is_read(tmp_path):
    with zstd.open(tmp_path / "a.jsonl.zst", "wb", options={zstd.CompressionParameter.window_log: 28}) as file:
        file.write(JSONL)
    assert read_fields(tmp_path / "a.jsonl.zst") == ROWS


def test_a_late_western_accent_is_announced_and_leaves_utf8_lines_alone(tmp_path, capsys):
    content = (b"a" * 999 + b"\n") * 1100 + "café\n".encode("cp1252") + "naïve\n".encode()
    rows = read_fields(write(tmp_path / "a.txt", content), text_rows="line")
    assert rows[-2:] == [{"text": "café"}, {"text": "naïve"}]
    assert "Windows-1252" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b'{"text": "secret', "not valid JSON"),
        (b"{'text': 'secret'}", "double quotes"),
        (b'{"text": "secret"},', "trailing comma"),
        (b"# secret", "comment"),
        (b'"secret"', "not a JSON object"),
        (b'{"secret": 1, "secret": 2}', "same key twice"),
        (b'{"text": "secret\xff"}', "--encoding"),
        (b'{"text": "secret\\ud83d"}', "lone surrogate"),
        (b'{"text": ' + b"[" * 101 + b"]" * 101 + b"}", "100 levels"),
        (b'{"text": ' + b"[" * 100_000, "100 levels"),
        (b'{"text": ' + b"1" * 5000 + b"}", "digits"),
    ],
    ids=range(11),
)
def test_a_bad_line_is_one_bad_row_wherever_it_stands(tmp_path, line, reason):
    for position in (0, 1, 3):
        lines = JSONL.splitlines()
        lines.insert(position, line)
        rows = read(path := write(tmp_path / "a.jsonl", b"\n".join(lines)))
        bad = rows.pop(position)
        assert bad.where == f"{path}, line {position + 1}" and reason in bad.error and "secret" not in bad.error
        assert [row.fields for row in rows] == ROWS


CHAT = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]


@pytest.mark.parametrize(
    ("document", "rows"),
    [
        ({"messages": CHAT}, [{"messages": CHAT}]),
        ({"messages": CHAT, "tools": [{"name": "f"}]}, [{"messages": CHAT, "tools": [{"name": "f"}]}]),
        ({"text": "a", "links": [{"url": "b"}]}, [{"text": "a", "links": [{"url": "b"}]}]),
        ({"conversations": [{"messages": CHAT}] * 2}, [{"messages": CHAT}] * 2),
        ({"data": [CHAT, CHAT]}, [{"messages": CHAT}] * 2),
        ([CHAT, CHAT], [{"messages": CHAT}] * 2),
    ],
)
def test_a_lone_row_is_told_from_a_wrapper(tmp_path, document, rows):
    for indent in (None, 0, 2):
        assert read_fields(write(tmp_path / "a.json", json.dumps(document, indent=indent))) == rows


def test_rows_of_a_long_array_keep_their_line_numbers(tmp_path):
    rows = read(write(tmp_path / "a.json", json.dumps([{"text": "x" * 500}] * 1000, indent=1)))
    assert [row.where.rpartition(" ")[2] for row in rows] == [str(2 + 3 * index) for index in range(1000)]


@pytest.mark.parametrize(
    "content",
    [
        "Export of May\n\nquestion,answer\na,b\nc,d\n",
        "Export of May;\n;\nquestion;answer\na;b\n;\nc;d\n",
        "Author,Kim\nDate,today\nquestion,answer\na,b\nc,d\n",
        "sep=|\nquestion|answer\na|b\nc|d",
        'question, answer\na, "b"\nc, d\n',
        "question,answer,\n---,---,\na,b,\nc,d,\n\x1a",
        " question ,answer \na,b\nc,d\n",
    ],
)
def test_tables_as_spreadsheets_save_them(tmp_path, capsys, content):
    expected = [{"question": "a", "answer": "b"}, {"question": "c", "answer": "d"}]
    assert read_fields(write(tmp_path / "a.csv", content)) == expected
    assert ("title" in capsys.readouterr().err) == content.startswith(("Export", "Author"))


def test_a_cell_that_spells_a_column_name_is_no_header(tmp_path):
    rows = read_fields(write(tmp_path / "a.csv", "satz,art\nwarum,question\ndarum,answer\n"))
    assert rows == [{"satz": "warum", "art": "question"}, {"satz": "darum", "art": "answer"}]
    assert read_fields(write(tmp_path / "b.csv", "text\na\nanswer\n")) == [{"text": "a"}, {"text": "answer"}]


def test_tsv_without_quoting_keeps_its_quotes(tmp_path):
    rows = read_fields(write(tmp_path / "a.tsv", 'question\tanswer\n"Hi" he said\t"Bye\nc\td\n'))
    assert rows == [{"question": '"Hi" he said', "answer": '"Bye'}, {"question": "c", "answer": "d"}]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("x,y,z", "3 cells"),
        ("x", "1 cells"),
        ('"x"y,z', "quote"),
        ("question,answer", "repeats the header"),
        ("x,#NAME?", "error value"),
        ("```", "code fence"),
    ],
)
def test_a_misshapen_table_row_is_one_bad_row(tmp_path, line, reason):
    first, bad, last = read(write(tmp_path / "a.csv", f'question,answer\na,"b\nb"\n{line}\nc,d\n'))
    assert bad.where.endswith("line 4") and reason in bad.error
    assert (first.fields["answer"], last.fields["answer"]) == ("b\nb", "d")


def test_plain_text_is_a_row_per_file_paragraph_or_line(tmp_path):
    path = write(tmp_path / "a.txt", "\n[1] a\n  b\n\n\nc\u2028d\n")
    expected = {
        "file": ["[1] a\n  b\n\n\nc\u2028d"],
        "paragraph": ["[1] a\n  b", "c\u2028d"],
        "line": ["[1] a", "  b", "c\u2028d"],
    }
    for unit, texts in expected.items():
        assert [fields["text"] for fields in read_fields(path, text_rows=unit)] == texts


def test_a_long_document_is_cut_at_line_ends_and_nothing_is_lost(tmp_path):
    content = "\n".join(f"{number} {'word ' * 200}end" for number in range(2500))
    texts = [fields["text"] for fields in read_fields(write(tmp_path / "a.txt", content))]
    assert len(texts) == 3 and "\n".join(texts) == content


def test_a_zip_of_several_files_is_read_in_order(tmp_path):
    path = write(tmp_path / "a.zip", to_zip({"p10.csv": to_table(ROWS[1:]), "p2.jsonl": to_jsonl(ROWS[:1])}))
    assert read_fields(path) == ROWS
    assert [(row.index, row.where) for row in read(path, start=2)] == [(2, f"{path}:p10.csv, line 4")]


def test_parquet_rows_do_not_inherit_each_others_fields(tmp_path):
    rows = [{"tools": [{"name": "f", "parameters": {key: {"type": "string"}}}]} for key in "ab"]
    assert read_fields(write(tmp_path / "a.parquet", to_parquet(rows))) == rows


def test_arrow_types_become_what_json_would_hold(tmp_path):
    columns = {"a": pa.array([0.1], pa.float32()), "b": pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8()))}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    assert read_fields(tmp_path / "a.parquet") == [{"a": 0.1, "b": {"k": 1}}]


def make_tar():
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.jsonl"))
    return out.getvalue()


FAULTS = {
    "empty.jsonl": (b"", "no rows"),
    "header.csv": (b"question,answer\n", "no rows"),
    "cut.json": (b'[\n{"text": "a"},\n', "line 3: the file ends"),
    "comma.json": (b'[\n{"text": "a"}\n{"text": "b"}\n]', "line 3: .*comma"),
    "splits.json": (json.dumps({"train": ROWS, "test": ROWS}), "second list"),
    "system.json": (json.dumps({"system": "Be brief.", "data": ROWS}), "outside the list"),
    "numbers.json": (json.dumps({"ids": [0] * 100_002, "data": ROWS}), "other than rows"),
    "quote.csv": (b'question,answer\na,"b\nc,d\n', "line 2: a quote"),
    "twice.csv": (b"question,answer,Answer\na,b,c\n", "columns 2 and 3"),
    "cut.jsonl.gz": (gzip.compress(JSONL)[:-4], "cut short"),
    "cut.jsonl.zst": (zstd.compress(JSONL)[:-4], "cut short"),
    "cut.parquet": (to_parquet(ROWS)[:-4], "cut short"),
    "text.parquet": (JSONL, "suffix"),
    "lfs.parquet": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "book.xlsx": (to_zip({"[Content_Types].xml": ""}), "Save it as CSV"),
    "a.tar.gz": (make_tar(), "tar archive"),
    "binary.txt": (bytes(range(256)) * 4, "is binary.*--encoding"),
    "notes.dat": (b"hello", "format .* is unknown"),
    "stray.zip": (to_zip({"a.jsonl": JSONL, "b.dat": "x"}), r"b\.dat"),
    "inner.zip": (to_zip({"a.jsonl.age": make_age(JSONL)}), "outermost"),
    "inner.jsonl.enc.gz": (gzip.compress(make_enc(JSONL)), "outermost"),
    "layers.jsonl.gz": (gzip.compress(gzip.compress(gzip.compress(gzip.compress(gzip.compress(JSONL))))), "layers"),
    "blank.jsonl.gz": (gzip.compress(b"\n" * 2_000_000), "blank lines"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_faulty_file_is_refused_by_name(tmp_path, name):
    content, reason = FAULTS[name]
    with pytest.raises(UserError, match=reason) as raised:
        read(write(tmp_path / name, content))
    assert name in str(raised.value)


@pytest.fixture
def small_rows(monkeypatch):
    for module in (text, json_rows, json_values, tables):
        monkeypatch.setattr(module, "MAX_ROW_CHARS", 1000)


def test_an_oversized_row_is_refused_and_its_neighbours_are_not(tmp_path, small_rows):
    rows = [ROWS[0], {"question": "x" * 5000, "answer": "y"}, ROWS[1]]
    first, bad, last = read(write(tmp_path / "a.jsonl", to_jsonl(rows)))
    assert "limit" in bad.error and [first.fields, last.fields] == ROWS[:2] and last.where.endswith("line 3")
    assert ["limit" in (row.error or "") for row in read(write(tmp_path / "a.txt", "x" * 5000))] == [True]
    for name in ("array.json", "wrapped.json", "commas.csv"):
        with pytest.raises(UserError, match="limit"):
            read(write(tmp_path / name, FORMATS[name](rows)))


def test_endless_empty_table_rows_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_BLANK_LINES", 1000)
    with pytest.raises(UserError, match="empty rows"):
        read(write(tmp_path / "a.csv", "question,answer\n" + ",\n" * 3000))


def test_a_document_may_be_larger_than_a_row(tmp_path, small_rows):
    for document in (ROWS * 2000, {"data": ROWS * 2000}):
        assert read_fields(write(tmp_path / "a.json", json.dumps(document))) == ROWS * 2000


@pytest.mark.parametrize("suffix", [".gz", ".zst", ".zip"])
def test_a_bomb_is_refused(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(archives, "FREE_EXPANSION_BYTES", 2**20)
    with pytest.raises(UserError, match="500 times"):
        read(write(tmp_path / f"a.txt{suffix}", WRAPPERS[suffix]("a.txt", b"a" * 2**23)))


@pytest.fixture
def expanded(monkeypatch):
    """The sizes of all reads from decompressors."""
    sizes, readinto = [], archives.ExpandingReader.readinto
    monkeypatch.setattr(archives.ExpandingReader, "readinto", lambda *args: sizes.append(readinto(*args)) or sizes[-1])
    return sizes


@pytest.mark.parametrize("filler", [" ", "\t" * 900 + "\n", "\ufeff\x1a\r\n", "\xa0"])
@pytest.mark.parametrize(
    ("name", "start"),
    [
        *((name, "") for name in ("a.jsonl", "a.csv", "a.txt")),
        *(("a.json", start) for start in ("[", '{"data": [', '{"text": "a"}\n')),
        ("a.csv", "question,answer\n"),
        ("a.txt", "a\n"),
    ],
)
def test_endless_white_space_is_refused_at_once(tmp_path, small_rows, expanded, name, start, filler):
    content = gzip.compress(start.encode()) + gzip.compress((filler * (2**17 // len(filler))).encode()) * 1000
    with pytest.raises(UserError, match="limit"):
        read(write(tmp_path / f"{name}.gz", content))
    assert sum(expanded) <= 2**21


@pytest.mark.parametrize(
    ("name", "start", "filler"), [("a.json", "", "[]"), ("a.json", "{", '"a":1,'), ("a.csv", "text\n", "," * 99 + "\n")]
)
def test_endless_empty_structure_is_refused(tmp_path, small_rows, monkeypatch, name, start, filler):
    monkeypatch.setattr(json_rows, "_MAX_METADATA_ITEMS", 100)
    with pytest.raises(UserError, match="limit"):
        read(write(tmp_path / name, start + filler * 20_000))


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress, zstd.compress])
def test_expansion_is_judged_by_what_has_been_read(tmp_path, monkeypatch, expanded, small_rows, compress):
    monkeypatch.setattr(archives, "FREE_EXPANSION_BYTES", 2**20)
    monkeypatch.setattr(archives, "MAX_EXPANSION", 20)
    with pytest.raises(UserError, match="20 times"):
        read(write(tmp_path / "a.txt", compress(b"a" * 2**18) * 30_000))
    assert sum(expanded) < 2**23


@pytest.mark.parametrize("start", [0, 2])
def test_rows_that_share_a_line_are_numbered_within_it(tmp_path, start):
    path = write(tmp_path / "a.json", '[{"text": "a"}, {"text": "b"}, 3,\n{"text": "d"}, 5]')
    places = ["line 1", "line 1, item 2", "line 1, item 3", "line 2", "line 2, item 2"]
    assert [row.where for row in read(path, start)] == [f"{path}, {place}" for place in places[start:]]
    assert [row.where for row in read(path, start) if row.error] == [f"{path}, {place}" for place in places[2::2]]


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_zips_member_is_expanded_a_little_at_a_time(tmp_path, method):
    content = JSONL + b"".join(b'{"text": "%d"}\n' % n for n in range(9000))
    with zipfile.ZipFile(tmp_path / "a.zip", "w", method) as archive:
        archive.writestr("a.jsonl", content)
    with open(tmp_path / "a.zip", "rb") as file:
        archive = archives.open_zip(file, "a.zip")
        watched = mock.Mock(wraps=file)
        archive.fp = watched
        member = archives.open_member(archive, archive.infolist()[0])
        assert member.read(2**20) == content
        assert max(call.args[0] for call in watched.read.call_args_list) == 64
    assert len(read_fields(tmp_path / "a.zip")) == 9003


@pytest.mark.parametrize("name", ["lines.jsonl", "lines.jsonl.zst", "pretty.jsonl", "commas.csv"])
def test_memory_does_not_grow_with_the_file(tmp_path, name):
    rows = [{"question": f"{number}", "answer": "x" * 10_000} for number in range(2000)]
    content = FORMATS[name.removesuffix(".zst")](rows)
    if name.endswith(".zst"):  # a frame a row, so that it expands like real text
        content = b"".join(zstd.compress(line) for line in content.splitlines(keepends=True))
    (source,) = find_sources(str(write(tmp_path / name, content)))
    tracemalloc.start()
    num_rows = sum(1 for _ in read_rows(source, FileOptions(), None))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert num_rows == 2000 and peak_bytes < 10e6


def test_importing_the_readers_loads_nothing_heavy():
    code = (
        "import sys, shardtune.files.rows, shardtune.files.layouts, shardtune.files.commands;"
        "print({'torch', 'transformers', 'pyarrow', 'datasets'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True, cwd=ROOT).strip() == "set()"


def test_commands_read_and_print_any_text_under_an_ascii_locale():
    program = (
        "from shardtune.options.parse import run_command; from shardtune.errors import UserError\n"
        "def echo(argv): print(text := input()); raise UserError(text.upper())\n"
        "run_command({'echo': echo}, ['echo'], None)"
    )
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": ""}
    run = subprocess.run(
        [sys.executable, "-c", program], input="café 漢", env=env, cwd=ROOT, capture_output=True, encoding="utf-8"
    )
    assert (run.stdout, run.stderr) == ("café 漢\n", "error: CAFÉ 漢\n")
