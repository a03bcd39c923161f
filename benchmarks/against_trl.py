"""Time three steps of sft.py and of TRL's SFTTrainer, alternately, on the CPU in one process each.

    make bench DATA=FOLDER
    python -m benchmarks.against_trl FOLDER --workloads unrelated --modes lora --results results.json

Both get the same model, token ids, labels, rows in each step, precision (fp32), optimizer and LoRA settings.
TRL's best settings are found first, by one step of each candidate on the model's first few layers.
Figures are medians of three runs. With --results, a command that was stopped goes on where it was, and so does one with
more --repeats. On two cores, one run of a workload takes about three minutes with --best, --skip_defaults and
--skip_alike; --batch 4 fits all three into that time.
"""

import argparse
import contextlib
import dataclasses
import hashlib
import io
import itertools
import json
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from resource import RUSAGE_SELF, getrusage
from typing import Any
from unittest import mock

import datasets
import numpy as np
import peft
import torch
import transformers
from trl import SFTConfig, SFTTrainer

import sft
from benchmarks.comparing import start_comparison
from benchmarks.harness import print_row, read_metrics, run_apart
from benchmarks.workloads import SAMPLE_FORMATS, read_workload, write_rows
from mydataset import SupervisedDataset
from shardtune.files.atomic import write_atomically
from shardtune.model.kernels.matmul import measure_flops_per_second
from shardtune.options.parse import spell_options
from shardtune.run.log import RunLog

BATCH, RANK, LENGTH, SEED, RATE = 16, 16, 1024, 3407, 1e-5
# The agent's chats open with 4,321 tokens alike. So few and so cut, they share as much as the whole file does.
AGENT: dict[str, Any] = {"batch": 3, "max_length": 5120}
LEAN = {
    "activation_checkpointing" if hasattr(SFTConfig, "activation_checkpointing") else "gradient_checkpointing": False
}
CANDIDATES: dict[str, dict[str, Any]] = {
    "batch 1": LEAN | {"per_device_train_batch_size": 1},
    "batch 2, by length": LEAN | {"per_device_train_batch_size": 2, "by_length": True},
    "batch 4, by length": LEAN | {"per_device_train_batch_size": 4, "by_length": True},
    "batch 2, padding-free": LEAN | {"per_device_train_batch_size": 2, "padding_free": True, "max_length": None},
    "packing": LEAN | {"per_device_train_batch_size": 1, "packing": True},
}

# On a CPU, TRL would run its head on unlabelled tokens too. This makes it skip them, as it does on a GPU.
with_head_on_labels = mock.patch("trl.trainer.utils._use_triton", lambda _: True)


