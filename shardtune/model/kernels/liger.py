"""Record what Liger's patches change in a model, so that the self-check can take them off: Liger has no way back."""

import contextlib
import dataclasses
import logging
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from shardtune.errors import UserError, summarise
from shardtune.world import World, announce

_ABSENT = object()
_patched_files: list["Patch"] = []  # Liger's RoPE is a global of the modelling file, and so outlives the model


@dataclasses.dataclass
class Patch:
    """Replacements that can be put on and taken off."""

    changes: list[tuple[dict[str, Any], str, Any, Any]]  # namespace, name, plain value, replacement

    def switch(self, on: bool) -> None:
        for namespace, name, plain, patched in self.changes:
            value = patched if on else plain
            if value is _ABSENT:
                namespace.pop(name, None)
            else:
                namespace[name] = value


@dataclasses.dataclass
class Liger(Patch):
    """Liger's changes to one model, as `record_liger` found them."""

    is_usable: bool = False  # its loss kernel needs no patch, so it may be usable without `changes`


@contextlib.contextmanager
def record_liger(model: nn.Module, is_required: bool, world: World) -> Iterator[Liger]:
    """Record the patches that the block makes. If it raises on any rank, all undo them. Every rank must enter."""
    logging.getLogger("liger_kernel").setLevel(logging.ERROR)
    names = {type(module).__module__ for module in model.modules()} - {nn.Linear.__module__}
    files = [vars(sys.modules[name]) for name in names]
    before = [(namespace, dict(namespace)) for namespace in (*map(vars, model.modules()), *files)]
    liger, failure = Liger([]), None
    try:
        yield liger
    except Exception as error:
        failure = summarise(error)
    changes = [
        (namespace, name, old.get(name, _ABSENT), value)
        for namespace, old in before
        for name, value in namespace.items()
        if old.get(name, _ABSENT) is not value
    ]
    Patch(changes).switch(False)
    if failure := world.find_failure(failure):
        if is_required:
            raise UserError(f"--liger on failed ({failure}). Install liger-kernel and triton, or use --liger auto.")
        return announce(f"Liger is off: {failure}. It needs the packages liger-kernel and triton.")
    # The classes that it swaps in the modelling file would only reach models built later, such as the export's.
    liger.changes, liger.is_usable = [change for change in changes if not isinstance(change[3], type)], True
    liger.switch(True)
    _patched_files.append(Patch([change for change in liger.changes if any(change[0] is file for file in files)]))
    if not liger.changes:
        announce("Liger has no layer kernels for this architecture; only its loss is used.")


def restore_modelling_files() -> None:
    """Take Liger out of transformers' modules, so that the next model in this process starts plain."""
    while _patched_files:
        _patched_files.pop().switch(False)
