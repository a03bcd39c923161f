"""Find the checkpoint to go on from, and refuse what would make it another run.

The options that a resumed run takes from its checkpoint, so that a dropped flag or a new default changes nothing.
"""

import contextlib
import dataclasses
import json
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetensors.torch import load
from torch import Tensor

from shardtune.data.load import Datasets, describe_datasets
from shardtune.errors import BAD_JSON, UserError, explain_errors
from shardtune.files.atomic import begin_folder, finish_folder
from shardtune.files.paths import suggest_path
from shardtune.files.sources import hash_file
from shardtune.model.files import find_adapter_weights, fits
from shardtune.model.footprint import MemoryPlan
from shardtune.model.objective import FastPath
from shardtune.options.parse import declared_fields, option_values
from shardtune.options.training import TrainingOptions
from shardtune.run.checkpoints import disk
from shardtune.run.checkpoints.disk import Checkpoint, clear_marks, mark_checkpoint, require_newest
from shardtune.run.checkpoints.state import FORMAT_VERSION, RunState
from shardtune.run.checkpoints.verify import is_resumable, read_verified_json
from shardtune.run.evaluation import choose_metric
from shardtune.run.folder import OutputFolder
from shardtune.run.published import explain_write_failure, set_aside
from shardtune.world import World, announce, list_differences

COMMIT_OPTIONS = {  # each with the option that names its model
    "revision": "model_name_or_path",
    "teacher_revision": "teacher_model_name_or_path",
    "ref_revision": "ref_model_name_or_path",
}
_RECALLED = (
    "warmup_steps", "warmup_ratio", "lora_expert_r", "lora_dropout", "lora_init", "lora_target_parameters",
    "quantize_experts", "eval_split", "eval_steps", "keep_best", "best_metric", "save_merged", "save_total_limit",
    "save_dtype", "save_path", "save_epochs",
)  # fmt: skip


def recall_options(options: TrainingOptions, saved: dict[str, Any]) -> dict[str, Any]:
    """Return the `saved` values that replace those of `options`. What the user gave stays, as does its rival."""
    if not saved:
        return {}
    now, names = option_values(options), set(_RECALLED)
    if not options.extend:  # which may be meant to go past an early stop
        names |= {name for name in now if name.startswith("early_stopping")}
    if Path(saved["save_path"]).is_absolute() and saved["output_dir"] != options.output_dir:
        names.remove("save_path")  # it holds the other folder's result
    if saved["tokenizer_path"] is None:  # and so not that of --init_adapter
        names.add("tokenizer_path")
    names -= options.given | {name for pair in options.rivals if options.given.intersection(pair) for name in pair}
    for name, model in COMMIT_OPTIONS.items():
        if now.get(model) and saved.get(name) and not re.fullmatch("[0-9a-f]{40}", now.get(name) or ""):
            is_adapter = Path(now[model], "adapter_config.json").exists()  # it may have moved, but not its base
            if is_adapter or now[model] == saved[model]:
                names.add(name)
    changes = {name: saved[name] for name in now if name in names and saved.get(name, now[name]) != now[name]}
    if "warmup_steps" in names and "warmup_steps" in saved and saved["warmup_ratio"] is None:
        changes["warmup_steps"] = saved["warmup_steps"]  # even the default's number, which a short run would lower
    if changes.get("keep_best") and options.eval_strategy == "no":
        raise UserError("This run has --keep_best, which needs evaluations. Drop --eval_strategy no.")
    return {name: tuple(value) if isinstance(value, list) else value for name, value in changes.items()}


