"""Generate each prompt's reply as it would be alone: whatever shares its batch, and whatever the model's settings."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from shardtune.fastpath.token_losses import TokenLosses
from shardtune.models.parts import count_positions, count_vocabulary, has_experts
from shardtune.models.rope import find_solo_length, forget_rope_length

Processor = Callable[[Tensor, Tensor], Tensor]  # takes the tokens so far and the logits, and returns logits
_NOISE_FACTOR = 4
_FLOOR = 2e-5  # the order of a sum moves an fp32 result by more than the nudge that measures the noise


def generate(
    model: Any,
    prompts: list[list[int]],
    stop_ids: list[int],
    max_new_tokens: int,
    processors: Sequence[Processor] = (),
    streamer: Any = None,
) -> list[list[int]]:
    """Return the greedy replies to a batch from `group_prompts`, padded with a stop token."""
    inner, device = _unwrap(model)
    width, pad = max(map(len, prompts)), stop_ids[0]
    input_ids = torch.tensor([[pad] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
    mask = input_ids.new_tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    max_new_tokens = min(max_new_tokens, (count_positions(inner) or sys.maxsize) - width)
    config = transformers.GenerationConfig(max_new_tokens=max_new_tokens, eos_token_id=stop_ids, pad_token_id=pad)
    forget_rope_length(inner, width)
    with _blanked(inner.generation_config):
        return model.generate(
            input_ids=input_ids,
            attention_mask=mask,
            generation_config=config,
            logits_processor=transformers.LogitsProcessorList(processors),
            streamer=streamer,
        )[:, width:].tolist()


def _unwrap(model: Any) -> tuple[Any, torch.device]:
    return (model.model, model.world.device) if isinstance(model, TokenLosses) else (model, model.device)


@contextlib.contextmanager
def _blanked(config: transformers.GenerationConfig) -> Iterator[None]:
    """transformers fills whatever a call leaves unset from the model's own config, which peft's wrappers share."""
    settings = dict(vars(config))
    vars(config).clear()
    vars(config).update(vars(transformers.GenerationConfig()))
    try:
        yield
    finally:
        vars(config).update(settings)


def make_sampler(temperature: float, top_p: float, randoms: list[np.random.Generator]) -> list[Processor]:
    """Return the processors that make `generate` sample, each reply with its own random numbers."""
    if not temperature:
        return []

    def draw(_: Tensor, logits: Tensor) -> Tensor:
        totals = logits.double().softmax(1).cumsum(1)
        points = totals.new_tensor([[random.random()] for random in randoms]) * totals[:, -1:]
        return torch.zeros_like(logits).scatter_(1, torch.searchsorted(totals, points, right=True), 1)

    warpers: list[Any] = [transformers.TemperatureLogitsWarper(float(temperature))]
    if top_p < 1:
        warpers.append(transformers.TopPLogitsWarper(top_p))
    return [*warpers, draw]


def group_prompts(model: Any, lengths: list[int], max_new_tokens: int, batch_size: int) -> list[list[int]]:
    """Return the prompts' numbers in batches, longest first, since like lengths need little padding.

    One that may reach the last position, or a length at which the model changes for a whole batch, goes alone.
    """
    inner, _ = _unwrap(model)
    config = inner.config.get_text_config()
    limits = [count_positions(inner), find_solo_length(config)]
    if getattr(config, "attn_temperature_tuning", False):  # from this place in the row on, padding included
        limits.append(config.floor_scale)
    room = min(filter(None, limits), default=sys.maxsize) - max_new_tokens
    order = sorted(range(len(lengths)), key=lambda number: -lengths[number])
    alone = [[number] for number in order if lengths[number] > room]
    return alone + [order[start : start + batch_size] for start in range(len(alone), len(order), batch_size)]


def can_batch(model: Any, stop_ids: list[int]) -> bool:
    """Return whether padding and a neighbour move a prompt's logits no more than rounding does.

    Some families ignore the mask, or count positions from the row's start. Every rank must call this.
    """
    inner, _ = _unwrap(model)
    size = min(count_vocabulary(inner), count_vocabulary(inner, of_head=True), 2000)
    ordinary = np.setdiff1d(np.arange(min(16, size // 4), size), stop_ids)
    *tokens, other_pad, forced = np.random.RandomState(0).choice(ordinary, 30).tolist()
    short, long = tokens[:5], tokens[5:]

    def read_logits(*prompts: list[int], pad: int = stop_ids[0]) -> Tensor:
        seen = []

        def note(_: Tensor, logits: Tensor) -> Tensor:
            seen.append(logits[-1].cpu())
            return torch.zeros_like(logits).index_fill_(1, torch.tensor([forced], device=logits.device), 1)

        generate(model, list(prompts), [pad], 3, [note])
        return torch.stack(seen).nan_to_num(neginf=0)

    alone, batched = read_logits(short), read_logits(long, short)
    with inner.get_input_embeddings().register_forward_hook(_nudge):
        noise = (read_logits(short) - alone).norm()
    allowed = _NOISE_FACTOR * noise + _FLOOR * alone.norm()
    # Other padding keeps the shapes, and so the rounding unless it shares experts. That shows a small leak in 16 bits.
    leak = (read_logits(long, short, pad=other_pad) - batched).norm()
    return bool((batched - alone).norm() <= allowed and leak <= (allowed if has_experts(inner) else 0.1 * noise))


def _nudge(_: Any, __: Any, embeddings: Tensor) -> Tensor:
    """Move the input by a rounding error. Every later rounding then falls differently."""
    noise = torch.randn(embeddings.shape, generator=torch.Generator().manual_seed(0)).to(embeddings.device)
    return (embeddings * (1 + torch.finfo(embeddings.dtype).eps * noise)).to(embeddings.dtype)
