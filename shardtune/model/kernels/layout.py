"""Tell the layers of the micro-batch that is running where each branch's history comes from.

Folding is the fallback that shares prefixes in any causal model, however its layers mix tokens. The model runs on
padded rows, with its own masks, positions and attention. Around each module that does not need rows, they are folded
into their prefix tree and unfolded again. Those are the MLPs, experts and linear layers, which treat each token alone,
and the recurrent layers that can follow a tree.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from shardtune.data.batching.packing import Batch, Integers, Tree, pack, send
from shardtune.model.kernels.cached import CachedPass
from shardtune.model.kernels.masks import TreeAttention

LEAST_HANDED_TOKENS = 32  # a shorter shared run is scanned again by each branch, which costs less than a state does
_STATE_TOKENS = 16  # about as many as take the memory of one state
_MOST_PADDING = 0.2  # of a row in a scan
_LEAST_SAVING = 0.2  # of the padded tokens; below this, folding's copies are taken to cost more than they save


@dataclasses.dataclass(eq=False)
class Run:
    """Tokens that a recurrent layer scans in one go."""

    tokens: Integers
    source: "Run | None"  # the run whose last state it starts from
    is_source: bool
    level: int  # the number of sources above it


@dataclasses.dataclass(frozen=True)
class Scans:
    """The calls that scan a tree, with each source before the runs that start from it."""

    calls: list[list[Run]]
    sizes: list[int]  # each call's tokens, with padding
    taken: Tensor | None  # the tree's token for each of those; None if they are the tree's own, in order
    kept: Tensor | None  # the reverse
    is_bulky: bool  # whether the calls would keep much more for the backward pass than the tokens alone
    starts: list[tuple[Tensor, Tensor]]  # of each ragged call's runs, on the device and on the host


class Layout:
    """One micro-batch's tree, with the indices that its layers share."""

    def __init__(self, tree: Tree, device: torch.device, attention: TreeAttention | None = None) -> None:
        self.tree, self.device, self.attention = tree, device, attention
        self.num_tokens, self.has_pictures = len(tree.depths), tree.last_slots is not None
        self._histories: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        self._scans: dict[bool, Scans] = {}

    def trace(self, token: int) -> Integers:
        """Return the token's ancestors, from the root, and then itself."""
        return np.flatnonzero(self.tree.ends[: token + 1] > token)

    def insert_histories(self, reach: int) -> tuple[Tensor, Tensor, Tensor]:
        """Lay out a row in which each branch follows its last `reach` ancestors.

        Return the tree's token for each place, the places that lie before a root, and each token's own place.
        """
        if reach not in self._histories:
            starts = self.tree.starts[1:-1]
            histories = [np.concatenate([np.full(reach, -1), self.trace(start)[:-1]]) for start in starts]
            inserted = np.concatenate([history[len(history) - reach :] for history in histories])
            tokens = np.arange(self.num_tokens)
            taken = np.insert(tokens, np.repeat(starts, reach), inserted)
            kept = tokens + reach * np.searchsorted(starts, tokens, side="right")
            blank = np.flatnonzero(taken < 0)
            self._histories[reach] = self._send(taken.clip(0)), self._send(blank), self._send(kept)
        return self._histories[reach]

    def plan_scans(self, is_ragged: bool) -> Scans:
        """Return the calls of a scan's kernel that cover the tree.

        A ragged kernel takes a level's runs end to end. Any other takes them as the rows of a few calls.
        """
        if is_ragged not in self._scans:
            self._scans[is_ragged] = self._plan_scans(is_ragged)
        return self._scans[is_ragged]

    def _plan_scans(self, is_ragged: bool) -> Scans:
        runs = sorted(self._list_runs(), key=lambda run: run.level)
        calls = [list(level) for _, level in itertools.groupby(runs, lambda run: run.level)]
        starts = []
        if is_ragged:
            rows = [[run.tokens for run in call] for call in calls]
            # Every layer gets these same tensors: flash-linear-attention caches by identity, and a miss waits.
            sums = (np.cumsum([0, *map(len, call)]) for call in rows)
            starts = [(self._send(each), torch.from_numpy(each)) for each in sums]
        else:
            calls = [call for level in calls for call in _group_rows(level, self.num_tokens)]
            rows = [
                [np.pad(run.tokens, (0, len(call[0].tokens) - len(run.tokens)), constant_values=-1) for run in call]
                for call in calls
            ]
        sizes, taken = [sum(map(len, call)) for call in rows], np.concatenate(list(itertools.chain(*rows)))
        cost = len(taken) + _STATE_TOKENS * sum(run.source is not None for run in runs)
        is_bulky = cost > 1.5 * self.num_tokens
        if np.array_equal(taken, np.arange(self.num_tokens)):
            return Scans(calls, sizes, None, None, is_bulky, starts)
        kept = np.unique(taken, return_index=True)[1][-self.num_tokens :]  # without padding's -1
        return Scans(calls, sizes, self._send(taken.clip(0)), self._send(kept), is_bulky, starts)

    def _list_runs(self) -> list[Run]:
        """Cut the tree wherever it branches. A piece that hands on no state is joined to each piece below it."""
        parents = {int(start): self.trace(start)[-2:-1] for start in self.tree.starts[:-1]}  # none for a root
        edges = np.union1d(self.tree.starts, np.concatenate(list(parents.values())) + 1).tolist()
        pieces = [(start, end, parents.get(start, [start - 1])) for start, end in itertools.pairwise(edges)]
        num_children = collections.Counter(int(token) for *_, parent in pieces for token in parent)
        runs, nothing = [], np.empty(0, dtype=np.int64)
        left: dict[int, tuple[Run | None, Integers]] = {}  # by a piece's last token: a source, and the tokens since
        for start, end, parent in pieces:
            source, tokens = left[int(parent[0])] if len(parent) else (None, nothing)
            tokens, count = np.concatenate([tokens, np.arange(start, end)]), num_children[end - 1]
            if count == 0 or (count > 1 and len(tokens) >= LEAST_HANDED_TOKENS):
                runs.append(Run(tokens, source, count > 0, source.level + 1 if source else 0))
                source, tokens = runs[-1], nothing
            left[end - 1] = source, tokens
        return runs

    def _send(self, indices: Integers) -> Tensor:
        return send(indices, self.device)


