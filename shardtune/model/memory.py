"""Plan a run's memory for what is free on its ranks, and say what to do when that is too little."""

import bisect
import dataclasses
import math

import psutil
import torch

from shardtune.data.batching.dealing import Packing
from shardtune.data.batching.packing import Batching
from shardtune.data.batching.plan import StepPlan, StepTokens
from shardtune.data.batching.survey import survey_run
from shardtune.data.dataset import SupervisedDataset
from shardtune.data.length import FITS, limit_to_positions, lower_length
from shardtune.errors import UserError
from shardtune.model.footprint import Footprint
from shardtune.model.host import measure_free_host_bytes
from shardtune.model.memory_plan import MemoryPlan
from shardtune.model.objective import Objective
from shardtune.model.parts import check_positions
from shardtune.model.tower import NEEDS_TOWER
from shardtune.model.trade_offs import OFFLOAD_TOKENS, USABLE, aim_at_run, choose_plan
from shardtune.options.data import ORDINARY_LENGTH
from shardtune.options.model import MemoryOptions, ModelOptions
from shardtune.options.training import O, TrainingOptions
from shardtune.world import World, announce

GIB = 2**30
ROOMY = 0.7  # of free memory: a plan that takes less is in no danger
_MARGIN = 0.03  # of a GPU's free memory, for the fragmentation that batches of other shapes bring
# For --max_length auto. Free memory wavers, and few lengths let the next run find its tokens in the cache.
_LENGTHS = [factor << power for power in range(8, 17) for factor in (2, 3)]
_WAVERING = 0.01  # of free memory, which is measured again for the plan


def measure_free_bytes(world: World) -> tuple[int, int]:
    """Return the least that any rank has, on its device and on its host. Every rank must call this."""
    on_gpu, host_bytes = world.device.type == "cuda", measure_free_host_bytes() // world.local_size
    reports = world.gather((torch.cuda.mem_get_info(world.device)[0] if on_gpu else host_bytes, host_bytes))
    return min(device for device, _ in reports), min(host for _, host in reports)


def count_margin_bytes(footprint: Footprint, plan: MemoryPlan) -> int:
    """Return what the rehearsal holds beside a tight plan's tensors, and so adds to the run's peak."""
    is_tight = footprint.count_peak_bytes(plan) > ROOMY * plan.free_bytes
    return int(_MARGIN * plan.free_bytes) if is_tight and footprint.device_type == "cuda" else 0


def limit_to_memory(
    footprint: Footprint, options: O, num_ranks: int, free_bytes: int, host_bytes: float = math.inf
) -> O:
    """Lower --max_length auto to the model's positions, and to what the leanest plan has room for.

    CPU offload is slow, so auto counts on it only for a model that does not fit without.
    """

    def fits(length: int, settings: MemoryOptions, usable: float = USABLE - _WAVERING) -> bool:
        num_tokens = length * options.sequences_at_once
        leanest = choose_plan(
            footprint, settings, num_tokens, num_ranks, 0, StepTokens(num_tokens), host_bytes * usable
        )
        return footprint.count_peak_bytes(leanest) <= free_bytes * usable

    for owner, model in footprint.models.items():
        options = limit_to_positions(options, model.config, owner)
    on_device = options.replace(cpu_offload="off") if options.cpu_offload == "auto" else options
    stays_on_device = fits(ORDINARY_LENGTH, on_device, USABLE)
    settings = on_device if stays_on_device else options
    if fits(options.max_length, settings):
        return options
    num_fitting = bisect.bisect(_LENGTHS, False, key=lambda length: not fits(length, settings))
    if stays_on_device:  # and not for the sake of rows that are cut shorter still
        num_fitting = max(num_fitting, bisect.bisect(_LENGTHS, ORDINARY_LENGTH))
    reason = FITS if num_fitting else "the least that auto takes, as memory is short"
    return lower_length(options, _LENGTHS[max(num_fitting - 1, 0)], reason)


def plan_memory(
    model: Objective,
    plan: StepPlan,
    eval_sets: dict[str, SupervisedDataset],
    options: TrainingOptions,
    world: World,
    saved: MemoryPlan | None = None,
) -> MemoryPlan:
    """Plan for the run's fullest micro-batch, or take a resumed run's `saved` plan.

    Every rank must call this, before sharding.
    """
    longest = plan.measure_lengths(eval_sets, options.max_length).longest
    model.footprint, model.step_plan = model.count_footprint(options), plan
    if model.tower:
        model.tower.expect([plan.rows, *eval_sets.values()], options.cache_dir, world)
        model.footprint.count_tower(model.tower.largest)
    elif plan.has_images(eval_sets):
        raise UserError(NEEDS_TOWER)
    for each in model.footprint.models.values():
        check_positions(each, longest)
    plan.check_rope(model.solo_length, longest)
    # The self-check comes later. If it refuses trees, the rehearsal measures the steps again.
    is_tree = model.shares_prefixes and options.batching in ("auto", "tree") and options.cp_size == 1
    largest, step_tokens = measure_run(plan, eval_sets, "tree" if is_tree else "packed", options, world)
    return fit_free_memory(model.footprint, options, largest, step_tokens, world, saved)


