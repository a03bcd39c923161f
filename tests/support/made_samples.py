"""Deal, on real ranks, samples that each rank has made for itself."""

import dataclasses

from shardtune.data.batching.dealing import Packing, Step
from shardtune.data.batching.made_samples import deal_samples
from shardtune.errors import UserError


def deal_own(world, by_rank, context_size):
    """Return this rank's step, or its error."""
    step = Step(micro_batches=[], **dict.fromkeys(Step.counts, 0), number=7, seed=world.rank, is_last=True)
    world = dataclasses.replace(world, context_size=context_size)
    try:
        return deal_samples(by_rank[world.rank], step, Packing("packed", 12), world)
    except UserError as error:
        return str(error)
