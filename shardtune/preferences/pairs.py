"""Preference pairs: their format, steps in which each stays whole, their labels summed by reply, and the metrics."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from shardtune.data.batching.dealing import Packing, Step, assign_whole, pack_step
from shardtune.data.batching.packing import Batch, send, sort_by_prefix
from shardtune.data.batching.plan import Lengths, StepPlan
from shardtune.data.batching.rank_groups import Rows
from shardtune.data.dataset import SupervisedDataset
from shardtune.data.load import measure_longest
from shardtune.data.pairs import NEEDS_KTO, PairFormat
from shardtune.data.sample import Sample
from shardtune.data.stream import RowStream
from shardtune.data.tokenizer import load_chat_format
from shardtune.errors import UserError
from shardtune.preferences.options import PreferenceOptions
from shardtune.world import World

METRICS = (
    "loss", "reward_accuracy", "chosen_reward", "rejected_reward", "reward_margin", "chosen_logp", "rejected_logp",
)  # fmt: skip


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class PairSample(Sample):
    slot: int  # twice its pair's place in the micro-batch, and one more if it is rejected
    key: int  # a hash of its side's tokens, labels and pictures, under which the reference's log-probability is kept


@dataclasses.dataclass(frozen=True, kw_only=True)
class PairStep(Step):
    counts: ClassVar = (*Step.counts, "num_pairs")

    num_pairs: int  # a reply that is rated on its own counts as one
    mismatched: Sequence[Batch] = ()  # for KTO: each prompt with another row's reply


@dataclasses.dataclass(frozen=True)
class PairPlan(StepPlan):
    """Steps whose rows are pairs. Both sides of a pair are always in one micro-batch."""

    unit = "pair"

    def pass_once_over(self, rows: SupervisedDataset) -> Self:
        """Return the plan of an evaluation, in steps of the same size."""
        return dataclasses.replace(self, rows=rows, num_epochs=1, max_steps=None, order=None)

    def measure_lengths(self, eval_sets: dict[str, SupervisedDataset], max_length: int) -> Lengths:
        if isinstance(self.rows, RowStream):
            return Lengths(max_length, 2 * max_length)
        largest = max(int(rows.measure_rows().max()) for rows in (self.rows, *eval_sets.values()))
        return Lengths(measure_longest(self.rows, eval_sets, max_length), largest)

    def check_rope(self, solo_length: int | None, longest: int) -> None:
        if solo_length and longest > solo_length:
            raise UserError(
                f"This model's RoPE changes past {solo_length} tokens, where two replies can no longer share a "
                f"pass. Set --max_length {solo_length}."
            )

    def deal_step(self, rows: Rows, number: int, packing: Packing, world: World) -> PairStep:
        if not all(row[0].is_rejected < row[-1].is_rejected for row in rows):  # only frozen data gets this far
            raise UserError(f"A row {NEEDS_KTO}")
        return deal_pairs(rows, packing, world)


@dataclasses.dataclass(frozen=True)
class KtoPlan(PairPlan):
    """Its rows may have one side, and its steps also hold each prompt with another row's reply."""

    deals_in_groups = False  # a row borrows the reply of the row before it in the step

    max_length: int

    def measure_lengths(self, eval_sets: dict[str, SupervisedDataset], max_length: int) -> Lengths:
        longest, largest = super().measure_lengths(eval_sets, max_length)
        return Lengths(min(max_length, 2 * longest), largest)  # a long prompt may get a long reply

    def deal_step(self, rows: Rows, number: int, packing: Packing, world: World) -> PairStep:
        step, sides = deal_pairs(rows, packing, world), [_split_sides(row) for row in rows]
        mismatched = []
        for place, own in enumerate(sides):
            before = sides[place - 1]
            for side in own:
                lent = before[-1] if side[0].is_rejected else before[0]
                mismatched.append([self._graft(side[0], lent[0])])
        batches = deal_pairs(mismatched, packing, world).micro_batches if len(rows) > 1 else ()
        return dataclasses.replace(step, mismatched=batches)

    def _graft(self, prompt: Sample, reply: Sample) -> Sample:
        end, start = prompt.trained.argmax(), reply.trained.argmax()
        input_ids = np.concatenate([prompt.input_ids[:end], reply.input_ids[start:]])
        trained = np.concatenate([prompt.trained[:end], reply.trained[start:]])
        pictures = [picture for picture in prompt.pictures if picture.stop <= end]
        pictures += [
            dataclasses.replace(p, start=int(p.start + end - start)) for p in reply.pictures if p.start >= start
        ]
        length = min([self.max_length, *(picture.start for picture in pictures if picture.stop > self.max_length)])
        whole = tuple(picture for picture in pictures if picture.stop <= length)
        return Sample(input_ids[:length], trained[:length], prompt.row, pictures=whole)


