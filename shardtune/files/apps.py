"""Read chats as apps export them: messengers by a table of their spellings, and assistants by the branch on show.

tests/files/test_apps.py has a sample of each.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from shardtune.files.faults import BadRow, notify
from shardtune.files.grouping import build_chat, is_one_sided
from shardtune.files.spellings import MARKS, PART_OF_COLUMN, normalise_name, spell_key
from shardtune.files.text import NOT_DECODED, Entry, is_undecoded
from shardtune.files.times import list_orders
from shardtune.files.values import to_list, to_text

_SLACK_MARKUP = re.compile(r"<([@#!]|(?=\w+:))([^<>|]*)(?:\|([^<>]*))?>")
_WHATSAPP_LINE = re.compile(  # "[30.01.25, 09:15:00] Ben: Hi" from an iPhone, "1/30/25, 9:15 AM - Ben: Hi" from Android
    r"\u200e?\[?\d{1,4}[./-]\d\d?[./-]\d{1,4},?\s[^\d\n]{0,4}\d\d?[:.]\d\d[^\]\n-]{0,12}(\]|\s[-–])\s"
    r'((?P<sender>[^:"\n]{1,100}):\s)?'
)
_WHATSAPP_NOTICE = re.compile(
    r"\u200e.*|<\w+( \w+)+>$|\S+ \(file attached\)|(This message was deleted|You deleted this message)$", re.DOTALL
)
_WHATSAPP_ENDING = re.compile(r" (\u200e?<This message was edited>|\u200e(<[^<>]+>|\w+ omitted))$")
_HAS_FILE = "a message has an image or a file, on which the replies depend, and only text is trained. Remove the chat."
_HAS_TOOL = "the assistant used one of the app's own tools, which have no form in a chat template. Remove the chat."


def _read_plain(text: Any) -> str:
    return to_text(text, "a message's text")


def _read_telegram(text: Any) -> str:
    """A text with links or styles is a list of strings and of objects that have one."""
    return "".join(_read_plain(part.get("text") if isinstance(part, dict) else part) for part in to_list(text))


def _read_slack(text: Any) -> str:
    """<https://a.org|this> is shown as `this`, and <!here> as @here."""

    def show(found: re.Match[str]) -> str:
        sign, shown = found[1].replace("!", "@"), found[3] or found[2]
        return sign + shown.removeprefix(sign)

    return _SLACK_MARKUP.sub(show, _read_plain(text)).replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&")


def _read_meta(text: Any) -> str:
    """Meta writes each byte of UTF-8 as a character of its own."""
    try:
        return _read_plain(text).encode("latin-1").decode()
    except UnicodeError:  # another program has repaired it
        return _read_plain(text)


class Messenger(NamedTuple):
    name: str
    signature: set[str]  # the keys by which one of its messages is recognised
    speaker: tuple[str, ...]  # paths to the speaker's id and then to names. --roles may use any
    text: str
    read: Callable[[Any], str] = _read_plain
    time: str | None = None  # if the file's order may be another
    thread: str | None = None
    kind: str = "type"
    spoken: tuple[str, ...] = ()  # the kinds that are someone's words, beside none. Others are notices, as of a join
    files: tuple[str, ...] = ()
    row_key: str | None = None  # if a file may have a row for each message: a further key that shows it to be the app's


MESSENGERS = (
    Messenger("Telegram", {"id", "type", "date", "from", "text"}, ("from_id", "from"), "text", _read_telegram,
              spoken=("message",), files=("photo", "file"), row_key="from_id"),
    Messenger("Slack", {"type", "ts", "text"},
              ("user", "user_profile.real_name", "user_profile.display_name", "user_profile.name", "username",
               "bot_profile.name", "bot_id"),
              "text", _read_slack, time="ts", thread="thread_ts", kind="subtype",
              spoken=("bot_message", "thread_broadcast", "file_share", "me_message"), files=("files",), row_key="ts"),
    Messenger("Discord", {"id", "timestamp", "author", "content", "mentions"},
              ("author.id", "author.name", "author.username", "author.nickname", "author.global_name"), "content",
              time="timestamp", spoken=("default", "reply", "0", "19", "20"), files=("attachments", "stickers"),
              row_key="type"),
    Messenger("Discord", {"AuthorID", "Author", "Date", "Content"}, ("AuthorID", "Author"), "Content", time="Date",
              files=("Attachments",), row_key="AuthorID"),
    Messenger("Messenger or Instagram", {"sender_name", "timestamp_ms"}, ("sender_name",), "content", _read_meta,
              time="timestamp_ms", spoken=("generic", "share"), files=("photos", "videos", "audio_files", "files")),
    Messenger("Google Chat", {"creator", "created_date"}, ("creator.email", "creator.name"), "text",
              files=("attached_files",)),
    Messenger("WhatsApp", {"whatsapp_sender"}, ("whatsapp_sender",), "text"),
)  # fmt: skip


