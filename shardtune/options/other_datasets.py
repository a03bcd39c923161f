"""The rules for other trainers' datasets: TRL's and axolotl's lists, and LLaMA-Factory's dataset_info.json."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

from shardtune.options.translations import NOTHING, Advice, Given, name_trainer, other_job, unsupported

# Our part of a row, by axolotl's key for it (field_X) or by LLaMA-Factory's.
_PARTS = {
    "field": "text", "text_column": "text", "instruction": "prompt", "output": "completion", "response": "completion",
    "query": "input", "thinking": "reasoning", "kto_tag": "label", "training": "weight",
} | {part: part for part in (
    "messages", "prompt", "completion", "input", "system", "history", "tools", "images", "chosen", "rejected", "label",
    "role", "content",
)}  # fmt: skip
# Names that are recognised without --columns. Unlike a mapped one, these may be absent from a row.
USUAL_NAMES = {
    "messages": "messages conversations conversation", "prompt": "prompt instruction question query",
    "completion": "completion output response answer", "text": "text", "input": "input context",
    "system": "system system_prompt", "history": "history", "tools": "tools", "images": "images image",
    "chosen": "chosen", "rejected": "rejected", "label": "label kto_tag", "role": "role from",
    "content": "content value", "reasoning": "reasoning_content thinking", "weight": "weight train training",
}  # fmt: skip
_MAIN_PARTS = ("messages", "prompt", "completion", "text")
_AS_HERE = {"train_on_eos": "turn", "train_on_eot": "turn", "chat_template": "tokenizer_default", "revision": "main"}
_PLAIN_TYPES = r"(chat_template|completion|pretrain|input_output|passthrough|user_defined|sharegpt)(\.\w+)?"
_ROLE_TAGS = {"user_tag": "user", "assistant_tag": "assistant", "system_tag": "system", "observation_tag": "tool"}
_SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}


@dataclasses.dataclass
class Dataset:
    """One item of another trainer's list, in our terms."""

    names: list[str]
    share: float = 1.0
    limit: int | None = None  # of rows, from the start
    is_sliced: bool = False
    columns: dict[str, str] = dataclasses.field(default_factory=dict)
    roles: dict[str, str] = dataclasses.field(default_factory=dict)
    system_prompt: str = ""
    template: str = ""  # in Jinja
    shared: dict[str, str] = dataclasses.field(default_factory=dict)  # options that hold for all datasets or none
    remarks: list[str] = dataclasses.field(default_factory=list)


def _name_split(path: str, config: str | None, split: str | None) -> list[str]:
    """Return what --train_dataset takes for `load_dataset(path, config, split=split)`."""
    folder, split = Path(path).expanduser(), split or "train"
    if not folder.exists() and not path.startswith(("/", ".", "~")) and not re.search(r"\.(jsonl?|csv|parquet)$", path):
        name = f"{path}#{config}" if config else path
        return [name if split == "train" else f"{name}@{split}"]
    if folder.is_dir():  # its files' names say their splits, and we would read them all
        pattern = rf"(^|[-._ 0-9/])({_SPLIT_WORDS.get(split, re.escape(split))})[-._ 0-9/]"
        if (folder / split).is_dir():
            return [f"{path.rstrip('/')}/{split}"]
        files = sorted(str(file.relative_to(folder)) for file in folder.rglob("[!.]*") if file.is_file())
        if found := [f"{path.rstrip('/')}/{file}" for file in files if re.search(pattern, file)]:
            return found
    return [path]


