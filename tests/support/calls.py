"""Edits that a researcher might make to the line `model(batch)`, as faults for a run, and their plain references."""

import contextlib
import itertools
from unittest import mock

import torch
import torch.nn.functional as F

from shardtune.model.kernels.quantize import round_weights
from shardtune.model.token_losses import TokenLosses
from support import plain
from support.faults import before, before_each_step


@contextlib.contextmanager
def replace_call(edit, after_backward=None):
    """From step 1 on, the script's `model(batch)` is `edit(model, batch)`."""
    call, seen = TokenLosses.__call__, {"is_armed": False}

    def replaced(model, batch, *args):
        if not (seen["is_armed"] and torch.is_grad_enabled()):
            return call(model, batch, *args)
        seen.update(is_armed=False, latest=(model, batch))
        losses = edit(model, batch)
        seen["is_armed"] = True
        return losses

    def backward(tensor, original=torch.Tensor.backward):
        original(tensor)
        if after_backward and seen["is_armed"]:
            after_backward(*seen["latest"])

    with (
        mock.patch.object(TokenLosses, "__call__", replaced),
        mock.patch.object(torch.Tensor, "backward", backward),
        before_each_step(lambda _: seen.update(is_armed=True)),
    ):
        yield


def compute_losses(model, batch):
    losses = [torch.zeros(0)]
    for sample in batch.samples:
        ids = torch.tensor(sample.input_ids).long()
        losses.append(F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")[sample.trained[1:]])
    return torch.cat(losses)


def watch_base(world, run, folder, is_4bit):
    """Note the losses of `as_base`, before and after each training pass, beside those of the plain base."""
    base = plain.load(folder).requires_grad_(False)
    if is_4bit:
        for layer in base.model.layers:
            round_weights(layer, world.device, with_experts=True)
    run.notes.update(found=[], expected=[], trained=[], draws=False)

    def note(model, batch):
        state = torch.get_rng_state()
        with model.as_base():
            run.notes["found"].append(model(batch))
        run.notes["draws"] |= not torch.equal(state, torch.get_rng_state())
        run.notes["expected"].append(compute_losses(base, batch))

    def edit(model, batch):
        note(model, batch)
        losses = model(batch)
        note(model, batch)
        run.notes["trained"] += [losses.detach()] * 2
        return losses

    return replace_call(edit)


def add_kl(logits, targets, base_logits):
    kl = F.kl_div(base_logits.log_softmax(1), logits.log_softmax(1), reduction="none", log_target=True).sum(1)
    return F.cross_entropy(logits, targets, reduction="none") + 2 * kl


def penalise_kl(world, run):
    return replace_call(lambda model, batch: model.compare_with_base(batch, add_kl))


def make_head():
    head = torch.nn.Linear(32, 3)
    for weight in head.parameters():
        weight.data = torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    return head


@contextlib.contextmanager
def train_head(world, run, interrupts=False, has_dropout=True, weight=1.0):
    """Add a head's loss to `weight` times the usual one. If it `interrupts`, other calls come wherever they can."""
    ways = itertools.cycle(["no_grad", "evaluating", "generate", "as_base", "no_grad"])

    def interrupt(model, batch):
        if not interrupts:
            return
        other = type(batch)(**vars(batch) | {"input_ids": batch.input_ids.flip(1)})
        with torch.random.fork_rng([]):
            for way in itertools.islice(ways, 3):
                if way == "generate":
                    model.generate(torch.tensor([[5, 6]]), max_new_tokens=2, do_sample=False)
                elif way == "evaluating":
                    with model.evaluating():
                        model(other)
                elif way == "as_base" and hasattr(model.model, "peft_config"):
                    with model.as_base():
                        model(other)
                else:
                    with torch.no_grad():
                        model(other)

    def edit(model, batch):
        model.train(has_dropout)
        interrupt(model, batch)
        losses = model(batch)
        interrupt(model, batch)
        own = model.my_head(model.hidden_states).float().square().mean(1)
        interrupt(model, batch)
        return own + weight * losses if weight else own

    def add_head(model, *_):
        model.my_head = make_head()

    with before(TokenLosses, "plan_recomputing", add_head), replace_call(edit, interrupt):
        yield
