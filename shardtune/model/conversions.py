"""Convert each weight once a node.

transformers stacks experts, expands FP8 and MXFP4, and casts, each into the memory of the process that loads. So a
node's first rank loads alone, and moves every such result into a file in memory. The others then load too, but map
that result where they would compute it. Like a checkpoint's files, it is mapped privately: a rank that writes into a
weight changes only its own.
"""

import contextlib
import contextvars
import ctypes
import functools
import itertools
import mmap
import os
import socket
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from transformers.core_model_loading import WeightConverter, WeightRenaming

from shardtune.data.store import Address, open_memory, trim_heap
from shardtune.errors import explain_os_errors, say
from shardtune.world import World

Converted = dict[str, Any]  # by weight's name
_FILE_BYTES = 2**30  # a file is freed with the last of its weights, so memory comes back as the layers are sharded
_FIX = "Free some of the host's memory, or ask for more of it."


class _Place(NamedTuple):
    file: Address
    start: int
    shape: torch.Size
    dtype: torch.dtype

    def map(self) -> Tensor:
        end = self.start + self.shape.numel() * self.dtype.itemsize
        storage = torch.UntypedStorage.from_file(self.file.link, shared=False, nbytes=end)[self.start : end]
        return torch.empty(0, dtype=self.dtype).set_(storage, 0, self.shape)  # type: ignore[call-overload]


_Places = dict[tuple[int, str], dict[str, _Place]]


class _Results:
    """The results of one load's conversions, by their order and name. Only the first rank has `files` to add to."""

    def __init__(self, places: _Places, files: contextlib.ExitStack | None) -> None:
        self.places, self.files = places, files
        self._file: IO[bytes] | None = None
        self._numbers = itertools.count()

    def take(self, name: str, convert: Callable[[], Converted]) -> Converted:
        key = (next(self._numbers), name)
        if key not in self.places:
            converted = {target: value[0] if isinstance(value, list) else value for target, value in convert().items()}
            if self.files is None or not _is_worth_sharing(list(converted.values())):
                return converted
            self.places[key] = {target: self._write(tensor, self.files) for target, tensor in converted.items()}
        return {target: place.map() for target, place in self.places[key].items()}

    def _write(self, tensor: Tensor, files: contextlib.ExitStack) -> _Place:
        if self._file is None or self._file.tell() >= _FILE_BYTES:
            self._file = files.enter_context(open_memory("converted weights", _FIX))
        file = self._file
        with explain_os_errors("the converted weights in memory", "hold", _FIX):
            start = file.seek(-file.tell() % mmap.PAGESIZE, os.SEEK_CUR)
            file.write(tensor.detach().reshape(-1).contiguous().view(torch.uint8).numpy().data)
            file.flush()
        return _Place(Address.of(file.fileno()), start, tensor.shape, tensor.dtype)


_results: contextvars.ContextVar[_Results | None] = contextvars.ContextVar("results", default=None)


def _is_worth_sharing(values: list[Any]) -> bool:
    """Only torch's allocator makes storage that can be resized. Any other is mapped from a file already."""
    is_plain = all(type(value) in (Tensor, nn.Parameter) and value.is_cpu and value.numel() for value in values)
    return is_plain and any(value.untyped_storage().resizable() for value in values)


def convert_once(name: str, convert: Callable[[], Tensor]) -> Tensor:
    """Return `convert()`. Within `take_turns`, only the node's first rank calls it."""
    results = _results.get()
    return results.take(name, lambda: {name: convert()})[name] if results else convert()


@contextlib.contextmanager
def take_turns(source: str, world: World) -> Iterator[bool]:
    """Run the block on the first of a node's ranks that load `source`, and then on the others. Yield True to the first.

    As with `world.together`, every rank must enter, the block holds no collective, and a UserError is raised on all.
    """
    nodes = world.gather((socket.gethostname(), os.environ.get("GROUP_RANK"), source))
    first = nodes.index(nodes[world.rank])
    if world.rank == first:
        has_others = nodes.count(nodes[first]) > 1 and sys.platform == "linux"
        with contextlib.ExitStack() as files:  # they stay open until the others have mapped them
            results = _Results({}, files if has_others else None)
            with world.together(), _intercept(results):
                yield True
            trim_heap()  # of what the conversions worked in
            world.gather(results.places)
            with world.together():
                pass
    else:
        with world.together():
            pass
        places = world.gather(_Places())[first]
        if not all(map(Address.attach, {place.file for result in places.values() for place in result.values()})):
            say(f"warning: rank {world.rank} cannot see rank {first}'s memory, and converts a copy of its own.")
            places = {}
        with world.together(), _intercept(_Results(places, None)):
            yield False


@contextlib.contextmanager
def _intercept(results: _Results) -> Iterator[None]:
    """Stand between `from_pretrained` and the two methods through which it gets every weight."""

    def wrap(original: Callable[..., Converted]) -> Callable[..., Converted]:
        def convert(transform: Any, name: str, **arguments: Any) -> Converted:
            run = functools.partial(original, transform, name, **arguments)
            return results.take(name, functools.partial(_convert_and_unmap, transform, run))

        return convert

    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # or its threads would cast the weights before they are asked for
    token = _results.set(results)
    try:
        with (
            mock.patch.object(WeightConverter, "convert", wrap(WeightConverter.convert)),
            mock.patch.object(WeightRenaming, "convert", wrap(WeightRenaming.convert)),
        ):
            yield
    finally:
        _results.reset(token)


def _convert_and_unmap(transform: Any, convert: Callable[[], Converted]) -> Converted:
    """Take the files' pages that a conversion has used up out of this process, where they would count against it."""
    if not isinstance(transform, WeightConverter) or sys.platform != "linux":
        return convert()
    transform.collected_tensors.update(transform.materialize_tensors())
    sources = [each for group in transform.collected_tensors.values() for each in group if _is_mapped(each)]
    converted = convert()
    if sources and not any(map(_is_mapped, converted.values())):
        _unmap_pages(sources)
    return converted


def _is_mapped(value: Any) -> bool:
    return not isinstance(value, Tensor) or not value.untyped_storage().resizable()


def _unmap_pages(tensors: list[Tensor]) -> None:
    """A file's page is read again if it is needed. Any other would be lost, so it stays."""
    rows = [line.split() for line in Path("/proc/self/maps").read_text(errors="replace").splitlines()]
    files = [[int(end, 16) for end in row[0].split("-")] for row in rows if row[4] != "0"]  # those with an inode
    madvise, page = ctypes.CDLL(None).madvise, mmap.PAGESIZE
    for storage in (tensor.untyped_storage() for tensor in tensors):
        start, end = -(-storage.data_ptr() // page) * page, (storage.data_ptr() + storage.nbytes()) // page * page
        if any(low <= start < end <= high for low, high in files):
            madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
