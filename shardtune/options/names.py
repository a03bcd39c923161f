"""Tell a mistyped local path from a Hub name, which has the same form."""

import difflib
import os
from pathlib import Path


def is_local(path: str) -> bool:
    """Return whether a path that does not exist was meant as one, and not as a Hub name."""
    owner, slash, _ = path.partition("/")
    if not has_hub_form(path):
        return True
    return bool(slash and (owner == "outputs" or os.path.exists(owner) or _correct(path, 0.85)))


def has_hub_form(path: str) -> bool:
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