@dataclasses.dataclass(frozen=True)
class Job:
    model: str
    rows: Path
    sample_format: str
    lora: bool
    num_layers: int | None = None
    batch: int = BATCH
    max_length: int = LENGTH
    on_gpu: bool = False

    @property
    def overrides(self) -> dict[str, int]:
        return {"num_hidden_layers": self.num_layers} if self.num_layers else {}

    def load_for_trl(self) -> Any:
        place = {"dtype": torch.bfloat16, "device_map": "cuda"} if self.on_gpu else {"dtype": torch.float32}
        return transformers.AutoModelForCausalLM.from_pretrained(self.model, **place, **self.overrides)

    def configure_trl(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Return what SFTConfig and DPOConfig both take."""
        return {
            "bf16": self.on_gpu, "use_cpu": not self.on_gpu, "learning_rate": RATE, "lr_scheduler_type": "constant",
            "num_train_epochs": 1, "train_sampling_strategy": "sequential", "logging_steps": 1, "save_strategy": "no",
            "report_to": "none", "disable_tqdm": True, "max_length": self.max_length,
            "gradient_accumulation_steps": self.batch // settings.get("per_device_train_batch_size", 8),
        } | settings  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Result:
    step_seconds: list[float]
    peak_bytes: int  # allocated on a GPU, or else resident, the imports of both programs included
    num_computed_tokens: int
    largest_micro_batch: int
    losses: list[float]
    flops: float = 0.0

    @property
    def seconds(self) -> float:
        return sum(self.step_seconds)


def measure_peak_bytes(job: Job) -> int:
    return torch.cuda.max_memory_allocated() if job.on_gpu else getrusage(RUSAGE_SELF).ru_maxrss * 1024


def time_script(script: Any, arguments: list[str], folder: str) -> tuple[list[float], list[dict[str, Any]]]:
    """Train, and return each step's seconds and metrics. As TRL's do, the seconds run from log entry to log entry."""
    write, times = RunLog.write, []

    def write_timed(*values: Any) -> Any:
        times.append(time.perf_counter())
        return write(*values)

    with contextlib.redirect_stderr(io.StringIO()) as output, mock.patch.object(RunLog, "write", write_timed):
        try:
            script.main(arguments)
        except SystemExit:
            raise RuntimeError(output.getvalue()) from None
    rows = read_metrics(Path(folder))
    return [rows[0]["step_seconds"], *np.diff(times).tolist()], rows


def time_trainer(trainer: Any, job: Job, started: float) -> Result:
    """Train, and time each step up to its log entry, which waits for the device."""
    sizes: list[int] = []
    trainer.model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: sizes.append(inputs[0].numel()))
    times, losses = [started], []

    class Clock(transformers.TrainerCallback):
        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if "loss" in logs:
                times.append(time.perf_counter())
                losses.append(logs["loss"])

    trainer.add_callback(Clock)
    trainer.train()
    return Result(np.diff(times).tolist(), measure_peak_bytes(job), sum(sizes), max(sizes), losses)


def run_ours(job: Job, settings: dict[str, Any]) -> Result:
    settings = dict(settings)
    torch.backends.mkldnn.enabled = settings.pop("onednn", True)
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "model_name_or_path": job.model, "train_dataset": job.rows, "sample_format": job.sample_format,
            "config_overrides": job.overrides, "global_batch_size": job.batch, "lora": job.lora, "lora_r": RANK,
            "lora_dropout": 0, "lora_init": "standard", "learning_rate": RATE, "warmup_steps": 0, "save_steps": 0,
            "report_to": "none", "output_dir": folder, "cache_dir": job.rows.parent, "max_length": job.max_length,
        }  # fmt: skip
        seconds, rows = time_script(sft, spell_options(options | settings), folder)
    rate = measure_flops_per_second(torch.device("cpu"), torch.float32)
    return Result(
        seconds,
        measure_peak_bytes(job),
        sum(row["computed_tokens"] for row in rows),
        0,
        [row["loss"] for row in rows],
        sum(row["utilisation"] * row["step_seconds"] * rate for row in rows),
    )


@with_head_on_labels
def run_trl(job: Job, settings: dict[str, Any]) -> Result:
    settings = dict(settings)
    with contextlib.redirect_stderr(io.StringIO()):
        rows = SupervisedDataset(
            job.rows, job.model, job.max_length, sample_format=job.sample_format, cache_dir=str(job.rows.parent)
        )
    order = np.random.RandomState([SEED, 0]).permutation(len(rows))  # the order of sft.py's first epoch
    items = [{name: value.tolist() for name, value in rows[int(row)].items()} for row in order]
    if settings.pop("by_length", False):  # within each step, which groups as well as the same steps allow
        steps = (items[start : start + job.batch] for start in range(0, len(items), job.batch))
        items = [item for step in steps for item in sorted(step, key=lambda item: len(item["input_ids"]))]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        config = SFTConfig(folder, **job.configure_trl(settings))
        adapter = peft.LoraConfig(r=RANK, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
        trainer = SFTTrainer(
            job.load_for_trl(), config, train_dataset=datasets.Dataset.from_list(items),
            processing_class=rows.tokenizer, peft_config=adapter if job.lora else None,
        )  # fmt: skip
        if config.packing:  # as many steps as without it
            trainer.args.gradient_accumulation_steps = math.ceil(len(trainer.train_dataset) / (len(items) / job.batch))
        return time_trainer(trainer, job, time.perf_counter())


def require_same_loss(ours: Result, theirs: Result, name: str, num_steps: int, tolerance: float = 2e-4) -> None:
    if not np.allclose(ours.losses[:num_steps], theirs.losses[:num_steps], rtol=tolerance):
        raise SystemExit(f"TRL ({name}) has the losses {theirs.losses}, and sft.py {ours.losses}.")


class Runs:
    """Runs each program in a process of its own, unless the file has its result from the same code and settings."""

    def __init__(self, path: Path | None) -> None:
        self._path, root = path, Path(sft.__file__).parent
        self._results = json.loads(path.read_text()) if path and path.exists() else {}
        sources = [root / "sft.py", *sorted((root / "shardtune").rglob("*.py"))]
        self._code = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:12]

    def take(self, run: Callable[..., Result], job: Job, settings: dict[str, Any], repeat: int = 0) -> Result:
        rows = hashlib.sha256(job.rows.read_bytes()).hexdigest()[:12]
        key = json.dumps([run.__name__, vars(job) | {"rows": rows}, settings, repeat, self._code])
        if key not in self._results:
            self._results[key] = vars(run_apart(run, job, settings))
            if self._path:
                write_atomically(self._path, json.dumps(self._results, indent=1).encode())
        return Result(**self._results[key])


def find_best(job: Job, stored: Runs) -> str:
    ours, seconds = stored.take(run_ours, job, {}), {}
    for name, settings in CANDIDATES.items():
        if job.batch % settings["per_device_train_batch_size"]:
            continue
        theirs = stored.take(run_trl, job, settings)
        require_same_loss(ours, theirs, name, 1)
        seconds[name] = theirs.seconds
    print(
        f"TRL's trial seconds on {job.rows.stem}:",
        {name: round(value, 1) for name, value in seconds.items()},
        file=sys.stderr,
    )
    return min(seconds, key=seconds.__getitem__)


def compare(
    job: Job, best: str, stored: Runs, num_repeats: int, rate: float, with_alike: bool, with_defaults: bool
) -> None:
    runs: dict[str, list[Result]] = {}
    for repeat in range(num_repeats):
        ours = stored.take(run_ours, job, {}, repeat)
        tuned = stored.take(run_trl, job, CANDIDATES[best], repeat)
        results = {"shardtune": ours, f"TRL, {best}": tuned}
        if job.lora and with_alike:  # the same library for products as TRL's, and a micro-batch as large
            alike = {"onednn": False, "micro_batch_tokens": tuned.largest_micro_batch}
            results[f"shardtune, MKL, {tuned.largest_micro_batch} tokens"] = stored.take(run_ours, job, alike, repeat)
        if with_defaults and job.max_length == LENGTH and job.batch % 8 == 0:  # their batch of 8 long rows is too much
            results["TRL, defaults"] = stored.take(run_trl, job, {}, repeat)
        for name, result in results.items():
            # Adapters start from different random numbers, and packing moves rows between steps.
            if "packing" not in name or len(ours.losses) == 1:
                require_same_loss(ours, result, name, 1 if job.lora else 2)
            runs.setdefault(name, []).append(result)
    seconds = {name: statistics.median(result.seconds for result in results) for name, results in runs.items()}
    for name, (result, *_) in runs.items():
        share = f"{result.flops / seconds[name] / rate:.0%}" if result.flops else ""
        cells = [
            f"{seconds[name]:.1f}",
            f"{seconds[f'TRL, {best}'] / seconds[name]:.2f}",
            f"{statistics.median(each.peak_bytes for each in runs[name]) / 2**30:.2f}",
        ]
        print_row(job.rows.stem, "LoRA" if job.lora else "full", name, *cells, f"{result.num_computed_tokens:,}", share)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with the public data")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workloads", default=",".join(SAMPLE_FORMATS))
    parser.add_argument("--modes", default="lora,full")
    parser.add_argument("--steps", type=int, default=3, help="TRL meets Adam's state and activations from the second")
    parser.add_argument("--batch", type=int, default=BATCH, help="rows in a step, except of the agent's chats")
    parser.add_argument("--skip_defaults", action="store_true", help="leave out TRL's defaults, the slowest runs")
    parser.add_argument("--skip_alike", action="store_true", help="leave out our runs at TRL's micro-batch")
    options = start_comparison(parser, CANDIDATES, trial_layers=4)
    stored = Runs(options.results)
    rate = max(run_apart(measure_flops_per_second, torch.device("cpu"), torch.float32) for _ in range(5))
    print(f"The machine multiplies matrices at {rate / 1e9:.0f} GFLOP/s.", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        titles = ("seconds", "speed against TRL's best", "peak GiB", "tokens computed", "share of that rate")
        print_row("workload", "mode", "program", *titles, is_header=True)
        best: dict[str, str] = {}
        for mode, name in itertools.product(options.modes.split(","), options.workloads.split(",")):
            rows, path = read_workload(name, options.data), Path(folder) / f"{name}.jsonl"
            sizes = AGENT if name == "agent" else {"batch": options.batch}
            job = Job(options.model, path, SAMPLE_FORMATS[name], mode == "lora", options.layers, **sizes)
            write_rows(rows[: job.batch], path)
            trial = dataclasses.replace(job, num_layers=options.trial_layers)
            best[name] = best.get(name) or options.best or find_best(trial, stored)
            write_rows(rows[: options.steps * job.batch], path)
            compare(job, best[name], stored, options.repeats, rate, not options.skip_alike, not options.skip_defaults)


if __name__ == "__main__":
    main()
