"""Read the values in a row: texts, weights, nested columns, and objects whose keys have several spellings."""

import datetime
import decimal
import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from shardtune.files.faults import UNUSED, BadRow, notify, notify_privately
from shardtune.files.json_values import SpelledFloat, parse_json
from shardtune.files.spellings import (
    INVERSE_SWITCHES,
    KEYS,
    LABEL_COLUMNS,
    MARKS,
    MEDIA,
    PART_OF_ANY_COLUMN,
    PARTS,
    PLUMBING,
    USUALLY_FALSE,
    WEIGHTS,
    normalise_name,
    spell_key,
)

IMAGES_NEED = (
    " Images need a vision-language model, and sft.py or dpo.py (or grpo.py, or infer.py), on data that is neither"
    " streamed nor frozen. They go in a message's parts, or in a column beside the whole chat."
)
_MAX_WEIGHT = 1_000_000
_IGNORE = "If it says nothing about training, name it in --ignore_columns (a key of a message as messages.KEY)."
_TRUTHS = {"true": True, "false": False, "yes": True, "no": False}
_OUR_WORDS = {*PART_OF_ANY_COLUMN, *LABEL_COLUMNS, *MARKS, *PARTS, *PLUMBING, *KEYS, "name"}


def to_text(value: Any, what: str) -> str:
    """Return a string as it is, and a number, truth value or date as it is written."""
    if isinstance(value, str):
        return value
    if isinstance(value, SpelledFloat):
        return value.spelling
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int | decimal.Decimal | datetime.date) or (isinstance(value, float) and math.isfinite(value)):
        return str(value)
    kinds = {list: "a list", dict: "an object", bytes: "binary", type(None): "missing", float: "not a finite number"}
    raise BadRow(f"{what} is {kinds.get(type(value), 'of an unknown type')}. Make it a string.")


def to_structure(value: Any, what: str) -> Any:
    """Parse a list or object that was stored as JSON text, as in a table's cell."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value)
    except BadRow as error:
        raise BadRow(f"{what} must be JSON: {error}") from None


def to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def dump_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError:
        raise BadRow("the row holds data that JSON cannot, such as a date. Store it as JSON text.") from None


def refuse_media(name: str) -> None:
    """Refuse a key or content type such as images, image_url or input_audio."""
    for medium in MEDIA:
        if name in (medium, f"{medium}s", f"{medium}_url", f"{medium}_path", f"input_{medium}"):
            fix = f"Remove it, or the row.{IMAGES_NEED if medium == 'image' else ''}"
            raise BadRow(f"the row has {medium} content ({name}), and only text is trained. {fix}")


def to_truth(value: Any) -> bool | None:
    """Return None for anything but true and false, as JSON or a table's cell spells them."""
    if isinstance(value, str):
        return _TRUTHS.get(value.strip().lower())
    return value if type(value) is bool else None


def is_switch(value: Any) -> bool:
    """Whether this is true, false, 0 or 1, or a list of them."""
    items = value if isinstance(value, list) and value else [value]
    return all(to_truth(item) is not None or item in (0, 1, "0", "1") for item in items)


def _refuse_mask(value: Any) -> None:
    if is_switch(value):
        raise BadRow(f"its mask may mean trained or not trained. Write it as weight, with 0 for not trained. {_IGNORE}")


def to_weight(value: Any, name: str) -> float:
    """Return what the mark `name` says: 0 for not trained, 1 for trained as usual."""
    truth = to_truth(value)
    try:
        weight = float(value if truth is None else truth)
    except (TypeError, ValueError, OverflowError):
        weight = math.nan
    if name in INVERSE_SWITCHES:
        weight = {0.0: 1.0, 1.0: 0.0}.get(weight, math.nan)
    if not 0 <= weight <= _MAX_WEIGHT:
        raise BadRow(
            f"its {name} is not true, false or a number from 0 to {_MAX_WEIGHT:,}, so it cannot be obeyed. "
            f"Correct it. {_IGNORE}"
        )
    return weight


def read_row_marks(fields: Mapping[str, Any], keys: Iterable[str]) -> dict[str, float]:
    """Return the weight under each of `keys` that is a mark. A row's `loss` of 2.3 is a measurement, and none."""
    marks: dict[str, float] = {}
    for key in keys:
        name, value = spell_key(key), fields[key]
        if name == "mask":
            _refuse_mask(value)
        elif name in MARKS and value is not None and str(value).strip() and (name in WEIGHTS or is_switch(value)):
            marks[key] = to_weight(value, name)
    return marks


def report_unused(kind: str, key: str, protected: bool, number: int | None = None) -> None:
    """Note that a key is not used. A protected file's keys may be private, so only those that we know are named."""
    named = f"the {kind} {repr(key[:60])[1:-1]}{UNUSED}"
    if not protected:
        return notify(named)
    notify_privately(named)
    if spell_key(key) in _OUR_WORDS:
        notify(f"the {kind} {spell_key(key)}{UNUSED}")
    else:
        notify(f"an unknown {kind}{UNUSED}" if number is None else f"the {kind} in place {number}{UNUSED}")


