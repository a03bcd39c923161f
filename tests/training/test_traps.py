"""No line of sft.py is a trap: removing or moving a call changes nothing that matters, or fails by step 1."""

import itertools
import re

import pytest
import torch
from support import groups, mutants, tiny
from support.ranks import ROOT

MUTANTS = dict(mutants.list_mutants())
AFTER_THE_LOOP = ("save_model(", "evaluate = ", "state_dict = ", "exporter.save_", "if exporter.")


@pytest.fixture(scope="module")
def attempt(ranks, defaults, models, data, tmp_path_factory):
    """A run in which each line has work to do. It starts afresh, or goes on from step 1 of the script as it is."""
    settings = defaults | {
        "model_name_or_path": models("llama", torch.float16, num_hidden_layers=1), "dtype": "fp16", "lora": True,
        "eval_dataset": data / "val.jsonl", "eval_on_start": True, "eval_steps": 1, "keep_best": True,
        "global_batch_size": 2, "max_steps": 2, "save_steps": 1, "save_merged": True, "lr_scheduler_type": "linear",
        "freeze_parameters": "mlp", "added_tokens": "<new>", "micro_batch_tokens": 200, "lora_alpha": 1,
    }  # fmt: skip
    folder, numbers = tmp_path_factory.mktemp("traps"), itertools.count()

    def run(source, resumes):
        script = folder / f"{next(numbers)}.py"
        script.write_text(source)
        own = {"output_dir": script.with_suffix(""), "resume": folder / "0/step_1" if resumes else None}
        return ranks[1].call(mutants.run_mutant, settings | own, script)[0]

    return run


@pytest.fixture(scope="module")
def expected(attempt):
    runs = {resumes: attempt((ROOT / "sft.py").read_text(), resumes) for resumes in (False, True)}
    assert [run[:2] for run in runs.values()] == [(None, 2), (None, 1)]
    assert runs[False][2]["step_2"] != runs[False][2]["step_1"], "the second step must not overflow"
    return {resumes: outcome for resumes, (_, _, outcome) in runs.items()}


@pytest.mark.parametrize("name", MUTANTS)
def test_a_mutant_does_the_same_or_fails_by_step_1_with_its_cause(attempt, expected, name):
    for resumes in (False, True):
        error, num_steps_begun, outcome = attempt(MUTANTS[name], resumes)
        if error:
            assert num_steps_begun <= 1 or name.startswith(AFTER_THE_LOOP), error  # those can only fail at the end
            return
        assert outcome == expected[resumes]


@pytest.mark.parametrize(
    ("script", "old", "new", "message"),
    [
        ("draft", "drafts.start_draft(", "print(", "Call start_draft"),
        ("decide", "decisions.preview_split_groups(model, step, world)", "step", "through preview_split_groups"),
        ("sft", "checkpoints.full_state_dict(evaluate)", "exporter.full_state_dict()", "not the best step"),
        ("sft", "options, folder, generations)", "options, folder)", "Give RunLog the Generations"),
    ],
)
def test_a_call_that_is_left_out_of_an_expression_is_missed(train, data, tmp_path, script, old, new, message):
    (copy := tmp_path / "copy.py").write_text((ROOT / f"{script}.py").read_text().replace(old, new))
    settings = {
        "draft": {"method": "medusa", "lora_r": None, "lora_dropout": None},
        "decide": {"train_dataset": tiny.write_rows(tmp_path / "groups.jsonl", groups.make_rows([3] * 4))},
        "sft": {"eval_dataset": data / "val.jsonl", "eval_steps": 1, "keep_best": True, "eval_generations": 1},
    }[script]
    train(script=copy, fails=message, learning_rate=0, max_steps=2, **settings)


def test_the_mutants_cover_the_script():
    removed = " ".join(name for name in MUTANTS if name.endswith("removed"))
    for call in ("require_same_model", "Checkpoints", "start_adapter", "save_if_due", "log.write(", "accepts"):
        assert call in removed


def test_the_script_uses_few_names_of_the_package():
    assert len(set(re.findall(r"\bst\.(\w+)", (ROOT / "sft.py").read_text()))) <= 40
