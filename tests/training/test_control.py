"""The output folder, failures during a run, early stopping, and the best checkpoint."""

import fcntl
import shutil
import signal

import pytest
from support import faults, plain
from support.ranks import ROOT
from support.runs import read_weights

from shardtune.options.training import TrainingOptions
from shardtune.run.evaluation import Best, EarlyStopping

STEPS = {"global_batch_size": 5, "num_train_epochs": 3}  # six steps


def list_names(folder):
    return sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))


def test_what_a_run_writes(train, data):
    run = train(2, eval_dataset=data / "val.jsonl", save_steps=1, save_epochs=True, **STEPS)
    assert list_names(run.folder) == ["curves.png", "epoch_1", "epoch_2", "epoch_3", "final", "metrics.jsonl",
                                      "progress.json", "run_config.json", "step_5", "step_6"]  # fmt: skip
    assert {
        "step",
        "loss",
        "learning_rate",
        "total_grad_norm",
        "eval_val_loss",
        "tokens",
        "computed_tokens",
        "step_seconds",
    } <= run.metrics[0].keys()
    assert (run.progress["status"], run.progress["step"]) == ("finished", 6) and run.progress["peak_memory_bytes"] > 0
    assert run.config["hardware"]["num_ranks"] == 2 and run.config["fingerprint"]["--train_dataset"]
    plain.assert_close(run.weights("epoch_3"), run.weights(), tolerance=0)
    assert "6/6" in run.output


