"""Bring messages into the chat format of transformers, in whichever of spellings.py's ways they are written."""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from shardtune.files.faults import BadRow, notify
from shardtune.files.image_rows import take_message_images
from shardtune.files.parts import Part, read_calls, read_parts, read_result, spell_names, weigh_ranges
from shardtune.files.spellings import MARKS, PARTS, PROMPT_MARKS, ROLES, name_role, normalise_name, spell_key
from shardtune.files.values import Fields, refuse_media, to_list, to_structure, to_text, to_weight
from shardtune.options.config_file import name_program

Message = dict[str, Any]

_PLAIN_ROLES = ("user", "assistant", "system")
_THOUGHT_BEFORE_CALL = re.compile(r"\s*<think>(.*?)</think>(.*)", re.DOTALL)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


class Pieces(NamedTuple):
    """A message's texts with their weights, under its key `pieces`, where one `weight` cannot say what is trained."""

    reasoning_content: list[tuple[str, float]]
    content: list[tuple[str, float]]
    end_weight: float  # of what follows the texts: tool calls, and the end of the turn


class _Turn(NamedTuple):
    role: str
    parts: list[Part]
    weight: float | None
    names: dict[str, str]  # its name and tool_call_id
    joins: bool = False  # the reply before it, as a part of the same turn
    is_open: bool = False  # the next reply joins it
    is_cut: bool = False  # it stops midway, so its end is not trained


class MessageReader:
    """Reads the messages of one row. Errors and notes quote a role or a key only if not `protected`."""

    def __init__(self, protected: bool, keys: Mapping[str, Any], roles: Mapping[str, str]) -> None:
        self.protected, self._keys = protected, keys  # the parts of --columns that may be keys of a message
        self._roles, self.role_key = roles, spell_key(keys.get("role", "role"))
        self.keys_found: set[str] = set()
        self.tools: list[Any] = []  # any that the messages hold

    def read(self, raw: Any) -> list[Message]:
        raw = to_structure(raw, "the messages")
        if not isinstance(raw, list) or not raw:
            raise BadRow('the messages must be a list such as [{"role": "user", "content": "..."}], and not empty.')
        if not self._roles and all(map(_is_plain, raw)):  # as nearly all are
            return [{"role": item["role"], "content": item["content"]} for item in raw]
        turns: list[_Turn] = []
        for number, item in enumerate(raw, 1):
            try:
                for turn in self._read_item(item):
                    if turns and turns[-1].role == turn.role == "assistant" and (turn.joins or turns[-1].is_open):
                        before = turns.pop()
                        turn = turn._replace(parts=before.parts + turn.parts, names=before.names)
                    turns.append(turn)
            except BadRow as error:
                raise BadRow(f"message {number}: {error}") from None
        return list(map(_to_message, turns))

    def _read_item(self, item: Any) -> Iterator[_Turn]:
        fields = Fields(item, "it", self._keys)
        self.keys_found |= fields.mapped.keys()
        spelling, kind = fields.take("role"), spell_key(str(fields.left.get("type")))
        is_part = PARTS.get(kind) in ("call", "result", "reasoning") or kind.endswith(("_call", "_call_output"))
        if spelling is None and is_part:  # an item of OpenAI's Responses
            if parts := list(read_parts(item, None, True, self.protected)):
                is_open = PARTS[kind] == "reasoning"
                yield from self._split_results(_Turn("assistant", parts, None, {}, True, is_open))
            return
        if spelling is None and fields.has("completion"):
            yield from self._read_exchange(fields)
        else:
            implied = kind if kind in ROLES else "user" if "parts" in fields.left else None
            if (role := self._find_role(implied if spelling is None else spelling)) == "skip":
                return notify("the messages whose role --roles says to skip are left out.")
            yield from self._read_message(fields, role, fields.take("content"))
        fields.report("message key", self.protected)

    def _find_role(self, spelling: Any) -> str:
        if role := name_role(spelling, self._roles):
            return role
        if not (name := normalise_name(spelling) if isinstance(spelling, str | int) else ""):
            raise BadRow("its role is missing. Add one, or name its key with --columns role=KEY.")
        shown = "" if self.protected or len(name) > 30 else f" {spelling!r}"
        raise BadRow(
            f"its role{shown} is unknown. Say what yours mean, as in --roles customer=user,agent=assistant or "
            "--roles Anna=assistant,others=user."
        )

    def _read_exchange(self, fields: Fields) -> Iterator[_Turn]:
        """One item holds a prompt and its reply, as in XTuner. Its marks are the reply's."""
        system, asked = fields.take("system"), [fields.take("prompt"), fields.take("input")]
        if asked == [None, None]:
            self._find_role(None)
        prompt = "\n\n".join(to_text(text, "its prompt") for text in asked if text not in (None, ""))
        for role, text in (("system", system), ("user", prompt)):
            if text:
                yield _Turn(role, list(read_parts(text, None, False, self.protected)), None, {})
        yield from self._read_message(fields, "assistant", fields.take("completion"))

    def _read_message(self, fields: Fields, role: str, content: Any) -> Iterator[_Turn]:
        if images := take_message_images(fields):
            content = [images, *to_list(content or [])]
        for name, value in fields.left.items():
            if value:
                refuse_media(name)
        is_reply, protected = role in ("assistant", "call"), self.protected
        is_piece = not fields.left.keys().isdisjoint(("loss", "loss_scale"))  # of a reply, as ms-swift marks them
        weight = fields.take_weight(is_reply, MARKS if is_reply else PROMPT_MARKS)
        reasoning, calls = fields.take("reasoning"), fields.take("tool_calls")
        reasoning = None if isinstance(reasoning, bool) else reasoning  # only says that there is some
        has_channel = role == "assistant" and fields.left.get("channel") in ("analysis", "final")  # OpenAI's Harmony
        if has_channel and fields.take("channel") == "analysis" and not reasoning and not calls:
            reasoning, content, is_piece = content, None, True
        if role == "call":
            reasoning, content, calls = _split_call(reasoning, content, calls)
        if content is None and not calls and not reasoning:
            if role == "system":
                return
            if "candidates" in fields.left:
                raise BadRow(f"it holds a preference pair. Tune on both sides with `{name_program('dpo')}`.")
            raise BadRow("its content is missing or null. Give it text, or name its key with --columns content=KEY.")
        thoughts = weigh_ranges(list(read_parts(reasoning, weight, True, protected)), fields.take("reasoning_detail"))
        if role == "tool":
            texts = read_result(content, weight, is_block=False, protected=protected)
        else:
            texts = read_parts(content, weight, is_reply, protected)
        parts = [part._replace(kind="reasoning") if part.kind == "text" else part for part in thoughts if part.value]
        parts += weigh_ranges(list(texts), fields.take("detail"))
        parts += read_calls(calls, weight, protected)
        if not is_reply and any(part.kind in ("reasoning", "call") for part in parts):
            raise BadRow("it has reasoning or tool calls, which only an assistant's message can have. Move them.")
        names = spell_names(fields.take("tool_call_id"), fields.take("name"), "its")
        joins = is_piece or (role == "call" and not reasoning)
        is_cut = is_reply and bool(to_weight(fields.take("is_cut") or 0, "is_cut"))
        turn = _Turn("assistant" if is_reply else role, parts, weight, names, joins, is_piece, is_cut)
        yield from self._split_results(turn)

    def _split_results(self, turn: _Turn) -> Iterator[_Turn]:
        """Each tool result among a message's parts is a turn of its own."""
        self.tools += [part.value for part in turn.parts if part.kind == "tools"]
        if not turn.parts:
            yield turn
        own = (part for part in turn.parts if part.kind != "tools")
        for is_result, run in itertools.groupby(own, lambda part: part.kind == "result"):
            if not is_result:
                yield turn._replace(parts=list(run))
                continue
            for part in run:
                text, names = part.value
                weight = None if turn.role == "assistant" else part.weight
                yield _Turn("tool", [Part("text", text, weight)], None, names)


