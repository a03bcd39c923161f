"""Take a run through its steps, and report each from rank 0: the bar, metrics.jsonl, progress.json and trackers."""

import collections
import contextlib
import math
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import TracebackType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from tqdm import tqdm

from shardtune.data.batching.dealing import Packing, Step
from shardtune.data.batching.packing import Batch
from shardtune.data.batching.plan import DataFailed, StepPlan
from shardtune.data.load import repeat_overlaps
from shardtune.errors import Stopped, UserError, summarise
from shardtune.model.gradients import note_call
from shardtune.model.kernels.matmul import measure_flops_per_second
from shardtune.model.objective import Objective
from shardtune.options.training import WARM_UP_STEPS, TrainingOptions
from shardtune.run.checkpoints.state import RunState
from shardtune.run.curves import describe_changes, draw_curves, pick_headline
from shardtune.run.evaluation import EarlyStopping
from shardtune.run.export.card import write_cards
from shardtune.run.folder import OutputFolder
from shardtune.run.log_files import encode_row
from shardtune.run.profiling import measure_peak_bytes, record_snapshot, record_trace, summarise_timing
from shardtune.run.signals import defer_signals
from shardtune.run.source_losses import SourceLosses
from shardtune.run.trackers import Tracker
from shardtune.world import announce

_ETA_WINDOW_STEPS = 50
_FAILED = "evaluation_failed"  # in a step's line. While that is the last, a resumed run begins with the evaluation.
_SECONDS_BETWEEN_CURVES = 300
_SECONDS_BETWEEN_REPORTS = 1  # the device idles while a network disk replaces progress.json


