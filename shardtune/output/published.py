"""Published folders: checkpoints and exports, which appear whole or not at all.

Each holds a manifest of the files that it was published with, and only those are ever removed.
"""

import contextlib
import itertools
import json
import zlib
from pathlib import Path
from typing import Any

from shardtune.files.atomic import finish_folder, name_partial, open_atomically, sync_folder

MANIFEST = ".shardtune"


def publish(target: Path) -> None:
    """Put the folder from `begin_folder` in place. Files that a user added to an older `target` are kept."""
    partial = name_partial(target)
    sizes = {str(path.relative_to(partial)): path.stat().st_size for path in partial.rglob("*") if path.is_file()}
    small = [name for name in sizes if name.startswith("state/") and not name.endswith(".distcp")]  # those have CRCs
    checksums = {name: compute_checksum(partial / name) for name in small}
    listing = {"format_version": 2, "name": target.name, "files": sizes, "checksums": checksums}
    (partial / MANIFEST).write_text(json.dumps(listing, indent=1, sort_keys=True))
    sync_folder(partial)  # the slow part, done while an older `target` still has its name
    was_ours = is_ours(target)
    older = set_aside(target, "replaced") if target.exists() else None
    finish_folder(target)
    if older is not None and was_ours:
        remove_folder(older)
        with contextlib.suppress(OSError):  # it is gone, or keeps a file whose name is now taken
            for path in older.iterdir():
                if not (target / path.name).exists():
                    path.rename(target / path.name)
            (older / MANIFEST).unlink()
            older.rmdir()


def add_file(path: Path, content: bytes) -> None:
    """Add a file to a published folder, to be replaced and removed with the others."""
    listing = read_json_or_empty(path.parent / MANIFEST)
    listing["files"][path.name] = len(content)
    with open_atomically(path.parent / MANIFEST) as file:
        file.write(json.dumps(listing, indent=1, sort_keys=True).encode())
    with open_atomically(path) as file:
        file.write(content)


def list_files(folder: Path) -> dict[str, int]:
    """Return the size of each file that the folder was published with."""
    return read_json_or_empty(folder / MANIFEST).get("files", {})


def compute_checksum(path: Path) -> int:
    return zlib.crc32(path.read_bytes())


def set_aside(folder: Path, reason: str) -> Path:
    """Rename the folder to NAME.REASON, numbered if that is taken, and return the new path."""
    names = (folder.with_name(f"{folder.name}.{reason}{number or ''}") for number in itertools.count())
    return folder.rename(next(name for name in names if not name.exists()))


def is_ours(folder: Path) -> bool:
    """Return whether `publish` wrote the folder. A link, or a copy under another name, is the user's."""
    return not folder.is_symlink() and read_json_or_empty(folder / MANIFEST).get("name") == folder.name


def remove_folder(folder: Path) -> None:
    """Remove the files that the folder was published with, and the folder if nobody has added others."""
    for name in list_files(folder):
        if not Path(name).is_absolute() and ".." not in Path(name).parts:
            (folder / name).unlink(missing_ok=True)
    for path in sorted(folder.rglob("*/"), reverse=True):
        with contextlib.suppress(OSError):
            path.rmdir()
    if [path.name for path in folder.iterdir()] == [MANIFEST]:
        (folder / MANIFEST).unlink()
        folder.rmdir()


def read_json_or_empty(path: Path) -> dict[str, Any]:
    """A file that is missing, damaged or someone else's counts as an empty object."""
    try:
        return dict(json.loads(path.read_text()))
    except (OSError, ValueError, TypeError):
        return {}
