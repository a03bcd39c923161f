"""What a chat begins with: the turns, tools and images that its options name."""

import contextlib
import dataclasses
from typing import Any

from shardtune.data.pictures import Picture, make_picture
from shardtune.data.processor import Processor
from shardtune.data.template import Message
from shardtune.errors import UserError
from shardtune.files.conversations import Conversation
from shardtune.files.faults import BadRow
from shardtune.files.image_rows import Found, ImageSource, collect_images, place_images, take_image_column
from shardtune.files.image_sources import ImageReader
from shardtune.files.layouts import to_record
from shardtune.files.messages import MessageReader
from shardtune.files.password import obtain_password
from shardtune.files.rows import Home, Row, read_rows
from shardtune.files.sources import Source, find_sources
from shardtune.files.spellings import PART_OF_COLUMN, spell_key
from shardtune.files.tools import normalise_tools
from shardtune.inference.options import ChatOptions
from shardtune.options.files import FileOptions
from shardtune.world import World


@dataclasses.dataclass
class Opening:
    """Its images are only named, until there is a processor for them."""

    chat: Conversation
    found: Found
    column: list[ImageSource] | None
    home: Home
    password: str | None = dataclasses.field(repr=False)

    def mark_pictures(self, processor: Processor) -> tuple[list[Message], list[Picture]]:
        """Return the messages with the marks of their pictures, and those pictures in order."""
        pictures: list[Picture] = []

        def mark(source: ImageSource) -> str:
            pictures.append(self._open(source, self.home, processor))
            return pictures[-1].mark

        try:
            return place_images(list(self.chat.messages), self.column, self.found, mark), pictures
        except BadRow as error:
            raise UserError(f"--messages has an image that cannot be used: {error}") from None

    def open_picture(self, path: str, processor: Processor) -> Picture:
        try:
            return self._open(path, Home(), processor)
        except BadRow as error:
            raise UserError(f"--image {path}: {error}") from None

    def _open(self, source: ImageSource, home: Home, processor: Processor) -> Picture:
        with contextlib.closing(ImageReader(None, self.password)) as reader:
            return make_picture(reader.fetch(source, home).content, processor)


def read_opening(options: ChatOptions) -> Opening:
    """Return what --messages, --tools and --system give."""
    of_messages, of_tools = (find_sources(path) if path else [] for path in (options.messages, options.tools))
    of_images = [source for path in options.image if path.endswith(".age") for source in find_sources(path)]
    password = obtain_password(options, of_messages + of_tools + of_images, World())
    chat, column, home = Conversation([]), None, Home()
    try:
        with collect_images(lambda: True) as found:
            if of_messages:
                flag, rows = f"--messages {options.messages}", _read_whole(of_messages, password)
                is_protected, home = any(source.protected for source in of_messages), rows[0].home
                chat, column = _to_conversation([row.fields for row in rows], is_protected)
        if of_tools:
            flag = f"--tools {options.tools}"
            chat = chat._replace(tools=normalise_tools([row.fields for row in _read_whole(of_tools, password)]))
    except BadRow as error:
        raise UserError(f"{flag}: {error}") from None
    if options.system and any(message["role"] == "system" for message in chat.messages):
        raise UserError("--messages has a system prompt of its own. Remove that, or --system.")
    if options.system:
        chat.messages.insert(0, {"role": "system", "content": options.system})
    return Opening(chat, found, column, home, password)


def _read_whole(sources: list[Source], password: str | None) -> list[Row]:
    rows = [row for source in sources for row in read_rows(source, FileOptions(), password)]
    if bad := [row for row in rows if row.error]:
        raise UserError(f"{bad[0].where}: {bad[0].error}")
    return rows


def _to_conversation(
    objects: list[dict[str, Any]], is_protected: bool
) -> tuple[Conversation, list[ImageSource] | None]:
    """Return the chat, and its column of images.

    A row of training data must hold a reply, which earlier turns need not. So its other columns get a stand-in.
    """
    keys = [key for key in objects[0] if PART_OF_COLUMN.get(spell_key(key)) == "messages"]
    if keys and len(objects) > 1:
        raise BadRow(f"it holds {len(objects):,} conversations. Give it one.")
    row, key = (objects[0], keys[0]) if keys else ({"messages": objects}, "messages")
    row, column = take_image_column(row, {})
    reader = MessageReader(is_protected, {}, {})
    messages, stand_in = reader.read(row[key]), [{"role": role, "content": "."} for role in ("user", "assistant")]
    chat = to_record(row | {key: stand_in}, {}, is_protected)
    assert isinstance(chat, Conversation)
    tools = chat.tools or normalise_tools(reader.tools)
    return chat._replace(messages=chat.messages[:-2] + messages, tools=tools), column
