"""Let a run end in good order when a signal asks it to."""

import contextlib
import dataclasses
import signal
import threading
from collections.abc import Iterator

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)


@dataclasses.dataclass
class Signals:
    received: int = 0  # the number of the latest, on this rank


@contextlib.contextmanager
def defer_signals() -> Iterator[Signals]:
    """Note signals instead of dying of them. Repeats change nothing: schedulers and torchrun both send."""
    signals = Signals()
    previous = {}
    if threading.current_thread() is threading.main_thread():
        for number in _SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as it is under nohup
                previous[number] = signal.signal(number, lambda got, _: setattr(signals, "received", got))
    try:
        yield signals
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
