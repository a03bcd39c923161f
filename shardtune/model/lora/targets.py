"""Choose what trains, in any family: the layers that LoRA adapts, and the weights that are not frozen by name."""

import contextlib
import os
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn
from transformers.pytorch_utils import Conv1D

from shardtune.errors import UserError, suggest
from shardtune.model.parts import (
    count_trained,
    find_text_model,
    find_vision_weights,
    has_experts,
    name_parameters,
    sees_images,
)
from shardtune.options.model import ModelOptions
from shardtune.world import announce

_OPEN_ENDS = re.compile(r"^\^?\.[*+]\??\$?|(?<!\\)\.[*+]\??\$?$")
_HARMLESS_WARNINGS = (
    "fan_in_fan_out is set|Unsupported layer type|.*has been changed to|The PEFT config's `base_model_name"
    "|Model has `tie_word_embeddings=True`"  # merging unties them
)


class Targets(NamedTuple):
    """For LoraConfig."""

    layers: list[str]
    experts: list[str] | None  # fused weights
    whole_modules: list[str] | None
    expert_rank: int


def find_lora_targets(model: Any, options: ModelOptions) -> Targets:
    """Return what the options adapt, and refuse a name that matches nothing."""
    layers, experts = find_layers_and_experts(model, options.lora_target_modules, options.lora_target_parameters)
    # Unless it is given, the dense layers' rank is shared among the routed experts that a token uses.
    num_chosen = count_chosen_experts(model.config.get_text_config()) if has_experts(model) else 1
    expert_rank = options.lora_expert_r or max(1, options.lora_r // num_chosen)
    return Targets(layers, experts, _find_whole_modules(model, options.lora_modules_to_save), expert_rank)


def find_layers_and_experts(
    model: Any, module_names: Sequence[str] = (), parameter_names: Sequence[str] = ()
) -> tuple[list[str], list[str] | None]:
    """Return LoraConfig's `target_modules` and `target_parameters`, and refuse a name that matches nothing.

    Without names, these are every linear layer of the text model but the head, and its fused experts. A module's name
    also covers the fused experts that hold such a projection, unless `parameter_names` choose among those.
    With images, a name that the text model lacks reaches the linear layers that are, or lie in, a tower's module.
    """
    text_modules = set(find_text_model(model).modules()) - {model.get_output_embeddings()}
    modules = {name: module for name, module in model.named_modules() if module in text_modules}
    # A subclass with its own forward, such as a router that returns several values, is no linear layer to LoRA.
    linear = [name for name, module in modules.items() if _is_linear(module)]
    fused = [
        f"{name}.{leaf}"
        for name, module in modules.items()
        for leaf, parameter in module.named_parameters(recurse=False)
        if parameter.ndim == 3 and "expert" in name.lower()
    ]
    in_towers, text_names = match_in_towers(module_names, model)
    in_towers = [name for name, module in model.named_modules() if _is_linear(module) and _lies_in(name, in_towers)]
    if module_names and list(text_names) != ["all-linear"]:
        aliases = [alias for name in fused for alias in _list_aliases(name)]
        named = set(_match(text_names, [*linear, *fused, *aliases], "--lora_target_modules", "linear layers"))
        targets = [name for name in linear if name in named]
    elif module_names:
        named, targets = {*fused}, linear
    else:
        targets = [name for name in linear if not _is_read_directly(model, name)]
    if list(parameter_names) == ["none"]:
        fused = []
    elif parameter_names:
        fused = _match(parameter_names, fused, "--lora_target_parameters", "fused expert weights")
    elif module_names:
        fused = [name for name in fused if name in named or named.issuperset(_list_aliases(name))]
    covered = [*targets, *fused, *(alias for name in fused for alias in _list_aliases(name))]
    uncovered = [suffix for suffix in text_names if not any(_ends_with(name, suffix) for name in covered)]
    if uncovered and uncovered != ["all-linear"] and not parameter_names:
        raise UserError(
            f"--lora_target_modules names {uncovered[0]}, but this model's experts hold gate_proj and up_proj as one "
            "weight. Name both, or neither."
        )
    return (
        _shorten(targets + in_towers, [name for name, _ in model.named_modules()]),
        _shorten(fused, [name for name, _ in model.named_parameters()]) or None,
    )


def match_in_towers(suffixes: Sequence[str], model: Any) -> tuple[list[str], list[str]]:
    """Return the modules of the vision tower and its projector that are named, and the names that are left.

    A name that the text model has too, such as q_proj, means only the text model's. So no tower trains by accident.
    """
    if not sees_images(model):
        return [], list(suffixes)
    vision = find_vision_weights(model)
    weights = {name: set(module.parameters()) for name, module in model.named_modules()}
    found, left = [], []
    for suffix in suffixes:
        names = [name for name, own in weights.items() if own and _ends_with(name, suffix)]
        if names and all(weights[name] <= vision for name in names):
            found += names
        else:
            left.append(suffix)
    return found, left


def _lies_in(name: str, parents: Iterable[str]) -> bool:
    return any(f"{name}.".startswith(f"{parent}.") for parent in parents)


def count_chosen_experts(config: Any) -> int:
    """Return how many routed experts a token uses, by a text model's config, which may give a number for each layer."""
    counts = (getattr(config, name, None) for name in ("num_experts_per_tok", "top_k_experts", "moe_topk"))
    count = next(filter(None, counts), 2)
    return max(count) if isinstance(count, list) else count


def _find_whole_modules(model: Any, names: Sequence[str]) -> list[str] | None:
    """Return LoraConfig's `modules_to_save`, and refuse a name that matches nothing."""
    own = {*find_text_model(model).modules(), model.get_output_embeddings()}
    with_weights = [
        name for name, module in model.named_modules() if module in own and name and list(module.parameters())
    ]
    in_towers, text_names = match_in_towers(names, model)
    chosen = in_towers + _match(text_names, with_weights, "--lora_modules_to_save", "modules")
    outermost = [name for name in chosen if not any(name.startswith(f"{other}.") for other in chosen)]
    return (list(names) if outermost == spell_out(names, model) else outermost) or None


def spell_out(suffixes: Sequence[str], model: Any) -> list[str]:
    """Return the full names of the modules that peft finds by these `modules_to_save`."""
    return [name for name, _ in model.named_modules() if any(_ends_with(name, suffix) for suffix in suffixes)]


@contextlib.contextmanager
def explain_peft() -> Iterator[None]:
    """Wrap `get_peft_model`. Its refusals become one message, and its warnings come from one rank only."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "" if int(os.environ.get("RANK", 0)) else _HARMLESS_WARNINGS)
            yield
    except (ValueError, TypeError, IndexError) as error:
        fix = "See --lora_target_modules and LoraConfig."
        if "ParamWrapper" in str(error):
            fix = "That is its layer for fused experts. Leave them out, as with --lora_target_modules q_proj,v_proj."
        raise UserError(f"peft cannot adapt this model: {error} {fix}") from None


def _list_aliases(fused_name: str) -> list[str]:
    """Return the linear layers that a fused weight would be in a dense model. Experts with no gate answer for one."""
    parent, _, leaf = fused_name.rpartition(".")
    return [f"{parent}.gate_proj", f"{parent}.up_proj"] if leaf in ("gate_up_proj", "up_proj") else [fused_name]


def _is_linear(module: nn.Module) -> bool:
    is_other = type(module).forward is not nn.Linear.forward and re.search("(?i)router|grouped", type(module).__name__)
    return isinstance(module, Conv1D) or (isinstance(module, nn.Linear) and not is_other)


def _is_read_directly(model: Any, name: str) -> bool:
    """A state-space mixer hands some weights straight to its kernel, past any adapter. peft refuses them."""
    parent, _, leaf = name.rpartition(".")
    mixer = model.get_submodule(parent)
    return leaf in ("out_proj", "dt_proj") and hasattr(mixer, "A_log") and hasattr(mixer, "D")


def _ends_with(name: str, suffix: str) -> bool:
    return name == suffix or name.endswith(f".{suffix}")


def _match(suffixes: Iterable[str], names: list[str], flag: str, kind: str) -> list[str]:
    leaves = sorted({name.rpartition(".")[2] for name in names if not name[-1].isdigit()})
    if list(suffixes) == ["all-linear"] and flag.startswith("--lora_target"):
        return names
    for suffix in suffixes:
        if not any(_ends_with(name, suffix) for name in names):
            raise UserError(
                f"{flag} names {suffix}, which matches nothing.{suggest(suffix, leaves)} "
                f"The model's {kind} are: {', '.join(leaves) or 'none'}."
            )
    return [name for name in names if any(_ends_with(name, suffix) for suffix in suffixes)]


def _shorten(chosen: list[str], names: list[str]) -> list[str]:
    """Name the targets by their last one or two parts, as serving engines expect, where that picks the same ones."""
    for num_parts in (1, 2):
        suffixes = sorted({".".join(name.split(".")[-num_parts:]) for name in chosen})
        if {name for name in names if any(_ends_with(name, suffix) for suffix in suffixes)} == set(chosen):
            return suffixes
    return chosen


def freeze_weights(model: Any, token_ids: Collection[int], to_freeze: Sequence[str], to_keep: Sequence[str]) -> None:
    """Freeze what `choose_frozen` chooses, unless that would freeze the rows of `token_ids`, which is an error."""
    thaw_towers(model, to_keep)
    if not (frozen := choose_frozen(model, to_freeze, to_keep)):
        return
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    for name, weight in name_parameters(model).items():
        if token_ids and weight in frozen and any(weight is table.weight for table in tables):
            raise UserError(
                f"{name} would be frozen, but it has the rows of tokens that the model must learn. Leave it out of "
                "--freeze_parameters, or add it to --unfrozen_parameters. --lora trains those rows alone."
            )
    for weight in frozen:
        weight.requires_grad_(False)
    num_frozen = sum(weight.numel() for weight in frozen)
    if not (num_trained := count_trained(model)):
        raise UserError("Every weight is frozen. Narrow --freeze_parameters.")
    announce(f"Froze {num_frozen:,} parameters by their names. {num_trained:,} train.")


def thaw_towers(model: Any, patterns: Sequence[str]) -> None:
    """With images and without LoRA, let the weights of tower and projector train that --unfrozen_parameters names.

    What a pattern matches must not occur in a name of the text model, as `layers.11.` or `norm` do. A `.*` at
    either end does not count, since it would take in the rest of a tower's name.
    """
    if not sees_images(model) or hasattr(model, "peft_config"):
        return
    vision, weights = find_vision_weights(model), name_parameters(model)
    text_names = "\n".join(name for name, weight in weights.items() if weight not in vision)
    patterns = [_OPEN_ENDS.sub("", pattern) or pattern for pattern in patterns]
    for name, weight in weights.items():
        matches = [match[0] for pattern in patterns for match in re.finditer(pattern, name)]
        if weight in vision and any(match not in text_names for match in matches):
            weight.requires_grad_(True)


def choose_frozen(model: Any, to_freeze: Sequence[str], to_keep: Sequence[str]) -> set[nn.Parameter]:
    """Return the weights that train, and that the patterns of --freeze_parameters and --unfrozen_parameters freeze.

    A tied weight answers to each of its names.
    """
    weights = name_parameters(model, with_aliases=True)

    def match(flag: str, pattern: str) -> set[nn.Parameter]:
        if not (found := {weight for name, weight in weights.items() if re.search(pattern, name)}):
            kinds = list(dict.fromkeys(re.sub(r"\.\d+\.", ".N.", name) for name in weights if ".lora_" not in name))
            raise UserError(f"{flag} {pattern} matches no weight. The model's are: {', '.join(kinds)}.")
        return found

    frozen = {weight for pattern in to_freeze for weight in match("--freeze_parameters", pattern)}
    kept: set[nn.Parameter] = set()
    for pattern in to_keep:
        kept |= (found := match("--unfrozen_parameters", pattern))
        if not any(weight.requires_grad for weight in found) and not found & frozen:
            has_lora = any(".lora_" in name for name in weights)
            fix = "Under --lora, name their modules in --lora_modules_to_save." if has_lora else "Leave it out."
            raise UserError(f"--unfrozen_parameters {pattern} matches only weights that cannot train. {fix}")
    if kept:
        frozen |= set(weights.values()) - kept
    rows = {weight for name, weight in weights.items() if "token_rows." in name}  # of new tokens, under LoRA
    return {weight for weight in frozen - rows if weight.requires_grad}