def _split_call(reasoning: Any, content: Any, calls: Any) -> tuple[Any, Any, Any]:
    """Return the reasoning, the text and the calls of a message whose role is that of a call."""
    has_content = content not in (None, "")
    if has_content == bool(calls):
        raise BadRow('a function call needs one value of the form {"name": ..., "arguments": ...}.')
    if not reasoning and isinstance(content, str) and (thought := _THOUGHT_BEFORE_CALL.match(content)):
        reasoning, content = thought[1].strip(), thought[2]
    if isinstance(content, str) and content.lstrip()[:1] not in "[{" and _TAGGED_CALL.search(content):
        return reasoning, _TAGGED_CALL.sub("", content).strip(), _TAGGED_CALL.findall(content)
    return reasoning, None, calls or content


def _is_plain(item: Any) -> bool:
    return (
        type(item) is dict and len(item) == 2 and type(item.get("content")) is str and item.get("role") in _PLAIN_ROLES
    )


def _to_message(turn: _Turn) -> Message:
    """An unmarked reply has the weight 1, and any other unmarked message 0."""
    is_reply = turn.role == "assistant"
    thoughts, texts, calls = (
        [(part.value, float(is_reply) if part.weight is None else part.weight) for part in turn.parts if part.kind == k]
        for k in ("reasoning", "text", "call")
    )
    content = "".join(text for text, _ in texts)
    if turn.is_cut and content.lstrip().startswith("<think>") and "</think>" not in content:
        content += "\n</think>"  # untrained, as the end is. Without it a template takes the reasoning for the answer.
        texts[-1] = texts[-1][0] + "\n</think>", texts[-1][1]
    message: Message = {"role": turn.role, "content": content}
    if thoughts:
        message["reasoning_content"] = "".join(text for text, _ in thoughts)
    if calls:
        message["tool_calls"] = [call for call, _ in calls]
    message |= turn.names
    if len(of_calls := {weight for _, weight in calls}) > 1:
        raise BadRow("the tool calls of one reply have different weights, which cannot be obeyed. Give them one.")
    weights = {weight for text, weight in thoughts + texts if text.strip()} | of_calls
    own = 1.0 if turn.weight is None else turn.weight
    if not is_reply:
        return message | {"pieces": Pieces([], texts, 0.0)} if any(weights) else message
    if turn.is_cut and not calls and any(weights or {own}):
        return message | {"pieces": Pieces(thoughts, texts, 0.0)}
    if len(weights) > 1:
        return message | {"pieces": Pieces(thoughts, texts, of_calls.pop() if of_calls else own)}
    weight = weights.pop() if weights else own
    return message if weight == 1 else message | {"weight": weight}
