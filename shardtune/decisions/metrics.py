"""Accuracy with its breakdowns, and calibration."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np
import numpy.typing as npt

from shardtune.data.batching.dealing import Packing
from shardtune.data.batching.plan import chunk_rows
from shardtune.data.dataset import SupervisedDataset
from shardtune.data.stream import RowStream
from shardtune.decisions.encode import Branching, Group
from shardtune.decisions.model import BranchScores, Floats, score_groups
from shardtune.decisions.rows import TAGS
from shardtune.world import World, announce

_NUM_BINS = 10
_TEMPERATURE_RANGE = (0.05, 20.0)


@dataclasses.dataclass(frozen=True)
class Answers:
    """What is known of a set of groups before they are scored."""

    labels: npt.NDArray[np.int64]
    num_options: npt.NDArray[np.int64]
    parts: dict[str, npt.NDArray[np.int64]]  # the rows of each breakdown, by names such as language/en
    language_shares: dict[str, float]  # of the training rows, by the same names

    @classmethod
    def of(cls, groups: Iterable[Group], languages: collections.Counter[str], hides_names: bool) -> "Answers":
        """With `hides_names`, languages, sources and cohorts are numbered in the order in which they first appear."""
        labels, counts, tags = zip(*((group.answer, len(group.options), group.tags) for group in groups), strict=True)
        members: dict[str, list[int]] = {f"options/{count}": [] for count in sorted(set(counts))}
        for row, count in enumerate(counts):
            members[f"options/{count}"].append(row)
        shares = {}
        for tag in TAGS:
            if not any(tag in own for own in tags):
                continue
            names: dict[str, str] = {}
            for row, value in enumerate(own.get(tag, "unknown") for own in tags):
                name = names.setdefault(value, f"{tag}/{len(names) + 1 if hides_names else value}")
                members.setdefault(name, []).append(row)
            if tag == "language" and (total := sum(languages[value] for value in names)):
                shares = {name: languages[value] / total for value, name in names.items()}
        return cls(np.array(labels), np.array(counts), {name: np.array(rows) for name, rows in members.items()}, shares)

    def measure(self, scores: Floats, temperature: float) -> dict[str, float]:
        """`scores` is [groups, options], and -inf beyond a group's options."""
        hits = scores.argmax(1) == self.labels
        by_part = {name: float(hits[rows].mean()) for name, rows in self.parts.items()}
        metrics = {
            "loss": float(-log_softmax(scores)[np.arange(len(hits)), self.labels].mean()),
            "accuracy": float(hits.mean()),
            "chance_accuracy": float((1 / self.num_options).mean()),
            "calibration_error": _measure_calibration_error(scores, hits),
            "fitted_calibration_error": _measure_calibration_error(scores / temperature, hits),
        }
        if languages := [value for name, value in by_part.items() if name.startswith("language/")]:
            metrics["macro_accuracy"] = sum(languages) / len(languages)
        if self.language_shares:
            metrics["weighted_accuracy"] = sum(by_part[name] * share for name, share in self.language_shares.items())
        return metrics | {f"accuracy/{name}": value for name, value in by_part.items()}

    def list_metrics(self) -> list[str]:
        return list(self.measure(np.zeros((len(self.labels), self.num_options.max())), 1.0))


def log_softmax(scores: Floats) -> Floats:
    shifted = scores - scores.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _measure_calibration_error(scores: Floats, hits: npt.NDArray[np.bool_]) -> float:
    """The gap between confidence and accuracy, averaged over equal-width bins of confidence by their size."""
    confidence = np.exp(log_softmax(scores).max(1))
    bins = np.minimum(np.nan_to_num(confidence) * _NUM_BINS, _NUM_BINS - 1).astype(np.int64)
    return float(np.abs(np.bincount(bins, confidence - hits)).sum() / len(hits))


def fit_temperature(scores: Floats, labels: npt.NDArray[np.int64]) -> float:
    """Minimise the loss. It is convex in one over the temperature, so bisect on its slope."""
    low, high = _TEMPERATURE_RANGE
    margins = np.where(np.isfinite(scores), scores - scores[np.arange(len(labels)), labels][:, None], 0)
    for _ in range(30):
        middle = (low * high) ** 0.5
        is_too_sharp = (np.exp(log_softmax(scores / middle)) * margins).sum() > 0
        low, high = (middle, high) if is_too_sharp else (low, middle)
    return (low * high) ** 0.5


def pad_scores(rows: Sequence[Floats]) -> Floats:
    table = np.full((len(rows), max(map(len, rows))), -np.inf)
    for target, row in zip(table, rows, strict=True):
        target[: len(row)] = row
    return table


def list_groups(rows: SupervisedDataset) -> Iterable[Group]:
    return (Group.from_parts(rows.samples(row)) for row in range(len(rows)))


class EvalSets:
    """A run's evaluation data. The temperature is fitted on the first set."""

    def __init__(
        self,
        sets: dict[str, SupervisedDataset],
        train_set: SupervisedDataset | RowStream,
        branching: Branching,
        hides_names: bool,
        world: World,
    ) -> None:
        self.sets, self.branching, self.world = sets, branching, world
        languages: collections.Counter[str] = collections.Counter()
        if any("language" in group.tags for rows in sets.values() for group in list_groups(rows)):
            if isinstance(train_set, RowStream):
                announce("A stream's language shares are unknown, so there is no weighted accuracy.")
            else:
                languages.update(group.tags.get("language", "unknown") for group in list_groups(train_set))
        self.answers = {name: Answers.of(list_groups(rows), languages, hides_names) for name, rows in sets.items()}
        if hides_names and any(not part.startswith("options/") for own in self.answers.values() for part in own.parts):
            announce("The data is protected, so metrics number its languages, sources and cohorts as they appear.")

    def list_metrics(self) -> list[str]:
        return [f"eval_{name}_{metric}" for name, answers in self.answers.items() for metric in answers.list_metrics()]

    def evaluate(
        self, objective: BranchScores, packing: Packing, max_samples: int | None, fitted: dict[str, float]
    ) -> dict[str, float]:
        """Return the metrics, and put the temperature in `fitted`. Every rank must call this."""
        metrics: dict[str, float] = {}
        packing = dataclasses.replace(packing, max_samples=max_samples)
        with objective.evaluating():
            for name, rows in self.sets.items():
                chunks = ([Group.from_parts(row) for row in chunk] for chunk in chunk_rows(rows, self.world))
                found = [score_groups(objective, groups, self.branching, packing, self.world) for groups in chunks]
                scores, answers = pad_scores([row for chunk in found for row in chunk]), self.answers[name]
                if not metrics:
                    fitted["temperature"] = fit_temperature(scores, answers.labels)
                    metrics[f"eval_{name}_temperature"] = fitted["temperature"]
                own = answers.measure(scores, fitted["temperature"])
                metrics |= {f"eval_{name}_{metric}": value for metric, value in own.items()}
        return metrics
