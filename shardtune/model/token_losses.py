"""The primitive that fine-tuning is built on: -log p of each labelled token, with a gradient."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor

from shardtune.data.batching.packing import Batch
from shardtune.errors import UserError
from shardtune.model.kernels.loss import Head, Squash, apply_in_chunks, fused_cross_entropy, measure_squash
from shardtune.model.objective import FastPath, Objective
from shardtune.model.parts import find_text_model

LossFunction = Callable[..., Tensor]


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits, targets, reduction="none")


class TokenLosses(Objective):
    """Wraps a causal language model. Called with a micro-batch, it returns -log p of each label, in fp32.

    The model's whole forward runs, and a hook takes the head's input, so whatever a family does before its head
    happens as usual. What it does after its head is measured, so that the fused loss can do the same.

    After a call, `token_hits` is 1 for each label that was the model's likeliest token, and else 0.
    """

    fuses_loss = True
    squash = Squash()
    token_hits: Tensor  # [labels], in fp32

    def forward(self, batch: Batch, loss_function: LossFunction | None = None, *extras: Tensor) -> Tensor:
        """A loss that needs whole logits is a `loss_function`, which takes the place of the cross-entropy.

        It gets fp32 logits [n, vocabulary] and targets [n], a chunk at a time, and returns a value for each of the n.
        `extras` have a row for each of `batch.targets`, and it gets the chunk's rows of those too.
        """
        is_fused = self.fast_path.loss != "logits"
        hidden, output = self.run_to_head(batch, runs_head=not is_fused)
        if not is_fused:
            logits = output.logits[0] if hidden is not None else output.logits.flatten(0, 1)[batch.prediction_positions]
            hits = logits.argmax(1) == batch.targets
            losses = (loss_function or _cross_entropy)(logits.float(), batch.targets, *extras)
        elif hidden is None:
            raise NotImplementedError("the model does not call its head once for each token")
        else:
            losses, hits = self._run_head(hidden, batch.targets, loss_function, *extras)
        if losses.shape[:1] != batch.targets.shape:
            raise UserError('A loss function must return a value for each label. Give it reduction="none".')
        self.token_hits = hits.float().index_select(0, batch.label_predictions)
        return losses.index_select(0, batch.label_predictions)

    def measure(self, batch: Batch) -> dict[str, Tensor]:
        """Return each label's value of everything that evaluation averages."""
        return {"loss": self(batch), "token_accuracy": self.token_hits}

    def _run_head(
        self, hidden: Tensor, targets: Tensor, loss_function: LossFunction | None, *extras: Tensor
    ) -> tuple[Tensor, Tensor]:
        head = self.model.get_output_embeddings()
        hidden = hidden.to(head.weight.dtype)
        if loss_function or isinstance(head, BaseTunerLayer):  # LoRA makes the head more than its weight
            likeliest = []  # the backward pass adds each chunk again, when nothing reads it any more

            def score(hidden: Tensor, *others: Tensor) -> Tensor:
                logits = self.squash.apply(head(hidden).float())
                likeliest.append(logits.argmax(1))
                return torch.atleast_1d((loss_function or _cross_entropy)(logits, *others))

            return apply_in_chunks(score, (hidden, targets, *extras), len(head.weight)), torch.cat(likeliest) == targets
        rows = getattr(find_text_model(self.model), "token_rows", None)
        row_ids, head_rows = (rows.token_ids, rows.head_rows) if rows and rows.head_rows is not None else (None, None)
        fused = Head(head.weight, head.bias, row_ids, head_rows, *self.squash)
        hits = hidden.new_empty(len(hidden), dtype=torch.float32)
        return fused_cross_entropy(hidden, targets, fused, self.fast_path.loss == "liger", hits), hits

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Call the model's own `generate` on the sharded weights, without dropout. Every rank must call this."""
        self.world.require_every_rank("model.generate")
        kwargs.setdefault("synced_gpus", self.world.size > 1)  # a rank that has finished must still lend its shards
        with self.evaluating(FastPath()), torch.compiler.set_stance("force_eager"):  # a cache needs its own attention
            return self.run_gathered(lambda: self.model.generate(*args, **kwargs))

    def run_plainly(self, batch: Batch) -> Tensor:
        logits = self.model(input_ids=batch.input_ids, use_cache=False).logits.flatten(0, 1)
        return _cross_entropy(logits[batch.prediction_positions].float(), batch.targets)[batch.label_predictions]

    def study_model(self, batch: Batch) -> None:
        self.squash = measure_squash(self.model, lambda: self.run_gathered(lambda: self.run_plainly(batch)))
