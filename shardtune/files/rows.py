"""Read a source's rows: peel off encryption, archives and compression, then hand each file to its format's reader."""

import io
import itertools
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from shardtune.errors import UserError, explain_os_errors
from shardtune.files import archives
from shardtune.files.age import is_age
from shardtune.files.apps import gather_chats, is_whatsapp, read_whatsapp
from shardtune.files.archives import HEAD_BYTES, ExpandingReader
from shardtune.files.encryption import open_protected
from shardtune.files.faults import MAX_LAYERS, BadRow, notify
from shardtune.files.file_names import pick_data_files, split_name
from shardtune.files.grouping import group_messages
from shardtune.files.json_rows import read_json
from shardtune.files.json_values import is_json_object
from shardtune.files.plans import MAIN_PARTS
from shardtune.files.sources import Source
from shardtune.files.spellings import DEFAULT_SYSTEM, PART_OF_COLUMN, WHOLE_FILE, spell_key
from shardtune.files.tables import read_table
from shardtune.files.text import Entry, read_lines, read_text
from shardtune.files.values import drop_columns
from shardtune.files.where import Sieve
from shardtune.files.workbooks import Sheet, load_sheets, read_sheets
from shardtune.options.conditions import EXCLUDED, Condition
from shardtune.options.config_file import name_program
from shardtune.options.files import FileOptions


class Home(NamedTuple):
    """Where a row is stored, which is where the relative paths of its images start."""

    path: str = ""
    member: str = ""  # of a zip


class Row(NamedTuple):
    index: int  # type: ignore[assignment]  # from 0 within the source, bad rows included
    where: str  # "train.jsonl, line 7", or "train.json, line 1, item 7"
    fields: dict[str, Any]  # as in the file; empty if there is an error
    error: str | None = None  # why the row could not be parsed
    home: Home = Home()

    def __repr__(self) -> str:
        return f"Row({self.index}, {self.where!r}, error={self.error!r})"  # the fields may be protected


class _File(NamedTuple):
    stream: "io.BufferedReader[Any]"
    name: str  # its suffix gives the format
    where: str
    sheets: list[Sheet] | None = None  # if it is a workbook
    entries: Iterator[Entry] | None = None  # if it is one of those sheets
    home: Home = Home()


def read_rows(source: Source, options: FileOptions, password: str | None) -> Iterator[Row]:
    """Yield the rows that --where keeps, lazily. A fault that spoils more than one row raises UserError."""
    num_excluded = 0
    for row in read_every_row(source, options, password):
        if row.error == EXCLUDED:
            num_excluded += 1
        else:
            yield row
    if num_excluded:
        notify(f"{source.path}: --where leaves out {num_excluded:,} rows.")


def read_every_row(source: Source, options: FileOptions, password: str | None, start: int = 0) -> Iterator[Row]:
    """Yield the rows from number `start` on. One that --where leaves out has the error EXCLUDED, and so its number."""
    rows = _read_as_stored(source, options, password, 0 if options.group_by else start)
    if options.where:
        rows = _sift(rows, source, options, password)
    if options.ignore_columns:
        rows = (row._replace(fields=drop_columns(row.fields, options.ignore_columns)) for row in rows)
    if options.group_by:
        messages = ((row.where, row.fields, row.error) for row in rows)
        chats = enumerate(group_messages(messages, options, source.protected))
        rows = (Row(index, *chat, Home(source.files[0])) for index, chat in chats if index >= start)
    own = options.find_own(source.path)
    if own["max_samples"]:
        rows = itertools.islice(rows, max(own["max_samples"] - start, 0))
    if own["columns"]:
        rows = (row._replace(fields=_rename(row.fields, own["columns"])) for row in rows)
    if prompt := own["system_prompt"]:
        rows = (row if row.error else row._replace(fields=row.fields | {DEFAULT_SYSTEM: prompt}) for row in rows)
    yield from rows


def _rename(fields: dict[str, Any], columns: dict[str, str]) -> dict[str, Any]:
    """Name columns after their parts, and leave out those that would rival them."""
    parts = set(columns)
    if parts & {"messages", "text"} or parts >= {"prompt", "completion"}:
        parts |= set(MAIN_PARTS)
    others = (key for key in fields if key not in columns.values() and PART_OF_COLUMN.get(spell_key(key)) not in parts)
    return {key: fields[key] for key in others} | {part: fields[key] for part, key in columns.items() if key in fields}


