"""The built-in rewards, which match a reply with its row's answer as `infer.py evaluate` does."""

import decimal
import re
from collections.abc import Callable

from shardtune.files.faults import BadRow
from shardtune.inference.calls import CallReader, drop_reasoning
from shardtune.inference.comparison import match
from shardtune.inference.decoding import Reply

Judge = Callable[[Reply], bool]

_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])[-−]\\?[$€£]?)?"  # the hyphen of 3-5 is none
    r"(?P<digits>(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?)"
    r"(?:/(?P<divisor>[1-9]\d*))?"
)


def find_last_number(text: str) -> decimal.Decimal | None:
    """Return the number after GSM8K's ####, or else the last one outside the reasoning."""
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", drop_reasoning(text).replace("{,}", ","))
    marked = re.findall(r"####[ $]*([-−]?[$€£]?[\d.]\S*)[^\n]*\s*\Z", text)
    if not (found := list(_NUMBER.finditer(marked[0] if marked else text))):
        return None
    sign, digits, divisor = found[-1].groups()
    context = decimal.Context(prec=100, traps=[])
    value = context.divide(decimal.Decimal(digits.replace(",", "")), decimal.Decimal(divisor or 1))
    return context.minus(value) if sign else value


def exact_match(answer: str, reader: CallReader | None) -> Judge:
    return lambda reply: dict(match(reply, reply._replace(text=answer), None))["exact_match"]


def last_number(answer: str, reader: CallReader | None) -> Judge:
    if (number := find_last_number(answer)) is None:
        raise BadRow("its answer holds no number. Name the column that does with --columns completion=COLUMN.")
    bare = answer.strip().lstrip("$€£").rstrip("$€£%. ")
    if re.fullmatch(r"[\d\s.,'()−-]+", bare) and not _NUMBER.fullmatch(bare):  # 12,5 would be read as 5
        raise BadRow("its answer is not one plain number. Write it as -1234.5, or use exact_match.")
    return lambda reply: reply.is_whole and find_last_number(reply.text) == number


def tool_call_match(answer: str, reader: CallReader | None) -> Judge:
    """Where the answer calls no tool, a reply is right if it calls none either."""
    if reader is None:
        raise BadRow("calls cannot be read in this chat template's spelling. Write a reward that reads them.")

    def judge(reply: Reply) -> bool:
        matches = dict(match(reply, reply._replace(text=answer), reader))
        return reply.is_whole and matches.get("tool_arguments_match", not matches.get("unwanted_tool_calls"))

    return judge


def make_judge(name: str, answer: str | None, reader: CallReader | None) -> Judge:
    """Return what tells whether a reply is right, by the built-in reward of this name. Raises BadRow."""
    if answer is None:
        raise BadRow(
            f"{name} finds no answer in the row, as a text or as calls that the chat template writes. Add one, or "
            "name its column with --columns completion=COLUMN."
        )
    return {make.__name__: make for make in (exact_match, last_number, tool_call_match)}[name](answer, reader)
