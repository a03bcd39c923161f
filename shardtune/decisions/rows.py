"""Recognise a decision row: a description with its own options, or a line of a text/label table."""

import functools
import re
import string
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shardtune.errors import suggest
from shardtune.files.faults import BadRow, notify
from shardtune.files.messages import refuse_media, to_structure, to_text
from shardtune.files.names import DECISION_COLUMNS, normalise_name

TAGS = ("language", "source", "cohort")
_ONE_OPTION = re.compile(r"(?:(?:option|choice|ending)_?([a-z]|[0-9]+))|([a-j])")


class Decision(NamedTuple):
    description: str
    options: list[str] | None  # None in a table, whose labels are its options
    label: int | str | None  # an index into the row's own options, or a table's label as written
    tags: dict[str, str]


def to_decision(fields: Mapping[str, Any], columns: dict[str, Any], protected: bool) -> Decision:
    """Raises BadRow, whose message never quotes the row."""
    plan, option_keys, note = _plan_layout(tuple(fields), tuple(columns.items()), protected)
    if note:
        notify(note)
    parts = {part: fields[key] for part, key in plan.items() if not _is_blank(fields[key])}
    if "description" not in parts:
        raise BadRow("the description is empty. Fill it in, or remove the row.")
    texts = [to_text(parts[part], f"the {part}").strip() for part in ("context", "description") if part in parts]
    description = "\n\n".join(texts)
    tags = {tag: to_text(parts[tag], f"the {tag}").strip() for tag in TAGS if tag in parts}
    label = parts.get("label")
    if isinstance(label, float) and label.is_integer():  # as pandas writes a column with gaps
        label = int(label)
    if "options" not in plan and not option_keys:
        return Decision(description, None, None if label is None else to_text(label, "the label").strip(), tags)
    if option_keys:
        values, names = [fields[key] for key in option_keys], None
        while values and _is_blank(values[-1]):
            values.pop()
    else:
        values, names = _list_options(parts.get("options", []))
    options = [to_text(value, f"option {number}").strip() for number, value in enumerate(values)]
    check_options(options)
    if label is None:
        return Decision(description, options, None, tags)
    # A table's cells carry no types, and numbers as options blur them: there, 1 may be an index or a text.
    is_typed = isinstance(parts.get("options"), list | dict) and all(isinstance(value, str) for value in values)
    return Decision(description, options, _find_label(label, options, names, is_typed), tags)


def check_options(options: Sequence[Any]) -> None:
    if len(options) < 2:
        raise BadRow(f"a decision needs at least two options, and this has {len(options)}. Add options.")
    seen: dict[Any, int] = {}
    for number, option in enumerate(options):
        if not option:
            raise BadRow(f"option {number} (from 0) is empty. Fill it in, or remove it.")
        if seen.setdefault(option, number) != number:
            raise BadRow(f"options {seen[option]} and {number} (from 0) are duplicates. Remove one.")


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


@functools.lru_cache(maxsize=256)
def _plan_layout(
    keys: tuple[str, ...], mapping: tuple[tuple[str, Any], ...], protected: bool
) -> tuple[dict[str, str], list[str], str | None]:
    """Return each part's key, the keys that hold one option each, and a note on any guess."""
    by_name, plan, note = {normalise_name(key): key for key in keys}, {}, None
    mapped = {part: normalise_name(column) for part, column in mapping}
    if any(name in by_name for name in mapped.values()):  # else left to be recognised, so that sources can be mixed
        for part, name in mapped.items():
            if name not in by_name:
                hint = "" if protected else suggest(name, by_name)
                raise BadRow(f"the row has no column {name}, which --columns names as its {part}.{hint or ' Add it.'}")
            plan[part] = by_name.pop(name)
    for name in by_name if not plan else ():
        refuse_media(name)
    for part, names in DECISION_COLUMNS.items():
        if part not in plan and (found := [name for name in names if name in by_name]):
            plan[part] = by_name[found[0]]
            if len(found) > 1:
                note = (
                    f"the column {found[0]} is the {part}, and {found[1]} is not read. --columns {part}= changes that."
                )
    if "description" not in plan:
        shown = "" if protected or not keys else f" ({', '.join(repr(key[:30]) for key in keys[:12])})"
        raise BadRow(f"the row's columns{shown} include no description. Name one with --columns description=COLUMN.")
    marks = {match[1] or match[2]: key for name, key in by_name.items() if (match := _ONE_OPTION.fullmatch(name))}
    option_keys = [marks[mark] for mark in sorted(marks, key=lambda mark: mark.zfill(9))]
    return plan, option_keys if len(marks) > 1 and "options" not in plan else [], note


def _list_options(value: Any) -> tuple[list[Any], list[Any] | None]:
    """Return the options, and the names that the row gives them, such as A and B."""
    value = to_structure(value, "the options")
    if isinstance(value, dict):
        if isinstance(value.get("text"), list):
            return value["text"], value.get("label")
        return list(value.values()), list(value)
    if not isinstance(value, list):
        raise BadRow('the options must be a list such as ["yes", "no"].')
    if value and all(isinstance(item, dict) and "text" in item for item in value):
        return [item["text"] for item in value], [item["label"] for item in value if "label" in item] or None
    return value, None


def _find_label(label: Any, options: list[str], names: Any, is_typed: bool) -> int:
    text = to_text(label, "the label").strip()
    index = int(text) if re.fullmatch(r"[0-9]{1,9}", text) and int(text) < len(options) else None
    own_names = [str(name).strip() for name in names] if isinstance(names, list) and len(names) == len(options) else []
    if type(label) is int and is_typed and text not in own_names:
        found = index
    elif text in own_names:
        found = own_names.index(text)
    elif text in options:
        found = options.index(text)
        if index not in (None, found) and not is_typed:
            raise BadRow("the label is both an index and another option's text. Use JSON, with the options as strings.")
    elif len(text) == 1 and text.upper() in string.ascii_uppercase[: len(options)] and not own_names:
        found = string.ascii_uppercase.index(text.upper())
    else:
        found = index
    if found is None:
        raise BadRow(
            f"the label matches none of the {len(options)} options. Give an index from 0, or an option's text."
        )
    return found
