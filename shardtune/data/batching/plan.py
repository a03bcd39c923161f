"""The step plan: which rows form step N follows from the data, the seed and the global batch size alone."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from shardtune.data.batching.dealing import Packing, Step, deal
from shardtune.data.batching.packing import Integers
from shardtune.data.batching.rank_groups import GroupReader, RankGroups, Rows, S, Share
from shardtune.data.dataset import SupervisedDataset
from shardtune.data.load import measure_longest
from shardtune.data.stream import RowStream
from shardtune.errors import UserError
from shardtune.world import World, announce

T = TypeVar("T")
EVAL_ROWS_PER_RANK = 256  # dealt at a time


class DataFailed(UserError):
    """A step's rows cannot be read or scored. Every rank raises it at the same point, so they can still save."""

    resumes = "on the data as it was"


def receive_step(coming: Future[T], rows: SupervisedDataset | RowStream, world: World) -> T:
    """Wait for the step that a thread is making of `rows`. Every rank must call this."""
    if not rows.may_change or world.host_group is None:  # a benchmark only imagines its ranks
        return coming.result()
    error = coming.exception()
    try:
        rows.require_unchanged()  # a change explains any other error
    except UserError as change:
        error = change
    message = str(error) if isinstance(error, UserError) else None
    if message := world.find_failure(message):
        raise DataFailed(message)
    return coming.result()


class Lengths(NamedTuple):
    longest: int  # no sequence exceeds it
    largest: int  # nor does anything that must stay in one micro-batch, such as a pair


class StepTokens(NamedTuple):
    """What the memory plan needs to know of a run's micro-batches. Ranks that split one count as one."""

    most: int | None = None  # none in training has more tokens
    usual_row: int | None = None  # only outliers have more
    prefix: int = 0  # what a sample shares on average, and so what one more micro-batch computes again
    most_labels: int | None = None  # known only if every step was dealt, and then `most` is exact
    longest_eval: int = 0
    most_eval: int = 0  # tokens that an evaluation deals at once


