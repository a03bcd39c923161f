"""Every layout of a preference gives the tokens that fine-tuning would label on each side."""

import collections
import csv
import json

import pytest
from data.data_kit import assistant, call, make_tokenizer, tool, user

from shardtune.data.load import load_datasets
from shardtune.data.pairs import PairFormat
from shardtune.data.sample import unpack
from shardtune.data.tokenizer import make_chat_format
from shardtune.files.faults import BadRow, collect_notes
from shardtune.files.rows import Row
from shardtune.options.parse import parse_options, spell_options
from shardtune.preferences.options import PreferenceOptions
from shardtune.world import World

SYSTEM = {"role": "system", "content": "be brief"}
PROMPT = [SYSTEM, user("hello"), assistant("hi"), user("and now")]
GOOD, BAD = assistant("the answer"), assistant("the other")
SHAREGPT = [{"from": {"user": "human", "assistant": "gpt"}[m["role"]], "value": m["content"]} for m in PROMPT[1:]]


def prepare(**settings):
    settings = {"model_name_or_path": "none", "train_dataset": "none"} | settings
    options = parse_options(PreferenceOptions, spell_options(settings))
    return options, make_chat_format(make_tokenizer(bos=True), options)


def read(fields, counts=None, as_pair=True, **settings):
    """Return each sequence's text, its labels' text, and whether it is rejected."""
    options, chats = prepare(**settings)
    encoder = (PairFormat.extend(chats, takes_rated=True) if as_pair else chats).make_encoder(options, [])
    rows = encoder.encode(Row(0, "", fields), collections.Counter() if counts is None else counts)
    decode, samples = chats.tokenizer.decode, [sample for row in rows for sample in unpack(row, False)]
    return [(decode(own.input_ids), decode(own.input_ids[own.trained]), own.is_rejected) for own in samples]


