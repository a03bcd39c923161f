"""The command `infer.py chat`: a conversation with a model, which may have tools and earlier turns."""

import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import transformers

from shardtune.data.template import Message, TemplateFailure, Tools
from shardtune.data.tokenizer import ChatFormat
from shardtune.data.turns import TurnCutter
from shardtune.errors import UserError, escape_controls
from shardtune.files.faults import BadRow
from shardtune.files.layouts import Conversation, to_record
from shardtune.files.messages import MessageReader
from shardtune.files.password import obtain_password
from shardtune.files.rows import read_rows
from shardtune.files.sources import Source, find_sources
from shardtune.files.spellings import PART_OF_COLUMN, spell_key
from shardtune.files.tools import normalise_tools
from shardtune.inference.calls import choose_reader
from shardtune.inference.decoding import encode_prompt, generate, list_stop_ids, load_served_format, make_sampler
from shardtune.inference.load import load_trained
from shardtune.inference.options import ChatOptions, SamplingOptions
from shardtune.model.parts import count_positions
from shardtune.options.data import DataOptions
from shardtune.options.files import FileOptions
from shardtune.options.parse import parse_command
from shardtune.world import World


def run_chat(argv: Sequence[str]) -> None:
    options = parse_command(ChatOptions, argv)
    opening, tools, row_kwargs, _ = _read_opening(options)
    model = load_trained(options)
    data_options = DataOptions(
        sample_format=options.sample_format,
        template_kwargs=(row_kwargs or {}) | options.template_kwargs,
        trust_remote_code=options.trust_remote_code,
    )
    chat_format, messages = load_served_format(options, data_options), list(opening)
    cutter = TurnCutter(chat_format.text, chat_format.template, DataOptions.reasoning)

    def answer(*turns: Message) -> None:
        messages.extend(turns)
        if options.messages or tools or messages[-1]["role"] == "tool":
            _require_shown(cutter, messages, tools)
        messages.append(_stream_reply(model, chat_format, cutter, messages, tools, options))

    if options.prompt is not None:
        return answer({"role": "user", "content": options.prompt})
    if is_typed := sys.stdin.isatty():
        print(ChatOptions.__doc__, file=sys.stderr)
    if messages and messages[-1]["role"] in ("user", "tool"):
        answer()
    for text in _read_lines("> " if is_typed else ""):
        if text == "/reset":
            messages[:] = opening
        elif text.split()[0] != "/tool":
            answer({"role": "user", "content": text})
        elif num_open := _count_open_calls(messages):
            result = {"role": "tool", "content": text.removeprefix("/tool").strip()}
            if num_open == 1:
                answer(result)
            else:
                messages.append(result)
        else:
            print("(no tool call is waiting for a result)", file=sys.stderr)


def _read_lines(prompt: str) -> Iterator[str]:
    try:
        while (text := input(prompt).strip()) != "/exit":
            if text:
                yield text
    except EOFError:
        return


def _count_open_calls(messages: list[Message]) -> int:
    num_results = len(list(itertools.takewhile(lambda message: message["role"] == "tool", reversed(messages))))
    num_calls = len(messages[-1 - num_results].get("tool_calls", ())) if num_results < len(messages) else 0
    return max(0, num_calls - num_results)


def _read_opening(options: ChatOptions) -> Conversation:
    """Return what --messages, --tools and --system give."""
    of_messages, of_tools = (find_sources(path) if path else [] for path in (options.messages, options.tools))
    password, chat = obtain_password(options, of_messages + of_tools, World()), Conversation([])
    try:
        if of_messages:
            flag, is_protected = f"--messages {options.messages}", any(source.protected for source in of_messages)
            chat = _to_conversation(_read_objects(of_messages, password), is_protected)
        if of_tools:
            flag = f"--tools {options.tools}"
            chat = chat._replace(tools=normalise_tools(_read_objects(of_tools, password)))
    except BadRow as error:
        raise UserError(f"{flag}: {error}") from None
    if options.system and any(message["role"] == "system" for message in chat.messages):
        raise UserError("--messages has a system prompt of its own. Remove that, or --system.")
    if options.system:
        chat.messages.insert(0, {"role": "system", "content": options.system})
    return chat


def _read_objects(sources: list[Source], password: str | None) -> list[dict[str, Any]]:
    rows = [row for source in sources for row in read_rows(source, FileOptions(), password)]
    if bad := [row for row in rows if row.error]:
        raise UserError(f"{bad[0].where}: {bad[0].error}")
    return [row.fields for row in rows]


def _to_conversation(objects: list[dict[str, Any]], is_protected: bool) -> Conversation:
    """A row of training data must hold a reply, which earlier turns need not. So its other columns get a stand-in."""
    keys = [key for key in objects[0] if PART_OF_COLUMN.get(spell_key(key)) == "messages"]
    if keys and len(objects) > 1:
        raise BadRow(f"it holds {len(objects):,} conversations. Give it one.")
    row, key = (objects[0], keys[0]) if keys else ({"messages": objects}, "messages")
    reader = MessageReader(is_protected, {}, {})
    messages, stand_in = reader.read(row[key]), [{"role": role, "content": "."} for role in ("user", "assistant")]
    chat = to_record(row | {key: stand_in}, {}, is_protected)
    assert isinstance(chat, Conversation)
    return chat._replace(messages=chat.messages[:-2] + messages, tools=chat.tools or normalise_tools(reader.tools))


def _require_shown(cutter: TurnCutter, messages: list[Message], tools: Tools) -> None:
    try:
        cutter.render_whole(*cutter.prepare(messages, tools), 0)
    except (BadRow, TemplateFailure) as error:
        reason = str(error).replace("the row", "the conversation")
        raise UserError(f"The model would not see all of this conversation: {reason}") from None


class _Streamer(transformers.TextStreamer):
    """Prints a reply as text, without the token that ends it."""

    stop_ids: list[int]

    def put(self, value: torch.Tensor) -> None:
        if self.next_tokens_are_prompt or int(value.flatten()[-1]) not in self.stop_ids:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        super().on_finalized_text(escape_controls(text), stream_end)


def _stream_reply(
    model: Any,
    chat_format: ChatFormat,
    cutter: TurnCutter,
    messages: list[Message],
    tools: Tools,
    options: SamplingOptions,
) -> Message:
    """Print the reply as it is generated, and return it. With tools, special tokens are shown: they may mark a call."""
    tokenizer, prompt_ids = chat_format.tokenizer, encode_prompt(chat_format, cutter, messages, tools)
    if len(prompt_ids) >= (count_positions(model) or sys.maxsize):
        raise UserError(f"The conversation fills the model's {count_positions(model)} positions. Start a shorter one.")
    sampler = make_sampler(options.temperature, options.top_p, [np.random.default_rng(options.seed)])
    streamer = _Streamer(tokenizer, skip_prompt=True, skip_special_tokens=not tools)
    streamer.stop_ids = stop_ids = list_stop_ids(model, chat_format)
    (reply_ids,) = generate(model, [prompt_ids], stop_ids, options.max_new_tokens, sampler, streamer)
    if reply_ids[-1] not in stop_ids:
        print(f"(cut after {len(reply_ids)} tokens; see --max_new_tokens)", file=sys.stderr)
    reader = choose_reader(cutter) if tools else None
    with_calls = reader.to_message(tokenizer.decode(reply_ids)) if reader else None
    return with_calls or {"role": "assistant", "content": tokenizer.decode(reply_ids, skip_special_tokens=True)}
