"""Check what the docs say about memory.

    python -m benchmarks.memory_check estimate   # the estimate against PyTorch's FSDP2 memory tracker
    python -m benchmarks.memory_check resident DATA_FOLDER   # the need that a CPU run prints against its peak
    python -m benchmarks.memory_check loading    # a node's memory while loading and exporting, on 1, 2 and 4 ranks

The large models are simulated with fake tensors and the fake process group, so a laptop will do.
"""

import contextlib
import io
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
import transformers

import sft
from benchmarks.fake_ranks import fake_ranks, fake_weights, make_tracker
from benchmarks.harness import LLAMA_8B, LLAMA_70B, print_row, run_apart
from benchmarks.workloads import read_workload, write_rows
from shardtune.data.batching.packing import pack
from shardtune.data.sample import Sample
from shardtune.data.tokenizer import load_chat_format
from shardtune.model.footprint import Footprint
from shardtune.model.load import quieten_transformers
from shardtune.model.memory import GIB
from shardtune.model.objective import FastPath
from shardtune.model.sharding import iterate_micro_batches
from shardtune.model.token_losses import TokenLosses
from shardtune.model.trade_offs import choose_plan
from shardtune.options.parse import spell_options
from shardtune.options.training import TrainingOptions
from shardtune.run.export.exporter import ModelExporter
from shardtune.world import World

SMALL, MEDIUM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
LORA = {"lora": True, "lora_r": 16, "lora_dropout": 0.0}
LARGE = {"dtype": "bf16", "micro_batch_tokens": 4096}
RECOMPUTED = {"activation_checkpointing": "on", "reshard": "on"}
MIXTURE = transformers.Qwen3MoeConfig(
    vocab_size=2048, hidden_size=256, num_hidden_layers=4, num_attention_heads=8, num_key_value_heads=2,
    num_experts=32, num_experts_per_tok=4, moe_intermediate_size=128, router_aux_loss_coef=0.0,
)  # fmt: skip
CASES: list[tuple[str, Any, int, dict[str, Any]]] = [
    ("SmolLM2-135M, real, LoRA", SMALL, 1, LORA | {"micro_batch_tokens": 512}),
    ("SmolLM2-135M, real, full", SMALL, 1, {"micro_batch_tokens": 512}),
    ("SmolLM2-135M, real, full, recomputed", SMALL, 1, RECOMPUTED | {"micro_batch_tokens": 512}),
    ("a small mixture, real, LoRA", MIXTURE, 1, LORA | {"micro_batch_tokens": 512}),
    ("a small mixture, real, 4 bits", MIXTURE, 1, LORA | {"micro_batch_tokens": 512, "load_in_4bit": True}),
    (
        "a small mixture, real, 4 bits, recomputed",
        MIXTURE,
        1,
        LORA | RECOMPUTED | {"micro_batch_tokens": 512, "load_in_4bit": True},
    ),
    ("8B, simulated, LoRA", LLAMA_8B, 8, LARGE | LORA),
    ("8B, simulated, full", LLAMA_8B, 8, LARGE),
    ("70B, simulated, full", LLAMA_70B, 64, LARGE),
]


def track_peak(source: Any, num_ranks: int, settings: dict[str, Any]) -> tuple[float, float, str]:
    """Return the estimated and the tracked peak of a step of two micro-batches, with Adam's state in place.

    `source` is a model's name or config, for real tensors, or a Llama's sizes, for fake ones.
    """
    is_real = not isinstance(source, dict)
    options = TrainingOptions(model_name_or_path=str(source), **settings)
    dtype, num_tokens = options.compute_dtype(torch.device("cpu")), settings["micro_batch_tokens"]
    batch = pack([Sample(np.ones(num_tokens, dtype=np.int32), np.arange(num_tokens) > 0)], "tree")
    with fake_ranks(num_ranks) as world, contextlib.ExitStack() as stack:
        with torch.device("cpu" if is_real else "meta"):
            if isinstance(source, str):
                model = sft.load_model(options, World())
            else:
                model = transformers.AutoModelForCausalLM.from_config(
                    source if is_real else transformers.LlamaConfig(**source)
                )
            sft.add_lora(model, options)
        if not is_real:
            stack.enter_context(fake_weights(model))
        objective, footprint = TokenLosses(model, None, dtype, world), Footprint(model, options, dtype, "cpu")
        footprint.heap_factor = 1.0  # the tracker sees tensors only
        plan = choose_plan(footprint, options, num_tokens, num_ranks, 79 * GIB)
        sft.shard(objective, plan, options, world)
        objective.take_path(FastPath("tree", "blocks", "chunked", fused_linears=True))
        tracker = make_tracker(objective, options)
        with tracker:
            for micro_batch in iterate_micro_batches(objective, [batch, batch], plan.reshard, world.device):
                objective(micro_batch).sum().backward()
                tracker.reset_mod_stats()
    tracked = sum(snapshot["Total"] for snapshot in tracker.get_tracker_snapshot("peak").values())
    chosen = f"{len(plan.recomputed_layers)} recomputed, resharding {'on' if plan.reshard else 'off'}"
    return footprint.count_peak_bytes(plan), tracked, chosen


