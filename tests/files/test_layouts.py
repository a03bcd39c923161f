"""Every layout of the same conversation gives the same record."""

import copy
import json

import pyarrow as pa
import pytest
from files.file_kit import read_fields, write
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shardtune.errors import UserError
from shardtune.files.conversations import Conversation
from shardtune.files.faults import BadRow
from shardtune.files.layouts import to_record
from shardtune.options.files import FileOptions
from shardtune.options.parse import parse_options


def convert(fields, protected=True, columns=None):
    before = copy.deepcopy(fields)
    record = to_record(fields, columns or {}, protected)
    assert fields == before
    return record


def turn(role, content, **rest):
    return {"role": role, "content": content, **rest}


def share(role, value):
    return {"from": role, "value": value}


SYSTEM, USER, REPLY = turn("system", "S"), turn("user", "Q"), turn("assistant", "A")


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [USER, REPLY], "id": 7, "prompt": "Q", "tools": "[]", "images": []},
        {" Messages": [{"Role ": " USER", "CONTENT": "Q"}, turn("Assistant", "A", tool_calls=None, weight=1)]},
        {"messages": json.dumps([USER, REPLY])},
        {"messages": [turn("user", [{"type": "text", "text": "Q", "image_url": None}]), turn("assistant", ["A"])]},
        {"messages": [USER], "response": "A"},
        {"conversations": [share("human", "Q"), share("gpt", "A")], "system": "", "tools": ""},
        {"instruction": "Q", "input": "", "output": "A", "history": [], "text": "### Instruction: Q"},
        {"prompt": "Q", "completion": "A", "text": None},
        {"prompt": [USER], "completion": [REPLY]},
        {"prompt": "Q", "completion": [USER, REPLY]},
        {"prompt": "Q", "text": "Q\nA"},
        {"Question": "Q", "ANSWER ": "A"},
        {"input": "Q", "output": "A"},
    ],
)
def test_layouts_agree(fields):
    assert convert(fields) == Conversation([USER, REPLY], None)


def test_alpaca_with_input_system_and_history():
    fields = {"instruction": "Do", "input": "this", "output": "A", "system": "S", "history": [["Q", "A"]]}
    assert convert(fields).messages == [SYSTEM, USER, REPLY, turn("user", "Do\n\nthis"), REPLY]


def test_replies_inside_a_prompt_are_not_trained():
    record = convert({"prompt": [USER, REPLY, USER], "completion": [REPLY]})
    assert [message.get("weight") for message in record.messages] == [None, 0, None, None]


def test_plain_text_and_a_note_on_its_unused_label(capsys):
    assert convert({"txt": " a\n"}) == " a\n" and not capsys.readouterr().err
    assert convert({"Text": "a", "intent": "b"}) == "a"
    assert "completion=intent" in capsys.readouterr().err


def test_preformatted_text_is_left_whole():
    assert to_record({"prompt": "<u>Q<a>", "text": "<u>Q<a>A"}, {}, True, preformatted=True) == "<u>Q<a>A"


@pytest.mark.parametrize("spelling", ["0", "42", "1.50", "1e3", "-0.5", "false"])
def test_a_number_as_content_keeps_its_spelling(tmp_path, spelling):
    (fields,) = read_fields(write(tmp_path / "a.jsonl", f'{{"question": "Q", "answer": {spelling}}}'))
    assert convert(fields).messages[1]["content"] == spelling


def test_reasoning_and_weights():
    expected = [USER, turn("assistant", "A", reasoning_content="R")]
    parts = [{"type": "thinking", "thinking": "R"}, {"type": "text", "text": "A"}]
    for reply in (turn("assistant", "A", thinking="R"), turn("assistant", parts), expected[1]):
        assert convert({"messages": [USER, reply]}).messages == expected
    assert convert({"question": "Q", "reasoning": "R", "answer": "A"}).messages == expected
    for mark in ({"weight": 0}, {"weight": "0"}, {"loss": False}):
        assert convert({"messages": [USER | mark, REPLY | mark]}).messages == [USER, REPLY | {"weight": 0}]


