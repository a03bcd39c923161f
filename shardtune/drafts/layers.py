"""The decoder layer that drafts are built from, under the tensor names that serving engines expect."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.qwen3.modeling_qwen3 import Qwen3MLP, Qwen3RMSNorm, Qwen3RotaryEmbedding, rotate_half

from shardtune.drafts.attention import Pair

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # from the new tokens' queries, keys and values
Rotation = tuple[Tensor, Tensor]
_SHAPE_KEYS = (
    "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim", "hidden_act",
    "rms_norm_eps", "max_position_embeddings", "rope_parameters",
)  # fmt: skip


def complete_config(config: dict[str, Any]) -> dict[str, Any]:
    """Spell RoPE in both the old and the new way: a loader silently defaults the one that it misses."""
    rope = {"rope_type": "default", "rope_theta": config.get("rope_theta", 10000.0)}
    for given in (config.get("rope_scaling") or {}, config.get("rope_parameters") or {}):
        rope |= {"rope_type" if key == "type" else key: value for key, value in given.items()}
    scaling = (
        {} if rope["rope_type"] == "default" else {"rope_scaling": {k: rope[k] for k in rope if k != "rope_theta"}}
    )
    return {key: value for key, value in config.items() if key != "rope_scaling"} | scaling | {
        "rope_theta": rope["rope_theta"],
        "rope_parameters": rope,
        "head_dim": config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"],
        "num_key_value_heads": config.get("num_key_value_heads") or config["num_attention_heads"],
        "tie_word_embeddings": False,
    }  # fmt: skip


def read_shape(config: dict[str, Any]) -> Any:
    return transformers.Qwen3Config(**{key: config[key] for key in _SHAPE_KEYS if key in config})


def make_norm(shape: Any) -> nn.Module:
    return Qwen3RMSNorm(shape.hidden_size, shape.rms_norm_eps)


class Rotary(Qwen3RotaryEmbedding):
    def turn(self, positions: Tensor, like: Tensor) -> Rotation:
        cos, sin = self(like, positions[None])
        return cos[0, :, None], sin[0, :, None]


def _rotate(states: Tensor, rotation: Rotation) -> Tensor:
    return states * rotation[0] + rotate_half(states) * rotation[1]


class Attention(nn.Module):
    def __init__(self, shape: Any, input_width: int, norms_heads: bool) -> None:
        super().__init__()
        self.head_size = size = shape.head_dim
        self.q_proj = nn.Linear(input_width, shape.num_attention_heads * size, bias=False)
        self.k_proj = nn.Linear(input_width, shape.num_key_value_heads * size, bias=False)
        self.v_proj = nn.Linear(input_width, shape.num_key_value_heads * size, bias=False)
        self.o_proj = nn.Linear(shape.num_attention_heads * size, shape.hidden_size, bias=False)
        self.q_norm, self.k_norm = (
            Qwen3RMSNorm(size, shape.rms_norm_eps) if norms_heads else nn.Identity() for _ in "qk"
        )

    def project(self, inputs: Tensor, rotation: Rotation) -> Pair:
        key, value = (linear(inputs).unflatten(1, (-1, self.head_size)) for linear in (self.k_proj, self.v_proj))
        return _rotate(self.k_norm(key), rotation), value

    def forward(self, inputs: Tensor, rotation: Rotation, attend: Attend) -> tuple[Tensor, Pair]:
        query = _rotate(self.q_norm(self.q_proj(inputs).unflatten(1, (-1, self.head_size))), rotation)
        pair = self.project(inputs, rotation)
        return self.o_proj(attend(query, *pair).flatten(1)), pair


class Layer(nn.Module):
    """Takes [tokens, width], and also returns its keys and values. It keeps no state, so it can be recomputed."""

    norms_residual = False  # a variant of EAGLE-3

    def __init__(
        self, shape: Any, norms_input: bool = True, norms_heads: bool = False, is_eagle3: bool = False
    ) -> None:
        super().__init__()
        self.self_attn = Attention(shape, shape.hidden_size * (1 + is_eagle3), norms_heads)
        self.mlp = Qwen3MLP(shape)
        self.input_layernorm = make_norm(shape) if norms_input else nn.Identity()
        self.post_attention_layernorm = make_norm(shape)
        self.hidden_norm = make_norm(shape) if is_eagle3 else None

    def forward(
        self, hidden: Tensor, rotation: Rotation, attend: Attend, embeddings: Tensor | None = None
    ) -> tuple[Tensor, Pair]:
        inputs = self.norm_inputs(hidden, embeddings)
        attended, pair = self.self_attn(inputs, rotation, attend)
        hidden = (inputs[:, -hidden.size(1) :] if self.norms_residual else hidden) + attended
        return hidden + self.mlp(self.post_attention_layernorm(hidden)), pair

    def norm_inputs(self, hidden: Tensor, embeddings: Tensor | None) -> Tensor:
        if self.hidden_norm is None:
            return self.input_layernorm(hidden)
        return torch.cat([self.input_layernorm(embeddings), self.hidden_norm(hidden)], dim=1)
