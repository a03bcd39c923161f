"""Merge an adapter into its base, so that the plain model computes what the adapted one did."""

import warnings
from typing import Any

import torch
from peft.tuners import lora as peft_lora
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from shardtune.errors import UserError, explain_errors
from shardtune.lora.tables import unwrap_token_rows
from shardtune.models.parts import declare_tying, says_tied
from shardtune.models.rounding import round_stochastically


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
