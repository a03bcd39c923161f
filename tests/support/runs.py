"""Run a real training script inside a pool's ranks, and watch what it does."""

import contextlib
import dataclasses
import importlib
import io
import json
import os
import runpy
import types
from pathlib import Path
from unittest import mock

from safetensors.torch import load_file

import sft
from benchmarks.harness import read_metrics
from shardtune.distillation.api import DistillFootprint, DistillOptions
from shardtune.drafts.api import DraftFootprint, DraftOptions
from shardtune.errors import Stopped, UserError
from shardtune.model.footprint import Footprint
from shardtune.options.parse import parse_options, spell_options
from shardtune.run import log
from shardtune.run.start import start_run
from support.faults import note_gradients
from support.vaults import cheap_scrypt, read_encrypted


@dataclasses.dataclass
class Run:
    folder: Path
    output: str = ""
    error: str | None = None
    gradients: list = dataclasses.field(default_factory=list)  # each step's, whole, unscaled and unclipped
    notes: dict = dataclasses.field(default_factory=dict)  # for faults to write to
    password: str | None = None

    @property
    def metrics(self):
        return read_metrics(self.folder)

    @property
    def config(self):
        return json.loads((self.folder / "run_config.json").read_text())

    @property
    def progress(self):
        return json.loads((self.folder / "progress.json").read_text())

    @property
    def path(self):
        return self.config["choices"]["path"]

    def column(self, name):
        return [row[name] for row in self.metrics if name in row]

    def weights(self, name="final"):
        return read_weights(self.folder / name, self.password)


def read_weights(folder, password=None):
    (path,) = [*folder.glob("*.safetensors"), *folder.glob("*.safetensors.age")]
    return read_encrypted(path, password) if path.suffix == ".age" else load_file(path)


def import_script(script):
    """`script` is the name of one of ours, or the path of an edited copy."""
    if isinstance(script, str):
        return importlib.import_module(script)
    return types.SimpleNamespace(**runpy.run_path(str(script)))


def run_script(world, settings, script="sft", faults=(), record_gradients=False, per_rank=None):
    """`faults` are (function, argument...) tuples; each function(world, run, ...) is a context manager."""
    script, world = import_script(script), dataclasses.replace(world)
    kind = script.train.__annotations__["options"]
    build_weightless = getattr(script, "build_weightless", sft.build_weightless)
    count = {DistillOptions: DistillFootprint, DraftOptions: DraftFootprint}.get(kind, Footprint)
    settings = settings | (per_rank or {}).get(world.rank, {})
    run = Run(Path(settings["output_dir"]))
    with contextlib.ExitStack() as stack:
        output = stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        stack.enter_context(mock.patch.object(log, "draw_curves", lambda _: b""))  # half of a tiny run's time
        stack.enter_context(mock.patch.object(os, "fsync", os.fstat))  # the disk takes as long as the run's own work
        stack.enter_context(cheap_scrypt())
        if record_gradients:
            stack.enter_context(note_gradients(world, run))
        for fault, *arguments in faults:
            stack.enter_context(fault(world, run, *arguments))
        try:
            options = parse_options(kind, spell_options(settings))
            with start_run(options, build_weightless, world, count) as (options, folder):
                try:
                    script.train(options, world, folder)
                finally:
                    run.password = world.password
        except (UserError, Stopped) as error:
            run.error = str(error)
    run.output = output.getvalue()
    return run
