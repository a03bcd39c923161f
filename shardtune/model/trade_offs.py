"""Choose the fastest memory settings that fit a given room, wherever an option says `auto`."""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any

from shardtune.data.batching.plan import StepTokens
from shardtune.data.batching.survey import SLACK
from shardtune.errors import UserError
from shardtune.model.footprint import Footprint
from shardtune.model.memory_plan import LONG_ROW_STEPS, MemoryPlan
from shardtune.options.model import MemoryOptions

USABLE = 0.85  # of free memory; the rest is for fragmentation, kernels' workspaces and the estimate's error
# Micro-batch tokens: below the first the device idles, the second keeps it busy, and the third any model.
_TOKEN_RANGE = {"cpu": (512, 1024, 1024), "cuda": (4096, 8192, 16384)}
_BUSY_FLOPS = 7e12  # in a layer, forward and backward, for a GPU to take longer than the host does to launch it
_MOST_REPEATED = 1 / 16  # of a micro-batch: the shared prefix, which each one computes again
_SPARE_IN_FULL = 2**26  # bytes that a CPU's full fine-tune, which is short of memory, spends on a larger micro-batch
OFFLOAD_TOKENS = 65536  # there, each micro-batch waits for weights and gradients to cross the bus, so few are best
_GROWTH_TOKENS = 512


def choose_plan(
    footprint: Footprint,
    options: MemoryOptions,
    longest: int,
    num_ranks: int,
    free_bytes: int,
    step_tokens: StepTokens | None = None,
    host_bytes: float = math.inf,
) -> MemoryPlan:
    """Return the fastest plan that fits. A few very long rows get room, but do not set the size of micro-batches."""
    steps = step_tokens or StepTokens()
    blank = MemoryPlan(1, (), False, False, options.shard_size or num_ranks)
    blank = dataclasses.replace(blank, is_alone=num_ranks == 1, free_bytes=free_bytes, host_bytes=host_bytes)
    plan = _fit_longest(aim_at_run(blank, longest, steps, options.cp_size), footprint, options, steps.prefix)
    if not steps.usual_row or longest <= 2 * steps.usual_row or plan.cpu_offload:
        return plan
    alike = options.replace(cpu_offload="off", reshard="on" if plan.reshard else "off")
    ordinary = _fit_longest(aim_at_run(blank, steps.usual_row, steps, options.cp_size), footprint, alike, steps.prefix)
    budget, room = min(plan.micro_batch_tokens, ordinary.micro_batch_tokens), ordinary.room_token_layers
    if plan.recomputed_layers and not ordinary.recomputed_layers:
        room = budget * len(footprint.token_bytes)
    return dataclasses.replace(plan, micro_batch_tokens=budget, room_token_layers=room)


