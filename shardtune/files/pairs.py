"""Turn a row of preference data into its chosen and its rejected side, each read as a row for fine-tuning would be."""

import itertools
import re
from collections.abc import Mapping
from typing import Any

from shardtune.files.faults import BadRow, notify
from shardtune.files.layouts import Conversation, to_record
from shardtune.files.messages import MessageReader
from shardtune.files.names import PART_OF_ANY_COLUMN, PART_OF_COLUMN, PREFERENCE_COLUMNS, spell_key
from shardtune.files.segments import Segments
from shardtune.files.values import find_columns, is_switch, report_unused, to_structure, to_weight

Side = Conversation | Segments | None  # a reply that is rated on its own has no other side

_MESSAGES_AS_TEXT = re.compile(r'\s*\[?\s*\{\s*"(role|from|content|value)"\s*:')
_LAYOUTS = "Give it chosen and rejected, or completion and label, or name yours as in --columns chosen=A,rejected=B."


def find_sides(fields: dict[str, Any], columns: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the fields, opened as far as --columns reaches, and the keys of `chosen`, `rejected` and `label`."""
    fields, mapped = find_columns(fields, columns)
    keys = {part: key for part, key in mapped.items() if part in PREFERENCE_COLUMNS}
    free = {spell_key(key): key for key in fields if key not in mapped.values()}
    for part, names in PREFERENCE_COLUMNS.items():
        if part not in columns and (name := next(filter(free.__contains__, names), None)):
            keys[part] = free[name]
    return fields, keys


def to_sides(
    fields: dict[str, Any], columns: Mapping[str, Any], protected: bool, roles: Mapping[str, str]
) -> tuple[Side, Side]:
    """Return the chosen and the rejected side, in which only the reply is to be labelled. Raises BadRow."""
    fields, keys = find_sides(fields, columns)
    columns = {part: column for part, column in columns.items() if part not in PREFERENCE_COLUMNS}
    sides = {part: keys[part] for part in ("chosen", "rejected") if part in keys and fields[keys[part]] is not None}
    rest = {key: value for key, value in fields.items() if key not in keys.values()}
    if not sides and "label" in keys:
        return _read_rated(rest, fields[keys["label"]], columns, protected, roles)
    for part in ("chosen", "rejected"):
        if part not in sides or not str(fields[sides[part]] if fields[sides[part]] != [] else "").strip():
            fix = "Fill it in, or remove the row." if part in keys else _LAYOUTS
            raise BadRow(f"the row has no {part} reply. {fix}")
    for key in [key for key in rest if spell_key(key) == "input" and isinstance(rest[key], dict)]:  # OpenAI's request
        request = rest.pop(key)
        rest |= request

    replies = {key: _parse_messages(fields[key]) for key in sides.values()}
    reader = MessageReader(protected, {part: columns[part] for part in columns.keys() & {"role", "content"}}, roles)
    parts = {key: PART_OF_ANY_COLUMN.get(spell_key(key)) for key, value in rest.items() if value or value == 0}
    chat = columns.pop("messages", None) or next((key for key, part in parts.items() if part == "messages"), None)
    has_prompt = "prompt" in columns or not {"prompt", "input"}.isdisjoint(parts.values())

    def read(part: str, key: str) -> Conversation:
        return _require_chat(to_record(rest | {key: replies[key]}, columns | {part: key}, protected, roles=roles))

    if all(_is_chat(reply) and reader.read(reply)[0]["role"] != "assistant" for reply in replies.values()):
        rest = {key: value for key, value in rest.items() if value not in replies.values()}  # copies of a side
        return _hide_common_turns(*(read("messages", key) for key in replies))
    if chat is None and not has_prompt and "prompt" not in map(PART_OF_COLUMN.get, map(spell_key, rest)):
        for key in rest:
            report_unused("column", key, protected)
        return _split_texts(*replies.values())
    # Beside a prompt, the messages may be a copy of the chosen side. They are then no context.
    if chat and not (has_prompt and chat in rest and reader.read(rest[chat])[-1]["role"] == "assistant"):
        columns["prompt"] = chat
        rest |= {chat: to_structure(rest[chat], "the messages")} if chat in rest else {}
    elif chat:
        report_unused("column", chat, protected)
        del rest[chat]
    rest |= {key: _parse_messages(rest[key]) for key in rest if parts.get(key) == "prompt"}
    chosen, rejected = (read("completion", key) for key in replies)
    return chosen, rejected


def _parse_messages(value: Any) -> Any:
    """A table's cell holds messages as JSON."""
    return to_structure(value, "the messages") if isinstance(value, str) and _MESSAGES_AS_TEXT.match(value) else value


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


def _hide_common_turns(chosen: Conversation, rejected: Conversation) -> tuple[Side, Side]:
    """Each side is a whole chat. The messages that both begin with are the prompt."""
    count = min(len(chosen.messages), len(rejected.messages)) - 1
    count = next((number for number in range(count) if chosen.messages[number] != rejected.messages[number]), count)
    if not count or {chosen.messages[count]["role"], rejected.messages[count]["role"]} != {"assistant"}:
        raise BadRow(
            f"its sides must be the same up to a reply, but part at message {count + 1}. Give them one prompt."
        )
    return _hide_replies(chosen, count), _hide_replies(rejected, count)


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
    fields = fields | {key: _parse_messages(fields[key]) for key in fields if spell_key(key) in PART_OF_COLUMN}
    chat = _require_chat(to_record(fields, columns, protected, roles=roles))
    if "messages" in {*columns, *(PART_OF_ANY_COLUMN.get(spell_key(key)) for key in fields)}:
        # In a whole chat, the rating is of what follows the user's last message.
        users = [number for number, message in enumerate(chat.messages) if message["role"] == "user"]
        chat = _hide_replies(chat, max(users, default=0))
    return (chat, None) if to_weight(label, "label") else (None, chat)
