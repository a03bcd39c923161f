"""The data's part in `--max_length auto`. A training script has already lowered it to what model and memory allow."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

from shardtune.data.entries import Entry
from shardtune.data.options import DataOptions, DatasetOptions
from shardtune.data.stream import RowStream
from shardtune.data.tokenizer import RowFormat
from shardtune.files.paths import refuse_mistyped

RESUMED = "what the resumed run began with"
_NUM_STREAM_ROWS = 1000


def limit_to_positions(options: DataOptions, config: Any) -> None:
    num_positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    options.lower_length(num_positions, "the model's positions")


def settle_length(options: DataOptions, entries: Sequence[Entry], row_format: RowFormat) -> None:
    """Take frozen data's own length. Where no script has looked at the model, keep within its positions."""
    if not options.auto_length:
        return
    if split := next((entry.split for entry in entries if entry.split), None):
        options.max_length, options.length_reason = int(split.signature["--max_length"]), "that of the frozen data"
    elif not options.length_reason:
        from transformers import AutoConfig  # takes seconds, which `--help` need not wait

        tokenizer = row_format.tokenizer
        if path := getattr(options, "model_name_or_path", None):
            refuse_mistyped(path)
        with contextlib.suppress(OSError, ValueError):  # a tokenizer may come without a model
            loading = {"revision": getattr(options, "revision", None), "trust_remote_code": options.trust_remote_code}
            return limit_to_positions(options, AutoConfig.from_pretrained(path or tokenizer.name_or_path, **loading))
        options.lower_length(tokenizer.model_max_length, "the tokenizer's model_max_length")


def fit_to_stream(options: DatasetOptions, entries: list[Entry], row_format: RowFormat) -> None:
    """A run is planned for its longest sequence. A stream's is unknown, so allow twice that of its first rows."""
    if options.auto_length and options.length_reason != RESUMED:
        rows = RowStream(entries, dataclasses.replace(options, shuffle_buffer=_NUM_STREAM_ROWS), row_format).peek()
        longest = max(sum(map(len, row)) for row in rows)
        reason = f"ample for the stream's first {len(rows):,} rows"
        options.lower_length(max(DataOptions.max_length, 1 << (2 * longest - 1).bit_length()), reason)


def describe_length(options: DataOptions) -> str:
    return f"--max_length auto is {options.max_length:,}: {options.length_reason}."
