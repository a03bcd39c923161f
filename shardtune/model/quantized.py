"""Start from a checkpoint that is already quantised, and end up with a plain model that says so in its config.

transformers expands FP8 and MXFP4 as it reads them, if the config asks. bitsandbytes' layers are replaced afterwards.
"""

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from shardtune.errors import UserError
from shardtune.model.kernels.quantize import Packed, is_weight_read
from shardtune.model.parts import find_layers
from shardtune.options.model import import_bitsandbytes
from shardtune.options.parse import declared_fields

_EXPANDED_ON_LOAD = ("fp8", "mxfp8", "mxfp4")
WAY_OUT = "Give the 16-bit model that it was made from, with --lora --load_in_4bit if memory is short."


def accept_quantization(config: Any, options: Any) -> None:
    """Make `config` one that loads into plain weights on any device, or refuse its format.

    Under LoRA, a 4-bit checkpoint of bitsandbytes also switches `options.load_in_4bit` on.
    """
    owner = config if getattr(config, "quantization_config", None) else config.get_text_config(decoder=True)
    if not (settings := getattr(owner, "quantization_config", None)):
        return
    is_4bit, path = bool(settings.get("load_in_4bit")), options.model_name_or_path
    method = "bitsandbytes" if is_4bit or settings.get("load_in_8bit") else settings.get("quant_method")
    if method == "bitsandbytes":
        import_bitsandbytes(path)
        if is_4bit and "load_in_4bit" in declared_fields(type(options)):
            _default_to_4bit(options)
    elif method in _EXPANDED_ON_LOAD:
        owner.quantization_config = settings | {"dequantize": True}
        _extend_fp8_loader()
    else:
        raise UserError(
            f"{path} is quantised by {method or 'an unnamed method'}, and only block FP8, MXFP4 and bitsandbytes "
            f"can be read. {WAY_OUT}"
        )


def _default_to_4bit(options: Any) -> None:
    """Take the checkpoint as it is, unless the user says otherwise."""
    if options.lora and not options.load_in_4bit and "load_in_4bit" not in options.given:
        options.load_in_4bit = True
        options.quantize_experts &= "quantize_experts" in options.given


@functools.cache
def _extend_fp8_loader() -> None:
    """Teach transformers two things that real checkpoints have: a short last block, and scales for fused experts."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    if expand := getattr(Fp8Dequantize, "_dequantize_one", None):
        Fp8Dequantize._dequantize_one = functools.partialmethod(_expand_whole_blocks, expand)
    if names := getattr(FineGrainedFP8HfQuantizer, "serialized_names", None):  # else `make_plain` refuses such experts
        names |= {name: [name, f"{name}_scale_inv"] for name in ("gate_up_proj", "down_proj")}
        Fp8Dequantize.convert = functools.partialmethod(_drop_used_scales, Fp8Dequantize.convert)


def _drop_used_scales(loader: Any, convert: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
    return {name: value for name, value in convert(loader, *args, **kwargs).items() if not name.endswith("_scale_inv")}


def _expand_whole_blocks(
    loader: Any, expand: Callable[..., Tensor], codes: Tensor, scales: Tensor, **kwargs: Any
) -> Tensor:
    """transformers takes a block's size to be the weight's over the scales'. DeepSeek has 576 rows in blocks of 128."""
    block, (num_rows, num_columns) = loader.hf_quantizer.quantization_config.weight_block_size, codes.shape[-2:]
    grid = block and (-(-num_rows // block[0]), -(-num_columns // block[1]))
    if not codes.is_floating_point() or scales.shape[-2:] != grid:  # transformers 5.17 has widened them by now
        return expand(loader, codes, scales, **kwargs)
    padded = F.pad(codes.float(), (0, -num_columns % block[1], 0, -num_rows % block[0]))
    return expand(loader, padded, scales, **kwargs)[..., :num_rows, :num_columns].contiguous()


def make_plain(model: Any, unused_names: Iterable[str], path: str, keeps_4bit: bool) -> None:
    """Take out whatever `from_pretrained` has left of a quantisation. `unused_names` are those that it did not load."""
    modules = dict(model.named_modules())
    for name in sorted(unused_names):
        if re.search(r"(weight|proj)_scales?(_inv)?$", name) and name.rpartition(".")[0] in modules:
            raise UserError(f"{path} is quantised in a way that transformers cannot undo: {name} is unused. {WAY_OUT}")
    if quantizer := getattr(model, "hf_quantizer", None):
        if quantizer.quantization_config.quant_method != "bitsandbytes":
            raise UserError(f"{path} was loaded with its quantised layers, which cannot be trained here. {WAY_OUT}")
        _replace_bitsandbytes(model, keeps_4bit)
        quantizer.remove_quantization_config(model)
        model.cpu()
    for experts in (
        module for module in modules.values() if torch.is_tensor(getattr(module, "gate_up_proj_bias", None))
    ):
        experts.to(experts.gate_up_proj_bias.dtype)  # transformers 5.17 expands MXFP4 to bf16, whatever was asked for
    for owner in (model, *(module.config for module in modules.values() if hasattr(module, "config"))):
        for mark in ("quantization_config", "_is_quantized", "is_loaded_in_4bit", "is_loaded_in_8bit"):
            vars(owner).pop(mark, None)


def _replace_bitsandbytes(model: Any, keeps_4bit: bool) -> None:
    """Put plain layers in place of its own. No later step rounds a 4-bit checkpoint's linear layers again."""
    from bitsandbytes.nn import Linear4bit, Linear8bitLt
    from transformers.integrations.bitsandbytes import dequantize_bnb_weight

    dtype, is_4bit = model.get_input_embeddings().weight.dtype, model.hf_quantizer.quantization_config.load_in_4bit
    in_layers = {module for layer in find_layers(model) for module in layer.modules()}
    for name, old in list(model.named_modules()):
        if not isinstance(old, Linear4bit | Linear8bitLt):
            continue
        is_transposed, shape = issubclass(old.source_cls, Conv1D), (old.out_features, old.in_features)
        with torch.device("meta"):
            new: Any = Conv1D(*shape) if is_transposed else nn.Linear(*shape[::-1])
        if isinstance(old, Linear8bitLt):
            weight = dequantize_bnb_weight(old.weight, old.state).to(dtype)
        elif keeps_4bit and old in in_layers and not (is_transposed or is_weight_read(model, name)):
            # Until sharding takes the codes, peft and the memory plan need only a shape, and this one takes no room.
            new.stored, weight = _read_4bit(old), torch.full((), torch.nan, dtype=dtype).expand(shape)
        else:
            codes, packed = _read_4bit(old)
            weight = packed.expand(codes, dtype)
        new.weight, new.bias = nn.Parameter(weight.T.contiguous() if is_transposed else weight), old.bias
        model.set_submodule(name, new.requires_grad_(True))
    for module in model.modules():
        if is_4bit and type(module) is nn.Linear and not hasattr(module, "stored"):
            vars(module)["stays_wide"] = True


def _read_4bit(layer: Any) -> tuple[Tensor, Packed]:
    state = layer.weight.quant_state
    scales = state.absmax
    if state.nested:
        scales = import_bitsandbytes("The model").dequantize_blockwise(scales, state.state2) + state.offset
    packed = Packed(scales.float().cpu().view(torch.uint8), tuple(state.shape), state.blocksize, state.quant_type)
    return layer.weight.data.cpu().view(torch.uint8).view(-1, 1), packed
