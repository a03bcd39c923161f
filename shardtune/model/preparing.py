"""Make a loaded model ready to train: its constants in the compute type, and its unused towers frozen."""

from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import nn

from shardtune.errors import UserError
from shardtune.model.load import accept_images, check_loaded
from shardtune.model.parts import freeze_other_modalities, is_tied, says_tied
from shardtune.options.model import ModelOptions
from shardtune.world import announce


def prepare_to_train(
    model: Any,
    report: dict[str, Any],
    options: ModelOptions,
    device: torch.device,
    needs_head: bool = True,
    is_whole: bool = True,
) -> Any:
    """Check what `from_pretrained` returned, and return the model with its constants in the compute type.

    Its vision and audio towers are frozen. Unless it `is_whole`, the checkpoint is expected to hold more than it does.
    """
    unused = check_loaded(model, report, options.model_name_or_path, needs_head, options.load_in_4bit)
    if unused and is_whole:
        announce(f"The model has no place for {len(unused)} of the checkpoint's weights, such as {unused[0]}.")
    if options.attn_impl == "sdpa" and model.config.get_text_config()._attn_implementation != "sdpa":
        raise UserError(f"A {model.config.model_type} model does not support SDPA. Use --attn_impl auto.")
    _rebuild_buffers(model, options.compute_dtype(device))
    if says_tied(model) and not is_tied(model):
        announce("The model's config says that its head is tied, but its files hold one of their own, which is kept.")
    others = freeze_other_modalities(model)
    if options.has_images:
        accept_images(model)
    elif others:
        announce(f"Training the text model only; {sum(p.numel() for p in others):,} other parameters stay as they are.")
    return model


def _rebuild_buffers(model: Any, dtype: torch.dtype) -> None:
    """Make constants such as an embedding's scale what they would be had the model been loaded in `dtype`."""
    for owner, module in _list_with_owners(model, model):
        stale = [name for name, buffer in module._buffers.items() if buffer is not None and buffer.is_floating_point()]
        stale = [name for name in stale if module._buffers[name].dtype not in (dtype, torch.float32)]
        for name in stale:
            module._buffers[name] = module._buffers[name].to(dtype)
        if module._non_persistent_buffers_set.intersection(stale) and not list(module.children()):
            parameters, buffers = module._parameters, dict(module._buffers)
            module._parameters = {
                name: p if p is None else nn.Parameter(p.to("meta")) for name, p in parameters.items()
            }
            stored = buffers.keys() - module._non_persistent_buffers_set
            module._buffers.update({name: buffers[name].to("meta") for name in stored if buffers[name] is not None})
            owner._init_weights(module)  # with all that was loaded out of its reach
            module._parameters = parameters
            module._buffers.update({name: buffers[name] for name in stored})


def _list_with_owners(module: nn.Module, owner: Any) -> Iterator[tuple[Any, Any]]:
    owner = module if isinstance(module, transformers.PreTrainedModel) else owner
    yield owner, module
    for child in module.children():
        yield from _list_with_owners(child, owner)
