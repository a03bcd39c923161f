"""Time a Qwen3.5-shaped model's forward and backward passes on prefix trees, against padded rows.

    python -m benchmarks.hybrid [--repeats N]

It takes one thread's CPU time, and the best of the repeats. The exit status is 1 if a target is missed.
"""

import argparse
import dataclasses
import math
import time
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.harness import print_row
from shardtune.data.batching.dealing import Packing, assign
from shardtune.data.batching.packing import Batch, pack
from shardtune.data.sample import Sample
from shardtune.model.objective import FastPath
from shardtune.model.token_losses import TokenLosses
from shardtune.run.hardware import keep_freed_memory
from shardtune.world import World

SHAPE: dict[str, Any] = {
    "vocab_size": 2048, "hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"], "num_attention_heads": 4, "num_key_value_heads": 1,
    "head_dim": 256, "linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}  # fmt: skip
PADDED = FastPath(loss="chunked", fused_linears=True)
PATHS = {
    "padded": PADDED,
    "tree": dataclasses.replace(PADDED, batching="tree", attention="blocks"),
    "folded": dataclasses.replace(PADDED, folded=True),
}


def make_samples(prompt_length: int, lengths: list[int]) -> list[Sample]:
    random = np.random.RandomState(0)
    prompt, *replies = (random.randint(0, SHAPE["vocab_size"], size, np.int32) for size in (prompt_length, *lengths))
    rows = [np.concatenate([prompt, reply]) for reply in replies]
    return [Sample(row, np.arange(len(row)) >= max(prompt_length, 1)) for row in rows]


def deal(samples: list[Sample], path: FastPath, micro_batch_tokens: int) -> list[Batch]:
    batching, (parts,) = assign(samples, Packing(path.batching, micro_batch_tokens), 1)
    return [pack([samples[index] for index in part.indices], batching) for part in parts]


def time_step(model: TokenLosses, batches: list[Batch]) -> tuple[float, torch.Tensor]:
    """Return the seconds, and the gradient."""
    model.zero_grad()
    started = time.process_time()
    for batch in batches:
        model(batch).sum().backward()
    seconds = time.process_time() - started
    return seconds, torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--micro_batch_tokens", type=int, default=2048, help="enough for the whole tree")
    options, world = parser.parse_args(), World()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    keep_freed_memory(world)
    transformers.logging.set_verbosity_error()
    config = transformers.AutoConfig.for_model("qwen3_5_text", **SHAPE)
    model = TokenLosses(transformers.AutoModelForCausalLM.from_config(config), None, torch.float32, world)
    workloads = [  # with the paths to time, and the least speed of a tree
        ("16 rows of 40 to 100 tokens behind 560", make_samples(560, list(range(40, 104, 4))), list(PATHS), 4),
        ("12 unrelated rows of 40 to 370 tokens", make_samples(0, list(range(40, 400, 30))), ["padded", "tree"], 1),
        ("8 unrelated rows of 256 tokens", make_samples(0, [256] * 8), ["padded", "tree"], 1),
    ]
    time_step(model, deal(make_samples(0, [256]), PADDED, 256))  # warms up
    print_row("rows", "path", "seconds", "speed", "target", "gradient error", is_header=True)
    is_missed = False
    for title, samples, names, target in workloads:
        seconds, gradients = dict.fromkeys(names, math.inf), {}
        for name in names * options.repeats:
            model.take_path(PATHS[name])
            elapsed, gradients[name] = time_step(model, deal(samples, PATHS[name], options.micro_batch_tokens))
            seconds[name] = min(seconds[name], elapsed)
        for name in names:
            speed = seconds["padded"] / seconds[name]
            error = (gradients[name] - gradients["padded"]).norm() / gradients["padded"].norm()
            print_row(
                title, name, f"{seconds[name]:.2f}", f"{speed:.2f}", target if name == "tree" else "", f"{error:.0e}"
            )
        is_missed |= seconds["padded"] < target * seconds["tree"]
    raise SystemExit(is_missed)


if __name__ == "__main__":
    main()
