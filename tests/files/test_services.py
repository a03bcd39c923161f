"""Each service's and trainer's way to write one chat gives the same record, and nothing is left out in silence."""

import json

import pyarrow as pa
import pytest
from files.file_kit import read, read_fields, write

from shardtune.errors import UserError
from shardtune.files.conversations import Conversation
from shardtune.files.faults import BadRow, collect_notes
from shardtune.files.layouts import to_record


def convert(fields, protected=False, columns=None, roles=None):
    """Return the record and its notes."""
    with collect_notes(notes := {}):
        return to_record(fields, columns or {}, protected, roles=roles), list(notes)


def turn(role, content, **rest):
    return {"role": role, "content": content, **rest}


def parts(role, *items):
    return {"role": role, "parts": list(items)}


def typed(kind, value):
    return [{"type": kind, "value": value}]


SYSTEM, USER, REPLY = turn("system", "S"), turn("user", "Q"), turn("assistant", "A")
CHATS = {
    "vertex": {
        "systemInstruction": parts("user", {"text": "S"}),
        "contents": [{"parts": [{"text": "Q"}]}, parts("model", {"text": "A"})],
    },
    "palm": {"context": "S", "messages": [{"author": "user", "content": "Q"}, {"author": "bot", "content": "A"}]},
    "vertex text": {"system": "S", "input_text": "Q", "output_text": "A"},
    "anthropic": {"system": [{"type": "text", "text": "S", "cache_control": {"type": "x"}}], "messages": [USER, REPLY]},
    "bedrock": {
        "schemaVersion": "bedrock-conversation-2024",
        "system": [{"text": "S"}, {"cachePoint": {"type": "default"}}],
        "messages": [turn("user", [{"text": "Q"}]), turn("assistant", [{"text": "A"}])],
    },
    "cohere": {"messages": [turn("System", "S"), turn("User", "Q"), turn("Chatbot", "A")]},
    "cohere 1": {"preamble": "S", "message": "Q", "response": "A"},
    "cohere 1 reply": {
        "chat_history": [{"role": "SYSTEM", "message": "S"}],
        "message": "Q",
        "text": "A",
    },
    "cohere 1 history": {"preamble": "S", "chat_history": [{"role": "USER", "message": "Q"}, REPLY], "text": "A"},
    "refusal": {"dialogs": [SYSTEM, USER, turn("assistant", "", refusal="A", prefix=False)], "tools": " "},
    "mistral": {"system_prompt": "S", "interactions": [{"role": "user", "text": "Q"}, REPLY]},
    "responses": {"instructions": "S", "input": "Q", "output": [{"type": "reasoning", "summary": []}, REPLY]},
    "xtuner": {"conversation": [{"system": "S", "input": "Q", "output": "A"}]},
    "swift": {"system": "S", "conversation": [{"human": "Q", "assistant": "A"}]},
    "factory": {
        "messages": [
            turn(m["role"], typed("text", m["content"]), loss_weight=m is REPLY) for m in (SYSTEM, USER, REPLY)
        ]
    },
}


@pytest.mark.parametrize("name", CHATS)
def test_a_chat_is_the_same_in_every_format_and_alone_in_its_file(tmp_path, name):
    for indent in (None, 1):
        (fields,) = read_fields(write(tmp_path / "a.json", json.dumps(CHATS[name], indent=indent)))
        assert convert(fields) == (Conversation([SYSTEM, USER, REPLY]), [])


