"""A copy of the last release's sft.py: it fails before step 1, and works with the changelog's diff."""

import re
import runpy
import shutil
import subprocess
from pathlib import Path

import pytest
from support import plain
from support.ranks import ROOT

from shardtune.options.parse import spell_options


@pytest.fixture
def copy(tmp_path):
    return shutil.copy(Path(__file__).parent / "sft_b6bab83.txt", tmp_path / "sft.py")


def test_an_old_copy_fails_before_it_writes_anything(copy, defaults, tmp_path):
    with pytest.raises(TypeError, match="start_run"):
        runpy.run_path(str(copy))["main"](spell_options(defaults | {"output_dir": tmp_path / "out"}))
    assert not (tmp_path / "out").exists()


def test_an_old_copy_with_the_changelogs_diff_trains_as_the_script_does(copy, train, data):
    (diff,) = re.findall(r"(?s)```diff\n(.*?)```", (ROOT / "CHANGELOG.md").read_text())
    subprocess.run(["git", "apply", "--unidiff-zero"], input=diff, text=True, cwd=copy.parent, check=True)
    settings = {"lora": True, "save_merged": True, "eval_dataset": data / "val.jsonl", "eval_on_start": True}
    upgraded, expected = train(2, script=copy, **settings), train(2, **settings)
    plain.assert_close(upgraded.weights("merged"), expected.weights("merged"), tolerance=0)
    assert upgraded.column("eval_val_loss") == expected.column("eval_val_loss")
