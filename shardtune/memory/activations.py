"""Count what a decoder layer keeps of each token for the backward pass, from the shapes of its weights."""

from typing import Any

import torch
from torch import Tensor, nn

from shardtune.kernels.attention import FLASH_GROUPS_HEADS
from shardtune.kernels.recurrence import count_scan_bytes
from shardtune.lora.targets import count_chosen_experts
from shardtune.models.parts import has_experts


def count_saved_bytes(
    layer: nn.Module, config: Any, width: int, dtype: torch.dtype, device_type: str, has_dropout: bool
) -> tuple[float, float]:
    """Return the bytes with the model's own norms and MLP, and with Liger's. `has_dropout` is about LoRA's.

    Each projection keeps its inner side once, and attention and the MLP keep their inputs. A plain gated MLP also
    keeps its activation, a plain norm an fp32 copy of its input, and a recurrent layer many intermediate values.
    """
    shared, plain, liger = 2.0 * width, 0.0, 0.0  # in elements of the compute type
    for name, weight in layer.named_parameters():
        if "lora_A" in name and "expert" not in name:  # with dropout, the mask and the dropped input too
            shared += weight.size(0) + (1.5 * weight.size(1) if has_dropout and name.endswith("weight") else 0)
        if weight.ndim < 2 or "lora_" in name or "A_log" in name:
            continue
        inner = share_in_use(name, weight, config) * weight.numel() / width
        is_mlp = any(word in name for word in ("mlp", "expert", "ffn", "feed_forward"))
        shared += inner
        if weight.ndim == 3 and "expert" in name:  # each chosen expert keeps its input, and its result in two orders
            shared += 1.5 * share_in_use(name, weight, config) * len(weight) * width
        plain += inner / 3 * is_mlp
        liger += inner / 3 * is_mlp * has_experts(layer)  # whose MLPs stay the model's own
    for parent in layer.modules():
        shared += _count_attention_copies(parent, device_type) + count_scan_bytes(parent, device_type) / dtype.itemsize
        for name, norm in parent.named_children():
            if "norm" in type(norm).__name__.lower():
                # A q_norm's weight is as wide as one head, and its input as wide as q_proj's output.
                size = _count_outputs(parent, name.replace("norm", "proj")) or width
                plain += size * (4 / dtype.itemsize + any(weight.requires_grad for weight in norm.parameters()))
                liger += size
    return (shared + plain) * dtype.itemsize, (shared + liger) * dtype.itemsize


def _count_outputs(parent: nn.Module, name: str) -> int:
    return getattr(getattr(parent, name, None), "out_features", 0)


def _count_attention_copies(attention: nn.Module, device_type: str) -> int:
    """Return what the hungriest of our kernels keeps besides one copy each of q, k, v and the output."""
    num_outputs = getattr(getattr(attention, "o_proj", None), "in_features", 0)
    group_size = getattr(attention, "num_key_value_groups", 1)
    repeats = 2 * (num_outputs - num_outputs // group_size) * (device_type == "cuda")  # k and v, a copy for each head
    by_flash = 0 if FLASH_GROUPS_HEADS else repeats
    # FlexAttention and the blockwise kernels give their output in another order than o_proj reads.
    return max(by_flash, num_outputs + (repeats if group_size & (group_size - 1) else 0))


def share_in_use(name: str, weight: Tensor, config: Any) -> float:
    """Return the part of a weight that one token meets: all of it, unless it belongs to routed experts."""
    if "expert" not in name or "shared" in name:
        return 1.0
    counts = (getattr(config, key, None) for key in ("num_local_experts", "num_experts", "n_routed_experts"))
    num_experts = len(weight) if weight.ndim == 3 else next(filter(None, counts), 1)
    return min(1.0, count_chosen_experts(config) / num_experts)
