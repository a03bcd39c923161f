"""The reference model's log-probability of each reply: computed once before step 1, and kept with the checkpoints.

A reply is found by a hash of its tokens, so the table serves any epoch, number of ranks, eval set or stream.
It is stored as NumPy's .npz, encrypted if the data is: `keys` (sorted), `logps`, and JSON with the `version`.
"""

import contextlib
import dataclasses
import hmac
import io
import json
import math
import sys
import time
import zipfile
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from shardtune.batching.dealing import Packing
from shardtune.batching.packing import Batch, send
from shardtune.checkpoints.resume import Resume
from shardtune.data.load import list_sources
from shardtune.data.stream import RowStream
from shardtune.data.tokenizer import hash_json
from shardtune.errors import Stopped, UserError
from shardtune.fastpath.token_losses import TokenLosses
from shardtune.files.age import Damaged, open_payload, write_payload
from shardtune.files.atomic import write_atomically
from shardtune.files.encryption import derive_secret
from shardtune.output.disk import explain_write_failure
from shardtune.output.folder import OutputFolder
from shardtune.preferences.options import PreferenceOptions
from shardtune.preferences.pairs import Pairs
from shardtune.preferences.plan import KtoPlan, PairPlan
from shardtune.run.start import defer_signals
from shardtune.world import World

VERSION = 1
_SECONDS_BETWEEN_SAVES = 30
_UNSEEN = {"step": 0, "stream": None, "has_all_rows": False}


