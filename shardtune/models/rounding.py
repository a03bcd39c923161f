"""Round trained weights to 16 bits without losing their training.

Most updates of a fine-tune are smaller than half the gap between two 16-bit numbers, so rounding to the nearest sends
them back to the base. Here each value goes up or down with the chances that leave its mean unchanged. Its draw follows
from the tensor's name and its place in the whole tensor, so every device and number of ranks gives the same result.
"""

import functools
import zlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

_NUM_DRAWS = 1_048_573  # they repeat after this many values; a prime, so never in step with a tensor's rows


@torch.no_grad()
def round_stochastically(values: Tensor, dtype: torch.dtype, name: str, offset: int = 0) -> Tensor:
    """Return a copy in `dtype`, in which a value that `dtype` holds exactly is unchanged.

    `values` are the part of the tensor `name` that begins `offset` values into it.
    """
    rounded = values.to(dtype, copy=True, memory_format=torch.contiguous_format)
    if dtype.itemsize != 2 or values.dtype == dtype:
        return rounded
    exact = values.reshape(-1)
    for part, draws in _draw(name, offset, exact):
        nearest = rounded.view(-1)[part]
        error = exact[part].float() - nearest
        other = _step(nearest, away_from_zero=exact[part].float().abs() > nearest.abs())
        nearest.copy_(torch.where(draws < error / (other.float() - nearest), other, nearest))
    return rounded


@torch.no_grad()
def dither(values: Tensor, dtype: torch.dtype, name: str, offset: int = 0, sign: int = 1) -> None:
    """Move fp32 `values`, in place, by a random part of half a gap of `dtype`. A `sign` of -1 moves them back.

    A value of `dtype` still rounds to itself. But after any update, rounding to the nearest is rounding stochastically,
    so a forward pass in `dtype` sees small updates, at no cost in a step.
    """
    flat = values.view(-1)
    furthest = 0.5 - torch.finfo(torch.float32).eps / torch.finfo(dtype).eps  # a tie might go to the neighbour
    for part, draws in _draw(name, offset, flat):
        nearest = flat[part].to(dtype)
        gap = _step(nearest, away_from_zero=draws >= 0.5).float() - nearest
        shift = (draws - 0.5).abs().clamp(max=furthest) * gap
        flat[part] += sign * torch.where((nearest != 0) & shift.isfinite(), shift, 0)


def _step(values: Tensor, away_from_zero: Tensor) -> Tensor:
    """Return the next 16-bit numbers, whose bits are one more or one less."""
    bits = values.view(torch.int16)
    return torch.where(away_from_zero, bits + 1, bits - 1).view(values.dtype)


def _draw(name: str, offset: int, flat: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield the parts of a flat tensor, each with a number in [0, 1) for each of its values."""
    first = (zlib.crc32(name.encode()) + offset) % _NUM_DRAWS
    draws = _list_draws(flat.device)[first : first + _NUM_DRAWS]
    for start in range(0, len(flat), _NUM_DRAWS):
        yield slice(start, start + _NUM_DRAWS), draws[: len(flat) - start]


@functools.cache
def _list_draws(device: torch.device) -> Tensor:
    """Return the draws twice over. RandomState, unlike Generator, promises the same in every NumPy version."""
    draws = torch.from_numpy(np.random.RandomState(0).randint(2**24, size=_NUM_DRAWS)) / 2**24
    return draws.float().repeat(2).to(device)
