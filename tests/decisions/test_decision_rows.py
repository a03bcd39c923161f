"""Reading decision rows, dealing them, and the metrics."""

import collections
import contextlib
import dataclasses
import io
import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import tiny

from shardtune.data.batching.dealing import Packing
from shardtune.decisions import scorer as commands
from shardtune.decisions.batches import deal_groups
from shardtune.decisions.encode import MARKERS, Branching, Group
from shardtune.decisions.metrics import Answers, fit_temperature, log_softmax, pad_scores
from shardtune.errors import UserError
from shardtune.world import World

ROW = {"description": "Sky?", "options": ["red", "blue", "green"], "label": 1}
TABLE = "text,category\n" + "".join(f"message {number},label {number % 9}\n" for number in range(200))


@pytest.fixture
def read(models, tmp_path):
    """Return each row's branches as text, with its label."""
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": list(MARKERS)})

    def inspect(content, *flags, name="rows.csv", raw=False):
        if isinstance(content, str):
            (path := tmp_path / name).write_text(content)
        else:
            path = tiny.write_rows(tmp_path / "rows.jsonl", content)
        with contextlib.redirect_stdout(io.StringIO()) as output:
            commands.run_inspect([str(path), f"--tokenizer_path={models()}", "--json", *flags])
        rows = [json.loads(line) for line in output.getvalue().splitlines()]
        return rows if raw else [(tokenizer.batch_decode(row["branches"]), row["label"]) for row in rows]

    return inspect


def test_a_branch_is_the_description_the_list_and_one_option(read):
    ((branches, label),) = read([ROW])
    trunk = "<|desc_begin|>Sky?<|desc_end|><|enum_begin|>red\nblue\ngreen<|enum_end|>"
    assert (branches, label) == ([f"{trunk}<|current_begin|>{option}<|current_end|>" for option in ROW["options"]], 1)
    assert (
        read([ROW], "--no_option_list")[0][0][0] == "<|desc_begin|>Sky?<|desc_end|><|current_begin|>red<|current_end|>"
    )


@pytest.mark.parametrize(
    "content",
    [
        [ROW | {"label": "blue"}],
        [{" Description": "Sky?", "OPTIONS": [" red", "blue ", "green"], "Label": 1.0}],
        [{"question": "Sky?", "choices": ROW["options"], "answer": "B"}],
        [{"question": "Sky?", "choices": {"text": ROW["options"], "label": ["1", "2", "3"]}, "answerKey": "2"}],
        [{"question": "Sky?", "options": {"A": "red", "B": "blue", "C": "green"}, "answer": "B"}],
        "question,option1,option2,option3,answer\nSky?,red,blue,green,2\n",
        "question,Answer A,Answer B,Answer C,answer\nSky?,red,blue,green,B\n",
        "Quiz\nquestion;A;B;C;D;answer\nSky?;red;blue;green;;b\n",
        'description,options,label\nSky?,"[""red"", ""blue"", ""green""]",1\n',
    ],
)
def test_other_layouts_give_the_same_tokens(read, content):
    assert read(content) == read([ROW])


def test_twelve_columns_give_twelve_options(read):
    ((branches, label),) = read(
        f"question,{','.join('ABCDEFGHIJKL')},answer\nWhich?,{','.join(map(str, range(50, 62)))},L\n"
    )
    assert (len(branches), label) == (12, 11)


def test_columns_can_be_named_and_a_context_leads_the_description(read):
    row = {"Frage": "Sky?", "Wahl": ROW["options"], "Nr": 1, "passage": "Look up."}
    expected = read([ROW | {"description": "Look up.\n\nSky?"}])
    assert read([row], "--columns=description=Frage,options=Wahl,label=Nr") == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"options": ["red"], "label": 0}, "at least two options"),
        ({"options": ["red", "blue", "red "]}, "options 0 and 2 (from 0) are duplicates"),
        ({"options": ["red", ""]}, "option 1 (from 0) is empty"),
        ({"label": 3}, "matches none of the 3 options"),
        ({"label": -1}, "matches none"),
        ({"label": "pink"}, "matches none"),
        ({"label": True}, "matches none"),
        ({"label": None}, "has no label"),
        ({"options": [1, 2, 3]}, "both one option's place and another's text"),
        ({"options": [1.0, 2.0, 3.0], "label": 1.0}, "both one option's place"),
        ({"options": {"A": "B", "B": "A"}, "label": "A"}, "both one option's place"),
        ({"description": " "}, "description is empty"),
        ({"options": ["a" * 1200, "b"]}, "leave the description no room"),
    ],
)
def test_a_bad_row_is_named_or_skipped_and_counted(read, capsys, change, message):
    with pytest.raises(UserError, match=r"rows\.jsonl, line 2: ") as error:
        read([ROW, ROW | change])
    assert message in str(error.value)
    assert len(read([ROW, ROW | change], "--skip_bad_rows")) == 1 and "1 skipped as bad" in capsys.readouterr().err


def test_marker_spellings_stay_text(read):
    text = "".join(MARKERS) + "<|im_end|>"
    (row,) = read([{"description": text, "options": [text, "b"], "label": 0}], raw=True)
    assert [token for token in row["branches"][0] if token > 255] == list(range(259, 265))