SCHEMA = {"type": "object", "properties": {"x": {"type": "string"}}, "required": ["x"]}
TOOL, ARGUMENTS = {"name": "f", "description": "D"}, {"x": "é"}
CALL = {"type": "function", "id": "c", "function": {"name": "f", "arguments": ARGUMENTS}}
OPENAI = {
    "messages": [
        USER,
        turn("assistant", "", reasoning_content="R", tool_calls=[CALL]),
        turn("tool", '{"ok": 1}', tool_call_id="c"),
        REPLY,
    ],
    "tools": [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}],
}
AGENTS = {
    "responses": {
        "input": [
            turn("user", [{"type": "input_text", "text": "Q"}], type="message"),
            {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "R"}]},
            {"type": "function_call", "id": "i", "call_id": "c", "name": "f", "arguments": json.dumps(ARGUMENTS)},
            {"type": "function_call_output", "call_id": "c", "output": '{"ok": 1}', "status": "completed"},
            {"type": "reasoning", "summary": []},
            turn("assistant", [{"type": "output_text", "text": "A", "annotations": []}]),
        ],
        "tools": [{"type": "function", **TOOL, "parameters": SCHEMA}],
    },
    "anthropic": {
        "messages": [
            USER,
            turn(
                "assistant",
                [
                    {"type": "thinking", "thinking": "R", "signature": "s"},
                    {"type": "tool_use", "id": "c", "name": "f", "input": ARGUMENTS},
                ],
            ),
            turn(
                "user",
                [{"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": '{"ok": 1}'}]}],
            ),
            REPLY,
        ],
        "tools": [TOOL | {"input_schema": SCHEMA}],
    },
    "google": {
        "contents": [
            parts("user", {"text": "Q"}),
            parts(
                "model", {"text": "R", "thought": True}, {"functionCall": {"id": "c", "name": "f", "args": ARGUMENTS}}
            ),
            parts("function", {"functionResponse": {"id": "c", "response": {"ok": 1}}}),
            parts("model", {"text": "A"}),
        ],
        "tools": [
            {
                "functionDeclarations": [
                    TOOL | {"parameters": SCHEMA | {"type": "OBJECT", "properties": {"x": {"type": "STRING"}}}},
                ]
            }
        ],
    },
    "bedrock": {
        "messages": [
            USER,
            turn(
                "assistant",
                [
                    {"reasoningContent": {"reasoningText": {"text": "R", "signature": "s"}}},
                    {"toolUse": {"toolUseId": "c", "name": "f", "input": ARGUMENTS}},
                ],
            ),
            turn("user", [{"toolResult": {"toolUseId": "c", "content": [{"json": {"ok": 1}}], "status": "success"}}]),
            REPLY,
        ],
        "toolConfig": {"tools": [{"toolSpec": TOOL | {"inputSchema": {"json": SCHEMA}}}]},
    },
    "cohere": {
        "messages": [
            USER,
            {"role": "assistant", "tool_plan": "R", "tool_calls": [CALL]},
            turn("tool", [{"type": "document", "document": {"data": '{"ok": 1}'}}], tool_call_id="c"),
            REPLY,
        ],
        "tools": [TOOL | {"parameter_definitions": {"x": {"type": "str", "required": True}}}],
    },
    "mistral": {
        "messages": [
            USER,
            turn("assistant", [{"type": "thinking", "thinking": [{"type": "text", "text": "R"}]}], tool_calls=[CALL]),
            *OPENAI["messages"][2:],
        ],
        "available_tools": OPENAI["tools"],
    },
    "factory": {
        "messages": [
            turn("system", typed("tools", json.dumps(OPENAI["tools"]))),
            USER,
            turn("assistant", typed("reasoning", "R") + typed("tool_call", json.dumps(CALL))),
            turn("tool", typed("text", '{"ok": 1}'), tool_call_id="c"),
            REPLY,
        ],
    },
    "factory 0": OPENAI
    | {
        "messages": [USER, turn("function_call", f"<think>\nR\n</think>\n{json.dumps(CALL)}"), *OPENAI["messages"][2:]],
    },
    **{
        name: OPENAI | {"messages": [USER, *reply, *OPENAI["messages"][2:]]}
        for name, reply in {
            "factory tags": [turn("function_call", f"<think>R</think><tool_call>\n{json.dumps(CALL)}\n</tool_call>")],
            "factory list": [turn("assistant", typed("reasoning", "R") + typed("tool_calls", json.dumps([CALL])))],
            "harmony": [turn("assistant", "R", channel="analysis"), turn("assistant", None, tool_calls=[CALL])],
        }.items()
    },
}


