"""--revision, against a cache of the Hub in which a branch moves."""

import json
import shutil

import pytest
from support import faults, groups, pairs, plain, tiny, toy
from support.runs import read_weights

import infer
from shardtune.inference.load import ServingOptions, load_trained

NAME, OLD, NEW = "owner/name", "a" * 40, "b" * 40


@pytest.fixture
def hub(models, tmp_path):
    """hub(commit) points main at it, and returns the options of a run. Weights, config and template all differ."""
    repository = tmp_path / "hub/models--owner--name"
    shutil.copytree(models("llama", num_hidden_layers=4), repository / "snapshots" / OLD)
    shutil.copytree(models("qwen3"), newer := repository / "snapshots" / NEW)
    tiny.make_tokenizer("Hello. " + tiny.CHATML).save_pretrained(newer)
    (repository / "refs").mkdir()
    (repository / "refs/v1").write_text(OLD)

    def point(commit):
        (repository / "refs/main").write_text(commit)
        return {"model_name_or_path": NAME, "faults": [(faults.use_hub_cache, repository.parent)], "save_steps": 1}

    return point


def test_a_resumed_run_keeps_its_commit_when_main_moves(train, hub):
    first = train(2, global_batch_size=5, **hub(OLD))
    assert first.config["options"]["revision"] == OLD
    shutil.move(first.folder / "step_2", expected := first.folder.with_suffix(".expected"))
    resumed = train(2, global_batch_size=5, output_dir=first.folder, resume=True, revision="main", **hub(NEW))
    assert resumed.config["options"]["revision"] == OLD and "after step 1" in resumed.output
    plain.assert_close(resumed.weights(), read_weights(expected), 0)
    train(2, global_batch_size=5, resume=first.folder / "step_1", revision=NEW, fails="Cannot resume", **hub(NEW))


def test_a_damaged_checkpoint_does_not_choose_the_commit(train, hub):
    folder = train(global_batch_size=5, **hub(OLD)).folder
    state = folder / "step_2/state/state.json"
    state.write_text(state.read_text().replace(OLD, "c" + OLD[1:]))  # one bit
    resumed = train(global_batch_size=5, output_dir=folder, resume=True, **hub(NEW))
    assert "state.json is damaged" in resumed.output and "after step 1" in resumed.output
    card = (folder / "final/README.md").read_text()
    assert f"base_model: {NAME}\n" in card and OLD in card


def test_a_checkpoint_without_a_commit_resumes_by_revision(train, hub):
    settings = hub(OLD)
    settings["faults"].append((faults.find_no_commit,))
    checkpoint = train(global_batch_size=5, **settings).folder / "step_1"
    train(global_batch_size=5, resume=checkpoint, fails="Cannot resume", **hub(NEW))
    assert train(global_batch_size=5, resume=checkpoint, revision="v1", **hub(NEW)).column("step") == [1, 2]


def test_an_adapter_is_served_on_the_commit_that_it_was_trained_on(train, hub, models):
    settings = hub(NEW)
    run = train(lora=True, revision="v1", save_merged=True, max_steps=1, **settings)
    assert json.loads((run.folder / "final/adapter_config.json").read_text())["revision"] == OLD
    with faults.use_hub_cache(None, None, settings["faults"][0][1]):
        assert load_trained(ServingOptions(model_name_or_path=str(run.folder / "final"))).config.model_type == "llama"
        infer.main(["chat", "--model_name_or_path", NAME, "--revision", "v1", "--prompt", "Hi", "--max_new_tokens=1"])


def test_a_starting_adapter_brings_the_commit_of_its_base(train, hub):
    adapter = train(lora=True, lora_init="standard", max_steps=1, **hub(OLD)).folder / "final"
    assert train(init_adapter=adapter, max_steps=1, **hub(NEW)).config["options"]["revision"] == OLD
    train(init_adapter=adapter, revision="main", fails="adapter", **hub(NEW))


@pytest.mark.parametrize("is_adapter", [False, True])
def test_a_resumed_run_keeps_its_teacher_s_commit(train, hub, models, is_adapter):
    teacher = train(lora=True, max_steps=1, **hub(OLD)).folder / "final" if is_adapter else NAME
    settings = {"script": "distill", "model_name_or_path": models(), "teacher_model_name_or_path": teacher}
    first = train(global_batch_size=5, **hub(OLD) | settings)
    resumed = train(global_batch_size=5, resume=first.folder / "step_1", **hub(NEW) | settings)
    assert resumed.config["options"]["teacher_revision"] == OLD and resumed.column("loss") == first.column("loss")


def test_an_extended_run_keeps_its_reference_s_commit(train, hub, models, tmp_path):
    rows = tiny.write_rows(tmp_path / "pairs.jsonl", pairs.make_pairs(4))
    settings = {"script": "dpo", "model_name_or_path": models(), "train_dataset": rows, "global_batch_size": 2}
    settings |= {"ref_model_name_or_path": NAME}
    settings["resume"] = train(max_steps=1, **hub(OLD) | settings).folder / "step_1"
    run = train(extend=True, **hub(NEW) | settings)
    assert run.config["options"]["ref_revision"] == OLD and run.column("step") == [1, 2]
    train(max_steps=1, ref_revision=NEW, fails="not the one that this run began with", **hub(NEW) | settings)


@pytest.mark.parametrize("script", ["draft", "decide"])
def test_the_other_scripts_read_nothing_of_main(train, hub, tmp_path, script):
    rows = tiny.write_rows(tmp_path / "groups.jsonl", groups.make_rows([2, 3]))
    own = {
        "decide": {"train_dataset": rows},
        "draft": {"method": "eagle3", "acceptance_steps": 0, **toy.SHAPES["eagle3"]},
    }
    run = train(script=script, revision="v1", max_steps=1, **own[script] | hub("c" * 40))
    assert run.config["options"]["revision"] == OLD
    assert {"draft": "infer speculate", "decide": "load_scorer"}[script] in (run.folder / "final/README.md").read_text()


def test_a_revision_that_is_not_there_is_named(train, hub):
    train(revision="v2", fails=f"Cannot load the model {NAME} at --revision v2", **hub(OLD))
    assert "--revision has no effect" in train(revision="v2", dry_run=True).output
