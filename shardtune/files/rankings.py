"""Bring a pair that has no `chosen` and `rejected` into those columns, in whichever way it says which is better."""

import math
from typing import Any

from shardtune.files.cells import find_role
from shardtune.files.faults import BadRow, notify
from shardtune.files.spellings import normalise_name, spell_key
from shardtune.files.values import to_structure

# A list of replies: the columns that may hold it, and each item's keys for its reply and for its merit.
_LISTS = ("candidates", "completions", "samples", "responses", "answers")
_REPLIES = ("completion", "content", "messages", "response", "answer", "text")
# Under -1, less is better.
_MERITS = {"preference_label": 1, "score": 1, "overall_score": 1, "reward": 1, "rating": 1, "rank": -1}
_LABELS = {"preferred": 1, "non_preferred": 0}
# Two replies, and a column that says which is better: its values for the first, and those for the second.
_A, _B = ("a", "model_a", "response_a"), ("b", "model_b", "response_b")
_VERDICTS = (
    ("completion_a", "completion_b", "label", _A, _B),  # Tinker
    ("conversation_a", "conversation_b", "winner", _A, _B),  # Chatbot Arena
    ("response_a", "response_b", "winner", _A, _B),
    ("response_0", "response_1", "better_response_id", ("0",), ("1",)),  # Safe RLHF
    ("response1", "response2", "overall_preference", ("-1", "-2", "-3"), ("1", "2", "3")),  # HelpSteer
)
_TIE = "neither of its replies is marked as the better one. Mark one, or leave ties out with --skip_bad_rows."


def name_sides(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the row with `chosen` and `rejected` if it ranks or judges its replies, and else as it is."""
    row = dict(fields)
    if isinstance(row.get("comparison"), dict):  # Tinker's
        row |= row.pop("comparison")
    keys = {spell_key(key): key for key, value in row.items() if value not in (None, "", [])}
    sides = _take_judged(row, keys) or _take_ranked(row, keys) or _take_from_last_message(row, keys)
    if sides is None:
        return fields
    for name in ("prompt_conversation", "context"):
        if isinstance(row.get(keys.get(name, "")), list) and "prompt" not in keys:
            row["prompt"] = row.pop(keys[name])
    return row | {"chosen": sides[0], "rejected": sides[1]}


def _take_judged(row: dict[str, Any], keys: dict[str, str]) -> tuple[Any, Any] | None:
    for first, second, column, for_first, for_second in _VERDICTS:
        if {first, second, column} <= keys.keys():
            one, other, verdict = (row.pop(keys[name]) for name in (first, second, column))
            verdict = str(verdict).strip().lower().replace(" ", "_").removesuffix(".0")
            if verdict not in for_first + for_second:
                raise BadRow(_TIE)
            return (one, other) if verdict in for_first else (other, one)
    return None


def _take_ranked(row: dict[str, Any], keys: dict[str, str]) -> tuple[Any, Any] | None:
    for key in (keys[name] for name in _LISTS if name in keys):
        if sides := _pick_ends(_open_list(row[key])):
            del row[key]
            return sides
    return None


def _take_from_last_message(row: dict[str, Any], keys: dict[str, str]) -> tuple[Any, Any] | None:
    """Amazon's last message holds `candidates` in place of its content."""
    messages = _open_list(row.get(keys.get("messages", "")))
    if not messages or find_role(messages[-1], {}) != "assistant":
        return None
    if sides := _pick_ends(_open_list(messages[-1].get("candidates"))):
        row[keys["messages"]] = messages[:-1]
    return sides


def _open_list(value: Any) -> list[Any]:
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = to_structure(value, "a list in a cell")
    return value if isinstance(value, list) else []


def _pick_ends(items: list[Any]) -> tuple[Any, Any] | None:
    """Return the best and the worst reply, or None if the items are not replies with merits."""
    if len(items) < 2 or not all(isinstance(item, dict) for item in items):
        return None
    items = [{spell_key(key): value for key, value in item.items() if value is not None} for item in items]
    items = [item | item["evals"] if isinstance(item.get("evals"), dict) else item for item in items]  # Fireworks'
    reply, merit = (next((key for key in names if key in items[0]), None) for names in (_REPLIES, _MERITS))
    if reply is None or merit is None:
        return None
    merits = [_MERITS[merit] * _to_merit(item.get(merit), merit) for item in items]
    if max(merits) == min(merits):
        raise BadRow(_TIE)
    if len(items) > 2:
        notify("of more than two ranked replies, the best and the worst make the pair.")
    return items[merits.index(max(merits))].get(reply), items[merits.index(min(merits))].get(reply)


def _to_merit(value: Any, name: str) -> float:
    try:
        merit = float(_LABELS.get(normalise_name(value), value))
    except (TypeError, ValueError, OverflowError):
        merit = math.nan
    if not math.isfinite(merit):
        raise BadRow(f"the {name} of one of its replies is no number, nor preferred or non-preferred. Correct it.")
    return merit
