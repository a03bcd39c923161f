"""Warn before step 1 of settings that are allowed but spoil a run, each with the option that cures it."""

import math

from shardtune.batching.plan import StepPlan
from shardtune.data.cuts import describe_losses
from shardtune.data.stream import RowStream
from shardtune.lora.adapter import Adapter
from shardtune.optim.schedule import METRIC_SCHEDULES
from shardtune.options import TrainingOptions
from shardtune.world import World

_LARGE_NOISE = 0.05  # docs/training.md has the losses that go with it
_NUM_LAYERS_MEASURED = 28  # reading all of a large model's weights would take minutes


def warn_of_settings(options: TrainingOptions, plan: StepPlan, adapter: Adapter | None, world: World) -> None:
    """Call this before the model is sharded, since it reads the weights."""
    if world.is_main:
        warnings = [] if options.timed_steps else [_judge_warmup(options, plan), _judge_max_steps(plan)]
        warnings += [describe_losses(plan.rows.count_cuts(), options), _judge_dropout(adapter, options)]
        for warning in filter(None, warnings):
            world.say(f"warning: {warning}")


def _judge_warmup(options: TrainingOptions, plan: StepPlan) -> str | None:
    num_steps, warmup = plan.num_steps, options.describe_schedule(plan.num_steps)["num_warmup_steps"]
    if warmup < num_steps or options.lr_scheduler_type in ("constant", *METRIC_SCHEDULES):
        return None
    fix = "--warmup_ratio 0.1, or fewer --warmup_steps" if num_steps > 1 else "--warmup_steps 0, or more steps"
    return (
        f"the warm-up is {warmup:,} step{'s' * (warmup > 1)} and the run {num_steps:,}, so the learning rate only "
        f"reaches {(num_steps - 1) / warmup:.0%} of --learning_rate. Use {fix}."
    )


def _judge_max_steps(plan: StepPlan) -> str | None:
    if not plan.max_steps:
        return None
    num_rows = plan.rows.num_rows if isinstance(plan.rows, RowStream) else len(plan.rows)
    if num_rows is None:
        return None
    epoch_steps = math.ceil(num_rows / plan.global_batch_size)
    if (num_steps := math.ceil(round(plan.num_epochs * epoch_steps, 9))) >= plan.max_steps:
        return None
    return (
        f"--max_steps {plan.max_steps} will not be reached: --num_train_epochs {plan.num_epochs:g} ends the run after "
        f"step {num_steps:,}. Use --num_train_epochs {math.ceil(plan.max_steps / epoch_steps)}."
    )


def _judge_dropout(adapter: Adapter | None, options: TrainingOptions) -> str | None:
    if adapter is None or (noise := measure_dropout_noise(adapter)) < _LARGE_NOISE:
        return None
    return (
        f"{options.lora_init} has moved a part of the base into the adapter, where dropout falls on it. That noise is "
        f"{noise:.0%} of a layer's output, and inflates the training loss and the gradients from step 1. "
        "Use --lora_dropout 0, or --lora_init standard."
    )


def measure_dropout_noise(adapter: Adapter) -> float:
    """Return the root mean square of dropout's noise in the middle layers, as a share of their outputs.

    Dropout adds an independent error to each input, with p / (1 - p) times its square as variance. The errors pass
    through the adapter's start, sBA, and the inputs themselves through the whole weight, W.
    """
    names = list(adapter.linear_layers) if adapter.start else []
    first, variances = max(0, (len(names) - _NUM_LAYERS_MEASURED) // 2), []
    for name in names[first : first + _NUM_LAYERS_MEASURED]:
        layer = adapter.linear_layers[name]
        down, up = adapter.start[f"{name}.A"].float(), adapter.start[f"{name}.B"].float()
        if rate := getattr(layer.lora_dropout["default"], "p", 0):
            moved = layer.scaling["default"] ** 2 * (up.T @ up * (down @ down.T)).sum()  # |sBA|^2, without forming it
            whole = layer.base_layer.weight.float().square().sum().clamp(min=1e-30)
            variances.append(rate / (1 - rate) * (moved / whole).item())
    return math.sqrt(sum(variances) / len(variances)) if variances else 0.0
