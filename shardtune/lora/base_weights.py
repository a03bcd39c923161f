"""The parts of an adapter that come from the base's weights, which may be in 4 bits: DoRA's, and whole modules."""

import types
from collections.abc import Iterator
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.lora.dora import DoraLinearLayer
from peft.utils.other import ModulesToSaveWrapper
from torch import nn

from shardtune.errors import UserError
from shardtune.kernels.linear import Linear4bit
from shardtune.kernels.quantize import list_quantizable, list_stacks, pack_weight
from shardtune.models.parts import find_layers


@torch.no_grad()
def prepare_whole_modules(model: nn.Module, packs_experts: bool) -> None:
    """Make the deep copies that peft trains for `modules_to_save` follow the fast path, and stay out of 4 bits."""
    for name, wrapper in model.named_modules():
        if not isinstance(wrapper, ModulesToSaveWrapper):
            continue
        if packs_experts and list_stacks(wrapper):
            raise UserError(f"{name} trains whole, so its experts cannot be in 4 bits. Add --quantize_experts false.")
        if any(isinstance(module, LoraLayer) for module in wrapper.modules()):
            raise UserError(f"{name} trains whole, so its experts need no adapter. Add --lora_target_parameters none.")
        for original, copy in zip(
            wrapper.original_module.modules(), wrapper.modules_to_save["default"].modules(), strict=True
        ):
            own = vars(copy)
            if "config" in own:  # which says what attention to use
                own["config"] = original.config
            if "liger" in (getattr(own.get("forward"), "__module__", None) or ""):
                del own["forward"]  # the self-check could not take it off a copy
            if type(copy) is nn.Linear:
                own["stays_wide"] = True
            if stored := own.pop("stored", None):  # a 4-bit checkpoint's own codes
                copy.weight = nn.Parameter(stored[1].expand(stored[0], copy.weight.dtype))


def find_dora_layers(model: nn.Module) -> Iterator[tuple[Any, Any]]:
    """Yield each of peft's linear layers that has DoRA, with the module that holds its magnitudes."""
    for layer in model.modules():
        for dora in dict(getattr(layer, "lora_magnitude_vector", None) or {}).values():
            if type(dora) is DoraLinearLayer:
                yield layer, dora


@torch.no_grad()
def start_dora(model: nn.Module, load_in_4bit: bool, is_loaded: bool, device: torch.device) -> None:
    """Start each magnitude as the norm of the row that training will see, so that the model starts unchanged.

    peft takes it in the checkpoint's type, and before the base is packed.
    """
    packed = {linear for layer in find_layers(model) if load_in_4bit for linear in list_quantizable(layer)}
    for layer, dora in find_dora_layers(model):
        base = layer.base_layer
        if base in packed:
            dora.register_forward_pre_hook(_expand_base, with_kwargs=True)
        if is_loaded:
            continue
        if base in packed:
            codes, packing = vars(base).get("stored") or pack_weight(base.weight.to(device))
            weight = packing.expand(codes, torch.float32).to(device)
        else:
            weight = base.weight.to(device, torch.float32)
        down, up = (factor["default"].weight.to(weight) for factor in (layer.lora_A, layer.lora_B))
        dora.weight.copy_(dora.get_weight_norm(weight, up @ down, layer.scaling["default"]))


def _expand_base(_: nn.Module, inputs: tuple[Any, ...], arguments: dict[str, Any]) -> tuple[Any, Any]:
    """DoRA reads its base's weight, and would find codes there."""
    base: Linear4bit = arguments["base_layer"]
    expanded = types.SimpleNamespace(weight=base.packing.expand(base.weight, inputs[0].dtype), bias=base.bias)
    return inputs, arguments | {"base_layer": expanded}
