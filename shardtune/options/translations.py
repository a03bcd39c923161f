"""The rules for other trainers' options that take more than a line of the table in other_trainers.py.

Each takes the option's value, and the values of all the options that the user gave, and advises what to write instead.
"""

import dataclasses
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardtune.options.config_file import TRUTH

Given = Mapping[str, Any]
_COLUMN_KEYS = {"field_messages": "messages", "field": "text", "text_column": "text", "field_tools": "tools"}
_DETECTED_KEYS = {"ds_type", "message_property_mappings", "message_field_role", "message_field_content"}


@dataclasses.dataclass(frozen=True)
class Advice:
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # ours, with values as a config file has them
    remark: str = ""  # how the result differs
    defaults: dict[str, Any] = dataclasses.field(default_factory=dict)  # the other trainer's, unless the user set them
    verdict: str = ""  # why there is nothing to write
    note: str = ""  # printed when the option is taken as it is

    @property
    def is_exact(self) -> bool:
        return not self.remark and not self.verdict


NOTHING = Advice()


def write(remark: str = "", **settings: Any) -> Advice:
    return Advice(settings, remark)


def automatic(remark: str = "") -> Advice:
    return Advice(remark=remark, verdict="automatic: delete it")


def unsupported(remark: str = "") -> Advice:
    return Advice(remark=remark, verdict="not supported: delete it")


def _is_on(value: Any) -> bool:
    return TRUTH.get(str(value).lower(), False)


def no_bf16(_: str, given: Given) -> Advice:
    """Without bf16 or fp16, the others compute in the weights' type, which in TRL is fp32."""
    return NOTHING if _is_on(given.get("fp16")) else Advice(defaults={"dtype": "fp32"})


