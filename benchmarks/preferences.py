"""Time an epoch of dpo.py and of TRL's DPOTrainer, with the reference's pass, on the CPU in one process each.

    python -m benchmarks.preferences FOLDER --rows 12 --batch 4 --results results.json

Both get the same model, token ids, pairs in each step, starting adapter, precision (fp32) and optimizer, and must give
the same loss at every step. TRL's best settings are found first, by two steps of each on the model's first few layers.
Figures are medians of three runs. With --results, a command that was stopped goes on where it was.
"""

import argparse
import contextlib
import dataclasses
import io
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import datasets
import numpy as np
import peft
import torch
from trl import DPOConfig, DPOTrainer

import dpo
import shardtune.api as st
import shardtune.preferences.api as preferences
from benchmarks.against_trl import (
    BATCH,
    LEAN,
    RANK,
    RATE,
    SEED,
    Job,
    Result,
    Runs,
    measure_peak_bytes,
    time_script,
    time_trainer,
    with_head_on_labels,
)
from benchmarks.comparing import start_comparison
from benchmarks.harness import print_row, run_apart
from shardtune.options.parse import spell_options

CANDIDATES: dict[str, dict[str, Any]] = {
    "batch 1": {"per_device_train_batch_size": 1},
    "batch 1, reference first": {"per_device_train_batch_size": 1, "precompute_ref_log_probs": True},
    "batch 2, by length": {"per_device_train_batch_size": 2},
}  # its padding_free only warns


def spell_job(job: Job, folder: str) -> list[str]:
    return spell_options({
        "model_name_or_path": job.model, "train_dataset": job.rows, "config_overrides": job.overrides, "lora": True,
        "lora_r": RANK, "global_batch_size": job.batch, "learning_rate": RATE, "warmup_steps": 0, "save_steps": 0,
        "report_to": "none", "output_dir": folder, "cache_dir": job.rows.parent, "max_length": job.max_length,
    })  # fmt: skip


def start_alike(model: Any) -> Any:
    """Give the adapter the same random start in both programs."""
    generator = torch.Generator().manual_seed(SEED)
    for name, weight in model.named_parameters():
        if "lora_A" in name:
            weight.data.copy_(torch.nn.init.kaiming_uniform_(torch.empty(weight.shape), 5**0.5, generator=generator))
    return model


def run_ours(job: Job, settings: dict[str, Any] | None = None) -> Result:
    compute, add_lora, seconds = preferences.Reference.compute, dpo.sft.add_lora, []

    def timed(*arguments: Any) -> None:
        started = time.perf_counter()
        compute(*arguments)
        seconds.append(time.perf_counter() - started)

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(preferences.Reference, "compute", timed),
        mock.patch.object(dpo.sft, "add_lora", lambda *arguments: start_alike(add_lora(*arguments))),
    ):
        steps, rows = time_script(dpo, spell_job(job, folder) + spell_options(settings or {}), folder)
    steps = [own + sum(seconds) / len(steps) for own in steps]  # each with its share of the reference's pass
    num_tokens = 2 * sum(row["computed_tokens"] for row in rows)  # once more for the reference
    return Result(steps, measure_peak_bytes(job), num_tokens, 0, [row["loss"] for row in rows])


def load_pairs(job: Job) -> tuple[Any, Any]:
    options = st.parse_options(preferences.PreferenceOptions, spell_job(job, "none"))
    pair_format = preferences.load_pair_format(options)
    with contextlib.redirect_stderr(io.StringIO()):
        return st.load_datasets(options, pair_format, None, st.World())[0], pair_format.tokenizer


