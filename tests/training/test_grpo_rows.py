"""The rows of grpo.py: the prompt that the model gets, what the rewards are told, and the memory that replies need."""

import json
import re

import pytest
from support import reward_kit, tiny

import grpo
import mydataset
from shardtune.data.batching.dealing import Packing
from shardtune.data.batching.survey import survey_run
from shardtune.errors import UserError
from shardtune.grpo.api import GrpoOptions, Scorer, list_prompts
from shardtune.inference.sampler import Reply
from shardtune.options.parse import parse_options, spell_options
from shardtune.world import World

USER, SYSTEM = {"role": "user", "content": "Why?"}, {"role": "system", "content": "Be brief."}
ASKED = "<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n"
INSTRUCTED = f"<|im_start|>system\nBe brief.<|im_end|>\n{ASKED}"
OTHERS = {"level": 3, "cases": [{"in": 1.5, "out": None}], "label": False, "text é": "東京\u2028"}


@pytest.fixture
def load(models, tmp_path):
    """load(rows, **options) gives the options, and what `load_data` does. Rows that are a text are a CSV file."""

    def run(rows, **settings):
        path = tmp_path / ("rows.csv" if isinstance(rows, str) else "rows.jsonl")
        path.write_text(rows) if isinstance(rows, str) else tiny.write_rows(path, rows)
        usual = {"model_name_or_path": models(), "train_dataset": path, "reward": reward_kit.name("constant")}
        usual |= {"global_batch_size": 2, "max_new_tokens": 10}
        options = parse_options(GrpoOptions, spell_options(usual | settings))
        return options, *grpo.load_data(options, None, World())

    return run


@pytest.fixture
def tell(load, tmp_path):
    """tell(rows, **options) gives each row's prompt as the model gets it, and a reward's arguments for the reply Hi."""
    (tmp_path / "told.py").write_text(
        "import json\n"
        "def tell(trainer_state, log_metric, log_extra, **others):\n"
        f"    open({str(tmp_path / 'told.json')!r}, 'w').write(json.dumps(others))\n"
        "    return [0] * len(others['prompts'])\n"
    )

    def run(rows, **settings):
        options, plan, eval_sets, prompt_format = load(rows, reward=f"{tmp_path}/told.py:tell", **settings)
        tokenizer, scorer = prompt_format.tokenizer, Scorer(plan, eval_sets, prompt_format, False, options, World())
        found = []
        for row in map(plan.rows.samples, range(len(plan.rows))):
            scorer.score(row, [[Reply("Hi", True, tokenizer.encode("Hi<|im_end|>"))]], 0)
            told = {name: value for name, (value,) in json.loads((tmp_path / "told.json").read_text()).items()}
            del told["completion_ids"]
            found.append((tokenizer.decode(list_prompts(row)[0].token_ids), told))
        return found

    return run


@pytest.mark.parametrize(
    ("row", "settings", "text", "prompt"),
    [
        ({"prompt": "Why?", **OTHERS}, {}, ASKED, "Why?"),
        ({"prompt": [SYSTEM, USER], "question": "Why?", **OTHERS}, {}, INSTRUCTED, [SYSTEM, USER]),
        ({"question": "Why?", "answer": "So.\n#### 4"}, {}, ASKED, "Why?"),
        ({"question": "Why?", "answer": 4}, {"system_prompt": "Be brief."}, INSTRUCTED, "Why?"),
        ({"messages": [SYSTEM, USER, {"role": "assistant", "content": "So."}]}, {}, INSTRUCTED, [SYSTEM, USER]),
        ({"prompt": ASKED + "<think>", "level": 1}, {}, ASKED + "<think>", ASKED + "<think>"),
        ({"prompt": "TL;DR:"}, {"preformatted": True}, "TL;DR:", "TL;DR:"),
    ],
)
def test_the_model_gets_the_prompt_alone_and_a_reward_every_column(tell, row, settings, text, prompt):
    completion = "Hi" if isinstance(prompt, str) else [{"role": "assistant", "content": "Hi"}]
    others = {name: value for name, value in row.items() if name != "prompt"}
    assert tell([row], **settings) == [(text, others | {"prompts": prompt, "completions": completion})]


def test_a_table_with_mapped_columns(tell):
    ((text, told),) = tell(
        "text,category,rule\nWhy?,card,Be brief.\n", columns="prompt=text,completion=category,system=rule"
    )
    assert text == INSTRUCTED and (told["text"], told["category"], told["rule"]) == ("Why?", "card", "Be brief.")


