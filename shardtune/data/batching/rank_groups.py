"""Split a step among groups of ranks, so that a rank reads and deals only its group's rows, however large the world.

Rows go to groups by their stored lengths. Each group deals as if it were the world, and one all-reduce between hosts
then gives every rank the whole step's counts. docs/clusters.md has the figures.
"""

import dataclasses
from typing import Self, TypeVar

import numpy as np

from shardtune.data.batching.balancing import Costs
from shardtune.data.batching.dealing import Packing, Step
from shardtune.data.batching.packing import Integers, pack_filler, sort_by_prefix, split_tokens
from shardtune.data.dataset import SupervisedDataset
from shardtune.data.sample import Sample
from shardtune.world import World

_LEAST_RANKS, _LEAST_ROWS = 8, 128  # in a group
_TRIAL_ROWS = 4096
_MOST_LOST = 0.01  # of all tokens: those that are shared in a step, but not within its groups

Rows = list[list[Sample]]  # each row's sequences
S = TypeVar("S", bound=Step)


@dataclasses.dataclass(frozen=True)
class RankGroups:
    """Of `num_groups` groups, number g has the data-parallel ranks g, g + num_groups, and so on."""

    world: World
    num_groups: int = 1

    @property
    def own_world(self) -> World:
        """This rank's place in its group. It has no process group."""
        world, size = self.world, self.world.context_size
        num_ranks = len(range(world.data_rank % self.num_groups, world.data_size, self.num_groups))
        rank = world.data_rank // self.num_groups * size + world.context_rank
        return World(rank, num_ranks * size, context_size=size)

    def take(self, lengths: Integers) -> Integers:
        """Return the places of this group's rows. The longest go first, a round at a time, to the lightest groups."""
        order, start = np.argsort(-lengths, kind="stable"), 0
        num_ranks = np.bincount(np.arange(self.world.data_size) % self.num_groups)
        owners, loads = np.empty_like(order), np.zeros(self.num_groups)
        while start < len(order):
            groups = np.argsort(loads, kind="stable")[: len(order) - start]
            # A group that is ahead by a whole row sits the round out.
            groups = groups[loads[groups] <= loads[groups[0]] + lengths[order[start]] / num_ranks[0]]
            rows, start = order[start : start + len(groups)], start + len(groups)
            owners[rows] = groups
            loads[groups] += lengths[rows] / num_ranks[groups]
        return np.flatnonzero(owners == self.world.data_rank % self.num_groups)

    def join(self, step: S) -> S:
        """Turn a group's step into the world's: the same counts and number of micro-batches on every rank.

        Every rank must call this.
        """
        if self.num_groups == 1:
            return step
        own = {name: getattr(step, name) for name in step.counts}
        table = np.zeros((self.num_groups, 1 + len(own)))
        table[self.world.data_rank % self.num_groups] = [len(step.micro_batches), *own.values()]
        table = self.world.find_largest(table)  # a group's ranks all give the same row
        counts = {name: type(own[name])(total) for name, total in zip(own, table.sum(0)[1:], strict=True)}
        scale = step.num_tokens / counts["num_tokens"]
        batches = [dataclasses.replace(each, share_of_step=each.share_of_step * scale) for each in step.micro_batches]
        filler = split_tokens(pack_filler(), self.world.context_rank, self.world.context_size)
        batches += [dataclasses.replace(batches[0], **vars(filler))] * (int(table[:, 0].max()) - len(batches))
        return dataclasses.replace(step, micro_batches=batches, **counts)


@dataclasses.dataclass(frozen=True)
class Share:
    """The rows of one step that this rank's group deals, and how it packs them."""

    rows: Rows
    packing: Packing
    groups: RankGroups


@dataclasses.dataclass(frozen=True)
class GroupReader:
    """Reads a group's share of each step. Unless `fit` made it, all ranks are one group."""

    rows: SupervisedDataset
    lengths: Integers | None = None  # of all rows
    least_rows: int = _LEAST_ROWS  # in a group

    @classmethod
    def fit(cls, rows: SupervisedDataset, step_rows: Integers, packing: Packing, world: World) -> Self:
        """Choose the groups' size by one step's rows."""
        if min(world.data_size // _LEAST_RANKS, len(step_rows) // _LEAST_ROWS) < 2:
            return cls(rows)
        least_rows = _count_rows_to_share(rows, step_rows) if packing.batching == "tree" else _LEAST_ROWS
        return cls(rows, rows.measure_rows(), least_rows)

    def read(self, step_rows: Integers, packing: Packing, world: World) -> Share:
        groups, num_groups = RankGroups(world), min(world.data_size // _LEAST_RANKS, len(step_rows) // self.least_rows)
        if self.lengths is not None and num_groups > 1:
            # Groups do not know how many slots the others need. Slots match all the same if they are filled in turn,
            # to one budget, which the step's longest sample may raise.
            groups, lengths = RankGroups(world, num_groups), self.lengths[step_rows]
            longest = max(map(len, self.rows.samples(int(step_rows[lengths.argmax()]))))
            budget = max(packing.micro_batch_tokens, longest)
            packing = dataclasses.replace(packing, micro_batch_tokens=budget, fills_slots=True)
            step_rows = step_rows[groups.take(lengths)]
        return Share([self.rows.samples(row) for row in step_rows.tolist()], packing, groups)


def _count_rows_to_share(rows: SupervisedDataset, step_rows: Integers) -> int:
    """Return how many rows a group needs to share nearly as much as a whole step, as when there are many prompts."""
    trial = [rows.samples(row) for row in step_rows[:_TRIAL_ROWS].tolist()]
    samples = [sample for row in trial for sample in row]
    order, shared = sort_by_prefix(samples)
    costs = Costs(np.array([len(samples[index]) for index in order]), shared)
    owners = np.repeat(np.arange(len(trial)), [len(row) for row in trial])[order]

    def measure_sharing(num_parts: int) -> float:
        """Return the mean tokens that a sample shares with the one before it in its part."""
        num_tokens = sum(costs.count_tokens(np.flatnonzero(owners % num_parts == part)) for part in range(num_parts))
        return (costs.lengths.sum() - num_tokens) / (len(samples) - num_parts)

    size, enough = _LEAST_ROWS, measure_sharing(1) - _MOST_LOST * costs.lengths.mean()
    while 2 * size <= len(trial):
        if measure_sharing(len(trial) // size) >= enough:
            return size
        size *= 2
    return len(step_rows)
