"""The weights as an export holds them, which is also how every evaluation sees them.

Trained weights are fp32, and an export is mostly in 16 bits. When a run computes in its source's own 16-bit type, as on
a GPU, they are dithered, and each forward pass, evaluation and export has the very same values. Otherwise an export
rounds them stochastically, and so does each evaluation, for as long as it lasts.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardtune.models.rounding import dither, round_stochastically
from shardtune.sharding.fsdp import find_local_rows, gather_to_main, local_part
from shardtune.world import World


class ShippedWeights:
    """Create it before sharding, while the weights still have the source's types."""

    def __init__(
        self,
        name_weights: Callable[[], dict[str, Tensor]],
        source_dtype: torch.dtype,
        compute_dtype: torch.dtype,
        dtype: torch.dtype,
        keeps_wide_weights: bool,
        world: World,
    ) -> None:
        """With `keeps_wide_weights`, buffers and what the source holds in another type than the rest keep theirs."""
        self._name_weights, self._dtype, self._world = name_weights, dtype, world
        self._source_dtype, weights = source_dtype, name_weights()
        self.is_dithered = compute_dtype == source_dtype and source_dtype.itemsize == 2
        self._own_dtypes = {
            name: weight.dtype
            for name, weight in weights.items()
            if not weight.is_floating_point()
            or (keeps_wide_weights and (weight.dtype != source_dtype or not isinstance(weight, nn.Parameter)))
        }
        self._frozen = {name for name, weight in weights.items() if not weight.requires_grad}
        # Sharding converts a frozen weight to the compute type, which may not hold it. These stay as loaded.
        self._sources = {
            name: weights[name].data if world.is_main else None
            for name in self._frozen
            if isinstance(weights[name], nn.Parameter) and compute_dtype not in (weights[name].dtype, torch.float32)
        }

    def match_dither(self, was_dithered: bool) -> None:
        """Put the dither into the sharded weights that train, or take it out, if they came otherwise."""
        if was_dithered == self.is_dithered:
            return
        for name, weight in _list_distinct(self._name_weights()).items():
            if weight.requires_grad and name not in self._own_dtypes:
                dither(local_part(weight), self._source_dtype, name, _find_offset(weight), -1 if was_dithered else 1)

    def gather(self) -> dict[str, Tensor]:
        """Return the whole weights on rank 0's CPU. Every rank must call this.

        They are rounded before they are gathered. torch's helper would gather fp32 copies, and tied weights twice.
        """
        weights, gathered = self._name_weights(), dict[Tensor, Any]()
        for name, weight in _list_distinct(weights).items():
            if name in self._sources and not weight.requires_grad:
                source = self._sources[name]
                gathered[weight] = source if source is None else source.to(self._own_dtypes.get(name, self._dtype))
                continue
            rounded = self._round(name, weight)
            if isinstance(weight, DTensor):
                rounded = DTensor.from_local(
                    rounded.to(self._world.device), weight.device_mesh, weight.placements,
                    shape=weight.shape, stride=weight.stride(),
                )  # fmt: skip
            gathered[weight] = gather_to_main(rounded, self._world)
        return {name: gathered[weight] for name, weight in weights.items()}

    @contextlib.contextmanager
    def put_in_place(self) -> Iterator[None]:
        """Give the sharded weights their exported values for the block. The exact ones wait in the gradients' room."""
        is_seen_already = self._dtype == torch.float32 or (self.is_dithered and self._dtype == self._source_dtype)
        exact = {}
        if not is_seen_already:
            for name, weight in _list_distinct(self._name_weights()).items():
                is_untouched = self._is_frozen(name, weight) and self._dtype == self._source_dtype
                if name not in self._own_dtypes and not is_untouched:
                    exact[weight] = local_part(weight.detach()).clone()
                    local_part(weight.detach()).copy_(self._round(name, weight))
        try:
            yield
        finally:
            for weight, values in exact.items():
                local_part(weight.detach()).copy_(values)

    def _round(self, name: str, weight: Tensor) -> Tensor:
        """Return this rank's part of a weight as it is exported."""
        values = local_part(weight.detach())
        if name in self._own_dtypes or self._is_frozen(name, weight):
            return values.to(self._own_dtypes.get(name, self._dtype))
        if self.is_dithered:
            values = values.to(self._source_dtype)
        return round_stochastically(values, self._dtype, name, _find_offset(weight))

    def _is_frozen(self, name: str, weight: Tensor) -> bool:
        return name in self._frozen and not weight.requires_grad


def _list_distinct(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the weights, and one that is tied under its first name only."""
    names: dict[Tensor, str] = {}
    for name, weight in weights.items():
        names.setdefault(weight, name)
    return {name: weight for weight, name in names.items()}


def _find_offset(weight: Tensor) -> int:
    """Return how many values of the whole weight come before this rank's."""
    return find_local_rows(weight).start * weight.shape[1:].numel()
