"""Find the images that a row names, in its columns and in its messages, and give each its place in the chat.

Readers refuse images, except under `collect_images`. There a part becomes a number between two MARKs, as text.
"""

import ast
import contextlib
import contextvars
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from shardtune.files.faults import BadRow, notify
from shardtune.files.file_names import is_image_name
from shardtune.files.spellings import IMAGE_COLUMNS, IMAGE_KEYS, IMAGE_PARTS, PART_OF_ANY_COLUMN, spell_key
from shardtune.files.values import Fields, find_columns, refuse_media, to_list

MARK = "\udbfb"  # a lone surrogate, which no valid string holds
_MARKED = re.compile(f"{MARK}(\\d+){MARK}")
_PLACEHOLDER = re.compile(r"<image>(?:\r?\n)?|\r?\n<image>\Z")  # with the line end that only sets it apart
NO_TURN = (
    "the row has an image, and no user turn to put it in. Give it a prompt and a reply that the template has not "
    "rendered, or name the image's column in --ignore_columns."
)
_NO_SOURCE = "an image is neither a path, a data: URL nor bytes. Make it one."

ImageSource = str | bytes  # a path, a URL, base64, or the file itself
_Named = ImageSource | int | None  # or which of the column's it is, or just the next of those


@dataclasses.dataclass
class Found:
    """The image parts of one row. Both sides of a pair read the same messages, and get the same numbers."""

    is_allowed: Callable[[], bool]
    numbers: dict[_Named, int] = dataclasses.field(default_factory=dict)

    def mark(self, named: _Named) -> str:
        return f"{MARK}{self.numbers.setdefault(named, len(self.numbers))}{MARK}"


_found: contextvars.ContextVar[Found] = contextvars.ContextVar("images")


@contextlib.contextmanager
def collect_images(is_allowed: Callable[[], bool]) -> Iterator[Found]:
    """`is_allowed` is asked only once there is an image."""
    token = _found.set(found := Found(is_allowed))
    try:
        yield found
    finally:
        _found.reset(token)


def _is_collecting() -> bool:
    return (found := _found.get(None)) is not None and found.is_allowed()


def take_image_part(fields: Fields) -> str | None:
    """If this part of a message is an image, return the text that stands for it."""
    kind = spell_key(str(fields.left.get("type", "")))
    if not kind:  # Bedrock's and Google's have a key in its place
        kind = next((key for key in IMAGE_PARTS if fields.left.get(key)), "")
        data = fields.left.get("inline_data")
        inline = Fields(data, "a part").left if isinstance(data, dict) else {}
        if str(inline.get("mime_type")).startswith("image/") and _is_collecting():
            return _found.get().mark(_read_source(inline))
    if kind not in IMAGE_PARTS or not _is_collecting():
        return None
    if any(fields.left.get(key) for key in (*IMAGE_KEYS, "file_id")):
        return _found.get().mark(_read_source(fields.left))
    index = fields.left.get("index")
    return _found.get().mark(index if type(index) is int else None)


def take_message_images(fields: Fields) -> str:
    """Return the text that stands for the `images` beside a message's content, as Ollama writes them."""
    if not fields.left.get("images") or not _is_collecting():
        return ""
    return "".join(map(_found.get().mark, _read_sources(fields.left.pop("images"))))


def take_image_column(
    fields: dict[str, Any], columns: Mapping[str, Any], names: tuple[str, ...] = IMAGE_COLUMNS
) -> tuple[dict[str, Any], list[ImageSource] | None]:
    """Return the other fields, and the row's images, or None if it has no such column.

    `names` are that column's, the first being its part in --columns.
    """
    if names[0] in columns:
        fields, mapped = find_columns(fields, {names[0]: columns[names[0]]})
        if not (keys := list(mapped.values())):
            notify(f"some rows have no {columns[names[0]]}, which --columns names. They are read without it.")
        elif not _is_collecting():
            refuse_media("images")
    else:
        keys = [key for key in fields if spell_key(key) in names and key not in columns.values()]
        keys = [key for key in keys if spell_key(key) != "file_name" or is_image_name(str(fields[key]))]
        if not keys and names == IMAGE_COLUMNS and _has_unnamed_image(fields, columns) and _is_collecting():
            raise BadRow(
                "a column of an unknown name holds an image. Train on it with --columns images=COLUMN, or name it in "
                "--ignore_columns."
            )
    if not keys or not _is_collecting():
        return fields, None
    keys.sort(key=lambda key: names.index(spell_key(key)) if spell_key(key) in names else 0)
    key = next((key for key in keys if fields[key]), keys[0])  # the others tend to say where it came from
    if {"image", "images"} <= {spell_key(key) for key in keys if fields[key]}:
        raise BadRow("both image and images could be its images. Choose one with --columns images=COLUMN.")
    return {name: value for name, value in fields.items() if name not in keys}, _read_sources(fields[key])


