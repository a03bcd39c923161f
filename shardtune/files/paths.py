"""Tell a mistyped local path from a Hub name, which has the same form, and find a model's file by either."""

import difflib
import os
import shlex
from pathlib import Path

from shardtune.errors import UserError


def is_local(path: str) -> bool:
    """Return whether a path that does not exist was meant as one, and not as a Hub name."""
    owner, slash, _ = path.partition("/")
    if not _has_hub_form(path):
        return True
    return bool(slash and (owner == "outputs" or os.path.exists(owner) or _correct(path, 0.85)))


def _has_hub_form(path: str) -> bool:
    return not path.startswith((".", "/", "~")) and not path.endswith("/") and path.count("/") < 2


def suggest_path(path: str) -> str:
    """Return ' Did you mean PATH?' if one exists whose every part is near, or nothing."""
    return f" Did you mean {meant}?" if (meant := _correct(path, 0.6)) and meant != Path(path) else ""


def _correct(path: str, likeness: float) -> Path | None:
    meant = Path()
    try:
        for part in Path(path).parts:
            names = [part] if (meant / part).exists() else os.listdir(meant)
            meant /= difflib.get_close_matches(part, names, 1, likeness)[0]
    except (OSError, IndexError):
        return None
    return meant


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
    if _has_hub_form(path) and not is_of_a_run:
        hint += f" If it is on the Hub, first run: hf download {shlex.quote(path)}"
    raise UserError(f"The {kind} path {path} is not a folder: it does not exist.{hint}")


def find_file(path: str, name: str, revision: str | None = None, may_download: bool = True) -> Path | None:
    from transformers.utils import cached_file  # takes seconds, which `--help` and `encrypt` need not wait

    refuse_mistyped(path)
    lenient = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    found = cached_file(path, name, revision=revision, local_files_only=not may_download, **lenient)
    return Path(found) if found else None