def make_tool_chat(name, argument):
    schema = {"name": name, "parameters": {"type": "object", "properties": {argument: {"type": "string"}}}}
    call = {"type": "function", "function": {"name": name, "arguments": {argument: "é"}}}
    messages = [USER, turn("assistant", "", tool_calls=[call]), turn("tool", '{"ok": true}'), REPLY]
    return {"messages": messages, "tools": [{"type": "function", "function": schema}]}


def test_tool_calls_agree_across_layouts():
    chat = make_tool_chat("f", "x")
    schemas, call = [chat["tools"][0]["function"]], {"name": "f", "arguments": '{"x": "\\u00e9"}'}
    sharegpt = [share("human", "Q"), share("function_call", json.dumps(call)), share("observation", '{"ok": true}')]
    for fields in (
        chat,
        {"conversations": [*sharegpt, share("gpt", "A")], "tools": json.dumps(schemas)},
        {
            "messages": [USER, turn("assistant", None, function_call=call), turn("function", {"ok": True}), REPLY],
            "functions": schemas,
        },
    ):
        assert convert(fields) == Conversation(**chat)


def test_call_ids_are_kept_and_sharegpt_calls_join_their_reply():
    calls = [share("function_call", {"id": name, "name": name}) for name in "fg"]
    result = turn("tool", "1", tool_call_id="f", name="f")
    _, reply, last = convert({"messages": [USER, REPLY, *calls, result]}).messages
    assert reply["content"] == "A" and [call["id"] for call in reply["tool_calls"]] == ["f", "g"] and last == result


def test_nulls_from_a_merged_schema_change_nothing():
    rows = [make_tool_chat("f", "x"), make_tool_chat("g", "default"), {"messages": [USER, REPLY], "tools": None}]
    merged = pa.Table.from_pylist(rows).to_pylist()
    assert merged != rows and list(map(convert, merged)) == list(map(convert, rows))


def test_a_null_that_is_meant_is_kept():
    chat = make_tool_chat("f", "x")
    chat["messages"][1]["tool_calls"][0]["function"]["arguments"]["x"] = None
    chat["tools"][0]["function"]["parameters"]["properties"]["x"]["default"] = None
    assert convert(chat) == Conversation(**chat)


def test_columns_maps_names_and_leaves_other_sources_alone():
    columns = parse_options(FileOptions, ["--columns", "prompt=text,completion=die Antwort"]).columns
    assert convert({"text": "Q", "Die Antwort": "A", "answer": "no"}, columns=columns).messages == [USER, REPLY]
    assert convert({"messages": [USER, REPLY]}, columns=columns).messages == [USER, REPLY]
    assert convert({"prompt": "Q", "text": "A"}, columns={"text": "text"}) == "A"
    fields = {"problem": "Q", "solution": "A", "answer": "1"}
    assert convert(fields, columns={"completion": "solution"}).messages == [USER, REPLY]
    with pytest.raises(BadRow, match="Did you mean die Antwrot"):
        convert({"text": "Q", "die Antwrot": "A"}, protected=False, columns=columns)


