"""How evenly the planner loads a large cluster, and how long one rank plans. No model runs, and no other process.

python -m benchmarks.cluster [--json] [--spread 0.8]
"""

import argparse
import dataclasses
import itertools
import json
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from benchmarks.harness import print_row
from shardtune.data.batching.dealing import Packing, assign
from shardtune.data.batching.packing import Integers
from shardtune.data.batching.plan import StepPlan
from shardtune.data.batching.rank_groups import GroupReader
from shardtune.data.dataset import SupervisedDataset
from shardtune.data.sample import LABEL, START
from shardtune.data.store import Store, StoreWriter, map_file
from shardtune.data.tally import Tally
from shardtune.world import World

CASES = [  # ranks, budget, rows a rank
    *[(ranks, budget, 32) for ranks in (8, 64, 512, 2048) for budget in (8192, 4096)],
    (64, 8192, 8),
]
_MEAN_LENGTH, _NUM_ROWS = 1000, 2048 * 32
_NUM_STEPS = 20


class LoneRank(World):
    """One rank of a cluster, whose all-reduce is left out."""

    def find_largest(self, values: np.ndarray) -> np.ndarray:
        return values


def draw_rows(num_rows: int, spread: float, max_length: int, seed: int = 0) -> Iterable[Integers]:
    """Yield unrelated rows of log-normal lengths. `spread` is the deviation of their logarithms."""
    random = np.random.RandomState(seed)
    lengths = random.lognormal(np.log(_MEAN_LENGTH) - spread**2 / 2, spread, num_rows)
    return (random.randint(1, 50_000, (length,)) for length in lengths.astype(int).clip(2, max_length))


def store_rows(rows: Iterable[Integers], path: Path) -> SupervisedDataset:
    """Label every token but the first."""
    with path.open("wb") as file:
        writer = StoreWriter(file)
        for number, ids in enumerate(rows):
            writer.add(np.append(ids[0] | START, ids[1:] | LABEL), [len(ids)], [number])
        writer.finish(Tally())
    return SupervisedDataset.from_stores([Store(map_file(path))], None, False, {})


def measure_slots(rows: SupervisedDataset, step_rows: Integers, packing: Packing, num_ranks: int) -> Integers:
    """Return a step's tokens as [ranks, slots]. A group's ranks all deal alike, so one of them is asked."""
    reader, sizes = GroupReader.fit(rows, step_rows, packing, World(0, num_ranks)), dict[int, list[int]]()
    for rank in (rank for rank in range(num_ranks) if rank not in sizes):
        share = reader.read(step_rows, packing, World(rank, num_ranks))
        members = range(rank, num_ranks, share.groups.num_groups)
        _, by_rank = assign([sample for row in share.rows for sample in row], share.packing, len(members))
        sizes |= {member: [part.num_tokens for part in own] for member, own in zip(members, by_rank, strict=True)}
    return np.array([*itertools.zip_longest(*(sizes[rank] for rank in range(num_ranks)), fillvalue=0)]).T


def compare_with_ideal(steps: list[Integers]) -> float:
    """A slot lasts as long as its largest micro-batch. Ideally, every rank would be busy throughout."""
    return float(sum(sizes.max(0).sum() for sizes in steps) / sum(sizes.sum(1).mean() for sizes in steps))


def time_planning(plan: StepPlan, packing: Packing, num_ranks: int) -> tuple[float, float]:
    """Return the CPU seconds of a rank's first step, which chooses the groups' size, and the mean of later ones."""
    start = time.process_time()
    list(dataclasses.replace(plan, max_steps=1).steps(0, None, packing, LoneRank(0, num_ranks)))
    first, start = time.process_time() - start, time.process_time()
    for _ in dataclasses.replace(plan, max_steps=1 + _NUM_STEPS).steps(0, None, packing, LoneRank(0, num_ranks)):
        pass
    return first, (time.process_time() - start - first) / _NUM_STEPS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--spread", type=float, default=0.8, help="the deviation of the lengths' logarithms")
    parser.add_argument("--max_length", type=int, help="where rows are cut; by default, at the budget")
    parser.add_argument("--seed", type=int, default=0)
    arguments, results = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        datasets = {}
        for ranks, budget, rows_per_rank in CASES:
            if (length := arguments.max_length or budget) not in datasets:
                drawn = draw_rows(_NUM_ROWS, arguments.spread, length, arguments.seed)
                datasets[length] = store_rows(drawn, Path(folder, str(length)))
            plan = StepPlan(datasets[length], ranks * rows_per_rank, seed=0, num_epochs=1000, max_steps=None)
            packing = Packing("tree", budget)
            first_seconds, seconds = time_planning(plan, packing, ranks)
            step_rows = np.arange(_NUM_ROWS).reshape(-1, plan.global_batch_size)[:_NUM_STEPS]
            steps = [measure_slots(datasets[length], own, packing, ranks) for own in step_rows]
            results.append({
                "ranks": ranks, "budget": budget, "rows_per_rank": rows_per_rank,
                "step_over_ideal": round(compare_with_ideal(steps), 4),
                "plan_seconds": round(seconds, 4), "first_plan_seconds": round(first_seconds, 4),
            })  # fmt: skip
    if arguments.json:
        return print(json.dumps(results, indent=1))
    print_row(*results[0], is_header=True)
    for result in results:
        print_row(*result.values())


if __name__ == "__main__":
    main()
