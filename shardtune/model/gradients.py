"""The loss scale of fp16 training, and the check that keeps non-finite gradients from the weights in any type."""

import dataclasses
import math
from collections.abc import Iterable

import torch
from torch import Tensor

from shardtune.errors import UserError
from shardtune.model.sharding import local_part
from shardtune.world import World, announce

_FIRST_FP16_SCALE = 2.0**16
_STEPS_BEFORE_GROWTH = 2000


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

    def unscale(self, weights: Iterable[Tensor]) -> None:
        """Divide the scale out of the weights' gradients."""
        for weight in weights if self.value != 1 else ():
            if weight.grad is not None:
                local_part(weight.grad).div_(self.value)

    def accepts(self, loss: float, grad_norm: float, step: int, max_skipped_steps: int, world: World) -> bool:
        """Return whether to apply this step's update, and adjust the scale."""
        if math.isfinite(loss) and math.isfinite(grad_norm):
            self.num_skipped_steps, self.num_good_steps = 0, self.num_good_steps + 1
            if self.is_dynamic and self.num_good_steps >= _STEPS_BEFORE_GROWTH:
                self.value, self.num_good_steps = self.value * 2, 0
            return True
        if self.is_dynamic and math.isfinite(loss) and self.value > 1:
            self.value, self.num_good_steps = self.value / 2, 0
            announce(f"Step {step} overflowed fp16 and was skipped. The loss scale is now {self.value:g}.")
            return False
        self.num_skipped_steps += 1
        found = f"At step {step} the loss is {loss:.4g} and the gradient norm {grad_norm:.4g}"
        if self.num_skipped_steps > max_skipped_steps:
            fix = "Use --dtype bf16, lower" if self.is_dynamic else "Lower"
            raise Diverged(
                f"{found}. The weights and checkpoints were not touched. "
                f"{fix} --learning_rate, or resume with a higher --max_skipped_steps to pass over such steps."
            )
        announce(f"{found}, so it was skipped.")
        return False
