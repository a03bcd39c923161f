"""Write a file or a folder under a hidden name and then rename it, so that it appears whole or not at all."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO


@contextlib.contextmanager
def open_atomically(path: Path, mode: int = 0o666, sync: bool = True) -> Iterator[IO[bytes]]:
    """Yield a new file that replaces `path` if the block succeeds. Several processes may write one path at once."""
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        if sync:
            _sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` without waiting for the disk, which a file that is written at every step cannot afford."""
    with open_atomically(path, sync=False) as file:
        file.write(content)


def name_partial(target: Path) -> Path:
    """Return where the folder `target` is built. The name is fixed, so that every rank can write into it."""
    return target.with_name(f".{target.name}.partial")


def begin_folder(target: Path) -> Path:
    """Return an empty folder beside `target`, for `finish_folder` to put in its place."""
    partial = name_partial(target)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    return partial


def sync_folder(folder: Path) -> None:
    for path in [*folder.rglob("*"), folder]:
        _sync(path)


def finish_folder(target: Path) -> None:
    """Flush what `begin_folder` began to the disk, and rename it to `target`, which must be absent or empty."""
    partial = name_partial(target)
    _follow_umask(partial)
    sync_folder(partial)
    partial.rename(target)
    _sync(target.parent)


def _follow_umask(folder: Path) -> None:
    """Give each file the mode of a new one, which the folder's own shows. safetensors makes its files private."""
    mode = folder.stat().st_mode & 0o666
    for path in filter(Path.is_file, folder.rglob("*")):
        with contextlib.suppress(OSError):  # some file systems have no modes
            path.chmod(mode)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
