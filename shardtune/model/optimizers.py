"""The two optimizers whose libraries' own classes do not suit sharded weights: AdamW in 8 bits, and Muon.

Given sharded weights, torch's Muon adds the ranks' partial products in bf16, with collectives in every iteration, so
its update depends on the number of ranks. Here each matrix goes whole to one rank, and torch's Muon runs there.
"""

import re
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardtune.errors import UserError
from shardtune.model.kernels.quantize import list_stacks
from shardtune.model.sharding import count_shards, find_shard, local_part, take_local_rows
from shardtune.options.model import import_bitsandbytes

_MOMENTS = ("exp_avg", "exp_avg_sq")
_BLOCK = 256  # bitsandbytes' kernel gives this many values one scale
WORKING_BYTES = 24  # of Muon, for each value of the one weight that a rank is working on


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
        if not isinstance(weight, DTensor):
            return state
        for name in (f"{moment}_scales" for moment in _MOMENTS):
            padded = F.pad(state[name], (0, _count_blocks(weight, count_shards(weight)) - len(state[name])))
            sharded = DTensor.from_local(padded.to(device), weight.device_mesh, weight.placements)
            state[name] = sharded.full_tensor().cpu()
        return state

    def expect_state(self, weight: Tensor, step: int, num_saved_shards: int) -> dict[str, Any]:
        """Return an empty state, shaped as `export_state` gave it on `num_saved_shards` ranks."""
        num_shards = num_saved_shards if weight.ndim else 1
        scales = {
            f"{moment}_scales": torch.zeros(num_shards * _count_blocks(weight, num_shards)) for moment in _MOMENTS
        }
        return self.make_state(weight) | scales | {"step": step}

    def import_state(self, weight: Tensor, saved: dict[str, Any], num_saved_shards: int) -> None:
        """Take over what was read into `expect_state`. On another number of ranks, it is rounded once more."""
        state = self.state[weight] = dict(saved)
        local, num_saved_shards = local_part(weight), num_saved_shards if weight.ndim else 1
        for moment, table in zip(_MOMENTS, self.tables(local.device), strict=True):
            codes, scales = local_part(state[moment]).view(-1), saved[f"{moment}_scales"]
            own = state[f"{moment}_scales"] = local.new_zeros(-(-local.numel() // _BLOCK))
            if num_saved_shards == count_shards(weight):
                own.copy_(scales.view(num_saved_shards, -1)[find_shard(weight), : len(own)])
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


def find_hidden_matrices(layers: Iterable[nn.Module]) -> set[Tensor]:
    """Return the trained weights that Muon takes. One of fused experts is a matrix for each expert."""
    weights: set[Tensor] = set()
    for layer in layers:
        weights |= {getattr(module, name) for module, name in list_stacks(layer)}
        named = layer.named_parameters()
        weights |= {weight for name, weight in named if weight.ndim == 2 and not re.search("(?i)norm|bias|A_log", name)}
    return {weight for weight in weights if weight.requires_grad}


class Muon(torch.optim.Optimizer):
    """Muon for the layers' matrices, and AdamW for the rest. Its updates are scaled so that one rate serves both."""

    def __init__(
        self,
        groups: list[dict[str, Any]],
        layers: Iterable[nn.Module],
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        momentum: float = 0.95,
    ) -> None:
        """Muon takes the weights of `groups` that are matrices of the `layers`."""
        if not (matrices := find_hidden_matrices(layers)):
            raise UserError("--optim muon updates the matrices of decoder layers, and none trains. Use --optim adamw.")
        parts = [
            group | {"params": weights, "is_muon": is_muon, "momentum": momentum}
            for group in groups
            for is_muon in (True, False)
            if (weights := [weight for weight in group["params"] if (weight in matrices) == is_muon])
        ]
        self._adamw = torch.optim.AdamW(parts, lr=lr, betas=betas, fused=True)
        super().__init__(self._adamw.param_groups, dict(self._adamw.defaults))

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Every rank must call this."""
        # Loading a state dict replaces both.
        self._adamw.param_groups = [group for group in self.param_groups if not group["is_muon"]]
        self._adamw.state = self.state
        self._adamw.step()
        for group in (group for group in self.param_groups if group["is_muon"]):
            # Matrices that ranks work on at the same time are of like size.
            weights = sorted((weight for weight in group["params"] if weight.grad is not None), key=torch.numel)
            shared = [weight for weight in weights if weight.ndim == 2 and count_shards(weight) > 1]
            size = count_shards(shared[0]) if shared else 1
            turns = [shared[start : start + size] for start in range(0, len(shared), size)]
            for turn in turns + [[weight] for weight in weights if weight.ndim > 2 or count_shards(weight) == 1]:
                directions = [self._advance(weight, group["momentum"]) for weight in turn]
                for weight, change in zip(turn, _find_changes(turn, directions, group["lr"]), strict=True):
                    local = local_part(weight)
                    local.mul_(1 - group["lr"] * group["weight_decay"]).add_(change.to(local.device).view_as(local))

    def _advance(self, weight: Any, momentum: float) -> Tensor:
        """Return this rank's part of Nesterov's direction, on the device, and in bf16 as torch's Muon takes it."""
        state = self.state[weight] = self.state[weight] or {"momentum_buffer": torch.zeros_like(weight)}
        gradient, mean = local_part(weight.grad), local_part(state["momentum_buffer"])
        direction = gradient.lerp(mean.lerp_(gradient, 1 - momentum), momentum).bfloat16()
        return direction.to(weight.device_mesh.device_type) if hasattr(weight, "device_mesh") else direction


def _find_changes(weights: list[Any], directions: list[Tensor], lr: float) -> list[Tensor]:
    """Return the change to this rank's part of each weight. Rank i of the sharding group works on the i-th."""
    if weights[0].ndim > 2 or count_shards(weights[0]) == 1:  # a shard of experts holds whole matrices
        return [_orthogonalise(directions[0], lr)]
    group, size = weights[0].device_mesh.get_group(weights[0].device_mesh.ndim - 1), count_shards(weights[0])
    num_rows, num_columns = weights[group.rank()].shape if group.rank() < len(weights) else (0, 0)
    shard_rows = -(-num_rows // size)
    theirs = [len(range(num_rows)[rank * shard_rows : (rank + 1) * shard_rows]) * num_columns for rank in range(size)]
    own = [direction.numel() for direction in directions] + [0] * (size - len(weights))
    sent, whole = torch.cat([each.flatten() for each in directions]), directions[0].new_empty(num_rows, num_columns)
    dist.all_to_all_single(whole.view(-1), sent, theirs, own, group)
    changes = torch.empty_like(sent, dtype=torch.float32)
    dist.all_to_all_single(changes, _orthogonalise(whole, lr).flatten(), own, theirs, group)
    return list(changes.split(own)[: len(weights)])


def _orthogonalise(direction: Tensor, lr: float) -> Tensor:
    """Return the step that torch's Muon takes from zero in this direction, for a matrix or a stack of them."""
    change = torch.zeros_like(direction, dtype=torch.float32)
    pairs = [(change, direction)] if change.ndim == 2 else zip(change, direction, strict=True)
    for matrix, gradient in pairs:
        if matrix.numel():
            matrix.grad = gradient.float()
            torch.optim.Muon([matrix], lr, weight_decay=0, momentum=0, adjust_lr_fn="match_rms_adamw").step()
            matrix.grad = None
    return change
