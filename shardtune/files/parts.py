"""Read content as weighted parts: a message's texts, reasoning, tool calls and results, or a row's segments."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from shardtune.files.faults import BadRow, collect_notes
from shardtune.files.image_rows import MARK, take_image_part
from shardtune.files.spellings import BLOCKS, FILES, MARKS, MEDIA, PARTS, PLUMBING, PROMPT_MARKS, TOKEN_MASKS, spell_key
from shardtune.files.tools import SERVICE_TOOL, take_call
from shardtune.files.values import (
    Fields,
    dump_json,
    is_switch,
    refuse_media,
    report_unused,
    to_list,
    to_structure,
    to_text,
)

_BESIDE_TEXT = PLUMBING - {"id", "index"} | MARKS | {"annotations", "citations"}

Piece = tuple[str | list[int], float]  # a text or its token ids, and its weight


class Part(NamedTuple):
    kind: str  # text, reasoning, call, result or tools
    value: Any  # a result's is its text, and its name and tool_call_id
    weight: float | None  # None if neither it nor its message is marked


class Segments(NamedTuple):
    """A row that needs no chat template: texts marked one by one, or token ids with their labels and masks."""

    pieces: list[Piece]
    weight: float  # of the whole row


def read_parts(content: Any, weight: float | None, is_reply: bool, protected: bool) -> Iterator[Part]:
    """Read a string, a part or a list of parts. `weight` is their message's."""
    if content is None:
        return
    for number, item in enumerate(to_list(content)):
        if not isinstance(item, dict):
            yield Part("text", to_text(item, "its content"), weight)
            continue
        fields = Fields(item, "a part of its content")
        own = _multiply(weight, fields.take_weight(is_reply, MARKS if is_reply else PROMPT_MARKS))
        if image := take_image_part(fields):
            yield Part("text", image, own)
            continue
        name = _name_kind(fields)
        if name in ("server_tool_use", "mcp_tool_use"):
            raise BadRow(SERVICE_TOOL)
        kind = "reasoning" if fields.left.get("thought") is True and fields.take("thought") else PARTS.get(name)
        if kind in ("text", "reasoning", "tools"):
            body = fields.left.pop(name) if name in fields.left else fields.take("body")
            if kind == "text":
                yield Part(kind, to_text(body, "a part of its content"), own)
            elif kind == "tools":
                yield Part(kind, body, own)
            else:
                if name == "summary_text" and number:  # each is a paragraph
                    yield Part(kind, "\n\n", own)
                yield from (part._replace(kind=kind) for part in _require_texts(body, own, protected))
        elif name == "tool_calls":
            yield from read_calls(fields.take("tool_calls") or fields.take("body"), own, protected)
        elif kind == "call":
            fields.unwrap(name if name in fields.left else "value")
            yield Part(kind, take_call(fields), _multiply(own, fields.take_weight()))
        elif kind == "result":
            yield Part(kind, _take_result(fields, name, protected), own)
        elif kind == "unreadable":
            report_unused("content part", name, protected)
            continue
        elif name or not fields.left or not fields.left.keys() <= PLUMBING:
            name = name or next(iter(fields.left), "")
            shown = f" ({name})" if kind or (name.isidentifier() and len(name) < 40 and not protected) else ""
            raise BadRow(f"a part of its content{shown} is not text, reasoning, a tool call or a result. Remove it.")
        fields.report("content key", protected)


def read_calls(raw: Any, weight: float | None, protected: bool) -> Iterator[Part]:
    """Read a call or a list of calls, as they are or as JSON text."""
    calls = to_structure(raw or [], "its tool calls") or []
    for call in to_list(calls):
        fields = Fields(to_structure(call, "a tool call"), "a tool call")
        yield Part("call", take_call(fields), _multiply(weight, fields.take_weight()))
        fields.report("tool call key", protected)


def read_result(content: Any, weight: float | None, is_block: bool, protected: bool) -> Iterator[Part]:
    """A tool's result is often data, which becomes JSON text. In a block such as toolResult, parts need no type."""
    items = to_list(content)
    is_block = is_block and isinstance(content, list)
    if isinstance(content, list | dict) and not any(_is_part(item, is_block) for item in items):
        if isinstance(content, dict) and isinstance(content.get("content"), list):  # MCP's result, if it has blocks
            blocks = list(read_result(content["content"], weight, False, protected))
            if any(MARK in str(block.value) for block in blocks):
                yield from blocks
                return
        yield Part("text", dump_json(content), weight)
        return
    is_after_data = False
    for number, item in enumerate(items):
        fields = Fields(item if isinstance(item, dict) else {}, "a tool's result")
        name = "image" if take_image_part(fields) else _name_kind(fields)
        is_data = PARTS.get(name) == "data"
        if number and (is_data or is_after_data):
            yield Part("text", "\n", weight)
        if is_data:
            yield Part("text", _take_data(fields, name, protected), weight)
            fields.report("content key", protected)
        else:
            yield from read_parts(item, weight, False, protected)
        is_after_data = is_data


