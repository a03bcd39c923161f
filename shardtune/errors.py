"""What the user is told in the terminal, always as plain text, and how a script ends on a user's mistake."""

import contextlib
import difflib
import functools
import io
import os
import re
import signal
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from filelock import FileLock
from tqdm import tqdm

# Control codes but tab and newline, the marks that reorder a line, and the raw bytes of a name that is not UTF-8.
_STEERING = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
BAD_JSON = (OSError, ValueError, KeyError, TypeError)  # a file that is missing, cut short, or of another shape
_num_mains = 0  # a program may call a script's main function again, and the next error is news again


def escape_controls(text: str) -> str:
    """Spell out, as Python does, each character that a terminal would obey instead of showing."""
    return _STEERING.sub(lambda match: repr(match[0])[1:-1], text)


def say(message: str) -> None:
    """Print a line on standard error, above any progress bar."""
    with contextlib.suppress(OSError):  # it may go to a file on a full disk
        tqdm.write(escape_controls(message), file=sys.stderr)


@functools.cache
def say_once(message: str) -> None:
    """Say what the run has not said yet. Each run begins by parsing its options, which clears the record."""
    say(message)


class UserError(Exception):
    """Something the user can fix. The message names the cause and the fix, and holds no protected text."""


class Stopped(Exception):
    """A signal ended the run in good order. The status is not zero, so that a scheduler does not take it for done."""

    def __init__(self, signal_number: int, checkpoint: Path | None, advice: str) -> None:
        saved = f"and saved {checkpoint}" if checkpoint else "before the first update"
        super().__init__(f"Stopped by {signal.Signals(signal_number).name}, {saved}. {advice}")
        self.signal_number = signal_number


def suggest(name: str, known: Iterable[str], prefix: str = "", likeness: float = 0.6) -> str:
    """Return ' Did you mean X?' for the nearest known name, or nothing if none is near."""
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=likeness)
    return f" Did you mean {prefix}{nearest[0]}?" if nearest else ""


def summarise(error: BaseException) -> str:
    """Return a library's exception as one line."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


@contextlib.contextmanager
def explain_errors(problem: str, fix: str, kinds: tuple[type[Exception], ...] = (Exception,)) -> Iterator[None]:
    """Raise "PROBLEM (the exception, in one line). FIX" for these kinds of exception. Not for protected text."""
    try:
        yield
    except UserError:
        raise
    except kinds as error:
        raise UserError(f"{problem} ({summarise(error)}). {fix}") from None


@contextlib.contextmanager
def explain_os_errors(path: str, verb: str = "read", fix: str = "") -> Iterator[None]:
    """Raise "Cannot VERB PATH: the system's reason. FIX" for an OSError."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot {verb} {path}: {error.strerror or type(error).__name__}. {fix}".strip()) from None


@contextlib.contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Wrap a script's main function. Prints a UserError once per node, whichever ranks raise it, and exits."""
    global _num_mains
    _num_mains += 1
    for stream in (sys.stdin, sys.stdout, sys.stderr):  # rows and replies are Unicode, whatever the locale
        if isinstance(stream, io.TextIOWrapper) and stream.encoding.lower() != "utf-8":
            stream.reconfigure(encoding="utf-8", errors=stream.errors)
    try:
        yield
    except UserError as error:
        print_once(f"error: {error}")
        raise SystemExit(1) from None
    except Stopped as stop:
        print_once(str(stop))
        raise SystemExit(128 + stop.signal_number) from None
    except KeyboardInterrupt:
        print_once("interrupted")
        raise SystemExit(130) from None


def print_once(message: str) -> None:
    """Print unless another rank of this node has already said why the job ends. This needs no process group."""
    attempt = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parent.parent  # LOG_DIR/attempt_N/RANK/error.json
    with contextlib.ExitStack() as stack:
        if attempt.name.startswith("attempt_"):
            with contextlib.suppress(OSError):  # a full disk must not swallow the message
                stack.enter_context(FileLock(attempt / "shardtune.lock"))  # torchrun kills all ranks when one exits
                if (marker := attempt / f"shardtune_reported_{_num_mains}").exists():
                    return
                marker.touch()
        say(message)