def _read_item(item: dict[str, Any], usual_split: str) -> Dataset:
    """Read `load_dataset`'s arguments, and what axolotl adds to them."""
    item = {key: value for key, value in item.items() if value not in (None, False) and _AS_HERE.get(key) != value}
    path, (splits, _, rows) = str(item.pop("path")), str(item.pop("split", usual_split)).partition("[")
    config, files, is_local = item.pop("name", None), item.get("data_files"), Path(path).expanduser().exists()
    if files and (is_local or "/" not in path):  # the path is then a format, or stands for one
        files = files[splits] if isinstance(files, dict) else files
        names = [files] if isinstance(files, str) else files
        dataset = Dataset([name if not Path(path, name).is_file() else str(Path(path, name)) for name in names])
        del item["data_files"]
    else:
        dataset = Dataset([name for split in splits.split("+") for name in _name_split(path, config, split)])
    if "data_files" in item:
        dataset.remarks.append(f"All of {path} is read. For its data_files alone, download them and name them")
        del item["data_files"]
    if rows:
        _read_slice(rows.removesuffix("]"), dataset)
    dataset.share *= float(item.pop("weight", 1)) / int(item.pop("shards", 1))
    _read_layout(item, dataset)
    return dataset


def _read_slice(rows: str, dataset: Dataset) -> None:
    dataset.is_sliced = True
    if match := re.fullmatch(r"0?:(\d+)", rows):
        dataset.limit = int(match[1])
    elif match := re.fullmatch(r"(?:(-?\d+)%)?:(?:(-?\d+)%)?", rows):
        dataset.share = len(range(100)[int(match[1] or 0) : int(match[2] or 100)]) / 100
        dataset.remarks.append(f"A seeded share of the rows takes the place of [{rows}]")
    else:
        dataset.remarks.append(f"The slice [{rows}] is lost: see skip_rows")


def _read_layout(item: dict[str, Any], dataset: Dataset) -> None:
    kind = item.pop("type", "chat_template")
    if isinstance(kind, dict):
        item |= {key: value for key, value in kind.items() if value}
    elif not re.fullmatch(_PLAIN_TYPES, kind):
        dataset.remarks.append(f"The layout is detected, and the chat template replaces what the type {kind} adds")
    if kind in ("completion", "pretrain"):
        dataset.columns["text"] = "text"
    if item.pop("ds_type", None) == "text" or dataset.names[0].endswith(".txt"):
        dataset.shared["text_rows"] = "line"
    if item.get("chat_template") == "chatml" or str(kind).startswith("chatml."):
        dataset.shared["sample_format"] = "chatml"
    if (name := item.pop("chat_template", "jinja")) not in ("jinja", "chatml"):
        dataset.remarks.append(f"The tokenizer's template is used in place of {name}")
    if "{" in (template := item.pop("chat_template_jinja", "")):
        dataset.template = template
    elif template:
        dataset.shared["sample_format"] = template
    dataset.system_prompt = str(item.pop("system_prompt", ""))
    dataset.roles = {name: role for role, names in item.pop("roles", {}).items() for name in names if name != role}
    if item.pop("drop_system_message", False):
        dataset.roles["system"] = "skip"
    roles = {"gpt": "assistant", "human": "user"} | dataset.roles
    if (trained := {roles.get(role, role) for role in item.pop("roles_to_train", ["assistant"])}) != {"assistant"}:
        if trained >= {"user", "assistant"}:
            dataset.shared["no_mask"] = "true"
        dataset.remarks.append("roles_to_train: the assistant's turns are trained, or every token under no_mask")
    item |= {f"field_{part}": key for part, key in item.pop("message_property_mappings", {}).items()}
    lost = []
    for key, value in item.items():
        if part := _PARTS.get(re.sub(r"^(message_)?field_", "", key)):
            dataset.columns[part] = value
        elif not key.endswith("format"):
            lost.append(key)
        elif re.sub(r"\{\w+\}", "", value).strip():
            dataset.remarks.append(f"The chat template replaces the {key} {value!r}, and its words are lost")
    if lost := sorted(set(lost) - {"template_thinking_key", "message_field_training_detail", "shards_idx"}):
        dataset.remarks.append(f"Not supported in a dataset: {', '.join(lost)}")


def _read_list(value: Any, usual_split: str) -> list[Dataset]:
    items = [{"path": value}] if isinstance(value, str) else [value] if isinstance(value, dict) else value
    return [_read_item(item, usual_split) for item in items]


