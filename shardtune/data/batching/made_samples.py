"""Check the samples that a script has made on each rank, and deal them as a step."""

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np

from shardtune.data.batching.dealing import Packing, Step, deal
from shardtune.data.sample import Sample
from shardtune.errors import UserError
from shardtune.world import World


def deal_samples(own_samples: Iterable[Sample], step: Step, packing: Packing, world: World) -> Step:
    """Return `step` with an even deal of all ranks' samples in place of its rows. Every rank must call this.

    A rank may give any number, also none. The ranks that share micro-batches under --cp_size count as one: those of
    them that give samples must give the same.
    """
    by_rank = world.gather(list(own_samples))
    for rank, theirs in enumerate(by_rank):
        for number, sample in enumerate(theirs):
            if fault := _find_fault(sample):
                raise UserError(f"Step {step.number}: sample {number} of rank {rank} {fault}")
    samples = []
    for first in range(0, world.size, world.context_size):
        given = [theirs for theirs in by_rank[first : first + world.context_size] if theirs]
        if not all(_are_same(given[0], other) for other in given[1:]):
            raise UserError(
                f"Step {step.number}: ranks {first} to {first + world.context_size - 1} count as one under --cp_size, "
                "but gave different samples. Give the same on each, or none unless world.context_rank is 0."
            )
        if given:
            samples += given[0]
    if not samples:
        raise UserError(f"Step {step.number}: no rank gave a sample. Give at least one.")
    if not any(sample.num_labels for sample in samples):
        raise UserError(f"Step {step.number}: no sample has a label to train on. Give at least one a reply.")
    dealt = deal(samples, packing, world)
    return dataclasses.replace(step, **{name: getattr(dealt, name) for name in ("micro_batches", *Step.counts)})


def _find_fault(sample: Sample) -> str | None:
    """Say what is wrong with a sample that a script has made, without quoting its tokens."""
    if not isinstance(sample, Sample) or sample.input_ids.ndim != 1 or sample.trained.shape != sample.input_ids.shape:
        return "is not a Sample of one flat list of ids. Make it with Sample.from_reply(prompt_ids, reply_ids)."
    if not len(sample) or sample.trained[0]:
        return "has an empty prompt, so nothing predicts its first label. Begin it with a token, such as BOS."
    if sample.input_ids.min() < 0:
        return "has a negative token id. Give it the tokens themselves, without padding or -100."
    if sample.weights is not None and not np.isfinite(sample.weights).all():
        return "has a weight that is not finite. Check what computes it."
    return None


def _are_same(first: Sequence[Sample], second: Sequence[Sample]) -> bool:
    return len(first) == len(second) and all(
        np.array_equal(getattr(one, name), getattr(other, name))
        for one, other in zip(first, second, strict=True)
        for name in ("input_ids", "trained", "token_weights")
    )
