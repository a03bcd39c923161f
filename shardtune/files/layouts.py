"""Turn a row into what it holds, whatever its layout: a conversation, plain text, or marked segments."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from shardtune.files import spellings
from shardtune.files.apps import read_export
from shardtune.files.cells import find_role, gather_request, open_cells, parse_chat
from shardtune.files.faults import BadRow, notify
from shardtune.files.grouping import refuse_lone_message
from shardtune.files.messages import Message, MessageReader
from shardtune.files.parts import Segments, read_segments, refuse_marks_beside_text, take_token_ids
from shardtune.files.plans import MAIN_PARTS, MAY_BE_ABSENT, NoLayout, advise_on_pair, plan_layout, require_mapped
from shardtune.files.spellings import PART_OF_ANY_COLUMN, PART_OF_COLUMN, spell_key
from shardtune.files.tools import SERVICE_TOOL, drop_merged_arguments, normalise_tools
from shardtune.files.values import (
    dump_json,
    find_columns,
    read_row_marks,
    refuse_media,
    report_unused,
    to_list,
    to_structure,
    to_text,
    to_truth,
    to_weight,
)
from shardtune.options.config_file import name_program


class Conversation(NamedTuple):
    """Messages in the chat format of transformers. One may have a `weight` other than 1, or else `pieces`."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    template_kwargs: dict[str, Any] | None = None
    weight: float = 1.0  # of the whole row


class Exchange(Conversation):
    """A chat whose prompt was given as a bare text, which a template may have rendered already."""

    __slots__ = ()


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
    if spellings.DEFAULT_SYSTEM in fields:
        system = (fields := dict(fields)).pop(spellings.DEFAULT_SYSTEM)
        return _open_with(system, to_record(fields, columns, protected, preformatted, roles))
    fields, mapped = find_columns(fields, columns)
    if "images" in mapped:  # a caller that takes them has taken their column out
        refuse_media("images")
    if mapped.keys().isdisjoint(MAIN_PARTS):
        if columns.keys().isdisjoint(("role", "content")) and (chat_row := read_export(fields, roles)):
            if not chat_row["messages"]:
                return WeightedText("", 0.0)
            fields = {key: fields[key] for key in mapped.values()} | chat_row
        fields = gather_request(fields)
    has_role, mapped = "role" in mapped, {part: key for part, key in mapped.items() if part not in ("role", "content")}
    missing = {part: column for part, column in columns.items() if part not in mapped}
    inner = {part: column for part, column in missing.items() if part in MAY_BE_ABSENT or "messages" in mapped}
    if mapped:  # a row with none of the mapped columns is recognised as usual, so that sources can be mixed
        require_mapped(fields, {part: missing[part] for part in missing if part not in inner}, protected)
    filled = tuple([(key, type(value).__name__) for key, value in fields.items() if value or value == 0])
    try:
        keys, others, note = plan_layout(tuple(fields), filled, tuple(mapped.items()), protected)
    except NoLayout:
        require_mapped(fields, missing, protected)
        if not any(PART_OF_COLUMN.get(spell_key(key)) in MAIN_PARTS[:3] for key in fields):
            refuse_lone_message(fields, has_role)
        raise
    if "text" in keys and (row := parse_chat(fields[keys["text"]], roles)):
        rest = {key: value for key, value in fields.items() if key != keys["text"] and value not in (None, "")}
        others_mapped = {part: column for part, column in columns.items() if part != "text"}
        return to_record(rest | row, others_mapped, protected, roles=roles)
    is_text = "text" in keys and ("prompt" not in keys or preformatted)
    is_guessed_text = is_text and "text" not in mapped and not preformatted
    chat = fields[keys["messages"]] if "messages" in keys else []  # a column such as `conversation` may hold an id
    if (is_guessed_text and len(fields) > 1) or not (isinstance(chat, list) or str(chat).lstrip().startswith("[")):
        refuse_lone_message(fields, has_role)
    if note:
        notify(note)
    parts, unused = {part: fields[key] for part, key in keys.items()}, {key: fields[key] for key in others}
    if inner and "messages" in keys:  # a key of each message may be named by its whole path
        prefix = rf"^{re.escape(keys['messages'])}(\[\*?\]|\.\*)?\."
        inner = {part: re.sub(prefix, "", str(column)) for part, column in inner.items()}
    reader = MessageReader(protected, inner, roles)
    record: Record
    if is_text:
        if is_guessed_text:
            refuse_marks_beside_text(unused)
        text, weight = _require_text(parts["text"], "the text"), _take_weight(parts, unused, False)
        record = text if weight == 1 else WeightedText(text, weight)
        unused |= {key: parts[part] for part, key in keys.items() if part not in ("text", "weight")}
    elif "segments" in parts:
        record = Segments(read_segments(parts["segments"], protected), _take_weight(parts, unused, False))
    elif "input_ids" in parts:
        record = Segments(take_token_ids(parts["input_ids"], unused), _take_weight(parts, unused, False))
    else:
        used = {spell_key(key) for key, value in fields.items() if value not in (None, "", [])}
        if used.intersection(spellings.SERVICE_TOOLS):
            raise BadRow(SERVICE_TOOL)
        open_cells(parts, unused, roles)
        record = _build_conversation(parts, keys, unused, reader)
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