def test_a_folder_in_use_or_not_empty_is_refused(train, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    train(2, output_dir=tmp_path, fails="is not empty")
    with (tmp_path / ".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        train(2, output_dir=tmp_path, resume=True, fails="A live run is using")
    train(output_dir=tmp_path / "notes.txt", fails="Cannot write to --output_dir")


def test_overwriting_removes_only_what_a_run_wrote(train, tmp_path):
    train(output_dir=tmp_path, save_steps=2, lora=True, save_merged=True, **STEPS)
    mine = [tmp_path / name for name in ("notes.txt", "final/card.md", "step_4/notes.txt", "step_77/data.txt")]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    replace = {"output_dir": tmp_path, "overwrite_output_dir": True}
    train(model_name_or_path=tmp_path / "merged", fails="would remove --model_name_or_path", **replace)
    train(lora=True, lora_target_modules="nothing", fails="matches nothing", **replace)
    assert (tmp_path / "step_6/adapter_model.safetensors").exists(), "a run that cannot start removes nothing"
    run = train(max_steps=1, **replace)
    assert all(path.read_text() == "mine" for path in mine)
    assert not list(tmp_path.rglob("adapter_*")) and not (tmp_path / "merged").exists() and run.column("step") == [1]


@pytest.mark.parametrize("name", ["metrics.jsonl", "final/model.safetensors"])
def test_another_programs_files_are_never_replaced(train, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("theirs")
    train(output_dir=tmp_path, overwrite_output_dir=True, fails="was not written by shardtune")


def test_a_non_finite_gradient_reaches_neither_weights_nor_checkpoints(train, tmp_path):
    settings = STEPS | {
        "output_dir": tmp_path,
        "save_steps": 1,
        "save_total_limit": 9,
        "faults": [(faults.poison_gradient, [3], 1)],
    }
    run = train(2, fails="At step 3", **settings)
    assert [name for name in list_names(tmp_path) if "_" in name] == ["run_config.json", "step_1", "step_2"]
    assert run.progress["status"] == "failed" and "--max_skipped_steps" in run.progress["error"]
    run = train(2, resume=True, max_skipped_steps=1, **settings)
    plain.assert_close(run.weights("step_3"), run.weights("step_2"), tolerance=0)
    assert all(weight.isfinite().all() for weight in run.weights().values())


@pytest.mark.parametrize(
    ("fault", "async_save", "message"),
    [
        ((faults.fill_disk, 2, 1), "on", "the disk is full"),
        ((faults.fill_disk, 2, 0), "off", "the disk is full"),
        ((faults.leave_little_space, "step_1"), "on", "MiB free"),
    ],
)
def test_a_full_disk_leaves_the_last_checkpoint_whole(train, tmp_path, fault, async_save, message):
    settings = STEPS | {"output_dir": tmp_path, "save_steps": 1, "save_total_limit": 1, "async_save": async_save}
    assert train(2, faults=[fault], fails=message, **settings).progress["status"] == "failed"
    assert [path.name for path in tmp_path.glob("*step_*")] == ["step_1"]
    assert "after step 1" in train(2, resume=True, **settings).output


def test_a_background_save_holds_its_own_step_while_training_goes_on(train):
    settings = {"global_batch_size": 5, "save_steps": 1}
    run = train(2, faults=[(faults.hold_writing,)], **settings)
    assert run.notes["overlapped"]
    plain.assert_close(run.weights("step_1"), train(2, max_steps=1, **settings).weights(), tolerance=0)


def test_one_ranks_clock_is_enough_for_a_save(train):
    run = train(2, global_batch_size=5, save_state_only=True, faults=[(faults.make_saves_overdue, 1)])
    assert list_names(run.folder / "step_1") == ["state"]


def test_running_out_of_memory_names_the_options(train):
    train(2, faults=[(faults.run_out_of_memory,)], fails="--activation_checkpointing on; a lower --micro_batch_tokens")


def test_early_stopping_and_the_best_checkpoint_survive_a_resume(train, data, tmp_path):
    steer = (faults.script_evaluation, [5.0, 3.0, 4.0, 3.5, 3.2, 1.0])
    settings = STEPS | {"eval_dataset": data / "val.jsonl", "eval_steps": 1, "early_stopping_patience": 3,
                        "keep_best": True, "save_total_limit": 1}  # fmt: skip
    first = train(2, faults=[steer, (faults.send_signal, 4, signal.SIGTERM)], fails="Stopped by", **settings)
    run = train(2, faults=[steer], resume=first.folder / "step_4", output_dir=tmp_path, **settings)
    assert run.column("step") == [1, 2, 3, 4, 5] and "has not improved in 3 evaluations" in run.output
    assert [name for name in list_names(tmp_path) if name.startswith("step")] == ["step_2", "step_5"]
    plain.assert_close(run.weights(), train(2, global_batch_size=5).weights(), tolerance=0)
    assert train(2, faults=[steer], resume=True, output_dir=tmp_path, **settings).column("step")[-1] == 5
    settings |= {"resume": True, "extend": True, "max_steps": 6, "output_dir": tmp_path}
    assert train(2, faults=[steer], **settings).progress["best_step"] == 6


@pytest.mark.parametrize(
    ("metric", "values", "settings", "stop"),
    [
        ("eval_a_loss", [3, 2, 2, 2, 1], {"patience": 2}, 4),
        ("eval_a_loss", [3, 2.9, 2.8, 1], {"patience": 2, "delta": 0.25}, 3),
        ("eval_a_loss", [3, 2.85, 2.7, 2.6, 1], {"patience": 2, "delta": 0.25}, None),
        ("eval_a_loss", [100, 95, 91, 1], {"patience": 2, "delta": 0.1, "relative": True}, 3),
        ("eval_a_loss", [1, 2, 3, 4, 5, 6], {"patience": 2, "warmup_steps": 3}, 5),
        ("eval_a_loss", [0.4, 0.9, 0.5], {"threshold": 0.5, "warmup_steps": 1}, 3),
        ("eval_a_loss", [float("nan"), 2, float("nan"), float("nan")], {"patience": 2}, 4),
        ("eval_a_accuracy", [0.5, 0.6, 0.55, 0.9], {"patience": 1}, 3),
        ("eval_a_accuracy", [0.5, 0.6, 0.9], {"threshold": 0.8}, 3),
    ],
)
def test_when_to_stop(metric, values, settings, stop):
    settings = {f"early_stopping_{name}": value for name, value in settings.items()}
    early_stopping = EarlyStopping.from_options(Best(metric), TrainingOptions(model_name_or_path="m", **settings))
    for step, value in enumerate(values, start=1):
        early_stopping.update({metric: value}, step)
        assert early_stopping.should_stop == (step == stop)
        if step == stop:
            break


def test_a_metric_must_exist(train, data):
    train(keep_best=True, fails="needs evaluation data")
    train(lr_scheduler_type="reduce_lr_on_plateau", fails="needs evaluation data")
    train(eval_dataset=data / "val.jsonl", best_metric="eval_loss", fails="Did you mean eval_val_loss?")


def test_a_dry_run_exports_the_untrained_model(train, models):
    run = train(2, dry_run=True)
    plain.assert_close(run.weights(), read_weights(models()), tolerance=0)
    assert run.metrics == [] and run.progress["status"] == "dry_run" and "Self-check passed" in run.output


def test_nodes_that_differ_are_refused_at_start(train, models, data):
    train(2, per_rank={1: {"learning_rate": 0.5}}, fails="Rank 1 differs from rank 0 in --learning_rate")
    train(2, per_rank={1: {"model_name_or_path": models("llama_tied")}}, fails="differs from rank 0 in the model")
    train(2, per_rank={1: {"train_dataset": data / "missing.jsonl"}}, fails="On rank 1: ")


def test_copies_and_links_are_the_users(train, tmp_path):
    other = train(max_steps=1).folder / "step_1"
    train(output_dir=tmp_path, max_steps=1)
    shutil.copytree(tmp_path / "final", tmp_path / "backup")
    (tmp_path / "linked").symlink_to(other)
    train(output_dir=tmp_path, overwrite_output_dir=True, max_steps=1)
    assert read_weights(tmp_path / "backup") and read_weights(other)
    train(save_path=tmp_path / "final", fails="final is not empty")


def test_resume_does_not_start_afresh_over_a_result(train, tmp_path):
    settings = {"output_dir": tmp_path, "resume": True, "save_steps": 0, "max_steps": 1}
    train(dry_run=True, **settings)
    train(**settings)
    train(dry_run=True, fails="holds a finished run", **settings)


def test_options_without_effect_are_named(train):
    output = train(lr_scheduler_type="constant", warmup_steps=3, max_steps=1).output
    assert "Without --lora, --lora_" in output and "--warmup_steps has no effect" in output


def test_a_failure_to_start_is_recorded_and_blocks_no_second_try(train, tmp_path):
    run = train(2, output_dir=tmp_path, train_dataset=tmp_path / "missing.jsonl", fails="missing.jsonl")
    assert run.progress["status"] == "failed" and "missing.jsonl" in run.progress["error"]
    assert "error" not in train(output_dir=tmp_path, max_steps=1).progress


@pytest.mark.parametrize("script", ["draft", "decide"])
def test_the_sibling_scripts_stop_for_a_signal_go_on_and_stop_early(train, data, tmp_path, script):
    settings = {"method": "medusa", "acceptance_steps": 0, "eval_dataset": data / "val.jsonl"}
    if script == "decide":
        settings = dict.fromkeys(("train_dataset", "eval_dataset"), ROOT / "examples/quiz.jsonl")
    settings |= {"script": script, "output_dir": tmp_path, "resume": True, "global_batch_size": 1, "eval_steps": 1}
    settings |= {"early_stopping_patience": 2, "early_stopping_delta": 99, "keep_best": True}
    run = train(2, faults=[(faults.send_signal, 1, signal.SIGTERM, 1)], fails="Stopped by SIGTERM", **settings)
    assert run.progress["step"] == 1 and not (tmp_path / "final").exists()
    run = train(2, **settings)
    assert run.column("step") == [1, 2, 3] and "Stopped early" in run.output
    plain.assert_close(run.weights(), run.weights(f"step_{run.progress['best_step']}"), tolerance=0)


def test_other_runs_and_a_dry_run_leave_a_folder_free(train, tmp_path):
    inner = train(output_dir=tmp_path / "my demo", max_steps=1)
    assert f"--model_name_or_path '{inner.folder}/final'" in inner.output
    train(output_dir=tmp_path, dry_run=True)
    assert train(output_dir=tmp_path, max_steps=1).progress["status"] == "finished" and inner.weights()
    train(output_dir=tmp_path, dry_run=True, fails="is not empty")
