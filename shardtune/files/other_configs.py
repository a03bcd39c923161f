"""The `convert` command: read another trainer's config and the start of its data, and write our config."""

import contextlib
import dataclasses
import glob
import itertools
import json
import os
import shlex
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import yaml

from shardtune.errors import UserError, explain_os_errors, say
from shardtune.files.atomic import write_atomically
from shardtune.files.faults import collect_notes
from shardtune.files.file_names import is_data_name
from shardtune.options.config_file import Entry, name_program, read_config
from shardtune.options.conversion import Conversion, convert
from shardtune.options.files import FileOptions
from shardtune.options.other_trainers import look_up
from shardtune.options.parse import Options, option, parse_command
from shardtune.options.training import TrainingOptions
from shardtune.options.translations import is_on, name_script, name_trainer

# What marks a config as one for each of TRL's scripts. The values are its defaults.
_MARKS = {"dpo": ("loss_type", "sigmoid"), "kto": ("loss_type", "kto"), "grpo": ("num_generations", "8")}


@dataclasses.dataclass(kw_only=True)
class ConvertOptions(Options):
    """Write our config from one of axolotl, LLaMA-Factory or TRL, and list what cannot be carried over.

    Run it in the folder that you would train in: relative paths start there.
    """

    command_name: ClassVar = "convert"
    positional_name: ClassVar = "file"

    file: str = option(dataclasses.MISSING, "the other trainer's config, in YAML or JSON")
    output: str | None = option(None, "where to write ours (default: FILE's stem and .shardtune.yaml, in this folder)")
    overwrite: bool = option(False, "replace that file if it exists")
    script: Literal["auto", "sft", "dpo", "kto", "grpo"] = option(
        "auto", "which of TRL's scripts the config is for, if its options do not show it"
    )


def run_convert(scripts: Mapping[str, type[Options]], argv: Sequence[str]) -> None:
    """`scripts` holds the options of each training script."""
    options = parse_command(ConvertOptions, argv)
    source = Path(options.file).expanduser()
    output = Path(options.output or f"{source.stem}.shardtune.yaml").expanduser()
    entries = _read_entries(source, options.script)
    given = {entry.name: entry.value for entry in entries}
    trainer, script = name_trainer(given), "sft" if options.script == "sft" else name_script(given)
    if options.script.replace("kto", "dpo") not in ("auto", script):
        raise UserError(f"{source} is {trainer}'s config for {script}. Leave out --script.")
    result = _convert(entries, script, scripts[script], source)
    if shares := _share_held_out(given, result):
        entries = [dataclasses.replace(entry, value=shares.get(entry.name, entry.value)) for entry in entries]
        result = _convert(entries, script, scripts[script], source)
    if trainer == "TRL" and script == "sft" and not is_on(given.get("assistant_only_loss")):
        _label_as_trl(result)
    _keep_earlier_results(result)
    files = {}
    if result.template:
        files[output.with_suffix(".jinja")] = result.template
        result.values["sample_format"] = str(output.with_suffix(".jinja"))
    command = " ".join([name_program(script), "--config", shlex.quote(str(output)), *result.needs])
    report = _write_report(result)
    files[output] = _write_config(result, trainer, [f"From {trainer}'s {source.name}. Run: {command}", *report])
    _save(files, source, options.overwrite)
    if trainer == "TRL" and options.script == "auto" and script == "sft":
        report.append("TRL's configs do not name their script. If this one is not for sft, give --script.")
    for line in report:
        say(line)
    print(_keep_printable(f"Wrote {' and '.join(map(str, files))}. Run: {command}"))


def _convert(entries: list[Entry], script: str, cls: type[Options], source: Path) -> Conversion:
    try:
        result = convert(entries, script, cls)
    except UserError as error:
        raise UserError(f"Cannot convert {source}: {error}") from None
    _find_data(result, source.parent)
    return result


def _read_entries(source: Path, script: str) -> list[Entry]:
    """Read the config as its trainer does: the last of two lines counts, and axolotl nests TRL's options."""
    entries = {entry.name: entry for entry in read_config(str(source))}
    if "train_dataset" in entries and not any(look_up(name) for name in entries.keys() - {"beta", "loss_type"}):
        raise UserError(f"{source} is no config of axolotl, LLaMA-Factory or TRL. If it is ours, give it to --config.")
    if {"model", "train_dataset"} <= entries.keys():
        raise UserError(f"{source} has the layout of LLaMA-Factory's v1, which is not read. Give its usual layout.")
    if (nested := entries.get("trl")) and isinstance(nested.value, dict):
        for name, value in entries.pop("trl").value.items():
            if isinstance(value, list):
                value = ",".join(map(str, value))
            text = value if value is None or isinstance(value, str | dict) else json.dumps(value, default=str)
            entries[str(name)] = dataclasses.replace(nested, name=str(name), value=text)
    if (mask := entries.get("assistant_only_loss")) and not is_on(mask.value):  # the default: see _label_as_trl
        del entries[mask.name]
    implied = {}
    trainer = name_trainer({name: entry.value for name, entry in entries.items()})
    if trainer == "TRL" and script in _MARKS:
        implied = dict([_MARKS[script]])
    elif trainer == "TRL" and entries.keys() & {"desirable_weight", "undesirable_weight"}:
        implied = dict([_MARKS["kto"]])
    elif trainer == "LLaMA-Factory":
        implied = {"finetuning_type": "lora"}
        if not os.path.exists("data/dataset_info.json") and (source.parent / "data/dataset_info.json").exists():
            implied["dataset_dir"] = str(source.parent / "data")
    return [
        *entries.values(),
        *(Entry(name, text, str(source)) for name, text in implied.items() if name not in entries),
    ]


