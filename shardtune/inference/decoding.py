"""Generate each prompt's reply as it would be alone: whatever shares its batch, and whatever the model's settings."""

import contextlib
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from shardtune.data.batching.packing import send
from shardtune.data.dataset import SupervisedDataset
from shardtune.data.pictures import Picture
from shardtune.data.template import Message, TemplateFailure, Tools
from shardtune.data.tokenizer import ChatFormat, load_chat_format
from shardtune.data.turns import TurnCutter
from shardtune.errors import UserError
from shardtune.inference.serving_options import ServingOptions
from shardtune.model.parts import (
    count_positions,
    count_vocabulary,
    find_solo_length,
    forget_rope_length,
    has_experts,
    list_end_ids,
)
from shardtune.model.selfcheck import FLOOR, NOISE_FACTOR, nudge
from shardtune.model.token_losses import TokenLosses
from shardtune.options.data import DataOptions

Draw = Callable[[Tensor], Tensor]  # takes a row of logits for each reply, and returns its next token


def encode_prompt(
    chat_format: ChatFormat, cutter: TurnCutter, messages: list[Message], tools: Tools = None
) -> list[int]:
    try:
        as_text, tools = cutter.prepare(messages, tools)  # a typed marker opens no turn
        return chat_format.text.encode(cutter.template.render(as_text, tools, prompt=True))
    except TemplateFailure as error:
        raise UserError(f"The chat template refuses this conversation ({error}).") from None


def list_stop_ids(model: Any, chat_format: ChatFormat) -> list[int]:
    return [*chat_format.stop_token_ids, *list_end_ids(model.generation_config)]


def load_served_format(options: ServingOptions, data_options: DataOptions) -> ChatFormat:
    chat_format = load_chat_format(options.find_tokenizer(), data_options, revision=options.tokenizer_revision)
    if chat_format.added_token_ids:
        raise UserError(f"{options.model_name_or_path} was not trained with this chat format. Fine-tune it first.")
    return chat_format


def generate(
    model: Any,
    prompts: list[list[int]],
    stop_ids: list[int],
    max_new_tokens: int,
    draw: Draw | None = None,
    streamer: Any = None,
    **inputs: Any,
) -> list[list[int]]:
    """Return the replies to a batch from `group_prompts`, padded with a stop token. Without `draw` they are greedy.

    `inputs` go to the model's `generate`, and give it the prompts' pictures.
    """
    inner, device = _unwrap(model)
    width, pad = max(map(len, prompts)), stop_ids[0]
    input_ids = torch.tensor([[pad] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
    mask = input_ids.new_tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    max_new_tokens = min(max_new_tokens, (count_positions(inner) or sys.maxsize) - width)
    config = transformers.GenerationConfig(max_new_tokens=max_new_tokens, eos_token_id=stop_ids, pad_token_id=pad)
    processors = transformers.LogitsProcessorList()
    if draw:
        processors.append(lambda _, logits: torch.zeros_like(logits).scatter_(1, draw(logits)[:, None], 1))
    forget_rope_length(inner, width)
    if isinstance(model, TokenLosses):
        inputs["as_shipped"] = False  # the caller may have put those weights in place
    with _blanked(inner.generation_config):
        return model.generate(
            input_ids=input_ids,
            attention_mask=mask,
            generation_config=config,
            logits_processor=processors,
            streamer=streamer,
            **inputs,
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


def draw_tokens(logits: Tensor, temperature: float, top_p: float, randoms: Sequence[np.random.Generator]) -> Tensor:
    """Return a token for each row of logits, drawn with that row's own random numbers.

    The largest log-probability after Gumbel noise is an exact sample, which rounding seldom changes. Drawing a block
    of the vocabulary so, and then a token in it, needs only 2 sqrt(vocabulary) numbers.
    """
    if not temperature:
        return logits.argmax(1)
    logits = logits.float() / temperature
    if top_p < 1:
        logits = transformers.TopPLogitsWarper(top_p)(None, logits)
    width = math.isqrt(logits.size(1) - 1) + 1
    blocks = F.pad(logits.softmax(1), (0, width**2 - logits.size(1))).view(-1, width, width)
    noise = send(np.array([random.gumbel(size=(2, width)) for random in randoms], np.float32), logits.device)
    block = (blocks.sum(2).log() + noise[:, 0]).argmax(1)
    within = blocks[torch.arange(len(block), device=block.device), block]
    return block * width + (within.log() + noise[:, 1]).argmax(1)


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

        def note(logits: Tensor) -> Tensor:
            seen.append(logits[-1].cpu())
            return torch.full([len(logits)], forced, device=logits.device)

        generate(model, list(prompts), [pad], 3, note)
        return torch.stack(seen).nan_to_num(neginf=0)

    alone, batched = read_logits(short), read_logits(long, short)
    with inner.get_input_embeddings().register_forward_hook(nudge):
        noise = (read_logits(short) - alone).norm()
    allowed = NOISE_FACTOR * noise + FLOOR * alone.norm()
    # Other padding keeps the shapes, and so the rounding unless it shares experts. That shows a small leak in 16 bits.
    leak = (read_logits(long, short, pad=other_pad) - batched).norm()
    return bool((batched - alone).norm() <= allowed and leak <= (allowed if has_experts(inner) else 0.1 * noise))


class Reply(NamedTuple):
    text: str  # without what ends the turn
    is_whole: bool  # whether it came to that end
    token_ids: Sequence[int] = ()  # with what ends the turn


class Exchange(NamedTuple):
    row: int  # of the user's data, from 0
    prompt_ids: np.ndarray  # with the data's own earlier replies
    reference: Reply
    pictures: tuple[Picture, ...] = ()  # of the prompt


def list_exchanges(rows: SupervisedDataset, index: int, chat_format: ChatFormat) -> Iterator[Exchange]:
    """Yield a row's trained replies, each with the very tokens that precede it in training."""
    for sample in rows.samples(index, replies_only=True):
        for start, end in np.flatnonzero(np.diff(sample.trained, prepend=False, append=False)).reshape(-1, 2):
            reference = decode_reply(sample.input_ids[start:end].tolist(), chat_format.stop_token_ids, chat_format)
            pictures = tuple(picture for picture in sample.pictures if picture.start < start)
            yield Exchange(sample.row, sample.input_ids[:start], reference, pictures)


def decode_reply(token_ids: list[int], stop_ids: list[int], chat_format: ChatFormat) -> Reply:
    kept = list(itertools.takewhile(lambda token: token not in stop_ids, token_ids))
    text = whole = chat_format.tokenizer.decode(kept, clean_up_tokenization_spaces=False)
    for stop in set(chat_format.template.stops) - chat_format.text.added.keys():  # one that is trained as text
        text = text.partition(stop)[0]
    return Reply(text, len(kept) < len(token_ids) or text != whole, token_ids[: len(kept) + 1])
