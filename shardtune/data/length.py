"""`--max_length auto`: the limits that lower it, each of which returns a copy of the options."""

import contextlib
from collections.abc import Sequence
from typing import Any, TypeVar

from shardtune.data.entries import Entry
from shardtune.data.store import Store
from shardtune.errors import UserError
from shardtune.files.paths import refuse_mistyped
from shardtune.options.data import DataOptions

D = TypeVar("D", bound=DataOptions)
RESUMED = "what the resumed run began with"
FITS = "the most that fits in memory"


def lower_length(options: D, limit: int | None, reason: str) -> D:
    """Keep the length within a limit, if there is one and the user gave no number."""
    if not options.auto_length:
        return options
    if limit and 1 < limit <= options.max_length:
        return options.replace(max_length=limit, length_reason=reason)
    return options.replace(length_reason=options.length_reason or "the most that auto takes")


def limit_to_positions(options: D, config: Any, owner: str = "the model") -> D:
    text = config.get_text_config()
    num_positions = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)  # MPT's name
    rope = getattr(text, "rope_parameters", None) or {}
    if num_positions and rope.get("rope_type") in ("dynamic", "yarn"):  # which stretch the positions by a factor
        trained = rope.get("original_max_position_embeddings") or num_positions
        num_positions = max(num_positions, int(trained * (rope.get("factor") or 1)))
    return lower_length(options, num_positions, f"{owner}'s positions")


def take_frozen_length(options: D, entries: Sequence[Entry]) -> D:
    """Frozen rows cannot be cut, so their own length wins, even over what the memory has room for."""
    split = next((entry.split for entry in entries if entry.split), None)
    if split is None or not options.auto_length:
        return options
    room = options.max_length if options.length_reason == FITS else options.room_for_frozen
    length = int(split.signature["--max_length"])
    return options.replace(max_length=length, length_reason="that of the frozen data", room_for_frozen=room)


def settle_length(options: D, entries: Sequence[Entry], tokenizer: Any) -> D:
    """For a command that loads no model: take frozen data's length, or else keep within the model's positions."""
    options = take_frozen_length(options, entries)
    if not options.auto_length or options.length_reason:
        return options
    from transformers import AutoConfig  # takes seconds, which `--help` need not wait

    if path := getattr(options, "model_name_or_path", None):
        refuse_mistyped(path)
    with contextlib.suppress(OSError, ValueError):  # a tokenizer may come without a model
        loading = {"revision": getattr(options, "revision", None), "trust_remote_code": options.trust_remote_code}
        return limit_to_positions(options, AutoConfig.from_pretrained(path or tokenizer.name_or_path, **loading))
    return lower_length(options, tokenizer.model_max_length, "the tokenizer's model_max_length")


def require_room_for_frozen(stores: Sequence[Store], room: int, frozen_length: int) -> None:
    """One long row would move the whole run into CPU offload or out of memory."""
    longest = max(Store(store.content, by_sequence=True).measure_rows().max() for store in stores)
    if longest > room:
        raise UserError(
            f"The frozen data has a sequence of {longest:,} tokens, and the memory has room for about {room:,}. Freeze "
            f"it again with --max_length {room}, or give --max_length {frozen_length} to try it whole, however slowly."
        )


def describe_length(max_length: int, reason: str) -> str:
    return f"--max_length auto is {max_length:,}: {reason}."
