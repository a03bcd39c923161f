"""The command `infer.py dump`."""

import json
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from shardtune.data import frozen
from shardtune.data.commands import write_splits
from shardtune.data.load import list_sources, load_datasets, settle_for_data
from shardtune.data.store import split_by_size
from shardtune.drafts.methods import METHODS
from shardtune.drafts.options import DumpOptions, ProducerOptions, choose_dump_options, take_defaults
from shardtune.drafts.plan import list_samples
from shardtune.drafts.settings import DraftSettings
from shardtune.drafts.target import Target, check_taps, load_served_target, load_target_format
from shardtune.drafts.teachers import dump
from shardtune.drafts.teachers.provider import StateReader, hash_target
from shardtune.drafts.teachers.served import produce
from shardtune.errors import UserError
from shardtune.files.atomic import write_atomically
from shardtune.files.sources import hash_source
from shardtune.model.files import fits
from shardtune.options.config_file import name_program
from shardtune.options.data import describe_selection
from shardtune.options.parse import parse_command
from shardtune.run.published import require_space
from shardtune.world import World, announce


def run_dump(argv: Sequence[str]) -> None:
    if choose_dump_options(argv) is ProducerOptions:
        served = parse_command(ProducerOptions, argv)
        count = produce(
            Path(served.teacher_dir or "").expanduser(), lambda: StateReader(load_served_target(served), served)
        )
        return print(f"The run has finished. This process answered {count:,} micro-batches.", file=sys.stderr)
    options = parse_command(DumpOptions, argv)
    folder, sources, world = options.folder, list_sources(options), World()
    if not (folder / frozen.MANIFEST).exists():  # else the dump goes on
        frozen.check_destination(folder)
    if any(source.protected for source in sources):
        raise UserError("A dump would show protected data in the clear: its states give the tokens away. Train online.")
    chat_format = load_target_format(options)
    options = settle_for_data(options, chat_format)
    train_set, eval_sets = load_datasets(options, chat_format, None, world)
    all_samples = (sample for rows in (train_set, *eval_sets.values()) for sample in list_samples(rows))
    shards = list(split_by_size(all_samples, len, options.shard_tokens))
    target = load_served_target(options)
    policy = (
        {"top_k": options.top_k, "top_p": options.top_p, "temperature": options.temperature} if options.top_k else None
    )
    manifest: dict[str, Any] = {
        "format_version": dump.FORMAT_VERSION, "target": options.model_name_or_path, "target_hash": hash_target(target),
        "encoding": frozen.describe_encoding(options, chat_format), "max_length": options.max_length,
        "data": describe_selection(options) | {"files": [hash_source(source) for source in sources]},
        "taps": _choose_taps(options.taps, options.method, target), "final_is_normed": True, "policy": policy,
        "dtype": str(target.head.dtype), "shard_tokens": options.shard_tokens, "num_shards": len(shards),
    }  # fmt: skip
    if (folder / dump.MANIFEST).exists():
        begun: dict[str, Any] = dump.read_manifest(folder) | {"format_version": dump.FORMAT_VERSION}
        if fits(begun["target_hash"], manifest["target_hash"]):
            begun |= {"target": manifest["target"], "target_hash": manifest["target_hash"]}  # it may have moved
        if key := next((key for key, value in begun.items() if manifest.get(key) != value), None):
            raise UserError(
                f"{folder} was begun with another {key}. Repeat that command, or choose another --output_dir."
            )
    missing = {number: samples for number, samples in enumerate(shards) if not dump.name_shard(folder, number).exists()}
    token_bytes = 8 * options.top_k if options.top_k else target.head[0].nbytes * (len(manifest["taps"]) + 1) + 4
    num_bytes = token_bytes * sum(len(sample) for samples in missing.values() for sample in samples)
    announce(f"{len(missing):,} of {len(shards):,} shards are to write: {num_bytes / 2**20:,.1f} MiB.")
    require_space(folder, num_bytes, "the dump", "Free some, dump fewer rows, or stream the states with --teacher_dir.")
    if options.dry_run:
        return None
    if not (folder / frozen.MANIFEST).exists():
        write_splits(options, chat_format, (train_set, eval_sets), None)
    write_atomically(folder / dump.MANIFEST, json.dumps(manifest, indent=2).encode())
    dump.write_shards(folder, missing, StateReader(target, options), manifest)
    quoted = shlex.quote(options.output_dir)
    return announce(f"Dumped. Train with: {name_program('draft')} --train_dataset {quoted} ...")


def _choose_taps(given: tuple[str, ...], method_names: Sequence[str], target: Target) -> list[int]:
    taps = set(DraftSettings(taps=given).tap_numbers)
    check_taps(sorted(taps), target, is_default=False)
    for method in (METHODS[name] for name in method_names if "taps" in METHODS[name].defaults):
        take_defaults(settings := DraftSettings(), method.defaults)
        with torch.device("meta"):
            taps.update(method.build(settings, target).taps)
    return sorted(taps)
