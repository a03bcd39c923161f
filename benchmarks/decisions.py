"""Train a scorer on BANKING77, or time prefix trees against separate branches.

    python -m benchmarks.decisions train FOLDER OUTPUT_FOLDER
    python -m benchmarks.decisions speed FOLDER OUTPUT_FOLDER

FOLDER holds banking77_train.csv; docs/performance.md says where it comes from.
"""

import argparse
import csv
import itertools
import random
import time
from pathlib import Path
from typing import Any

import decide
import infer
from benchmarks.harness import print_row, read_metrics, run_apart
from benchmarks.workloads import write_rows
from shardtune.options.parse import spell_options

RECIPE = {
    "model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct", "lora": True, "lora_r": 16, "lora_dropout": 0,
    "global_batch_size": 8, "learning_rate": 5e-4, "lr_scheduler_type": "linear", "warmup_steps": 15,
    "report_to": "none", "overwrite_output_dir": True,
}  # fmt: skip


def train(settings: dict[str, Any]) -> list[dict[str, Any]]:
    run_apart(decide.main, spell_options(RECIPE | settings))
    return read_metrics(settings["output_dir"])


def measure_accuracy(rows: list[dict[str, str]], options: argparse.Namespace) -> None:
    held_out, folder, started = rows[: options.eval_rows], options.output, time.perf_counter()
    files = {"train_dataset": rows[options.eval_rows :], "eval_dataset": held_out}
    settings: dict[str, Any] = {name: write_rows(own, folder / f"{name[:-8]}.jsonl") for name, own in files.items()}
    settings |= {"num_options": "2-8", "max_steps": options.steps, "eval_steps": options.steps, "eval_on_start": True}
    first, *steps = train(settings | {"output_dir": folder / "run", "cpu_threads": options.threads})
    minutes, last = (time.perf_counter() - started) / 60, steps[-1]
    print(f"{options.steps} steps took {sum(row['step_seconds'] for row in steps) / 60:.1f} of {minutes:.1f} minutes.")
    print_row("options", "rows", "chance", "untrained", "trained", is_header=True)
    shares = (last["eval_eval_chance_accuracy"], first["eval_eval_accuracy"], last["eval_eval_accuracy"])
    print_row("2 to 8", len(held_out), *(f"{share:.1%}" for share in shares))
    scorer, some = infer.load_scorer(folder / "run/final"), held_out[: options.full_rows]
    hits = [scorer.labels[own.selected] == row["category"] for own, row in zip(scorer(some), some, strict=True)]
    print_row(len(scorer.labels), len(some), f"{1 / len(scorer.labels):.1%}", "", f"{sum(hits) / len(hits):.1%}")


def measure_speed(rows: list[dict[str, str]], options: argparse.Namespace) -> None:
    folder = options.output
    settings = {
        "train_dataset": write_rows(rows, folder / "all.jsonl"),
        "output_dir": folder / "timed",
        "save_steps": 0,
    }
    settings |= {"cpu_threads": options.threads}
    print_row("options", "batching", "seconds", "tokens computed", "of separate branches'", is_header=True)
    cases = [*itertools.product([8], ("tree", "packed"), [4], [3]), (77, "tree", 1, 2)]
    for count, batching, size, num_steps in cases:
        case = {"num_options": count, "batching": batching, "global_batch_size": size, "max_steps": num_steps}
        _, *steps = train(settings | case)  # the first step warms up
        seconds, computed, tokens = (
            sum(row[key] for row in steps) for key in ("step_seconds", "computed_tokens", "tokens")
        )
        print_row(count, batching, f"{seconds:.1f}", f"{computed:,}", f"1/{tokens / computed:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=["train", "speed"])
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--steps", type=int, default=250)
    parser.add_argument("--eval_rows", type=int, default=400)
    parser.add_argument("--full_rows", type=int, default=100, help="of those, how many to score with all 77 options")
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    with (options.data / "banking77_train.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    random.Random(0).shuffle(rows)
    options.output.mkdir(parents=True, exist_ok=True)
    (measure_accuracy if options.task == "train" else measure_speed)(rows, options)


if __name__ == "__main__":
    main()
