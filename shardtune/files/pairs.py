"""Turn a row of preference data into its chosen and its rejected side, each read as a row for fine-tuning would be."""

import os
from collections.abc import Mapping
from typing import Any

from shardtune.files.cells import find_role, parse_chat
from shardtune.files.conversations import Conversation
from shardtune.files.faults import BadRow, notify
from shardtune.files.layouts import to_record
from shardtune.files.messages import Message, MessageReader
from shardtune.files.parts import Segments
from shardtune.files.rankings import name_sides
from shardtune.files.spellings import PART_OF_ANY_COLUMN, PART_OF_COLUMN, PREFERENCE_COLUMNS, spell_key
from shardtune.files.values import find_columns, is_switch, report_unused, to_list, to_structure, to_weight

Side = Conversation | Segments | None  # a reply that is rated on its own has no other side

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


def is_pair(fields: dict[str, Any]) -> bool:
    try:
        return {"chosen", "rejected"} <= find_sides(name_sides(fields), {})[1].keys()
    except BadRow:  # a tie, say
        return True


def to_sides(
    fields: dict[str, Any], columns: Mapping[str, Any], protected: bool, roles: Mapping[str, str]
) -> tuple[Side, Side]:
    """Return the chosen and the rejected side, in which only the reply is to be labelled. Raises BadRow."""
    fields, keys = find_sides(fields, columns)
    is_named = any(not _is_blank(fields[key]) for part, key in keys.items() if part != "label")
    if not is_named and columns.keys().isdisjoint((*PREFERENCE_COLUMNS, "completion")):
        fields, keys = find_sides(name_sides(fields), columns)
    filled = {part: key for part, key in keys.items() if not _is_blank(fields[key])}
    if "rejected" in filled and "chosen" not in filled and (own := _find_own_reply(fields, keys, columns)):
        keys["chosen"] = filled["chosen"] = own[1]
        columns = {part: column for part, column in columns.items() if part != own[0]}
    columns = {part: column for part, column in columns.items() if part not in PREFERENCE_COLUMNS}
    rest = {key: value for key, value in fields.items() if key not in keys.values()}
    if "label" in keys and filled.keys() <= {"label"}:
        return _read_rated(rest, fields[keys["label"]], columns, protected, roles)
    for part in ("chosen", "rejected"):
        if part not in filled:
            fix = "Fill it in, or remove the row." if part in keys else _LAYOUTS
            raise BadRow(f"the row has no {part} reply. {fix}")
    if filled["chosen"] == filled["rejected"]:
        raise BadRow("one column would be both of its sides. Name two, as in --columns chosen=A,rejected=B.")
    if "label" in filled:
        report_unused("column", filled["label"], protected)
    rest = _open_request(rest, roles)
    replies = {filled[part]: _parse_reply(fields[filled[part]], roles) for part in ("chosen", "rejected")}
    return _read_pair(rest, replies, columns, protected, roles)


def _open_request(fields: dict[str, Any], roles: Mapping[str, str]) -> dict[str, Any]:
    """OpenAI's `input` is a whole request. Return the fields with its keys in its place."""
    fields = dict(fields)
    for key in [key for key in fields if spell_key(key) == "input"]:
        request = fields[key]
        if not any(value and PART_OF_COLUMN.get(spell_key(name)) == "prompt" for name, value in fields.items()):
            request = parse_chat(request, roles) or request
        if isinstance(request, dict):
            del fields[key]
            fields |= {name: value for name, value in request.items() if value is not None}
    return fields


def _read_pair(
    fields: dict[str, Any], replies: dict[str, Any], columns: dict[str, Any], protected: bool, roles: Mapping[str, str]
) -> tuple[Side, Side]:
    """`replies` has the chosen and the rejected side by their keys, and `fields` the rest of the row."""
    reader = MessageReader(protected, {part: columns[part] for part in columns.keys() & {"role", "content"}}, roles)
    parts = {key: PART_OF_ANY_COLUMN.get(spell_key(key)) for key, value in fields.items() if value or value == 0}
    chat_key = columns.pop("messages", None) or next((key for key, part in parts.items() if part == "messages"), None)
    has_prompt = "prompt" in columns or not {"prompt", "input"}.isdisjoint(parts.values())
    stands_alone = chat_key is None and not has_prompt

    def read(part: str, key: str, side: Any) -> Conversation:
        return _require_chat(to_record(fields | {key: side}, columns | {part: key}, protected, roles=roles))

    if chats := _complete_chats(replies, stands_alone, reader):
        fields = {key: value for key, value in fields.items() if value not in chats.values()}  # copies of a side
        chosen, rejected = (read("messages", key, chat) for key, chat in chats.items())
        count = _count_common_turns(chosen, rejected)
    elif stands_alone and not any(PART_OF_COLUMN.get(spell_key(key)) == "prompt" for key in fields):
        for key in fields:
            report_unused("column", key, protected)
        return _split_texts(*replies.values())
    else:
        if chat_key:
            _make_prompt(chat_key, fields, columns, has_prompt, reader)
        chosen, rejected = (read("completion", key, reply) for key, reply in replies.items())
        count = _find_last_user(chosen.messages[: _count_common_turns(chosen, rejected)])  # a history is no reply
    return _hide_replies(chosen, count), _hide_replies(rejected, count)


