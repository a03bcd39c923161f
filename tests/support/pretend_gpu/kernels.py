"""Plain functions in the place of the kernels that only a GPU runs. Each follows its library's documentation."""

import contextlib
import functools
import inspect
import sys
import types
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import flex_attention as flex
from torch.nn.attention import varlen

from support.pretend_gpu.card import card, list_tensors, paused, put_on_card, refuse_host_tensors

ran = []  # the name of each kernel, as it is called
_VARLEN = inspect.signature(varlen.varlen_attn)


class _Fused(torch.autograd.Function):
    """Runs a function in fp32. Like a real kernel, it takes room on the card only for its inputs and outputs."""

    @staticmethod
    def forward(ctx, name, function, *inputs):
        ran.append(name)
        refuse_host_tensors(name, inputs)
        ctx.function = function
        ctx.save_for_backward(*inputs)
        with paused():
            first, *others = function(*(tensor.float() for tensor in inputs))
            return tuple(put_on_card(tensor.clone()) for tensor in (first.to(inputs[0].dtype), *others))

    @staticmethod
    def backward(ctx, *slopes):
        inputs = ctx.saved_tensors
        with paused(), torch.enable_grad():
            wide = [tensor.detach().float().requires_grad_() for tensor in inputs]
            found = torch.autograd.grad(ctx.function(*wide), wide, [slope.float() for slope in slopes])
            return None, None, *(put_on_card(a.to(b.dtype, copy=True)) for a, b in zip(found, inputs, strict=True))