def test_a_column_of_other_rows_is_none_whichever_row_is_scored_first(tell):
    first, second = (told for _, told in tell([{"prompt": "A?"}, {"prompt": "B?", "level": 2}]))
    assert (first["level"], second["level"]) == (None, 2)


def test_tools_are_shown_or_refused(tell):
    tools = [{"type": "function", "function": {"name": "ring", "parameters": {"type": "object", "properties": {}}}}]
    ((text, told),) = tell([{"prompt": [USER], "tools": tools}], sample_format="chatml")
    assert '"name": "ring"' in text and text.endswith(ASKED) and told["tools"] == tools
    with pytest.raises(UserError, match="line 1: the chat template ignores the list of tools"):
        tell([{"prompt": [USER], "tools": tools}])


def test_a_prompt_without_room_for_its_reply_is_counted(load, capsys):
    rows = [{"prompt": "Why?", "answer": "x" * 500}, {"prompt": "Why??"}, {"prompt": "?" * 9000}]
    assert len(load(rows, max_length=33)[1].rows) == 1  # the template adds 19 tokens
    assert "of 3 rows read, 2 dropped because the prompt and --max_new_tokens exceed" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"has no row to train or evaluate on.*Lower --max_new_tokens"):
        load(rows, max_length=33, max_new_tokens=11)


def test_a_row_that_a_built_in_reward_cannot_score_is_refused_before_training(load):
    rows = [{"prompt": "A?", "answer": "4"}, {"prompt": "B?", "answer": "four"}]
    assert len(load(rows, reward="exact_match")[1].rows) == 2
    with pytest.raises(UserError, match="line 2: its answer holds no number"):
        load(rows, reward="last_number")


def test_copies_differ_by_their_columns_and_a_prompt_is_held_out_whole(load):
    rows = [{"prompt": f"Why {n % 4}?", "level": n % 8} for n in range(16)]
    _, plan, eval_sets, _ = load(rows, deduplicate=True, eval_fraction=0.25)
    trained, held_out = ([own.samples(n)[0].row for n in range(len(own))] for own in (plan.rows, *eval_sets.values()))
    assert sorted(trained + held_out) == list(range(8)) and held_out[1:] == [held_out[0] + 4]


def test_frozen_rows_are_refused_since_they_have_no_columns(load, models, data, tmp_path):
    mydataset.main(["freeze", str(data / "train.jsonl"), f"--tokenizer_path={models()}", f"--output_dir={tmp_path}/f"])
    with pytest.raises(UserError, match="holds chats, which this script does not train on"):
        load([], train_dataset=tmp_path / "f")


def test_the_memory_plan_counts_every_reply_at_its_longest(load):
    rows = [{"prompt": "Why?", "answer": "x" * 500}, {"prompt": "How so?"}]
    options, plan, _, _ = load(rows, num_generations=3, max_new_tokens=40)
    largest, steps = survey_run(plan, {}, options.max_length, Packing("tree", 4096), World())
    num_tokens = (19 + 4) + (19 + 7) - 6 + 2 * 3 * 40  # the prompts share their first six
    assert largest == 19 + 7 + 40 and num_tokens <= steps.most <= 1.04 * num_tokens and steps.most_labels is None


def test_an_estimate_counts_the_replies_and_says_that_it_leaves_generating_out(load, models, tmp_path, capsys):
    load([{"prompt": "Why?"}])
    settings = {"model_name_or_path": models(), "train_dataset": tmp_path / "rows.jsonl", "max_new_tokens": 100}
    grpo.main(spell_options(settings | {"estimate": True}))
    assert re.search(r"(?s)984 in the rows, and 823 computed.*without generating", capsys.readouterr().out)


def test_inspect_shows_the_prompts_with_their_answers(load, models, tmp_path, capsys):
    rows = [{"prompt": "Why?", "answer": "So.", **OTHERS}, {"prompt": [SYSTEM, USER]}]
    options, plan, *_ = load(rows)
    words = ["inspect", "--prompts", tmp_path / "rows.jsonl", "--tokenizer_path", models(), "--max_new_tokens", 10]
    mydataset.main(words)
    shown = capsys.readouterr().out
    assert f"{ASKED}[[So.<|im_end|>]]" in shown and f"{INSTRUCTED}[[<|im_end|>]]" in shown
    mydataset.main([*words, "--json", "--reward", *options.reward])
    found = [json.loads(line)["input_ids"] for line in capsys.readouterr().out.splitlines()]
    assert found == [plan.rows.samples(row)[0].input_ids.tolist() for row in range(2)]
