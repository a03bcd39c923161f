"""What `--max_length` costs: the labels that it loses, and the lengths that sequences had before it.

Tokenising stops at the cut, so this takes a second pass over a row. Of a large file, a sample stands for the rest.
"""

import collections
from collections.abc import Iterable, Iterator

from shardtune.data.options import NO_LIMIT, DataOptions
from shardtune.data.sample import unpack

NUM_MEASURED_ROWS = 512  # from there on one row in two is measured, then one in three, and so on
_GOLDEN_RATIO = 0.6180339887498949  # its multiples fall in step with no pattern in a file
_LENGTH = "length "
Counts = collections.Counter[str]


def count_cut_rows(counts: Counts) -> int:
    return counts["truncated"] + counts["overlong"] + counts["cut_away"] + counts["cut_identical"]


def count_represented(row_number: int) -> int:
    """Return for how many rows this one's losses stand, which is 0 if they are not to be measured."""
    stride = row_number // NUM_MEASURED_ROWS + 1
    return stride if row_number * _GOLDEN_RATIO % 1 * stride < 1 else 0


def take_first_tokens(sequences: Iterable[list[int]]) -> Iterator[list[int]]:
    """Bound the work on a row. Where a template rewrites history, it grows with the square of the turns."""
    num_tokens = 0
    for tokens in sequences:
        yield tokens
        if (num_tokens := num_tokens + len(tokens)) > NO_LIMIT:
            return


def count_losses(whole: list[list[int]], kept: list[list[int]], num_represented: int, counts: Counts) -> None:
    """Add to `counts` what a row has when it is `whole`, less what was `kept`."""
    for rows, factor in ((whole, num_represented), (kept, -num_represented)):
        for sample in (sample for tokens in rows for sample in unpack(tokens, thin=False)):
            counts["lost_labels"] += factor * sample.num_labels
            counts["lost_tokens"] += factor * len(sample)
            counts[f"{_LENGTH}{len(sample)}"] += factor


def restore_lengths(kept_lengths: Iterable[int], counts: Counts) -> collections.Counter[int]:
    """Return how many sequences had each length before cutting."""
    lengths = collections.Counter(kept_lengths)
    lengths.update({int(key.removeprefix(_LENGTH)): count for key, count in counts.items() if key.startswith(_LENGTH)})
    return +lengths


def describe_losses(counts: Counts, options: DataOptions) -> str | None:
    """Say what cutting has lost, and the cure. `counts` are a tally's, with the kept `labels` and `tokens`."""
    if counts["lost_labels"] <= 0 and not counts["unmeasured"]:
        return None

    def spell_share(name: str) -> str:
        share = counts[f"lost_{name}"] / (counts[f"lost_{name}"] + counts[name])
        return "under 1%" if share < 0.01 else "about " * bool(counts["unmeasured"]) + f"{min(share, 0.99):.0%}"

    fix = "Use --max_length auto, or a larger number."
    if options.auto_length:
        fix = f"That limit is {options.length_reason}. Split the long rows, or give a larger --max_length."
    verb, ends = ("drops", "") if options.overlong == "drop" else ("cuts", ", last replies first,")
    return (
        f"--max_length {options.max_length} {verb} {count_cut_rows(counts):,} of {counts['read']:,} rows{ends} and so "
        f"loses {spell_share('labels')} of the labels and {spell_share('tokens')} of the tokens. {fix}"
    )
