"""Checkpoints on a disk: find them on whichever node has them, and write and read their sharded tensors.

A tensor folder holds one or more parts, each a torch.distributed.checkpoint of some of the tensors. With a shared disk
there is one, to which every rank writes its shards. Without, rank 0 gathers and writes a bounded part at a time.
"""

import contextlib
import dataclasses
import json
import re
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from shardtune.data.store import split_by_size
from shardtune.errors import BAD_JSON, UserError, summarise
from shardtune.files.atomic import name_partial
from shardtune.files.vault import KEY_FILE, Key, find_key, name_encrypted
from shardtune.model.sharding import gather_to_main, local_part, take_local_rows
from shardtune.run.checkpoints.encrypted import make_reader, make_writer
from shardtune.run.checkpoints.state import FORMAT_VERSION, RunState
from shardtune.run.checkpoints.verify import find_damage
from shardtune.run.published import MANIFEST, explain_write_failure, find_cause
from shardtune.world import World, announce

STATE, TENSORS, METRICS = "state/state.json", "state/tensors", "state/metrics.jsonl"
LORA_START, CONSTANTS = "state/lora_start.safetensors", "state/constants.safetensors"
_PART_BYTES = 2**31


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """An intact step_N folder, as `locate` found it."""

    path: Path
    state: RunState
    reader: int | None  # the rank that has the files, or None if every rank has
    world: World

    def read(self, name: str) -> bytes | None:
        """Return one of its small files on every rank. Every rank must call this."""
        path, content = self.path / name, None
        if self.world.rank == (self.reader or 0):
            if path.exists():
                content = path.read_bytes()
            elif name_encrypted(path).exists():
                content = find_key(path.parent).read(name_encrypted(path)).getvalue()
        return self.world.broadcast(content, self.reader or 0)

    @torch.no_grad()
    def read_tensors(self, tensors: dict[str, Tensor]) -> None:
        """Fill the tensors, sharded or whole, by their names. Every rank must call this."""
        if self.reader is None:
            with self.world.together():
                _read_parts(tensors, self.path / TENSORS)
            return
        for names in _split(tensors):
            part = {name: torch.empty(tensors[name].shape, dtype=tensors[name].dtype) for name in names}
            with self.world.together():
                if self.world.rank == self.reader:
                    _read_parts(part, self.path / TENSORS)
            for name, whole in part.items():
                dist.broadcast(whole, self.reader, group=self.world.host_group)
                local_part(tensors[name]).copy_(take_local_rows(whole, tensors[name]))

    def refuse(self, changes: list[str]) -> UserError:
        return UserError(
            f"Cannot resume from {self.path}: {'; '.join(changes)}. "
            "Change that back, or start a new run from the checkpoint's weights in another --output_dir."
        )


def list_checkpoints(folder: Path) -> dict[int, Path]:
    """Return the folders that are named like checkpoints, whole or not, newest first."""
    found = {int(path.name[5:]): path for path in folder.glob("step_*") if re.fullmatch(r"step_\d+", path.name)}
    return dict(sorted(found.items(), reverse=True))


class AllDamaged(UserError):
    """There were checkpoints to choose from, and none is intact."""


def locate(paths: list[Path], world: World) -> Checkpoint | None:
    """Return the newest intact checkpoint that any node has among its `paths`. Every rank must call this.

    After an elastic restart, the node with the files may no longer be the first.
    """
    left, found, damage = iter(paths), None, []
    while True:
        path = None if found else next(left, None)
        if not any(world.gather(path is not None)):
            break
        if path and not ((path / MANIFEST).exists() and (path / STATE).parent.exists()):
            if path.exists():
                announce(f"Passing over {path}, which is not a complete checkpoint.")
            path = None
        damaged = find_damage(path, world)
        with world.together():
            if path and not damaged:
                if state := _read_state(path):
                    found = path, state
                else:
                    damaged = path / STATE
        for file in dict.fromkeys(filter(None, world.gather(damaged))):
            announce(f"Passing over a checkpoint: {file} is damaged.")
            damage.append(str(file))
    keys = world.gather((found[1].started, found[1].step) if found else None)
    newest = max(filter(None, keys), default=None)
    if newest is None and damage:
        raise AllDamaged(
            f"Cannot load a checkpoint: {' and '.join(damage)} {'is' if len(damage) == 1 else 'are'} damaged. "
            "Name an intact one with --resume DIR, or start again with --overwrite_output_dir in place of --resume."
        )
    if newest is None:
        return None
    reader = keys.index(newest)
    holder = world.broadcast(found, reader)
    assert holder is not None
    is_everywhere = keys.count(newest) == world.size
    if found and is_everywhere:
        return Checkpoint(found[0], holder[1], None, world)
    return Checkpoint(*holder, reader, world)