def _read_registered(value: str, given: Given) -> list[Dataset]:
    names, folder = [name.strip() for name in value.split(",")], Path(given.get("dataset_dir") or "data")
    if str(folder) == "ONLINE":
        return [Dataset([name]) for name in names]
    try:
        registry = dict(json.loads((folder / "dataset_info.json").read_bytes()))
    except (OSError, ValueError):
        registry = {}
    return [_read_record(registry.get(name, {}), name, folder, given) for name in names]


def _read_record(item: dict[str, Any], name: str, folder: Path, given: Given) -> Dataset:
    if "hf_hub_url" in item:
        dataset = Dataset(_name_split(item["hf_hub_url"], item.get("subset"), item.get("split")))
    elif "file_name" in item:
        dataset = Dataset([str(folder / item["file_name"])])
    else:
        dataset = Dataset([str(folder / f"{name}.json")])
        dataset.remarks.append(f"{dataset.names[0]} is a guess: no file or Hub name is in {folder}/dataset_info.json")
    dataset.limit, tags = item.get("num_samples"), item.get("tags", {})
    columns = {key: column for key, column in item.get("columns", {}).items() if column}
    dataset.columns = {_PARTS[key]: column for key, column in columns.items() if key in _PARTS}
    dataset.columns |= {part: tags[f"{part}_tag"] for part in ("role", "content") if f"{part}_tag" in tags}
    dataset.roles = {tags[tag]: role for tag, role in _ROLE_TAGS.items() if tags.get(tag, role) != role}
    if given.get("stage") == "pt":
        dataset.columns = {"text": columns.get("prompt", "instruction")}
    if dataset.names[0].endswith(".txt"):
        dataset.shared["text_rows"] = "line"
    if "images" in columns and not given.get("media_dir"):
        dataset.shared["image_folder"] = str(folder)
    if dataset.limit:
        dataset.remarks.append("num_samples takes the first rows here, and repeats none")
    if lost := sorted({*columns.keys() - _PARTS.keys(), *item.keys() & {"folder"}}):
        dataset.remarks.append(f"Not supported in a dataset: {', '.join(lost)}")
    return dataset


def _share_out(datasets: list[Dataset], has_own_system_prompt: bool) -> dict[str, Any]:
    """Return as options what all datasets have alike, and under dataset_options what each has for itself."""
    options: dict[str, Any] = {}
    own: list[dict[str, Any]] = [{} for _ in datasets]
    is_alike = all(dataset.columns == datasets[0].columns for dataset in datasets)
    columns = [
        {
            part: column
            for part, column in dataset.columns.items()
            if column not in USUAL_NAMES[part].split() or (is_alike and part in _MAIN_PARTS)
        }
        for dataset in datasets
    ]
    # A message without such a key is read as usual, so these can serve all datasets.
    keys = {part: each.pop(part) for each in columns for part in ("role", "content", "weight") if part in each}
    prompts, limits = [dataset.system_prompt for dataset in datasets], [dataset.limit for dataset in datasets]
    by_option: dict[str, list[Any]] = {"columns": columns, "system_prompt": prompts, "max_samples": limits}
    for name, values in by_option.items():
        if all(value == values[0] for value in values) and not (name == "system_prompt" and has_own_system_prompt):
            options[name] = str(values[0] or "") if name == "max_samples" else values[0]
        else:
            own = [each | {name: value} if value else each for each, value in zip(own, values, strict=True)]
    by_name = {name: each for dataset, each in zip(datasets, own, strict=True) for name in dataset.names if each}
    return options | {"columns": options.get("columns", {}) | keys, "dataset_options": by_name}


