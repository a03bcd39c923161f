"""Measure a run: its peak memory, its timed steps, and one step's trace or memory snapshot."""

import contextlib
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from shardtune.run.published import explain_write_failure
from shardtune.world import World, announce


def measure_peak_bytes(world: World) -> int:
    if world.device.type == "cuda":
        return torch.cuda.max_memory_allocated(world.device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def summarise_timing(rows: list[dict[str, float]], peak_bytes: int) -> str:
    seconds = sum(row["step_seconds"] for row in rows)
    utilisation = sum(row["utilisation"] * row["step_seconds"] for row in rows) / seconds
    num_tokens = sum(row["tokens"] for row in rows)
    return (
        f"{len(rows)} steps: {seconds / len(rows):.3f} s a step, {num_tokens / seconds:,.0f} "
        f"tokens/s, utilisation {utilisation:.0%}, peak memory {peak_bytes / 2**30:.2f} GiB."
    )


@contextlib.contextmanager
def record_trace(folder: Path, world: World) -> Iterator[None]:
    with torch.profiler.profile(acc_events=True) as profiler:
        yield
    with explain_write_failure(path := folder / "trace.json"):
        profiler.export_chrome_trace(str(path))
    order = "self_device_time_total" if world.device.type == "cuda" else "self_cpu_time_total"
    announce(profiler.key_averages().table(sort_by=order, row_limit=15, max_name_column_width=48))
    announce(f"Wrote {path}, which Perfetto or chrome://tracing opens.")


@contextlib.contextmanager
def record_snapshot(folder: Path) -> Iterator[None]:
    torch.cuda.memory._record_memory_history(max_entries=200_000)
    yield
    with explain_write_failure(path := folder / "memory_snapshot.pickle"):
        torch.cuda.memory._dump_snapshot(str(path))
    torch.cuda.memory._record_memory_history(enabled=None)
    announce(f"Wrote {path}, which PyTorch's memory_viz opens.")
