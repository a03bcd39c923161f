"""Find the replies in a chat that is already rendered, and tell whether a prompt is one."""

import re
from collections.abc import Sequence

from shardtune.data.template import Template
from shardtune.data.text import match_any
from shardtune.files.faults import BadRow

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
