"""Time a decoding pass of the sampler and of transformers' `generate`, at a width where arithmetic is free.

    python -m benchmarks.host_time_decoding

What is left is the host's work, which a GPU waits for in decoding. The model is that of `host_time`, on one thread.
A pass is the median of all, over runs that alternate. Operators are those of a pass that are not mere views.
"""

import copy
import functools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
import transformers

from benchmarks.harness import print_row
from benchmarks.host_time import OperatorCount, write_inputs
from shardtune.api import Sampler, TokenLosses, World
from shardtune.data.tokenizer import load_chat_format
from shardtune.model.fast_path import prove_for_inference
from shardtune.options.data import DataOptions

NUM_PROMPTS, PROMPT_LENGTH, NUM_PASSES, NUM_RUNS = 8, 32, 16, 15


def watch_passes(model: Any, generate: Callable[[], object], read: Callable[[], float]) -> list[float]:
    """Return by how much a reading grew in each pass but the first, which takes the prompts."""
    readings: list[float] = []
    with model.get_input_embeddings().register_forward_pre_hook(lambda *_: readings.append(read())):
        generate()
    return np.diff(readings[1:]).tolist()


def compare(folder: str, has_lora: bool, num_shared_tokens: int) -> list[str]:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if has_lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    own = TokenLosses(copy.deepcopy(model.eval().requires_grad_(False)), None, torch.float32, World())
    prove_for_inference(own, 512)
    prompts = np.random.RandomState(0).randint(256, size=(NUM_PROMPTS, PROMPT_LENGTH))
    prompts[:, :num_shared_tokens] = prompts[0, :num_shared_tokens]
    mask = torch.ones(prompts.shape, dtype=torch.long)
    mask[0, 0] = 0  # prompts of unequal lengths are padded
    sampler = Sampler(own, load_chat_format(folder, DataOptions(sample_format="chatml")), NUM_PASSES, temperature=0)
    sampler.sample(list(prompts))  # which checks the cache
    generate = functools.partial(model.generate, attention_mask=mask, max_new_tokens=NUM_PASSES, pad_token_id=0)
    sides = [(own.model, lambda: sampler.sample(list(prompts))), (model, lambda: generate(torch.from_numpy(prompts)))]
    runs = [[watch_passes(*side, time.process_time) for side in sides] for _ in range(NUM_RUNS)]
    own_ms, plain_ms = (1000 * np.median(np.concatenate(side)) for side in zip(*runs, strict=True))
    with OperatorCount() as operators:
        counts = [np.median(watch_passes(*side, lambda: operators.count)) for side in sides]
    return [f"{own_ms:.1f}", f"{plain_ms:.1f}", f"{own_ms / plain_ms:.2f}", *(f"{count:.0f}" for count in counts)]


def main() -> None:
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    print_row("adapter", "shared tokens", "ms a pass", "generate's", "ratio", "operators", "generate's", is_header=True)
    with tempfile.TemporaryDirectory() as folder:
        write_inputs(Path(folder), "llama")
        for has_lora, num_shared_tokens in ((False, 0), (False, 28), (True, 0), (True, 28)):
            print_row("LoRA" if has_lora else "none", num_shared_tokens, *compare(folder, has_lora, num_shared_tokens))


if __name__ == "__main__":
    main()
