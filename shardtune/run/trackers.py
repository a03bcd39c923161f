"""Send metrics to each tracker of --report_to from a thread of its own, so that none can block or end training.

wandb, TensorBoard and MLflow take the same three calls. A resumed run goes on in the same run of each.
"""

import contextlib
import dataclasses
import functools
import json
import os
import queue
import re
import shlex
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import Any, Protocol

from shardtune.errors import Stopped, UserError, escape_controls, summarise
from shardtune.files.vault import list_encrypted_inputs
from shardtune.options.training import TrainingOptions
from shardtune.run.checkpoints.state import RunState
from shardtune.run.export.markdown import spell_table
from shardtune.run.folder import OutputFolder
from shardtune.run.hiding import alias_eval_sets, drop_text_options, rename_metric
from shardtune.world import World, announce

_MLFLOW_BATCH = 1000  # the most metrics that its server takes at once
_MLFLOW_KEY_LENGTH = 240  # of the 250 that it allows
_SECONDS_TO_FINISH = 130  # a little more than sft.py gives wandb


class Board(Protocol):
    may_recover: bool  # whether `log` is worth calling again after it has failed

    def log(self, row: dict[str, Any]) -> None: ...

    def log_table(self, name: str, columns: list[str], rows: list[list[Any]], step: int) -> None: ...

    def finish(self, status: str) -> None:
        """`status` is FINISHED, KILLED (by a signal, to be resumed) or FAILED."""


class Wandb:
    """Without a login or a connection it records offline. `init` takes a mode, and returns the run."""

    may_recover = False  # its own process bridges a lost connection, so a failure means that this has died

    def __init__(self, init: Callable[[Any], Any], hides_command: bool = False) -> None:
        try:
            import wandb
        except ImportError:
            raise UserError("--report_to wandb needs the wandb package. Install it, or use --report_to none.") from None

        os.environ.setdefault("WANDB_SILENT", "true")
        mode, reason = wandb.setup().settings.mode, ""

        def start(mode: Any) -> Any:
            if hides_command:  # which is part of the metadata
                wandb.setup().settings.x_disable_meta = True
            return init(mode)

        try:
            if mode == "online" and not wandb.login(prompt=False, verify=False):
                mode, reason = "offline", " because there is no login (see `wandb login`)"
            run = start(mode)
        except Exception as error:
            if mode != "online":
                fix = "Fix that, or use --report_to none."
                raise UserError(f"wandb cannot start ({summarise(error)}). {fix}") from None
            wandb.teardown()
            mode, reason = "offline", f" because it cannot connect ({summarise(error)})"
            run = start(mode)
        if mode == "offline":
            command = shlex.join(["wandb", "sync", str(Path(run.dir).parent.parent)])
            announce(f"wandb is offline{reason}. Upload later with: {command}")
        elif mode == "online":
            announce(f"wandb: {run.url}")
        # wandb's own counter only moves forward, and would drop the steps that a resumed run repeats.
        run.define_metric("step")
        run.define_metric("*", step_metric="step")
        self._run, self._table = run, wandb.Table

    def log(self, row: dict[str, Any]) -> None:
        self._run.log(row)

    def log_table(self, name: str, columns: list[str], rows: list[list[Any]], step: int) -> None:
        self._run.log({"step": step, name: self._table(columns=list(columns), data=rows, allow_mixed_types=True)})

    def finish(self, status: str) -> None:
        self._run.finish(int(status == "FAILED"))


