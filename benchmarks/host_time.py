"""Time a step of sft.py at a width where arithmetic is free, beside a plain transformers and peft loop.

    python -m benchmarks.host_time [CASE ...] [--dtype bf16] [--repeats N]

What is left is the host's work, which a GPU waits for in a short step. Each rank has one thread. A step is the median
from one update to the next, and operators are those of one step that are not mere views. The exit status is 1 if the
first case takes longer than the plain loop.
"""

import argparse
import contextlib
import io
import multiprocessing
import os
import socket
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import peft
import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode

import sft
from benchmarks.harness import print_row, run_apart, write_byte_tokenizer, write_random_model
from benchmarks.workloads import write_rows

SIZES = {
    "vocab_size": 257, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 32, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 8,
}  # fmt: skip
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
NUM_STEPS, NUM_WARM_UP_STEPS, ROWS_PER_STEP, ROW_LENGTH = 14, 3, 8, 8


class Case(NamedTuple):
    family: str = "llama"
    lora: bool = True
    rank: int = 16
    init: str = "standard"
    dropout: float = 0.0
    recomputes: bool = False
    num_ranks: int = 1


CASES = {
    "lora": Case(),
    "two_ranks": Case(num_ranks=2),
    "recomputing": Case(recomputes=True),
    "mixture": Case("qwen3_moe"),
    "full": Case(lora=False),
    "olora_dropout": Case(init="olora", dropout=0.1),  # as the bare --lora starts
}


class OperatorCount(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:  # it comes back as operators on its shard
            return NotImplemented
        self.count += not (operator.is_view or torch.Tag.inplace_view in operator.tags)
        return operator(*args, **kwargs or {})


def train_ours(folder: Path, case: Case, dtype: str) -> None:
    settings = {
        "model_name_or_path": folder, "train_dataset": folder / "rows.jsonl", "save_path": folder / "run",
        "global_batch_size": ROWS_PER_STEP, "max_steps": NUM_STEPS, "dtype": dtype, "eval_fraction": 0,
        "report_to": "none", "overwrite_output_dir": True,
        "activation_checkpointing": "on" if case.recomputes else "off",
    }  # fmt: skip
    if case.lora:
        settings |= {"lora": True, "lora_r": case.rank, "lora_init": case.init, "lora_dropout": case.dropout}
    sft.main([f"--{name}={value}" for name, value in settings.items()])


def train_plainly(folder: Path, case: Case, dtype: str) -> None:
    """In 16 bits it does as Trainer does: fp32 weights for what trains, under autocast."""
    is_mixed = dtype == "bf16"
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16 if is_mixed and case.lora else torch.float32
    ).train()
    if case.recomputes:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if case.lora:
        config = peft.LoraConfig(r=case.rank, lora_dropout=case.dropout, target_modules="all-linear")
        config.init_lora_weights = case.init if case.init != "standard" else True
        model = peft.get_peft_model(model, config)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    if case.num_ranks > 1:
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(weights, fused=True)
    for input_ids in torch.randint(256, (NUM_STEPS, ROWS_PER_STEP // case.num_ranks, ROW_LENGTH)):
        with torch.autocast("cpu", enabled=is_mixed):
            loss = model(input_ids=input_ids, labels=input_ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        loss.item()
        optimizer.step()
        optimizer.zero_grad()


def measure_rank(
    train: Callable[..., None], folder: Path, case: Case, dtype: str, environment: dict[str, str]
) -> tuple[float, int]:
    """Return a step's milliseconds and operators. The last step is counted, and the others are timed."""
    os.environ.update(environment)
    torch.set_num_threads(1)
    clock = time.process_time if case.num_ranks == 1 else time.perf_counter  # a rank also waits for the other
    times: list[float] = []
    with contextlib.ExitStack() as counting:
        operators = OperatorCount()

        def note_update(*_: Any) -> None:
            times.append(clock())
            if len(times) == NUM_STEPS - 1:
                counting.enter_context(operators)
            elif len(times) == NUM_STEPS:
                counting.close()

        register_optimizer_step_post_hook(note_update)
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
            try:
                train(folder, case, dtype)
            except SystemExit:
                raise RuntimeError(errors.getvalue()) from None
    return 1000 * float(np.median(np.diff(times[NUM_WARM_UP_STEPS:-1]))), operators.count


def measure(train: Callable[..., None], folder: Path, case: Case, dtype: str) -> tuple[float, int]:
    environments: list[dict[str, str]] = [{}]
    if case.num_ranks > 1:
        with socket.create_server(("127.0.0.1", 0)) as server:
            shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}
        shared |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(case.num_ranks))
        environments = [shared | dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)) for rank in range(case.num_ranks)]
    with ProcessPoolExecutor(case.num_ranks, multiprocessing.get_context("fork")) as pool:
        runs = [pool.submit(measure_rank, train, folder, case, dtype, each) for each in environments]
        return runs[0].result()


def write_inputs(folder: Path, family: str) -> None:
    write_random_model(folder, family, SIZES | (EXPERTS if family != "llama" else {}), torch.device("cpu"))
    write_byte_tokenizer(folder)
    letters = np.random.RandomState(0).randint(33, 127, (NUM_STEPS * ROWS_PER_STEP, ROW_LENGTH - 1))  # and an EOS
    write_rows([{"text": "".join(map(chr, row))} for row in letters], folder / "rows.jsonl")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of: {', '.join(CASES)}; by default all")
    parser.add_argument("--dtype", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    transformers.logging.disable_progress_bar()
    print_row("case", "ms a step", "plain", "ratio", "operators", "plain", is_header=True)
    ratios = []
    for name in options.cases or CASES:
        with tempfile.TemporaryDirectory() as folder:
            run_apart(write_inputs, Path(folder), CASES[name].family)
            ours, plain = [], []
            for _ in range(options.repeats):
                ours.append(measure(train_ours, Path(folder), CASES[name], options.dtype))
                plain.append(measure(train_plainly, Path(folder), CASES[name], options.dtype))
        own_time, plain_time = (statistics.median(each for each, _ in runs) for runs in (ours, plain))
        ratios.append(own_time / plain_time)
        print_row(name, f"{own_time:.0f}", f"{plain_time:.0f}", f"{ratios[-1]:.2f}", ours[0][1], plain[0][1])
    raise SystemExit(ratios[0] > 1)


if __name__ == "__main__":
    main()
