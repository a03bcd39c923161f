"""Evaluate during a run, and follow one metric: its best step so far, and when to stop for it."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch
import torch.distributed as dist

from shardtune.data.batching.dealing import Packing
from shardtune.data.batching.plan import deal_evaluation, deal_rows
from shardtune.data.dataset import SupervisedDataset
from shardtune.errors import UserError, suggest
from shardtune.model.token_losses import TokenLosses
from shardtune.options.training import TrainingOptions
from shardtune.world import World

_KINDS = ("loss", "token_accuracy")


def list_metrics(eval_names: Iterable[str]) -> list[str]:
    """Return the names of what `evaluate` gives for these sets."""
    return [f"eval_{name}_{kind}" for name in eval_names for kind in _KINDS]


def evaluate(
    model: TokenLosses, eval_sets: dict[str, SupervisedDataset], packing: Packing, max_samples: int | None, world: World
) -> dict[str, float]:
    """Return each set's mean cross-entropy, whatever loss trains, and token accuracy. Every rank must call this."""
    if not eval_sets:
        return {}
    metrics, packing = dict[str, float](), dataclasses.replace(packing, max_samples=max_samples)
    with model.evaluating():
        for name, rows in eval_sets.items():
            sums, num_labels = dict[str, torch.Tensor](), 0
            for step in deal_evaluation(rows, deal_rows, packing, world):
                num_labels += step.num_labels
                for batch in step.micro_batches:
                    for kind, values in model.measure(batch.to(world.device)).items():
                        sums[kind] = values.sum().double() + sums.get(kind, 0)
            dist.all_reduce(totals := torch.stack(list(sums.values())))
            metrics |= zip((f"eval_{name}_{kind}" for kind in sums), (totals / num_labels).tolist(), strict=True)
    return metrics


def has_suffix(metric: str, *suffixes: str) -> bool:
    """Return whether the metric's name ends so. After a slash comes the user's own word, which does not count."""
    return metric.endswith(suffixes) and "_accuracy/" not in metric and "reward/" not in metric


@dataclasses.dataclass
class Best:
    """The best evaluation so far, alike on all ranks. A cost is the metric, signed so that less is better."""

    metric: str | None = None
    step: int | None = None
    cost: float | None = None
    cost_to_beat: float | None = None  # as of the last gain that was large enough to count
    num_stale_evaluations: int = 0
    stop_reason: str | None = None

    @property
    def sign(self) -> int:
        return 1 if has_suffix(self.metric or "", "_loss", "_error") else -1


@dataclasses.dataclass
class EarlyStopping:
    """Keeps `best`, which checkpoints save, up to date, by the --early_stopping options."""

    best: Best
    patience: int | None = None
    delta: float = 0.0
    is_relative: bool = False
    threshold: float | None = None
    warmup_steps: int = 0

    @classmethod
    def from_options(cls, best: Best, options: TrainingOptions) -> Self:
        names = ("patience", "delta", "relative", "threshold", "warmup_steps")
        return cls(best, *(getattr(options, f"early_stopping_{name}") for name in names))

    @property
    def should_stop(self) -> bool:
        return self.best.stop_reason is not None

    def update(self, metrics: dict[str, Any], step: int) -> float:
        """Take an evaluation. Return its cost, which is the metric, negated if more of it is better."""
        best = self.best
        assert best.metric is not None
        cost, to_beat = best.sign * metrics[best.metric], best.cost_to_beat
        if math.isfinite(cost) and (best.cost is None or cost < best.cost):
            best.step, best.cost = step, cost
        margin = self.delta * (abs(to_beat or 0) if self.is_relative else 1)
        if math.isfinite(cost) and (to_beat is None or cost < to_beat - margin):
            best.cost_to_beat, best.num_stale_evaluations = cost, 0
        elif step > self.warmup_steps:
            best.num_stale_evaluations += 1
        if step > self.warmup_steps:
            if self.threshold is not None and cost <= best.sign * self.threshold:
                best.stop_reason = f"{best.metric} has reached {self.threshold:g}"
            elif self.patience is not None and best.num_stale_evaluations >= self.patience:
                best.stop_reason = f"{best.metric} has not improved in {best.num_stale_evaluations} evaluations"
        return cost


def choose_metric(options: TrainingOptions, names: Sequence[str]) -> str | None:
    """Return the metric to follow, out of the `names` that evaluation will give."""
    needs = {
        "--best_metric": options.best_metric is not None,
        "--eval_on_start": options.eval_on_start,
        "--eval_generations": options.eval_generations > 0,
    }
    features = options.list_metric_followers() + [name for name, is_used in needs.items() if is_used]
    if features and not names:
        raise UserError(f"{features[0]} needs evaluation data. Give --eval_dataset or --eval_fraction.")
    if options.best_metric not in (None, *names):
        hint = suggest(options.best_metric or "", names)
        raise UserError(f"--best_metric {options.best_metric} is none of: {', '.join(names)}.{hint}")
    return options.best_metric or next(iter(names), None)
