"""Rows that a chat template has rendered already get the tokens of their messages, with one template and one end."""

import pytest
from data.data_kit import Labeller, chat
from data.test_real_templates import NAMES, load_template, render
from preferences.test_pair_rows import read

from shardtune.errors import UserError
from shardtune.files.faults import BadRow
from shardtune.files.layouts import to_record

ASKED = "<|im_start|>user\nhello<|im_end|>\n"
HEADER, END = "<|im_start|>assistant\n", "<|im_end|>\n"
PROMPT = ASKED + HEADER


@pytest.mark.parametrize(
    ("prompt", "before", "after"),
    [
        (PROMPT, "", END),
        (PROMPT, "", ""),
        (PROMPT, "", "</s>"),
        (PROMPT.rstrip(), "", END.rstrip()),
        (ASKED, HEADER, END),
        (PROMPT, PROMPT, END),
        ("hello", PROMPT, END),
        ("hello", "", END),
        ("hello", "", "</s>"),
    ],
)
def test_pairs_ratings_and_completions_are_rendered_once(prompt, before, after):
    good, bad = (before + reply + after for reply in ("yes", "no"))
    expected = read({"prompt": "hello", "chosen": "yes", "rejected": "no"})
    assert [labels for _, labels, _ in expected] == ["yes<|im_end|>", "no<|im_end|>"]
    assert read({"prompt": prompt, "chosen": good, "rejected": bad}) == expected
    assert read({"prompt": prompt, "completion": bad, "label": False}) == expected[1:]
    assert read({"prompt": prompt, "completion": good}, as_pair=False) == expected[:1]


def test_whole_texts_get_one_end_token_and_earlier_replies_no_labels():
    history = f"{PROMPT}hi{END}{PROMPT}"
    expected = read({"prompt": chat("hello", "hi", "hello"), "chosen": "yes", "rejected": "no"})
    assert read({"chosen": f"{history}yes{END}", "rejected": f"{history}no{END}"}) == expected
    assert read({"prompt": history, "text": f"{history}yes{END}"}, as_pair=False) == expected[:1]
    assert read({"chosen": "<s>a b</s>", "rejected": "<s>a c</s>\n"}) == read({"chosen": "a b", "rejected": "a c"})
    assert read({"text": "a b</s>\n"}, as_pair=False) == read({"text": "a b"}, as_pair=False)


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"prompt": "<s>[INST] hello [/INST]"}, "another chat template"),
        ({"prompt": ASKED}, "no reply is opened"),
        ({"prompt": f"{PROMPT}hi{END}{ASKED}"}, "opens no reply"),
        ({"prompt": PROMPT, "system": "be brief"}, "have no place"),
    ],
)
def test_what_cannot_be_rendered_once_is_refused(row, reason):
    with pytest.raises(BadRow, match=reason):
        read(row | {"chosen": "yes", "rejected": "no"})


def test_a_quoted_chat_stays_text_and_a_rendered_one_is_not_served_again():
    label = Labeller()
    for prompt in (f"What is {PROMPT}", "<chat_log>\nAssistant: hi</chat_log>"):
        (sample,) = label(prompt=prompt, completion="a")
        assert sample.input_ids.tolist() == label(chat(prompt, "a"))[0].input_ids.tolist()
    (sample,) = label(chat(PROMPT, "a"))
    assert label.decode(sample.input_ids).count(ASKED) == 1 and label.decode(sample.input_ids).count(HEADER) == 2
    with pytest.raises(BadRow, match="rendered twice"):
        label.encoder.find_cutter(to_record({"prompt": PROMPT, "completion": "a"}, {}, False))


@pytest.mark.parametrize("name", NAMES)
def test_real_templates_are_applied_once(name):
    label, messages = Labeller(load_template(name), max_length=8192), chat("QUESTION one", "ANSWER one")
    (expected,) = label(messages)
    prompt, (reply,) = render(label.tokenizer, messages[:1], prompt=True), label.replies([expected])
    (sample,) = label(prompt=prompt, completion=reply)
    assert (sample.input_ids.tolist(), sample.trained.tolist()) == (
        expected.input_ids.tolist(),
        expected.trained.tolist(),
    )
    if HEADER not in prompt:
        with pytest.raises(UserError, match="already rendered"):
            Labeller()(prompt=prompt, completion=reply)
