"""Send metrics to each tracker of --report_to from a thread of its own, so that none can block or end training."""

import contextlib
import functools
import queue
import threading
import time
from collections.abc import Callable
from types import TracebackType
from typing import Any

from shardtune.checkpoints.state import RunState
from shardtune.errors import Stopped, summarise
from shardtune.options import TrainingOptions
from shardtune.output.folder import OutputFolder
from shardtune.terminal import escape_controls
from shardtune.tracking.boards import Board, MLflow, TensorBoard, Wandb
from shardtune.world import World

_SECONDS_TO_FINISH = 130  # a little more than sft.py gives wandb


class Tracker(contextlib.AbstractContextManager["Tracker"]):
    """The run's trackers, on rank 0. On other ranks its methods do nothing."""

    def __init__(
        self, init_wandb: Callable[..., Any], options: TrainingOptions, state: RunState, folder: OutputFolder,
        world: World,
    ) -> None:  # fmt: skip
        """`init_wandb(options, state, folder, mode)` returns a wandb run. Every rank must call this."""
        self._feeds, self._world, self._is_protected = list[_Feed](), world, folder.data["is_protected"]
        names = options.trackers if world.is_main else []
        with world.together():
            if "wandb" in names:
                init = functools.partial(init_wandb, options, state, folder)
                self._feeds.append(_Feed("wandb", Wandb(init, world), world))
        openers: dict[str, Callable[[], Board]] = {
            "tensorboard": lambda: TensorBoard(state, folder.path / "tensorboard", world),
            "mlflow": lambda: MLflow(options.run_name, state, folder.path / "mlflow", world),
        }
        for name in (name for name in openers if name in names):
            try:
                self._feeds.append(_Feed(name, openers[name](), world))
            except Exception as error:
                world.say(f"{name} cannot start ({summarise(error)}). metrics.jsonl still gets every step.")

    def __exit__(self, _: Any, error: BaseException | None, __: TracebackType | None) -> None:
        self._send("finish", "FINISHED" if error is None else "KILLED" if isinstance(error, Stopped) else "FAILED")
        deadline = time.monotonic() + _SECONDS_TO_FINISH
        for feed in self._feeds:
            feed.join(deadline - time.monotonic())
            if feed.is_alive():
                feed.say = lambda message: None  # the process's end will fail its call
                self._world.say(f"{feed.name} does not answer, so it lacks the last steps. metrics.jsonl has them.")

    def log(self, row: dict[str, Any]) -> None:
        self._send("log", {escape_controls(name): value for name, value in row.items()})

    def log_table(self, name: str, columns: list[str], rows: list[list[Any]], step: int) -> None:
        """Show text, such as generated replies. A run that reads protected data sends none."""
        if not self._is_protected:
            self._send("log_table", name, list(columns), [list(row) for row in rows], step)
        elif self._feeds:
            self._world.say(f"The data is protected, so no tracker gets the table {name}.")

    def _send(self, method: str, *arguments: Any) -> None:
        for feed in self._feeds:
            if feed.is_alive():
                feed.calls.put((method, arguments))


class _Feed(threading.Thread):
    """Makes one board's calls in order, up to `finish`, and tells the first failure of each kind."""

    def __init__(self, name: str, board: Board, world: World) -> None:
        super().__init__(name=name, daemon=True)
        self.calls = queue.SimpleQueue[tuple[str, tuple[Any, ...]]]()
        self._board = board
        self.say: Callable[[str], None] = world.say
        self.start()

    def run(self) -> None:
        method, failed = "", set()
        while method != "finish":
            method, arguments = self.calls.get()
            try:
                getattr(self._board, method)(*arguments)
            except Exception as error:
                goes_on = method == "log_table" or (method == "log" and self._board.may_recover)
                news = "has stopped" if not goes_on else "is behind" if method == "log" else "lost a table"
                if method not in failed:
                    self.say(f"{self.name} {news} ({summarise(error)}). metrics.jsonl still gets every step.")
                if not goes_on:
                    return
                failed.add(method)
