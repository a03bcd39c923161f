"""Check every GPU-only path against the plain one, then time the targets beside the peers that are installed.

    make gpu-check
    python -m benchmarks.gpu_check attention time-agent   # only these parts; `checks` and `timing` each name several
    python -m benchmarks.gpu_check --small checks         # without a GPU: only what a CPU can run

It is offline, with random weights, on one GPU. Most checks need 4 GB of it, and `long` and `kernels` need 40. The
timing needs 80, and 20 on disk. Each part is sized for under 10 minutes.
"""

import argparse
import contextlib
import gc
import importlib.util
import io
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import decide
import distill
import dpo
import sft
from benchmarks import gpu_timing
from benchmarks.gpu_kernels import check_kernels
from benchmarks.gpu_paths import CHECKS, MODELS, Check
from benchmarks.harness import print_row, read_metrics, write_byte_tokenizer, write_random_model
from benchmarks.workloads import write_rows
from shardtune.drafts.method import TapReader
from shardtune.inference.load import choose_device
from shardtune.model.kernels.attention import has_flash_3
from shardtune.model.load import quieten_transformers
from shardtune.model.sharding import local_part
from shardtune.options.parse import spell_options
from shardtune.world import has_modern_gpu

TINY = {
    "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 64,
    "num_key_value_heads": 2, "vocab_size": 320, "initializer_range": 0.05, "pad_token_id": None,
}  # fmt: skip
SMALL = TINY | {"hidden_size": 32, "intermediate_size": 48, "head_dim": 16}
PLAIN = {"batching": "padded", "attn_impl": "eager", "liger": "off"}
# In units of tokens: the starts that rows share, and the least and the most that follow.
ROWS = {"short": ((15, 7, 0), 0.25, 10), "long": ((1,), 205, 225), "deep": ((200,), 40, 80)}
COMMON = {"report_to": "none", "save_steps": 0, "warmup_steps": 0}
NOISE_FACTOR, LOSS_LIMIT, FP32_LIMIT = 2, 2e-3, 1e-4
NORM_LIMIT = 1e-2  # between two runs in 16 bits
# NCCL refuses two ranks on one card, unless it takes them for two hosts with only sockets between them.
TWO_HOSTS = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"}
GROUPS = {"checks": [*CHECKS, "kernels", "nodes"], "timing": list(gpu_timing.TARGETS)}
LEAST_GIB = {"long": 38, "kernels": 38} | dict.fromkeys(gpu_timing.TARGETS, 70)


class Run(NamedTuple):
    folder: Path
    metrics: list[dict[str, Any]]
    gradients: list[torch.Tensor]  # each step's, end to end
    messages: str


