"""Save checkpoints: in the background where memory allows, published atomically, pruned only after success."""

import contextlib
import functools
import json
import shutil
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from types import TracebackType
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import save, save_file
from torch import Tensor

from shardtune.batching.plan import StepPlan
from shardtune.checkpoints import disk
from shardtune.checkpoints.disk import Checkpoint
from shardtune.checkpoints.marks import mark_checkpoint
from shardtune.checkpoints.optimizers import TrainingTensors
from shardtune.checkpoints.space import count_state_bytes, require_room
from shardtune.checkpoints.state import RunState
from shardtune.checkpoints.verify import is_resumable
from shardtune.data.agreement import DataFailed
from shardtune.errors import Stopped, UserError
from shardtune.evaluation import Best
from shardtune.files.atomic import begin_folder, name_partial
from shardtune.memory.plan import measure_free_host_bytes
from shardtune.optim.loss_scale import Diverged
from shardtune.options import TrainingOptions
from shardtune.output.disk import explain_write_failure, require_space
from shardtune.output.export import Exporter
from shardtune.output.folder import OutputFolder
from shardtune.output.published import publish, remove_folder, set_aside
from shardtune.sharding.fsdp import local_part
from shardtune.world import World

_SECONDS_BETWEEN_SAVES = 30 * 60


