"""The longest row that fits one card, by the estimate, and that estimate against the memory tracker on fake tensors.

    python -m benchmarks.long_rows
    python -m benchmarks.long_rows --lora_r 16 --lora_dropout 0 --gpu_memory_gib 40 --tokens 100000

The model is a Llama-3-8B shape with LoRA, and other options go to sft.py. The fake card is the CPU device and its host
the meta device. Flash attention and Liger's kernels allocate as they do on a GPU, but are not launched.
"""

import argparse
import bisect
import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers

import sft
from benchmarks.fake_ranks import fake_ranks, fake_weights, make_tracker
from benchmarks.harness import LLAMA_8B, print_row, run_apart
from shardtune.data.batching.packing import pack
from shardtune.data.batching.plan import StepTokens
from shardtune.data.sample import Sample
from shardtune.model import recomputing
from shardtune.model.footprint import Footprint
from shardtune.model.kernels import loss
from shardtune.model.memory import GIB
from shardtune.model.memory_plan import MemoryPlan
from shardtune.model.objective import FastPath
from shardtune.model.token_losses import TokenLosses
from shardtune.model.trade_offs import USABLE, choose_plan
from shardtune.options.parse import parse_options
from shardtune.options.training import TrainingOptions

STEPS: dict[str, dict[str, Any]] = {
    "recomputing alone": {"tiled_mlp": "off", "activation_offloading": "off"},
    "MLPs in tiles": {"activation_offloading": "off"},
    "inputs on the host": {"tiled_mlp": "off"},
    "both": {},
}


def count_footprint(options: TrainingOptions, num_layers: int) -> Footprint:
    config = transformers.LlamaConfig(**LLAMA_8B | {"num_hidden_layers": num_layers})
    with torch.device("meta"):
        model = sft.add_lora(transformers.AutoModelForCausalLM.from_config(config), options)
    return Footprint(model, options, torch.bfloat16, "cuda")


def plan_row(footprint: Footprint, options: TrainingOptions, num_tokens: int, free_bytes: int) -> MemoryPlan:
    return choose_plan(footprint, options, num_tokens, 1, free_bytes, StepTokens(num_tokens))


def find_longest(footprint: Footprint, options: TrainingOptions, free_bytes: int) -> int:
    """Return the most thousands of tokens that fit."""

    def count_peak(thousands: int) -> float:
        return footprint.count_peak_bytes(plan_row(footprint, options, 1000 * thousands, free_bytes))

    return 1000 * bisect.bisect(range(1, 2000), free_bytes * USABLE, key=count_peak)


@contextlib.contextmanager
def fake_card(model: torch.nn.Module) -> Iterator[None]:
    """Give the model fake weights, and let the CPU device take a GPU's kernels and chunks."""
    from triton.runtime.jit import JITFunction

    def save_on_host() -> Any:
        return torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: tensor.to("meta"), lambda tensor: torch.empty_like(tensor, device="cpu")
        )

    with (
        fake_weights(model),
        mock.patch.object(JITFunction, "run", lambda *_, **__: None),  # a Mock would keep its arguments
        mock.patch.object(TrainingOptions, "wants_liger", lambda *_: True),
        mock.patch.object(recomputing, "save_on_cpu", save_on_host),
        mock.patch.dict(loss._LOGITS_PER_CHUNK, cpu=loss._LOGITS_PER_CHUNK["cuda"]),
    ):
        yield


def track_row(options: TrainingOptions, num_layers: int, plan: MemoryPlan) -> tuple[int, int]:
    """Return the tracked peak of the card and of the host, for one row whose tokens are all labels."""
    model = count_footprint(options, num_layers).model
    batch = pack([Sample(np.ones(plan.fullest, dtype=np.int32), np.arange(plan.fullest) > 0)], "packed")
    with fake_ranks(1) as world, fake_card(model):
        objective = TokenLosses(model, sft.apply_liger(model, options, world), torch.bfloat16, world)
        sft.shard(objective, plan, options, world)
        objective.take_path(FastPath("packed", "flash_attention_2", "liger", liger_layers=True, fused_linears=True))
        tracker = make_tracker(objective, options)
        with tracker:
            objective.train()(batch).sum().backward()
    peaks = {device.type: snapshot["Total"] for device, snapshot in tracker.get_tracker_snapshot("peak").items()}
    return peaks["cpu"], peaks.get("meta", 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=300_000, help="of the row that is tracked")
    parser.add_argument("--layers", type=int, default=LLAMA_8B["num_hidden_layers"])
    parser.add_argument("--tracked", default="both", help=f"a comma-separated list of: {'; '.join(STEPS)}")
    own, others = parser.parse_known_args()
    fixed = ["--model_name_or_path=none", "--estimate", "--lora", "--lora_init=standard", "--cpu_offload=off"]
    options = parse_options(TrainingOptions, [*fixed, "--dtype=bf16", *others])
    footprint, free_bytes = count_footprint(options, own.layers), int((options.gpu_memory_gib - 1) * GIB)

    print_row("steps", "longest row", "host, GiB", is_header=True)
    for name, settings in STEPS.items():
        longest = find_longest(footprint, options.replace(**settings), free_bytes)
        plan = plan_row(footprint, options.replace(**settings), longest, free_bytes)
        print_row(name, f"{longest:,}", f"{footprint.count_host_bytes(plan) / GIB:.0f}")

    print(f"\nA row of {own.tokens:,} tokens, in GiB:\n")
    print_row("steps", "card, estimated", "card, tracked", "host, estimated", "host, tracked", is_header=True)
    is_safe = True
    for name in own.tracked.split(","):
        plan = plan_row(footprint, options.replace(**STEPS[name]), own.tokens, 0)  # the leanest
        card, host = run_apart(track_row, options, own.layers, plan)
        sizes = (footprint.count_peak_bytes(plan), card, footprint.count_host_bytes(plan), host)
        print_row(name, *(f"{size / GIB:.1f}" for size in sizes))
        is_safe &= card <= 1.05 * sizes[0] and host <= 1.05 * sizes[2]
    sys.exit(not is_safe)


if __name__ == "__main__":
    main()
