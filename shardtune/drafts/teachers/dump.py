"""Write and read the dumps of `infer.py dump`: a frozen dataset, plus dump.json and shards of the target's outputs.

A shard holds `keys` (each sample's hash), `ends` (where its tokens end), and either hidden states (`final`, and `tap_N`
for each layer N that the draft reads) or the top-k next-token distribution (`top_ids` and `top_probabilities`).
Beside states it may hold `top`, each position's likeliest next token, which spares every epoch the target's head.

An encrypted file is read only whole. So an encrypted dump has a file for each sample, and all the `keys` in one more.
"""

import itertools
import json
import shlex
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load, save
from torch import Tensor
from tqdm import tqdm

from shardtune.data import frozen
from shardtune.data.commands import write_splits
from shardtune.data.load import list_sources, load_datasets, settle_for_data
from shardtune.data.sample import Sample
from shardtune.data.store import split_by_size
from shardtune.drafts.loss import Mix
from shardtune.drafts.methods import METHODS
from shardtune.drafts.options import DumpOptions, ProducerOptions, choose_dump_options
from shardtune.drafts.rows import hash_sample, list_samples
from shardtune.drafts.settings import DraftSettings
from shardtune.drafts.target import States, Target, check_taps, load_served_target, load_target_format
from shardtune.drafts.teachers.provider import StateProvider, StateReader, hash_target, require_same_target
from shardtune.drafts.teachers.served import produce
from shardtune.errors import BAD_JSON, UserError, explain_errors
from shardtune.files.atomic import write_atomically
from shardtune.files.password import obtain_password
from shardtune.files.sources import hash_source
from shardtune.files.vault import KEY_FILE, Key, find_key, list_encrypted_models, open_key
from shardtune.model.files import fits
from shardtune.options.config_file import name_program
from shardtune.options.data import describe_selection
from shardtune.options.parse import parse_command
from shardtune.run.published import explain_write_failure, require_space
from shardtune.world import World, announce

# Version 3 is encrypted, so a plain dump is written as 2. In 1, `target_hash` is only the sample of a fingerprint.
FORMAT_VERSION = 3
MANIFEST, _KEYS = "dump.json", "keys.safetensors.age"
_AGAIN = "Run the same dump command again."
_Place = tuple[Path, slice, Key | None]  # of a sample's states


def list_dumps(datasets: Iterable[str]) -> list[Path]:
    folders = [Path(item).expanduser() for item in datasets]
    return [folder for folder in folders if (folder / MANIFEST).exists()]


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


def _name_sample(folder: Path, number: int) -> Path:
    return folder / f"sample_{number:08d}.safetensors.age"


def run_dump(argv: Sequence[str]) -> None:
    if choose_dump_options(argv) is ProducerOptions:
        served = parse_command(ProducerOptions, argv)
        if encrypted := list_encrypted_models(served):
            raise UserError(f"--teacher_dir would leave the states of {encrypted[0]} in the clear. Write a dump.")
        shared = Path(served.teacher_dir or "").expanduser()
        count = produce(shared, lambda: StateReader(load_served_target(served), served.micro_batch_tokens))
        print(f"The run has finished. This process answered {count:,} micro-batches.", file=sys.stderr)
    else:
        _write_dump(parse_command(DumpOptions, argv))


