"""Begin and end a run on all ranks: the checks between nodes, signals, and how failures are told."""

import contextlib
import dataclasses
import os
import signal
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from shardtune import __version__
from shardtune.checkpoints.disk import quieten_checkpointing
from shardtune.checkpoints.recall import COMMIT_OPTIONS, recall_options
from shardtune.checkpoints.resume import peek_saved_options
from shardtune.cli import option_values
from shardtune.errors import Stopped, UserError, summarise
from shardtune.kernels.attention import switch_flash_3
from shardtune.kernels.liger import restore_modelling_files
from shardtune.memory.plan import advise_on_memory, is_out_of_memory
from shardtune.models.files import find_commit
from shardtune.models.load import quieten_transformers
from shardtune.options import TrainingOptions
from shardtune.output.card import write_cards
from shardtune.output.folder import OutputFolder
from shardtune.output.hub import check_hub, push_to_hub
from shardtune.output.published import read_json_or_empty
from shardtune.run.host import keep_freed_memory, share_cores
from shardtune.run.watchdog import Watchdog
from shardtune.world import World

# These may differ between nodes. What the paths among them lead to is compared by its fingerprint.
_LOCAL_OPTIONS = {
    "model_name_or_path", "tokenizer_path", "train_dataset", "eval_dataset", "sample_format", "init_adapter",
    "output_dir", "resume", "cache_dir", "askpass", "password_file", "num_proc", "cpu_threads", "numa_affinity",
    "run_name", "wandb_project", "teacher_model_name_or_path", "ref_model_name_or_path",
}  # fmt: skip


@contextlib.contextmanager
def start_run(options: TrainingOptions, world: World) -> Iterator[OutputFolder]:
    """Check that the nodes agree, settle the options, claim the output folder, and watch the other ranks.

    When the block ends, its exports get their model cards, and are uploaded under --push_to_hub. Every rank must enter.
    """
    _quieten_libraries()
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    if options.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    watchdog, folder = Watchdog(world, options.rank_timeout_seconds), None
    try:
        values = {f"--{name}": value for name, value in option_values(options).items() if name not in _LOCAL_OPTIONS}
        values |= {
            "--resume": (bool(options.resume), options.resume is True),
            "--init_adapter": bool(options.init_adapter),
        }
        values |= {"shardtune's version": __version__, "the kind of device": world.device.type}
        world.require_same(values)
        options.check_hardware(world.device.type, world.size)
        if int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) and options.resume is not True:
            raise UserError(
                "torchrun's --max-restarts needs --resume without a folder, so that a restart goes on from the "
                "newest checkpoint. To start from an older one, copy it into a new --output_dir."
            )
        world.split_contexts(options.cp_size)
        for note in options.notes:
            world.say(note)
        with world.together():
            share_cores(options.cpu_threads, options.numa_affinity, world)
        keep_freed_memory(world)
        torch.manual_seed(options.seed)
        _settle_options(options, world)
        folder = OutputFolder(options, world)
        watchdog.record = folder.report_failure
        with world.together():
            if world.is_main and options.push_to_hub:
                check_hub(options, folder, world)
        yield folder
        with world.together():
            if folder.list_results():  # only on rank 0
                write_cards(options, folder, world)
                if options.push_to_hub and not options.dry_run:
                    push_to_hub(options, folder, world)
    except Stopped:
        watchdog.leave(None)
        raise
    except BaseException as error:
        failure = error
        if is_out_of_memory(error):
            failure = UserError(f"Rank {world.rank} ran out of memory. {advise_on_memory(options, world)}")
        is_explained = isinstance(failure, UserError)
        message = str(failure) if is_explained else f"Rank {world.rank} failed with {summarise(failure)}"
        news = watchdog.leave(message)
        if news and not is_explained and not isinstance(error, KeyboardInterrupt):
            failure, message = UserError(news), news  # a collective broke because of another rank
        if folder is not None:
            folder.report_failure(message)
        raise failure from (None if isinstance(failure, UserError) else error.__cause__)
    else:
        watchdog.leave(None)
    finally:  # the process may go on to another run
        restore_modelling_files()
        switch_flash_3(False)
        if options.deterministic:
            torch.use_deterministic_algorithms(was_deterministic)
        if folder is not None:
            folder.close()


def _settle_options(options: TrainingOptions, world: World) -> None:
    """Give a resumed run what its checkpoint records, and turn each Hub model's revision into a commit.

    Rank 0 decides, since paths may differ between nodes, and a branch may move between two ranks' questions.
    """
    saved, recalled, commits = peek_saved_options(options, world), {}, {}
    with world.together():
        if world.is_main:
            recalled = recall_options(options, saved)
            commits = _find_commits(option_values(options) | recalled)
    recalled, commits = world.broadcast((recalled, commits))
    if recalled:
        world.say(f"Keeping the checkpoint's {', '.join(f'--{name} {value}' for name, value in recalled.items())}.")
    for name, value in (recalled | commits).items():
        setattr(options, name, value)
    options.given |= set(recalled)


def _find_commits(values: dict[str, Any]) -> dict[str, str | None]:
    """Return the Hub commit of each model that the options' `values` name. An adapter's is that of its base."""
    commits = {}
    for name, model in COMMIT_OPTIONS.items():
        if name in values and values[model]:
            path, pinned = _read_base(values[model])
            if name == "revision" and values.get("base_model"):
                path, pinned = values["base_model"], None
            if name == "revision" and values.get("init_adapter"):
                base, commit = _read_base(values["init_adapter"])
                pinned = commit if base == path else pinned
            revision = values[name] or pinned
            commits[name] = find_commit(path, revision) or revision
    return commits


def _read_base(path: str) -> tuple[str, str | None]:
    """Return the base and the revision that an adapter records. Any other model is its own base."""
    config = read_json_or_empty(Path(path, "adapter_config.json"))
    return config.get("base_model_name_or_path") or path, config.get("revision")


def _quieten_libraries() -> None:
    quieten_transformers()
    quieten_checkpointing()
    warnings.filterwarnings("ignore", message="FSDP2-wrapped module .* returned a view")  # the self-check covers it
    warnings.filterwarnings("ignore", message=r"Detected call of `lr_scheduler.step")  # in a resume, or a skipped step


_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)


@dataclasses.dataclass
class Signals:
    received: int = 0  # the number of the latest, on this rank


@contextlib.contextmanager
def defer_signals() -> Iterator[Signals]:
    """Note signals instead of dying of them. Repeats change nothing: schedulers and torchrun both send."""
    signals = Signals()
    numbers: tuple[signal.Signals, ...] = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
    numbers = tuple(n for n in numbers if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN)  # under nohup
    previous = {number: signal.signal(number, lambda got, _: setattr(signals, "received", got)) for number in numbers}
    try:
        yield signals
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
