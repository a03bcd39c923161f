"""Attention over a flat prefix tree, registered with transformers so that models run it unmodified.

A token attends to its ancestors and itself, as far back in depth as its layer reaches. On a GPU that goes by branches,
to flash attention and cuDNN, or to FlexAttention where that costs less or flash cannot do it. Elsewhere SDPA (or plain
matrix products, for soft-capping and sinks) takes blocks of queries with only the keys that they can see.
"""

import dataclasses
import functools
import importlib.util
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import flex_attention as flex
from transformers import AttentionInterface, AttentionMaskInterface

from shardtune.errors import UserError
from shardtune.model.kernels.branches import AttendByBranches
from shardtune.model.kernels.cached import CachedPass
from shardtune.model.kernels.exchange import trade_heads_for_tokens, trade_tokens_for_heads
from shardtune.model.kernels.layout import CURRENT
from shardtune.model.kernels.masks import FLEX_BLOCK, Reach, TreeAttention
from shardtune.model.kernels.scores import Scores, run_eager, run_sdpa, runs_flash_3
from shardtune.world import announce, has_modern_gpu

NAME = "shardtune_tree"


def register_tree_attention() -> None:
    AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, _describe_mask)


def _describe_mask(config: Any, local_size: int | None = None, **mask: Any) -> Reach:
    """Take the reach from the mask that the model asks for: not every model tells its attention function."""
    if (layout := CURRENT.get()) and layout.has_pictures:
        reach = _probe_mask(mask["mask_function"], mask["batch_size"], mask["q_length"], layout.device)
        if reach:
            return reach
    if local_size is None:
        return Reach()
    if local_size == getattr(config, "attention_chunk_size", None):
        return Reach(chunk=local_size)
    return Reach(window=local_size)


def _probe_mask(sees: Callable[..., Tensor], num_rows: int, width: int, device: torch.device) -> Reach | None:
    """Return the reach of a mask in which images see both ways, or None. Only its function tells, and its window."""
    rows, places = torch.arange(num_rows, device=device)[:, None], torch.arange(width, device=device)
    if not sees(rows, rows * 0, places[:-1], places[1:]).any():
        return None
    num_seen = int(sees(rows[0], rows[0], places[-1:], places).sum())
    return Reach(window=num_seen if num_seen < width else None, both_ways=True)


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
    layout = CURRENT.get()
    if callable(tree_attention):
        by_token = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
        return tree_attention(*by_token, scaling)[None], None
    for name in ("position_bias", "sinks", "indices", "block_indices"):
        if others.get(name) is not None:
            raise NotImplementedError(f"the model's attention takes {name}")
    if not isinstance(attention_mask, Reach):
        raise TypeError("the model builds an attention mask of its own")
    num_rows, num_heads, num_tokens, head_size = query.shape
    scores = Scores(head_size**-0.5 if scaling is None else scaling, dropout, softcap, s_aux)
    if isinstance(layout, CachedPass):
        if attention_mask.both_ways:  # a pass may be too short for its mask to show the window
            attention_mask = dataclasses.replace(attention_mask, window=others.get("sliding_window"))
        return layout.attend(query, key, value, attention_mask, scores), None
    if tree_attention is None and layout:  # some models pass no arguments on to their attention
        tree_attention = layout.attention
    if tree_attention is None:
        raise NotImplementedError("the model does not pass its arguments on to its attention")
    if num_rows > 1:
        query, key, value = (states.transpose(0, 1).flatten(1, 2)[None] for states in (query, key, value))
    world = tree_attention.world
    if world.context_size > 1:
        query, key, value, s_aux = trade_tokens_for_heads(query, key, value, s_aux, world)
        scores = dataclasses.replace(scores, sinks=s_aux)
    kind = (attention_mask, query.shape, query.dtype, value.size(-1), dropout, scores.is_reshaped)  # of layer
    if (kernel := tree_attention.chosen.get(kind)) is None:
        kernel = tree_attention.chosen[kind] = _choose_kernel(tree_attention, attention_mask, scores, query, value)
    output = kernel(query, key, value, tree_attention, attention_mask, scores)
    if world.context_size > 1:
        output = trade_heads_for_tokens(output.reshape(-1, *output.shape[-2:]), num_heads, world)
    return output.reshape(num_rows, num_tokens, num_heads, -1), None


