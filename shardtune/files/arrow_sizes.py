"""Learn what Parquet and Arrow data would expand to, without expanding it. pyarrow sets no limit of its own."""

import io
import struct
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

VALUE_BYTES = 8  # what any value counts, even a null
_OBJECT_BYTES = 64
_CODECS = {"SNAPPY": "snappy", "GZIP": "gzip", "BROTLI": "brotli", "ZSTD": "zstd", "LZ4": "lz4_raw"}


def measure(array: Any, limit: int) -> int:
    """Return an array's bytes with every repeat written out, or any number over `limit` once that is certain."""
    kind, size = array.type, VALUE_BYTES * len(array)
    if size > limit or not size:
        return size
    if isinstance(array, pa.ExtensionArray):
        return measure(array.storage, limit)
    if pa.types.is_string_view(kind) or pa.types.is_binary_view(kind):  # a view is four integers, its length first
        views = np.frombuffer(array.buffers()[1], np.uint32, 4 * len(array), 16 * array.offset)
        return size + int(views[::4].sum())
    if not pa.types.is_nested(kind) and not pa.types.is_dictionary(kind) and not pa.types.is_run_end_encoded(kind):
        return max(size, array.nbytes)
    if pa.types.is_struct(kind):
        size = len(array) * (_OBJECT_BYTES + sum(len(field.name) for field in kind))
    for child, count in _list_children(array):
        size += count * measure(child, (limit - size) // count)
        if size > limit:
            break
    return size


def _list_children(array: Any) -> Iterable[tuple[Any, int]]:
    """Return the arrays that this one refers to, each with how often it does."""
    kind = array.type
    if pa.types.is_dictionary(kind):
        uses = pc.value_counts(array.indices.drop_null()).to_pylist()
        return ((array.dictionary.slice(use["values"], 1), use["counts"]) for use in uses)
    if pa.types.is_run_end_encoded(kind):
        first, num_runs = array.find_physical_offset(), array.find_physical_length()
        ends = np.minimum(array.run_ends.slice(first, num_runs).to_numpy().astype(int), array.offset + len(array))
        counts = np.diff(ends, prepend=array.offset).tolist()
        return ((array.values.slice(run, 1), count) for run, count in enumerate(counts, first))
    if pa.types.is_list_view(kind) or pa.types.is_large_list_view(kind):
        spans = zip(array.offsets.to_pylist(), array.sizes.to_pylist(), strict=True)
        return ((array.values.slice(start, length), 1) for start, length in spans)
    if pa.types.is_fixed_size_list(kind):
        return [(array.values.slice(array.offset * kind.list_size, len(array) * kind.list_size), 1)]
    if pa.types.is_union(kind) and kind.mode == "dense":
        codes = np.frombuffer(array.buffers()[1], np.int8, len(array), array.offset).tolist()
        places = np.frombuffer(array.buffers()[2], np.int32, len(array), 4 * array.offset).tolist()
        return ((array.field(kind.type_codes.index(c)).slice(at, 1), 1) for c, at in zip(codes, places, strict=True))
    if pa.types.is_struct(kind) or pa.types.is_union(kind):
        return [(array.field(index), 1) for index in range(kind.num_fields)]
    return [(array.values[array.offsets[0].as_py() : array.offsets[-1].as_py()], 1)]


def measure_fixed(kind: Any) -> int:
    """Return the bytes that a value of this type takes even if it is null."""
    if pa.types.is_fixed_size_list(kind):
        return kind.list_size * measure_fixed(kind.value_type)
    if pa.types.is_fixed_size_binary(kind):
        return max(kind.byte_width, VALUE_BYTES)
    return sum(measure_fixed(kind.field(index).type) for index in range(kind.num_fields)) or VALUE_BYTES


# Arrow's headers are FlatBuffers. The fields' numbers are their places in the format's Message.fbs and File.fbs.


def measure_message(message: Any) -> int:
    """Return the bytes of an Arrow message's buffers once they are decompressed."""
    if message.type == "schema":
        return 0
    header, body = message.metadata.to_pybytes(), message.body
    batch = _follow(header, struct.unpack_from("<I", header)[0], 2)
    if message.type == "dictionary":
        batch = _follow(header, batch, 1)
    if not _follow(header, batch, 3):  # it names no compression
        return len(body)
    starts = (start for start, length in _read_vector(header, batch, 2, "<qq") if length)
    return sum(max(struct.unpack_from("<q", body, start)[0], 0) for start in starts)


def list_messages(stream: IO[bytes]) -> Iterator[Any]:
    """Yield the dictionaries and batches that the footer of an Arrow file lists."""
    stream.seek(-10, io.SEEK_END)
    length = int.from_bytes(stream.read(4), "little")
    stream.seek(-10 - length, io.SEEK_END)
    footer = stream.read(length)
    for field in (2, 3):
        for start, *_ in _read_vector(footer, struct.unpack_from("<I", footer)[0], field, "<qi4xq"):
            stream.seek(start)
            yield pa.ipc.read_message(pa.PythonFile(stream, "r"))


def _follow(data: bytes, table: int, field: int) -> int:
    """Return where a table's field points, or 0 if it is absent."""
    index = table - struct.unpack_from("<i", data, table)[0]
    if 4 + 2 * field >= struct.unpack_from("<H", data, index)[0]:
        return 0
    offset = struct.unpack_from("<H", data, index + 4 + 2 * field)[0]
    return offset and table + offset + struct.unpack_from("<I", data, table + offset)[0]


def _read_vector(data: bytes, table: int, field: int, layout: str) -> Iterator[tuple[int, ...]]:
    start = _follow(data, table, field)
    count = struct.unpack_from("<I", data, start)[0] if start else 0
    return struct.iter_unpack(layout, data[start + 4 : start + 4 + count * struct.calcsize(layout)])


# Parquet's page headers are compact Thrift. The fields' numbers are those of the format's parquet.thrift.


def count_longest_row(stream: IO[bytes], chunk: Any, max_level: int) -> int:
    """Return the most values that one row has in a column of lists. A row starts at each repetition level of 0."""
    if chunk.compression not in (*_CODECS, "UNCOMPRESSED"):
        return 0  # Hadoop's old LZ4, which pyarrow decompresses only inside its reader
    longest = current = 0
    width = max_level.bit_length()
    for levels, num_left in _read_levels(stream, chunk):
        while num_left > 0:
            length, is_packed = divmod(_read_varint(levels), 2)
            if is_packed:
                count = min(8 * length, num_left)
                bits = np.unpackbits(np.frombuffer(levels.read(length * width), np.uint8), bitorder="little")
                starts = np.flatnonzero(~bits[: count * width].reshape(count, width).any(axis=1))
                lengths = np.diff(np.concatenate([[-current], starts, [count]]))
                longest, current = max(longest, int(lengths.max())), int(lengths[-1])
            else:
                count = min(length, num_left)
                current = current + count if levels.read(1)[0] else 1
                longest = max(longest, current)
            num_left -= count
    return longest


def _read_levels(stream: IO[bytes], chunk: Any) -> Iterator[tuple[IO[bytes], int]]:
    """Yield each data page's encoded repetition levels, and their number."""
    stream.seek(min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset))
    num_left = chunk.num_values
    while num_left > 0:
        header = _read_thrift(stream)
        page = stream.read(header[3])
        if 5 in header:  # version 1 compresses the levels too, and puts their length first
            if chunk.compression in _CODECS:
                page = pa.decompress(page, header[2], _CODECS[chunk.compression], asbytes=True)
            page = page[4:]
        if data_header := header.get(5) or header.get(8):
            yield io.BytesIO(page), data_header[1]
            num_left -= data_header[1]


def _read_thrift(stream: IO[bytes]) -> dict[int, Any]:
    """Return a struct's integers, which are never negative where they are used, and its structs."""
    fields: dict[int, Any] = {}
    number = 0
    while mark := stream.read(1)[0]:
        step, kind = divmod(mark, 16)
        number = number + step if step else _read_varint(stream) // 2
        if kind in (4, 5, 6):
            fields[number] = _read_varint(stream) // 2
        elif kind == 8:
            stream.read(_read_varint(stream))
        elif kind == 12:
            fields[number] = _read_thrift(stream)
        elif kind not in (1, 2):  # true and false have no bytes of their own
            raise NotImplementedError
    return fields


def _read_varint(stream: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = stream.read(1)[0]
        value |= (byte & 127) << shift
        if byte < 128:
            return value
    raise ValueError
