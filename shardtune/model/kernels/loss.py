"""The head and the cross-entropy as one differentiable operation, a chunk of labels at a time.

Whole logits are never held. With a frozen head, each label's gradient with respect to its hidden state is formed while
its logits exist, and the backward pass only scales it. A head that trains computes its logits again in that pass,
since its weight's gradient mixes the labels, whose factors are known only then.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardtune.model.kernels.matmul import add_product, multiply
from shardtune.model.kernels.recompute import recompute

_LOGITS_PER_CHUNK = {"cpu": 2**23, "cuda": 2**28}
_LEAST_CHUNK_ROWS = 128  # with fewer, reading the head's weight costs more than multiplying by it


@dataclasses.dataclass(frozen=True)
class Head:
    """logits = softcap * tanh(scale * (hidden @ weight.T + bias) / softcap), with `rows` standing in at `row_ids`."""

    weight: Tensor  # [vocabulary, width]
    bias: Tensor | None = None
    row_ids: Tensor | None = None
    rows: Tensor | None = None  # [len(row_ids), width]: the only rows that train, under LoRA
    scale: float = 1.0
    softcap: float | None = None


class Squash(NamedTuple):
    """What a model does to its head's output."""

    scale: float = 1.0
    softcap: float | None = None

    def apply(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return logits if self.softcap is None else self.softcap * torch.tanh(logits / self.softcap)


@contextlib.contextmanager
def tap_head(model: Any, positions: Tensor | None = None, num_logits: int | None = 0) -> Iterator[list[Tensor]]:
    """Collect the head's input [tokens, width], or its rows at `positions`, unless the model never calls the head.

    The head itself gets only the last `num_logits` of those, without a gradient, or with None all of them as they are.
    """
    taken: list[Tensor] = []

    def take(_: Any, inputs: tuple[Tensor, ...]) -> Tensor | None:
        if inputs[0].ndim > 3:  # several streams of predictions, of which the model picks one
            return None
        states = inputs[0].flatten(0, 1)
        taken.append(states if positions is None else states.index_select(0, positions))
        if num_logits is None:
            return taken[-1][None]
        return taken[-1].detach()[None, len(taken[-1]) - num_logits :]

    with model.get_output_embeddings().register_forward_pre_hook(take):
        yield taken


@torch.no_grad()
def measure_squash(model: Any, input_ids: Tensor) -> Squash:
    """Make the head give a tiny and a huge logit, and see what the model turns them into."""
    tiny, huge = 2.0**-12, 2.0**40

    def probe(_: Any, __: Any, logits: Tensor) -> Tensor:
        logits = torch.full_like(logits, tiny, dtype=torch.float32)
        logits[:, 1] = huge
        return logits

    with model.get_output_embeddings().register_forward_hook(probe):
        small, large = model(input_ids=input_ids, use_cache=False).logits[0, :2, 0].tolist()
    scale = float(f"{small / tiny:.7g}")
    softcap = large if large < scale * huge / 2 else None
    return Squash(1.0 if softcap and abs(scale - 1) < 1e-6 else scale, softcap)


def count_chunk_rows(vocabulary_size: int, device_type: str) -> int:
    return max(_LEAST_CHUNK_ROWS, _LOGITS_PER_CHUNK[device_type] // vocabulary_size)


def fused_cross_entropy(
    hidden: Tensor, targets: Tensor, head: Head, use_liger: bool, hits: Tensor | None = None
) -> Tensor:
    """Return -log p of each target, in fp32. `hidden` is [labels, width].

    `hits`, in fp32, is filled with 1 where the target is the likeliest token, and else 0. Of equals, the first wins.
    """
    arguments = (hidden, head.weight, head.bias, head.rows, head, targets, hits, use_liger)
    return _FusedCrossEntropy.apply(*arguments, torch.is_grad_enabled())


def apply_in_chunks(function: Callable[..., Tensor], inputs: tuple[Tensor, ...], vocabulary_size: int) -> Tensor:
    """Join `function(*inputs)` over chunks of labels. Each runs again in the backward pass, so none is kept."""
    size = count_chunk_rows(4 * vocabulary_size, inputs[0].device.type)  # it may hold several fp32 copies
    chunks = zip(*(tensor.split(size) for tensor in inputs), strict=True)
    return torch.cat([recompute(function, *chunk) for chunk in chunks])


def _list_chunks(hidden: Tensor, head: Head) -> list[slice]:
    size = count_chunk_rows(len(head.weight), hidden.device.type)
    return [slice(start, start + size) for start in range(0, len(hidden), size)]


def _score(
    hidden: Tensor, targets: Tensor, losses: Tensor, hits: Tensor | None, head: Head, use_liger: bool, needs_grad: bool
) -> Tensor:
    """Fill one chunk's `losses` and `hits` and, if `needs_grad`, return the losses' gradient by its scaled logits."""
    logits = multiply(hidden, head.weight.T)
    if head.rows is not None:
        logits[:, head.row_ids] = hidden @ head.rows.T
    if head.bias is not None:
        logits += head.bias
    if head.scale != 1:
        logits *= head.scale
    score = _score_with_liger if use_liger else _score_with_torch
    return score(logits, targets, losses, hits, head.softcap, needs_grad)


class _FusedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rows: Tensor | None,
        head: Head,
        targets: Tensor,
        hits: Tensor | None,
        use_liger: bool,
        training: bool,
    ) -> Tensor:
        losses = hidden.new_zeros(len(hidden), dtype=torch.float32)
        keeps_slopes = training and not any(ctx.needs_input_grad[1:3])
        slopes = _Slopes.allocate(hidden, head) if keeps_slopes else None
        for chunk in _list_chunks(hidden, head):
            own_hits = None if hits is None else hits[chunk]
            logits_grad = _score(hidden[chunk], targets[chunk], losses[chunk], own_hits, head, use_liger, keeps_slopes)
            if slopes:
                slopes.fill(chunk, logits_grad, head)
            del logits_grad  # or two chunks would exist at once
        ctx.save_for_backward(hidden if any(ctx.needs_input_grad[1:4]) else None, targets)
        ctx.head, ctx.use_liger, ctx.slopes = head, use_liger, slopes
        return losses

    @staticmethod
    def backward(ctx: Any, losses_grad: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, targets), head, slopes = ctx.saved_tensors, ctx.head, ctx.slopes
        ctx.head = ctx.slopes = None
        factors, dtype = losses_grad[:, None] * head.scale, head.weight.dtype
        weight_grad, bias_grad, rows_grad = gradients = [
            torch.zeros_like(tensor, dtype=torch.float32) if needed else None
            for tensor, needed in zip((head.weight, head.bias, head.rows), ctx.needs_input_grad[1:4], strict=True)
        ]
        if slopes is None:
            slopes, losses = _Slopes.allocate(hidden, head), losses_grad.new_empty(len(hidden))
            # The factors go on the narrow side of the product. At most 1, they cannot make an fp16 value overflow.
            largest = F.pad(factors.abs(), (0, 0, 0, 1), value=1e-30).max()
            for chunk in _list_chunks(hidden, head):
                logits_grad = _score(hidden[chunk], targets[chunk], losses[chunk], None, head, ctx.use_liger, True)
                if bias_grad is not None:
                    bias_grad += (logits_grad * factors[chunk]).sum(0)
                slopes.fill(chunk, logits_grad, head)
                if weight_grad is not None:
                    add_product(weight_grad, logits_grad.T, (hidden[chunk] * (factors[chunk] / largest)).to(dtype))
                del logits_grad
            if weight_grad is not None:
                weight_grad *= largest
        if rows_grad is not None:
            rows_grad.addmm_((slopes.by_rows * factors).T, hidden.float())
        gradients.insert(0, slopes.by_hidden * factors)
        return (*(None if gradient is None else gradient.to(dtype) for gradient in gradients), *[None] * 5)


class _Slopes(NamedTuple):
    """The gradient of each label's own loss, before the head's scale."""

    by_hidden: Tensor  # [labels, width]
    by_rows: Tensor  # [labels, stand-in rows]: by those rows' logits

    @classmethod
    def allocate(cls, hidden: Tensor, head: Head) -> "_Slopes":
        return cls(torch.empty_like(hidden), hidden.new_empty(len(hidden), 0 if head.rows is None else len(head.rows)))

    def fill(self, chunk: slice, logits_grad: Tensor, head: Head) -> None:
        """This zeroes the columns of `logits_grad` that the stand-in rows took from the head's weight."""
        if head.row_ids is not None:
            self.by_rows[chunk] = logits_grad[:, head.row_ids]
            logits_grad.index_fill_(1, head.row_ids, 0)
        self.by_hidden[chunk] = multiply(logits_grad, head.weight)
        if head.rows is not None:
            self.by_hidden[chunk].addmm_(self.by_rows[chunk], head.rows)


def _score_with_torch(
    logits: Tensor, targets: Tensor, losses: Tensor, hits: Tensor | None, softcap: float | None, training: bool
) -> Tensor:
    """Fill `losses` and `hits` and, in training, return the gradient by the logits. It may overwrite the logits."""
    scores, slope = logits.float(), None
    if softcap is not None:
        squashed = torch.tanh(scores / softcap)
        scores, slope = squashed * softcap, 1 - squashed.square()
    largest, likeliest = scores.max(1, keepdim=True)
    if hits is not None:
        hits.copy_(likeliest[:, 0] == targets)
    scores -= largest
    chosen = scores.gather(1, targets[:, None])
    totals = scores.exp_().sum(1, keepdim=True)
    losses.copy_((totals.log() - chosen)[:, 0])
    if not training:
        return logits
    scores.div_(totals).scatter_add_(1, targets[:, None], torch.full_like(chosen, -1))
    return (scores if slope is None else scores.mul_(slope)).to(logits.dtype)


def _score_with_liger(
    logits: Tensor, targets: Tensor, losses: Tensor, hits: Tensor | None, softcap: float | None, training: bool
) -> Tensor:
    """Do what `_score_with_torch` does in one kernel. Liger's own wrapper of it waits for the device twice."""
    import triton
    from liger_kernel.ops.cross_entropy import liger_cross_entropy_kernel

    liger_cross_entropy_kernel[(len(logits),)](
        X_ptr=logits, X_stride=logits.stride(0), Y_ptr=targets, Y_stride=1, loss_ptr=losses, loss_stride=1,
        n_cols=logits.size(1), n_non_ignore=1, ignore_index=-100, reduction="sum",
        softcap=softcap, HAS_SOFTCAPPING=softcap is not None, HAS_GRADIENTS=training,
        weight_ptr=None, weight_sum=0.0, sum_non_ignore_weight=1, HAS_WEIGHT=False,
        z_loss_ptr=None, lse_square_scale=0.0, label_smoothing=0.0, RETURN_Z_LOSS=False,
        token_accuracy_ptr=hits, token_accuracy_stride=1, RETURN_TOKEN_ACCURACY=hits is not None,
        predicted_tokens_ptr=None, predicted_tokens_stride=0, RETURN_PREDICTED_TOKENS=False,
        BLOCK_SIZE=min(32768, triton.next_power_of_2(logits.size(1))), num_warps=16 if torch.version.hip else 32,
    )  # fmt: skip
    return logits