def _attend(query, key, value, visible, scale, score_mod=None):
    """States are [..., heads, tokens, head size]. Also return the logarithm of each softmax's denominator."""
    key, value = (states.repeat_interleave(query.size(-3) // key.size(-3), -3) for states in (key, value))
    scores = query @ key.mT * scale
    scores = (score_mod(scores, 0, 0, 0, 0) if score_mod else scores).masked_fill(~visible, -1e30)
    return scores.softmax(-1) @ value * visible.any(-1, keepdim=True), scores.logsumexp(-1)


def _run_flash(*args, **kwargs):
    given = types.SimpleNamespace(**{"enable_gqa": False} | _VARLEN.bind(*args, **kwargs).arguments)
    starts, (left, right) = given.cu_seq_q, given.window_size
    refuse_host_tensors("flash attention", [starts])
    assert card.capability >= (8, 0) and given.query.dtype != torch.float32 and starts.dtype == torch.int32
    assert right == 0 and (given.enable_gqa or given.query.shape == given.key.shape)
    is_third = nn.attention.current_flash_attention_impl() == "FA3"
    error = sys.modules["flash_attn_interface"].error if is_third else 0

    def run(*states):
        assert given.max_q == starts.diff().max()
        places = torch.arange(len(states[0]))
        samples, back = torch.bucketize(places, starts, right=True), places[:, None] - places
        visible = (samples[:, None] == samples) & (back >= 0) & ((back <= left) | (left < 0))
        output, _ = _attend(*(each.transpose(0, 1) for each in states), visible, given.scale)
        return [output.transpose(0, 1) * (1 + error)]

    return _Fused.apply("flash 3" if is_third else "flash", run, given.query, given.key, given.value)[0]


def _run_flex(query, key, value, score_mod, block_mask, scale, enable_gqa, return_aux=None):
    """As the GPU reads the mask: full blocks without asking the rule, partial ones by the rule, others not at all."""
    assert block_mask.seq_lengths == (query.size(2), key.size(2))
    tables = [getattr(block_mask, f"{kind}kv_{part}") for kind in ("", "full_") for part in ("num_blocks", "indices")]
    captured = [cell.cell_contents for cell in block_mask.mask_mod.__closure__]
    refuse_host_tensors("FlexAttention", tables + list_tensors(captured))

    def expand(counts, indices):
        listed = torch.arange(indices.size(-1)) < counts[0, 0, :, None]
        blocks = torch.zeros_like(listed).scatter_(1, indices[0, 0].long(), listed)
        return blocks.repeat_interleave(block_mask.BLOCK_SIZE[0], 0).repeat_interleave(block_mask.BLOCK_SIZE[1], 1)

    def run(*states):
        by_rule = block_mask.mask_mod(0, 0, torch.arange(query.size(2))[:, None], torch.arange(key.size(2)))
        return _attend(*states, expand(*tables[2:]) | (expand(*tables[:2]) & by_rule), scale, score_mod)

    output, totals = _Fused.apply("flex", run, query, key, value)
    return (output, flex.AuxOutput(lse=totals)) if return_aux else output


def _run_sdpa(query, *args, _run=F.scaled_dot_product_attention, **kwargs):
    if query.is_cuda and torch.backends.cuda.cudnn_sdp_enabled():
        card.report("SDPA may take cuDNN, which plans anew for each shape")
    dropout = args[3] if len(args) > 3 else kwargs.get("dropout_p")
    if dropout and torch.backends.cuda.flash_sdp_enabled() and nn.attention.current_flash_attention_impl():
        raise RuntimeError("FA3 flash_attention forward unsupported: dropout_p must be 0")
    return _run(query, *args, **kwargs)


def _normalise(states, weight, eps, offset=0.0, *_):
    def run(states, weight):
        return [states * (states.square().mean(-1, keepdim=True) + eps).rsqrt() * (offset + weight)]

    return _Fused.apply("Liger's norm", run, states, weight)[0]


def _gate_by(activation):
    return lambda gate, up, *_: _Fused.apply("Liger's MLP", lambda gate, up: [activation(gate) * up], gate, up)[0]


def _rotate(query, key, cos, sin, _positions=None, _dimension=1, width=None):
    def run(states, cos, sin):
        cos, sin = (table.repeat(1, 1, (width or table.size(-1)) // table.size(-1)) for table in (cos, sin))
        first, second, rest = states.tensor_split([cos.size(-1) // 2, cos.size(-1)], -1)
        turned = torch.cat([first, second], -1) * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]
        return [torch.cat([turned, rest], -1)]

    return tuple(_Fused.apply("Liger's RoPE", run, states, cos, sin)[0] for states in (query, key))


class _CrossEntropy:
    def __getitem__(self, _grid):
        return self

    def __call__(self, X_ptr, Y_ptr, loss_ptr, softcap, HAS_GRADIENTS, token_accuracy_ptr, **_):
        ran.append("Liger's loss")
        refuse_host_tensors("Liger's loss", [X_ptr, Y_ptr, loss_ptr])
        with paused(), torch.enable_grad():
            logits = X_ptr.detach().float().clone().requires_grad_()
            losses = F.cross_entropy(
                softcap * (logits / softcap).tanh() if softcap else logits, Y_ptr, reduction="none"
            )
            loss_ptr.copy_(losses.detach())
            if token_accuracy_ptr is not None:
                token_accuracy_ptr.copy_(logits.argmax(1) == Y_ptr)
            if HAS_GRADIENTS:
                X_ptr.copy_(torch.autograd.grad(losses.sum(), logits)[0])


@contextlib.contextmanager
def stand_in_for_liger():
    from liger_kernel import ops

    with (
        mock.patch.object(ops.LigerRMSNormFunction, "apply", _normalise),
        mock.patch.object(ops.LigerRopeFunction, "apply", _rotate),
        mock.patch.object(ops.LigerSiLUMulFunction, "apply", _gate_by(F.silu)),
        mock.patch.object(ops.LigerGELUMulFunction, "apply", _gate_by(lambda gate: F.gelu(gate, approximate="tanh"))),
        mock.patch.object(ops.cross_entropy, "liger_cross_entropy_kernel", _CrossEntropy()),
    ):
        yield


@contextlib.contextmanager
def interpret_liger():
    """Run its real kernels in Triton's interpreter, which takes milliseconds a token and has no bf16."""
    import triton.language as tl
    from liger_kernel.ops import rms_norm
    from triton.runtime import interpreter

    interpret, convert_others = functools.cache(interpreter.InterpretedFunction), interpreter._implicit_cvt

    def convert(value):
        """A compiled kernel gets a float as a scalar tensor."""
        if not isinstance(value, float):
            return convert_others(value)
        return tl.tensor(interpreter.TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)

    def launch(kernel, *args, **kwargs):
        ran.append(kernel.__name__)
        refuse_host_tensors(kernel.__name__, list_tensors([*args, *kwargs.values()]))
        with paused():
            interpret(kernel.fn).run(*args, **kwargs)

    def call(function, *args, **kwargs):
        return interpret(function.fn)(*args, **kwargs)

    with (
        mock.patch.multiple("triton.runtime.JITFunction", run=launch, __call__=call),
        mock.patch.object(interpreter, "_implicit_cvt", convert),
        mock.patch.object(rms_norm, "rsqrt", lambda value: 1 / tl.sqrt(value)),  # it takes CUDA's own
    ):
        yield


def install():
    import liger_kernel.transformers  # noqa: F401  (it would ask a card for its driver)

    _run_flash.__signature__ = _VARLEN
    varlen.varlen_attn, F.scaled_dot_product_attention = _run_flash, _run_sdpa
    torch.compile = lambda function, **_: _run_flex if function is flex.flex_attention else function
    for name in ("fwd", "bwd"):  # which torch looks for in FlashAttention-3's package
        torch.library.define(f"flash_attn_3::{name}", "() -> ()")
