"""Take the fastest path that passes the self-check, and say what was turned off and why."""

import dataclasses
from typing import Any

import torch
from torch.distributed.fsdp import register_fsdp_forward_method

from shardtune.data.batching.dealing import Packing
from shardtune.data.batching.packing import Batching
from shardtune.errors import UserError
from shardtune.model.foresight import gains_by_cudnn, gains_by_flex
from shardtune.model.kernels.attention import allow_recompiling, has_flash_3
from shardtune.model.kernels.costs import LEAST_SAVING_FOR_TREE
from shardtune.model.kernels.recurrence import has_fla
from shardtune.model.lockstep import Mismatch, guard_collectives
from shardtune.model.objective import FastPath, Objective
from shardtune.model.parts import explain_failure_on_images
from shardtune.model.selfcheck import SelfCheck
from shardtune.model.sharding import reshard
from shardtune.options.model import FastPathOptions
from shardtune.world import World, announce, has_modern_gpu

_NAMES = {
    "tree": "shared prefixes", "packed": "packed rows", "padded": "padded rows",
    "auto": "flash or FlexAttention", "blocks": "blockwise attention", "model": "the model's own attention",
    "liger": "Liger's loss", "chunked": "the fused loss", "logits": "the model's own logits",
    "liger_layers": "Liger's layers", "fused_linears": "fused linear layers", "flash_3": "FlashAttention-3",
    "folded": "prefixes shared outside attention", "cudnn": "cuDNN for long rows",
    "flex": "FlexAttention for large trees",
}  # fmt: skip

Setting = dict[str, Any]  # values for some of FastPath's fields, which are chosen together


def choose_fast_path(
    objective: Objective, options: FastPathOptions, micro_batch_tokens: int, world: World, saved: FastPath | None = None
) -> Packing:
    """Switch on the fastest path that equals the plain forward, and return how to pack its micro-batches.

    A resumed run tries its `saved` path first. Weights, gradients and random state are left as they were.
    Every rank must call this.
    """
    batchings = _list_batchings(objective, options, world)
    fastest = _make_packing(objective, FastPath(**batchings[0]), options, micro_batch_tokens)
    choices = [
        batchings,
        *_list_attention_kernels(objective, batchings[0], fastest),
        *_list_kernels(objective, options.liger == "on"),
    ]
    if objective.mixers.use_fla and world.device.type == "cuda" and not has_fla(world.device):
        announce("Linear attention is far faster with its kernels: pip install flash-linear-attention causal-conv1d")
    if objective.training and not any(weight.requires_grad for weight in objective.parameters()):
        raise UserError("Every weight is frozen, so there is nothing to train. Freeze fewer.")
    if options.compile:
        allow_recompiling()
    _announce_compiling(objective, options.compile)
    register_fsdp_forward_method(objective, "run_gathered")
    guard_collectives(objective)
    objective.eval()
    with world.fork_rng():
        try:
            check = _start_check(objective, world)
        except Mismatch as mismatch:
            fix = "Try --dtype bf16 or fp32." if objective.dtype == torch.float16 else ""
            if objective.tower and not fix:
                raise explain_failure_on_images(objective.model, str(mismatch)) from None
            raise UserError(f"The model's own forward and backward pass fails: {mismatch}. {fix}".strip()) from None
        path = _find_fastest(check, choices, saved, options, world)
    objective.take_path(path)
    objective.train()
    reshard(objective)
    announce(
        f"Self-check passed with {_describe({key: vars(path)[key] for setting, *_ in choices for key in setting})}."
    )
    return _make_packing(objective, path, options, micro_batch_tokens)


def _start_check(objective: Objective, world: World) -> SelfCheck:
    """The plain forward runs flash-linear-attention too, whose backward pass refuses some Tritons on Hopper."""
    try:
        return SelfCheck(objective, objective.dtype, world)
    except Mismatch as mismatch:
        if not (objective.mixers.use_fla and any(world.gather(has_fla(world.device)))):
            raise
        failure = str(mismatch).rstrip(".")
    objective.mixers.drop_fla()
    check = SelfCheck(objective, objective.dtype, world)
    announce(f"Turned off flash-linear-attention, without which these layers are far slower: {failure}.")
    return check


