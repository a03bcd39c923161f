"""Seeded choices of rows: held out, repeated by weight, or drawn from a buffer.

They come from a hash written out here, since libraries may change their generators between releases.
"""

from typing import Any

import numpy as np
import numpy.typing as npt

from shardtune.data.store import Indices, Store
from shardtune.errors import UserError

_MASK = (1 << 64) - 1
HOLD_OUT, WEIGHT, FILE_ORDER, BUFFER = range(4)  # each use gets its own sequence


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


def select_rows(stores: list[Store], weights: list[float], fraction: float, seed: int) -> tuple[Indices, Indices]:
    """Return the training rows and the held-out rows, numbered through the stores in order.

    Rows are held out before any is repeated, and the pieces of one long text stay on one side.
    """
    keys = [_draw_each(store.origins, seed, HOLD_OUT, entry) for entry, store in enumerate(stores)] if fraction else []
    if fraction:
        distinct = np.unique(np.concatenate(keys))
        if len(distinct) < 2:
            raise UserError("--eval_fraction needs at least two rows, and the training data has one. Remove it.")
        limit = distinct[min(max(round(fraction * len(distinct)), 1), len(distinct) - 1)]
    train, held_out, first = [], [], 0
    for entry, (store, weight) in enumerate(zip(stores, weights, strict=True)):
        is_held = keys[entry] < limit if fraction else np.zeros(len(store), dtype=np.bool_)
        rows = np.flatnonzero(~is_held)
        train.append(first + np.tile(rows, int(weight)))
        if weight % 1:
            count = max(round(weight % 1 * len(rows)), int(weight < 1))
            train.append(first + np.sort(rows[np.argsort(_draw_each(rows, seed, WEIGHT, entry))[:count]]))
        held_out.append(first + np.flatnonzero(is_held))
        first += len(store)
    return np.concatenate(train), np.concatenate(held_out)
