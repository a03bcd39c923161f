"""Spell any text in Markdown so that it stays text."""

import re
from collections.abc import Iterable, Sequence
from typing import Any


def spell_text(value: Any) -> str:
    """Return Markdown that shows the value as text within a line, whatever it holds."""
    text = str(value)
    if re.fullmatch(r"(?:[^\W_]|[ ,()%-]|(?<=\d)\.(?=\d))*", text):
        return text
    if re.fullmatch(r"[\w ./@:+=,-]+", text):
        return f"`{text}`"
    escaped = re.sub(r"[^\w \n]|_", lambda match: f"&#{ord(match[0])};", text)
    return "<code>" + escaped.replace("\n", "<br>") + "</code>"


def spell_block(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def spell_table(columns: Sequence[Any], rows: Iterable[Sequence[Any]]) -> str:
    lines = [" | ".join(map(spell_text, row)) for row in (columns, *rows)]
    lines.insert(1, " | ".join(["---"] * len(columns)))
    return "\n".join(f"| {line} |" for line in lines)
