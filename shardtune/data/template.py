"""Run a chat template, learn from a few made-up chats how it opens and closes a reply, and find those in a text."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any

import jinja2
from transformers.utils.chat_template_utils import _compile_jinja_template

from shardtune.data.text import BREAK, count_common, match_any
from shardtune.errors import UserError
from shardtune.files.faults import BadRow
from shardtune.files.image_rows import MARK

Message = dict[str, Any]
Tools = list[dict[str, Any]] | None

USER = {"role": "user", "content": "Zq1user"}
_REPLY = {"role": "assistant", "content": "Zq2reply"}
_THINKER = _REPLY | {"reasoning_content": "Zq7thought"}
_NEXT_USER = {"role": "user", "content": "Zq3user"}
_RESULT = {"role": "tool", "content": "Zq4result", "name": "zq_tool", "tool_call_id": "zq0000000"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "zq_tool", "description": "Zq5tool", "parameters": _PARAMETERS}}]

# How the templates of other models begin a chat, and a reply.
_MARKER = (
    r"(?:[<〈][|｜][^<>\s]{1,60}[>〉]"
    r"|<(?:s|bos|sop|start_of_turn|end_of_utterance|seed:bos|SPECIAL_\d+|extra_id_\d+|BOS_TOKEN)>"
    r"|\[(?:INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|MODEL_SETTINGS|gMASK)\])"
)
_ANY_OPENING = re.compile(rf"\s*(?:{_MARKER}|User:.*?<end_of_utterance>)", re.DOTALL)
_ANY_HEADER = re.compile(
    rf"(?i)\[/INST\]|<assistant>|<[|｜]\w*(?:assistant|chatbot|model)|{_MARKER}\s*(?:assistant|model)\b"
)
_REMEDY = "Give the rows as messages, or set --sample_format to the template that rendered them."


def make_call(value: str) -> Message:
    return {"type": "function", "id": "zq0000000", "function": {"name": "zq_tool", "arguments": {"key": value}}}


_CALL = {"role": "assistant", "content": "", "tool_calls": [make_call("Zq6value")]}


class TemplateFailure(Exception):
    """The template raised an error. The message may quote the chat."""


class Template:
    """A compiled chat template, with the markers that it writes: added tokens, or text that is spelled like one."""

    def __init__(self, tokenizer: Any, added_tokens: Iterable[str], kwargs: dict[str, Any]) -> None:
        sources = [tokenizer.get_chat_template(None, tools) for tools in (None, TOOLS)]
        self.source = "".join(dict.fromkeys(sources))
        try:
            self._compiled = [_compile_jinja_template(source) for source in sources]
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"The chat template is not valid Jinja (line {error.lineno}: {error.message}).") from None
        for compiled in self._compiled:
            compiled.globals = dict(compiled.globals)  # each rendering copies them, which is slow from a ChainMap
        self._variables = {**tokenizer.special_tokens_map, "strftime_now": datetime.now().strftime, "documents": None}
        self._variables |= kwargs
        self._marker = re.compile(match_any(added_tokens) + r"|<[^<>\s]+>|\[/?[A-Z_]+\]")
        self._eos: str = tokenizer.eos_token
        self._wants_parts = self._wants_json_arguments = False
        self._wants_parts = not self._shows([USER, _REPLY], "Zq2reply")  # as vision-language templates do
        self._wants_json_arguments = not self._shows([USER, _CALL], "Zq6value", TOOLS)
        if not (self._shows([USER, _REPLY, _NEXT_USER], "Zq2reply") and self._shows([USER], "Zq1user")):
            raise UserError(
                "The chat template does not render a plain chat of a user and an assistant. "
                "Fix it, or choose another with --sample_format."
            )
        bare_call = _CALL | {"tool_calls": [{"type": "function", "function": make_call("Zq6value")["function"]}]}
        bare_result = {"role": "tool", "content": "Zq4result"}
        self.needs_call_ids = not self._shows([USER, bare_call, bare_result], "Zq4result", TOOLS)
        self.shows_reasoning = self._shows([USER, _THINKER], "Zq7thought")
        self.shows_names = self._shows([USER | {"name": "Zq9name"}, _REPLY], "Zq9name")

        self.starts_with_bos = bool(tokenizer.bos_token) and self.render([USER]).startswith(tokenizer.bos_token)
        self.trailer = ""  # follows the last turn's end token, as a second end token or a generation prompt may
        self.missing_end = self.missing_call_end = ""  # what closes a turn that the template leaves open
        self.stops: list[str] = []  # the markers that end a reply
        self.history_ends: list[str] = []  # those that replace them once the reply is history
        self.headers: list[str] = []  # the texts after which a reply starts
        self.generation_prompt = ""  # the first header, and whatever serving puts after it
        self.turn_markers: set[str] = set()
        self._learn_replies()
        if self._shows([USER, _CALL, _RESULT], "Zq6value", TOOLS) and self._shows([USER, _CALL], "Zq6value", TOOLS):
            with contextlib.suppress(TemplateFailure):
                self._learn_calls()
        self.openings = self._learn_openings(tokenizer.bos_token or "")  # with which a rendered chat may begin
        self.turn_markers |= set(self.stops)

    def render(self, messages: list[Message], tools: Tools = None, prompt: bool = False) -> str:
        variables = self._variables | {"tools": tools or None, "add_generation_prompt": prompt}
        try:
            text = self._compiled[bool(tools)].render(variables, messages=[self._adapt(item) for item in messages])
        except Exception as error:  # a template is a program, and can fail in any way
            raise TemplateFailure(str(error)) from None
        text = text.replace("\\udbfe", BREAK)  # as repr and ASCII-only JSON write it
        marks = [mark for message in messages for mark in _split_marks(message)[1::2]]
        return _expand_pictures(text, marks) if marks else text

    def render_examples(self) -> Iterator[str]:
        """Render a chat of each kind that the template takes: plain, with a system turn, reasoning, and tools."""
        chats: list[tuple[list[Message], Tools]] = [
            ([USER, _REPLY, _NEXT_USER], None),
            ([{"role": "system", "content": "Zq8system"}, USER], None),
            ([USER, _THINKER], None),
            ([USER, _CALL, _RESULT], TOOLS),
        ]
        for messages, tools in chats:
            with contextlib.suppress(TemplateFailure):
                yield self.render(messages, tools)

    def count_shared(self, first: str, second: str) -> int:
        """Return the length of the common prefix, shortened so that it does not end inside a marker."""
        length = count_common(first, second)
        return next((m.start() for m in self._marker.finditer(first) if m.start() < length < m.end()), length)

    def close(self, reply: str, calls_tool: bool) -> str:
        """Return a rendered last turn so that it ends with its end-of-turn marker."""
        if missing := (calls_tool and self.missing_call_end) or self.missing_end:
            return (reply.rstrip() if missing == self._eos else reply) + missing
        return reply.removesuffix(self.trailer).rstrip()

    def _adapt(self, message: Message) -> Message:
        if "reasoning_content" in message:
            message = message | {"thinking": message["reasoning_content"]}
        if len(pieces := _split_marks(message)) > 1:
            parts = [{"type": "image"} if n % 2 else {"type": "text", "text": text} for n, text in enumerate(pieces)]
            message = message | {"content": [part for part in parts if part.get("text") != ""]}
        elif self._wants_parts:
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        if self._wants_json_arguments and "tool_calls" in message:
            message = message | {"tool_calls": [_stringify_arguments(call) for call in message["tool_calls"]]}
        return message

    def _shows(self, messages: list[Message], text: str, tools: Tools = None) -> bool:
        try:
            return text in self.render(messages, tools)
        except TemplateFailure:
            return False

    def _learn_replies(self) -> None:
        history = self.render([USER, _REPLY, _NEXT_USER])
        last = self.render([USER, _REPLY]).rpartition("Zq2reply")[2]
        between = history.rpartition("Zq2reply")[2].partition("Zq3user")[0]
        closers, opener = list(self._marker.finditer(last)), self._marker.match(between.lstrip())
        if not closers:  # the next turn's opener ends this one, or else nothing does
            self.missing_end = opener[0] if opener else self._eos
            self.stops.append(self.missing_end)
        else:
            closer = closers[-1] if between.startswith(last.rstrip()) else closers[0]
            self.trailer = last[closer.end() :]
            self.stops.append(closer[0])
            if opener and closer[0] not in between:
                self.history_ends.append(opener[0])
        self.turn_markers = {marker for marker in self._marker.findall(history) if "think" not in marker.lower()}

        prompt = self.render([USER], prompt=True).rpartition("Zq1user")[2]
        header = prompt[: self.count_shared(prompt, history.rpartition("Zq1user")[2].partition("Zq2reply")[0])]
        header = re.split(r"(?i)</?think>", header)[0]
        user_end = self.count_shared(header, self.render([USER]).rpartition("Zq1user")[2])
        start = user_end if header[user_end:].strip() else 0
        self.headers.append(header[start:])
        self.generation_prompt = prompt[start:]

    def _learn_openings(self, bos: str) -> tuple[str, ...]:
        openings = self.turn_markers - {*self.stops, *self.history_ends}
        for example in self.render_examples():
            for text in (example.lstrip(), example.removeprefix(bos).lstrip()):
                first = self._marker.match(text)
                openings.add(first[0] if first else text.partition("Zq")[0].strip())
        return tuple(sorted(openings - {""}))

    def _learn_calls(self) -> None:
        last = self.render([USER, _CALL], TOOLS).rpartition("Zq6value")[2]
        history = self.render([USER, _CALL, _RESULT], TOOLS, prompt=True).rpartition("Zq6value")[2]
        if self.missing_end:
            if opener := self._marker.match(history.removeprefix(last).lstrip()):
                self.missing_call_end = opener[0]
                self.stops.append(opener[0])
        elif (closers := self._marker.findall(self.close(last, True))) and closers[-1] not in self.stops:
            self.stops.append(closers[-1])
        after_result = history.rpartition("Zq4result")[2]
        if "Zq4result" in history and self.headers[0] not in after_result:  # the reply goes on in the same turn
            self.headers += self._marker.findall(after_result)[-1:]


def _split_marks(message: Message) -> list[str]:
    """Return its texts, and between each two a picture's mark."""
    content = message.get("content")
    return content.split(MARK) if isinstance(content, str) else []


