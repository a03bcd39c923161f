"""The data's part in `--max_length auto`. A training script has already lowered it to what model and memory allow."""

import contextlib
from collections.abc import Sequence
from typing import Any

from shardtune.data.entries import Entry
from shardtune.data.store import Store
from shardtune.data.tokenizer import RowFormat
from shardtune.errors import UserError
from shardtune.files.paths import refuse_mistyped
from shardtune.options.data import DataOptions

RESUMED = "what the resumed run began with"
FITS = "the most that fits in memory"


def limit_to_positions(options: DataOptions, config: Any) -> None:
    text = config.get_text_config()
    num_positions = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)  # MPT's name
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


def require_room_for_frozen(stores: Sequence[Store], room: int, frozen_length: int) -> None:
    """Frozen rows cannot be cut, and one long row would move the whole run into CPU offload or out of memory."""
    longest = max(Store(store.content, by_sequence=True).measure_rows().max() for store in stores)
    if longest > room:
        raise UserError(
            f"The frozen data has a sequence of {longest:,} tokens, and the memory has room for about {room:,}. Freeze "
            f"it again with --max_length {room}, or give --max_length {frozen_length} to try it whole, however slowly."
        )


def describe_length(options: DataOptions) -> str:
    return f"--max_length auto is {options.max_length:,}: {options.length_reason}."