def _advise(train: list[Dataset], held_out: list[Dataset], given: Given) -> Advice:
    """Give the training data, and all that says how it and the evaluation data are read."""
    trained, fraction = [name for dataset in train for name in dataset.names], 0.0
    remarks = [remark for dataset in train + held_out for remark in dataset.remarks]
    settings: dict[str, Any] = {"train_dataset": ",".join(trained)}
    defaults: dict[str, Any] = {}
    if slices := [each for each in held_out if each.is_sliced and set(each.names) & set(trained)]:
        fraction = slices[0].share if slices[0].share < 1 else 0.05
        defaults["eval_fraction"], held_out = f"{fraction:g}", [each for each in held_out if each not in slices]
        remarks.append("eval_fraction takes the place of a slice of the training data, so that no row is in both")
    elif any(dataset.share < 1 for dataset in held_out):
        remarks.append("Evaluation takes all rows of its data")
    if held_out and "dataset" not in given:
        defaults["eval_dataset"] = ",".join(name for dataset in held_out for name in dataset.names)
    weights = [min(dataset.share / (1 - fraction), 1) for dataset in train for _ in dataset.names]
    if set(weights) != {1}:
        settings["dataset_weights"] = ",".join(f"{weight:g}" for weight in weights)
    datasets = train + held_out
    defaults |= _share_out(datasets, bool(given.get("default_system_message")))
    seen: dict[str, tuple[Any, ...]] = {}
    for dataset in datasets:
        own = dataset.limit, dataset.system_prompt, dataset.columns
        if any(seen.setdefault(name, own) != own for name in dataset.names):
            remarks.append("A dataset that is listed twice is read in one way: copy it under another name")
    defaults["roles"] = {name: role for dataset in datasets for name, role in dataset.roles.items()}
    if len({dataset.roles.get("system") == "skip" for dataset in datasets}) > 1:
        remarks.append("System messages are dropped from all datasets")
    for dataset in datasets:
        defaults = dataset.shared | defaults
    if len({(each.template, *map(each.shared.get, ("sample_format", "no_mask"))) for each in datasets}) > 1:
        remarks.append("One template, and one choice of trained roles, serve all datasets")
    template = next((dataset.template for dataset in datasets if dataset.template), "")
    defaults = {name: value for name, value in defaults.items() if value}
    return Advice(settings, ". ".join(dict.fromkeys(remarks)), defaults, template=template)


def listed(value: Any, given: Given) -> Advice:
    return _advise(_read_list(value, "train"), _read_list(given.get("test_datasets") or [], "test"), given)


def streamed(value: Any, given: Given) -> Advice:
    advice = listed(value, given)
    return dataclasses.replace(advice, defaults=advice.defaults | {"streaming": "true"})


def tested(value: Any, given: Given) -> Advice:
    """Beside training data, that rule takes these too."""
    if given.get("datasets") or given.get("pretraining_dataset"):
        return NOTHING
    return Advice({"eval_dataset": ",".join(name for each in _read_list(value, "test") for name in each.names)})


def named(value: str, given: Given) -> Advice:
    """TRL evaluates on the test split, if at all."""
    if given.get("datasets"):
        return unsupported("TRL ignores it beside datasets")
    item = {"path": value, "name": given.get("dataset_config")}
    train = _read_item(item | {"split": given.get("dataset_train_split")}, "train")
    test = _read_item(item | {"split": given.get("dataset_test_split")}, "test")
    strategy = given.get("eval_strategy") or given.get("evaluation_strategy") or "no"
    evaluates = strategy != "no" and (test.names != train.names or test.is_sliced) and not given.get("eval_fraction")
    return _advise([train], [test] if evaluates else [], given)


def part_of_name(_: str, given: Given) -> Advice:
    if given.get("dataset_name"):
        return NOTHING
    return unsupported("A Hub dataset is named OWNER/NAME#CONFIG@SPLIT")


def registered(value: str, given: Given) -> Advice:
    train = _read_registered(value, given)
    if any(re.search(r"dataset: .*(videos|audios)", remark) for dataset in train for remark in dataset.remarks):
        return other_job("Text and images are trained, not video or sound")
    return _advise(train, _read_registered(given["eval_dataset"], given) if given.get("eval_dataset") else [], given)


def registered_for_evaluation(value: str, given: Given) -> Advice | None:
    if name_trainer(given) != "LLaMA-Factory" or "dataset" not in given:
        return None
    return Advice({"eval_dataset": ",".join(name for each in _read_registered(value, given) for name in each.names)})
