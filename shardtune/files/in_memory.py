"""Offer a Python caller's rows to the readers as the file that would hold them, so that both give the same tokens."""

import dataclasses
import datetime
import decimal
import io
import json
import os
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from shardtune.errors import UserError
from shardtune.files.archives import HEAD_BYTES
from shardtune.files.sources import Source
from shardtune.files.values import drop_columns

_BATCH_ROWS = 256


@dataclasses.dataclass(frozen=True)
class MemorySource(Source):
    """Its one shard is only a name, whose suffix gives the format. Nothing is written to a disk."""

    write: Callable[[], Iterable[bytes]] = tuple  # gives the file's content, in pieces

    def open(self, path: str, buffer_bytes: int = HEAD_BYTES) -> "io.BufferedReader[Any]":
        return io.BufferedReader(_Pieces(self.write()), buffer_bytes)

    def require_unchanged(self) -> None:
        """Tokenising ends by hashing the content again."""


class _Pieces(io.RawIOBase):
    def __init__(self, pieces: Iterable[bytes]) -> None:
        self._pieces, self._current = iter(pieces), io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (num_bytes := self._current.readinto(buffer)):
            if (piece := next(self._pieces, None)) is None:
                return 0
            self._current = io.BytesIO(piece)
        return num_bytes


def hold_rows(rows: Any, ignored_columns: Sequence[str]) -> Source:
    """Take a `datasets.Dataset`, or a list of rows."""
    datasets = sys.modules.get("datasets")  # whoever has one of its objects has imported it
    is_dataset = datasets is not None and isinstance(rows, datasets.Dataset)
    if not is_dataset and not isinstance(rows, Sequence):
        raise UserError(
            f"The data is a {type(rows).__name__}. Give paths, a list of rows or one datasets.Dataset: for example "
            'splits["train"], frame.to_dict("records") or list(rows).'
        )
    name = "the dataset" if is_dataset else "the list"
    if not len(rows):
        raise UserError(f"{name.capitalize()} holds no rows. Check what made it.")
    if is_dataset and rows.format["type"] != "custom":  # what `with_transform` makes is in no table
        return MemorySource(name, name, shards=("rows.arrow",), write=lambda: _write_arrow(rows))
    lines = [_write_line(row, ignored_columns, f"{name}, row {number}") for number, row in enumerate(rows, 1)]
    return MemorySource(name, name, shards=("rows.jsonl",), write=lambda: lines)


def _write_arrow(dataset: Any) -> Iterator[bytes]:
    """Yield a few rows at a time, since a dataset may be larger than the memory."""
    import pyarrow as pa

    tables, sink = dataset.with_format("arrow"), io.BytesIO()
    with pa.ipc.new_stream(sink, tables[:1].schema) as writer:
        for table in tables.iter(_BATCH_ROWS):
            writer.write_table(table.combine_chunks())
            yield sink.getvalue()
            sink.seek(0)
            sink.truncate()
    yield sink.getvalue()


def _write_line(row: Any, ignored_columns: Sequence[str], where: str) -> bytes:
    def simplify(value: Any) -> Any:
        if isinstance(value, Mapping):
            return dict(value)
        if hasattr(value, "tolist"):  # numpy's and torch's
            return value.tolist()
        if isinstance(value, os.PathLike | datetime.date | datetime.time | decimal.Decimal | uuid.UUID):
            return str(value)
        raise UserError(
            f"{where} holds a value of the type {type(value).__name__}, and only text, numbers, lists and dicts are "
            "read. Convert it, or name its column in ignore_columns. For images, train with sft.py."
        )

    try:
        return json.dumps(drop_columns(row, ignored_columns), default=simplify).encode() + b"\n"
    except (TypeError, ValueError, RecursionError):
        raise UserError(
            f"{where} holds itself, or has a key that is not text. Make it plain lists and dicts."
        ) from None
