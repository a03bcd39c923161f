"""Run the fullest micro-batch before step 1, so that a plan that does not fit shrinks now and not hours in."""

import dataclasses
import gc
import math

import numpy as np
import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.nn.utils import clip_grad_norm_

from shardtune.data.batching.dealing import Packing
from shardtune.data.batching.packing import Batch, pack, pack_filler, split_tokens
from shardtune.data.sample import Sample
from shardtune.errors import UserError
from shardtune.model.fast_path import choose_fast_path
from shardtune.model.footprint import Footprint, MemoryPlan
from shardtune.model.lockstep import Mismatch, in_lockstep
from shardtune.model.memory import GIB, USABLE, advise_on_memory, is_out_of_memory, shrink_plan
from shardtune.model.objective import FastPath, Objective
from shardtune.model.parts import count_positions
from shardtune.model.sharding import iterate_micro_batches, local_part, reshard
from shardtune.options.model import ModelOptions
from shardtune.world import World, announce

_NO_ROOM = "out of memory"
_KEPT = 0.75  # by each shrinking, of the memory that the plan takes beyond the leanest one
_MARGIN = 0.03  # of a GPU's free memory, for the fragmentation that batches of other shapes bring


def prove_fast_path(model: Objective, options: ModelOptions, world: World, saved: FastPath | None = None) -> Packing:
    """Run the self-check, and the rehearsal if the model trains. Return how to pack micro-batches.

    A resumed run tries its `saved` path first. Every rank must call this.
    """
    if not isinstance(model, FSDPModule):
        raise UserError("The self-check proves the model as it will train, so shard it first, with fully_shard.")
    is_training = model.training
    packing = choose_fast_path(model, options, model.memory.micro_batch_tokens, world, saved)
    return rehearse(model, packing, options, world) if is_training else packing


def rehearse(objective: Objective, packing: Packing, options: ModelOptions, world: World) -> Packing:
    """Shrink the model's memory plan on all ranks until the fullest micro-batch runs on each. Return the packing.

    Gradients and random state are left as they were. Every rank must call this, after the self-check.
    """
    footprint, memory, recomputing = objective.footprint, objective.memory, options.activation_checkpointing
    hoped_bytes = footprint.count_peak_bytes(memory)
    footprint.liger_layers = objective.fast_path.liger_layers
    footprint.loss = objective.fast_path.loss if objective.fuses_loss else footprint.loss
    room_bytes = max(hoped_bytes, memory.free_bytes * USABLE)
    if world.device.type == "cpu" and room_bytes > memory.free_bytes:  # Linux would kill a rank, where a GPU raises
        room_bytes = memory.free_bytes * USABLE
    if (peak_bytes := footprint.count_peak_bytes(memory)) > room_bytes:
        memory = shrink_plan(memory, footprint, recomputing, room_bytes)
        announce(f"This would take about {peak_bytes / GIB:.1f} GiB, so the plan is now: {memory.describe()}.")
    while not _fits(objective, footprint, memory, world):
        least_bytes = footprint.count_peak_bytes(shrink_plan(memory, footprint, recomputing, 0))
        failure = f"A micro-batch of {memory.fullest:,} tokens does not fit in memory"
        if (spare_bytes := footprint.count_peak_bytes(memory) - least_bytes) <= 0:
            raise UserError(f"{failure}, with {memory.describe()}. {advise_on_memory(options, world)}")
        memory = shrink_plan(memory, footprint, recomputing, least_bytes + _KEPT * spare_bytes)
        announce(f"{failure}, so the plan is now: {memory.describe()}.")
    footprint.is_rehearsed = True
    if shipped := getattr(objective.model, "shipped_weights", None):  # now, before a script can copy the weights
        shipped.match_dither(was_dithered=False)
    return dataclasses.replace(packing, micro_batch_tokens=memory.micro_batch_tokens * world.context_size)


def _fits(objective: Objective, footprint: Footprint, memory: MemoryPlan, world: World) -> bool:
    objective.memory = memory
    _release_memory(world)
    try:
        with in_lockstep(objective, world), world.fork_rng():
            _run_step(objective, footprint, memory, world)
    except Mismatch as mismatch:
        if str(mismatch) != _NO_ROOM:
            raise UserError(
                f"A trial step on {memory.fullest:,} made-up tokens fails: {str(mismatch).rstrip('.')}. Check any edit "
                "to the model or the loss, or try --batching padded --liger off, which runs the model's own code."
            ) from None
        return False
    objective.zero_grad()
    reshard(objective)
    _release_memory(world)
    return True


def _run_step(objective: Objective, footprint: Footprint, memory: MemoryPlan, world: World) -> None:
    """A tiny micro-batch goes first, so that the fullest meets accumulated gradients as it would in a real step."""
    batches = [pack_filler(), _make_fullest(objective, memory, world)]
    batches = [split_tokens(batch, world.context_rank, world.context_size) for batch in batches]
    try:
        held = _hold_room(objective, footprint, memory, world)
        for batch in iterate_micro_batches(objective, batches, memory.reshard, world.device):
            (0 * objective.run_for_rehearsal(batch)).backward()
        clip_grad_norm_(objective.parameters(), math.inf)  # its first call takes seconds, to work out the sharding
        del held
    except Exception as error:
        if is_out_of_memory(error):
            raise UserError(_NO_ROOM) from None
        raise


def _hold_room(objective: Objective, footprint: Footprint, memory: MemoryPlan, world: World) -> list[Tensor]:
    """Take the room of the optimizer's state, which does not exist yet, in pieces like its own."""
    shards = [local_part(weight) for weight in objective.parameters() if weight.requires_grad]
    sizes = [shard.numel() * footprint.adam_bytes for shard in shards if shard.device.type == world.device.type]
    if memory.room_token_layers:  # a smaller micro-batch recomputes fewer layers, and may keep a little more
        num_kept = len(footprint.token_bytes) - len(memory.recomputed_layers) + 1
        sizes.append(int((memory.room_token_layers - num_kept * memory.fullest) * max(footprint.token_bytes)))
    sizes.append(int(_MARGIN * memory.free_bytes) if world.device.type == "cuda" else 0)
    return [torch.zeros(max(size, 0), dtype=torch.uint8, device=world.device) for size in sizes]


def _make_fullest(objective: Objective, memory: MemoryPlan, world: World) -> Batch:
    """Make up the largest micro-batch that the run can meet, in which every token is a label.

    In a tree two of its samples share a token, so that attention takes the kernel that needs more memory.
    """
    longest, batching = memory.longest * world.context_size, objective.fast_path.batching
    longest = min(longest, count_positions(objective.model) or longest)  # a pair or a group may be longer than that
    num_whole, rest = divmod(memory.fullest * world.context_size, longest)
    lengths = [longest] * num_whole
    if batching == "tree" or (batching == "packed" and rest > 1):
        lengths.append(max(rest, 2))
    random = np.random.RandomState(0)
    rows = [objective.draw_tokens(length, random) for length in lengths]
    rows[-1][0] = rows[0][0]
    return pack([Sample(row, np.arange(len(row)) > 0) for row in rows], batching)


def _release_memory(world: World) -> None:
    """Empty torch's caches on the GPU and of pinned host memory, where offload left the self-check's gradients."""
    if world.device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
        # It has a public name since torch 2.12.
        (getattr(torch.accelerator, "empty_host_cache", None) or torch._C._host_emptyCache)()