def load_pair_format(options: PreferenceOptions) -> PairFormat:
    """Return the tokenizer and its chat template, set to read preference rows."""
    path = options.tokenizer_path or options.model_name_or_path
    chats = load_chat_format(path, options, revision=options.tokenizer_revision)
    return PairFormat.extend(chats, takes_rated=options.loss_type == "kto")


def plan_pairs(rows: SupervisedDataset | RowStream, options: PreferenceOptions) -> PairPlan:
    steps = (rows, options.global_batch_size, options.seed, options.num_train_epochs, options.max_steps)
    if options.loss_type != "kto":
        return PairPlan(*steps)
    if options.global_batch_size == 1:
        raise UserError("KTO compares the rows of a step with each other. Give it a --global_batch_size of 2 or more.")
    return KtoPlan(*steps, options.max_length)


def deal_pairs(rows: Rows, packing: Packing, world: World) -> PairStep:
    """Return this rank's micro-batches of whole rows."""
    samples = [sample for row in rows for sample in row]
    batching = packing.choose_batching(sort_by_prefix(samples)[1].sum(), sum(map(len, samples)))
    by_rank = assign_whole(rows, dataclasses.replace(packing, batching=batching), world.data_size)
    own = [
        [sample for place, index in enumerate(part.indices) for sample in _mark(rows[index], place)]
        for part in by_rank[world.data_rank]
    ]
    step = pack_step(samples, own, [[part.num_tokens for part in parts] for parts in by_rank], batching, world)
    return PairStep(**vars(step), num_pairs=len(rows))


def _split_sides(row: list[Sample]) -> list[list[Sample]]:
    sides = ([sample for sample in row if sample.is_rejected == flag] for flag in (False, True))
    return list(filter(None, sides))


def _mark(row: list[Sample], place: int) -> list[PairSample]:
    marked = []
    for side in _split_sides(row):
        content = b"".join(sample.input_ids.astype("<i4").tobytes() + sample.trained.tobytes() for sample in side)
        content += "".join(picture.digest for sample in side for picture in sample.pictures).encode()
        key = int.from_bytes(hashlib.sha256(content).digest()[:8], "little", signed=True)
        marked += [PairSample(**vars(sample), slot=2 * place + sample.is_rejected, key=key) for sample in side]
    return marked


class Pairs:
    """Every tensor here is [pairs, 2]: the chosen reply, then the rejected. A side that a rated reply lacks is 0."""

    def __init__(self, batch: Batch, world: World) -> None:
        samples: Sequence[Any] = batch.samples
        slots = np.array([sample.slot for sample in samples], dtype=np.int64)
        self.keys, lengths = np.zeros((2, slots.max(initial=-1) // 2 + 1, 2), dtype=np.int64)  # on the host
        self.keys.flat[slots] = [sample.key for sample in samples]
        np.add.at(lengths.reshape(-1), slots, [sample.num_labels for sample in samples])
        self.is_present = send(lengths > 0, world.device)
        self.lengths = send(np.maximum(lengths, 1), world.device)  # in labels, and 1 for a missing side
        self._label_slots, self._world = send(slots, world.device)[batch.label_samples], world

    @staticmethod
    def locate(batch: Batch) -> list[int]:
        """Return for each pair an index into `batch.samples`."""
        samples: Sequence[Any] = batch.samples
        return list({sample.slot // 2: index for index, sample in enumerate(samples)}.values())

    def sum(self, values: Tensor) -> Tensor:
        """Add up a value for each label by reply, in fp64. Under --cp_size, every rank must call this."""
        sums = values.new_zeros(self.keys.size, dtype=torch.float64).index_add(0, self._label_slots, values.double())
        if self._world.context_size > 1 and self.keys.size:  # each rank has the gradient of its own labels
            dist.all_reduce(whole := sums.detach().clone(), group=self._world.context_group)
            sums = whole + (sums - sums.detach())
        return sums.view(-1, 2)

    @torch.no_grad()
    def tally(self, losses: Tensor, rewards: Tensor, logps: Tensor) -> Tensor:
        """Return sums for `average_metrics`, to be added up over micro-batches and ranks. `losses` is [pairs]."""
        is_right = rewards[:, 0] > rewards[:, 1]
        return torch.column_stack([torch.ones_like(losses), losses, is_right, self.is_present, rewards, logps]).sum(0)


def average_metrics(sums: Sequence[float], prefix: str = "") -> dict[str, float]:
    """Rated replies may all be of one kind. The other's metrics are then NaN."""
    num_pairs, loss, num_right, num_chosen, num_rejected, *by_side = sums
    counts = (num_chosen, num_rejected, num_chosen, num_rejected)  # of the rewards, and of the log-probabilities
    means = [total / count if count else np.nan for total, count in zip(by_side, counts, strict=True)]
    chosen, rejected, *logps = means
    values = (loss / num_pairs, num_right / num_pairs, chosen, rejected, chosen - rejected, *logps)
    return {prefix + name: value for name, value in zip(METRICS, values, strict=True)}