def dtype(value: str, given: Given) -> Advice:
    """TRL's is the type of the weights. With fp32 weights, bf16 or fp16 is mixed precision, which is how ours works."""
    if value == "float32" and (_is_on(given.get("bf16")) or _is_on(given.get("fp16"))):
        return NOTHING
    return write(dtype={"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}[value])


def use_peft(_: str, given: Given) -> Advice:
    note = "--use_peft adapts every linear layer, where peft would choose a few. See --lora_target_modules."
    is_chosen = given.get("lora_target_modules") or given.get("init_adapter")
    return Advice({"lora": "true"}, defaults={"lora_init": "standard", "lora_r": "16"}, note="" if is_chosen else note)


def factory_lora(_: str, given: Given) -> Advice:
    rank = given.get("lora_rank") or "8"
    defaults = {"lora_init": "standard", "lora_r": rank, "lora_alpha": str(2 * int(rank)), "lora_dropout": "0"}
    return Advice({"lora": "true"}, defaults=defaults)


def all_linear(_: str, given: Given) -> Advice:
    """axolotl adds every linear layer to the named ones, and we take them all where none is named."""
    return automatic("Delete lora_target_modules too") if given.get("lora_target_modules") else NOTHING


def layer_pattern(value: str, _: Given) -> Advice:
    """peft takes a regular expression, which as a rule ends in the layers' names: ...(q|k|v)_proj."""
    if re.fullmatch(r"[\w.,\s-]*", value):
        return write(lora_target_modules=value)
    group = r"\((?:\?:)?([\w|]+)\)"
    match = re.search(rf"(\w*){group}(\w*)\$?$", value)
    if not match or "|" in re.sub(group, "", value):  # another branch has other names
        return unsupported("Name the layers in place of a pattern; the default is every linear layer of the text model")
    names = ",".join(f"{match[1]}{part}{match[3]}" for part in match[2].split("|"))
    return write("It takes names, which count in every layer of the text model", lora_target_modules=names)


def share_of_run(value: str, _: Given) -> Advice | None:
    """transformers reads a number of steps below 1 as a share of the run."""
    return unsupported("It takes whole steps, not a share of the run") if 0 < float(value) < 1 else None


def held_out(value: str, _: Given) -> Advice:
    if float(value) >= 1:
        return unsupported("Give eval_fraction, a share of the rows, in place of their number")
    return write(eval_fraction=value) if float(value) else NOTHING


def cosine(value: str, given: Given) -> Advice:
    return write(lr_scheduler_type=value if given.get("cosine_min_lr_ratio") is None else "cosine_with_min_lr")


def cosine_floor(value: str, given: Given) -> Advice:
    if given.get("lr_scheduler") != "cosine":
        return NOTHING
    return write(lr_scheduler_kwargs={"min_lr_rate": float(value)})


def evals_per_epoch(value: str, given: Given) -> Advice:
    if not given.get("test_datasets") and not float(given.get("val_set_size") or 0):
        return NOTHING  # there is nothing to evaluate on
    if int(value) > 1:
        return automatic("The default is about ten evaluations a run; see eval_steps")
    return write(eval_strategy="epoch") if int(value) else NOTHING


def beta(value: str, given: Given) -> Advice:
    """In TRL's distillation, it leads from the forward KL divergence to the reverse."""
    if "teacher_model_name_or_path" not in given:
        return write(beta=value)
    direction = {0.0: "forward", 1.0: "reverse"}.get(float(value))
    return write(kl_direction=direction) if direction else unsupported("kl_direction is forward or reverse")


def temperature(value: str, given: Given) -> Advice:
    return write(temperature=value) if "teacher_model_name_or_path" in given else unsupported()


def kd_weights(_: str, given: Given) -> Advice:
    kl, plain = float(given.get("kd_alpha") or 1), float(given.get("kd_ce_alpha") or 0)
    return write(kl_weight=f"{kl / (kl + plain):g}")


def special_tokens(value: dict[str, Any], given: Given) -> Advice:
    added = value.get("additional_special_tokens") or ()  # `tokens` takes them, where there are both
    settings = {"eos_token": value.get("eos_token"), "added_tokens": not given.get("tokens") and ",".join(added)}
    lost = sorted(value.keys() - {"eos_token", "additional_special_tokens", "pad_token"})
    remark = f"The tokenizer keeps its own {' and '.join(lost)}" if lost else ""
    if settings := {name: text for name, text in settings.items() if text}:
        return Advice(settings, remark)
    return unsupported(remark) if lost else automatic("No pad token is needed")


def tokens(value: Any, given: Given) -> Advice:
    if isinstance(value, dict):  # the older name of special_tokens
        return special_tokens(value, {})
    more = (given.get("special_tokens") or {}).get("additional_special_tokens") or ()
    return write(added_tokens=",".join([value, *more]))


def fsdp_config(value: Any, _: Given) -> Advice:
    is_offloaded = isinstance(value, dict) and (value.get("offload_params") or value.get("fsdp_offload_params"))
    return write("The rest is automatic", cpu_offload="on") if is_offloaded else automatic()


def template_path(value: str, _: Given) -> Advice:
    if value.endswith((".jinja", ".j2")):
        return write(sample_format=value)
    return write("This takes that whole tokenizer. For its template alone, see sample_format", tokenizer_path=value)


def template_text(value: str, _: Given) -> Advice:
    if "{" in value:
        return unsupported("Save the template as a file, and name that as sample_format")
    return write(sample_format=value)


def _name_dataset(path: str, config: str | None, split: str | None) -> str:
    """Return a dataset as --train_dataset names it."""
    is_default_split = split in (None, "train")
    if Path(path).expanduser().exists() or path.startswith(("/", ".", "~")):
        return path if is_default_split or Path(path).suffix else f"{path}/{split}"
    name = f"{path}#{config}" if config else path
    return name if is_default_split else f"{name}@{split}"


def dataset_name(value: str, given: Given) -> Advice:
    """TRL evaluates on the test split, if at all."""
    config, split = given.get("dataset_config"), given.get("dataset_train_split")
    if "[" in (split or ""):
        return datasets([{"path": value, "name": config, "split": split}], given)
    train, test = (_name_dataset(value, config, each) for each in (split, given.get("dataset_test_split") or "test"))
    strategy = given.get("eval_strategy") or given.get("evaluation_strategy") or "no"
    evaluates = strategy != "no" and test != train and not given.get("eval_fraction")
    return Advice({"train_dataset": train}, defaults={"eval_dataset": test} if evaluates else {})


def dataset_part(_: str, given: Given) -> Advice:
    return NOTHING if given.get("dataset_name") else unsupported("A Hub dataset is named OWNER/NAME#CONFIG@SPLIT")


def datasets(value: Any, _: Given, option: str = "train_dataset") -> Advice:
    """Translate a list of `load_dataset`'s arguments, as TRL and axolotl have it."""
    names: list[str] = []
    weights, remarks = [], []
    columns: dict[str, set[str | None]] = {part: set() for part in _COLUMN_KEYS.values()}
    items = [{"path": value}] if isinstance(value, str) else value
    for item in items:
        item = {key: each for key, each in item.items() if each is not None}
        path, (split, _bracket, rows) = item.pop("path"), str(item.pop("split", "train")).partition("[")
        if "/" not in path and isinstance(files := item.get("data_files"), str | list):  # the path is a format
            names.append(files if isinstance(files, str) else ",".join(files))
            del item["data_files"]
        else:
            names.append(_name_dataset(path, item.pop("name", None), split))
        share = re.fullmatch(r":(\d+)%\]", rows) if option == "train_dataset" else None
        weights += [str(int(share[1]) / 100) if share else "1"] * len(names[-1].split(","))
        if rows:
            remarks.append("A weight takes a seeded share of the rows" if share else f"The slice [{rows} is lost")
        found = {_COLUMN_KEYS[key]: item.pop(key) for key in _COLUMN_KEYS.keys() & item.keys()}
        for part in columns:
            columns[part].add(found.get(part))
        if item.pop("type", None):
            remarks.append("The layout is detected, and the chat template replaces the prompt of its type")
        if lost := sorted(item.keys() - _DETECTED_KEYS):
            remarks.append(f"Not supported in a dataset: {', '.join(lost)}")
    settings = {option: ",".join(names)}
    if set(weights) != {"1"}:
        settings["dataset_weights"] = ",".join(weights)
    shared = {part: name for part, found in columns.items() for name in found if name and len(found) == 1}
    if any(len(found) > 1 for found in columns.values()):
        remarks.append("One mapping of columns serves all datasets, and the usual names need none")
    return Advice(settings, ". ".join(dict.fromkeys(remarks)), {"columns": shared} if shared else {})


def registered(value: str, given: Given, option: str = "train_dataset") -> Advice:
    """Translate LLaMA-Factory's names of datasets, which its dataset_info.json explains."""
    if "dataset" not in given:
        return Advice({option: value})
    folder, names = Path(given.get("dataset_dir") or "data"), [name.strip() for name in value.split(",")]
    try:
        registry = json.loads((folder / "dataset_info.json").read_bytes())
        paths = [
            _name_dataset(item["hf_hub_url"], item.get("subset"), item.get("split"))
            if "hf_hub_url" in item
            else str(folder / item["file_name"])
            for item in (registry[name] for name in names)
        ]
    except (OSError, ValueError, KeyError):
        remark = f"It takes files or Hub names. These are guesses, since {folder}/dataset_info.json gave none"
        return Advice({option: ",".join(str(folder / f"{name}.json") for name in names)}, remark)
    return Advice({option: ",".join(paths)}, "The layout is detected; columns and roles map unusual names")
