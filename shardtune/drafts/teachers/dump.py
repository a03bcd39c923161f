"""Write and read a dump: a frozen dataset, plus dump.json and shards of the target model's outputs for its samples.

A shard holds `keys` (each sample's hash), `ends` (where its tokens end), and either hidden states (`final`, and `tap_N`
for each layer N that the draft reads) or the top-k next-token distribution (`top_ids` and `top_probabilities`).
Beside states it may hold `top`, each position's likeliest next token, which spares every epoch the target's head.
"""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save
from tqdm import tqdm

from shardtune.data.sample import Sample
from shardtune.drafts.loss import Mix
from shardtune.drafts.rows import hash_sample
from shardtune.drafts.target import States, Target
from shardtune.drafts.teachers.provider import StateProvider, StateReader, hash_target, require_same_target
from shardtune.errors import BAD_JSON, UserError, explain_errors
from shardtune.files.atomic import write_atomically
from shardtune.run.published import explain_write_failure

FORMAT_VERSION = 2  # in version 1, `target_hash` is only the sample of a fingerprint
MANIFEST = "dump.json"
_AGAIN = "Run the same dump command again."


def read_manifest(folder: Path) -> dict[str, Any]:
    with explain_errors(f"{folder / MANIFEST} is damaged", "Dump again, into a new folder.", BAD_JSON):
        manifest = json.loads((folder / MANIFEST).read_text())
        if manifest["format_version"] > FORMAT_VERSION:
            raise UserError(f"{folder} has format version {manifest['format_version']}. Upgrade shardtune to use it.")
        if not manifest["final_is_normed"]:
            raise UserError(f"{folder} holds states from before the final norm. Dump again.")
        return manifest


def name_shard(folder: Path, number: int) -> Path:
    return folder / f"shard_{number:06d}.safetensors"


def write_shards(folder: Path, shards: dict[int, list[Sample]], reader: StateReader, manifest: dict[str, Any]) -> None:
    taps, policy = manifest["taps"], manifest["policy"]
    for leftover in folder.glob(".*.partial"):  # the shard that a killed dump was writing
        leftover.unlink()
    for number, samples in tqdm(shards.items(), unit=" shards", mininterval=5):
        if policy:
            tensors = reader.read_policy(samples, Mix({}, policy["top_k"], policy["top_p"]), policy["temperature"])
        else:
            tensors = reader.read(samples, taps)
            tensors["top"] = reader.read_policy(samples, Mix({}, top_k=1), 1.0, tensors["final"])["top_ids"]
            parts = zip(taps, tensors.pop("taps").chunk(len(taps) or 1, dim=1), strict=False)
            tensors |= {f"tap_{tap}": part.contiguous() for tap, part in parts}
        tensors["keys"] = torch.tensor([hash_sample(sample) for sample in samples])
        tensors["ends"] = torch.from_numpy(np.cumsum([len(sample) for sample in samples]))
        with explain_write_failure(path := name_shard(folder, number)):
            write_atomically(path, save(tensors))


class Dumps(StateProvider):
    def __init__(self, folders: Sequence[Path]) -> None:
        self.manifests = {folder: read_manifest(folder) for folder in folders}
        policies = [manifest["policy"] for manifest in self.manifests.values()]
        if any(policy != policies[0] for policy in policies):
            raise UserError(
                "The dumps hold different things: states, or policies filtered in other ways. Use one kind."
            )
        self.policy, self.kind = policies[0], "sparse" if policies[0] else "states"
        self.places: dict[int, tuple[Path, int, int]] = {}
        for folder, manifest in self.manifests.items():
            for path in (name_shard(folder, number) for number in range(manifest["num_shards"])):
                if not path.exists():
                    raise UserError(f"{path} is missing. {_AGAIN}")
                with explain_errors(f"{path} is damaged", f"Remove it. {_AGAIN}"), safe_open(path, "pt") as shard:
                    keys, ends = shard.get_tensor("keys").tolist(), shard.get_tensor("ends").tolist()
                self.places |= {
                    key: (path, start, end) for key, start, end in zip(keys, [0, *ends], ends, strict=False)
                }

    def check_samples(self, samples: Iterable[Sample], name: str) -> None:
        if any(hash_sample(sample) not in self.places for sample in samples):
            raise UserError(f"{name} has rows that are in no dump. Dump them too, as with --eval_dataset.")

    def connect(self, target: Target, taps: Sequence[int]) -> None:
        super().connect(target, taps)
        for folder, manifest in self.manifests.items():
            require_same_target(manifest["target_hash"], hash_target(target), str(folder))
            if set(taps) - set(manifest["taps"]):
                raise UserError(
                    f"{folder} has the taps {manifest['taps']}, and this draft reads {list(taps)}. "
                    "Choose --taps among them, or dump again with this --method."
                )

    def fetch(self, samples: Sequence[Sample]) -> list[States]:
        return [self._read(*self.places[hash_sample(sample)]) for sample in samples]

    def _read(self, path: Path, start: int, end: int) -> States:
        with safe_open(path, "pt") as shard:
            if self.policy:
                return {name: shard.get_slice(name)[start:end] for name in ("top_ids", "top_probabilities")}
            final, *taps = (shard.get_slice(name)[start:end] for name in ("final", *(f"tap_{n}" for n in self.taps)))
            top = {"top": shard.get_slice("top")[start:end]} if "top" in shard.keys() else {}  # noqa: SIM118
        return {"taps": torch.cat([final[:, :0], *taps], dim=1), "final": final} | top
