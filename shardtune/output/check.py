"""Read an export back before it is published: every tensor must be there, and finite."""

import shutil
from collections.abc import Callable
from pathlib import Path

import safetensors
from torch import Tensor

from shardtune.errors import UserError
from shardtune.files.atomic import begin_folder
from shardtune.output.disk import FREE_AND_RESUME, require_space
from shardtune.output.published import publish

Contents = dict[Path, dict[str, Tensor]]  # the tensors that each folder of an export should hold


def publish_checked(
    target: Path,
    write: Callable[[Path], Contents],
    num_bytes: int,
    fix: str = FREE_AND_RESUME,
    owner: str | None = None,
) -> None:
    """Have `write` fill a folder, which becomes `target` only if it passes the check. `fix` is for too small a disk."""
    require_space(target.parent, num_bytes, f"{target.name}/", fix)
    partial = begin_folder(target)
    try:
        for folder, expected in write(partial).items():
            if fault := find_fault(folder, expected):
                raise UserError(f"{target} was not saved: {fault}")
    except BaseException:
        shutil.rmtree(partial, ignore_errors=True)
        raise
    publish(target, owner)


def find_fault(folder: Path, expected: dict[str, Tensor]) -> str | None:
    """Return what is wrong with the folder's safetensors files, and the fix. It holds one tensor at a time."""
    missing = dict(expected)
    for file in sorted(folder.glob("*.safetensors")):
        with safetensors.safe_open(file, "pt") as tensors:
            for name in tensors.keys():  # noqa: SIM118
                if name in missing and missing.pop(name).is_meta:
                    continue  # copied from the source, where it may be a mask of infinities
                tensor = tensors.get_tensor(name)
                # A lone number may be a bound, which some models leave infinite.
                if not (tensor.isfinite().all() if tensor.ndim else ~tensor.isnan()):
                    return (
                        f"{name} has values that are not finite. If fp16 overflowed, use --save_dtype bf16. "
                        "Otherwise the weights are damaged or have diverged: go back to an earlier checkpoint."
                    )
    if missing:
        return (
            f"its files lack {sum(tensor.numel() for tensor in missing.values()):,} values, in tensors such as "
            f"{min(missing)}. Check the disk, then try again."
        )
    return None
