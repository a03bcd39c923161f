"""A resumed run is the unbroken run."""

import functools
import json
import shutil
import signal
from pathlib import Path

import pytest
from support import faults, plain, tiny
from support.ranks import ROOT

from shardtune.errors import UserError
from shardtune.options.parse import read_options, spell_options
from shardtune.options.training import TrainingOptions
from shardtune.run.checkpoints.state import RunState
from shardtune.run.settle import recall_options

# Three steps an epoch, the last one short.
RUN = {"global_batch_size": 4, "num_train_epochs": 3, "max_steps": 7, "lr_scheduler_type": "cosine", "warmup_steps": 2,
       "learning_rate": 3e-3, "weight_decay": 0.1, "eval_steps": 2, "save_steps": 1, "save_total_limit": 9}  # fmt: skip
KINDS = {
    "full": {},
    "lora": {"lora": True, "lora_init": "standard", "sample_format": "fourfourml"},
    "olora": {"lora": True, "lora_init": "olora", "reshard": "on"},
    "offload": {"cpu_offload": "on", "micro_batch_tokens": 1, "async_save": "off"},
    "streaming": {"streaming": True, "shuffle_buffer": 3},
}
# The checkpoints that tests read, with dropout and without. Of any other kind, they read step 5.
SAVED = {
    True: {"full": [3, 4, 5, 6, 7], "olora": [3], "streaming": [3, 5]},
    False: {"full": [3, 4], "lora": [3], "olora": [4]},
}
TIMES = ("step_seconds", "tokens_per_second", "peak_memory_bytes", "utilisation")


def without_times(run):
    return [{name: value for name, value in row.items() if name not in TIMES} for row in run.metrics]


@pytest.fixture(scope="module")
def unbroken(train, data):
    """Return settings that save nothing more, and their run, which did save."""

    @functools.cache
    def run(kind, num_ranks, dropout):
        settings = RUN | KINDS[kind] | {"eval_dataset": data / "val.jsonl"}
        if dropout:
            settings |= {"lora_dropout": 0.2, "config_overrides": {"attention_dropout": 0.2}}
        steps = SAVED[dropout].get(kind, [5])
        run = train(num_ranks, faults=[(faults.note_rows,), (faults.save_only_at, *steps)], **settings)
        return settings | {"save_steps": 0}, run

    return run


@pytest.mark.parametrize(
    ("kind", "step"),
    [("full", 3), ("full", 5), ("lora", 5), ("olora", 3), ("offload", 5), ("streaming", 3), ("streaming", 5)],
)
def test_on_the_same_ranks_it_is_bit_identical(train, unbroken, kind, step):
    settings, expected = unbroken(kind, 2, dropout=True)
    run = train(2, resume=expected.folder / f"step_{step}", **settings)
    plain.assert_close(run.weights(), expected.weights(), tolerance=0)
    assert without_times(run) == without_times(expected)
    assert run.config["run_id"] == expected.config["run_id"]


@pytest.mark.parametrize(
    ("kind", "before", "after", "step"),
    [("full", 2, 3, 4), ("lora", 1, 2, 3), ("olora", 2, 3, 4), ("offload", 1, 2, 5), ("streaming", 1, 2, 5)],
)
def test_on_other_ranks_it_has_the_same_samples_and_weights(train, unbroken, kind, before, after, step):
    settings, expected = unbroken(kind, before, dropout=False)
    settings = settings | {"global_batch_size": None}
    run = train(after, resume=expected.folder / f"step_{step}", faults=[(faults.note_rows,)], **settings)
    assert run.notes["steps"] == expected.notes["steps"][step:]
    plain.assert_close(run.weights(), expected.weights())


def test_each_row_counts_once_an_epoch_in_a_new_order(unbroken):
    steps = unbroken("full", 2, dropout=False)[1].notes["steps"]
    assert [len(step) for step in steps] == [4, 4, 2, 4, 4, 2, 4]
    first, second = ([row for step in epoch for row in step] for epoch in (steps[:3], steps[3:6]))
    assert sorted(first) == sorted(second) and first != second and len(set(first)) == 9  # one row is there twice


def test_saving_never_changes_the_run_but_dropout_does(train, unbroken):
    settings, expected = unbroken("full", 2, dropout=True)
    plain.assert_close(train(2, **settings).weights(), expected.weights(), tolerance=0)
    assert expected.column("loss") != unbroken("full", 2, dropout=False)[1].column("loss")


def test_a_checkpoint_from_before_any_update_resumes(train):
    settings = {"fp16": True, "save_steps": 1, "global_batch_size": 5}
    expected = train(2, faults=[(faults.poison_gradient, [1]), (faults.save_only_at, 1)], **settings)
    settings |= {"save_steps": 0}
    plain.assert_close(
        train(2, resume=expected.folder / "step_1", **settings).weights(), expected.weights(), tolerance=0
    )