def find_messenger(message: Any) -> Messenger | None:
    if not isinstance(message, dict) or "role" in message:
        return None
    apps = (app for app in MESSENGERS if app.signature <= message.keys())
    return next((app for app in apps if _list_names(message, app)), None)


def find_lister(row: Any) -> Messenger | None:
    """Return the app, if this row is one of its messages."""
    app = find_messenger(row)
    return app if app and app.row_key in row else None


def read_export(fields: dict[str, Any], roles: Mapping[str, str]) -> dict[str, Any] | None:
    """Return a row with plain `messages` if this is an app's chat. They are empty if it has no exchange in it."""
    listed = fields.get("messages")
    if isinstance(listed, list) and (app := next(filter(None, map(find_messenger, listed)), None)):
        name, messages = app.name, _read_messenger(_require_objects(listed), app, roles)
    elif "current_node" in fields and isinstance(nodes := fields.get("mapping"), dict):
        branch = _follow_branch(nodes, fields["current_node"], "parent")
        name, messages = "ChatGPT", [_read_chatgpt(node["message"]) for node in branch if node.get("message")]
    elif "chat_messages" in fields and "uuid" in fields:
        name, messages = "Claude", [_read_claude(message) for message in _list_claude(fields)]
    elif "chat" in fields and isinstance(nodes := _get(fields, "chat.history.messages"), dict):
        branch = _follow_branch(nodes, _get(fields, "chat.history.currentId"), "parentId")
        name, messages = "Open WebUI", [_read_open_webui(message) for message in branch]
    else:
        return None
    notify(f"chats exported from {name} are read as their speakers and texts. The app's other keys are left out.")
    messages = [message for message in messages if message and (message["content"] or "reasoning" in message)]
    if is_one_sided(messages, {}, roles):
        notify("exported chats in which only one side speaks are dropped, as rows of weight 0.")
        return {"messages": []}
    added = {key: value for key, value in fields.items() if spell_key(key) in MARKS or _is_system(key)}
    return added | build_chat(messages, {}, roles)


def gather_chats(entries: Iterator[Entry]) -> Iterator[Entry]:
    """A file that lists a messenger's messages is one chat, and each thread in it another. Other files pass."""
    first = list(itertools.islice(entries, 1))
    if not first or (app := find_lister(first[0][1])) is None:
        yield from itertools.chain(first, entries)
        return
    chats: dict[str, tuple[int, list[Any]]] = {}
    for number, message in itertools.chain(first, entries):
        if isinstance(message, BadRow):
            yield number, message
        else:
            chats.setdefault(str(message.get(app.thread or "") or ""), (number, []))[1].append(message)
    for number, messages in chats.values():
        yield number, {"messages": messages}


def is_whatsapp(first_line: str) -> bool:
    return _WHATSAPP_LINE.match(first_line) is not None


def read_whatsapp(lines: Iterable[str]) -> Iterator[Entry]:
    """Yield the file's one chat. A line that begins with no time continues the message before it."""
    said: list[tuple[str | None, list[str]]] = [(None, [])]
    for number, line in enumerate(lines, 1):
        if is_undecoded(line):
            yield number, BadRow(NOT_DECODED)
        elif start := _WHATSAPP_LINE.match(line):
            said.append((start["sender"], [line[start.end() :]]))
        else:
            said[-1][1].append(line)
    messages = []
    for sender, pieces in said[1:]:
        text = _WHATSAPP_ENDING.sub("", "".join(pieces).rstrip())
        if notice := _WHATSAPP_NOTICE.match(text):
            text = text[notice.end() :].lstrip()  # a file's caption follows it
        messages.append({"whatsapp_sender": sender, "text": text, "type": None if sender and text else "notice"})
    yield 1, {"messages": messages}


def _is_system(key: str) -> bool:
    return PART_OF_COLUMN.get(spell_key(key)) == "system"


def _get(value: Any, path: str) -> Any:
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _require_objects(items: Any) -> list[dict[str, Any]]:
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise BadRow("the chat's messages are not all objects, as the app writes them. Export it again.")
    return items


def _list_names(message: dict[str, Any], app: Messenger) -> list[str]:
    names = (_get(message, path) for path in app.speaker)
    return [app.read(name) for name in names if isinstance(name, str | int) and name != ""]


