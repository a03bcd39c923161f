"""Every chat template that the trl wheel ships. Expectations come from `apply_chat_template` alone."""

import functools
import importlib.util
import json
import re
from pathlib import Path

import pytest
from data.data_kit import Labeller, assistant, call, chat, make_tokenizer, split_turns, tool, user

from shardtune.errors import UserError

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
MARKER = re.compile(r"<[|｜][\w▁/|\"]+[|｜]?>|<\w+\|>|</?\w+>|\[/?[A-Z_]{4,}\]")
TOOLS = [tool("find_weather", "city")]


@functools.lru_cache(maxsize=1)
def load_template(name):
    source = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    markers = sorted(set(MARKER.findall(source)))
    plain = [marker for marker in markers if re.fullmatch(r"</?(think|tool_call|tool_response)>", marker)]
    return make_tokenizer(source, [marker for marker in markers if marker not in plain], plain)


def render(tokenizer, messages, tools=None, prompt=False, **kwargs):
    """Render as a user of this template would: with content parts or JSON arguments if it needs them."""

    def attempt(messages):
        try:
            return tokenizer.apply_chat_template(
                messages, tools, add_generation_prompt=prompt, tokenize=False, **kwargs
            )
        except Exception:
            return ""

    def stringify(item):
        return item | {"function": item["function"] | {"arguments": json.dumps(item["function"]["arguments"])}}

    messages = [m | ({"thinking": m["reasoning_content"]} if "reasoning_content" in m else {}) for m in messages]
    strings = [
        m | ({"tool_calls": [stringify(c) for c in m["tool_calls"]]} if "tool_calls" in m else {}) for m in messages
    ]
    parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    return next((text for text in map(attempt, (messages, strings, parts)) if "QUESTION" in text), "")


def texts_of(message):
    values = [value for item in message.get("tool_calls", []) for value in item["function"]["arguments"].values()]
    return [text for text in (message.get("reasoning_content"), message["content"], *values) if text]


def check_labels(label, messages, tools=None, **kwargs):
    """Each reply is one run of labels, in the served context, holding its text and ending as the template ends it."""
    tokenizer = label.tokenizer
    turns = split_turns(label(messages, **({"tools": tools} if tools else {})))
    indices = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    assert len(turns) == len(indices)
    for index, (context, labels) in zip(indices, turns, strict=True):
        served, reply = render(tokenizer, messages[:index], tools, True, **kwargs), label.decode(labels)
        assert context == tokenizer.encode(served, add_special_tokens=False)
        own = texts_of(messages[index])
        others = [text for message in messages for text in texts_of(message) if text not in own]
        assert [reply.count(text) for text in own] == [1] * len(own)
        assert not any(text in reply for text in others)
        turn = (served + reply).rpartition(texts_of(messages[index - 1])[-1])[2]
        assert turn.count("<think>") <= turn.count("</think>") <= 1

        ending = reply.rpartition(own[-1])[2]
        as_last = render(tokenizer, messages[: index + 1], tools, **kwargs)
        as_history = render(tokenizer, [*messages[: index + 1], *(messages[index + 1 :] or [user("MORE")])[:1]], tools)
        assert any(text.rpartition(own[-1])[2].startswith(ending) for text in (as_last, as_history))
        assert labels[-1] in label.format.stop_token_ids
        assert not set(labels[:-1]) & set(label.format.stop_token_ids)
        if "tool_calls" not in messages[index]:
            assert not MARKER.sub("", ending).strip()  # no role name: the next turn has not begun


def is_supported(tokenizer, messages, tools=None, **kwargs):
    """Whether each message is shown when it is the newest, and the tools when the first reply is asked for."""
    shown = all(
        text in render(tokenizer, messages[: index + 1], tools, message["role"] != "assistant", **kwargs)
        for index, message in enumerate(messages)
        for text in texts_of(message)
        if message["role"] != "system"
    )
    opening = render(tokenizer, messages[: 1 + (messages[0]["role"] == "system")], tools, True, **kwargs)
    return shown and messages[0]["content"] in opening and (not tools or "find_weather" in opening)