def _open_with(system: str, record: Record) -> Record:
    """Give --system_prompt to a chat that has none."""
    if not isinstance(record, Conversation) or len(record.messages) == 1:
        notify("plain text has no place for --system_prompt, and is trained without it.")
    elif record.messages[0]["role"] not in ("system", "developer"):
        return record._replace(messages=[{"role": "system", "content": system}, *record.messages])
    return record


def _take_weight(parts: dict[str, Any], unused: dict[str, Any], is_chat: bool) -> float:
    """Return the product of the row's marks. A chat's false `label` marks a bad reply, as in unpaired preferences."""
    if not unused and "weight" not in parts:
        return 1.0
    marks = read_row_marks(unused, unused)
    for key, value in unused.items():
        if is_chat and spell_key(key) == "label" and (truth := to_truth(value)) is not None:
            marks[key] = float(truth)
        elif spell_key(key) in spellings.TOKEN_MASKS[:2] and "input_ids" not in unused:
            raise BadRow(f"its {spell_key(key)} marks tokens that it lacks. Add input_ids, or see --ignore_columns.")
    for key in marks:
        del unused[key]
    return math.prod({*marks.values(), to_weight(parts.get("weight", 1), "weight")})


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


def _build_conversation(
    parts: dict[str, Any], keys: dict[str, str], unused: dict[str, Any], reader: MessageReader
) -> Conversation:
    """Take what else counts out of `unused`, and put there the parts that find no place."""
    names = {spell_key(key): key for key in unused}
    is_exchange = "messages" not in parts and isinstance(parts.get("prompt", parts.get("input")), str)
    if "text" in parts:
        text = _require_text(parts["text"], "the text")
        parts["completion"] = _cut_off_prompt(text, to_text(parts["prompt"], "the prompt"))
    if "messages" in parts:
        messages = reader.read(parts["messages"])
        if "completion" in parts and messages and messages[-1]["role"] != "assistant":
            messages += build_turns(parts["completion"], "assistant", reader)
        elif "completion" in parts:
            unused[keys["completion"]] = parts["completion"]
        if "context" in names and "system" not in parts and _has_authors(parts["messages"]):
            parts["system"] = unused.pop(names["context"])
    else:
        messages = _build_exchange(parts, reader)
    if "history" in parts:
        at = 1 if messages and messages[0]["role"] == "system" else 0
        messages[at:at] = _build_history(parts["history"], reader)
    if "system" in parts:
        _add_system(messages, parts["system"], reader)
    if not (replies := [message for message in messages if message["role"] == "assistant"]):
        advice = advise_on_pair({"messages", *names})
        raise BadRow(
            advice
            or "the conversation has no assistant message, so there is nothing to train on. Add one. "
            f"`{name_program('grpo')}` trains on the model's own replies."
        )
    if "reasoning" in parts:
        reasoning, key = to_text(parts["reasoning"], "the reasoning"), keys["reasoning"]
        is_guessed = spell_key(key) in spellings.FALLBACK_COLUMNS["reasoning"]
        is_inline = is_guessed and reasoning.strip() in replies[-1]["content"]
        if not is_inline and replies[-1].setdefault("reasoning_content", reasoning) != reasoning:
            unused[key] = reasoning
    if "only_last" in names and to_weight(unused.pop(names["only_last"]), "only_last"):
        for reply in replies[:-1]:
            reply["weight"] = 0
    sources = [parts["tools"], *reader.tools] if "tools" in parts else reader.tools
    if tools := [tool for source in sources for tool in normalise_tools(source) or ()]:
        drop_merged_arguments(messages, tools)
    kwargs = _read_template_kwargs(parts["template_kwargs"]) if "template_kwargs" in parts else None
    weight = _take_weight(parts, unused, True)
    if len(messages) == 1:  # it is trained as plain text, which has one weight
        weight *= messages[0].pop("weight", 1)
    return (Exchange if is_exchange else Conversation)(messages, tools or None, kwargs, weight)