def _group_rows(runs: list[Run], most_tokens: int) -> list[list[Run]]:
    """Join runs of like length, the longest first. A source is never padded, since that would change its last state."""
    calls: list[list[Run]] = []
    for run in sorted(runs, key=lambda run: (-len(run.tokens), not run.is_source)):
        width = len(calls[-1][0].tokens) if calls else 0
        most_padding = 0 if run.is_source else max(_MOST_PADDING * width, _STATE_TOKENS)
        if calls and width - len(run.tokens) <= most_padding and len(calls[-1]) * width < most_tokens:
            calls[-1].append(run)
        else:
            calls.append([run])
    return calls


class FoldedRows(Layout):
    """Padded rows, and the tree that they fold into."""

    def __init__(self, tree: Tree, last_positions: Integers, device: torch.device) -> None:
        super().__init__(tree, device)
        self.paths = [self.trace(token) for token in last_positions]
        self.shape = len(self.paths), max(map(len, self.paths))

    @functools.cached_property
    def places(self) -> tuple[Tensor, Tensor]:
        """Return a place in the flattened rows for each token of the tree, and a token for each place."""
        tokens = np.concatenate([np.pad(path, (0, self.shape[1] - len(path)), "edge") for path in self.paths])
        return self._send(np.unique(tokens, return_index=True)[1]), self._send(tokens)


CURRENT: ContextVar[Layout | CachedPass | None] = ContextVar("layout", default=None)


