"""Time steps of grpo.py and of TRL's GRPOTrainer, with sampling and scoring, on the CPU in one process each.

    python -m benchmarks.grpo FOLDER

Both get the same model, prompts, group size, limit on replies, reward, precision (fp32), optimizer and LoRA settings.
Each samples its own replies, whose mean length is shown. The prompts are GSM8K's questions, lengthened by worked
examples that no two of them share. The reward is a reply's length in characters, so that every group is trained.
TRL's best micro-batch, and then its best way to generate, are found by one step on the model's first few layers.
"""

import argparse
import contextlib
import dataclasses
import io
import itertools
import json
import math
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import peft
import transformers
from trl import GRPOConfig, GRPOTrainer

import grpo
from benchmarks.against_trl import RANK, RATE, Job, measure_peak_bytes, time_script, time_trainer, with_head_on_labels
from benchmarks.harness import print_row, run_apart
from benchmarks.workloads import read_workload, write_rows
from shardtune.model.load import quieten_transformers
from shardtune.options.parse import spell_options

GROUP = 8
MOST_MICRO_BATCH_TOKENS = 4500  # TRL's activations for more do not fit in memory
PAGE_TOKENS = 32


@dataclasses.dataclass(frozen=True, kw_only=True)
class GrpoJob(Job):
    """A batch counts prompts, and `max_length` is a prompt with its longest reply."""

    max_new_tokens: int


class Result(NamedTuple):
    step_seconds: float  # the mean
    peak_bytes: int
    reply_tokens: float  # the mean
    equal_share: float  # of the groups, which grpo.py does not train


