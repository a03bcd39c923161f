"""Keep wandb from ever blocking or ending training: without a login or a connection it records offline."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import Any

from shardtune.errors import Stopped, UserError, summarise
from shardtune.world import World


class Tracker(contextlib.AbstractContextManager["Tracker"]):
    """A wandb run on rank 0. wandb writes through a process of its own; if that dies, training goes on without it."""

    def __init__(self, init: Callable[[Any], Any], is_wanted: bool, world: World) -> None:
        """`init` takes a mode, and returns the run. Every rank must call this."""
        self._run, self._world = None, world
        with world.together():
            if is_wanted and world.is_main:
                self._run = _connect(init, world)

    def __exit__(self, _: Any, error: BaseException | None, __: TracebackType | None) -> None:
        self._call("finish", 0 if error is None or isinstance(error, Stopped) else 1)

    def log(self, row: dict[str, Any]) -> None:
        self._call("log", row)

    def log_table(self, name: str, columns: list[str], rows: list[list[Any]], step: int) -> None:
        if self._run is not None:
            import wandb

            self.log({"step": step, name: wandb.Table(columns=list(columns), data=rows)})

    def _call(self, method: str, argument: object) -> None:
        try:
            if self._run is not None:
                getattr(self._run, method)(argument)
        except Exception as error:
            self._run = None
            self._world.say(f"wandb has stopped ({summarise(error)}). metrics.jsonl still gets every step.")


def _connect(init: Callable[[Any], Any], world: World) -> Any:
    try:
        import wandb
    except ImportError:
        raise UserError("--report_to wandb needs the wandb package. Install it, or use --report_to none.") from None

    os.environ.setdefault("WANDB_SILENT", "true")
    mode, reason = wandb.setup().settings.mode, ""
    try:
        if mode == "online" and not wandb.login(prompt=False, verify=False):
            mode, reason = "offline", " because there is no login (see `wandb login`)"
        run = init(mode)
    except Exception as error:
        if mode != "online":
            raise UserError(f"wandb cannot start ({summarise(error)}). Fix that, or use --report_to none.") from None
        wandb.teardown()
        mode, reason = "offline", f" because it cannot connect ({summarise(error)})"
        run = init(mode)
    if mode == "offline":
        world.say(f"wandb is offline{reason}. Upload later with: wandb sync {Path(run.dir).parent.parent}")
    elif mode == "online":
        world.say(f"wandb: {run.url}")
    # wandb's own counter only moves forward, and would drop the steps that a resumed run repeats.
    run.define_metric("step")
    run.define_metric("*", step_metric="step")
    return run