@pytest.mark.parametrize("name", AGENTS)
def test_reasoning_tools_calls_and_results_are_the_same_in_every_format(name):
    assert convert(AGENTS[name]) == (Conversation(**OPENAI), [])


def test_parts_may_have_the_nulls_of_a_merged_schema():
    assert convert(pa.Table.from_pylist([AGENTS["google"]]).to_pylist()[0])[0] == Conversation(**OPENAI)


def test_results_and_text_in_one_message_keep_their_order_and_data_stays_data():
    results = [{"type": "tool_result", "content": "1"}, {"functionResponse": {"name": "f", "response": {"text": "2"}}}]
    record, _ = convert({"messages": [turn("user", [*results, "Q"]), turn("tool", [{"text": "3"}]), REPLY]})
    expected = [
        turn("tool", "1"),
        turn("tool", '{"text": "2"}', name="f"),
        USER,
        turn("tool", '[{"text": "3"}]'),
        REPLY,
    ]
    assert record.messages == expected


def test_a_result_in_coheres_first_api_is_named_by_its_call():
    call = {"name": "f", "parameters": ARGUMENTS}
    results = {"role": "TOOL", "content": "", "tool_results": [{"call": call, "outputs": [{"text": "1"}]}]}
    record, notes = convert({"chat_history": [USER, {"role": "CHATBOT", "tool_calls": [call]}, results, REPLY]})
    assert record.messages[2] == turn("tool", '[{"text": "1"}]', name="f") and not notes


def test_only_the_types_of_googles_schema_are_lowered():
    schema = {"type": "OBJECT", "default": {"type": "XL"}}
    record, _ = convert({"messages": [USER, REPLY], "tools": {"functionDeclarations": [TOOL | {"parameters": schema}]}})
    assert record.tools[0]["function"]["parameters"] == schema | {"type": "object"}


def test_marks_are_obeyed_wherever_they_stand():
    pieces = [turn("assistant", "a", loss=False), turn("assistant", "b", loss=True)]
    assert convert({"messages": [USER, *pieces]})[0].messages[1:] == [
        turn("assistant", "ab", pieces=([], [("a", 0), ("b", 1)], 1))
    ]
    result = turn("user", [{"type": "tool_result", "content": "1"}], loss_weight=2)
    assert convert({"messages": [result, REPLY]})[0].messages[0]["pieces"].content == [("1", 2)]
    assert convert({"messages": [turn("pretrain", "A", weight=2)]})[0] == Conversation([REPLY], weight=2)
    assert convert({"segments": [{"label": n, "text": "a"} for n in (0, 1)]})[0].pieces == [("a", 0), ("a", 1)]


@pytest.mark.parametrize("value", [False, 0])
def test_a_mark_in_an_unknown_spelling_is_listed_though_it_is_false(value):
    row = {"messages": [USER | {"weight": value}, REPLY | {"learn": value}]}
    assert convert(row)[1] == ["the message key learn is not used."]


def test_a_text_is_trained_whole_beside_segments_or_tokens_that_leave_nothing_out():
    for other in ({"segments": [{"start": 0, "text": "T"}]}, {"input_ids": [5, 0], "attention_mask": [1, 0]}):
        assert convert({"text": "T", **other})[0] == "T"


@pytest.mark.parametrize("column", ["reasoning", "Complex_CoT", "thinking", "chainOfThought"])
def test_a_reasoning_column_is_read(column):
    assert convert({"Question": "Q", column: "R", "Response": "A"})[0].messages[1]["reasoning_content"] == "R"


def test_a_fallback_never_displaces_a_usual_column_or_doubles_a_text():
    row = {"prompt": "Q", "completion": "A", "generation": "B", "reasoning": {"effort": "low"}, "cot": "A"}
    record, notes = convert(row)
    assert record.messages == [USER, REPLY] and len(notes) == 2
    assert convert({"text": "T", "content": "C"})[0] == "T" and convert({"content": "C"})[0] == "C"


