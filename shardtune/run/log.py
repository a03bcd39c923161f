"""Report each step from rank 0: the bar, metrics.jsonl, progress.json and curves.png.

Look inside a step: a profiler trace, and a snapshot of CUDA's allocator.
"""

import collections
import contextlib
import io
import json
import math
import resource
import sys
import time
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import TracebackType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from tqdm import tqdm

from shardtune.data.batching.dealing import Step
from shardtune.data.batching.rank_groups import S
from shardtune.errors import Stopped, escape_controls, summarise
from shardtune.model.footprint import Footprint
from shardtune.model.kernels.matmul import measure_flops_per_second
from shardtune.options.training import WARM_UP_STEPS, TrainingOptions
from shardtune.run.checkpoints.state import RunState
from shardtune.run.evaluation import has_suffix
from shardtune.run.folder import OutputFolder
from shardtune.run.published import explain_write_failure
from shardtune.world import World, announce


def profile_steps(
    steps: Iterable[S], trace_step: int | None, snapshot_step: int | None, folder: Path, world: World
) -> Iterator[S]:
    """Pass the steps on, and record on rank 0 all that the loop does with the two that are named."""
    for step in steps:
        with contextlib.ExitStack() as stack:
            if world.is_main and step.number == trace_step:
                stack.enter_context(_trace(folder, world))
            if world.is_main and step.number == snapshot_step:
                stack.enter_context(_snapshot(folder, world))
            with contextlib.suppress(GeneratorExit):  # the loop may end within the step that is being recorded
                yield step
                continue
        return


@contextlib.contextmanager
def _trace(folder: Path, world: World) -> Iterator[None]:
    with torch.profiler.profile(acc_events=True) as profiler:
        yield
    with explain_write_failure(path := folder / "trace.json"):
        profiler.export_chrome_trace(str(path))
    order = "self_device_time_total" if world.device.type == "cuda" else "self_cpu_time_total"
    announce(profiler.key_averages().table(sort_by=order, row_limit=15, max_name_column_width=48))
    announce(f"Wrote {path}, which Perfetto or chrome://tracing opens.")


@contextlib.contextmanager
def _snapshot(folder: Path, world: World) -> Iterator[None]:
    torch.cuda.memory._record_memory_history(max_entries=200_000)
    yield
    with explain_write_failure(path := folder / "memory_snapshot.pickle"):
        torch.cuda.memory._dump_snapshot(str(path))
    torch.cuda.memory._record_memory_history(enabled=None)
    announce(f"Wrote {path}, which PyTorch's memory_viz opens.")


_ETA_WINDOW_STEPS = 50
_SECONDS_BETWEEN_CURVES = 300


