"""Give our Muon on sharded weights, and torch's optimizers on whole ones, the same gradients."""

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor, init_device_mesh

from shardtune.model.optimizers import Muon

MATRICES = {"wide": (6, 20), "tall": (21, 8), "square": (8, 8), "one_row": (1, 8), "odd": (7, 5)}
SHAPES = MATRICES | {"experts": (3, 6, 10), "norm": (8,), "experts_bias": (3, 6), "convolution": (8, 1, 4)}


def measure_errors(world, mesh_shape):
    """Return how far each weight ends from torch's, as a share of its change."""
    torch.manual_seed(0)
    start = {name: torch.randn(shape) for name, shape in (SHAPES | {"head": (9, 8)}).items()}
    layer = nn.ModuleDict({name: nn.Module() for name in start})
    for name, value in start.items():
        layer[name].weight = nn.Parameter(value.clone())
    mesh = init_device_mesh("cpu", mesh_shape, mesh_dim_names=("replicate", "shard")[-len(mesh_shape) :])
    for module in layer.values():
        fully_shard(module, mesh=mesh)
    hidden = nn.ModuleDict({name: layer[name] for name in SHAPES})
    ours = Muon([{"params": list(layer.parameters()), "weight_decay": 0.1}], [hidden], lr=0.1)

    whole = {name: value.clone() for name, value in start.items()}
    experts = list(whole["experts"])
    theirs = [
        torch.optim.Muon([*map(whole.get, MATRICES), *experts], 0.1, 0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([whole[name] for name in whole.keys() - {*MATRICES, "experts"}], 0.1, weight_decay=0.1),
    ]
    for _ in range(3):
        for name, value in whole.items():
            value.grad, weight = torch.randn_like(value), layer[name].weight
            weight.grad = distribute_tensor(value.grad.clone(), mesh, weight.placements, src_data_rank=None)
        for expert, gradient in zip(experts, whole["experts"].grad, strict=True):
            expert.grad = gradient
        for optimizer in (ours, *theirs):
            optimizer.step()
    return {
        name: ((layer[name].weight.full_tensor() - value).norm() / (value - start[name]).norm()).item()
        for name, value in whole.items()
    }