@contextlib.contextmanager
def follow(layout: Layout | CachedPass | None) -> Iterator[None]:
    """Make `layout` the current one. A layer that is recomputed must follow the layout of its own forward pass."""
    earlier = CURRENT.set(layout)
    try:
        yield
    finally:
        CURRENT.reset(earlier)


def fold_rows(batch: Batch, device: torch.device) -> FoldedRows | None:
    """Return the layout of a padded batch, if folding is worth it."""
    num_rows, width = batch.input_ids.shape
    if num_rows in (1, width):  # in a square, a model that puts tokens before rows would go unnoticed
        return None
    folded = pack(batch.samples, "tree")
    if folded.num_tokens > (1 - _LEAST_SAVING) * batch.num_tokens:
        return None
    return FoldedRows(folded.tree, folded.last_positions, device)


class Folding:
    """Hooks that fold a module's inputs and unfold its output, while the current layout is `FoldedRows`."""

    def __init__(self, layers: nn.Module, scanning: list[nn.Module]) -> None:
        self.modules = list(dict.fromkeys(module for layer in layers.children() for module in _find(layer, scanning)))
        inside = {inner for module in self.modules for inner in module.modules()}
        self.covers_experts = all(module in inside for module in layers.modules() if _has_own_experts(module))
        self._handles: list[RemovableHandle] = []
        self._is_folded = False
        self._latest: tuple[Tensor, Tensor] | None = None  # q, k and v share an input, and so must their folded one

    def switch(self, on: bool) -> None:
        while self._handles:
            self._handles.pop().remove()
        self._latest = None
        if not on:
            return
        for module in self.modules:
            self._handles.append(module.register_forward_pre_hook(self._fold, with_kwargs=True))
            self._handles.append(module.register_forward_hook(self._unfold))

    def _fold(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        layout, first = CURRENT.get(), next(iter((*args, *kwargs.values())), None)
        self._is_folded = False
        if not (isinstance(layout, FoldedRows) and torch.is_tensor(first) and first.shape[:-1] == layout.shape):
            return None

        def fold(value: Any) -> Any:
            is_rows = torch.is_tensor(value) and value.shape[:2] == layout.shape
            return value.flatten(0, 1).index_select(0, layout.places[0])[None] if is_rows else value

        # An indexer may have folded the same input under no_grad.
        if not (self._latest and self._latest[0] is first and self._latest[1].requires_grad == first.requires_grad):
            self._latest = first, fold(first)
        self._is_folded, folded = True, self._latest[1]
        args = tuple(folded if value is first else fold(value) for value in args)
        return args, {name: folded if value is first else fold(value) for name, value in kwargs.items()}

    def _unfold(self, _: nn.Module, __: Any, output: Any) -> Any:
        layout = CURRENT.get()
        if not (self._is_folded and isinstance(layout, FoldedRows)):
            return None
        first = output[0] if isinstance(output, tuple) else output  # a router's logits may follow, and stay folded
        if first.ndim == 2:  # some mixtures leave it to their caller to restore the rows
            rows = first.index_select(0, layout.places[1])
        else:
            rows = first.squeeze(0).index_select(0, layout.places[1]).unflatten(0, layout.shape)
        return (rows, *output[1:]) if isinstance(output, tuple) else rows


def _has_own_experts(module: nn.Module) -> bool:
    return any(name == "experts" for name, _ in module.named_children())


def _find(parent: nn.Module, scanning: list[nn.Module]) -> Iterator[nn.Module]:
    """Yield the outermost modules to fold around."""
    for name, module in parent.named_children():
        is_block = name == "mlp" or _has_own_experts(module)
        is_block &= not any(isinstance(inner, nn.Conv1d) for inner in module.modules())
        if is_block or module in scanning or hasattr(module, "in_features"):
            yield module
        else:
            yield from _find(module, scanning)
