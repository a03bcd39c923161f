"""The data as a draft sees it: its samples, and a micro-batch as one flat row in which they lie end to end."""

import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from shardtune.data.batching.packing import Batch, Integers, send
from shardtune.data.dataset import SupervisedDataset
from shardtune.data.sample import Sample
from shardtune.data.stream import RowStream
from shardtune.model.kernels.layout import Layout
from shardtune.model.lockstep import keep_lockstep
from shardtune.world import World


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class DraftBatch(Batch):
    step: int  # from 1; 0 in evaluation
    progress: float  # the share of the run's steps before this one; 1 in evaluation
    shared: Batch | None = None  # the same samples as a prefix tree, on the host, if the target is to run on that


@dataclasses.dataclass(frozen=True)
class Census:
    """Which tokens the training data uses."""

    list_samples: Callable[[], Iterable[Sample]]
    template_ids: Sequence[int]
    is_protected: bool

    def count(self, vocabulary_size: int, labels_only: bool) -> np.ndarray:
        counts = np.zeros(vocabulary_size, dtype=np.int64)
        for sample in self.list_samples():
            np.add.at(counts, sample.input_ids[sample.trained] if labels_only else sample.input_ids, 1)
        return counts


def list_samples(rows: SupervisedDataset | RowStream, count: int | None = None) -> Iterator[Sample]:
    """Yield the first samples, or all. A stream shows only what is in its shuffle buffer."""
    listed = rows.peek() if isinstance(rows, RowStream) else map(rows.samples, range(len(rows)))
    return itertools.islice((sample for row in listed for sample in row), count)


def hash_sample(sample: Sample) -> int:
    """Return 63 bits that name a sample in a dump, and seed its anchors wherever it is dealt."""
    content = sample.input_ids.astype("<i4").tobytes() + sample.trained.tobytes()
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little") >> 1


def trace_samples(batch: Batch) -> list[Integers]:
    """Return the places of each sample's tokens, however the batch is laid out."""
    layout = Layout(batch.tree, batch.input_ids.device)
    return [layout.trace(last) for last in batch.last_positions[: len(batch.samples)]]


class Rows:
    """The arrays cover the whole row. Under context parallelism this rank computes only the tokens in `mine`."""

    def __init__(self, batch: Batch, world: World, uses_flex: bool = False) -> None:
        self.batch, self.world, self.device, self.uses_flex = batch, world, world.device, uses_flex
        self.step, self.progress = (batch.step, batch.progress) if isinstance(batch, DraftBatch) else (0, 1.0)
        self.is_check = not isinstance(batch, DraftBatch)  # the self-check's samples
        self.depths = batch.tree.depths
        size = len(self.depths)
        self.is_split = batch.num_tokens < size
        first = batch.num_tokens * world.context_rank if self.is_split else 0
        self.mine = first + np.arange(batch.num_tokens)
        self.samples = list(zip(batch.tree.starts.tolist(), batch.samples, strict=False))  # each with its offset
        self.starts = np.arange(size) - self.depths  # of each token's sample
        self.stops = self.starts.copy()  # just past its last real token
        self.tokens, self._is_label = np.zeros(size, dtype=np.int64), np.zeros(size, dtype=np.bool_)
        for offset, sample in self.samples:
            own = slice(offset, offset + len(sample))
            self.tokens[own], self._is_label[own], self.stops[own] = sample.input_ids, sample.trained, own.stop

    def is_label(self, places: Integers, ahead: Integers | int) -> np.ndarray:
        """Return whether the token so far after each place is supervised, and in the same sample."""
        return (places + ahead < self.stops[places]) & self._is_label.take(places + ahead, mode="clip")

    def read_tokens(self, places: Integers, ahead: Integers | int = 0) -> Tensor:
        """Past a sample's end this gives token 0, so that nothing depends on the next sample."""
        return self.send(self.tokens.take(places + ahead, mode="clip") * (places + ahead < self.stops[places]))

    def send(self, values: np.ndarray) -> Tensor:
        return send(values, self.device)

    def gather(self, mine: Tensor) -> Tensor:
        """Return the whole row's values. Every rank of a context group must call this."""
        return _Gather.apply(mine, self.world) if self.is_split else mine


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mine: Tensor, world: World) -> Tensor:
        ctx.world = world
        whole = mine.new_zeros(world.context_size, *mine.shape)
        whole[world.context_rank] = mine
        keep_lockstep()
        dist.all_reduce(whole, group=world.context_group)
        return whole.flatten(0, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        keep_lockstep()
        dist.all_reduce(gradient := gradient.contiguous().clone(), group=ctx.world.context_group)
        return gradient.chunk(ctx.world.context_size)[ctx.world.context_rank], None
