"""The local files that a run reads, which it never removes, and of which it copies only a model's into an export.

Both functions take options by name, and give each file's real path with the option that leads to it.
"""

import glob
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from shardtune.options.model import MODEL_PATHS
from shardtune.run.published import read_json_or_empty

_PATH_ENDINGS = ("_dataset", "_file", "_path", "sample_format")  # of options' names, also those that a script adds


def find_data_files(values: Mapping[str, Any]) -> dict[Path, str]:
    """Return all that is read besides models: data, dumps, a password, a config file, a template."""
    files: dict[Path, str] = {}
    for name, value in values.items():
        if name.endswith(_PATH_ENDINGS) and name not in (*MODEL_PATHS, "save_path"):
            for item in value if isinstance(value, tuple | list) else [value]:
                if isinstance(item, str) and item:
                    files |= dict.fromkeys(_expand(os.path.expanduser(item)), f"--{name} {item}")
    return files


def find_model_files(values: Mapping[str, Any]) -> dict[Path, str]:
    """Return the files of each model, tokenizer, adapter and named checkpoint, and those of each adapter's base."""
    files: dict[Path, str] = {}
    for name in (*MODEL_PATHS, "resume"):
        if isinstance(value := values.get(name), str):
            folder = Path(value).expanduser()
            files |= dict.fromkeys(_list_folder(folder), f"--{name} {value}")
            base = read_json_or_empty(folder / "adapter_config.json").get("base_model_name_or_path")
            if isinstance(base, str) and base:
                files = dict.fromkeys(_list_folder(Path(base)), f"{base}, the base of --{name} {value}") | files
    return files


def _list_folder(folder: Path) -> Iterator[Path]:
    return (Path(os.path.realpath(path)) for path in folder.glob("*"))


def _expand(item: str) -> Iterator[Path]:
    """Yield the files that a file, a folder or a glob stands for."""
    pending, seen = [item] if os.path.exists(item) else glob.glob(item, recursive=True), set()
    while pending:
        if (path := os.path.realpath(pending.pop())) not in seen:  # links may form a loop
            seen.add(path)
            if os.path.isdir(path):
                pending += glob.glob(os.path.join(glob.escape(path), "*"))
            else:
                yield Path(path)
