"""The sampler: replies to many prompts, each as it would be alone, with every shared prefix read once."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from shardtune.data.batching.packing import sort_by_prefix
from shardtune.data.sample import Sample
from shardtune.data.tokenizer import ChatFormat
from shardtune.errors import UserError
from shardtune.inference.batch import Row, RunningBatch
from shardtune.inference.cache_check import check_cache, count_cache_bytes
from shardtune.inference.decoding import (
    Reply,
    can_batch,
    decode_reply,
    draw_tokens,
    generate,
    group_prompts,
    list_stop_ids,
)
from shardtune.inference.prompts import Prompt, PromptReader, hash_prompts
from shardtune.model.kernels.cached import CacheCosts
from shardtune.model.objective import FastPath
from shardtune.model.token_losses import TokenLosses

Seed = int | Sequence[int] | None
TakeRow = Callable[[], Row | None]  # gives the next row to answer, if there is one now
Signal = Callable[[], object]
_SECONDS_BEFORE_BAR = 10
_TAIL_TOKENS = 32  # hold any end of a turn that is spelt as text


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
        enough = 8192 if model.world.device.type == "cuda" else 1024  # a longer pass is no faster
        self.pass_tokens = min(enough, int(micro_batch_tokens or enough))
        if not (min(max_new_tokens, batch_size, self.pass_tokens) >= 1 and temperature >= 0 and 0 < top_p <= 1):
            raise UserError(
                "Give a Sampler a max_new_tokens, a batch_size and a micro_batch_tokens of 1 or more, a temperature "
                "of 0 or more, and a top_p above 0 and at most 1."
            )
        self.model, self.chat_format, self.world = model, chat_format, model.world
        self.max_new_tokens, self.batch_size = int(max_new_tokens), int(batch_size)
        self.temperature, self.top_p = temperature, top_p
        self.stop_ids = list_stop_ids(model.model, chat_format)
        self._has_text_stops = bool(set(chat_format.template.stops) - chat_format.text.added.keys())
        self._reader = PromptReader(model)
        self._costs: dict[FastPath, CacheCosts | None] = {}  # None where the model cannot run from the cache

    def sample(
        self, prompts: Sequence[Prompt | Any], num_generations: int = 1, seed: Seed = 0, should_stop: Signal = bool
    ) -> list[list[Reply]]:
        """Return a group of replies for each prompt, which may be bare token ids.

        Every rank must call this with the same prompts. Each writes a share of the replies, and gets them all.
        A rank whose `should_stop()` has become true writes no more, and leaves its replies cut or empty.
        """
        world = self.world
        world.require_every_rank("Sampler.sample")
        with world.together():
            prompts = [self._reader.read(prompt, place) for place, prompt in enumerate(prompts)]
            groups = [self._make_rows(prompt, num_generations, seed) for prompt in prompts]
        if len(set(world.gather((hash_prompts(prompts), num_generations, str(seed))))) > 1:
            raise UserError(
                "The ranks gave Sampler.sample different prompts, numbers of generations or seeds. Give the same on "
                "each, since it shares the work out. For prompts of a rank's own, use Sampler.stream."
            )
        order, _ = sort_by_prefix([Sample(ids, ids < 0, pictures=tuple(pictures)) for ids, pictures, _ in prompts])
        rows = [row for number in order for row in groups[number]]
        share = rows[len(rows) * world.rank // world.size : len(rows) * (world.rank + 1) // world.size]
        waiting, is_quiet = iter(share), None if world.is_main else True  # None leaves it to the terminal
        bar = tqdm(None, "generating", len(share), False, unit=" replies", delay=_SECONDS_BEFORE_BAR, disable=is_quiet)
        with bar, self._aside():
            for finished in self._answer(lambda: next(waiting, None), should_stop):
                bar.update(len(finished))
        replies = dict(zip(rows, itertools.chain(*world.gather(self._decode(share))), strict=True))
        return [[replies[row] for row in group] for group in groups]

    def stream(
        self, queue: collections.deque[Prompt], num_generations: int = 1, seed: Seed = 0
    ) -> Iterator[tuple[Prompt, list[Reply]]]:
        """Yield each prompt with its group as soon as that is finished, until the queue is empty.

        The caller may add to it meanwhile. A chat's next turn at its front finds the earlier ones in the cache.
        Every rank must iterate to the end, with a queue of its own, and leave the weights as they are until then.
        """
        self.world.require_every_rank("Sampler.stream")
        places = itertools.count(self.world.rank, self.world.size)
        waiting, groups = collections.deque[Row](), dict[Row, tuple[Prompt, list[Row]]]()

        def take() -> Row | None:
            if queue and not waiting:
                prompt = queue.popleft()
                rows = self._make_rows(self._reader.read(prompt, next(places)), num_generations, seed)
                groups.update(dict.fromkeys(rows, (prompt, rows)))
                waiting.extend(rows)
            return waiting.popleft() if waiting else None

        answers = self._answer(take)
        while True:
            with self._aside():  # but not around a yield, where the caller's code runs
                finished = next(answers, None)
            if finished is None:
                return
            for row in finished:
                prompt, rows = groups.pop(row)
                if not any(other in groups for other in rows):
                    yield prompt, self._decode(rows)

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        """A bad prompt is raised on every rank, so they can put the weights back for a script that goes on."""
        failure = None
        with self.model.aside(), torch.compiler.set_stance("force_eager"):
            try:
                yield
            except UserError as error:
                failure = error
        if failure:
            raise failure

    def _make_rows(self, prompt: Prompt, num_generations: int, seed: Seed) -> list[Row]:
        if num_generations < 1:
            raise UserError("Ask the Sampler for one generation at least.")
        limit = min(self.max_new_tokens, self._reader.num_positions - len(prompt.token_ids))
        seeds = np.random.SeedSequence(seed, spawn_key=prompt.key).spawn(num_generations)
        return [Row(prompt.token_ids, prompt.pictures, limit, np.random.default_rng(own)) for own in seeds]

    def _decode(self, rows: list[Row]) -> list[Reply]:
        return [decode_reply(row.reply_ids, self.stop_ids, self.chat_format) for row in rows]

    def _draw(self, rows: list[Row], logits: Tensor) -> Tensor:
        if self.temperature:  # a reply that spelt an image's slot could not be trained on
            for token in self.model.slot_ids:
                logits[:, token : token + 1] = -torch.inf
        return draw_tokens(logits, self.temperature, self.top_p, [row.random for row in rows])

    def _extend(self, rows: list[Row], logits: Tensor) -> None:
        """Add a token to each reply. This is a pass's one wait for the device."""
        for row, token in zip(rows, self._draw(rows, logits).tolist(), strict=True):
            row.reply_ids.append(token)
            row.is_finished = token in self.stop_ids or len(row.reply_ids) == row.max_new_tokens
            if self._has_text_stops and not row.is_finished:
                row.is_finished = decode_reply(row.reply_ids[-_TAIL_TOKENS:], [], self.chat_format).is_whole

    def _answer(self, take: TakeRow, should_stop: Signal = bool) -> Iterator[list[Row]]:
        """Yield the rows whose replies have just finished. All ranks yield together, so some may yield no row."""
        if (path := self.model.fast_path) not in self._costs:
            self._costs[path] = check_cache(self.model)
        costs, solo_length = self._costs[path], self.model.solo_length
        unfit: list[Row] = []  # for the cache

        def take_fit() -> Row | None:
            while row := take():
                if self.world.size > 1:  # in a pass, a file that has gone would leave the other ranks waiting
                    for picture in row.pictures:
                        picture.read()
                if costs is not None and (solo_length is None or row.max_length <= solo_length):
                    return row
                unfit.append(row)
            return None

        while True:
            yield from self._answer_from_cache(take_fit, costs or CacheCosts(), should_stop)
            if not self.world.agree(bool(unfit))[0]:
                return
            yield from self._answer_by_generate(unfit, should_stop)
            unfit.clear()

    def _answer_from_cache(self, take: TakeRow, costs: CacheCosts, should_stop: Signal) -> Iterator[list[Row]]:
        batch = RunningBatch(self.model, costs, count_cache_bytes(self.world), self.pass_tokens)
        waiting, seats = list[Row](), self.batch_size
        while True:
            failure = None
            if should_stop():
                batch.rows.clear()
            elif len(batch.rows) <= seats * 3 // 4:  # a pass for a single prompt would cost as much as one for many
                try:
                    waiting += itertools.islice(iter(take, None), self.batch_size - len(batch.rows) - len(waiting))
                except UserError as error:
                    failure = error
                if waiting:
                    del waiting[: batch.admit(waiting)]
                    seats = len(batch.rows) if waiting else self.batch_size
            is_busy, has_failed = self.world.agree(bool(batch.rows), failure is not None)
            if has_failed:
                with self.world.together():
                    if failure:
                        raise failure
            if not is_busy:
                return
            rows, logits = batch.advance()
            if rows:
                self._extend(rows, logits)
            finished = [row for row in rows if row.is_finished]
            for row in finished:
                batch.finish(row)
            if self.world.agree(bool(finished))[0]:
                yield finished

    def _answer_by_generate(self, rows: list[Row], should_stop: Signal) -> Iterator[list[Row]]:
        model, lengths = self.model, [len(row.prompt_ids) for row in rows]
        token_bytes = 2 * len(model.list_layers()) * getattr(model.config, "hidden_size", 1) * model.dtype.itemsize
        num_fitting = count_cache_bytes(self.world) // token_bytes // max((row.max_length for row in rows), default=1)
        size = max(1, min(self.batch_size, num_fitting)) if self._can_batch else 1
        batches = [[rows[n] for n in own] for own in group_prompts(model, lengths, self.max_new_tokens, size)]
        batches += [[]] * (self.world.agree(len(batches))[0] - len(batches))
        for batch in batches:
            if not self.world.agree(not should_stop())[0]:  # no rank goes on
                return
            if batch and not should_stop():
                prompts = [row.prompt_ids.tolist() for row in batch]
                pictures = [picture for row in batch for picture in row.pictures]
                draw = functools.partial(self._draw_for_generate, batch, should_stop)
                generate(model, prompts, self.stop_ids, self.max_new_tokens, draw, pictures=pictures)
            else:  # this rank must still lend its shards
                generate(model, [model.draw_tokens(2, np.random.RandomState(0)).tolist()], self.stop_ids, 1)
            yield batch

    def _draw_for_generate(self, rows: list[Row], should_stop: Signal, logits: Tensor) -> Tensor:
        """`generate` keeps a finished row in its batch, and ends once each has had a stop token."""
        if running := [number for number, row in enumerate(rows) if not row.is_finished]:
            self._extend([rows[number] for number in running], logits[running])
        tokens = [self.stop_ids[0] if row.is_finished or should_stop() else row.reply_ids[-1] for row in rows]
        return torch.tensor(tokens, device=logits.device)

    @functools.cached_property
    def _can_batch(self) -> bool:
        return self.batch_size > 1 and all(self.world.gather(can_batch(self.model, self.stop_ids)))
