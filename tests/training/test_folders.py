"""What is not ours to delete: users' files and edits, other runs' results, and whatever a run reads."""

import contextlib
import itertools
import json
import os
import shutil
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file
from support import faults, plain

import infer
from shardtune.distillation.options import DistillOptions
from shardtune.errors import UserError
from shardtune.files.atomic import begin_folder
from shardtune.options.training import TrainingOptions
from shardtune.run.folder import OutputFolder
from shardtune.run.published import NO_RUN, add_file, publish, recover, remove_folder
from shardtune.world import World

FILES = {"model.safetensors": "weights\n", "config.json": "{}\n"}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def read(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and not path.name.startswith("."))
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def export(target, files=FILES, owner=None):
    write(begin_folder(target), files)
    publish(target, owner)


@contextlib.contextmanager
def start(output_dir, run_id, kind=TrainingOptions, **values):
    """Do to the folder what a run does."""
    options = kind(**{"model_name_or_path": "owner/name", "output_dir": str(output_dir)} | values)
    with contextlib.closing(OutputFolder(options, World())) as folder:
        config = {"run_id": run_id, "options": values, "versions": {"shardtune": "0"}}
        folder.begin(config, b"", options.overwrite_output_dir)
        yield folder


@pytest.fixture(params=[2, 3])
def edited(request, tmp_path):
    """An export of each version of the list, whose card was edited without a change of size."""
    fixture = Path(__file__).parent / f"published_v{request.param}/final"
    final = shutil.copytree(fixture, tmp_path / "final", copy_function=shutil.copyfile)
    write(final, {"README.md": "mine 1\n", "notes/a.txt": "mine"})
    os.utime(final / "README.md", (time.time() + 60,) * 2)
    return final


def test_an_edit_stays_while_the_weights_do_and_is_never_lost(edited):
    for _ in range(2):
        export(edited)
        assert read(edited) == FILES | {"README.md": "mine 1\n", "notes/a.txt": "mine"}
    export(edited, later := {"model.safetensors": "better", "notes/a.txt": "ours"})
    add_file(edited / "README.md", b"loss 0")
    mine = {"README.md.edited": "mine 1\n", "notes/a.txt.edited": "mine"}
    assert read(edited) == later | mine | {"README.md": "loss 0"}
    assert os.listdir(edited.parent) == ["final"]


def test_removing_keeps_edits_and_follows_no_link(edited, tmp_path):
    remove_folder(edited)
    assert read(edited) == {"README.md.edited": "mine 1\n", "notes/a.txt": "mine"}
    export(step := tmp_path / "step_1", {"state/a": "moved"})
    (step / "state").rename(tmp_path / "elsewhere")
    (step / "state").symlink_to(tmp_path / "elsewhere")
    remove_folder(step)
    assert read(tmp_path / "elsewhere") == {"a": "moved"}


@pytest.mark.parametrize("weights", ["weights\n", "better"])
def test_a_kill_at_any_point_of_a_replacement_is_put_right(tmp_path, weights):
    class Killed(BaseException):
        pass

    def count(function):
        def counted(*arguments, **keywords):
            if next(calls) >= point:
                raise Killed
            return function(*arguments, **keywords)

        return counted

    new = FILES | {"model.safetensors": weights}
    kept = {"config.json": "mine"} if new == FILES else {"config.json.edited": "mine"}
    outcomes = [files | {"notes.txt": "mine"} for files in (FILES | {"config.json": "mine"}, new | kept)]
    for point in itertools.count():
        export(final := tmp_path / str(point) / "final")
        write(final, {"config.json": "mine", "notes.txt": "mine"})
        write(begin_folder(final), new)
        calls, changes = itertools.count(), ("rename", "replace", "unlink", "rmdir")
        with contextlib.suppress(Killed), mock.patch.multiple(os, **{n: count(getattr(os, n)) for n in changes}):
            publish(final)
            break
        with start(final.parent, "a", resume=True, save_path="other"):
            assert read(final) in outcomes and not list(final.parent.glob("*.replaced*"))
    recover(final.parent)
    assert point > 6 and read(final) == outcomes[1]


@pytest.mark.parametrize(("umask", "file_mode", "folder_mode"), [(0o022, 0o644, 0o755), (0o027, 0o640, 0o750)])
def test_what_is_published_follows_the_umask(tmp_path, umask, file_mode, folder_mode):
    earlier = os.umask(umask)
    try:
        (inner := begin_folder(tmp_path / "step_1") / "state").mkdir()
        save_file({"weight": torch.ones(1)}, inner / "start.safetensors")
        publish(tmp_path / "step_1")
    finally:
        os.umask(earlier)
    modes = {(path.is_dir(), path.stat().st_mode & 0o777) for path in tmp_path.rglob("*")}
    assert modes == {(False, file_mode), (True, folder_mode)}