def _is_local(name: str) -> bool:
    return os.path.exists(path := os.path.expanduser(name)) or bool(glob.glob(path))


def _find_data(result: Conversion, beside: Path) -> None:
    """Take a file beside the config for one that is not in the working folder, and name any that is nowhere."""
    for key in result.values.keys() & {"train_dataset", "eval_dataset"}:
        names = []
        for name in result.values[key]:
            names.append(found := str(beside / name) if not _is_local(name) and _is_local(str(beside / name)) else name)
            if name in (own := result.values.get("dataset_options", {})):
                own[found] = own.pop(name)
            if not _is_local(found) and (is_data_name(name) or name.count("/") != 1 or name.startswith((".", "/"))):
                result.changed.append(f"{name} is neither here nor a Hub name, OWNER/NAME. Correct {key}, or fetch it.")
        result.values[key] = tuple(names)


def _read_local_rows(result: Conversion) -> Iterator[dict[str, Any]]:
    """Yield the training rows. Raises UserError if any would need a download or a password."""
    from shardtune.files.rows import read_rows  # the readers take a moment to import
    from shardtune.files.sources import find_sources

    names = result.values.get("train_dataset", ("",))
    sources = [source for name in names for source in find_sources(name)] if all(map(_is_local, names)) else []
    if not sources or any(source.protected for source in sources):
        raise UserError("The data is not here in the clear.")
    options = FileOptions(
        **{name: result.values[name] for name in result.values.keys() & {"max_samples", "text_rows", "dataset_options"}}
    )
    return (row.fields for source in sources for row in read_rows(source, options, None))


def _share_held_out(given: Mapping[str, Any], result: Conversion) -> dict[str, str]:
    """Return a number of held-out rows as their share, if the rows are here to count."""
    for name in given.keys() & {"val_set_size", "val_size", "test_split_size"}:
        with contextlib.suppress(UserError, TypeError, ValueError, ZeroDivisionError), collect_notes({}):
            if float(given[name]) >= 1:
                return {name: f"{float(given[name]) / sum(1 for _ in _read_local_rows(result)):.6g}"}
    return {}


def _label_as_trl(result: Conversion) -> None:
    """TRL trains every token of a row that has no prompt column."""
    if result.values.get("no_mask"):
        return
    try:
        with collect_notes({}):
            columns = next(_read_local_rows(result), {})
    except UserError:
        result.changed.append("Only replies are trained. If the rows are `messages`, TRL trains all: see no_mask.")
        return
    if columns.keys() >= {"chosen", "rejected"} and not columns.keys() & {"messages", "completion", "text"}:
        raise UserError("The config's rows are preference pairs, and it does not name its script. Give --script dpo.")
    if "prompt" not in columns and columns.keys() & {"messages", "conversations"}:
        result.defaults["no_mask"] = True


def _keep_earlier_results(result: Conversion) -> None:
    """The other trainer's run may be in the folder, and ours needs one of its own."""
    theirs = os.path.normpath(result.values.get("output_dir", TrainingOptions.output_dir))
    names = (f"{theirs}-{number}" if number > 1 else theirs for number in itertools.count(1))
    free = next(name for name in names if not any(Path(name).expanduser().glob("*")))
    if free != theirs:
        result.values["output_dir"] = free
        result.changed.append(f"output_dir is {free}, since {theirs} holds files already.")


def _write_report(result: Conversion) -> list[str]:
    lines = []
    if result.lost:
        lines += ["Not carried over:", *(f"  {line}" for line in result.lost)]
    if result.changed:
        lines += ["Different here:", *(f"  {line}" for line in result.changed)]
    if result.needless:
        lines.append(f"Not needed here: {', '.join(result.needless)}.")
    return [_keep_printable(line) for line in lines]


def _keep_printable(text: str) -> str:
    """Spell out whatever could end a comment's line or steer a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _write_config(result: Conversion, trainer: str, comments: list[str]) -> str:
    def dump(values: dict[str, Any]) -> str:
        return yaml.safe_dump(
            json.loads(json.dumps(values, default=str)), allow_unicode=True, sort_keys=False, width=120
        )

    wrapper = textwrap.TextWrapper(118, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False)
    lines = [_keep_printable(comments[0]), *(part for line in comments[1:] for part in wrapper.wrap(line))]
    text = "".join(f"# {line}\n" for line in lines) + f"\n{dump(result.values)}"
    if result.defaults:
        text += f"\n# What {trainer} does where its config is silent.\n{dump(result.defaults)}"
    return text


def _save(files: dict[Path, str], source: Path, overwrites: bool) -> None:
    for path in files:
        if path.exists() and path.samefile(source):
            raise UserError(f"{path} is the config to convert. Give another --output.")
        if os.path.lexists(path) and not overwrites:
            raise UserError(f"{path} exists. Give another --output, or --overwrite to replace it.")
    for path, text in files.items():
        with explain_os_errors(str(path), "write", "Give another --output."):
            write_atomically(path, text.encode(errors="backslashreplace"))