def read_usable(data: Path, job: Job) -> list[bytes]:
    """Return the lines that cutting leaves a reply: an even number, or TRL's last batch of 2 would weigh one twice."""
    lines = (data / "orca_pairs.jsonl").read_bytes().splitlines(keepends=True)
    job.rows.write_bytes(b"".join(lines))
    rows, _ = load_pairs(job)
    return [lines[rows.locate(row)[1]] for row in range(len(rows) // 2 * 2)]


@with_head_on_labels
def run_trl(job: Job, settings: dict[str, Any]) -> Result:
    (rows, tokenizer), items = load_pairs(job), []
    for row in np.random.RandomState([SEED, 0]).permutation(len(rows)):  # the order of dpo.py's first epoch
        chosen, rejected = rows.samples(int(row))
        parts = (chosen.input_ids[~chosen.trained], *(side.input_ids[side.trained] for side in (chosen, rejected)))
        items.append(
            dict(zip(("prompt_ids", "chosen_ids", "rejected_ids"), map(np.ndarray.tolist, parts), strict=True))
        )
    if settings["per_device_train_batch_size"] > 1:
        steps = (items[start : start + job.batch] for start in range(0, len(items), job.batch))
        items = [item for step in steps for item in sorted(step, key=lambda item: sum(map(len, item.values())))]
    model = job.load_for_trl()
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
        mock.patch.object(DPOTrainer, "_prepare_dataset", lambda _, rows, *__: rows),  # they are tokenised already
    ):
        config = DPOConfig(folder, **job.configure_trl(LEAN | settings))
        adapter = peft.LoraConfig(r=RANK, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
        datasets.Dataset.from_list(items).save_to_disk(f"{folder}/rows")  # the reference's pass caches beside it
        started = time.perf_counter()
        trainer = DPOTrainer(
            model, None, config, train_dataset=datasets.load_from_disk(f"{folder}/rows"),
            processing_class=tokenizer, peft_config=adapter,
        )  # fmt: skip
        start_alike(trainer.model)
        return time_trainer(trainer, job, started if config.precompute_ref_log_probs else time.perf_counter())


def measure_gap(ours: Result, theirs: Result) -> float:
    """Return the largest difference between two runs' losses, as a share of how far ours moved from their start."""
    return float(np.abs(np.subtract(ours.losses, theirs.losses)).max() / np.ptp(ours.losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with orca_pairs.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=3 * BATCH, help="the first so many usable ones")
    parser.add_argument("--batch", type=int, default=BATCH, help="pairs in a step")
    options = start_comparison(parser, CANDIDATES, trial_layers=2)
    with tempfile.TemporaryDirectory() as folder:
        job = Job(options.model, Path(folder) / "pairs.jsonl", "auto", True, options.layers, options.batch)
        best, stored = options.best, Runs(options.results)
        lines = run_apart(read_usable, options.data, job)
        if best is None:
            job.rows.write_bytes(b"".join(lines[: 2 * job.batch]))
            trial = dataclasses.replace(job, num_layers=options.trial_layers)
            ours, results = stored.take(run_ours, trial, {}), {}
            for name, settings in CANDIDATES.items():
                results[name] = theirs = stored.take(run_trl, trial, settings)
                print(f"TRL, {name}: {theirs.seconds:.1f} s, gap {measure_gap(ours, theirs):.4f}", file=sys.stderr)
            best = min(
                (name for name in results if measure_gap(ours, results[name]) < 0.01), key=lambda n: results[n].seconds
            )
        job.rows.write_bytes(b"".join(lines[: options.rows]))
        runs = [
            (stored.take(run_ours, job, {}, repeat), stored.take(run_trl, job, CANDIDATES[best], repeat))
            for repeat in range(options.repeats)
        ]
    sides = dict(zip(("shardtune", f"TRL, {best}"), zip(*runs, strict=True), strict=True))
    seconds = {name: statistics.median(run.seconds for run in own) for name, own in sides.items()}
    print_row("program", "seconds an epoch", "speed", "peak GiB", "tokens computed", "last loss", is_header=True)
    for name, own in sides.items():
        speed, peak_bytes = seconds[f"TRL, {best}"] / seconds[name], statistics.median(run.peak_bytes for run in own)
        cells = [f"{seconds[name]:.1f}", f"{speed:.2f}", f"{peak_bytes / 2**30:.2f}"]
        print_row(name, *cells, f"{own[0].num_computed_tokens:,}", f"{own[0].losses[-1]:.5f}")
    for ours, theirs in runs:
        if measure_gap(ours, theirs) > 0.01:
            raise SystemExit(f"TRL has the losses {theirs.losses}, and dpo.py {ours.losses}.")


if __name__ == "__main__":
    main()
