"""Count what became of each row, and say it."""

import collections
import dataclasses
from typing import Any

_MAX_EXAMPLES = 3
_NOTES = {
    "truncated": "cut at --max_length",
    "split": "longer than --max_length and split",
    "overlong": "dropped for being over --max_length",
    "cut_away": "dropped because --max_length left no reply",
    "short": "dropped by --min_completion_tokens",
    "unlabelled": "dropped for having no reply to train",
    "bad": "skipped as bad",
    "opening": "with an opening assistant message, which has no prompt and is not trained",
    "trailing": "with messages after the last trained reply, which are left out",
    "unclosed": "whose last reply has no end token",
}


@dataclasses.dataclass
class Tally:
    """Holds numbers and locations only, so it may be written beside protected data."""

    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    examples: list[str] = dataclasses.field(default_factory=list)  # where the first bad rows are, and why

    def add_bad(self, message: str) -> None:
        self.add(Tally(collections.Counter(bad=1), [message]))

    def add(self, other: "Tally") -> None:
        self.counts.update(other.counts)
        self.examples = (self.examples + other.examples)[:_MAX_EXAMPLES]

    def to_json(self) -> dict[str, Any]:
        return {"counts": dict(self.counts), "examples": list(self.examples)}

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> "Tally":
        return cls(collections.Counter(value["counts"]), list(value["examples"]))

    def describe(self) -> str | None:
        """Say what was cut or dropped, if anything was."""
        notes = [f"{self.counts[key]:,} {note}" for key, note in _NOTES.items() if self.counts[key]]
        if not notes:
            return None
        return "\n  ".join([f"of {self.counts['read']:,} rows read, {'; '.join(notes)}", *self.examples])
