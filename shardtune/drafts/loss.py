"""Score a draft's predictions against the teacher, on supervised tokens only, a chunk at a time.

As in fine-tuning, each chunk's gradient is formed while its logits exist, so no head runs twice.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shardtune.data.batching.packing import Integers
from shardtune.drafts.rows import Rows
from shardtune.drafts.target import States, Target
from shardtune.model.kernels.loss import count_chunk_rows
from shardtune.model.kernels.matmul import add_product, multiply


@dataclasses.dataclass(frozen=True)
class Mix:
    """The weighted losses, and the filter that sampling will use."""

    weights: dict[str, float]
    top_k: int = 20
    top_p: float = 0.95

    @property
    def is_soft(self) -> bool:
        return bool(self.weights.keys() & {"soft_ce", "tvd", "tvd_deploy"})

    def filter(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the ids and probabilities of the top k, without those after the first top p of their mass."""
        top = logits.topk(min(self.top_k, logits.size(1)))
        probabilities = top.values.softmax(1)
        kept = probabilities * (probabilities.cumsum(1) - probabilities < self.top_p)
        return top.indices, kept / kept.sum(1, keepdim=True)

    def spread(self, logits: Tensor) -> Tensor:
        return torch.zeros_like(logits).scatter(1, *self.filter(logits))


@dataclasses.dataclass(frozen=True)
class Lesson:
    """The hard and soft labels of some positions, in the draft's vocabulary. A token outside it is -1."""

    mix: Mix
    tokens: Tensor  # the data's
    top: Tensor  # the teacher's likeliest
    counts: Tensor  # whether the position has a loss
    soft: Tensor | None
    filtered: Tensor | None

    def select(self, index: Tensor) -> "Lesson":
        tensors: dict[str, Any] = {name: value[index] for name, value in vars(self).items() if torch.is_tensor(value)}
        return dataclasses.replace(self, **tensors)

    def weigh(self, logits: Tensor) -> Tensor:
        """Return each position's loss."""
        losses: dict[str, Callable[[], Tensor]] = {
            "ce": lambda: F.cross_entropy(logits, self.tokens, ignore_index=-1, reduction="none"),
            "argmax_ce": lambda: F.cross_entropy(logits, self.top, ignore_index=-1, reduction="none"),
            "soft_ce": lambda: -(logits.log_softmax(1) * self.soft).sum(1),  # type: ignore[operator]
            "tvd": lambda: (logits.softmax(1) - self.soft).abs().sum(1) / 2,  # type: ignore[operator]
            "tvd_deploy": lambda: (self.mix.spread(logits) - self.filtered).abs().sum(1) / 2,  # type: ignore[operator]
        }
        wanted = [weight * losses[name]() for name, weight in self.mix.weights.items() if name in losses]
        return sum(wanted or [logits[:, 0] * 0]) * self.counts


@dataclasses.dataclass(frozen=True)
class Teacher:
    """The target's view of one micro-batch. `states` hold the whole row, except for the taps, which are this rank's."""

    states: States
    target: Target
    rows: Rows
    mix: Mix
    is_smooth: bool = False  # for the self-check: nothing may hinge on an argmax, which rounding can flip

    def teach(self, labels: Integers, vocabulary: Tensor | None) -> Lesson:
        before, names, size = self.rows.send(labels - 1), self.mix.weights.keys(), len(self.target.head)
        tokens = self.rows.read_tokens(labels)
        if "top_ids" in self.states:  # already filtered; a padding slot adds 0
            ids, probabilities = self.states["top_ids"][before].long(), self.states["top_probabilities"][before].float()
            soft = probabilities.new_zeros(len(labels), size).scatter_add_(1, ids, probabilities)
            soft /= soft.sum(1, keepdim=True)
            return Lesson(self.mix, tokens, soft.argmax(1), torch.ones_like(tokens), soft, soft)
        if "top" in self.states:  # so only a soft loss needs logits, and only those in the draft's vocabulary
            top = self.states["top"][before, 0].long()
            logits = self._compute_logits(before, vocabulary if self.mix.is_soft else top[:0])
        else:
            logits = self._compute_logits(before, None)
            top, logits = logits.argmax(1), logits if vocabulary is None else logits[:, vocabulary]
        if vocabulary is not None:
            places = top.new_full((size,), -1).index_copy_(
                0, vocabulary, torch.arange(len(vocabulary), device=top.device)
            )
            top, tokens = places[top], places[tokens]
        soft_or_none = logits.softmax(1) if names & {"soft_ce", "tvd"} else None
        filtered = self.mix.spread(logits) if "tvd_deploy" in names else None
        return Lesson(self.mix, tokens, top, (top >= 0) | self.is_smooth, soft_or_none, filtered)

    def _compute_logits(self, places: Tensor, vocabulary: Tensor | None) -> Tensor:
        head = self.target.head if vocabulary is None else self.target.head[vocabulary]
        return self.target.finish_logits(multiply(self.states["final"][places], head.T).float(), vocabulary)


