"""Freeze the weights that --freeze_parameters and --unfrozen_parameters choose by their names."""

import re
from collections.abc import Collection
from typing import Any

from torch import nn

from shardtune.errors import UserError
from shardtune.model.parts import name_parameters
from shardtune.options.model import ModelOptions
from shardtune.world import announce


def freeze_weights(model: Any, token_ids: Collection[int], options: ModelOptions) -> None:
    """Freeze what the options choose, unless that would freeze the rows of `token_ids`, which is an error."""
    if not (frozen := choose_frozen(model, options)):
        return
    tables = (model.get_input_embeddings(), model.get_output_embeddings()) if token_ids else ()
    for name, weight in name_parameters(model).items():
        if weight in frozen and any(weight is table.weight for table in tables):
            raise UserError(
                f"{name} would be frozen, but it has the rows of tokens that the model must learn. Leave it out of "
                "--freeze_parameters, or add it to --unfrozen_parameters. --lora trains those rows alone."
            )
    for weight in frozen:
        weight.requires_grad_(False)
    num_frozen = sum(weight.numel() for weight in frozen)
    num_trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    if not num_trained:
        raise UserError("Every weight is frozen. Narrow --freeze_parameters.")
    announce(f"Froze {num_frozen:,} parameters by their names. {num_trained:,} train.")


def choose_frozen(model: Any, options: ModelOptions) -> set[nn.Parameter]:
    """Return the weights that train, and that the options freeze. A tied weight answers to each of its names."""
    weights = name_parameters(model, with_aliases=True)

    def match(flag: str, pattern: str) -> set[nn.Parameter]:
        if not (found := {weight for name, weight in weights.items() if re.search(pattern, name)}):
            kinds = list(dict.fromkeys(re.sub(r"\.\d+\.", ".N.", name) for name in weights if ".lora_" not in name))
            raise UserError(f"{flag} {pattern} matches no weight. The model's are: {', '.join(kinds)}.")
        return found

    frozen = {weight for pattern in options.freeze_parameters for weight in match("--freeze_parameters", pattern)}
    kept: set[nn.Parameter] = set()
    for pattern in options.unfrozen_parameters:
        kept |= (found := match("--unfrozen_parameters", pattern))
        if not any(weight.requires_grad for weight in found) and not found & frozen:
            fix = "Under --lora, name their modules in --lora_modules_to_save." if options.lora else "Leave it out."
            raise UserError(f"--unfrozen_parameters {pattern} matches only weights that cannot train. {fix}")
    if kept:
        frozen |= set(weights.values()) - kept
    rows = {weight for name, weight in weights.items() if "token_rows." in name}  # of new tokens, under LoRA
    return {weight for weight in frozen - rows if weight.requires_grad}
