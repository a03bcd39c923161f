"""Place weights for FSDP to shard, and work with the shards: a rank's rows, and when the whole is gathered."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from shardtune.data.batching.packing import Batch
from shardtune.errors import UserError
from shardtune.model.copies import ComputeCopies
from shardtune.model.kernels.experts import quantize_experts
from shardtune.model.kernels.linear import quantize_layer
from shardtune.model.lockstep import keep_lockstep
from shardtune.model.parts import count_trained, find_other_modalities
from shardtune.world import World

B = TypeVar("B", bound=Batch)
_MOST_IN_ONE_GROUP = 2**26  # trained values; their gradients are 256 MiB


def local_part(tensor: Tensor) -> Tensor:
    """Return this rank's shard, sharing its memory."""
    with torch.no_grad():
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def is_placed(weight: Tensor) -> bool:
    """Return whether the weight was in the model when that was sharded."""
    return isinstance(weight, DTensor) or hasattr(weight, "stays_whole")


def count_shards(tensor: Tensor) -> int:
    return tensor.device_mesh.size(-1) if isinstance(tensor, DTensor) else 1


def find_shard(tensor: Tensor) -> int:
    """Return the number of the shard that this rank holds."""
    return tensor.device_mesh.get_local_rank(tensor.device_mesh.ndim - 1) if isinstance(tensor, DTensor) else 0