@pytest.mark.parametrize("kind", ["full", "olora"])
def test_a_checkpoint_is_a_loadable_model(unbroken, kind):
    _, run = unbroken(kind, 2, dropout=False)
    loss = plain.compute_loss(plain.load(run.folder / "step_4"), tiny.make_tokenizer(), tiny.make_rows(3, seed=1))
    assert loss.item() == pytest.approx(run.metrics[3]["eval_val_loss"], rel=1e-5)


def test_a_signal_on_any_rank_saves_and_stops_all(train, unbroken, tmp_path):
    settings, expected = unbroken("lora", 2, dropout=True)
    settings = settings | {"save_steps": None, "output_dir": tmp_path, "resume": True}
    for step, number in enumerate([signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP], start=1):
        run = train(
            2, faults=[(faults.send_signal, step, number, step % 2)], fails=f"Stopped by {number.name}", **settings
        )
        assert ("starts from the beginning" in run.output) == (step == 1)
        assert (run.progress["status"], run.progress["step"]) == ("stopped", step) and not (tmp_path / "final").exists()
    run = train(2, **settings)
    plain.assert_close(run.weights(), expected.weights(), tolerance=0)
    assert without_times(run) == without_times(expected) and run.progress["status"] == "finished"


def test_a_half_written_checkpoint_is_passed_over(train, unbroken, tmp_path):
    settings, expected = unbroken("full", 2, dropout=True)
    folder = shutil.copytree(expected.folder, tmp_path / "run")
    (folder / "step_7").rename(folder / ".step_7.partial")
    next((folder / "step_6").rglob("*.distcp")).write_bytes(b"cut")
    (folder / "step_5/state/state.json").unlink()
    run = train(2, resume=True, output_dir=folder, **settings | {"save_steps": None})
    assert f"Resuming from {folder / 'step_4'}" in run.output and "Passing over" in run.output
    assert without_times(run) == without_times(expected) and not list(folder.glob(".*partial"))
    assert (folder / "step_6.superseded").exists()
    train(resume=folder / "final", fails="not a complete checkpoint", **settings)


def test_going_back_in_the_same_folder_keeps_the_later_checkpoints(train, unbroken, tmp_path):
    settings, expected = unbroken("full", 2, dropout=True)
    folder = shutil.copytree(expected.folder, tmp_path / "run")
    run = train(2, resume=folder / "step_6", output_dir=folder, **settings | {"save_steps": None})
    assert without_times(run) == without_times(expected) and (folder / "step_7.superseded/model.safetensors").exists()
    other = unbroken("full", 2, dropout=False)
    train(2, resume=other[1].folder / "step_4", output_dir=folder, fails="holds another run", **other[0])


def test_without_a_shared_disk_whichever_node_has_the_checkpoint_serves_it(train, unbroken, tmp_path):
    settings, expected = unbroken("olora", 2, dropout=True)
    settings = settings | {"output_dir": tmp_path / "a", "resume": True}
    apart = {1: {"output_dir": tmp_path / "b"}}
    run = train(2, per_rank=apart, faults=[(faults.send_signal, 4, signal.SIGTERM)], fails="Stopped", **settings)
    assert "do not share" in run.output and not list((tmp_path / "b").glob("step_*"))
    settings |= {"output_dir": tmp_path / "b"}  # as if the nodes had come back in the other order
    run = train(2, per_rank={1: {"output_dir": tmp_path / "a"}}, **settings)
    assert "after step 4" in run.output
    plain.assert_close(run.weights(), expected.weights(), tolerance=0)


