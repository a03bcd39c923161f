"""The model's and the memory's part in `--max_length auto`."""

from collections.abc import Callable
from typing import Any

import torch

from shardtune.checkpoints.resume import peek_saved_options
from shardtune.data.auto_length import RESUMED
from shardtune.lora.start import attach_weightless_start
from shardtune.memory.footprint import Footprint
from shardtune.memory.plan import limit_to_memory, measure_free_bytes
from shardtune.models.freezing import choose_frozen
from shardtune.options import TrainingOptions
from shardtune.world import World


def limit_length(
    options: TrainingOptions,
    build_weightless: Callable[[Any], Any],
    world: World,
    count: Callable[..., Footprint] = Footprint,
) -> None:
    """Under --max_length auto, make it the most that the model and the memory allow, or what a resumed run had.

    `build_weightless(options)` is the model as it trains, and `count` the kind of Footprint that suits it.
    Every rank must call this, before it loads the data.
    """
    if not options.auto_length:
        return
    if saved := peek_saved_options(options, world).get("max_length"):
        options.max_length, options.length_reason = saved, RESUMED
        return
    free_bytes, _ = measure_free_bytes(world)
    with world.together(), torch.random.fork_rng(devices=[]):
        model = build_weightless(options)
        if options.lora_init != "standard":
            attach_weightless_start(model)
        for weight in choose_frozen(model, options):
            weight.requires_grad_(False)
        footprint = count(model, options, options.compute_dtype(world.device), world.device.type)
        limit_to_memory(footprint, options, world.size, free_bytes)
