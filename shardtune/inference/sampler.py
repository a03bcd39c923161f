"""The sampler: replies to many prompts, each as it would be alone, with every shared prefix read once."""

import collections
import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from shardtune.data.batching.packing import pack, sort_by_prefix
from shardtune.data.pictures import Picture
from shardtune.data.sample import Sample
from shardtune.data.tokenizer import ChatFormat
from shardtune.errors import UserError
from shardtune.inference.batch import Row, RunningBatch
from shardtune.inference.decoding import (
    Reply,
    can_batch,
    decode_reply,
    draw_tokens,
    generate,
    group_prompts,
    list_stop_ids,
)
from shardtune.model.host import measure_free_host_bytes
from shardtune.model.kernels.layout import LEAST_HANDED_TOKENS
from shardtune.model.lockstep import Mismatch, in_lockstep
from shardtune.model.parts import count_positions
from shardtune.model.selfcheck import FLOOR, NOISE_FACTOR, nudge
from shardtune.model.token_losses import TokenLosses
from shardtune.world import announce

Seed = int | Sequence[int] | None
_SECONDS_BEFORE_BAR = 10
_TAIL_TOKENS = 32  # hold any end of a turn that is spelt as text


class Prompt(NamedTuple):
    token_ids: Any  # a flat list, array or tensor
    pictures: Sequence[Picture] = ()
    key: tuple[int, ...] = ()  # fixes its random numbers, with the seed: its row, say. By default, its place.


