"""Cut a chat into (context, reply) texts: what the model is served, and what it must then write."""

import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any

from shardtune.data.template import TOOLS, USER, Message, Template, TemplateFailure, Tools, make_call
from shardtune.data.text import TextEncoder, compile_tokens, quote
from shardtune.files.faults import BadRow

_Shape = tuple[str, bool, bool, int]  # a message's role, whether it has content and reasoning, and its number of calls
_HIDDEN = "\udbfd"  # a lone surrogate, which keeps a template from recognising a tag
_INLINE_REASONING = re.compile(r"\s*<think>(.*?)</think>\s*(.*)", re.DOTALL)
_OPEN_TAG = re.compile(r"<(\w*think\w*|\w*thought\w*|reason\w*)>(\s*)$")
_FEW_REPLIES = 8  # up to here, rendering each whole context is no slower than the shortcut
_OTHER_FORMAT = "Remove that from the row, or use a template that takes it, such as --sample_format chatml."
_REASONING_FIX = (
    "If the template has a switch, set it: --template_kwargs enable_thinking=true. "
    "Otherwise pass --reasoning inline or --reasoning drop."
)


class TurnCutter:
    """Raises BadRow, which never quotes the chat, where the template would lose text. Passes TemplateFailure on."""

    def __init__(self, text: TextEncoder, template: Template, reasoning_mode: str) -> None:
        self.template, self.reasoning_mode, tokenizer = template, reasoning_mode, text.tokenizer
        edges = {tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token}
        structural = (template.turn_markers | edges) & text.added.keys()
        written = set(compile_tokens(text.added).findall(self.template.source))
        self._in_replies = compile_tokens(structural)  # a reply may spell out <think> or <tool_call> and mean them
        self._in_prompts = compile_tokens(structural | text.special)
        self._in_tool_data = compile_tokens(structural | text.special | written)
        opened = _OPEN_TAG.search(self.template.generation_prompt)
        self.opened_reasoning = opened[0] if opened else ""  # the tag with which the generation prompt ends
        self._find_omission = functools.lru_cache(maxsize=1024)(self._find_omission_uncached)
        self._last_context: tuple[object, str] = None, ""  # what was rendered, and its text

    def prepare(self, messages: list[Message], tools: Tools) -> tuple[list[Message], Tools]:
        """Return the chat with control tokens marked as text, and reasoning where `--reasoning` wants it."""
        if self.template.needs_call_ids:
            messages = _link_calls(messages)
        return [self._prepare_message(message) for message in messages], quote(tools, self._in_tool_data)

    def quote_prompt(self, value: Any) -> Any:
        return quote(value, self._in_prompts)

    def cut(self, messages: list[Message], tools: Tools, indices: list[int]) -> Iterator[tuple[str, str]]:
        """Yield the context and the reply of each message in `indices`, working at most twice as far as is read."""
        turn, done, indices = ("", ""), 0, [-1, *indices]
        while pairs := list(itertools.pairwise(indices[done : done + (done if done >= _FEW_REPLIES else 1) + 1])):
            grown = self._cut_growing(messages, tools, pairs, *turn) if len(pairs) > 1 else None
            for turn in grown or (self._cut_one(messages[:index], messages[index], tools, at) for at, index in pairs):
                yield turn
            done += len(pairs)

    def cut_reply(self, history: list[Message], reply: Message, tools: Tools) -> tuple[str, str]:
        """Return one context and its reply, without checking what the template leaves out."""
        context, text = self._render_turn(history, self._split_reasoning(reply), tools)
        return context, text.replace(_HIDDEN, "")

    def render_shortest(self, history: list[Message], tools: Tools) -> str:
        """Render a context that no later one is shorter than, even if the template drops all earlier reasoning."""
        bare = [_strip_reasoning(message) if message["role"] == "assistant" else message for message in history]
        if bare[-1]["role"] != "user":
            bare += [{"role": "assistant", "content": "."}, {"role": "user", "content": "."}]
        try:
            return self.template.render(bare, tools, prompt=True)
        except TemplateFailure:
            return ""

    def _cut_one(self, history: list[Message], reply: Message, tools: Tools, previous: int) -> tuple[str, str]:
        """The messages up to `previous` have been checked."""
        reply = self._split_reasoning(reply)
        if omission := self._find_omission(tuple(map(_shape, [*history, reply])), bool(tools), previous + 1):
            raise BadRow(omission)
        context, text = self._render_turn(history, reply, tools)
        for part in (reply["content"].strip(), reply.get("reasoning_content", "").strip()):
            if part not in text and not all(word in text for word in {m[0] for m in re.finditer(r"\w+", part)}):
                raise BadRow(f"the chat template leaves out part of message {len(history) + 1}. {_OTHER_FORMAT}")
        return context, text.replace(_HIDDEN, "")

    def _cut_growing(
        self, messages: list[Message], tools: Tools, pairs: list[tuple[int, int]], context: str, reply: str
    ) -> Iterator[tuple[str, str]] | None:
        """Cut the turns that follow a context and its reply in linear time, or return None if history is rewritten.

        Each is rendered after a short history. What they add up to must be the true rendering of the last.
        """
        texts = [context, reply]
        try:
            for previous, index in pairs:
                history = shorten_history(messages, previous, index)
                at = len(history) - (index - previous)
                before = self.template.render(history[:at], tools, prompt=True) + reply
                context, reply = self._cut_one(history, messages[index], tools, at)
                if not context.startswith(before):
                    return None
                texts += [context[len(before) :], reply]
            whole = "".join(texts)
            if self._cut_one(messages[:index], messages[index], tools, previous) != (whole.removesuffix(reply), reply):
                return None
        except (BadRow, TemplateFailure):  # the whole history may be fine, or else it gives the right message
            return None
        ends = list(itertools.accumulate(map(len, texts)))
        return ((whole[:start], whole[start:end]) for start, end in zip(ends[2::2], ends[3::2], strict=True))

    def render_whole(self, messages: list[Message], tools: Tools, first_unchecked: int) -> str:
        """Render a chat that does not end with a reply."""
        if omission := self._find_omission(tuple(map(_shape, messages)), bool(tools), first_unchecked):
            raise BadRow(omission)
        return self.template.render(messages, tools).rstrip()

    def _prepare_message(self, message: Message) -> Message:
        role, content = message["role"], message["content"]
        message = {key: value for key, value in message.items() if key not in ("weight", "pieces")}
        if role != "assistant":
            return quote(message, self._in_tool_data if role == "tool" else self._in_prompts)
        reasoning = message.pop("reasoning_content", "")
        if self.reasoning_mode == "drop":
            content = inline[2] if (inline := _INLINE_REASONING.match(content)) else content
        elif reasoning and self.reasoning_mode == "inline":
            content = f"<think>\n{reasoning.strip()}\n</think>\n\n{content}"
        elif reasoning:
            message["reasoning_content"] = quote(reasoning, self._in_replies)
        if "tool_calls" in message:
            message["tool_calls"] = quote(message["tool_calls"], self._in_tool_data)
        return message | {"content": quote(content, self._in_replies)}

    def _split_reasoning(self, reply: Message) -> Message:
        """Move a leading <think> block to its field if the template writes those tags itself, or else hide it."""
        inline = _INLINE_REASONING.match(reply["content"])
        own_tags = self.opened_reasoning or (self.template.shows_reasoning and "<think>" in self.template.source)
        if not inline or "reasoning_content" in reply:
            return reply
        if not own_tags:  # such a template may strip the block, as it should from history
            return reply | {"content": reply["content"].replace("think>", f"{_HIDDEN}think>")}
        return reply | {"content": inline[2]} | ({"reasoning_content": inline[1].strip()} if inline[1].strip() else {})

    def _render_context(self, history: list[Message], tools: Tools) -> str:
        """Both sides of a pair have the same. `==` alone would take 1 for true, and miss the order of keys."""
        last, text = self._last_context
        if last != (history, tools) or repr(last) != repr((history, tools)):
            text = self.template.render(history, tools, prompt=True)
            self._last_context = (history, tools), text
        return text

    def _render_turn(self, history: list[Message], reply: Message, tools: Tools) -> tuple[str, str]:
        template = self.template
        context, whole = self._render_context(history, tools), template.render([*history, reply], tools)
        if whole.startswith(context):
            text = whole[len(context) :]
        else:  # the reply's arrival rewrites history, or the generation prompt is not how a finished turn begins
            prompt, whole = template.render([USER], tools, prompt=True), template.render([USER, reply], tools)
            text = _continue_prompt(template, prompt, whole, reply.get("reasoning_content", "").strip())
        return context, template.close(text, bool(reply.get("tool_calls")))

    def _find_omission_uncached(self, shapes: tuple[_Shape, ...], has_tools: bool, start: int) -> str | None:
        """Render a made-up chat of this shape, and say what the template refuses or drops from `start` on."""
        messages, tools = [_make_up(index, shape) for index, shape in enumerate(shapes)], TOOLS if has_tools else None
        try:
            if shapes[-1][0] == "assistant":
                text = "".join(self._render_turn(messages[:-1], messages[-1], tools))
            else:
                text = self.template.render(messages, tools)
        except TemplateFailure as error:
            roles = ", ".join(shape[0] for shape in shapes[-8:])
            return f"the chat template refuses turns in the order {roles} ({error}). {_OTHER_FORMAT}"
        if has_tools and "zq_tool" not in text.partition("Zq0content")[0] and "Zq5tool" not in text:
            return f"the chat template ignores the list of tools. {_OTHER_FORMAT}"
        for index, (role, has_content, has_reasoning, num_calls) in list(enumerate(shapes))[start:]:
            if role == "assistant" and index < len(shapes) - 1:
                continue  # an untrained reply is history, which a template may shorten as it does when serving
            if has_content and f"Zq{index}content" not in text:
                return f"the chat template ignores the text of message {index + 1} ({role}). {_OTHER_FORMAT}"
            if not all(f"Zq{index}call{call}." in text for call in range(num_calls)):
                return f"the chat template ignores a tool call in message {index + 1}. {_OTHER_FORMAT}"
            if has_reasoning and f"Zq{index}reasoning" not in text:
                return f"the chat template leaves out the reasoning of message {index + 1}. {_REASONING_FIX}"
        return None


