"""Where the target's hidden states come from when training does not load its layers, and how they are computed."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardtune.data.batching.dealing import assign
from shardtune.data.batching.packing import pack
from shardtune.data.sample import Sample
from shardtune.drafts.loss import Mix, count_rows
from shardtune.drafts.rows import trace_samples
from shardtune.drafts.target import States, Target
from shardtune.errors import UserError
from shardtune.model.fast_path import prove_for_inference
from shardtune.model.files import fits
from shardtune.model.token_losses import TokenLosses
from shardtune.world import World

NO_ADAPTER = "Without its layers, a target cannot be an adapter. Give its merged/ as --model_name_or_path."


class StateProvider(contextlib.AbstractContextManager["StateProvider"]):
    """Supplies the target's outputs for each sample, in place of running its layers. It is a context manager."""

    kind = "states"  # or "sparse"
    taps: Sequence[int] = ()

    def check_samples(self, samples: Iterable[Sample], name: str) -> None:
        """Refuse a dataset that it cannot teach."""

    def connect(self, target: Target, taps: Sequence[int]) -> None:
        """Refuse another target than the one that it comes from, or taps that it lacks."""
        self.taps = taps

    def announce(self, samples: Sequence[Sample]) -> None:
        """Learn, a step ahead and on another thread, of a list that `fetch` will be given."""

    def fetch(self, samples: Sequence[Sample]) -> list[States]:
        raise NotImplementedError

    def __exit__(self, *_: Any) -> None:
        pass


def hash_target(target: Target) -> str:
    if target.files_hash is None:
        raise UserError(NO_ADAPTER)
    return f"{target.files_hash}:{target.hash_files(World())}"


def require_same_target(theirs: str, ours: str, where: str) -> None:
    if not fits(theirs, ours):
        raise UserError(f"{where} comes from another target than --model_name_or_path. Give both the same.")


class _Headless(TokenLosses):
    fuses_loss = False


class StateReader:
    """Runs a target alone, on one device and by the fast path, for its hidden states."""

    def __init__(self, target: Target, micro_batch_tokens: int | None) -> None:
        self.target, self.device = target, target.head.device
        world, budget = World(device=self.device), micro_batch_tokens or (8192 if target.head.is_cuda else 1024)
        self.objective = _Headless(target.model, None, target.head.dtype, world)
        self.packing = prove_for_inference(self.objective, budget)

    @torch.no_grad()
    def read(self, samples: Sequence[Sample], taps: Sequence[int]) -> States:
        """Return the samples' states end to end, on the CPU."""
        batching, (parts,) = assign(samples, self.packing, 1)
        found: dict[int, States] = {}
        for part in parts:
            batch = pack([samples[index] for index in part.indices], batching)
            with self.target.tap(taps) as states:
                self.objective.run_model(batch.to(self.device))
            states = {name: value.cpu() for name, value in states.items()}
            for index, places in zip(part.indices, trace_samples(batch), strict=True):
                found[index] = {name: value[places] for name, value in states.items()}
        return {name: torch.cat([found[index][name] for index in range(len(samples))]) for name in ("taps", "final")}

    @torch.no_grad()
    def read_policy(self, samples: Sequence[Sample], final: Tensor, mix: Mix, temperature: float) -> States:
        """Return the filtered distribution of each supervised token, at the token before it."""
        head = self.target.model.get_output_embeddings()
        shape = (len(final), min(mix.top_k, len(self.target.head)))
        ids, probabilities = torch.zeros(shape, dtype=torch.int32), torch.zeros(shape)
        before = torch.cat([torch.from_numpy(sample.trained) for sample in samples]).nonzero()[:, 0] - 1
        for places in before.split(count_rows(len(self.target.head), self.device.type)):
            top = mix.filter(self.objective.squash.apply(head(final[places].to(self.device)).float()) / temperature)
            ids[places], probabilities[places] = top[0].int().cpu(), top[1].cpu()
        return {"top_ids": ids, "top_probabilities": probabilities}