def test_whatever_is_not_used_is_named_but_a_protected_name_is_not_quoted():
    reply = turn("assistant", [{"text": "A", "secret_c": "x"}, {"type": "redacted_thinking", "data": "x"}], secret_b=1)
    row = {"secret_a": "x", "empty": "", "messages": [USER, reply], "answer": "B"}
    names = ["content key secret_c", "content part redacted_thinking", "message key secret_b", "column secret_a"]
    assert convert(row)[1] == [f"the {name} is not used." for name in (*names, "column answer")]
    notes = convert(row, protected=True)[1]
    assert len(notes) == 5 and "secret" not in str(notes) and "column in place 1" in notes[3]


def test_columns_follows_paths_and_names_keys_inside_messages():
    row = {"record": {"ask": "Q", "replies": [{"text": "A"}], "more": "x"}, "a.b": "S"}
    columns = {"prompt": "record.ask", "completion": "record.replies[0].text", "system": "a.b"}
    expected = (Conversation([SYSTEM, USER, REPLY]), ["the column record.more is not used."])
    assert (
        convert(row, columns=columns)
        == convert(row | {"record": json.dumps(row["record"])}, columns=columns)
        == expected
    )
    with pytest.raises(BadRow, match=r"no column record\.aks.*Did you mean record\.ask"):
        convert(row, columns={"prompt": "record.aks", "completion": "record.rpely"})

    log = [{"by": {"kind": kind}, "said": text, "ok": 2} for kind, text in [("Customer", "Q"), ("note", "N"), (1, "A")]]
    columns = {"messages": "ticket.log", "role": "by.kind", "content": "said", "weight": "ok"}
    record, _ = convert(
        {"ticket": {"log": log}}, False, columns, {"customer": "user", "1": "assistant", "note": "skip"}
    )
    assert record.messages == [USER, REPLY | {"weight": 2}]
    with pytest.raises(BadRow, match=r"'Customer' is unknown.*--roles"):
        convert({"ticket": {"log": log}}, columns=columns)


def test_a_lone_row_is_no_wrapper_of_the_list_that_columns_names(tmp_path):
    row = {"log": [{"q": "Q", "a": "A"}] * 2}
    columns = {"messages": "log", "prompt": "q", "completion": "a"}
    (fields,) = read_fields(write(tmp_path / "a.json", json.dumps(row)), columns=columns)
    assert convert(fields, columns=columns) == (Conversation([USER, REPLY] * 2), [])


TICKETS = """ticket_id,created_at,role,text
7,2025-01-01 10:02,agent,A
8,2025-01-01 09:00,customer,Q
7,2025-01-01 10:00,customer,Hello
7,2025-01-01 10:01,customer,Q
8,2025-01-01 09:01,customer,
8,2025-01-01 09:02,agent,A
"""


def test_a_row_per_message_is_grouped_when_asked_and_else_refused(tmp_path):
    path, roles = write(tmp_path / "a.csv", TICKETS), {"agent": "assistant", "customer": "user"}
    for fields in (read_fields(path)[0], {"thread": 1, "author": "Ann", "body": "Q"}, {"from": "agent", "text": "A"}):
        with pytest.raises(BadRow, match="--group_by"):
            convert(fields)
    with pytest.raises(BadRow, match="--group_by conversation,"):
        convert({"conversation": "12", "speaker": "Ann", "text": "Q"})
    assert convert(read_fields(path)[0], columns={"text": "text"})[0] == convert({"from": "a book", "text": "A"})[0]
    with pytest.raises(UserError, match=r"line 2.*--order_by created_at"):
        read(path, group_by=("ticket_id",))
    assert "Did you mean ticket_id" in read(path, group_by=("tickt_id",))[0].error
    options = {"group_by": ("Ticket ID",), "order_by": "created_at", "roles": roles}
    chats = [convert(fields, roles=roles)[0].messages for fields in read_fields(path, **options)]
    assert chats == [[turn("user", "Hello\n\nQ"), REPLY], [USER, REPLY]]
    assert read(path, 1, **options) == read(path, **options)[1:]