def test_a_long_group_loses_the_end_of_its_description_and_never_an_option(read, capsys):
    row = ROW | {"description": "0123456789" * 5}
    assert read([row], "--max_length=30") == read([ROW | {"description": "01234"}])
    assert "1 cut at --max_length" in capsys.readouterr().err
    assert len(read([row, ROW], "--max_length=30", "--overlong=drop")) == 1
    with pytest.raises(UserError, match="line 1: a branch has 75 tokens"):
        read([row], "--max_length=30", "--overlong=refuse")


def test_a_tables_labels_become_options_sampled_by_the_seed(read):
    assert {len(branches) for branches, _ in read(TABLE)} == {9}
    rows = read(TABLE, "--num_options=2-5")
    assert min(collections.Counter(len(branches) for branches, _ in rows)[count] for count in (2, 3, 4, 5)) > 30
    for number, (branches, label) in enumerate(rows):
        assert branches[label].endswith(f"label {number % 9}<|current_end|>") and len(set(branches)) == len(branches)
    assert rows == read(TABLE, "--num_options=2-5", name="b.csv") != read(TABLE, "--num_options=2-5", "--seed=1")
    with pytest.raises(UserError, match="more than the 9 labels"):
        read(TABLE, "--num_options=10")


def test_a_labels_file_names_a_tables_numbers(read, tmp_path):
    (tmp_path / "labels.txt").write_text("red\r\nblue\r\n\r\ngreen\r\n", encoding="utf-8-sig")
    flag = f"--labels_file={tmp_path / 'labels.txt'}"
    assert read("text,label\nSky?,1\nSky?,blue\n", flag) == read([ROW, ROW])
    with pytest.raises(UserError, match="line 2: the label matches none of the 3 labels"):
        read("text,label\nSky?,pink\n", flag)


def make_group(num_options=2, answer=0, length=3, **tags):
    options = [np.arange(10 + number, 11 + number + number % 3, dtype=np.int32) for number in range(num_options)]
    return Group(np.arange(length, dtype=np.int32), options, answer, tags)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.integers(2, 12), st.integers(1, 40)), min_size=1, max_size=9),
    st.sampled_from(["tree", "packed", "padded"]),
    st.integers(1, 3),
    st.integers(20, 400),
)
def test_each_branch_is_dealt_once_within_the_budget_and_split_groups_are_previewed(sizes, batching, size, budget):
    groups, branching = [make_group(count, 0, length) for count, length in sizes], Branching(range(90, 96), [9], True)
    works = [deal_groups(groups, branching, Packing(batching, budget), World(rank, size)) for rank in range(size)]
    assert len({(len(work.micro_batches), work.num_previews) for work in works}) == 1
    batches = [
        (number, batch) for work in works for number, batch in enumerate(work.micro_batches) if len(batch.targets)
    ]
    width = max(count for count, _ in sizes)
    slots = [number * width + place for number, (count, _) in enumerate(sizes) for place in range(count)]
    assert sorted(slot for _, batch in batches for slot in batch.targets.tolist()) == slots
    assert sum(batch.num_tokens for _, batch in batches) == works[0].num_computed_tokens
    for number, batch in batches:
        assert batch.num_tokens <= max(budget, *map(branching.measure_longest, groups))
        assert (batch.input_ids.flatten()[batch.prediction_positions] == 95).all()
        counts = collections.Counter((batch.targets // width).tolist())
        assert number < works[0].num_previews or all(sizes[group][0] == count for group, count in counts.items())


def test_the_micro_batches_of_a_slot_are_even():
    lengths, branching = (
        np.random.RandomState(0).lognormal(5, 0.7, 128).astype(int),
        Branching(range(90, 96), [9], True),
    )
    groups = [
        dataclasses.replace(make_group(), description=np.full(length, 100 + number, np.int32))
        for number, length in enumerate(lengths)
    ]
    steps = [deal_groups(groups, branching, Packing("tree", 2048), World(rank, 4)) for rank in range(4)]
    sizes = np.array([[batch.num_tokens for batch in step.micro_batches] for step in steps])
    assert sizes.max(0).sum() <= 1.03 * sizes.sum(1).mean()


def test_the_metrics_of_a_worked_example():
    groups = [make_group(language="en"), make_group(language="en", source="a"), make_group(language="en")]
    groups.append(make_group(4, 3, language="de"))
    scores = pad_scores([np.log(row) for row in ([0.75, 0.25], [0.75, 0.25], [0.25, 0.75], [0.55, 0.15, 0.15, 0.15])])
    answers = Answers.of(groups, collections.Counter(en=1, de=3, fr=50), hides_names=False)
    assert answers.measure(scores, 1e9) == pytest.approx({
        "loss": -math.log(0.75 * 0.75 * 0.25 * 0.15) / 4, "accuracy": 1 / 2, "chance_accuracy": 1.75 / 4,
        "calibration_error": (0.25 + 0.55) / 4, "fitted_calibration_error": (0.5 + 0.25) / 4,
        "macro_accuracy": 1 / 3, "weighted_accuracy": 1 / 6, "accuracy/options/2": 2 / 3, "accuracy/options/4": 0,
        "accuracy/language/en": 2 / 3, "accuracy/language/de": 0,
        "accuracy/source/a": 1, "accuracy/source/unknown": 1 / 3,
    })  # fmt: skip


def test_the_fitted_temperature_undoes_overconfidence():
    random = np.random.RandomState(0)
    true = pad_scores([random.randn(2 + row % 4) * 2 for row in range(4000)])
    labels = np.array([random.choice(5, p=row) for row in np.exp(log_softmax(true))])
    assert fit_temperature(3 * true, labels) == pytest.approx(3, rel=0.06)
