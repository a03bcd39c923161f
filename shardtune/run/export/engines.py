"""The commands that use an export: ours, and those of vLLM, SGLang and Ollama, with what keeps one from loading it."""

import json
import re
import shlex
from pathlib import Path
from typing import Any

import safetensors

from shardtune.errors import UserError
from shardtune.files.vault import is_encrypted
from shardtune.model.files import find_adapter_weights
from shardtune.model.unlocked import unlock_file
from shardtune.options.config_file import name_program, spell_command
from shardtune.options.data import describe_options
from shardtune.options.hub_adapters import name_adapter
from shardtune.options.model import read_adapter_record
from shardtune.options.parse import Options, repeat_options
from shardtune.options.training import TrainingOptions
from shardtune.run.export.companions import find_image_configs
from shardtune.run.export.ollama import MODELFILE, NO_CHAT, read_limits
from shardtune.run.folder import OutputFolder
from shardtune.world import announce

LOADING_OPTIONS = ("trust_remote_code", "config_overrides")  # a run's, which its base needs too
MERGE_ADVICE = "To serve in 16 bits, merge it: an engine adds an adapter to rounded outputs, which loses small changes."
_ENGINES = ("vLLM", "SGLang")
_VLLM_RANKS = (16, 32, 64, 128, 256, 320, 512)  # what --max-lora-rank accepts, from its default up
_FACTOR = re.compile(r"\.lora_[AB]\.weight$")
_TOWER = re.compile(r"vision|visual|projector|connector")
_VARIANTS = ("alora_invocation_tokens", "layer_replication", "use_bdlora", "use_qalora")  # whose tensors look plain
# The layers that SGLang adapts in any family, each with those that must be adapted beside it, since it fuses them.
_SGLANG_LAYERS = {
    **{name: {"q_proj", "v_proj"} for name in ("q_proj", "k_proj", "v_proj")},
    **{name: {"gate_proj", "up_proj"} for name in ("gate_proj", "up_proj")},
    **{name: {name} for name in ("o_proj", "down_proj", "qkv_proj", "gate_up_proj")},
}


def name_plain(model: str | Path) -> str:
    """Return where an engine finds a model: an encrypted one is where `say_how_to_decrypt` puts it."""
    return f"{Path(model)}_plain" if is_encrypted(model) else str(model)


def say_how_to_decrypt(*folders: Path) -> None:
    for folder in filter(is_encrypted, folders):
        command = f"{name_program('mydataset')} {shlex.join(['decrypt', str(folder), '--output', name_plain(folder)])}"
        announce(f"{folder} is encrypted with the password. For an engine or another library, first run: {command}")


def spell_serve_commands(folder: Path, shown_as: str | None = None) -> dict[str, str]:
    """Return a shell command for each engine that loads the export.

    With `shown_as` they hold no local path: that stands for the folder, and BASE for an adapter's local base.
    """
    path = shown_as or name_plain(folder)
    vllm, sglang = ["vllm", "serve"], ["python", "-m", "sglang.launch_server", "--model-path"]
    if not (folder / "adapter_config.json").exists():
        pooling = ["--is-embedding"] if (folder / "scorer.json").exists() else []
        whole = {"vLLM": shlex.join([*vllm, path]), "SGLang": shlex.join([*sglang, path, *pooling])}
        if (folder / MODELFILE).exists() and not any(limit.startswith(NO_CHAT) for limit in read_limits(folder)):
            whole["Ollama"] = f"ollama create tuned -f {shlex.quote(f'{path}/{MODELFILE}')} && ollama run tuned"
        return whole
    config, names = _read_adapter(folder)
    source = config["base_model_name_or_path"]
    base = ["BASE" if shown_as and Path(source).is_absolute() else name_plain(source)]
    if config.get("revision"):
        base += ["--revision", config["revision"]]
    # The chat template and the stop tokens that it was trained with are the adapter's, and may not be the base's.
    vllm += [*base, "--tokenizer", path, "--generation-config", path, "--enable-lora"]
    sglang += [*base, "--tokenizer-path", path, "--enable-lora", "--lora-paths", f"tuned={path}"]
    module: dict[str, Any] = {"name": "tuned", "path": path}
    if any(".experts.lora_" in name for name in names):  # peft stacks all the experts' factors
        vllm.append("--enable-mixed-moe-lora-format")
        module["is_3d_lora_weight"] = True
    rank = next((rank for rank in _VLLM_RANKS if rank >= _find_rank(config)), 0)
    if rank != _VLLM_RANKS[0]:
        vllm += ["--max-lora-rank", str(rank)]
    is_plain = len(module) == 2 and "," not in path  # with a comma, vLLM reads the word as JSON
    vllm += ["--lora-modules", f"tuned={path}" if is_plain else json.dumps(module)]
    commands, obstacles = {"vLLM": vllm, "SGLang": sglang}, _find_obstacles(folder)
    return {engine: shlex.join(words) for engine, words in commands.items() if engine not in obstacles}


def _read_adapter(folder: Path) -> tuple[dict[str, Any], list[str]]:
    with safetensors.safe_open(unlock_file(find_adapter_weights(folder)), "pt") as tensors:
        return json.loads((folder / "adapter_config.json").read_bytes()), list(tensors.keys())


def _find_rank(config: dict[str, Any]) -> int:
    return max([config["r"], *(config.get("rank_pattern") or {}).values()])


def has_changed_base(adapter: Path) -> bool:
    return bool(read_adapter_record(adapter).keys() & {"load_in_4bit", "config_overrides"})


