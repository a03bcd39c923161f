"""Linear layers that read one input, with their LoRA branches and 4-bit weights if they have them, as one operation.

q, k and v share one down-projection, and so do gate and up. The low-rank products accumulate straight into the wide
results, and take their scale as they go, so there are no separate passes over the activations to scale and add.
What is cheap to form again is not kept for the backward pass: a 4-bit weight's values, the input after dropout, and a
gated MLP's product.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardtune.model.kernels.gates import Gate
from shardtune.model.kernels.matmul import add_product, multiply, multiply_scaled
from shardtune.model.kernels.quantize import Packed

_NUM_SETTINGS = 5  # the arguments before the members' tensors


def join_down(change: Tensor, start: Tensor) -> Tensor:
    """Return the first factor of an adapter that has a frozen start: see model/lora/start.py."""
    return torch.cat([change, start])


def join_up(change: Tensor, start: Tensor) -> Tensor:
    return torch.cat([start + change, change], dim=1)


class Member(NamedTuple):
    """What one layer brings besides the tensors that may train."""

    packed: Packed | None
    scale: float = 1.0
    start: tuple[Tensor, Tensor] | None = None  # of its two factors

    def expand(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        return self.packed.expand(weight, dtype) if self.packed else weight


def _join(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return torch.cat(list(tensors), dim) if len(tensors) > 1 else tensors[0]


def _split(tensor: Tensor, sizes: list[int], dim: int) -> Sequence[Tensor]:
    return tensor.split_with_sizes(sizes, dim) if len(sizes) > 1 else [tensor]


def _flatten(states: Tensor) -> Tensor:
    return states.flatten(0, -2) if states.ndim > 1 else states[None]


def _unflatten(states: Tensor, shape: torch.Size) -> Tensor:
    """Return no view, which autograd would not let the model change in place."""
    if len(shape) == 3 and shape[0] == 1 and not torch.compiler.is_compiling():  # as trees and packed rows are
        return states.unsqueeze_(0)
    return states.view(*shape[:-1], states.shape[1]).detach()


class Projection(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,  # None without gradients
        inputs: Tensor,  # [..., in]
        gated: Any,  # with a gate, the layers read `gate(inputs, gated)`
        gate: Gate | None,
        dropout: float,  # of the branch's input
        members: list[Member],
        *tensors: Any,  # of each member: its weight [out, in], its bias, and its factors [rank, in] and [out, rank]
    ) -> tuple[Tensor, ...]:
        weights, biases, downs, ups = tensors[::4], tensors[1::4], tensors[2::4], tensors[3::4]
        shape, inputs = inputs.shape, _flatten(inputs)
        if gate:
            inputs, gated = inputs.contiguous(), _flatten(gated).contiguous()
        read = gate.forward(inputs, gated) if gate else inputs
        down = narrow = mask = None
        narrows: Sequence[Any] = ups
        if downs[0] is not None:
            if members[0].start:
                pairs = list(zip(members, downs, ups, strict=True))
                downs = tuple(join_down(change, member.start[0]) for member, change, _ in pairs)  # type: ignore[index]
                ups = tuple(join_up(change, member.start[1]) for member, _, change in pairs)  # type: ignore[index]
            branch, mask = torch.native_dropout(read, dropout, True) if dropout else (read, None)
            down = _join(downs, 0)
            narrow = multiply(branch, down.t())
            narrows = _split(narrow, [up.shape[1] for up in ups], 1)
        results = []
        for member, weight, bias, own, up in zip(members, weights, biases, narrows, ups, strict=True):
            weight = member.expand(weight, read.dtype).t()
            if up is None:
                outputs = multiply(read, weight)
            elif read.itemsize == 2:  # the branch goes first: added to a rounded result, a small one would vanish
                outputs = own.mm(up.t()).addmm_(read, weight, beta=member.scale)
            else:
                outputs = multiply(read, weight).addmm_(own, up.t(), alpha=member.scale)
            if bias is not None:
                outputs.add_(bias)
            results.append(_unflatten(outputs, shape))
        if ctx is not None:
            needs_inputs = gate or down is not None or any(ctx.needs_input_grad[_NUM_SETTINGS::4])
            ctx.save_for_backward(inputs if needs_inputs else None, gated, mask, narrow, down, *weights, *ups)
            ctx.settings = shape, gate, dropout, members
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *outputs_grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs, gated, mask, narrow, down, *tensors = ctx.saved_tensors
        (shape, gate, dropout, members), needs_grad = ctx.settings, ctx.needs_input_grad
        weights, ups = tensors[: len(members)], tensors[len(members) :]
        outputs_grads = tuple(map(_flatten, outputs_grads))
        grads: list[Tensor | None] = [None] * len(needs_grad)

        read_grad: Any = None
        if needs_grad[0] or needs_grad[1]:
            for member, weight, outputs_grad in zip(members, weights, outputs_grads, strict=True):
                if read_grad is None:
                    read_grad = multiply(outputs_grad, member.expand(weight, outputs_grad.dtype))
                else:
                    add_product(read_grad, outputs_grad, member.expand(weight, outputs_grad.dtype))
        if down is not None:
            narrow_grads, grads[_NUM_SETTINGS + 3 :: 4] = _differentiate_ups(
                members, ups, narrow, outputs_grads, dropout
            )
            narrow_grad = _join(narrow_grads, 1)
            if read_grad is not None and dropout:
                read_grad.addcmul_(narrow_grad.mm(down), mask)
            elif read_grad is not None:
                read_grad.addmm_(narrow_grad, down)

        read = inputs
        if gate and read_grad is not None:
            read, gate_grad, gated_grad = gate.backward(inputs, gated, read_grad)
            grads[:2] = gate_grad.view(shape), gated_grad.view(shape)
        elif gate:
            read = gate.forward(inputs, gated)
        elif read_grad is not None:
            grads[0] = read_grad.view(shape)

        for place, outputs_grad in zip(range(_NUM_SETTINGS, len(grads), 4), outputs_grads, strict=True):
            if needs_grad[place]:
                grads[place] = multiply(outputs_grad.t(), read)
            if needs_grad[place + 1]:
                grads[place + 1] = outputs_grad.sum(0)
        if down is not None:
            if members[0].start:  # only the first half of each joined factor trains
                narrow_grads = [each[:, : each.size(1) // 2] for each in narrow_grads]
                narrow_grad = _join(narrow_grads, 1)
            down_grad = narrow_grad.t().mm(read * mask if dropout else read)
            grads[_NUM_SETTINGS + 2 :: 4] = _split(down_grad, [each.shape[1] for each in narrow_grads], 0)
        return tuple(grads)


def _differentiate_ups(
    members: list[Member], ups: list[Tensor], narrow: Tensor, outputs_grads: Sequence[Tensor], dropout: float
) -> tuple[list[Tensor], list[Tensor]]:
    """Return the gradients of each member's part of `narrow`, with dropout's factor, and of its second factor."""
    narrow_grads, up_grads = [], []
    narrows = _split(narrow, [up.shape[1] for up in ups], 1)
    for member, up, own, outputs_grad in zip(members, ups, narrows, outputs_grads, strict=True):
        narrow_grads.append(multiply_scaled(outputs_grad, up, member.scale / (1 - dropout), like=own))
        if member.start:  # the change stands in both halves of the joined factor
            up, own = member.start[1], torch.add(*own.chunk(2, 1))
        up_grads.append(up.addmm(outputs_grad.t(), own, beta=0, alpha=member.scale))
    return narrow_grads, up_grads