def measure_peak_bytes(world: World) -> int:
    if world.device.type == "cuda":
        return torch.cuda.max_memory_allocated(world.device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class RunLog(contextlib.AbstractContextManager["RunLog"]):
    """Every rank must create it and call `write`. Leaving the `with` block records how the run ended."""

    def __init__(
        self,
        state: RunState,
        num_steps: int,
        footprint: Footprint,
        options: TrainingOptions,
        folder: OutputFolder,
        world: World,
    ) -> None:
        self._state, self._num_steps, self._footprint = state, num_steps, footprint
        self._folder, self._world = folder, world
        self._dtype, self._is_dry_run = options.compute_dtype(world.device), options.dry_run
        self._keeps_best = options.keep_best
        self._timed = list[dict[str, float]]() if options.timed_steps else None
        self._times = collections.deque([time.monotonic()], maxlen=_ETA_WINDOW_STEPS + 1)
        self._last_curves = time.monotonic()
        folder.report(status="running", step=state.step, num_steps=num_steps, eta_seconds=None)
        self._bar = tqdm(
            total=num_steps,
            initial=state.step,
            disable=not world.is_main,
            dynamic_ncols=True,
            mininterval=0.1 if sys.stderr.isatty() else 30,  # spares a log file
            maxinterval=math.inf,
            miniters=1,
            postfix="evaluating first" if options.eval_on_start and not state.step else None,  # which may take minutes
            bar_format="{percentage:3.0f}%|{bar}| step {n_fmt}/{total_fmt} [{elapsed}{postfix}]",
        )

    def __exit__(self, _: Any, error: BaseException | None, __: TracebackType | None) -> None:
        with contextlib.suppress(OSError):
            self._bar.close()
        step, best = self._state.step, self._state.best
        if isinstance(error, Stopped):
            self._folder.report(status="stopped", eta_seconds=None)
        elif error is None:
            status = "dry_run" if self._is_dry_run else "finished"
            self._folder.report(
                status=status, step=step, eta_seconds=0, best_step=best.step, stop_reason=best.stop_reason
            )
            if best.stop_reason:
                announce(f"Stopped early after step {step}: {best.stop_reason}.")
            if self._timed:
                announce(_summarise_timing(self._timed[WARM_UP_STEPS:], measure_peak_bytes(self._world)))
            elif changes := describe_changes(bytes(self._folder.metrics), best.step if self._keeps_best else None):
                announce(changes)
            if merged := _pick_headline(self._folder.progress.get("merged", {})):
                announce(f"Merged: {', '.join(f'{name} {value:.4f}' for name, value in merged.items())}")
        if error is None or isinstance(error, Stopped):
            self._draw()

    def measure(self, step: Step, seconds: float) -> dict[str, float]:
        """Return a step's size and speed, over all ranks."""
        rate = measure_flops_per_second(self._world.device, self._dtype)
        flops = self._footprint.count_flops(step.num_computed_tokens, step.num_labels)
        metrics = {
            "tokens": step.num_tokens,
            "computed_tokens": step.num_computed_tokens,
            "step_seconds": seconds,
            "tokens_per_second": step.num_tokens / seconds,
            "utilisation": flops / seconds / self._world.size / rate,
        }
        if self._timed is not None:
            self._timed.append(metrics)
        return metrics

    def write(self, step: int, metrics: dict[str, Any]) -> dict[str, Any]:
        """Add a line to metrics.jsonl, and return it for a tracker. Values may be numbers, tensors or text."""
        row = {"step": step, **{name: _to_python(value) for name, value in metrics.items()}}
        row["peak_memory_bytes"] = measure_peak_bytes(self._world)
        if self._world.is_main:
            finite = json.loads(json.dumps(row, default=str), parse_constant=lambda _: None)  # JSON has no NaN
            self._folder.add_metrics(json.dumps(finite).encode() + b"\n")
        if headline := [f"{name} {value:.4f}" for name, value in _pick_headline(row).items()]:
            if "loss" in row and not any("_loss " in part for part in headline):  # a draft that is only decoded
                headline.insert(0, f"loss {row['loss']:.4f}")
            announce(f"step {step}: {', '.join(headline)}")
        if step == 0:
            self._times[0] = time.monotonic()
        return row

    def show_progress(self, step: int, loss: float) -> None:
        """Move the bar and progress.json on, after each step."""
        if not self._world.is_main:
            return
        self._times.append(time.monotonic())  # so the pace includes evaluating and saving
        eta_seconds = (self._num_steps - step) * (self._times[-1] - self._times[0]) / (len(self._times) - 1)
        self._folder.report(
            step=step, eta_seconds=round(eta_seconds, 1), peak_memory_bytes=measure_peak_bytes(self._world)
        )
        self._bar.set_postfix_str(f"{tqdm.format_interval(eta_seconds)} left, loss {loss:.4f}", refresh=False)
        with contextlib.suppress(OSError):  # the output may go to a file on a full disk
            self._bar.update()
        if time.monotonic() - self._last_curves > _SECONDS_BETWEEN_CURVES:
            self._draw()

    def _draw(self) -> None:
        if self._folder.metrics:  # on rank 0
            self._folder.add_metrics(b"")
            try:
                with warnings.catch_warnings(action="ignore"):  # of a name's letters that the font lacks
                    self._folder.write_log("curves.png", draw_curves(bytes(self._folder.metrics)))
            except Exception as error:
                announce(f"curves.png cannot be drawn ({summarise(error)}). metrics.jsonl has every step.")
        self._last_curves = time.monotonic()


def _pick_headline(row: dict[str, Any]) -> dict[str, float]:
    """Return the evaluation's metrics that are worth a place in the terminal."""
    return {
        name: value
        for name, value in row.items()
        if name.startswith("eval_")
        and isinstance(value, float)
        and not name.endswith("_chance_accuracy")
        and has_suffix(name, "loss", "accuracy", "acceptance_length")
    }


def describe_changes(metrics_jsonl: bytes, exported_step: int | None = None) -> str:
    """Say how each headline metric moved from its first evaluation to its last, those before a resume included."""
    series = collections.defaultdict[str, dict[int, float]](dict)
    for row in (json.loads(line) for line in metrics_jsonl.splitlines() if b'"eval_' in line):
        for name, value in _pick_headline(row).items():
            series[name][row["step"]] = value
    lines = []
    for name, values in series.items():
        first, last = min(values), max(values)
        if first < last:
            change = values[last] - values[first]
            verdict = "the same" if not change else "better" if (change < 0) == has_suffix(name, "loss") else "worse"
            line = f"{values[first]:.4f} at step {first} -> {values[last]:.4f} at step {last}, {verdict}"
            if exported_step in values and exported_step != last:
                line += f"; {values[exported_step]:.4f} at step {exported_step}, which is exported"
            lines.append(f"  {name:<{max(map(len, series))}}  {line}")
    if not lines and any(0 not in values for values in series.values()):
        return "One evaluation cannot show a change. --eval_on_start adds one before training."
    return "\n".join(["From the first evaluation to the last:", *lines]) if lines else ""


def _to_python(value: Any) -> Any:
    value = value.full_tensor() if isinstance(value, DTensor) else value  # such as a sharded weight's norm
    return value.tolist() if isinstance(value, Tensor | np.ndarray | np.generic) else value


def _summarise_timing(rows: list[dict[str, float]], peak_bytes: int) -> str:
    seconds = sum(row["step_seconds"] for row in rows)
    utilisation = sum(row["utilisation"] * row["step_seconds"] for row in rows) / seconds
    num_tokens = sum(row["tokens"] for row in rows)
    return (
        f"{len(rows)} steps: {seconds / len(rows):.3f} s a step, {num_tokens / seconds:,.0f} "
        f"tokens/s, utilisation {utilisation:.0%}, peak memory {peak_bytes / 2**30:.2f} GiB."
    )


def draw_curves(metrics_jsonl: bytes) -> bytes:
    from matplotlib.figure import Figure  # slow to import, and only rank 0 needs it
    from matplotlib.ticker import MaxNLocator

    logged = (json.loads(line).items() for line in metrics_jsonl.splitlines())
    rows = [{name: value for name, value in row if isinstance(value, int | float)} for row in logged]
    names = list(dict.fromkeys(name for row in rows for name in row))
    panels = {
        "loss": sorted((name for name in names if has_suffix(name, "loss") and name != "balancing_loss"), key=len),
        "accuracy": sorted((name for name in names if has_suffix(name, "accuracy")), key=len),  # so the colours agree
        "acceptance": [name for name in names if has_suffix(name, "acceptance", "acceptance_length")],
        "learning rate": ["learning_rate"],
        "gradient norm": ["total_grad_norm"],
    }
    panels = {title: series for title, series in panels.items() if series}
    figure = Figure(figsize=(4.2 * len(panels), 3.4), layout="constrained")
    for axes, (title, series) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        for name in series:
            steps = [row["step"] for row in rows if name in row]
            values = [row[name] for row in rows if name in row]
            is_dotted = name.startswith("eval_") or len(steps) == 1
            axes.plot(steps, values, label=name, linewidth=1.2, marker="o" if is_dotted else "", markersize=3)
        axes.set(title=title, xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator(nbins=6, integer=True))
        axes.grid(alpha=0.3)
        if len(series) > 1:
            legend = axes.legend(axes.lines, list(map(escape_controls, series)), fontsize="small")
            legend.set_in_layout(False)  # a long name would squeeze the panel away
            for text in legend.get_texts():
                text.set(parse_math=False, usetex=False)  # a file's name may hold dollar signs
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110)
    return image.getvalue()
