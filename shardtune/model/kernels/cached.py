"""Attention and recurrences that go on from a cache, for the sampler.

Each token that was read has a slot, which holds its keys and values in every layer. A sequence is a list of slots, so
sequences share a prefix by naming the same ones, and one leaves the batch without anything being moved.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardtune.data.batching.packing import Integers, count_shared, send
from shardtune.model.kernels.masks import Reach
from shardtune.model.kernels.prefix_groups import GroupedDecoding
from shardtune.model.kernels.scores import Scores, make_mask, run_eager, run_sdpa


class Pool:
    """One layer's keys, values or recurrent states, by slot. It grows as far as the slots that are written."""

    def __init__(self) -> None:
        self.entries: Tensor | None = None

    def write(self, slots: Tensor, entries: Tensor, capacity: int) -> Tensor:
        """Return the whole pool."""
        if self.entries is None or len(self.entries) < capacity:
            earlier, self.entries = self.entries, entries.new_empty(capacity, *entries.shape[1:])
            if earlier is not None:
                self.entries[: len(earlier)] = earlier
        return self.entries.index_copy_(0, slots, entries.to(self.entries.dtype))


class CacheCosts(NamedTuple):
    """What all the layers keep of one token, and of one recurrent state."""

    slot_bytes: int = 0
    state_bytes: int = 0


class Cache:
    """A pool for each call that a forward pass makes, in their order: some models run one layer several times."""

    def __init__(self) -> None:
        self.keys = collections.defaultdict[int, Pool](Pool)
        self.values = collections.defaultdict[int, Pool](Pool)
        self.states = collections.defaultdict[int, Pool](Pool)
        self.num_slots = self.num_states = 0

    def measure_costs(self) -> CacheCosts:
        def count_bytes(pools: dict[int, Pool]) -> int:
            return sum(pool.entries[0].nbytes for pool in pools.values() if pool.entries is not None)

        return CacheCosts(count_bytes(self.keys) + count_bytes(self.values), count_bytes(self.states))


class Stretch(NamedTuple):
    """The tokens of one sequence that a pass reads: those from `start` on."""

    slots: Integers  # of the sequence so far, these included
    start: int
    last_seen: Integers | None = None  # with pictures: for each token, the depth at which its image ends, or its own
    first_state: int | None = None  # where recurrent layers find their state, and where they leave it
    last_state: int = 0

    @property
    def size(self) -> int:
        return len(self.slots) - self.start


_Piece = tuple[Stretch, Integers]  # the depths of those of its queries that lie in one block


class _Block(NamedTuple):
    queries: slice
    keys: Tensor
    mask: Tensor | None  # [queries, keys], additive; None if plainly causal