def count_characters(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    """A reply's place breaks ties."""
    return [len(message["content"]) + place % GROUP / 100 for place, (message,) in enumerate(completions)]


def write_prompts(rows: list[dict[str, str]], tokenizer: Any, num_tokens: int, count: int, path: Path) -> None:
    """Write prompts that are as near `num_tokens` long as can be, so that TRL loses nothing to padding."""

    def count_missing(text: str) -> int:
        chat = [{"role": "user", "content": text}]
        return num_tokens - len(tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"])

    questions = sorted((row["question"] for row in rows[:200]), key=lambda text: abs(count_missing(text)))[:count]
    examples = (tokenizer.encode(f"{row['question']}\n{row['answer']}\n\n") for row in rows[200:])
    prompts = []
    for question in questions:
        if count_missing(question) > 20:
            question = f"\n\nExplain this one step by step. {question}"
            opening = itertools.islice(itertools.chain.from_iterable(examples), count_missing(question))
            question = tokenizer.decode(list(opening)) + question
        prompts.append({"prompt": [{"role": "user", "content": question}]})
    write_rows(prompts, path)


def run_ours(job: GrpoJob) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "model_name_or_path": job.model, "train_dataset": job.rows, "config_overrides": job.overrides,
            "reward": "benchmarks.grpo:count_characters", "num_generations": GROUP, "global_batch_size": job.batch,
            "max_new_tokens": job.max_new_tokens, "lora": job.lora, "lora_r": RANK, "learning_rate": RATE,
            "warmup_steps": 0, "save_steps": 0, "report_to": "none", "output_dir": folder, "cache_dir": job.rows.parent,
            "num_train_epochs": 1, "max_length": 2 * job.max_length,
        }  # fmt: skip
        seconds, rows = time_script(grpo, spell_options(options), folder)
    means = (statistics.mean(row[name] for row in rows) for name in ("reply_tokens", "equal_share"))
    return Result(statistics.mean(seconds), measure_peak_bytes(job), *means)


@with_head_on_labels
def run_trl(job: GrpoJob, settings: dict[str, Any]) -> Result:
    values = job.configure_trl(settings) | {"num_generations": GROUP, "max_completion_length": job.max_new_tokens}
    values["gradient_accumulation_steps"] = job.batch * GROUP // settings["per_device_train_batch_size"]
    del values["max_length"]
    rows = datasets.Dataset.from_list([json.loads(line) for line in job.rows.read_bytes().splitlines()])
    adapter = peft.LoraConfig(r=RANK, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        trainer = GRPOTrainer(
            job.load_for_trl(), count_characters, GRPOConfig(folder, **values), rows,
            peft_config=adapter if job.lora else None,
        )  # fmt: skip
        timed = time_trainer(trainer, job, time.perf_counter())
    logs = [entry for entry in trainer.state.log_history if "reward" in entry]
    means = (statistics.mean(log[name] for log in logs) for name in ("completions/mean_length", "frac_reward_zero_std"))
    return Result(statistics.mean(timed.step_seconds), timed.peak_bytes, *means)


def find_best(job: GrpoJob) -> tuple[str, dict[str, Any]]:
    """Return a name for TRL's fastest settings, and those. None of them recomputes activations."""
    lean = {name: False for name in ("gradient_checkpointing", "activation_checkpointing") if hasattr(GRPOConfig, name)}
    tried: dict[str, tuple[float, dict[str, Any]]] = {}

    def try_out(name: str, settings: dict[str, Any]) -> None:
        tried[name] = run_apart(run_trl, job, settings).step_seconds, settings
        print(f"TRL's trial with {name}: {tried[name][0]:.1f} s", file=sys.stderr)

    def choose() -> tuple[str, dict[str, Any]]:
        name = min(tried, key=lambda name: tried[name][0])
        return name, tried[name][1]

    for size in (1, 2, 4, 8, 16):
        if job.batch * GROUP % size == 0 and size * job.max_length <= MOST_MICRO_BATCH_TOKENS:
            try_out(f"batch {size}", lean | {"per_device_train_batch_size": size})
    name, settings = choose()
    try_out(f"{name}, static cache", settings | {"cache_implementation": "static"})
    num_pages = 2 * job.batch * GROUP * math.ceil(job.max_length / PAGE_TOKENS)  # or it takes half of the free memory
    for num_tokens in (256, 1024):
        config = {"page_size": PAGE_TOKENS, "num_blocks": num_pages, "max_batch_tokens": num_tokens}
        paged = {"use_transformers_continuous_batching": True, "transformers_continuous_batching_config": config}
        try_out(f"{name}, continuous batching by {num_tokens}", settings | paged)
    return choose()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with the public data")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt_tokens", type=int, nargs="+", default=[69, 962])
    parser.add_argument("--max_new_tokens", type=int, default=64)
    parser.add_argument("--batch", type=int, default=1, help=f"prompts in a step, each with {GROUP} replies")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--full", action="store_true", help="train all weights, and no LoRA")
    parser.add_argument("--layers", type=int, help="use only so many of the model's layers")
    parser.add_argument("--trial_layers", type=int, default=4)
    options = parser.parse_args()
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TOKENIZERS_PARALLELISM": "false"}
    quieten_transformers()
    datasets.disable_progress_bars()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    rows = read_workload("unrelated", options.data)
    titles = ("seconds a step", "speed against TRL's best", "peak GiB", "tokens a reply", "groups of equal rewards")
    print_row("prompt tokens", "program", *titles, is_header=True)
    with tempfile.TemporaryDirectory() as folder:
        for num_tokens in options.prompt_tokens:
            sizes = {"batch": options.batch, "max_length": num_tokens + options.max_new_tokens}
            job = GrpoJob(
                options.model, Path(folder) / f"{num_tokens}.jsonl", "auto", not options.full, options.layers,
                max_new_tokens=options.max_new_tokens, **sizes,
            )  # fmt: skip
            write_prompts(rows, tokenizer, num_tokens, job.batch, job.rows)
            name, settings = find_best(dataclasses.replace(job, num_layers=options.trial_layers))
            write_prompts(rows, tokenizer, num_tokens, options.steps * job.batch, job.rows)
            ours, theirs = run_apart(run_ours, job), run_apart(run_trl, job, settings)
            for program, result in (("shardtune", ours), (f"TRL, {name}", theirs)):
                speed = theirs.step_seconds / result.step_seconds
                print_row(
                    num_tokens, program, f"{result.step_seconds:.1f}", f"{speed:.2f}",
                    f"{result.peak_bytes / 2**30:.2f}", f"{result.reply_tokens:.1f}", f"{result.equal_share:.0%}",
                )  # fmt: skip


if __name__ == "__main__":
    main()