@pytest.mark.parametrize(
    ("early", "late"),
    [
        ("1/9/2025 10:00", "1/10/2025 9:05"),
        ("1/9/2025 12:30 AM", "1/9/2025 1:00:05 am"),
        ("1/9/2025 11:00 AM", "1/9/2025 1:00 PM"),
        ("31.01.2025", "01.02.2025"),
    ],
)
def test_a_spreadsheets_times_order_a_chat(tmp_path, early, late):
    path = write(tmp_path / "a.csv", f"chat,time,role,text\n1,{late},assistant,A\n1,{early},user,Q\n")
    (fields,) = read_fields(path, group_by=("chat",), order_by="time")
    assert convert(fields) == (Conversation([USER, REPLY]), [])
    with pytest.raises(UserError, match="--order_by time"):
        read(path, group_by=("chat",))


def test_an_order_that_depends_on_the_kind_of_date_is_not_guessed(tmp_path):
    path = write(tmp_path / "a.csv", "chat,time,role,text\n1,1/2/2025,user,Q\n1,2/1/2025,assistant,A\n")
    assert "day and month" in read(path, group_by=("chat",), order_by="time")[0].error
    assert read(path, group_by=("chat",))[0].error is None


def test_paths_reach_into_grouped_rows_and_through_a_list_of_messages(tmp_path):
    rows = [{"chat": 1, "by": {"kind": m["role"]}, "said": m["content"]} for m in (USER, USER, REPLY)]
    columns = {"role": "by.kind", "content": "said"}
    (fields,) = read_fields(write(tmp_path / "a.json", json.dumps(rows)), group_by=("chat",), columns=columns)
    assert convert(fields, columns=columns)[0].messages == [turn("user", "Q\n\nQ"), REPLY]
    columns = {"role": "turns.by.kind", "content": "turns[].said"}
    assert convert({"turns": rows}, columns=columns)[0].messages == [USER, USER, REPLY]


def test_ignored_columns_are_left_out_also_inside_messages(tmp_path):
    path = write(tmp_path / "a.jsonl", json.dumps({"Weight": "70 kg", "messages": [USER, REPLY | {"lossMask": 1}]}))
    assert read_fields(path, ignore_columns=("weight", "messages.loss_mask")) == [{"messages": [USER, REPLY]}]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"contents": [parts("user", {"fileData": {"fileUri": "secret"}}), REPLY]}, "file as content"),
        ({"messages": [turn("user", [{"type": "document", "source": "secret"}]), REPLY]}, r"\(document\) is not text"),
        ({"messages": [turn("user", [{"toolResult": {"content": [{"image": "secret"}]}}]), REPLY]}, "image"),
        ({"messages": [{"secret": "user", "content": "Q"}, REPLY]}, "--columns role=KEY"),
        ({"messages": [USER], "chosen": REPLY, "rejected": REPLY}, "completion=chosen"),
        ({"chosen": [USER, REPLY], "rejected": [USER, REPLY]}, "messages=chosen"),
        ({"input": {"messages": [USER]}, "preferred_output": [REPLY]}, r"messages=input\.messages"),
        ({"messages": [USER, REPLY], "weight": "secret"}, "cannot be obeyed.*--ignore_columns"),
        ({"messages": [USER, REPLY], "completion_mask": [0, 1]}, "marks tokens"),
        ({"messages": [USER, REPLY | {"loss_scale": [1, 2]}]}, "cannot be obeyed"),
        ({"messages": [USER, REPLY | {"mask": True}]}, "may mean"),
        ({"messages": [USER, REPLY | {"train_detail": [{"begin_offset": 5, "end_offset": 6, "train": 0}]}]}, "outside"),
        ({"messages": [USER, REPLY | {"tool_calls": [CALL, CALL | {"train": False}]}]}, "different weights"),
        ({"messages": [USER, REPLY], "mask": [1, 0]}, "may mean"),
        ({"messages": [USER, REPLY], "train": [False, True]}, "cannot be obeyed"),
        ({"text": "secret", "input_ids": [1, 2], "completion_mask": [0, 1]}, "--ignore_columns text"),
        ({"text": "secret", "segments": [{"label": False, "text": "secret"}]}, "--ignore_columns text"),
        ({"input": "Q", "output": [{"type": "web_search_call"}, REPLY]}, "is not text"),
        ({"input_ids": [1, 2], "labels": [2, -100]}, "unshifted"),
        ({"segments": [{"text": "secret"}]}, "does not say"),
    ],
)
def test_what_cannot_be_read_or_obeyed_is_refused(fields, reason):
    with pytest.raises(BadRow, match=reason) as raised:
        convert(fields, protected=True)
    assert "secret" not in str(raised.value)


