"""Convolutions and recurrent scans over a flat prefix tree, so that hybrid models pack and share prefixes.

transformers' modelling files reach these layers' kernels through a few functions, which have the same names in every
family. We wrap those. A branch then gets its ancestors' last inputs before a convolution, and starts a scan from the
state that its prefix ended in. The wrapped function still does all the arithmetic, by whichever kernel is installed,
and autograd sums the branches' gradients into the prefix. The sampler's passes go on from cached states in that way.
"""

import dataclasses
import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from shardtune.model.kernels.cached import CachedPass
from shardtune.model.kernels.layout import CURRENT, Layout, Run
from shardtune.model.kernels.recompute import recompute

Function = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class _Scan:
    """What a scan calls its arguments."""

    first_state: str
    wants_last_state: str
    is_fla: bool  # flash-linear-attention's kernels take rows of any lengths, end to end
    by_token: str = ""  # the function that takes the same arguments, and is faster on one token a row


_CONVOLUTION = "causal_conv1d_fn"
_SCANS = {
    "torch_chunk_gated_delta_rule": _Scan(
        "initial_state", "output_final_state", True, "torch_recurrent_gated_delta_rule"
    ),
    "chunk_kimi_delta_attention": _Scan("initial_state", "output_final_state", True, "recurrent_kimi_delta_attention"),
    "mamba2_chunk_scan": _Scan("initial_states", "return_final_states", is_fla=False),
}
_SKIPPED = (  # these may return None
    "mamba2_split_conv1d_scan_combined",  # a whole layer in one kernel, used in training only
    "create_recurrent_attention_mask",  # waits for the device, to find padding that cannot matter
)
_STATEFUL_LAYERS = {"linear_attention", "mamba", "conv", "hybrid", "recurrent"}


class Mixers:
    """A model's modules that carry state along the row: those that own a convolution."""

    def __init__(self, layers: nn.Module, config: Any) -> None:
        self.modules = list(filter(_owns_convolution, layers.modules()))
        known = [module for module in self.modules if _is_known(module)]
        self.scanning = [module for module in known if _has_decay(module)]
        is_declared = bool(_STATEFUL_LAYERS & set(getattr(config, "layer_types", None) or ()))
        self.follow_trees = known == self.modules and (bool(known) or not is_declared)
        self.use_fla = any(
            scan.is_fla and name in _get_file_globals(module)
            for module in self.scanning
            for name, scan in _SCANS.items()
        )

    def wrap_functions(self) -> None:
        """Make the modelling files' convolutions and scans follow trees, for the whole process.

        Outside `layout.follow`, a wrapper only passes its call on.
        """
        for file in map(_get_file_globals, filter(_is_known, self.modules)):
            for name in (_CONVOLUTION, *_SCANS, *_SKIPPED):
                if name in file and not hasattr(file[name], "follows_trees"):
                    file[name] = _wrap(name, file[name], file)

    def drop_fla(self) -> None:
        """Make the scans take transformers' PyTorch forms in place of flash-linear-attention, for the whole process."""
        for file in map(_get_file_globals, self.scanning):
            for name, scan in _SCANS.items():
                if scan.is_fla and name in file:
                    file[name] = _wrap(name, inspect.unwrap(file[name]), file, may_use_fla=False)


def has_fla(device: torch.device) -> bool:
    return device.type == "cuda" and importlib.util.find_spec("fla") is not None


def count_scan_bytes(module: Any, device_type: str) -> int:
    """Return what a recurrent module keeps of a token for the backward pass, besides its projections' inner sides.

    The factors for transformers' PyTorch forms, which compute in fp32, are measured. That for kernels is a bound, from
    what flash-linear-attention's source saves. Any other module gives 0.
    """
    if not (_owns_convolution(module) and _has_decay(module)):
        return 0
    decay = next(weight for name, weight in module.named_parameters() if name.endswith("A_log"))
    outputs = (getattr(module, name, None) for name in ("out_proj", "o_proj"))
    width = max(getattr(output, "in_features", 0) for output in outputs)
    is_mamba = hasattr(module, "ssm_state_size")
    if device_type == "cuda" and importlib.util.find_spec("mamba_ssm" if is_mamba else "fla"):
        return 40 * width
    if not is_mamba:  # a decay for each channel makes a chunk's pairs of tokens as wide as a head
        return (900 if "chunk_kimi_delta_attention" in _get_file_globals(module) else 78) * width
    if decay.ndim > 1:  # Mamba-1 keeps each token's whole state
        return 16 * decay.numel()
    return 16 * len(decay) * (getattr(module, "chunk_size", 256) + module.ssm_state_size) + 52 * width


def _owns_convolution(module: nn.Module) -> bool:
    return any(isinstance(child, nn.Conv1d) for child in module.children())


def _get_file_globals(module: nn.Module) -> dict[str, Any]:
    return vars(sys.modules[type(module).__module__])


def _has_decay(module: nn.Module) -> bool:
    """Return whether the module scans, rather than only convolves: each scan learns a decay, `A_log`."""
    return any(name.endswith("A_log") for name, _ in module.named_parameters())


def _is_known(module: nn.Module) -> bool:
    """Return whether we can wrap the module's functions. Remote code may give the same names other arguments."""
    file = _get_file_globals(module)
    is_known = type(module).__module__.startswith("transformers.") and _CONVOLUTION in file
    return is_known and (not _has_decay(module) or any(name in file for name in _SCANS))


