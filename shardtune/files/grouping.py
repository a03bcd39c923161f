"""Gather a table that has a row for each message into chats, under --group_by."""

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from shardtune.errors import UserError, suggest
from shardtune.files import spellings
from shardtune.files.faults import BadRow, notify
from shardtune.files.spellings import KEYS, MARKS, PART_OF_COLUMN, WHOLE_FILE, name_role, normalise_name, spell_key
from shardtune.files.times import DATE_ORDERS, find_date_orders, list_orders
from shardtune.files.values import find_columns, find_key
from shardtune.options.conditions import EXCLUDED
from shardtune.options.files import FileOptions

_Row = tuple[str, dict[str, Any], str | None]  # where it is, its fields, and why it is bad
_CHAT_COLUMNS = {f"{noun}{suffix}" for noun in spellings.CHAT_NOUNS for suffix in ("", "id", "_id", "_no", "_number")}
_OF_THE_CHAT = ("system", "tools", "template_kwargs")
_PLACE_IN_FILE = re.compile(r", (line|row) \d+(, item \d+)?$")


def refuse_lone_message(fields: Mapping[str, Any], is_mapped: bool) -> None:
    """Keep a row that is one message from being trained as plain text, whoever wrote it."""
    names = {spell_key(key): value for key, value in fields.items()}
    chat = next((name for name in names if name in _CHAT_COLUMNS), None)
    for name, value in names.items():
        is_speaker = name.partition("_")[0] in spellings.SPEAKER_COLUMNS or name.endswith("_role")
        is_known = isinstance(value, str) and len(value) < 20 and normalise_name(value) in spellings.SPEAKERS
        num_signs = sum((is_speaker, is_known, chat is not None))
        if is_mapped or name == "role" or num_signs > 1:
            chat_option = shlex.quote(chat or "COLUMN")
            raise BadRow(
                f"the row is a single message. Gather such rows into chats with --group_by {chat_option}, which "
                f"names each one's chat, or with --group_by {WHOLE_FILE} if they are all one chat. "
                "To train on everyone's words as plain text, pass --columns text=COLUMN."
            )


def group_messages(rows: Iterable[_Row], options: FileOptions, protected: bool) -> Iterator[_Row]:
    """Yield chats in the order in which they begin. A chat's rows may lie anywhere, so all rows are held."""
    wanted = {f"chat {number}": column for number, column in enumerate(options.group_by)}
    chats: dict[tuple[str, ...], list[tuple[str, dict[str, Any]]]] = {}
    beginnings: dict[tuple[str, ...], str] = {}
    thinned = set()  # by --where
    for where, fields, error in rows:
        try:
            if WHOLE_FILE in options.group_by and _has_speaker(fields, options.columns):
                fields = {WHOLE_FILE: _PLACE_IN_FILE.sub("", where)} | fields  # each sheet, or file of a zip, is a chat
            fields, found = find_columns(fields, wanted)
        except BadRow as fault:
            error, found = str(fault), {}
        if error in (None, EXCLUDED) and len(found) == len(wanted):
            identity = tuple("" if fields[key] is None else str(fields[key]).strip() for key in found.values())
            if all(identity):
                own = {key: value for key, value in fields.items() if key not in found.values()}
                beginnings.setdefault(identity, where)
                if error is None:
                    chats.setdefault(identity, []).append((where, own))
                else:
                    thinned.add(identity)
                continue
            error = error or "its column of --group_by is empty, so it belongs to no chat. Fill it in."
        elif error is None and (beginnings or _find_part(fields, "role", options.columns) is not None):
            missing = next(column for name, column in wanted.items() if name not in found)
            hint = "" if protected else suggest(missing, fields)
            hint = hint or f" Name another, or {WHOLE_FILE} if the rows are all one chat."
            error = f"the row has no column {missing}, which --group_by names.{hint}"
        yield where, fields, error  # if not bad, a row of another layout, so that sources can be mixed
    times = (time for chat in chats.values() for _, fields in chat for time in _list_times(fields, options.order_by))
    date_orders = find_date_orders(times) or DATE_ORDERS  # where the file's chats disagree, each decides for itself
    for identity, beginning in beginnings.items():
        where, messages = f"{beginning} (its chat)", chats.get(identity, [])
        if identity in thinned and is_one_sided([fields for _, fields in messages], options.columns, options.roles):
            yield where, {}, EXCLUDED
            continue
        try:
            in_order = _sort(messages, options.order_by, date_orders, protected)
            yield where, build_chat(in_order, options.columns, options.roles), None
        except BadRow as fault:
            yield where, {}, str(fault)


