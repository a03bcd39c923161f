"""Save checkpoints: in the background where memory allows, published atomically, pruned only after success."""

import contextlib
import dataclasses
import functools
import json
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from types import TracebackType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardtune.data.batching.dealing import Step
from shardtune.data.batching.plan import DataFailed
from shardtune.errors import Stopped, UserError
from shardtune.files.atomic import begin_folder, name_partial
from shardtune.model.gradients import Diverged, note_call
from shardtune.model.host import measure_free_host_bytes
from shardtune.model.objective import Objective
from shardtune.model.sharding import local_part
from shardtune.model.unlocked import save_tensors
from shardtune.options.schedule import follows_metric
from shardtune.run.checkpoints import disk
from shardtune.run.checkpoints.optimizers import TrainingTensors, refuse_late_update
from shardtune.run.checkpoints.resume import ReadyToResume, Resume
from shardtune.run.checkpoints.space import count_state_bytes, prune_checkpoints, require_room
from shardtune.run.checkpoints.state import RunState
from shardtune.run.evaluation import Best, EarlyStopping
from shardtune.run.export.exporter import Exporter
from shardtune.run.log_files import encode_row
from shardtune.run.published import explain_write_failure, publish, require_space, set_aside
from shardtune.world import announce

_SECONDS_BETWEEN_SAVES = 30 * 60


