"""What the model is shown of a prompt, and what the rewards are told: it in TRL's form, the columns and the answer."""

import contextlib
import re
from typing import Any, NamedTuple

from shardtune.data.template import USER, TemplateFailure, drop_end
from shardtune.data.turns import TurnCutter
from shardtune.files.conversations import Conversation, Exchange
from shardtune.files.faults import BadRow
from shardtune.files.image_rows import MARK
from shardtune.files.prompt_rows import drop_last_reply, find_answer, find_own_prompt
from shardtune.files.spellings import DEFAULT_SYSTEM

PICTURE_MARK = re.compile(f"{MARK}[^{MARK}]*{MARK}")


class RewardRow(NamedTuple):
    """What the rewards are told of a row."""

    where: str  # "train.jsonl, line 7"
    protected: bool
    prompt: Any  # a text if the row gives it as one, and else a list of messages
    columns: dict[str, Any]  # the others, as in the file
    answer: str | None  # as the model should write it

    def __repr__(self) -> str:
        return f"RewardRow({self.where!r})"  # the rest may be protected


def render_prompt(chat: Conversation, cutter: TurnCutter, is_new: bool = True) -> str:
    """Return the text that a reply continues. Raises BadRow, also if the template omits any of a new reply's prompt."""
    try:
        messages, tools = cutter.prepare(chat.messages, chat.tools)
        if is_new:
            cutter.render_whole(messages, tools, 0)
        return cutter.template.render(messages, tools, prompt=True)
    except TemplateFailure as error:
        reason = f" ({error})" if str(error) in cutter.template.source else ""  # else it may quote the row
        raise BadRow(f"the chat template fails on this row{reason}. Fix it, or change --sample_format.") from None


def make_reward_row(
    where: str, protected: bool, fields: dict[str, Any], columns: dict[str, Any], chat: Conversation, cutter: TurnCutter
) -> RewardRow:
    """`chat` is what `to_chat` made of these `fields` and --columns. Raises BadRow."""
    prompt = find_own_prompt(fields, columns)
    if not isinstance(prompt, list):
        messages = [
            {key: value for key, value in message.items() if key not in ("weight", "pieces")}
            | {"content": PICTURE_MARK.sub("", message["content"])}
            for message in drop_last_reply(chat).messages
        ]
        prompt = messages[-1]["content"] if isinstance(chat, Exchange) else messages
    answer, text = find_answer(fields, columns, chat), None
    if answer and answer.get("tool_calls"):
        with contextlib.suppress(TemplateFailure, BadRow):
            (answer,), tools = cutter.prepare([answer], chat.tools)
            text = cutter.cut_reply([USER], answer, tools)[1]
            text = text if answer["tool_calls"][0]["function"]["name"] in text else None
    elif answer:
        text = answer["content"]
    others = {key: value for key, value in fields.items() if key not in ("prompt", "completion", DEFAULT_SYSTEM)}
    return RewardRow(where, protected, prompt, others, text and drop_end(text, cutter.template.stops))