def test_overwriting_removes_only_the_folders_own_run(tmp_path):
    ours, theirs = tmp_path / "outputs", tmp_path / "theirs"
    with start(ours, "a", save_path="deep/result") as folder:
        for path in (folder.final, ours / "epoch_1"):
            export(path)
    with start(theirs, "b", save_path=str(ours / "final")) as folder:
        export(folder.final)
    export(ours / "merged", owner=NO_RUN)
    export(ours / "runA_merged")  # as before version 3
    write(ours, mine := {".being_merged.partial/a": "theirs", "generations.jsonl": "of infer.py regenerate"})
    for values in ({}, {"save_path": "new", "save_merged": True}):
        with pytest.raises(UserError, match="was not written by this folder's run"):
            start(ours, "c", overwrite_output_dir=True, **values).__enter__()
    with start(ours, "c", overwrite_output_dir=True, save_path="new"):
        left = {str(path.parent.relative_to(ours)) for path in ours.rglob("*.safetensors")}
    assert left == {"final", "merged", "runA_merged"} and all((ours / name).exists() for name in mine)


@pytest.mark.parametrize(
    "values",
    [
        {"teacher_model_name_or_path": "adapter"},
        {"teacher_model_name_or_path": "links"},
        {"init_adapter": "adapter"},
        {"tokenizer_path": "outputs/final/../final"},
        {"sample_format": "outputs/final/config.json"},
        {"password_file": "links/model.safetensors"},
        {"train_dataset": ("other.jsonl", "outputs/gen*.jsonl")},
        {"eval_dataset": ("links",)},
    ],
)
def test_nothing_that_a_run_reads_is_removed(tmp_path, monkeypatch, values):
    monkeypatch.chdir(tmp_path)
    with start("outputs", "a", eval_generations=1) as folder:
        export(folder.final)
        folder.write_log("generations.jsonl", b"{}")
    write(tmp_path, {"adapter/adapter_config.json": json.dumps({"base_model_name_or_path": "outputs/final"})})
    Path("links").mkdir()
    Path("links/model.safetensors").symlink_to(tmp_path / "outputs/final/model.safetensors")
    values = {"teacher_model_name_or_path": "owner/teacher"} | values
    with pytest.raises(UserError, match="This run would remove"):
        start("outputs", "b", DistillOptions, overwrite_output_dir=True, **values).__enter__()
    assert read(folder.final) == FILES


def test_pruning_spares_another_runs_checkpoint_and_one_that_is_read(tmp_path):
    with start(tmp_path, "a"):
        for step, owner in enumerate("aab"):
            export(tmp_path / f"step_{step}", {"state/a": ""}, owner)
    with start(tmp_path, "a", resume=str(tmp_path / "step_1")) as folder:
        assert [folder.may_remove(tmp_path / f"step_{step}") for step in range(3)] == [True, False, False]


def test_a_finished_run_is_repeated_extended_and_overwritten(train, data, tmp_path):
    def go_on(losses, **settings):
        settings |= {"output_dir": tmp_path, "lora": True, "eval_dataset": data / "val.jsonl", "eval_steps": 1}
        settings |= {"global_batch_size": 2, "save_steps": 1, "save_total_limit": 1}
        return train(faults=[(faults.script_evaluation, losses)], **settings)

    best = go_on([1, 2], max_steps=2, keep_best=True, save_merged=True).weights()
    mine = {"final/README.md": "my card", "merged/generation_config.json": '{"max_new_tokens": 9}'}
    write(tmp_path, mine)
    for settings in ({"max_steps": 2}, {"max_steps": 3, "extend": True}):
        run = go_on([1, 2, 3], resume=True, **settings)
        plain.assert_close(run.weights(), best, tolerance=0)
        assert (tmp_path / "step_1").exists() and all((tmp_path / name).read_text() == mine[name] for name in mine)
    run = go_on([1, 2, 3, 0.5], resume=True, extend=True, max_steps=4, save_merged=False)
    assert read(tmp_path / "merged") == {"generation_config.json.edited": mine["merged/generation_config.json"]}
    assert (tmp_path / "final/README.md.edited").read_text() == "my card"
    assert "after step 4" in (tmp_path / "final/README.md").read_text()
    assert len({path.stat().st_mode for path in tmp_path.glob("*/**/*") if path.is_file()}) == 1
    best = run.weights()
    go_on([1, 2, 3, 0.5, 4], resume=True, extend=True, max_steps=5)
    shutil.rmtree(tmp_path / "step_4")
    go_on([1, 2, 3, 0.5, 4, 5], resume=True, extend=True, max_steps=6)
    plain.assert_close(run.weights("final.earlier"), best, tolerance=0)
    infer.main(["merge", "--model_name_or_path", str(tmp_path / "final"), "--output_dir", str(tmp_path / "by_hand")])
    train(model_name_or_path=tmp_path / "by_hand", output_dir=tmp_path, overwrite_output_dir=True, dry_run=True)
    assert run.weights("by_hand") and {path.parent.name for path in tmp_path.rglob("adapter_*")} == {"final.earlier"}