def prove_for_inference(objective: Objective, micro_batch_tokens: int) -> Packing:
    """Do what `choose_fast_path` does in a lone process that only runs the model, and leave that in eval mode."""
    objective.eval()
    packing = choose_fast_path(objective, FastPathOptions(), micro_batch_tokens, objective.world)
    objective.eval()
    return packing


def foresee_batching(model: Any, shares_prefixes: bool, options: FastPathOptions, world: World) -> Batching:
    """For a model without weights, return what the self-check should choose on a GPU, or raise what it would."""
    objective = Objective(model, None, torch.bfloat16, world)
    objective.shares_prefixes = shares_prefixes
    return _list_batchings(objective, options, world)[0]["batching"]


def _make_packing(objective: Objective, path: FastPath, options: FastPathOptions, micro_batch_tokens: int) -> Packing:
    may_gather = path.attention in ("auto", "flash_attention_2") and options.batching == "auto"
    packing = Packing(
        path.batching,
        micro_batch_tokens * objective.world.context_size,
        least_saving=LEAST_SAVING_FOR_TREE if may_gather else 0.0,
        solo_length=objective.solo_length,
    )
    if not (tower := objective.tower):
        return packing
    pixel_cost = objective.footprint.pixel_cost if hasattr(objective, "footprint") else 0.0
    return dataclasses.replace(
        packing, pixel_cost=pixel_cost, caches_features=not tower.trains, read_ahead=tower.read_ahead
    )


def _announce_compiling(objective: Objective, compiles_layers: bool) -> None:
    """Say why the self-check may be silent for long. FlexAttention speaks for itself, if a layer comes to need it."""
    device = objective.world.device
    compiled = {
        "Liger's kernels": objective.liger is not None and device.type == "cuda",
        "flash-linear-attention's kernels": objective.mixers.use_fla and has_fla(device),
        "the layers (--compile)": compiles_layers,
    }
    if names := [name for name, is_compiled in compiled.items() if is_compiled]:
        duration = "seconds" if names == ["Liger's kernels"] else "minutes"
        announce(f"Compiling {' and '.join(names)}. That takes {duration}, until they are cached.")


def _list_batchings(objective: Objective, options: FastPathOptions, world: World) -> list[Setting]:
    """Return the ways to batch and attend that the options allow, fastest first."""
    on_gpu, kernel = has_modern_gpu(world.device), options.attn_impl
    pairs: list[tuple[str, str]]
    if kernel == "auto":
        pairs = [("tree", "auto"), ("tree", "flex_attention"), ("packed", "auto")] if on_gpu else []
        pairs += [("tree", "blocks"), ("packed", "blocks"), ("padded", "model")]
    else:
        pairs = [("tree", kernel), ("packed", kernel), ("padded", "model" if kernel in ("sdpa", "eager") else kernel)]
    pairs = [pair for pair in pairs if objective.shares_prefixes or pair[0] != "tree"]
    wanted = options.batching
    if world.context_size > 1:
        if objective.solo_length is not None:
            raise UserError("This model's RoPE depends on the length, which --cp_size hides from it. Drop --cp_size.")
        if objective.mixers.modules or not objective.mixers.follow_trees:
            raise UserError("This model's layers carry state along the row, which --cp_size cuts. Drop --cp_size.")
        if objective.tower:
            raise UserError("--cp_size would cut images from their slots. Drop it for data with images.")
        wanted = "packed"
    if obstacle := _find_hidden_obstacle(objective):
        if wanted not in ("auto", "padded"):
            raise UserError(
                f"{wanted.capitalize()} batches would be wrong: {obstacle}. Use --batching auto, without --cp_size."
            )
        announce(f"Using padded rows: {obstacle}.")
        pairs = [pair for pair in pairs if pair[0] == "padded"]
    flash_3s = [True, False] if on_gpu and all(world.gather(has_flash_3(world.device))) else [False]
    # Folding's hooks would cut a compiled layer into pieces.
    foldings = [True, False] if wanted == "auto" and not options.compile and _can_fold(objective) else [False]
    return [
        {"batching": batching, "attention": name, "flash_3": flash_3, "folded": folded}
        for batching, name in pairs
        if wanted in ("auto", batching)
        for flash_3 in (flash_3s if name == "auto" else [False])
        for folded in (foldings if name == "model" else [False])
    ]


