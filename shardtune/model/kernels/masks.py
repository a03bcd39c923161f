"""Who attends to whom in a flat prefix tree, in the forms that the attention kernels take."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from shardtune.data.batching.packing import Integers, Tree, send
from shardtune.model.kernels import costs
from shardtune.model.kernels.branches import Branches, Call
from shardtune.model.kernels.scores import make_mask
from shardtune.world import World

# The first two choose. "cudnn" is "auto" with cuDNN wherever it can run, which is how the self-check reaches it.
Kernel = Literal["auto", "blocks", "cudnn", "flash_attention_2", "flex_attention", "sdpa", "eager"]

FLEX_BLOCK = 128
_QUERY_BLOCK = 96
_CUDNN_HEAD_SIZE = 128  # the largest that all of its versions take
_CPU_SKIPS_FROM = 1024  # below this length, the CPU's causal kernel computes most of the masked half anyway


@dataclasses.dataclass(frozen=True)
class Reach:
    """How far back one layer sees. Models pass this around in place of their attention mask."""

    window: int | None = None
    chunk: int | None = None
    both_ways: bool = False  # an image's slots also see its later ones

    def lowest_depths(self, depths: Integers) -> Integers:
        if self.window is not None:
            return depths - self.window + 1
        return depths // self.chunk * self.chunk if self.chunk is not None else np.zeros_like(depths)


@dataclasses.dataclass(frozen=True)
class _Blocks:
    query_sizes: list[int]
    key_sizes: list[int]
    keys: Tensor | None  # every block's key positions, end to end; None if they are just the queries'
    masks: list[Tensor | None]  # [queries, keys], additive; None if plainly causal


class TreeAttention:
    """One micro-batch's tree, with the masks that its layers share. Passed to the model as `tree_attention`.

    "auto" takes `cudnn` and `flex` where they cost less than flash, if they are on: the self-check must have run them.
    """

    def __init__(self, tree: Tree, kernel: Kernel, world: World, cudnn: bool = False, flex: bool = False) -> None:
        self.tree, self.kernel, self.world, self.device = tree, kernel, world, world.device
        self.cudnn, self.flex = cudnn, flex
        self.chosen: dict[Hashable, Callable[..., Tensor]] = {}  # the kernel of each kind of layer
        self._calls: dict[tuple[Reach, int, int], list[Call]] = {}
        self._blocks: dict[Reach, _Blocks] = {}
        self._block_masks: dict[Reach, BlockMask] = {}

    def calls(self, reach: Reach, num_heads: int, head_size: int) -> list[Call]:
        if (kind := (reach, num_heads, head_size)) not in self._calls:
            branches, by_cudnn = self.cut_branches(*kind)
            self._calls[kind] = branches.plan_calls(by_cudnn, self.device)
        return self._calls[kind]

    def cut_branches(self, reach: Reach, num_heads: int, head_size: int) -> tuple[Branches, np.ndarray]:
        """Return the branches, and which of them go to cuDNN."""
        branches = Branches(self.tree.depths, reach.lowest_depths(self.tree.depths), reach.window)
        if not self.cudnn or head_size > _CUDNN_HEAD_SIZE:
            return branches, np.zeros(len(branches.num_keys), dtype=np.bool_)
        if self.kernel == "cudnn":
            return branches, branches.find_causal()
        return branches, branches.choose_cudnn(num_heads * head_size)

    def estimate(self, reach: Reach, num_heads: int, head_size: int) -> tuple[float, float]:
        """Return a layer's microseconds by branches, and by FlexAttention."""
        branches, by_cudnn = self.cut_branches(reach, num_heads, head_size)
        some, _ = _classify_blocks(*self._pad_to_blocks(reach))
        width = num_heads * head_size
        return branches.estimate(by_cudnn, width), costs.estimate_flex(len(self.tree.depths), int(some.sum()), width)

    def prefers_flex(self, reach: Reach, num_heads: int, head_size: int) -> bool:
        """Only on trees was it ever measured to be the faster."""
        if not self.flex or not self.tree.shares_tokens:
            return False
        by_branches, by_flex = self.estimate(reach, num_heads, head_size)
        return by_flex < by_branches

    def blocks(self, reach: Reach, dtype: torch.dtype) -> _Blocks:
        if reach not in self._blocks:
            self._blocks[reach] = self._build_blocks(reach, dtype)
        return self._blocks[reach]

    def block_mask(self, reach: Reach) -> BlockMask:
        if reach not in self._block_masks:
            self._block_masks[reach] = self._build_block_mask(reach)
        return self._block_masks[reach]

    def _build_blocks(self, reach: Reach, dtype: torch.dtype) -> _Blocks:
        depths, ends = self.tree.depths, self.tree.ends
        lowest = reach.lowest_depths(depths)
        edges = [0]
        for start, end in itertools.pairwise(self.tree.starts.tolist()):
            # Short branches join one block, and a long one is cut so that the masked half is mostly skipped.
            if start > edges[-1] and end - edges[-1] > _QUERY_BLOCK:
                edges.append(start)
            if lowest[end - 1] > 0 and end - start > _QUERY_BLOCK:  # pieces as long as the reach see few keys each
                size = max(_QUERY_BLOCK, reach.window or reach.chunk or 0)
                edges += range(start + size - int(depths[start]) % (reach.chunk or 1) % size, end, size)
            elif depths[start] > 0 or (self.device.type == "cpu" and end - start < _CPU_SKIPS_FROM):
                num_pieces = min(4, (end - start) // max(_QUERY_BLOCK, int(depths[start]) // 2))
                edges += [start + (end - start) * piece // num_pieces for piece in range(1, num_pieces)]
        edges.append(len(depths))
        if reach.both_ways:  # a block holds an image's keys to their end
            edges = [0, *np.unique(self._find_last_seen(reach)[np.array(edges[1:]) - 1] + 1).tolist()]
        keys, masks = [], []
        build_band = functools.cache(functools.partial(_build_band, reach.window, dtype, self.device))
        for start, end in itertools.pairwise(edges):
            # In depth-first order, whatever a block sees before its start is an ancestor of its first token.
            ancestors = np.flatnonzero((ends[:start] > start) & (depths[:start] >= lowest[start:end].min()))
            seen, queries = np.concatenate([ancestors, np.arange(start, end)]), np.arange(start, end)[:, None]
            is_one_branch = ends[start:end].min() >= end
            mask, last_seen = None, self._find_last_seen(reach)[queries] if reach.both_ways else queries
            is_one_branch &= not (last_seen > queries).any()  # and plainly causal
            if len(ancestors) and is_one_branch and (reach.window or lowest[start] == lowest[end - 1]):
                seen, mask = seen[::-1], build_band(end - start, len(seen))
            elif len(ancestors) or not is_one_branch or lowest[start:end].max() > depths[start]:
                visible = (seen <= last_seen) & (queries < ends[seen]) & (depths[seen] >= lowest[queries])
                mask = make_mask(send(visible, self.device), dtype)
            keys.append(seen)
            masks.append(mask)
        all_keys = np.concatenate(keys)
        gathered = send(all_keys, self.device) if len(all_keys) > len(depths) else None
        return _Blocks(np.diff(edges).tolist(), [len(seen) for seen in keys], gathered, masks)

    def _find_last_seen(self, reach: Reach) -> Integers:
        """Return the last place that each token sees, with padding to whole blocks."""
        places = np.arange(-(-len(self.tree.depths) // FLEX_BLOCK) * FLEX_BLOCK)
        if reach.both_ways and self.tree.last_slots is not None:
            places[: len(self.tree.depths)] = self.tree.last_slots
        return places

    def _pad_to_blocks(self, reach: Reach) -> tuple[Integers, Integers, Integers]:
        """Return each token's depth, the end of its descendants, and the lowest depth that it sees."""
        padding = np.arange(len(self.tree.depths), -(-len(self.tree.depths) // FLEX_BLOCK) * FLEX_BLOCK)
        depths = np.concatenate([self.tree.depths, np.zeros_like(padding)])
        ends = np.concatenate([self.tree.ends, padding + 1])  # padding sees only itself
        return depths, ends, reach.lowest_depths(depths)

    def _build_block_mask(self, reach: Reach) -> BlockMask:
        by_token = self._pad_to_blocks(reach)
        depth_of, end_of, lowest_of = (send(values.astype(np.int32), self.device) for values in by_token)

        def sees(_row: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query < end_of[key]) & (depth_of[key] >= lowest_of[query])

        some, full = _classify_blocks(*by_token)
        if not reach.both_ways:
            return build_block_mask(some, full, sees, self.device)
        last_seen, blocks = self._find_last_seen(reach), np.arange(len(some))
        last_of = send(last_seen.astype(np.int32), self.device)

        def sees_ahead(_row: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= last_of[query]) & (query < end_of[key]) & (depth_of[key] >= lowest_of[query])

        some |= (blocks > blocks[:, None]) & (blocks * FLEX_BLOCK <= last_seen[FLEX_BLOCK - 1 :: FLEX_BLOCK, None])
        return build_block_mask(some, full, sees_ahead, self.device)


def _classify_blocks(depths: Integers, ends: Integers, lowest: Integers) -> tuple[np.ndarray, np.ndarray]:
    """Return `some` and `full` for `build_block_mask`. create_block_mask would evaluate every pair of tokens."""
    block_depths, block_ends, block_lowest = (values.reshape(-1, FLEX_BLOCK) for values in (depths, ends, lowest))
    key = np.arange(len(block_ends))
    query = key[:, None]
    some = (key <= query) & (block_ends.max(1) > query * FLEX_BLOCK)
    some &= block_depths.max(1) >= block_lowest.min(1)[query]
    full = (key < query) & (block_ends.min(1) >= (query + 1) * FLEX_BLOCK)
    full &= block_depths.min(1) >= block_lowest.max(1)[query]
    return some, full


def _build_band(
    window: int | None, dtype: torch.dtype, device: torch.device, num_queries: int, num_keys: int
) -> Tensor:
    """Return the mask of the last tokens of a branch, for keys in reverse order.

    A key's distance then follows from row plus column, so the rows are overlapping views of one vector.
    """
    distances = torch.arange(1 - num_queries, num_keys, device=device)
    line = make_mask((distances >= 0) & (distances < (window or num_keys)), dtype)
    band = line.unfold(0, num_keys, 1)
    return band if device.type == "cpu" else band.contiguous()  # a GPU's kernel would copy it in every layer


def build_block_mask(
    some: np.ndarray, full: np.ndarray, sees: Callable[..., Tensor], device: torch.device
) -> BlockMask:
    """`some` and `full` say, for each block of queries and of keys, whether any pair and every pair is visible."""
    tables = [
        send(np.ascontiguousarray(table, dtype=np.int32), device)[None, None]
        for chosen in (some & ~full, full)
        for table in (chosen.sum(1), np.argsort(~chosen, axis=1, kind="stable"))
    ]
    return BlockMask.from_kv_blocks(tables[0], tables[1], tables[2], tables[3], BLOCK_SIZE=FLEX_BLOCK, mask_mod=sees)
