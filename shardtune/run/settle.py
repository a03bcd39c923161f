"""Settle what parsing could not know: a resumed run's values, Hub commits, the global batch, 4 bits and the length.

Once the steps are counted too, warn of what would spoil the run.
"""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from shardtune.data.batching.plan import StepPlan
from shardtune.data.length import RESUMED, take_frozen_length
from shardtune.data.load import list_entries
from shardtune.data.stream import RowStream
from shardtune.data.tally import describe_losses
from shardtune.errors import UserError
from shardtune.model.files import find_commit
from shardtune.model.footprint import Footprint
from shardtune.model.load import follow_4bit_checkpoint
from shardtune.model.lora.start import attach_weightless_start
from shardtune.model.lora.targets import choose_frozen, thaw_towers
from shardtune.model.memory import limit_to_memory, measure_free_bytes
from shardtune.options.hub_adapters import fetch_adapter, is_other_commit
from shardtune.options.model import MODEL_PATHS
from shardtune.options.parse import option_values
from shardtune.options.schedule import METRIC_SCHEDULES
from shardtune.options.training import O, TrainingOptions
from shardtune.run.checkpoints.state import RunState
from shardtune.run.published import read_json_or_empty
from shardtune.world import World, announce

BuildWeightless = Callable[[Any], Any]  # from the options to the model as it trains, on the meta device
Count = Callable[..., Footprint]  # the kind of Footprint that suits it
COMMIT_OPTIONS = {  # each with the option that names its model
    "revision": "model_name_or_path",
    "teacher_revision": "teacher_model_name_or_path",
    "ref_revision": "ref_model_name_or_path",
}
_RECALLED = (
    "warmup_steps", "warmup_ratio", "lora_expert_r", "lora_dropout", "lora_init", "lora_target_parameters",
    "quantize_experts", "eval_split", "eval_steps", "keep_best", "best_metric", "save_merged", "save_total_limit",
    "save_dtype", "save_path", "save_epochs", "encrypt_weights",
)  # fmt: skip


def recall_run(options: O, saved: RunState | None, world: World) -> O:
    """Give a resumed run what its checkpoint records, and turn each Hub model's revision into a commit.

    Rank 0 decides, since paths may differ between nodes, and a branch may move between two ranks' questions.
    """
    recalled, commits = {}, {}
    with world.together():
        if world.is_main:
            recalled = recall_options(options, saved.options) if saved else {}
            commits = _find_commits(option_values(options) | recalled)
    recalled, commits = world.broadcast((recalled, commits))
    if recalled:
        announce(f"Keeping the checkpoint's {', '.join(f'--{name} {value}' for name, value in recalled.items())}.")
    with world.together():
        recalled |= {name: fetch_adapter(recalled[name]) for name in MODEL_PATHS if recalled.get(name)}
    batch_size = options.count_global_batch(world.data_size)
    if saved and not options.global_batch_size and saved.global_batch_size != batch_size:
        batch_size = saved.global_batch_size
        announce(f"Keeping the checkpoint's global batch of {batch_size} rows.")
    return options.replace(**recalled | commits, global_batch_size=batch_size, given=options.given | set(recalled))


def fit_to_model(
    options: O, saved: RunState | None, build_weightless: BuildWeightless, count: Count, world: World
) -> O:
    """Follow a 4-bit checkpoint, and make --max_length auto the most that the model and the memory allow."""
    with world.together():
        options = follow_4bit_checkpoint(options)
    if not options.auto_length:
        return options
    if saved:
        return options.replace(max_length=saved.options["max_length"], length_reason=RESUMED)
    free_bytes, host_bytes = measure_free_bytes(world)
    with world.together(), torch.random.fork_rng(devices=[]):
        footprint = count_weightless(
            options, build_weightless, count, options.compute_dtype(world.device), world.device.type
        )
        options = limit_to_memory(footprint, options, world.size, free_bytes, host_bytes)
        return take_frozen_length(options, list_entries(options))


