"""Rows as prompts, the built-in rewards, and users' functions under TRL's calling convention."""

import json
import sys
import types

import numpy as np
import pytest
from support import tiny

from shardtune.data.reward_rows import RewardRow, make_reward_row
from shardtune.data.tokenizer import load_chat_format
from shardtune.data.turns import TurnCutter
from shardtune.errors import UserError
from shardtune.files.faults import BadRow, collect_notes
from shardtune.files.prompt_rows import drop_last_reply, to_chat
from shardtune.inference.answers import find_last_number
from shardtune.inference.decoding import decode_reply
from shardtune.inference.reward_options import RewardOptions
from shardtune.inference.rewards import Rewards, TrainerState
from shardtune.options.data import DataOptions
from shardtune.options.parse import parse_options

ASK, SAY = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
OTHER = ASK | {"content": "something else"}
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 2, "b": "x"}}}]}


@pytest.fixture(scope="module")
def chat_format(tmp_path_factory):
    tiny.make_tokenizer().save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return load_chat_format(str(folder), DataOptions(sample_format="chatml"))


@pytest.fixture
def score(chat_format, tmp_path, monkeypatch):
    """score(names, rows, texts, source) gives each row the same replies. One that ends in ... is cut."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    cutter = TurnCutter(chat_format.text, chat_format.template, "template")

    def run(names, rows, texts, source="", weights=(), protected=False):
        (tmp_path / "own.py").write_text(source)
        rows = [
            make_reward_row(f"line {number}", protected, row, {}, to_chat(row, {}, protected, {}), cutter)
            for number, row in enumerate(rows, 1)
        ]
        rows = [RewardRow(*json.loads(json.dumps(row))) for row in rows]
        ids = [text[:-3] if text.endswith("...") else f"{text}<|im_end|>" for text in texts]
        group = [decode_reply(chat_format.text.encode(text), [258], chat_format) for text in ids]
        return Rewards(names, weights, chat_format).score(rows, [group] * len(rows), TrainerState(3, 10))

    yield run
    sys.modules.pop("own", None)


@pytest.mark.parametrize(
    ("row", "columns", "messages", "prompt", "answer"),
    [
        ({"prompt": "Q"}, {}, [ASK], "Q", None),
        ({"question": "Q", "answer": 4}, {}, [ASK], "Q", "4"),
        ({"problem": "Q", "solution": "since", "answer": "A"}, {}, [ASK], "Q", "A"),
        ({"prompt": "Q", "question": "q", "ground_truth": "A", "choices": ["A", "B"]}, {}, [ASK], "Q", "A"),
        ({"prompt": "Q", "label": False}, {}, [ASK], "Q", "false"),
        ({"prompt": "Q", "answer": ["A", "B"]}, {}, [ASK], "Q", None),
        ({"prompt": [ASK], "question": "q", "context": "c", "messages": [SAY], "answer": "A"}, {}, [ASK], [ASK], "A"),
        ({"prompt": [ASK], "chosen": [SAY], "rejected": [SAY]}, {}, [ASK], [ASK], None),
        ({"prompt": [ASK], "completion": [SAY]}, {}, [ASK], [ASK], "A"),
        ({"prompt": [ASK], "completion": [SAY], "context": "c"}, {}, [ASK], [ASK], "A"),
        ({"prompt": [ASK], "completion": [SAY, ASK, SAY | {"content": "B"}]}, {}, [ASK], [ASK], "A"),
        ({"prompt": [ASK], "messages": [OTHER, SAY], "gold": "B"}, {"completion": "gold"}, [ASK], [ASK], "B"),
        ({"prompt": [ASK], "input": "c", "rule": {"is": 4}}, {"completion": "rule.is"}, [ASK], [ASK], "4"),
        ({"prompt": [OTHER], "ask": "Q", "gold": "A"}, {"prompt": "ask", "completion": "gold"}, [ASK], "Q", "A"),
        ({"prompt": "Q", "messages": [OTHER, SAY], "solution": "B"}, {}, [ASK], "Q", "B"),
        ({"prompt": "Q", "messages": [ASK, SAY]}, {}, [ASK], [ASK], "A"),
        ({"prompt": "Q", "context": "Q", "answer": "A"}, {}, [ASK], "Q", "A"),
        ({"prompt": "Q", "inputs": [[1, 2]], "outputs": [3]}, {}, [ASK], "Q", None),
        ({"question": "Q", "answer": "no", "label": False}, {}, [ASK], "Q", "no"),
        ({"messages": [ASK]}, {}, [ASK], [ASK], None),
        ({"messages": [ASK, SAY]}, {}, [ASK], [ASK], "A"),
        ({"messages": [ASK, SAY], "answer": "B"}, {}, [ASK], [ASK], "B"),
        ({"conversations": [ASK, SAY, ASK]}, {}, [ASK, SAY, ASK], [ASK, SAY, ASK], None),
        ({"text": "Q", "intent": "A"}, {"prompt": "text", "completion": "intent"}, [ASK], "Q", "A"),
        ({"record": {"ask": "Q"}}, {"prompt": "record.ask"}, [ASK], "Q", None),
    ],
)
def test_a_row_gives_its_prompt_and_its_answer(chat_format, row, columns, messages, prompt, answer):
    with collect_notes(notes := {}):
        chat = to_chat(row, columns, False, {})
    told = make_reward_row("", False, row, columns, chat, TurnCutter(chat_format.text, chat_format.template, "drop"))
    assert (drop_last_reply(chat).messages, chat.weight, notes) == (messages, 1, {})
    assert (told.prompt, told.answer) == (prompt, answer)
    assert told.columns == {key: value for key, value in row.items() if key not in ("prompt", "completion")}


@pytest.mark.parametrize(
    ("row", "columns", "message"),
    [
        ({"text": "Q"}, {}, "plain text"),
        ({"prompt": ""}, {}, "prompt"),
        ({"prompt": [ASK, SAY]}, {}, "ends with an assistant's message"),
        ({"messages": [SAY]}, {}, "no prompt"),
        ({"question": "Q", "choices": ["A", "B"], "answer": 0}, {}, "choices, which its prompt would not show"),
        ({"prompt": "Q", "gold": "A"}, {"completion": "glod"}, "no column glod"),
        ({"prompt": [ASK], "gold": "A"}, {"completion": "glod"}, "no column glod"),
        ({"prompt": [ASK], "image": "a.png"}, {}, "image content"),
    ],
)
def test_a_row_without_a_whole_prompt_is_refused(row, columns, message):
    with pytest.raises(BadRow, match=message):
        drop_last_reply(to_chat(row, columns, False, {}))


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("2 + 3 = <<2+3=5>>5\n#### 1,234", 1234), ("#### 72 (6 x 12)", 72), ("#### 1. Add\nIt is 9.", 9),
        ("It is -3.50.", -3.5), ("−7", -7), ("owes -$1,000,000.25", -1000000.25), ("10-4", 4), ("1,2,3", 3),
        ("12,3456", 3456), ("about .5", 0.5), ("so...5", 5), ("3/4", 0.75), (r"\boxed{-\frac{1}{2}}", -0.5),
        (r"10{,}000", 10000), ("2.5e3", 2500), ("<think>8</think> none", None), ("", None),
    ],
)  # fmt: skip
def test_the_last_number(text, number):
    assert find_last_number(text) == number


def test_built_in_rewards(score):
    texts = ["<think>5</think> 18\n", "I get 18.0", "18...", "19"]
    scores = score(["exact_match", "last_number"], [{"question": "Q", "answer": 18}], texts, weights=["2", "0.5"])
    assert scores.total.tolist() == [[2.5, 0.5, 0, 0]]
    spell = '<tool_call>\n{{"name": "{}", "arguments": {{"b": "x", "a": {}}}}}\n</tool_call>'.format
    texts = [spell("add", 2.0), spell("add", 3), spell("sub", 2), "A", spell("add", 2) + "..."]
    scores = score(["tool_call_match"], [{"messages": [ASK, CALL]}, {"messages": [ASK, SAY]}], texts)
    assert scores.total.tolist() == [[1, 0, 0, 0, 0], [0, 0, 0, 1, 0]]
    with pytest.raises(UserError, match=r"line 2: the reward last_number .* holds no number"):
        score(["last_number"], [{"prompt": "Q", "answer": "1"}, {"prompt": "Q", "answer": "one"}], ["1"])


@pytest.mark.parametrize("answer", ["12,5", "1.234,5 €", "1\xa0234", "(3)", "3-", "2024-01-02"])
def test_an_answer_that_would_be_misread_is_refused(score, answer):
    with pytest.raises(UserError, match=r"line 1: .* not one plain number"):
        score(["last_number"], [{"prompt": "Q", "answer": answer}], ["5"])


FUNCTIONS = """
import asyncio, dataclasses, functools, pickle
from trl.rewards import get_repetition_penalty_reward, get_soft_overlong_punishment, think_format_reward
from neighbour_of_own import SCALE

