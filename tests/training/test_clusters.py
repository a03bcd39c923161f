"""Planning for many ranks, with threads in their place. Work is counted, not timed."""

import collections
import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from benchmarks.cluster import LoneRank, compare_with_ideal, draw_rows, measure_slots, store_rows
from shardtune.data.batching.balancing import Costs
from shardtune.data.batching.dealing import Packing, assign
from shardtune.data.batching.plan import StepPlan, deal_evaluation, deal_rows
from shardtune.data.batching.rank_groups import GroupReader, RankGroups
from shardtune.data.dataset import SupervisedDataset
from shardtune.drafts.plan import DraftPlan, deal_drafts
from shardtune.world import World

SCALE = 8  # rows and budgets are this many times shorter than the benchmark's


def draw_short_rows(num_rows, max_length=8192):
    return [ids[: 2 + (len(ids) - 2) // SCALE] for ids in draw_rows(num_rows, 0.8, max_length - SCALE)]


def add_prompts(rows, num_prompts, length):
    random = np.random.RandomState(1)
    prompts = random.randint(1, 50_000, (num_prompts, length))
    return [np.append(prompts[random.randint(num_prompts)], ids) for ids in rows]


def run_ranks(function, size, context_size=1):
    """Return what `function(world)` gives on each rank."""
    barrier, given = threading.Barrier(size, timeout=60), [None] * size

    class Threaded(World):
        def find_largest(self, values):
            given[self.rank] = values
            barrier.wait()
            largest = np.max(given, axis=0)
            barrier.wait()
            return largest

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(function, [Threaded(rank, size, context_size=context_size) for rank in range(size)]))


def count_labels(steps):
    """Return how many labels each row has among the ranks' steps."""
    return collections.Counter(
        row for step in steps for batch in step.micro_batches for row in batch.label_rows.tolist()
    )


def assert_whole(steps, alone):
    """The ranks' steps together are what one rank would run."""
    assert count_labels(steps) == count_labels([alone])
    batches = [batch for step in steps for batch in step.micro_batches]
    assert sum(batch.share_of_step for batch in batches) == pytest.approx(1)
    for step in steps:
        changed = {"micro_batches": alone.micro_batches, "seed": alone.seed, "num_computed_tokens": 0}
        assert dataclasses.replace(step, **changed) == dataclasses.replace(alone, num_computed_tokens=0)
        assert len(step.micro_batches) == len(steps[0].micro_batches)
        assert {type(batch) for batch in step.micro_batches} == {type(alone.micro_batches[0])}


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return store_rows(draw_short_rows(700), tmp_path_factory.mktemp("rows") / "tokens")


@pytest.mark.parametrize(("batching", "size", "context_size"), [("tree", 17, 1), ("packed", 34, 2), ("padded", 25, 1)])
def test_groups_run_the_steps_of_one_rank_from_any_step_on(rows, batching, size, context_size):
    """An epoch is a step of several groups, then a short one."""
    plan, packing = StepPlan(rows, 500, 3, 1.5, None), Packing(batching, 1024)
    expected = list(plan.steps(0, None, packing, World()))[1:]
    found = run_ranks(lambda world: list(plan.steps(1, None, packing, world)), size, context_size)
    assert [step.num_samples for step in expected] == [200, 500]
    for alone, *steps in zip(expected, *found, strict=True):
        assert_whole(steps, alone)


def test_a_group_with_fewer_slots_runs_fillers_and_a_draft_keeps_its_denominator(tmp_path):
    """The first group has one row more than its slot holds, and the second has nothing to guess."""
    rows = store_rows([np.arange(1, 100) + 100 * row for row in range(257)], tmp_path / "tokens")
    draft = mock.Mock(count=lambda sample, step: (3, 0.25) if sample.row == 0 else (0, 0.0))
    plan, packing = DraftPlan(rows, 257, 0, 1, None, draft, None), Packing("packed", 99 * 16)
    (alone,) = plan.steps(0, None, packing, World())
    steps = run_ranks(lambda world: next(plan.steps(0, None, packing, world)), 16)
    assert_whole(steps, alone)
    assert {(step.denominator, step.num_labels, len(step.micro_batches)) for step in steps} == {(0.25, 3, 2)}
    assert not any(step.micro_batches[1].samples for step in steps[1::2])

    def deal(own, *how):
        return deal_drafts(own, draft, *how)

    assert set(run_ranks(lambda world: next(deal_evaluation(rows, deal, packing, world)).denominator, 16)) == {0.25}


def test_evaluation_counts_each_row_once(rows):
    packing = Packing("tree", 1024, max_samples=6)
    alone = deal_rows([rows.samples(row) for row in range(len(rows))], packing, World())
    assert_whole([step for (step,) in run_ranks(lambda w: [*deal_evaluation(rows, deal_rows, packing, w)], 16)], alone)


def test_the_benchmark_measures_what_the_ranks_run(rows):
    plan, packing = StepPlan(rows, 700, 0, 1, None), Packing("tree", 1024)
    steps = run_ranks(lambda world: next(plan.steps(0, None, packing, world)), 25)
    sizes = [[batch.num_tokens * bool(batch.samples) for batch in step.micro_batches] for step in steps]
    assert sizes == measure_slots(rows, np.random.RandomState([0, 0]).permutation(700), packing, 25).tolist()
    assert {step.num_computed_tokens for step in steps} == {np.sum(sizes)}


@pytest.mark.parametrize(
    ("num_ranks", "budget", "max_length", "most"),
    [
        *[(ranks, budget, budget, 1.03) for ranks in (8, 64) for budget in (8192, 4096)],
        (64, 4096, 32768, 1.03),  # the longest row raises every group's budget
        (512, 8192, 8192, 1.05),
    ],
)
def test_a_slots_micro_batches_are_even(tmp_path, num_ranks, budget, max_length, most):
    rows = store_rows(draw_short_rows(32 * num_ranks, max_length), tmp_path / "tokens")
    sizes = measure_slots(rows, np.arange(len(rows)), Packing("tree", budget // SCALE), num_ranks)
    assert compare_with_ideal([sizes]) <= most and sizes.max() <= max_length // SCALE


def test_a_step_that_just_overflows_one_slot_gets_a_small_second_one(tmp_path):
    rows = store_rows(draw_rows(3584, 0.8, 8192), tmp_path / "tokens")
    sizes = measure_slots(rows, np.arange(3072, 3584), Packing("tree", 8192), 64)
    assert sizes.shape == (64, 2) and compare_with_ideal([sizes]) <= 1.05


@pytest.mark.parametrize("num_ranks", [2048, 2047])
def test_groups_get_tokens_in_proportion_to_their_ranks(num_ranks):
    lengths = np.random.RandomState(0).lognormal(6.6, 0.8, 32 * num_ranks).astype(int) + 2
    for rank in (0, 1, 100, num_ranks - 1):
        groups = RankGroups(World(rank, num_ranks), num_ranks // 8)
        assert lengths[groups.take(lengths)].sum() / groups.own_world.size == pytest.approx(32 * lengths.mean(), 2e-3)


def test_a_ranks_work_does_not_grow_with_the_cluster(tmp_path):
    rows = store_rows(draw_short_rows(2048), tmp_path / "tokens")

    def count_work(num_ranks, rows_per_rank):
        """Return the rows read and the trades weighed in steps 2 and 3."""
        repeated = SupervisedDataset.from_stores(rows._stores, np.arange(2048 * 32) % 2048, False, {})
        plan, counts = StepPlan(repeated, num_ranks * rows_per_rank, 0, 9, None), []
        for num_steps in (1, 3):
            with (
                mock.patch.object(repeated, "samples", wraps=repeated.samples) as read,
                mock.patch.object(Costs, "_find_trade", autospec=True, side_effect=Costs._find_trade) as trade,
            ):
                shorter = dataclasses.replace(plan, max_steps=num_steps)
                list(shorter.steps(0, None, Packing("packed", 1024), LoneRank(5, num_ranks)))
            counts.append(np.array([read.call_count, trade.call_count]))
        return counts[1] - counts[0]

    small = count_work(8, 32)
    assert small[0] == 2 * 256 and (count_work(2048, 32) <= [1.1, 2] * small).all()
    assert (count_work(64, 8) <= count_work(64, 32)).all()


@pytest.mark.parametrize(("num_prompts", "num_read"), [(1, 256), (40, 2048), (500, 2048)])
def test_groups_grow_until_they_share_what_the_whole_step_would(tmp_path, num_prompts, num_read):
    rows = store_rows(add_prompts(draw_short_rows(2048), num_prompts, 200), tmp_path / "tokens")
    samples, packing = [sample for row in range(2048) for sample in rows.samples(row)], Packing("tree", 4096)
    whole = sum(part.num_tokens for parts in assign(samples, packing, 64)[1] for part in parts)
    in_groups, num_tokens = measure_slots(rows, np.arange(2048), packing, 64).sum(), sum(map(len, samples))
    assert num_tokens - in_groups >= 0.98 * (num_tokens - whole)
    share = GroupReader.fit(rows, np.arange(2048), packing, World(0, 64)).read(np.arange(2048), packing, World(0, 64))
    assert len(share.rows) == pytest.approx(num_read, rel=0.05)