class Checkpoints(contextlib.AbstractContextManager["Checkpoints"]):
    """Loads the checkpoint to resume from, takes over the output folder, and then writes step_N/.

    Every rank must create it, and make every call. If the data or a reward fails, leaving the `with` block saves the
    steps since the last checkpoint.
    """

    def __init__(
        self,
        model: Objective,
        exporter: Exporter,
        optimizers: Sequence[torch.optim.Optimizer],
        schedulers: Sequence[Any],
        resume: Resume,
        constants: dict[str, Tensor] | None = None,
        own_state: dict[str, Any] | None = None,
    ) -> None:
        """`constants` are for `resume.read_constants`. `own_state` is saved as it then is, and filled in on a resume.

        Its values are whatever JSON holds, and tensors: either sharded like weights, or the same on all ranks.
        """
        options, world = resume.options, resume.world
        if "the model" not in resume.state.required:
            raise UserError("A resume would accept any model. Call resume.require_same_model before Checkpoints.")
        if not hasattr(model, "footprint") or not model.footprint.is_rehearsed:
            raise UserError("Checkpoints record what the self-check chose, so call prove_fast_path before them.")
        exporter.require_trained_weights()
        if adapter := exporter.trained_adapter:
            resume.require_same("the adapter", adapter.fingerprint())
        self.state, self._constants = resume.state, exporter.name_constants() | (constants or {})
        self._model, self._exporter, self._options, self._world = model, exporter, options, world
        self._folder, self._early_stopping = resume.folder, EarlyStopping.from_options(self.state.best, options)
        self._tensors = TrainingTensors(model, exporter.model, optimizers, schedulers, own_state, world)
        self._resume, self._writer = resume, ThreadPoolExecutor(max_workers=1)
        self._pending: Future[None] | None = None
        self._saved: Path | None = None
        self._earlier_best: Best | None = None  # of the checkpoint that was loaded
        self._is_open = self._has_unsaved_steps = self._has_checked_loop = False
        self._last_save = time.monotonic()
        self._export_bytes = 0 if options.save_state_only else exporter.num_bytes
        self._num_bytes = count_state_bytes(exporter, optimizers, options.adam_bytes, world.size) + self._export_bytes
        with world.together():
            if world.is_main and not options.timed_steps:
                require_room(self._num_bytes, exporter, resume.plan, self.state.step, options, self._folder)
        self._begin(resume)
        self._finished = self.state.step, self.state.stream
        for optimizer in optimizers:
            optimizer.register_step_pre_hook(functools.partial(refuse_late_update, schedulers, self.state))

    def _begin(self, resume: Resume) -> None:
        if checkpoint := resume.checkpoint:
            self._tensors.load(checkpoint)
            self._exporter.shipped.match_dither(checkpoint.state.is_dithered)
            if self._options.dry_run:
                raise ReadyToResume(f"All is ready to resume from {checkpoint.path}. Nothing was written.")
            self._earlier_best = checkpoint.state.best if self._options.keep_best else None
        self.state.is_dithered = self._exporter.shipped.is_dithered
        resume.begin(
            {
                "memory": self._model.memory.list_choices(),
                "path": dataclasses.asdict(self._model.fast_path),
                "dtype": self._model.dtype,
                "save_dtype": self._exporter.dtype,
                "eval_steps": self._options.count_eval_steps(resume.plan.num_steps),
            }
        )
        self.state.is_measured = checkpoint is None or self._is_measured(checkpoint.state)

    def _is_measured(self, saved: RunState) -> bool:
        """An earlier release, or another type, evaluated other values than this run would export."""
        is_same = all(saved.choices[key] == self.state.choices[key] for key in ("dtype", "save_dtype"))
        return is_same and saved.stored_version >= 3

    @functools.cached_property
    def _group(self) -> Any:
        """The background writer's own process group, since the main thread goes on using the others."""
        return dist.new_group(backend="gloo", timeout=timedelta(days=1))

    def __enter__(self) -> "Checkpoints":
        self._is_open = True
        return self

    def __exit__(self, _: Any, error: BaseException | None, __: TracebackType | None) -> None:
        if isinstance(error, DataFailed) and not self.state.has_ended:
            if not self.state.is_reporting:  # a step may have begun, but it has changed no weight
                self.state.step, self.state.stream = self._finished
            if self._has_unsaved_steps or self.state.step > self._finished[0]:
                self.save()
        if error is None or isinstance(error, Diverged | Stopped | DataFailed):  # only then are all ranks surely here
            self.wait()
        self._writer.shutdown(wait=False)
        if isinstance(error, DataFailed) and self._saved:
            raise UserError(f"{error} Saved {self._saved}, which --resume continues {error.resumes}.") from None

    def save_if_due(self, step: Step, metrics: dict[str, Any], signal: int) -> None:
        """End a step: follow any evaluation in `metrics`, and save by the options. On a `signal`, raise Stopped.

        An evaluation may make this the best step, stop the run early, and step a scheduler that follows a metric.
        """
        note_call(step, "checkpoints.save_if_due")
        if not self._has_checked_loop:
            self._check_loop()
        if self.state.best.metric in metrics:
            cost = self._early_stopping.update(metrics, step.number)
            for scheduler in filter(follows_metric, self._tensors.schedulers):
                scheduler.step(cost)
        if self._options.save_epochs and step.finished_epoch:
            snapshot = self._folder.path / f"epoch_{step.finished_epoch}"
            self._exporter.save_pretrained(snapshot, self._exporter.full_state_dict())
        self._finished = step.number, step.stream_state
        self._has_unsaved_steps, is_last = True, step.is_last or self._early_stopping.should_stop
        is_due, signal = self._world.agree(self._is_due(step, is_last), signal)  # the ranks' clocks differ
        if is_due or signal:
            path = self.save()
            if signal and not is_last:
                raise Stopped(signal, path, self._options.describe_resuming())

    def stop_on(self, signal: int) -> None:
        """On any rank's `signal`, give up a step that has changed no weight, save those before, and raise Stopped."""
        (signal,) = self._world.agree(signal)
        if signal:
            self.state.step, self.state.stream = self._finished
            path = self.save() if self._has_unsaved_steps else self._saved
            if path is None and self._resume.checkpoint:
                path = self._resume.checkpoint.path
            raise Stopped(signal, path, self._options.describe_resuming())

    def _check_loop(self) -> None:
        """What a checkpoint could not restore must fail after the first step, not at the first save or resume."""
        if not self._is_open:
            raise UserError("Run the loop within `with checkpoints`, which waits for the last one to be written.")
        self._resume.require_all_names()
        self._tensors.check_step(self.state)
        self._has_checked_loop = True

    def _is_due(self, step: Step, is_last: bool) -> bool:
        if self._pending is not None and self._pending.done() and self._pending.exception():
            return True  # so that `save` reports the failed write at once
        every = self._options.save_steps
        if self._options.keep_best and self.state.best.step == step.number:
            return True
        if self._options.save_strategy == "epoch":
            return is_last or bool(step.finished_epoch)
        if every is None:
            return is_last or time.monotonic() - self._last_save > _SECONDS_BETWEEN_SAVES
        return every > 0 and (is_last or step.number % every == 0)

    def full_state_dict(self, evaluate: Callable[[], dict[str, float]]) -> dict[str, Tensor]:
        """End training, and return the exporter's weights: under --keep_best, those of the best step.

        That step is evaluated again, if its logged figures are not true of this export.
        """
        self.state.has_ended = True
        self.wait()
        with self._world.together(), explain_write_failure(self._folder.path):
            if self._world.is_main:
                self._folder.remove_stale_merged()
        for optimizer in self._tensors.optimizers:  # which makes room for an export
            optimizer.state.clear()
        if self._options.keep_best:
            self._load_best(evaluate)
        return self._exporter.full_state_dict()

    def _spare_better_export(self, best: Best) -> None:
        """A resumed run that lacks its best step's checkpoint seeks the best anew. Then final/ is the only copy."""
        earlier, self._earlier_best, final = self._earlier_best, None, self._folder.final
        if earlier is None or earlier.cost is None or earlier.metric != best.metric:
            return
        with self._world.together(), explain_write_failure(final):
            if self._world.is_main and (best.cost is None or best.cost > earlier.cost) and self._folder.is_own(final):
                announce(f"{final} may be better than what follows, so it is now {set_aside(final, 'earlier')}.")

    def _load_best(self, evaluate: Callable[[], dict[str, float]]) -> None:
        state = self.state
        self._spare_better_export(state.best)
        if (best := state.best).step is None or best.cost is None:
            return
        announce(f"Exporting step {best.step}, whose {best.metric} of {best.sign * best.cost:.4f} is the best.")
        if best.step != state.step:
            checkpoint = disk.locate_if_intact([self._folder.path / f"step_{best.step}"], self._world)
            if checkpoint is None:
                raise UserError(
                    f"The best checkpoint, step_{best.step}, is gone or damaged. Use --resume to export the last step."
                )
            self._tensors.load_weights(checkpoint)
            self._exporter.shipped.match_dither(checkpoint.state.is_dithered)
            state.fitted = checkpoint.state.fitted
            if not self._is_measured(checkpoint.state):
                row = {"step": best.step} | evaluate()
                if self._world.is_main:
                    self._folder.add_metrics(encode_row(row))

    def save(self) -> Path:
        """Start writing the checkpoint, and return where it will be. Leaving the `with` block waits for it."""
        self.wait()
        state, world = self.state, self._world
        self._spare_better_export(state.best)
        target = self._folder.path / f"step_{state.step}"
        partial, shards = name_partial(target), None
        tensors = self._tensors.collect(state)
        with world.together(), self._discard_on_failure(target):
            if world.is_main:
                require_space(self._folder.path, self._num_bytes, "a checkpoint")
                (begin_folder(target) / disk.TENSORS).mkdir(parents=True)
                (partial / disk.METRICS).write_bytes(self._folder.metrics)
                (partial / disk.STATE).write_text(json.dumps(state.to_json(), indent=1))
                if world.key:
                    world.key.store((partial / disk.STATE).parent)
                if self._constants:
                    save_tensors(self._constants, partial / disk.CONSTANTS, world.key)
        in_background = self._can_save_in_background(tensors)
        with self._discard_on_failure(target):  # both ways raise on all ranks
            if self._folder.is_shared:
                shards = disk.write_shards(tensors, partial / disk.TENSORS, self._group, in_background, world.key)
            else:
                disk.write_gathered(tensors, partial / disk.TENSORS, world)
                disk.mark_checkpoint(self._folder.path, state.step, 0, world)
        weights = None if self._options.save_state_only else self._exporter.full_state_dict()
        best_step = state.best.step if self._options.keep_best else None
        self._pending = self._writer.submit(self._finish, shards, weights, target, best_step)
        if not in_background:
            self.wait()
        self._last_save, self._has_unsaved_steps, self._saved = time.monotonic(), False, target
        return target

    def wait(self) -> None:
        """Return once the last checkpoint is published, or raise on every rank why it was not."""
        pending, self._pending = self._pending, None
        if pending is not None:
            with self._world.together():
                pending.result()

    def _can_save_in_background(self, tensors: dict[str, Tensor]) -> bool:
        if self._options.async_save != "auto":
            return self._options.async_save == "on"
        copy_bytes = sum(local_part(tensor).nbytes for tensor in tensors.values()) * self._world.local_size
        return all(self._world.gather(2 * (copy_bytes + self._export_bytes) < measure_free_host_bytes()))

    def _finish(
        self, shards: Future[Any] | None, weights: dict[str, Tensor] | None, target: Path, best_step: int | None
    ) -> None:
        """On the writer's thread: wait for the shards, add the loadable model, publish, and prune."""
        partial, adapter = name_partial(target), self._exporter.adapter
        with self._discard_on_failure(target):
            if shards is not None:
                shards.result()
            if self._world.is_main:
                if weights is not None:
                    self._exporter.write(weights, partial)
                if adapter and adapter.start:
                    save_tensors(adapter.start, partial / disk.LORA_START, self._world.key)
                publish(target, self._folder.run_config["run_id"])
                prune_checkpoints(self._folder, self._options.save_total_limit, best_step)

    @contextlib.contextmanager
    def _discard_on_failure(self, target: Path) -> Iterator[None]:
        try:
            with explain_write_failure(target):
                yield
        except BaseException:
            if self._world.is_main:
                shutil.rmtree(name_partial(target), ignore_errors=True)  # gives a full disk its space back
            raise