def find_key(fields: Mapping[str, Any], name: Any) -> str | None:
    """Return the key that is `name`, or else the first that differs from it only in case, spaces or hyphens."""
    return name if name in fields else next((k for k in fields if normalise_name(k) == normalise_name(name)), None)


def find_columns(fields: dict[str, Any], columns: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the fields, and the key of each part of --columns that they have.

    To follow the path `record.ask`, the column `record` is replaced by `record.ask` and its other keys.
    """
    found: dict[str, str] = {}
    for part, column in sorted(columns.items(), key=lambda pair: len(str(pair[1]))):
        if (key := find_key(fields, column)) is None:
            steps, opened = re.sub(r"\[(\d+)\]", r".\1", str(column)).split("."), fields
            for depth in range(1, len(steps)):
                if (parent := find_key(opened, ".".join(steps[:depth]))) is not None:
                    inner = {f"{parent}.{name}": value for name, value in _list_children(opened[parent])}
                    opened = {k: v for k, v in opened.items() if k != parent or k in found.values()} | inner
            if len(steps) == 1 or (key := find_key(opened, ".".join(steps))) is None:
                continue
            fields = opened
        found[part] = key
    return fields, found


def _list_children(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        value = to_structure(value, "a column that --columns reaches into")
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if isinstance(value, list) else ()


def drop_columns(value: Any, paths: Iterable[str]) -> Any:
    """Return a row without what --ignore_columns names. A path goes through every item of a list."""
    if isinstance(value, list):
        return [drop_columns(item, paths) for item in value]
    if not isinstance(value, dict):
        return value
    kept, names = {}, [spell_key(path) for path in paths]
    for key, item in value.items():
        if (own := spell_key(key)) not in names:
            inner = [name.removeprefix(f"{own}.") for name in names if name.startswith(f"{own}.")]
            kept[key] = drop_columns(item, inner) if inner else item
    return kept


class Fields:
    """An object whose keys are taken one by one, so that what is left can be reported. A null counts as absent."""

    def __init__(self, item: Any, what: str, columns: Mapping[str, Any] | None = None) -> None:
        if not isinstance(item, dict):
            raise BadRow(f"{what} is not an object. Write it with keys, as in OpenAI's format.")
        item, found = find_columns(item, columns) if columns else (item, {})
        self.what, self.mapped = what, {part: item[key] for part, key in found.items()}
        self.left: dict[str, Any] = {}
        for key, value in item.items():
            if value is not None and key not in found.values() and self.left.setdefault(spell_key(key), value) != value:
                raise self._explain_clash()

    def has(self, name: str) -> bool:
        return name in self.mapped or any(key in self.left for keys in KEYS[name] for key in keys)

    def take(self, name: str) -> Any:
        """Remove and return what `KEYS` calls `name`, or None."""
        if name in self.mapped:
            return self.mapped[name]
        synonyms, fallbacks = KEYS.get(name, ((name,), ()))
        values = [self.left.pop(key) for key in synonyms if key in self.left]
        filled = [value for value in values if value not in ("", [])]
        if any(value != filled[0] for value in filled[1:]):
            raise self._explain_clash()
        if filled:
            return filled[0]
        present = [key for key in fallbacks if key in self.left]
        if key := next((key for key in present if self.left[key] not in ("", [])), None):
            return self.left.pop(key)
        return next(iter(values + [self.left.pop(key) for key in present]), None)

    def take_weight(self, is_reply: bool = True, marks: Iterable[str] = MARKS) -> float | None:
        """Remove the marks and return their product, or None without any. Two that are equal count once."""
        _refuse_mask(self.left.get("mask"))
        values = {name: self.left.pop(name) for name in sorted(self.left.keys() & marks)}
        if is_reply and self.mapped.get("weight") is not None:
            values["weight"] = self.mapped["weight"]
        if is_reply and to_truth(self.left.get("label")) is not None:
            values["label"] = self.left.pop("label")
        weights = {to_weight(value, name) for name, value in values.items() if str(value).strip()}
        return math.prod(weights) if weights else None

    def unwrap(self, key: str) -> None:
        """Lift the keys of the object under `key`, as from {"toolUse": {"name": ...}}."""
        if key in self.left:
            self.left |= Fields(to_structure(self.left.pop(key), self.what), self.what).left

    def report(self, kind: str, protected: bool) -> None:
        """Note the keys that nobody took. A false or 0 is among them, since it may be a mark in an unknown spelling."""
        for key, value in self.left.items():
            is_empty = not value if key in MARKS or key in USUALLY_FALSE else value in ("", [], {})
            if not is_empty and key not in PLUMBING and not (key == "status" and value in ("success", "completed")):
                report_unused("prompt's key" if key in MARKS else kind, key, protected)

    def _explain_clash(self) -> BadRow:
        return BadRow(f"two keys of {self.what} mean the same but hold different values. Keep one.")
