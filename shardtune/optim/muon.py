"""Muon for the layers' matrices and AdamW for all other weights, as one optimizer on sharded weights.

Given sharded weights, torch's Muon adds the ranks' partial products in bf16, with collectives in every iteration, so
its update depends on the number of ranks. Here each matrix goes whole to one rank, and torch's Muon runs there.
"""

import re
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardtune.errors import UserError
from shardtune.kernels.quantize import list_stacks
from shardtune.sharding.fsdp import count_shards, local_part

WORKING_BYTES = 24  # for each value of the one weight that a rank is working on


def find_hidden_matrices(layers: Iterable[nn.Module]) -> set[Tensor]:
    """Return the trained weights that Muon takes. One of fused experts is a matrix for each expert."""
    weights: set[Tensor] = set()
    for layer in layers:
        weights |= {getattr(module, name) for module, name in list_stacks(layer)}
        named = layer.named_parameters()
        weights |= {weight for name, weight in named if weight.ndim == 2 and not re.search("(?i)norm|bias|A_log", name)}
    return {weight for weight in weights if weight.requires_grad}


class Muon(torch.optim.Optimizer):
    """Its updates are scaled to the size of AdamW's, so one learning rate and weight decay serve both."""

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
    for matrix, gradient in zip(change, direction, strict=True) if change.ndim > 2 else [(change, direction)]:
        if matrix.numel():
            matrix.grad = gradient.float()
            torch.optim.Muon([matrix], lr, weight_decay=0, momentum=0, adjust_lr_fn="match_rms_adamw").step()
            matrix.grad = None
    return change