def is_one_sided(messages: list[Any], columns: Mapping[str, Any], roles: Mapping[str, str]) -> bool:
    """Return whether a chat surely has no question or no reply."""
    rows = [find_columns(message, columns)[0] if isinstance(message, dict) else {} for message in messages]
    sides = {name_role(row.get(_find_part(row, "role", columns) or ""), roles) for row in rows}
    return None not in sides and not sides >= {"user", "assistant"}


def _has_speaker(fields: dict[str, Any], columns: Mapping[str, Any]) -> bool:
    return _find_part(find_columns(fields, columns)[0], "role", columns) is not None


def _find_part(fields: dict[str, Any], part: str, columns: Mapping[str, Any]) -> str | None:
    """Return the key that holds a part of a message, such as its role: by --columns, or else by its usual names."""
    if part in columns:
        return find_key(fields, columns[part])
    by_name = {spell_key(key): key for key in fields}
    return next((by_name[name] for names in KEYS[part] for name in names if name in by_name), None)


def _list_times(fields: dict[str, Any], order_by: str | None) -> list[Any]:
    names = [order_by] if order_by else spellings.ORDER_COLUMNS
    return [value for key, value in fields.items() if key in names or spell_key(key) in names]


def _sort(
    rows: list[tuple[str, dict[str, Any]]], order_by: str | None, date_orders: tuple[str, ...], protected: bool
) -> list[dict[str, Any]]:
    messages = [fields for _, fields in rows]
    if order_by is None:
        _require_order(messages, date_orders, rows[0][0], protected)
        return messages
    opened = [find_columns(dict(fields), {"order": order_by}) for fields in messages]
    values = [fields.pop(found["order"]) if found else None for fields, found in opened]
    if len(orders := list_orders(values, date_orders)) != 1:
        fault = "a date whose day and month are unclear" if orders else "no number or time"
        raise BadRow(
            f"a message has {fault} in the column {order_by}. "
            "Write it as 2025-01-31 14:05, give --order_by another, or drop it to keep the file's order."
        )
    return [opened[index][0] for index in orders.pop()]


def _require_order(messages: list[dict[str, Any]], date_orders: tuple[str, ...], where: str, protected: bool) -> None:
    """Refuse an order that a column of times contradicts."""
    for key in messages[0]:
        if spell_key(key) not in spellings.ORDER_COLUMNS:
            continue
        values = [fields[key] for fields in messages if fields.get(key) not in (None, "")]
        orders = list_orders(values, date_orders) if len(values) > 1 else set()
        if orders and tuple(range(len(values))) not in orders:
            name = spell_key(key) if protected else key
            raise UserError(
                f"{where}: the messages of this chat are not in the order of their {name}. Sort them with "
                f"--order_by {shlex.quote(name)}, or keep the file's order with --ignore_columns {shlex.quote(name)}."
            )


def build_chat(rows: list[dict[str, Any]], columns: Mapping[str, Any], roles: Mapping[str, str]) -> dict[str, Any]:
    """Return one chat as a row. Consecutive texts of one side are joined, as most templates need roles to alternate."""
    mapped = {normalise_name(column): part for part, column in columns.items()}
    chat: dict[str, Any] = {}
    messages: list[dict[str, Any]] = []
    last = None  # the role and marks of the last message, if more text may join it
    for fields in rows:
        row, _ = find_columns(fields, columns)
        message = {key: value for key, value in row.items() if value not in (None, "")}
        parts = {key: mapped.get(normalise_name(key)) or PART_OF_COLUMN.get(spell_key(key)) for key in message}
        for key, part in parts.items():
            if part in _OF_THE_CHAT and chat.setdefault(key, message[key]) != message.pop(key):
                raise BadRow(f"the messages of one chat differ in their {part}. Give it once, or the same in all.")
        speaker, text = (_find_part(row, part, columns) or "" for part in ("role", "content"))
        role = name_role(message.get(speaker), roles)
        has_more = any(_find_part(message, part, columns) is not None for part in ("reasoning", "tool_calls", "detail"))
        is_bare = not has_more and "reasoning" not in parts.values()
        if role == "skip" or (text and is_bare and role != "tool" and not str(message.get(text, "")).strip()):
            notify("messages without text, or whose role --roles says to skip, are left out of their chats.")
            continue
        marks = {key: message[key] for key in message if spell_key(key) in (*MARKS, "label") or parts[key] == "weight"}
        can_join = is_bare and role in ("user", "assistant") and isinstance(message.get(text), str)
        if can_join and last == (role, text, marks):
            messages[-1] = message | messages[-1] | {text: f"{messages[-1][text]}\n\n{message[text]}"}
        else:
            messages.append(message)
        last = (role, text, marks) if can_join else None
    if not messages:
        raise BadRow("none of the chat's messages has any text. Check that column, or remove the chat.")
    return chat | {"messages": messages}
