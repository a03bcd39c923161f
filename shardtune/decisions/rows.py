"""Read decision rows: each has its own options, or is a line of a text/label table, whose labels are the options."""

import dataclasses
import functools
import itertools
import re
import string
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shardtune.data.entries import Entry
from shardtune.errors import UserError, explain_os_errors, suggest
from shardtune.files.faults import BadRow, notify
from shardtune.files.rows import Row, read_rows
from shardtune.files.spellings import DECISION_COLUMNS, normalise_name
from shardtune.files.text import read_lines
from shardtune.files.values import find_columns, read_row_marks, refuse_media, report_unused, to_structure, to_text
from shardtune.options.data import DataOptions

TAGS = ("language", "source", "cohort")
_ONE_OPTION = re.compile(r"(?:option|choice|ending|answer)_?([a-z]|[0-9]+)|([a-z])")


class Decision(NamedTuple):
    description: str
    options: list[str] | None  # None in a table, whose labels are its options
    label: int | str | None  # an index into the row's own options, or a table's label as written
    tags: dict[str, str]


@dataclasses.dataclass(frozen=True)
class Labels:
    """The distinct labels of a text/label table, which become its rows' options."""

    names: tuple[str, ...] = ()
    protected: bool = False  # some came from a protected file, so rows that take them are protected too
    are_numbered: bool = False  # the user listed them, so a table may give an index

    def __bool__(self) -> bool:
        return bool(self.names)


def to_decision(fields: Mapping[str, Any], columns: dict[str, Any], protected: bool) -> Decision:
    """Raises BadRow, whose message never quotes the row."""
    fields = find_columns(dict(fields), columns)[0] if columns else fields
    plan, option_keys, notes = _plan_layout(tuple(fields), tuple(columns.items()), protected)
    for note in notes:
        notify(note)
    parts = {part: fields[key] for part, key in plan.items() if not _is_blank(fields[key])}
    if "description" not in parts:
        raise BadRow("the description is empty. Fill it in, or remove the row.")
    texts = [to_text(parts[part], f"the {part}").strip() for part in ("context", "description") if part in parts]
    description = "\n\n".join(texts)
    tags = {tag: to_text(parts[tag], f"the {tag}").strip() for tag in TAGS if tag in parts}
    label = parts.get("label")
    if "options" not in plan and not option_keys:
        label = int(label) if isinstance(label, float) and label.is_integer() else label  # pandas' column with gaps
        return Decision(description, None, None if label is None else to_text(label, "the label").strip(), tags)
    if option_keys:
        values = [fields[key] for key in option_keys.values()]
        while values and _is_blank(values[-1]):
            values.pop()
        names: Any = list(option_keys)[: len(values)]
    else:
        values, names = _list_options(parts.get("options", []))
    options = [to_text(value, f"option {number}").strip() for number, value in enumerate(values)]
    check_options(options)
    if label is None:
        return Decision(description, options, None, tags)
    # A table's cells carry no types, and numbers as options blur them: there, 1 may be an index or a text.
    is_typed = isinstance(parts.get("options"), list | tuple | dict) and all(isinstance(value, str) for value in values)
    return Decision(description, options, _find_label(label, options, names, is_typed), tags)


def mention_unused(fields: dict[str, Any], columns: dict[str, Any], protected: bool) -> None:
    fields = find_columns(fields, columns)[0]
    plan, option_keys, _ = _plan_layout(tuple(fields), tuple(columns.items()), protected)
    used = {*plan.values(), *option_keys.values(), *read_row_marks(fields, fields.keys() - plan.values())}
    for number, (key, value) in enumerate(fields.items(), 1):
        if key not in used and not _is_blank(value):
            report_unused("column", key, protected, number)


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
) -> tuple[dict[str, str], dict[str, str], list[str]]:
    """Return each part's key, the keys that hold one option each by its name, and notes on any guesses."""
    by_name, plan, notes = {normalise_name(key): key for key in keys}, {}, []
    mapped = {part: normalise_name(column) for part, column in mapping}
    if any(name in by_name for name in mapped.values()):  # else left to be recognised, so that sources can be mixed
        for part, name in mapped.items():
            if name not in by_name:
                hint = "" if protected else suggest(name, by_name)
                raise BadRow(f"the row has no column {name}, which --columns names as its {part}.{hint or ' Add it.'}")
            plan[part] = by_name.pop(name)
    else:
        for name in by_name:
            refuse_media(name)
    for part, names in DECISION_COLUMNS.items():
        if part not in plan and (found := [name for name in names if name in by_name]):
            plan[part] = by_name[found[0]]
            for unread in filter(None, [*found[1:], mapped.get(part)]):
                notes.append(f"the {part} is read from the column {found[0]}, not from {unread}. See --columns.")
    if "description" not in plan:
        shown = "" if protected or not keys else f" ({', '.join(repr(key[:30]) for key in keys[:12])})"
        raise BadRow(f"the row's columns{shown} include no description. Name one with --columns description=COLUMN.")
    marks = {match[1] or match[2]: key for name, key in by_name.items() if (match := _ONE_OPTION.fullmatch(name))}
    if "options" in plan or len(marks) < 2 or marks.keys().isdisjoint("a01"):  # x and y are no options
        return plan, {}, notes
    return plan, dict(sorted(marks.items(), key=lambda pair: pair[0].zfill(9))), notes


