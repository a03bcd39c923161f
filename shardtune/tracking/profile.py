"""Look inside a step: a profiler trace, and a snapshot of CUDA's allocator."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from shardtune.batching.rank_groups import S
from shardtune.output.disk import explain_write_failure
from shardtune.world import World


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
    world.say(profiler.key_averages().table(sort_by=order, row_limit=15, max_name_column_width=48))
    world.say(f"Wrote {path}, which Perfetto or chrome://tracing opens.")


@contextlib.contextmanager
def _snapshot(folder: Path, world: World) -> Iterator[None]:
    torch.cuda.memory._record_memory_history(max_entries=200_000)
    yield
    with explain_write_failure(path := folder / "memory_snapshot.pickle"):
        torch.cuda.memory._dump_snapshot(str(path))
    torch.cuda.memory._record_memory_history(enabled=None)
    world.say(f"Wrote {path}, which PyTorch's memory_viz opens.")
