"""Seeded choices of rows: held out, repeated by weight, or drawn from a buffer.

They come from a hash written out here, since libraries may change their generators between releases.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from shardtune.data.prompts import group_by_prompt
from shardtune.data.store import Indices, Store
from shardtune.errors import UserError

_MASK = (1 << 64) - 1
_BLOCK_ROWS = 1 << 14  # hashed at a time, so that the hash's temporaries stay in the cache
HOLD_OUT, WEIGHT, FILE_ORDER, BUFFER = range(4)  # each use gets its own sequence
_ONE_ROW = "--eval_fraction needs at least two rows, and the training data has one. Remove it."
_Flags = npt.NDArray[np.bool_]  # one for each row of a store


def _mix(value: Any) -> Any:
    """SplitMix64's step, for an int or an array of uint64."""
    value = (value + 0x9E3779B97F4A7C15) & _MASK
    value = ((value ^ (value >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    value = ((value ^ (value >> 27)) * 0x94D049BB133111EB) & _MASK
    return value ^ (value >> 31)


def draw(*numbers: int) -> int:
    """Return 64 bits that depend on `numbers` alone."""
    value = 0
    for number in numbers:
        value = _mix(value ^ (number & _MASK))
    return value


def _draw_each(values: Indices, *numbers: int) -> npt.NDArray[np.uint64]:
    return _mix(values.astype(np.uint64) ^ np.uint64(draw(*numbers)))


def count_copies(weight: float, *numbers: int) -> int:
    """Round `weight` up or down at random, so that its mean is kept."""
    return int(weight) + (draw(*numbers) < weight % 1 * 2**64)


def hold_out(stores: list[Store], fraction: float, seed: int, split: str) -> list[_Flags]:
    """Flag each store's held-out rows. The pieces of one long text stay on one side, under either --eval_split."""
    if not fraction:
        return [np.zeros(len(store), np.bool_) for store in stores]
    return _hold_out_prompts(stores, fraction, seed) if split == "prompts" else _hold_out_rows(stores, fraction, seed)


def select_rows(held: list[_Flags], weights: list[float], seed: int) -> tuple[Indices, Indices]:
    """Return the training rows, repeated by weight, and the `held` rows, numbered through the stores in order."""
    train, held_out, first = [], [], 0
    for entry, (is_held, weight) in enumerate(zip(held, weights, strict=True)):
        train += [(first, ~is_held)] * int(weight)
        if weight % 1:
            count = max(round(weight % 1 * np.count_nonzero(~is_held)), int(weight < 1))
            train.append((first, _choose(~is_held, count, seed, WEIGHT, entry)))
        held_out.append((first, is_held))
        first += len(is_held)
    return _list_rows(train), _list_rows(held_out)


def _hold_out_prompts(stores: list[Store], fraction: float, seed: int) -> list[_Flags]:
    """Flag the groups whose first rows draw the lowest keys, and pass over any that there is no room for."""
    inputs, drawn, num_rows = [], [], 0
    for entry, store in enumerate(stores):
        origins, places = np.unique(store.origins, return_inverse=True)
        inputs.append(num_rows + places)
        drawn.append(_draw_each(origins, seed, HOLD_OUT, entry))
        num_rows += len(origins)
    if num_rows < 2:
        raise UserError(_ONE_ROW)
    groups = group_by_prompt(stores, inputs, fraction)
    firsts, sizes = np.unique(groups.first[~groups.is_greeting], return_counts=True)
    order = np.argsort(np.concatenate(drawn)[firsts], kind="stable")
    room = count = min(max(round(fraction * num_rows), 1), num_rows - 1)
    chosen = []
    for group in order:
        if sizes[group] <= room:
            chosen.append(group)
            room -= sizes[group]
        if not room:
            break
    if not chosen and sizes.min() <= min(max(2 * count, num_rows / 4), num_rows / 2):
        chosen = [order[sizes[order].argmin()]]
    if sizes[chosen].sum() < count / 4:
        raise UserError(
            f"--eval_fraction {fraction:g} cannot hold out about {count:,} of {num_rows:,} rows and keep each prompt "
            f"on one side: {sizes.max():,} rows have the same prompt, and the prompts number {len(sizes):,}. "
            "Give --eval_dataset instead, or --eval_split rows to evaluate on prompts that are also trained."
        )
    is_held = np.isin(groups.first, firsts[chosen])
    return [is_held[own] for own in inputs]


def _hold_out_rows(stores: list[Store], fraction: float, seed: int) -> list[_Flags]:
    """Flag the rows whose origins draw the lowest keys. Keys are drawn twice, which saves holding a second copy."""

    def draw_keys(entry: int) -> Iterator[npt.NDArray[np.uint64]]:
        return (_draw_each(origins, seed, HOLD_OUT, entry) for _, origins in _split(stores[entry].origins))

    entries = range(len(stores))
    keys = _join((block for entry in entries for block in draw_keys(entry)), sum(map(len, stores)), np.uint64)
    keys.sort()
    repeats = np.flatnonzero(keys[1:] == keys[:-1])
    num_origins = len(keys) - len(repeats)
    if num_origins < 2:
        raise UserError(_ONE_ROW)
    count = min(max(round(fraction * num_origins), 1), num_origins - 1)
    limit = keys[count + np.searchsorted(repeats - np.arange(len(repeats)), count)]  # steps over the repeats below it
    return [_join((block < limit for block in draw_keys(entry)), len(stores[entry]), np.bool_) for entry in entries]


def _choose(is_free: _Flags, count: int, *numbers: int) -> _Flags:
    """Flag the `count` free rows that draw the lowest keys. No two rows draw the same."""
    if count >= (num_free := int(np.count_nonzero(is_free))):
        return is_free

    def draw_keys() -> Iterator[tuple[npt.NDArray[np.uint64], _Flags]]:
        return ((_draw_each(start + np.arange(len(free)), *numbers), free) for start, free in _split(is_free))

    keys = _join((block[free] for block, free in draw_keys()), num_free, np.uint64)
    keys.partition(count)
    return _join((free & (block < keys[count]) for block, free in draw_keys()), len(is_free), np.bool_)


def _list_rows(parts: list[tuple[int, _Flags]]) -> Indices:
    """Return the flagged rows' numbers. Each part comes with the number of its first row."""
    blocks = (first + start + np.flatnonzero(block) for first, flags in parts for start, block in _split(flags))
    return _join(blocks, sum(int(np.count_nonzero(flags)) for _, flags in parts), np.int64)


def _split(values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    return ((start, values[start : start + _BLOCK_ROWS]) for start in range(0, len(values), _BLOCK_ROWS))


def _join(blocks: Iterator[np.ndarray], size: int, dtype: type[np.generic]) -> np.ndarray:
    """Concatenate, holding one block at a time."""
    joined, start = np.empty(size, dtype), 0
    for block in blocks:
        joined[start : start + len(block)] = block
        start += len(block)
    return joined
