"""Read a row as something to answer: a chat that may lack its last reply, and the answer that the row expects."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from shardtune.files.conversations import Conversation, build_turns
from shardtune.files.faults import UNUSED, BadRow, collect_notes, notify
from shardtune.files.layouts import to_record
from shardtune.files.messages import Message, MessageReader
from shardtune.files.spellings import COLUMNS, PART_OF_ANY_COLUMN, PREFERENCE_COLUMNS, spell_key
from shardtune.files.values import find_columns

_ANSWERS = ("answer", "ground_truth", *COLUMNS["completion"])  # the first of these that a row has is its answer
_OF_A_REPLY = (*_ANSWERS, *COLUMNS["reasoning"], *PREFERENCE_COLUMNS["chosen"], *PREFERENCE_COLUMNS["rejected"])
_STAND_IN = "\0"  # for the missing reply, so that a bare prompt is read by the layouts that training reads


def to_chat(fields: dict[str, Any], columns: dict[str, Any], protected: bool, roles: Mapping[str, str]) -> Conversation:
    """Return the chat that training would read, or else the row's bare prompt. Raises BadRow.

    As in TRL, a column named `prompt` is the prompt, and the columns that it was made from are for the rewards alone.
    """
    fields, mapped = find_columns(fields, columns)
    prompt, fault = find_own_prompt(fields, columns), None
    fields = {key: value for key, value in fields.items() if key in mapped.values() or not _is_told(key, value, prompt)}
    if "completion" not in fields and not {"answer", "ground_truth", "solution"}.isdisjoint(map(spell_key, fields)):
        fields = _drop_label(fields, mapped)
    lacks_column = "completion" in columns.keys() - mapped.keys()
    if lacks_column or not isinstance(prompt, list):
        try:
            return _read_chat(fields, columns, protected, roles)
        except BadRow as error:
            if lacks_column:
                raise
            fault = error
    if "completion" not in fields:
        fields = _drop_label(fields, mapped)
    kept = {key: fields[key] for part, key in mapped.items() if part != "completion"}
    others = {key: value for key, value in fields.items() if key not in mapped.values()}
    others = {key: value for key, value in others.items() if spell_key(key) not in _OF_A_REPLY}
    parts = {PART_OF_ANY_COLUMN.get(spell_key(key)) for key in others}
    if fault and {"messages", "prompt", "input"}.isdisjoint([*mapped, *parts]):
        raise fault
    of_prompt = {part: column for part, column in columns.items() if part != "completion"}
    chat = _read_chat(others | kept | {"completion": _STAND_IN}, of_prompt, protected, roles)
    *messages, last = chat.messages
    if fault and last["content"] != _STAND_IN:
        raise fault
    if messages and messages[-1]["role"] == "assistant":
        raise BadRow("its prompt ends with an assistant's message, and a reply cannot be continued. Remove that.")
    return chat._replace(messages=messages)


def find_own_prompt(fields: dict[str, Any], columns: dict[str, Any]) -> Any:
    """Return the column named `prompt`, unless --columns takes the prompt from elsewhere."""
    mapped = find_columns(fields, columns)[1]
    is_elsewhere = "messages" in mapped or "text" in mapped or mapped.get("prompt", "prompt") != "prompt"
    return None if is_elsewhere else fields.get("prompt") or None


def _drop_label(fields: dict[str, Any], mapped: dict[str, str]) -> dict[str, Any]:
    """A false label marks a bad reply in unpaired preferences. Beside an answer or a bare prompt it is a class."""
    return {key: value for key, value in fields.items() if spell_key(key) != "label" or key in mapped.values()}


def _is_told(key: str, value: Any, prompt: Any) -> bool:
    """Whether a column that training would show the model is only for the rewards, since the row has this `prompt`."""
    if prompt is None or key == "prompt":
        return False
    part = PART_OF_ANY_COLUMN.get(spell_key(key))
    if part == "prompt" or spell_key(key) in ("choices", "options"):
        return True
    if isinstance(prompt, list):
        return part in ("messages", "input", "history")
    if part == "messages":  # unless the prompt only repeats one of them
        return not _holds(value, str(prompt).strip())
    return part == "input" and (not isinstance(value, str) or value.strip() in str(prompt))


def _holds(value: Any, text: str) -> bool:
    if isinstance(value, dict | list):
        return any(_holds(item, text) for item in (value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and text in value


def _read_chat(
    fields: dict[str, Any], columns: dict[str, Any], protected: bool, roles: Mapping[str, str]
) -> Conversation:
    with _hold_notes():
        record = to_record(fields, columns, protected, roles=roles)
        if not isinstance(record, Conversation):
            raise BadRow("the row is plain text, and holds no prompt. Name one with --columns prompt=COLUMN.")
    return record


@contextlib.contextmanager
def _hold_notes() -> Iterator[None]:
    """Pass on the notes of a reading that succeeds, except that a column is not used: rewards get every column."""
    with collect_notes(notes := dict[str, None]()):
        yield
    for note in notes:
        if not (note.endswith(UNUSED) and " column" in note):
            notify(note)


def drop_last_reply(chat: Conversation) -> Conversation:
    """Return the prompt of a chat from `to_chat`, which may or may not end with a reply. Raises BadRow."""
    messages = chat.messages[:-1] if chat.messages[-1]["role"] == "assistant" else chat.messages
    if not messages:
        raise BadRow("the row has no prompt. Add one.")
    return chat._replace(messages=messages)


def find_answer(fields: dict[str, Any], columns: dict[str, Any], chat: Conversation) -> Message | None:
    """Return the column of answers as a reply, or else the reply that ends the chat, or else the row's label."""
    fields, mapped = find_columns(fields, columns)
    by_name = {spell_key(key): value for key, value in fields.items() if key not in mapped.values()}
    values = [fields[mapped["completion"]]] if "completion" in mapped else [by_name.get(name) for name in _ANSWERS]
    last = chat.messages[-1] if chat.messages[-1]["role"] == "assistant" else None
    if last is None:
        values.append(by_name.get("label"))
    value = next((value for value in values if value not in (None, "", [])), None)
    if value is not None and not (last and last.get("tool_calls")):
        with contextlib.suppress(BadRow), collect_notes({}):  # it may be anything that a user's own reward reads
            turns = build_turns(value, "assistant", MessageReader(True, {}, {}))
            return turns[0] if turns[0]["role"] == "assistant" else turns[-1]  # which repeat the prompt
    return last