@dataclasses.dataclass(frozen=True)
class StepPlan:
    """The steps of a run. Each row counts once an epoch, so an epoch's last step may be short."""

    deals_in_groups: ClassVar[bool] = True  # or `deal_step` is given the whole step and the whole world
    unit: ClassVar[str] = "row"
    generates: ClassVar[bool] = False  # if so, a step's micro-batches only stand in for replies that are yet to come

    rows: SupervisedDataset | RowStream
    global_batch_size: int
    seed: int
    num_epochs: float
    max_steps: int | None  # required for a stream, whose length is unknown
    order: Callable[[int], Sequence[int]] | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.order and isinstance(self.rows, RowStream):
            raise UserError("A stream's rows come as they are read, so it takes no order. Drop --streaming.")

    def order_rows(self, epoch: int) -> Integers:
        """Return the places of all rows, as epoch number `epoch`, from 0, takes them: by `order`, or shuffled."""
        assert not isinstance(self.rows, RowStream)
        if self.order is None:  # RandomState, unlike Generator, promises the same numbers in every NumPy version
            return np.random.RandomState([self.seed % 2**32, epoch]).permutation(len(self.rows))
        order = np.asarray(self.order(epoch), dtype=np.int64)
        if not np.array_equal(np.sort(order), np.arange(len(self.rows))):
            raise UserError(f"The plan's order must hold each of the numbers from 0 to {len(self.rows) - 1:,} once.")
        if not np.array_equal(order, self.order(epoch)):
            raise UserError("The plan's order differs from call to call, so ranks would too. Seed it by the epoch.")
        return order

    def measure_lengths(self, eval_sets: dict[str, SupervisedDataset], max_length: int) -> Lengths:
        longest = measure_longest(self.rows, eval_sets, max_length)
        return Lengths(longest, longest)

    def has_images(self, eval_sets: dict[str, SupervisedDataset]) -> bool:
        return any(rows.has_pictures for rows in (self.rows, *eval_sets.values()))

    def check_rope(self, solo_length: int | None, longest: int) -> None:
        """Refuse rows that cannot run on a model whose RoPE changes past `solo_length`. Plain ones then run alone."""

    @property
    def _steps_per_epoch(self) -> int:
        assert not isinstance(self.rows, RowStream)
        return math.ceil(len(self.rows) / self.global_batch_size)

    @property
    def num_steps(self) -> int:
        if isinstance(self.rows, RowStream):
            assert self.max_steps is not None
            return self.max_steps
        by_epochs = math.ceil(round(self.num_epochs * self._steps_per_epoch, 9))
        return max(1, min(by_epochs, self.max_steps or by_epochs))

    def count_epochs(self, num_steps: int) -> int:
        """Return how many epochs end within so many steps. For a stream that is unknown, and this returns 0."""
        return 0 if isinstance(self.rows, RowStream) else num_steps // self._steps_per_epoch

    def describe(self) -> str:
        steps = "1 step" if self.num_steps == 1 else f"{self.num_steps:,} steps"
        rows = f"1 {self.unit}" if self.global_batch_size == 1 else f"{self.global_batch_size:,} {self.unit}s"
        return f"Training for {steps} of {rows}."

    def steps(
        self, num_done: int, stream_state: dict[str, Any] | None, packing: Packing, world: World
    ) -> Generator[Any, None, None]:
        """Yield `deal_step`'s steps after `num_done`, each prepared while the last runs. Every rank must iterate."""
        if isinstance(self.rows, RowStream) and stream_state is not None:
            self.rows.restore(stream_state)
        packing = dataclasses.replace(
            packing, micro_batch_tokens=packing.most_step_tokens or packing.micro_batch_tokens
        )
        steps = self.prepare(num_done, packing, world)

        def prepare_next() -> tuple[Step, RankGroups] | None:
            if (prepared := next(steps, None)) and packing.read_ahead:
                packing.read_ahead(prepared[0].micro_batches)
            return prepared

        with ThreadPoolExecutor(max_workers=1) as pool:
            coming = pool.submit(prepare_next)
            while (prepared := receive_step(coming, self.rows, world)) is not None:
                coming = pool.submit(prepare_next)
                step, groups = prepared
                yield groups.join(step)  # not on the thread: all ranks' collectives must come in one order

    def report_stream(self) -> None:
        """Say which rows a stream cut or dropped, which is known only after training."""
        if isinstance(self.rows, RowStream) and (report := self.rows.report()):
            announce(report)

    def deal_step(self, rows: Rows, number: int, packing: Packing, world: World) -> Step:
        """Return this rank's micro-batches of step `number`.

        Other objectives override this. Their random choices must follow from the seed, the step and each row.
        `rows` and `world` are those of this rank's group. The step's `counts` are added up over the groups afterwards.
        """
        return deal_rows(rows, packing, world)

    def deal_trial(self, rows: Rows, number: int, packing: Packing, world: World) -> Step:
        """Deal a step only to measure it. A plan whose `deal_step` has other effects overrides this."""
        return self.deal_step(rows, number, packing, world)

    def adjust(self, packing: Packing, number: int) -> Packing:
        """Return the packing of step `number`. It cannot follow what a cache holds, which ranks see differently."""
        if packing.caches_features and self.count_epochs(number - 1):
            return dataclasses.replace(packing, pixel_cost=0.0)
        return packing

    def _read_steps(self, num_done: int, packing: Packing, world: World) -> Iterator[tuple[Share, int | None]]:
        """Yield this rank's group's share of each later step, and the epoch that the step ends, if it ends one."""
        rows, size = self.rows, self.global_batch_size
        if isinstance(rows, RowStream):  # its order depends on the rows' tokens, so every rank reads them all
            while (epoch := rows.epoch) < self.num_epochs:
                share = Share(rows.take(size), packing, RankGroups(world))
                yield share, rows.epoch if rows.epoch > epoch else None
            return

        order_rows = functools.lru_cache(maxsize=1)(self.order_rows)
        reader = GroupReader(rows)
        if self.deals_in_groups:
            reader = GroupReader.fit(rows, order_rows(0)[:size], packing, world)  # by step 1, so alike after any resume
        for number in itertools.count(num_done):
            epoch, place = divmod(number, self._steps_per_epoch)
            step_rows = order_rows(epoch)[place * size : (place + 1) * size]
            finished_epoch = epoch + 1 if place + 1 == self._steps_per_epoch else None
            yield reader.read(step_rows, packing, world), finished_epoch

    def prepare(self, num_done: int, packing: Packing, world: World) -> Iterator[tuple[Step, RankGroups]]:
        """Yield each later step as this rank's group has it. This makes no collective."""
        shares = self._read_steps(num_done, packing, world)
        for number, (share, finished_epoch) in zip(range(num_done + 1, self.num_steps + 1), shares, strict=False):
            step = self.deal_step(share.rows, number, self.adjust(share.packing, number), share.groups.own_world)
            seed = int(np.random.SeedSequence([self.seed, number, world.rank]).generate_state(1, np.uint64)[0])
            is_last, state = number == self.num_steps, None
            if isinstance(self.rows, RowStream):
                is_last, state = is_last or self.rows.epoch >= self.num_epochs, self.rows.state()
            step = dataclasses.replace(
                step, number=number, seed=seed, finished_epoch=finished_epoch, is_last=is_last, stream_state=state
            )
            yield step, share.groups


def deal_rows(rows: Rows, packing: Packing, world: World) -> Step:
    return deal([sample for row in rows for sample in row], packing, world)


def chunk_rows(rows: SupervisedDataset, world: World) -> Iterator[Rows]:
    """Yield each row exactly once, in as many at a time as are worth dealing for evaluation."""
    size = EVAL_ROWS_PER_RANK * world.data_size
    for start in range(0, len(rows), size):
        yield [rows.samples(row) for row in range(start, min(start + size, len(rows)))]


def deal_evaluation(
    rows: SupervisedDataset, deal: Callable[[Rows, Packing, World], S], packing: Packing, world: World
) -> Iterator[S]:
    """Yield steps that hold each row exactly once. Every rank must iterate."""
    numbers, size = np.arange(len(rows)), EVAL_ROWS_PER_RANK * world.data_size
    reader = GroupReader.fit(rows, numbers[:size], packing, world)
    for start in range(0, len(rows), size):
        share = reader.read(numbers[start : start + size], packing, world)
        yield share.groups.join(deal(share.rows, share.packing, share.groups.own_world))
