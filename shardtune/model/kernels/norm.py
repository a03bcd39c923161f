"""Llama's RMSNorm where Liger's is not in use: half the operators, and no fp32 copy kept for the backward pass."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm


def is_rms_norm(module: nn.Module) -> bool:
    """Return whether its forward is Llama's to the letter, as transformers copies it into most families."""
    own, known = getattr(type(module).forward, "__code__", None), LlamaRMSNorm.forward.__code__
    return all(getattr(own, part, None) == getattr(known, part) for part in ("co_code", "co_names", "co_consts"))


class FusedNorm(nn.Module):
    """Liger's forward is set on the instance, and so goes before this."""

    weight: Tensor
    variance_epsilon: float

    def forward(self, hidden_states: Tensor) -> Tensor:
        if not torch.is_grad_enabled():  # one kernel on a GPU, where decoding waits for each launch
            return self.weight * F.rms_norm(hidden_states, hidden_states.shape[-1:], eps=self.variance_epsilon)
        return _Norm.apply(hidden_states, self.weight, self.variance_epsilon)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        factors = inputs.float().square().mean(-1, keepdim=True).add_(epsilon).rsqrt_()
        ctx.save_for_backward(inputs, weight, factors)
        return weight * (inputs * factors).to(inputs.dtype)

    @staticmethod
    def backward(ctx: Any, outputs_grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        inputs, weight, factors = ctx.saved_tensors
        normed, normed_grad = inputs * factors, (outputs_grad * weight).float()
        overlaps = (normed_grad * normed).sum(-1, keepdim=True)
        inputs_grad = normed_grad.addcmul_(normed, overlaps, value=-1 / inputs.size(-1)).mul_(factors)
        weight_grad = None
        if ctx.needs_input_grad[1]:  # rounded as the model's own is, since torch 2.16's FSDP would keep it in fp32
            weight_grad = normed.mul_(outputs_grad).sum_to_size(weight.shape).to(weight.dtype)
        return inputs_grad, weight_grad, None  # autograd rounds the first to its tensor's type
