"""Recompute layers in the backward pass. For long rows, run their MLPs in tiles and keep their inputs on the host."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu

from shardtune.model.activations import NUM_TILES, find_tiled
from shardtune.model.kernels.layout import CURRENT, follow
from shardtune.model.kernels.recompute import recompute
from shardtune.model.memory_plan import MemoryPlan


def list_recomputers(
    layers: list[nn.Module], may_grow: bool, get_state: Callable[[], tuple[MemoryPlan, int]]
) -> dict[nn.Module, Callable[..., Any]]:
    """Return the layers that may be recomputed, each with its `checkpoint_fn`.

    `get_state` gives the plan in force and the running micro-batch's tokens. If the plan `may_grow` to more layers,
    all of them are returned.
    """

    def run(index: int, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        memory, num_tokens = get_state()
        if index not in memory.list_recomputed(num_tokens, len(layers)):
            return layer(*args, **kwargs)
        call = functools.partial(_call_layer, CURRENT.get(), memory.tiles(num_tokens), layer, kwargs)
        if not torch.is_grad_enabled():
            return call(*args)
        # The hooks meet only the inputs. They are not pinned: that allocator rounds up to a power of two, and keeps it.
        with save_on_cpu() if memory.offloads_inputs(num_tokens) else contextlib.nullcontext():
            return recompute(call, *args)

    indices = range(len(layers)) if may_grow else get_state()[0].recomputed_layers
    return {layers[index]: functools.partial(run, index) for index in indices}


def _call_layer(layout: Any, tiles: bool, layer: nn.Module, kwargs: dict[str, Any], *args: Any) -> Any:
    with follow(layout), _tile_mlps(layer) if tiles else contextlib.nullcontext():
        return layer(*args, **kwargs)


@contextlib.contextmanager
def _tile_mlps(layer: nn.Module) -> Iterator[None]:
    mlps = find_tiled(layer)
    try:
        for name, mlp in mlps.items():
            layer.set_submodule(name, _Tiled(mlp))
        yield
    finally:
        for name, mlp in mlps.items():
            layer.set_submodule(name, mlp)


class _Tiled(nn.Module):
    """Calls an MLP on one stretch of the tokens at a time, and again on each in the backward pass."""

    def __init__(self, mlp: nn.Module) -> None:
        super().__init__()
        self.mlp = mlp

    @torch.compiler.disable
    def forward(self, *inputs: Tensor) -> Tensor:
        """Each input is [..., tokens, any]. Experts also take each token's choices, and their weights."""
        tiles = zip(*(tensor.chunk(NUM_TILES, dim=-2) for tensor in inputs), strict=True)
        return torch.cat([recompute(self._run_tile, *tile) for tile in tiles], dim=-2)

    def _run_tile(self, *tile: Tensor) -> Tensor:
        return self.mlp(*(tensor.contiguous() for tensor in tile))  # a stretch of padded rows has gaps