class Reference(contextlib.AbstractContextManager["Reference"]):
    """Every rank must create it and call `compute`. Until a checkpoint has the table, it is in reference.partial."""

    def __init__(
        self, plans: Iterable[PairPlan], resume: Resume, password: str | None, options: PreferenceOptions,
        folder: OutputFolder, world: World,
    ) -> None:  # fmt: skip
        self._plans = {_identify(number, plan): plan for number, plan in enumerate(plans) if options.uses_reference}
        self._path, self._options, self._world = folder.path / "reference.partial", options, world
        self._keys, self._logps = np.zeros(0, np.int64), np.zeros(0)
        self._progress: dict[str, Any] = {"version": VERSION, "model": None, "plans": {}}
        self._cipher_key, protected = None, [source.path for source in list_sources(options) if source.protected]
        with world.together():
            if world.is_main and protected and self._plans:
                self._cipher_key = hmac.digest(derive_secret(protected[0], password), b"reference", "sha256")
        if (saved := resume.read_constants().get("reference")) is not None:
            self._load(saved.numpy().tobytes(), None)
        earlier = resume.checkpoint.state.options if resume.checkpoint else resume.state.options
        self._has_moved = world.broadcast(earlier["ref_model_name_or_path"] != options.ref_model_name_or_path)

    def __exit__(self, _: Any, error: BaseException | None, __: Any) -> None:
        if self._world.is_main and not self._options.dry_run and (error is None or isinstance(error, Stopped)):
            self._path.unlink(missing_ok=True)

    @property
    def needs_model(self) -> bool:
        """Whether the table lacks anything, or a named reference has a new path and must prove to be the same."""
        return self._has_moved or any(map(self._count_steps_left, self._plans))

    def look_up(self, pairs: Pairs) -> Tensor:
        """Return [pairs, 2]. It is 0 for a missing side, and for the losses that have no reference."""
        logps, is_wanted = np.zeros(pairs.keys.shape), (pairs.keys != 0) & bool(self._plans)
        places = np.searchsorted(self._keys[:-1], pairs.keys[is_wanted])
        if (self._keys[places] != pairs.keys[is_wanted]).any():
            raise UserError("The reference has not seen this reply. Change the rows before `Reference` reads the plan.")
        logps[is_wanted] = self._logps[places]
        return send(logps, self._world.device)

    def estimate_kl(self, model: TokenLosses, mismatched: Sequence[Batch]) -> Tensor:
        """Return KTO's reference point: the mean log-ratio of a step's mismatched replies, and at least 0.

        Every rank must call this.
        """
        sums = torch.zeros(2, dtype=torch.float64, device=self._world.device)
        if mismatched:
            with model.evaluating():
                for pairs, logps in (self._score(model, batch) for batch in mismatched):
                    sums += torch.stack([(logps - self.look_up(pairs)).sum(), pairs.is_present.sum()])
            dist.all_reduce(sums)
        return (sums[0] / sums[1].clamp(min=1)).clamp(min=0)

    def name_constants(self) -> dict[str, Tensor]:
        """Return what checkpoints keep, on rank 0."""
        is_kept = self._plans and self._world.is_main
        return {"reference": torch.frombuffer(bytearray(self._dump()), dtype=torch.uint8)} if is_kept else {}

    def compute(self, model: TokenLosses, packing: Packing, fingerprint: str) -> None:
        """Run `model`, whose weights have this `fingerprint`, over the planned steps that the table lacks."""
        options, world = self._options, self._world
        if not self.needs_model:
            return
        fingerprint = hash_json([fingerprint, options.config_overrides, options.load_in_4bit, options.seed])
        world.require_same({"the reference": fingerprint})
        if self._progress["model"] not in (None, fingerprint):
            raise UserError("The reference is not the one that this run began with. Restore it, or start a new run.")
        self._progress["model"] = fingerprint
        if options.dry_run or not any(map(self._count_steps_left, self._plans)):
            return
        if world.broadcast(self._path.exists()):
            self._load(self._path.read_bytes() if world.is_main else b"", fingerprint)
        num_left = sum(map(self._count_steps_left, self._plans))
        pause = 0.1 if sys.stderr.isatty() else 30  # spares a log file
        bar = tqdm(desc="reference", total=num_left, unit="step", disable=not world.is_main, mininterval=pause)
        with bar, defer_signals() as signals, model.evaluating():
            found, last_save = [], time.monotonic()
            for entries in self._run_steps(model, packing):
                found += entries
                bar.update()
                is_due, signal = world.agree(time.monotonic() - last_save > _SECONDS_BETWEEN_SAVES, signals.received)
                if is_due or signal:
                    self._save(found)
                    found, last_save = [], time.monotonic()
                if signal:
                    raise Stopped(signal, self._path, "Run the same command to go on.")
            self._save(found)

    def _run_steps(self, model: TokenLosses, packing: Packing) -> Iterable[list[tuple[int, float]]]:
        """Yield the new entries of each step, from all ranks. Training has the same batches, and so rounds alike."""
        for name, plan in self._plans.items():
            if not self._count_steps_left(name):
                continue
            start = plan.rows.state() if isinstance(plan.rows, RowStream) else None
            seen = self._progress["plans"].get(name, _UNSEEN)
            with contextlib.closing(plan.steps(seen["step"], seen["stream"], packing, self._world)) as steps:
                for step in steps:
                    batches = [*step.mismatched, *([] if seen["has_all_rows"] else step.micro_batches)]
                    scored = [self._score(model, batch) for batch in batches]
                    entries = [
                        entry
                        for pairs, logps in scored
                        for entry in zip(pairs.keys.ravel().tolist(), logps.flatten().tolist(), strict=True)
                    ]
                    has_all_rows = seen["has_all_rows"] or step.finished_epoch is not None
                    seen = {"step": step.number, "stream": step.stream_state, "has_all_rows": has_all_rows}
                    self._progress["plans"][name] = seen
                    yield [entry for own in self._world.gather(entries) for entry in own]
                    if not self._count_steps_left(name):
                        break
            if isinstance(plan.rows, RowStream) and start:
                plan.rows.restore(start)

    def _count_steps_left(self, name: str) -> int:
        """One epoch shows every reply. Only KTO, which mismatches them anew in each, needs the later ones."""
        plan, seen = self._plans[name], self._progress["plans"].get(name, _UNSEEN)
        num_steps = plan.num_steps
        if not isinstance(plan, KtoPlan):
            num_steps = 0 if seen["has_all_rows"] else min(num_steps, dataclasses.replace(plan, num_epochs=1).num_steps)
        has_ended = seen["stream"] is not None and seen["stream"]["epoch"] >= plan.num_epochs
        return 0 if has_ended else max(num_steps - seen["step"], 0)

    def _score(self, model: TokenLosses, batch: Batch) -> tuple[Pairs, Tensor]:
        pairs = Pairs(batch := batch.to(self._world.device), self._world)
        return pairs, pairs.sum(-model(batch))

    def _save(self, found: list[tuple[int, float]]) -> None:
        """Add entries to the table, and write it. Of a reply that comes twice, the first value stays."""
        if not all(math.isfinite(logp) for _, logp in found):
            raise UserError("The reference gives a reply no finite log-probability. Try --dtype bf16 or fp32.")
        keys = np.append(self._keys, np.array([key for key, _ in found], dtype=np.int64))
        self._keys, firsts = np.unique(keys, return_index=True)
        self._logps = np.append(self._logps, [logp for _, logp in found])[firsts]
        with self._world.together(), explain_write_failure(self._path):
            if self._world.is_main:
                write_atomically(self._path, self._dump())

    def _dump(self) -> bytes:
        plain, encrypted = io.BytesIO(), io.BytesIO()
        np.savez(plain, keys=self._keys, logps=self._logps, progress=json.dumps(self._progress))
        if self._cipher_key is None:
            return plain.getvalue()
        write_payload(plain.getvalue(), self._cipher_key, encrypted)
        return encrypted.getvalue()

    def _load(self, content: bytes, fingerprint: str | None) -> None:
        """Take rank 0's stored table, if it is whole and of the model with this `fingerprint`."""
        table, world = None, self._world
        if world.is_main:
            try:
                file = open_payload(io.BytesIO(content), self._cipher_key, "") if self._cipher_key else None
                with np.load(io.BytesIO(file.readall() if file else content)) as arrays:
                    table = arrays["keys"], arrays["logps"], json.loads(arrays["progress"].item())
            except (Damaged, zipfile.BadZipFile, OSError, ValueError, KeyError, EOFError, NotImplementedError):
                world.say("The reference's stored log-probabilities cannot be read, so they are computed again.")
        if (table := world.broadcast(table)) is None or fingerprint not in (None, table[2]["model"]):
            return
        if table[2]["version"] > VERSION:
            raise UserError(f"The reference's table has format version {table[2]['version']}. Upgrade shardtune.")
        if len(table[0]) >= len(self._keys):
            self._keys, self._logps, self._progress = table
            if fingerprint:
                world.say(f"Going on from the reference's log-probabilities in {self._path}.")


def _identify(number: int, plan: PairPlan) -> str:
    """Hash what decides a plan's steps. The rows that --eval_fraction holds out have the training set's fingerprint."""
    return hash_json([number > 0, plan.rows.fingerprint, plan.global_batch_size, plan.seed, isinstance(plan, KtoPlan)])
