"""Predict a run's memory from the model's shapes alone, so that it also works on a model with no weights."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from shardtune.models.load import find_layers, find_other_modalities
from shardtune.models.loss import count_chunk_rows


@dataclasses.dataclass(frozen=True)
class MemoryPlan:
    """The settings that trade memory for time. None of them changes the result."""

    micro_batch_tokens: int
    recomputed_layers: tuple[int, ...]  # of a full micro-batch, in the order in which they are chosen
    cpu_offload: bool
    reshard: bool
    shard_size: int
    room_token_layers: int | None = None  # tokens times layers whose activations fit; lets small batches recompute less

    def count_recomputed(self, num_tokens: int, num_layers: int) -> int:
        if self.room_token_layers is None:
            return len(self.recomputed_layers)
        return min(len(self.recomputed_layers), max(0, num_layers - self.room_token_layers // num_tokens))

    def describe(self) -> str:
        return (
            f"micro-batches of up to {self.micro_batch_tokens:,} tokens, {len(self.recomputed_layers)} layers "
            f"recomputed, sharded over {self.shard_size}, resharding {'on' if self.reshard else 'off'}, "
            f"CPU offload {'on' if self.cpu_offload else 'off'}"
        )


@dataclasses.dataclass(frozen=True)
class _Unit:
    """The parameters that FSDP gathers together."""

    num_trainable: int
    num_frozen: int

    @classmethod
    def of(cls, parameters: Iterable[nn.Parameter]) -> "_Unit":
        sizes = [(parameter.numel(), parameter.requires_grad) for parameter in parameters]
        return cls(sum(size for size, trains in sizes if trains), sum(size for size, trains in sizes if not trains))


class Footprint:
    """Bytes of tensors on one rank, for any plan."""

    def __init__(
        self, model: Any, dtype: torch.dtype, device_type: str, uses_liger: bool, lora_dropout: float, adam_bytes: int
    ) -> None:
        config, layers = model.config.get_text_config(), find_layers(model)
        in_layers = {parameter for layer in layers for parameter in layer.parameters()}
        self.layers = [_Unit.of(layer.parameters()) for layer in layers]
        self.root = _Unit.of(set(model.parameters()) - in_layers - find_other_modalities(model))
        self.num_trainable = sum(unit.num_trainable for unit in (self.root, *self.layers))
        self.num_frozen = sum(unit.num_frozen for unit in (self.root, *self.layers))
        self.item_bytes, self.adam_bytes, self.device_type = dtype.itemsize, adam_bytes, device_type
        self.vocabulary_size, self.width = model.get_input_embeddings().weight.shape
        self.uses_liger = uses_liger
        self.token_bytes = [
            _count_saved_elements(layer, config, self.width, dtype, uses_liger, lora_dropout) * dtype.itemsize
            for layer in layers
        ]

    def count_state_bytes(self, plan: MemoryPlan) -> float:
        """Weights and Adam's state: what stays between steps."""
        frozen = self.num_frozen * self.item_bytes / (plan.shard_size if plan.reshard else 1)
        return frozen + self.num_trainable * (4 + self.adam_bytes) / plan.shard_size

    def count_host_bytes(self, plan: MemoryPlan) -> float:
        """What offload keeps in the host's memory."""
        return self.count_state_bytes(plan) + self.num_trainable * 4 / plan.shard_size if plan.cpu_offload else 0

    def count_activation_bytes(self, plan: MemoryPlan) -> float:
        recomputed = set(plan.recomputed_layers)
        kept = sum(self.width * self.item_bytes if i in recomputed else size for i, size in enumerate(self.token_bytes))
        return plan.micro_batch_tokens * kept

    def count_peak_bytes(self, plan: MemoryPlan) -> float:
        """The device's peak, in a step of several full micro-batches whose tokens are all labels."""
        item, tokens, size = self.item_bytes, plan.micro_batch_tokens, plan.shard_size
        layer = max(self.layers, key=lambda unit: unit.num_trainable + unit.num_frozen, default=_Unit(0, 0))
        on_device = not plan.cpu_offload or self.device_type == "cpu"
        held = self.count_state_bytes(plan) if on_device else 0
        if plan.reshard:
            held += self.num_trainable * 4 / size if on_device else 0
            held += (self.root.num_trainable + self.root.num_frozen) * item
            gathered = (layer.num_trainable + layer.num_frozen) * item * (2 if size > 1 else 1)  # one more in flight
        else:
            held += self.num_trainable * (item + 4)  # gathered weights, and whole gradients until the step's end
            gathered = 0
        activations = self.count_activation_bytes(plan)
        chunk_rows = min(tokens, count_chunk_rows(self.vocabulary_size, self.device_type))
        logits = chunk_rows * self.vocabulary_size * (item if self.uses_liger or item == 4 else 2 * item + 4)
        head_gradient = self.vocabulary_size * self.width if self.num_frozen == 0 else 0
        in_head = activations + logits + tokens * self.width * (4 + 4 * item) + head_gradient * (4 + item)
        widest = max(self.token_bytes, default=0) * tokens
        in_layer = activations + widest * (1.3 if plan.recomputed_layers else 0.3) + gathered + head_gradient * item
        in_layer += layer.num_trainable * (item + 4)
        at_end = self.root.num_trainable * (item + 4 + 4 / size) + layer.num_trainable * 4
        return held + max(in_head, in_layer, at_end)


def _count_saved_elements(
    layer: nn.Module, config: Any, width: int, dtype: torch.dtype, uses_liger: bool, lora_dropout: float
) -> float:
    """Return the activations that a layer keeps for one token, in elements of the compute type.

    It reads the widths from the weights. A projection's output is kept once, and what is computed from it about once
    more, whether that is a rotated query, a gate's activation or the input of the projection that follows.
    """
    elements, is_frozen = 0.0, False
    for name, weight in layer.named_parameters():
        if "lora_A" in name:
            is_frozen = True
            elements += weight.size(0) + (2 * weight.size(1) if lora_dropout else 0) if "expert" not in name else 0
        if weight.ndim < 2 or "lora_" in name or "conv" in name:
            continue
        share = 1.0
        if "expert" in name and "shared" not in name:
            num_experts = weight.size(0) if weight.ndim == 3 else getattr(config, "num_local_experts", None) or 8
            share = (getattr(config, "num_experts_per_tok", None) or 2) / (1 if weight.ndim == 3 else num_experts)
        inner = weight.size(-1) * weight.size(-2) / width
        is_mlp = any(word in name for word in ("mlp", "expert", "ffn", "feed_forward"))
        is_recurrent = not is_mlp and any(word in name for word in ("linear_attn", "mamba", "mixer"))
        elements += share * inner * (8 if is_recurrent else 4 / 3 if is_mlp and not uses_liger else 1)
    per_norm = 2 if uses_liger else (1 if is_frozen else 2) + 4 / dtype.itemsize
    return elements + 2 * per_norm * width + (0 if uses_liger else width)