def _list_options(value: Any) -> tuple[list[Any], list[Any] | None]:
    """Return the options, and the names that the row gives them, such as A and B."""
    value = to_structure(value, "the options")
    if isinstance(value, dict):
        if isinstance(value.get("text"), list):
            return value["text"], value.get("label")
        return list(value.values()), list(value)
    if not isinstance(value, list | tuple):
        raise BadRow('the options must be a list such as ["yes", "no"].')
    if value and all(isinstance(item, dict) and "text" in item for item in value):
        return [item["text"] for item in value], [item["label"] for item in value if "label" in item] or None
    return list(value), None


def _find_label(label: Any, options: list[str], names: Any, is_typed: bool) -> int:
    """A label may mean an option's text, or its place: by the row's own names, or else by index or letter."""
    text = to_text(label, "the label").strip()
    mark = re.sub(r"^([0-9]+)\.0+$", r"\1", text).lower()  # pandas writes 1.0 in a column with gaps
    if isinstance(names, list) and len(names) == len(options):
        places = {str(name).strip().lower(): place for place, name in enumerate(names)}
    else:
        places = dict(zip(string.ascii_lowercase, range(len(options)), strict=False))
    if not any(name.isdecimal() for name in places):
        places |= {str(place): place for place in range(len(options))}
    by_place, by_text = places.get(mark), options.index(text) if text in options else None
    if is_typed and names is None:  # a number is an index, and a string first of all a text
        found = by_text if isinstance(label, str) and by_text is not None else by_place
    elif None not in (by_place, by_text) and by_place != by_text:
        raise BadRow("the label is both one option's place and another's text. List the options as strings, in JSON.")
    else:
        found = by_text if by_place is None else by_place
    if found is None:
        raise BadRow(
            f"the label matches none of the {len(options)} options. Give an index from 0, or an option's text."
        )
    return found


def read_labels_file(path: str, encoding: str | None) -> Labels:
    with explain_os_errors(path), Path(path).expanduser().open("rb") as file:
        names = tuple(line.strip() for line in read_lines(file, encoding, path) if line.strip())
    try:
        check_options(names)
    except BadRow as error:
        raise UserError(f"--labels_file {path}: {error}") from None
    return Labels(names, are_numbered=True)


def collect_labels(entry: Entry, options: DataOptions, password: str | None) -> Labels:
    """Return an entry's distinct labels. A file whose first usable row has its own options is not read further."""
    if entry.split is not None:
        return Labels(tuple(entry.split.extras.get("labels", ())))
    names: set[str] = set()
    for source in entry.sources:
        rows = read_rows(source, options, password)
        decisions = filter(None, (_try_row(row, options.columns, source.protected) for row in rows))
        first = next(decisions, None)
        if first and first.options is None:
            names.update(row.label for row in itertools.chain([first], decisions) if isinstance(row.label, str))
    if names and all(name.isdecimal() or len(name) == 1 for name in names):
        notify(
            f"the labels of {entry.name} are numbers or letters, which tell the model nothing. If its rows hold their "
            "own options, name that column with --columns options=COLUMN. --labels_file can name numbers."
        )
    if len({name.casefold() for name in names}) < len(names):
        notify(f"some labels of {entry.name} differ only in letter case. They are separate options.")
    return Labels(tuple(sorted(names)), entry.protected)


def adopt_labels(own: Labels, training: Sequence[Labels], name: str) -> Labels:
    """Give an evaluation table the labels of the training table that it shares most with, and any more of its own."""
    nearest = max(training, key=lambda theirs: len({*own.names} & {*theirs.names}), default=Labels())
    if set(own.names).isdisjoint(nearest.names):
        return own
    if more := set(own.names) - set(nearest.names):
        notify(f"{name} has {len(more)} labels that the training table lacks. They are options there too.")
    return Labels(tuple(sorted({*nearest.names, *more})), own.protected or nearest.protected)


def _try_row(row: Row, columns: dict[str, Any], protected: bool) -> Decision | None:
    try:
        return None if row.error else to_decision(row.fields, columns, protected)
    except BadRow:
        return None
