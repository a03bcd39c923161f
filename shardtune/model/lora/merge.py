"""Merge an adapter into its base, so that the plain model computes what the adapted one did."""

import collections
import re
import warnings
from typing import Any

import torch
import torch.distributed as dist
from peft.tuners import lora as peft_lora
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import ModulesToSaveWrapper
from torch import Tensor, nn

from shardtune.errors import UserError, explain_errors
from shardtune.model.lora.tables import unwrap_token_rows
from shardtune.model.parts import declare_tying, name_parameters, says_tied
from shardtune.model.rounding import round_stochastically
from shardtune.model.sharding import local_part, take_local_rows
from shardtune.model.vocabulary import TokenRows
from shardtune.world import World


def require_mergeable(model: nn.Module, fix: str) -> None:
    for name, layer in model.named_modules():
        if isinstance(layer, peft_lora.Linear) and layer.lora_bias["default"] and layer.base_layer.bias is None:
            raise UserError(f"lora_bias cannot be merged, since {name} has no bias. {fix}")


@torch.no_grad()
def merge_adapter(adapted: Any) -> Any:
    """Return the plain model of peft's `adapted`, which is used up. Tied tables stay tied if they end up equal."""
    model, fix = adapted.get_base_model(), "Use the adapter unmerged."
    require_mergeable(model, fix)
    may_tie = says_tied(model)
    with explain_errors("peft cannot merge this adapter", fix):
        merge_token_rows(model)  # first, since peft would lose a LoRA that lies around them
        _copy_shared_weights(model)
        declare_tying(model.config, False)  # as they now are, and peft then has nothing to warn of
        _merge_layers(model)
        with warnings.catch_warnings(action="ignore"):  # of layers that are merged already
            model = adapted.merge_and_unload()
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if may_tie and torch.equal(embedding.weight, head.weight):
        head.weight = embedding.weight
        declare_tying(model.config, True)
    return model


def _merge_layers(model: nn.Module) -> None:
    """Add each layer's change in fp32. peft would add it in the base's type, which rounds most of it away."""
    for name, layer in model.named_modules():
        if isinstance(layer, BaseTunerLayer):
            base = layer.get_base_layer()
            dtypes = {leaf: weight.dtype for leaf, weight in base.named_parameters(recurse=False)}
            for weight in base.parameters(recurse=False):
                weight.data = weight.data.float()
            layer.merge()
            for leaf, weight in base.named_parameters(recurse=False):
                weight.data = round_stochastically(weight.data, dtypes[leaf], f"{name}.{leaf}")


@torch.no_grad()
def merge_token_rows(model: nn.Module) -> None:
    """Write peft's trainable tokens into their tables. They replace rows, so nothing is rounded but themselves."""
    if layers := unwrap_token_rows(model):
        _copy_shared_weights(model)
    for rows in layers:
        rows.merge()


def _copy_shared_weights(model: nn.Module) -> None:
    """peft merges in place, so a change to a tied head would also reach the embedding."""
    seen = set()
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight in seen:
                setattr(module, name, nn.Parameter(weight.clone(), requires_grad=False))
            seen.add(weight)


def switch_adapter(model: nn.Module, on: bool) -> None:
    """Switch every part of an adapter on or off. peft's own switch also freezes weights, which FSDP must not see."""
    for module in model.modules():
        if isinstance(module, BaseTunerLayer | ModulesToSaveWrapper):
            module._disable_adapters = not on
        elif isinstance(module, TokenRows):
            module.is_enabled = on


@torch.no_grad()
def replace_by_merged(model: nn.Module, merged: dict[str, Tensor], world: World) -> bool:
    """Turn a sharded model with an adapter into the merged one, whose weights rank 0 has. Every rank must call this.

    Return False, and change nothing, if it cannot hold them: its base is in 4 bits, or merging has untied its tables.
    """
    names = collections.defaultdict[Tensor, list[str]](list)
    for name, weight in name_parameters(model, with_aliases=True).items():
        if not re.search(r"lora_|modules_to_save\.|token_rows\.", name):
            names[weight].append(re.sub(r"\.(base_layer|original_module)", "", name))
    fits = all(
        name in merged
        and merged[name].shape == weight.shape
        and merged[name].data_ptr() == merged[aliases[0]].data_ptr()
        for weight, aliases in names.items()
        for name in aliases
    )
    if not world.broadcast(fits):
        return False
    for weight, aliases in names.items():
        whole = torch.empty(weight.shape, dtype=weight.dtype, device=world.device)
        if world.is_main:
            whole.copy_(merged[aliases[0]])
        dist.broadcast(whole, 0)
        local_part(weight).copy_(take_local_rows(whole, weight))
    switch_adapter(model, on=False)
    return True
