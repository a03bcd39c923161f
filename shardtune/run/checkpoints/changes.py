"""Compare a start with the run that it resumes: what may differ, and what is carried over."""

import dataclasses
import hashlib
from collections.abc import Sequence

from shardtune.data.batching.plan import StepPlan
from shardtune.data.dataset import SupervisedDataset
from shardtune.errors import explain_errors
from shardtune.files.sources import hash_file
from shardtune.model.files import find_adapter_weights
from shardtune.model.unlocked import unlock_file
from shardtune.options.training import TrainingOptions
from shardtune.run.checkpoints.state import RunState
from shardtune.world import World, announce, list_differences

_LENGTH_OPTIONS = ("max_steps", "num_train_epochs")
_FIXED_OPTIONS = (
    "seed", "learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "warmup_ratio",
    "weight_decay", "max_grad_norm", "config_overrides", "lora", "optim", "load_in_4bit", "adam_beta1", "adam_beta2",
    "quantize_experts", "use_rslora", "use_dora", "freeze_parameters", "unfrozen_parameters", "eos_token",
    "added_tokens", "eval_split",
)  # fmt: skip
_BATCH_OPTIONS = ("per_device_train_batch_size", "gradient_accumulation_steps")


def carry_over(saved: RunState, fresh: RunState, metric_names: Sequence[str], is_extended: bool) -> RunState:
    """Return the saved run's state, with this start's options and hardware."""
    # By default the metric is the first set's, and an added set may now come first.
    is_default = fresh.options.get("best_metric") is None and saved.options.get("best_metric") is None
    is_kept = saved.best.metric == fresh.best.metric or (is_default and saved.best.metric in metric_names)
    best = dataclasses.replace(saved.best) if is_kept else fresh.best
    if saved.best.metric not in (None, best.metric):
        announce(f"The best step was judged by {saved.best.metric}. It is sought anew, by {best.metric}.")
    settings = [name for name in saved.options if name in _LENGTH_OPTIONS or name.startswith("early_stopping")]
    if is_extended and best.stop_reason and any(saved.options[name] != fresh.options[name] for name in settings):
        best.stop_reason, best.num_stale_evaluations = None, 0
    return dataclasses.replace(
        saved,
        options=fresh.options | {name: saved.options[name] for name in _BATCH_OPTIONS},
        hardware=fresh.hardware,
        fingerprint=fresh.fingerprint,
        required={},
        loss_scale=saved.loss_scale if saved.loss_scale.is_dynamic == fresh.loss_scale.is_dynamic else fresh.loss_scale,
        best=best,
        choices={},
    )


def fingerprint_inputs(
    plan: StepPlan, eval_sets: dict[str, SupervisedDataset], init_adapter: str | None, world: World
) -> dict[str, str]:
    """Return what nodes, and a resumed run, must agree on."""
    fingerprint = dict(plan.rows.fingerprint)
    if plan.order:
        fingerprint["the order of rows"] = hashlib.sha256(plan.order_rows(0).tobytes()).hexdigest()[:32]
    for number, (name, rows) in enumerate(eval_sets.items(), start=1):
        fingerprint[f"eval set {number}"] = f"{name}:{rows.fingerprint.get('--eval_dataset', '')}"
    if init_adapter:
        problem = f"--init_adapter {init_adapter} is not the folder of a peft adapter"
        with world.together(), explain_errors(problem, "Check the path.", (OSError,)):
            fingerprint["--init_adapter"] = hash_file(unlock_file(find_adapter_weights(init_adapter)))
    world.require_same(fingerprint)
    return fingerprint


def list_changes(saved: RunState, fresh: RunState, options: TrainingOptions) -> list[str]:
    """Describe each difference from the saved run that forbids resuming it."""
    names = list(_FIXED_OPTIONS)
    if not options.extend:
        names += _LENGTH_OPTIONS
    if options.lora:
        names += [name for name in fresh.options if name.startswith("lora_")]
    has_token_rows = any("token_rows." in name for each in saved.optimizers for name in each["state"])
    if has_token_rows and saved.options.get("lora_tokens") == []:  # which may now name a row that trained unasked
        names = [name for name in names if name != "lora_tokens"]
    if "global_batch_size" not in options.given:
        names += [name for name in _BATCH_OPTIONS if name in options.given]
    changes = [
        f"--{name} was {saved.options[name]} and is now {fresh.options[name]}"
        + (" (--extend allows that)" if name in _LENGTH_OPTIONS else "")
        for name in names
        if name in fresh.options and saved.options.get(name, fresh.options[name]) != fresh.options[name]
    ]
    if fresh.global_batch_size != saved.global_batch_size:
        changes.append(f"--global_batch_size was {saved.global_batch_size} and is now {fresh.global_batch_size}")
    # Version 2 does not tell a name of a subclass's `describe_method` from one that the script has required.
    earlier = {name: value for name, value in saved.required.items() if name in fresh.fingerprint} | saved.fingerprint
    eval_sets = {value for name, value in fresh.fingerprint.items() if name.startswith("eval set")}
    return changes + [
        f"{name} changed"
        for name in list_differences(earlier, fresh.fingerprint)
        if not name.startswith("eval set") or earlier.get(name) not in (None, *eval_sets)  # more may be added, anywhere
    ]