def shorten_history(messages: list[Message], previous: int, index: int) -> list[Message]:
    """Return the messages before `index`, without those between the first prompt and the reply at `previous`."""
    first = next((at for at in range(previous) if messages[at]["role"] == "user"), None)
    return messages[:index] if first is None else messages[: first + 1] + messages[previous:index]


def _strip_reasoning(reply: Message) -> Message:
    """Some templates take the text beside a tool call for reasoning."""
    content = "" if "tool_calls" in reply else reply["content"].rpartition("</think>")[2]
    return {key: value for key, value in reply.items() if key != "reasoning_content"} | {"content": content}


def _link_calls(messages: list[Message]) -> list[Message]:
    """Give calls the ids, and results the ids and names, that a layout without them implies by their order."""
    linked: list[Message] = []
    unanswered: list[Message] = []
    for index, message in enumerate(messages):
        if "tool_calls" in message:
            calls = [{"id": f"c{index:05}{number:03}"} | call for number, call in enumerate(message["tool_calls"])]
            message, unanswered = message | {"tool_calls": calls}, list(calls)
        elif message["role"] == "tool" and unanswered:
            call = next((call for call in unanswered if call["id"] == message.get("tool_call_id")), unanswered[0])
            unanswered.remove(call)
            message = {"tool_call_id": call["id"], "name": call["function"]["name"]} | message
        linked.append(message)
    return linked