def lose_on_sum(parts: Sequence[Tensor], lesson: Lesson) -> tuple[Tensor, Tensor]:
    logits = sum(parts[1:], parts[0])
    return lesson.weigh(logits), logits


def lose_as(target: Target) -> Callable[[Sequence[Tensor], Lesson], tuple[Tensor, Tensor]]:
    """For a state that stands for the target's own, so that its logits get the target's bias, scale and cap."""
    return lambda parts, lesson: lose_on_sum([target.finish_logits(parts[0])], lesson)


@dataclasses.dataclass(frozen=True)
class Prediction:
    """N guesses at supervised tokens. Each term's `hidden @ weight.T` is a part of their logits."""

    terms: Sequence[tuple[Tensor, Tensor]]  # [N, width] and [vocabulary, width]
    origins: Integers  # the place in the row from which each guess is made
    labels: Integers  # the place of the token that it guesses
    depths: Integers  # its draft position, from 0; -1 leaves it out of the accuracy
    weights: np.ndarray
    lose: Callable[[Sequence[Tensor], Lesson], tuple[Tensor, Tensor]] = lose_on_sum  # gives losses and logits
    vocabulary: Tensor | None = None  # the target's id of each of the draft's tokens
    extra_losses: Tensor | None = None  # [N], besides those on the logits
    teacher: Teacher | None = None  # if not the micro-batch's own


def score_prediction(prediction: Prediction, teacher: Teacher) -> tuple[Tensor, Tensor, Tensor]:
    """Return the weighted sum of the losses, each guess's weighted loss, detached, and whether it is the teacher's."""
    teacher, rows, terms = prediction.teacher or teacher, teacher.rows, prediction.terms
    weights, is_training = rows.send(prediction.weights.astype(np.float32)), torch.is_grad_enabled()
    inputs = [tensor for term in terms for tensor in term]
    gradients = [torch.zeros_like(t, dtype=torch.float32) if is_training and t.requires_grad else None for t in inputs]
    losses, hits = torch.zeros_like(weights), torch.zeros_like(weights)

    def score_chunk(chosen: Tensor, lesson: Lesson) -> None:
        hiddens = [hidden[chosen] for hidden, _ in terms]
        parts = [multiply(hidden, weight.T).float() for hidden, (_, weight) in zip(hiddens, terms, strict=True)]
        with torch.set_grad_enabled(is_training):
            own, logits = prediction.lose([part.requires_grad_(is_training) for part in parts], lesson)
            own = own * weights[chosen]
        losses[chosen], hits[chosen] = own, (logits.argmax(1) == lesson.top).float()
        if not is_training:
            return
        for number, gradient in enumerate(torch.autograd.grad(own, parts, torch.ones_like(own))):
            gradient, weight = gradient.to(hiddens[number].dtype), terms[number][1]
            if (hidden_grad := gradients[2 * number]) is not None:
                hidden_grad[chosen] = multiply(gradient, weight).float()
            if (weight_grad := gradients[2 * number + 1]) is not None:
                add_product(weight_grad, gradient.T, hiddens[number])

    # The teacher's logits are built once for each token, however many guesses aim at it.
    labels, inverse = np.unique(prediction.labels, return_inverse=True)
    num_guesses = num_labels = count_rows(len(terms[0][1]), rows.device.type)
    if "top" not in teacher.states:
        num_labels = count_rows(len(teacher.target.head), rows.device.type)
    elif not teacher.mix.is_soft:  # it needs no logits
        num_labels = len(labels)
    with torch.no_grad():
        for own in _split_evenly(np.arange(len(labels)), num_labels):
            lesson = teacher.teach(labels[own], prediction.vocabulary)
            for chosen in _split_evenly(np.flatnonzero((own[0] <= inverse) & (inverse <= own[-1])), num_guesses):
                score_chunk(rows.send(chosen), lesson.select(rows.send(inverse[chosen] - own[0])))
    total = _AttachGradients.apply(losses.sum(), gradients, *inputs)
    if prediction.extra_losses is None:
        return total, losses, hits
    extra = prediction.extra_losses * weights
    return total + extra.sum(), losses + extra.detach(), hits


def _split_evenly(values: Integers, most: int) -> list[Integers]:
    """Every chunk reads a whole head, so a small last one would cost much for little."""
    return np.array_split(values, -(-len(values) // most)) if len(values) else []


def count_rows(vocabulary_size: int, device_type: str) -> int:
    """Fewer than in fine-tuning, since several fp32 copies of a chunk's logits exist at once."""
    return count_chunk_rows(4 * vocabulary_size, device_type)


class _AttachGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, total: Tensor, gradients: list[Tensor | None], *inputs: Tensor) -> Tensor:
        ctx.gradients, ctx.dtypes = gradients, [tensor.dtype for tensor in inputs]
        return total.clone()

    @staticmethod
    def backward(ctx: Any, total_grad: Tensor) -> tuple[Tensor | None, ...]:
        pairs, ctx.gradients = zip(ctx.gradients, ctx.dtypes, strict=True), None
        return None, None, *(None if grad is None else grad.mul_(total_grad).to(dtype) for grad, dtype in pairs)