def fine_tune(prompt, chosen, rejected, more=(), **settings):
    sides = ((chosen, False), (rejected, True))
    return [
        (text, labels, is_rejected)
        for reply, is_rejected in sides
        for text, labels, _ in read({"prompt": prompt, "completion": reply, **dict(more)}, as_pair=False, **settings)
    ]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": PROMPT, "chosen": [GOOD], "rejected": [BAD]},
        {"Prompt": PROMPT, "Chosen": "the answer", " Rejected": BAD, "score_chosen": 8},
        {"chosen": [*PROMPT, GOOD], "rejected": [*PROMPT, BAD]},
        {"prompt": "and now", "chosen": [*PROMPT, GOOD], "rejected": [*PROMPT, BAD], "messages": [*PROMPT, GOOD]},
        {"prompt": PROMPT, "chosen": [*PROMPT, GOOD], "rejected": [*PROMPT, BAD]},
        {"prompt": PROMPT, "chosen": "the answer", "rejected": "the other", "messages": [*PROMPT, GOOD]},
        {"input": {"messages": PROMPT}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
        {"messages": PROMPT, "prompt": "and now", "chosen": GOOD, "rejected": BAD},
        {"system": "be brief", "conversations": SHAREGPT, "chosen": {"from": "gpt", "value": "the answer"},
         "rejected": {"from": "gpt", "value": "the other"}},
        {"prompt": json.dumps(PROMPT), "chosen": json.dumps([GOOD]), "rejected": json.dumps([BAD])},
        {"input": json.dumps({"messages": PROMPT}), "preferred_output": json.dumps([GOOD]),
         "non_preferred_output": json.dumps([{"weight": 1} | BAD])},
        {"chosen": json.dumps({"messages": [*PROMPT, GOOD]}), "rejected": json.dumps([*PROMPT, BAD])},
        {"input": json.dumps(PROMPT), "chosen": json.dumps(GOOD), "rejected": "the other"},
        {"system": "be brief", "history": [["hello", "hi"]], "instruction": "and now", "input": "",
         "chosen": "the answer", "rejected": "the other"},
        {"chosen": None, "rejected": None, "label": None, "input": {"messages": PROMPT, "tools": None},
         "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    ],
)  # fmt: skip
def test_layouts_give_the_same_pair(row):
    found = read(row)
    assert found == fine_tune(PROMPT, [GOOD], [BAD])
    assert [labels for _, labels, _ in found] == ["the answer<|im_end|>", "the other<|im_end|>"]


def test_texts_mapped_columns_and_rated_replies():
    expected = fine_tune([SYSTEM, user("hello")], [GOOD], [BAD])
    assert (
        read({"system": "be brief", "question": "hello", "chosen": "the answer", "rejected": "the other"}) == expected
    )
    row = {"system": "be brief", "q": "hello", "a": {"good": "the answer", "bad": "the other"}}
    assert read(row, columns="prompt=q,chosen=a.good,rejected=a.bad") == expected
    assert read({"prompt": [SYSTEM, user("hello")], "completion": "the answer", "label": "TRUE"}) == expected[:1]
    assert read({"messages": [*PROMPT, BAD], "kto_tag": 0}) == fine_tune(PROMPT, [GOOD], [BAD])[1:]
    assert read({"chosen": "the sky is blue", "rejected": "the sky is black"}) == [
        ("<s>the sky is blue</s>", " blue</s>", False),
        ("<s>the sky is black</s>", " black</s>", True),
    ]


def test_a_rating_is_of_the_reply_whatever_else_the_table_holds():
    row = {"system": "be brief", "history": [["hello", "hi"]], "instruction": "and now", "output": "the other"}
    blanks = {"chosen": "", "rejected": None, "label": None}
    assert read(row | blanks | {"kto_tag": False}) == fine_tune(PROMPT, [GOOD], [BAD])[1:]
    row = {"prompt": [user("hello")], "completion": [BAD, user("again"), GOOD]}
    assert read(row | {"messages": None, "label": True}) == read(row, as_pair=False)


@pytest.mark.parametrize(
    "reply",
    ['{"value": 1}', '[{"from": "Paris", "to": "Rome"}]', '{"content": oops', json.dumps({"messages": [user("a")]})],
)
def test_a_reply_that_is_json_stays_text(reply):
    assert read({"prompt": "a", "chosen": reply, "rejected": "no"}) == fine_tune("a", reply, "no")


def test_a_label_beside_a_pair_is_reported_as_unused():
    with collect_notes(notes := {}):
        read({"prompt": "a", "chosen": "b", "rejected": "c", "label": 0})
    assert list(notes) == ["the column label is not used."]


def test_tools_and_reasoning_are_labelled_as_in_fine_tuning():
    tools = [tool("find", "name")]
    chosen = [
        assistant("", tool_calls=[call("find", {"name": "x"})], reasoning_content="look it up"),
        {"role": "tool", "content": "result"},
        GOOD,
    ]
    row = {"input": {"messages": PROMPT, "tools": tools}, "preferred_output": chosen, "non_preferred_output": [BAD]}
    found = read(row, sample_format="chatml")
    assert found == fine_tune(PROMPT, chosen, [BAD], {"tools": tools}, sample_format="chatml")
    assert (
        all(part in found[0][1] for part in ("look it up", "<tool_call>", "the answer")) and "result" not in found[0][1]
    )


@pytest.mark.parametrize(
    ("chosen", "rejected", "max_length", "count"),
    [
        ("same", "same", 100, "identical"),
        ("x" * 60 + "a", "x" * 60 + "b", 50, "cut_identical"),
        ("a", "b", 6, "cut_away"),
        ("a" * 60, "b" * 60, 50, "truncated"),
    ],
)
def test_a_pair_that_loses_something_is_counted_once(chosen, rejected, max_length, count):
    counts = collections.Counter()
    found = read({"prompt": "hello", "chosen": chosen, "rejected": rejected}, counts, max_length=max_length)
    assert counts[count] == 1 and len(found) == 2 * (count == "truncated")
    assert sum(counts[name] for name in ("identical", "cut_identical", "cut_away", "truncated")) == 1


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "completion": "b"}, "no chosen reply. Give it chosen and rejected"),
        ({"prompt": "a", "chosen": "b", "rejected": " "}, "no rejected reply. Fill it in"),
        ({"Frage": "a", "chosen": "yes", "rejected": "no"}, "it has no prompt"),
        ({"prompt": "", "chosen": "The one", "rejected": "The other"}, "prompt column is empty"),
        ({"chosen": [GOOD], "rejected": [BAD]}, "it has no prompt"),
        ({"chosen": [user("a"), GOOD], "rejected": [user("b"), BAD]}, "part at message 1"),
        ({"prompt": "b", "chosen": [*PROMPT, GOOD], "rejected": [BAD]}, "part at message 2"),
        ({"messages": [*PROMPT, GOOD], "chosen": "the answer", "rejected": "no"}, "messages end with a reply"),
        ({"prompt": "a", "chosen": repr([GOOD]), "rejected": repr([BAD])}, "must be JSON"),
        ({"prompt": "a", "completion": "b", "label": 0.5}, "label is not true or false"),
        ({"prompt": "a", "chosen": "b", "rejected": "c", "weight": 2}, "weights other than 0 and 1"),
    ],
)
def test_a_bad_row_is_explained(row, message):
    with pytest.raises(BadRow, match=message):
        read(row)


@pytest.mark.parametrize("columns", [{"chosen": "response", "rejected": "response"}, {"rejected": "response"}])
def test_one_column_cannot_be_both_sides(columns):
    with pytest.raises(BadRow, match="one column would be both of its sides"):
        read({"prompt": "a", "response": "b"}, columns=columns)


def test_a_table_with_a_title_gives_the_same_rows(tmp_path):
    with (tmp_path / "pairs.csv").open("w", newline="") as file:
        sides = [json.dumps([*PROMPT, reply]) for reply in (GOOD, BAD)]
        csv.writer(file, delimiter=";").writerows([["Ratings"], ["CHOSEN", "Rejected"], [], sides])
    options, chats = prepare(train_dataset=tmp_path / "pairs.csv")
    rows, _ = load_datasets(options, PairFormat.extend(chats, takes_rated=False), None, World())
    found = [(chats.tokenizer.decode(own.input_ids), own.is_rejected) for own in rows.samples(0)]
    assert found == [(text, is_rejected) for text, _, is_rejected in fine_tune(PROMPT, [GOOD], [BAD])]
