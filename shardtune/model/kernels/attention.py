"""Attention over a flat prefix tree, registered with transformers so that models run it unmodified.

A token attends to its ancestors and itself, as far back in depth as its layer reaches. Three kernels do that:
variable-length flash for rows that share nothing, FlexAttention for trees, and SDPA (or plain matrix products,
for soft-capping and sinks) on blocks of queries with only the keys that they can see.

Under --cp_size, each rank holds a stretch of the row, and during attention all of it for some of the heads.
"""

import contextlib
import dataclasses
import functools
import importlib.util
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel, varlen
from torch.nn.attention import flex_attention as flex
from transformers import AttentionInterface, AttentionMaskInterface

from shardtune.errors import UserError
from shardtune.model.kernels.layout import CURRENT
from shardtune.model.kernels.masks import FLEX_BLOCK, Reach, TreeAttention
from shardtune.model.lockstep import keep_lockstep
from shardtune.world import World, has_modern_gpu

NAME = "shardtune_tree"
FLASH_GROUPS_HEADS = "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters  # not in every supported torch


def register_tree_attention() -> None:
    AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, _describe_mask)


def _describe_mask(config: Any, local_size: int | None = None, **_: Any) -> Reach:
    """Take the reach from the mask that the model asks for: not every model tells its attention function."""
    if local_size is None:
        return Reach()
    if local_size == getattr(config, "attention_chunk_size", None):
        return Reach(chunk=local_size)
    return Reach(window=local_size)


@torch.compiler.disable  # it branches on the tree's shape, which would recompile a layer for each batch
def attend(
    module: nn.Module,
    query: Tensor,  # [rows, heads, tokens, head size]; key and value may have fewer heads
    key: Tensor,
    value: Tensor,
    attention_mask: Reach,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    tree_attention: TreeAttention | Callable[..., Tensor] | None = None,  # or a kernel with a mask of its own
    softcap: float | None = None,
    s_aux: Tensor | None = None,  # [heads]: a sink's logit, which takes probability but adds no value
    **others: Any,
) -> tuple[Tensor, None]:
    if tree_attention is None and (layout := CURRENT.get()):  # some models pass no arguments on to their attention
        tree_attention = layout.attention
    if tree_attention is None:
        raise NotImplementedError("the model does not pass its arguments on to its attention")
    if callable(tree_attention):
        return tree_attention(*(states[0].transpose(0, 1) for states in (query, key, value)), scaling)[None], None
    for name in ("position_bias", "sinks", "indices", "block_indices"):
        if others.get(name) is not None:
            raise NotImplementedError(f"the model's attention takes {name}")
    if not isinstance(attention_mask, Reach):
        raise TypeError("the model builds an attention mask of its own")
    num_rows, num_heads, num_tokens, head_size = query.shape
    if num_rows > 1:
        query, key, value = (states.transpose(0, 1).flatten(1, 2)[None] for states in (query, key, value))
    world = tree_attention.world
    if world.context_size > 1:
        query, key, value, s_aux = trade_tokens_for_heads(query, key, value, s_aux, world)
    scale = head_size**-0.5 if scaling is None else scaling
    scores = _Scores(scale, dropout, softcap, s_aux)
    kernel = _choose_kernel(tree_attention, attention_mask, scores, query, value)
    output = kernel(query, key, value, tree_attention, attention_mask, scores)
    if world.context_size > 1:
        output = trade_heads_for_tokens(output.reshape(-1, *output.shape[-2:]), num_heads, world)
    return output.reshape(num_rows, num_tokens, num_heads, -1), None


