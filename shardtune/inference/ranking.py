"""How a model ranks the two replies of each preference pair, and their rewards by the formulas of dpo.py's losses."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from shardtune.inference.comparison import Interval, Sums, compare, estimate_share, spell_interval

REWARDS = ("reward_accuracy", "reward_margin", "chosen_reward", "rejected_reward")


class Sides(NamedTuple):
    """Both are [rows, 2]: the chosen reply, then the rejected. They are 0 for the side that a rated row lacks."""

    logps: np.ndarray
    lengths: np.ndarray  # in labels

    @property
    def is_present(self) -> np.ndarray:
        return self.lengths > 0

    @property
    def is_pair(self) -> np.ndarray:
        return self.lengths.min(1) > 0

    @property
    def mean_logps(self) -> np.ndarray:
        return self.logps / np.maximum(self.lengths, 1)


def _count(values: np.ndarray, is_counted: np.ndarray) -> np.ndarray:
    return np.column_stack([np.where(is_counted, values, 0), is_counted]).astype(float)


def rank_pairs(sides: Sides) -> Sums:
    """Return the metrics that need no second model. A tie counts as wrong, as in training."""
    margins = sides.logps[:, 0] - sides.logps[:, 1]
    return {
        "accuracy": _count(margins > 0, sides.is_pair),
        "accuracy_by_mean": _count(sides.mean_logps[:, 0] > sides.mean_logps[:, 1], sides.is_pair),
        "margin": _count(margins, sides.is_pair),
        "chosen_logp": _count(sides.logps[:, 0], sides.is_present[:, 0]),
        "rejected_logp": _count(sides.logps[:, 1], sides.is_present[:, 1]),
    }


def count_pairs(sides: Sides) -> dict[str, int]:
    logps, lengths = sides.logps[sides.is_pair], sides.lengths[sides.is_pair]
    return {
        "num_pairs": len(logps),
        "num_ties": int(np.count_nonzero(logps[:, 0] == logps[:, 1])),
        "num_shorter_chosen": int(np.count_nonzero(lengths[:, 0] < lengths[:, 1])),
    }


@dataclasses.dataclass(frozen=True)
class RewardRule:
    """The options of dpo.py that decide a reply's reward."""

    loss_type: str
    beta: float
    length_normalize: bool

    @property
    def uses_reference(self) -> bool:
        return self.loss_type not in ("simpo", "orpo")

    def score(self, sides: Sides, reference: Sides | None = None) -> Sums:
        """A missing side's reward is 0, so a desirable reply is right above that and an undesirable one below."""
        if reference is None:
            rewards = self.beta * sides.mean_logps
        elif self.length_normalize:
            rewards = self.beta * (sides.mean_logps - reference.mean_logps)
        else:
            rewards = self.beta * (sides.logps - reference.logps)
        margins = rewards[:, 0] - rewards[:, 1]
        return {
            "reward_accuracy": _count(margins > 0, sides.lengths.sum(1) > 0),
            "reward_margin": _count(margins, sides.is_pair),
            "chosen_reward": _count(rewards[:, 0], sides.is_present[:, 0]),
            "rejected_reward": _count(rewards[:, 1], sides.is_present[:, 1]),
        }


def estimate_rewards(sums: Sums) -> dict[str, Interval]:
    """Return the accuracy and the margin with their intervals. As a difference of means, rated rows have one too."""
    estimates = {"reward_accuracy": estimate_share(sums["reward_accuracy"])}
    if sums["chosen_reward"][:, 1].any() and sums["rejected_reward"][:, 1].any():
        estimates["reward_margin"] = compare(sums["chosen_reward"], sums["rejected_reward"])
    return estimates


def tabulate_pairs(report: dict[str, Any]) -> Iterator[str]:
    """Yield what the table's figures for pairs mean, and the rewards that take the second model as their reference."""
    if "num_pairs" not in report:
        return
    yield "\nloss, token_accuracy and verbatim_rate are those of the chosen replies."
    if num_pairs := report["num_pairs"]:
        yield "accuracy and margin go by each reply's whole log-probability, which favours short replies, and"
        yield "accuracy_by_mean by its mean for a token."
        yield f"The chosen reply is the shorter one in {report['num_shorter_chosen']:,} of {num_pairs:,} pairs."
    if report["num_ties"]:
        yield f"{report['num_ties']:,} pairs are ties, which count as wrong."
    if "rewards" not in report:
        return
    rule = report["rewards"]
    flags = f"--loss_type {rule['loss_type']} --beta {rule['beta']:g}"
    if rule["length_normalize"]:
        flags += " --length_normalize"
    if rule["reference"] is None:
        yield f"The rewards follow the formula of {flags}."
        return
    yield f"\nRewards by the formula of {flags}, with the second model as the reference:"
    yield f"{'':<21}{'model':>11}   95% interval"
    for name in REWARDS:
        if name in report["interval"]:
            yield f"{name:<21}{report[name]:>11.4f}   {spell_interval(report['interval'][name], report)}"
        elif name in report:
            yield f"{name:<21}{report[name]:>11.4f}"
