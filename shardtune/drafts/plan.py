"""Deal a step's samples for a draft, whose loss has its own denominator."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from shardtune.data.batching.dealing import Packing, Step, deal
from shardtune.data.batching.packing import Batch, pack
from shardtune.data.batching.plan import StepPlan
from shardtune.data.dataset import SupervisedDataset
from shardtune.data.sample import Sample
from shardtune.data.stream import RowStream
from shardtune.drafts.method import Method
from shardtune.drafts.rows import DraftBatch
from shardtune.drafts.teachers.provider import StateProvider
from shardtune.errors import UserError
from shardtune.world import World


@dataclasses.dataclass(frozen=True, kw_only=True)
class DraftStep(Step):
    """`num_labels` counts guesses."""

    counts = (*Step.counts, "total_weight")

    total_weight: float

    @property
    def denominator(self) -> float:
        return self.total_weight or 1.0


@dataclasses.dataclass(frozen=True)
class DraftPlan(StepPlan):
    """Steps that count the draft's guesses. It tells the `provider` of states which samples are coming."""

    draft: Method
    provider: StateProvider | None

    def deal_step(self, rows: list[list[Sample]], number: int, packing: Packing, world: World) -> DraftStep:
        step = deal_drafts(rows, self.draft, packing, world, number, (number - 1) / self.num_steps)
        for batch in step.micro_batches if self.provider else ():
            self.provider.announce(batch.samples)  # type: ignore[union-attr]
        return step


def deal_drafts(
    rows: list[list[Sample]], draft: Method, packing: Packing, world: World, step: int = 0, progress: float = 1.0
) -> DraftStep:
    samples = [sample for row in rows for sample in row]
    is_tree = packing.batching == "tree"  # for the target alone: a draft reads each sample whole
    dealt = deal(samples, dataclasses.replace(packing, batching="packed") if is_tree else packing, world)
    counts = [draft.count(sample, step) for sample in samples]

    def extend(batch: Batch) -> DraftBatch:
        tree = pack(batch.samples, "tree") if is_tree and batch.samples else batch
        is_worth_it = tree.num_tokens < (1 - packing.least_saving) * batch.num_tokens
        return DraftBatch(**vars(batch), step=step, progress=progress, shared=tree if is_worth_it else None)

    changes: dict[str, Any] = {
        "micro_batches": [extend(batch) for batch in dealt.micro_batches],
        "num_labels": sum(count for count, _ in counts),
    }
    return DraftStep(**vars(dealt) | changes, total_weight=float(sum(weight for _, weight in counts)))


def list_samples(rows: SupervisedDataset | RowStream, count: int | None = None) -> Iterator[Sample]:
    """Yield the first samples, or all. A stream shows only what is in its shuffle buffer."""
    listed = rows.peek() if isinstance(rows, RowStream) else map(rows.samples, range(len(rows)))
    return itertools.islice((sample for row in listed for sample in row), count)


def require_guesses(draft: Method, rows: SupervisedDataset | RowStream) -> None:
    """Refuse data from which this draft could learn nothing."""
    if not any(draft.count(sample, 1)[0] for sample in list_samples(rows)):
        raise UserError("No row gives this draft a token to guess. Use longer replies, or a lower --context_len.")
