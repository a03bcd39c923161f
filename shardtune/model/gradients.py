"""A training step: the order of its calls, its gradients, fp16's loss scale, and the check that they are finite."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardtune.data.batching.dealing import Step
from shardtune.errors import UserError
from shardtune.model.sharding import iterate_micro_batches, local_part
from shardtune.world import announce

_FIRST_FP16_SCALE = 2.0**16
_STEPS_BEFORE_GROWTH = 2000
# What a training loop must call in each step, in this order, and what would go wrong without it.
_CALLS = {
    "st.accumulate": "the gradients would not be whole",
    "loss_scale.accepts": "a gradient that is not finite would reach the weights",
    "log.should_evaluate": "the evaluations would be missing, or of other weights",
    "log.write": "the step would not be logged",
    "checkpoints.save_if_due": "nothing would be saved, even on a signal",
}


def note_call(step: Step, call: str) -> None:
    """Refuse a loop that has left out a call which must come before this one. Any other name needs them all."""
    for earlier, harm in _CALLS.items():
        if earlier == call:
            break
        if earlier not in step.calls:
            raise UserError(f"The loop must call {earlier} before {call}, or {harm}. See `train` in sft.py.")
    step.calls.append(call)


class Diverged(UserError):
    """Raised on every rank at the same step."""


@dataclasses.dataclass
class LossScale:
    """1 unless training in fp16. Every rank sees the same reduced loss and norm, so all decide alike."""

    value: float = 1.0
    is_dynamic: bool = False
    num_good_steps: int = 0  # since the scale last changed
    num_skipped_steps: int = 0  # in a row

    @classmethod
    def for_dtype(cls, dtype: torch.dtype) -> "LossScale":
        return cls(_FIRST_FP16_SCALE, True) if dtype == torch.float16 else cls()

    def accepts(self, loss: float, grad_norm: float, step: Step, max_skipped_steps: int) -> bool:
        """Return whether to apply this step's update, and adjust the scale."""
        note_call(step, "loss_scale.accepts")
        if math.isfinite(loss) and math.isfinite(grad_norm):
            self.num_skipped_steps, self.num_good_steps = 0, self.num_good_steps + 1
            if self.is_dynamic and self.num_good_steps >= _STEPS_BEFORE_GROWTH:
                self.value, self.num_good_steps = self.value * 2, 0
            return True
        if self.is_dynamic and math.isfinite(loss) and self.value > 1:
            self.value, self.num_good_steps = self.value / 2, 0
            announce(f"Step {step.number} overflowed fp16 and was skipped. The loss scale is now {self.value:g}.")
            return False
        self.num_skipped_steps += 1
        found = f"At step {step.number} the loss is {loss:.4g} and the gradient norm {grad_norm:.4g}"
        if self.num_skipped_steps > max_skipped_steps:
            fix = "Use --dtype bf16, lower" if self.is_dynamic else "Lower"
            raise Diverged(
                f"{found}. The weights and checkpoints were not touched. "
                f"{fix} --learning_rate, or resume with a higher --max_skipped_steps to pass over such steps."
            )
        announce(f"{found}, so it was skipped.")
        return False


def accumulate(model: Any, step: Step, loss_scale: LossScale) -> Iterator[Any]:
    """Yield the step's micro-batches on the device. Every rank must iterate to the end.

    Multiply each loss by `loss_scale.value`. After the last micro-batch, the gradients are divided by it again.
    A step without micro-batches has a gradient of zero, with which Adam's momentum goes on.
    """
    if not step.micro_batches:
        for weight in model.parameters():
            if weight.requires_grad and weight.grad is None:
                weight.grad = torch.zeros_like(weight)
    _scale_gradients(model, loss_scale.value)  # those of an earlier loop in the same step
    yield from iterate_micro_batches(model, step.micro_batches, model.memory.reshard, model.world.device)
    _scale_gradients(model, 1 / loss_scale.value)
    note_call(step, "st.accumulate")


def _scale_gradients(model: nn.Module, factor: float) -> None:
    if factor != 1:
        for weight in model.parameters():
            if weight.grad is not None:
                local_part(weight.grad).mul_(factor)


def read_scalars(*scalars: Tensor) -> list[float]:
    """Return one-element tensors as numbers, with a single wait for the device. Every rank must call this."""
    whole = [scalar.full_tensor() if isinstance(scalar, DTensor) else scalar for scalar in scalars]
    return torch.stack([scalar.to(whole[0].device) for scalar in whole]).tolist()
