"""AdamW with its state in 8 bits, on sharded weights."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardtune.kernels.quantize import import_bitsandbytes
from shardtune.sharding.fsdp import count_shards, local_part, take_local_rows

_MOMENTS = ("exp_avg", "exp_avg_sq")
_BLOCK = 256  # bitsandbytes' kernel gives this many values one scale


class AdamW8bit(torch.optim.Optimizer):
    """bitsandbytes' update on each rank's shards. Its own optimizer classes do not take sharded weights."""

    def __init__(self, groups: list[dict[str, Any]], lr: float, betas: tuple[float, float] = (0.9, 0.999)) -> None:
        super().__init__(groups, {"lr": lr, "betas": betas, "weight_decay": 0.0})
        self.kernels = import_bitsandbytes("--optim adamw_8bit")
        self._tables: dict[torch.device, list[Tensor]] = {}

    def tables(self, device: torch.device) -> list[Tensor]:
        """Return, for each moment, the 256 values that a code stands for."""
        if device not in self._tables:
            self._tables[device] = [self.kernels.create_dynamic_map(signed=sign).to(device) for sign in (True, False)]
        return self._tables[device]

    def make_state(self, weight: Tensor) -> dict[str, Any]:
        num_blocks = -(-local_part(weight).numel() // _BLOCK)
        scales = {f"{moment}_scales": local_part(weight).new_zeros(num_blocks) for moment in _MOMENTS}
        return {"step": 0, **scales, **{moment: torch.zeros_like(weight, dtype=torch.uint8) for moment in _MOMENTS}}

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                state = self.state[weight] = self.state[weight] or self.make_state(weight)
                state["step"] += 1
                if (local := local_part(weight)).numel():
                    codes = [local_part(state[moment]) for moment in _MOMENTS]
                    scales = [state[f"{moment}_scales"] for moment in _MOMENTS]
                    self.kernels.optimizer_update_8bit_blockwise(
                        "adam", local_part(weight.grad), local, *codes, *group["betas"], 0.0, 0.0, 1e-8, state["step"],
                        group["lr"], *self.tables(local.device), *scales, group["weight_decay"],
                    )  # fmt: skip

    def export_state(self, weight: Any, device: torch.device) -> dict[str, Any]:
        """Return a weight's state with all shards' scales, each padded to the first's. Every rank must call this."""
        state = dict(self.state[weight])
        for name in (f"{moment}_scales" for moment in _MOMENTS if isinstance(weight, DTensor)):
            padded = F.pad(state[name], (0, _count_blocks(weight, count_shards(weight)) - len(state[name])))
            state[name] = (
                DTensor.from_local(padded.to(device), weight.device_mesh, weight.placements).full_tensor().cpu()
            )
        return state

    def expect_state(self, weight: Tensor, step: int, num_saved_shards: int) -> dict[str, Any]:
        """Return an empty state, shaped as `export_state` gave it on `num_saved_shards` ranks."""
        num_shards = num_saved_shards if isinstance(weight, DTensor) else 1
        scales = {
            f"{moment}_scales": torch.zeros(num_shards * _count_blocks(weight, num_shards)) for moment in _MOMENTS
        }
        return self.make_state(weight) | scales | {"step": step}

    def import_state(self, weight: Tensor, saved: dict[str, Any], num_saved_shards: int) -> None:
        """Take over what was read into `expect_state`. On another number of ranks, it is rounded once more."""
        state = self.state[weight] = dict(saved)
        local, num_saved_shards = local_part(weight), num_saved_shards if isinstance(weight, DTensor) else 1
        for moment, table in zip(_MOMENTS, self.tables(local.device), strict=True):
            codes, scales = local_part(state[moment]).view(-1), saved[f"{moment}_scales"]
            own = state[f"{moment}_scales"] = local.new_zeros(-(-local.numel() // _BLOCK))
            if num_saved_shards == count_shards(weight):
                shard = (
                    weight.device_mesh.get_local_rank(weight.device_mesh.ndim - 1) if isinstance(weight, DTensor) else 0
                )
                own.copy_(scales.view(num_saved_shards, -1)[shard, : len(own)])
            elif len(codes):  # blocks start at each shard's first value, so other shards need other scales
                first = take_local_rows(torch.arange(len(weight)), weight)[0] * (weight.numel() // len(weight))
                places, shard_size = first + torch.arange(len(codes)), _count_values(weight, num_saved_shards)
                factors = scales.view(num_saved_shards, -1)[places // shard_size, places % shard_size // _BLOCK]
                values = table[codes.long()] * factors.to(table.device)
                new_codes, found = self.kernels.quantize_blockwise(values, code=table, blocksize=_BLOCK)
                codes.copy_(new_codes)
                own.copy_(found.absmax)


def _count_values(weight: Tensor, num_shards: int) -> int:
    """Return the size of the first, and so largest, shard."""
    return -(-len(weight) // num_shards) * (weight.numel() // len(weight)) if weight.ndim else 1


def _count_blocks(weight: Tensor, num_shards: int) -> int:
    return -(-_count_values(weight, num_shards) // _BLOCK)