def find_local_rows(tensor: Tensor) -> slice:
    """Return which rows of the whole tensor this rank holds."""
    if not isinstance(tensor, DTensor):
        return slice(0, None)
    num_rows = -(-len(tensor) // count_shards(tensor))
    start = find_shard(tensor) * num_rows
    return slice(start, start + num_rows)


def take_local_rows(whole: Tensor, like: Tensor) -> Tensor:
    """Return the rows of `whole` that this rank holds of `like`."""
    return whole[find_local_rows(like)] if isinstance(like, DTensor) else whole


@torch.no_grad()
def gather_to_main(tensor: Tensor, world: World) -> Tensor | None:
    """Return a copy of the whole tensor in rank 0's host memory, and None elsewhere. Every rank must call this."""
    is_gathered = count_shards(tensor) > 1  # and so is a copy already
    if isinstance(tensor, DTensor):
        tensor = tensor.detach().to(world.device).full_tensor()  # type: ignore[attr-defined]
    return tensor.detach().to("cpu", copy=not is_gathered) if world.is_main else None


def iterate_micro_batches(root: Any, micro_batches: Sequence[B], reshard: bool, device: torch.device) -> Iterator[B]:
    """Yield the micro-batches on the device. Without `reshard`, weights are gathered and gradients reduced once."""
    for number, batch in enumerate(micro_batches, start=1):
        is_first, is_last = number == 1, number == len(micro_batches)
        if not reshard and is_first != is_last:
            root.set_requires_gradient_sync(is_last)
            root.set_reshard_after_backward(is_last)
        yield batch.to(device)
        root.copies.drop()


def reshard(root: Any) -> None:
    """Put the sharded weights back in their modules. A forward pass with no backward leaves some gathered."""
    root.copies.drop()
    for module in root.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


@contextlib.contextmanager
def keep_sharding(root: Any) -> Iterator[None]:
    """Leave the weights as the block found them. FSDP shards them again only at the end of a backward pass.

    Before that pass, the loss needs the root's weights gathered. After it, clipping and the update need the shards.
    """

    def count_sharded() -> int:
        return sum(isinstance(weight, DTensor) for weight in root.parameters())

    num_sharded, had_copies = count_sharded(), bool(root.copies)
    yield
    if had_copies:
        root.copies.make(of_layers_too=True)
    else:
        root.copies.drop()
    if count_sharded() != num_sharded:
        reshard(root)
    if count_sharded() > num_sharded:
        root.unshard()


class WeightPlacer:
    """Call `place` on each module just before it is sharded, and on the root last, which takes any layers left.

    Going a layer at a time keeps a rank from ever holding a converted copy of the whole model.
    """

    def __init__(self, model: Any, dtype: torch.dtype, reshard: bool, load_in_4bit: bool, world: World) -> None:
        """`model` is the transformers model.

        Without `reshard`, its frozen weights stay whole on every rank. On a lone rank, all do.
        """
        if load_in_4bit and reshard and torch.__version__ < "2.12":
            raise UserError("FSDP shards 4-bit weights only in torch 2.12 or newer. Upgrade, or use --reshard off.")
        self._dtype, self._reshard, self._load_in_4bit, self._world = dtype, reshard, load_in_4bit, world
        self._shards_weights = reshard or world.size > 1
        self._placed: set[nn.Module] = set()
        self._copies = ComputeCopies()
        self._whole = find_other_modalities(model)  # these stay where they were loaded
        for module in model.modules():
            if self._whole.intersection(module.parameters(recurse=False)):
                module.register_forward_pre_hook(functools.partial(_bring_to_device, world.device))
        wide_names = getattr(model, "_keep_in_fp32_modules_strict", None) or ()  # such as a router's bias
        self._wide = {
            weight
            for name, weight in model.named_parameters()
            if not weight.requires_grad and any(part in name for part in wide_names)
        }

    def list_groups(self, root: Any) -> list[nn.Module]:
        """Return the modules to shard: each layer and then the root, or the root alone where that gathers little.

        Each group costs the host two collectives and their hooks, which take longer than a small adapter's transfer.
        """
        num_trained = count_trained(root)
        num_frozen = sum(weight.numel() for weight in root.parameters() if not weight.requires_grad)
        is_little = not self._shards_weights or num_trained <= min(num_frozen, _MOST_IN_ONE_GROUP)
        return [root] if is_little and not self._reshard else [*root.list_layers(), root]

    def place(self, module: Any, is_root: bool) -> set[nn.Parameter]:
        """Make trainable weights fp32, and frozen ones the compute type or 4 bits. Return the `ignored_params`."""
        if is_root:
            module.copies = self._copies
            for layer in module.list_layers():
                if layer not in self._placed:
                    self.place(layer, is_root=False)
        else:
            self._prepare_layer(module)
        # Earlier calls have dealt with the others.
        weights = [each for each in module.parameters() if not isinstance(each, DTensor) and each not in self._whole]
        for weight in weights:
            self._place_weight(weight)
        if self._dtype != torch.float32 and not self._shards_weights:
            trained = {weight for weight in weights if weight.requires_grad and weight.ndim > 0}
            self._copies.add(module, trained, self._dtype, is_root)
        return self._whole

    def _place_weight(self, weight: Any) -> None:
        trains, is_scalar, is_wide = weight.requires_grad, weight.ndim == 0, weight in self._wide
        trains_in_place = trains and not self._shards_weights  # so it must not be the checkpoint's mapped memory
        if weight.is_floating_point():
            dtype = torch.float32 if trains or is_wide else self._dtype
            weight.data = weight.data.to(self._world.device, dtype, copy=trains_in_place)
        if trains_in_place:
            weight.data = weight.data.contiguous()
        if trains and is_scalar:
            weight.register_hook(functools.partial(_average_over_ranks, self._world))
        # A frozen base that stays gathered may as well never be cut up, and FSDP would round a wide weight.
        if trains_in_place or is_scalar or is_wide or not (trains or self._reshard):
            self._whole.add(weight)
            weight.stays_whole = True

    def _prepare_layer(self, layer: nn.Module) -> None:
        self._placed.add(layer)
        if self._load_in_4bit:
            quantize_layer(layer, self._world.device)
            quantize_experts(layer, self._world.device, self._dtype)
        if _has_separate_experts(layer):
            layer.register_forward_hook(_touch_every_weight)


def _average_over_ranks(world: World, gradient: Tensor) -> Tensor:
    """Reduce the gradient of a scalar weight, which FSDP can neither shard nor reduce."""
    keep_lockstep()
    dist.all_reduce(average := gradient / world.size)
    return average


def _bring_to_device(device: torch.device, module: nn.Module, _: Any) -> None:
    """Move a tower's weights to the device if it runs, as Gemma 3n's image and sound embeddings do even on text."""
    for weight in module.parameters(recurse=False):
        weight.data = weight.data.to(device)


def _has_separate_experts(layer: nn.Module) -> bool:
    lists = (module for name, module in layer.named_modules() if name.endswith("experts"))
    return any(isinstance(module, nn.ModuleList | nn.ModuleDict) for module in lists)


def _touch_every_weight(layer: nn.Module, _: Any, output: Any) -> Any:
    """Give an expert that saw no token a zero gradient. FSDP would leave it out, and ranks' reductions would differ."""
    if not torch.is_grad_enabled():
        return output
    zero = sum(parameter.flatten()[0] for parameter in layer.parameters() if parameter.requires_grad) * 0
    return output + zero if isinstance(output, Tensor) else (output[0] + zero, *output[1:])
