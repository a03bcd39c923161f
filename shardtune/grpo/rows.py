"""Rows that are prompts. One is stored as a chat with its answer, and all that a reward is told is attached to it."""

import dataclasses
import functools
import json
import zlib
from collections.abc import Sequence
from typing import Any

from shardtune.data.album import mark_pictures
from shardtune.data.encode import RowEncoder
from shardtune.data.encoder import NO_WEIGHTS, Encoder
from shardtune.data.pictures import Picture
from shardtune.data.reward_rows import RewardRow, make_reward_row, render_prompt
from shardtune.data.sample import LABEL, REPLY, START, Sample, write_attachment, write_pictures
from shardtune.data.tally import Counts
from shardtune.data.template import is_rendered
from shardtune.data.tokenizer import ChatFormat, load_chat_format
from shardtune.data.turns import TurnCutter
from shardtune.files.conversations import Conversation, Exchange
from shardtune.files.faults import BadRow
from shardtune.files.image_rows import MARK, collect_images, take_image_column
from shardtune.files.prompt_rows import drop_last_reply, to_chat
from shardtune.files.rows import Row
from shardtune.files.sources import Source
from shardtune.grpo.options import GrpoOptions
from shardtune.inference.reward_options import BUILT_IN
from shardtune.inference.rewards import Rewards

COLUMN = "column "  # with a name, in the counts of a file whose rows have that column


@dataclasses.dataclass(frozen=True)
class PromptFormat(ChatFormat):
    @functools.cached_property
    def fingerprint(self) -> dict[str, str]:
        return super().fingerprint | {"rows": "prompts"}

    def make_encoder(self, options: Any, sources: Sequence[Source]) -> Encoder:
        return PromptEncoder(self, options, any(source.protected for source in sources))


def load_prompt_format(options: GrpoOptions) -> PromptFormat:
    """Return the tokenizer and its chat template, set to read prompts."""
    path = options.tokenizer_path or options.model_name_or_path
    return PromptFormat.extend(load_chat_format(path, options, revision=options.tokenizer_revision))


class PromptEncoder(RowEncoder):
    """A prompt is never cut. One that leaves no room for --max_new_tokens is dropped, and counted."""

    def __init__(self, chat_format: ChatFormat, options: GrpoOptions, protected: bool) -> None:
        super().__init__(chat_format.text, chat_format.template, options, protected, processor=chat_format.processor)
        self._chat_format, self._room = chat_format, options.max_length - options.max_new_tokens
        self._built_in = Rewards([name for name in options.reward if name in BUILT_IN], (), chat_format)
        self.key = repr([self._room, self._built_in.names])

    def encode(self, row: Row, counts: Counts) -> list[list[int]]:
        with collect_images(lambda: self.sees_images(counts)) as found:
            fields, images = take_image_column(row.fields, self.options.columns)
            chat = to_chat(fields, self._columns, self.protected, self.options.roles)
        if not chat.weight:
            counts["unwanted"] += 1
            return []
        if chat.weight != 1:
            raise BadRow(f"the row has {NO_WEIGHTS}")
        pictures: list[Picture] = []
        if images is not None or found.numbers:
            messages, pictures = mark_pictures(chat.messages, images, found, row.home, self.album, counts)
            chat = chat._replace(messages=messages)
        cutter = self.find_cutter(Conversation(*chat))  # as an Exchange, a rendered prompt would be refused
        told = make_reward_row(row.where, self.protected, fields, self._columns, chat, cutter)
        self._built_in.check(told)
        if len(tokens := self._encode_prompt(drop_last_reply(chat), cutter)) > self._room:
            counts["no_room"] += 1
            return []
        first, *others = write_pictures(tokens, pictures)
        answer = [*self.text.encode(told.answer or ""), self._chat_format.stop_token_ids[0]]
        attachment = json.dumps([told.prompt, told.columns, told.answer], default=str)  # a date becomes text
        entries = write_attachment(zlib.compress(attachment.encode()))
        counts.update({"weights": len(entries)} | {COLUMN + name: 1 for name in told.columns})
        return [[first | START, *others, *(token | LABEL | REPLY for token in answer), *entries]]

    def _encode_prompt(self, chat: Conversation, cutter: TurnCutter) -> list[int]:
        text = chat.messages[-1]["content"]
        if isinstance(chat, Exchange) and (self.options.preformatted or is_rendered(text, "", self.template)):
            if len(chat.messages) > 1 or chat.tools or MARK in text:
                raise BadRow("its prompt is taken as it stands, so other turns, tools or images have no place in it.")
            tokens, prefix = self.text.encode(text), self.text.prefix_ids
            return tokens if tokens[: len(prefix)] == prefix else prefix + tokens
        return self.text.encode(self.text.clip(render_prompt(chat, cutter), self._room))


def read_attachment(row: Sample, where: str, protected: bool, column_names: Sequence[str]) -> RewardRow:
    """Return what a reward is told of a stored row. The columns that only other rows have are None."""
    prompt, columns, answer = json.loads(zlib.decompress(row.attachment))
    return RewardRow(where, protected, prompt, dict.fromkeys(column_names) | columns, answer)
