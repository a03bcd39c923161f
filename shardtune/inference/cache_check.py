"""Find out whether a model can run from the sampler's cache, and how much of that fits in memory."""

import dataclasses
import functools
import sys

import numpy as np
import torch
from torch import Tensor

from shardtune.data.batching.packing import Integers, pack
from shardtune.data.sample import Sample
from shardtune.inference.batch import Row, RunningBatch
from shardtune.model.host import measure_free_host_bytes
from shardtune.model.kernels.cached import CacheCosts
from shardtune.model.kernels.layout import LEAST_HANDED_TOKENS
from shardtune.model.lockstep import Mismatch, in_lockstep
from shardtune.model.selfcheck import FLOOR, NOISE_FACTOR, nudge
from shardtune.model.token_losses import TokenLosses
from shardtune.world import World, announce


def check_cache(model: TokenLosses) -> CacheCosts | None:
    """Return the cache's costs if it gives the logits of the path that the self-check proved, and else say why not.

    Every rank must call this.
    """
    fault: str | None = "the model runs on padded rows"
    if model.fast_path.attention != "model" and model.fast_path.batching != "padded":
        gradients = {weight: weight.grad for weight in model.parameters()}
        try:
            with in_lockstep(model, model.world):
                costs, fault = _compare_logits(model)
            fault = model.world.find_failure(fault)
        except Mismatch as mismatch:
            fault = str(mismatch)
            for weight, gradient in gradients.items():  # which went with the broken pass
                weight.grad = gradient
    if fault is None:
        return costs
    announce(f"Replies come from the model's own generate, which reads every prompt whole: {fault}.")
    return None


def count_cache_bytes(world: World) -> int:
    """Return what the cache may take: a power of two, so that runs agree, and at most half of the free memory."""
    if world.device.type == "cuda":
        unused = torch.cuda.memory_reserved(world.device) - torch.cuda.memory_allocated(world.device)
        free_bytes = torch.cuda.mem_get_info(world.device)[0] + unused
    else:
        free_bytes = measure_free_host_bytes() // world.local_size
    return 1 << (free_bytes // 4).bit_length()


def _compare_logits(model: TokenLosses) -> tuple[CacheCosts, str | None]:
    random = np.random.RandomState(0)
    prefix = model.draw_tokens(8 + LEAST_HANDED_TOKENS if model.mixers.modules else 8, random)
    prompts = [np.append(prefix, model.draw_tokens(size, random)) for size in (1, 3)]
    replies = model.draw_tokens(4, random).reshape(2, 2)
    found, costs = _read_from_cache(model, prompts, replies)
    samples = list(map(Sample.from_reply, prompts, replies))
    expected = _read_whole(model, samples)
    with model.model.get_input_embeddings().register_forward_hook(functools.partial(nudge, dtype=model.dtype)):
        noise = (_read_whole(model, samples) - expected).norm() / expected.norm()
    error = (found - expected).norm() / expected.norm()
    if error <= NOISE_FACTOR * noise + FLOOR:
        return costs, None
    return costs, f"logits from the cache are off by {error:.1e}; rounding explains {noise:.1e}"


def _read_from_cache(model: TokenLosses, prompts: list[Integers], replies: Integers) -> tuple[Tensor, CacheCosts]:
    rows = [Row(prompt, max_new_tokens=replies.shape[1]) for prompt in prompts]
    batch, found = RunningBatch(model, CacheCosts(), sys.maxsize, sys.maxsize), {row: list[Tensor]() for row in rows}
    batch.admit(rows)
    while batch.rows:
        for row, logits in zip(*batch.advance(), strict=True):
            found[row].append(logits)
            row.reply_ids.append(int(replies[rows.index(row), len(row.reply_ids)]))
            if len(row.reply_ids) == row.max_new_tokens:
                batch.finish(row)
    return torch.stack([logits for own in found.values() for logits in own]), batch.cache.measure_costs()


def _read_whole(model: TokenLosses, samples: list[Sample]) -> Tensor:
    world = model.world
    batch = pack(samples, "packed").to(world.device)
    model.world = dataclasses.replace(world, context_size=1)  # under --cp_size too, each rank samples by itself
    try:
        output = model.run_gathered(lambda: model.run_to_head(batch, runs_head=True)[1])
    finally:
        model.world = world
    return output.logits[0, batch.label_predictions].float()
