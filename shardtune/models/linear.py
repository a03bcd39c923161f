"""A frozen linear layer with its LoRA branch as one operation, which passes over the activations half as often."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardtune.models.matmul import multiply


def forward_lora(layer: Any, dropout: float, inputs: Tensor) -> Tensor:
    """Stand in for the forward of peft's lora.Linear."""
    base = layer.base_layer
    flat = inputs.reshape(-1, inputs.size(-1))
    dropped = F.dropout(flat, dropout) if dropout and layer.training else None
    weight = base.weight.T if layer.fan_in_fan_out else base.weight
    down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    outputs = _LoraLinear.apply(flat, dropped, weight, base.bias, down, up, layer.scaling["default"])
    return outputs.view(*inputs.shape[:-1], outputs.size(-1))


class _LoraLinear(torch.autograd.Function):
    """The low-rank products accumulate straight into the wide result, and the scale goes on the narrow side."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,  # [tokens, in]
        dropped: Tensor | None,
        weight: Tensor,  # [out, in]
        bias: Tensor | None,
        down: Tensor,  # [rank, in]
        up: Tensor,  # [out, rank]
        scale: float,
    ) -> Tensor:
        branch = inputs if dropped is None else dropped
        narrow = multiply(branch, down.T).mul_(scale)
        outputs = multiply(inputs, weight.T).addmm_(narrow, up.T)
        ctx.save_for_backward(branch, narrow, weight, down, up)
        ctx.scale, ctx.has_dropout = scale, dropped is not None
        return outputs if bias is None else outputs.add_(bias)

    @staticmethod
    def backward(ctx: Any, outputs_grad: Tensor) -> tuple[Tensor | None, ...]:
        branch, narrow, weight, down, up = ctx.saved_tensors
        narrow_grad = multiply(outputs_grad, up).mul_(ctx.scale)
        inputs_grad = dropped_grad = None
        if ctx.needs_input_grad[0]:
            inputs_grad = multiply(outputs_grad, weight)
            if ctx.has_dropout:
                dropped_grad = narrow_grad @ down
            else:
                inputs_grad.addmm_(narrow_grad, down)
        return inputs_grad, dropped_grad, None, None, narrow_grad.T @ branch, outputs_grad.T @ narrow, None