repeats, overlong = get_repetition_penalty_reward(2), get_soft_overlong_punishment(20, 15)

def _weigh(prompts, completions, level, trainer_state, log_metric, log_extra, scale, **kwargs):
    log_metric("calls", 2), log_extra("level", level), pickle.dumps(_weigh)
    return [
        None if n is None else scale * n * trainer_state.global_step + len(p[0]["content"] + c[0]["content"])
        for p, c, n in zip(prompts, completions, level)
    ]

weigh = functools.partial(_weigh, scale=SCALE)

class Judge:
    async def __call__(self, completion_ids, **kwargs):
        await asyncio.sleep(0)
        return [ids[-1] + len(kwargs) for ids in completion_ids]

judge = Judge()
"""


def test_functions_give_what_they_give_in_trl(score, chat_format, tmp_path):
    import asyncio
    import threading

    from trl import GRPOTrainer

    (tmp_path / "neighbour_of_own.py").write_text("SCALE = 10")
    names = ["think_format_reward", "repeats", "overlong", "weigh", "judge"]
    rows = [{"prompt": [ASK], "level": 2}, {"prompt": [ASK | {"content": "Why?"}], "level": None}]
    texts = ["<think>a</think>b", "abababab", "ab..."]
    scores = score([f"own.py:{name}" for name in names], rows, texts, FUNCTIONS)

    threading.Thread(target=(loop := asyncio.new_event_loop()).run_forever, daemon=True).start()
    trainer = types.SimpleNamespace(
        accelerator=types.SimpleNamespace(device="cpu", is_main_process=False),
        args=types.SimpleNamespace(report_to=[]),
        state=types.SimpleNamespace(global_step=3), environments=None, async_loop=loop, reward_func_names=names,
        reward_funcs=[getattr(sys.modules["own"], name) for name in names], reward_processing_classes=[None] * 5,
        _log_completion_extra=lambda *_: None, _log_metric=lambda *_: None,
    )  # fmt: skip
    ids = [chat_format.text.encode(text[:-3] if text.endswith("...") else f"{text}<|im_end|>") for text in texts] * 2
    decoded = chat_format.tokenizer.batch_decode(ids, skip_special_tokens=True)
    inputs, completions = [row for row in rows for _ in texts], [[SAY | {"content": text}] for text in decoded]
    expected = GRPOTrainer._calculate_rewards(trainer, inputs, [row["prompt"] for row in inputs], completions, ids)
    loop.call_soon_threadsafe(loop.stop)
    assert list(scores.by_reward) == names and scores.metrics == {"calls": 2}
    np.testing.assert_allclose(np.stack(list(scores.by_reward.values()), -1).reshape(6, 5), expected, 1e-6)
    np.testing.assert_allclose(scores.total.ravel(), expected.nansum(1), 1e-6)


def test_a_text_prompt_gets_texts_and_a_missing_column_is_none(score):
    source = "def f(prompts, completions, n, **_): return [k and float(p + c == 'QA') for p, c, k in zip(prompts, completions, n)]"  # noqa: E501
    total = score(["own.py:f"], [{"prompt": "Q"}, {"prompt": "Q", "n": 1}], ["A", "B"], source).total
    np.testing.assert_array_equal(total, [[np.nan, np.nan], [1, 0]])


@pytest.mark.parametrize(
    "row", [{"prompt": "Q", "completion": "A"}, {"prompt": [ASK], "completion": [SAY]}, {"messages": [ASK, SAY]}]
)
def test_a_reply_that_is_marked_as_bad_is_no_answer(row):
    assert to_chat(row | {"label": False}, {}, False, {}).weight == 0


def test_a_row_without_the_mapped_columns_is_read_as_usual_so_that_sources_can_be_mixed():
    row, columns = {"prompt": [ASK], "question": "q", "answer": "A"}, {"prompt": "text", "completion": "intent"}
    assert to_chat(row, columns, False, {}).messages == [ASK, SAY]


def test_a_reward_that_changes_its_arguments_spoils_no_other_reply(score):
    source = (
        "def f(prompts, completions, cases, **_):\n"
        "    return [p.extend(c) or len(p) + own.pop() for p, c, own in zip(prompts, completions, cases)]\n"
        "g = f"
    )
    scores = score(["own.py:f", "own.py:g"], [{"prompt": [ASK], "cases": [10, 20]}], ["A", "B"], source)
    assert [own.tolist() for own in scores.by_reward.values()] == [[[22, 22]]] * 2


@pytest.mark.parametrize(
    "values", ["torch.tensor([1.0, 0])", "torch.tensor([[1], [0]])", "np.array([True, False])", "[np.float16(1), 0]"]
)
def test_a_reward_may_return_tensors_and_arrays(score, values):
    source = f"import torch, numpy as np\ndef f(**_): return {values}"
    assert score(["own.py:f"], [{"prompt": "Q"}], ["A", "B"], source).total.tolist() == [[1, 0]]


def test_a_tokenizers_own_parser_splits_a_reply_as_in_trl(score, chat_format, monkeypatch):
    from trl.chat_template_utils import qwen3_template

    monkeypatch.setattr(chat_format.tokenizer, "response_template", qwen3_template)
    source = (
        "def f(completions, **_): return [len(m['content']) + 10 * len(m['reasoning_content']) for m, in completions]"
    )
    assert score(["own.py:f"], [{"prompt": [ASK]}], ["<think>\nab\n</think>\n\nxyz"], source).total.tolist() == [[23]]


@pytest.mark.parametrize("protected", [False, True])
@pytest.mark.parametrize("kind", ["def", "async def"])
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("[int(p) for p in prompts]", r"line 2: the reward f raised ValueError.*own.py, line 1"),
        ("[1 if p != 'secret' else __import__('sys').exit(p) for p in prompts]", "line 2: the reward f raised"),
        ("[1 for p in prompts if p != 'secret']", "line 2: the reward f returned 0 values for 2 completions"),
        ("[float('nan' if p == 'secret' else p) for p in prompts]", "line 2: the reward f returned nan"),
        ("[-1e300 if p == 'secret' else 0 for p in prompts]", r"line 2: the reward f returned -1e\+300"),
        ("[p if p == 'secret' else 0 for p in prompts]", "line 2: the reward f returned a value of type str"),
        ("1.0", "line 1: the reward f returned no list"),
        ("[1, 1]", "line 1 and the 2 rows scored with it, .* returned 2 values for 6"),
    ],
)
def test_a_failure_names_the_reward_and_the_row(score, body, message, kind, protected):
    rows = [{"prompt": text} for text in ("1", "secret", "3")]
    with pytest.raises(UserError, match=message) as caught:
        score(["own.py:f"], rows, ["A", "B"], f"{kind} f(prompts, **_): return {body}", protected=protected)
    assert not protected or "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(solution, **_): ...", "cannot be called .*'solution'"),
        ("def f(completions): ...", r"needs \*\*kwargs"),
        ("def ff(): ...", "has no function f. Did you mean ff?"),
        ("raise SystemExit(0)", r"cannot load own.py, which calls exit"),
        ("import no_such_neighbour", "cannot load own.py .ModuleNotFoundError"),
    ],
)
def test_a_function_that_cannot_be_called_is_explained(score, source, message):
    with pytest.raises(UserError, match=message):
        score(["own.py:f"], [{"prompt": "Q"}], ["A"], source)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--reward exact", "Did you mean exact_match?"),
        ("--reward nowhere.py:f", "no file nowhere.py"),
        ("--reward exact_match exact_match", "twice"),
        ("--reward exact_match --reward_weights 1 2", "one number for each"),
        ("--reward exact_match last_number --reward_weights -1 nan", "finite"),
    ],
)
def test_options_are_checked(words, message):
    with pytest.raises(UserError, match=message):
        parse_options(RewardOptions, words.split())