def test_a_mapping_for_another_source_leaves_messages_alone():
    row = {"messages": [{"role": "user", "text": "Q"}, REPLY]}
    assert convert(row, columns={"prompt": "text", "completion": "category"})[0].messages == [USER, REPLY]


@pytest.mark.parametrize("key", ["instructions", "contents", "segments", "data"])
def test_a_list_of_rows_under_one_key_stays_rows(tmp_path, key):
    rows = [{"type": "note", "text": "a"}] * 2
    assert read_fields(write(tmp_path / "a.json", json.dumps({key: rows}))) == rows


def answer_with(*blocks):
    """Yield a chat for each place in which a service puts a result's blocks."""
    yield {"messages": [turn("user", [{"type": "tool_result", "content": list(blocks)}]), REPLY]}
    yield {"messages": [turn("user", [{"toolResult": {"content": list(blocks)}}]), REPLY]}
    yield {"input": [{"type": "function_call_output", "output": list(blocks)}, REPLY]}
    yield {"messages": [turn("tool", list(blocks)), REPLY]}


TEXT = {"type": "text", "text": "T"}


@pytest.mark.parametrize(
    "block",
    [
        {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "T"}},
        {"type": "document", "source": {"type": "content", "content": [TEXT]}},
        {"type": "search_result", "source": "s", "title": "t", "content": [TEXT]},
        {"type": "resource", "resource": {"uri": "u", "text": "T"}},
        {"type": "resource", "uri": "u", "content": {"uri": "u", "text": "T"}},
        {"document": {"name": "n", "format": "txt", "source": {"text": "T"}}},
        {"document": {"name": "n", "source": {"content": [{"text": "T"}]}}},
        {"searchResult": {"source": "s", "title": "t", "content": [{"text": "T"}]}},
    ],
)
def test_a_block_in_a_result_gives_its_text(block):
    for row in answer_with(TEXT, block, TEXT):
        assert convert(row)[0].messages == [turn("tool", "T\nT\nT"), REPLY]


@pytest.mark.parametrize(
    "block",
    [
        {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "secret"}},
        {"type": "document", "source": {"type": "url", "url": "secret"}},
        {"type": "document", "source": {"type": "content", "content": [{"type": "image", "source": "secret"}]}},
        {"type": "image", "source": {"type": "base64", "data": "secret"}},
        {"type": "tool_reference", "tool_name": "secret"},
        {"type": "input_file", "file_data": "secret"},
        {"type": "file", "file": {"file_data": "secret"}},
        {"type": "document_url", "document_url": "secret"},
        {"type": "reference", "reference_ids": [1]},
        {"type": "resource", "resource": {"uri": "u", "blob": "secret"}},
        {"type": "resource_link", "uri": "secret"},
        {"document": {"name": "n", "format": "pdf", "source": {"bytes": "secret"}}},
        {"video": {"format": "mp4", "source": {"bytes": "secret"}}},
        {"inlineData": {"mimeType": "application/pdf", "data": "secret"}},
    ],
)
def test_a_block_without_text_in_a_result_makes_a_bad_row(block):
    responses = [{"response": {"ok": 1}, "parts": [block]}, {"response": {"content": [block]}}]
    googles = [{"contents": [parts("user", {"functionResponse": response}), REPLY]} for response in responses]
    for row in (*answer_with(block), *answer_with(TEXT, block), *googles):
        with pytest.raises(BadRow, match="text") as raised:
            convert(row, protected=True)
        assert "secret" not in str(raised.value)