def aim_at_run(plan: MemoryPlan, longest: int, steps: StepTokens, cp_size: int) -> MemoryPlan:
    """Note one rank's part of each size in the plan, when `cp_size` ranks share every micro-batch."""
    sizes = {"longest": longest, "longest_eval": steps.longest_eval, "most_eval_tokens": steps.most_eval}
    parts: dict[str, Any] = {name: -(-size // cp_size) for name, size in sizes.items()}
    return aim_at_steps(dataclasses.replace(plan, **parts), steps, cp_size)


def aim_at_steps(plan: MemoryPlan, steps: StepTokens, cp_size: int) -> MemoryPlan:
    most_tokens, most_labels = (size and -(-size // cp_size) for size in (steps.most, steps.most_labels))
    return dataclasses.replace(plan, most_tokens=most_tokens, most_labels=most_labels)


def _list_candidates(blank: MemoryPlan, footprint: Footprint, options: MemoryOptions) -> list[MemoryPlan]:
    """Give up gathered weights first, then activations, then take the steps for long rows, and offload last."""
    switches = {"auto": [False, True], "on": [True], "off": [False]}
    offloads, on_gpu = switches[options.cpu_offload], footprint.device_type == "cuda"
    if not on_gpu and options.cpu_offload == "auto":
        offloads = [False]
    candidates: list[MemoryPlan] = []
    for cpu_offload in offloads:
        first = OFFLOAD_TOKENS if cpu_offload and on_gpu else _TOKEN_RANGE[footprint.device_type][0]
        if blank.most_tokens:
            first = min(first, math.ceil(SLACK * blank.most_tokens))
        sizes = [options.micro_batch_tokens] if options.micro_batch_tokens else _halve(first, blank.longest)
        plans = [
            dataclasses.replace(
                blank, micro_batch_tokens=size, recomputed_layers=layers, cpu_offload=cpu_offload, reshard=reshard
            )
            for size, layers, reshard in itertools.product(
                sizes, _list_recomputed(footprint, options), switches[options.reshard]
            )
            if reshard or not cpu_offload
        ]
        candidates += _add_long_row_steps(plans, footprint, options)
    return candidates


def _fit_longest(blank: MemoryPlan, footprint: Footprint, options: MemoryOptions, prefix: int) -> MemoryPlan:
    """Take the first plan that fits, and spend the room that is left on larger micro-batches and less recomputing."""
    room_bytes = blank.free_bytes * USABLE
    plan = _take_first(_list_candidates(blank, footprint, options), footprint, options, room_bytes)
    if not options.micro_batch_tokens:
        useful = _count_useful_tokens(plan, footprint, options, prefix)
        if footprint.device_type == "cpu" and footprint.num_trainable > footprint.num_frozen:
            room_bytes = min(room_bytes, footprint.count_peak_bytes(plan) + _SPARE_IN_FULL)
            if prefix > plan.micro_batch_tokens / 4:  # recomputing some layers costs less than repeating that
                large = dataclasses.replace(plan, micro_batch_tokens=max(useful, plan.micro_batch_tokens))
                choices = _list_recomputed(footprint, options)
                plans = (dataclasses.replace(large, recomputed_layers=layers) for layers in choices)
                plan = next((each for each in plans if footprint.count_peak_bytes(each) <= room_bytes), plan)
        plan = _grow(plan, footprint, room_bytes, useful)
    if options.activation_checkpointing == "auto" and not _forces_recomputing(options):
        plan = _spare_small_batches(plan, footprint, room_bytes)
    return plan


def shrink_plan(plan: MemoryPlan, footprint: Footprint, options: MemoryOptions, room_bytes: float) -> MemoryPlan:
    """Fit a plan into less room by what can still change once the model is sharded: all but where the weights are."""
    first = plan.fullest if plan.cpu_offload else min(_TOKEN_RANGE[footprint.device_type][0], plan.fullest)
    plans = [
        dataclasses.replace(
            plan,
            micro_batch_tokens=min(size, plan.micro_batch_tokens),
            recomputed_layers=layers,
            room_token_layers=None,
            most_labels=plan.most_labels if size == plan.fullest else None,  # other cuts may gather more of them
        )
        for size, layers in itertools.product(_halve(first, plan.longest), _list_recomputed(footprint, options))
    ]
    shrunk = _take_first(_add_long_row_steps(plans, footprint, options), footprint, options, room_bytes)
    return _grow(shrunk, footprint, room_bytes, min(plan.fullest, plan.micro_batch_tokens) - _GROWTH_TOKENS)


def _halve(num_tokens: int, least: int) -> list[int]:
    return [least] if num_tokens <= least else [num_tokens, *_halve(num_tokens // 2, least)]


def _add_long_row_steps(plans: list[MemoryPlan], footprint: Footprint, options: MemoryOptions) -> list[MemoryPlan]:
    """Give all plans the steps that are on. Then add those that auto may take, to the last size and recomputing."""
    forced: dict[str, Any] = {
        field: 0 if getattr(options, name) == "on" else None for name, field in LONG_ROW_STEPS.items()
    }
    plans = [dataclasses.replace(plan, **forced) for plan in plans]
    last = [plan for plan in plans if dataclasses.replace(plan, reshard=plans[-1].reshard) == plans[-1]]
    last = [plan for plan in last if plan.recomputed_layers]
    tiled = [dataclasses.replace(plan, tiled_above=0) for plan in last] if options.tiled_mlp == "auto" else []
    if options.activation_offloading != "auto":
        return [*plans, *tiled]

    def offload(plans: list[MemoryPlan]) -> list[MemoryPlan]:
        plans = [dataclasses.replace(plan, offloaded_above=0) for plan in plans]
        return [plan for plan in plans if footprint.count_host_bytes(plan) <= plan.host_bytes]

    return [*plans, *offload(last), *tiled, *offload(tiled)]


def _take_first(plans: list[MemoryPlan], footprint: Footprint, options: MemoryOptions, room_bytes: float) -> MemoryPlan:
    """Take the first plan that fits, or else the leanest. Leave its steps for long rows to the rows that need them."""
    count_peak = footprint.count_peak_bytes
    plan = next((plan for plan in plans if count_peak(plan) <= room_bytes), None) or min(plans, key=count_peak)
    without, limits = plan, dict[str, Any]()
    for name, field in reversed(LONG_ROW_STEPS.items()):
        if getattr(options, name) == "auto" and getattr(plan, field) is not None:
            without = dataclasses.replace(without, **dict[str, Any]({field: None}))
            limits[field] = _count_fitting_tokens(without, count_peak, room_bytes)
    return dataclasses.replace(plan, **limits)


def _count_fitting_tokens(plan: MemoryPlan, count_peak: Callable[[MemoryPlan], float], room_bytes: float) -> int:
    """Return the largest micro-batch below the plan's fullest that fits, or 0."""

    def count(num_tokens: int) -> float:
        return count_peak(dataclasses.replace(plan, micro_batch_tokens=num_tokens, longest=num_tokens))

    return bisect.bisect(range(1, plan.fullest), room_bytes, key=count)


def _count_useful_tokens(plan: MemoryPlan, footprint: Footprint, options: MemoryOptions, prefix: int) -> int:
    """Return the budget beyond which a micro-batch would take more memory, and gain no speed."""
    least, busy, most = _TOKEN_RANGE[footprint.device_type]
    useful = _BUSY_FLOPS * len(footprint.token_bytes) / max(1, footprint.token_flops)
    if plan.cpu_offload or (plan.reshard and plan.shard_size > 1):  # each micro-batch waits for the weights
        useful = most
    useful = min(max(busy, useful, prefix / _MOST_REPEATED), most)
    trunk = min(plan.longest // options.sequences_at_once, 2 * prefix)  # a pair's or a group's size counts its branches
    return max(round(useful / _GROWTH_TOKENS) * _GROWTH_TOKENS, trunk + max(least, trunk // 2))


def _grow(plan: MemoryPlan, footprint: Footprint, room_bytes: float, most_tokens: int) -> MemoryPlan:
    """Raise the budget as far as a full micro-batch would fit: samples that a script makes itself may fill one."""
    while plan.micro_batch_tokens < most_tokens:
        size = min(plan.micro_batch_tokens + _GROWTH_TOKENS, most_tokens)
        full = dataclasses.replace(plan, micro_batch_tokens=size, most_tokens=None)
        if footprint.count_peak_bytes(full) > room_bytes or plan.tiles(size) or plan.offloads_inputs(size):
            break
        plan = dataclasses.replace(plan, micro_batch_tokens=size)
    return plan


def _spare_small_batches(plan: MemoryPlan, footprint: Footprint, room_bytes: float) -> MemoryPlan:
    """Let a micro-batch that is not the fullest recompute fewer layers."""
    if not plan.recomputed_layers or any(footprint.factor_bytes):
        return plan
    if limits := [above for above in (plan.tiled_above, plan.offloaded_above) if above is not None]:
        return dataclasses.replace(plan, room_token_layers=min(limits))  # so many fit in one layer without those steps
    kept = (len(footprint.token_bytes) - len(plan.recomputed_layers) + 1) * plan.fullest  # one is being recomputed
    spare = max(0.0, room_bytes - footprint.count_peak_bytes(plan)) / max(footprint.token_bytes)
    return dataclasses.replace(plan, room_token_layers=kept + int(spare))


def _forces_recomputing(options: MemoryOptions) -> bool:
    return options.activation_checkpointing == "auto" and "on" in (options.tiled_mlp, options.activation_offloading)


def _list_recomputed(footprint: Footprint, options: MemoryOptions) -> list[tuple[int, ...]]:
    choice = "on" if _forces_recomputing(options) else options.activation_checkpointing
    num_layers = len(footprint.token_bytes)
    order = tuple(sorted(range(num_layers), key=lambda index: -footprint.token_bytes[index]))  # the hungriest first
    if choice == "auto":
        return [order[:count] for count in range(num_layers + 1)]
    if choice in ("on", "off"):
        return [order if choice == "on" else ()]
    if isinstance(choice, int):
        if choice > num_layers:
            raise UserError(f"--activation_checkpointing {choice} is more than the model's {num_layers} layers.")
        return [order[:choice]]
    layer_types = footprint.layer_types
    if choice not in layer_types:
        choices = ", ".join(["auto", "on", "off", "a number of layers", *sorted(set(layer_types))])
        raise UserError(f"--activation_checkpointing {choice} is none of: {choices}.")
    return [tuple(index for index in range(num_layers) if layer_types[index] == choice)]
