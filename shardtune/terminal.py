"""Print replies, data and names as text, so that none of them can steer the terminal."""

import contextlib
import re
import sys

from tqdm import tqdm

# Control codes but tab and newline, the marks that reorder a line, and the raw bytes of a name that is not UTF-8.
_STEERING = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_controls(text: str) -> str:
    """Spell out, as Python does, each character that a terminal would obey instead of showing."""
    return _STEERING.sub(lambda match: repr(match[0])[1:-1], text)


def say(message: str) -> None:
    """Print a line on standard error, above any progress bar."""
    with contextlib.suppress(OSError):  # it may go to a file on a full disk
        tqdm.write(escape_controls(message), file=sys.stderr)
