"""Count what a layer holds for each token, from its shapes alone."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardtune.model.kernels.gates import is_gated_mlp
from shardtune.model.kernels.norm import is_rms_norm
from shardtune.model.kernels.recurrence import count_scan_bytes
from shardtune.model.kernels.routing import can_route
from shardtune.model.lora.start import find_dora_layers
from shardtune.model.lora.targets import count_chosen_experts
from shardtune.model.parts import has_experts

NUM_TILES = 8  # the MLP then takes less than attention does, so more would gain nothing
_UNTILED = ("Llama4TextExperts", "JetMoeMoA")  # the first takes rows by expert, and the second is attention


def count_saved_bytes(
    layer: nn.Module,
    config: Any,
    width: int,
    dtype: torch.dtype,
    device_type: str,
    has_dropout: bool,
    fused_mlps: Sequence[nn.Module] | None,
) -> tuple[float, float]:
    """Return the bytes with the model's own norms and MLP, and with Liger's. `has_dropout` is about LoRA's.

    Each projection keeps its inner side once, and attention and the MLP keep their inputs. A plain gated MLP also
    keeps its activation, a plain norm an fp32 copy of its input, and a recurrent layer many intermediate values.
    In a fused layer, `fused_mlps` keep only gate and up, Llama's norm only its input, and dropout only its mask.
    For a layer that is not fused, they are None.
    """
    shared, plain, liger = 2.0 * width, 0.0, 0.0  # in elements of the compute type
    is_fused, in_fused_mlps = fused_mlps is not None, set(nn.ModuleList(fused_mlps).parameters())
    by_dropout = 1 / dtype.itemsize if is_fused and not list(find_dora_layers(layer)) else 1.5
    for name, weight in layer.named_parameters():
        if "lora_A" in name and "expert" not in name:
            shared += weight.size(0) + (by_dropout * weight.size(1) if has_dropout and name.endswith("weight") else 0)
        elif "lora_A" in name and weight.ndim == 2 and "shared" not in name:  # fused experts' ranks, end to end
            shared += share_in_use(name, weight, config) * len(weight)
        if weight.ndim < 2 or "lora_" in name or "A_log" in name:
            continue
        inner = share_in_use(name, weight, config) * weight.numel() / width
        if weight in in_fused_mlps:
            shared += inner * 2 / 3
            continue
        is_mlp = any(word in name for word in ("mlp", "expert", "ffn", "feed_forward"))
        shared += inner
        if weight.ndim == 3 and can_route(layer.get_submodule(name.rpartition(".")[0])):
            shared += inner / 3 + len(weight)  # the activation times the router's weight; the router's fp32 softmax
        elif weight.ndim == 3 and "expert" in name:  # each chosen expert keeps its input, and its result in two orders
            shared += 1.5 * share_in_use(name, weight, config) * len(weight) * width
        if is_mlp:
            plain += inner / 3
        if is_mlp and has_experts(layer):  # whose MLPs stay the model's own
            liger += inner / 3
    for parent in layer.modules():
        shared += _count_attention_copies(parent, device_type) + count_scan_bytes(parent, device_type) / dtype.itemsize
        for name, norm in parent.named_children():
            if "norm" in type(norm).__name__.lower():
                # A q_norm's weight is as wide as one head, and its input as wide as q_proj's output.
                size = _count_outputs(parent, name.replace("norm", "proj")) or width
                num_copies = 4 / dtype.itemsize + any(weight.requires_grad for weight in norm.parameters())
                plain += size if is_fused and is_rms_norm(norm) else size * num_copies
                liger += size
    return (shared + plain) * dtype.itemsize, (shared + liger) * dtype.itemsize


def find_fused_mlps(layer: nn.Module) -> list[Any]:
    """This traces each MLP, which takes milliseconds."""
    return [module for module in layer.modules() if is_gated_mlp(module) and not list(find_dora_layers(module))]


def _count_outputs(parent: nn.Module, name: str) -> int:
    return getattr(getattr(parent, name, None), "out_features", 0)


def _count_attention_copies(attention: nn.Module, device_type: str) -> int:
    """The blockwise kernels, and any with sinks, keep their output in another order than o_proj reads."""
    return count_query_elements(attention) if device_type == "cpu" or hasattr(attention, "sinks") else 0


def count_query_elements(attention: nn.Module) -> int:
    """All heads together may be wider than the model: twice, in Qwen3's mixtures."""
    return getattr(getattr(attention, "o_proj", None), "in_features", 0)


def count_key_elements(attention: nn.Module) -> int:
    """For a gathered key, flash's backward pass holds k, v, their gradients, and those again for each query head."""
    num_outputs = count_query_elements(attention)
    return 2 * num_outputs + 4 * num_outputs // getattr(attention, "num_key_value_groups", 1)


def share_in_use(name: str, weight: Tensor, config: Any) -> float:
    """Return the part of a weight that one token meets: all of it, unless it belongs to routed experts."""
    if "expert" not in name or "shared" in name:
        return 1.0
    counts = (getattr(config, key, None) for key in ("num_local_experts", "num_experts", "n_routed_experts"))
    num_experts = len(weight) if weight.ndim == 3 else next(filter(None, counts), 1)
    return min(1.0, count_chosen_experts(config) / num_experts)


def find_tiled(parent: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """Return a layer's MLPs and stacks of experts, by name. A router stays outside, as it must see all tokens."""
    found = {}
    for name, module in parent.named_children():
        if name == "experts" and any(type(inner).__name__ in _UNTILED for inner in module.modules()):
            continue
        is_mlp = name in ("mlp", "feed_forward", "ffn", "shared_mlp", "shared_expert", "shared_experts")
        is_plain = not any(isinstance(inner, nn.Conv1d) or hasattr(inner, "experts") for inner in module.modules())
        if (is_mlp and is_plain) or (name == "experts" and not isinstance(module, nn.ModuleList | nn.ModuleDict)):
            found[prefix + name] = module
        else:
            found |= find_tiled(module, f"{prefix}{name}.")
    return found


def join_tiled(layer: nn.Module) -> nn.Module:
    return nn.ModuleDict({name.replace(".", "_"): module for name, module in find_tiled(layer).items()})
