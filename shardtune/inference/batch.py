"""The sampler's running batch: which tokens each sequence finds in the cache, and which the next pass reads."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardtune.data.batching.packing import Integers, count_shared, find_last_slots, send, tell_pictures_apart
from shardtune.data.pictures import Picture
from shardtune.model.kernels.cached import Cache, CacheCosts, CachedPass, Stretch
from shardtune.model.kernels.layout import LEAST_HANDED_TOKENS, follow
from shardtune.model.kernels.loss import tap_head
from shardtune.model.token_losses import TokenLosses
from shardtune.model.tower import Tower

_GROWTH = 1.25  # of the cache, when it is full


@dataclasses.dataclass(eq=False)
class Row:
    """A prompt, and its reply so far."""

    prompt_ids: np.ndarray
    pictures: Sequence[Picture] = ()
    max_new_tokens: int = 1
    random: Any = None
    reply_ids: list[int] = dataclasses.field(default_factory=list)
    is_finished: bool = False
    # The batch sets the others.
    keys: Integers = dataclasses.field(init=False)  # the prompt's ids, in which unlike pictures differ
    slots: Integers = dataclasses.field(init=False)  # of the whole prompt, and of what was read of the reply
    num_read: int = 0  # counting those that another row reads for it
    rope_positions: Integers | None = None  # [3, tokens] under M-RoPE

    @property
    def max_length(self) -> int:
        return len(self.prompt_ids) + self.max_new_tokens

    def count_shared(self, keys: Integers) -> int:
        count = count_shared(self.keys, keys)
        if count == len(self.keys):  # a chat's next turn may follow this reply
            count += count_shared(np.array(self.reply_ids[: len(self.slots) - count]), keys[count:])
        return count


class RunningBatch:
    """Rows join and leave between passes. A finished one's tokens stay in the cache until the next rows have joined.

    A recurrent layer can only go on from a token after which its state was kept: a row's latest, or a fork, where
    rows were seen to part.
    """

    def __init__(self, model: TokenLosses, costs: CacheCosts, max_bytes: int, pass_tokens: int) -> None:
        self.model, self.device = model, model.world.device
        self.costs, self.max_bytes, self.pass_tokens = costs, max_bytes, pass_tokens
        self.cache = Cache()
        self.rows: list[Row] = []
        self._finished: list[Row] = []
        self._free = np.empty(0, np.int64)
        self._picture_numbers: dict[str, int] = {}
        self._is_recurrent = bool(model.mixers.modules)
        self._states: dict[int, int] = {}  # by the slot of the token that they follow
        self._forks: set[int] = set()

    def admit(self, waiting: Sequence[Row]) -> int:
        """Let in as many of the first rows as the cache has room for, one at least, and return how many."""
        found = []  # nothing is freed before all have looked for their prefixes
        for row in waiting:
            row.keys = tell_pictures_apart(row.prompt_ids, row.pictures, self._picture_numbers)
            found.append(self._find_prefix(row, self._finished))
        self._finished = []
        is_used = self._sweep([*(row.slots for row in self.rows), *(slots for slots, _ in found)])
        num_slots = int(is_used.sum()) + sum(row.max_new_tokens - len(row.reply_ids) for row in self.rows)
        for count, (row, (earlier, earlier_shared)) in enumerate(zip(waiting, found, strict=True)):
            running, running_shared = self._find_prefix(row, self.rows)
            prefix = max(running, earlier, key=len)
            num_slots += row.max_length - len(prefix)
            num_states = len(self.rows) + len(self._forks) + 1
            if self.rows and num_slots * self.costs.slot_bytes + num_states * self.costs.state_bytes > self.max_bytes:
                return count
            row.slots, row.num_read = np.append(prefix, self._take_slots(len(row.keys) - len(prefix))), len(prefix)
            if self._is_recurrent:
                if prefix is running and len(prefix):  # a finished row's last state is simply taken over
                    self._forks.add(int(prefix[-1]))
                if (num_shared := max(earlier_shared, running_shared)) - len(prefix) >= LEAST_HANDED_TOKENS:
                    self._forks.add(int(row.slots[num_shared - 1]))  # for the rows to come
            if self.model.tower:
                row.rope_positions = _find_rope_positions(self.model.tower, row)
            self.rows.append(row)
        return len(waiting)

    def finish(self, row: Row) -> None:
        self.rows.remove(row)
        self._finished.append(row)

    def advance(self) -> tuple[list[Row], Tensor]:
        """Run one pass, and return the rows that now need a token, with their logits. Every rank must call this.

        Prompts are read first, and apart from replies, which might spell a picture's slot.
        """
        if not self.rows:  # this rank must still lend its shards
            filler = Row(self.model.draw_tokens(1, np.random.RandomState(0)))
            self._finished, self._forks = [], set()
            self.admit([filler])
            logits = self.advance()[1]
            self.rows = []
            return [], logits[:0]
        if ends := self._plan_reading():
            token_ids = np.concatenate([row.prompt_ids[row.num_read : end] for row, end in ends.items()])
        else:
            for row, slot in zip(self.rows, self._take_slots(len(self.rows)), strict=True):
                row.slots = np.append(row.slots, slot)
            ends = {row: len(row.slots) for row in self.rows}
            token_ids = np.array([row.reply_ids[-1] for row in self.rows])
        is_done = [end == len(row.slots) for row, end in ends.items()]
        last_places = np.cumsum([end - row.num_read for row, end in ends.items()])[is_done] - 1
        logits = self._run(ends, send(token_ids.astype(np.int64), self.device)[None], send(last_places, self.device))
        for row, end in ends.items():
            row.num_read = end
        return [row for row, done in zip(ends, is_done, strict=True) if done], logits

    def _find_prefix(self, row: Row, others: list[Row]) -> tuple[Integers, int]:
        """Return the slots that a row can go on from, and how many tokens it shares. It reads its last itself."""
        best, most_shared = np.empty(0, np.int64), 0
        has_state = np.zeros(self.cache.num_slots if self._is_recurrent else 0, np.bool_)  # or will have
        has_state[[*self._states, *self._forks]] = True
        for other in others:
            if len(best) < len(other.keys) and other.keys[len(best)] != row.keys[len(best)]:
                continue  # most cannot do better, and one token shows it
            count = other.count_shared(row.keys[:-1])
            count = min([count, *(own.start for own in row.pictures if own.start < count < own.stop)])
            most_shared = max(most_shared, count)
            if self._is_recurrent and count > len(best):
                known = np.flatnonzero(has_state[other.slots[:count]])
                num_known = int(known[-1]) + 1 if len(known) else 0
                if count <= other.num_read or count - num_known < LEAST_HANDED_TOKENS:  # it will not stop there
                    count = num_known
            if count > len(best):
                best = other.slots[:count]
        return best, most_shared

    def _sweep(self, kept: list[Integers]) -> np.ndarray:
        """Free every slot and state but these, and return which slots are in use."""
        is_used = np.zeros(self.cache.num_slots, np.bool_)
        for slots in kept:
            is_used[slots] = True
        self._free = np.flatnonzero(~is_used)
        self._states = {slot: state for slot, state in self._states.items() if is_used[slot]}
        self._forks = {slot for slot in self._forks if is_used[slot]}
        return is_used

    def _take_slots(self, count: int) -> Integers:
        max_slots = (self.max_bytes - self.cache.num_states * self.costs.state_bytes) // max(1, self.costs.slot_bytes)
        if len(self._free) < count and self.cache.num_slots + count > max_slots and self._finished:
            self._finished = []
            self._sweep([row.slots for row in self.rows])
        if (lacking := count - len(self._free)) > 0:
            size = self.cache.num_slots
            self.cache.num_slots = max(size + lacking, min(int(size * _GROWTH), max_slots))
            self._free = np.append(self._free, np.arange(size, self.cache.num_slots))
        taken, self._free = self._free[:count], self._free[count:]
        return taken

    def _plan_reading(self) -> dict[Row, int]:
        """Return how far this pass reads each unread prompt. They go in order, since one may need an earlier one's."""
        ends, room = {}, self.pass_tokens
        for row in self.rows:
            start, end = row.num_read, min(len(row.keys), row.num_read + room)
            if row.reply_ids or room <= 0:
                continue
            if self._is_recurrent:
                if start and int(row.slots[start - 1]) not in self._states:
                    continue
                forks = np.flatnonzero(np.isin(row.slots[start:end], list(self._forks)))
                end = start + int(forks[0]) + 1 if len(forks) else end
            ends[row] = end = max([end, *(own.stop for own in row.pictures if own.start < end)])
            room -= end - start
        return ends

    def _describe(self, row: Row, end: int) -> Stretch:
        start, last_seen = row.num_read, None
        if any(start <= picture.start < end for picture in row.pictures):
            last_seen = find_last_slots(row.prompt_ids, np.arange(len(row.keys)), row.pictures)
        if not self._is_recurrent:
            return Stretch(row.slots[:end], start, last_seen)
        source = int(row.slots[start - 1]) if start else -1
        first_state = self._states.get(source)
        if start and source not in self._forks:
            last_state = self._states.pop(source)
        else:
            last_state = min(set(range(len(self._states) + 1)) - set(self._states.values()))
        self._states[int(row.slots[end - 1])] = last_state
        self.cache.num_states = max(self.cache.num_states, last_state + 1)
        return Stretch(row.slots[:end], start, last_seen, first_state, last_state)

    def _run(self, ends: dict[Row, int], input_ids: Tensor, last_places: Tensor) -> Tensor:
        model = self.model
        model.num_tokens = input_ids.numel()  # or the last micro-batch's length might have the MLPs run in tiles
        layout = CachedPass([self._describe(row, end) for row, end in ends.items()], self.cache, self.device)
        pictures = [own for row, end in ends.items() for own in row.pictures if row.num_read <= own.start < end]
        positions = send(_list_positions(ends), self.device)

        def forward() -> Tensor:
            inputs = model.name_images(pictures, input_ids)
            inputs |= {"position_ids": positions, "attention_mask": torch.ones_like(input_ids), "use_cache": False}
            with follow(layout), tap_head(model.model, last_places, None):
                return model.model(input_ids=input_ids, **inputs).logits[0]

        return model.run_gathered(forward)


def _find_rope_positions(tower: Tower, row: Row) -> Integers | None:
    """Under M-RoPE, a reply counts on from its prompt's largest position."""
    of_prompt = tower.find_rope_positions(row.prompt_ids, row.pictures)
    if of_prompt is None:
        return None
    return np.hstack([of_prompt, np.tile(int(of_prompt.max()) + 1 + np.arange(row.max_new_tokens), (3, 1))])


def _list_positions(ends: dict[Row, int]) -> Integers:
    """Return a pass's `position_ids`: [1, tokens], or under M-RoPE three more after the depth, [4, 1, tokens]."""
    depths = {row: np.arange(row.num_read, end) for row, end in ends.items()}
    flat = np.concatenate(list(depths.values()))[None]
    if all(row.rope_positions is None for row in ends):
        return flat
    ropes = [
        np.tile(own, (3, 1)) if row.rope_positions is None else row.rope_positions[:, own]
        for row, own in depths.items()
    ]
    return np.vstack([flat, np.hstack(ropes)])[:, None]
