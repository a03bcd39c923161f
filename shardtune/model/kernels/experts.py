"""Fused experts with LoRA branches or 4-bit weights, without ever keeping a changed copy of their matrices.

A mixture keeps each projection of all its experts as one tensor, to a copy of which peft would add the adapter's change
on every pass. Here the family's own forward runs, with its routing, gates and biases, and finds a `_Stack` in that
tensor's place. A product with it is the base's product plus two of low rank, and 4 bits are expanded for that product
alone. Most families share one forward, which the fast path replaces with that of routing.py.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn

from shardtune.model.kernels.matmul import multiply
from shardtune.model.kernels.quantize import PackedStack, list_stacks, pack_stack
from shardtune.model.kernels.routing import Product, Projection, can_route, guard_idle, multiply_groups, run_experts
from shardtune.world import has_modern_gpu

_FEW_TOKENS = 16  # as in decoding, for which transformers has a faster way
_RANK_MULTIPLE = 8  # a grouped product needs rows of a multiple of 16 bytes
_GROUPED_PRODUCTS = ("_grouped_mm", "grouped_mm_fallback")  # torch's, and transformers' for where that cannot run


class ExpertAdapter(ParamWrapper):
    """peft's layer with its weights and their names. The experts inside apply them, one expert after another."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.base_layer(*args, **kwargs)


class GroupedExpertAdapter(ExpertAdapter):
    """An `ExpertAdapter` whose factors are applied by grouped products, once the self-check has passed those."""


class _Experts(nn.Module):
    """A mixin for a family's class of experts. For the length of a forward pass, `_Stack`s replace its weights."""

    adapters: list[Any]
    packed: dict[str, tuple[tuple[int, int], torch.dtype]]  # one expert's shape, and the type that it expands to

    @torch.compiler.disable
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # Plain weights that may train need a `_Stack` only for `guard_idle`.
        with self._put_stacks(_name_projections(self) if torch.is_grad_enabled() and can_route(self) else ()):
            return super().forward(*args, **kwargs)

    @contextlib.contextmanager
    def _put_stacks(self, plain_names: Iterable[str]) -> Iterator[dict[str, "_Stack"]]:
        names = {*plain_names, *self.packed, *(adapter.parameter_name for adapter in self.adapters)}
        stacks = {name: _Stack(self._find_base(name)) for name in names}
        vars(self).update(stacks)  # attribute look-up finds these before the parameters
        try:
            for adapter in self.adapters:
                stacks[adapter.parameter_name].adapt(adapter)
            yield stacks
        finally:
            for name in names:
                del vars(self)[name]

    def _find_base(self, name: str) -> Tensor | PackedStack:
        if name in self.packed:
            return PackedStack(getattr(self, name), getattr(self, f"{name}_scales"), *self.packed[name])
        return getattr(self, name)


class _RoutedExperts(_Experts):
    """`_Experts` that run by routing.py, once the self-check has passed that."""

    @torch.compiler.disable
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if not can_route(self) or (len(hidden_states) <= _FEW_TOKENS and not torch.is_grad_enabled()):
            return super().forward(hidden_states, top_k_index, top_k_weights)
        with self._put_stacks(names := _name_projections(self)) as stacks:
            oriented = (stacks[name] if self.is_transposed else stacks[name].transpose(-2, -1) for name in names)
            up, down = (Projection(stack.base, stack.factors) for stack in oriented)
            return run_experts(self, up, down, hidden_states, top_k_index, top_k_weights)