def _write_dump(options: DumpOptions) -> None:
    folder, sources, world = options.folder, list_sources(options), World()
    if not (folder / frozen.MANIFEST).exists():  # else the dump goes on
        frozen.check_destination(folder)
    password = obtain_password(options, sources, world)
    is_encrypted = any(source.protected for source in sources) or bool(list_encrypted_models(options))
    version = FORMAT_VERSION if is_encrypted else 2
    chat_format = load_target_format(options)
    options = settle_for_data(options, chat_format)
    train_set, eval_sets = load_datasets(options, chat_format, password, world)
    all_samples = (sample for rows in (train_set, *eval_sets.values()) for sample in list_samples(rows))
    shards = list(split_by_size(all_samples, len, options.shard_tokens))
    target = load_served_target(options)
    policy = None
    if options.top_k:
        policy = {"top_k": options.top_k, "top_p": options.top_p, "temperature": options.temperature}
    manifest: dict[str, Any] = {
        "format_version": version, "target": options.model_name_or_path, "target_hash": hash_target(target),
        "encoding": frozen.describe_encoding(options, chat_format), "max_length": options.max_length,
        "data": describe_selection(options) | {"files": [hash_source(source) for source in sources]},
        "taps": _choose_taps(options.taps, options.method, target), "final_is_normed": True, "policy": policy,
        "dtype": str(target.head.dtype), "shard_tokens": options.shard_tokens, "num_shards": len(shards),
    }  # fmt: skip
    if (folder / MANIFEST).exists():
        _require_same_dump(folder, manifest, is_encrypted)
    files = _name_files(folder, shards, is_encrypted)
    missing = {paths: samples for paths, samples in zip(files, shards, strict=True) if not all(map(Path.exists, paths))}
    token_bytes = 8 * options.top_k if options.top_k else target.head[0].nbytes * (len(manifest["taps"]) + 1) + 4
    num_bytes = token_bytes * sum(len(sample) for samples in missing.values() for sample in samples)
    announce(f"{len(missing):,} of {len(shards):,} shards are to write: {num_bytes / 2**20:,.1f} MiB.")
    require_space(folder, num_bytes, "the dump", "Free some, dump fewer rows, or stream the states with --teacher_dir.")
    if options.dry_run:
        return
    if not (folder / frozen.MANIFEST).exists():
        write_splits(options, chat_format, (train_set, eval_sets), password)
    key = _begin_encrypted(folder, shards, password) if is_encrypted and password else None
    write_atomically(folder / MANIFEST, json.dumps(manifest, indent=2).encode())
    _write_shards(folder, missing, StateReader(target, options.micro_batch_tokens), manifest, key)
    quoted = shlex.quote(options.output_dir)
    announce(
        f"{'Dumped, encrypted' if key else 'Dumped'}. Train with: {name_program('draft')} --train_dataset {quoted} ..."
    )


def _require_same_dump(folder: Path, manifest: dict[str, Any], is_encrypted: bool) -> None:
    """Refuse to go on with a dump that another command began."""
    begun = read_manifest(folder) | {"format_version": manifest["format_version"]}
    if is_encrypted != (folder / KEY_FILE).exists():
        raise UserError(f"{folder} and this command differ in what is encrypted. Choose another --output_dir.")
    if fits(begun["target_hash"], manifest["target_hash"]):
        begun |= {"target": manifest["target"], "target_hash": manifest["target_hash"]}  # it may have moved
    if name := next((name for name, value in begun.items() if manifest.get(name) != value), None):
        raise UserError(f"{folder} was begun with another {name}. Repeat that command, or choose another --output_dir.")


def _name_files(folder: Path, shards: list[list[Sample]], is_encrypted: bool) -> list[tuple[Path, ...]]:
    if not is_encrypted:
        return [(name_shard(folder, number),) for number in range(len(shards))]
    numbers = itertools.count()
    return [tuple(_name_sample(folder, next(numbers)) for _ in samples) for samples in shards]


def _begin_encrypted(folder: Path, shards: list[list[Sample]], password: str) -> Key:
    with explain_write_failure(folder):
        if not (folder / KEY_FILE).exists():
            write_atomically(folder / KEY_FILE, Key.generate(password).sealed)
        key = open_key(folder, password)
        keys = torch.tensor([hash_sample(sample) for samples in shards for sample in samples])
        write_atomically(folder / _KEYS, key.encrypt(save({"keys": keys})))
    return key


def _choose_taps(given: tuple[str, ...], method_names: Sequence[str], target: Target) -> list[int]:
    taps = set(DraftSettings(taps=given).tap_numbers)
    check_taps(sorted(taps), target, is_default=False)
    for method in (METHODS[name] for name in method_names if "taps" in METHODS[name].defaults):
        with torch.device("meta"):
            taps.update(method.build(method.make_default_settings(), target).taps)
    return sorted(taps)


