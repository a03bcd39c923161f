"""Count what a run does. Like faults, each takes (world, run, ...) and is a context manager."""

import collections
import contextlib
import functools
import threading
import weakref
from unittest import mock

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from shardtune.model import objective
from shardtune.model.kernels import matmul
from shardtune.model.kernels.linear import FusedLinears
from shardtune.model.selfcheck import SelfCheck
from shardtune.model.token_losses import TokenLosses
from shardtune.world import World
from support import tiny
from support.faults import before, before_each_step


@contextlib.contextmanager
def during_step(number, context):
    """Enter the context from the step's first line to the agreement that ends it."""
    with contextlib.ExitStack() as stack:
        agree = World.agree

        def agree_then_leave(*args):
            result = agree(*args)
            stack.close()
            return result

        with (
            before_each_step(lambda step: step.number == number and stack.enter_context(context)),
            mock.patch.object(World, "agree", agree_then_leave),
        ):
            yield


class _Watch(TorchDispatchMode):
    def __init__(self, note):
        super().__init__()
        self.note = note

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # DTensor goes first, and what it does on this rank comes back here
        self.note(str(function), args)
        return function(*args, **kwargs or {})


@contextlib.contextmanager
def count_second_step(world, run):
    """A wait is any read of a tensor's values. `World.agree`, which ends the step, reads flags that are on the host."""
    counts, kind_of_read = collections.Counter(), ["waits"]
    kinds = {"allgather": "all_gather", "reduce_scatter": "reduce_scatter", "allreduce": "all_reduce"}
    run.notes["counts"] = counts

    def note_read(*_):
        if threading.current_thread() is threading.main_thread():  # the next step is being packed on another
            counts.update(kind_of_read)

    def note(name, args):
        counts.update(kind for word, kind in kinds.items() if "c10d" in name and word in name.replace("all_", "all"))
        if name.startswith(("aten._local_scalar_dense", "aten.nonzero", "aten.equal", "aten._unique")):
            note_read()

    @contextlib.contextmanager
    def watch():
        with (
            _Watch(note),
            before(torch.Tensor, "tolist", note_read),
            before(torch.Tensor, "numpy", note_read),
            before(TokenLosses, "forward", lambda *_: counts.update(["micro_batches"])),
            before(torch.distributed, "all_reduce", note_group),
        ):
            yield

    def note_group(*_, group=None, **__):
        if group is world.host_group:
            kind_of_read[0] = "host_reads"

    with during_step(2, watch()):
        yield


def count_head_products(world, run):
    """Count the rows of hidden states that go through products as wide as the vocabulary."""
    run.notes["rows"] = 0

    def note(name, args):
        if name.startswith(("aten.mm", "aten.addmm")) and tiny.VOCABULARY in args[-2].shape + args[-1].shape:
            run.notes["rows"] += args[-2].numel() * args[-1].size(1) // (tiny.VOCABULARY * tiny.SIZES["hidden_size"])

    return during_step(1, _Watch(note))


def note_products(world, run):
    """Note the shape of each matrix product's right side."""
    shapes = run.notes.setdefault("products", [])
    return during_step(1, _Watch(lambda name, args: name == "aten.mm.default" and shapes.append(tuple(args[1].shape))))


def count_saved_bytes(world, run):
    storages, kept = {}, []

    def note(tensor):
        if not isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            kept.append(tensor.untyped_storage())  # or a later micro-batch might take its address
            run.notes["bytes"] = sum(storages.values())
        return tensor

    return during_step(1, torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor))


@functools.cache
def _make_counter():
    from torch._dynamo.testing import CompileCounterWithBackend

    return CompileCounterWithBackend("eager")


@contextlib.contextmanager
def count_graphs(world, run):
    """Trace as usual, but skip generating C++, which takes minutes. Note the number of graphs before each step."""
    counter, graphs = _make_counter(), run.notes.setdefault("graphs", [])
    with (
        mock.patch.object(torch, "compile", functools.partial(torch.compile, backend=counter)),
        before_each_step(lambda _: graphs.append(counter.frame_count)),
    ):
        yield


def use_onednn(world, run, on):
    return mock.patch.multiple(matmul, _is_amd_with_avx512=lambda: on, _LEAST_MULTIPLICATIONS=1)


def leave_linears_unfused(world, run):
    return mock.patch.object(objective, "FusedLinears", lambda _, *rest: FusedLinears([], *rest))


@contextlib.contextmanager
def note_whole_weights(world, run):
    """Count the unsharded weights that are still alive when the self-check begins."""
    weights = []
    with (
        before(TokenLosses, "__init__", lambda _, model, *__: weights.extend(map(weakref.ref, model.parameters()))),
        before(SelfCheck, "__init__", lambda *_: run.notes.update(alive=sum(ref() is not None for ref in weights))),
    ):
        yield
