"""Reading tool calls back out of what real chat templates write."""

import pytest
from data.data_kit import Labeller, assistant, call, tool, user
from data.test_real_templates import load_template

from shardtune.inference.calls import Call, choose_reader
from shardtune.inference.comparison import match
from shardtune.inference.decoding import Reply

ARGUMENTS = {"city": 'St. "John\'s", {a: 1}', "days": 3, "parts": ["wind", {"gusts": True}], "metric": False}
FAMILIES = [
    "qwen2_5", "qwen3", "qwen3_5_think", "qwen3_coder_v2", "nemotron_3_nano", "llama3_1", "mistral_large_4", "gptoss",
    "glm4moe", "glm5", "gemma4", "lfm2_v2", "olmo3_instruct", "deepseekv3", "deepseekv4_1_flash", "inkling",
    "muse_glimmer",
]  # fmt: skip
ONE_CALL_A_TURN = ("llama3_1", "gptoss")


def write_calls(name, calls):
    cutter = Labeller(load_template(name)).encoder.cutter
    tools = [tool("find_weather", *ARGUMENTS), tool("ring_bell")]
    return choose_reader(cutter), cutter.cut_reply([user("QUESTION")], assistant("", tool_calls=calls), tools)[1]


@pytest.mark.parametrize("name", FAMILIES)
def test_calls_read_back_as_they_were_given(name):
    expected = [("find_weather", ARGUMENTS), ("ring_bell", {})][: 1 if name in ONE_CALL_A_TURN else 2]
    calls = [call(*pair, number) for number, pair in enumerate(expected)]
    reader, text = write_calls(name, calls)
    assert reader.read(text) == expected
    assert not reader.read(text[: text.index("days")]) and not reader.read("It is {fine} (really).")
    message = reader.to_message(text)
    assert [each["function"] for each in message["tool_calls"]] == [each["function"] for each in calls]
    assert "find_weather" not in message["content"]


def test_what_counts_as_a_match():
    reader = choose_reader(Labeller(sample_format="chatml").encoder.cutter)

    def tag(name, arguments):
        return f'<tool_call>{{"name": "{name}", "arguments": {arguments}}}</tool_call>'

    def judge(text, reference, is_whole=True):
        return list(dict(match(Reply(text, is_whole), Reply(reference, True), reader)).values())

    first, second = tag("a", '{"x": 2, "y": true}'), tag("b", "{}")
    assert judge(f"<think>{second}</think> {first}", first) == [True, True, True]
    assert judge(second + tag("a", '{"y": true, "x": 2.0}'), first + second) == [False, True, True]
    assert judge(tag("a", '{"x": 2, "y": 1}'), first) == [False, True, False]
    for wrong in (second, first + first, first.removeprefix("<tool_call>"), first.replace("}}", "}"), "No."):
        assert judge(wrong, first) == [False, False, False]
    assert judge(first, "Hello.") == [False, True] and judge("Hello.", "Hello.", is_whole=False) == [False, False]
    assert Call("a", {"x": "2"}).spell() != Call("a", {"x": 2}).spell()
