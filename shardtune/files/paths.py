"""Refuse a mistyped local path, and find a model's file by its folder or its Hub name."""

import os
import shlex
from pathlib import Path

from shardtune.errors import UserError
from shardtune.options.names import has_hub_form, is_local, suggest_path


def refuse_mistyped(path: str, kind: str = "model") -> None:
    """Refuse a local path that is no folder, which the libraries would look for on the Hub."""
    if os.path.isdir(path) or not (os.path.exists(path) or is_local(path)):
        return
    from huggingface_hub import constants  # which reading data does not need

    if os.path.isdir(os.path.join(constants.HF_HUB_CACHE, "--".join(["models", *path.split("/")]))):
        return
    if os.path.exists(path):
        raise UserError(f"The {kind} path {path} is not a folder. Name the one that holds that file.")
    hint = suggest_path(path) or " Check the path."
    is_of_a_run = path.startswith("outputs/") or (Path(path).parent / "run_config.json").exists()
    if has_hub_form(path) and not is_of_a_run:
        hint += f" If it is on the Hub, first run: hf download {shlex.quote(path)}"
    raise UserError(f"The {kind} path {path} is not a folder: it does not exist.{hint}")


def find_file(path: str, name: str, revision: str | None = None, may_download: bool = True) -> Path | None:
    from transformers.utils import cached_file  # takes seconds, which `--help` and `encrypt` need not wait

    refuse_mistyped(path)
    lenient = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    found = cached_file(path, name, revision=revision, local_files_only=not may_download, **lenient)
    return Path(found) if found else None
