"""Activation checkpointing that a failed pass leaves nothing of."""

import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint


def recompute(function: Callable[..., Any], *args: Any, preserve_rng_state: bool = True) -> Any:
    """Call `function`, keep only its inputs, and call it again in the backward pass."""
    try:
        return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state)
    except BaseException as error:
        if torch.__version__ < "2.13":  # whose hooks would take every later pass's tensors, until its frame is freed
            traceback.clear_frames(error.__traceback__)
        raise
