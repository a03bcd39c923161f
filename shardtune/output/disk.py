"""What to say when a disk has too little room, before a write and after one that failed."""

import contextlib
import errno
import shutil
from collections.abc import Iterator
from pathlib import Path

from torch.distributed.checkpoint import CheckpointException

from shardtune.errors import UserError, summarise

FREE_AND_RESUME = "Earlier checkpoints are whole. Free some space, then use --resume."


def find_existing(path: Path) -> Path:
    """Return the path, or the nearest folder above it that exists."""
    return next(filter(Path.exists, (path, *path.parents)))


def require_space(folder: Path, num_bytes: int, purpose: str, fix: str = FREE_AND_RESUME) -> None:
    free_bytes = shutil.disk_usage(find_existing(folder)).free
    if free_bytes < num_bytes:
        free, needed = (f"{size / 2**20:,.1f} MiB" for size in (free_bytes, num_bytes))
        raise UserError(f"The disk of {folder} has {free} free, and {purpose} needs {needed}. {fix}")


@contextlib.contextmanager
def explain_write_failure(path: Path) -> Iterator[None]:
    """Turn a failed write into a UserError. torch, safetensors and tokenizers each raise another exception for it."""
    try:
        yield
    except UserError:
        raise
    except (Exception, CheckpointException) as error:
        cause = find_cause(error)
        is_full = getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        is_full |= any(sign in str(cause) for sign in ("No space left", "unexpected pos", "file write failed"))
        raise UserError(
            f"Cannot write {path}: {'the disk is full' if is_full else summarise(cause)}. "
            "Earlier checkpoints are whole. Check the disk and its free space, then use --resume."
        ) from None


def find_cause(error: BaseException) -> BaseException:
    """torch.distributed.checkpoint wraps the ranks' exceptions in one of its own."""
    return next(iter(error.failures.values()))[0] if isinstance(error, CheckpointException) else error
