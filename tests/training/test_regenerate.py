"""`infer.py regenerate` on bare prompts, with rewards, with adapters, and what training makes of its rows."""

import collections
import json
import sys
from pathlib import Path

import peft
import pytest
import torch
import trl
from support import plain, tiny

import infer
from shardtune.data.pairs import PairFormat
from shardtune.data.sample import LABEL, TOKEN
from shardtune.data.tokenizer import load_chat_format, make_chat_format
from shardtune.errors import UserError
from shardtune.files.rows import Row
from shardtune.inference import regenerate
from shardtune.options.data import DataOptions
from shardtune.options.parse import spell_options

ASK, SAY = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
REWARD = """
seen = []
def first(completions, completion_ids, kind, **_):
    seen.extend(zip(completions, completion_ids))
    return [{"free": ids[0], "tied": 1, "none": None}[own] for ids, own in zip(completion_ids, kind)]
"""


@pytest.fixture
def run(models, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "scoring.py").write_text(REWARD)

    def run_once(rows, **settings):
        (output := tmp_path / "out.jsonl").unlink(missing_ok=True)
        settings = {"model_name_or_path": models(), "max_new_tokens": 4, "seed": 0, "output": output} | settings
        dataset = tiny.write_rows(tmp_path / "in.jsonl", rows)
        infer.COMMANDS["regenerate"](spell_options(settings | {"dataset": dataset}))
        return [json.loads(line) for line in output.read_bytes().splitlines()]

    yield run_once
    sys.modules.pop("scoring", None)


def read_labels(chat_format, row):
    (tokens,) = chat_format.make_encoder(DataOptions(max_length=999), []).encode(Row(0, "", row), collections.Counter())
    return chat_format.tokenizer.decode([token & TOKEN for token in tokens if token & LABEL])


def test_bare_prompts_are_answered_and_the_output_can_be_rewritten(run, models, capsys):
    rows = [{"prompt": "Q"}, {"messages": [ASK]}, {"messages": [ASK, SAY]}, {"prompt": "Q" * 256}]
    written = run([*rows, {"prompt": [ASK, SAY, ASK]}], model_name_or_path=models("gpt2"))
    assert written[0] == written[1] == written[2] and written[0]["messages"][1]["is_cut"]
    assert written[3]["messages"][:3] == [ASK, SAY | {"weight": 0}, ASK] and len(written[3]["messages"]) == 4
    assert "Wrote 4 rows" in (said := capsys.readouterr().err) and "1 prompts left out" in said
    assert run(written, model_name_or_path=models("gpt2")) == written


def test_the_best_and_the_worst_are_written_and_ties_are_counted(run, models, tmp_path, capsys):
    rows = [{"prompt": "Q", "kind": kind} for kind in ("tied", "free", "none")]
    settings = {"reward": f"{tmp_path}/scoring.py:first", "num_generations": 4}
    tied, best = run(rows, **settings)
    (worst_text, worst_ids), *_, (best_text, best_ids) = sorted(sys.modules["scoring"].seen[4:8], key=lambda x: x[1])
    assert (best["messages"][1]["content"], best["reward"], tied["reward"]) == (best_text, best_ids[0], 1)
    (pair,) = run(rows, pairs=True, part_rows=1, batch_size=3, **settings)
    assert (pair["prompt"], pair["chosen"]) == ([ASK], best["messages"][1:])
    assert (pair["rejected"][0]["content"], pair["rejected_reward"]) == (worst_text, worst_ids[0])
    assert "1 rows make no pair, since their replies tie; 1 rows left out" in capsys.readouterr().err
    pairs = PairFormat.extend(load_chat_format(str(models()), DataOptions()), takes_rated=False)
    assert read_labels(pairs, pair) == best_text + worst_text


def test_a_system_prompt_opens_a_bare_prompt_and_is_no_column(run, tmp_path):
    (tmp_path / "scoring.py").write_text(
        "def f(prompts, completions, completion_ids, trainer_state, log_metric, log_extra): return [1, 2]"
    )
    written = run([{"prompt": "Q"}, {"prompt": [ASK]}], system_prompt="S", reward=f"{tmp_path}/scoring.py:f")
    assert [row["messages"][:2] for row in written] == [[{"role": "system", "content": "S"}, ASK]] * 2


