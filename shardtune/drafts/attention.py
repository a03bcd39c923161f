"""The one attention pattern that drafts train with, and the plain one that they decode with.

A query sees a span of the context, and the few keys that are private to its group: an EAGLE row's earlier unrolled
steps, or a DFlash block. Memory grows linearly with unroll depth and anchors: plain attention takes a few groups at a
time, and flex attention's softmax over the context is merged with one over the private keys. States are
[tokens, heads, head size].
"""

import functools
import itertools
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from shardtune.data.batching.packing import Integers
from shardtune.drafts.rows import Rows
from shardtune.model.kernels.attention import run_flex
from shardtune.model.kernels.masks import FLEX_BLOCK, build_block_mask
from shardtune.model.kernels.recompute import recompute

Pair = tuple[Tensor, Tensor]  # keys and values
_QUERIES_AT_A_TIME = {"cpu": 64, "cuda": 256}

_recompute = functools.partial(recompute, preserve_rng_state=False)


class Spans:
    """Group g, of `group_size` consecutive queries, sees the context from starts[g] up to but not stops[g]."""

    def __init__(self, starts: Integers, stops: Integers, group_size: int, rows: Rows) -> None:
        self.starts, self.stops = np.repeat(starts, group_size), np.repeat(stops, group_size)
        self.group_size, self.rows = group_size, rows

    def attend(self, query: Tensor, context: Pair, private: Sequence[Pair] = (), scale: float | None = None) -> Tensor:
        scale, own = scale or query.size(-1) ** -0.5, [states for pair in private for states in pair]
        if self.rows.uses_flex:
            queries, key, value = _put_heads_first(query, *context)
            output, totals = run_flex(queries, key, value, self._block_mask, scale, needs_totals=True)
            output, totals = output.squeeze(0).transpose(0, 1), totals.squeeze(0).T
            return _recompute(self._merge, query, output, totals, scale, *own) if own else output
        sizes = [chunk.stop - chunk.start for chunk in self._chunks]
        parts = zip(self._chunks, *(states.split(sizes) for states in (query, *own)), strict=True)
        return torch.cat([_recompute(self._attend_chunk, scale, *context, *part) for part in parts])

    def _merge(self, query: Tensor, output: Tensor, totals: Tensor, scale: float, *private: Tensor) -> Tensor:
        """`totals` is the logarithm of the denominator of the softmax that gave `output`."""
        groups = (-1, self.group_size)
        key, value = (torch.cat([states.unflatten(0, groups) for states in private[at::2]], 1) for at in (0, 1))
        queries = query.unflatten(0, groups).unflatten(2, (key.size(2), -1))
        logits = torch.einsum("bqhgd,bkhd->bqhgk", queries * scale, key).float()
        own = torch.einsum("bqhgk,bkhd->bqhgd", logits.softmax(-1).to(value.dtype), value).reshape(output.shape)
        share = torch.sigmoid(totals - logits.logsumexp(-1).reshape(totals.shape))[..., None].to(query.dtype)
        return output * share + own * (1 - share)

    def _attend_chunk(
        self, scale: float, key: Tensor, value: Tensor, chunk: slice, query: Tensor, *private: Tensor
    ) -> Tensor:
        seen = slice(int(self.starts[chunk].min()), int(self.stops[chunk].max()))
        places = torch.arange(seen.start, seen.stop, device=query.device)
        groups = torch.arange(len(query), device=query.device) // self.group_size
        in_span = (self._bounds[0][chunk, None] <= places) & (places < self._bounds[1][chunk, None])
        visible = torch.cat([in_span, groups[:, None] == groups.repeat(len(private) // 2)], dim=1)
        key, value = torch.cat([key[seen], *private[::2]]), torch.cat([value[seen], *private[1::2]])
        return _attend(query, key, value, visible, scale)

    @functools.cached_property
    def _chunks(self) -> list[slice]:
        """Whole groups. Only short samples share a chunk, since its queries are multiplied by all of their keys."""
        size = max(1, _QUERIES_AT_A_TIME[self.rows.device.type] // self.group_size) * self.group_size
        firsts = np.flatnonzero(np.diff(self.starts)) + 1  # the first query of each further sample
        cuts = [0]
        while (usual := cuts[-1] + size) < len(self.starts) - size // 2:
            near = firsts[abs(firsts - usual) <= size // 2]
            cuts.append(int(near[-1]) if len(near) else usual)
        return [slice(*ends) for ends in itertools.pairwise([*cuts, len(self.starts)])]

    @functools.cached_property
    def _bounds(self) -> tuple[Tensor, Tensor]:
        return self.rows.send(self.starts), self.rows.send(self.stops)

    @functools.cached_property
    def _block_mask(self) -> BlockMask:
        starts, stops = (np.pad(ends, (0, -len(ends) % FLEX_BLOCK), "edge") for ends in (self.starts, self.stops))
        lows, highs = starts.reshape(-1, FLEX_BLOCK), stops.reshape(-1, FLEX_BLOCK)
        keys = np.arange(0, len(self.rows.tokens), FLEX_BLOCK)
        some = (lows.min(1)[:, None] < keys + FLEX_BLOCK) & (keys < highs.max(1)[:, None])
        full = (lows.max(1)[:, None] <= keys) & (keys + FLEX_BLOCK <= highs.min(1)[:, None])
        start_of, stop_of = (self.rows.send(ends.astype(np.int32)) for ends in (starts, stops))

        def sees(_row: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (start_of[query] <= key) & (key < stop_of[query])

        return build_block_mask(some, full, sees, self.rows.device)


def _put_heads_first(*states: Tensor) -> tuple[Tensor, ...]:
    return tuple(each.transpose(0, 1)[None] for each in states)


def _attend(query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None, scale: float | None = None) -> Tensor:
    query, key, value = _put_heads_first(query, key, value)
    output = F.scaled_dot_product_attention(query, key, value, visible, scale=scale, enable_gqa=True)
    return output.squeeze(0).transpose(0, 1)


def attend_to_past(query: Tensor, key: Tensor, value: Tensor, past: Sequence[Pair], is_causal: bool) -> Tensor:
    """Decoding: the new tokens see all of the past, and each other, or only their earlier ones."""
    key, value = join([*past, (key, value)])
    mask = torch.ones(len(query), len(key), dtype=torch.bool, device=query.device).tril(len(key) - len(query))
    return _attend(query, key, value, mask if is_causal else None)


def join(pairs: Sequence[Pair]) -> Pair:
    return torch.cat([pair[0] for pair in pairs]), torch.cat([pair[1] for pair in pairs])