def test_a_tools_own_data_may_have_the_types_of_blocks():
    listing = [{"type": "file", "name": "a"}, {"type": "image", "name": "b"}, {"type": "document", "pages": 2}]
    assert convert({"messages": [turn("tool", listing), REPLY]})[0].messages[0]["content"] == json.dumps(listing)


@pytest.mark.parametrize(
    "more",
    [
        {"tools": [{"type": "web_search_20250305", "name": "web_search", "max_uses": 5}]},
        {"tools": [{"type": "bash_20250124", "name": "bash"}]},
        {"tools": [{"type": "mcp_toolset", "mcp_server_name": "s", "tools": []}]},
        {"tools": [{"type": "code_interpreter"}]},
        {"tools": [{"type": "custom", "name": "f", "format": {"type": "text"}}]},
        {"tools": [{"type": "custom", "custom": {"name": "f"}}]},
        {"tools": [{"functionDeclarations": [TOOL], "googleSearch": {}}]},
        {"toolConfig": {"tools": [{"systemTool": {"name": "nova_grounding"}}]}},
        {"connectors": [{"id": "web-search"}]},
        {"web_search_options": {}},
        {"messages": [USER, turn("assistant", [{"type": "server_tool_use", "name": "web_search", "input": {}}])]},
        {"messages": [USER, turn("assistant", [{"toolUse": {"type": "server_tool_use", "name": "f", "input": {}}}])]},
    ],
)
def test_a_tool_that_the_service_runs_is_refused(more):
    with pytest.raises(BadRow, match="a service runs"):
        convert({"messages": [USER, REPLY]} | more)


def test_a_function_needs_no_parameters_and_may_have_a_type_beside_its_schema():
    tools = [TOOL, TOOL | {"type": "function"}, TOOL | {"type": "custom", "input_schema": SCHEMA}]
    record, _ = convert({"messages": [USER, REPLY], "toolConfig": {"tools": tools, "toolChoice": {"auto": {}}}})
    assert [tool["function"] for tool in record.tools] == [TOOL, TOOL, TOOL | {"parameters": SCHEMA}]


def read_type(spelling):
    tool = TOOL | {"parameter_definitions": {"x": {"type": spelling, "description": "X"}}}
    return convert({"messages": [USER, REPLY], "tools": [tool]})[0].tools[0]["function"]["parameters"]["properties"][
        "x"
    ]


@pytest.mark.parametrize(
    ("spelling", "schema"),
    [
        ("List[str]", {"type": "array", "items": {"type": "string"}}),
        ("list[List[float]]", {"type": "array", "items": {"type": "array", "items": {"type": "number"}}}),
        ("List", {"type": "array"}),
        ("Dict[str, int]", {"type": "object", "additionalProperties": {"type": "integer"}}),
        ("typing.Dict[str, Any]", {"type": "object"}),
        ("Optional[bool]", {"type": "boolean", "nullable": True}),
        ("str | int | None", {"type": ["integer", "string"], "nullable": True}),
        ("Union[str, List]", {"type": ["array", "string"]}),
        ("Tuple[int, ...]", {"type": "array", "items": {"type": "integer"}}),
        ("Tuple[int, str]", {"type": "array", "prefixItems": [{"type": "integer"}, {"type": "string"}]}),
        ("Literal['a', 'b']", {"type": "string", "enum": ["a", "b"]}),
        ("List[Book]", {"type": "array", "items": {"type": "object"}}),
        ("string", {"type": "string"}),
    ],
)
def test_coheres_python_types_become_schemas(spelling, schema):
    assert read_type(spelling) == schema | {"description": "X"}


