"""Run the fullest micro-batch before step 1, so that a plan that does not fit shrinks now and not hours in."""

import dataclasses
import gc
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.nn.utils import clip_grad_norm_

from shardtune.data.batching.dealing import Packing
from shardtune.data.batching.packing import Batch, pack, pack_filler, split_tokens
from shardtune.data.batching.survey import survey_steps
from shardtune.data.sample import Sample
from shardtune.errors import UserError
from shardtune.model.fast_path import choose_fast_path
from shardtune.model.footprint import Footprint
from shardtune.model.lockstep import Mismatch, in_lockstep
from shardtune.model.memory import GIB, ROOMY, advise_on_memory, count_margin_bytes, is_out_of_memory
from shardtune.model.memory_plan import LONG_ROW_STEPS, MemoryPlan
from shardtune.model.objective import FastPath, Objective
from shardtune.model.parts import count_positions, explain_failure_on_images
from shardtune.model.selfcheck import SelfCheck
from shardtune.model.sharding import iterate_micro_batches, local_part, reshard
from shardtune.model.trade_offs import USABLE, aim_at_steps, shrink_plan
from shardtune.options.model import ModelOptions
from shardtune.world import World, announce

_NO_ROOM = "out of memory"
_KEPT = 0.75  # by each shrinking, of the memory that the plan takes beyond the leanest one
_TRIAL_FLOPS = 5e10  # about a second of a CPU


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
    footprint, memory = objective.footprint, objective.memory
    room_bytes = max(footprint.count_peak_bytes(memory), memory.free_bytes * USABLE)
    footprint.liger_layers = objective.fast_path.liger_layers
    footprint.fused_linears = objective.fast_path.fused_linears
    footprint.loss = objective.fast_path.loss if objective.fuses_loss else footprint.loss
    steps = survey_steps(objective.step_plan, packing, world)
    memory = aim_at_steps(memory, steps, world.context_size)
    if world.device.type == "cpu" and room_bytes > memory.free_bytes:  # Linux would kill a rank, where a GPU raises
        room_bytes = memory.free_bytes * USABLE
    if (peak_bytes := footprint.count_peak_bytes(memory)) > room_bytes:
        memory = shrink_plan(memory, footprint, options, room_bytes)
        announce(f"This would take about {peak_bytes / GIB:.1f} GiB, so the plan is now: {memory.describe()}.")
    while True:
        if name := _find_wrong_step(objective, memory, options, world):
            options = options.replace(**{name: "off"})
            memory = shrink_plan(memory, footprint, options, room_bytes)
            announce(f"The plan is now: {memory.describe()}.")
        elif _fits(objective, footprint, memory, world):
            break
        else:
            memory = _shrink_after_failure(memory, footprint, options, world)
    footprint.is_rehearsed = True
    if shipped := getattr(objective.model, "shipped_weights", None):  # now, before a script can copy the weights
        shipped.match_dither(was_dithered=False)
    budget = memory.micro_batch_tokens * world.context_size
    if budget != packing.micro_batch_tokens:  # a resumed run will find the same limit
        packing = dataclasses.replace(packing, micro_batch_tokens=budget)
        steps = survey_steps(objective.step_plan, packing, world)
    if steps.most and steps.most_labels is None:  # some steps were not dealt
        return dataclasses.replace(packing, most_step_tokens=min(steps.most, budget))
    return packing


def _shrink_after_failure(memory: MemoryPlan, footprint: Footprint, options: ModelOptions, world: World) -> MemoryPlan:
    leanest = shrink_plan(memory, footprint, options, 0)
    least_bytes = footprint.count_peak_bytes(leanest)
    failure = f"A micro-batch of {memory.fullest:,} tokens does not fit in memory"
    if (spare_bytes := footprint.count_peak_bytes(memory) - least_bytes) > 0:
        memory = shrink_plan(memory, footprint, options, least_bytes + _KEPT * spare_bytes)
        announce(f"{failure}, so the plan is now: {memory.describe()}.")
        return memory
    if memory.tiled_above or memory.offloaded_above:  # what failed may be a shorter one, which did without them
        announce(f"{failure}, so the plan is now: {leanest.describe()}.")
        return leanest
    message = f"{failure}, with {memory.describe()}. {advise_on_memory(options, world)}"
    if (on_host := footprint.count_host_bytes(dataclasses.replace(memory, offloaded_above=0))) > memory.host_bytes:
        message += f" A host with {on_host / USABLE / GIB:.0f} GiB free a rank could also keep the layers' inputs."
    raise UserError(message)


