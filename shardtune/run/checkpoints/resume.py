"""Find the checkpoint to go on from, and refuse what would make it another run."""

import contextlib
import dataclasses
import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetensors.torch import load
from torch import Tensor

from shardtune.data.batching.plan import StepPlan
from shardtune.data.dataset import SupervisedDataset
from shardtune.data.load import describe_datasets, reads_protected
from shardtune.errors import BAD_JSON, UserError
from shardtune.files.atomic import begin_folder, finish_folder
from shardtune.model.files import fits
from shardtune.model.memory_plan import MemoryPlan
from shardtune.model.objective import FastPath
from shardtune.model.parts import fingerprint_weights
from shardtune.model.unlocked import release_plaintexts
from shardtune.options.names import suggest_path
from shardtune.options.training import TrainingOptions
from shardtune.run.checkpoints import disk
from shardtune.run.checkpoints.changes import carry_over, fingerprint_inputs, list_changes
from shardtune.run.checkpoints.disk import Checkpoint, clear_marks, mark_checkpoint, require_newest
from shardtune.run.checkpoints.state import FORMAT_VERSION, RunState
from shardtune.run.checkpoints.verify import is_resumable, read_verified_json
from shardtune.run.evaluation import choose_metric, list_metrics
from shardtune.run.folder import OutputFolder
from shardtune.run.keys import choose_key, unlock_newest_checkpoint
from shardtune.run.published import explain_write_failure, set_aside
from shardtune.run.settle import warn_of_settings
from shardtune.world import World, announce

_MEMORY_OPTIONS = (
    "micro_batch_tokens", "cpu_offload", "activation_checkpointing", "reshard", "shard_size", "cp_size", "dtype",
    "tiled_mlp", "activation_offloading",
)  # fmt: skip
_FAST_PATH_OPTIONS = ("batching", "attn_impl", "liger", "dtype")


class ReadyToResume(Exception):
    """Ends a --dry_run that has loaded its checkpoint, before anything is written."""


@dataclasses.dataclass(frozen=True)
class Resume:
    """The state from which training starts. Without a checkpoint, each method does what a fresh run needs."""

    state: RunState
    checkpoint: Checkpoint | None
    plan: StepPlan
    options: TrainingOptions
    folder: OutputFolder
    world: World

    def require_same(self, name: str, value: str) -> None:
        """Refuse a fingerprint that differs between nodes, or from the checkpoint's. Every rank must call this."""
        self.world.require_same({name: value})
        self.state.required[name] = value = str(value)
        if self.checkpoint:
            saved = self.checkpoint.state
            if name not in saved.required and saved.stored_version >= 3:
                raise self.checkpoint.refuse([f"its script did not name {name}"])
            if not fits(saved.required.get(name, value), value):
                raise self.checkpoint.refuse([f"{name} changed"])

    def warn_if_changed(self, name: str, value: str) -> None:
        """Like `require_same`, for what a user may have had to mend before the run could go on."""
        self.world.require_same({name: value})
        self.state.required[name] = value
        if self.checkpoint and self.checkpoint.state.required.get(name) != value:
            announce(f"warning: {name} has changed since {self.checkpoint.path}. The run goes on with the new one.")

    def require_all_names(self) -> None:
        """Refuse a script that has not given `require_same` all that the checkpoint's gave it."""
        if self.checkpoint is None or self.checkpoint.state.stored_version < 3:
            return
        if names := self.checkpoint.state.required.keys() - self.state.required.keys():
            raise self.checkpoint.refuse([f"its script named {min(names)}, and this one does not"])

    def require_same_model(self, model: Any) -> None:
        """Refuse other weights than the other nodes' or the checkpoint's. Every rank must call this."""
        self.require_same("the model", fingerprint_weights(model))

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

    def begin(self, choices: dict[str, Any]) -> None:
        """Record what each `auto` chose, and make the folder that of a run which has just reached the checkpoint.

        Nothing in the folder has changed before this. Every rank must call it.
        """
        checkpoint, state, options, folder, world = self.checkpoint, self.state, self.options, self.folder, self.world
        state.choices = json.loads(json.dumps(choices, default=lambda dtype: str(dtype).removeprefix("torch.")))
        metrics = (checkpoint.read(disk.METRICS) if checkpoint else None) or b""
        if checkpoint is None or folder.is_shared:
            clear_marks(folder.path)
        else:
            mark_checkpoint(folder.path, state.step, checkpoint.reader or 0, world)  # for nodes that have just joined
        folder.has_begun = True
        release_plaintexts()  # of the encrypted models that were loaded
        with world.together(), explain_write_failure(folder.path):
            if world.is_main:
                folder.begin(state.describe(), metrics, options.overwrite_output_dir)
                for step, path in disk.list_checkpoints(folder.path).items():
                    if step > state.step and options.resume:
                        moved = set_aside(path, "superseded")
                        announce(f"{path} is in the way of this run, so it is now {moved.name}.")
        if checkpoint is None:
            return
        announce(f"Resuming from {checkpoint.path}, after step {state.step}.")
        self._fetch_best(checkpoint)

    def _fetch_best(self, checkpoint: Checkpoint) -> None:
        """Under --keep_best, bring the best step's checkpoint into the folder, or else forget that step."""
        state, options, folder, world = self.state, self.options, self.folder, self.world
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