@pytest.mark.parametrize(
    ("argv", "reason"),
    [
        (["--columns", "promt=a"], "Did you mean prompt"),
        (["--columns", "prompt="], "one column"),
        (["--encoding", "klingon"], "unknown"),
        (["--askpass", "--password_file", "a"], "Keep one"),
    ],
)
def test_bad_options(argv, reason):
    with pytest.raises(UserError, match=reason):
        parse_options(FileOptions, argv)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"secret": "secret"}, "no known layout"),
        ({"question": "secret"}, "no completion"),
        ({"question": "secret", "answer": ""}, "completion column is empty"),
        ({"question": "secret", "answer": " "}, "white space"),
        ({"question": "secret", "answer": ["secret"]}, "is a list"),
        ({"question": "secret", "answer": "a", "Answer": "b"}, "could be the completion"),
        ({"problem": "secret", "solution": "a", "answer": "b"}, "solution and answer"),
        ({"question": "secret", "choices": ["a"], "answer": 0}, "choices"),
        ({"prompt": "secret", "chosen": "a", "rejected": "b"}, "completion=chosen"),
        ({"prompt": "secret", "text": "other"}, "does not begin with the prompt"),
        ({"prompt": "secret", "text": "secret "}, "only the prompt"),
        ({"prompt": "a", "completion": "b", "history": ["secret"]}, "history"),
        ({"prompt": "a", "completion": "b", "tools": "secret"}, "tools must be JSON"),
        ({"prompt": "a", "completion": "b", "images": ["secret"]}, "image"),
        ({"messages": [turn("user", [{"type": "image_url", "image_url": "secret"}]), REPLY]}, "image"),
        ({"messages": [turn("user", [{"type": "input_audio"}]), REPLY]}, "audio"),
        ({"messages": [turn("user", [{"type": "secret"}]), REPLY]}, "not text"),
        ({"messages": [USER, turn("secret", "a")]}, "message 2: its role is unknown"),
        ({"messages": [USER, turn("assistant", None)]}, "null"),
        ({"messages": [USER, REPLY | {"weight": -0.5}]}, "weight"),
        ({"messages": [USER, REPLY | {"tool_calls": [{"name": "f", "arguments": "{secret"}]}]}, "arguments"),
        ({"messages": [USER | {"value": "secret"}, REPLY]}, "mean the same"),
        ({"messages": [USER]}, "no assistant"),
        ({"messages": [SYSTEM, USER, REPLY], "system": "secret"}, "different system"),
    ],
)
def test_a_bad_row_names_its_cause_and_quotes_nothing(fields, reason):
    with pytest.raises(BadRow, match=reason) as raised:
        convert(fields)
    assert "secret" not in str(raised.value)


def test_unknown_spellings_are_shown_for_unprotected_files():
    for fields in ({"frage": "a"}, {"messages": [turn("frage", "a")]}):
        with pytest.raises(BadRow, match="'frage'"):
            convert(fields, protected=False)


KEYS = st.sampled_from("role content type text function name arguments parameters tool_calls weight thinking".split())  # noqa: SIM905
scalars = st.sampled_from([None, 0, 1.5, True, "", "a", "user", "assistant", "tool", "function_call", "text", "[]"])
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2), max_leaves=5
)
message = st.builds(dict.__or__, st.sampled_from([USER, REPLY]), st.dictionaries(KEYS, values, max_size=2))
COLUMNS = st.sampled_from(["messages", "prompt", "completion", "text", "input", "system", "history", "tools"])


@settings(derandomize=True, database=None, max_examples=300, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    base=st.sampled_from([{}, {"prompt": "Q", "completion": "A"}]),
    rest=st.dictionaries(COLUMNS, values | st.lists(message, max_size=3), max_size=2),
)
def test_any_row_gives_a_record_with_its_texts_or_a_bad_row(base, rest):
    row = base | rest
    try:
        record = convert(row)
    except BadRow as error:
        assert str(error).endswith((".", "?"))
        assert not base or any(value or key in base or value == 0 for key, value in rest.items())
    else:
        if isinstance(record, Conversation):
            assert all(isinstance(message["content"], str) for message in record.messages)
            assert convert(record._asdict()) == record
        if base and rest.keys() <= {"system", "history", "tools", "text"}:
            assert record.messages[-2:] == [USER, REPLY]


@settings(derandomize=True, database=None, max_examples=100, deadline=None, suppress_health_check=list(HealthCheck))
@given(texts=st.lists(st.text(min_size=1).filter(str.strip), min_size=3, max_size=3), other=values)
def test_a_sound_row_is_read_as_it_is_whatever_stands_beside_it(texts, other):
    messages = [
        {"role": role, "content": text} for role, text in zip(("system", "user", "assistant"), texts, strict=True)
    ]
    for row in ({"messages": messages}, dict(zip(("system", "prompt", "completion"), texts, strict=True))):
        assert convert(row | {"metadata": other}) == Conversation(messages)
