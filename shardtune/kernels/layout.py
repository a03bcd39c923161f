"""The micro-batch that is running, for layers that are not told of it: where each branch's history comes from."""

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor

from shardtune.batching.packing import Integers, Tree, send
from shardtune.kernels.masks import TreeAttention

LEAST_HANDED_TOKENS = 32  # a shorter shared run is scanned again by each branch, which costs less than a state does
_STATE_TOKENS = 16  # about as many as take the memory of one state
_MOST_PADDING = 0.2  # of a row in a scan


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


class Layout:
    """One micro-batch's tree, with the indices that its layers share."""

    def __init__(self, tree: Tree, device: torch.device, attention: TreeAttention | None = None) -> None:
        self.tree, self.device, self.attention = tree, device, attention
        self.num_tokens = len(tree.depths)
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
        if is_ragged:
            rows = [[run.tokens for run in call] for call in calls]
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
            return Scans(calls, sizes, None, None, is_bulky)
        kept = np.unique(taken, return_index=True)[1][-self.num_tokens :]  # without padding's -1
        return Scans(calls, sizes, self._send(taken.clip(0)), self._send(kept), is_bulky)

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


CURRENT: ContextVar[Layout | None] = ContextVar("layout", default=None)


@contextlib.contextmanager
def follow(layout: Layout | None) -> Iterator[None]:
    """Make `layout` the current one. A layer that is recomputed must follow the layout of its own forward pass."""
    earlier = CURRENT.set(layout)
    try:
        yield
    finally:
        CURRENT.reset(earlier)
