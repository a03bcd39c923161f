"""Read Parquet and Arrow files a few rows at a time, undoing what a shared schema does to each row."""

import io
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shardtune.errors import UserError
from shardtune.files import arrow_sizes
from shardtune.files.archives import HEAD_BYTES, check_expansion, explain_damage, make_seekable
from shardtune.files.arrow_sizes import VALUE_BYTES
from shardtune.files.faults import MAX_MEMORY_BYTES, MAX_ROW_CHARS, ROW_TOO_LARGE, BadRow
from shardtune.files.json_values import parse_json
from shardtune.files.text import Entry

_BATCH_ROWS = 64
_MAX_EXPANDED_BYTES = 8 * MAX_ROW_CHARS  # a row is not even built past this, so it cannot be skipped
_FREE_ROW_BYTES = 2**17  # every row may repeat a long system prompt, which is stored once


class _Expansion:
    """Adds up what a file expands to, and refuses it past the limit."""

    def __init__(self, where: str, stored_bytes: int) -> None:
        self.where, self.stored_bytes, self.num_bytes = where, stored_bytes, 0

    def add(self, num_bytes: int) -> None:
        self.num_bytes += num_bytes
        check_expansion(self.num_bytes, self.stored_bytes, self.where, "save it as JSONL")

    def add_rows(self, num_bytes: int, num_rows: int) -> None:
        self.add(max(num_bytes - _FREE_ROW_BYTES * num_rows, 0))

    def add_block(self, num_bytes: int) -> None:
        """For what may be held whole."""
        self.add(num_bytes)
        if num_bytes > MAX_MEMORY_BYTES:
            raise UserError(
                f"{self.where} has a row group or batch past the limit of {MAX_MEMORY_BYTES >> 30} GiB. "
                "Write smaller ones."
            )


def read_arrow(stream: IO[bytes], container: str, head: bytes, where: str, skip: int) -> Iterator[Entry]:
    """The first `skip` rows are yielded empty; whole row groups of them are not even read."""
    try:
        with explain_damage(where, container.title()):
            if container == "parquet" or head.startswith(b"ARROW1"):
                stream = make_seekable(stream, where)
                expansion = _Expansion(where, stream.seek(0, io.SEEK_END))
                if container == "parquet":
                    batches = _read_parquet(stream, where, skip)
                else:
                    batches = _read_file(stream, expansion)
            else:
                expansion = _Expansion(where, 0)
                batches = pa.ipc.open_stream(_MeasuredStream(stream, expansion))
            yield from _number_rows(batches, skip, expansion)
    except MemoryError:
        raise UserError(
            f"{where} has a row or a group of rows that the memory cannot hold. Write smaller ones."
        ) from None


def _number_rows(batches: Iterator[Any], skip: int, expansion: _Expansion) -> Iterator[Entry]:
    number = 0
    for batch in batches:
        num_rows = batch if isinstance(batch, int) else batch.num_rows
        expansion.add(VALUE_BYTES * num_rows)
        num_skipped = min(max(skip - number, 0), num_rows)
        yield from ((number + offset + 1, {}) for offset in range(num_skipped))
        if num_skipped < num_rows:
            yield from enumerate(_convert(batch.slice(num_skipped), expansion), number + num_skipped + 1)
        number += num_rows


def _read_file(stream: IO[bytes], expansion: _Expansion) -> Iterator[Any]:
    file = pa.ipc.open_file(stream)
    for message in arrow_sizes.list_messages(stream):
        expansion.add_block(arrow_sizes.measure_message(message))
    return (file.get_batch(index) for index in range(file.num_record_batches))


class _MeasuredStream(io.RawIOBase):
    """An Arrow stream, each of whose messages is measured before the reader can decompress it."""

    def __init__(self, stream: IO[bytes], expansion: _Expansion) -> None:
        self._messages, self._expansion = pa.ipc.MessageReader.open_stream(stream), expansion
        self._current = pa.BufferReader(b"")

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> Any:
        if size and self._current.tell() == self._current.size():
            if (message := next(self._messages, None)) is None:
                return b""
            self._current = pa.BufferReader(message.serialize())
            self._expansion.stored_bytes += self._current.size()
            self._expansion.add_block(arrow_sizes.measure_message(message))
        return self._current.read_buffer(size)


