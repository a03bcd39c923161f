"""Decide from a row's column names which of them plays which part, or say why they make no layout."""

import functools
from typing import Any, NamedTuple

from shardtune.errors import suggest
from shardtune.files.faults import BadRow
from shardtune.files.spellings import FALLBACK_COLUMNS, LABEL_COLUMNS, PART_OF_COLUMN, spell_key
from shardtune.files.values import refuse_media
from shardtune.options.config_file import name_program

CHAT_PARTS = ("messages", "prompt", "completion")
MAIN_PARTS = (*CHAT_PARTS, "text")
MAY_BE_ABSENT = ("role", "content", "weight", "reasoning")  # from a row that has other columns of --columns
_MAP_THEM = "Say which columns to train on, as in --columns prompt=COLUMN,completion=COLUMN or --columns text=COLUMN."
_PAIRS = {  # the better side of a preference pair, and how to train on it
    "chosen": "completion=chosen",
    "chosen_messages": "messages=chosen_messages",
    "preferred_output": "messages=input.messages,completion=preferred_output",
}


class NoLayout(BadRow):
    """The row's columns match no known layout."""


class Plan(NamedTuple):
    keys: dict[str, str]  # of each part
    others: tuple[str, ...]  # the filled columns that play none
    note: str | None  # on a guess


def plan_layout(fields: dict[str, Any], mapped: dict[str, str], protected: bool) -> Plan:
    """Return which column plays which part. `mapped` has the keys of --columns."""
    filled = tuple([(key, type(value).__name__) for key, value in fields.items() if value or value == 0])
    return _plan_layout(tuple(fields), filled, tuple(mapped.items()), protected)


@functools.lru_cache(maxsize=256)
def _plan_layout(
    keys: tuple[str, ...], filled: tuple[tuple[str, str], ...], mapping: tuple[tuple[str, str], ...], protected: bool
) -> Plan:
    """The arguments are tuples, so that rows with the same columns hit the cache."""
    types, mapped = dict(filled), dict(mapping)
    names = {key: spell_key(key) for key in types if key not in mapped.values()}
    by_name = {name: key for key, name in names.items()}
    is_chosen = any(part in mapped for part in MAIN_PARTS)
    if not is_chosen:
        for name in names.values():
            refuse_media(name)
    found = _find_usual(names, types, mapped)
    declared = {*mapped, *(PART_OF_COLUMN.get(spell_key(key)) for key in keys if key not in mapped.values())}
    fallbacks: dict[str, list[str]] = {}
    for part, spellings in FALLBACK_COLUMNS.items():
        usable = [by_name[name] for name in spellings if name in by_name and _may_fall_back(part, name, types, by_name)]
        if usable and part not in found and part not in mapped:
            fallbacks[part] = usable[:1]
    found |= {part: key for part, key in fallbacks.items() if part not in MAIN_PARTS}
    is_text_only = "text" in found and not is_chosen and declared.isdisjoint(CHAT_PARTS)
    if is_text_only and types.get(by_name.get("chat_history", "")) == "list":  # Cohere calls its reply `text`
        found["completion"] = found.pop("text")
    more = {part: key for part, key in fallbacks.items() if part in MAIN_PARTS and part not in declared}
    plan = _choose_layout(found, declared) or _choose_layout(found | more, declared)
    note = None
    if plan is None and not is_chosen:
        plan, note = _choose_rare_layout(found, by_name, types, declared, len(keys))
    if plan is None:
        raise NoLayout(_explain_no_layout(keys, set(by_name), set(found), declared, protected))
    for part, candidates in plan.items():
        if len(candidates) > 1:
            both = " and ".join(map(spell_key, candidates))  # known names, so safe to show
            raise BadRow(f"both {both} could be the {part}. Choose one with --columns {part}=COLUMN.")
    if not is_chosen and "messages" not in plan and "completion" in plan and {"choices", "options"} & by_name.keys():
        raise BadRow(f"the row has choices, which its prompt would not show. {_MAP_THEM}")
    chosen = {part: candidates[0] for part, candidates in plan.items()}
    others = [key for key in types if key not in chosen.values()]
    labels = [key for key in others if names.get(key) in (*LABEL_COLUMNS, *PART_OF_COLUMN.keys() - {"text", "txt"})]
    if "text" in plan and "prompt" not in plan and not is_chosen and labels:
        others.remove(labels[0])
        label = names[labels[0]]
        note = (
            f"rows with the columns text and {label} are trained as plain text, without "
            f"{label}. To use both, map them, as in --columns prompt=text,completion={label}."
        )
    return Plan(chosen, tuple(others), note)


