"""The shardtune command gives help, and refuses a mistake, before it imports torch."""

import contextlib
import io
import json
import os
import subprocess
import sys

import pytest
from support.ranks import ROOT

import infer
from shardtune import __main__ as command
from shardtune.options.config_file import SCRIPTS, find_script

LINES = [
    *([name] for name in command.SCRIPT_OPTIONS),
    *(["infer", name] for name in infer.COMMANDS),
    *(["data", name] for name in ("inspect", "freeze", "encrypt", "decrypt")),
    *(["data", name, "--decisions"] for name in ("inspect", "freeze")),
    ["infer", "dump", "--teacher_dir", "states"],
    ["infer"],
    ["data"],
]
PROGRAM = """
import contextlib, io, json, sys
from shardtune.__main__ import main

answers = []
for words in json.load(sys.stdin):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.redirect_stderr(text):
        try:
            main(words)
        except SystemExit as end:
            answers.append([end.code, text.getvalue()])
print(json.dumps([answers, sorted({"torch", "transformers", "numpy"} & sys.modules.keys())]))
"""


def ask(lines):
    variables = os.environ | {"PYTHONPATH": "", "COLUMNS": "120"}
    output = subprocess.check_output(
        [sys.executable, "-c", PROGRAM], input=json.dumps(lines).encode(), cwd=ROOT, env=variables
    )
    answers, imported = json.loads(output)
    assert imported == [] and len(answers) == len(lines)
    return answers


def test_every_command_answers_without_torch_as_its_script_does(monkeypatch):
    assert {*command.SCRIPT_OPTIONS, *command.COMMAND_OPTIONS} == set(SCRIPTS.values())
    monkeypatch.setenv("COLUMNS", "120")
    lines = [[*words, last] for words in LINES for last in ("--help", "--nonsense")]
    for (name, *words), (status, answer) in zip(lines, ask(lines), strict=True):
        monkeypatch.setattr(sys, "argv", [str(find_script(SCRIPTS[name]))])
        text = io.StringIO()
        with contextlib.redirect_stdout(text), contextlib.redirect_stderr(text), contextlib.suppress(SystemExit):
            __import__(SCRIPTS[name]).main(words)
        assert (status, answer) == (words[-1] == "--nonsense", text.getvalue())


def test_options_that_do_not_go_together_are_refused_without_torch():
    required = ["--model_name_or_path", "m", "--train_dataset", "d"]
    cases = {
        "needs --lora": ["sft", *required, "--save_merged", "--optim", "adamw_8bit"],
        "not for --method eagle": ["draft", *required, "--config", "eagle", "--block_size", "4"],
        "at most 1": ["infer", "chat", *required[:2], "--top_p", "2"],
        "--max_length 8": ["launch", "slurm", "--nodes", "2", "sft", *required, "--cutoff_len", "8"],
    }
    for message, (status, answer) in zip(cases, ask(list(cases.values())), strict=True):
        assert status == 1 and message in answer


def test_help_opens_with_a_dozen_options():
    ((_, text),) = ask([["sft", "--help"]])
    first = text.partition("main options:")[2].partition("other options:")[0]
    assert first.count("\n  --") == 12 and "--learning_rate" in first


def test_an_edited_script_parses_its_own_options(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["shardtune"])
    (script := tmp_path / "sft.py").write_text(text := (ROOT / "sft.py").read_text())
    with pytest.raises(command.UserError, match="Unknown option --power"):
        command.answer_early(script, ["--power", "2"])
    script.write_text(text.replace("parse_options(st.TrainingOptions", "parse_options(MyOptions"))
    assert command.answer_early(script, ["--power", "2"]) is None


def test_a_config_from_a_pipe_is_left_for_the_script(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["shardtune"])
    reader, writer = os.pipe()
    os.write(writer, b"seed: 1")
    os.close(writer)
    command.answer_early(ROOT / "sft.py", ["--config", f"/dev/fd/{reader}"])
    with open(reader) as pipe:
        assert pipe.read() == "seed: 1"
