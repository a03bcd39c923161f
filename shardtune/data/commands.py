"""The commands that show and freeze tokenised data."""

import collections
import itertools
import json
import math
import os
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from shardtune.data.dataset import IGNORED, SupervisedDataset
from shardtune.data.frozen import check_destination, describe_encoding, write_frozen
from shardtune.data.load import Datasets, list_sources, load_datasets, reads_protected, settle_for_data
from shardtune.data.overlap import describe_overlap
from shardtune.data.pairs import PairFormat, choose_format
from shardtune.data.sample import Sample, write_pictures
from shardtune.data.tally import describe_losses, restore_lengths
from shardtune.data.text import count_common
from shardtune.data.tokenizer import ChatFormat, RowFormat, load_chat_format
from shardtune.errors import UserError, escape_controls, say
from shardtune.files.password import obtain_password
from shardtune.options.data import DatasetOptions, FreezeOptions, InspectOptions
from shardtune.options.parse import parse_command
from shardtune.world import World

_NUM_TRIAL_STEPS = 50
_NUM_BINS, _BAR_WIDTH = 8, 40
_SIDES = ("chosen", "rejected")


def run_inspect(
    argv: Sequence[str],
    cls: type[InspectOptions] = InspectOptions,
    extend: Callable[[ChatFormat], ChatFormat] | None = None,  # to a script's own kind of row
) -> None:
    options = parse_command(cls, argv)
    chat_format = load_chat_format(require_tokenizer(options.find_tokenizer()), options, True, options.find_revision())
    password = obtain_password(options, list_sources(options), World())
    chat_format = extend(chat_format) if extend else choose_format(chat_format, options, password)
    options = settle_for_data(options, chat_format)
    rows, has_sides = load_training_rows(options, chat_format, password), isinstance(chat_format, PairFormat)
    if options.json:
        return print_lines(_dump(rows, has_sides))
    if rows.count_cuts()["unmeasured"]:
        print("Tokenising again, to measure every row that is cut.", file=sys.stderr)
        rows = load_training_rows(options.replace(measures_every_cut=True), chat_format, password)
    shown = _show_rows(rows, chat_format.tokenizer, has_sides, options.num_shown)
    print_lines(itertools.chain(_summarise(rows, options), shown))


def load_training_rows(options: DatasetOptions, row_format: RowFormat, password: str | None) -> SupervisedDataset:
    rows, _ = load_datasets(options, row_format, password, World())
    assert isinstance(rows, SupervisedDataset)
    return rows


def print_lines(lines: Iterable[str]) -> None:
    try:
        for line in lines:
            print(line)
        sys.stdout.flush()
    except BrokenPipeError:  # `| head` has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def run_freeze(argv: Sequence[str], cls: type[FreezeOptions] = FreezeOptions) -> None:
    options = parse_command(cls, argv)
    check_destination(options.folder)
    chat_format = load_chat_format(require_tokenizer(options.tokenizer_path), options, takes_weights=True)
    password = obtain_password(options, list_sources(options), World())
    freeze(options, choose_format(chat_format, options, password), password)


def freeze(options: FreezeOptions, row_format: RowFormat, password: str | None) -> None:
    options = settle_for_data(options, row_format)
    datasets = load_datasets(options, row_format, password, World())
    if losses := describe_losses(datasets[0].count_cuts(), options):  # training on the folder can no longer tell
        say(f"warning: {losses}")
    sizes = write_splits(options, row_format, datasets, password)
    say(f"froze {sizes}. Train with --train_dataset {shlex.quote(str(options.output_dir))}")