def _list_attention_kernels(objective: Objective, fastest: Setting, packing: Packing) -> list[list[Setting]]:
    """Return the settings to try for cuDNN and FlexAttention: off, unless this run's rows would gain by them.

    Their costs were measured against PyTorch's own flash kernel, so neither is set against FlashAttention-3.
    """
    has_choice = fastest["attention"] == "auto" and not fastest["flash_3"] and objective.dtype != torch.float32
    cudnn = has_choice and all(objective.world.gather(gains_by_cudnn(objective, packing)))
    flex = has_choice and all(objective.world.gather(gains_by_flex(objective, packing, cudnn)))
    gains = {"cudnn": cudnn, "flex": flex}
    return [[{name: True}, {name: False}] if is_gain else [{name: False}] for name, is_gain in gains.items()]


def _can_fold(objective: Objective) -> bool:
    """Return whether padded rows may be folded into a tree, as model/kernels/layout.py does.

    A router outside its hooks would count padding in its balance.
    """
    is_balanced = objective.folding.covers_experts or not objective.balancing_weight
    return objective.shares_prefixes and bool(objective.folding.modules) and is_balanced


def _find_hidden_obstacle(objective: Objective) -> str | None:
    """Return a reason against sharing a row that the self-check could miss."""
    if getattr(objective.config, "attn_temperature_tuning", False):  # from the 8,192nd token on
        return "this model's attention depends on the place in the row"
    if not objective.mixers.follow_trees:  # in 16 bits, a small leak could hide among tokens that change experts
        return "this model's recurrent layers cannot start from a prefix's state"
    return None


def _list_kernels(objective: Objective, requires_liger: bool) -> list[list[Setting]]:
    """Return the settings to try, fastest first, for each of the loss, the layers and the linear layers."""
    losses, layers = ["chunked", "logits"], [False]
    if objective.liger:
        losses = ["liger"] if requires_liger else ["liger", *losses]
        if objective.liger.changes:
            layers = [True] if requires_liger else [True, False]
    fused = [True, False] if objective.fused_linears.swaps else [False]
    choices: dict[str, list[Any]] = {"loss": losses} if objective.fuses_loss else {}
    choices |= {"liger_layers": layers, "fused_linears": fused}
    return [[{key: value} for value in values] for key, values in choices.items()]


def _find_fastest(
    check: SelfCheck, choices: list[list[Setting]], saved: FastPath | None, options: FastPathOptions, world: World
) -> FastPath:
    """Try everything at once. If that fails, start from the plain path, and add one setting of each kind at a time."""
    failures: dict[FastPath, str | None] = {}

    def find_failure(path: FastPath) -> str | None:
        if path not in failures:
            try:
                check.verify(path)
                failures[path] = None
            except Mismatch as mismatch:
                failures[path] = str(mismatch).rstrip(".")
        return failures[path]

    fastest = FastPath(**{key: value for alternatives in choices for key, value in alternatives[0].items()})
    is_allowed = saved and all(
        any(setting.items() <= vars(saved).items() for setting in alternatives) for alternatives in choices
    )
    first = saved if saved and is_allowed else fastest
    if find_failure(first) is None:
        return first
    path = FastPath()
    for alternatives in choices:
        for setting in alternatives:
            if path.attention != "auto" and (setting.get("cudnn") or setting.get("flex")):
                continue
            if (failure := find_failure(dataclasses.replace(path, **setting))) is None:
                path = dataclasses.replace(path, **setting)
                break
            if setting is alternatives[-1]:
                fix = _advise(setting, options, world)
                if check.objective.tower and not fix:
                    raise explain_failure_on_images(check.objective.model, failure)
                fix = fix or "The model may not be causal: check its config."
                raise UserError(f"The self-check failed with {_describe(setting)}: {failure}. {fix}")
            announce(f"Turned off {_describe(setting)}: {failure}.")
    return path


def _describe(setting: Setting) -> str:
    return (
        ", ".join(_NAMES.get(key if value is True else value, str(value)) for key, value in setting.items() if value)
        or "plain layers"
    )


def _advise(setting: Setting, options: FastPathOptions, world: World) -> str | None:
    if "batching" in setting and world.context_size > 1:
        return "--cp_size needs packed rows; drop it."
    names = ("batching", "attn_impl") if "batching" in setting else ("liger",)
    chosen = [f"--{name} auto" for name in names if getattr(options, name) != "auto"]
    if options.compile:
        return "Drop --compile."
    return f"Use {' and '.join(chosen)}." if chosen else None