def locate_if_intact(paths: list[Path], world: World) -> Checkpoint | None:
    """Like `locate`, but return None if all are damaged. Every rank must call this."""
    with contextlib.suppress(AllDamaged):
        return locate(paths, world)
    return None


def _read_state(path: Path) -> RunState | None:
    with contextlib.suppress(*BAD_JSON):
        values = json.loads((path / STATE).read_text())
        if values["format_version"] > FORMAT_VERSION:
            raise UserError(f"{path} has format version {values['format_version']}. Upgrade shardtune to resume it.")
        return RunState.from_json(values)
    return None


def quieten_checkpointing() -> None:
    warnings.filterwarnings("ignore", module=r"torch\.distributed\.checkpoint")


def write_shards(
    tensors: dict[str, Tensor], folder: Path, group: dist.ProcessGroup, in_background: bool, key: Key | None
) -> Future[Any] | None:
    """Have each rank write its own shards. Every rank must call this.

    In the background, the tensors are copied first, and `group` is busy until the returned future is done.
    """
    if in_background:
        # Copying ahead would make the writer's thread open and wait for GPU 0, though the copy is on the host.
        writer = make_writer(folder / "0", key, per_thread_copy_ahead=0)
        with contextlib.closing(DefaultStager(StagingOptions(False, False, False, False))) as stager:
            future: Any = dcp.async_save(tensors, storage_writer=writer, process_group=group, async_stager=stager)
        return future
    dcp.save(tensors, storage_writer=make_writer(folder / "0", key), process_group=group)
    return None


def write_gathered(tensors: dict[str, Tensor], folder: Path, world: World) -> None:
    """Without a shared disk, have rank 0 gather and write a part at a time. Every rank must call this."""
    for number, names in enumerate(_split(tensors)):
        part = {name: gather_to_main(tensors[name], world) for name in names}
        with world.together(), explain_write_failure(folder):
            if world.is_main:
                dcp.save(part, storage_writer=make_writer(folder / str(number), world.key), no_dist=True)


def _read_parts(tensors: dict[str, Tensor], folder: Path) -> None:
    missing, key = dict(tensors), find_key(folder.parent) if (folder.parent / KEY_FILE).exists() else None
    try:
        for part in sorted(folder.iterdir()):
            stored = dcp.FileSystemReader(part).read_metadata().state_dict_metadata
            if wanted := {name: missing.pop(name) for name in stored if name in missing}:
                dcp.load(wanted, storage_reader=make_reader(part, key), no_dist=True)
    except (Exception, dcp.CheckpointException) as error:
        raise UserError(
            f"Cannot read {folder} ({summarise(find_cause(error))}). Name an earlier checkpoint with --resume DIR."
        ) from None
    if missing:
        raise UserError(f"{folder} lacks {next(iter(missing))}. Resume with the model and options that wrote it.")


def _split(tensors: dict[str, Tensor]) -> Iterator[list[str]]:
    return split_by_size(tensors, lambda name: tensors[name].numel() * tensors[name].itemsize, _PART_BYTES)


class _Mark(NamedTuple):
    """A node's note of the newest checkpoint, by which a run without a shared disk notices that its holder is gone.

    It is an empty file in the node's own output folder: .saved_TIME_step_N, with _here at the end on the node that has
    the checkpoint. TIME is rank 0's, in nanoseconds since 1970.
    """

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