def _sift(rows: Iterator[Row], source: Source, options: FileOptions, password: str | None) -> Iterator[Row]:
    sieve, num_excluded = Sieve(options.where, options.columns, options.roles), 0
    first_rows = (row.fields for row in _read_as_stored(source, options, password, 0))
    sieve.require_columns(first_rows, source.path, source.protected)
    first_rows.close()
    for row in rows:
        try:
            kept = row.fields if row.error else sieve.keep(row.fields)
        except BadRow as error:
            yield row._replace(fields={}, error=str(error))
            continue
        num_excluded += kept is None
        yield row._replace(error=EXCLUDED) if kept is None else row._replace(fields=kept)
    num_messages = num_excluded if options.group_by else sieve.num_dropped_messages
    if num_messages:
        notify(f"{source.path}: --where leaves out {num_messages:,} messages.")


def _read_as_stored(source: Source, options: FileOptions, password: str | None, start: int) -> Iterator[Row]:
    index = 0
    with explain_os_errors(source.path):
        for file in _split_workbooks(_open_files(source, password), source, options):
            unit, entries = _read_entries(file, options, max(start - index, 0))
            is_mapped = not options.columns.keys().isdisjoint(("role", "content", "text"))
            if unit == "line" and not is_mapped and set(options.group_by) <= {WHOLE_FILE}:
                entries = gather_chats(entries)
            offset = index if source.shards else 0  # a dataset's rows are numbered across its shards
            previous, item = None, 0
            for number, entry in entries:
                item = item + 1 if number == previous else 1  # `json.dump` puts all on one line
                previous = number
                if index >= start:
                    where = f"{file.where}, {'row' if source.shards else unit} {number + offset}"
                    if item > 1:
                        where += f", item {item}"
                    fields, error = ({}, str(entry)) if isinstance(entry, BadRow) else (entry, None)
                    yield Row(index, where, fields, error, file.home)
                index += 1
    if index == 0:
        raise UserError(f"{source.path} holds no rows. Check that it is the right file, and whole.")


def _open_files(source: Source, password: str | None) -> Iterator[_File]:
    for path in source.files:
        with source.open(path) as stream:
            stored_bytes = os.path.getsize(path) if stream.seekable() else 0  # else its rows are in memory
            if not source.protected:
                yield from _unpack(_File(stream, path, source.path, home=Home(path)), stored_bytes, False)
                continue
            plaintexts = open_protected(stream, path, password)
            for name, where in _label_members(list(plaintexts), path, True):
                file = _File(plaintexts[name](), name, where, home=Home(path, name))
                yield from _unpack(file, stored_bytes, True)


def _split_workbooks(files: Iterator[_File], source: Source, options: FileOptions) -> Iterator[_File]:
    for file in files:
        if file.sheets is not None:
            sifted = [Condition.parse(text).path for text in options.where]
            sheets = read_sheets(file.sheets, source.sheet, _list_wanted(options), sifted, file.where, source.protected)
            yield from (file._replace(where=where, entries=entries) for where, entries in sheets)
        elif source.sheet is None:
            yield file
        else:
            raise UserError(f"{file.where} is no workbook, so it has no sheet {source.sheet}. Remove the @ and that.")


def _list_wanted(options: FileOptions) -> list[Any]:
    """Return the columns, beside the usual ones, by which a table's header is recognised."""
    return [*options.columns.values(), *options.more_columns, *options.group_by]


def _label_members(names: list[str], where: str, protected: bool) -> list[tuple[str, str]]:
    """Return an archive's data files, each with its name in messages: a number, if the archive is protected."""
    picked = names if len(names) == 1 else pick_data_files(names, where, protected)
    if len(picked) == 1:
        return [(picked[0], where)]
    return [(name, f"{where}, file {n}" if protected else f"{where}:{name}") for n, name in enumerate(picked, 1)]


