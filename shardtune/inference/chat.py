"""The command `infer.py chat`: a conversation with a model, which may have tools and earlier turns."""

import functools
import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import peft
import torch
import transformers

from shardtune.data.pictures import Picture, place_pictures
from shardtune.data.template import Message, TemplateFailure, Tools
from shardtune.data.tokenizer import ChatFormat
from shardtune.data.turns import TurnCutter
from shardtune.errors import UserError, escape_controls
from shardtune.files.faults import BadRow
from shardtune.inference.calls import choose_reader
from shardtune.inference.decoding import draw_tokens, encode_prompt, generate, list_stop_ids, load_served_format
from shardtune.inference.load import load_served_config, load_trained
from shardtune.inference.opening import read_opening
from shardtune.inference.options import ChatOptions, SamplingOptions
from shardtune.model.features import Features
from shardtune.model.parts import count_positions
from shardtune.model.tower import Tower
from shardtune.options.data import DataOptions
from shardtune.options.parse import parse_command


def run_chat(argv: Sequence[str]) -> None:
    options = parse_command(ChatOptions, argv)
    opening = read_opening(options)
    _, tools, row_kwargs, _ = opening.chat
    load_served_config(options)  # which says best what is wrong with the model's name
    data_options = DataOptions(
        sample_format=options.sample_format,
        template_kwargs=(row_kwargs or {}) | options.template_kwargs,
        processor_kwargs=options.processor_kwargs,
        trust_remote_code=options.trust_remote_code,
    )
    chat_format = load_served_format(options, data_options)
    earlier, earlier_pictures = opening.mark_pictures(chat_format.processor)
    attached = [opening.open_picture(path, chat_format.processor) for path in options.image]
    model = load_trained(options.replace(has_images=bool(earlier_pictures or attached)))
    tower = _open_tower(model) if earlier_pictures or attached else None
    messages, pictures = list(earlier), list(earlier_pictures)
    cutter = TurnCutter(chat_format.text, chat_format.template, DataOptions.reasoning)

    def answer(*turns: Message) -> None:
        messages.extend(turns)
        if messages[-1]["role"] == "user" and len(pictures) == len(earlier_pictures):  # the first question
            pictures.extend(attached)
            marks = "".join(picture.mark for picture in attached)
            messages[-1] = messages[-1] | {"content": marks + messages[-1]["content"]}
        if options.messages or tools or messages[-1]["role"] == "tool":
            _require_shown(cutter, messages, tools)
        messages.append(_stream_reply(model, tower, chat_format, cutter, messages, pictures, tools, options))

    if options.prompt is not None:
        return answer({"role": "user", "content": options.prompt})
    if is_typed := sys.stdin.isatty():
        print(ChatOptions.__doc__, file=sys.stderr)
    if messages and messages[-1]["role"] in ("user", "tool"):
        answer()
    for text in _read_lines("> " if is_typed else ""):
        if text == "/reset":
            messages[:], pictures[:] = earlier, earlier_pictures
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


class _KeptFeatures(dict[str, Features]):
    """A conversation's pictures are encoded once, and nothing of them reaches a disk."""

    def read(self, picture: Picture) -> Features | None:
        return self.get(picture.digest)

    def write(self, picture: Picture, features: Features) -> None:
        self[picture.digest] = features


def _open_tower(model: Any) -> Tower:
    inner = model.get_base_model() if isinstance(model, peft.PeftModel) else model
    tower = Tower(inner.requires_grad_(False), inner.dtype, inner.device)
    tower.cache = _KeptFeatures()  # type: ignore[assignment]
    return tower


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
    tower: Tower | None,
    chat_format: ChatFormat,
    cutter: TurnCutter,
    messages: list[Message],
    pictures: list[Picture],
    tools: Tools,
    options: SamplingOptions,
) -> Message:
    """Print the reply as it is generated, and return it. With tools, special tokens are shown: they may mark a call."""
    try:
        tokenizer, prompt_ids = chat_format.tokenizer, encode_prompt(chat_format, cutter, messages, tools)
        placed = place_pictures(prompt_ids, pictures)
    except BadRow as error:
        raise UserError(f"The model cannot be shown this conversation: {error}") from None
    if len(prompt_ids) >= (count_positions(model) or sys.maxsize):
        raise UserError(f"The conversation fills the model's {count_positions(model)} positions. Start a shorter one.")
    randoms = [np.random.default_rng(options.seed)]
    draw = functools.partial(draw_tokens, temperature=options.temperature, top_p=options.top_p, randoms=randoms)
    streamer = _Streamer(tokenizer, skip_prompt=True, skip_special_tokens=not tools)
    streamer.stop_ids = stop_ids = list_stop_ids(model, chat_format)
    inputs = tower.name_inputs(placed, torch.tensor([prompt_ids], device=model.device)) if tower else {}
    (reply_ids,) = generate(model, [prompt_ids], stop_ids, options.max_new_tokens, draw, streamer, **inputs)
    if reply_ids[-1] not in stop_ids:
        print(f"(cut after {len(reply_ids)} tokens; see --max_new_tokens)", file=sys.stderr)
    reader = choose_reader(cutter) if tools else None
    with_calls = reader.to_message(tokenizer.decode(reply_ids)) if reader else None
    return with_calls or {"role": "assistant", "content": tokenizer.decode(reply_ids, skip_special_tokens=True)}
