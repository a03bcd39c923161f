"""Get the target model's hidden states from other processes (producers), through a shared folder.

A rank writes NAME.ask with a micro-batch's tokens, a step before it needs them. A producer claims it by renaming it
to NAME.busy-PRODUCER, and writes NAME.answer, which the rank reads and removes. So the folder holds at most two steps'
states. Each producer rewrites PRODUCER.alive as a heartbeat, and ends when `finished` changes.
"""

import contextlib
import itertools
import json
import os
import secrets
import shlex
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load, save

from shardtune.data.sample import Sample
from shardtune.drafts.target import States, Target
from shardtune.drafts.teachers.provider import StateProvider, StateReader, hash_target, require_same_target
from shardtune.errors import UserError
from shardtune.files.atomic import write_atomically
from shardtune.options.config_file import name_program
from shardtune.run.published import explain_write_failure
from shardtune.world import World

_POLL_SECONDS, _BEAT_SECONDS = 0.01, 0.25
_MAX_TIMEOUTS = 15  # how long to wait for a producer that has a heartbeat: it may be loading, or stuck


class Producers(StateProvider):
    """The training side. Every rank must enter this context manager, and one run uses a folder at a time."""

    def __init__(self, folder: Path, timeout_seconds: float, is_dry_run: bool, world: World) -> None:
        self.folder, self.timeout_seconds, self.is_dry_run, self.world = folder, timeout_seconds, is_dry_run, world
        self._names = (f"{number:09d}-{secrets.token_hex(6)}" for number in itertools.count())  # so they sort by age
        self._lock, self._asked = threading.Lock(), dict[int, tuple[str, Sequence[Sample]]]()

    def __enter__(self) -> "Producers":
        with self.world.together(), explain_write_failure(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            self._clear()
        return self

    def __exit__(self, error_type: Any, *_: Any) -> None:
        self._clear()
        # After a failure or a dry run, the producers wait for the run that follows.
        if error_type is None and not self.is_dry_run and self.world.is_main:
            write_atomically(self.folder / "finished", secrets.token_hex(8).encode())

    def _clear(self) -> None:
        if not self.world.is_main:
            return
        for pattern in ("?????????-*.ask", "?????????-*.answer", "?????????-*.busy-*"):
            for path in self.folder.glob(pattern):
                path.unlink(missing_ok=True)

    def connect(self, target: Target, taps: Sequence[int]) -> None:
        super().connect(target, taps)
        self._target_hash = hash_target(target)

    def announce(self, samples: Sequence[Sample]) -> None:
        with self._lock:
            if not samples or id(samples) in self._asked:
                return
            self._asked[id(samples)] = (name := next(self._names)), samples
        request = {
            "target_hash": self._target_hash,
            "taps": list(self.taps),
            "input_ids": [sample.input_ids.tolist() for sample in samples],
        }
        with explain_write_failure(self.folder):
            write_atomically(self.folder / f"{name}.ask", json.dumps(request).encode())

    def fetch(self, samples: Sequence[Sample]) -> list[States]:
        if not samples:
            return []
        self.announce(samples)
        path = self._wait_for(self._asked.pop(id(samples))[0])
        states = load(path.read_bytes())
        path.unlink()
        require_same_target(
            bytes(states.pop("target_hash").tolist()).decode(), self._target_hash, "A producer's answer"
        )
        parts = {name: whole.split([len(sample) for sample in samples]) for name, whole in states.items()}
        return [{name: own[number] for name, own in parts.items()} for number in range(len(samples))]

    def _wait_for(self, name: str) -> Path:
        """Producers are judged by whether their files change, since the nodes' clocks may differ."""
        answer, started = self.folder / f"{name}.answer", time.monotonic()
        beats: dict[str, tuple[bytes, float]] = {}
        while not answer.exists():
            time.sleep(_POLL_SECONDS)
            now = time.monotonic()
            for path in self.folder.glob("*.alive"):
                if (content := _read(path)) != (last := beats.setdefault(path.stem, (content, started)))[0]:
                    last = content, now
                beats[path.stem] = last
            alive = {producer for producer, (_, moment) in beats.items() if now - moment < self.timeout_seconds}
            if now - started < self.timeout_seconds:
                continue
            if now - started > _MAX_TIMEOUTS * self.timeout_seconds:
                raise UserError(
                    f"The producers in {self.folder} live, but have not answered in {now - started:.0f} s. "
                    "Restart them, or raise --teacher_timeout_seconds."
                )
            if not alive:
                raise UserError(
                    f"No producer in {self.folder} has been alive for {self.timeout_seconds:g} s. Start one with "
                    f"`{name_program('infer')} dump --model_name_or_path TARGET "
                    f"--teacher_dir {shlex.quote(str(self.folder))}`, "
                    "then --resume."
                )
            for claim in self.folder.glob(f"{name}.busy-*"):
                if claim.suffix.removeprefix(".busy-") not in alive:  # another producer takes over
                    with contextlib.suppress(FileNotFoundError):
                        claim.rename(claim.with_suffix(".ask"))
        return answer


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""


def produce(folder: Path, load_reader: Callable[[], StateReader]) -> int:
    """Answer a run until it finishes, and return how many micro-batches that took."""
    with explain_write_failure(folder):
        folder.mkdir(parents=True, exist_ok=True)
    earlier_end, num_answered = _read(folder / "finished"), 0
    with _send_heartbeats(folder) as producer:  # already while the model loads
        reader = load_reader()
        target_hash = hash_target(reader.target)
        while _read(folder / "finished") == earlier_end:
            ask = min(folder.glob("*.ask"), default=None)
            try:
                if ask is None:
                    raise FileNotFoundError
                request = json.loads((claim := ask.rename(ask.with_suffix(f".busy-{producer}"))).read_bytes())
            except FileNotFoundError:  # nothing is asked, or another producer was quicker
                time.sleep(_POLL_SECONDS)
                continue
            samples = [Sample(np.array(ids, np.int32), np.zeros(len(ids), np.bool_)) for ids in request["input_ids"]]
            states = reader.read(samples, request["taps"]) if request["target_hash"] == target_hash else {}
            states["target_hash"] = torch.tensor(list(target_hash.encode()), dtype=torch.uint8)
            with explain_write_failure(folder):
                if claim.exists():  # else the run has ended, or has given it to another
                    write_atomically(claim.with_suffix(".answer"), save(states))
                    claim.unlink(missing_ok=True)
                    num_answered += 1
    return num_answered


@contextlib.contextmanager
def _send_heartbeats(folder: Path) -> Iterator[str]:
    producer, stop = f"{os.getpid()}{secrets.token_hex(4)}", threading.Event()

    def beat() -> None:
        while not stop.wait(_BEAT_SECONDS):
            with contextlib.suppress(OSError):
                write_atomically(folder / f"{producer}.alive", secrets.token_bytes(8))

    (thread := threading.Thread(target=beat, daemon=True)).start()
    try:
        yield producer
    finally:
        stop.set()
        thread.join()
        (folder / f"{producer}.alive").unlink(missing_ok=True)
