"""What the benchmarks share: a tokenizer that needs no download, and measurements in processes of their own."""

import json
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

T = TypeVar("T")
LLAMA_8B = {
    "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32,
    "num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 8192,
}  # fmt: skip
LLAMA_70B = LLAMA_8B | {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}


def write_byte_tokenizer(folder: Path) -> None:
    """One token a byte, then EOS: 257 in all."""
    backend = Tokenizer(models.BPE({byte: n for n, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>").save_pretrained(folder)


def write_random_model(folder: Path, family: str, sizes: dict[str, Any], device: torch.device) -> None:
    """Save random weights in bf16, as published models are, so that a run loads them as it would those."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes)
    with device:  # drawing 8 billion numbers on the host would take minutes
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="2GB")


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def run_apart(function: Callable[..., T], *arguments: Any) -> T:
    """Run in a forked process, which has this one's imports but its own heap, threads and peak memory."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def print_row(*cells: object, is_header: bool = False) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    if is_header:
        print("|---" * len(cells) + "|", flush=True)