def _read_parquet(stream: IO[bytes], where: str, skip: int) -> Iterator[Any]:
    """Yield batches, or just the row count of a group that lies wholly before `skip`."""
    settings = {"buffer_size": HEAD_BYTES, "pre_buffer": False, "page_checksum_verification": True}
    file, foreseen = pq.ParquetFile(stream, **settings), _Expansion(where, stream.seek(0, io.SEEK_END))
    strings = [index for index, column in enumerate(file.schema) if column.physical_type == "BYTE_ARRAY"]
    unexpanded = pq.ParquetFile(stream, metadata=file.metadata, read_dictionary=strings, **settings)
    fixed_bytes = arrow_sizes.measure_fixed(pa.struct(file.schema_arrow))
    foreseen.add(VALUE_BYTES * file.metadata.num_rows)

    def fit_rows(row_bytes: int, index: int) -> int:
        if row_bytes > _MAX_EXPANDED_BYTES:
            raise UserError(f"{where}, row group {index + 1}: {ROW_TOO_LARGE}")
        return min(max(MAX_ROW_CHARS // max(row_bytes, 1), 1), _BATCH_ROWS)

    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        if group.total_byte_size > 4 * MAX_ROW_CHARS * max(group.num_rows, 1):
            raise UserError(f"{where}, row group {index + 1}: {ROW_TOO_LARGE}")
        foreseen.add_block(group.total_byte_size)
        if skip >= group.num_rows:
            yield group.num_rows
        else:
            rows_per_megabyte = max(2**20 * group.num_rows // max(group.total_byte_size, 1), 1)
            list_bytes, longest_bytes = _measure_lists(stream, file.schema, group)
            row_bytes = fixed_bytes + longest_bytes
            num_rows = min(fit_rows(row_bytes, index), rows_per_megabyte)
            foreseen.add_rows(list_bytes, group.num_rows)
            row_bytes += sum(_bound_strings(unexpanded, index, column, num_rows, foreseen) for column in strings)
            num_rows = min(fit_rows(row_bytes, index), num_rows)
            yield from file.iter_batches(num_rows, row_groups=[index], use_threads=False)
        skip -= group.num_rows


def _measure_lists(stream: IO[bytes], schema: Any, group: Any) -> tuple[int, int]:
    """Return the bytes of a group's lists, and a bound on one row's. A few bytes can hold a run of any length."""
    lists = []
    for index, column in enumerate(schema):
        if column.max_repetition_level:
            lists.append((max(column.length, VALUE_BYTES), column.max_repetition_level, group.column(index)))
    if (total := sum(width * chunk.num_values for width, _, chunk in lists)) <= MAX_ROW_CHARS:
        return total, 0  # no batch can be too large
    return total, sum(width * arrow_sizes.count_longest_row(stream, chunk, level) for width, level, chunk in lists)


def _bound_strings(file: Any, group: int, column: int, batch_rows: int, foreseen: _Expansion) -> int:
    """Bound what a row takes from a column of strings. The group's size counts a repeated value only once."""
    chunk, largest, num_entries = file.metadata.row_group(group).column(column), 0, 0
    is_flat = not file.schema.column(column).max_repetition_level
    if "DELTA_BYTE_ARRAY" in chunk.encodings:  # each value may repeat the one before it
        return min(chunk.total_uncompressed_size, MAX_ROW_CHARS // len(file.schema))
    if not any("DICTIONARY" in encoding for encoding in chunk.encodings):
        return 0
    try:
        for batch in file.reader.iter_batches(batch_rows, [group], [column], use_threads=False):
            values, rows = batch.column(0), np.arange(batch.num_rows)
            while pa.types.is_nested(values.type):
                if pa.types.is_struct(values.type):
                    values = values.field(0)
                else:
                    rows, values = np.repeat(rows, values.value_lengths().fill_null(0)), values.flatten()
            if not pa.types.is_dictionary(values.type) or not len(values.dictionary):
                largest = max(largest, values.nbytes // batch.num_rows)
                continue
            lengths = pc.binary_length(values.dictionary)
            if is_flat and (largest := max(largest, pc.max(lengths).as_py())) <= _FREE_ROW_BYTES:
                break
            sizes = np.bincount(rows, lengths.take(values.indices).fill_null(0).to_numpy())
            if (largest := max(largest, int(sizes.max(initial=0)))) > _MAX_EXPANDED_BYTES:
                break
            foreseen.add_rows(int(sizes.sum()), batch.num_rows)
            if 0 < num_entries < len(lengths):  # the writer gave up its dictionary, and the rest is stored in full
                break
            num_entries = len(lengths)
    except pa.ArrowNotImplementedError:  # some nested types cannot be read as dictionaries
        pass
    return largest


def _convert(batch: Any, expansion: _Expansion) -> Iterator[dict[str, Any] | BadRow]:
    if len(set(batch.schema.names)) < batch.num_columns:
        raise UserError(f"{expansion.where} has two columns of the same name. Rename one.")
    batch.validate()
    starts = range(0, batch.num_rows, _BATCH_ROWS)
    pieces = [piece for start in starts for piece in _cut_to_size(batch.slice(start, _BATCH_ROWS), expansion)]
    batch.validate(full=True)  # which reads every repeat, so it comes after the measuring
    special = [(field.name, field.type) for field in batch.schema if not pa.types.is_string(field.type)]
    for piece in pieces:
        if piece is None:
            yield BadRow(ROW_TOO_LARGE)
            continue
        for fields in piece.to_pylist():
            try:
                for name, kind in special:
                    fields[name] = _restore(fields[name], kind)
            except BadRow as error:
                yield error
            else:
                yield fields


def _cut_to_size(batch: Any, expansion: _Expansion) -> list[Any]:
    """Return slices that are each within a row's limit, and None for each row that is past it."""
    size = sum(arrow_sizes.measure(column, _MAX_EXPANDED_BYTES) for column in batch.columns)
    if size > MAX_ROW_CHARS and batch.num_rows > 1:
        return [piece for row in range(batch.num_rows) for piece in _cut_to_size(batch.slice(row, 1), expansion)]
    if size > _MAX_EXPANDED_BYTES:
        raise UserError(f"{expansion.where}: {ROW_TOO_LARGE}")
    expansion.add_rows(size, batch.num_rows)
    return [batch if size <= MAX_ROW_CHARS else None]


def _restore(value: Any, kind: Any) -> Any:
    """Drop the null fields that a struct got from other rows, and parse what is stored as JSON text."""
    if value is None:
        return None
    if isinstance(value, str):
        return parse_json(value) if getattr(kind, "extension_name", None) == "arrow.json" else value
    if pa.types.is_struct(kind):
        return {key: _restore(item, kind.field(key).type) for key, item in value.items() if item is not None}
    if pa.types.is_map(kind):
        return {str(key): _restore(item, kind.item_type) for key, item in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        item_kind = kind.value_type
        return [_restore(item, item_kind) for item in value]
    if pa.types.is_float32(kind):  # 0.1 must not become 0.10000000149011612
        return float(pa.scalar(value, kind).cast(pa.string()).as_py())
    return value
