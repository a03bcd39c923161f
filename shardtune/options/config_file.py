"""Find the scripts and presets, in a checkout or an install, and read a preset or a flat YAML file of options."""

import dataclasses
import json
import re
import shlex
from pathlib import Path
from typing import Any

import yaml

from shardtune.errors import UserError, suggest, summarise

TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
# Each script's name, by its command.
SCRIPTS = {name: name for name in ("sft", "dpo", "grpo", "distill", "draft", "decide", "infer")} | {"data": "mydataset"}
_PACKAGE = Path(__file__).resolve().parents[1]
_IS_INSTALLED = (_PACKAGE / "configs").is_dir()  # a wheel holds the checkout's folders inside the package


def find_script(name: str) -> Path:
    return _PACKAGE.parent / f"{name}.py"


def find_folder(name: str) -> Path:
    """Return configs, examples or launch."""
    return (_PACKAGE if _IS_INSTALLED else _PACKAGE.parent) / name


def list_presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(find_folder("configs").glob("*.yaml"))}


def shorten(path: Path) -> str:
    """Return the path from the working folder, if it lies within that."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def name_program(script: str) -> str:
    """Return the words that run a script from the working folder."""
    if _IS_INSTALLED:
        return f"shardtune {next(command for command, name in SCRIPTS.items() if name == script)}"
    return f"python {shlex.quote(shorten(find_script(script)))}"


def spell_convert(config: str) -> str:
    return f"{'shardtune' if _IS_INSTALLED else 'python -m shardtune'} convert {shlex.quote(config)}"


def adapt_commands(text: str) -> str:
    """Rewrite help that shows commands as they are typed in a checkout."""
    scripts = "|".join(SCRIPTS.values())
    if _IS_INSTALLED:
        text = re.sub(rf"(torchrun .*)\b({scripts})\.py", r"\1-m \2", text)
    return re.sub(rf"python ({scripts})\.py", lambda match: name_program(match[1]), text)


def spell_command(command: str, model: Path) -> str:
    """Return what a user types to run a command of infer.py on a model."""
    return f"{name_program('infer')} {command} --model_name_or_path {shlex.quote(str(model))}"


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    """An option as the user wrote it."""

    name: str
    value: Any  # text, with a list's items joined by commas; or from a file None, a mapping or a list of mappings
    path: str = ""  # of its file; empty for the command line
    line: int = 0


def read_config_or_preset(name: str) -> list[Entry]:
    presets, path = list_presets(), Path(name).expanduser()
    if path.exists() and not path.is_dir():
        return read_config(str(path))
    if name not in presets:
        hint = suggest(path.stem, presets) or f" The presets are: {', '.join(presets)}."
        raise UserError(f"Cannot read --config {name}: it is neither a file nor a preset.{hint}")
    examples = f"{shorten(find_folder('examples'))}/"  # so that a preset's data is found from any folder
    return [
        dataclasses.replace(entry, value=entry.value.replace("examples/", examples, 1))
        if str(entry.value).startswith("examples/")
        else entry
        for entry in read_config(str(presets[name]))
    ]


def read_config(path: str) -> list[Entry]:
    """Return scalars as text, like the command line's: YAML would read 1e-5 as a string and `on` as a boolean."""
    try:
        content = Path(path).read_bytes()
        if path.endswith(".json"):  # which is YAML, but for tabs
            content = content.replace(b"\t", b" ")
        loader = yaml.SafeLoader(content)
        root = loader.get_single_node()
        own = {id(key) for key, _ in root.value} if isinstance(root, yaml.MappingNode) else set()
        typed = root and loader.construct_document(root)  # which also puts the lines of `<<: *other` into `root`
    except OSError as error:
        raise UserError(f"Cannot read the config {path}: {error.strerror}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        reason = f"line {mark.line + 1}: {getattr(error, 'problem', '')}" if mark else summarise(error)
        raise UserError(f"The config {path} is not valid YAML ({reason}).") from None
    if root is None:
        return []
    if not isinstance(root, yaml.MappingNode) or not isinstance(typed, dict):
        raise UserError(f"The config {path} must hold lines of the form `name: value`.")
    last = {key.value: key for key, _ in root.value}
    entries = []
    for key, node in root.value:
        if id(key) not in own and last[key.value] is not key:
            continue
        value = typed.get(key.value)
        if isinstance(node, yaml.ScalarNode):
            value = None if node.tag.endswith(":null") else node.value
        elif isinstance(value, list) and not any(isinstance(item, dict | list) for item in value):
            value = ",".join(str(item) for item in value)
        elif isinstance(node, yaml.MappingNode) and isinstance(value, dict):
            value = _read_mapping(node, value)
        entries.append(Entry(str(key.value).replace("-", "_"), value, path, key.start_mark.line + 1))
    return entries


def _read_mapping(node: yaml.MappingNode, values: dict[Any, Any]) -> dict[Any, Any]:
    for key, child in node.value:
        if isinstance(child, yaml.MappingNode) and isinstance(values.get(key.value), dict):
            _read_mapping(child, values[key.value])
        elif isinstance(values.get(key.value), str) and isinstance(child, yaml.ScalarNode) and not child.style:
            values[key.value] = parse_scalar(child.value)  # unquoted, so 1e-2 is a number
    return values


def parse_scalar(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text