def test_a_job_that_has_lost_the_node_with_its_checkpoint_stops(train, tmp_path):
    def run(first, second, **more):
        settings = {"global_batch_size": 2, "max_steps": 3, "resume": True, "output_dir": tmp_path / first}
        return train(2, per_rank={1: {"output_dir": tmp_path / second}}, **settings | more)

    run("a", "b", faults=[(faults.send_signal, 1, signal.SIGTERM)], fails="Stopped")
    run("b", "new", fails="This run saved step 1")
    run("new", "b", fails="To start again instead")
    assert "after step 1" in run("c", "a", faults=[(faults.send_signal, 2, signal.SIGTERM)], fails="Stopped").output
    run("a", "b", fails="To go back to step 1 instead")
    shutil.rmtree(tmp_path / "c/step_2")  # on purpose: its node is still there
    assert "after step 1" in run("c", "a").output
    for mark in (tmp_path / "b").glob(".saved_*"):
        mark.unlink()
    assert "starts from the beginning" in run("b", "new").output


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"learning_rate": 0.5}, "--learning_rate was 0.003 and is now 0.5"),
        ({"lr_scheduler_type": "linear"}, "--lr_scheduler_type"),
        ({"max_steps": 8}, "--extend"),
        ({"seed": 1}, "--seed"),
        ({"global_batch_size": 5}, "--global_batch_size was 4"),
        ({"global_batch_size": None, "gradient_accumulation_steps": 9}, "--gradient_accumulation_steps"),
        ({"max_length": 90}, "--max_length"),
        ({"eval_dataset": None}, "eval set 1 changed"),
        ({"sample_format": "fourfourml"}, "tokenizer changed"),
        ({"mask_mode": 1}, "--mask_mode"),
        ({"lora": True}, "--lora"),
    ],
)
def test_a_change_is_refused_by_name(train, unbroken, change, named):
    settings, earlier = unbroken("full", 2, dropout=False)
    train(2, resume=earlier.folder / "step_3", fails=named, **settings | change)


def test_other_data_or_weights_are_refused_but_moved_files_are_not(train, unbroken, models, data, tmp_path):
    settings, expected = unbroken("olora", 2, dropout=False)
    settings = settings | {"resume": expected.folder / "step_4"}
    other = tiny.write_rows(tmp_path / "other.jsonl", tiny.make_rows(10, seed=5))
    train(train_dataset=other, fails="--train_dataset changed", **settings)
    train(model_name_or_path=models("llama_tied"), fails="the model changed", **settings)
    moved = {
        "train_dataset": shutil.copy(data / "train.jsonl", tmp_path),
        "model_name_or_path": shutil.copytree(models(), tmp_path / "m"),
    }
    speed = {"batching": "padded", "micro_batch_tokens": 1, "cpu_offload": "on", "activation_checkpointing": "on"}
    plain.assert_close(train(2, **settings | moved | speed).weights(), expected.weights())


def test_saved_auto_choices_are_reused_on_the_same_ranks(train):
    earlier = train(2, faults=[(faults.break_fused_loss,), (faults.save_only_at, 1)], save_steps=1, global_batch_size=5)
    settings = {"resume": earlier.folder / "step_1", "save_steps": 0}
    assert train(2, **settings).config["choices"] == earlier.config["choices"]
    assert (earlier.path["loss"], train(1, **settings).path["loss"]) == ("logits", "chunked")


def test_a_finished_run_is_left_as_it_is_unless_extended(train, tmp_path):
    settings = {"global_batch_size": 5, "output_dir": tmp_path}
    weights = train(**settings).weights()
    again = train(resume=True, **settings)
    plain.assert_close(again.weights(), weights, tolerance=0)
    assert again.column("step") == [1, 2]
    longer = train(resume=True, extend=True, num_train_epochs=2, **settings)
    plain.assert_close(longer.weights(), train(global_batch_size=5, num_train_epochs=2).weights(), tolerance=0)


FIXTURE = Path(__file__).parent / "checkpoint_v1"


@pytest.mark.parametrize(
    ("name", "num_ranks"),
    [
        *((f"v1/{kind}", num_ranks) for kind in ("full", "olora_streamed") for num_ranks in (1, 2)),
        ("v1_8bit/plateau", 2),
        ("v2/full", 1),
        ("v2/plateau", 2),
        ("v3/olora", 1),
    ],
)
def test_a_checkpoint_of_each_format_version_resumes(train, name, num_ranks):
    """The fixtures were written on two ranks. Never write them again: they stand for what users have on their disks."""
    checkpoint = FIXTURE.parent / f"checkpoint_{name}"
    recorded = json.loads(checkpoint.with_suffix(".json").read_text())
    paths = {"model_name_or_path": FIXTURE / "model", "train_dataset": FIXTURE / "train.jsonl", "resume": checkpoint}
    run = train(num_ranks, **paths, **recorded["options"])
    assert run.column("loss") == pytest.approx(recorded["losses"], rel=1e-4) and "after step 2" in run.output
    state = json.loads((checkpoint / "state/state.json").read_text())
    sample = state.get("required", state["fingerprint"])["the model"].partition(":")[0]
    assert run.config["fingerprint"]["the model"].startswith(f"{sample}:")


def test_an_earlier_release_s_checkpoint_is_still_checked(train, models):
    options = json.loads((FIXTURE / "full.json").read_text())["options"]
    paths = {"tokenizer_path": FIXTURE / "model", "train_dataset": FIXTURE / "train.jsonl", "resume": FIXTURE / "full"}
    train(model_name_or_path=models(), fails="the model changed", **paths, **options)


