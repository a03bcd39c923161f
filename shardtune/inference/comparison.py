"""The metrics of `infer.py evaluate`: one model's, the difference between two with its interval, and their table."""

import collections
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardtune.data.dataset import SupervisedDataset
from shardtune.inference.calls import CallReader, drop_reasoning
from shardtune.inference.decoding import Reply

Sums = dict[str, np.ndarray]  # by metric, [rows, 2]: each row's part of the numerator and of the denominator
Interval = dict[str, float | None]  # a value, and the low and high ends of its 95% interval
MATCHES = ("exact_match", "tool_name_match", "tool_arguments_match", "unwanted_tool_calls")
_SHARES_OF_ANSWERS = (*MATCHES, "verbatim_rate", "accuracy", "accuracy_by_mean", "reward_accuracy")  # each yes or no
# Either direction may be the aim: a model that tells the replies of a pair apart often finds both less likely.
_NEITHER_IS_BETTER = ("verbatim_rate", "chosen_logp", "rejected_logp", "chosen_reward", "rejected_reward")
_LOWER_IS_BETTER = ("loss", "unwanted_tool_calls")
_ROUNDING = 5e-5  # a smaller difference prints as 0, and is what merging or another batch makes


def match(reply: Reply, reference: Reply, reader: CallReader | None) -> Iterator[tuple[str, bool]]:
    """Yield the metrics that this reference counts for. The order of several calls does not matter."""
    yield "exact_match", reply.is_whole and drop_reasoning(reply.text) == drop_reasoning(reference.text)
    if reader is not None:
        made, wanted = reader.read(reply.text), reader.read(reference.text)
        if wanted:
            yield "tool_name_match", sorted(call.name for call in made) == sorted(call.name for call in wanted)
            yield "tool_arguments_match", sorted(c.spell() for c in made) == sorted(c.spell() for c in wanted)
        else:
            yield "unwanted_tool_calls", bool(made)


def average(sums: Sums, rows: slice | list[int] = slice(None)) -> dict[str, float]:
    """Return the metrics that these rows have anything to count for."""
    totals = {name: values[rows].sum(0).tolist() for name, values in sums.items()}
    return {name: total / count for name, (total, count) in totals.items() if count}


def compare(first: np.ndarray, second: np.ndarray, is_yes_or_no: bool = False) -> Interval:
    """Return the first's ratio less the second's, with a 95% interval: Student's, paired by row.

    Rows are the independent units, since one row's tokens and replies go together. The spread comes from leaving out
    each row in turn (the jackknife), so rows of equal size give the plain paired t interval. Where all rows' yes or no
    moved alike there is no spread, and the interval allows for the share of rows that so few could have missed.
    """
    both = np.stack([first, second])[:, (first[:, 1] > 0) | (second[:, 1] > 0)]  # [models, rows, 2]
    totals, num_rows = both.sum(1), both.shape[1]
    value = float(np.subtract(*totals[:, 0] / totals[:, 1]))
    rest = totals[:, None] - both
    if not rest[..., 1].all():  # one row is all that a model has
        return {"value": value, "low": None, "high": None}
    spread = float(np.std(np.subtract(*rest[..., 0] / rest[..., 1]))) * math.sqrt(num_rows - 1)
    margin, bound = _find_t_quantile(num_rows - 1) * spread, 1 if is_yes_or_no else math.inf
    if is_yes_or_no and spread < 1e-12:
        margin = _find_unseen_share(num_rows) * (1 + abs(value))
    return {"value": value, "low": max(value - margin, -bound), "high": min(value + margin, bound)}


def estimate_share(sums: np.ndarray) -> Interval:
    """Return the share of rows that say yes, with its 95% interval."""
    value, low, high = compare(sums, sums * [0, 1]).values()
    if value is None or low is None or high is None:
        return {"value": value, "low": None, "high": None}
    margin = high - value if high - low > 1e-12 else _find_unseen_share(int(np.count_nonzero(sums[:, 1])))
    return {"value": value, "low": max(value - margin, 0.0), "high": min(value + margin, 1.0)}


def _find_unseen_share(num_rows: int) -> float:
    """Return how common something may be that none of so many rows shows: Clopper and Pearson's bound."""
    return float(1 - 0.025 ** (1 / num_rows))


def _find_t_quantile(degrees: int) -> float:
    """Return the 95th percentile of |t|. With t = sqrt(degrees) tan a, a's density is cos(a) ** (degrees - 1)."""
    edges = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(degrees)), 10_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))


def compare_all(first: Sums, second: Sums) -> dict[str, Interval]:
    names = [name for name in average(first) if name in average(second)]
    return {name: compare(first[name], second[name], name in _SHARES_OF_ANSWERS) for name in names}