def peek_saved_state(resume: bool | str, output_dir: str, world: World) -> RunState | None:
    """Return a state of the run that --resume goes on with, if there is one. Every rank must call this.

    Any that is intact will do. `find_resume` picks a checkpoint later, and compares the model and data.
    """
    if not resume:
        return None
    named = [] if resume is True else [Path(resume).expanduser()]
    own = disk.list_checkpoints(Path(output_dir).expanduser()).values()
    found = next(filter(None, map(_peek_state, [*named, *own])), None)
    states = [state for state in world.gather(found) if state]
    return max(states, key=lambda state: (state.started, state.step), default=None)


def _peek_state(checkpoint: Path) -> RunState | None:
    with contextlib.suppress(*BAD_JSON):
        values = read_verified_json(checkpoint, disk.STATE)
        return RunState.from_json(values) if values["format_version"] <= FORMAT_VERSION else None
    return None


def find_resume(
    options: TrainingOptions,
    plan: StepPlan,
    eval_sets: dict[str, SupervisedDataset],
    folder: OutputFolder,
    world: World,
    metric_names: Sequence[str] | None = None,
) -> Resume:
    """Return the run to go on with: a fresh one, unless --resume finds a checkpoint. Every rank must call this.

    `metric_names` are those that evaluation will give, if they are not `evaluate`'s. One defines the best step.
    """
    metric_names = list_metrics(eval_sets) if metric_names is None else metric_names
    fingerprint = fingerprint_inputs(plan, eval_sets, options.init_adapter, world) | options.describe_method()
    if world.is_main:
        folder.data = describe_datasets((plan.rows, eval_sets), reads_protected(options))
    state = RunState.fresh(options, plan, fingerprint, choose_metric(options, metric_names), world)
    if options.resume:
        unlock_newest_checkpoint(options, folder.path, world)
    checkpoint, overwrites = _find_checkpoint(options.resume, options.overwrite_output_dir, folder, world)
    options = options.replace(overwrite_output_dir=overwrites)
    if checkpoint:
        if changes := list_changes(checkpoint.state, state, options):
            raise checkpoint.refuse(changes)
        state = carry_over(checkpoint.state, state, metric_names, options.extend)
    elif world.is_main:
        warn_of_settings(options, plan)
    world.key = choose_key(options, checkpoint, world)
    return Resume(state, checkpoint, plan, options, folder, world)


def _find_checkpoint(
    resume: bool | str, overwrites: bool, folder: OutputFolder, world: World
) -> tuple[Checkpoint | None, bool]:
    """Return the checkpoint, and whether to overwrite the folder, which a requeued job has done already."""
    if resume is False:
        return None, overwrites
    in_folder = list(disk.list_checkpoints(folder.path).values())
    if resume is True:
        checkpoint = disk.locate(in_folder, world)
        require_newest(folder.path, checkpoint.state if checkpoint else None, world)
        if checkpoint is None and any(world.gather(folder.holds_result())):
            raise UserError(
                f"{folder.path} holds a finished run, but no checkpoint to resume. "
                "Use --overwrite_output_dir to replace it, or choose another folder."
            )
        if checkpoint is None:
            announce(f"{folder.path} holds no checkpoint, so the run starts from the beginning.")
        return checkpoint, overwrites
    checkpoint = disk.locate([Path(resume).expanduser()], world)
    hint = suggest_path(os.path.expanduser(resume)) or " Name a step_N folder of a run."
    if int(os.environ.get("SLURM_RESTART_COUNT") or 0):  # a requeued job repeats its command
        own = disk.locate(in_folder, world)
        if own and (checkpoint is None or own.state.run_id == checkpoint.state.run_id):
            checkpoint, overwrites = own, False
        if checkpoint and (own is None or own is checkpoint):  # else the folder is still another run's
            require_newest(folder.path, checkpoint.state, world)
    if checkpoint is None:
        raise UserError(f"--resume {resume} is not a complete checkpoint.{hint}")
    is_other_run = world.broadcast(folder.read_run_id()) not in (None, checkpoint.state.run_id)
    if is_other_run and not overwrites:
        raise UserError(f"{folder.path} holds another run. Add --overwrite_output_dir, or choose another folder.")
    return checkpoint, overwrites