def _has_unnamed_image(fields: dict[str, Any], columns: Mapping[str, Any]) -> bool:
    """A model that sees images must not learn to answer without the one that a row asks about."""
    known = {*IMAGE_COLUMNS, "rejected_images", *(spell_key(str(name)) for name in columns.values())}
    others = (key for key in fields if spell_key(key) not in known and spell_key(key) not in PART_OF_ANY_COLUMN)
    return any(_is_image(item) for key in others for item in to_list(fields[key]))


def _is_image(value: Any) -> bool:
    if isinstance(value, str):
        return is_image_name(value) and "://" not in value
    return isinstance(value, dict) and value.keys() == {"bytes", "path"}


def _read_sources(value: Any) -> list[ImageSource]:
    """A string is one path, unless it is a list that was written into a table's cell."""
    if isinstance(value, str) and (value := value.strip()).startswith("[") and value.endswith("]"):
        with contextlib.suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            value = ast.literal_eval(value.replace("\\/", "/"))  # as JSON or as Python
    return [_read_source(item) for item in to_list(value or [])]


def _read_source(value: Any) -> ImageSource:
    while isinstance(value, dict):
        value = next((value[key] for key in IMAGE_KEYS if value.get(key)), None)
    if not isinstance(value, str | bytes) or not value:
        raise BadRow(_NO_SOURCE)
    return value


def place_images(
    messages: list[dict[str, Any]], column: list[ImageSource] | None, found: Found, mark: Callable[[ImageSource], str]
) -> list[dict[str, Any]]:
    """Return the messages with what `mark` gives for each image, in order.

    The column's images fill the image parts that have none, or else each <image>, or else open the first user turn.
    """
    named = list(found.numbers)
    used = [named[int(n)] for message in messages for n in _MARKED.findall(message["content"])]
    if not used and column is not None:
        messages = [_mark_placeholders(message, found) for message in messages]
        used = [None] * sum(message["content"].count(MARK) // 2 for message in messages)
        first = next((at for at, message in enumerate(messages) if message["role"] == "user"), None)
        if not used and first is not None:
            used = [None] * len(column)
            messages[first] = messages[first] | {"content": found.mark(None) * len(used) + messages[first]["content"]}
    named, column = list(found.numbers), column or []
    num_open, indices = used.count(None), {index for index in used if isinstance(index, int)}
    if column == used:  # it only repeats what the parts name
        column = []
    if sorted([*range(num_open), *indices]) != list(range(len(column))):
        raise BadRow(
            f"its placeholders for images number {num_open + len(indices)}, and its images {len(column)}. Give it one "
            "placeholder for each."
        )
    following = itertools.count()

    def fill(match: re.Match[str]) -> str:
        source = next(following) if (own := named[int(match[1])]) is None else own
        return mark(column[source] if isinstance(source, int) else source)

    for number, message in enumerate(messages, 1):
        is_prompt = message["role"] in ("user", "tool") and "pieces" not in message
        if MARK in message.get("reasoning_content", "") or (MARK in message["content"] and not is_prompt):
            raise BadRow(f"message {number} has an image, and is no untrained user or tool turn. Move it into one.")
    return [message | {"content": _MARKED.sub(fill, message["content"])} for message in messages]


def _mark_placeholders(message: dict[str, Any], found: Found) -> dict[str, Any]:
    return message | {"content": _PLACEHOLDER.sub(found.mark(None), message["content"])}