def train(folder: Path, options: dict[str, Any]) -> Run:
    output, script, gradients = Path(tempfile.mkdtemp(dir=folder)), options.get("script", sft), []
    common = COMMON | {"output_dir": output, "cache_dir": folder}

    def note_gradient(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        parts = [local_part(torch.zeros_like(weight) if weight.grad is None else weight.grad) for weight in weights]
        gradients.append(torch.cat([part.cpu().flatten() for part in parts]))

    with contextlib.redirect_stderr(io.StringIO()) as messages, register_optimizer_step_pre_hook(note_gradient):
        try:
            script.main(spell_options({name: value for name, value in (common | options).items() if name != "script"}))
        except SystemExit:
            raise RuntimeError(messages.getvalue().strip().splitlines()[-1]) from None
    return Run(output, read_metrics(output), gradients, messages.getvalue())


def write_text(generator: random.Random, length: int) -> str:
    return "".join(generator.choices("abcdefghijklmnopqrstuvwxyz ", k=length))


def write_texts(folder: Path, kind: str, is_small: bool) -> Path:
    generator, unit = random.Random(0), 2 if is_small else 20  # rows cross the kernels' blocks and the windows
    lengths, least, most = ROWS[kind]
    starts = [write_text(generator, length * unit) for length in lengths]
    ends = [write_text(generator, generator.randint(max(5, int(least * unit)), most * unit)) for _ in range(12)]
    rows = [{"txt": starts[row % len(starts)] + end} for row, end in enumerate(ends)]
    return write_rows(rows, folder / f"{kind}.jsonl")


def write_model(folder: Path, name: str, is_small: bool) -> Path:
    if not (model := folder / name.replace(", ", "-")).exists():
        family = name.partition(",")[0]
        sizes = SMALL | MODELS[family] if is_small else TINY | MODELS[name]
        write_random_model(model, family, sizes, torch.device("cpu"))
        write_byte_tokenizer(model)
    return model


@contextlib.contextmanager
def start_drafts_alike(first_sizes: list[torch.Tensor]) -> Iterator[None]:
    """Give every run the sizes that the first one measured of its taps.

    A draft rounds those to powers of two, so a rounding error could start two runs from different weights.
    """
    calibrate = TapReader.calibrate

    def calibrate_alike(self: TapReader, sizes: torch.Tensor) -> None:
        first_sizes.append(sizes)
        calibrate(self, first_sizes[0])

    with mock.patch.object(TapReader, "calibrate", calibrate_alike):
        yield


def measure_error(found: Run, exact: Run) -> np.ndarray:
    """Return each step's distance between the whole gradients. That of their norms can be small by chance."""
    pairs = zip(found.gradients, exact.gradients, strict=True)
    return np.array([float((ours - theirs).norm() / theirs.norm()) for ours, theirs in pairs])


def took_fast_path(check: Check, path: dict[str, Any], device: torch.device, is_small: bool) -> bool:
    """A run that the self-check sent back to the plain path agrees with it, and proves nothing."""
    is_sft = "script" not in check.both
    is_fast = path["batching"] != "padded" and (path["loss"] != "logits" or not is_sft)
    if has_modern_gpu(device) and "attn_impl" not in check.fast:
        is_fast &= path["attention"] == "auto" and path["flash_3"] == has_flash_3(device)
    if device.type == "cuda" and is_sft and not check.fast and importlib.util.find_spec("liger_kernel"):
        is_fast &= path["loss"] == "liger" and path["liger_layers"]
    if check.kernel and has_modern_gpu(device) and not path["flash_3"] and not is_small:
        is_fast &= path[check.kernel] or (check.kernel == "cudnn" and torch.cuda.get_device_capability()[0] != 9)
    return is_fast


def find_obstacle(check: Check, device: torch.device) -> str | None:
    if device.type == "cpu" and not check.runs_on_cpu:
        return "a GPU"
    needs = {"bitsandbytes": "optim" in check.both, "liger_kernel": check.fast.get("liger") == "on"}
    return next((name for name, is_needed in needs.items() if is_needed and not importlib.util.find_spec(name)), None)


def check_paths(checks: list[Check], folder: Path, device: torch.device, is_small: bool) -> bool:
    """Hold each fast path to the plain path's own rounding, which is its distance from the plain path in fp32."""
    generator, results = random.Random(1), []
    rows = [json.loads(line) for line in write_texts(folder, "short", is_small).read_text().splitlines()]
    choices = [{"text": row["txt"][-40:], "label": write_text(generator, 30)} for row in rows]
    pairs = [{"prompt": row["txt"], "chosen": "yes", "rejected": write_text(generator, 4)} for row in rows]
    files = {decide: write_rows(choices, folder / "groups.jsonl"), dpo: write_rows(pairs, folder / "pairs.jsonl")}
    plain_runs: dict[str, tuple[Run, Run]] = {}
    tap_sizes: dict[str, list[torch.Tensor]] = {}
    print_row("path", "loss error", "gradient error", "its limit", "ran as", "verdict", is_header=True)
    for check in checks:
        if obstacle := find_obstacle(check, device):
            print_row(check.name, "", "", "", f"needs {obstacle}", "not run")
            continue
        script = check.both.get("script", sft)
        options: dict[str, Any] = {"global_batch_size": 6, "learning_rate": 1e-3, "max_grad_norm": 0} | check.both
        options["model_name_or_path"] = write_model(folder, check.family, is_small)
        options["train_dataset"] = files.get(script) or write_texts(folder, check.rows, is_small)
        if script is distill:
            (template := folder / "plain.jinja").write_text("{% for turn in messages %}{{ turn.content }}{% endfor %}")
            options |= {"teacher_model_name_or_path": write_model(folder, "qwen3", is_small), "sample_format": template}
        plainly = options | PLAIN
        if check.rows != "short":  # whose scores would fill the card; the part `attention` checks this path
            plainly |= {"attn_impl": "sdpa", "batching": "packed"}
        try:
            with start_drafts_alike(tap_sizes.setdefault(key := repr(options), [])):
                if key not in plain_runs:
                    plain = train(folder, plainly)
                    exact = train(folder, plainly | {"dtype": "fp32"}) if device.type == "cuda" else plain
                    plain_runs[key] = plain, exact
                (plain, exact), found = plain_runs[key], train(folder, options | check.fast)
            if "save_steps" in check.fast:
                resumed = train(folder, options | check.fast | {"resume": found.folder / "step_1"})
                found = resumed._replace(gradients=found.gradients[:1] + resumed.gradients)
            errors, limits = measure_error(found, exact), NOISE_FACTOR * measure_error(plain, exact) + FP32_LIMIT
        except Exception as error:
            traceback.print_exc()
            results.append(False)
            print_row(check.name, "", "", "", repr(error), "FAILED")
            continue
        steps = zip(found.metrics, plain.metrics, strict=True)
        loss = np.max([abs(ours["loss"] / theirs["loss"] - 1) for ours, theirs in steps])
        worst = np.argmax(errors / limits)
        path = json.loads((found.folder / "run_config.json").read_text())["choices"]["path"]
        is_close = loss < (FP32_LIMIT if plain is exact else LOSS_LIMIT) and all(errors <= limits)
        results.append(is_close and took_fast_path(check, path, device, is_small))
        if not results[-1]:
            print(found.messages, file=sys.stderr)  # which say what the self-check turned off, and why
        ran_as = ", ".join(key if value is True else value for key, value in path.items() if value)
        figures = (f"{figure:.1e}" for figure in (loss, errors[worst], limits[worst]))
        print_row(check.name, *figures, ran_as, "ok" if results[-1] else "FAILED")
    return all(results)


def check_nodes(folder: Path, device: torch.device, is_small: bool) -> bool:
    """Train and save on two torchrun nodes that share the card, and compare with one rank. This shows no speed."""
    options: dict[str, Any] = {"global_batch_size": 6, "learning_rate": 1e-3, "reshard": "on", "save_steps": 1}
    options["model_name_or_path"] = write_model(folder, "llama", is_small)
    options["train_dataset"] = write_texts(folder, "short", is_small)
    alone, output = train(folder, options), Path(tempfile.mkdtemp(dir=folder))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def start(node: int) -> subprocess.Popen[bytes]:
        places = f"--nnodes 2 --nproc-per-node 1 --node-rank {node} --master-addr 127.0.0.1 --master-port {port}"
        words = spell_options(COMMON | options | {"output_dir": output, "cache_dir": folder})
        command = [sys.executable, "-m", "torch.distributed.run", *places.split(), sft.__file__, *words]
        with (folder / f"node{node}.log").open("w") as log:
            variables = os.environ | TWO_HOSTS | {"NCCL_HOSTID": f"node{node}"}
            return subprocess.Popen(command, env=variables, stdout=log, stderr=log)

    nodes, deadline = [start(0), start(1)], time.monotonic() + 300
    while any(node.poll() is None for node in nodes) and time.monotonic() < deadline:
        time.sleep(0.1)
    for node in nodes:
        node.terminate()  # if it hangs; torchrun passes that on
    is_right, errors = [node.wait() for node in nodes] == [0, 0], ["", ""]
    if is_right:
        steps = list(zip(read_metrics(output), alone.metrics, strict=True))
        loss, norm = (np.max([abs(a[name] / b[name] - 1) for a, b in steps]) for name in ("loss", "total_grad_norm"))
        limits = (LOSS_LIMIT, NORM_LIMIT) if device.type == "cuda" else (FP32_LIMIT, FP32_LIMIT)
        is_saved = (output / "step_1").is_dir() and (output / "final" / "config.json").exists()
        is_right, errors = bool(loss < limits[0] and norm < limits[1] and is_saved), [f"{loss:.1e}", f"{norm:.1e}"]
    if not is_right:
        print(*((folder / f"node{node}.log").read_text()[-3000:] for node in (0, 1)), sep="\n", file=sys.stderr)
    print_row("path", "loss error", "error of the gradient's norm", "verdict", is_header=True)
    print_row(f"two nodes, over {'NCCL' if device.type == 'cuda' else 'gloo'}", *errors, "ok" if is_right else "FAILED")
    return is_right


def run_part(part: str, folder: Path, device: torch.device, is_small: bool) -> bool:
    """Return whether nothing failed."""
    gc.collect()  # the memory plan takes what earlier runs have left in torch's cache for used
    torch.cuda.empty_cache()
    if not is_small and torch.cuda.mem_get_info()[1] < LEAST_GIB.get(part, 0) * 2**30:
        print(f"Not run: it needs a GPU of {LEAST_GIB[part]} GiB or more.")
    elif part in CHECKS:
        return check_paths(CHECKS[part], folder, device, is_small)
    elif part == "nodes":
        return check_nodes(folder, device, is_small)
    elif part in gpu_timing.TARGETS:
        return gpu_timing.time_target(part, folder, device, is_small)
    elif has_modern_gpu(device):
        return check_kernels(device, is_small)
    else:
        print("Not run: it needs a GPU from Ampere on.")
    return True


def main(argv: Sequence[str] | None = None) -> None:
    known = [part for parts in GROUPS.values() for part in parts]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join([*known, *GROUPS])} (default: all)")
    parser.add_argument("--small", action="store_true", help="take the smallest sizes, and go on without a GPU")
    arguments = parser.parse_args(argv)
    parts = [part for name in arguments.parts or known for part in GROUPS.get(name, [name])]
    device = choose_device()
    if unknown := set(parts) - set(known):
        parser.error(f"there is no part {min(unknown)}. Choose from {', '.join([*known, *GROUPS])}.")
    if device.type == "cpu" and not arguments.small:
        sys.exit("No GPU was found. Try --small.")
    quieten_transformers()
    print(f"On {torch.cuda.get_device_name() if device.type == 'cuda' else 'the CPU'}, with torch {torch.__version__}.")
    failed = []
    with tempfile.TemporaryDirectory() as folder:
        for part in parts:
            print(f"\n## {part}\n", flush=True)
            started = time.monotonic()
            if not run_part(part, Path(folder), device, arguments.small):
                failed.append(part)
            print(f"\nThat took {time.monotonic() - started:.0f} s.", flush=True)
    if failed:
        sys.exit(f"These parts failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
