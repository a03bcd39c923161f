"""One file of tokenised rows, on a disk or in memory that has no path, which all of a node's ranks map.

Little-endian, in order: the flagged token ids of all rows, as uint32; per row, two int64 (where its tokens end, and its
origin: which row of the input it came from); the lines of album.py, if it has pictures; a JSON footer; the footer's
length as an int64.
"""

import array
import bisect
import collections
import contextlib
import ctypes
import dataclasses
import hashlib
import io
import json
import mmap
import os
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, Self, TypeVar

import numpy as np
import numpy.typing as npt

from shardtune.data.album import Album
from shardtune.data.pictures import Picture
from shardtune.data.sample import LABEL, START, FlaggedTokens
from shardtune.data.tally import Tally
from shardtune.errors import explain_os_errors
from shardtune.files.faults import FileChanged
from shardtune.files.sources import take_stamp

VERSION = 1
_BLOCK_TOKENS, _CACHED_TOKENS = 1 << 22, 1 << 16
_MFD_CLOEXEC = 1

Indices = npt.NDArray[np.int64]
T = TypeVar("T")


class Mapping(mmap.mmap):
    """A read-only map that keeps its file open. `path` is None for a file in memory."""

    def __new__(cls, file: IO[bytes], *_: Any) -> Self:
        file.flush()
        return super().__new__(cls, file.fileno(), 0, access=mmap.ACCESS_READ)

    def __init__(self, file: IO[bytes], path: Path | None = None) -> None:
        self.path, self._descriptor, self._stamp = path, os.dup(file.fileno()), take_stamp(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)

    def locate(self) -> "Address":
        return Address.of(self._descriptor, self.path)

    def require_unchanged(self) -> None:
        """Writing into the file changes the mapped tokens. Removing or replacing it does not."""
        if take_stamp(self._descriptor) != self._stamp:
            raise FileChanged(self.path)

    def __reduce__(self) -> tuple[Any, ...]:
        """A DataLoader's worker maps the file again. Protected tokens reach it through its pipe."""
        return (map_file, (self.path,)) if self.path else (bytes, (self[:],))


@dataclasses.dataclass(frozen=True)
class Address:
    """Where another process of the same user and node finds a Mapping's file, for as long as that lives."""

    link: str
    identity: tuple[int, int]
    path: Path | None

    @classmethod
    def of(cls, descriptor: int, path: Path | None = None) -> Self:
        return cls(f"/proc/{os.getpid()}/fd/{descriptor}", _identify(descriptor), path)

    def attach(self) -> Mapping | None:
        """Return None if the owner cannot be seen from here, as when each rank has a container of its own."""
        with contextlib.suppress(OSError):
            if _identify(self.link) == self.identity:
                with open(self.link, "rb") as file:
                    return Mapping(file, self.path)
        return None


def map_file(path: Path) -> Mapping:
    with path.open("rb") as file:
        return Mapping(file, path)


@contextlib.contextmanager
def open_memory(content: str = "tokens", fix: str = "Free some memory, or use less data.") -> Iterator[IO[bytes]]:
    """Yield a file that is in no folder, not even /dev/shm. The kernel frees it with its last user."""
    with explain_os_errors(f"the {content} in memory", "hold", fix):
        libc = ctypes.CDLL(None, use_errno=True)  # Pythons built for old systems lack os.memfd_create
        if (descriptor := libc.memfd_create(content.encode(), _MFD_CLOEXEC)) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        with open(descriptor, "r+b") as file:
            yield file


def trim_heap() -> None:
    """Hand back the memory that this process has freed. glibc would keep it."""
    with contextlib.suppress(AttributeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)


def _identify(file: str | int) -> tuple[int, int]:
    status = os.stat(file)
    return status.st_dev, status.st_ino


class StoreWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._index, self._hash = file, array.array("q"), hashlib.sha256()
        self.num_rows = self._num_tokens = self._num_labels = 0

    def add(self, tokens: FlaggedTokens, lengths: npt.ArrayLike, origins: npt.ArrayLike) -> None:
        """Append rows whose tokens are laid end to end."""
        ends = self._num_tokens + np.cumsum(lengths, dtype=np.int64)
        self._index.frombytes(np.column_stack([ends, origins]).astype("<i8").tobytes())
        content = tokens.astype("<u4").tobytes()
        self._file.write(content)
        self._hash.update(content)
        self.num_rows += len(ends)
        self._num_tokens += len(tokens)
        self._num_labels += int(np.count_nonzero(tokens & LABEL))

    def finish(self, tally: Tally, album: Collection[bytes] = (), places: Sequence[str] = ()) -> None:
        """`album` are the lines on its pictures, whose relative paths were looked up from `places`."""
        footer = {
            "version": VERSION,
            "num_rows": self.num_rows,
            "num_tokens": self._num_tokens,
            "num_labels": self._num_labels,
            "words_sha256": self._hash.hexdigest(),  # of the tokens; frozen folders fix this key's name
            "tally": tally.to_json(),
        }
        if album:
            footer |= {"album_bytes": sum(map(len, album)), "places": places}
        content = json.dumps(footer, sort_keys=True).encode()
        self._file.write(self._index)
        self._file.writelines(sorted(album))
        self._file.write(content + len(content).to_bytes(8, "little"))
        self._file.flush()


