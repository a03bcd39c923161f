"""Find the parts of a causal language model without knowing its family."""

import collections
import hashlib
import os
from typing import Any

import torch.distributed as dist
from torch import nn

from shardtune.errors import UserError
from shardtune.models.fingerprint import hash_tensors
from shardtune.world import World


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


def find_other_modalities(model: Any) -> set[nn.Parameter]:
    """Return the parameters of vision and audio towers, which text never reaches."""
    text = {*find_text_model(model).parameters(), *model.get_output_embeddings().parameters()}
    return set(model.parameters()) - text


def freeze_other_modalities(model: Any) -> set[nn.Parameter]:
    others = find_other_modalities(model)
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