def _take_data(fields: Fields, name: str, protected: bool) -> str:
    """Return the text of a block of JSON, a document, a search result or a resource."""
    if name == "json":
        return _spell_data(fields.take(name))
    fields.unwrap(name)
    if name == "document" and "data" in fields.left and "source_type" not in fields.left:  # Cohere's
        return _spell_data(fields.take("data"))
    for key in ("source", "content"):
        if isinstance(fields.left.get(key), dict):
            fields.unwrap(key)
    body = fields.take("data") if fields.left.get("type") == "text" else fields.take("text") or fields.take("content")
    if not body:
        raise BadRow(f"a tool's result has a {name} that is not text, and only text is trained. Remove it, or the row.")
    fields.take("media_type")
    return "\n".join(part.value for part in _require_texts(body, None, protected))


def _spell_data(data: Any) -> str:
    return data if isinstance(data, str) else dump_json(data)


def weigh_ranges(parts: list[Part], ranges: Any) -> list[Part]:
    """Cut a text by axolotl's `train_detail`. A range includes its end, and what no range covers is not trained."""
    if not ranges or not (ranges := to_structure(ranges, "its train_detail")):
        return parts
    advice = 'Give the text as one string, and ranges in it as [{"begin_offset": 0, "end_offset": 4, "train": false}].'
    if len(parts) != 1 or parts[0].kind != "text" or not isinstance(ranges, list):
        raise BadRow(f"its train_detail cannot be obeyed. {advice}")
    text, weight = parts[0].value, parts[0].weight
    spans = []
    for item in ranges:
        fields = Fields(item, "a range of its train_detail")
        offsets = (str(fields.take(key)).removesuffix(".0") for key in ("begin_offset", "end_offset"))
        first, last = (int(offset) if offset.isdecimal() and len(offset) < 20 else -1 for offset in offsets)
        if (own := fields.take_weight()) is None or not (0 <= first <= last and first < len(text)):
            raise BadRow(f"a range of its train_detail lacks a key, or lies outside the text. {advice}")
        spans.append((first, min(last + 1, len(text)), own))
    edges = sorted({0, len(text), *(edge for begin, end, _ in spans for edge in (begin, end))})
    pieces = []
    for start, stop in itertools.pairwise(edges):
        least = min((own for begin, end, own in spans if begin <= start < end), default=0.0)
        pieces.append(Part("text", text[start:stop], _multiply(weight, least)))
    return pieces


def _multiply(first: float | None, second: float | None) -> float | None:
    if first is None or second is None:
        return second if first is None else first
    return first * second


def _name_kind(fields: Fields) -> str:
    """Return a part's type, or the key that stands for one. Refuse media and files."""
    name = spell_key(str(fields.left.get("type", ""))) or next((key for key in PARTS if key in fields.left), "")
    for key in (name, *(key for key, value in fields.left.items() if value)):
        refuse_media(key)
        if key in FILES:
            raise BadRow(f"the row has a file as content ({key}), and only text is trained. Remove it, or the row.")
    return name


def _require_texts(body: Any, weight: float | None, protected: bool) -> list[Part]:
    parts = list(read_parts(body, weight, True, protected))
    if any(part.kind not in ("text", "reasoning") for part in parts):
        raise BadRow("its reasoning is not text. Make it a string.")
    return [part for part in parts if part.value]


def _take_result(fields: Fields, name: str, protected: bool) -> tuple[str, dict[str, str]]:
    if isinstance(fields.left.get(name), dict):
        fields.unwrap(name)
    parts = list(read_result(fields.take("result"), None, name != "outputs", protected))
    parts += read_parts(fields.take("parts"), None, False, protected)  # Google's files, beside its response
    if any(part.kind != "text" for part in parts):
        raise BadRow("a tool's result holds more than text or data. Remove the rest.")
    call = Fields(fields.take("call") or {}, "a result's call")  # Cohere's repeats the call that it answers
    names = spell_names(fields.take("call_id"), fields.take("name") or call.take("name"), "a result's")
    return "".join(part.value for part in parts), names


