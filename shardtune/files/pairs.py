"""Turn a row of preference data into its chosen and its rejected side, each read as a row for fine-tuning would be."""

import itertools
import re
from collections.abc import Collection, Mapping
from typing import Any

from shardtune.files.faults import BadRow, notify
from shardtune.files.layouts import Conversation, to_record
from shardtune.files.messages import Message, MessageReader
from shardtune.files.names import PART_OF_ANY_COLUMN, PART_OF_COLUMN, PREFERENCE_COLUMNS, ROLE_KEYS, spell_key
from shardtune.files.segments import Segments
from shardtune.files.spellings import ROLES
from shardtune.files.values import find_columns, is_switch, report_unused, to_structure, to_weight

Side = Conversation | Segments | None  # a reply that is rated on its own has no other side

_SPEAKER = re.compile(rf"""(?i)["'](?:{"|".join(ROLE_KEYS)})["']\s*:\s*["']([^"']+)""")
_LAYOUTS = "Give it chosen and rejected, or completion and label, or name yours as in --columns chosen=A,rejected=B."


def find_sides(fields: dict[str, Any], columns: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the fields, opened as far as --columns reaches, and the keys of `chosen`, `rejected` and `label`."""
    fields, mapped = find_columns(fields, columns)
    keys = {part: key for part, key in mapped.items() if part in PREFERENCE_COLUMNS}
    free = {spell_key(key): key for key in fields if key not in mapped.values()}
    for part, names in PREFERENCE_COLUMNS.items():
        if part not in columns and (found := [free[name] for name in names if name in free]):
            keys[part] = min(found, key=lambda key: _is_blank(fields[key]))  # a table may merge several layouts
    return fields, keys


def to_sides(
    fields: dict[str, Any], columns: Mapping[str, Any], protected: bool, roles: Mapping[str, str]
) -> tuple[Side, Side]:
    """Return the chosen and the rejected side, in which only the reply is to be labelled. Raises BadRow."""
    fields, keys = find_sides(fields, columns)
    columns = {part: column for part, column in columns.items() if part not in PREFERENCE_COLUMNS}
    filled = {part: key for part, key in keys.items() if not _is_blank(fields[key])}
    rest = {key: value for key, value in fields.items() if key not in keys.values()}
    if "label" in keys and filled.keys() <= {"label"}:
        return _read_rated(rest, fields[keys["label"]], columns, protected, roles)
    for part in ("chosen", "rejected"):
        if part not in filled:
            fix = "Fill it in, or remove the row." if part in keys else _LAYOUTS
            raise BadRow(f"the row has no {part} reply. {fix}")
    if "label" in filled:
        report_unused("column", filled["label"], protected)
    for key in [key for key in rest if spell_key(key) == "input"]:
        if isinstance(request := _parse_messages(rest[key], roles, ("messages",)), dict):  # OpenAI's
            del rest[key]
            rest |= {name: value for name, value in request.items() if value is not None}

    replies = {filled[part]: _parse_messages(fields[filled[part]], roles) for part in ("chosen", "rejected")}
    reader = MessageReader(protected, {part: columns[part] for part in columns.keys() & {"role", "content"}}, roles)
    parts = {key: PART_OF_ANY_COLUMN.get(spell_key(key)) for key, value in rest.items() if value or value == 0}
    chat = columns.pop("messages", None) or next((key for key, part in parts.items() if part == "messages"), None)
    has_prompt = "prompt" in columns or not {"prompt", "input"}.isdisjoint(parts.values())

    def read(part: str, key: str) -> Conversation:
        return _require_chat(to_record(rest | {key: replies[key]}, columns | {part: key}, protected, roles=roles))

    if all(_is_chat(reply) and reader.read(reply)[0]["role"] != "assistant" for reply in replies.values()):
        rest = {key: value for key, value in rest.items() if value not in replies.values()}  # copies of a side
        chosen, rejected = (read("messages", key) for key in replies)
        count = _count_common_turns(chosen, rejected)
        return _hide_replies(chosen, count), _hide_replies(rejected, count)
    if chat is None and not has_prompt and "prompt" not in map(PART_OF_COLUMN.get, map(spell_key, rest)):
        for key in rest:
            report_unused("column", key, protected)
        return _split_texts(*replies.values())
    if chat and chat in rest and reader.read(rest[chat])[-1]["role"] == "assistant":  # as a rule, a copy of a side
        if not has_prompt:
            raise BadRow("its messages end with a reply, so they are no prompt. End them before the two sides begin.")
        report_unused("column", chat, protected)
        del rest[chat]
    elif chat:
        columns["prompt"] = chat
        rest |= {chat: to_structure(rest[chat], "the messages")} if chat in rest else {}
    rest |= {key: _parse_messages(rest[key], roles) for key in rest if parts.get(key) == "prompt"}
    chosen, rejected = (read("completion", key) for key in replies)
    count = _find_last_user(chosen.messages[: _count_common_turns(chosen, rejected)])  # a history is no reply
    return _hide_replies(chosen, count), _hide_replies(rejected, count)


def _is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value is None or value == []


def _parse_messages(value: Any, roles: Mapping[str, str], keys: Collection[str] = ROLE_KEYS) -> Any:
    """A table's cell holds messages as JSON, in objects with one of these `keys`. Other JSON is a reply's text."""
    if not isinstance(value, str) or not re.match(r"\s*\[?\s*\{", value):
        return value
    if {*ROLES, *map(spell_key, roles)}.isdisjoint(map(spell_key, _SPEAKER.findall(value))):
        return value
    parsed = to_structure(value, "the messages")
    first = parsed[0] if isinstance(parsed, list) else parsed
    return parsed if any(spell_key(key) in keys for key in first) else value


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 1 and all(isinstance(item, dict) for item in value)


def _require_chat(record: Any) -> Conversation:
    if not isinstance(record, Conversation) or len(record.messages) == 1:
        raise BadRow("the reply has no prompt. Add one, or name it with --columns prompt=COLUMN.")
    return record


def _hide_replies(chat: Conversation, count: int) -> Conversation:
    """Make the first `count` messages the prompt."""
    prompt = [message | {"weight": 0} if message["role"] == "assistant" else message for message in chat.messages]
    return chat._replace(messages=prompt[:count] + chat.messages[count:])


def _find_last_user(messages: list[Message]) -> int:
    return max((number for number, message in enumerate(messages) if message["role"] == "user"), default=0)


def _count_common_turns(chosen: Conversation, rejected: Conversation) -> int:
    """Return how many messages both sides begin with, short of the last. A reply must follow in each."""
    count = min(len(chosen.messages), len(rejected.messages)) - 1
    count = next((number for number in range(count) if chosen.messages[number] != rejected.messages[number]), count)
    if not count or {chosen.messages[count]["role"], rejected.messages[count]["role"]} != {"assistant"}:
        raise BadRow(
            f"its sides must be the same up to a reply, but part at message {count + 1}. Give them one prompt."
        )
    return count


def _split_texts(chosen: Any, rejected: Any) -> tuple[Side, Side]:
    """Each side is a whole text. The words that both begin with are the prompt."""
    both = zip(chosen, rejected, strict=False) if isinstance(chosen, str) and isinstance(rejected, str) else ()
    common = "".join(first for first, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], both))
    words = common.rsplit(maxsplit=1) if not common[-1:].isspace() else [common.rstrip(), ""]
    prompt = words[0] if len(words) > 1 else common * (not common.isascii())  # some scripts have no spaces
    if not prompt.strip():
        raise BadRow("its sides begin differently, and it has no prompt. Name one with --columns prompt=COLUMN.")
    notify(
        "pairs of texts without a prompt column are used with no chat template. Their common beginning is the prompt."
    )
    first, second = (Segments([(prompt, 0.0), (text[len(prompt) :], 1.0)], 1.0) for text in (chosen, rejected))
    return first, second


def _read_rated(
    fields: dict[str, Any], label: Any, columns: dict[str, Any], protected: bool, roles: Mapping[str, str]
) -> tuple[Side, Side]:
    if isinstance(label, list) or not is_switch(label):
        raise BadRow("its label is not true or false. Give a desirable reply true, and an undesirable one false.")
    fields = fields | {key: _parse_messages(fields[key], roles) for key in fields if spell_key(key) in PART_OF_COLUMN}
    chat = _require_chat(to_record(fields, columns, protected, roles=roles))
    parts = {*columns, *(PART_OF_ANY_COLUMN.get(spell_key(key)) for key in fields if not _is_blank(fields[key]))}
    if parts & {"messages", "history"}:  # the rating is of what follows the user's last message
        chat = _hide_replies(chat, _find_last_user(chat.messages))
    return (chat, None) if to_weight(label, "label") else (None, chat)
