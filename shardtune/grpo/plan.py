"""Steps of prompts. Until their replies are sampled, the longest that could come stand in for them."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from shardtune.data.batching.dealing import Packing, Step, deal
from shardtune.data.batching.plan import Lengths, StepPlan
from shardtune.data.batching.rank_groups import Rows
from shardtune.data.dataset import SupervisedDataset
from shardtune.data.sample import LABEL, Sample
from shardtune.data.stream import RowStream
from shardtune.inference.decoding import Reply
from shardtune.inference.prompts import Prompt
from shardtune.world import World


def list_prompts(rows: Sequence[Sample]) -> list[Prompt]:
    """A stored row's labels are its answer, which the model must not see."""
    return [Prompt(row.input_ids[~row.trained], row.pictures) for row in rows]


def _add_reply(row: Sample, reply_ids: Any, weight: float = 1.0) -> Sample:
    sample = Sample.from_reply(row.input_ids[~row.trained], reply_ids, weight, row.row)
    return dataclasses.replace(sample, source=row.source, pictures=row.pictures)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PromptStep(Step):
    rows: list[Sample]  # all of the step's, on every rank
    packing: Packing

    def deal_replies(self, groups: Sequence[Sequence[Reply]], weights: Any, is_trained: Any, world: World) -> Self:
        """Return the step with this rank's micro-batches of the replies, of which there may be none.

        `weights` become `batch.weights`. They and `is_trained` are [prompts, replies], and the same on every rank.
        """
        samples = [
            _add_reply(self.rows[row], groups[row][reply].token_ids, float(weights[row][reply]))
            for row, reply in np.argwhere(np.asarray(is_trained))
        ]
        dealt = Step(micro_batches=[], num_samples=0, num_labels=0, num_tokens=0, num_computed_tokens=0)
        if samples:
            dealt = deal(samples, self.packing, world)
        return dataclasses.replace(self, **{name: getattr(dealt, name) for name in ("micro_batches", *Step.counts)})


@dataclasses.dataclass(frozen=True)
class PromptPlan(StepPlan):
    deals_in_groups = False  # every rank samples from all of a step's prompts
    unit = "prompt"
    generates = True

    num_generations: int
    max_new_tokens: int

    def measure_lengths(self, eval_sets: dict[str, SupervisedDataset], max_length: int) -> Lengths:
        if isinstance(self.rows, RowStream):
            return Lengths(max_length, max_length)
        stored = (rows.locate(row)[0] for rows in (self.rows, *eval_sets.values()) for row in range(len(rows)))
        longest = max(int((tokens & LABEL).argmax()) for tokens in stored) + self.max_new_tokens
        return Lengths(longest, longest)

    def deal_step(self, rows: Rows, number: int, packing: Packing, world: World) -> PromptStep:
        stored = [sample for (sample,) in rows]
        stand_ins = [  # of which no two share a token
            _add_reply(sample, [place] * self.max_new_tokens)
            for place, sample in enumerate(stored * self.num_generations)
        ]
        return PromptStep(**vars(deal(stand_ins, packing, world)), rows=stored, packing=packing)
