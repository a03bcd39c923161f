"""What both EAGLE methods share: a layer that reads a state and the next token, and feeds its output back."""

import functools
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from shardtune.drafts.attention import Pair, Spans, attend_to_past, join
from shardtune.drafts.layers import Attend, Rotary, Rotation
from shardtune.drafts.method import Method, Pick, Propose
from shardtune.drafts.rows import Rows
from shardtune.drafts.target import States


class Feedback(Method):
    splits_context: ClassVar = True
    rotary: Rotary

    def read(self, states: States) -> Tensor:
        """Return the first step's input."""
        raise NotImplementedError

    def advance(
        self, hidden: Tensor, token_ids: Tensor, rotation: Rotation, attends: Sequence[Attend]
    ) -> tuple[Tensor, list[Pair]]:
        """Return the next state, and each layer's keys and values."""
        raise NotImplementedError

    def compute_logits(self, hidden: Tensor) -> Tensor:
        """Return one state's logits, over the target's vocabulary."""
        raise NotImplementedError

    def run_first_step(self, hidden: Tensor, rows: Rows) -> tuple[Tensor, list[Pair]]:
        """Run this rank's rows, causally within each sample."""
        spans = Spans(rows.starts[rows.mine], rows.mine + 1, 1, rows)

        def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            return spans.attend(query, (rows.gather(key), rows.gather(value)))

        rotation = self.rotary.turn(rows.send(rows.depths[rows.mine]), hidden)
        return self.advance(hidden, rows.read_tokens(rows.mine, 1), rotation, [attend] * len(self.list_layers()))

    def start_decoding(self) -> Propose:
        """Only rows that were built from the target's real states stay in the cache, even if a guess was accepted."""
        kept: list[list[Pair]] = [[] for _ in self.list_layers()]

        def propose(tokens: list[int], states: States, count: int, pick: Pick) -> None:
            hidden = self.read(states)
            token_ids, caches, position = tokens[-len(hidden) :], kept, len(tokens) - 1 - len(hidden)
            for step in range(count):
                positions = torch.arange(position, position := position + len(hidden), device=hidden.device)
                attends = [functools.partial(attend_to_past, past=past, is_causal=True) for past in caches]
                rotation = self.rotary.turn(positions, hidden)
                hidden, pairs = self.advance(hidden, positions.new_tensor(token_ids), rotation, attends)
                caches = [[join([*past, pair])] for past, pair in zip(caches, pairs, strict=True)]
                if step == 0:
                    kept[:] = caches
                hidden = hidden[-1:]
                token_ids = [pick(self.compute_logits(hidden[0]))]

        return propose
