"""Find, name and hash the parts of a causal language model without knowing its family.

Of some vision-language checkpoints, such as Qwen3.5's, AutoModelForCausalLM loads only the "text class". They declare
the "whole class", which serving engines load, and in which the same modules have longer names.
"""

import collections
import copy
import functools
import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import nn
from transformers.models.auto import modeling_auto

from shardtune.errors import UserError, explain_errors
from shardtune.model.files import find_adapter_weights, hash_tensors, map_file
from shardtune.world import World

_WHOLE_CLASSES = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
_TEXT_CLASSES = {
    model_type: name
    for model_type, name in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()
    if _WHOLE_CLASSES.get(model_type, name) != name
}
_TEXT_MODEL = re.compile(r"\b(language|text)_model\\?\.")  # what the whole class adds to a name, or to a pattern


def find_text_model(model: Any) -> nn.Module:
    """Return the decoder of a vision-language model, or else the model itself."""
    return model if model.config.get_text_config() is model.config else model.get_decoder()


def find_table(module: nn.Module) -> Any:
    """Return the base's own embedding or head, from inside whatever peft has put around it."""
    return next((inner for inner in module.modules() if isinstance(inner, nn.Embedding | nn.Linear)), module)


def name_tables(model: Any) -> tuple[str, str]:
    """Return the names of the embedding and the head."""
    names = {module: name for name, module in model.named_modules()}
    return names[model.get_input_embeddings()], names[model.get_output_embeddings()]


def count_vocabulary(model: Any, of_head: bool = False) -> int:
    """Return the number of rows in the embedding, or in the head."""
    return len(find_table(model.get_output_embeddings() if of_head else model.get_input_embeddings()).weight)


def is_tied(model: Any) -> bool:
    return model.get_input_embeddings().weight is model.get_output_embeddings().weight


def says_tied(model: Any) -> bool:
    """Return whether the config ties the head. Its files may hold one all the same, which is then loaded apart."""
    return bool(getattr(model.config, "tie_word_embeddings", False))


def declare_tying(config: Any, value: bool) -> None:
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = value


def _find_towers(model: Any) -> set[nn.Parameter]:
    text = {*find_text_model(model).parameters(), *model.get_output_embeddings().parameters()}
    return set(model.parameters()) - text


def find_vision_weights(model: Any) -> set[nn.Parameter]:
    """Return the parameters of the vision tower and its projector."""
    return _find_towers(model) - {weight for name, weight in model.named_parameters() if "audio" in name}


def sees_images(model: Any) -> bool:
    """Return whether the model was loaded for data that has images."""
    return getattr(model, "sees_images", False)


def explain_failure_on_images(model: Any, failure: str) -> UserError:
    """Return the error for a check before step 1 that no path passes. Some families need more than features."""
    return UserError(
        f"This {model.config.model_type} model cannot be trained on images as it is. Choose a family that "
        "docs/models.md lists for images. If it is one, check any edit to the script, or try --batching padded "
        f"--liger off. The check before step 1 found: {failure.rstrip('.')}."
    )


def find_other_modalities(model: Any) -> set[nn.Parameter]:
    """Return the parameters of the towers that the data never reaches."""
    return _find_towers(model) - find_vision_weights(model) if sees_images(model) else _find_towers(model)


def freeze_other_modalities(model: Any) -> set[nn.Parameter]:
    """Freeze every tower and projector, and return their parameters."""
    others = _find_towers(model)
    for parameter in others:
        parameter.requires_grad_(False)
    return others


def find_layer_list(model: Any) -> nn.ModuleList:
    """Return the list of decoder layers, which is the text model's largest list of modules."""
    lists = [module for module in find_text_model(model).modules() if isinstance(module, nn.ModuleList)]
    return max(lists, key=lambda modules: sum(p.numel() for p in modules.parameters()), default=nn.ModuleList())


def find_layers(model: Any) -> list[nn.Module]:
    """Return the decoder layers that FSDP can shard one by one. Those that share a weight must go with the root."""
    layers = list(dict.fromkeys(find_layer_list(model)))
    uses = collections.Counter(parameter for layer in layers for parameter in layer.parameters())
    return [layer for layer in layers if all(uses[parameter] == 1 for parameter in layer.parameters())]


def name_parameters(model: nn.Module, with_aliases: bool = False) -> dict[str, nn.Parameter]:
    """Return the parameters under names that do not depend on which layers are wrapped for recomputing."""
    named = model.named_parameters(remove_duplicate=not with_aliases)
    return {name.replace("_checkpoint_wrapped_module.", ""): weight for name, weight in named}


def count_trained(model: nn.Module) -> int:
    """Return the number of values that train."""
    return sum(weight.numel() for weight in model.parameters() if weight.requires_grad)


def has_experts(model: nn.Module) -> bool:
    """Return whether the model is a mixture of experts."""
    return any("expert" in name for name, _ in model.named_parameters())


