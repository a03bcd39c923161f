"""Time the sampler beside transformers' batched `generate`, on the same prompts, and compare their greedy replies.

    python -m benchmarks.sampler DATA_FOLDER [--workloads unrelated long_prompt agent] [--batch 16]

`generate` gets batches of like lengths. Each side runs in a process of its own, and the sampler's time includes its
check of the cache. The exit status is 1 if a target is missed.
"""

import argparse
import itertools
import resource
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from benchmarks.harness import print_row, run_apart
from benchmarks.workloads import read_workload, write_rows
from mydataset import SupervisedDataset
from shardtune.data.tokenizer import ChatFormat, load_chat_format
from shardtune.inference.decoding import decode_reply, list_exchanges
from shardtune.inference.sampler import Sampler
from shardtune.model.fast_path import prove_for_inference
from shardtune.model.token_losses import TokenLosses
from shardtune.options.data import DataOptions
from shardtune.run.hardware import keep_freed_memory
from shardtune.world import World

TARGETS = {"unrelated": 1, "long_prompt": 5, "agent": 5}
NUM_PROMPTS = {"unrelated": 64, "long_prompt": 32, "agent": 16}
SYSTEM_TOKENS = 1900


class Result(NamedTuple):
    replies: list[list[int]]
    seconds: float
    peak_gib: float


def open_format(model: str) -> ChatFormat:
    """SmolLM2's own template ignores tools."""
    return load_chat_format(model, DataOptions(sample_format="chatml"))


def list_prompts(workload: str, data: Path, chat_format: ChatFormat, count: int) -> list[list[int]]:
    """The long prompt is worked GSM8K problems. The agent's prompts are each turn of its first chats."""
    tokenizer, rows = chat_format.tokenizer, read_workload("agent" if workload == "agent" else "unrelated", data)
    if workload == "long_prompt":
        examples = "\n\n".join(f"{row['question']}\n{row['answer']}" for row in rows[-30:])
        system = tokenizer.decode(tokenizer.encode(examples)[:SYSTEM_TOKENS])
        rows = [row | {"system": system} for row in rows]
    with tempfile.TemporaryDirectory() as folder:
        path = write_rows(rows[:count], Path(folder, "rows.jsonl"))
        dataset = SupervisedDataset(str(path), tokenizer, 8000, sample_format="chatml", cache_dir=folder, num_proc=1)
        exchanges = (each for row in range(len(dataset)) for each in list_exchanges(dataset, row, chat_format))
        return [exchange.prompt_ids.tolist() for exchange in itertools.islice(exchanges, count)]


def generate_plainly(model: Any, prompts: list[list[int]], chat_format: ChatFormat, args: Any) -> list[list[int]]:
    order, stop_ids = sorted(range(len(prompts)), key=lambda n: len(prompts[n])), chat_format.stop_token_ids
    replies: dict[int, list[int]] = {}
    for start in range(0, len(order), args.batch):
        numbers = order[start : start + args.batch]
        batch = chat_format.tokenizer.pad(
            {"input_ids": [prompts[n] for n in numbers]}, padding_side="left", return_tensors="pt"
        )
        output = model.generate(
            **batch.to(model.device), max_new_tokens=args.max_new_tokens, eos_token_id=stop_ids, do_sample=False
        )
        replies |= zip(numbers, output[:, batch["input_ids"].size(1) :].tolist(), strict=True)
    return [list(decode_reply(replies[n], stop_ids, chat_format).token_ids) for n in range(len(prompts))]


def measure(is_ours: bool, prompts: list[list[int]], args: Any) -> Result:
    chat_format = open_format(args.model)
    world = World(device=torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    dtype = torch.bfloat16 if world.device.type == "cuda" else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(world.device)
    if is_ours:
        keep_freed_memory(world)
        prove_for_inference(losses := TokenLosses(model.requires_grad_(False), None, dtype, world), 2048)
        started = time.perf_counter()
        sampler = Sampler(losses, chat_format, args.max_new_tokens, temperature=0, batch_size=args.batch)
        replies = [list(reply.token_ids) for (reply,) in sampler.sample(prompts)]
    else:
        model.generate(torch.tensor([prompts[0][:8]], device=world.device), max_new_tokens=2)  # to warm up
        started = time.perf_counter()
        replies = generate_plainly(model, prompts, chat_format, args)
    seconds, peak = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return Result(
        replies, seconds, (torch.cuda.max_memory_allocated() if world.device.type == "cuda" else peak) / 2**30
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workloads", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--batch", type=int, default=16, help="replies at once, on both sides")
    parser.add_argument("--max_new_tokens", type=int, default=64)
    parser.add_argument("--prompts", type=int, help="of each workload")
    args = parser.parse_args()
    chat_format, is_met = open_format(args.model), True
    names = "prompts, and their mean tokens", "tokens/s", "generate's", "speed", "target", "peak GiB", "generate's"
    print_row("workload", *names, "equal replies", is_header=True)
    for workload in args.workloads:
        prompts = list_prompts(workload, args.data, chat_format, args.prompts or NUM_PROMPTS[workload])
        ours, plain = (run_apart(measure, is_ours, prompts, args) for is_ours in (True, False))
        rates = [sum(map(len, side.replies)) / side.seconds for side in (ours, plain)]
        print_row(
            workload,
            f"{len(prompts)}, {sum(map(len, prompts)) // len(prompts):,}",
            *(f"{rate:.1f}" for rate in rates),
            f"{rates[0] / rates[1]:.1f}",
            TARGETS[workload],
            *(f"{side.peak_gib:.2f}" for side in (ours, plain)),
            sum(first == second for first, second in zip(ours.replies, plain.replies, strict=True)),
        )
        is_met &= rates[0] / rates[1] >= TARGETS[workload] and ours.peak_gib <= plain.peak_gib
    raise SystemExit(0 if is_met else 1)


if __name__ == "__main__":
    main()