def _expand_pictures(text: str, marks: list[str]) -> str:
    """Put each picture's tokens in place of the placeholder that the template has written for it."""
    placeholders, expansions = zip(*(mark.replace(BREAK, "").split("\0") for mark in marks), strict=True)
    first, *rest = text.split(placeholders[0])
    if len(rest) != len(marks):
        raise BadRow(
            f"the chat template writes {len(rest)} placeholders for {len(marks)} images. Use the model's own "
            "--sample_format, put images only into turns that it shows them in, and spell its placeholder in no reply."
        )
    return first + "".join(expansion + after for expansion, after in zip(expansions, rest, strict=True))


def _stringify_arguments(call: Message) -> Message:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def is_rendered(prompt: str, reply: str, template: Template) -> bool:
    """Return whether the template has made these texts already. Raises BadRow if another one has."""
    headers = [header.strip() for header in template.headers if header.strip()]
    has_turns = any(header in prompt + reply for header in headers) or any(stop in prompt for stop in template.stops)
    if has_turns and prompt.lstrip().startswith(template.openings):
        return True
    if _ANY_OPENING.match(prompt) and _ANY_HEADER.search(prompt + reply):
        raise BadRow(f"its text is already rendered, by another chat template than this one. {_REMEDY}")
    return False


def join_rendered(prompt: str, reply: str, template: Template, eos: str) -> tuple[str, int]:
    """Return a rendered prompt and its reply as one chat with one end token, and where the reply begins."""
    for header in (template.generation_prompt, *template.headers):
        if prompt.endswith(bare := header.rstrip()) and not reply.startswith(header[len(bare) :]):
            prompt += header[len(bare) :]  # the line end that a table's cell loses
            break
    text = prompt + reply
    if not any(header in text for header in template.headers):
        raise BadRow(f"its prompt is already rendered, but no reply is opened as this chat template does. {_REMEDY}")
    if not any(end in reply for end in (*template.stops, *template.history_ends)):
        text = prompt + drop_end(reply, [eos]) + template.stops[0]
    if cut_preformatted(text, template)[-1][1] <= len(prompt):
        raise BadRow("its prompt is already rendered, but opens no reply. End it with the generation prompt.")
    return text, len(prompt)