class Sampler:
    """Draws from the model's whole distribution, unless `top_p` is below 1. A `temperature` of 0 is greedy.

    Nothing of the model's generation config applies but its end tokens. The weights are taken as they train, or within
    `model.evaluating()` as they ship. Each rank writes up to `batch_size` replies at once, and reads at most
    `micro_batch_tokens` of their prompts in one pass.
    """

    def __init__(
        self,
        model: TokenLosses,
        chat_format: ChatFormat,
        max_new_tokens: int,
        temperature: float = 1.0,
        top_p: float = 1.0,
        batch_size: int = 64,
        micro_batch_tokens: int | None = None,
    ) -> None:
        if not (max_new_tokens >= 1 and batch_size >= 1 and temperature >= 0 and 0 < top_p <= 1):
            raise UserError(
                "Give a Sampler a max_new_tokens and a batch_size of 1 or more, a temperature of 0 or more, and a "
                "top_p above 0 and at most 1."
            )
        self.model, self.chat_format, self.world = model, chat_format, model.world
        self.max_new_tokens, self.temperature, self.top_p = max_new_tokens, temperature, top_p
        self.batch_size = batch_size
        enough = 8192 if model.world.device.type == "cuda" else 1024  # a longer pass is no faster
        self.pass_tokens = min(enough, micro_batch_tokens or enough)
        self.stop_ids = list_stop_ids(model.model, chat_format)
        self._has_text_stops = bool(set(chat_format.template.stops) - chat_format.text.added.keys())
        self._num_positions = count_positions(model.model) or sys.maxsize

    def sample(self, prompts: Sequence[Prompt | Any], num_generations: int = 1, seed: Seed = 0) -> list[list[Reply]]:
        """Return a group of replies for each prompt, which may be bare token ids.

        Every rank must call this with the same prompts. Each writes a share of the replies, and gets them all.
        """
        self.world.require_every_rank("Sampler.sample")
        rows = [
            row for number, own in enumerate(prompts) for row in self._make_rows(own, number, num_generations, seed)
        ]
        order, _ = sort_by_prefix(
            [Sample(row.prompt_ids, row.prompt_ids < 0, pictures=tuple(row.pictures)) for row in rows]
        )
        numbers = {
            rows[number]: number for number in np.array_split(np.array(order, int), self.world.size)[self.world.rank]
        }
        waiting = collections.deque(numbers)
        finished = self._answer(lambda: waiting.popleft() if waiting else None)
        bar: Any = {
            "unit": " replies",
            "leave": False,
            "delay": _SECONDS_BEFORE_BAR,
            "disable": not self.world.is_main or None,
        }
        own = {numbers[row]: self._decode(row) for row in tqdm(finished, "generating", len(numbers), **bar)}
        replies = {number: reply for theirs in self.world.gather(own) for number, reply in theirs.items()}
        return [[replies[start + n] for n in range(num_generations)] for start in range(0, len(rows), num_generations)]

    def stream(
        self, queue: collections.deque[Prompt], num_generations: int = 1, seed: Seed = 0
    ) -> Iterator[tuple[Prompt, list[Reply]]]:
        """Yield each prompt with its group as soon as that is finished, until the queue is empty.

        The caller may add to it meanwhile. A chat's next turn at its front finds the earlier ones in the cache.
        Every rank must iterate to the end, with a queue of its own.
        """
        places, waiting = itertools.count(), collections.deque[Row]()
        groups: dict[Row, tuple[Prompt, list[Row]]] = {}

        def take() -> Row | None:
            if queue and not waiting:
                rows = self._make_rows(prompt := queue.popleft(), next(places), num_generations, seed)
                groups.update(dict.fromkeys(rows, (prompt, rows)))
                waiting.extend(rows)
            return waiting.popleft() if waiting else None

        for row in self._answer(take):
            prompt, rows = groups.pop(row)
            if not any(other in groups for other in rows):
                yield prompt, [self._decode(other) for other in rows]

    def _make_rows(self, prompt: Prompt | Any, place: int, num_generations: int, seed: Seed) -> list[Row]:
        token_ids, pictures, key = prompt if isinstance(prompt, Prompt) else Prompt(prompt)
        ids = np.asarray(token_ids.cpu() if torch.is_tensor(token_ids) else token_ids)
        if ids.ndim != 1 or ids.dtype.kind not in "iu" or not len(ids) or ids.min() < 0:
            raise UserError(f"Prompt {place} is not one flat list of token ids. Give it one at least, without padding.")
        if len(ids) >= self._num_positions:
            raise UserError(f"Prompt {place} fills the model's {self._num_positions:,} positions. Shorten it.")
        if num_generations < 1:
            raise UserError("Ask the Sampler for one generation at least.")
        ids, limit = ids.astype(np.int32), min(self.max_new_tokens, self._num_positions - len(ids))
        seeds = np.random.SeedSequence(seed, spawn_key=key or (place,)).spawn(num_generations)
        return [Row(ids, pictures, limit, np.random.default_rng(own)) for own in seeds]

    def _decode(self, row: Row) -> Reply:
        return decode_reply(row.reply_ids, self.stop_ids, self.chat_format)

    def _draw(self, rows: list[Row], logits: Tensor) -> Tensor:
        if self.temperature:  # a reply that spelt an image's slot could not be trained on
            for token in self.model.slot_ids:
                logits[:, token : token + 1] = -torch.inf
        return draw_tokens(logits, self.temperature, self.top_p, [row.random for row in rows])

    def _extend(self, row: Row, token: int) -> bool:
        """Add a token to a reply, and return whether that is now finished."""
        row.reply_ids.append(token)
        if token in self.stop_ids or len(row.reply_ids) == row.max_new_tokens:
            return True
        return self._has_text_stops and decode_reply(row.reply_ids[-_TAIL_TOKENS:], [], self.chat_format).is_whole

    def _answer(self, take: Callable[[], Row | None]) -> Iterator[Row]:
        """Yield the rows that `take` gives as their replies finish. Those that cannot share go to `generate`."""
        unfit: list[Row] = []

        def take_fit() -> Row | None:
            while row := take():
                length = len(row.prompt_ids) + row.max_new_tokens
                if self._bytes_per_slot is not None and length <= (self.model.solo_length or length):
                    return row
                unfit.append(row)
            return None

        with self.model.aside(), torch.compiler.set_stance("force_eager"):
            while True:
                yield from self._answer_from_cache(take_fit)
                if not self.world.agree(bool(unfit))[0]:
                    return
                yield from self._answer_by_generate(unfit)
                unfit.clear()

    def _answer_from_cache(self, take: Callable[[], Row | None]) -> Iterator[Row]:
        batch, waiting = RunningBatch(self.model, self._count_slots(), self.pass_tokens), list[Row]()
        seats = self.batch_size
        while True:
            if len(batch.rows) <= seats * 3 // 4:  # a pass for a single prompt would cost as much as one for many
                waiting += itertools.islice(iter(take, None), self.batch_size - len(batch.rows) - len(waiting))
                if waiting:
                    del waiting[: batch.admit(waiting)]
                    seats = len(batch.rows) if waiting else self.batch_size
            if not self.world.agree(bool(batch.rows))[0]:
                return
            rows, logits = batch.advance()
            if not rows:
                continue
            tokens = self._draw(rows, logits).tolist()
            for row, token in zip(rows, tokens, strict=True):
                if self._extend(row, token):
                    batch.finish(row)
                    yield row

    def _answer_by_generate(self, rows: list[Row]) -> Iterator[Row]:
        lengths, size = [len(row.prompt_ids) for row in rows], self.batch_size if self._can_batch else 1
        size = max(1, min(size, self._count_slots() // (max(lengths, default=0) + self.max_new_tokens)))
        batches = [[rows[n] for n in own] for own in group_prompts(self.model, lengths, self.max_new_tokens, size)]
        for number in range(self.world.agree(len(batches))[0]):
            if number >= len(batches):  # this rank must still lend its shards
                generate(self.model, [self.model.draw_tokens(2, np.random.RandomState(0)).tolist()], self.stop_ids, 1)
                continue
            batch = batches[number]
            prompts, pictures = [row.prompt_ids.tolist() for row in batch], [p for row in batch for p in row.pictures]
            draw = functools.partial(self._draw, batch)
            replies = generate(self.model, prompts, self.stop_ids, self.max_new_tokens, draw, pictures=pictures)
            for row, reply_ids in zip(batch, replies, strict=True):
                for token in reply_ids:
                    if self._extend(row, token):
                        break
                yield row

    def _count_slots(self) -> int:
        """Return how many tokens the cache may hold: a power of two, so that runs agree, in half the free memory."""
        device = self.world.device
        if device.type == "cuda":
            unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            free_bytes = torch.cuda.mem_get_info(device)[0] + unused
        else:
            free_bytes = measure_free_host_bytes() // self.world.local_size
        config = self.model.config
        at_most = 2 * len(self.model.list_layers()) * getattr(config, "hidden_size", 0) * self.model.dtype.itemsize
        return 1 << (free_bytes // max(1, self._bytes_per_slot or at_most) // 4).bit_length()

    @functools.cached_property
    def _can_batch(self) -> bool:
        return self.batch_size > 1 and all(self.world.gather(can_batch(self.model, self.stop_ids)))

    @functools.cached_property
    def _bytes_per_slot(self) -> int | None:
        """The size of a token in our cache, or None if the model cannot run from that."""
        path = self.model.fast_path
        try:
            if path.attention == "model" or path.batching == "padded":
                raise Mismatch("the model runs on padded rows")
            with in_lockstep(self.model, self.world):
                return _check_cache(self.model)
        except Mismatch as mismatch:
            announce(f"Replies come from the model's own generate, which reads every prompt whole: {mismatch}.")
            return None


def _check_cache(model: TokenLosses) -> int:
    """Raise unless the cache gives the logits of the path that the self-check proved. Return a slot's bytes."""
    random, device = np.random.RandomState(0), model.world.device
    prefix = model.draw_tokens(8 + LEAST_HANDED_TOKENS * bool(model.mixers.modules), random)
    prompts = [np.append(prefix, model.draw_tokens(size, random)) for size in (1, 3)]
    replies = model.draw_tokens(4, random).reshape(2, 2)
    rows = [Row(prompt, max_new_tokens=2) for prompt in prompts]
    batch, found = RunningBatch(model, sys.maxsize, sys.maxsize), {row: list[Tensor]() for row in rows}
    batch.admit(rows)
    while batch.rows:
        for row, logits in zip(*batch.advance(), strict=True):
            found[row].append(logits)
            row.reply_ids.append(int(replies[rows.index(row), len(row.reply_ids)]))
            if len(row.reply_ids) == row.max_new_tokens:
                batch.finish(row)

    whole = pack(list(map(Sample.from_reply, prompts, replies)), "packed").to(device)

    def read_whole() -> Tensor:
        output = model.run_gathered(lambda: model.run_to_head(whole, runs_head=True)[1])
        return output.logits[0, whole.label_predictions].float()

    expected = read_whole()
    with model.model.get_input_embeddings().register_forward_hook(functools.partial(nudge, dtype=model.dtype)):
        noise = (read_whole() - expected).norm()
    error, size = (torch.stack([each for own in found.values() for each in own]) - expected).norm(), expected.norm()
    if not error <= NOISE_FACTOR * noise + FLOOR * size:
        raise UserError(f"logits from the cache are off by {error / size:.1e}; rounding explains {noise / size:.1e}")
    return batch.cache.count_bytes_per_slot()
