"""What `infer.py evaluate` says of its results: the object that --json prints, its table, and the rows of --output."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from shardtune.data.store import Indices
from shardtune.files.values import drop_columns
from shardtune.inference import comparison
from shardtune.inference.held_out import Rows
from shardtune.inference.measuring import Result
from shardtune.inference.ranking import REWARDS, RewardRule, estimate_rewards, tabulate_pairs
from shardtune.inference.verbatim import list_spans, tabulate_spans

_OF_ANY_TOKENS = (*comparison.MATCHES, "accuracy", "accuracy_by_mean")  # what two vocabularies can be compared on


class Report:
    """The results of one model, or of two, on the rows with these `numbers`. `rule` is None unless they are pairs."""

    def __init__(
        self, rows: Rows, numbers: Indices, results: list[Result], shares_tokens: bool, rule: RewardRule | None
    ) -> None:
        self._rows, self._numbers, self._shares_tokens = rows, numbers, shares_tokens
        self._first, self._other = results[0], results[1] if len(results) > 1 else None
        self._pictures = comparison.list_pictures(rows.take(numbers), numbers)
        self._rewards = self._add_rewards(rule) if rule else {}
        self._spans: dict[int, list[dict[str, Any]]] = {}
        if shares_tokens:
            other_recall = self._other.recall if self._other else None
            self._spans = list_spans(self._first.recall, other_recall, rows.chat_format.tokenizer)

    def _add_rewards(self, rule: RewardRule) -> dict[str, Any]:
        """Give the results their rewards, if those can be had, and return the report's entries about them."""
        first, other, settings = self._first, self._other, dataclasses.asdict(rule)
        if not rule.uses_reference:
            for result in filter(None, (first, other)):
                result.sums |= rule.score(result.sides)
            return {"rewards": settings | {"reference": None}}
        if not other or not self._shares_tokens:
            return {}
        first.sums |= rule.score(first.sides, other.sides)
        estimates = estimate_rewards(comparison.pool_by_pictures(first.sums, self._pictures))
        values = {name: estimate["value"] for name, estimate in estimates.items()}
        return values | {"rewards": settings | {"reference": other.name}, "interval": estimates}

    def summarise(self, num_shown: int, hides_text: bool) -> dict[str, Any]:
        """Return what --json prints."""
        summary = self._first.summarise() | self._rewards
        summary |= {"data": self._rows.selection.describe(), "num_rows": len(self._numbers)}
        summary["verbatim_tokens"] = self._first.recall.least_tokens
        if any(self._pictures):
            summary["num_pictures"] = len(frozenset().union(*self._pictures))

        lists = self._choose_rows(num_shown)
        listed = [int(self._numbers[place]) for places in lists.values() for place in places]
        wheres = self._rows.find_places([*listed, *self._spans])
        if self._shares_tokens:
            hidden = ["text"] if hides_text else []
            summary["verbatim_rows"] = [
                {"row": number, "where": wheres[number], "spans": drop_columns(spans, hidden)}
                for number, spans in self._spans.items()
            ]
        for name, places in lists.items():
            summary[name] = [self._describe_row(place, wheres, with_text=False) for place in places]
        if self._other:
            summary |= {"against": self._other.summarise(), "difference": self._compare(self._other)}
        return summary

    def _choose_rows(self, count: int) -> dict[str, list[int]]:
        """Return the places of the rows that are worth a look, by the name of their list."""
        sums = self._first.sums
        if not self._other:
            lists = {"highest_loss_rows": comparison.find_highest(sums["loss"], count)}
        elif self._shares_tokens:
            lists = {"worse_rows": comparison.find_most_worse(sums, self._other.sums, count)}
        else:
            lists = {"worse_rows": []}
        if "margin" in sums:
            lists["misranked_rows"] = comparison.find_most_negative(sums.get("reward_margin", sums["margin"]), count)
        return lists

    def _compare(self, other: Result) -> dict[str, comparison.Interval]:
        comparable = self._first.sums
        if not self._shares_tokens:
            comparable = {name: sums for name, sums in comparable.items() if name in _OF_ANY_TOKENS}
        first, second = (comparison.pool_by_pictures(sums, self._pictures) for sums in (comparable, other.sums))
        return comparison.compare_all(first, second)

    def _describe_row(self, place: int, wheres: dict[int, str], with_text: bool) -> dict[str, Any]:
        number = int(self._numbers[place])
        described = {"row": number, "where": wheres[number]} | self._first.describe_row(place, with_text)
        if with_text and number in self._spans:
            described["spans"] = self._spans[number]
        if self._other:
            described["against"] = self._other.describe_row(place, with_text)
        return described

    def list_rows(self) -> list[dict[str, Any]]:
        """Return the lines of --output, which hold the rows' text."""
        wheres = self._rows.find_places(self._numbers.tolist())
        return [self._describe_row(place, wheres, with_text=True) for place in range(len(self._numbers))]

    def tabulate(self, summary: dict[str, Any], num_shown: int) -> Iterator[str]:
        names = list(comparison.average(self._first.sums))
        if "interval" in summary:  # these rewards are about both models, and get a table of their own
            names = [name for name in names if name not in REWARDS]
        yield from comparison.tabulate(summary, names)
        yield from tabulate_pairs(summary)
        yield from tabulate_spans(summary, num_shown)
        yield from comparison.tabulate_rows(summary)