class CachedPass:
    """One forward pass over some stretches, laid end to end. It is the current layout while it runs."""

    def __init__(self, stretches: Sequence[Stretch], cache: Cache, device: torch.device) -> None:
        self.stretches, self.cache, self.device = stretches, cache, device
        self.has_pictures = any(stretch.last_seen is not None for stretch in stretches)
        self.is_decoding = all(stretch.size == 1 for stretch in stretches)
        self._written = self._send(np.concatenate([stretch.slots[stretch.start :] for stretch in stretches]))
        self._attention_calls, self._recurrent_calls = itertools.count(), itertools.count()
        self._decodings: dict[tuple[Reach, int, int], GroupedDecoding] = {}
        self._blocks: dict[Reach, list[_Block]] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, reach: Reach, scores: Scores) -> Tensor:
        """Take [1, heads, tokens, head size], and return [1, tokens, heads, head size]."""
        call, cache = next(self._attention_calls), self.cache
        keys = cache.keys[call].write(self._written, key[0].transpose(0, 1), cache.num_slots)
        values = cache.values[call].write(self._written, value[0].transpose(0, 1), cache.num_slots)
        if self.is_decoding:
            if (kind := (reach, query.size(1), key.size(1))) not in self._decodings:
                lowest = reach.lowest_depths(np.array([stretch.start for stretch in self.stretches])).clip(0)
                seen = [stretch.slots[first:] for stretch, first in zip(self.stretches, lowest, strict=True)]
                self._decodings[kind] = GroupedDecoding(seen, query, key.size(1))
            return self._decodings[kind].attend(query, keys, values, scores)
        if reach not in self._blocks:
            self._blocks[reach] = self._plan_blocks(reach, query.dtype)
        run, outputs = run_eager if scores.is_reshaped else run_sdpa, []
        for block in self._blocks[reach]:
            seen_keys, seen_values = (pool.index_select(0, block.keys).transpose(0, 1)[None] for pool in (keys, values))
            outputs.append(run(query[:, :, block.queries], seen_keys, seen_values, block.mask, scores).transpose(1, 2))
        return torch.cat(outputs, dim=1).contiguous()  # as some models demand

    def carry(self, run: Callable[[slice, int, Tensor | None], tuple[Tensor, Tensor]]) -> Tensor:
        """Return a recurrent layer's outputs, [tokens, ...], and keep its states.

        `run` takes some of the tokens, the number of equal rows that they form, and those rows' states, if they have
        any yet. It returns the outputs, [rows, tokens, ...], and the new states.
        """
        pool, outputs = self.cache.states[next(self._recurrent_calls)], []
        for tokens, firsts, lasts in self._equal_rows:
            states = None if firsts is None or pool.entries is None else pool.entries.index_select(0, firsts)
            output, states = run(tokens, len(lasts), states)
            pool.write(lasts, states, self.cache.num_states)
            outputs.append(output.flatten(0, 1))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    @functools.cached_property
    def _equal_rows(self) -> list[tuple[slice, Tensor | None, Tensor]]:
        groups, end = [], 0
        for (size, is_new), group in itertools.groupby(self.stretches, lambda own: (own.size, own.first_state is None)):
            rows = list(group)
            firsts = None if is_new else self._send(np.array([row.first_state for row in rows]))
            start, end = end, end + size * len(rows)
            groups.append((slice(start, end), firsts, self._send(np.array([row.last_state for row in rows]))))
        return groups

    def _plan_blocks(self, reach: Reach, dtype: torch.dtype) -> list[_Block]:
        blocks, end = [], 0
        for pieces in _cut_blocks(self.stretches, 256 if self.device.type == "cpu" else 1024):
            start, end = end, end + sum(len(depths) for _, depths in pieces)
            blocks.append(_Block(slice(start, end), *self._plan_block(pieces, reach, dtype)))
        return blocks

    def _plan_block(self, pieces: list[_Piece], reach: Reach, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        """Return the keys and the mask. That is made on the device, since its size is the square of a long prompt's."""
        limits = [_find_limits(stretch, depths, reach) for stretch, depths in pieces]
        spans = [np.arange(lowest[0], highest[-1] + 1) for lowest, highest in limits]  # the depths of each one's keys
        slots = np.concatenate([stretch.slots[span] for (stretch, _), span in zip(pieces, spans, strict=True)])
        lowest, highest = np.hstack(limits)
        if len(pieces) == 1 and (lowest == spans[0][0]).all() and np.array_equal(highest, spans[0]):
            return self._send(slots), None
        keys, firsts, places = np.unique(slots, return_index=True, return_inverse=True)
        numbers, is_own = np.arange(len(pieces)), np.zeros((len(pieces), len(keys)), np.bool_)
        is_own[numbers.repeat(list(map(len, spans))), places] = True
        sees = self._send(is_own)[self._send(numbers.repeat([len(depths) for _, depths in pieces]))]
        key_depths = self._send(np.concatenate(spans)[firsts])
        sees &= (key_depths >= self._send(lowest)[:, None]) & (key_depths <= self._send(highest)[:, None])
        return self._send(keys), make_mask(sees, dtype)

    def _send(self, values: np.ndarray) -> Tensor:
        return send(values, self.device)


def _find_limits(stretch: Stretch, depths: Integers, reach: Reach) -> tuple[Integers, Integers]:
    """Return the lowest and the highest depth that each of these queries sees."""
    highest = stretch.last_seen[depths] if reach.both_ways and stretch.last_seen is not None else depths
    return reach.lowest_depths(depths).clip(0), highest


def _cut_blocks(stretches: Sequence[Stretch], size: int) -> list[list[_Piece]]:
    """Return the depths of each block's queries. Short stretches join one block, unless they bring many keys."""
    blocks: list[list[_Piece]] = []
    for stretch in stretches:
        for start in range(stretch.start, len(stretch.slots), size):
            depths = np.arange(start, min(start + size, len(stretch.slots)))
            has_room = blocks and sum(len(own) for _, own in blocks[-1]) + len(depths) <= size
            if has_room and start - count_shared(stretch.slots, blocks[-1][-1][0].slots) <= size:
                blocks[-1].append((stretch, depths))
            else:
                blocks.append([(stretch, depths)])
    return blocks