def _find_wrong_step(objective: Objective, memory: MemoryPlan, options: ModelOptions, world: World) -> str | None:
    """Run the self-check on each step for long rows, which its short samples did not take. Name one that fails."""
    used = {name: field for name, field in LONG_ROW_STEPS.items() if getattr(memory, field) is not None}
    if not used:
        return None
    path = objective.fast_path
    plain = dataclasses.replace(memory, tiled_above=None, offloaded_above=None, room_token_layers=None)
    objective.memory = plain
    objective.eval()
    try:
        with world.fork_rng():
            check = SelfCheck(objective, objective.dtype, world)
            for name, field in used.items():
                objective.memory = dataclasses.replace(plain, **dict[str, Any]({field: 0}))
                try:
                    check.verify(path)
                except Mismatch as mismatch:
                    failure = str(mismatch).rstrip(".")
                    if getattr(options, name) == "on":
                        raise UserError(f"The self-check failed with --{name} on: {failure}. Drop it.") from None
                    announce(f"Turned off --{name}: {failure}.")
                    return name
    finally:
        objective.take_path(path)
        objective.train()
        reshard(objective)
    return None


def _fits(objective: Objective, footprint: Footprint, memory: MemoryPlan, world: World) -> bool:
    objective.memory = memory
    _release_memory(world)
    try:
        with in_lockstep(objective, world), world.fork_rng():
            _run_step(objective, footprint, memory, world)
    except Mismatch as mismatch:
        if str(mismatch) != _NO_ROOM:
            if objective.tower:
                raise explain_failure_on_images(objective.model, str(mismatch)) from None
            raise UserError(
                f"A trial step on {memory.fullest:,} made-up tokens fails: {str(mismatch).rstrip('.')}. Check any edit "
                "to the model or the loss, or try --batching padded --liger off, which runs the model's own code."
            ) from None
        # The ranks may have stopped at different micro-batches, of which only the last reduces its gradients.
        objective.set_requires_gradient_sync(True)  # type: ignore[operator]
        objective.set_reshard_after_backward(True)  # type: ignore[operator]
        return False
    objective.zero_grad()
    reshard(objective)
    _release_memory(world)
    return True


def _run_step(objective: Objective, footprint: Footprint, memory: MemoryPlan, world: World) -> None:
    """A tiny micro-batch goes first, so that the fullest meets accumulated gradients as it would in a real step."""
    num_tokens, num_eval_tokens = memory.fullest, memory.fullest_eval
    # A CPU's rank that runs out of memory is killed, so with room to spare, a long trial would only delay step 1.
    affordable = max(2, int(_TRIAL_FLOPS / footprint.count_flops(1, 1)))
    is_roomy = world.device.type == "cpu" and footprint.count_peak_bytes(memory) <= ROOMY * memory.free_bytes
    if is_roomy:
        num_tokens, num_eval_tokens = min(num_tokens, affordable), min(num_eval_tokens, affordable)
    batches = [pack_filler(), _make_batch(objective, num_tokens, memory.longest, memory.fullest_labels, world)]
    # Up to each of these sizes, a micro-batch recomputes less or skips a step for long rows, and so may take more.
    limits = {memory.room_token_layers and memory.micro_batch_tokens, memory.tiled_above, memory.offloaded_above}
    for limit in sorted(limit for limit in limits if limit and 2 < limit < num_tokens):  # a tree adds one token
        batches.append(_make_batch(objective, limit - 1, memory.longest, memory.fullest_labels, world))
    if not is_roomy:
        batches[1:] = [_add_pictures(objective, batch) for batch in batches[1:]]
    batches = [split_tokens(batch, world.context_rank, world.context_size) for batch in batches]
    try:
        held = [] if is_roomy else _hold_room(objective, footprint, memory, world)
        for batch in iterate_micro_batches(objective, batches, memory.reshard, world.device):
            (0 * objective.run_for_rehearsal(batch)).backward()
        clip_grad_norm_(objective.parameters(), math.inf)  # its first call takes seconds, to work out the sharding
        if num_eval_tokens > min(num_tokens, memory.fullest_labels):
            objective.zero_grad()
            batch = _make_batch(objective, num_eval_tokens, memory.longest_eval, num_eval_tokens, world)
            batch = split_tokens(batch, world.context_rank, world.context_size)
            with objective.aside():
                objective.run_for_rehearsal(batch.to(world.device))
        del held
    except Exception as error:
        if is_out_of_memory(error):
            raise UserError(_NO_ROOM) from None
        raise


