"""Attention of one block of queries, under a dense mask: by SDPA, or by plain products where that cannot do it."""

import contextlib
import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel


@dataclasses.dataclass(frozen=True)
class Scores:
    """What a layer does between the product of queries and keys and that with the values."""

    scale: float
    dropout: float
    softcap: float | None
    sinks: Tensor | None

    @property
    def is_reshaped(self) -> bool:
        return self.softcap is not None or self.sinks is not None

    def weigh(self, products: Tensor, mask: Tensor) -> Tensor:
        """Return the values' weights. The `products`, [rows, heads, queries, keys], are overwritten."""
        logits = products.mul_(self.scale)
        if self.softcap is not None:
            logits = self.softcap * torch.tanh(logits / self.softcap)
        logits = logits.add_(mask)
        if self.sinks is not None:
            logits = torch.cat([logits, self.sinks.view(1, -1, 1, 1).expand(*logits.shape[:3], 1)], dim=-1)
        weights = logits.softmax(-1, dtype=torch.float32)[..., : products.size(-1)].to(products.dtype)
        return F.dropout(weights, self.dropout)


def make_mask(is_visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the additive form, to which SDPA would otherwise convert it in each layer."""
    return torch.full_like(is_visible, -torch.inf, dtype=dtype).masked_fill_(is_visible, 0)


def runs_flash_3() -> bool:
    return nn.attention.current_flash_attention_impl() == "FA3"


def run_sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scores: Scores) -> Tensor:
    if query.is_cuda:  # the GPU kernel that takes a mask takes no grouped heads, so each group is a row of the batch
        query = query.view(key.size(1), -1, *query.shape[2:])
        key, value = (states.transpose(0, 1).expand(-1, query.size(1), -1, -1) for states in (key, value))
    avoids_flash = scores.dropout > 0 and runs_flash_3()  # which has no dropout
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]) if avoids_flash else contextlib.nullcontext():
        output = F.scaled_dot_product_attention(
            query, key, value, mask, scores.dropout, mask is None, scale=scores.scale, enable_gqa=not query.is_cuda
        )
    return output.flatten(0, 1)[None] if query.is_cuda else output


def run_eager(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scores: Scores) -> Tensor:
    by_head, by_group = (*query.shape[:3], -1), (*key.shape[:2], query.size(1) // key.size(1) * query.size(2), -1)
    products = (query.reshape(by_group) @ key.mT).view(by_head)
    if mask is None:
        mask = products.new_full(products.shape[2:], -torch.inf).triu(1)
    return (scores.weigh(products, mask).reshape(by_group) @ value).view(by_head)