def list_end_ids(generation_config: Any) -> list[int]:
    ids = generation_config.eos_token_id
    return [ids] if isinstance(ids, int) else list(ids or [])


def count_positions(model: Any) -> int | None:
    """Return the size of a learned table of positions, which no sequence can exceed, if the model has one."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    tables = [module for module in find_text_model(model).modules() if isinstance(module, nn.Embedding)]
    tables = [table for table in tables if table not in set(model.get_input_embeddings().modules())]
    return limit if limit and any(0 <= table.num_embeddings - limit <= 2 for table in tables) else None


def check_positions(model: Any, longest: int) -> None:
    """Refuse sequences of `longest` tokens if the model's learned table of positions is shorter."""
    if (limit := count_positions(model)) and longest > limit:
        raise UserError(f"The model has only {limit} positions, fewer than {longest}. Set --max_length {limit}.")


def fingerprint_weights(model: Any) -> str:
    """Hash every weight and stored buffer of a model on the CPU. Every rank must call this, and reads only a share."""
    tensors, state = dict(model.named_parameters()), model.state_dict()
    for name, buffer in model.named_buffers():
        if name in state:
            tensors[name] = buffer.float() if buffer.is_floating_point() else buffer  # whatever the compute type
    for name, module in model.named_modules():
        if hasattr(module, "stored"):  # a 4-bit checkpoint's, whose weight only gives the shape
            tensors[f"{name}.weight"], tensors[f"{name}.scales"] = module.stored[0], module.stored[1].scales
    world = World(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else World()
    source = os.path.realpath(getattr(model, "name_or_path", ""))
    return f"{sample_weights(model)}:{hash_tensors(tensors, source, world)}"


def sample_weights(model: Any) -> str:
    """Hash the names, shapes and first values of the weights."""
    digest = hashlib.sha256()
    for name, parameter in sorted(model.named_parameters(), key=lambda pair: pair[0]):
        digest.update(f"{name}{list(parameter.shape)}".encode())
        digest.update(parameter.detach().flatten()[:64].float().numpy().tobytes())
    for codes, _ in (module.stored for module in model.modules() if hasattr(module, "stored")):  # of a 4-bit checkpoint
        digest.update(codes[:64].numpy().tobytes())
    return digest.hexdigest()[:32]


def has_text_class(config: Any) -> bool:
    return config.model_type in _TEXT_CLASSES


def is_text_class(model: Any) -> bool:
    return type(model).__name__ in _TEXT_CLASSES.values()


def build_whole(config: Any) -> Any:
    """Return the model with its towers, on the meta device."""
    with torch.device("meta"):
        return transformers.AutoModelForImageTextToText.from_config(copy.deepcopy(config))


def name_in_text(name: str) -> str:
    return _TEXT_MODEL.sub("", name, count=1)


def name_in_whole(name: str, whole: Any) -> str:
    """Return what `whole` calls a module or weight of the text class. The mere ending of a name stays as it is."""
    decoder, head = _name_parts(whole)
    return re.sub(r"^lm_head\b", head, re.sub(r"^(\^?)model\\?\.", rf"\1{decoder}.", name))


@functools.lru_cache(maxsize=1)
def _name_parts(whole: Any) -> tuple[str, str]:
    embedding, head = name_tables(whole)
    return embedding.rpartition(".")[0], head


def needs_towers(config: Any, adapter: str | Path | None) -> bool:
    """Return whether an adapter only fits the whole class: it reaches a tower, or chooses its layers by a pattern."""
    if not adapter or not has_text_class(config):
        return False
    with explain_errors(f"{adapter} is not the folder of a whole peft adapter", "Check the path."):
        settings = json.loads(Path(adapter, "adapter_config.json").read_text())
        keys = [key for key in map_file(find_adapter_weights(adapter)) if not re.search(r"\.(lm_head|score)\.", key)]
    in_text_model = [name_in_text(key) != key for key in keys]
    return any(in_text_model) and (not all(in_text_model) or isinstance(settings.get("target_modules"), str))


def find_solo_length(config: Any) -> int | None:
    """Return the length beyond which a text model's RoPE changes for everything in a batch."""
    ropes = getattr(config, "rope_parameters", None) or {}
    lengths = [
        rope["original_max_position_embeddings"] if rope["rope_type"] == "longrope" else config.max_position_embeddings
        for rope in (ropes, *ropes.values())
        if isinstance(rope, dict) and rope.get("rope_type") in ("longrope", "dynamic")
    ]
    return min(lengths, default=None)


def forget_rope_length(model: Any, length: int) -> None:
    """Call this before a sequence of `length`, since dynamic RoPE keeps the frequencies of the longest so far."""
    solo_length = find_solo_length(model.config.get_text_config())
    if solo_length is not None and length >= solo_length:
        for module in model.modules():
            for name in [name for name in vars(module) if name.endswith("max_seq_len_cached")]:
                setattr(module, name, 0)
