"""Predict what a vision tower takes for a picture, from its shapes alone."""

import math
from typing import Any, NamedTuple

from torch import nn

from shardtune.data.pictures import Picture
from shardtune.model.parts import find_vision_weights


class TowerCost(NamedTuple):
    flops: float  # of products with weights, forward and backward
    kept_bytes: float  # until the backward pass
    passing_bytes: float  # on top of that, for a moment


def measure_tower(model: Any, picture: Picture, item_bytes: int) -> TowerCost:
    """The tower's layers see each patch, and all else is taken to see each slot."""
    vision, config = find_vision_weights(model), getattr(model.config, "vision_config", None)
    side = getattr(config, "patch_size", 14)
    patch = 3 * (side**2 if isinstance(side, int) else math.prod(side)) * getattr(config, "temporal_patch_size", 1)
    num_patches = max(picture.num_slots, picture.num_values / patch)
    stacks = [each for each in model.modules() if isinstance(each, nn.ModuleList) and vision >= set(each.parameters())]
    layers = max(stacks, key=_count_weights, default=nn.ModuleList())
    in_layers = _count_weights(layers)
    layers_train = any(weight.requires_grad for weight in layers.parameters())
    trains = any(weight.requires_grad for weight in vision)
    flops = (6 if layers_train else 2) * in_layers * num_patches
    flops += (6 if trains else 2) * (sum(weight.numel() for weight in vision) - in_layers) * picture.num_slots
    # A layer keeps about each product's input and output.
    widths = [sum(each.weight.shape) for each in layers.modules() if isinstance(each, nn.Linear)]
    layer_bytes = num_patches * sum(widths) * item_bytes / max(1, len(layers))
    num_kept = len(layers) if layers_train else int(trains)  # a projector keeps less than a layer does
    # Features are held once for each picture and once joined, and Qwen3-VL has some for further layers too.
    num_features = 2 * (1 + len(getattr(config, "deepstack_visual_indexes", ())))
    feature_bytes = num_features * picture.num_slots * model.get_input_embeddings().weight.size(1) * item_bytes
    pixel_bytes = picture.num_values * (4 + item_bytes)
    kept_bytes = feature_bytes + num_kept * layer_bytes + (pixel_bytes if trains else 0)
    return TowerCost(flops, kept_bytes, layer_bytes + pixel_bytes)


def _count_weights(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