class Store:
    """Raises ValueError for a file that is incomplete or of another version.

    With `by_sequence`, each sequence of a row is a row of its own.
    """

    def __init__(self, buffer: Mapping | bytes, by_sequence: bool = False) -> None:
        self.content, self._by_sequence = buffer, by_sequence
        self.albums: list[Album] = []  # which have its pictures, once `open_entries` has opened them
        footer_start = len(buffer) - 8 - int.from_bytes(buffer[-8:], "little")
        footer = json.loads(buffer[max(footer_start, 0) : -8])
        self.num_tokens: int = footer["num_tokens"]
        self.num_labels: int = footer["num_labels"]
        self.digest: str = footer["words_sha256"]
        self.tally = Tally.from_json(footer["tally"])
        album_start = footer_start - footer.get("album_bytes", 0)
        self.album_lines, self.places = memoryview(buffer)[album_start:footer_start], footer.get("places")
        if footer["version"] != VERSION or album_start != 4 * self.num_tokens + 16 * footer["num_rows"]:
            raise ValueError("not a complete store of this version")
        self._tokens: FlaggedTokens = np.frombuffer(buffer, "<u4", self.num_tokens)
        index = np.frombuffer(buffer, "<i8", 2 * footer["num_rows"], 4 * self.num_tokens)
        self._ends: Indices = index[0::2]
        self.origins: Indices = index[1::2]
        if by_sequence:
            blocks = range(0, self.num_tokens, _BLOCK_TOKENS)
            starts = np.concatenate([n + np.flatnonzero(self._tokens[n : n + _BLOCK_TOKENS] & START) for n in blocks])
            self.origins = self.origins[np.searchsorted(self._ends, starts, side="right")]
            self._ends = np.append(starts[1:], self.num_tokens)

    @property
    def is_frozen(self) -> bool:
        return not self.tally.counts["read"]

    @property
    def num_origins(self) -> int:
        """How many rows the input had. A frozen split records no count, but keeps its rows' numbers."""
        return self.tally.counts["read"] or int(self.origins.max()) + 1

    def find_picture(self, digits: str) -> Picture:
        return next(picture for album in self.albums if (picture := album.find(digits)))

    def measure_rows(self) -> Indices:
        """Return each row's length in tokens."""
        return np.diff(self._ends, prepend=0)

    def read_blocks(self) -> Iterator[tuple[slice, FlaggedTokens, Indices]]:
        """Yield all rows, a few at a time: which they are, their tokens, and where each starts in those."""
        first = start = 0
        while first < len(self):
            last = min(bisect.bisect(self._ends, start + _CACHED_TOKENS, first), len(self) - 1)
            end = int(self._ends[last])
            yield slice(first, last + 1), self._tokens[start:end], np.append(0, self._ends[first:last] - start)
            first, start = last + 1, end

    def count_cuts(self) -> collections.Counter[str]:
        """Return the tally's counts, with the tokens and labels that were kept."""
        counts = self.tally.counts.copy()
        counts.update(labels=self.num_labels, tokens=self.num_tokens - counts["weights"])
        return counts

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, row: int) -> FlaggedTokens:
        return self._tokens[self._ends[row - 1] if row else 0 : self._ends[row]]

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.content, self._by_sequence)


def store_rows(rows: list[list[FlaggedTokens]], numbers: Indices | None = None, like: Iterable[Store] = ()) -> Store:
    """Return a store of these rows of the input, each given as its pieces. By default they are numbered in order.

    `like` are the stores that they were taken from, which have their pictures.
    """
    pieces, writer = [piece for row in rows for piece in row], StoreWriter(file := io.BytesIO())
    origins = np.repeat(np.arange(len(rows)) if numbers is None else numbers, list(map(len, rows)))
    writer.add(np.concatenate(pieces), list(map(len, pieces)), origins)
    writer.finish(Tally())
    store = Store(file.getvalue())
    store.albums = [album for other in like for album in other.albums]
    return store


def split_by_size(items: Iterable[T], measure: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Yield the items in order, in lists that each end as soon as their sizes add up to `limit`."""
    part, size = list[T](), 0
    for item in items:
        part.append(item)
        size += measure(item)
        if size >= limit:
            yield part
            part, size = [], 0
    if part:
        yield part