def _read_messenger(listed: list[dict[str, Any]], app: Messenger, roles: Mapping[str, str]) -> list[Any]:
    kinds = ("none", "", *app.spoken)
    spoken = [message for message in listed if normalise_name(message.get(app.kind)) in kinds and message.get(app.text)]
    if len(spoken) < len(listed):
        notify("an app's notices, such as who joined, and messages without text are left out of their chats.")
    if any(message.get(key) for message in spoken for key in app.files):
        notify("the images and files of exported messages are left out. The text beside them is kept.")
    if app.time and len(orders := list_orders([message.get(app.time) for message in spoken])) == 1:
        spoken = [spoken[index] for index in orders.pop()]
    speakers = [_list_names(message, app) or [""] for message in spoken]
    known = {*map(normalise_name, roles)}
    in_roles = {names[0]: name for names in speakers for name in reversed(names) if normalise_name(name) in known}
    messages = []
    for message, (identity, *names) in zip(spoken, speakers, strict=True):
        role = in_roles.get(identity, names[0] if names else identity)
        marks = {key: value for key, value in message.items() if spell_key(key) in MARKS}
        messages.append(marks | {"role": role, "content": app.read(message[app.text])})
    return messages


def _follow_branch(nodes: dict[str, Any], leaf: Any, parent_key: str) -> list[dict[str, Any]]:
    """Return the nodes from the root to the leaf. Edits and regenerated replies lie on other branches."""
    _require_objects(list(nodes.values()))
    branch: dict[str, dict[str, Any]] = {}
    while str(leaf) in nodes and str(leaf) not in branch:
        branch[str(leaf)] = node = nodes[str(leaf)]
        leaf = node.get(parent_key)
    if str(leaf) in branch or (not branch and len(nodes) > 1):
        raise BadRow("the chat's last message is missing, or its messages form a loop. Export it again.")
    if len(branch) < len(nodes):
        notify("of a chat with edited or regenerated messages, only the branch that the app shows is read.")
    return list(reversed(branch.values()))


def _read_chatgpt(message: Any) -> dict[str, Any] | None:
    role, kind = _get(message, "author.role"), _get(message, "content.content_type")
    if kind == "user_editable_context":  # the custom instructions
        texts = (_get(message, f"content.{key}") for key in ("user_profile", "user_instructions"))
        return {"role": "system", "content": "\n\n".join(map(_read_plain, filter(None, texts)))}
    if role == "tool" or _get(message, "recipient") not in (None, "all"):
        raise BadRow(_HAS_TOOL)
    if kind in ("thoughts", "reasoning_recap", "model_editable_context"):
        notify("ChatGPT's memories and its summaries of its reasoning are left out.")
        return None
    if _get(message, "metadata.is_visually_hidden_from_conversation") and role != "system":
        notify("messages that ChatGPT hides are left out.")
        return None
    parts = to_list(_get(message, "content.parts") or _get(message, "content.text") or [])
    if _get(message, "metadata.attachments") or not all(isinstance(part, str) for part in parts):
        raise BadRow(_HAS_FILE)
    return {"role": role, "content": "\n".join(parts)}


def _list_claude(fields: dict[str, Any]) -> list[dict[str, Any]]:
    messages = _require_objects(fields["chat_messages"])
    if not messages or not messages[-1].get("parent_message_uuid"):
        return messages
    nodes, leaf = {str(message.get("uuid")): message for message in messages}, messages[-1].get("uuid")
    return _follow_branch(nodes, fields.get("current_leaf_message_uuid") or leaf, "parent_message_uuid")


def _read_claude(message: dict[str, Any]) -> dict[str, Any]:
    """Its `text` repeats its blocks. A pasted or attached document comes with its text, and is among `files` too."""
    blocks = _require_objects(message.get("content") or [{"type": "text", "text": message.get("text")}])
    if any(block.get("type") in ("tool_use", "tool_result") for block in blocks):
        raise BadRow(_HAS_TOOL)
    attached = _require_objects(message.get("attachments") or [])
    names = [attachment.get("file_name") for attachment in attached if attachment.get("extracted_content")]
    if any(_get(file, "file_name") not in names for file in attached + to_list(message.get("files") or [])):
        raise BadRow(_HAS_FILE)
    texts = [attachment.get("extracted_content") for attachment in attached] + [block.get("text") for block in blocks]
    turn = {"role": message.get("sender"), "content": "\n\n".join(map(_read_plain, filter(None, texts)))}
    thoughts = [_read_plain(block["thinking"]) for block in blocks if block.get("thinking")]
    return turn | {"reasoning": "\n\n".join(thoughts)} if thoughts else turn


def _read_open_webui(message: dict[str, Any]) -> dict[str, Any]:
    if message.get("files"):
        raise BadRow(_HAS_FILE)
    return {"role": message.get("role"), "content": message.get("content")}