def drop_end(reply: str, ends: Sequence[str]) -> str:
    """Return a reply without the end token that it may spell, since it is about to get one."""
    bare = reply.rstrip()
    return next((bare.removesuffix(end) for end in ends if bare.endswith(end)), reply)


def cut_preformatted(text: str, template: Template) -> list[tuple[int, int]]:
    """Return where each reply starts and ends in a chat that is already rendered."""
    if not all(header.strip() for header in template.headers):
        raise BadRow("this chat template does not mark where a reply starts. Give the rows as messages.")
    headers = match_any([*template.headers, template.generation_prompt])
    ends = match_any(template.stops)
    if template.history_ends:  # followed by a header, it only separates two parts of one reply
        ends += f"|{match_any(template.history_ends)}(?!{headers})"
    starts, stops = re.compile(headers), re.compile(ends)
    spans, position = [], 0
    while start := starts.search(text, position):
        stop = stops.search(text, start.end())
        if stop is None:
            if text[start.end() :].strip():
                spans.append((start.end(), len(text)))
            break
        spans.append((start.end(), stop.end()))
        position = stop.end()
    if not spans:
        raise BadRow(
            f"--preformatted found no reply, which this chat template opens with {template.headers[0]!r}. "
            "Set --sample_format to the template that rendered the text."
        )
    return spans
