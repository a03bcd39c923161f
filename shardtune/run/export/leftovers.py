"""The source's tensors for which the trained model has no place. They stay mapped from its files until written."""

import collections
import json
import re
from typing import Any

import torch
from torch import Tensor

from shardtune.errors import UserError

Tensors = dict[str, Tensor]
_SCALE = re.compile(r"(?:\.weight)?[._]((?:input_|activation_)?scale(?:_inv)?|SCB|weight_format)$")
_NF4_STATE = re.compile(r"(?:\.weight)?\.((?:nested_)?(?:absmax|quant_map)|quant_state\..*)$")


def split_scales(tensors: Tensors) -> tuple[Tensors, dict[str, Tensors]]:
    """Return a checkpoint's weights, and for each quantised one the scales and tables that go with it."""
    weights, scales = {}, collections.defaultdict[str, Tensors](dict)
    for name, tensor in tensors.items():
        found = _NF4_STATE.search(name) or _SCALE.search(name)
        stem = name[: found.start()] if found else name
        owner = f"{stem}.weight" if f"{stem}.weight" in tensors else stem
        if found and owner in tensors and (found.re is _NF4_STATE or tensors[owner].itemsize == 1):
            scales[owner][found[1]] = tensor
        elif not (name.endswith(("_blocks", "_scales")) and tensor.itemsize == 1):  # MXFP4 experts, which are loaded
            weights[name] = tensor
    return weights, dict(scales)


class Leftovers:
    """Carries such tensors, like a vision tower's or a multi-token-prediction layer's, over into an export."""

    def __init__(
        self, tensors: Tensors, scales: dict[str, Tensors], config: Any, num_tokens: int, dtype: torch.dtype
    ) -> None:
        """`config` is the source's. `num_tokens` and `dtype` are the export's."""
        self._tensors, self._scales = tensors, {name: scales[name] for name in tensors if name in scales}
        text_config = config.get_text_config()
        settings = getattr(config, "quantization_config", None) or getattr(text_config, "quantization_config", None)
        self._block = (settings or {}).get("weight_block_size")
        self.planned: Tensors = {}  # on the meta device, as they will be written
        table_shape = (text_config.vocab_size, getattr(text_config, "hidden_size", 0))
        usual_dtype = config.dtype or text_config.dtype
        for name, tensor in tensors.items():
            shape = _measure_dequantised(name, tensor, scales[name]) if name in scales else tensor.shape
            # A multi-token-prediction layer may have its own copies of the tables, which must fit the vocabulary.
            if shape == table_shape and re.search("embed|head", name):
                shape = torch.Size([num_tokens, shape[1]])
            is_usual = name in scales or (tensor.is_floating_point() and usual_dtype in (None, tensor.dtype))
            self.planned[name] = torch.empty(shape, dtype=dtype if is_usual else tensor.dtype, device="meta")

    def count_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.planned.values())

    def read(self, name: str, embedding: Any, head: Tensor | None) -> Tensor:
        """Return one as planned. A new token's row is that of the trained `embedding` or `head`."""
        planned, tensor = self.planned[name], self._tensors[name]
        if name in self._scales:
            tensor = _dequantise(tensor, self._scales[name], self._block)
        tensor = tensor.to(planned.dtype)
        if tensor.shape != planned.shape:
            table = head if "head" in name and head is not None else embedding
            tensor = torch.cat([tensor[: len(planned)], table[len(tensor) :].to(planned.dtype)])
        return tensor


def _measure_dequantised(name: str, tensor: Tensor, scales: Tensors) -> torch.Size:
    for state in (scales[key] for key in scales if key.startswith("quant_state.")):
        return torch.Size(json.loads(state.numpy().tobytes())["shape"])
    if "SCB" in scales or (tensor.is_floating_point() and scales.keys() & {"scale", "scale_inv"}):
        return tensor.shape
    raise UserError(f"{name} is quantised in a way that an export cannot copy. Start from the model's 16-bit weights.")


def _dequantise(tensor: Tensor, scales: Tensors, block: list[int] | None) -> Tensor:
    if "absmax" in scales:
        from bitsandbytes.functional import QuantState, dequantize_4bit

        return dequantize_4bit(tensor, QuantState.from_dict(dict(scales), tensor.device))
    if "SCB" in scales:
        return tensor.float() * scales["SCB"][:, None] / 127
    scale = scales.get("scale_inv", scales.get("scale", torch.ones(()))).float()
    for axis, size in zip((-2, -1), block, strict=True) if block and scale.ndim > 1 else ():
        scale = scale.repeat_interleave(size, axis).narrow(axis, 0, tensor.size(axis))
    return tensor.float() * scale