def trade_tokens_for_heads(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, world: World
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """[1, heads, my tokens, head size] becomes [1, my heads, tokens, head size]. All ranks of the group must call this.

    Key heads are repeated, then padded with empty ones, as little as makes them divide among the ranks.
    """
    size, group_size = world.context_size, query.size(1) // key.size(1)
    _, repeats, num_key_heads = min(
        (padded * (1 + group_size // repeats), repeats, padded)
        for repeats in range(1, group_size + 1)
        if group_size % repeats == 0 and (padded := -(-key.size(1) * repeats // size) * size)
    )
    num_heads = num_key_heads * group_size // repeats

    def trade(states: Tensor, count: int) -> Tensor:
        heads = F.pad(states[0], (0, 0, 0, 0, 0, count - states.size(1)))
        sent = heads.unflatten(0, (size, -1)).transpose(1, 2)  # [to rank, my tokens, its heads, head size]
        return _AllToAll.apply(sent, world).flatten(0, 1).transpose(0, 1)[None]

    if sinks is not None:
        sinks = F.pad(sinks, (0, num_heads - len(sinks))).view(size, -1)[world.context_rank]
    key, value = (trade(states.repeat_interleave(repeats, dim=1), num_key_heads) for states in (key, value))
    return trade(query, num_heads), key, value, sinks


def trade_heads_for_tokens(output: Tensor, num_heads: int, world: World) -> Tensor:
    """[tokens, my heads, head size] becomes [my tokens, heads, head size]. Every rank must call this."""
    received = _AllToAll.apply(output.unflatten(0, (world.context_size, -1)), world)
    return received.transpose(0, 1).flatten(1, 2)[:, :num_heads]


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sent: Tensor, world: World) -> Tensor:
        ctx.world, sent = world, sent.contiguous()
        received = torch.empty_like(sent)
        keep_lockstep()
        dist.all_to_all_single(received, sent, group=world.context_group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradient, ctx.world), None


@dataclasses.dataclass(frozen=True)
class _Scores:
    scale: float
    dropout: float
    softcap: float | None
    sinks: Tensor | None


def _choose_kernel(
    attention: TreeAttention, reach: Reach, scores: _Scores, query: Tensor, value: Tensor
) -> Callable[..., Tensor]:
    reshaped = scores.softcap is not None or scores.sinks is not None
    flash_obstacles = {
        "soft-capping or sinks": reshaped,
        "attention dropout": scores.dropout > 0,
        "chunked attention": reach.chunk is not None,
        "a GPU older than Ampere": query.is_cuda and not has_modern_gpu(query.device),
        "fp32": query.dtype == torch.float32,
        "this head size": query.size(-1) != value.size(-1) or query.size(-1) > 256 or query.size(-1) % 8 != 0,
        "shared prefixes": attention.tree.shares_tokens,
    }
    kernels: dict[str, tuple[Callable[..., Tensor], dict[str, bool]]] = {
        "flash_attention_2": (_attend_by_flash, flash_obstacles),
        "flex_attention": (_attend_by_flex, {"attention dropout": scores.dropout > 0}),
        "sdpa": (functools.partial(_attend_by_blocks, _run_sdpa), {"soft-capping or sinks": reshaped}),
        "eager": (functools.partial(_attend_by_blocks, _run_eager), {}),
    }
    names = {"auto": list(kernels), "blocks": ["sdpa", "eager"]}.get(attention.kernel, [attention.kernel])
    for name in names:
        kernel, obstacles = kernels[name]
        if not any(obstacles.values()):
            return kernel
    obstacle = next(name for name, present in obstacles.items() if present)
    raise UserError(f"--attn_impl {attention.kernel} cannot handle {obstacle}. Use --attn_impl auto.")


def _repeat_heads(states: Tensor, num_heads: int) -> Tensor:
    return states if states.size(1) == num_heads else states.repeat_interleave(num_heads // states.size(1), dim=1)


def _attend_by_flash(
    query: Tensor, key: Tensor, value: Tensor, attention: TreeAttention, reach: Reach, scores: _Scores
) -> Tensor:
    extra: dict[str, Any] = {}
    if FLASH_GROUPS_HEADS:
        extra["enable_gqa"] = True
    else:
        key, value = _repeat_heads(key, query.size(1)), _repeat_heads(value, query.size(1))
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))  # [tokens, heads, head size]
    longest = int(np.diff(attention.tree.starts).max())
    window = (-1 if reach.window is None else reach.window - 1, 0)  # tokens to the left and right, besides itself
    output = varlen.varlen_attn(
        query, key, value, attention.starts, attention.starts, longest, longest,
        scale=scores.scale, window_size=window, **extra,
    )  # fmt: skip
    assert isinstance(output, Tensor)
    return output


def has_flash_3(device: torch.device) -> bool:
    """FlashAttention-3 is a package of its own, for Hopper alone."""
    is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
    return is_hopper and importlib.util.find_spec("flash_attn_interface") is not None


def switch_flash_3(on: bool) -> None:
    """Put it in the place of PyTorch's flash kernels, or take it out. That holds for the whole process."""
    if on and not _runs_flash_3():
        with warnings.catch_warnings(action="ignore"):  # that it overrides a kernel
            nn.attention.activate_flash_attention_impl("FA3")
    elif _runs_flash_3() and not on:
        nn.attention.restore_flash_attention_impl()


def _runs_flash_3() -> bool:
    return nn.attention.current_flash_attention_impl() == "FA3"


def allow_recompiling() -> None:
    """Training, evaluation and each kind of layer compile once each. Past its limit, torch silently runs uncompiled."""
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)


@functools.cache
def _compile_flex() -> Callable[..., Any]:
    allow_recompiling()
    return torch.compile(flex.flex_attention)


def _attend_by_flex(
    query: Tensor, key: Tensor, value: Tensor, attention: TreeAttention, reach: Reach, scores: _Scores
) -> Tensor:
    softcap, sinks = scores.softcap, scores.sinks
    score_mod = None if softcap is None else lambda score, *_: softcap * torch.tanh(score / softcap)
    output, totals = run_flex(
        query, key, value, attention.block_mask(reach), scores.scale, sinks is not None, score_mod
    )
    if sinks is not None:
        output = (output * torch.sigmoid(totals - sinks.view(1, -1, 1))[..., None]).to(query.dtype)
    return output.transpose(1, 2)


def run_flex(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: flex.BlockMask,
    scale: float,
    needs_totals: bool,
    score_mod: Any = None,
) -> tuple[Tensor, Any]:
    """Return the output and, if needed, the logarithm of each softmax's denominator."""
    num_tokens = query.size(2)
    # Contiguous even where nothing is padded: other strides would compile again.
    query, key, value = (
        F.pad(states, (0, 0, 0, -states.size(2) % FLEX_BLOCK)).contiguous() for states in (query, key, value)
    )
    group_size = query.size(1) // key.size(1)
    if group_size & (group_size - 1):  # its kernel for short queries takes only powers of two
        key, value = _repeat_heads(key, query.size(1)), _repeat_heads(value, query.size(1))
    kernel: Any = _compile_flex() if query.is_cuda else flex.flex_attention
    run = functools.partial(
        kernel, query, key, value, score_mod=score_mod, block_mask=mask, scale=scale, enable_gqa=True
    )
    if not needs_totals:
        return run()[:, :, :num_tokens], None
    output, extra = run(return_aux=flex.AuxRequest(lse=True))
    return output[:, :, :num_tokens], extra.lse[:, :, :num_tokens]


def _attend_by_blocks(
    run: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention: TreeAttention,
    reach: Reach,
    scores: _Scores,
) -> Tensor:
    blocks = attention.blocks(reach, query.dtype)
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))  # [tokens, heads, head size]
    if blocks.keys is not None:  # one gather and one split: slicing would fill a whole gradient for each block
        key, value = key.index_select(0, blocks.keys), value.index_select(0, blocks.keys)
    pieces = zip(
        query.split(blocks.query_sizes), key.split(blocks.key_sizes), value.split(blocks.key_sizes), strict=True
    )
    outputs = [
        run(*(states.transpose(0, 1)[None] for states in piece), mask, scores)[0].transpose(0, 1)
        for piece, mask in zip(pieces, blocks.masks, strict=True)
    ]
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _run_sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scores: _Scores) -> Tensor:
    if query.is_cuda:  # the GPU kernel that takes a mask does not take grouped heads
        key, value = _repeat_heads(key, query.size(1)), _repeat_heads(value, query.size(1))
    avoids_flash = scores.dropout > 0 and _runs_flash_3()  # which has no dropout
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]) if avoids_flash else contextlib.nullcontext():
        return F.scaled_dot_product_attention(
            query, key, value, mask, scores.dropout, mask is None, scale=scores.scale, enable_gqa=not query.is_cuda
        )


def _run_eager(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scores: _Scores) -> Tensor:
    key, value = _repeat_heads(key, query.size(1)), _repeat_heads(value, query.size(1))
    logits = query @ key.transpose(2, 3) * scores.scale
    if scores.softcap is not None:
        logits = scores.softcap * torch.tanh(logits / scores.softcap)
    logits = logits + (logits.new_full(logits.shape[2:], -torch.inf).triu(1) if mask is None else mask)
    if scores.sinks is not None:
        logits = torch.cat([logits, scores.sinks.view(1, -1, 1, 1).expand(*logits.shape[:3], 1)], dim=-1)
    weights = logits.softmax(-1, dtype=torch.float32)[..., : key.size(2)].to(query.dtype)
    return F.dropout(weights, scores.dropout) @ value
