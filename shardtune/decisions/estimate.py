"""The steps of a scorer's run, for --estimate."""

import functools

from shardtune.data.batching.plan import StepPlan
from shardtune.data.load import ask_password
from shardtune.decisions.batches import GroupPlan, measure_groups
from shardtune.decisions.encode import load_decision_format
from shardtune.decisions.options import DecideOptions
from shardtune.run.estimate import plan_steps
from shardtune.world import World


def plan_group_steps(options: DecideOptions) -> tuple[StepPlan, int]:
    """Tokenise decision rows in a lone process. Return the plan of their steps, and the longest branch."""
    password = ask_password(options, World())
    path = options.tokenizer_path or options.model_name_or_path
    row_format = load_decision_format(path, options, password, revision=options.tokenizer_revision)
    steps, _ = plan_steps(options, row_format, functools.partial(GroupPlan, branching=row_format.branching), password)
    longest, _ = measure_groups(steps.rows, {}, row_format.branching, options.max_length)
    return steps, longest if options.auto_length else options.max_length
