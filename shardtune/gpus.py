"""Refuse a machine whose GPUs torch cannot use, since it would run on the CPU instead, hundreds of times slower."""

import os
import warnings
from pathlib import Path

import torch

from shardtune.errors import UserError, explain_errors

_OR_CPU = "To use the CPU instead, set CUDA_VISIBLE_DEVICES to nothing."
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"  # on the PCI bus


def has_gpu(root: Path = Path("/")) -> bool:
    """Return whether torch has a GPU. Raise if it has none although the machine, whose files are under `root`, does."""
    with warnings.catch_warnings(record=True) as complaints:  # torch only warns of an old driver, and only once
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return True
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    if not (complaints or torch.cuda.device_count() or _shows_card(root)):
        return False
    if complaints:
        cause = str(complaints[0].message)
    elif not torch.backends.cuda.is_built():
        raise UserError(
            f"This machine has a GPU, but torch {torch.__version__} is built for the CPU alone. "
            f"Install a CUDA build of torch. {_OR_CPU}"
        )
    else:
        try:
            torch.cuda.init()
            return True
        except RuntimeError as error:
            cause = str(error)
    raise UserError(
        f"This machine has a GPU that torch {torch.__version__} cannot use ({cause.splitlines()[0]}). Check that "
        "nvidia-smi shows it to this job or container, and that CUDA_VISIBLE_DEVICES names it. If the driver is too "
        f"old, upgrade it, or install a torch built for the CUDA version that nvidia-smi shows. {_OR_CPU}"
    )


def _shows_card(root: Path) -> bool:
    """Look for the driver's files, also under WSL, and for a card that has no driver."""
    if any(root.glob("dev/nvidia[0-9]*")) or any(root.glob("usr/lib/wsl/lib/libcuda.so*")):
        return True
    return any(
        vendor.read_text().strip() == _NVIDIA and vendor.with_name("class").read_text().startswith(_DISPLAY_CLASS)
        for vendor in root.glob("sys/bus/pci/devices/*/vendor")
    )


def require_kernels(device: torch.device) -> None:
    """Run one, since torch calls a card available even if it was built without code for that architecture."""
    fix = f"If it has no kernel image, install a torch built for this card. Otherwise see nvidia-smi. {_OR_CPU}"
    with explain_errors(f"torch {torch.__version__} cannot run on this machine's GPU", fix, (RuntimeError,)):
        torch.ones(1, device=device).item()
