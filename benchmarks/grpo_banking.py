"""BANKING77 behind its list of intents: a short fine-tune, then GRPO beside more fine-tuning for the same time.

    python -m benchmarks.grpo_banking FOLDER OUT

Each stage is one of the product's own commands, and the same command goes on after the last finished one. GRPO and the
further fine-tune both go on from the first adapter, on rows that it has not seen. The fine-tune gets as many steps as
fit in the time of GRPO's, at the first one's speed. Accuracy is the greedy reply's exact match on held-out rows.
"""

import argparse
import json
import math
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import print_row, read_metrics
from benchmarks.workloads import read_workload, write_rows
from shardtune.files.atomic import write_atomically
from shardtune.inference.comparison import compare
from shardtune.options.parse import spell_options

ROOT = Path(__file__).parent.parent
MAX_NEW_TOKENS = 20  # the longest intent has 17


def run(command: list[str], settings: dict[str, Any]) -> None:
    subprocess.run([sys.executable, str(ROOT / command[0]), *command[1:], *spell_options(settings)], check=True)


def train(script: str, folder: Path, rows: list[dict[str, Any]], settings: dict[str, Any]) -> list[float]:
    """Train on the rows once, and return each step's seconds. A stopped stage begins again, so that those are true."""
    if not (folder / "final").exists():
        shutil.rmtree(folder, ignore_errors=True)
        dataset = write_rows(rows, folder.with_suffix(".jsonl"))
        fixed = {"lora": True, "num_train_epochs": 1, "save_steps": 0, "report_to": "none", "output_dir": folder}
        run([script], settings | fixed | {"train_dataset": dataset})
    return [row["step_seconds"] for row in read_metrics(folder) if "step_seconds" in row]


def evaluate(folder: Path, held_out: Path, settings: dict[str, Any]) -> np.ndarray:
    """Return whether each held-out row is answered rightly."""
    if not (output := folder.with_name(f"{folder.name}_replies.jsonl")).exists():
        own = {"dataset": held_out, "max_new_tokens": MAX_NEW_TOKENS, "batch_size": 64, "output": output}
        run(["infer.py", "evaluate"], settings | own | {"model_name_or_path": folder / "final", "num_shown": 0})
    return np.array([json.loads(line)["exact_match"] for line in output.read_bytes().splitlines()])


def spell_accuracy(hits: np.ndarray) -> str:
    """With Wilson's 95% interval."""
    share, spread = hits.mean(), 1.96**2 / len(hits)
    centre = (share + spread / 2) / (1 + spread)
    margin = math.sqrt(spread * share * (1 - share) + spread**2 / 4) / (1 + spread)
    return f"{share:.1%} ({centre - margin:.1%} to {centre + margin:.1%})"


def spell_gain(hits: np.ndarray, before: np.ndarray) -> str:
    """In points, with the interval of `evaluate --against`, which is paired by row."""
    first, second = (np.column_stack([own, np.ones(len(own))]) for own in (hits, before))
    gain = compare(first, second, is_yes_or_no=True)
    value, low, high = (100 * float(gain[name] or 0) for name in ("value", "low", "high"))
    return f"{value:+.1f} ({low:+.1f} to {high:+.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with the public data")
    parser.add_argument("out", type=Path, help="a folder for the runs")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layers", type=int, help="use only so many of the model's layers")
    parser.add_argument("--held_out_rows", type=int, default=500)
    parser.add_argument("--batch", type=int, default=16, help="rows in a step of fine-tuning, and prompts in GRPO's")
    parser.add_argument("--first_steps", type=int, default=40)
    parser.add_argument("--grpo_steps", type=int, default=30)
    parser.add_argument("--learning_rate", type=float, default=5e-4, help="of both fine-tunes")
    parser.add_argument("--grpo_rate", type=float, default=1e-4)
    options = parser.parse_args()
    (out := options.out).mkdir(parents=True, exist_ok=True)
    sizes = json.dumps({name: value for name, value in vars(options).items() if name not in ("data", "out")})
    if (record := out / "settings.json").exists() and record.read_text() != sizes:
        raise SystemExit(f"{out} was begun with other settings: {record.read_text()}. Name another folder.")
    write_atomically(record, sizes.encode())

    rows, batch = read_workload("shared_prompt", options.data), options.batch
    held_out = write_rows(rows[: options.held_out_rows], out / "held_out.jsonl")
    questions = {row["messages"][1]["content"].strip().lower() for row in rows[: options.held_out_rows]}
    rows = [row for row in rows if row["messages"][1]["content"].strip().lower() not in questions]
    first_rows, later_rows = rows[: options.first_steps * batch], rows[options.first_steps * batch :]
    common: dict[str, Any] = {"cache_dir": out / "cache"}
    training = common | {"model_name_or_path": options.model, "global_batch_size": batch, "warmup_steps": 2}
    training |= {"lr_scheduler_type": "linear", "learning_rate": options.learning_rate}
    if options.layers:
        training["config_overrides"] = {"num_hidden_layers": options.layers}

    new_adapter = {"lora_r": 16, "lora_init": "standard", "lora_dropout": 0}
    seconds = {"first": train("sft.py", out / "first", first_rows, training | new_adapter)}
    training["init_adapter"] = out / "first/final"
    sampling = {"reward": "exact_match", "max_new_tokens": MAX_NEW_TOKENS, "learning_rate": options.grpo_rate}
    seconds["grpo"] = train("grpo.py", out / "grpo", later_rows[: options.grpo_steps * batch], training | sampling)
    num_steps = max(1, round(sum(seconds["grpo"]) / np.median(seconds["first"])))
    seconds["more"] = train("sft.py", out / "more", later_rows[: num_steps * batch], training)
    hits = {name: evaluate(out / name, held_out, common) for name in seconds}

    titles = ("steps", "rows", "seconds of steps", "held-out accuracy", "points over the short fine-tune")
    print_row("run", *titles, is_header=True)
    for name, title in {"first": "short fine-tune", "grpo": "then GRPO", "more": "then more fine-tuning"}.items():
        gain = "" if name == "first" else spell_gain(hits[name], hits["first"])
        own = seconds[name]
        print_row(title, len(own), len(own) * batch, f"{sum(own):.0f}", spell_accuracy(hits[name]), gain)
    print(f"\nGRPO less more fine-tuning, in points: {spell_gain(hits['grpo'], hits['more'])}.")


if __name__ == "__main__":
    main()
