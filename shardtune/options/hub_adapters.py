"""Turn an adapter's Hub name into its folder in the Hub's cache, and that folder back into NAME@COMMIT.

Options hold the folder, so the rest of the package knows only folders. What is recorded or shown holds the name.
"""

import contextlib
import os
import re
from pathlib import Path
from typing import Any

from shardtune.errors import explain_errors
from shardtune.options.names import is_local

_CONFIG = "adapter_config.json"
_NAME = re.compile(r"(?!.*(?:--|\.\.))(\b[\w.-]+\b/\b[\w.-]{1,96}\b)(?:@(.+))?")  # as the Hub allows them
_SNAPSHOT = re.compile(r".*/models--([\w.-]+?)--([\w.-]+)/snapshots/([0-9a-f]{40})")
# A repository may also hold a trainer's checkpoints, or a merged model.
_WANTED = ["adapter_model.*", "key.age", "README.md", "*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py"]
_UNWANTED = ["*checkpoint*/*"]


def is_hub_adapter(name: str, revision: str | None = None) -> bool:
    """Look in the cache, and then ask the Hub, once."""
    if os.path.exists(name) or not _NAME.fullmatch(name):
        return False
    import huggingface_hub  # which a folder does not need

    with contextlib.suppress(Exception):  # loading it as a model will meet the same, and explain it
        if _is_cached(name, _CONFIG, revision):
            return True
        return not is_local(name) and huggingface_hub.file_exists(name, _CONFIG, revision=revision)
    return False


def _is_cached(name: str, file: str, revision: str | None) -> bool:
    from huggingface_hub import try_to_load_from_cache

    with contextlib.suppress(ValueError, OSError):  # no repository can have such a name, or the cache is unreadable
        return isinstance(try_to_load_from_cache(name, file, revision=revision), str)
    return False


def fetch_adapter(name: str, revision: str | None = None, may_be_model: bool = True) -> str:
    """Return the folder of the Hub's adapter NAME or NAME@REVISION. Any other name is returned as it is.

    The Hub is not asked about a name that `may_be_model`, if the cache holds a model by that name.
    """
    if os.path.exists(name) or not (match := _NAME.fullmatch(name)):
        return name
    repository, pinned = match.groups()
    revision = pinned or revision
    if not _is_cached(repository, _CONFIG, revision):
        if is_local(repository) or (may_be_model and _is_cached(repository, "config.json", revision)):
            return name
        if not pinned and not is_hub_adapter(repository, revision):
            return name
    from huggingface_hub import snapshot_download

    fix = "Check the name, the connection and `hf auth whoami`."
    with explain_errors(f"Cannot fetch the adapter {name} from the Hub", fix):
        folder = snapshot_download(repository, revision=revision, allow_patterns=_WANTED, ignore_patterns=_UNWANTED)
    return folder if Path(folder, _CONFIG).exists() else name  # a whole model may have taken its place


def name_adapter(value: Any) -> Any:
    """Return NAME@COMMIT for a folder from `fetch_adapter`, and any other value as it is."""
    if isinstance(value, str) and (match := _SNAPSHOT.fullmatch(value)) and Path(value, _CONFIG).exists():
        return "{}/{}@{}".format(*match.groups())
    return value


def is_other_commit(now: Any, saved: Any) -> bool:
    """Return whether two recorded names are two commits of one adapter."""
    first, second = (_NAME.fullmatch(str(name)) for name in (now, saved))
    return bool(first and second and first[1] == second[1] and first[2] and second[2] and now != saved)
