"""--estimate: a run's memory, settings and time on given GPUs, without the model's weights."""

import functools
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from shardtune.data.batching.survey import find_largest_picture
from shardtune.data.length import describe_length, take_frozen_length
from shardtune.data.load import ask_password, list_entries
from shardtune.errors import UserError, escape_controls
from shardtune.files.password import obtain_password
from shardtune.files.vault import list_encrypted_inputs
from shardtune.model.fast_path import foresee_batching
from shardtune.model.footprint import Footprint
from shardtune.model.load import (
    accept_images,
    build_on_meta,
    follow_4bit_checkpoint,
    load_config,
    predict_load,
    quieten_transformers,
)
from shardtune.model.lora.targets import match_in_towers
from shardtune.model.memory import GIB, limit_to_memory, measure_run
from shardtune.model.memory_plan import MemoryPlan
from shardtune.model.parts import build_whole, check_positions, find_vision_weights, freeze_other_modalities
from shardtune.model.trade_offs import USABLE, choose_plan
from shardtune.options.data import ORDINARY_LENGTH
from shardtune.options.model import ModelOptions
from shardtune.options.training import TrainingOptions
from shardtune.run.checkpoints.space import count_value_bytes
from shardtune.run.duration import describe_steps
from shardtune.run.settle import BuildWeightless, Count, count_weightless
from shardtune.world import DTYPES, World

_CUDA_CONTEXT_BYTES = GIB  # with NCCL's buffers; no tensor accounts for it
_PROCESS_BYTES = 2 * GIB  # Python, torch and its CUDA libraries, in each rank
Choose = Callable[..., MemoryPlan]  # from a footprint and options to their plan for the run's rows and GPUs


def build_weightless(options: ModelOptions) -> Any:
    """Return the model that the options name, on the meta device."""
    quieten_transformers()
    config = load_config(options)
    has_images = options.has_images or _names_a_tower(config, options)
    model = build_on_meta(config, options.init_adapter, options.trust_remote_code, has_images)
    model.load_options = options  # for the estimate, which may meet a teacher or a draft's target
    freeze_other_modalities(model)
    if has_images:
        accept_images(model)
    return model


def _names_a_tower(config: Any, options: ModelOptions) -> bool:
    """Before the data is read, a name that fits only a tower is what says that it has images."""
    names = [*options.lora_target_modules, *options.lora_modules_to_save]
    if not (names or options.unfrozen_parameters) or type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return False
    whole = build_whole(config)
    whole.sees_images, vision = True, find_vision_weights(whole)
    for pattern in options.unfrozen_parameters:
        found = {weight for name, weight in whole.named_parameters() if re.search(pattern, name)}
        if found and found <= vision:
            return True
    return bool(match_in_towers(names, whole)[0])