def write_splits(options: FreezeOptions, row_format: RowFormat, datasets: Datasets, password: str | None) -> str:
    """Write the frozen folder, and describe what it holds."""
    train, eval_sets = datasets
    assert isinstance(train, SupervisedDataset)
    splits = [("train", train), *eval_sets.items()]
    signature = describe_encoding(options, row_format)
    made_from = [{key: value for key, value in data.fingerprint.items() if key not in signature} for _, data in splits]
    protected = reads_protected(options)
    rows = [(name, map(dataset.locate, range(len(dataset)))) for name, dataset in splits]
    write_frozen(options.folder, rows, signature, made_from, password if protected else None, row_format.extras)
    sizes = ", ".join(f"{name} {len(dataset):,} rows" for name, dataset in splits)
    return f"{sizes}, encrypted" if protected else sizes


def require_tokenizer(path: str | None) -> str:
    if path is None:
        raise UserError("--tokenizer_path is required: the folder or Hub name of the model that you will train.")
    return path


def _dump(dataset: SupervisedDataset, has_sides: bool) -> Iterator[str]:
    for row in range(len(dataset)):
        for sample in dataset.samples(row):
            ids, labels = sample.input_ids.tolist(), np.where(sample.trained, sample.input_ids, IGNORED).tolist()
            line = {"row": sample.row, "input_ids": ids, "labels": labels}
            if sample.pictures:
                keys = ("start", "stop", "width", "height", "digest")
                line["images"] = [{key: getattr(picture, key) for key in keys} for picture in sample.pictures]
            if has_sides:
                line["side"] = _SIDES[sample.is_rejected]
            if sample.weights is not None:
                weights = [float(f"{weight:.6g}") for weight in sample.token_weights.tolist()]
                if set(weights) - {0, 1}:
                    line["weights"] = weights
            yield json.dumps(line)


def _summarise(dataset: SupervisedDataset, options: InspectOptions) -> Iterator[str]:
    """The figures are of the files, before rows are held out or repeated."""
    rows, batch_size = dataset.select_all(), options.count_step_rows()
    lengths, counts = rows.measure_sequences(), rows.count_cuts()
    num_labels = counts["labels"]
    if counts["weights"] or options.mask_mode:  # weights are stored among the tokens
        sizes = np.array([(len(sample), sample.num_labels) for row in range(len(rows)) for sample in rows.samples(row)])
        lengths, num_labels = sizes[:, 0], sizes[:, 1].sum()
    uncut = restore_lengths(lengths.tolist(), counts)
    shortest, median, high, longest = np.percentile(list(uncut.elements()), [0, 50, 95, 100], method="higher")
    shared = _measure_sharing(dataset, batch_size, options.seed)
    in_epoch = "" if len(dataset) == len(rows) else f", and {len(dataset):,} in an epoch"
    yield f"rows       {len(rows):,}{in_epoch}"
    yield f"copies     {dataset.num_copies:,} rows equal an earlier one"
    for name, overlap in dataset.overlaps.count().items():
        yield f"eval       {escape_controls(name)}: {describe_overlap(overlap)}"
    yield f"sequences  {len(lengths):,}"
    yield f"tokens     {lengths.sum():,}, of which {num_labels:,} are labels ({num_labels / lengths.sum():.0%})"
    if rows.has_pictures:
        sizes = np.array([(len(each.token_ids), each.width, each.height) for each in rows.list_pictures()])
        small, large = (sizes[pick(sizes[:, 1] * sizes[:, 2])] for pick in (np.argmin, np.argmax))
        yield (
            f"images     {len(sizes):,} distinct, from {small[1]}x{small[2]} to {large[1]}x{large[2]} pixels, of "
            f"{sizes[:, 0].min():,} to {sizes[:, 0].max():,} tokens each; --processor_kwargs sets how many"
        )
    yield f"shared     {shared:.0%} of the tokens in a step of {batch_size} rows repeat a prefix"
    if counts["lost_labels"] > 0:
        yield f"lost       {counts['lost_labels']:,} labels: {describe_losses(counts, options)}"
    elif counts["read"]:  # frozen data keeps no record
        yield f"lost       no labels to --max_length {options.max_length}"
    when = ", before cutting" if counts["read"] else ""
    yield f"length     shortest {shortest:,}, median {median:,}, 95% within {high:,}, longest {longest:,}{when}"
    yield from _draw_histogram(uncut, options.max_length)