_LENGTH_OPTIONS = ("max_steps", "num_train_epochs")
_FIXED_OPTIONS = (
    "seed", "learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "warmup_ratio",
    "weight_decay", "max_grad_norm", "config_overrides", "lora", "optim", "load_in_4bit", "adam_beta1", "adam_beta2",
    "quantize_experts", "use_rslora", "use_dora", "freeze_parameters", "unfrozen_parameters", "eos_token",
    "added_tokens", "eval_split",
)  # fmt: skip
_BATCH_OPTIONS = ("per_device_train_batch_size", "gradient_accumulation_steps")
_MEMORY_OPTIONS = (
    "micro_batch_tokens", "cpu_offload", "activation_checkpointing", "reshard", "shard_size", "cp_size", "dtype",
)  # fmt: skip
_FAST_PATH_OPTIONS = ("batching", "attn_impl", "liger", "dtype")


@dataclasses.dataclass(frozen=True)
class Resume:
    """The state from which training starts. Without a checkpoint, each method does what a fresh run needs."""

    state: RunState
    checkpoint: Checkpoint | None
    _options: TrainingOptions
    _world: World

    def require_same(self, name: str, value: str) -> None:
        """Refuse a fingerprint that differs between nodes, or from the checkpoint's. Every rank must call this."""
        self._world.require_same({name: value})
        self.state.required[name] = value = str(value)
        if self.checkpoint and not fits(self.checkpoint.state.required.get(name, value), value):
            raise self.checkpoint.refuse([f"{name} changed"])

    def read_lora_start(self) -> dict[str, Tensor]:
        """Return the factors that OLoRA or PiSSA started with, if any were saved. Every rank must call this."""
        return self._read_tensors(disk.LORA_START)

    def read_constants(self) -> dict[str, Tensor]:
        """Return what the exporter's `name_constants` gave. Every rank must call this."""
        return self._read_tensors(disk.CONSTANTS)

    def _read_tensors(self, name: str) -> dict[str, Tensor]:
        return load(content) if self.checkpoint and (content := self.checkpoint.read(name)) else {}

    @property
    def memory(self) -> MemoryPlan | None:
        """The earlier run's plan, whose micro-batches make a resumed run bit-identical."""
        saved = self._recall("memory", _MEMORY_OPTIONS)
        if saved is None:
            return None
        return dataclasses.replace(MemoryPlan(**saved), recomputed_layers=tuple(saved["recomputed_layers"]))

    @property
    def fast_path(self) -> FastPath | None:
        """What the earlier self-check chose, which this one tries first."""
        saved = self._recall("path", _FAST_PATH_OPTIONS)
        return FastPath(**saved) if saved else None

    def _recall(self, choice: str, names: tuple[str, ...]) -> dict[str, Any] | None:
        """Return an `auto` choice of the earlier run, if it was made for the same ranks and options."""
        if self.checkpoint is None:
            return None
        saved, now = self.checkpoint.state, self.state
        is_same = all(saved.hardware[key] == now.hardware[key] for key in ("device", "num_ranks"))
        is_same &= all(saved.options.get(name, now.options[name]) == now.options[name] for name in names)
        return saved.choices[choice] if is_same else None

    def begin(self, folder: OutputFolder, memory: MemoryPlan, fast_path: FastPath, **choices: Any) -> None:
        """Record what each `auto` chose, and make the folder that of a run which has just reached the checkpoint.

        Nothing in the folder has changed before this. Every rank must call it.
        """
        checkpoint, state, options, world = self.checkpoint, self.state, self._options, self._world
        choices = {"memory": memory.list_choices(), "path": dataclasses.asdict(fast_path)} | choices
        state.choices = json.loads(json.dumps(choices, default=lambda dtype: str(dtype).removeprefix("torch.")))
        metrics = (checkpoint.read(disk.METRICS) if checkpoint else None) or b""
        if checkpoint is None or folder.is_shared:
            clear_marks(folder.path)
        else:
            mark_checkpoint(folder.path, state.step, checkpoint.reader or 0, world)  # for nodes that have just joined
        with world.together(), explain_write_failure(folder.path):
            if world.is_main:
                folder.begin(state.describe(), metrics, options.overwrite_output_dir)
                for step, path in disk.list_checkpoints(folder.path).items():
                    if step > state.step and options.resume:
                        announce(
                            f"{path} is in the way of this run, so it is now {set_aside(path, 'superseded').name}."
                        )
        if checkpoint is None:
            return
        announce(f"Resuming from {checkpoint.path}, after step {state.step}.")
        best = folder.path / f"step_{state.best.step}"
        with world.together(), explain_write_failure(folder.path):
            earlier = checkpoint.path.parent / best.name
            if world.is_main and options.keep_best and is_resumable(earlier) and not best.exists():
                shutil.copytree(earlier, begin_folder(best), dirs_exist_ok=True)  # with its checksums
                finish_folder(best)
        is_verified = world.broadcast(best == checkpoint.path, checkpoint.reader or 0)  # by `find_resume`
        if options.keep_best and state.best.step and not is_verified and not disk.locate_if_intact([best], world):
            announce(f"The best step so far, {state.best.step}, has no checkpoint. The best is sought anew.")
            state.best.step = state.best.cost = None


