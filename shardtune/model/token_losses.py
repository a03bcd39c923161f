"""The primitive that fine-tuning is built on: -log p of each labelled token, with a gradient."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor

from shardtune.data.batching.packing import Batch
from shardtune.data.pictures import Picture
from shardtune.errors import UserError
from shardtune.model.kernels.loss import Head, Squash, apply_in_chunks, fused_cross_entropy, measure_squash
from shardtune.model.kernels.matmul import multiply
from shardtune.model.lora.merge import find_base_fault, without_adapter
from shardtune.model.objective import FastPath, Objective
from shardtune.model.parts import find_table, find_text_model

LossFunction = Callable[..., Tensor]


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits, targets, reduction="none")


class TokenLosses(Objective):
    """Wraps a causal language model. Called with a micro-batch, it returns -log p of each label, in fp32.

    The model's whole forward runs, and a hook takes the head's input, so whatever a family does before its head
    happens as usual. What it does after its head is measured, so that the fused loss can do the same.
    """

    fuses_loss = True
    squash = Squash()

    @property
    def token_hits(self) -> Tensor:
        """After a call, 1 for each label that was the model's likeliest token, and else 0, in fp32."""
        if self.results.token_hits is None:
            raise UserError("There are no token_hits yet. Call model(batch) first.")
        return self.results.token_hits

    def forward(self, batch: Batch, loss_function: LossFunction | None = None, *extras: Tensor) -> Tensor:
        """A loss that needs whole logits is a `loss_function`, which takes the place of the cross-entropy.

        It gets fp32 logits [n, vocabulary] and targets [n], a chunk at a time, and returns a value for each of the n.
        It also gets the chunk's rows of `extras`, which follow `batch.targets`, and so not the labels' order.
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
        self.results.token_hits = hits.float().index_select(0, batch.label_predictions)
        return losses.index_select(0, batch.label_predictions)

    @contextlib.contextmanager
    def as_base(self) -> Iterator[None]:
        """Under LoRA, be the base model for the block, without gradients or dropout. Every rank must enter it."""
        if self._base_fault:
            raise UserError(self._base_fault)
        with self.aside(), without_adapter(self.model):
            yield

    @functools.cached_property
    def _base_fault(self) -> str | None:
        return find_base_fault(self.model)

    def compare_with_base(self, batch: Batch, loss_function: LossFunction) -> Tensor:
        """Do what `model(batch, loss_function)` does, and give that the base's logits too, as its third argument."""
        with self.as_base():
            states = self.run_gathered(lambda: self.run_to_head(batch)[0])
        if states is None or self.fast_path.loss == "logits":
            raise UserError(
                "This model's logits do not follow from its head alone, so the base's cannot be had a chunk at a "
                "time. Compare each label's loss instead, from model(batch) under model.as_base()."
            )

        def compare(logits: Tensor, targets: Tensor, states: Tensor) -> Tensor:
            return loss_function(logits, targets, self.compute_logits(states))

        return self(batch, compare, states)

    @torch.no_grad()
    def compute_logits(self, states: Tensor) -> Tensor:
        """Return the fp32 logits that the head, without any adapter, makes of its inputs. It must be gathered."""
        head = find_table(self.model.get_output_embeddings())
        logits = multiply(states.to(head.weight.dtype), head.weight.T).float()
        return self.squash.apply(logits if head.bias is None else logits + head.bias)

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
        row_ids = head_rows = None
        if rows and rows.head_rows is not None:
            row_ids, head_rows = rows.token_ids, rows.head_rows
        fused = Head(head.weight, head.bias, row_ids, head_rows, *self.squash)
        hits = hidden.new_empty(len(hidden), dtype=torch.float32)
        return fused_cross_entropy(hidden, targets, fused, self.fast_path.loss == "liger", hits), hits

    def generate(self, *args: Any, pictures: Sequence[Picture] = (), as_shipped: bool = True, **kwargs: Any) -> Any:
        """Call the model's own `generate` on the sharded weights, without dropout. Every rank must call this.

        The `pictures` fill the slots of `input_ids=`, in order. `as_shipped` is that of `evaluating`.
        """

        def run() -> Any:
            images = self.name_images(pictures, kwargs["input_ids"]) if pictures else {}
            return self.model.generate(*args, **kwargs, **images)

        self.world.require_every_rank("model.generate")
        kwargs.setdefault("synced_gpus", self.world.size > 1)  # a rank that has finished must still lend its shards
        plain = FastPath()  # the model's cache needs its own attention
        with self.evaluating(plain, as_shipped), torch.compiler.set_stance("force_eager"):
            return self.run_gathered(run)

    def run_plainly(self, batch: Batch) -> Tensor:
        if self.tower and batch.pictures:
            return _cross_entropy(torch.cat(list(map(self.tower.run_plainly, batch.samples))).float(), batch.labels)
        logits = self.model(input_ids=batch.input_ids, use_cache=False).logits.flatten(0, 1)
        return _cross_entropy(logits[batch.prediction_positions].float(), batch.targets)[batch.label_predictions]

    def study_model(self, batch: Batch) -> None:
        self.squash = self.run_gathered(lambda: measure_squash(self.model, batch.input_ids))
