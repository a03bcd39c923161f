"""Preference rows, and each loss as its paper writes it: one sequence at a time, through the model's own logits."""

import os
import random
import signal
import weakref
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F

import sft
from shardtune.preferences import reference
from support import faults, plain, tiny


def make_pairs(count, seed=0):
    """Replies of very different lengths behind two system prompts. Some begin alike."""
    generator = random.Random(seed)

    def write(length):
        return "".join(generator.choice("abcdefgh") for _ in range(length))

    return [
        {
            "prompt": [
                {"role": "system", "content": ["Be brief.", "Be brisk, please."][number % 2]},
                {"role": "user", "content": write(generator.randint(1, 9))},
            ],
            "chosen": "so" * (number % 2) + write([1, 3, 20, 40][number % 4]),
            "rejected": "so" * (number % 2) + write([9, 2, 4][number % 3]),
        }
        for number in range(count)
    ]


def rate(pairs):
    """Keep one side of each pair, with its label."""
    return [
        {"prompt": row["prompt"], "completion": row["chosen" if number % 3 else "rejected"], "label": number % 3 > 0}
        for number, row in enumerate(pairs)
    ]


def shuffle(rows):
    """Return the rows in the order of the first epoch."""
    return [rows[number] for number in np.random.RandomState([3407, 0]).permutation(len(rows))]


def score(model, prompt, reply):
    """Return the reply's log-probability and its number of tokens."""
    ids, labels = plain.encode(tiny.make_tokenizer(), {"messages": [*prompt, {"role": "assistant", "content": reply}]})
    logits = model(input_ids=torch.tensor([ids])).logits[0, :-1]
    return -F.cross_entropy(logits.double(), torch.tensor(labels[1:]), reduction="sum"), len(reply) + 1


def compute_pair_loss(model, frozen, row, loss_type="dpo", beta=0.1, label_smoothing=0.0, simpo_gamma=0.5, **more):
    (chosen, num_chosen), (rejected, num_rejected) = (
        score(model, row["prompt"], row[s]) for s in ("chosen", "rejected")
    )
    with torch.no_grad():
        was_chosen, was_rejected = (score(frozen, row["prompt"], row[side])[0] for side in ("chosen", "rejected"))
    lengths = (num_chosen, num_rejected) if more.get("length_normalize") else (1, 1)
    gap = (chosen - was_chosen) / lengths[0] - (rejected - was_rejected) / lengths[1]

    def log_odds(logp):
        return torch.log(logp.exp() / (1 - logp.exp()))

    logit = {
        "simpo": beta * (chosen / num_chosen - rejected / num_rejected) - simpo_gamma,
        "orpo": log_odds(chosen / num_chosen) - log_odds(rejected / num_rejected),
    }.get(loss_type, beta * gap)
    loss = -(1 - label_smoothing) * logit.sigmoid().log() - label_smoothing * (1 - logit.sigmoid()).log()
    loss = {"ipo": (gap - 1 / (2 * beta)) ** 2, "orpo": beta * loss}.get(loss_type, loss)
    return loss - more.get("sft_weight", loss_type == "orpo") * chosen / num_chosen


def compute_kto_loss(model, frozen, rows, beta=0.1, desirable_weight=1.0, undesirable_weight=1.0, **_):
    def log_ratio(prompt, reply):
        return score(model, prompt, reply)[0] - score(frozen, prompt, reply)[0].detach()

    def list_replies(row):
        return {row["label"]: row["completion"]} if "label" in row else {True: row["chosen"], False: row["rejected"]}

    replies, mismatched, losses = [*map(list_replies, rows)], [], []
    for number, row in enumerate(rows):
        other = replies[number - 1]
        mismatched += [log_ratio(row["prompt"], other.get(label) or other[not label]) for label in replies[number]]
    kl = torch.stack(mismatched).mean().detach().clamp(min=0)
    for row, own in zip(rows, replies, strict=True):
        for label, reply in own.items():
            value = torch.sigmoid(beta * (log_ratio(row["prompt"], reply) - kl) * (1 if label else -1))
            losses.append((desirable_weight if label else undesirable_weight) * (1 - value))
    return torch.stack(losses).mean(), kl.item()


def compute_gradients(folder, reference_folder, rows, **settings):
    """Return the loss of a step of all `rows`, its gradients, and KTO's reference point."""
    model, frozen = plain.load(folder, trainable=True), plain.load(reference_folder)
    if settings.get("loss_type") == "kto":
        loss, kl = compute_kto_loss(model, frozen, shuffle(rows), **settings)
    else:
        loss, kl = sum(compute_pair_loss(model, frozen, row, **settings) for row in rows) / len(rows), None
    loss.backward()
    named = ((name.removeprefix("base_model.model."), weight) for name, weight in model.named_parameters())
    return loss.item(), {name: weight.grad for name, weight in named if weight.grad is not None}, kl


def count_reference_steps(world, run):
    original = reference.Reference._run_steps

    def run_steps(*args):
        for entries in original(*args):
            run.notes["reference_steps"] = run.notes.get("reference_steps", 0) + 1
            yield entries

    return mock.patch.object(reference.Reference, "_run_steps", run_steps)


def count_live_models(world, run):
    """Note, as each model loads, how many of the earlier ones' modules and weights are still there."""
    load_model, earlier = sft.load_model, []

    def load(*args):
        run.notes.setdefault("live_models", []).append(sum(part() is not None for part in earlier))
        model = load_model(*args)
        earlier.extend(map(weakref.ref, (*model.modules(), *model.parameters())))
        return model

    return mock.patch.object(sft, "load_model", load)


def signal_in_training(world, run, step):
    """The reference's pass goes through the same steps, but clips no gradient."""
    return faults.before_each_clip(lambda number, root: number == step and os.kill(os.getpid(), signal.SIGTERM))
