"""Shard a model over ranks that do not exist, and follow one rank's memory with PyTorch's FSDP2 tracker."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
from torch.testing._internal.distributed.fake_pg import FakeStore

import sft
from shardtune.model.load import quieten_transformers
from shardtune.options.training import TrainingOptions
from shardtune.world import World


@contextlib.contextmanager
def fake_ranks(num_ranks: int) -> Iterator[World]:
    """Make this process the first of so many. Enter it before `fake_weights`."""
    quieten_transformers()
    warnings.simplefilter("ignore")  # the tracker warns of its own bookkeeping
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=num_ranks)
    mesh = dist.init_device_mesh("cpu", (num_ranks,))
    with (
        mock.patch.object(dist, "init_device_mesh", lambda *_, **__: mesh),  # its rank numbers must be real
        mock.patch.object(dist.ProcessGroup, "set_timeout"),  # which the fake group lacks
    ):
        yield World(size=num_ranks)


@contextlib.contextmanager
def fake_weights(model: torch.nn.Module) -> Iterator[None]:
    """Give a model on the meta device fake tensors on the CPU. All that the block makes are fake too."""
    with FakeTensorMode(allow_non_fake_inputs=True):
        for module in model.modules():
            for name, weight in module.named_parameters(recurse=False):
                setattr(module, name, torch.nn.Parameter(torch.empty(weight.shape), weight.requires_grad))
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, torch.empty(buffer.shape))
        yield


def make_tracker(objective: Any, options: TrainingOptions) -> FSDPMemTracker:
    """Return a tracker that knows the sharded model, the weights that stay whole, and Adam's state."""
    optimizer = sft.build_optimizer(objective, options)
    for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
        optimizer.state[weight] = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
    tracker = FSDPMemTracker(objective, optimizer)
    tracker.track_inputs(tuple(weight for weight in objective.model.parameters() if not hasattr(weight, "device_mesh")))
    return tracker
