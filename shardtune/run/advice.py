"""Warn before step 1 of settings that are allowed but spoil a run, each with the option that cures it."""

import math

from shardtune.data.batching.plan import StepPlan
from shardtune.data.stream import RowStream
from shardtune.data.tally import describe_losses
from shardtune.options.training import METRIC_SCHEDULES, TrainingOptions
from shardtune.world import announce


def warn_of_settings(options: TrainingOptions, plan: StepPlan) -> None:
    warnings = [] if options.timed_steps else [_judge_warmup(options, plan), _judge_max_steps(plan)]
    for warning in filter(None, [*warnings, describe_losses(plan.rows.count_cuts(), options)]):
        announce(f"warning: {warning}")


def _judge_warmup(options: TrainingOptions, plan: StepPlan) -> str | None:
    num_steps, warmup = plan.num_steps, options.count_warmup_steps(plan.num_steps)
    if warmup < num_steps or options.lr_scheduler_type in ("constant", *METRIC_SCHEDULES):
        return None
    fix = "--warmup_ratio 0.1, or fewer --warmup_steps" if num_steps > 1 else "--warmup_steps 0, or more steps"
    steps = "1 step" if warmup == 1 else f"{warmup:,} steps"
    return (
        f"the warm-up is {steps} and the run {num_steps:,}, so the learning rate only "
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
