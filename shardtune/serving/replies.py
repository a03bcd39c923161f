"""Take prompts and their reference replies out of tokenised rows, and generate the model's own in batches."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from shardtune.data.dataset import SupervisedDataset
from shardtune.data.sample import LABEL, REPLY, unpack
from shardtune.data.tokenizer import ChatFormat
from shardtune.fastpath.token_losses import TokenLosses
from shardtune.serving.chat import list_stop_ids
from shardtune.serving.decoding import can_batch, generate, group_prompts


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
    prompts = [exchange.prompt_ids for exchange in exchanges]
    if batch_size > 1 and len(prompts) > world.size and not all(world.gather(can_batch(model, stop_ids))):
        batch_size = 1
    batches = group_prompts(model, list(map(len, prompts)), max_new_tokens, batch_size * world.size)
    is_shown = world.is_main and len(batches) > 1
    with tqdm(desc="generating", total=len(prompts), unit=" replies", leave=False, disable=not is_shown or None) as bar:
        for numbers in batches:
            own = numbers[world.rank :: world.size] or numbers[-1:]  # a rank without a prompt must lend its shards
            generated = generate(model, [prompts[number].tolist() for number in own], stop_ids, max_new_tokens)
            replies |= zip(own, (decode_reply(ids, stop_ids, chat_format) for ids in generated), strict=True)
            bar.update(len(numbers))
    replies = {number: reply for theirs in world.gather(replies) for number, reply in theirs.items()}
    return [replies[number] for number in range(len(prompts))]
