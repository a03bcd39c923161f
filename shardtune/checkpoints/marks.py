"""Notice that the node with a run's newest checkpoint is gone.

Without a shared disk, each node notes that checkpoint in its own output folder, as an empty file:
.saved_TIME_step_N, with _here at the end on the node that has it. TIME is rank 0's, in nanoseconds since 1970.
"""

import contextlib
import re
import time
from pathlib import Path
from typing import NamedTuple

from shardtune.checkpoints.state import RunState
from shardtune.errors import UserError
from shardtune.files.atomic import name_partial
from shardtune.world import World


class _Mark(NamedTuple):
    nanoseconds: int
    step: int
    is_here: bool
    is_unfinished: bool  # the checkpoint's writing was cut short
    rank: int
    path: Path


def mark_checkpoint(folder: Path, step: int, holder: int, world: World) -> None:
    """Note on every node that the rank `holder` has the checkpoint of `step`. Every rank must call this."""
    earlier = _list_marks(folder, world.rank)
    name = f".saved_{world.gather(time.time_ns())[0]}_step_{step}"  # all have listed before any writes
    with contextlib.suppress(OSError):  # a node that cannot write there is no witness, but can train
        folder.mkdir(parents=True, exist_ok=True)
        (folder / (f"{name}_here" if world.rank == holder else name)).touch()
        for mark in earlier:
            mark.path.unlink(missing_ok=True)


def clear_marks(folder: Path) -> None:
    with contextlib.suppress(OSError):
        for mark in _list_marks(folder, 0):
            mark.path.unlink(missing_ok=True)


def require_newest(folder: Path, found: RunState | None, world: World) -> None:
    """Refuse to go on from `found`, or afresh, if a later checkpoint is out of reach. Every rank must call this."""
    marks = [mark for theirs in world.gather(_list_marks(folder, world.rank)) for mark in theirs]
    newest = max(marks, default=None)  # the holder's own, if that node is among these
    if newest is None:
        return
    if found is None:
        if not newest.is_unfinished:
            raise _explain_loss(newest, "start again")
    elif not newest.is_here and newest.step > found.step and newest.nanoseconds > found.started * 1e9:
        raise _explain_loss(newest, f"go back to step {found.step}")


def _explain_loss(mark: _Mark, action: str) -> UserError:
    return UserError(
        f"This run saved step {mark.step}, as rank {mark.rank} has noted, but none of these nodes has that checkpoint. "
        f"Bring back the node that wrote it, or copy its step_{mark.step} into --output_dir on any node. "
        f"To {action} instead, delete {mark.path.parent}/.saved_* on every node."
    )


def _list_marks(folder: Path, rank: int) -> list[_Mark]:
    marks = []
    for path in folder.glob(".saved_*"):
        if match := re.fullmatch(r"\.saved_(\d+)_step_(\d+)(_here)?", path.name):
            is_unfinished = name_partial(folder / f"step_{match[2]}").exists()
            marks.append(_Mark(int(match[1]), int(match[2]), bool(match[3]), is_unfinished, rank, path))
    return marks