class RunLog(contextlib.AbstractContextManager["RunLog"]):
    """Every rank must create it, and make every call.

    Within its `with` block, a signal only sets `stop_signal`. Leaving it records how the run ended, and gives the
    exports their model cards.
    """

    def __init__(
        self,
        init_wandb: Callable[..., Any],
        model: Objective,
        plan: StepPlan,
        state: RunState,
        options: TrainingOptions,
        folder: OutputFolder,
        generations: Any = None,
    ) -> None:
        """`init_wandb(options, state, folder, mode)` returns a wandb run. Each evaluation writes `generations`."""
        if not folder.has_begun:
            raise UserError("Create Checkpoints before RunLog: they load the run's state, and take over its folder.")
        if options.eval_generations and generations is None:
            raise UserError("--eval_generations would write nothing. Give RunLog the Generations, as sft.py does.")
        self._model, self._plan, self._state, self._generations = model, plan, state, generations
        self._init_wandb, self._options, self._folder, self._world = init_wandb, options, folder, model.world
        self._source_losses = SourceLosses(plan.rows.source_names, model.world)
        self._shown = "reward" if plan.generates else "loss"  # in the terminal
        self._timed: list[dict[str, float]] = []
        self._times = collections.deque([time.monotonic()], maxlen=_ETA_WINDOW_STEPS + 1)
        self._last_curves = self._started = time.monotonic()
        self._progress: dict[str, float] = {}
        self._last_report = -math.inf
        self._seconds, self._is_evaluating = 0.0, False  # of the step that is running
        is_over = state.step >= plan.num_steps or state.best.stop_reason
        is_stale = bool(is_over and state.best.step and not state.is_measured)
        self._owes_evaluation = self._world.broadcast(_FAILED.encode() in folder.metrics[:-1].rpartition(b"\n")[2])
        self.should_evaluate_first = is_stale or self._owes_evaluation or (options.eval_on_start and state.step == 0)

    def __enter__(self) -> "RunLog":
        announce(self._plan.describe())
        with contextlib.ExitStack() as stack:
            self._signals = stack.enter_context(defer_signals())
            tracker = Tracker(self._init_wandb, self._options, self._state, self._folder, self._world)
            self.tracker = stack.enter_context(tracker)
            stack.push(self._finish)
            self._stack = stack.pop_all()
        self._folder.report(status="running", step=self._state.step, num_steps=self._plan.num_steps, eta_seconds=None)
        self._bar = tqdm(
            total=self._plan.num_steps,
            initial=self._state.step,
            disable=not self._world.is_main,
            dynamic_ncols=True,
            mininterval=0.1 if sys.stderr.isatty() else 30,  # spares a log file
            maxinterval=math.inf,
            miniters=1,
            postfix="evaluating first" if self.should_evaluate_first else None,  # which may take minutes
            bar_format="{percentage:3.0f}%|{bar}| step {n_fmt}/{total_fmt} [{elapsed}{postfix}]",
        )
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._stack.__exit__(kind, error, traceback)

    @property
    def stop_signal(self) -> int:
        """The number of the latest signal that this rank has had, or 0."""
        return self._signals.received

    def take_steps(self, packing: Packing) -> Iterator[Any]:
        """Yield the plan's steps from where the run stands, until the last or an early stop, and advance its state."""
        state = self._state
        if state.has_ended:
            raise UserError("checkpoints.full_state_dict ends training, so call it after the loop.")
        if self._options.dry_run:
            return
        if self.should_evaluate_first:
            raise UserError("This run must evaluate before its first step. Call log.write_evaluation, as sft.py does.")
        if state.best.stop_reason:
            return
        with contextlib.closing(self._plan.steps(state.step, state.stream, packing, self._world)) as steps:
            for step in steps:
                with self._profile(step.number):
                    state.step, state.stream, self._started = step.number, step.stream_state, time.monotonic()
                    self._used_scale = state.loss_scale.value
                    _seed_generators(step.seed, self._world.device)  # the same dropout after any resume
                    yield step
                note_call(step, "the step's end")
                state.is_reporting = False
                if step.is_last or state.best.stop_reason:
                    break
        self._plan.report_stream()

    def add_losses(self, batch: Batch, losses: Tensor, samples: Sequence[int] | None = None) -> None:
        """Give each label's loss, before `batch.weights`, so that `write` can log the mean of each source of the data.

        For a loss of whole rows, `samples` holds an index into `batch.samples` for each of `losses`.
        """
        self._source_losses.add(batch, losses, samples)

    def should_evaluate(self, step: Step) -> bool:
        """Follow --eval_strategy, once the step's update is done. The last step counts as an epoch's end."""
        if step.number != self._state.step:
            raise UserError("The run's state has not moved on to this step. Take the steps from log.take_steps.")
        note_call(step, "log.should_evaluate")
        self._state.is_reporting = True
        self._seconds, strategy = time.monotonic() - self._started, self._options.eval_strategy
        is_due = step.finished_epoch if strategy == "epoch" else step.number % self._state.choices["eval_steps"] == 0
        self._is_evaluating = strategy != "no" and bool(is_due or step.is_last)
        return self._is_evaluating

    def evaluate(self, step: Step, metrics: dict[str, Any], evaluate: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Return `evaluate()`. If a reward fails in it, the step is still saved, so its `metrics` are logged first."""
        try:
            return evaluate()
        except DataFailed:
            self._write_row(metrics | self._source_losses.take_means() | self._measure(step) | {_FAILED: 1})
            raise

    def write(self, step: Step, metrics: dict[str, Any]) -> None:
        """Log a step, by --logging_steps, with its size and speed. Values may be numbers, tensors or text."""
        note_call(step, "log.write")
        if self._is_evaluating and self._state.best.metric not in (None, *metrics):
            raise UserError(f"An evaluation is due, but the step's metrics lack {self._state.best.metric}. Add it.")
        measured = self._source_losses.take_means() | self._measure(step)
        is_evaluated = any(name.startswith("eval_") for name in metrics)
        if step.number % self._options.logging_steps == 0 or is_evaluated or step.is_last:
            self._write_row(metrics | measured)
        self._show_progress(step.number, self._shown, metrics.get(self._shown, math.nan))

    def write_evaluation(self, metrics: dict[str, Any]) -> None:
        """Log an evaluation of the model as it stands, before or after the loop."""
        self._write_row(metrics)
        if self._owes_evaluation and self._state.best.metric in metrics:
            EarlyStopping.from_options(self._state.best, self._options).update(metrics, self._state.step)
        self._owes_evaluation = False
        self.should_evaluate_first, self._times[0] = False, time.monotonic()

    def _measure(self, step: Step) -> dict[str, float]:
        """Return a step's size and speed, over all ranks."""
        rate = measure_flops_per_second(self._world.device, self._model.dtype)
        flops = self._model.footprint.count_flops(step.num_computed_tokens, step.num_labels)
        metrics = {
            "tokens": step.num_tokens,
            "computed_tokens": step.num_computed_tokens,
            "step_seconds": self._seconds,
            "tokens_per_second": step.num_tokens / self._seconds,
            "utilisation": flops / self._seconds / self._world.size / rate,
        }
        if self._state.loss_scale.is_dynamic:
            metrics["loss_scale"] = self._used_scale
        if self._options.timed_steps:
            self._timed.append(metrics)
        return metrics

    def _write_row(self, metrics: dict[str, Any]) -> None:
        step = self._state.step
        if self._generations and self._state.best.metric in metrics:
            self._generations.write(step, self.tracker)
        row = {"step": step, **{name: _to_python(value) for name, value in metrics.items()}}
        row["peak_memory_bytes"] = measure_peak_bytes(self._world)
        if self._world.is_main:
            self._folder.add_metrics(encode_row(row))
        if headline := [f"{name} {value:.4f}" for name, value in pick_headline(row).items()]:
            if self._shown in row and not any("_loss " in part for part in headline):  # as for a decoded draft
                headline.insert(0, f"{self._shown} {row[self._shown]:.4f}")
            announce(f"step {step}: {', '.join(headline)}")
        self.tracker.log(row)

    def _show_progress(self, step: int, name: str, value: float) -> None:
        """Move the bar and progress.json on."""
        if not self._world.is_main:
            return
        self._times.append(time.monotonic())  # so the pace includes evaluating and saving
        eta_seconds = (self._plan.num_steps - step) * (self._times[-1] - self._times[0]) / (len(self._times) - 1)
        self._progress = {"step": step, "eta_seconds": round(eta_seconds, 1)}
        if self._times[-1] - self._last_report > _SECONDS_BETWEEN_REPORTS:
            self._report_progress()
        self._bar.set_postfix_str(f"{tqdm.format_interval(eta_seconds)} left, {name} {value:.4f}", refresh=False)
        with contextlib.suppress(OSError):  # the output may go to a file on a full disk
            self._bar.update()
        if time.monotonic() - self._last_curves > _SECONDS_BETWEEN_CURVES:
            self._draw()

    def _report_progress(self) -> None:
        self._folder.report(**self._progress, peak_memory_bytes=measure_peak_bytes(self._world))
        self._last_report = time.monotonic()

    def _profile(self, step: int) -> contextlib.ExitStack[Any]:
        """Record, on rank 0, all that the loop does with a step that the options name."""
        stack = contextlib.ExitStack()
        if self._world.is_main and step == self._options.profile_step:
            stack.enter_context(record_trace(self._folder.path, self._world))
        if self._world.is_main and step == self._options.memory_snapshot_step:
            stack.enter_context(record_snapshot(self._folder.path))
        return stack

    def _finish(self, _: Any, error: BaseException | None, __: TracebackType | None) -> None:
        with contextlib.suppress(OSError):
            self._bar.close()
        self._report_progress()
        if isinstance(error, Stopped):
            self._folder.report(status="stopped", eta_seconds=None)
        elif error is None:
            self._report_result()
        if error is None or isinstance(error, Stopped):
            self._draw()

    def _report_result(self) -> None:
        options, folder, step, best = self._options, self._folder, self._state.step, self._state.best
        with self._world.together():
            missing = [path for path in folder.exports if path not in folder.list_results()]
            if missing and self._world.is_main and not options.timed_steps:
                raise UserError(f"The script has not written {missing[0]}. Export as sft.py does, and use --resume.")
        is_best_earlier = options.keep_best and best.step not in (None, step)
        if is_best_earlier and not self._state.has_ended and not options.timed_steps:
            raise UserError("The export is not the best step. Take it from checkpoints.full_state_dict, and --resume.")
        status = "dry_run" if options.dry_run else "finished"
        folder.report(status=status, step=step, eta_seconds=0, best_step=best.step, stop_reason=best.stop_reason)
        if best.stop_reason:
            announce(f"Stopped early after step {step}: {best.stop_reason}.")
        if self._timed:
            announce(summarise_timing(self._timed[WARM_UP_STEPS:], measure_peak_bytes(self._world)))
        elif changes := describe_changes(bytes(folder.metrics), best.step if options.keep_best else None):
            announce(changes)
        if merged := pick_headline(folder.progress.get("merged", {})):
            announce(f"Merged: {', '.join(f'{name} {value:.4f}' for name, value in merged.items())}")
        repeat_overlaps(self._plan.rows, folder.data)
        write_cards(options, folder)

    def _draw(self) -> None:
        if self._folder.metrics:  # on rank 0
            self._folder.add_metrics(b"")
            try:
                with warnings.catch_warnings(action="ignore"):  # of a name's letters that the font lacks
                    self._folder.write_log("curves.png", draw_curves(bytes(self._folder.metrics)))
            except Exception as error:
                announce(f"curves.png cannot be drawn ({summarise(error)}). metrics.jsonl has every step.")
        self._last_curves = time.monotonic()


def _seed_generators(seed: int, device: torch.device) -> None:
    """`torch.manual_seed` would record a stack trace for each kind of device that is not in use."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed_all(seed)


def _to_python(value: Any) -> Any:
    value = value.full_tensor() if isinstance(value, DTensor) else value  # such as a sharded weight's norm
    return value.tolist() if isinstance(value, Tensor | np.ndarray | np.generic) else value
