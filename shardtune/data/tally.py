"""Count the rows that were read, cut, dropped or skipped, and describe the counts to the user."""

import collections
import dataclasses
from typing import Any

from shardtune.files.faults import UNUSED

_MAX_EXAMPLES = 3
_MAX_UNUSED = 40  # names in the list
_NOTES = {
    "truncated": "cut at --max_length",
    "split": "longer than --max_length and split",
    "overlong": "dropped for being over --max_length",
    "cut_away": "dropped because --max_length left no reply",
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
    "overlong": "Raise --max_length, or use --overlong truncate.",
    "cut_away": "Raise --max_length.",
    "identical": "Check that chosen and rejected are different columns.",
    "cut_identical": "Raise --max_length.",
    "short": "Lower --min_completion_tokens.",
    "unlabelled": "A row needs a prompt, and after it a reply that is not marked as untrained.",
    "unwanted": "If that weight, train or label column means something else, name it in --ignore_columns.",
    "bad": "Do what the lines above say: skipping cannot help when no row is good.",
}


@dataclasses.dataclass
class Tally:
    """Holds numbers and locations only, so it may be written beside protected data."""

    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    examples: list[str] = dataclasses.field(default_factory=list)  # where the first bad rows are, and why
    notes: dict[str, None] = dataclasses.field(default_factory=dict)  # the readers' guesses, in order
    paths: list[str] = dataclasses.field(default_factory=list)  # what the examples and notes call the files

    def add(self, other: "Tally") -> None:
        self.counts.update(other.counts)
        self.examples = (self.examples + other.examples)[:_MAX_EXAMPLES]
        self.notes |= other.notes

    def rename_files(self, paths: list[str]) -> None:
        """The cache is keyed by content, so a tally may have been made from the same files under other names."""
        names = dict(zip(self.paths, paths, strict=False))

        def rename(message: str) -> str:
            old = max(filter(message.startswith, names), key=len, default="")
            return names.get(old, "") + message[len(old) :]

        self.examples, self.notes = list(map(rename, self.examples)), dict.fromkeys(map(rename, self.notes))
        self.paths = paths

    def to_json(self) -> dict[str, Any]:
        optional = {key: list(value) for key, value in (("notes", self.notes), ("paths", self.paths)) if value}
        return {"counts": dict(self.counts), "examples": list(self.examples)} | optional

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> "Tally":
        notes, paths = dict.fromkeys(value.get("notes", ())), list(value.get("paths", ()))
        return cls(collections.Counter(value["counts"]), list(value["examples"]), notes, paths)

    def list_notes(self) -> list[str]:
        """Return the notes, with one list of all that was not used."""
        names = [note.removesuffix(UNUSED) for note in self.notes if note.endswith(UNUSED)]
        listed = ", ".join(names[:_MAX_UNUSED]) + f" and {len(names) - _MAX_UNUSED} more" * (len(names) > _MAX_UNUSED)
        unused = [f"not used: {listed}. If one should be, map it with --columns."] * bool(names)
        return [note for note in self.notes if not note.endswith(UNUSED)] + unused

    def advise(self) -> str:
        """Say what would help, where no row is left."""
        return " ".join({fix: None for key, fix in _FIXES.items() if self.counts[key]}) or "Name a file that has rows."

    def describe(self) -> str | None:
        """Say what was cut or dropped, if anything was."""
        notes = [f"{self.counts[key]:,} {note}" for key, note in _NOTES.items() if self.counts[key]]
        if not notes:
            return None
        return "\n  ".join([f"of {self.counts['read']:,} rows read, {'; '.join(notes)}", *self.examples])