def peek_saved_options(options: TrainingOptions, world: World) -> dict[str, Any]:
    """Return the options of the run that --resume goes on with, if there is one. Every rank must call this.

    Any intact state of the run will do. `find_resume` picks a checkpoint later, and compares the model and data.
    """
    if not options.resume:
        return {}
    named = [] if options.resume is True else [Path(options.resume).expanduser()]
    own = disk.list_checkpoints(Path(options.output_dir).expanduser()).values()
    found = next(filter(None, map(_peek_state, [*named, *own])), None)
    states = [state for state in world.gather(found) if state]
    return max(states, key=lambda state: (state.started, state.step)).options if states else {}


def _peek_state(checkpoint: Path) -> RunState | None:
    with contextlib.suppress(*BAD_JSON):
        values = read_verified_json(checkpoint, disk.STATE)
        return RunState.from_json(values) if values["format_version"] <= FORMAT_VERSION else None
    return None


def find_resume(
    options: TrainingOptions, datasets: Datasets, metric_names: Sequence[str], folder: OutputFolder, world: World
) -> Resume:
    """Return the run to go on with: a fresh one, unless --resume finds a checkpoint. Every rank must call this.

    `metric_names` are those that evaluation will give, of which one defines the best step.
    """
    fingerprint = _fingerprint_inputs(datasets, options.init_adapter, world) | options.describe_method()
    folder.data = describe_datasets(datasets, options) if world.is_main else folder.data
    fresh = RunState.fresh(options, fingerprint, choose_metric(options, metric_names), world)
    if options.resume is False:
        return Resume(fresh, None, options, world)
    in_folder = list(disk.list_checkpoints(folder.path).values())
    if options.resume is True:
        checkpoint = disk.locate(in_folder, world)
        require_newest(folder.path, checkpoint.state if checkpoint else None, world)
        if checkpoint is None:
            if any(world.gather(folder.holds_result())):
                raise UserError(
                    f"{folder.path} holds a finished run, but no checkpoint to resume. "
                    "Use --overwrite_output_dir to replace it, or choose another folder."
                )
            announce(f"{folder.path} holds no checkpoint, so the run starts from the beginning.")
            return Resume(fresh, None, options, world)
    else:
        checkpoint = disk.locate([Path(options.resume).expanduser()], world)
        if int(os.environ.get("SLURM_RESTART_COUNT") or 0):  # a requeued job repeats its command
            own = disk.locate(in_folder, world)
            if own and (checkpoint is None or own.state.run_id == checkpoint.state.run_id):
                checkpoint, options.overwrite_output_dir = own, False  # the first start has overwritten already
            if checkpoint and (own is None or own is checkpoint):  # else the folder is still another run's
                require_newest(folder.path, checkpoint.state, world)
        if checkpoint is None:
            hint = suggest_path(os.path.expanduser(options.resume)) or " Name a step_N folder of a run."
            raise UserError(f"--resume {options.resume} is not a complete checkpoint.{hint}")
        other_run = world.broadcast(folder.read_run_id()) not in (None, checkpoint.state.run_id)
        if other_run and not options.overwrite_output_dir:
            raise UserError(f"{folder.path} holds another run. Add --overwrite_output_dir, or choose another folder.")
    saved = checkpoint.state
    if changes := _list_changes(saved, fresh, options):
        raise checkpoint.refuse(changes)
    if saved.global_batch_size != fresh.global_batch_size:
        announce(f"Keeping the checkpoint's global batch of {saved.global_batch_size} rows.")
    is_default = options.best_metric is saved.options.get("best_metric") is None  # an added set may now come first
    is_kept = saved.best.metric == fresh.best.metric or (is_default and saved.best.metric in metric_names)
    best = dataclasses.replace(saved.best) if is_kept else fresh.best
    if saved.best.metric not in (None, best.metric):
        announce(f"The best step was judged by {saved.best.metric}. It is sought anew, by {best.metric}.")
    settings = [name for name in saved.options if name in _LENGTH_OPTIONS or name.startswith("early_stopping")]
    if options.extend and best.stop_reason and any(saved.options[name] != fresh.options[name] for name in settings):
        best.stop_reason, best.num_stale_evaluations = None, 0
    state = dataclasses.replace(
        saved,
        options=fresh.options | {name: saved.options[name] for name in _BATCH_OPTIONS},
        hardware=fresh.hardware,
        fingerprint=fresh.fingerprint,
        required=dict(saved.required),
        loss_scale=saved.loss_scale if saved.loss_scale.is_dynamic == fresh.loss_scale.is_dynamic else fresh.loss_scale,
        best=best,
        choices={},
    )
    return Resume(state, checkpoint, options, world)