def _complete_chats(replies: dict[str, Any], stands_alone: bool, reader: MessageReader) -> dict[str, Any] | None:
    """Return both sides as whole chats, or None for mere replies. The rejected may borrow the other's prompt."""
    (chosen_key, chosen), (rejected_key, rejected) = replies.items()
    is_whole = [_is_chat(side) and reader.read(side)[0]["role"] != "assistant" for side in (chosen, rejected)]
    if all(is_whole):
        return replies
    if PART_OF_COLUMN.get(spell_key(chosen_key)) == "messages" or (is_whole[0] and stands_alone):
        return {chosen_key: chosen, rejected_key: _replace_reply(chosen, rejected, reader)}
    return None


def _make_prompt(
    key: str, fields: dict[str, Any], columns: dict[str, Any], has_prompt: bool, reader: MessageReader
) -> None:
    """Map the messages under `key` as the prompt. If they end with a reply, as a rule they only copy a side."""
    if key in fields and reader.read(fields[key])[-1]["role"] == "assistant":
        if not has_prompt:
            raise BadRow("its messages end with a reply, so they are no prompt. End them before the two sides begin.")
        report_unused("column", key, reader.protected)
        del fields[key]
        return
    columns["prompt"] = key
    if key in fields:
        fields[key] = to_structure(fields[key], "the messages")


def _find_own_reply(fields: dict[str, Any], keys: dict[str, str], columns: Mapping[str, Any]) -> tuple[str, str] | None:
    """ms-swift adds the rejected side to a row for fine-tuning. Return the part and the key that hold the other."""
    if "chosen" in keys and spell_key(keys["rejected"]) not in ("rejected_response", "rejected_messages"):
        return None
    usual = {PART_OF_COLUMN.get(spell_key(key)): key for key in fields if not _is_blank(fields[key])}
    found = usual | find_columns(fields, columns)[1]
    return next(((part, found[part]) for part in ("completion", "messages") if part in found), None)


def _replace_reply(chat: Any, reply: Any, reader: MessageReader) -> list[Any]:
    """Return the chat with `reply` in place of all that follows the user's last message."""
    chat = to_list(to_structure(chat, "the messages"))
    if [message["role"] for message in reader.read(chat)[-1:]] != ["assistant"]:
        raise BadRow(f"the row has no chosen reply. {_LAYOUTS}")
    end = max((at for at, item in enumerate(chat, 1) if "user" in (m["role"] for m in reader.read([item]))), default=0)
    if all(find_role(item, {}) for item in to_list(reply)):
        return chat[:end] + to_list(reply)
    return [*chat[:end], {"role": "assistant", "content": reply}]


def _is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value is None or value == []


def _parse_reply(value: Any, roles: Mapping[str, str]) -> Any:
    """A table's cell may hold a side's messages as JSON. Other JSON is a reply's text."""
    row = value if isinstance(value, dict) and isinstance(value.get("messages"), list) else parse_chat(value, roles)
    if row is None or "assistant" not in (find_role(message, roles) for message in row["messages"]):
        return value
    if any(item for key, item in row.items() if key != "messages"):
        raise BadRow("a side holds more than its messages. Give the rest columns of their own.")
    return row["messages"]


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
    prompt = _find_common_words(chosen, rejected) if isinstance(chosen, str) and isinstance(rejected, str) else ""
    if not prompt.strip():
        raise BadRow("its sides begin differently, and it has no prompt. Name one with --columns prompt=COLUMN.")
    notify(
        "pairs of texts without a prompt column are used with no chat template. Their common beginning is the prompt."
    )
    first, second = (Segments([(prompt, 0.0), (text[len(prompt) :], 1.0)], 1.0) for text in (chosen, rejected))
    return first, second


def _find_common_words(first: str, second: str) -> str:
    common = os.path.commonprefix([first, second])  # noqa: RUF071  (by character, as meant)
    if common[-1:].isspace():
        return common.rstrip()
    if len(words := common.rsplit(maxsplit=1)) > 1:
        return words[0]
    return "" if common.isascii() else common  # some scripts have no spaces


def _read_rated(
    fields: dict[str, Any], label: Any, columns: dict[str, Any], protected: bool, roles: Mapping[str, str]
) -> tuple[Side, Side]:
    if isinstance(label, list) or not is_switch(label):
        raise BadRow("its label is not true or false. Give a desirable reply true, and an undesirable one false.")
    chat = _require_chat(to_record(fields, columns, protected, roles=roles))
    parts = {*columns, *(PART_OF_ANY_COLUMN.get(spell_key(key)) for key in fields if not _is_blank(fields[key]))}
    if "completion" not in parts or parts & {"messages", "history"}:  # it rates what follows the user's last message
        chat = _hide_replies(chat, _find_last_user(chat.messages))
    return (chat, None) if to_weight(label, "label") else (None, chat)
