"""The reference model's log-probability of each reply: computed once before step 1, and kept with the checkpoints.

A reply is found by a hash of its tokens, so the table serves any epoch, number of ranks, eval set or stream.
It is stored as NumPy's .npz: `keys` (sorted), `logps`, and JSON with the `version`, the fingerprint of the `model`, the
`dtype`, a hash of the `settings`, and how far each of the `plans` has been read. Version 1 has neither `dtype` nor
`settings`, and only the sample of a fingerprint. A protected run keeps it in an age file.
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
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from shardtune.data.batching.dealing import Packing
from shardtune.data.batching.packing import Batch, send
from shardtune.data.load import list_sources
from shardtune.data.stream import RowStream
from shardtune.data.tokenizer import hash_json
from shardtune.errors import Stopped, UserError
from shardtune.files.age import is_age, open_payload
from shardtune.files.atomic import write_atomically
from shardtune.files.encryption import decrypt_bytes, derive_secret, encrypt_bytes
from shardtune.model.files import fits
from shardtune.model.token_losses import TokenLosses
from shardtune.preferences.options import PreferenceOptions
from shardtune.preferences.pairs import KtoPlan, PairPlan, Pairs
from shardtune.preferences.reference_model import identify_model
from shardtune.run.checkpoints.resume import Resume
from shardtune.run.folder import OutputFolder
from shardtune.run.published import explain_write_failure
from shardtune.run.signals import defer_signals
from shardtune.world import World, announce

VERSION = 2
_SECONDS_BETWEEN_SAVES, _SECONDS_BETWEEN_ENCRYPTED_SAVES = 30, 120  # each of those runs scrypt
_UNSEEN = {"step": 0, "stream": None, "has_all_rows": False}
_Table = tuple[np.ndarray, np.ndarray, dict[str, Any]]  # keys, log-probabilities and progress


class Reference(contextlib.AbstractContextManager["Reference"]):
    """Every rank must create it and call `compute`. Until a checkpoint has the table, it is in reference.partial."""

    def __init__(
        self, plans: Iterable[PairPlan], resume: Resume, password: str | None, options: PreferenceOptions,
        folder: OutputFolder, world: World,
    ) -> None:  # fmt: skip
        self._plans = {_identify(number, plan): plan for number, plan in enumerate(plans) if options.uses_reference}
        self._path, self._options, self._world = folder.path / "reference.partial", options, world
        self._folder, self._overwrites = folder, resume.options.overwrite_output_dir
        self._keys, self._logps = np.zeros(0, np.int64), np.zeros(0)
        dtype = str(options.compute_dtype(world.device)).removeprefix("torch.")
        self._progress: dict[str, Any] = {"version": VERSION, "model": None, "dtype": dtype, "plans": {}}
        self._protected = [source.path for source in list_sources(options) if source.protected]
        self._password = (password or world.password) if self._protected or world.key else None
        saved = resume.read_constants().get("reference")
        if resume.checkpoint and saved is not None and (table := self._read(saved.numpy().tobytes())):
            self._keys, self._logps, progress = table
            self._progress |= progress | {"version": VERSION, "dtype": dtype}
            if (before := progress.get("dtype") or resume.checkpoint.state.choices["dtype"]) != dtype:
                self._forget(f"were computed in {before}")
        earlier = resume.checkpoint.state.options if resume.checkpoint else resume.state.options
        source = {name: value for name, value in resume.state.options.items() if name.startswith("ref_")}
        self._has_moved = world.broadcast(any(earlier.get(name, value) != value for name, value in source.items()))

    def __exit__(self, _: Any, error: BaseException | None, __: Any) -> None:
        if self._world.is_main and not self._options.dry_run and (error is None or isinstance(error, Stopped)):
            self._path.unlink(missing_ok=True)

    @property
    def needs_model(self) -> bool:
        """Whether the table lacks anything, or a named reference has a new path or commit to check."""
        return self._has_moved or any(map(self._count_steps_left, self._plans))

    def look_up(self, pairs: Pairs) -> Tensor:
        """Return [pairs, 2]. It is 0 for a missing side, and for the losses that have no reference."""
        logps = np.zeros(pairs.keys.shape)
        is_wanted = (pairs.keys != 0) & bool(self._plans)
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
            with model.evaluating(as_shipped=False):
                for batch in mismatched:
                    pairs, logps = self._score(model, batch)
                    sums += torch.stack([(logps - self.look_up(pairs)).sum(), pairs.is_present.sum()])
            dist.all_reduce(sums)
        return (sums[0] / sums[1].clamp(min=1)).clamp(min=0)

    def name_constants(self) -> dict[str, Tensor]:
        """Return what checkpoints keep, on rank 0."""
        if not self._options.dry_run and any(map(self._count_steps_left, self._plans)):
            raise UserError("The reference lacks some replies. Call reference.compute before Checkpoints.")
        if not (self._plans and self._world.is_main):
            return {}
        content = self._dump(None if self._world.key else self._password)  # with a key, all constants are encrypted
        return {"reference": torch.frombuffer(bytearray(content), dtype=torch.uint8)}

    def compute(self, model: TokenLosses, packing: Packing, fingerprint: str) -> None:
        """Run `model`, whose weights have this `fingerprint`, over the planned steps that the table lacks."""
        options, world = self._options, self._world
        if not self._plans:
            return
        if self._folder.has_begun:
            raise UserError("Compute the reference before Checkpoints, which may load trained weights into the model.")
        identity = identify_model(model.model, fingerprint, options)
        world.require_same({"the reference": identity})
        if self._progress["model"] and not fits(self._progress["model"], identity["model"]):
            raise UserError("The reference is not the one that this run began with. Restore it, or start a new run.")
        if self._progress.get("settings", identity["settings"]) != identity["settings"]:
            self._forget("belong to another config of the model")
        self._progress |= identity
        if options.dry_run or not any(map(self._count_steps_left, self._plans)):
            return
        if world.broadcast(self._path.exists()) and not self._overwrites:
            self._take_partial(model, packing)
        num_left = sum(map(self._count_steps_left, self._plans))
        pause = 0.1 if sys.stderr.isatty() else 30  # spares a log file
        bar = tqdm(desc="reference", total=num_left, unit="step", disable=not world.is_main, mininterval=pause)
        with bar, defer_signals() as signals, model.evaluating(as_shipped=False):
            found, last_save = [], time.monotonic()
            seconds = _SECONDS_BETWEEN_ENCRYPTED_SAVES if self._password else _SECONDS_BETWEEN_SAVES
            for entries in self._run_steps(model, packing):
                found += entries
                bar.update()
                is_due, signal = world.agree(time.monotonic() - last_save > seconds, signals.received)
                if is_due or signal:
                    self._save(found)
                    found, last_save = [], time.monotonic()
                if signal:
                    again = "start the pass again" if self._overwrites else "go on"
                    raise Stopped(signal, self._path, f"Run the same command to {again}.")
            self._save(found)

    def _forget(self, reason: str) -> None:
        announce(f"The reference's stored log-probabilities {reason}, so they are computed again.")
        self._keys, self._logps, self._progress["plans"] = self._keys[:0], self._logps[:0], {}

    def _take_partial(self, model: TokenLosses, packing: Packing) -> None:
        """Go on from reference.partial, if it is further along, and of the same model, settings and training set."""
        table = self._read(self._path.read_bytes() if self._world.is_main else b"")
        if table is None:
            return
        (keys, logps, stored), ours = table, self._progress
        is_same = fits(stored["model"], ours["model"]) and next(iter(self._plans)) in stored["plans"]
        is_same &= all(stored.get(name, ours[name]) == ours[name] for name in ("dtype", "settings"))
        if is_same and len(keys) >= len(self._keys) and (stored["version"] > 1 or self._agrees(model, packing, table)):
            self._keys, self._logps, ours["plans"] = keys, logps, stored["plans"]
            announce(f"Going on from the reference's log-probabilities in {self._path}.")

    def _agrees(self, model: TokenLosses, packing: Packing, table: _Table) -> bool:
        """Return whether the model gives the table's values for step 1. Version 1 says too little of its origin."""
        plan, (keys, logps, _) = next(iter(self._plans.values())), table
        with self._open_steps(plan, _UNSEEN, packing) as steps, model.evaluating(as_shipped=False):
            entries = self._list_entries(model, next(steps).micro_batches)
        entries = [(key, logp) for key, logp in entries if key]
        places = np.searchsorted(keys[:-1], [key for key, _ in entries])
        return all(self._world.gather(np.allclose(logps[places], [logp for _, logp in entries], rtol=1e-5, atol=0)))

    @contextlib.contextmanager
    def _open_steps(self, plan: PairPlan, seen: dict[str, Any], packing: Packing) -> Iterator[Any]:
        """Yield the steps after those `seen`, and then put a stream back where it stood."""
        start = plan.rows.state() if isinstance(plan.rows, RowStream) else None
        with contextlib.closing(plan.steps(seen["step"], seen["stream"], packing, self._world)) as steps:
            yield steps
        if isinstance(plan.rows, RowStream) and start:
            plan.rows.restore(start)

    def _list_entries(self, model: TokenLosses, batches: Sequence[Batch]) -> list[tuple[int, float]]:
        scored = [self._score(model, batch) for batch in batches]  # all of them, before any waits for the GPU
        entries: list[tuple[int, float]] = []
        for pairs, logps in scored:
            entries += zip(pairs.keys.ravel().tolist(), logps.flatten().tolist(), strict=True)
        return entries

    def _run_steps(self, model: TokenLosses, packing: Packing) -> Iterable[list[tuple[int, float]]]:
        """Yield the new entries of each step, from all ranks. Training has the same batches, and so rounds alike."""
        for name, plan in self._plans.items():
            if not self._count_steps_left(name):
                continue
            seen = self._progress["plans"].get(name, _UNSEEN)
            with self._open_steps(plan, seen, packing) as steps:
                for step in steps:
                    batches = step.mismatched if seen["has_all_rows"] else [*step.mismatched, *step.micro_batches]
                    entries = self._list_entries(model, batches)
                    has_all_rows = seen["has_all_rows"] or step.finished_epoch is not None
                    seen = {"step": step.number, "stream": step.stream_state, "has_all_rows": has_all_rows}
                    self._progress["plans"][name] = seen
                    yield [entry for own in self._world.gather(entries) for entry in own]
                    if not self._count_steps_left(name):
                        break

    def _count_steps_left(self, name: str) -> int:
        """One epoch shows every reply. Only KTO, which mismatches them anew in each, needs the later ones."""
        plan, seen = self._plans[name], self._progress["plans"].get(name, _UNSEEN)
        num_steps = plan.num_steps
        if not isinstance(plan, KtoPlan):
            num_steps = 0 if seen["has_all_rows"] else min(num_steps, dataclasses.replace(plan, num_epochs=1).num_steps)
        has_ended = seen["stream"] is not None and seen["stream"]["epoch"] >= plan.num_epochs
        return 0 if has_ended else max(num_steps - seen["step"], 0)

    def _score(self, model: TokenLosses, batch: Batch) -> tuple[Pairs, Tensor]:
        batch = batch.to(self._world.device)
        pairs = Pairs(batch, self._world)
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
                write_atomically(self._path, self._dump(self._password))

    def _dump(self, password: str | None) -> bytes:
        np.savez(plain := io.BytesIO(), keys=self._keys, logps=self._logps, progress=json.dumps(self._progress))
        return encrypt_bytes(plain.getvalue(), password) if password else plain.getvalue()

    def _decrypt(self, content: bytes) -> bytes:
        if is_age(content):
            return decrypt_bytes(content, self._world.password or self._password or "", "")
        if content.startswith(b"PK\x03\x04") or not self._protected:
            return content
        # Earlier releases wrote a bare payload.
        key = hmac.digest(derive_secret(self._protected[0], self._password), b"reference", "sha256")
        return open_payload(io.BytesIO(content), key, "").readall()

    def _read(self, content: bytes) -> _Table | None:
        """Return rank 0's stored table on every rank, if it is whole."""
        table, world = None, self._world
        if world.is_main:
            try:
                with np.load(io.BytesIO(self._decrypt(content))) as arrays:
                    table = arrays["keys"], arrays["logps"], json.loads(arrays["progress"].item())
            except (UserError, zipfile.BadZipFile, OSError, ValueError, KeyError, EOFError, NotImplementedError):
                announce("The reference's stored log-probabilities cannot be read, so they are computed again.")
        if (table := world.broadcast(table)) and table[2]["version"] > VERSION:
            raise UserError(f"The reference's table has format version {table[2]['version']}. Upgrade shardtune.")
        return table


def _identify(number: int, plan: PairPlan) -> str:
    """Hash what decides a plan's steps. The rows that --eval_fraction holds out have the training set's fingerprint."""
    return hash_json([number > 0, plan.rows.fingerprint, plan.global_batch_size, plan.seed, isinstance(plan, KtoPlan)])
