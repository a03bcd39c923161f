"""Find the fullest micro-batch that a run will meet, by dealing some of its steps ahead of time.

A short run is dealt whole. Of a long one, the steps with the most tokens are, and some of every size. The run is then
held to what those showed, so a step that the survey missed takes one more micro-batch, and no more memory.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np

from shardtune.data.batching.dealing import Packing
from shardtune.data.batching.packing import Integers
from shardtune.data.batching.plan import EVAL_ROWS_PER_RANK, StepPlan, StepTokens
from shardtune.data.batching.rank_groups import GroupReader, RankGroups, Share
from shardtune.data.dataset import SupervisedDataset
from shardtune.data.pictures import Picture
from shardtune.data.stream import RowStream
from shardtune.world import World

_MOST_STEPS, _MOST_ROWS, _MOST_TOKENS = 32, 2048, 2**21  # that are dealt, but at least two steps are
_MOST_EPOCHS, _MOST_RANKED_ROWS = 64, 2**22  # among which those are chosen, but at least one epoch is
SLACK = 1.03  # for the steps that were not dealt, and for the ranks' uneven shares


def survey_run(
    plan: StepPlan, eval_sets: dict[str, SupervisedDataset], max_length: int, packing: Packing, world: World
) -> tuple[int, StepTokens]:
    """Return the most tokens that must stay together in training, and all else. Every rank must call this."""

    def measure_largest(rows: SupervisedDataset | RowStream) -> int:
        return dataclasses.replace(plan, rows=rows, order=None).measure_lengths({}, max_length).largest

    rows = plan.rows
    if isinstance(rows, RowStream):
        largest = measure_largest(rows)
        usual = np.percentile([sum(map(len, row)) for row in rows.peek()], 99, method="lower")
    else:
        if (num_met := plan.num_steps * plan.global_batch_size) < len(rows):
            rows = rows.select(plan.order_rows(0)[:num_met])
        largest, lengths = measure_largest(rows), rows.measure_rows()
        usual = np.percentile(lengths, 99, method="lower") * max(1, largest / lengths.max())  # a group grows as it runs
    held_out = [(measure_largest(each), len(each)) for each in eval_sets.values()]
    at_once = EVAL_ROWS_PER_RANK * world.data_size
    return largest, survey_steps(plan, packing, world)._replace(
        usual_row=int(usual),
        longest_eval=max((size for size, _ in held_out), default=0),
        most_eval=max((size * min(count, at_once) for size, count in held_out), default=0),
    )


def survey_steps(plan: StepPlan, packing: Packing, world: World) -> StepTokens:
    """Return what the plan's steps hold when they are packed so. Every rank must call this."""
    real_world = World() if world.host_group is None else world  # an estimate imagines its ranks, and sees the first
    sizes, num_steps = [(0, 0, 0, 0)], 0
    with real_world.together():
        for number, share in _read_trials(plan, packing, world):
            num_steps += 1
            step = plan.deal_trial(share.rows, number, plan.adjust(share.packing, number), share.groups.own_world)
            for batch in step.micro_batches:
                num_tokens = batch.num_tokens * world.context_size
                num_shared = max(0, sum(map(len, batch.samples)) - num_tokens)
                sizes.append((num_tokens, len(batch.targets), num_shared, max(0, len(batch.samples) - 1)))
    tokens, labels, shared, followers = np.concatenate(real_world.gather(np.array(sizes))).T
    prefix = int(shared.sum() // max(1, followers.sum()))
    if isinstance(plan.rows, RowStream):
        return StepTokens(prefix=prefix)
    if num_steps < plan.num_steps or plan.generates:
        return StepTokens(math.ceil(SLACK * tokens.max()), prefix=prefix)
    return StepTokens(int(tokens.max()), prefix=prefix, most_labels=int(labels.max()) * world.context_size)


def find_largest_picture(datasets: Iterable[SupervisedDataset | RowStream]) -> Picture | None:
    """Return the picture that gives the tower the most work, of those in the longest rows that have any."""
    pictures: list[Picture] = []
    for rows in datasets:
        if isinstance(rows, SupervisedDataset) and rows.has_pictures:
            longest_first = map(rows.samples, np.argsort(-rows.measure_rows(), kind="stable").tolist())
            found = (picture for row in longest_first for sample in row for picture in sample.pictures)
            pictures += itertools.islice(found, _MOST_ROWS)
    return max(pictures, key=lambda picture: picture.num_values, default=None)


def _read_trials(plan: StepPlan, packing: Packing, world: World) -> Iterator[tuple[int, Share]]:
    """Yield the steps to deal, each with its number, as this rank's group has them."""
    rows, size = plan.rows, plan.global_batch_size
    if isinstance(rows, RowStream):  # its later rows are unknown, so this shows only how much they share
        yield 1, Share(rows.peek()[:size], packing, RankGroups(world))
        return
    per_epoch = math.ceil(len(rows) / size)
    num_epochs = min(math.ceil(plan.num_steps / per_epoch), _MOST_EPOCHS, max(1, _MOST_RANKED_ROWS // len(rows)))
    orders, lengths = [plan.order_rows(epoch) for epoch in range(num_epochs)], rows.measure_rows()
    totals = np.concatenate([np.add.reduceat(lengths[order], range(0, len(rows), size)) for order in orders])
    reader = GroupReader.fit(rows, orders[0][:size], packing, world) if plan.deals_in_groups else GroupReader(rows)
    for number in _choose_trials(totals[: plan.num_steps], min(size, len(rows))).tolist():
        epoch, place = divmod(number, per_epoch)
        yield number + 1, reader.read(orders[epoch][place * size : (place + 1) * size], packing, world)


def _choose_trials(totals: Integers, num_rows: int) -> Integers:
    """Return places in `totals`, the steps' tokens. A light step that is not cut may have the fullest micro-batch."""
    count = max(2, min(_MOST_STEPS, _MOST_ROWS // num_rows, _MOST_TOKENS // int(totals.max())))
    ranking = np.argsort(-totals, kind="stable")
    if len(ranking) <= count:
        return ranking
    spread = np.linspace(len(ranking) - 1, count // 2, count - count // 2).astype(np.int64)
    return ranking[np.union1d(np.arange(count // 2), spread)]
