"""Speculative decoding with key-value caches. Greedy or sampled, the text is distributed as the target's own."""

import dataclasses
import itertools
from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from shardtune.data.sample import Sample
from shardtune.data.text import count_common
from shardtune.drafts.method import Method, Propose
from shardtune.drafts.target import CachedModel, States, Target
from shardtune.errors import UserError
from shardtune.world import World


@dataclasses.dataclass
class Sampler:
    temperature: float = 0.0
    top_p: float = 1.0
    generator: torch.Generator | None = None  # on the CPU

    def distribute(self, logits: Tensor) -> Tensor:
        probabilities = (logits.float().cpu() / self.temperature).softmax(-1)
        if self.top_p < 1:
            ranked = probabilities.sort(descending=True)
            probabilities[ranked.indices[ranked.values.cumsum(0) - ranked.values >= self.top_p]] = 0
        return probabilities / probabilities.sum()

    def draw(self, probabilities: Tensor) -> int:
        return int(torch.multinomial(probabilities, 1, generator=self.generator))

    def pick(self, logits: Tensor) -> int:
        return self.draw(self.distribute(logits)) if self.temperature else int(logits.argmax())

    def verify(self, token: int, draft_logits: Tensor, target_logits: Tensor) -> int:
        """Return the proposed token if it is accepted, or else the one that replaces it."""
        if not self.temperature:
            return int(target_logits.argmax())
        wanted, proposed = self.distribute(target_logits), self.distribute(draft_logits)
        rest = (wanted - proposed).clamp(min=0)
        if torch.rand((), generator=self.generator) * proposed[token] < wanted[token] or not rest.any():
            return token
        return self.draw(rest)


@dataclasses.dataclass
class Decoder:
    """Under a sharded target every rank must decode the same prompts. They follow rank 0's choices."""

    target: Target
    stop_ids: Collection[int]
    max_new_tokens: int
    sampler: Sampler = dataclasses.field(default_factory=Sampler)
    world: World = dataclasses.field(default_factory=World)

    def fit(self, prompt: list[int], draft: Method, count: int) -> "Decoder":
        """Return a decoder whose reply stays within the models' positions."""
        if (room := draft.count_room(count) - len(prompt)) < 2:
            raise UserError(f"A prompt of {len(prompt):,} tokens fills the models' positions. Lower --max_length.")
        return dataclasses.replace(self, max_new_tokens=int(min(self.max_new_tokens, room)))

    @torch.no_grad()
    def decode_alone(self, prompt: list[int]) -> list[int]:
        model, reply = CachedModel(self.target), list[int]()
        while not reply or not self._is_done(reply):
            logits, _ = model.feed(reply[-1:] or prompt)
            reply.append(self.world.broadcast(self.sampler.pick(logits[0])))
        return reply

    @torch.no_grad()
    def decode(
        self, prompt: list[int], draft: Method, count: int, tree: Sequence[int] = ()
    ) -> tuple[list[int], list[int]]:
        """Return the reply, and how many proposals each round accepted. `tree` gives each position's candidates."""
        model, propose = CachedModel(self.target, draft.taps, count), draft.start_decoding()
        logits, states = model.feed(prompt)
        reply, accepted = [self.world.broadcast(self.sampler.pick(logits[0]))], []
        while not self._is_done(reply):
            tokens, states = self._run_round(model, propose, prompt + reply, states, count, tree)
            kept = next((place + 1 for place, token in enumerate(tokens) if token in self.stop_ids), len(tokens))
            accepted.append(min(kept, len(tokens) - 1))
            reply += tokens[:kept]
        return reply[: self.max_new_tokens], accepted

    def decode_for_replay(self, prompt: list[int], count: int) -> list[int]:
        """Return the target's own reply, as far as the last round's proposals may reach."""
        return dataclasses.replace(self, max_new_tokens=self.max_new_tokens + count).decode_alone(prompt)

    @torch.no_grad()
    def replay(self, prompt: list[int], reply: list[int], draft: Method, count: int) -> list[int]:
        """Return what each round of greedy `decode` would accept, from one pass of the target over its `reply`."""
        text, propose = prompt + reply, draft.start_decoding()
        states = CachedModel(self.target, draft.taps).feed(text[:-1])[1]
        guesses, accepted = list[int](), list[int]()

        def pick(logits: Tensor) -> int:
            guesses.append(int(logits.argmax()))
            return guesses[-1]

        start, end = 0, len(prompt)  # of the states that the draft has not read; token `end` is the newest
        while not self._is_done(text[len(prompt) : end + 1]):
            propose(text[: end + 1], {name: value[start:end] for name, value in states.items()}, count, pick)
            accepted.append(self.world.broadcast(count_common(guesses[-count:], text[end + 1 :])))
            start, end = end, end + accepted[-1] + 1
        return accepted

    def _is_done(self, reply: list[int]) -> bool:
        return len(reply) >= self.max_new_tokens or reply[-1] in self.stop_ids

    def _run_round(
        self, model: CachedModel, propose: Propose, tokens: list[int], states: States, count: int, tree: Sequence[int]
    ) -> tuple[list[int], States]:
        """Return the accepted proposals and the target's next token, and the target's states for those before it."""
        nodes, drafted = [tokens[-1]], []

        def pick(logits: Tensor) -> int:
            drafted.append(logits)
            nodes.append(self.sampler.pick(logits))
            return nodes[-1]

        propose(tokens, states, count, pick)
        parents = list(range(-1, count))
        if tree:
            nodes, parents = _grow_tree(tokens[-1], drafted, tree)
        nodes = self.world.broadcast(nodes)
        logits, states = model.feed(nodes, len(nodes), parents if tree else ())
        children, path = {pair: node for node, pair in enumerate(zip(parents, nodes, strict=True))}, [0]
        while True:
            # A tree's candidates were not sampled, so the target samples for itself and follows any that matches.
            node = path[-1]
            if tree or node == count:
                token = self.sampler.pick(logits[node])
            else:
                token = self.sampler.verify(nodes[node + 1], drafted[node], logits[node])
            if (node, token) not in children:
                break
            path.append(children[node, token])
        path, token = self.world.broadcast((path, token))
        model.keep(path, len(nodes))
        return [*(nodes[node] for node in path[1:]), token], {name: value[path] for name, value in states.items()}


def _grow_tree(root: int, drafted: list[Tensor], widths: Sequence[int]) -> tuple[list[int], list[int]]:
    """Return the tokens and parents of every combination of each position's likeliest tokens."""
    nodes, parents, level = [root], [-1], range(1)
    for logits, width in zip(drafted, widths, strict=True):
        for parent, token in itertools.product(level, logits.topk(width).indices.tolist()):
            nodes.append(token)
            parents.append(parent)
        level = range(level.stop, len(nodes))
    return nodes, parents


def summarise_rounds(accepted: Sequence[int], count: int) -> tuple[float, list[float]]:
    """Return the tokens gained a round, and the share of rounds that accept each position."""
    by_position = [sum(own > position for own in accepted) / max(1, len(accepted)) for position in range(count)]
    return 1 + sum(by_position), by_position


def cut_prompt(sample: Sample) -> list[int]:
    """Return what comes before the last reply, or the first half of plain text."""
    last_unlabelled = int(np.flatnonzero(~sample.trained)[-1])
    return sample.input_ids[: last_unlabelled + 1 if last_unlabelled else max(1, len(sample) // 2)].tolist()
