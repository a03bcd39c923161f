"""The rules for other trainers' options that say which weights train: adapters, and frozen layers."""

import json
import re
from collections.abc import Callable
from pathlib import Path

from shardtune.options.config_file import name_program
from shardtune.options.translations import (
    NOTHING,
    Advice,
    Given,
    automatic,
    is_on,
    name_script,
    other_job,
    unsupported,
    write,
)


def has_adapter(given: Given) -> bool:
    return any(given.get(name) for name in ("init_adapter", "adapter_name_or_path", "lora_model_dir"))


def unless_adapter(name: str) -> Callable[[str, Given], Advice]:
    """The others ignore the settings of an adapter that they go on training."""
    return lambda value, given: automatic("The adapter has its own") if has_adapter(given) else Advice({name: value})


def _start_lora(given: Given, **defaults: str) -> dict[str, str]:
    return {} if has_adapter(given) else {"lora_init": "standard", **defaults}


def use_peft(_: str, given: Given) -> Advice:
    note = "--use_peft adapts every linear layer, where peft would choose a few. See --lora_target_modules."
    is_chosen = given.get("lora_target_modules") or given.get("target_modules") or has_adapter(given)
    return Advice({"lora": "true"}, defaults=_start_lora(given, lora_r="16"), note="" if is_chosen else note)


def axolotl_lora(value: str, given: Given) -> Advice:
    settings = {"lora": "true", "load_in_4bit": "true"} if value == "qlora" else {"lora": "true"}
    return Advice(settings, defaults=_start_lora(given, lora_dropout="0"))


def factory_lora(_: str, given: Given) -> Advice:
    rank = given.get("lora_rank") or "8"
    defaults = _start_lora(given, lora_r=rank, lora_alpha=str(2 * int(rank)), lora_dropout="0")
    return Advice({"lora": "true"}, defaults=defaults)


def factory_adapter(value: str, given: Given) -> Advice:
    """LLaMA-Factory merges all but the last adapter, and its reference is the model without that one."""
    if "," in value or is_on(given.get("create_new_adapter")):
        return other_job(f"Merge what is not to train on with `{name_program('infer')} merge`, and start from that")
    has_reference = name_script(given) == "dpo" and given.get("pref_loss") not in ("orpo", "simpo")
    defaults = {"ref_model_name_or_path": given.get("model_name_or_path"), "ref_revision": given.get("model_revision")}
    defaults = {name: text for name, text in defaults.items() if text and has_reference and not given.get("ref_model")}
    return Advice({"init_adapter": value}, defaults=defaults)


def factory_freeze(_: str, given: Given) -> Advice:
    """It trains the last N layers, or for a negative N the first."""
    from huggingface_hub import try_to_load_from_cache  # slow to import

    if given.get("unfrozen_parameters"):
        return NOTHING
    count, model = int(given.get("freeze_trainable_layers") or 2), given["model_name_or_path"]
    layers = range(-count)
    if count > 0:
        path = Path(model, "config.json") if Path(model).is_absolute() or Path(model).exists() else None
        path = path or Path(str(try_to_load_from_cache(model, "config.json")))
        if not path.is_file():
            return other_job("The model is not here to count its layers. Download it, or give unfrozen_parameters")
        config = json.loads(path.read_bytes())
        layers = range(config.get("text_config", config)["num_hidden_layers"])[-count:]
    modules = [name.strip() for name in (given.get("freeze_trainable_modules") or "all").split(",")]
    patterns = [rf"\.({'|'.join(map(str, layers))})\.{'' if name == 'all' else name}" for name in modules]
    return write(unfrozen_parameters=",".join(filter(None, [*patterns, given.get("freeze_extra_modules")])))


def dropout(value: str, given: Given) -> Advice:
    if name_script(given) == "dpo" and float(value) and is_on(given.get("disable_dropout", True)):
        return automatic("The other trainers switch dropout off for preferences")
    return unless_adapter("lora_dropout")(value, given)


def layer_pattern(value: str, given: Given) -> Advice:
    """peft takes a regular expression, which as a rule ends in the layers' names: ...(q|k|v)_proj."""
    if has_adapter(given) or value == "all-linear":
        return NOTHING
    if is_on(given.get("lora_target_linear")):  # which axolotl adds to the named ones
        return automatic("Every linear layer but the head is adapted")
    if re.fullmatch(r"[\w.,\s-]*", value):
        names = ",".join(name for name in value.split(",") if name.strip() not in ("embed_tokens", "lm_head"))
        remark = "The embedding and the head take no adapter: see lora_modules_to_save"
        return write("" if names == value else remark, lora_target_modules=names)
    group = r"\((?:\?:)?([\w|]+)\)"
    match = re.search(rf"(\w*){group}(\w*)\$?$", value)
    if not match or "|" in re.sub(group, "", value):  # another branch has other names
        return unsupported("Name the layers in place of a pattern; the default is every linear layer of the text model")
    names = ",".join(f"{match[1]}{part}{match[3]}" for part in match[2].split("|"))
    return write("It takes names, which count in every layer of the text model", lora_target_modules=names)