def _has_own_resolution(adapter: Path, base: str, revision: str | None) -> bool:
    """An export's processor is a copy of the base's, unless --processor_kwargs has changed it."""
    own = {file.read_bytes() for file in find_image_configs(str(adapter)).values()}
    try:
        return bool(own) and own != {file.read_bytes() for file in find_image_configs(base, revision).values()}
    except (OSError, UserError):  # the base is gone
        return True


def _find_obstacles(folder: Path) -> dict[str, str]:
    """Return, for each engine that would refuse the adapter or read it wrongly, what it cannot take."""
    config, names = _read_adapter(folder)
    if has_changed_base(folder):
        return dict.fromkeys(_ENGINES, "a base in 4 bits or with --config_overrides")
    if any(not _FACTOR.search(name) or ".lm_head." in name for name in names):
        return dict.fromkeys(_ENGINES, "trained token rows, or other weights beside the layers' LoRA factors")
    if any(map(_TOWER.search, names)):
        return dict.fromkeys(_ENGINES, "factors on the vision tower or its projector")
    if _has_own_resolution(folder, config["base_model_name_or_path"], config.get("revision")):
        return dict.fromkeys(_ENGINES, "an image processor that is not its base's")  # they would use the base's
    if variant := next(filter(config.get, _VARIANTS), None):
        return dict.fromkeys(_ENGINES, variant)
    obstacles, layers = {}, {name.replace(".base_layer", "").split(".")[-3] for name in names}
    if _find_rank(config) > _VLLM_RANKS[-1]:
        obstacles["vLLM"] = f"a rank above {_VLLM_RANKS[-1]}"
    if sum(".experts.lora_" in name for name in names) != sum(".experts.base_layer.lora_" in name for name in names):
        obstacles["vLLM"] = "only one of the experts' two matrices"
    if config.get("rank_pattern") or config.get("alpha_pattern") or config.get("use_rslora"):
        obstacles["SGLang"] = "more than one rank or scale, or rsLoRA's"
    if others := sorted(name for name in layers if name not in _SGLANG_LAYERS or _SGLANG_LAYERS[name] - layers):
        obstacles["SGLang"] = f"this choice of layers ({', '.join(others)})"
    return obstacles


def say_how_to_serve(run: OutputFolder, has_merged: bool) -> None:
    """Print the commands for a run's export, or for its merged/, and how to merge an adapter."""
    say_serve_commands(run.path / "merged" if has_merged else run.final)


def say_serve_commands(folder: Path) -> None:
    is_adapter = (folder / "adapter_config.json").exists()
    say_how_to_decrypt(folder)
    if is_adapter:
        say_how_to_decrypt(Path(_read_adapter(folder)[0]["base_model_name_or_path"]))
    for engine, command in spell_serve_commands(folder).items():
        announce(f"{engine}: {command}")
    for limit in read_limits(folder):
        announce(limit)
    if not is_adapter:
        return
    for engine, reason in _find_obstacles(folder).items():
        announce(f"{engine} cannot load an adapter with {reason}, unless it is merged.")
    how = f"{spell_command('merge', folder)} --output_dir MERGED"
    if (folder / "scorer.json").exists():
        words = f"--init_adapter {shlex.quote(str(folder))} --dry_run --save_merged"
        how = f"Repeat this run's command with a new --output_dir and {words}."
    announce(f"{MERGE_ADVICE} {how}")


def find_reference(values: dict[str, Any]) -> tuple[str, str | None]:
    """Return the model that a run on preferences with these options measures its rewards from, and its commit."""
    if values.get("ref_model_name_or_path"):
        return values["ref_model_name_or_path"], values.get("ref_revision")
    return values.get("init_adapter") or values["model_name_or_path"], values.get("revision")


def spell_comparison(options: TrainingOptions, folder: OutputFolder, has_eval_sets: bool, has_pairs: bool) -> str:
    """Return the command that compares a finished run's export with its base or reference, on its eval set if any."""
    values = vars(options)
    other, revision = find_reference(values) if has_pairs else (options.model_name_or_path, options.revision)
    words = ["--against", name_adapter(other)]
    words += ["--held_out", str(folder.path)] if has_eval_sets else ["--dataset", "FILE"]
    words += ["--max_new_tokens", "128", *repeat_options(options, *LOADING_OPTIONS, "cache_dir")]
    words += _repeat_password_file(options)
    if not has_eval_sets:  # so FILE is read and labelled as the training data was, but not cut
        words += repeat_options(options, *{flag[2:] for flag in describe_options(options)} - {"max_length"})
        if has_pairs:
            words += ["--loss_type", values["loss_type"], "--beta", str(values["beta"])]
            words += repeat_options(options, "length_normalize")
        if revision:
            words += ["--against_revision", revision]
    return f"{spell_command('evaluate', folder.final)} {shlex.join(words)}"


def repeat_for_chat(options: Options) -> list[str]:
    """Return the words with which `chat` lays out a prompt as training did."""
    system = repeat_options(options, "system_prompt")[1:]
    return [*repeat_options(options, "template_kwargs"), *(f"--system={text}" for text in system)]


def spell_chat(options: TrainingOptions, folder: OutputFolder) -> str:
    """Return the command that talks to a finished run's export, with the model and the prompts that it trained on."""
    words = [*repeat_options(options, *LOADING_OPTIONS), *repeat_for_chat(options)]
    if is_encrypted(folder.final) or is_encrypted(options.model_name_or_path):
        words += _repeat_password_file(options)
    if options.has_images:
        words += ["--image", "FILE"]
    return f"{spell_command('chat', folder.final)} {shlex.join(words)}".rstrip()


def _repeat_password_file(options: TrainingOptions) -> list[str]:
    is_file = Path(options.password_file or "").expanduser().is_file()  # and no pipe, which is used up
    return repeat_options(options, "password_file") if is_file else []
