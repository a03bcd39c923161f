"""Load a model, or an adapter on its base, to run it or to merge it."""

import json
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from shardtune.data.tokenizer import load_tokenizer
from shardtune.errors import UserError
from shardtune.inference.serving_options import ServingOptions
from shardtune.model.load import load_config, load_pretrained, quieten_transformers
from shardtune.model.lora.load import apply_adapter
from shardtune.model.lora.merge import merge_adapter, merge_token_rows
from shardtune.model.unlocked import release_plaintexts
from shardtune.options.config_file import name_program
from shardtune.run.hardware import has_gpu, require_kernels
from shardtune.world import set_gpu_defaults


def choose_device() -> torch.device:
    set_gpu_defaults()
    if not has_gpu():
        return torch.device("cpu")
    require_kernels(device := torch.device("cuda"))
    return device


def _require_language_model(path: Path) -> None:
    if (path / "scorer.json").exists():
        raise UserError(f"{path} is a scorer, which writes no text. Use it with {name_program('infer')} score.")
    if (path / "draft.json").exists() and json.loads((path / "draft.json").read_text()).get("method") != "standalone":
        raise UserError(f"{path} is a draft, which needs its target. Use it with {name_program('infer')} speculate.")


def load_served_config(options: ServingOptions) -> Any:
    """Return the config of a language model, or of an adapter's base."""
    _require_language_model(Path(options.model_name_or_path))
    return load_config(options.for_base())


def load_served_tokenizer(options: ServingOptions) -> Any:
    """Return the tokenizer of a model, or of an adapter, which may leave it to its base."""
    return load_tokenizer(options.find_tokenizer(), options.trust_remote_code, options.tokenizer_revision)


def load_base(options: ServingOptions, dtype: torch.dtype | str, needs_head: bool = True) -> Any:
    """Return a model on the CPU. Of an adapter, return only its base, in the class that the adapter needs."""
    quieten_transformers()
    adapter = Path(options.model_name_or_path) if options.find_base() else None
    return load_pretrained(options.for_base(), dtype, needs_head, adapter)


def load_on_cpu(options: ServingOptions, dtype: torch.dtype | str) -> Any:
    """Return a language model, or peft's model of an adapter on its base."""
    path = Path(options.model_name_or_path)
    _require_language_model(path)
    model = load_base(options, dtype)
    if options.find_base() is None:
        return model
    if (path / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(path)
    return apply_adapter(model, path)


def load_trained(options: ServingOptions) -> Any:
    """Return a model on the device. In 16 bits a LoRA is merged: added to rounded outputs, it would partly vanish."""
    dtype = options.compute_dtype(device := choose_device())
    model = load_on_cpu(options, dtype).to(device).eval()
    release_plaintexts()
    if isinstance(model, peft.PeftModel) and dtype != torch.float32:
        config: Any = model.active_peft_config
        if config.peft_type == "LORA" and not (config.alora_invocation_tokens or config.lora_bias):
            return merge_adapter(model)
    return model


def unwrap_adapter(model: Any) -> Any:
    """Return what `TokenLosses` wraps: the model with its adapter's layers, or peft's if that acts on the prompt."""
    if not isinstance(model, peft.PeftModel):
        return model
    config = model.active_peft_config
    if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
        return model
    merge_token_rows(inner := model.get_base_model())  # the fused loss needs a plain head
    return inner
