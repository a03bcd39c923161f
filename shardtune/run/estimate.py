"""--estimate: a run's memory, settings and time on given GPUs, without the model's weights."""

import functools
import itertools
import math
import re
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from shardtune.data.batching.dealing import Packing
from shardtune.data.batching.packing import Batching, Integers
from shardtune.data.batching.plan import StepPlan
from shardtune.data.batching.survey import find_largest_picture
from shardtune.data.length import describe_length, take_frozen_length
from shardtune.data.load import ask_password, list_entries
from shardtune.errors import UserError, escape_controls
from shardtune.files.password import obtain_password
from shardtune.files.vault import list_encrypted_inputs
from shardtune.model.fast_path import foresee_batching
from shardtune.model.footprint import Footprint, MemoryPlan, share_in_use
from shardtune.model.foresight import describe_heads
from shardtune.model.load import (
    accept_images,
    build_on_meta,
    follow_4bit_checkpoint,
    load_config,
    predict_load,
    quieten_transformers,
)
from shardtune.model.lora.targets import match_in_towers
from shardtune.model.memory import GIB, USABLE, choose_plan, limit_to_memory, measure_run
from shardtune.model.parts import build_whole, check_positions, find_vision_weights, freeze_other_modalities
from shardtune.options.data import ORDINARY_LENGTH
from shardtune.options.model import ModelOptions
from shardtune.options.training import TrainingOptions
from shardtune.run.settle import BuildWeightless, Count, count_weightless
from shardtune.world import DTYPES, World

_CUDA_CONTEXT_BYTES = GIB  # with NCCL's buffers; no tensor accounts for it
_PROCESS_BYTES = 2 * GIB  # Python, torch and its CUDA libraries, in each rank
_MOST_ROWS_DEALT = 20_000  # the steps that hold these stand for the rest
_DEPTH_STRIDE = 61  # one token in so many shows how far back attention looks
# Experts' tokens are gathered, weighted and summed around each product. And for so few rows, reading an expert's
# weights takes as long as the product. docs/clusters.md gives the grounds.
_EXPERT_SLOWDOWN, _EXPERT_ROWS = 2, 130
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
        lines |= _describe_steps(steps, batching, footprint, plan, options.gpu_tflops, world)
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
    for name, text in [*lines.items(), *(("Warning", warning) for warning in warnings)]:
        print(escape_controls(f"{name + ':':<12}{text}"))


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
    export = footprint.num_trainable * (4 + 4 * has_start if options.lora else item_bytes)
    state = footprint.num_trainable * (4 + footprint.adam_bytes + 4 * has_start)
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


def _count_experts_extra(model: Any, num_tokens: float, recomputed: float) -> float:
    """Return what a token's routed experts cost beyond their arithmetic, in operations at the dense rate.

    A micro-batch has `num_tokens`, and `recomputed` is the share of the layers that run twice.
    """
    config, trains = model.config.get_text_config(), any(weight.requires_grad for weight in model.parameters())
    extra = 0.0
    for name, weight in model.named_parameters():
        if (share := share_in_use(name, weight, config)) < 1:
            num_products = 2 + weight.requires_grad + recomputed if trains else 1  # a teacher only runs forward
            slowdown = _EXPERT_SLOWDOWN * (1 + _EXPERT_ROWS / (share * num_tokens))
            extra += 2 * num_products * share * weight.numel() * (slowdown - 1)
    return extra


def _count_attention_flops(model: Any, depths: Integers, recomputed: float) -> float:
    """Return attention's own operations for an average token. `depths` are tokens' places in their sequences."""
    config, trains = model.config.get_text_config(), any(weight.requires_grad for weight in model.parameters())
    if not (heads := describe_heads(config)):
        return 0.0
    window = getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None)
    in_full, in_window = depths.mean() + 1, (depths + 1).clip(max=window or math.inf).mean()
    num_keys = {"sliding_attention": in_window, "chunked_attention": in_window, "linear_attention": 0}
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    num_passes = 3 + recomputed if trains else 1
    return 4 * num_passes * math.prod(heads) * sum(num_keys.get(kind, in_full) for kind in kinds if "attention" in kind)


def _describe_steps(
    steps: StepPlan, batching: Batching, footprint: Footprint, plan: MemoryPlan, gpu_tflops: float, world: World
) -> dict[str, str]:
    packing = Packing(batching, plan.micro_batch_tokens * world.context_size)
    num_dealt = min(steps.num_steps, -(-_MOST_ROWS_DEALT // steps.global_batch_size))
    pictures: list[int] = []  # the values of each that the first rank encodes
    counts, depths = [], []  # on many GPUs, the first group of ranks stands for all, and for depths the first rank
    for step, groups in itertools.islice(steps.prepare(0, packing, world), num_dealt):
        sizes = np.array([step.num_tokens, step.num_computed_tokens, step.num_labels])
        counts.append(sizes * world.size / groups.own_world.size)
        depths += [batch.tree.depths[::_DEPTH_STRIDE].copy() for batch in step.micro_batches]
        for batch in step.micro_batches:
            pictures += {picture.digest: picture.num_values for picture in batch.pictures}.values()
    scale = steps.num_steps / num_dealt if len(counts) == num_dealt else 1  # a stream may end early
    num_tokens, num_computed, num_labels = map(round, scale * np.sum(counts, 0))
    recomputed = len(plan.recomputed_layers) / max(1, len(footprint.token_bytes))
    flops = footprint.count_flops(num_computed, num_labels) + recomputed * num_computed * footprint.forward_flops
    batch_tokens = min(plan.fullest, max(1, num_computed / (scale * len(counts) * world.size)))
    extra = sum(_count_experts_extra(model, batch_tokens, recomputed) for model in footprint.models.values())
    rate = f"--gpu_tflops {gpu_tflops:g}"
    if extra:
        rate += f", of which this mixture reaches {flops / (flops + num_computed * extra):.0%}"
    flops += num_computed * extra
    images = {}
    if pictures:
        num_encoded, when = round(scale * len(pictures) * world.size), "as the tower trains"
        if not any(weight.requires_grad for weight in find_vision_weights(footprint.model)):
            num_encoded, when = min(num_encoded, steps.rows.num_pictures), "and then read from the feature cache"
        tower_flops = num_encoded * float(np.mean(pictures)) * footprint.pixel_cost * footprint.token_flops
        flops += tower_flops
        images["Images"] = f"{num_encoded:,} encoded, {when}: {tower_flops / flops:.0%} of the arithmetic"
    seconds = math.ceil(flops / (gpu_tflops * 1e12 * world.size))
    met = np.concatenate(depths)
    attention = num_computed * sum(_count_attention_flops(each, met, recomputed) for each in footprint.models.values())
    attending = timedelta(seconds=round(attention / (gpu_tflops * 1e12 * world.size)))
    untimed = "generating, evaluating and saving" if steps.generates else "evaluating and saving"
    judged = f", judging by the first {num_dealt:,} steps" if scale > 1 else ""
    return {
        "Steps": f"{round(scale * len(counts)):,} of {steps.global_batch_size:,} rows",
        "Tokens": f"{num_tokens:,} in the rows, and {num_computed:,} computed after sharing and padding{judged}",
        **images,
        "Time": f"{timedelta(seconds=seconds) + attending} (attention {attending}) at {rate}, without {untimed}",
    }
