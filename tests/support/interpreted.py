"""Checks that need the Triton interpreter, which must be switched on before triton is imported."""

import sys

import torch

import sft
from shardtune.model.kernels.loss import Head, fused_cross_entropy
from shardtune.options.training import TrainingOptions
from support import tiny


def lend_tanh(world):
    """Liger takes tanh from CUDA's library, which the interpreter lacks."""
    import triton.language as tl
    from liger_kernel.ops import cross_entropy

    cross_entropy.tanh = lambda value: 2 / (1 + tl.exp(-2 * value)) - 1


def compare_loss(world, use_liger, dtype, softcap, is_frozen):
    """Return (found, expected) for a head with a bias, a scale, stand-in rows and label weights."""
    lend_tanh(world)
    torch.manual_seed(0)
    leaves = {
        "hidden": torch.randn(9, 16),
        "weight": torch.randn(70, 16),
        "bias": torch.randn(70),
        "rows": torch.randn(2, 16),
    }
    leaves = {name: value.to(dtype).requires_grad_() for name, value in leaves.items()}
    hidden, weight, bias, rows = leaves.values()
    row_ids, targets, weights = torch.tensor([3, 69]), torch.tensor([3, 69, 0, 1, 2, 3, 4, 5, 6]), torch.arange(9.0)
    if is_frozen:
        del leaves["weight"], leaves["bias"]
        weight, bias = weight.detach(), bias.detach()
    head = Head(weight, bias, row_ids, rows, 0.5, softcap)
    losses = fused_cross_entropy(hidden, targets, head, use_liger)
    with torch.no_grad():
        evaluated = fused_cross_entropy(hidden, targets, head, use_liger)
    logits = 0.5 * (hidden.float() @ weight.index_copy(0, row_ids, rows).float().T + bias)
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    plain = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    return [
        {"losses": each.detach(), "sum": again.detach()}
        | dict(zip(leaves, torch.autograd.grad(0.3 * summed, [*leaves.values()]), strict=True))
        for summed, each, again in (
            (losses @ weights, losses, evaluated @ weights),
            (plain @ weights, plain, plain @ weights),
        )
    ]


def find_hits(world, logits, targets, softcap):
    """Return what Liger's kernel and the plain one count as hits, under a head that passes its input on."""
    lend_tanh(world)
    logits, targets = torch.tensor(logits), torch.tensor(targets)
    head, hits = Head(torch.eye(logits.size(1)), softcap=softcap), torch.full((2, len(logits)), -1.0)
    for own, use_liger in zip(hits, (True, False), strict=True):
        fused_cross_entropy(logits.clone().requires_grad_(), targets, head, use_liger, own).sum().backward()
    return hits.tolist()


def list_lost_patches(world, folder):
    """Return the names that no longer hold Liger's replacement once a loaded model has changed its mode."""
    model = sft.load_model(TrainingOptions(model_name_or_path=str(folder)), world)
    liger, lost = sft.apply_liger(model, TrainingOptions(model_name_or_path="", liger="on"), world), []
    for switch in (model.train, model.eval, model.train):
        switch()
        lost += [name for namespace, name, _, patched in liger.changes if namespace.get(name) is not patched]
    liger.switch(False)
    return len(liger.changes), lost


def patch_and_restore(world, family):
    model, ids = tiny.build_model(family).eval(), torch.arange(12)[None]
    source = vars(sys.modules[type(model).__module__])
    earlier, logits, keys = dict(source), model(input_ids=ids).logits, list(model.state_dict())
    liger = sft.apply_liger(model, TrainingOptions(model_name_or_path="", liger="on"), world)
    patched = {name.rpartition(".")[2] for name, module in model.named_modules() if "forward" in vars(module)}
    patched |= {name for name, value in source.items() if earlier.get(name) is not value}
    same_keys = keys == list(model.state_dict())
    liger.switch(False)
    return patched, same_keys, source == earlier and torch.equal(model(input_ids=ids).logits, logits)
