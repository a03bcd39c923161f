"""torchrun, with time for a clean stop, and without its own traceback when a rank has already said what is wrong."""

import logging
import os
import signal
import sys
from typing import Any

import torch
from torch.distributed import run
from torch.distributed.elastic.multiprocessing.api import PContext, RunProcsResult, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError


class RankReporter(logging.Filter):
    """Replaces torchrun's log lines about ending ranks with the two facts that no rank can report itself."""

    def __init__(self) -> None:
        super().__init__()
        self.sent: set[tuple[Any, Any]] = set()  # the (process id, signal) pairs that torchrun has sent

    def filter(self, record: logging.LogRecord) -> bool:
        text, values = str(record.msg), record.args if isinstance(record.args, tuple) else ()
        if text.startswith("Received %s death signal"):
            print(f"\n{signal.Signals(int(str(values[0]))).name}: waiting for the ranks to stop.", file=sys.stderr)
        elif text.startswith("Sending process"):
            self.sent.add((values[0], signal.Signals[str(values[1])]))
        elif text.startswith("Unable to shutdown process"):
            self.sent.add((values[0], signal.SIGKILL))
        return not text.startswith(("Received %s death signal", "failed (exitcode", "Sending process"))

    def name_killed_ranks(self, result: RunProcsResult | None) -> RunProcsResult | None:
        """Report each rank that died of a signal which torchrun did not send, and count it as the first failure.

        torchrun times failures to the second and gives a tie to the lowest rank, which may only have lost its peer.
        """
        if result is None:
            return None
        for rank, failure in result.failures.items():
            if (number := -failure.exitcode) > 0 and (failure.pid, number) not in self.sent:
                hint = ", as happens when the host runs out of memory" if number == signal.SIGKILL else ""
                print(f"\nLocal rank {rank} was killed by {failure.signal_name()}{hint}.", file=sys.stderr)
                failure.timestamp = 0
        return result


def main() -> None:
    num_ranks = os.environ.get("NPROC") or str(torch.cuda.device_count() or 1)
    seconds = os.environ.get("SHUTDOWN_TIMEOUT") or "900"
    arguments = ["--nproc-per-node", num_ranks, "--signals-to-handle", "SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1"]
    if "--shutdown-timeout" in run.get_args_parser().format_help():
        arguments += ["--shutdown-timeout", seconds]
    else:  # torch 2.11 has no option or variable for it, and would kill the ranks 30 s into their last save
        PContext.close.__defaults__ = (None, int(seconds))
    reporter, wait = RankReporter(), PContext.wait
    for name in ("agent.server", "multiprocessing"):
        logging.getLogger(f"torch.distributed.elastic.{name}.api").addFilter(reporter)
    # torchrun has no hook for an attempt that it restarts: its exception and events cover only the last attempt, and
    # its log names only the failure that it takes for the first. So this public method is wrapped.
    PContext.wait = lambda *args, **kwargs: reporter.name_killed_ranks(wait(*args, **kwargs))  # type: ignore[method-assign]
    try:
        run.run(run.parse_args([*arguments, *sys.argv[1:]]))
    except SignalException as stop:
        sys.exit(128 + stop.sigval)
    except ChildFailedError as error:
        status = error.get_first_failure()[1].exitcode
        sys.exit(status if status > 0 else 128 - status)


if __name__ == "__main__":
    main()
