"""Put a row's parts together as one conversation: its system prompt, history, turns, reasoning, tools and weight."""

import math
from typing import Any, NamedTuple

from shardtune.files import spellings
from shardtune.files.cells import find_role
from shardtune.files.faults import BadRow
from shardtune.files.messages import Message, MessageReader
from shardtune.files.plans import advise_on_pair
from shardtune.files.spellings import spell_key
from shardtune.files.tools import drop_merged_arguments, normalise_tools
from shardtune.files.values import dump_json, read_row_marks, to_list, to_structure, to_text, to_truth, to_weight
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


def build_conversation(
    parts: dict[str, Any], keys: dict[str, str], unused: dict[str, Any], reader: MessageReader
) -> Conversation:
    """Take what else counts out of `unused`, and put there the parts that find no place."""
    names = {spell_key(key): key for key in unused}
    is_exchange = "messages" not in parts and isinstance(parts.get("prompt", parts.get("input")), str)
    messages = _gather_messages(parts, keys, unused, reader)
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
    weight = take_weight(parts, unused, is_chat=True)
    if len(messages) == 1:  # it is trained as plain text, which has one weight
        weight *= messages[0].pop("weight", 1)
    kind = Exchange if is_exchange else Conversation
    return kind(messages, tools or None, kwargs, weight)


def _gather_messages(
    parts: dict[str, Any], keys: dict[str, str], unused: dict[str, Any], reader: MessageReader
) -> list[Message]:
    context = {spell_key(key): key for key in unused}.get("context")
    if "text" in parts:
        text = require_text(parts["text"], "the text")
        parts["completion"] = _cut_off_prompt(text, to_text(parts["prompt"], "the prompt"))
    if "messages" in parts:
        messages = reader.read(parts["messages"])
        if "completion" in parts and messages and messages[-1]["role"] != "assistant":
            messages += build_turns(parts["completion"], "assistant", reader)
        elif "completion" in parts:
            unused[keys["completion"]] = parts["completion"]
        if context and "system" not in parts and _has_authors(parts["messages"]):
            parts["system"] = unused.pop(context)
    else:
        messages = _build_exchange(parts, reader)
    if "history" in parts:
        at = 1 if messages and messages[0]["role"] == "system" else 0
        messages[at:at] = _build_history(parts["history"], reader)
    if "system" in parts:
        _add_system(messages, parts["system"], reader)
    return messages


def _has_authors(messages: Any) -> bool:
    """Return whether this is a chat of Google's PaLM, whose `context` is its system prompt."""
    return isinstance(messages, list) and all(message.keys() == {"author", "content"} for message in messages)


def _read_template_kwargs(raw: Any) -> dict[str, Any] | None:
    if not isinstance(kwargs := to_structure(raw, "the chat_template_kwargs") or {}, dict):
        raise BadRow('the chat_template_kwargs are not an object. Write them as {"enable_thinking": false}.')
    dump_json(kwargs)
    return {name: value for name, value in kwargs.items() if value is not None} or None


def require_text(value: Any, what: str) -> str:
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
    return [{"role": role, "content": require_text(value, "the prompt" if role == "user" else "the completion")}]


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


def take_weight(parts: dict[str, Any], unused: dict[str, Any], is_chat: bool = False) -> float:
    """Return the product of the row's marks. A chat's false `label` marks a bad reply, as in unpaired preferences."""
    if not unused and "weight" not in parts:
        return 1.0
    marks = read_row_marks(unused, unused)
    for key, value in unused.items():
        if is_chat and spell_key(key) == "label" and (truth := to_truth(value)) is not None:
            marks[key] = float(truth)
        elif spell_key(key) in ("completion_mask", "assistant_masks") and "input_ids" not in unused:
            raise BadRow(f"its {spell_key(key)} marks tokens that it lacks. Add input_ids, or see --ignore_columns.")
    for key in marks:
        del unused[key]
    return math.prod({*marks.values(), to_weight(parts.get("weight", 1), "weight")})
