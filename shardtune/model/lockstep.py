"""Keep the ranks in lockstep through the self-check's passes, so that one which raises leaves none hanging.

Like the process group, the mode is the whole process's: on a GPU, the backward pass runs in another thread.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from shardtune.errors import UserError, summarise
from shardtune.world import World

_ranks_in_lockstep: World | None = None


class Mismatch(Exception):
    """In the self-check, a path raised on some rank or gave another result. Every rank raises it, with one reason."""


@contextlib.contextmanager
def in_lockstep(root: nn.Module, world: World) -> Iterator[None]:
    """Turn an exception on any one rank into a Mismatch on all, and forget `root`'s pass. Every rank must enter."""
    global _ranks_in_lockstep
    _ranks_in_lockstep = world
    try:
        try:
            yield
        except (Mismatch, torch.OutOfMemoryError):
            raise
        except Exception as error:
            keep_lockstep(str(error) if isinstance(error, UserError) else summarise(error))
        keep_lockstep()
    except Mismatch:
        _ranks_in_lockstep = None
        abandon_pass(root, world)
        raise
    finally:
        _ranks_in_lockstep = None


def keep_lockstep(failure: str | None = None) -> None:
    """Within `in_lockstep`, raise Mismatch on every rank if one has met a `failure`. Otherwise do nothing.

    This precedes each collective of a pass, so a rank that has raised meets the others here before they hang.
    """
    if _ranks_in_lockstep and (failure := _ranks_in_lockstep.find_failure(failure)):
        raise Mismatch(failure)


@dataclasses.dataclass
class _Collective:
    """One of FSDP's collectives, as it is by default, after `keep_lockstep`."""

    function: Callable[..., Any]

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        buffer = torch.empty(*size, dtype=dtype, device=device)  # first, since this is what may fail
        keep_lockstep()  # where the all-reduce has no hook of its own, FSDP comes here before it
        return buffer

    def __call__(self, **arguments: Any) -> Any:
        keep_lockstep()
        tensors = [arguments.pop(name) for name in ("output_tensor", "input_tensor", "tensor") if name in arguments]
        return self.function(*tensors, **arguments)


def guard_collectives(root: nn.Module) -> None:
    """Let FSDP's collectives take part in the self-check's lockstep."""
    is_renamed = hasattr(dist, "all_gather_single")  # since torch 2.13
    gather = dist.all_gather_single if is_renamed else dist.all_gather_into_tensor
    scatter = dist.reduce_scatter_single if is_renamed else dist.reduce_scatter_tensor
    for module in root.modules():
        if isinstance(module, FSDPModule):
            module.set_custom_all_gather(_Collective(gather))  # type: ignore[arg-type]
            module.set_custom_reduce_scatter(_Collective(scatter))  # type: ignore[arg-type]
            if hasattr(module, "set_custom_all_reduce"):  # torch 2.16 calls nothing else of ours for --shard_size 1
                with contextlib.suppress(ValueError):  # the mesh has no replicas
                    module.set_custom_all_reduce(_Collective(dist.all_reduce))  # type: ignore[operator]


def abandon_pass(root: Any, world: World) -> None:
    """Forget a forward or backward pass that raised, with its gradients, so that another can begin."""
    root.copies.drop()
    root.zero_grad()  # of the weights that were left gathered
    if hasattr(root, "reset_iter_state"):
        root.reset_iter_state()
    elif isinstance(root, FSDPModule):
        _reset_older_fsdp(root._get_fsdp_state(), world.device)
    root.zero_grad()


def _reset_older_fsdp(root: Any, device: torch.device) -> None:
    """Do what `reset_iter_state` does, which torch has only since 2.13."""
    if device.type == "cuda" and any(map(vars(root._comm_ctx).get, ("all_gather_state", "reduce_scatter_state"))):
        torch.cuda.synchronize(device)  # a collective of the broken pass may still use the buffers that are freed here
    vars(root._comm_ctx).update(all_gather_state=None, reduce_scatter_state=None, post_forward_order=[])
    vars(root._state_ctx).update(iter_forward_root=None, post_backward_final_callback_queued=False)
    for state in root._state_ctx.all_states:
        state._training_state = idle = type(state._training_state).IDLE
        state._modules_to_run_forward.clear()
        for group in filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]):
            group._training_state, group._partial_reduce_output = idle, None
            group.finalize_backward()
            group.reshard()