def _name_projections(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


@functools.cache
def mix_in(mixin: type, own: type) -> type:
    """Return a model's own class, with the forward of `mixin`."""
    return type(own.__name__, (mixin, own), {"__module__": own.__module__})


def _take_over(experts: Any) -> _Experts:
    """Give a module of experts the `_Experts` mixin, in place."""
    if not isinstance(experts, _Experts):
        own: type = type(experts)
        experts.__class__, experts.adapters, experts.packed = mix_in(_Experts, own), [], {}
    return experts


def _avoid_copies(experts: Any) -> None:
    """For a short batch, transformers would copy an expert for each token, which builds a `_Stack`'s whole tensor."""
    if getattr(getattr(experts, "config", None), "_experts_implementation", None) == "auto":
        experts.config._experts_implementation = "grouped_mm"


def find_expert_classes(module: nn.Module, device: torch.device) -> tuple[type, type] | None:
    """If this is a module of experts or peft's layer around one, adopt it, and return its plain and its fast class."""
    if adopt_adapter(module):
        return ExpertAdapter, GroupedExpertAdapter
    if not can_route(module) or (device.type == "cuda" and not has_modern_gpu(device)):
        return None
    own = type(_take_over(module)).__bases__[-1]
    return mix_in(_Experts, own), mix_in(_RoutedExperts, own)


def adopt_adapter(module: Any) -> bool:
    """If this is peft's layer around a stack of experts, make it an `ExpertAdapter`. Return whether it is one."""
    if type(module) is ParamWrapper and module.get_param().ndim == 3:
        _take_over(module.get_base_layer()).adapters.append(module)
        _avoid_copies(module.get_base_layer())
        module.__class__ = ExpertAdapter
    return isinstance(module, ExpertAdapter)


def count_factor_elements(adapter: Any) -> int:
    """Return the size of the copies that a pass makes of the weights of peft's layer around a parameter."""
    num_ranks = sum(rank + -rank % _RANK_MULTIPLE for rank in adapter.r.values())
    return adapter.num_experts * num_ranks * (adapter.in_features + adapter.out_features)


def keep_experts_wide(model: nn.Module) -> None:
    """Keep the model's fused experts in the compute type, whatever `quantize_experts` is asked to do."""
    for experts, _ in list_stacks(model):
        vars(experts)["stays_wide"] = True


def quantize_experts(layer: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    for module in layer.modules():
        adopt_adapter(module)  # peft's own layer would add its change to the codes
    for experts, name in list_stacks(layer):
        if getattr(experts, "stays_wide", False):
            continue
        stack = pack_stack(getattr(experts, name), device, dtype)
        setattr(experts, name, nn.Parameter(stack.codes, requires_grad=False))
        setattr(experts, f"{name}_scales", nn.Parameter(stack.scales, requires_grad=False))
        _take_over(experts).packed[name] = stack.matrix_shape, dtype
        _avoid_copies(experts)


@dataclasses.dataclass
class _Stack:
    """Acts as the tensor `base + left @ right`, summed over the `factors`, of [experts, rows, columns].

    It can be transposed, indexed by an expert and multiplied. Any other use builds that tensor, and so is only slow.
    """

    base: Tensor | PackedStack
    factors: list[tuple[Tensor, Tensor]] = dataclasses.field(default_factory=list)
    is_grouped: bool = False

    def adapt(self, adapter: Any) -> None:
        self.is_grouped = isinstance(adapter, GroupedExpertAdapter)
        if adapter.disable_adapters or adapter.merged:
            return
        for name in (name for name in adapter.active_adapters if name in adapter.lora_A):
            left, right, scale = adapter.get_delta_factors(name)
            padding = -left.size(-1) % _RANK_MULTIPLE
            left, right = F.pad(left * scale, (0, padding)), F.pad(right, (0, 0, 0, padding))
            self.factors.append((left.contiguous(), right.contiguous()))

    @functools.cached_property
    def whole(self) -> Tensor:
        base = self.base
        if isinstance(base, PackedStack):
            base = base.expand() if len(base.shape) == 2 else torch.cat([piece.expand() for piece in base.split()])
        return sum((left @ right for left, right in self.factors), base)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.base if name in ("shape", "dtype", "device") else self.whole, name)

    def __getitem__(self, index: Any) -> Any:
        if len(self.shape) != 3 or not (isinstance(index, int) or (torch.is_tensor(index) and index.ndim == 0)):
            return self.whole[index]
        return _Stack(self.base[index], [(left[index], right[index]) for left, right in self.factors])

    def transpose(self, first: int, second: int) -> Any:
        if {first % len(self.shape), second % len(self.shape)} != {len(self.shape) - 2, len(self.shape) - 1}:
            return self.whole.transpose(first, second)
        return _Stack(self.base.mT, [(right.mT, left.mT) for left, right in self.factors], self.is_grouped)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        extras = {key for key, value in kwargs.items() if value is not None}
        if len(args) == 2 and isinstance(args[0], Tensor) and isinstance(args[1], cls):
            inputs, stack = args
            if name in _GROUPED_PRODUCTS and extras == {"offs"}:
                return stack.multiply_groups(inputs, kwargs["offs"], function)
            if name in ("bmm", "matmul", "linear") and not extras and inputs.ndim == len(stack.shape):
                return (stack.transpose(-2, -1) if name == "linear" else stack).multiply_evenly(inputs)
        args, kwargs = torch.utils._pytree.tree_map_only(cls, lambda stack: stack.whole, (args, kwargs))
        return function(*args, **kwargs)

    def multiply_groups(self, inputs: Tensor, ends: Tensor, product: Product) -> Tensor:
        """`inputs` are [tokens, rows], sorted by expert, and `ends` says where each expert's tokens end."""

        def apply(rows: Tensor, matrices: Tensor) -> Tensor:
            return product(rows, guard_idle(matrices, ends), offs=ends)

        if isinstance(self.base, PackedStack):
            by_groups = functools.partial(multiply_groups, ends=ends, product=product)
            outputs = _PackedProduct.apply(inputs, self.base, by_groups)
        else:
            outputs = apply(inputs, self.base)
        for left, right in self.factors:
            if self.is_grouped:
                outputs += apply(apply(inputs, left), right)
            else:
                counts = ends.diff(prepend=ends.new_zeros(1)).tolist()  # waits for the GPU
                parts = zip(inputs.split(counts), left, right, strict=True)
                outputs += torch.cat([part @ first @ second for part, first, second in parts])
        return outputs

    def multiply_evenly(self, inputs: Tensor) -> Tensor:
        """`inputs` are [experts, tokens, rows], or [tokens, rows] for one expert."""
        if isinstance(self.base, PackedStack):
            outputs = _PackedProduct.apply(inputs, self.base, _multiply_evenly)
        else:
            outputs = inputs @ self.base
        return sum((inputs @ left @ right for left, right in self.factors), outputs)


def _multiply_evenly(inputs: Tensor, stack: PackedStack) -> Tensor:
    if inputs.ndim == 2:
        return multiply(inputs, stack.expand())
    pieces = stack.split()
    outputs = [part @ piece.expand() for part, piece in zip(inputs.split(pieces[0].shape[0]), pieces, strict=True)]
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


class _PackedProduct(torch.autograd.Function):
    """Keeps only the codes for the backward pass, which expands them again."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, stack: PackedStack, by: Callable[[Tensor, PackedStack], Tensor]) -> Tensor:
        ctx.stack, ctx.by = stack, by
        return by(inputs, stack)

    @staticmethod
    def backward(ctx: Any, outputs_grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.by(outputs_grad.contiguous(), ctx.stack.mT), None, None