def check_labels_or_refusal(label, messages, tools=None, **kwargs):
    if is_supported(label.tokenizer, messages, tools, **kwargs):
        check_labels(label, messages, tools, **kwargs)
    else:
        with pytest.raises(UserError, match=r"the chat template (ignores|refuses|leaves out|fails)"):
            label(messages, tools=tools)


def test_the_wheel_has_its_templates():
    assert len(NAMES) > 90


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "glm4moe", "llama3_1", "gemma4", "mistral_large_4"])
def test_known_tool_users_are_checked_and_not_excused(name):
    assert is_supported(load_template(name), make_tool_chat(), TOOLS)


@pytest.fixture(params=NAMES, scope="module")
def tokenizer(request):
    return load_template(request.param)


def test_plain_chat(tokenizer):
    label = Labeller(tokenizer, max_length=8192)
    messages = chat("QUESTION one", "ANSWER one", "QUESTION two", "ANSWER two", "QUESTION three", "ANSWER three")
    check_labels(label, messages)
    check_labels_or_refusal(label, [{"role": "system", "content": "RULES"}, *messages[:4]])

    rendered = Labeller(tokenizer, max_length=8192, preformatted=True)
    replies = rendered.replies(rendered(text=render(tokenizer, messages)))
    assert [re.findall(r"[A-Z]{6,8} [a-z]+", reply) for reply in replies] == [[m["content"]] for m in messages[1::2]]


def test_reasoning(tokenizer):
    kwargs = {"enable_thinking": True} if "enable_thinking" in tokenizer.chat_template else {}
    label = Labeller(tokenizer, max_length=8192, template_kwargs=kwargs)
    messages = chat("QUESTION one", "ANSWER one", "QUESTION two", "ANSWER two")
    messages[1]["reasoning_content"], messages[3]["reasoning_content"] = "THOUGHT one", "THOUGHT two"
    if render(tokenizer, messages[:1], prompt=True, **kwargs).rstrip().endswith("<think>"):
        check_labels(label, messages, **kwargs)  # the model must reason, even if the template never shows it again
    else:
        check_labels_or_refusal(label, messages, **kwargs)

    first, second = label.replies(label(chat("QUESTION", "<think>THOUGHT</think>ANSWER", "QUESTION", "LATER")))
    assert re.fullmatch(r"(?s).*THOUGHT.*ANSWER.*", first) and first.count("</think>") == 1 and "THOUGHT" not in second


def make_tool_chat():
    return [
        user("QUESTION one"),
        assistant("", tool_calls=[call("find_weather", {"city": "CITY"})]),
        {"role": "tool", "name": "find_weather", "tool_call_id": "call00000", "content": "RESULT"},
        assistant("ANSWER one"),
        *chat("QUESTION two", "ANSWER two"),
    ]


def test_tool_calls(tokenizer):
    label, messages = Labeller(tokenizer, max_length=8192), make_tool_chat()
    check_labels_or_refusal(label, messages, TOOLS)

    if is_supported(tokenizer, messages, TOOLS):  # as ShareGPT has them: calls without ids, results without names
        del messages[1]["tool_calls"][0]["id"], messages[2]["name"], messages[2]["tool_call_id"]
        replies = label.replies(label(messages, tools=TOOLS))
        assert [re.findall("CITY|RESULT|ANSWER", reply) for reply in replies] == [["CITY"], ["ANSWER"], ["ANSWER"]]


def test_a_user_cannot_spell_a_special_token(tokenizer):
    special = {index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    label = Labeller(tokenizer, max_length=16384)

    def list_special(question):
        samples = label(chat(question, "ANSWER", question, "ANSWER"))
        return [token for sample in samples for token in sample.input_ids.tolist() if token in special]

    assert list_special("QUESTION " + "".join(special.values()) + " again") == list_special("QUESTION")
