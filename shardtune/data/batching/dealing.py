"""Cut samples into micro-batches by a token budget, and deal those to ranks.

The micro-batches that the ranks run at the same time form a slot, which lasts as long as its largest one. Cost is
tokens computed. Every rank works out the whole deal for itself, so this needs no communication.
"""

import bisect
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from shardtune.data.batching.balancing import Costs
from shardtune.data.batching.packing import (
    Batch,
    Batching,
    Integers,
    count_packed_tokens,
    pack,
    pack_filler,
    sort_by_prefix,
    split_tokens,
)
from shardtune.data.batching.stand_ins import add_tower_work, make_stand_in
from shardtune.data.sample import Sample
from shardtune.world import World

# Parts of the budget to aim at, until every micro-batch fits. The first are close, since all groups wait for the worst.
_FILLS = (0.995, 0.99, 0.985, 0.98, 0.97, 0.95, 0.9, 0.8, 0.7)
_MOST_PADDING = 0.15  # of a padded micro-batch, beyond a few free tokens
_FREE_PADDING_TOKENS = 64


@dataclasses.dataclass(frozen=True)
class Packing:
    """How samples become micro-batches. None of it changes the loss or the gradient."""

    batching: Batching
    micro_batch_tokens: int  # a longer sample raises the budget to its own length
    max_samples: int | None = None  # in a micro-batch
    least_saving: float = 0.0  # a step that would share less than this part of its tokens is packed instead
    solo_length: int | None = None  # longer samples run alone, since a RoPE that depends on length would spread
    fills_slots: bool = False  # all slots but the last are full, where otherwise all are about equal
    most_step_tokens: int | None = None  # a lower budget for the plan's own steps, if no more was rehearsed
    pixel_cost: float = 0.0  # the tower's work on one of a picture's values, in tokens
    caches_features: bool = False  # and so the tower works only in the first epoch
    read_ahead: Callable[[Sequence[Batch]], None] | None = None  # gets each step's micro-batches before they are due

    def choose_batching(self, num_shared: int, num_tokens: int) -> Batching:
        """Return the batching of a step in which a tree would save `num_shared` of `num_tokens`."""
        return "packed" if self.batching == "tree" and num_shared < self.least_saving * num_tokens else self.batching


@dataclasses.dataclass(frozen=True, kw_only=True)
class Step:
    """This rank's micro-batches for one update, or for one part of an evaluation. The counts are over all ranks."""

    # What groups of ranks add up. A subclass lists its own counts too.
    counts: ClassVar[tuple[str, ...]] = ("num_samples", "num_labels", "num_tokens", "num_computed_tokens")

    micro_batches: list[Batch]
    num_samples: int
    num_labels: int
    num_tokens: int  # as if each sample ran alone
    num_computed_tokens: int  # padding included, fillers not
    # The plan fills in the rest, for training.
    number: int = 0  # from 1
    seed: int = 0  # for this step on this rank, so that dropout is the same after any resume
    finished_epoch: int | None = None  # from 1, if this step ends one
    is_last: bool = False
    stream_state: dict[str, Any] | None = None  # where a stream stands after this step
    calls: list[str] = dataclasses.field(default_factory=list)  # that the script has made: see `note_call`


def deal(samples: Sequence[Sample], packing: Packing, world: World) -> Step:
    """Return this rank's micro-batches of the samples."""
    batching, by_rank = assign(samples, packing, world.data_size)
    own = [[samples[index] for index in part.indices] for part in by_rank[world.data_rank]]
    return pack_step(samples, own, [[part.num_tokens for part in parts] for parts in by_rank], batching, world)


def pack_step(
    samples: Sequence[Sample], own: Sequence[Sequence[Sample]], sizes: list[list[int]], batching: Batching, world: World
) -> Step:
    """Pack this rank's `own` parts of a step's `samples`, with fillers so that all ranks have equally many.

    `sizes` has, for each rank, the tokens that each of its micro-batches computes.
    """
    num_tokens = sum(map(len, samples))
    micro_batches = [
        dataclasses.replace(pack(part, batching), share_of_step=sum(map(len, part)) / num_tokens) for part in own
    ]
    micro_batches += [pack_filler()] * (max(map(len, sizes)) - len(own))
    return Step(
        micro_batches=[split_tokens(batch, world.context_rank, world.context_size) for batch in micro_batches],
        num_samples=len(samples),
        num_labels=sum(sample.num_labels for sample in samples),
        num_tokens=num_tokens,
        num_computed_tokens=sum(map(sum, sizes)),
    )


