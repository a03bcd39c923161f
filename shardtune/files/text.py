"""Decode a file into lines, whatever its encoding and line ends, and cut plain text into rows."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator
from typing import Any

from shardtune.errors import UserError
from shardtune.files.archives import HEAD_BYTES
from shardtune.files.faults import MAX_BLANK_LINES, MAX_ROW_CHARS, ROW_TOO_LARGE, BadRow, notify

Entry = tuple[int, dict[str, Any] | BadRow]  # what every reader yields: a line or row number, and what is there

TEXT_ROW_CHARS = 2**20  # a longer document is cut at the next line end, so that memory stays constant
NOT_DECODED = "some bytes are not valid in the file's encoding. Save it as UTF-8, or name its encoding with --encoding."
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
_MULTIBYTE_CHARACTER = re.compile("[^\x00-\x7f\udc80-\udcff]")
# What other code pages look like when read as Windows-1252.
_NOT_WESTERN = re.compile(
    "[\ufffdðþýÐÞÝ¤¦¨¬¯¸]"  # unassigned bytes; Turkish, Czech and Romanian letters; Mac punctuation
    "|[À-ÖØ-öø-ÿ]{4}|(?<![A-Za-zÀ-ÿ])[À-ÖØ-öø-ÿ]{3}(?![A-Za-zÀ-ÿ])|[\xa1-\xff]{5}"  # words of other scripts
    "|[A-Za-zà-ÿ][‚ƒ„†‡ˆ‰‹ŠŽšžŸ¡¢£¥§©±³µ¶¹º¼½¾¿Õ][a-zà-ÿ]|[a-z]{2}[¹¿]"  # symbols inside words
    "|[ƒ‚].[ƒ‚]"  # Japanese kana
    "|ì[a-z]|õ(?!e)|ø[íá]"  # Czech and Hungarian
)


def is_undecoded(text: str) -> bool:
    return not text.isascii() and _UNDECODED_BYTE.search(text) is not None


def read_lines(stream: io.BufferedReader, encoding: str | None, where: str) -> Iterator[str]:
    """Yield lines that end in LF, whether the file has LF, CRLF or CR. U+2028 and its kin end no line.

    A line over MAX_ROW_CHARS comes in several pieces. Invalid bytes come as lone surrogates: see `is_undecoded`.
    """
    head = stream.peek(HEAD_BYTES)
    chosen = _choose_encoding(head, encoding, where)
    undecided = chosen == "utf-8" and head.isascii()  # the first accent can come late
    code_page = None
    if chosen == "cp1252" and not encoding:  # a guess must not garble the lines that are valid UTF-8
        chosen, code_page = "utf-8", chosen
    reader = io.TextIOWrapper(stream, chosen, errors="surrogateescape", newline=None)
    num_blank = 0
    try:
        while line := reader.readline(MAX_ROW_CHARS + 1):
            num_blank = num_blank + 1 if line.isspace() else 0
            if num_blank > MAX_BLANK_LINES:
                raise UserError(f"{where} has more than the limit of {MAX_BLANK_LINES:,} blank lines in a row.")
            if (undecided or code_page) and not line.isascii():
                raw = line.encode(errors="surrogateescape")
                if undecided and (late := _choose_encoding(raw, encoding, where)) != "utf-8":
                    code_page = late
                undecided = False
                if code_page and (encoding or is_undecoded(line)):
                    line = raw.decode(code_page, errors="surrogateescape")
            yield line
    except UnicodeError:
        raise UserError(f"{where}: {NOT_DECODED}") from None


def _choose_encoding(head: bytes, named: str | None, where: str) -> str:
    """Unicode identifies itself, so --encoding leaves such files alone and sources can be mixed."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if named and codecs.lookup(named).name.startswith(("utf", "iso2022")):
        return named
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) // 8:
        if min(even, odd) * 4 > max(even, odd):
            raise UserError(f"{where} is binary, or text in an unusual encoding. Save it as UTF-8, or pass --encoding.")
        return "utf-16-be" if even > odd else "utf-16-le"
    if head.isascii():
        return "utf-8"
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(head, final=len(head) < HEAD_BYTES)
    if len(_UNDECODED_BYTE.findall(text)) * (10 if named else 1) <= len(_MULTIBYTE_CHARACTER.findall(text)):
        return "utf-8"  # perhaps with a few damaged rows
    if named:
        return named
    if _NOT_WESTERN.search(head.decode("cp1252", errors="replace")):
        raise UserError(
            f"{where} is not UTF-8, and its code page cannot be told from its bytes. Save it as UTF-8, or name it: "
            "--encoding cp1252 (Western), cp1250 (Central European), cp1251 (Cyrillic), gbk, shift_jis, ..."
        )
    notify(f"{where} is not UTF-8, and is read as Windows-1252. If that is wrong, pass --encoding.")
    return "cp1252"


def number_lines(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Count lines from 1. Of an over-long line only the first piece is given, for the caller to refuse."""
    number, inside = 0, False
    for line in lines:
        if not inside:
            number += 1
            yield number, line
        inside = len(line) > MAX_ROW_CHARS and line[-1] != "\n"


def read_text(lines: Iterable[str], unit: str) -> Iterator[Entry]:
    """Yield a {"text": ...} row per file, paragraph or line, without the blank lines around it."""
    pending: list[str] = []
    first = num_chars = 0
    for number, line in number_lines(lines):
        blank = not line.strip("\ufeff\x1a").strip() and len(line) <= MAX_ROW_CHARS
        if pending or not blank:
            first = first if pending else number
            pending.append(line)
            num_chars += len(line)
        if pending and (unit == "line" or (blank and unit == "paragraph") or num_chars >= TEXT_ROW_CHARS):
            yield first, _join_text(pending)
            pending, num_chars = [], 0
    if pending:
        yield first, _join_text(pending)


def _join_text(lines: list[str]) -> dict[str, Any] | BadRow:
    if len(lines[-1]) > MAX_ROW_CHARS:
        return BadRow(ROW_TOO_LARGE)
    text = "".join(lines).lstrip("\ufeff").rstrip("\x1a").rstrip()
    return BadRow(NOT_DECODED) if is_undecoded(text) else {"text": text}