def print_estimate(
    options: TrainingOptions, build_weightless: BuildWeightless, load_data: Callable[..., Any], count: Count = Footprint
) -> None:
    """Print what a run would take on the GPUs that the options describe.

    `load_data(options, password, world)` returns the plan of the steps and the eval sets. See also `start_run`.
    """
    options.check_hardware("cuda", options.num_gpus)
    batch_size = options.count_global_batch(options.num_gpus // options.cp_size)
    options = follow_4bit_checkpoint(options.replace(global_batch_size=batch_size))
    dtype, alone = DTYPES.get(options.dtype, torch.bfloat16), World()
    if any(folder != Path(options.model_name_or_path) for folder in list_encrypted_inputs(options)):
        obtain_password(options, [], alone)  # the shapes of an adapter, a draft or a dump are in its files
    footprint = count_weightless(options, build_weightless, count, dtype, "cuda")
    world = World(size=options.num_gpus, context_size=options.cp_size)
    batching = foresee_batching(footprint.model, footprint.shares_prefixes, options, world)
    free_bytes = int(options.gpu_memory_gib * GIB - _CUDA_CONTEXT_BYTES)
    if options.auto_length:
        options = limit_to_memory(footprint, options, options.num_gpus, free_bytes)
    steps, picture, warnings = None, None, []
    longest = min(options.max_length, ORDINARY_LENGTH) if options.auto_length else options.max_length
    if options.train_dataset != ("none",):
        try:
            options = take_frozen_length(options, list_entries(options))
            steps, eval_sets, _ = load_data(options, ask_password(options, alone), alone)
        except UserError as error:  # the data may well be on the cluster only
            warnings.append(f"The data is not counted, and the run would stop at it: {error}")
        else:
            longest = steps.measure_lengths(eval_sets, options.max_length).longest
            check_positions(footprint.model, longest)
            if picture := find_largest_picture([steps.rows, *eval_sets.values()]):
                options = options.replace(has_images=True)
                footprint = count_weightless(options, build_weightless, count, dtype, "cuda")
                footprint.count_tower(picture)
    largest, step_tokens = longest * options.sequences_at_once, None
    if steps:
        largest, step_tokens = measure_run(steps, eval_sets, batching, options, world)
    choose = functools.partial(
        choose_plan, longest=largest, num_ranks=options.num_gpus, free_bytes=free_bytes, step_tokens=step_tokens
    )
    plan = choose(footprint, options)

    lines = {"Model": f"{footprint.num_trainable:,} trainable and {footprint.num_frozen:,} frozen parameters"}
    if options.optim == "adamw" and options.cpu_offload != "on" and (plan.cpu_offload or not _fits(footprint, plan)):
        in_8bit = options.replace(optim="adamw_8bit", cpu_offload="off")
        leaner = count_weightless(in_8bit, build_weightless, count, dtype, "cuda")
        leaner.count_tower(picture)
        if _fits(leaner, on_device := choose(leaner, in_8bit)):
            peak_gib = leaner.count_peak_bytes(on_device) / GIB
            lines["Try first"] = f"--optim adamw_8bit, which needs no CPU offload: {peak_gib:.1f} GiB of tensors a GPU"
    lines |= _describe_memory(footprint, plan, options)
    if options.auto_length:
        length = describe_length(options.max_length, options.length_reason)
        lines["Length"] = f"{length} This is for sequences of up to {longest:,} tokens."
        if not steps:
            lines["Length"] += " For longer ones, give the data or --max_length."
    lines["Least"] = _describe_least(footprint, plan, options, choose)
    if steps:
        lines |= describe_steps(steps, batching, footprint, plan, options.gpu_tflops, world)
    warnings += _list_warnings(footprint, plan, longest, options)
    for name, text in [*lines.items(), *(("Warning", warning) for warning in warnings)]:
        print(escape_controls(f"{name + ':':<12}{text}"))


def _list_warnings(footprint: Footprint, plan: MemoryPlan, longest: int, options: TrainingOptions) -> list[str]:
    warnings = []
    num_positions = getattr(footprint.model.config.get_text_config(), "max_position_embeddings", None)
    if num_positions and longest > num_positions:
        warnings.append(
            f"Sequences of {longest:,} tokens run past the model's {num_positions:,} positions. Lower --max_length."
        )
    if plan.cpu_offload:
        fixes = {"--optim adamw_8bit": options.optim == "adamw", "more GPUs": True, "--lora": not options.lora}
        fixes |= {"a lower --lora_r": options.lora, "--load_in_4bit": options.lora and not options.load_in_4bit}
        warnings.append(
            "This plan streams the weights from the host for every micro-batch, which can take several times as long "
            f"as the arithmetic. These may keep them on the GPU: {', '.join(fix for fix in fixes if fixes[fix])}."
        )
    return warnings


def _fits(footprint: Footprint, plan: MemoryPlan) -> bool:
    return footprint.count_peak_bytes(plan) <= plan.free_bytes * USABLE


def _describe_memory(footprint: Footprint, plan: MemoryPlan, options: TrainingOptions) -> dict[str, str]:
    peak, free_bytes = footprint.itemise_peak(plan), plan.free_bytes
    sources = [model.load_options for model in footprint.models.values() if hasattr(model, "load_options")]
    loads = [predict_load(source) for source in sources or [options]]
    converting, mapped = sum(load.held for load in loads), sum(load.mapped for load in loads)
    num_ranks = min(options.num_gpus, options.gpus_per_node)
    offloaded = num_ranks * footprint.count_host_bytes(plan)
    parts = {"its ranks": num_ranks * _PROCESS_BYTES, "what they offload": offloaded, "converted weights": converting}
    host = ", ".join(f"{name} {size / GIB:.1f}" for name, size in parts.items() if size)
    item_bytes = (footprint.model_dtype or torch.float32).itemsize
    has_start = options.lora and options.lora_init != "standard"  # which is saved, and doubles the export's rank
    export = footprint.num_trainable * item_bytes
    if options.lora:
        export = footprint.num_trainable * (8 if has_start else 4)
    state = footprint.num_trainable * count_value_bytes(footprint.adam_bytes, has_start)
    verdict = "fits" if _fits(footprint, plan) else "is tight" if sum(peak) <= free_bytes else "does NOT fit"
    return {
        "Settings": plan.describe(),
        "Per GPU": f"{sum(peak) / GIB:.1f} GiB of tensors, which {verdict} in {options.gpu_memory_gib:g} GiB",
        "Of that": ", ".join(f"{name} {size / GIB:.1f}" for name, size in peak._asdict().items()),
        "Per host": f"{sum(parts.values()) / GIB:.1f} GiB ({host}), and {export / GIB:.1f} more on the first to export",
        "Loading": f"{converting / GIB:.1f} GiB a host to convert the weights once, and {mapped / GIB:.1f} of page "
        "cache, which the system can reclaim",
        "Checkpoint": f"{(state + export) / GIB:.1f} GiB of disk",
    }


def _describe_least(footprint: Footprint, plan: MemoryPlan, options: TrainingOptions, choose: Choose) -> str:
    """Name the smallest GPU in which the leanest plan that the options allow fits."""

    def count_gib(cpu_offload: Any) -> float:
        plans = [choose(footprint, options.replace(cpu_offload=cpu_offload), free_bytes=0)]
        if plans[0].cpu_offload == plan.cpu_offload:
            plans.append(plan)
        gib = (min(map(footprint.count_peak_bytes, plans)) / USABLE + _CUDA_CONTEXT_BYTES) / GIB
        rounded = math.ceil(10 * gib) / 10
        return min(rounded, options.gpu_memory_gib) if gib <= options.gpu_memory_gib else rounded

    may_choose = options.cpu_offload == "auto" and options.reshard != "off"
    least = count_gib("off" if may_choose else options.cpu_offload)
    with_offload = f", or of {count_gib('on')} with CPU offload" if may_choose else ""
    if least <= options.gpu_memory_gib:
        return f"a GPU of {least} GiB would do, more slowly{with_offload}"
    if _fits(footprint, plan):
        return f"a GPU of {count_gib('on')} GiB would do, more slowly, with CPU offload"
    return f"this takes a GPU of {least} GiB{with_offload}"
