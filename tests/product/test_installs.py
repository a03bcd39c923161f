"""A wheel and a git URL, each in a clean environment and used from an empty folder. `make package-check` runs this."""

import json
import os
import subprocess
import sys
import zipfile

import pytest
from support import toy
from support.ranks import ROOT

from shardtune import __version__


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built, like the git install, from the last commit alone."""
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run(["git", "clone", "--quiet", ROOT, folder / "clone"], check=True)
    words = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", folder, folder / "clone"]
    subprocess.run(words, check=True)
    return folder / f"shardtune-{__version__}-py3-none-any.whl"


@pytest.fixture(scope="module", params=["wheel", "git"])
def environment(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    source = request.getfixturevalue("wheel") if request.param == "wheel" else f"git+{ROOT.resolve().as_uri()}"
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    pins = ["--constraint", ROOT / "requirements.txt"]
    subprocess.run([folder / "bin/pip", "install", "--quiet", *pins, source], check=True)
    return folder


@pytest.fixture
def run(environment, models, tmp_path):
    """run(line) types it in an empty folder. $MODEL is a tiny model, to take the place of a preset's own."""
    variables = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    variables |= {"PATH": f"{environment / 'bin'}:{os.defpath}", "OMP_NUM_THREADS": "1", "WANDB_MODE": "offline"}
    variables["MODEL"] = f"--model_name_or_path={models(num_hidden_layers=8)}"

    def type_line(line, fails=False):
        done = subprocess.run(
            line, shell=True, cwd=tmp_path, env=variables, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        assert bool(done.returncode) == fails and "Traceback" not in done.stderr, done.stderr
        return done.stdout + done.stderr

    return type_line


def test_the_wheel_holds_the_whole_package_and_its_licence(wheel):
    listed = ["git", "ls-files", "shardtune", "configs", "launch"]
    tracked = subprocess.run(listed, cwd=ROOT, capture_output=True, text=True, check=True).stdout.split()
    expected = {f"shardtune/{name.removeprefix('shardtune/')}" for name in tracked}
    names = set(zipfile.ZipFile(wheel).namelist())
    assert expected | {f"shardtune-{__version__}.dist-info/licenses/LICENSE"} <= names


def test_help_speaks_of_the_installed_commands(run):
    assert run("shardtune --version") == f"{__version__}\n"
    assert "lora_8b" in run("shardtune presets") and "lora_r: 16" in run("shardtune presets lora_8b")
    text = run("shardtune sft --help")
    assert text.startswith("usage: shardtune sft") and "torchrun --nproc-per-node 8 -m sft" in text
    assert "Did you mean sft?" in run("shardtune stf", fails=True)


def test_fine_tuning_alone_and_under_torchrun(run, tmp_path):
    line = "--config demo $MODEL --max_steps 2 --save_merged"
    hint = run(f"shardtune sft {line}").partition("Talk to it: ")[2].strip()
    assert hint.startswith("shardtune infer chat") and run(f"{hint} --prompt Hello --max_new_tokens 3")
    run(f"torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 -m sft {line} --output_dir two")
    run(f"NPROC=2 shardtune launch one_node sft {line} --output_dir launched --report_to wandb")
    alone, *others = (
        [json.loads(row)["eval_captain_eval_loss"] for row in rows.splitlines() if "eval_" in row]
        for rows in ((tmp_path / name / "metrics.jsonl").read_text() for name in ("outputs/demo", "two", "launched"))
    )
    assert others == [pytest.approx(alone, rel=1e-4)] * 2 and len(alone) == 2
    assert "which fits" in run("shardtune sft --config lora_8b $MODEL --estimate")


def test_data_and_drafts(run, models, tmp_path):
    turns = [[("user", row["txt"][:9]), ("assistant", row["txt"][9:])] for row in toy.ROWS[:4]]
    rows = [{"messages": [{"role": role, "content": text} for role, text in own]} for own in turns]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    tokenizer = f"--tokenizer_path {models()}"
    run("PASS=open shardtune data encrypt rows.jsonl")
    assert run("PASS=open shardtune data decrypt rows.jsonl.age --output -") == (tmp_path / "rows.jsonl").read_text()
    assert "rows       4" in run(f"PASS=open shardtune data inspect rows.jsonl.age {tokenizer}")
    assert "froze" in run(f"shardtune data freeze rows.jsonl {tokenizer} --output_dir frozen")
    run("shardtune infer regenerate $MODEL --dataset rows.jsonl --output own.jsonl --max_new_tokens 8")
    run("shardtune infer dump $MODEL --train_dataset own.jsonl --method eagle3 --output_dir states")
    output = run("shardtune draft --config eagle3 $MODEL --train_dataset states --eval_fraction 0 --max_steps 2")
    hint = output.partition("Measure it: ")[2].splitlines()[0].replace("FILE", "rows.jsonl")
    assert "identical to the target's own" in run(f"{hint} --max_new_tokens 4")


def test_preferences_and_distillation(run, models):
    hint = run("shardtune dpo --config dpo_demo $MODEL --max_steps 1").partition("Talk to it: ")[2].splitlines()[0]
    assert hint.startswith("shardtune infer chat")
    line = "--config dpo_demo $MODEL --max_steps 1 --output_dir two"
    assert "reward_accuracy" in run(f"torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 -m dpo {line}")
    output = run(
        f"shardtune distill --config distill_demo $MODEL --teacher_model_name_or_path {models()} --max_steps 1"
    )
    assert "token_accuracy" in run(output.partition("Compare it with the base: ")[2].splitlines()[0] + " --max_rows 2")


def test_grpo_finds_its_presets_rows_and_reward(run):
    line = "--config grpo_demo $MODEL --max_steps 1 --max_new_tokens 4"
    assert "Talk to it: shardtune infer chat" in run(f"shardtune grpo {line}")
    two = f"torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 -m grpo {line} --output_dir two"
    assert "eval_validation_reward" in run(two)
    assert "which fits" in run("shardtune grpo --config grpo $MODEL --estimate")


def test_scorers(run, tmp_path):
    hint = run("shardtune decide --config decide_demo $MODEL --max_steps 2").partition("Use it: ")[2].strip()
    (tmp_path / "rows.jsonl").write_text('{"description": "Up?", "options": ["yes", "no"]}\n')
    assert '"selected"' in run(f"{hint.replace('FILE', 'rows.jsonl')} --json")
    program = "from infer import load_scorer; print(len(load_scorer('outputs/decide_demo/final').labels))"
    assert run(f'python -c "{program}"').startswith("6\n")


def test_what_is_missing_is_named_or_done_without(run):
    """It removes packages, so it comes last."""
    line = "shardtune sft --config demo $MODEL --max_steps 1 --overwrite_output_dir"
    assert "pip install bitsandbytes" in run(f"{line} --load_in_4bit", fails=True)
    assert "pip install datasets" in run(f"{line} --train_dataset hf://owner/name", fails=True)
    for package in ("triton", "liger-kernel"):  # TRITON_INTERPRET makes a CPU want Liger, as a GPU does
        run(f"pip uninstall --yes {package}")
        assert "needs the packages liger-kernel and triton" in run(f"TRITON_INTERPRET=1 {line}")
    assert "Install liger-kernel and triton" in run(f"TRITON_INTERPRET=1 {line} --liger on", fails=True)
    assert "Liger" not in run(line)
