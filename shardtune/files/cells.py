"""Find a chat where a row does not call it one: as JSON text in a cell, or spread over a request of Cohere's."""

import re
from collections.abc import Mapping
from typing import Any

from shardtune.files.faults import BadRow, notify
from shardtune.files.spellings import KEYS, PART_OF_ANY_COLUMN, PART_OF_COLUMN, ROLES, normalise_name, spell_key
from shardtune.files.values import to_structure

_ROLE_KEYS = [key for keys in KEYS["role"] for key in keys]
_BODY_KEYS = [key for name in ("content", "tool_calls") for keys in KEYS[name] for key in keys]
_OPENS_OBJECT = re.compile(r"\s*(\[\s*)?\{")
_OPENS_REQUEST = re.compile(r"""\s*\{\s*["'](messages|conversations|contents)["']\s*:\s*\[""")
_SPEAKER = re.compile(rf"""(?i)["'](?:{"|".join(_ROLE_KEYS)})["']\s*:\s*["']([^"']+)""")
_BODY = re.compile(rf"""(?i)["'](?:{"|".join(_BODY_KEYS)}|toolCalls)["']\s*:""")


def parse_chat(value: Any, roles: Mapping[str, str]) -> dict[str, Any] | None:
    """Return {"messages": [...]} and any keys beside them, if a text is JSON of a message, messages or a request.

    Other JSON is text, though it may have a `role`.
    """
    if not isinstance(value, str) or not (opening := _OPENS_OBJECT.match(value)):
        return None
    if not any(_name_role(speaker, roles) for speaker in _SPEAKER.findall(value)) or not _BODY.search(value):
        return None
    try:
        parsed = to_structure(value, "a chat in a cell")
    except BadRow:
        if opening[1] or _OPENS_REQUEST.match(value):  # cut short, say, or in Python's spelling, as pandas writes it
            raise
        return None
    row = parsed if isinstance(parsed, dict) else {"messages": parsed}
    if key := next((key for key in row if PART_OF_ANY_COLUMN.get(spell_key(key)) == "messages"), None):
        row = {"messages" if name == key else name: item for name, item in row.items() if item is not None}
    else:
        row = {"messages": [parsed]}
    messages = row.get("messages")
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        return None
    spoken = [message for message in messages if find_role(message, roles)]
    has_bodies = all(not set(map(spell_key, message)).isdisjoint(_BODY_KEYS) for message in spoken)
    return row if spoken and has_bodies else None


def find_role(message: Any, roles: Mapping[str, str]) -> str | None:
    """Return a message's role, a call counting as the assistant's, or None if it has no known one."""
    if not isinstance(message, dict):
        return None
    spelling = next((value for key, value in message.items() if value and spell_key(key) in _ROLE_KEYS), "")
    role = _name_role(spelling, roles)
    return "assistant" if role == "call" else role


def _name_role(spelling: Any, roles: Mapping[str, str]) -> str | None:
    own = {normalise_name(name): role for name, role in roles.items()}
    return own.get(normalise_name(spelling)) or ROLES.get(normalise_name(spelling))


def open_cells(parts: dict[str, Any], unused: dict[str, Any], roles: Mapping[str, str]) -> None:
    """Replace each part that is a chat in JSON by its messages. An input after a prompt is the prompt's material."""
    asked = "prompt" if "prompt" in parts else "input"
    for part in (asked, "completion", "system"):
        if not (row := parse_chat(parts.get(part), roles)):
            continue
        messages = row.pop("messages")
        speakers = [find_role(message, roles) for message in messages]
        if part == "system" and speakers != ["system"]:
            continue
        if part == "completion" and speakers[0] != "assistant":
            prompt = parts.get(asked)
            if speakers[-1] != "assistant":
                continue
            if isinstance(prompt, str):
                at = next((at for at in reversed(range(len(messages))) if prompt in messages[at].values()), None)
                if at is None:
                    notify("a reply that is a chat in JSON, and does not repeat its prompt, is trained as that JSON.")
                    continue
                parts[asked], messages = messages[: at + 1], messages[at + 1 :] or messages
        parts[part] = messages[0] if part == "system" else messages
        for key, value in row.items():
            own = PART_OF_ANY_COLUMN.get(spell_key(key))
            if value and own in ("system", "tools", "template_kwargs") and own not in parts:
                parts[own] = value
            elif value or value == 0:
                unused[key] = value


def gather_request(fields: dict[str, Any]) -> dict[str, Any]:
    """Return a request to Cohere's first API with its turns as `messages`, and any other row as it is."""
    keys = {spell_key(key): key for key, value in fields.items() if value is not None}
    if keys.keys().isdisjoint(("chat_history", "preamble", "tool_results")):
        return fields
    if any(PART_OF_COLUMN.get(name) in ("messages", "prompt", "input") and fields[key] for name, key in keys.items()):
        return fields
    names = ("chat_history", "message", "tool_results", "text", "tool_calls")
    history, message, results, text, calls = (fields[keys[name]] if name in keys else None for name in names)
    history = to_structure(history or [], "the chat_history")
    if not isinstance(history, list) or not all(isinstance(turn, dict) for turn in history):
        return fields
    if not history and not message:
        if results and text:
            raise BadRow("the row has tool_results, but no message or chat_history that led to them. Add one.")
        return fields
    messages = list(history)
    asked = [{"role": "user", "content": message}] if message else []
    if results := to_structure(results or [], "the tool_results"):
        if not isinstance(results, list) or not all(isinstance(result, dict) for result in results):
            raise BadRow('the tool_results must be a list such as [{"call": {...}, "outputs": [...]}].')
        if not (history and any(spell_key(key) == "tool_calls" and value for key, value in history[-1].items())):
            # A request of a single step leaves out the turn that made the calls, which each result repeats.
            messages += [*asked, {"role": "assistant", "tool_calls": [result.get("call") for result in results]}]
            asked = []
        messages.append({"role": "tool", "content": results})
        if message not in map(_get_text, history):
            messages += asked
    elif _ends_with_reply(history, message, text, calls):  # as a response's history does
        text = calls = None
    else:
        messages += asked
    if (calls := to_structure(calls or [], "the tool_calls")) or text:
        messages.append({"role": "assistant", "content": text or "", "tool_calls": calls})
    return {key: value for key, value in fields.items() if spell_key(key) not in names} | {"messages": messages}


def _get_text(turn: dict[str, Any]) -> Any:
    return turn.get("message") or turn.get("content") or None


def _ends_with_reply(history: list[dict[str, Any]], message: Any, text: Any, calls: Any) -> bool:
    if len(history) < 2 or find_role(history[-1], {}) != "assistant" or not (text or calls):
        return False
    is_same = _get_text(history[-1]) == (text or None) and (history[-1].get("tool_calls") or None) == (calls or None)
    return is_same and (not message or message == _get_text(history[-2]))