@dataclasses.dataclass(frozen=True)
class Part:
    """One micro-batch before it is packed: its samples' indices, and the tokens that it will compute."""

    indices: list[int]
    num_tokens: int


def assign(samples: Sequence[Sample], packing: Packing, num_ranks: int) -> tuple[Batching, list[list[Part]]]:
    """Return the batching that this step uses, and each rank's micro-batches."""
    batching, by_rank = _assign_tokens(samples, packing, num_ranks)
    if packing.pixel_cost and num_ranks > 1 and any(sample.pictures for sample in samples):
        by_rank = _even_out_pictures(samples, by_rank, dataclasses.replace(packing, batching=batching))
    return batching, by_rank


def _even_out_pictures(samples: Sequence[Sample], by_rank: list[list[Part]], packing: Packing) -> list[list[Part]]:
    """Deal again, with each picture lengthened by its tower's work. Keep that deal if it fits and takes less time."""
    if packing.solo_length is not None and max(map(len, samples)) > packing.solo_length:
        return by_rank
    heavy = [add_tower_work(sample, packing.pixel_cost) for sample in samples]

    def count(samples: Sequence[Sample], part: Part) -> int:
        return count_packed_tokens([samples[index] for index in part.indices], packing.batching)

    def measure_time(by_rank: list[list[Part]]) -> int:
        return sum(max(count(heavy, part) for part in slot if part) for slot in itertools.zip_longest(*by_rank))

    budget = max(packing.micro_batch_tokens, *map(len, samples))
    growth = count_packed_tokens(heavy, packing.batching) / count_packed_tokens(samples, packing.batching)
    deals = [by_rank]
    for size in (int(growth * budget), budget):
        wider = dataclasses.replace(packing, micro_batch_tokens=size, least_saving=0.0, solo_length=None)
        dealt = _assign_tokens(heavy, wider, len(by_rank))[1]
        dealt = [[Part(part.indices, count(samples, part)) for part in parts] for parts in dealt]
        if all(part.num_tokens <= budget for parts in dealt for part in parts):
            deals.append(dealt)
            break
    return min(deals, key=measure_time)


def _assign_tokens(samples: Sequence[Sample], packing: Packing, num_ranks: int) -> tuple[Batching, list[list[Part]]]:
    order, shared = sort_by_prefix(samples)
    lengths = np.array([len(samples[index]) for index in order])
    batching = packing.choose_batching(shared.sum(), lengths.sum())
    budget = max(packing.micro_batch_tokens, int(lengths.max()))
    packing = dataclasses.replace(packing, batching=batching, micro_batch_tokens=budget)
    costs = Costs(lengths, shared if batching == "tree" else np.zeros_like(shared))
    parts = None
    has_solo = packing.solo_length is not None and lengths.max() > packing.solo_length
    if num_ranks > 1 and batching != "padded" and packing.max_samples is None and not has_solo:
        parts = _balance(costs, packing, num_ranks)
    if parts is None:
        if batching != "tree":
            order.sort(key=lambda index: len(samples[index]))
            costs = Costs(np.sort(lengths), costs.shared)
        parts = _cut_evenly(costs, packing, num_ranks)

    dealt = [Part([order[place] for place in part], costs.count_tokens(part, batching)) for part in parts if len(part)]
    if num_ranks > 1:
        dealt.sort(key=lambda part: -part.num_tokens)  # so that each slot holds micro-batches of like size
    by_rank: list[list[Part]] = [[] for _ in range(num_ranks)]
    for number, part in enumerate(dealt):
        slot, rank = divmod(number, num_ranks)
        by_rank[-1 - rank if slot % 2 else rank].append(part)  # back and forth, which evens the ranks' totals
    return batching, by_rank