def _unpack(file: _File, stored_bytes: int, protected: bool, depth: int = 0) -> Iterator[_File]:
    """Yield the files inside any compression and zip archives. `stored_bytes` is their size on disk."""
    head = file.stream.peek(HEAD_BYTES)
    container = archives.find_container(head)
    nested = UserError(f"{file.where} holds an encrypted file. Unpack it, so that encryption is the outermost layer.")
    if depth > MAX_LAYERS:
        raise UserError(f"{file.where} is packed in more than the limit of {MAX_LAYERS} layers. Unpack it.")
    if is_age(head) or (depth > 0 and ".enc." in f"{os.path.basename(file.name).lower()}."):
        raise nested

    def unpack_inner(inner: Any, name: str, where: str, inner_stored_bytes: int) -> Iterator[_File]:
        # Against the bytes read so far, so that a file which expands too much is refused early, whatever its size.
        count_stored = file.stream.tell if container != "zip" and file.stream.seekable() else lambda: inner_stored_bytes
        with inner:
            stream = io.BufferedReader(ExpandingReader(inner, str(container), count_stored, where), HEAD_BYTES)
            home = file.home._replace(member=name) if container == "zip" else file.home
            yield from _unpack(_File(stream, name, where, home=home), inner_stored_bytes, protected, depth + 1)

    if container in archives.DECOMPRESSORS:
        yield from unpack_inner(archives.DECOMPRESSORS[container](file.stream), file.name, file.where, stored_bytes)
    elif container == "zip":
        stream = archives.make_seekable(file.stream, file.where)
        with archives.open_zip(stream, file.where) as archive:
            members = {member.filename: member for member in archive.infolist() if not member.is_dir()}
            if any(member.flag_bits & 1 for member in members.values()):
                raise nested
            archives.check_expansion(sum(member.file_size for member in members.values()), stored_bytes, file.where)
            if archives.WORKBOOK in members:
                yield file._replace(sheets=load_sheets(stream, archive, stored_bytes, file.where))
                return
            for name, where in _label_members(list(members), file.where, protected):
                share = max(stored_bytes // len(members), min(members[name].compress_size, stored_bytes))
                with archives.explain_damage(where, "zip"):
                    member = archives.open_member(archive, members[name])
                yield from unpack_inner(member, name, where, share)
    else:
        _refuse_unreadable(container, file.where)
        yield file


def _refuse_unreadable(container: str | None, where: str) -> None:
    if container == "image":
        raise UserError(f"{where} is an image. Name the file of rows that refer to it.")
    if container == "tar":
        raise UserError(f"{where} is a tar archive. Unpack it and name the folder.")
    if container == "excel":
        raise UserError(
            f"{where} is an old Office file, or one with Excel's own password. Save it as CSV or .xlsx without a "
            f"password, and protect that with `{name_program('mydataset')} encrypt`."
        )


def _read_entries(file: _File, options: FileOptions, skip: int) -> tuple[str, Iterator[Entry]]:
    """Return what the format numbers (lines or rows), and its entries."""
    if file.entries is not None:
        return "row", file.entries
    head = file.stream.peek(HEAD_BYTES)
    container, kind = archives.find_container(head), split_name(file.name)[1]
    if head.startswith(b"version https://git-lfs"):
        raise UserError(f"{file.where} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if container is not None:
        from shardtune.files.arrow_rows import read_arrow  # pyarrow is slow to import

        return "row", read_arrow(file.stream, container, head, file.where, skip)
    if kind in ("arrow", "excel"):
        name = "Parquet or Arrow" if kind == "arrow" else "a workbook"
        raise UserError(f"{file.where} does not begin as {name} does. Copy it again, or correct its suffix.")
    lines = read_lines(file.stream, options.encoding, file.where)
    if kind in ("csv", "tsv"):
        return "line", read_table(lines, kind, _list_wanted(options), file.where)
    opening = []
    for line in lines:
        opening.append(line)
        if not line.isspace():
            break
    first, lines = "".join(opening).strip(), itertools.chain(opening, lines)
    if kind == "text" and not is_json_object(first):
        if is_whatsapp(first):
            if options.roles:
                return "line", read_whatsapp(lines)
            notify(f"{file.where} is read as plain text. If it is a chat from WhatsApp, name its people with --roles.")
        return "line", read_text(lines, options.text_rows)
    if kind is None and first and not first.startswith(("{", "[")):
        raise UserError(
            f"The format of {file.where} is unknown. Name it with the right suffix, before any for compression or "
            "encryption: .jsonl, .json, .csv, .tsv, .xlsx, .txt or .parquet."
        )
    return "line", read_json(lines, file.where, skip, options.columns.values())
