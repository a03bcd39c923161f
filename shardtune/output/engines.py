"""The commands that serve an export with vLLM or SGLang, and what keeps an engine from loading an adapter."""

import json
import re
import shlex
from pathlib import Path
from typing import Any

import safetensors

from shardtune.models.files import ADAPTER_WEIGHTS

_VLLM_RANKS = (16, 32, 64, 128, 256, 320, 512)  # what --max-lora-rank accepts, from its default up
_FACTOR = re.compile(r"\.lora_[AB]\.weight$")


def spell_serve_commands(folder: Path, shown_as: str | None = None) -> dict[str, str]:
    """Return a shell command for each engine that loads the export. `shown_as` replaces the folder's path in them."""
    path = shown_as or str(folder)
    vllm, sglang = ["vllm", "serve"], ["python", "-m", "sglang.launch_server", "--model-path"]
    if not (folder / "adapter_config.json").exists():
        return {"vLLM": shlex.join([*vllm, path]), "SGLang": shlex.join([*sglang, path])}
    config, names = _read_adapter(folder)
    base = [config["base_model_name_or_path"], *(["--revision", config["revision"]] if config.get("revision") else [])]
    # The chat template and the stop tokens that it was trained with are the adapter's, and may not be the base's.
    vllm += [*base, "--tokenizer", path, "--generation-config", path, "--enable-lora"]
    sglang += [*base, "--tokenizer-path", path, "--enable-lora", "--lora-paths", f"tuned={path}"]
    module: dict[str, Any] = {"name": "tuned", "path": path}
    if _has_experts(names):
        vllm.append("--enable-mixed-moe-lora-format")
        module["is_3d_lora_weight"] = True
    rank = next((rank for rank in _VLLM_RANKS if rank >= _find_rank(config)), 0)
    vllm += ["--max-lora-rank", str(rank)] if rank != _VLLM_RANKS[0] else []
    is_plain = len(module) == 2 and "," not in path  # with a comma, vLLM reads the word as JSON
    vllm += ["--lora-modules", f"tuned={path}" if is_plain else json.dumps(module)]
    commands, obstacles = {"vLLM": vllm, "SGLang": sglang}, _find_obstacles(config, names)
    return {engine: shlex.join(words) for engine, words in commands.items() if engine not in obstacles}


def _read_adapter(folder: Path) -> tuple[dict[str, Any], list[str]]:
    with safetensors.safe_open(folder / ADAPTER_WEIGHTS, "pt") as tensors:
        return json.loads((folder / "adapter_config.json").read_bytes()), list(tensors.keys())


def _find_rank(config: dict[str, Any]) -> int:
    return max([config["r"], *config["rank_pattern"].values()])


def _has_experts(names: list[str]) -> bool:
    return any(".experts.lora_" in name for name in names)


def _find_obstacles(config: dict[str, Any], names: list[str]) -> dict[str, str]:
    """Return, for each engine that would refuse the adapter or read it wrongly, what it cannot take."""
    if any(not _FACTOR.search(name) for name in names):
        return dict.fromkeys(("vLLM", "SGLang"), "trained token rows, or other weights beside the LoRA factors")
    obstacles = {}
    if _find_rank(config) > _VLLM_RANKS[-1]:
        obstacles["vLLM"] = f"a rank above {_VLLM_RANKS[-1]}"
    if _has_experts(names):
        obstacles["SGLang"] = "factors on fused experts"
    elif config["rank_pattern"] or config["alpha_pattern"] or config["use_rslora"]:
        obstacles["SGLang"] = "a scale other than one lora_alpha / r"
    return obstacles
