"""What a model has learnt by heart: stretches of the data that it continues token for token.

Where each of some consecutive labels is the likeliest token, greedy decoding from before the first writes them all.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from shardtune.data.sample import Sample

_SHOWN_CHARS = 200  # of a span, in the table


class Span(NamedTuple):
    sequence: int  # of its row, from 0
    start: int  # in tokens
    end: int
    token_ids: list[int]


def find_runs(flags: npt.NDArray[np.bool_], least: int) -> list[list[int]]:
    """Return the start and end of each stretch of at least so many True."""
    runs = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
    return runs[runs[:, 1] - runs[:, 0] >= least].tolist()


class Recall:
    """One model's hits on each row's sequences. A token that is no label, such as the next prompt, ends a span."""

    def __init__(self, least_tokens: int) -> None:
        self.least_tokens = least_tokens
        self._is_hit: dict[int, list[npt.NDArray[np.bool_]]] = {}  # for each token, by the row's number
        self.spans: dict[int, list[Span]] = {}
        self.long_rows: set[int] = set()  # that have enough labels in a row to count at all

    def add(self, sample: Sample, label_hits: np.ndarray) -> None:
        """Take a row's sequences in their order."""
        is_hit, earlier = sample.trained.copy(), self._is_hit.setdefault(sample.row, [])
        is_hit[sample.trained] = label_hits
        if len(label_hits) >= self.least_tokens and find_runs(sample.trained, self.least_tokens):
            self.long_rows.add(sample.row)
            for start, end in find_runs(is_hit, self.least_tokens):
                span = Span(len(earlier), start, end, sample.input_ids[start:end].tolist())
                self.spans.setdefault(sample.row, []).append(span)
        earlier.append(is_hit)

    def count_misses(self, row: int, span: Span) -> int:
        return int(np.count_nonzero(~self._is_hit[row][span.sequence][span.start : span.end]))


def list_spans(recall: Recall, other: Recall | None, tokenizer: Any) -> dict[int, list[dict[str, Any]]]:
    """Return each row's spans, without those that the `other` model completes too. The most telling come first."""
    found = []
    for row, spans in recall.spans.items():
        for span in spans:
            described: dict[str, Any] = {"sequence": span.sequence, "start": span.start, "end": span.end}
            size = len(span.token_ids)
            if other:
                size = described["num_missed_against"] = other.count_misses(row, span)
            if size:
                described["text"] = tokenizer.decode(span.token_ids, clean_up_tokenization_spaces=False)
                found.append((size, row, described))
    by_row: dict[int, list[dict[str, Any]]] = {}
    for _, row, described in sorted(found, key=lambda each: -each[0]):
        by_row.setdefault(row, []).append(described)
    return by_row


def tabulate_spans(report: dict[str, Any], num_shown: int) -> Iterator[str]:
    rows, least = report.get("verbatim_rows", []), report["verbatim_tokens"]
    yield f"\nverbatim_rate counts rows that the model continues for {least} labels on end. A low rate does not prove"
    yield "that it keeps no secret: shorter ones, other prompts, sampling and the weights themselves may give one away."
    if report["num_short_rows"]:
        yield f"{report['num_short_rows']:,} rows are too short to count. A lower --verbatim_tokens takes them in."
    if rows:
        who = "only this model" if "num_missed_against" in rows[0]["spans"][0] else "it"
        more = f" (the first {num_shown} of {len(rows):,}; --json has all)" if len(rows) > num_shown else ""
        yield f"\nRows that {who} continues word for word{more}:"
    for row in rows[:num_shown]:
        yield f"  row {row['row']}  {row['where']}"
        for span in row["spans"]:
            line = f"    {span['end'] - span['start']} tokens from token {span['start']}"
            if "num_missed_against" in span:
                line += f", of which the other misses {span['num_missed_against']}"
            if "text" in span:
                line += f": {span['text'][:_SHOWN_CHARS]!r}"
                if len(span["text"]) > _SHOWN_CHARS:
                    line += "..."
            yield line