def measure_run(
    plan: StepPlan, eval_sets: dict[str, SupervisedDataset], batching: Batching, options: TrainingOptions, world: World
) -> tuple[int, StepTokens]:
    """Return what `choose_plan` takes, from steps dealt at the largest budget. Every rank must call this."""
    packing = Packing(batching, (options.micro_batch_tokens or OFFLOAD_TOKENS) * options.cp_size)
    return survey_run(plan, eval_sets, options.max_length, packing, world)


def fit_free_memory(
    footprint: Footprint,
    options: ModelOptions,
    longest: int,
    step_tokens: StepTokens | None,
    world: World,
    saved: MemoryPlan | None,
) -> MemoryPlan:
    """Plan for `longest` tokens that must stay together, or take the `saved` plan. Every rank must call this."""
    on_gpu, (free_bytes, host_bytes) = world.device.type == "cuda", measure_free_bytes(world)
    usable_host_bytes = host_bytes * USABLE
    if saved:
        plan = dataclasses.replace(saved, is_alone=world.size == 1, free_bytes=free_bytes, host_bytes=usable_host_bytes)
        plan = aim_at_run(plan, longest, step_tokens or StepTokens(), options.cp_size)
    else:
        plan = choose_plan(footprint, options, longest, world.size, free_bytes, step_tokens, usable_host_bytes)
    if on_gpu and (needed := footprint.count_host_bytes(plan)) > host_bytes:
        on_device = options.replace(cpu_offload="off")
        plan = choose_plan(footprint, on_device, longest, world.size, free_bytes, step_tokens, usable_host_bytes)
        _require_fit_without_offload(footprint, plan, options, needed, host_bytes)
    own_bytes = 0 if on_gpu else psutil.Process().memory_info().rss  # Python, the libraries and the data
    need = footprint.count_peak_bytes(plan) + count_margin_bytes(footprint, plan) + own_bytes
    text = f"That needs about {need / GIB:.1f} of {(free_bytes + own_bytes) / GIB:.1f} GiB free a rank"
    if on_gpu and (on_host := footprint.count_host_bytes(plan)):
        text += f", and {on_host / GIB:.1f} of {host_bytes / GIB:.1f} on its host"
    announce(f"Memory: {plan.describe()}. {text}.")
    return plan


def _require_fit_without_offload(
    footprint: Footprint, plan: MemoryPlan, options: ModelOptions, offload_bytes: float, host_bytes: int
) -> None:
    """The `plan` is the one to fall back on, where a host has less than the `offload_bytes` that CPU offload takes."""
    free = f"GiB of host memory a rank, and {host_bytes / GIB:.1f} are free"
    if (input_bytes := footprint.count_host_bytes(plan)) > host_bytes:
        raise UserError(
            f"--activation_offloading on needs {input_bytes / GIB:.1f} {free}. "
            "Drop it, or lower --micro_batch_tokens or --max_length."
        )
    peak_bytes = footprint.count_peak_bytes(plan)
    if options.cpu_offload == "on" or peak_bytes > plan.free_bytes:
        fixes = {"--optim adamw_8bit": options.adam_bytes == 8, "--lora": not options.lora}
        fixes |= {"--load_in_4bit": options.lora and not options.load_in_4bit, "more GPUs or nodes": True}
        raise UserError(
            f"CPU offload needs {offload_bytes / GIB:.1f} {free}. "
            f"Without it, a GPU needs {peak_bytes / GIB:.1f} of its {plan.free_bytes / GIB:.1f}. "
            f"Use {', or '.join(fix for fix, applies in fixes.items() if applies)}."
        )


def is_out_of_memory(error: BaseException) -> bool:
    is_from_host = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    return is_from_host or isinstance(error, torch.OutOfMemoryError | MemoryError)


def advise_on_memory(options: ModelOptions, world: World) -> str:
    fixes = {
        "--activation_checkpointing on": options.activation_checkpointing != "on",
        "a lower --micro_batch_tokens or --max_length": True,
        "--reshard on": options.reshard != "on",
        "--cpu_offload on": options.cpu_offload != "on" and world.device.type == "cuda",
        "--lora": not options.lora,
        "more ranks": True,
    }
    return f"Try, in this order: {'; '.join(fix for fix, applies in fixes.items() if applies)}."
