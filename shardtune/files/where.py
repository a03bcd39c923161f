"""Judge rows, and the messages inside them, by the conditions of --where."""

import contextlib
import decimal
from collections.abc import Iterable, Mapping
from typing import Any

from shardtune.errors import UserError, suggest
from shardtune.files.apps import find_messenger
from shardtune.files.faults import BadRow
from shardtune.files.grouping import is_one_sided
from shardtune.files.json_values import parse_json
from shardtune.files.spellings import KEYS, spell_key
from shardtune.options.conditions import ORDERS, Condition, spell_value


class Sieve:
    """A path goes through every item of a list. If those are a chat's messages, each is kept or not by itself."""

    def __init__(self, where: Iterable[str], columns: Mapping[str, Any], roles: Mapping[str, str]) -> None:
        self._conditions = [Condition.parse(text) for text in where]
        self._columns, self._roles = columns, roles
        self.num_dropped_messages = 0

    def require_columns(self, rows: Iterable[dict[str, Any]], path: str, protected: bool) -> None:
        """Refuse a column that no row has: after a slip of the finger, != would keep them all."""
        missing = [condition.path for condition in self._conditions if not condition.is_optional]
        if not missing:
            return
        fields: dict[str, Any] = {}  # of the first row that has any
        for row in rows:
            missing = [column for column in missing if not _find_values(row, column)]
            if not missing:
                return
            fields = fields or row
        if not fields:
            return
        if holder := next((key for key, value in fields.items() if _find_values(value, missing[0])), None):
            raise UserError(
                f"In {path}, {missing[0]} stands inside a column. Give --where its whole path, as in "
                f"{'COLUMN' if protected else holder}.{missing[0]}."
            )
        hint = "" if protected else suggest(missing[0], fields)
        raise UserError(
            f"No row of {path} has {missing[0]}, which --where names.{hint or ' Correct it.'} To keep the rows "
            f"that lack it, put ? after it, as in {missing[0]}?=VALUE."
        )

    def keep(self, fields: dict[str, Any]) -> dict[str, Any] | None:
        """Return what is kept of a row, if anything. Raises BadRow for a row that no other condition excludes."""
        fault = None
        for condition in self._conditions:
            try:
                is_kept, fields = self._sift(fields, condition.path, condition)
            except BadRow as error:
                is_kept, fault = True, error
            if not is_kept:
                return None
        if fault:
            raise fault
        return fields

    def _sift(self, stored: Any, path: str, condition: Condition) -> tuple[bool, Any]:
        """Return whether the row stays, and this part of it without the messages that do not."""
        value = _open(stored) if path else stored
        if step := _step_into(value, path):
            key, rest = step
            is_kept, inner = self._sift(value[key], rest, condition)
            if inner is value[key]:
                return is_kept, stored
            value = value.copy()
            value[key] = inner
            return is_kept, value
        if path and isinstance(value, list) and any(map(self._is_message, value)):
            kept = [message for message in value if _holds(condition, _find_values(message, path))]
            self.num_dropped_messages += len(value) - len(kept)
            if len(kept) == len(value):
                return True, stored
            return not is_one_sided(kept, self._columns, self._roles), kept
        return _holds(condition, _find_values(value, path)), stored

    def _is_message(self, item: Any) -> bool:
        """An exchange, which holds a prompt and its reply, counts as one."""

        def has(part: str) -> bool:
            paths = (str(self._columns.get(part, part)), *(name for names in KEYS[part] for name in names))
            return any(_step_into(item, path) for path in paths)

        if not isinstance(item, dict):
            return False
        return has("role") or (has("prompt") and has("completion")) or bool(find_messenger(item))


def _holds(condition: Condition, found: list[Any]) -> bool:
    """Of several values, one must match, and for != none."""
    values = set(map(spell_value, found)) - {""} or {""}
    if values == {""} and condition.is_optional:
        return True
    if condition.sign not in ORDERS:
        return values.isdisjoint(condition.values) == (condition.sign == "!=")
    numbers = [value for value in values if isinstance(value, decimal.Decimal)]
    if len(numbers) < len(values - {""}):
        raise BadRow(f"its {condition.path} is no number, so --where cannot compare it. Correct it, or use = or !=.")
    return any(ORDERS[condition.sign](number, *condition.values) for number in numbers)


def _find_values(value: Any, path: str) -> list[Any]:
    """Return all that stands at the path, which is nothing if the path leads nowhere."""
    value = _open(value)
    if step := _step_into(value, path):
        return _find_values(value[step[0]], step[1])
    if isinstance(value, list) and value:
        return [found for item in value for found in _find_values(item, path)]
    return [] if path else [None if value in ([], {}) else value]


def _step_into(value: Any, path: str) -> tuple[Any, str] | None:
    """Return the key or index with which the path begins, and the rest. A key may itself have dots."""
    if isinstance(value, list):
        first, _, rest = path.partition(".")
        return (int(first), rest) if first.isdecimal() and int(first) < len(value) else None
    if not isinstance(value, dict) or not path:
        return None
    if path in value:
        return path, ""
    keys, steps = {spell_key(key): key for key in value}, path.split(".")
    for depth in range(len(steps), 0, -1):
        if (key := keys.get(spell_key(".".join(steps[:depth])))) is not None:
            return key, ".".join(steps[depth:])
    return None


def _open(value: Any) -> Any:
    """A table's cell may hold a list or an object as JSON."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with contextlib.suppress(BadRow):
            return parse_json(value)
    return value