def _choose_kernel(
    attention: TreeAttention, reach: Reach, scores: Scores, query: Tensor, value: Tensor
) -> Callable[..., Tensor]:
    num_heads, head_size = query.size(1), query.size(-1)
    flash_obstacles = {
        "soft-capping or sinks": scores.is_reshaped,
        "attention dropout": scores.dropout > 0,
        "a GPU older than Ampere": query.is_cuda and not has_modern_gpu(query.device),
        "images that see both ways": reach.both_ways,
        "fp32": query.dtype == torch.float32,
        "this head size": head_size != value.size(-1) or head_size > 256 or head_size % 8 != 0,
    }
    kernels: dict[str, tuple[Callable[..., Tensor], dict[str, bool]]] = {
        "flash_attention_2": (_attend_by_branches, flash_obstacles),
        "flex_attention": (_attend_by_flex, {"attention dropout": scores.dropout > 0}),
        "sdpa": (functools.partial(_attend_by_blocks, run_sdpa), {"soft-capping or sinks": scores.is_reshaped}),
        "eager": (functools.partial(_attend_by_blocks, run_eager), {}),
    }
    names = [attention.kernel] if attention.kernel in kernels else list(kernels)
    if attention.kernel == "blocks":
        names = ["sdpa", "eager"]
    elif attention.kernel == "auto" and attention.prefers_flex(reach, num_heads, head_size):
        names.remove("flash_attention_2")
    for name in names:
        kernel, obstacles = kernels[name]
        if not any(obstacles.values()):
            return kernel
    obstacle = next(name for name, present in obstacles.items() if present)
    raise UserError(f"--attn_impl {attention.kernel} cannot handle {obstacle}. Use --attn_impl auto.")


def _attend_by_branches(
    query: Tensor, key: Tensor, value: Tensor, attention: TreeAttention, reach: Reach, scores: Scores
) -> Tensor:
    calls = attention.calls(reach, query.size(1), query.size(-1))
    return AttendByBranches.apply(query, key, value, calls, scores.scale)


def has_flash_3(device: torch.device) -> bool:
    """FlashAttention-3 is a package of its own, for Hopper alone."""
    is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
    return is_hopper and importlib.util.find_spec("flash_attn_interface") is not None


def switch_flash_3(on: bool) -> None:
    """Put it in the place of PyTorch's flash kernels, or take it out. That holds for the whole process."""
    if on and not runs_flash_3():
        with warnings.catch_warnings(action="ignore"):  # that it overrides a kernel
            nn.attention.activate_flash_attention_impl("FA3")
    elif runs_flash_3() and not on:
        nn.attention.restore_flash_attention_impl()


def allow_recompiling() -> None:
    """Training, evaluation and each kind of layer compile once each. Past its limit, torch silently runs uncompiled."""
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)


@functools.cache
def _compile_flex(has_gradients: bool) -> Callable[..., Any]:
    purpose = "with" if has_gradients else "without"
    announce(f"Compiling FlexAttention for passes {purpose} gradients. That takes 10 s or more, until it is cached.")
    allow_recompiling()
    return torch.compile(flex.flex_attention)


def _attend_by_flex(
    query: Tensor, key: Tensor, value: Tensor, attention: TreeAttention, reach: Reach, scores: Scores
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
    query, key, value = map(_pad_to_blocks, (query, key, value))
    kernel: Any = _compile_flex(query.requires_grad) if query.is_cuda else flex.flex_attention
    # Once lengths vary, torch cannot see that they are whole blocks, and would check the bounds of every load.
    run = functools.partial(
        kernel, query, key, value, score_mod=score_mod, block_mask=mask, scale=scale, enable_gqa=True,
        kernel_options={"IS_DIVISIBLE": True},
    )  # fmt: skip
    if not needs_totals:
        return run()[:, :, :num_tokens], None
    output, extra = run(return_aux=flex.AuxRequest(lse=True))
    return output[:, :, :num_tokens], extra.lse[:, :, :num_tokens]


def _pad_to_blocks(states: Tensor) -> Tensor:
    """Always give the same strides, since others would compile again. The output takes them too, as o_proj needs."""
    padded = F.pad(states.transpose(1, 2), (0, 0, 0, 0, 0, -states.size(2) % FLEX_BLOCK))
    return padded.contiguous().transpose(1, 2)


def _attend_by_blocks(
    run: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention: TreeAttention,
    reach: Reach,
    scores: Scores,
) -> Tensor:
    blocks = attention.blocks(reach, query.dtype)
    if len(blocks.masks) == 1 and blocks.keys is None:
        return run(query, key, value, blocks.masks[0], scores).transpose(1, 2)
    query, key, value = (states.transpose(1, 2) for states in (query, key, value))  # [1, tokens, heads, head size]
    if blocks.keys is not None:  # one gather and one split: slicing would fill a whole gradient for each block
        key, value = (states.squeeze(0).index_select(0, blocks.keys)[None] for states in (key, value))
    pieces = query.split(blocks.query_sizes, 1), key.split(blocks.key_sizes, 1), value.split(blocks.key_sizes, 1)
    outputs = [
        run(*(states.transpose(1, 2) for states in piece), mask, scores).transpose(1, 2)
        for *piece, mask in zip(*pieces, blocks.masks, strict=True)
    ]
    return torch.cat(outputs, dim=1)
