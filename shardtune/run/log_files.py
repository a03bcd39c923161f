"""Write a run's logs on rank 0: metrics.jsonl, progress.json and any other. A full disk does not stop training."""

import contextlib
import json
import threading
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from shardtune.files.atomic import write_atomically
from shardtune.world import announce


def make_finite(values: dict[str, Any]) -> dict[str, Any]:
    """Return the values with None for each NaN or infinity, which JSON lacks."""
    return json.loads(json.dumps(values, default=str), parse_constant=lambda _: None)


def encode_row(row: dict[str, Any]) -> bytes:
    return json.dumps(make_finite(row)).encode() + b"\n"


class LogFiles:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._progress: dict[str, Any] | None = None  # None while progress.json is an earlier run's
        self.metrics = bytearray()  # all of metrics.jsonl, of which a full disk may have taken only a part
        self._num_metrics_written, self._unwritten = 0, set[str]()
        self._progress_lock = threading.RLock()  # the watchdog writes too

    def begin_logs(self, earlier_metrics: bytes) -> None:
        """Make the logs this run's, with the metrics of the steps before a resume."""
        write_atomically(self.path / "metrics.jsonl", earlier_metrics)
        self._progress, self.metrics, self._num_metrics_written = {}, bytearray(earlier_metrics), len(earlier_metrics)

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
                announce(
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