def spell_names(tool_call_id: Any, name: Any, whose: str) -> dict[str, str]:
    """Return those of the two that are given, as keys of a message."""
    given = {"tool_call_id": tool_call_id, "name": name}
    return {key: to_text(value, f"{whose} {key}") for key, value in given.items() if value not in (None, "")}


def _is_part(item: Any, is_block: bool) -> bool:
    """Tell a part from a tool's own data, which may well have a `type` or a `text` among other keys."""
    if not isinstance(item, dict):
        return False
    keys, kind = {spell_key(key) for key, value in item.items() if value is not None} - _BESIDE_TEXT, item.get("type")
    if not isinstance(kind, str):
        if keys in ({"function_response"}, {"tool_result"}, {"call", "outputs"}, {"inline_data"}, {"file_data"}):
            return True
        has_source = any(isinstance(value, dict) and "source" in value for value in item.values())
        if keys in ({"text"}, {"json"}):
            return is_block
        return len(keys) == 1 and keys <= {"document", "search_result", *MEDIA} and (is_block or has_source)
    kind = spell_key(kind)
    if is_block or PARTS.get(kind) == "result":
        return True
    if kind.endswith("text"):
        return kind in PARTS and keys in ({"text"}, {"value"})
    if any(medium in kind for medium in MEDIA):
        carriers = (kind, "source", "data", "base64", "file_id", "image_url")
        return keys <= {"url", "path"} or not keys.isdisjoint(carriers)
    return not keys.isdisjoint(BLOCKS.get(kind, ()))


def read_segments(raw: Any, protected: bool) -> list[Piece]:
    segments = to_structure(raw, "the segments")
    if not isinstance(segments, list):
        raise BadRow("a segment is not an object. Write it with keys, as in OpenAI's format.")
    pieces: list[Piece] = []
    for item in segments:
        fields = Fields(item, "a segment")
        if is_switch(fields.left.get("label")):  # 0 and 1 too, which on a message may be a class
            fields.left["train"] = fields.left.pop("label")
        if (weight := fields.take_weight()) is None:
            raise BadRow('a segment does not say if it is trained. Write it as {"label": true, "text": "..."}.')
        pieces.append((to_text(fields.take("body"), "a segment's text"), weight))
        fields.report("segment key", protected)
    return pieces


def refuse_marks_beside_text(unused: dict[str, Any]) -> None:
    """Refuse to train a row's text whole if segments or token labels beside it mark only parts."""
    for key, value in unused.items():
        if (name := spell_key(key)) not in ("segments", "input_ids"):
            continue
        try:
            with collect_notes({}):
                pieces = read_segments(value, True) if name == "segments" else take_token_ids(value, dict(unused))
        except BadRow:  # such as the timed segments of a transcript
            continue
        if any(weight != 1 for _, weight in pieces):
            raise BadRow(
                f"its {name} mark parts that its text would train alike. Obey them with --ignore_columns text, or "
                "train all of it with --columns text=text."
            )


def take_token_ids(raw: Any, unused: dict[str, Any]) -> list[Piece]:
    """A token is trained unless its label is -100 or a mask is 0. Padding is left out."""
    lists = {spell_key(key): unused.pop(key) for key in list(unused) if spell_key(key) in ("labels", *TOKEN_MASKS)}
    lists = {name: to_structure(value, f"the {name}") for name, value in (lists | {"input_ids": raw}).items()}
    ids = lists["input_ids"]
    for name, values in reversed(lists.items()):
        if not isinstance(values, list) or len(values) != len(ids) or not all(isinstance(v, int) for v in values):
            raise BadRow(f"the {name} must be a list of whole numbers, one for each token.")
    if any(label not in (-100, token) for label, token in zip(lists.get("labels", ids), ids, strict=True)):
        raise BadRow("a label is neither its own token's id nor -100. Give the labels unshifted.")
    masks = [lists[name] for name in TOKEN_MASKS if name in lists]
    if not set(itertools.chain(*masks)) <= {0, 1}:
        raise BadRow("a mask of the tokens holds other values than 0 and 1. Give each sequence a row of its own.")
    is_trained = map(all, zip((label != -100 for label in lists.get("labels", ids)), *masks, strict=True))
    tokens = itertools.compress(zip(ids, is_trained, strict=True), lists.get("attention_mask", itertools.repeat(1)))
    runs = itertools.groupby(tokens, lambda pair: pair[1])
    return [([token for token, _ in run], float(mark)) for mark, run in runs]
