"""What can be wrong with a row, the limits on input, and how a reader tells the user of a guess."""

import os
import sys

MAX_ROW_CHARS = 32 * 2**20
MAX_NESTING = 100  # lists and objects inside a row
MAX_BLANK_LINES = 1_000_000  # in one run
MAX_LAYERS = 4  # archives and compression around a file
MAX_EXPANSION = 500  # expanded size over stored size ...
FREE_EXPANSION_BYTES = 256 * 2**20  # ... which is not held against anything smaller than this
MAX_MEMORY_BYTES = 8 * 2**30  # whatever has to be read whole


class BadRow(Exception):
    """One row cannot be used. The message names the cause and the fix, and never quotes the row's content."""


ROW_TOO_LARGE = f"the row is larger than the limit of {MAX_ROW_CHARS:,} characters. Split it into several rows."
ROW_TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels. Flatten it."


def notify(message: str) -> None:
    """Print a note on rank 0. Readers run without a process group, so the rank comes from the launcher."""
    if os.environ.get("RANK", "0") == "0":
        print(f"note: {message}", file=sys.stderr, flush=True)