def _show_rows(dataset: SupervisedDataset, tokenizer: Any, has_sides: bool, num_rows: int) -> Iterator[str]:
    coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    marks = ("\x1b[32m", "\x1b[0m") if coloured else ("[[", "]]")
    for row in range(min(num_rows, len(dataset))):
        for sample in dataset.samples(row):
            side = f", {_SIDES[sample.is_rejected]}" if has_sides else ""
            yield f"\nrow {sample.row}{side}, {len(sample)} tokens, with {marks[0]}labels{marks[1]} marked:"
            yield _mark_labels(sample, tokenizer, marks)


def _draw_histogram(lengths: collections.Counter[int], max_length: int) -> Iterator[str]:
    """Lengths have a long tail, so each bin is wider than the last by one factor. The cut also ends a bin."""
    shortest, longest = min(lengths), max(lengths)
    edges = np.geomspace(shortest, longest, _NUM_BINS + 1)[1:].round().astype(int).tolist()
    if shortest <= max_length < longest:
        edges.append(max_length)
    ends = sorted(set(edges))
    bins = list(zip([shortest, *(end + 1 for end in ends)], ends, strict=False))
    counts = [sum(count for length, count in lengths.items() if start <= length <= end) for start, end in bins]
    for (start, end), count in zip(bins, counts, strict=True):
        bar = "#" * math.ceil(_BAR_WIDTH * count / max(counts))
        if count and start > max_length:
            bar += " over --max_length"
        yield f"  {start:>7,} to {end:<7,} {count:>9,} {bar}".rstrip()


def _measure_sharing(dataset: SupervisedDataset, batch_size: int, seed: int) -> float:
    """Return the share of tokens that a prefix tree saves, over a few shuffled steps."""
    count = min(len(dataset), batch_size * _NUM_TRIAL_STEPS)
    rows = np.random.default_rng(seed).choice(len(dataset), count, replace=False).tolist()
    num_tokens = num_shared = 0
    for start in range(0, count, batch_size):
        step = sorted(_list_keys(s) for row in rows[start : start + batch_size] for s in dataset.samples(row))
        num_tokens += sum(map(len, step))
        num_shared += sum(count_common(*pair) for pair in itertools.pairwise(step))
    return num_shared / num_tokens


def _list_keys(sample: Sample) -> list[int]:
    """Return its tokens, of which two pictures share none."""
    return write_pictures(sample.input_ids.tolist(), sample.pictures)


def _mark_labels(sample: Sample, tokenizer: Any, marks: tuple[str, str]) -> str:
    """A picture's size stands in place of its tokens."""
    parts, start = [], 0
    for picture in sample.pictures:
        parts.append(_mark_text(sample, slice(start, picture.start), tokenizer, marks))
        parts.append(f"<image {picture.width}x{picture.height}, {len(picture.token_ids):,} tokens>")
        start = picture.stop
    return "".join([*parts, _mark_text(sample, slice(start, None), tokenizer, marks)])


def _mark_text(sample: Sample, own: slice, tokenizer: Any, marks: tuple[str, str]) -> str:
    parts = []
    tokens = zip(sample.input_ids[own].tolist(), sample.token_weights[own].tolist(), strict=True)
    for weight, run in itertools.groupby(tokens, lambda pair: pair[1]):
        text = show_tokens([token for token, _ in run], tokenizer)
        parts.append(marks[0] + text + marks[1] if weight else text)
        if weight not in (0, 1):
            parts.append(f"<x{weight:.6g}>")
    return "".join(parts)


def show_tokens(token_ids: list[int], tokenizer: Any) -> str:
    return escape_controls(tokenizer.decode(token_ids, clean_up_tokenization_spaces=False))
