"""The output folder: its lock and its logs.

One live run uses it at a time, and removes nothing that a run did not write. published.py has the folders within it.
"""

import contextlib
import json
import os
import secrets
import shutil
import threading
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from shardtune.errors import BAD_JSON, UserError
from shardtune.files.atomic import write_atomically
from shardtune.models.options import MODEL_PATHS
from shardtune.options import TrainingOptions
from shardtune.output.published import MANIFEST, is_ours, read_json_or_empty, remove_folder
from shardtune.world import World

_LOCK = ".lock"
_LOCK_WAIT_SECONDS = 3  # the ranks of a launcher that was just killed take a moment to notice
_FILES = (
    "metrics.jsonl", "progress.json", "curves.png", "trace.json", "memory_snapshot.pickle", "run_config.json",
    "generations.jsonl", "generations.jsonl.age",
)  # fmt: skip


class OutputFolder:
    """Only rank 0 writes here, apart from checkpoint shards when every rank sees the same folder."""

    def __init__(self, options: TrainingOptions, world: World) -> None:
        """Lock the folder and check it, changing nothing in it yet. Every rank must call this."""
        self.path = Path(options.output_dir).expanduser()
        self.final = self.path / options.save_path  # an absolute one lies elsewhere
        self._progress: dict[str, Any] | None = None
        self.run_config: dict[str, Any] = {}  # on rank 0, once the run has begun
        self.data: dict[str, Any] = {"is_protected": False, "sets": {}}  # `find_resume` describes it, for run_config
        self._exported_before: dict[Path, int] = {}
        self.metrics = bytearray()  # all of metrics.jsonl, of which a full disk may have taken only a part
        self._num_metrics_written, self._unwritten, self._world = 0, set[str](), world
        self._progress_lock = threading.RLock()  # the watchdog writes too
        # The kernel drops this lock however the process ends. A soft one would outlive a kill, and block the restart.
        self._lock = FileLock(self.path / _LOCK, timeout=_LOCK_WAIT_SECONDS, fallback_to_soft=False)
        probe = self.path / f".probe_{world.broadcast(secrets.token_hex(8))}.partial"
        with world.together():
            if world.is_main:
                try:
                    self.path.mkdir(parents=True, exist_ok=True)
                    (self.path / _LOCK).touch()
                    self._acquire_lock(world)
                    self._check_contents(options)
                    probe.touch()
                except OSError as error:
                    raise UserError(f"Cannot write to --output_dir {self.path}: {error.strerror}.") from None
                finally:
                    if not probe.exists():
                        self.close()
        self.is_shared = all(world.gather(probe.exists()))
        if world.is_main:
            probe.unlink()
        if not self.is_shared:
            world.say(
                f"The nodes do not share {self.path}, so checkpoints are gathered on this one, and are lost with it."
            )

    def close(self) -> None:
        self._lock.release()

    def _acquire_lock(self, world: World) -> None:
        try:
            self._lock.acquire()
        except Timeout:
            raise UserError(f"A live run is using {self.path}. Stop it, or choose another --output_dir.") from None
        except (OSError, NotImplementedError):
            world.say(f"{self.path} takes no locks, so a second run there would go unnoticed.")

    def _check_contents(self, options: TrainingOptions) -> None:
        final, status = self.final, read_json_or_empty(self.path / "progress.json").get("status")
        names = {path.name for path in self.path.iterdir() if not os.path.exists(path / _LOCK)}  # not other runs
        names = {name for name in names if name != _LOCK and not name.endswith(".partial")}
        if "run_config.json" not in names and status == "failed":
            names.discard("progress.json")  # all that a run leaves when it cannot start
        if not names:
            self._progress = {}  # no earlier run's is at stake, so even a failure to start is recorded
        may_replace = options.resume or options.overwrite_output_dir or status == "dry_run"
        if (names or final.exists()) and not may_replace:
            raise UserError(
                f"{self.path if names else final} is not empty. Add --resume to go on with the run in it, "
                "--overwrite_output_dir to replace it, or choose another folder."
            )
        foreign = [] if self.read_run_id() or self.list_published() else sorted(names.intersection(_FILES))
        targets = [final, *([self.path / "merged"] if options.save_merged else [])]
        foreign += [path.name for path in targets if path.exists() and not is_ours(path)]
        if "run_config.json" in foreign:
            raise UserError(
                f"{self.path / 'run_config.json'} is damaged or was not written by shardtune, and there is no "
                "checkpoint beside it. Empty the folder, or change --output_dir."
            )
        if foreign:
            raise UserError(f"{self.path / foreign[0]} was not written by shardtune. Move it, or change --output_dir.")
        doomed = [path.resolve() for path in (self.list_published() if options.overwrite_output_dir else targets)]
        for name in (*MODEL_PATHS, "resume"):
            value = getattr(options, name, None)
            if isinstance(value, str) and any(map(Path(value).expanduser().resolve().is_relative_to, doomed)):
                raise UserError(f"This run would remove --{name} {value}. Choose another --output_dir.")

    def list_published(self) -> list[Path]:
        return list(filter(is_ours, {*self.path.iterdir(), self.final}))

    def holds_result(self) -> bool:
        return read_json_or_empty(self.path / "progress.json").get("status") == "finished" and is_ours(self.final)

    def read_run_id(self) -> str | None:
        with contextlib.suppress(*BAD_JSON):
            config = json.loads((self.path / "run_config.json").read_text())
            return config["run_id"] if "shardtune" in config["versions"] else None
        return None

    def begin(self, run_config: dict[str, Any], earlier_metrics: bytes, overwrite: bool) -> None:
        """Take the folder over, on rank 0. This comes last, so that a run which cannot start removes nothing."""
        for path in self.path.glob(".*.partial"):
            shutil.rmtree(path, ignore_errors=True)
        if overwrite:
            for path in self.list_published():
                remove_folder(path)
            for name in _FILES:
                (self.path / name).unlink(missing_ok=True)
        self.run_config, self._exported_before = run_config | {"data": self.data}, self._time_exports()
        write_atomically(self.path / "run_config.json", json.dumps(self.run_config, indent=2).encode() + b"\n")
        write_atomically(self.path / "metrics.jsonl", earlier_metrics)
        self._progress, self.metrics, self._num_metrics_written = {}, bytearray(earlier_metrics), len(earlier_metrics)

    def _time_exports(self) -> dict[Path, int]:
        return {
            path: (path / MANIFEST).stat().st_mtime_ns for path in (self.final, self.path / "merged") if is_ours(path)
        }

    def list_results(self) -> list[Path]:
        """Return those of final/ and merged/ that this run has published, on rank 0."""
        times = self._time_exports() if self.run_config else {}
        return [path for path, time in times.items() if time != self._exported_before.get(path)]

    @property
    def progress(self) -> dict[str, Any]:
        return self._progress or {}

    @contextlib.contextmanager
    def _writing_log(self, name: str) -> Iterator[Path]:
        """Yield a log's path. If writing it fails, warn once and let training go on."""
        try:
            yield self.path / name
        except OSError as error:
            if name not in self._unwritten:
                self._unwritten.add(name)
                self._world.say(
                    f"Cannot write {self.path / name}: {error.strerror}. Training goes on, but the next checkpoint "
                    "will need the disk too."
                )

    def write_log(self, name: str, content: bytes) -> None:
        with self._writing_log(name) as path:
            write_atomically(path, content)

    def add_metrics(self, lines: bytes) -> None:
        """Append to metrics.jsonl, after whatever could not be written earlier."""
        self.metrics += lines
        with self._writing_log("metrics.jsonl") as path:
            with path.open("ab") as file:
                start = min(file.tell(), self._num_metrics_written)
                file.truncate(start)  # of half a line
                file.write(self.metrics[start:])
            self._num_metrics_written = len(self.metrics)

    def report(self, **fields: Any) -> None:
        """Update progress.json, unless it is still an earlier run's."""
        with self._progress_lock:
            if self._progress is not None and self._progress.get("status") != "failed":
                self._progress |= fields | {"updated": datetime.now(UTC).isoformat(timespec="seconds")}
                self.write_log("progress.json", json.dumps(self._progress, indent=2).encode() + b"\n")

    def report_failure(self, message: str) -> None:
        """Record the error. A finished run keeps that status, or --resume would start afresh over its result."""
        self.report(
            status="finished" if self.progress.get("status") == "finished" else "failed",
            error=message,
            eta_seconds=None,
        )
