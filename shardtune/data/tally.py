"""Count the rows that were read, cut, dropped or skipped, and describe the counts to the user.

Tokenising stops at a cut, so what a row loses takes a second pass. Of a large file, a sample stands for the rest.
"""

import collections
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

from shardtune.data.sample import unpack
from shardtune.files.faults import UNUSED
from shardtune.files.spellings import spell_key
from shardtune.options.conditions import Condition
from shardtune.options.data import NO_LIMIT, DataOptions

NUM_MEASURED_ROWS = 512  # from there on one row in two is measured, then one in three, and so on
_GOLDEN_RATIO = 0.6180339887498949  # its multiples fall in step with no pattern in a file
_LENGTH = "length "
_MAX_EXAMPLES = 3
_MAX_UNUSED = 40  # names in the list
_NOTES = {
    "excluded": "left out by --where",
    "skipped": "left out by --skip_rows",
    "truncated": "cut at --max_length",
    "split": "longer than --max_length and split",
    "overlong": "dropped for being over --max_length",
    "cut_away": "dropped because --max_length left no reply",
    "no_room": "dropped because the prompt and --max_new_tokens exceed --max_length",
    "short": "dropped by --min_completion_tokens",
    "unlabelled": "dropped for having no reply to train",
    "unwanted": "dropped for being marked as not to be trained",
    "identical": "dropped because both sides are the same",
    "cut_identical": "dropped because --max_length made both sides the same",
    "bad": "skipped as bad",
    "opening": "with an opening assistant message, which has no prompt and is not trained",
    "trailing": "with messages after the last trained reply, which are left out",
    "unclosed": "whose last reply has no end token",
}
_FIXES = {
    "excluded": "Check the values that --where asks for.",
    "skipped": "Give --skip_rows fewer.",
    "overlong": "Raise --max_length, or use --overlong truncate.",
    "cut_away": "Raise --max_length.",
    "no_room": "Lower --max_new_tokens, or raise --max_length.",
    "identical": "Check that chosen and rejected are different columns.",
    "cut_identical": "Raise --max_length.",
    "short": "Lower --min_completion_tokens.",
    "unlabelled": "A row needs a prompt, and after it a reply that is not marked as untrained.",
    "unwanted": "If that weight, train or label column means something else, name it in --ignore_columns.",
    "bad": "Do what the lines above say: skipping cannot help when no row is good.",
}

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
        about = "about " if counts["unmeasured"] else ""
        return "under 1%" if share < 0.01 else f"{about}{min(share, 0.99):.0%}"

    fix = "Use --max_length auto, or a larger number."
    if options.auto_length:
        fix = f"That limit is {options.length_reason}. Split the long rows, or give a larger --max_length."
    verb, ends = ("drops", "") if options.overlong == "drop" else ("cuts", ", last replies first,")
    return (
        f"--max_length {options.max_length} {verb} {count_cut_rows(counts):,} of {counts['read']:,} rows{ends} and so "
        f"loses {spell_share('labels')} of the labels and {spell_share('tokens')} of the tokens. {fix}"
    )


@dataclasses.dataclass
class Tally:
    """It quotes no row. Only `private_notes` must stay encrypted, as the store of protected rows does."""

    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    examples: list[str] = dataclasses.field(default_factory=list)  # where the first bad rows are, and why
    notes: dict[str, None] = dataclasses.field(default_factory=dict)  # the readers' guesses, in order
    paths: list[str] = dataclasses.field(default_factory=list)  # what the examples and notes call the files
    private_notes: dict[str, None] = dataclasses.field(default_factory=dict)  # a protected file's unused columns

    def add(self, other: "Tally") -> None:
        self.counts.update(other.counts)
        self.examples = (self.examples + other.examples)[:_MAX_EXAMPLES]
        self.notes |= other.notes
        self.private_notes |= other.private_notes

    def rename_files(self, paths: list[str]) -> None:
        """The cache is keyed by content, so a tally may have been made from the same files under other names."""
        names = dict(zip(self.paths, paths, strict=False))

        def rename(message: str) -> str:
            old = max(filter(message.startswith, names), key=len, default="")
            return names.get(old, "") + message[len(old) :]

        self.examples, self.notes = list(map(rename, self.examples)), dict.fromkeys(map(rename, self.notes))
        self.paths = paths

    def to_json(self) -> dict[str, Any]:
        optional = {key: list(getattr(self, key)) for key in ("notes", "paths", "private_notes") if getattr(self, key)}
        return {"counts": dict(self.counts), "examples": list(self.examples)} | optional

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> "Tally":
        notes, private_notes = (dict.fromkeys(value.get(key, ())) for key in ("notes", "private_notes"))
        paths = list(value.get("paths", ()))
        return cls(collections.Counter(value["counts"]), list(value["examples"]), notes, paths, private_notes)

    def list_notes(self, where: Iterable[str] = (), shows_private: bool = False) -> list[str]:
        """Return the notes, with one list of all that was not used. What a condition of `where` reads is used."""
        unused = self.private_notes if shows_private and self.private_notes else self.notes
        read = [spell_key(Condition.parse(text).path.rpartition(".")[2]) for text in where]
        endings = tuple(f"_{kind}_{name}" for kind in ("column", "key") for name in read)
        names = [note.removesuffix(UNUSED) for note in unused if note.endswith(UNUSED)]
        names = [name for name in names if not spell_key(name).endswith(endings)]
        notes = [note for note in self.notes if not note.endswith(UNUSED)]
        if names:
            more = f" and {len(names) - _MAX_UNUSED} more" if len(names) > _MAX_UNUSED else ""
            notes.append(f"not used: {', '.join(names[:_MAX_UNUSED])}{more}. If one should be, map it with --columns.")
        return notes

    def advise(self) -> str:
        """Say what would help, where no row is left."""
        return " ".join({fix: None for key, fix in _FIXES.items() if self.counts[key]}) or "Name a file that has rows."

    def describe(self) -> str | None:
        """Say what was cut or dropped, if anything was."""
        notes = [f"{self.counts[key]:,} {note}" for key, note in _NOTES.items() if self.counts[key]]
        if not notes:
            return None
        return "\n  ".join([f"of {self.counts['read']:,} rows read, {'; '.join(notes)}", *self.examples])