def require_mapped(fields: dict[str, Any], missing: dict[str, Any], protected: bool) -> None:
    """Refuse a row for the `missing` parts of --columns, unless they may be absent."""
    if part := next((part for part in missing if part not in MAY_BE_ABSENT), None):
        column = missing[part]
        hint = "" if protected else suggest(str(column), _list_paths(fields))
        raise BadRow(f"the row has no column {column}, which --columns names as its {part}.{hint or ' Check it.'}")


def _list_paths(fields: dict[str, Any]) -> list[str]:
    inner = (f"{key}.{path}" for key, value in fields.items() if isinstance(value, dict) for path in _list_paths(value))
    return [*fields, *inner]


def advise_on_pair(names: set[str]) -> str | None:
    """If these are the column names of a preference pair, say how to train on it."""
    if (side := next((name for name in _PAIRS if name in names), None)) is None:
        return None
    is_whole = side == "chosen" and {"messages", "prompt", "input"}.isdisjoint(map(PART_OF_COLUMN.get, names))
    columns = "messages=chosen, or text=chosen if it is one string" if is_whole else _PAIRS[side]
    return (
        f"the row is a preference pair. Tune on both sides with `{name_program('dpo')}`, "
        f"or train on its better side with --columns {columns}."
    )


def _find_usual(names: dict[str, str], types: dict[str, str], mapped: dict[str, str]) -> dict[str, list[str]]:
    """Return the keys that could play each part: by --columns, or else by their usual names."""
    is_complete = "messages" in mapped or "text" in mapped or {"prompt", "completion"} <= set(mapped)
    found = {part: [key] for part, key in mapped.items() if key in types}
    for key, name in names.items():
        part = PART_OF_COLUMN.get(name)
        if part == "reasoning" and types[key] == "dict":  # a request's settings
            continue
        if part and part not in mapped and not (part in MAIN_PARTS and is_complete):
            found.setdefault(part, []).append(key)
    return found


def _may_fall_back(part: str, name: str, types: dict[str, str], by_name: dict[str, str]) -> bool:
    if name == "instructions":  # the system prompt of OpenAI's Responses, and elsewhere anything
        return "input" in by_name
    if name == "tool_config":  # Amazon's tools, but Google's settings
        return "contents" not in by_name
    return types[by_name[name]] == "str" or part != "reasoning"


def _choose_layout(found: dict[str, list[str]], declared: set[str | None]) -> dict[str, list[str]] | None:
    found = dict(found)
    if "prompt" not in found and "input" in found and "completion" in found and "prompt" not in declared:
        found["prompt"] = found.pop("input")
    if "messages" in found:
        unused: tuple[str, ...] = ("prompt", "text", "input")  # such columns repeat what the messages hold
        if len(found.get("completion", ())) > 1:
            unused += ("completion",)
    elif "completion" in found and ("prompt" in found or "input" in found):
        unused = ("text",)
    elif "text" in found and "completion" not in found and ("prompt" not in found or "completion" not in declared):
        unused = () if "prompt" in found else tuple(part for part in found if part not in ("text", "weight"))
    else:
        return None
    return {part: keys for part, keys in found.items() if part not in unused}


def _choose_rare_layout(
    found: dict[str, list[str]], by_name: dict[str, str], types: dict[str, str], declared: set[str | None], width: int
) -> tuple[dict[str, list[str]] | None, str | None]:
    """Segments and token ids, or a column that is the whole row: a chat as a list of items, or a lone text."""
    if name := next((name for name in ("segments", "input_ids") if name in by_name), None):
        return {name: [by_name[name]]} | {part: keys for part, keys in found.items() if part == "weight"}, None
    for column, own in (("input", "input"), ("chat_history", "history")):
        if own in found and types.get(by_name.get(column, "")) == "list" and declared.isdisjoint(CHAT_PARTS):
            return {"messages" if part == own else part: keys for part, keys in found.items()}, None
    if width == 1 and "input" in by_name:
        return {"text": found["input"]}, "rows with only the column input are trained as plain text."
    return None, None


def _explain_no_layout(
    keys: tuple[str, ...], names: set[str], found: set[str], declared: set[str | None], protected: bool
) -> str:
    if advice := advise_on_pair(names):
        return advice
    for part in ("completion", "prompt", "messages", "text"):
        if part in declared and part not in found:
            return f"the row's {part} column is empty. Fill it in, or remove the row."
    shown = ", ".join(repr(key[:30]) for key in keys[:12])
    columns = "the row's columns" if protected or not keys else f"the row's columns ({shown})"
    if len(missing := {"prompt", "completion"} - found) == 1:
        advice = f"{columns} include no {min(missing)}. Add one, or name it with --columns PART=COLUMN."
        if "prompt" in found:
            advice += f" `{name_program('grpo')}` trains on the model's own replies."
        return advice
    return f"{columns} match no known layout, such as messages, prompt and completion, or text. {_MAP_THEM}"
