"""The fused forwards of a model's linear layers, gated MLPs and norms, and the switch to them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from peft.tuners import lora as peft_lora
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from shardtune.model.kernels.experts import find_expert_classes, mix_in
from shardtune.model.kernels.gates import Gate, choose_gate, has_ligers_forward, is_gated_mlp
from shardtune.model.kernels.matmul import prefers_onednn, takes_onednn
from shardtune.model.kernels.norm import FusedNorm, is_rms_norm
from shardtune.model.kernels.projection import Member, Projection
from shardtune.model.kernels.quantize import Packed, list_quantizable, pack_weight

_SIBLING_NAMES = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


class FusedLinears:
    """Switches each module that gains by it to the fused forward, and back.

    It swaps classes: torch.compile would compile a forward that is set on the instance anew for each layer.
    """

    def __init__(self, layers: list[nn.Module], device: torch.device, dtype: torch.dtype) -> None:
        self.swaps: list[tuple[nn.Module, type, type]] = []
        module: Any
        for name, module in (pair for layer in layers for pair in layer.named_modules()):
            if _is_plain_lora(module):
                self.swaps.append((module, peft_lora.Linear, _FusedLoraLinear))
                parts = module.lora_A, module.lora_B, module.lora_dropout
                module.parts = module.base_layer, *(each["default"] for each in parts)
            elif classes := find_expert_classes(module, device):
                self.swaps.append((module, *classes))
            elif _has_plain_down(module) and is_gated_mlp(module):
                self.swaps.append((module, type(module), mix_in(_FusedMLP, module.__class__)))
            elif is_rms_norm(module):
                self.swaps.append((module, type(module), mix_in(FusedNorm, module.__class__)))
            elif type(module) is nn.Linear and "lora_" not in name and prefers_onednn(device, dtype):
                self.swaps.append((module, nn.Linear, _FusedLinear))
            for names in _SIBLING_NAMES:
                members = [child for key, child in module.named_children() if key in names and _is_plain_lora(child)]
                if len(members) > 1:
                    _Siblings(members).join(module)

    def switch(self, on: bool) -> None:
        """Switch Liger first: a fused MLP takes its kernels, in place of its forward."""
        for module, plain, fused in self.swaps:
            if type(module) in (plain, fused):  # else it has been quantised since
                module.__class__ = fused if on else plain
            if isinstance(module, _FusedMLP):
                module.product = choose_gate(module, has_ligers_forward(module))
                vars(module).pop("forward", None)


def _is_plain_lora(layer: Any) -> bool:
    """DoRA and peft's other variants, a bias on B, a second adapter or a base that trains are left to peft's layer."""
    if type(layer) is not peft_lora.Linear or list(layer.lora_A) != ["default"]:
        return False
    if type(layer.base_layer) not in (nn.Linear, Conv1D):
        return False
    return not layer.lora_variant and layer.lora_B["default"].bias is None and not layer.base_layer.weight.requires_grad


def _has_plain_down(mlp: nn.Module) -> bool:
    down = getattr(mlp, "down_proj", None)
    return type(down) is nn.Linear or _is_plain_lora(down)


@dataclasses.dataclass(eq=False)
class _Siblings:
    """Adapted layers that a model calls on the same input. The first call computes them all, and the others collect."""

    members: list[Any]
    inputs: Tensor | None = None
    waiting: dict[nn.Module, Tensor] = dataclasses.field(default_factory=dict)

    def join(self, parent: nn.Module) -> None:
        parent.register_forward_hook(self._forget, always_call=True)
        for member in self.members:
            member.siblings = self

    def collect(self, member: nn.Module, inputs: Tensor) -> Tensor:
        if inputs is not self.inputs or member not in self.waiting:
            outputs = _project(self.members, inputs)
            self.inputs, self.waiting = inputs, dict(zip(self.members, outputs, strict=True))
        return self.waiting.pop(member)

    def _forget(self, *_: Any) -> None:
        self.inputs, self.waiting = None, {}


class _FusedLinear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        return _project([self], inputs)[0] if takes_onednn(inputs, self.out_features) else super().forward(inputs)


class _FusedLoraLinear(peft_lora.Linear):
    siblings: _Siblings | None = None
    parts: tuple[Any, Any, Any, Any]  # its base, its two factors and its dropout, which are slow to look up

    @property
    def dropout_rate(self) -> float:
        return self.parts[3].p if self.training and isinstance(self.parts[3], nn.Dropout) else 0.0

    def forward(self, inputs: Tensor) -> Tensor:
        # With dropout, each layer draws a mask of its own.
        if self.siblings and not (self.dropout_rate or self.disable_adapters or torch.compiler.is_compiling()):
            return self.siblings.collect(self, inputs)
        return _project([self], inputs)[0]


class _FusedMLP(nn.Module):
    """Keeps only gate and up for the backward pass."""

    product: Gate
    gate_proj: nn.Module
    up_proj: nn.Module
    act_fn: nn.Module
    down_proj: nn.Module

    def forward(self, x: Tensor) -> Tensor:
        down, activation = self.down_proj, self.act_fn
        if down._forward_hooks or down._forward_pre_hooks or activation._forward_hooks:
            return super().forward(x)  # someone wants to see the product
        return _project([down], self.gate_proj(x), self.up_proj(x), self.product)[0]


class Linear4bit(nn.Linear):
    """`weight` holds two codes a byte."""

    scales: nn.Parameter
    encoding: tuple[int, str]  # the size of a block, and the kind of code

    @property
    def packing(self) -> Packed:
        return Packed(self.scales, (self.out_features, self.in_features), *self.encoding)

    def forward(self, inputs: Tensor) -> Tensor:
        return _project([self], inputs)[0]


@torch.no_grad()
def quantize_layer(layer: nn.Module, device: torch.device) -> None:
    for linear in list_quantizable(layer):
        codes, packed = vars(linear).pop("stored", None) or pack_weight(linear.weight.to(device))  # a checkpoint's own
        linear.weight = nn.Parameter(codes.to(device), requires_grad=False)
        linear.scales = nn.Parameter(packed.scales.to(device), requires_grad=False)
        vars(linear)["encoding"] = packed.block_size, packed.kind
        linear.__class__ = Linear4bit  # in place, since peft's layer holds this very module


def _project(
    layers: Sequence[Any], inputs: Tensor, up: Tensor | None = None, gate: Gate | None = None
) -> tuple[Tensor, ...]:
    """Return each layer's output. All of them are peft's, or none. With a `gate`, they read its product."""
    is_wrapped = isinstance(layers[0], _FusedLoraLinear)
    is_adapted = is_wrapped and not layers[0].disable_adapters
    members, tensors = [], []
    for layer in layers:
        base = layer.parts[0] if is_wrapped else layer
        packed = base.packing if isinstance(base, Linear4bit) else None
        tensors += [base.weight.T if isinstance(base, Conv1D) else base.weight, base.bias]
        if is_adapted:
            first, second = layer.parts[1:3]
            start = (first.start, second.start) if "is_down" in vars(first) else None  # see model/lora/start.py
            members.append(Member(packed, layer.scaling["default"], start))
            tensors += [first.weight, second.weight]
        else:
            members.append(Member(packed))
            tensors += [None, None]
    dropout = layers[0].dropout_rate if is_adapted else 0.0
    if not torch.is_grad_enabled():  # decoding on a GPU would wait for `apply`
        return Projection.forward(None, inputs, up, gate, dropout, members, *tensors)
    return Projection.apply(inputs, up, gate, dropout, members, *tensors)
