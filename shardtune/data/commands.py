"""The commands that show and freeze tokenised data."""

import itertools
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from shardtune.cli import parse_command
from shardtune.data.dataset import IGNORED, SupervisedDataset
from shardtune.data.entries import find_entry, open_entries
from shardtune.data.frozen import check_destination, describe_encoding, write_frozen
from shardtune.data.load import Datasets, list_sources, load_datasets
from shardtune.data.options import FreezeOptions, InspectOptions
from shardtune.data.sample import Sample
from shardtune.data.store import Store
from shardtune.data.text import count_common
from shardtune.data.tokenizer import RowFormat, load_chat_format
from shardtune.errors import UserError
from shardtune.files.password import obtain_password
from shardtune.world import World

_NUM_TRIAL_STEPS = 50
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def run_inspect(argv: Sequence[str]) -> None:
    options = parse_command(InspectOptions, argv)
    world, entries = World(), [find_entry(item) for item in options.file]
    chat_format = load_chat_format(require_tokenizer(options.tokenizer_path), options, takes_weights=True)
    password = obtain_password(options, [source for entry in entries for source in entry.sources], world)
    stores = [part.store for part in open_entries(entries, options, chat_format, password, world)]
    dataset = SupervisedDataset.from_stores(stores, None, bool(options.mask_mode), {})
    print_lines(_dump(dataset) if options.json else _summarise(dataset, stores, chat_format.tokenizer, options))


def print_lines(lines: Iterable[str]) -> None:
    try:
        for line in lines:
            print(line)
        sys.stdout.flush()
    except BrokenPipeError:  # `| head` has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def run_freeze(argv: Sequence[str]) -> None:
    options = parse_command(FreezeOptions, argv)
    check_destination(options.folder)
    chat_format = load_chat_format(require_tokenizer(options.tokenizer_path), options, takes_weights=True)
    freeze(options, chat_format, obtain_password(options, list_sources(options), World()))


def freeze(options: FreezeOptions, row_format: RowFormat, password: str | None) -> None:
    sizes = write_splits(options, row_format, load_datasets(options, row_format, password, World()), password)
    print(f"froze {sizes}. Train with --train_dataset {options.output_dir}", file=sys.stderr)


def write_splits(options: FreezeOptions, row_format: RowFormat, datasets: Datasets, password: str | None) -> str:
    """Write the frozen folder, and describe what it holds."""
    train, eval_sets = datasets
    assert isinstance(train, SupervisedDataset)
    splits = [("train", train), *eval_sets.items()]
    signature = describe_encoding(options, row_format)
    made_from = [{key: value for key, value in data.fingerprint.items() if key not in signature} for _, data in splits]
    protected = any(source.protected for source in list_sources(options))
    rows = [(name, map(dataset.locate, range(len(dataset)))) for name, dataset in splits]
    write_frozen(options.folder, rows, signature, made_from, password if protected else None, row_format.extras)
    return ", ".join(f"{name} {len(dataset):,} rows" for name, dataset in splits) + ", encrypted" * protected


def require_tokenizer(path: str | None) -> str:
    if path is None:
        raise UserError("--tokenizer_path is required: the folder or Hub name of the model that you will train.")
    return path


def _dump(dataset: SupervisedDataset) -> Iterator[str]:
    for row in range(len(dataset)):
        for sample in dataset.samples(row):
            ids, labels = sample.input_ids.tolist(), np.where(sample.trained, sample.input_ids, IGNORED).tolist()
            line = {"row": dataset.locate(row)[1], "input_ids": ids, "labels": labels}
            weights = [] if sample.weights is None else [float(f"{w:.6g}") for w in sample.token_weights.tolist()]
            yield json.dumps(line | ({"weights": weights} if set(weights) - {0, 1} else {}))


def _summarise(
    dataset: SupervisedDataset, stores: list[Store], tokenizer: Any, options: InspectOptions
) -> Iterator[str]:
    lengths = np.concatenate([Store(store.content, by_sequence=True).measure_rows() for store in stores])
    if any(store.tally.counts["weights"] for store in stores):  # those are stored among the tokens
        lengths = np.array([len(sample) for row in range(len(dataset)) for sample in dataset.samples(row)])
    if options.mask_mode:
        num_labels = sum(sample.num_labels for row in range(len(dataset)) for sample in dataset.samples(row))
    else:
        num_labels = sum(store.num_labels for store in stores)
    shortest, median, high, longest = np.percentile(lengths, [0, 50, 95, 100], method="higher")
    shared = _measure_sharing(dataset, options.global_batch_size, options.seed)
    yield f"rows       {len(dataset):,}"
    yield f"sequences  {len(lengths):,}"
    yield f"tokens     {lengths.sum():,}, of which {num_labels:,} are labels ({num_labels / lengths.sum():.0%})"
    yield f"length     shortest {shortest:,}, median {median:,}, 95% within {high:,}, longest {longest:,}"
    yield f"shared     {shared:.0%} of the tokens in a step of {options.global_batch_size} rows repeat a prefix"
    coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    marks = ("\x1b[32m", "\x1b[0m") if coloured else ("[[", "]]")
    for row in range(min(options.num_shown, len(dataset))):
        for sample in dataset.samples(row):
            yield f"\nrow {dataset.locate(row)[1]}, {len(sample)} tokens, with {marks[0]}labels{marks[1]} marked:"
            yield _mark_labels(sample, tokenizer, marks)


def _measure_sharing(dataset: SupervisedDataset, batch_size: int, seed: int) -> float:
    """Return the share of tokens that a prefix tree saves, over a few shuffled steps."""
    count = min(len(dataset), batch_size * _NUM_TRIAL_STEPS)
    rows = np.random.default_rng(seed).choice(len(dataset), count, replace=False).tolist()
    num_tokens = num_shared = 0
    for start in range(0, count, batch_size):
        step = sorted(s.input_ids.tolist() for row in rows[start : start + batch_size] for s in dataset.samples(row))
        num_tokens += sum(map(len, step))
        num_shared += sum(count_common(*pair) for pair in itertools.pairwise(step))
    return num_shared / num_tokens


def _mark_labels(sample: Sample, tokenizer: Any, marks: tuple[str, str]) -> str:
    parts = []
    tokens = zip(sample.input_ids.tolist(), sample.token_weights.tolist(), strict=True)
    for weight, run in itertools.groupby(tokens, lambda pair: pair[1]):
        text = show_tokens([token for token, _ in run], tokenizer)
        parts.append(marks[0] + text + marks[1] + f"<x{weight:.6g}>" * (weight != 1) if weight else text)
    return "".join(parts)


def show_tokens(token_ids: list[int], tokenizer: Any) -> str:
    text = tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)
    return _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], text)  # data must not steer the terminal