def _has_authors(messages: Any) -> bool:
    """Return whether this is a chat of Google's PaLM, whose `context` is its system prompt."""
    return isinstance(messages, list) and all(message.keys() == {"author", "content"} for message in messages)


def _read_template_kwargs(raw: Any) -> dict[str, Any] | None:
    if not isinstance(kwargs := to_structure(raw, "the chat_template_kwargs") or {}, dict):
        raise BadRow('the chat_template_kwargs are not an object. Write them as {"enable_thinking": false}.')
    dump_json(kwargs)
    return {name: value for name, value in kwargs.items() if value is not None} or None


def _require_text(value: Any, what: str) -> str:
    if isinstance(value, dict) and all(str(key).isdigit() for key in value):
        raise BadRow(f'{what} is a whole column, as pandas writes it. Save it with to_json(orient="records").')
    text = to_text(value, what)
    if text.isspace():
        raise BadRow(f"{what} is only white space. Fill it in, or remove the row.")
    return text


def _cut_off_prompt(text: str, prompt: str) -> str:
    if not text.lstrip().startswith(prompt.strip()):
        raise BadRow(
            "the text does not begin with the prompt. If it is the reply, pass --columns prompt=prompt,"
            "completion=text; to train on it alone, --columns text=text."
        )
    if not (reply := text.lstrip().removeprefix(prompt.strip()).lstrip()):
        raise BadRow("the text holds only the prompt. Add the reply to it, or remove the row.")
    return reply


def build_turns(value: Any, role: str, reader: MessageReader) -> list[Message]:
    """A prompt or a completion is a string, a message, or a list of messages."""
    items = to_list(value)
    keys = {spell_key(key) for item in items if isinstance(item, dict) for key in item}
    if keys & {"role", "from", reader.role_key} or find_role(items[0], {}):
        return reader.read(items)
    if isinstance(value, list) and isinstance(value[0], dict):  # parts of one message
        return reader.read([{"role": role, "content": value}])
    return [{"role": role, "content": _require_text(value, "the prompt" if role == "user" else "the completion")}]


def _build_exchange(parts: dict[str, Any], reader: MessageReader) -> list[Message]:
    messages = build_turns(parts["prompt"] if "prompt" in parts else parts.pop("input"), "user", reader)
    if "input" in parts and (extra := to_text(parts["input"], "the input")).strip():
        if not messages or messages[-1]["role"] != "user":
            raise BadRow("the row has an input, but its prompt does not end with a user message. Move it there.")
        messages[-1]["content"] += f"\n\n{extra}"
    replies = build_turns(parts["completion"], "assistant", reader)
    if len(replies) > len(messages) and replies[: len(messages)] == messages:  # the completion repeats the prompt
        replies = replies[len(messages) :]
    for message in messages:
        if message["role"] == "assistant":  # only the completion is trained
            message["weight"] = 0
    return messages + replies


def _build_history(history: Any, reader: MessageReader) -> list[Message]:
    history = to_structure(history, "the history")
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        turns = (turn for pair in history for turn in zip(("user", "assistant"), pair, strict=True))
        return [{"role": role, "content": to_text(text, "a turn of the history")} for role, text in turns]
    if isinstance(history, list) and all(isinstance(message, dict) for message in history):
        return reader.read(history)
    raise BadRow("the history is not a list of [prompt, reply] pairs or of messages. Make it one.")


def _add_system(messages: list[Message], value: Any, reader: MessageReader) -> None:
    """The value is a text, a list of parts, or a message, whose role does not matter."""
    if isinstance(value, dict | list):
        if isinstance(value, list) or value.keys().isdisjoint(("parts", "content")):
            value = {"content": value}
        read = reader.read([value | {"role": "system"}])
        if [message["role"] for message in read] not in ([], ["system"]):
            raise BadRow("the system prompt holds more than text. Make it a string.")
        value = read[0]["content"] if read else ""
    if not (system := to_text(value, "the system prompt")).strip():
        return
    if not messages or messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    elif messages[0]["content"].strip() != system.strip():
        raise BadRow("the row has a system column and a different system message. Keep one.")