def _fingerprint_inputs(datasets: Datasets, init_adapter: str | None, world: World) -> dict[str, str]:
    """Return what nodes, and a resumed run, must agree on."""
    fingerprint = dict(datasets[0].fingerprint)
    for number, (name, rows) in enumerate(datasets[1].items(), start=1):
        fingerprint[f"eval set {number}"] = f"{name}:{rows.fingerprint.get('--eval_dataset', '')}"
    problem = f"--init_adapter {init_adapter} is not the folder of a peft adapter"
    with world.together(), explain_errors(problem, "Check the path.", (OSError,)):
        fingerprint |= {"--init_adapter": hash_file(find_adapter_weights(init_adapter))} if init_adapter else {}
    world.require_same(fingerprint)
    return fingerprint


def _list_changes(saved: RunState, fresh: RunState, options: TrainingOptions) -> list[str]:
    """Describe each difference from the saved run that forbids resuming it."""
    names = [*_FIXED_OPTIONS, *([] if options.extend else _LENGTH_OPTIONS)]
    names += [name for name in declared_fields(type(options)) if name.startswith("lora_") and options.lora]
    names += [name for name in _BATCH_OPTIONS if name in options.given and options.global_batch_size is None]
    changes = [
        f"--{name} was {saved.options[name]} and is now {fresh.options[name]}"
        + (" (--extend allows that)" if name in _LENGTH_OPTIONS else "")
        for name in names
        if name in fresh.options and saved.options.get(name, fresh.options[name]) != fresh.options[name]
    ]
    if options.global_batch_size not in (None, saved.global_batch_size):
        changes.append(f"--global_batch_size was {saved.global_batch_size} and is now {options.global_batch_size}")
    # Version 2 does not tell a name of a subclass's `describe_method` from one that the script has required.
    earlier = {name: value for name, value in saved.required.items() if name in fresh.fingerprint} | saved.fingerprint
    eval_sets = {value for name, value in fresh.fingerprint.items() if name.startswith("eval set")}
    return changes + [
        f"{name} changed"
        for name in list_differences(earlier, fresh.fingerprint)
        if not name.startswith("eval set") or earlier.get(name) not in (None, *eval_sets)  # more may be added, anywhere
    ]