@pytest.mark.parametrize("name", ["my loss", "tokenizer"])
def test_a_script_may_require_anything_to_stay_the_same(train, tmp_path, name):
    def edit(value):
        line = "    loss_scale = resume.state"
        source = (ROOT / "sft.py").read_text().replace(line, f"    resume.require_same({name!r}, {value!r})\n{line}")
        (tmp_path / f"{value}.py").write_text(source)
        return {"script": tmp_path / f"{value}.py", "max_steps": 1}

    checkpoint = train(**edit("v1")).folder / "step_1"
    assert "after step 1" in train(resume=checkpoint, **edit("v1")).output
    train(resume=checkpoint, fails=f"{name} changed", **edit("v2"))


def recall(saved, **given):
    required = {"model_name_or_path": "owner/name", "train_dataset": "rows.jsonl", "resume": True}
    return recall_options(read_options(TrainingOptions, spell_options(required | given)), saved)


def read_saved_options(name):
    return RunState.from_json(json.loads((FIXTURE.parent / name / "state/state.json").read_text())).options


def test_an_earlier_release_s_defaults_are_spelt_out():
    saved = read_saved_options("checkpoint_v1/olora_streamed")
    assert saved["eval_split"] == read_saved_options("checkpoint_v2/full")["eval_split"] == "rows"
    assert recall(saved | {"warmup_steps": 15})["warmup_steps"] == 15
    assert recall(saved, lora=True)["lora_expert_r"] == saved["lora_r"]


def test_a_recorded_value_yields_only_to_what_the_user_gives():
    recorded = {"warmup_steps": 7, "keep_best": True, "save_path": "/elsewhere", "early_stopping_patience": 3}
    saved = read_saved_options("checkpoint_v2/full") | recorded | {"output_dir": "outputs"}
    assert recorded.items() <= recall(saved).items()
    assert not recorded.keys() & recall(saved, warmup_ratio=0.1, keep_best=False, output_dir="b", extend=True).keys()
    with pytest.raises(UserError, match="--keep_best"):
        recall(saved, eval_strategy="no")


@pytest.mark.parametrize("given", [{}, {"warmup_steps": 15}])
def test_a_resumed_run_keeps_its_warm_up(train, given):
    settings = {"global_batch_size": 4, "save_steps": 1, "save_total_limit": 3, "warmup_steps": None}
    first = train(**settings | given)
    settings["resume"] = first.folder / "step_1"
    assert train(**settings).column("learning_rate") == first.column("learning_rate")
    if not given:
        train(fails="--warmup_steps was 0 and is now 15", **settings | {"warmup_steps": 15})


def test_a_run_that_began_with_the_base_s_tokenizer_keeps_it():
    saved, adapter = read_saved_options("checkpoint_v2/full"), FIXTURE / "model"
    assert recall(saved, init_adapter=adapter)["tokenizer_path"] is None


def test_an_extended_run_keeps_its_best_step_and_its_exports_up_to_date(train, data):
    settings = {"lora": True, "eval_dataset": data / "val.jsonl", "learning_rate": 0.5, "warmup_steps": 0}
    kept = {"keep_best": True, "save_merged": True, "save_path": "best", "eval_steps": 1, "save_total_limit": 1}
    settings |= {"global_batch_size": 2}
    first = train(max_steps=2, **settings, **kept)
    merged = (first.folder / "merged/model.safetensors").stat().st_ino
    run = train(max_steps=4, resume=True, extend=True, output_dir=first.folder, **settings)
    assert kept.items() <= run.config["options"].items() and not (run.folder / "final").exists()
    losses = run.column("eval_val_loss")
    best = losses.index(min(losses)) + 1
    assert len(losses) == 4 and best < 4
    plain.assert_close(run.weights("best"), run.weights(f"step_{best}"), tolerance=0)
    assert (run.folder / "merged/model.safetensors").stat().st_ino != merged


def test_a_newer_format_is_refused(train, tmp_path):
    path = shutil.copytree(FIXTURE / "full", tmp_path / "step_2") / "state/state.json"
    path.write_text(path.read_text().replace('"format_version": 1', '"format_version": 9'))
    train(resume=tmp_path / "step_2", fails="Upgrade shardtune")


def test_a_checkpoint_resumes_without_its_loadable_model(train):
    folder = train(max_steps=1).folder
    (folder / "step_1/model.safetensors").unlink()
    assert "after step 1" in train(max_steps=1, resume=True, output_dir=folder).output


def test_the_starting_adapter_is_part_of_the_run(train):
    settings = {"lora": True, "lora_init": "standard", "max_steps": 1}
    run = train(init_adapter=train(**settings).folder / "final", **settings)
    train(resume=run.folder / "step_1", fails="--init_adapter changed", **settings)
