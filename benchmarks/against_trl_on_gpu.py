"""Time LoRA on an 8B model in bf16 on one GPU of 80 GB, by our scripts and by TRL, on the public files.

    python -m benchmarks.against_trl_on_gpu FOLDER
    python -m benchmarks.against_trl_on_gpu FOLDER --workloads unrelated,pairs --steps 10

The weights are random, in Llama 3 8B's shape, and take 16 GB in TMPDIR. Both programs get the same token ids, labels
and rows in each step. TRL gets Liger's layers, and the fastest of a few ways to batch. The first step is not counted.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers

from benchmarks import against_trl, preferences
from benchmarks.against_trl import LEAN, Job, Result, require_same_loss
from benchmarks.harness import LLAMA_8B, print_row, run_apart, write_random_model
from benchmarks.workloads import SAMPLE_FORMATS, read_workload, write_rows
from shardtune.model.load import quieten_transformers
from shardtune.world import set_gpu_defaults

# Rows in a step, the longest row, and TRL's rows in a micro-batch: about as many as fit without recomputing.
WORKLOADS = {
    "unrelated": (32, 1024, 16),
    "tools": (32, 1024, 8),
    "agent": (8, 6144, 1),
    "pairs": (16, 1024, 2),
    "shared_prompt": (32, 1024, 8),
}
BF16_TOLERANCE = 2e-3


def list_candidates(name: str, size: int) -> dict[str, dict[str, Any]]:
    by_length: dict[str, Any] = {} if name == "pairs" else {"by_length": True}  # pairs are always sorted
    candidates = {f"batch {size}, by length": by_length}
    if size > 1:
        candidates[f"batch {size // 2}, by length"] = by_length | {"per_device_train_batch_size": size // 2}
    if size > 1 and name != "pairs":
        candidates[f"batch {size}, padding-free"] = {"padding_free": True, "max_length": None}
    common = LEAN | {"use_liger_kernel": True, "per_device_train_batch_size": size}
    return {title: common | settings for title, settings in candidates.items()}


def run_trl(run: Callable[..., Result], job: Job, settings: dict[str, Any]) -> Result:
    set_gpu_defaults()  # they suit its changing shapes as they do ours
    return run(job, settings)


def compare(name: str, job: Job, size: int) -> None:
    if name == "pairs":
        ours, run = run_apart(preferences.run_ours, job), preferences.run_trl
    else:
        ours, run = run_apart(against_trl.run_ours, job, {}), against_trl.run_trl
    results = {"shardtune": ours}
    for title, settings in list_candidates(name, size).items():
        try:
            results[f"TRL, {title}"] = theirs = run_apart(run_trl, run, job, settings)
            require_same_loss(ours, theirs, title, 1, BF16_TOLERANCE)
        except torch.OutOfMemoryError:
            print(f"TRL ({title}) runs out of memory on {name}.", file=sys.stderr)
    seconds = {title: sum(result.step_seconds[1:]) for title, result in results.items()}
    best = min(list(seconds.values())[1:])
    for title, result in results.items():
        figures = (f"{figure:.2f}" for figure in (seconds[title], best / seconds[title], result.peak_bytes / 2**30))
        print_row(name, title, *figures, f"{result.num_computed_tokens:,}", f"{result.losses[0]:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with the public data")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workloads", default=",".join(WORKLOADS))
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--layers", type=int, default=LLAMA_8B["num_hidden_layers"])
    options = parser.parse_args()
    quieten_transformers()
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder:
        model, sizes = Path(folder) / "model", LLAMA_8B | {"num_hidden_layers": options.layers}
        run_apart(write_random_model, model, "llama", sizes, torch.device("cuda"))  # a fork cannot inherit CUDA
        transformers.AutoTokenizer.from_pretrained(options.tokenizer).save_pretrained(model)
        titles = ("seconds", "speed against TRL's best", "peak GiB", "tokens computed", "first loss")
        print_row("workload", "program", *titles, is_header=True)
        for name in options.workloads.split(","):
            (batch, max_length, size), path = WORKLOADS[name], Path(folder) / f"{name}.jsonl"
            job = Job(str(model), path, SAMPLE_FORMATS.get(name, "auto"), True, None, batch, max_length, on_gpu=True)
            if name == "pairs":
                lines = run_apart(preferences.read_usable, options.data, job)
                path.write_bytes(b"".join(lines[: batch * options.steps]))
            else:
                write_rows(read_workload(name, options.data)[: batch * options.steps], path)
            compare(name, job, size)


if __name__ == "__main__":
    main()
