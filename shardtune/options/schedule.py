"""transformers' learning-rate schedules, as --lr_scheduler_type and --lr_scheduler_kwargs name them."""

import inspect
import math
from typing import Any, Literal

from shardtune.errors import UserError, explain_errors

ScheduleName = Literal[
    "linear", "cosine", "cosine_with_restarts", "polynomial", "constant", "constant_with_warmup", "inverse_sqrt",
    "reduce_lr_on_plateau", "cosine_with_min_lr", "cosine_warmup_with_min_lr", "warmup_stable_decay", "greedy",
]  # fmt: skip
METRIC_SCHEDULES = ("reduce_lr_on_plateau", "greedy")


def complete_schedule_arguments(name: str, arguments: dict[str, Any], num_steps: int) -> dict[str, Any]:
    """Add defaults for the arguments that transformers requires."""
    if name.endswith("with_min_lr") and "min_lr" not in arguments:
        return {"min_lr_rate": 0.1} | arguments
    if name == "warmup_stable_decay":
        return {"num_decay_steps": math.ceil(num_steps / 10)} | arguments
    return arguments


def check_schedule(name: str, arguments: dict[str, Any], learning_rate: float) -> None:
    """Try the schedule on a stand-in optimizer, so that a wrong argument is found before the model loads."""
    import torch  # not at the top: options are parsed without it
    import transformers

    if arguments and name in ("constant", "constant_with_warmup"):
        raise UserError(f"--lr_scheduler_type {name} takes no --lr_scheduler_kwargs.")
    stand_in, num_steps = torch.optim.SGD([torch.zeros(1)], lr=learning_rate), 10**9
    with explain_errors(f"--lr_scheduler_type {name} fails", "See --lr_scheduler_kwargs.", (TypeError, ValueError)):
        arguments = complete_schedule_arguments(name, arguments, num_steps)
        for factor in getattr(transformers.get_scheduler(name, stand_in, 1, num_steps, arguments), "lr_lambdas", ()):
            factor(num_steps - 1)  # a wrong argument may matter only after the warm-up


def follows_metric(scheduler: Any) -> bool:
    """Return whether a scheduler steps after each evaluation, with its result, and not after each update."""
    return "metrics" in inspect.signature(scheduler.step).parameters