def _wrap(name: str, function: Function, file: dict[str, Any], may_use_fla: bool = True) -> Function:
    @torch.compiler.disable  # it branches on the tree's shape, which would recompile a layer for each batch
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        layout = CURRENT.get()
        if layout is not None and name in _SKIPPED:
            return None
        if isinstance(layout, CachedPass) and name in _SCANS:
            by_token = file.get(_SCANS[name].by_token) if layout.is_decoding else None
            return _continue_scan(_SCANS[name], by_token or function, layout, *args, **kwargs)
        if isinstance(layout, CachedPass):
            return _continue_convolution(function, layout, *args, **kwargs)
        if layout is None or len(args[0]) > 1 or len(layout.tree.starts) == 2:  # padded rows, or a single sample
            return function(*args, **kwargs)
        if name in _SCANS:
            is_ragged = may_use_fla and _SCANS[name].is_fla and has_fla(layout.device)
            return _run_scan(_SCANS[name], function, layout, is_ragged, *args, **kwargs)
        return _convolve(function, layout, *args, **kwargs)

    wrapper.follows_trees, wrapper.__wrapped__ = True, function
    return wrapper


def _convolve(function: Function, layout: Layout, inputs: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`inputs` and the result are [1, channels, tokens]."""
    taken, blank, kept = layout.insert_histories((weight.size(-1) - 1) * kwargs.get("dilation", 1))
    row = inputs.squeeze(0).T.index_select(0, taken).index_fill_(0, blank, 0)  # channels last, as the kernel likes
    return function(row.T[None], weight, *args, **kwargs).squeeze(0).T.index_select(0, kept).T[None]


def _run_scan(scan: _Scan, function: Function, layout: Layout, is_ragged: bool, *args: Any, **kwargs: Any) -> Any:
    """The arguments that have a value for each token are [1, tokens, heads, ...], and so is the output."""
    plan = layout.plan_scans(is_ragged)
    arguments: dict[Any, Any] = dict(enumerate(args)) | kwargs
    pieces = {  # one gather and one split: slicing would fill a whole gradient for each call
        key: _take(value.squeeze(0), plan.taken).split(plan.sizes)
        for key, value in arguments.items()
        if torch.is_tensor(value) and value.ndim > 2
    }

    def run_call(number: int, runs: list[Run], *first_states: Tensor) -> tuple[Tensor, Tensor | None]:
        num_rows = 1 if is_ragged else len(runs)
        own = arguments | {key: parts[number].unflatten(0, (num_rows, -1)) for key, parts in pieces.items()}
        own[scan.first_state] = torch.stack(first_states) if first_states else None
        own[scan.wants_last_state] = any(run.is_source for run in runs)
        if is_ragged:
            own["cu_seqlens"], own["cu_seqlens_cpu"] = plan.starts[number]
        else:
            own["chunk_size"] = _fit_chunk(own.get("chunk_size", 64), len(runs[0].tokens))
        positional = [own.pop(index) for index in range(len(args))]
        result = function(*positional, **own)
        return (result, None) if torch.is_tensor(result) else result

    outputs: list[Tensor] = []
    last_states: dict[Run, Tensor] = {}
    call = functools.partial(recompute, run_call) if plan.is_bulky else run_call
    for number, runs in enumerate(plan.calls):
        output, states = call(number, runs, *(last_states[run.source] for run in runs if run.source))
        outputs.append(output.flatten(0, 1))
        if states is not None:
            last_states |= dict(zip(runs, states.unbind(), strict=True))
    output = _take(torch.cat(outputs) if len(outputs) > 1 else outputs[0], plan.kept)[None]
    return (output, None) if scan.is_fla else output


def _fit_chunk(size: int, num_tokens: int, least: int = 16) -> int:
    """Rows are padded to whole chunks, and short ones would be mostly padding."""
    return min(size, max(least, 1 << (num_tokens - 1).bit_length()))


def _continue_convolution(
    function: Function, layout: CachedPass, inputs: Tensor, weight: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """A convolution's state is its last inputs."""
    reach = (weight.size(-1) - 1) * kwargs.get("dilation", 1)

    def run(tokens: slice, num_rows: int, history: Tensor | None) -> tuple[Tensor, Tensor]:
        rows = inputs[0].T[tokens].unflatten(0, (num_rows, -1))  # channels last, as the kernel likes
        rows = torch.cat([rows.new_zeros(num_rows, reach, rows.size(2)) if history is None else history, rows], dim=1)
        return function(rows.mT, weight, *args, **kwargs).mT[:, reach:], rows[:, rows.size(1) - reach :]

    return layout.carry(run).T[None]


def _continue_scan(scan: _Scan, function: Function, layout: CachedPass, *args: Any, **kwargs: Any) -> Any:
    def run(tokens: slice, num_rows: int, states: Tensor | None) -> tuple[Tensor, Tensor]:
        def cut(value: Any) -> Any:
            is_by_token = torch.is_tensor(value) and value.ndim > 2
            return value[0, tokens].unflatten(0, (num_rows, -1)) if is_by_token else value

        own = {name: cut(value) for name, value in kwargs.items()}
        own |= {scan.first_state: states, scan.wants_last_state: True}
        if not scan.is_fla:
            num_tokens, least = (tokens.stop - tokens.start) // num_rows, 16 if layout.device.type == "cuda" else 1
            own["chunk_size"] = _fit_chunk(own.get("chunk_size", 64), num_tokens, least)
        return function(*map(cut, args), **own)

    output = layout.carry(run)[None]
    return (output, None) if scan.is_fla else output


def _take(values: Tensor, indices: Tensor | None) -> Tensor:
    return values if indices is None else values.index_select(0, indices)