class TensorBoard:
    may_recover = False

    def __init__(self, state: RunState, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # `purge_step` hides the steps that a killed run logged after its checkpoint.
        first_step = state.step + 1 if state.step else 0
        self._writer = SummaryWriter(str(folder / state.run_id), purge_step=first_step, flush_secs=10)
        announce(f"TensorBoard: tensorboard --logdir {shlex.quote(str(folder))}")

    def log(self, row: dict[str, Any]) -> None:
        for name, value in _list_numbers(row):
            self._writer.add_scalar(name, value, row.get("step"))

    def log_table(self, name: str, columns: list[str], rows: list[list[Any]], step: int) -> None:
        self._writer.add_text(name, spell_table(columns, rows), step)

    def finish(self, status: str) -> None:
        self._writer.close()


class MLflow:
    """It writes to MLFLOW_TRACKING_URI, or else into `folder`. Metrics wait for a server that is away."""

    may_recover = True

    def __init__(self, name: str | None, state: RunState, folder: Path) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        self._mlflow, self._name, self._state, self._unsent = mlflow, name, state, list[Any]()
        self._keys = dict[str, str]()  # by a metric's name
        self._uri = None if mlflow.is_tracking_uri_set() else folder.resolve().as_uri()
        if self._uri:  # its other local store is SQLite, which a cluster's shared disk cannot be trusted with
            os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
            announce(f"MLflow: MLFLOW_ALLOW_FILE_STORE=true mlflow ui --backend-store-uri {shlex.quote(str(folder))}")

    @functools.cached_property
    def _client(self) -> Any:
        return self._mlflow.MlflowClient(self._uri)

    @functools.cached_property
    def _run_id(self) -> str:
        """MLflow draws its own ids, so a tag holds ours."""
        client, state, title = self._client, self._state, os.environ.get("MLFLOW_EXPERIMENT_NAME") or "shardtune"
        found = client.get_experiment_by_name(title)
        experiment = found.experiment_id if found else client.create_experiment(title)
        if earlier := client.search_runs([experiment], f"tags.shardtune_run_id = '{state.run_id}'"):
            client.update_run(earlier[0].info.run_id, status="RUNNING")
            return earlier[0].info.run_id
        run = client.create_run(experiment, tags={"shardtune_run_id": state.run_id}, run_name=self._name)
        options = state.options | {"global_batch_size": state.global_batch_size}
        texts = {name: value if isinstance(value, str) else json.dumps(value) for name, value in options.items()}
        client.log_batch(run.info.run_id, params=[self._mlflow.entities.Param(*pair) for pair in texts.items()])
        return run.info.run_id

    def log(self, row: dict[str, Any]) -> None:
        now, step = int(time.time() * 1000), row.get("step", 0)
        self._unsent += [
            self._mlflow.entities.Metric(self._find_key(key), x, now, step) for key, x in _list_numbers(row)
        ]
        while self._unsent:
            self._client.log_batch(self._run_id, self._unsent[:_MLFLOW_BATCH])
            del self._unsent[:_MLFLOW_BATCH]

    def log_table(self, name: str, columns: list[str], rows: list[list[Any]], step: int) -> None:
        """The client's own `log_table` needs pandas, and downloads all earlier rows to add new ones."""
        self._client.log_dict(
            self._run_id, {"columns": columns, "data": rows}, f"{self._find_key(name)}/step_{step}.json"
        )

    def finish(self, status: str) -> None:
        self.log({})
        self._client.set_terminated(self._run_id, status)

    def _find_key(self, name: str) -> str:
        """MLflow refuses most punctuation, which a metric may have from an eval file's name. Two stay apart."""
        if name not in self._keys:
            key = re.sub(r"[^\w.: -]", "_", name)[:_MLFLOW_KEY_LENGTH]
            self._keys[name] = f"{key}_{len(self._keys)}" if key in self._keys.values() else key
        return self._keys[name]


def _list_numbers(row: dict[str, Any]) -> list[tuple[str, float]]:
    return [(name, value) for name, value in row.items() if isinstance(value, int | float) and name != "step"]


class Tracker(contextlib.AbstractContextManager["Tracker"]):
    """The run's trackers, on rank 0. On other ranks its methods do nothing."""

    def __init__(
        self, init_wandb: Callable[..., Any], options: TrainingOptions, state: RunState, folder: OutputFolder,
        world: World,
    ) -> None:  # fmt: skip
        """`init_wandb(options, state, folder, mode)` returns a wandb run. Every rank must call this."""
        self._feeds, self._aliases = list[_Feed](), alias_eval_sets(folder.data)
        is_protected, names = folder.data["is_protected"], options.trackers if world.is_main else []
        self._hides_text = is_protected or bool(list_encrypted_inputs(options))
        if is_protected:
            state = dataclasses.replace(state, options=drop_text_options(options, state.options))
        with world.together():
            if "wandb" in names:
                init = functools.partial(init_wandb, options, state, folder)
                self._feeds.append(_Feed("wandb", Wandb(init, is_protected)))
        openers: dict[str, Callable[[], Board]] = {
            "tensorboard": lambda: TensorBoard(state, folder.path / "tensorboard"),
            "mlflow": lambda: MLflow(options.run_name, state, folder.path / "mlflow"),
        }
        for name, open_board in openers.items():
            if name not in names:
                continue
            try:
                self._feeds.append(_Feed(name, open_board()))
            except Exception as error:
                announce(f"{name} cannot start ({summarise(error)}). metrics.jsonl still gets every step.")

    def __exit__(self, _: Any, error: BaseException | None, __: TracebackType | None) -> None:
        self._send("finish", "FINISHED" if error is None else "KILLED" if isinstance(error, Stopped) else "FAILED")
        deadline = time.monotonic() + _SECONDS_TO_FINISH
        for feed in self._feeds:
            feed.join(deadline - time.monotonic())
            if feed.is_alive():
                feed.say = lambda message: None  # the process's end will fail its call
                announce(f"{feed.name} does not answer, so it lacks the last steps. metrics.jsonl has them.")

    def log(self, row: dict[str, Any]) -> None:
        self._send("log", {escape_controls(rename_metric(name, self._aliases)): row[name] for name in row})

    def log_table(self, name: str, columns: list[str], rows: list[list[Any]], step: int) -> None:
        """Show text, such as generated replies. A run that reads protected data or models sends none."""
        if not self._hides_text:
            self._send("log_table", name, list(columns), [list(row) for row in rows], step)
        elif self._feeds:
            announce(f"The data or the model is protected, so no tracker gets the table {name}.")

    def _send(self, method: str, *arguments: Any) -> None:
        for feed in self._feeds:
            if feed.is_alive():
                feed.calls.put((method, arguments))


class _Feed(threading.Thread):
    """Makes one board's calls in order, up to `finish`, and tells the first failure of each kind."""

    def __init__(self, name: str, board: Board) -> None:
        super().__init__(name=name, daemon=True)
        self.calls = queue.SimpleQueue[tuple[str, tuple[Any, ...]]]()
        self._board = board
        self.say: Callable[[str], None] = announce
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
