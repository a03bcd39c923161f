"""A transformers model with a key-value cache that can be rolled back."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.cache_utils import DynamicLayer, LinearAttentionCacheLayerMixin

from shardtune.drafts.target import States, Target
from shardtune.errors import UserError
from shardtune.model.parts import forget_rope_length

_RECORDING = inspect.signature(LinearAttentionCacheLayerMixin.activate_past_recording)
ROLLS_BACK_RECURRENCES = "recurrent_states_to_keep" in _RECORDING.parameters  # not in transformers 5.17


def require_rollback(model: Any) -> None:
    """Refuse a model that would ignore the cache, or keep a rejected token in a recurrent layer's state."""
    if not {"cache", "past_key_values"} & inspect.signature(type(model).forward).parameters.keys():
        raise UserError(
            f"A {model.config.model_type} model has no cache that rejected tokens can be taken out of, so it cannot "
            "decode speculatively. Choose another, or in training give --acceptance_steps 0."
        )
    layers = transformers.DynamicCache(config=model.config).layers
    if not ROLLS_BACK_RECURRENCES and any(isinstance(layer, LinearAttentionCacheLayerMixin) for layer in layers):
        raise UserError(
            "This transformers cannot take rejected tokens out of recurrent layers. Upgrade it to 5.27, "
            "or in training give --acceptance_steps 0."
        )


def name_cache(model: Any, cache: Any) -> dict[str, Any]:
    """Return the forward's arguments, whose name depends on transformers' version."""
    name = "cache" if "cache" in inspect.signature(type(model).forward).parameters else "past_key_values"
    return {name: cache, "use_cache": True}


def make_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Return [queries, keys] as the mask that a model's own attention takes as it is."""
    return torch.where(visible, 0, torch.finfo(dtype).min).to(dtype)[None, None]


class CachedModel:
    def __init__(self, target: Target, taps: Sequence[int] = (), most_dropped: int = 0) -> None:
        self.target, self.taps, self.most_dropped, self.length = target, taps, most_dropped, 0
        self.cache = transformers.DynamicCache(config=target.model.config)
        self._is_all_full = all(type(layer) is DynamicLayer for layer in self.cache.layers)
        if most_dropped:
            require_rollback(target.model)
        if most_dropped and not ROLLS_BACK_RECURRENCES:
            self.cache = transformers.DynamicCache()  # its windows fail to roll back too, so keep every key

    def feed(self, tokens: Sequence[int], num_logits: int = 1, parents: Sequence[int] = ()) -> tuple[Tensor, States]:
        """Return the last tokens' logits and all their states. With `parents` they are a tree, whose root has -1."""
        model, device = self.target.model, self.target.head.device
        forget_rope_length(model, self.length + len(tokens))
        inputs = {"input_ids": torch.tensor([tokens], device=device)} | (
            self._describe_tree(parents) if parents else {}
        )
        with (
            self.target.without_adapter(self.target.adapter_is_draft),
            self.target.tap(self.taps, num_logits) as states,
        ):
            logits = model(**inputs, **name_cache(model, self.cache)).logits[0].float()
        if self.length == 0 and self.most_dropped and ROLLS_BACK_RECURRENCES:
            self.cache.activate_past_recording(recurrent_states_to_keep=self.most_dropped)  # windows and recurrences
        self.length += len(tokens)
        return logits, states

    def keep(self, path: Sequence[int], num_fed: int) -> None:
        """Of the last `num_fed` tokens, forget all but those at `path`."""
        if list(path) != list(range(len(path))):
            start = self.length - num_fed
            for states in (states for layer in self.cache.layers for states in (layer.keys, layer.values)):
                states[:, :, start : start + len(path)] = states[:, :, [start + node for node in path]]
        self.cache.crop(len(path) - num_fed)
        self.length -= num_fed - len(path)

    def _describe_tree(self, parents: Sequence[int]) -> dict[str, Tensor]:
        if not self._is_all_full:
            raise UserError("A tree can be verified only by a target with full attention in every layer. Drop --tree.")
        visible = torch.eye(len(parents), dtype=torch.bool)
        for node, parent in enumerate(parents):
            visible[node] |= visible[parent] if parent >= 0 else False
        whole = torch.cat([visible.new_ones(len(parents), self.length), visible], dim=1).to(self.target.head.device)
        return {"attention_mask": make_mask(whole, self.target.head.dtype), "position_ids": whole.sum(1)[None] - 1}
