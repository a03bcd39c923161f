"""Turn a row into what it holds, whatever its layout: a conversation, plain text, or marked segments."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from shardtune.files import spellings
from shardtune.files.apps import read_export
from shardtune.files.cells import gather_request, open_cells, parse_chat
from shardtune.files.conversations import Conversation, build_conversation, require_text, take_weight
from shardtune.files.faults import BadRow, notify
from shardtune.files.grouping import refuse_lone_message
from shardtune.files.messages import MessageReader
from shardtune.files.parts import Segments, read_segments, refuse_marks_beside_text, take_token_ids
from shardtune.files.plans import CHAT_PARTS, MAIN_PARTS, MAY_BE_ABSENT, NoLayout, plan_layout, require_mapped
from shardtune.files.spellings import DEFAULT_SYSTEM, PART_OF_ANY_COLUMN, PART_OF_COLUMN, spell_key
from shardtune.files.tools import SERVICE_TOOL
from shardtune.files.values import find_columns, refuse_media, report_unused
from shardtune.options.config_file import name_program


class WeightedText(NamedTuple):
    text: str
    weight: float


Record = Conversation | str | WeightedText | Segments


def to_record(
    fields: dict[str, Any],
    columns: dict[str, Any],
    protected: bool,
    preformatted: bool = False,
    roles: Mapping[str, str] | None = None,
) -> Record:
    """Convert a row, or raise BadRow. Errors and notes name a file's own columns and roles only if not `protected`."""
    roles = roles or {}
    if DEFAULT_SYSTEM in fields:
        rest = {key: value for key, value in fields.items() if key != DEFAULT_SYSTEM}
        return _open_with(fields[DEFAULT_SYSTEM], to_record(rest, columns, protected, preformatted, roles))
    fields, mapped = find_columns(fields, columns)
    if "images" in mapped:  # a caller that takes them has taken their column out
        refuse_media("images")
    if mapped.keys().isdisjoint(MAIN_PARTS):
        if columns.keys().isdisjoint(("role", "content")) and (chat_row := read_export(fields, roles)):
            if not chat_row["messages"]:
                return WeightedText("", 0.0)
            fields = {key: fields[key] for key in mapped.values()} | chat_row
        fields = gather_request(fields)
    return _read_columns(fields, columns, mapped, protected, preformatted, roles)


def _read_columns(
    fields: dict[str, Any], columns: dict[str, Any], mapped: dict[str, str], protected: bool, preformatted: bool,
    roles: Mapping[str, str],
) -> Record:  # fmt: skip
    """`mapped` has the key of each part of --columns that the row has."""
    has_role = "role" in mapped
    mapped = {part: key for part, key in mapped.items() if part not in ("role", "content")}
    missing = {part: column for part, column in columns.items() if part not in mapped}
    in_messages = {part: column for part, column in missing.items() if part in MAY_BE_ABSENT or "messages" in mapped}
    if mapped:  # a row with none of the mapped columns is recognised as usual, so that sources can be mixed
        require_mapped(fields, {part: missing[part] for part in missing if part not in in_messages}, protected)
    try:
        keys, others, note = plan_layout(fields, mapped, protected)
    except NoLayout:
        require_mapped(fields, missing, protected)
        if not any(PART_OF_COLUMN.get(spell_key(key)) in CHAT_PARTS for key in fields):
            refuse_lone_message(fields, has_role)
        raise
    if "text" in keys and (row := parse_chat(fields[keys["text"]], roles)):
        rest = {key: value for key, value in fields.items() if key != keys["text"] and value not in (None, "")}
        others_mapped = {part: column for part, column in columns.items() if part != "text"}
        return to_record(rest | row, others_mapped, protected, roles=roles)
    is_text = "text" in keys and ("prompt" not in keys or preformatted)
    is_guessed_text = is_text and "text" not in mapped and not preformatted
    if (is_guessed_text and len(fields) > 1) or ("messages" in keys and not _is_list(fields[keys["messages"]])):
        refuse_lone_message(fields, has_role)  # a column such as `conversation` may hold an id
    if note:
        notify(note)

    unused = {key: fields[key] for key in others}
    reader = MessageReader(protected, _shorten_paths(in_messages, keys), roles)
    if is_guessed_text:
        refuse_marks_beside_text(unused)
    record = _build_text(fields, keys, unused) if is_text else _build_record(fields, keys, unused, reader, roles)

    missing = {part: column for part, column in missing.items() if part not in reader.keys_found}
    if mapped:
        require_mapped(fields, missing, protected)
    for column in missing.values():
        notify(f"some rows have no {column}, which --columns names. They are read without it.")
    for key, value in unused.items():
        if spell_key(key) != "schema_version" and not _is_copy(key, value, record):
            number = list(fields).index(key) + 1 if key in fields else None
            _mention_unused(key, number, protected, isinstance(record, Conversation))
    return record