def _shape(message: Message) -> _Shape:
    has_reasoning = bool(message.get("reasoning_content", "").strip())
    return message["role"], bool(message["content"].strip()), has_reasoning, len(message.get("tool_calls", ()))


def _make_up(index: int, shape: _Shape) -> Message:
    role, has_content, has_reasoning, num_calls = shape
    message: Message = {"role": role, "content": f"Zq{index}content" if has_content else ""}
    if has_reasoning:
        message["reasoning_content"] = f"Zq{index}reasoning"
    if num_calls:
        message["tool_calls"] = [make_call(f"Zq{index}call{call}.") for call in range(num_calls)]
    if role == "tool":
        message |= {"name": "zq_tool", "tool_call_id": "zq0000000"}
    return message


def _continue_prompt(template: Template, prompt: str, whole: str, reasoning: str) -> str:
    """Return the turn in `whole` as it must go on from `prompt`, which opens or skips reasoning in its own way."""
    shared = template.count_shared(prompt, whole)
    text = whole[shared:]
    if shared == len(prompt):
        return text
    if USER["content"] in prompt[shared:]:
        raise TemplateFailure("its generation prompt changes the earlier messages, so a reply cannot be located")
    if opened := _OPEN_TAG.search(prompt):
        tag, space = f"</{opened[1]}>", opened[2]
        if reasoning and reasoning in text:
            return text[text.index(reasoning) :]
        if not reasoning and tag in text:
            return text[text.index(tag) :]
        return f"{reasoning}{space if reasoning else ''}{tag}{space * 2}{text.removeprefix(tag)}"
    if reasoning:
        raise BadRow(f"a reply has reasoning, but the template's generation prompt turns it off. {_REASONING_FIX}")
    return text