def count_weightless(
    options: TrainingOptions, build_weightless: BuildWeightless, count: Count, dtype: torch.dtype, device_type: str
) -> Footprint:
    model = build_weightless(options)
    if options.lora_init != "standard":
        attach_weightless_start(model)
    thaw_towers(model, options.unfrozen_parameters)
    for weight in choose_frozen(model, options.freeze_parameters, options.unfrozen_parameters):
        weight.requires_grad_(False)
    return count(model, options, dtype, device_type)


def recall_options(options: TrainingOptions, saved: dict[str, Any]) -> dict[str, Any]:
    """Return the `saved` values that replace those of `options`. What the user gave stays, as does its rival."""
    now, names = option_values(options), set(_RECALLED)
    if not options.extend:  # which may be meant to go past an early stop
        names |= {name for name in now if name.startswith("early_stopping")}
    if Path(saved["save_path"]).is_absolute() and saved["output_dir"] != options.output_dir:
        names.remove("save_path")  # it holds the other folder's result
    if saved["tokenizer_path"] is None:  # and so not that of --init_adapter
        names.add("tokenizer_path")
    names -= options.given | {name for pair in options.rivals if options.given.intersection(pair) for name in pair}
    names |= {name for name in MODEL_PATHS if is_other_commit(now.get(name), saved.get(name))}  # its branch moved
    for name, model in COMMIT_OPTIONS.items():
        if now.get(model) and saved.get(name) and not re.fullmatch("[0-9a-f]{40}", now.get(name) or ""):
            is_adapter = Path(getattr(options, model), "adapter_config.json").exists()  # it may move, but not its base
            if is_adapter or now[model] == saved[model]:
                names.add(name)
    changes = {name: saved[name] for name in now if name in names and saved.get(name, now[name]) != now[name]}
    if "warmup_steps" in names and "warmup_steps" in saved and saved["warmup_ratio"] is None:
        changes["warmup_steps"] = saved["warmup_steps"]  # even the default's number, which a short run would lower
    if changes.get("keep_best") and options.eval_strategy == "no":
        raise UserError("This run has --keep_best, which needs evaluations. Drop --eval_strategy no.")
    return {name: tuple(value) if isinstance(value, list) else value for name, value in changes.items()}


def _find_commits(values: dict[str, Any]) -> dict[str, str | None]:
    """Return the Hub commit of each model that the options' `values` name. An adapter's is that of its base."""
    commits = {}
    for name, model in COMMIT_OPTIONS.items():
        if name in values and values[model]:
            path, pinned = _read_base(values[model])
            if name == "revision" and values.get("base_model"):
                path, pinned = values["base_model"], None
            if name == "revision" and values.get("init_adapter"):
                base, commit = _read_base(values["init_adapter"])
                pinned = commit if base == path else pinned
            revision = values[name] or pinned
            commits[name] = find_commit(path, revision) or revision
    return commits


def _read_base(path: str) -> tuple[str, str | None]:
    """Return the base and the revision that an adapter records. Any other model is its own base."""
    config = read_json_or_empty(Path(fetch_adapter(path) if "@" in path else path, "adapter_config.json"))
    return config.get("base_model_name_or_path") or path, config.get("revision")


def warn_of_settings(options: TrainingOptions, plan: StepPlan) -> None:
    """Warn before step 1 of settings that are allowed but spoil a run, each with the option that cures it."""
    warnings = []
    if not options.timed_steps:
        if options.lr_scheduler_type not in ("constant", *METRIC_SCHEDULES):
            warnings.append(_judge_warmup(options.count_warmup_steps(plan.num_steps), plan.num_steps))
        warnings.append(_judge_max_steps(plan))
    warnings.append(describe_losses(plan.rows.count_cuts(), options))
    for warning in filter(None, warnings):
        announce(f"warning: {warning}")


def _judge_warmup(warmup: int, num_steps: int) -> str | None:
    if warmup < num_steps:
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
