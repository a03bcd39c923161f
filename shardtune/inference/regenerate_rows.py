"""The rows of `infer.py regenerate`: reading chats and bare prompts with their images, and writing them out again."""

import base64
import collections
import dataclasses
import io
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from shardtune.data.encode import RowEncoder
from shardtune.data.encoder import SKIP_THEM
from shardtune.data.pictures import Picture, make_picture, place_pictures
from shardtune.data.reward_rows import PICTURE_MARK, RewardRow, make_reward_row, render_prompt
from shardtune.data.template import Message
from shardtune.data.tokenizer import ChatFormat
from shardtune.data.turns import TurnCutter
from shardtune.errors import UserError
from shardtune.files.conversations import Conversation
from shardtune.files.faults import BadRow
from shardtune.files.image_rows import ImageSource, collect_images, place_images, take_image_column
from shardtune.files.image_sources import ImageReader
from shardtune.files.layouts import to_record
from shardtune.files.prompt_rows import drop_last_reply, to_chat
from shardtune.files.rows import Row, read_rows
from shardtune.files.sources import Source
from shardtune.inference.prompts import Prompt
from shardtune.inference.rewards import Rewards
from shardtune.options.data import DataOptions


@dataclasses.dataclass(repr=False)  # it may be protected
class Chat:
    """A row whose `messages` are rewritten in place. They hold the marks of its pictures."""

    where: str
    record: Conversation
    cutter: TurnCutter
    pictures: list[Picture]
    paths: list[str | None]  # of those pictures that are files of their own
    for_rewards: RewardRow | None

    @property
    def messages(self) -> list[Message]:
        return self.record.messages

    def make_prompt(self, turn: int, chat_format: ChatFormat) -> Prompt:
        """Return what stands before the message `turn`. Raises BadRow."""
        earlier = self.record._replace(messages=self.messages[:turn])
        token_ids = chat_format.text.encode(render_prompt(earlier, self.cutter, turn == len(self.messages)))
        return Prompt(token_ids, place_pictures(token_ids, self.pictures))

    def spell(self, key: str = "messages") -> dict[str, Any]:
        """Return the row as training reads it, with the messages under `key`."""
        images = map(_spell_image, self.pictures, self.paths)
        messages = [message | {"content": _spell_content(message["content"], images)} for message in self.messages]
        others = zip(("tools", "chat_template_kwargs", "weight"), self.record[1:], strict=True)
        return {key: messages} | {name: value for name, value in others if value not in (None, 1)}


def _spell_image(picture: Picture, path: str | None) -> str:
    if path:
        return path
    from PIL import Image

    kind = Image.open(io.BytesIO(content := picture.read())).get_format_mimetype()
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def _spell_content(content: str, images: Iterator[str]) -> str | list[dict[str, str]]:
    first, *others = PICTURE_MARK.split(content)
    parts = [{"type": "text", "text": first}]
    for text, image in zip(others, itertools.islice(images, len(others)), strict=True):
        parts += [{"type": "image", "image": image}, {"type": "text", "text": text}]
    return [part for part in parts if part.get("text") != ""] if others else content


class ChatReader:
    """With `rewards`, a chat is read up to its last reply, which is the answer."""

    def __init__(
        self,
        sources: Sequence[Source],
        chat_format: ChatFormat,
        options: DataOptions,
        password: str | None,
        rewards: Rewards | None,
        takes_prompts_and_images: bool,
    ) -> None:
        self._sources, self._chat_format, self._options, self._password = sources, chat_format, options, password
        self._rewards, self._takes_prompts_and_images = rewards, takes_prompts_and_images
        self._encoder = RowEncoder(chat_format.text, chat_format.template, options, protected=True)
        self._columns = {part: column for part, column in options.columns.items() if part != "images"}

    def read(self, counts: collections.Counter[str]) -> Iterator[Chat]:
        has_good_row = False
        for source in self._sources:
            images = ImageReader(self._options.image_folder, self._password if source.protected else None)
            for row in read_rows(source, self._options, self._password):
                try:
                    chat = self._read_row(row, source.protected, images)
                except BadRow as error:
                    if not self._options.skip_bad_rows:
                        raise UserError(f"{row.where}: {error}{SKIP_THEM if has_good_row else ''}") from None
                    counts["bad"] += 1
                    continue
                has_good_row = True
                yield chat
            images.close()

    def _read_row(self, row: Row, protected: bool, images: ImageReader) -> Chat:
        if row.error:
            raise BadRow(row.error)
        processor = self._chat_format.processor
        with collect_images(lambda: self._takes_prompts_and_images and processor.exists) as found:
            fields, image_column = take_image_column(row.fields, self._options.columns)
            record = self._read_record(fields, protected)
        chat = Chat(row.where, record, self._encoder.find_cutter(record), [], [], None)

        def mark(source: ImageSource) -> str:
            try:
                content, path, _ = images.fetch(source, row.home)
                chat.pictures.append(make_picture(content, processor))
            except BadRow as error:
                raise BadRow(f"its image {len(chat.pictures) + 1} cannot be used: {error}") from None
            chat.paths.append(path)
            return chat.pictures[-1].mark

        if image_column is not None or found.numbers:
            chat.messages[:] = place_images(chat.messages, image_column, found, mark)
        if self._rewards:
            chat.for_rewards = make_reward_row(row.where, protected, fields, self._columns, record, chat.cutter)
            self._rewards.check(chat.for_rewards)
            chat.record = drop_last_reply(record)
        chat.messages[:] = map(_spell_marks, chat.messages)
        if self._takes_prompts_and_images and chat.messages[-1]["role"] in ("user", "tool"):
            chat.make_prompt(len(chat.messages), self._chat_format)  # so that a fault shows before the model loads
        return chat

    def _read_record(self, fields: dict[str, Any], protected: bool) -> Conversation:
        if not self._rewards:  # then the other columns are of no use, which training's reader says
            try:
                record = to_record(fields, self._columns, protected, roles=self._options.roles)
                if isinstance(record, Conversation):
                    return record
                raise BadRow("the row is plain text, which has no reply to rewrite.")
            except BadRow:
                if not self._takes_prompts_and_images:
                    raise
        return to_chat(fields, self._columns, protected, self._options.roles)


def _spell_marks(message: Message) -> Message:
    """Return a message with its marks as a file has them. That of a cut reply is read as pieces with no end."""
    if (pieces := message.get("pieces")) is None:
        return message
    weights = {weight for _, weight in pieces.reasoning_content + pieces.content}
    if message["role"] != "assistant" or pieces.end_weight or len(weights) > 1 or "tool_calls" in message:
        raise BadRow("parts of a message have marks, which a new reply cannot keep. Mark whole replies.")
    plain = {key: value for key, value in message.items() if key != "pieces"} | {"is_cut": True}
    return plain if weights <= {1} else {"weight": weights.pop()} | plain