def test_a_failed_reward_loses_no_part_and_can_be_mended(run, tmp_path):
    rows = [{"prompt": "Q", "kind": kind} for kind in ("free", "new")]
    settings = {"reward": f"{tmp_path}/scoring.py:first", "num_generations": 2, "part_rows": 1}
    with pytest.raises(UserError, match=r"in\.jsonl, line 2: the reward first raised KeyError"):
        run(rows, **settings)
    (tmp_path / "scoring.py").write_text(REWARD.replace('"tied": 1', '"new": -10'))
    assert run(rows, **settings)[1]["reward"] == -10 and len(sys.modules["scoring"].seen) == 2


def test_parts_of_version_1_keep_their_numbering(run, tmp_path, monkeypatch):
    """It skipped the bare prompt, so its first part holds the second row."""
    rows = [{"prompt": "bare"}, {"prompt": "a", "completion": "A"}, {"prompt": "b", "completion": "B"}]
    settings = {"part_rows": 1, "skip_bad_rows": True}
    monkeypatch.setattr(regenerate.shutil, "rmtree", lambda _: None)
    whole = run(rows, **settings)
    folder = tmp_path / "out.jsonl.parts"
    (folder / "000001").replace(folder / "000000")
    (folder / "000002").unlink()
    begun = json.loads((folder / "settings.json").read_text())
    new = ("version", "--reward", "--reward_weights", "--num_generations", "--pairs")
    (folder / "settings.json").write_text(json.dumps({key: begun[key] for key in begun.keys() - new}))
    with pytest.raises(UserError, match="another --reward"):
        run(rows, reward="exact_match", **settings)
    assert run(rows, **settings) == whole[1:]


ADAPTERS = {
    "dora": peft.LoraConfig(target_modules=["q_proj", "lm_head"], use_dora=True, init_lora_weights=False),
    "alora": peft.LoraConfig(target_modules=["v_proj"], alora_invocation_tokens=[258], init_lora_weights=False),
    "ia3": peft.IA3Config(init_ia3_weights=False),
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_of_any_kind_answers_as_in_peft(run, models, tmp_path, kind):
    torch.manual_seed(0)
    ADAPTERS[kind].task_type = "CAUSAL_LM"
    model, tokenizer = peft.get_peft_model(plain.load(models()), ADAPTERS[kind]).eval(), tiny.make_tokenizer()
    model.save_pretrained(tmp_path / "adapter")
    rows = [{"prompt": "Q"}, {"prompt": "A longer one"}]
    written = run(rows, model_name_or_path=tmp_path / "adapter")
    for row in written:
        prompt = tokenizer.apply_chat_template(row["messages"][:1], add_generation_prompt=True, return_tensors="pt")
        reply = model.generate(**prompt, max_new_tokens=4)[0, prompt["input_ids"].shape[1] :]
        assert row["messages"][1]["content"] == tokenizer.decode(reply).removesuffix("<|im_end|>")


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3"])
@pytest.mark.parametrize("text", ["It is", "<think>\nSo.\n</think>\n\nIt is"])
def test_training_does_not_teach_the_end_of_a_cut_reply(name, text):
    template = (Path(trl.__file__).parent / f"chat_templates/{name}.jinja").read_text()
    chat_format = make_chat_format(tiny.make_tokenizer(template), DataOptions())
    whole, cut = ({"messages": [ASK, SAY | {"content": text, "is_cut": is_cut}]} for is_cut in (False, True))
    assert read_labels(chat_format, whole) == read_labels(chat_format, cut) + "<|im_end|>"


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_thinking_2507", "qwen3_5_think", "deepseek_r1_distill"])
@pytest.mark.parametrize("text", ["Let me", "So.\n</think>\n\nIt is"])
def test_cut_reasoning_trains_as_it_was_sampled_whether_or_not_the_template_opens_it(name, text):
    template = (Path(trl.__file__).parent / f"chat_templates/{name}.jinja").read_text()
    chat_format = make_chat_format(tiny.make_tokenizer(template), DataOptions())
    cut = SAY | {"content": f"<think>\n{text}", "is_cut": True}
    opened = "<think>\n" if chat_format.template.generation_prompt.endswith("<think>\n") else ""
    assert opened + read_labels(chat_format, {"messages": [ASK, cut]}) == cut["content"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_generations": 2}, "needs a --reward"),
        ({"pairs": True, "reward": "exact_match"}, "needs replies to choose from"),
        ({"num_generations": 2, "reward": "exact_match", "temperature": 0}, "the same reply"),
        ({"reward": "exact_match"}, "line 1: exact_match finds no answer"),
    ],
)
def test_what_cannot_work_is_refused(run, settings, message):
    with pytest.raises(UserError, match=message):
        run([{"prompt": "Q"}], **settings)