def _is_list(value: Any) -> bool:
    return isinstance(value, list) or str(value).lstrip().startswith("[")


def _shorten_paths(in_messages: dict[str, Any], keys: dict[str, str]) -> dict[str, Any]:
    """--columns may name a key of each message by its whole path, as in `chat[*].who`."""
    if not in_messages or "messages" not in keys:
        return in_messages
    prefix = rf"^{re.escape(keys['messages'])}(\[\*?\]|\.\*)?\."
    return {part: re.sub(prefix, "", str(column)) for part, column in in_messages.items()}


def _build_text(fields: dict[str, Any], keys: dict[str, str], unused: dict[str, Any]) -> str | WeightedText:
    """Take the marks out of `unused`, and put there the parts for which a text has no place."""
    parts = {part: fields[key] for part, key in keys.items()}
    text, weight = require_text(parts["text"], "the text"), take_weight(parts, unused)
    unused |= {key: parts[part] for part, key in keys.items() if part not in ("text", "weight")}
    return text if weight == 1 else WeightedText(text, weight)


def _build_record(
    fields: dict[str, Any],
    keys: dict[str, str],
    unused: dict[str, Any],
    reader: MessageReader,
    roles: Mapping[str, str],
) -> Record:
    """The same for every other layout."""
    parts = {part: fields[key] for part, key in keys.items()}
    if "segments" in parts:
        return Segments(read_segments(parts["segments"], reader.protected), take_weight(parts, unused))
    if "input_ids" in parts:
        return Segments(take_token_ids(parts["input_ids"], unused), take_weight(parts, unused))
    if any(spell_key(key) in spellings.SERVICE_TOOLS and value not in (None, "", []) for key, value in fields.items()):
        raise BadRow(SERVICE_TOOL)
    open_cells(parts, unused, roles)
    return build_conversation(parts, keys, unused, reader)


def _open_with(system: str, record: Record) -> Record:
    """Give --system_prompt to a chat that has none."""
    if not isinstance(record, Conversation) or len(record.messages) == 1:
        notify("plain text has no place for --system_prompt, and is trained without it.")
    elif record.messages[0]["role"] not in ("system", "developer"):
        return record._replace(messages=[{"role": "system", "content": system}, *record.messages])
    return record


def _is_copy(key: str, value: Any, record: Any) -> bool:
    """Whether a column that could hold a part of the row only repeats one, or all of them."""
    if not isinstance(value, str) or (spell_key(key) not in PART_OF_ANY_COLUMN and len(value) < 20):
        return False
    if not isinstance(record, Conversation):
        return isinstance(record, str) and value.strip() in record
    if any(value.strip() in m.get(name, "") for m in record.messages for name in ("content", "reasoning_content")):
        return True
    is_text = PART_OF_COLUMN.get(spell_key(key)) == "text"
    return is_text and all(m["content"].strip() in value for m in record.messages if m["role"] != "system")


def _mention_unused(key: str, number: int | None, protected: bool, is_chat: bool) -> None:
    name = spell_key(key)
    if is_chat and (name in ("passage", "article", "document") or PART_OF_COLUMN.get(name) in ("input", "text")):
        notify(
            f"the column {name} is not trained, though it holds other text than the conversation. To use it, "
            f"put it in the messages, or after a prompt with --columns input={name}."
        )
    else:
        report_unused("column", key, protected, number)
    if name in spellings.PREFERENCE_COLUMNS["rejected"]:
        notify(f"the rows are preference pairs. To tune on both of their sides, use `{name_program('dpo')}`.")