def _write_shards(
    folder: Path, shards: dict[tuple[Path, ...], list[Sample]], reader: StateReader, manifest: dict[str, Any],
    key: Key | None,
) -> None:  # fmt: skip
    taps, policy = manifest["taps"], manifest["policy"]
    for leftover in folder.glob(".*.partial"):  # the shard that a killed dump was writing
        leftover.unlink()
    for paths, samples in tqdm(shards.items(), unit=" shards", mininterval=5):
        tensors = reader.read(samples, taps)
        if policy:
            mix = Mix({}, policy["top_k"], policy["top_p"])
            tensors = reader.read_policy(samples, tensors["final"], mix, policy["temperature"])
        else:
            tensors["top"] = reader.read_policy(samples, tensors["final"], Mix({}, top_k=1), 1.0)["top_ids"]
            parts = zip(taps, tensors.pop("taps").chunk(len(taps) or 1, dim=1), strict=False)
            tensors |= {f"tap_{tap}": part.contiguous() for tap, part in parts}
        ends = np.cumsum([len(sample) for sample in samples])
        with explain_write_failure(paths[0]):
            if key:
                for path, start, end in zip(paths, [0, *ends], ends, strict=False):
                    write_atomically(path, key.encrypt(save({name: tensors[name][start:end] for name in tensors})))
            else:
                keys = torch.tensor([hash_sample(sample) for sample in samples])
                write_atomically(paths[0], save(tensors | {"keys": keys, "ends": torch.from_numpy(ends)}))


class Dumps(StateProvider):
    def __init__(self, folders: Sequence[Path]) -> None:
        self.manifests = {folder: read_manifest(folder) for folder in folders}
        policies = [manifest["policy"] for manifest in self.manifests.values()]
        if any(policy != policies[0] for policy in policies):
            raise UserError(
                "The dumps hold different things: states, or policies filtered in other ways. Use one kind."
            )
        self.policy, self.kind = policies[0], "sparse" if policies[0] else "states"
        self.places: dict[int, _Place] = {}
        for folder, manifest in self.manifests.items():
            is_encrypted = manifest["format_version"] >= 3
            self.places |= _list_encrypted(folder) if is_encrypted else _list_plain(folder, manifest["num_shards"])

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

    def _read(self, path: Path, rows: slice, key: Key | None) -> States:
        if key:
            stored = load(key.read(path).getvalue())
            return self._choose(stored.keys(), stored.__getitem__)
        with safe_open(path, "pt") as shard:
            return self._choose(shard.keys(), lambda name: shard.get_slice(name)[rows])

    def _choose(self, names: Collection[str], read: Callable[[str], Tensor]) -> States:
        if self.policy:
            return {name: read(name) for name in ("top_ids", "top_probabilities")}
        final, *taps = (read(name) for name in ("final", *(f"tap_{n}" for n in self.taps)))
        top = {"top": read("top")} if "top" in names else {}
        return {"taps": torch.cat([final[:, :0], *taps], dim=1), "final": final} | top


def _list_plain(folder: Path, num_shards: int) -> dict[int, _Place]:
    places: dict[int, _Place] = {}
    for path in (_require(name_shard(folder, number)) for number in range(num_shards)):
        with explain_errors(f"{path} is damaged", f"Remove it. {_AGAIN}"), safe_open(path, "pt") as shard:
            keys, ends = shard.get_tensor("keys").tolist(), shard.get_tensor("ends").tolist()
        spans = zip(keys, [0, *ends], ends, strict=False)
        places |= {key: (path, slice(start, end), None) for key, start, end in spans}
    return places


def _list_encrypted(folder: Path) -> dict[int, _Place]:
    key = find_key(folder)
    hashes = load(key.read(_require(folder / _KEYS)).getvalue())["keys"].tolist()
    return {each: (_require(_name_sample(folder, number)), slice(None), key) for number, each in enumerate(hashes)}


def _require(path: Path) -> Path:
    if not path.exists():
        raise UserError(f"{path} is missing. {_AGAIN}")
    return path