def list_pictures(rows: SupervisedDataset, numbers: np.ndarray) -> list[frozenset[str]]:
    """Return the digests of the pictures of each of the rows with these numbers."""
    found = collections.defaultdict[int, set[str]](set)
    if rows.has_pictures:
        for sample in (sample for index in range(len(rows)) for sample in rows.samples(index)):
            found[sample.row].update(picture.digest for picture in sample.pictures)
    return [frozenset(found[number]) for number in numbers.tolist()]


def pool_by_pictures(sums: Sums, pictures: list[frozenset[str]]) -> Sums:
    """Add up the rows that ask about the same pictures. They go together, and would make an interval too narrow."""
    firsts: dict[frozenset[str], int] = {}
    units = [firsts.setdefault(own, place) if own else place for place, own in enumerate(pictures)]
    return {name: np.column_stack([np.bincount(units, column) for column in values.T]) for name, values in sums.items()}


def find_highest(sums: np.ndarray, count: int) -> list[int]:
    """Return the places of the rows of highest mean, among those that count. One that is no number comes first."""
    places = np.flatnonzero(sums[:, 1])
    means = np.nan_to_num(np.divide(*sums[places].T), nan=np.inf)
    return places[np.argsort(-means, kind="stable")[:count]].tolist()


def find_most_negative(sums: np.ndarray, count: int) -> list[int]:
    return [place for place in find_highest(sums * [-1, 1], count) if not sums[place, 0] >= 0]


def find_most_worse(first: Sums, second: Sums, count: int) -> list[int]:
    """Return the places of the rows whose mean loss is furthest above the second model's, on the same labels."""
    rises = first["loss"] - second["loss"] * [1, 0]
    rises[~(rises[:, 0] > _ROUNDING * rises[:, 1])] = 0
    return find_highest(rises, count)


def tabulate(report: dict[str, Any], names: list[str]) -> Iterator[str]:
    """Yield the table of the metrics that `--json` prints."""
    other = report.get("against")
    yield f"model    {report['model']}"
    if other:
        yield f"against  {other['model']}"
    kinds = ("rows", "pairs", "pictures", "labels", "replies", "replies_with_calls")
    counts = (f"{kind.replace('_', ' ')} {report[f'num_{kind}']:,}" for kind in kinds if report.get(f"num_{kind}"))
    yield f"data     {report['data']}: {', '.join(counts)}"
    header = f"\n{'':<21}{'model':>11}"
    if other:
        header += f"{'against':>11}{'difference':>12}   95% interval"
    yield header
    for name in names:
        line = f"{name:<21}{report[name]:>11.4f}"
        if other and name in other and name not in report["difference"]:
            line += f"{other[name]:>11.4f}{'':>12}   of other tokens"
        elif other and name in other:
            difference = report["difference"][name]
            line += f"{other[name]:>11.4f}{difference['value']:>+12.4f}   {spell_interval(difference, report)}"
            if difference["low"] is not None:
                line += f"   {_judge(name, **difference)}"
        yield line


def spell_interval(interval: Interval, report: dict[str, Any]) -> str:
    if interval["low"] is None:
        return "needs two pictures" if "num_pictures" in report else "needs two rows"
    return f"{interval['low']:+.4f} to {interval['high']:+.4f}"


def _judge(name: str, value: float, low: float, high: float) -> str:
    is_clear = (low > 0 or high < 0) and abs(value) > _ROUNDING
    if not is_clear:
        return "no clear change"
    if name in _NEITHER_IS_BETTER:
        return "higher" if value > 0 else "lower"
    return "better" if (value < 0) == (name in _LOWER_IS_BETTER) else "worse"


def tabulate_rows(report: dict[str, Any]) -> Iterator[str]:
    if rows := report.get("highest_loss_rows"):
        yield "\nRows of highest loss. To train on the same files without some, give --skip_rows their numbers:"
        for row in rows:
            yield f"  {row['loss']:.4f}  row {row['row']}  {row['where']}"
    if "loss" in report.get("difference", ()):
        yield "\nRows whose loss rose most:" if report["worse_rows"] else "\nNo row's loss rose."
        for row in report["worse_rows"]:
            yield f"  {row['against']['loss']:.4f} -> {row['loss']:.4f}  row {row['row']}  {row['where']}"
    if rows := report.get("misranked_rows"):
        name = "reward_margin" if "reward_margin" in rows[0] else "margin"
        yield f"\nPairs that it ranks most wrongly, by {name}:"
        for row in rows:
            yield f"  {row[name]:.4f}  row {row['row']}  {row['where']}"