def check_estimate() -> bool:
    print_row("model", "ranks", "plan", "estimate, GiB", "tracker, GiB", "error", is_header=True)
    errors = []
    for name, source, num_ranks, settings in CASES:
        estimate, tracked, chosen = run_apart(track_peak, source, num_ranks, settings)
        errors.append(estimate / tracked - 1)
        print_row(name, num_ranks, chosen, f"{estimate / GIB:.4g}", f"{tracked / GIB:.4g}", f"{errors[-1]:+.0%}")
    return max(map(abs, errors)) <= 0.15


def train_and_measure(rows: Path, settings: dict[str, Any]) -> tuple[float, float]:
    """Return the GiB that a run says it needs, and the process's peak."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()) as output:
        run = {"model_name_or_path": SMALL, "train_dataset": rows, "output_dir": folder, "cache_dir": rows.parent}
        sft.main(spell_options(run | {"global_batch_size": 8, "save_steps": 0, "report_to": "none"} | settings))
    need = float(output.getvalue().partition("needs about ")[2].split()[0])
    return need, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / GIB


def check_resident(data: str) -> bool:
    print_row("workload", "mode", "printed need, GiB", "peak, GiB", "error", is_header=True)
    errors = []
    with tempfile.TemporaryDirectory() as folder:
        for name, mode in [("unrelated", "LoRA"), ("unrelated", "full"), ("shared_prompt", "LoRA")]:
            rows = write_rows(read_workload(name, Path(data))[:32], Path(folder) / f"{name}.jsonl")
            need, peak = run_apart(train_and_measure, rows, LORA if mode == "LoRA" else {})
            errors.append(need / peak - 1)
            print_row(name, mode, need, f"{peak:.2f}", f"{errors[-1]:+.0%}")
    return max(map(abs, errors)) <= 0.2


def load_and_export() -> None:
    """One rank of the loading check. Proportional set size counts a page that ranks share once."""
    quieten_transformers()
    options = TrainingOptions(model_name_or_path=MEDIUM, reshard="on")
    with sft.init_distributed() as world, tempfile.TemporaryDirectory() as folder:
        chat_format, process = load_chat_format(MEDIUM, options), psutil.Process()
        transformers.LlamaForCausalLM  # noqa: B018  (its import belongs to the baseline)

        def measure() -> int:
            world.gather(None)
            return sum(world.gather(process.memory_full_info().pss))

        start = measure()
        model = sft.load_model(options, world)
        for weight in model.parameters():
            weight.detach().max()  # the files are mapped, and cost nothing until they are read
        loaded = measure()
        copy_bytes, exporter = model.get_memory_footprint(), ModelExporter(model, None, chat_format, options, world)
        footprint = Footprint(model, options, torch.float32, "cpu")
        plan = choose_plan(footprint, options, 512, world.size, 99 * GIB)
        sft.shard(TokenLosses(model, None, torch.float32, world), plan, options, world)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = process.memory_info().rss
        weights = exporter.full_state_dict()
        if world.is_main:
            exporter.write(weights, Path(folder))
            status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
            exporting = int(status["VmHWM"].split()[0]) * 1024 - before
            print_row(world.size, f"{(loaded - start) / copy_bytes:.2f}", f"{exporting / copy_bytes:.2f}")
        world.gather(None)


def check_loading() -> bool:
    print_row("ranks", "copies on the node, loaded", "copies added on rank 0 by the export", is_header=True)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    commands = [[*torchrun, f"--nproc-per-node={size}", "-m", "benchmarks.memory_check"] for size in (1, 2, 4)]
    return all(
        subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}).returncode == 0 for command in commands
    )


if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    checks: dict[str, Any] = {"estimate": check_estimate, "resident": check_resident, "loading": check_loading}
    if "RANK" in os.environ:
        load_and_export()
    else:
        sys.exit(not checks[sys.argv[1]](*sys.argv[2:]) if sys.argv[1:] and sys.argv[1] in checks else __doc__)
