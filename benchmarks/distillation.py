"""Distil SmolLM2-360M into the 135M on GSM8K, beside plain fine-tuning on the same rows.

    python -m benchmarks.distillation FOLDER OUTPUT_FOLDER

Each row of the table is the plain loss on GSM8K's last answers. A repeated command goes on from the last checkpoint.
"""

import argparse
from pathlib import Path
from typing import Any

import distill
import sft
from benchmarks.harness import print_row, read_metrics, run_apart
from benchmarks.workloads import read_workload, write_rows
from shardtune.options.parse import spell_options

RECIPE = {
    "lora": True, "lora_r": 16, "lora_init": "standard", "lora_dropout": 0, "global_batch_size": 2,
    "learning_rate": 5e-4, "lr_scheduler_type": "linear", "warmup_steps": 0, "save_steps": 4, "resume": True,
}  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with gsm8k_train.jsonl")
    parser.add_argument("output", type=Path)
    parser.add_argument("--student", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rows", type=int, default=40)
    parser.add_argument("--held_out", type=int, default=16)
    options = parser.parse_args()
    folder, rows = options.output, read_workload("unrelated", options.data)
    folder.mkdir(parents=True, exist_ok=True)
    shared = RECIPE | {
        "model_name_or_path": options.student, "report_to": "none", "eval_steps": options.rows,
        "train_dataset": write_rows(rows[: options.rows], folder / "train.jsonl"),
        "eval_dataset": write_rows(rows[-options.held_out :], folder / "held_out.jsonl"),
    }  # fmt: skip
    untrained = {"dry_run": True, "eval_on_start": True, "resume": None}
    runs: dict[str, tuple[Any, dict[str, Any]]] = {
        "student": (sft, untrained),
        "teacher": (sft, untrained | {"model_name_or_path": options.teacher}),
        "fine-tuned": (sft, {}),
        "distilled": (distill, {"teacher_model_name_or_path": options.teacher}),
    }
    for name, (script, settings) in runs.items():
        if not (folder / name / "final").exists():
            run_apart(script.main, spell_options(shared | settings | {"output_dir": folder / name}))
    print_row("model", "held-out loss", "seconds of training", "peak GiB", is_header=True)
    for name in runs:
        *_, last = logged = read_metrics(folder / name)
        seconds, peak = sum(row.get("step_seconds", 0) for row in logged), last["peak_memory_bytes"] / 2**30
        print_row(name, f"{last['eval_held_out_loss']:.4f}", f"{seconds:.0f}", f"{peak:.1f}")


if __name__ == "__main__":
    main()