@pytest.mark.parametrize("spelling", ["list of words", "bytes", "f(1)", "List[" * 300 + "]" * 300, ""])
def test_a_type_that_json_lacks_is_refused(spelling):
    with pytest.raises(BadRow, match="type that JSON lacks"):
        read_type(spelling)


def test_a_request_of_coheres_first_api_keeps_its_results_and_its_reply():
    call = {"name": "f", "parameters": ARGUMENTS}
    asked, called = {"role": "USER", "message": "Q"}, {"role": "CHATBOT", "tool_calls": [call]}
    rest = {"tool_results": [{"call": call, "outputs": [{"ok": 1}]}], "text": "A"}
    calls = [{"type": "function", "function": CALL["function"]}]
    expected = [USER, turn("assistant", "", tool_calls=calls), turn("tool", '[{"ok": 1}]', name="f"), REPLY]
    for row in (
        {"chat_history": [asked, called], "message": "", **rest},
        {"chat_history": [asked, called], "message": "Q", **rest},
        {"message": "Q", **rest},
    ):
        as_cells = {key: value if isinstance(value, str) else json.dumps(value) for key, value in row.items()}
        assert convert(row) == convert(as_cells) == (Conversation(expected), [])
    assert convert({"chat_history": [], "message": "Q", "text": "", "tool_calls": [call]})[0].messages == expected[:2]
    with pytest.raises(BadRow, match="no message or chat_history"):
        convert(rest)
    history = [asked, {"role": "CHATBOT", "message": "A"}]
    assert convert({"chat_history": history, "text": "A"}) == (Conversation([USER, REPLY]), [])
    assert convert({"chat_history": history, "message": "R", "text": "A"})[0].messages[2:] == [turn("user", "R"), REPLY]


CHAT = [SYSTEM, USER, REPLY]


@pytest.mark.parametrize(
    "row",
    [
        {"text": CHAT},
        {"content": {"messages": CHAT}},
        {"input": CHATS["vertex"]},
        {"system": "S", "text": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
        {"prompt": CHAT[:2], "completion": "A"},
        {"input": {"system": "S", "messages": [USER]}, "output": REPLY},
        {"system": [SYSTEM], "question": USER, "answer": [REPLY]},
        {"prompt": "Q", "response": CHAT},
        {"prompt": CHAT[:2], "completion": CHAT},
        {"prompt": CHAT[:2], "text": CHAT},
    ],
)
def test_a_chat_in_json_is_a_chat_in_any_cell(row):
    cells = {key: value if isinstance(value, str) else json.dumps(value, indent=1) for key, value in row.items()}
    assert convert(cells)[0] == Conversation(CHAT)
    assert convert({"log": json.dumps(CHAT)}, columns={"text": "log"}) == (Conversation(CHAT), [])


def test_json_that_is_no_chat_stays_text_and_a_broken_chat_is_refused():
    for text in ('{"name": "Bo", "role": "user"}', '[{"from": "Rome", "text": "a"}]', f"{json.dumps(USER)} is a turn"):
        assert convert({"text": text})[0] == text
        assert convert({"prompt": text, "completion": text})[0].messages == [
            turn("user", text),
            turn("assistant", text),
        ]
    record, _ = convert({"instruction": "Sum up.", "input": json.dumps(CHAT), "output": "A"})
    assert record.messages == [turn("user", f"Sum up.\n\n{json.dumps(CHAT)}"), REPLY]
    for broken in (str(CHAT), json.dumps(CHAT)[:-5], json.dumps({"messages": CHAT})[:-5]):
        with pytest.raises(BadRow, match="a chat in a cell must be JSON"):
            convert({"text": broken})