def assign_whole(rows: Sequence[Sequence[Sample]], packing: Packing, num_ranks: int) -> list[list[Part]]:
    """Like `assign`, for rows whose samples must share a micro-batch. A part's indices are those of rows.

    It takes the packing's batching as it is, and runs no sample alone. The budget is met only as far as a row's tokens
    can be told from its stand-in, and a part's `num_tokens` is the true count.
    """
    packing = dataclasses.replace(packing, least_saving=0.0, solo_length=None)
    _, by_rank = assign([make_stand_in(row, packing.batching) for row in rows], packing, num_ranks)

    def recount(part: Part) -> Part:
        samples = [sample for index in part.indices for sample in rows[index]]
        return Part(part.indices, count_packed_tokens(samples, packing.batching))

    return [list(map(recount, parts)) for parts in by_rank]


def pads_too_much(size: int, num_real_tokens: int) -> bool:
    return size - num_real_tokens > _MOST_PADDING * size + _FREE_PADDING_TOKENS


def _balance(costs: Costs, packing: Packing, num_ranks: int) -> list[Integers] | None:
    """Return micro-batches that are even within each slot, in as few slots as it finds room in, or None."""
    budget, longest, tried = packing.micro_batch_tokens, np.sort(costs.lengths)[::-num_ranks].tolist(), []

    def aim(parts: list[Integers], size: int, num_slots: int) -> list[int]:
        """Share out the tokens of `parts`. A slot cannot be shorter than its longest sample."""
        targets, left = [], -(-sum(map(costs.count_tokens, parts)) // num_ranks)
        for slot in range(num_slots):
            share = size if packing.fills_slots else -(-left // (num_slots - slot))
            floor = min(longest[slot], size) if slot < len(longest) else 0
            targets.append(min(left, max(share, floor)))
            left -= targets[-1]
        return targets

    for size in (max(1, int(fill * budget)) for fill in _FILLS):
        parts = _cut(costs, dataclasses.replace(packing, micro_batch_tokens=size))
        num_slots = -(-min(len(parts), -(-sum(map(costs.count_tokens, parts)) // size)) // num_ranks)
        if (targets := aim(parts, size, num_slots)) not in tried:
            tried.append(targets)
            parts = costs.cut_near(np.repeat(targets, num_ranks))
            # Aim again, now that the parts' repeated prefixes are known. A long sample may hold its part above the
            # target, so in a second round the largest parts change places with those of the largest slot.
            for _ in range(min(2, num_slots)):
                largest_first = np.argsort([-costs.count_tokens(part) for part in parts], kind="stable")
                slots = np.argsort(largest_first) // num_ranks
                parts = costs.even_out(parts, np.array(aim(parts, size, num_slots))[slots])
            if max(map(costs.count_tokens, parts)) <= budget:
                return parts
    return None


def _cut(costs: Costs, packing: Packing) -> list[Integers]:
    """Cut into as few consecutive parts as the packing allows."""
    starts: list[int] = []
    num_tokens, was_solo = 0, True
    for number, (length, shared) in enumerate(zip(costs.lengths.tolist(), costs.shared.tolist(), strict=True)):
        num_samples = number + 1 - starts[-1] if starts else 1
        num_tokens += length - shared
        size = num_samples * length if packing.batching == "padded" else num_tokens  # padded is sorted by length
        is_solo = packing.solo_length is not None and length > packing.solo_length
        if (
            is_solo
            or was_solo
            or size > packing.micro_batch_tokens
            or pads_too_much(size, num_tokens)
            or num_samples > (packing.max_samples or num_samples)
        ):
            starts.append(number)
            num_tokens = length
        was_solo = is_solo
    return [np.arange(start, end) for start, end in itertools.pairwise([*starts, len(costs.lengths)])]


def _cut_evenly(costs: Costs, packing: Packing, num_ranks: int) -> list[Integers]:
    """Cut into consecutive parts that need as few slots as can be, with the largest as small as it can then be."""
    num_parts = -(-len(_cut(costs, packing)) // num_ranks) * num_ranks

    def cut(budget: int) -> list[Integers]:
        return _cut(costs, dataclasses.replace(packing, micro_batch_tokens=budget))

    budgets = range(int(costs.lengths.max()), packing.micro_batch_tokens + 1)
    return cut(budgets[bisect.bisect_left(budgets, True, key=lambda budget: len(cut(budget)) <= num_parts)])
