"""The part of --estimate that deals a run's steps, and says what time they take on given GPUs."""

import itertools
import math
from datetime import timedelta
from typing import Any

import numpy as np

from shardtune.data.batching.dealing import Packing
from shardtune.data.batching.packing import Batching, Integers
from shardtune.data.batching.plan import StepPlan
from shardtune.model.activations import share_in_use
from shardtune.model.footprint import Footprint
from shardtune.model.foresight import describe_heads
from shardtune.model.memory_plan import MemoryPlan
from shardtune.model.parts import find_vision_weights
from shardtune.world import World

_MOST_ROWS_DEALT = 20_000  # the steps that hold these stand for the rest
_DEPTH_STRIDE = 61  # one token in so many shows how far back attention looks
# Experts' tokens are gathered, weighted and summed around each product. And for so few rows, reading an expert's
# weights takes as long as the product. docs/clusters.md gives the grounds.
_EXPERT_SLOWDOWN, _EXPERT_ROWS = 2, 130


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


def describe_steps(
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
