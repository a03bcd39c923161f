"""Take prompts and their reference replies out of tokenised rows, and generate the model's own in batches."""

import itertools
import sys
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from shardtune.data.dataset import SupervisedDataset
from shardtune.data.sample import LABEL, REPLY, unpack
from shardtune.data.tokenizer import ChatFormat
from shardtune.fastpath.token_losses import TokenLosses
from shardtune.models.parts import count_positions
from shardtune.serving.chat import generate, list_stop_ids
from shardtune.serving.options import SamplingOptions


class Reply(NamedTuple):
    text: str  # without what ends the turn
    is_whole: bool  # whether it came to that end


class Exchange(NamedTuple):
    row: int  # of the user's data, from 0
    prompt_ids: np.ndarray  # with the data's own earlier replies
    reference: Reply


def list_exchanges(rows: SupervisedDataset, index: int, chat_format: ChatFormat) -> Iterator[Exchange]:
    """Yield a row's trained replies, each with the very tokens that precede it in training."""
    tokens, row = rows.locate(index)
    for sample in unpack(np.where(tokens & REPLY, tokens, tokens & ~np.uint32(LABEL)), False):  # undoes --no_mask
        for start, end in np.flatnonzero(np.diff(sample.trained, prepend=False, append=False)).reshape(-1, 2):
            reference = decode_reply(sample.input_ids[start:end].tolist(), chat_format.stop_token_ids, chat_format)
            yield Exchange(row, sample.input_ids[:start], reference)


def decode_reply(token_ids: list[int], stop_ids: list[int], chat_format: ChatFormat) -> Reply:
    kept = list(itertools.takewhile(lambda token: token not in stop_ids, token_ids))
    text = whole = chat_format.tokenizer.decode(kept, clean_up_tokenization_spaces=False)
    for stop in set(chat_format.template.stops) - chat_format.text.added.keys():  # one that is trained as text
        text = text.partition(stop)[0]
    return Reply(text, len(kept) < len(token_ids) or text != whole)


def generate_replies(
    model: TokenLosses, exchanges: list[Exchange], chat_format: ChatFormat, max_new_tokens: int, batch_size: int
) -> list[Reply]:
    """Answer each prompt greedily, `batch_size` at a time on each rank. Every rank must call this, and gets all."""
    world, stop_ids, replies = model.world, list_stop_ids(model.model, chat_format), dict[int, Reply]()
    prompts, size = [exchange.prompt_ids for exchange in exchanges], batch_size * world.size
    order = sorted(range(len(prompts)), key=lambda number: -len(prompts[number]))  # like lengths need little padding
    is_shown = world.is_main and len(prompts) > size
    with tqdm(desc="generating", total=len(prompts), unit=" replies", leave=False, disable=not is_shown or None) as bar:
        for numbers in (order[start : start + size] for start in range(0, len(order), size)):
            own = numbers[world.rank :: world.size] or numbers[-1:]  # a rank without a prompt must lend its shards
            room = (count_positions(model.model) or sys.maxsize) - len(prompts[numbers[0]])
            greedy = SamplingOptions(max_new_tokens=min(max_new_tokens, room))
            generated = generate(model, [prompts[number].tolist() for number in own], stop_ids, greedy)
            replies |= zip(own, (decode_reply(ids, stop_ids, chat_format) for ids in generated), strict=True)
            bar.update(len(numbers))
    replies = {number: reply for theirs in world.gather(replies) for number, reply in theirs.items()}
    return [replies[number] for number in range(len(prompts))]