def _hold_room(objective: Objective, footprint: Footprint, memory: MemoryPlan, world: World) -> list[Tensor]:
    """Take the room of the optimizer's state, which does not exist yet, in pieces like its own."""
    shards = [local_part(weight) for weight in objective.parameters() if weight.requires_grad]
    sizes = [shard.numel() * footprint.adam_bytes for shard in shards if shard.device.type == world.device.type]
    usual = min(memory.fullest, memory.micro_batch_tokens)
    if (room := memory.room_token_layers or 0) > usual and memory.list_recomputed(usual, len(footprint.token_bytes)):
        sizes.append(int(room % usual * max(footprint.token_bytes)))  # a smaller micro-batch may keep that much more
    if margin_bytes := count_margin_bytes(footprint, memory):  # the plan is tight, and a real tree may gather more keys
        sizes += [margin_bytes, footprint.count_gathered_bytes(memory.fullest)]
    return [torch.zeros(max(size, 0), dtype=torch.uint8, device=world.device) for size in sizes]


def _make_batch(objective: Objective, num_tokens: int, longest: int, num_labels: int, world: World) -> Batch:
    """Make up a micro-batch that gives each rank so many tokens, and at least so many labels.

    In a tree two of its samples share a token, so that attention takes the kernel that needs more memory.
    """
    longest, batching = min(longest, num_tokens) * world.context_size, objective.fast_path.batching
    longest = min(longest, count_positions(objective.model) or longest)  # a pair or a group may be longer than that
    num_whole, rest = divmod(num_tokens * world.context_size, longest)
    lengths = [longest] * num_whole
    if batching == "tree" or (batching == "packed" and rest > 1):
        lengths.append(max(rest, 2))
    random = np.random.RandomState(0)
    rows = [objective.draw_tokens(length, random) for length in lengths]
    rows[-1][0] = rows[0][0]
    unlabelled = 1 - num_labels / num_tokens if world.context_size == 1 else 0  # or one rank would have them all
    return pack([Sample(row, np.arange(len(row)) >= max(1, int(unlabelled * len(row)))) for row in rows], batching)


def _add_pictures(objective: Objective, batch: Batch) -> Batch:
    """Put the data's largest picture in: once if the tower is frozen, and else as often as the samples have room."""
    if not (objective.tower and (largest := objective.tower.largest)):
        return batch
    samples, size, num_added = [], len(largest.token_ids), 0
    for sample in batch.samples:
        input_ids, pictures = sample.input_ids.copy(), []
        for start in range(1, len(sample) - size, size + 1):
            if objective.tower.trains or not num_added:
                input_ids[start : start + size] = largest.token_ids
                pictures.append(dataclasses.replace(largest, start=start, digest=str(num_added or "")))
                num_added += 1
        samples.append(dataclasses.replace(sample, input_ids=input_ids, pictures=tuple(pictures)))
    return pack(samples, objective.fast_path.batching)


def _release_memory(world: World) -> None:
    """Empty torch's caches on the GPU and of pinned host memory, where offload left the self-check's gradients."""
    if world.device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
        # It has a public name since torch 2.12.
        (getattr(torch.accelerator, "empty_host_cache", None) or torch._C._host_emptyCache)()