class Checkpoints(contextlib.AbstractContextManager["Checkpoints"]):
    """Writes step_N/. Every rank must create it, and make every call.

    If the data fails between two steps, leaving the `with` block saves the steps since the last checkpoint.
    """

    def __init__(
        self,
        exporter: Exporter,
        optimizers: Sequence[torch.optim.Optimizer],
        schedulers: Sequence[Any],
        options: TrainingOptions,
        folder: OutputFolder,
        world: World,
    ) -> None:
        exporter.require_trained_weights()
        exporter.shipped.match_dither(was_dithered=False)
        self._exporter, self._options, self._folder, self._world = exporter, options, folder, world
        self._tensors = TrainingTensors(exporter.model, optimizers, schedulers, world)
        self._writer = ThreadPoolExecutor(max_workers=1)
        self._pending: Future[None] | None = None
        self._unsaved: RunState | None = None
        self._saved: Path | None = None
        self._earlier_best: Best | None = None  # of the checkpoint that was loaded
        self._last_save, self._has_tried_state = time.monotonic(), False
        self._export_bytes = 0 if options.save_state_only else exporter.num_bytes
        self._num_bytes = count_state_bytes(exporter, optimizers, options.adam_bytes, world.size) + self._export_bytes

    def require_room(self, plan: StepPlan, state: RunState) -> None:
        """Refuse a disk that is too small for the checkpoints that are kept, or for the exports."""
        if self._options.warmup_ratio is None:  # so that a longer run does not warm up again
            state.options["warmup_steps"] = self._options.count_warmup_steps(plan.num_steps)
        with self._world.together():
            if self._world.is_main and not self._options.timed_steps:
                require_room(
                    self._num_bytes, self._exporter, plan, state.step, self._options, self._folder, self._world
                )

    @functools.cached_property
    def _group(self) -> Any:
        """The background writer's own process group, since the main thread goes on using the others."""
        return dist.new_group(backend="gloo", timeout=timedelta(days=1))

    def __exit__(self, _: Any, error: BaseException | None, __: TracebackType | None) -> None:
        if isinstance(error, DataFailed) and self._unsaved:
            self.save(self._unsaved)
        if error is None or isinstance(error, Diverged | Stopped | DataFailed):  # only then are all ranks surely here
            self.wait()
        self._writer.shutdown(wait=False)
        if isinstance(error, DataFailed) and self._saved:
            raise UserError(f"{error} Saved {self._saved}, which --resume continues on the data as it was.") from None

    def load(self, checkpoint: Checkpoint) -> None:
        """Restore the weights, the optimizers and the schedulers."""
        self._tensors.load(checkpoint)
        self._exporter.shipped.match_dither(checkpoint.state.is_dithered)
        self._earlier_best = checkpoint.state.best if self._options.keep_best else None

    def _spare_better_export(self, best: Best) -> None:
        """A resumed run that lacks its best step's checkpoint seeks the best anew. Then final/ is the only copy."""
        earlier, self._earlier_best, final = self._earlier_best, None, self._folder.final
        if earlier is None or earlier.cost is None or earlier.metric != best.metric:
            return
        with self._world.together(), explain_write_failure(final):
            if self._world.is_main and (best.cost is None or best.cost > earlier.cost) and self._folder.is_own(final):
                self._world.say(f"{final} may be better than what follows, so it is now {set_aside(final, 'earlier')}.")

    def finish(self) -> None:
        """Wait for the last checkpoint, then free the optimizers' state and drop a merged/ that would be stale."""
        self.wait()
        with self._world.together(), explain_write_failure(self._folder.path):
            if self._world.is_main:
                self._folder.remove_stale_merged()
        for optimizer in self._tensors.optimizers:
            optimizer.state.clear()

    def load_best(self, state: RunState) -> None:
        """Put the weights of the best step back in the model."""
        self._spare_better_export(state.best)
        if (best := state.best).step is None or best.cost is None:
            return
        self._world.say(f"Exporting step {best.step}, whose {best.metric} of {best.sign * best.cost:.4f} is the best.")
        if best.step != state.step:
            checkpoint = disk.locate_if_intact([self._folder.path / f"step_{best.step}"], self._world)
            if checkpoint is None:
                raise UserError(
                    f"The best checkpoint, step_{best.step}, is gone or damaged. Use --resume to export the last step."
                )
            self._tensors.load_weights(checkpoint)
            self._exporter.shipped.match_dither(checkpoint.state.is_dithered)
            state.fitted = checkpoint.state.fitted

    def is_due(self, state: RunState, is_last: bool) -> bool:
        """Return whether this rank wants a checkpoint now. Ranks' clocks differ, so they must still agree on it."""
        self._unsaved = state
        if not self._has_tried_state:  # state that cannot be saved must fail now, not at the first checkpoint
            self._has_tried_state = bool(self._tensors.collect())
        if self._pending is not None and self._pending.done() and self._pending.exception():
            return True  # so that `save` reports the failed write at once
        every = self._options.save_steps
        if self._options.keep_best and state.best.step == state.step:
            return True
        if self._options.save_strategy == "epoch":
            return is_last or state.ends_epoch
        if every is None:
            return is_last or time.monotonic() - self._last_save > _SECONDS_BETWEEN_SAVES
        return every > 0 and (is_last or state.step % every == 0)

    def save(self, state: RunState) -> Path:
        """Start writing the checkpoint, and return where it will be. Leaving the `with` block waits for it."""
        self.wait()
        self._spare_better_export(state.best)
        world, target = self._world, self._folder.path / f"step_{state.step}"
        partial, shards = name_partial(target), None
        tensors, state.optimizers, state.schedulers = self._tensors.collect()
        state.is_dithered = self._exporter.shipped.is_dithered
        with world.together(), self._discard_on_failure(target):
            if world.is_main:
                require_space(self._folder.path, self._num_bytes, "a checkpoint")
                (begin_folder(target) / disk.TENSORS).mkdir(parents=True)
                (partial / disk.METRICS).write_bytes(self._folder.metrics)
                (partial / disk.STATE).write_text(json.dumps(state.to_json(), indent=1))
                if constants := self._exporter.name_constants():
                    (partial / disk.CONSTANTS).write_bytes(save(constants))
        in_background = self._can_save_in_background(tensors)
        with self._discard_on_failure(target):  # both ways raise on all ranks
            if self._folder.is_shared:
                shards = disk.write_shards(tensors, partial / disk.TENSORS, self._group, in_background)
            else:
                disk.write_gathered(tensors, partial / disk.TENSORS, world)
                mark_checkpoint(self._folder.path, state.step, 0, world)
        weights = None if self._options.save_state_only else self._exporter.full_state_dict()
        best_step = state.best.step if self._options.keep_best else None
        self._pending = self._writer.submit(self._finish, shards, weights, target, best_step)
        if not in_background:
            self.wait()
        self._last_save, self._unsaved, self._saved = time.monotonic(), None, target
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
                    save_file(adapter.start, partial / disk.LORA_START)
                publish(target, self._folder.run_config["run_id"])
                self._prune(best_step)

    @contextlib.contextmanager
    def _discard_on_failure(self, target: Path) -> Iterator[None]:
        try:
            with explain_write_failure(target):
                yield
        except BaseException:
            if self._world.is_main:
                shutil.rmtree(name_partial(target), ignore_errors=True)  # gives a full disk its space back
            raise

    def _prune(self, best_step: int | None) -> None:
        num_kept = 0
        for step, path in disk.list_checkpoints(self._folder.path).items():
            if step != best_step and self._folder.may_remove(path):
                if num_kept < self._options.save_total_limit and is_resumable(path):
                    num_kept += 1
                else:
                    remove_folder(path)
