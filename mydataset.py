"""Look at, freeze and protect training data.

    python mydataset.py inspect train.jsonl --tokenizer_path HuggingFaceTB/SmolLM2-135M-Instruct
    python mydataset.py inspect --config demo
    python mydataset.py freeze train.jsonl --tokenizer_path HuggingFaceTB/SmolLM2-135M-Instruct --output_dir frozen
    python mydataset.py encrypt train.jsonl
    python mydataset.py decrypt train.jsonl.age

Each command takes --help. With --decisions, inspect and freeze take the rows of decide.py.
For your own training loop: `from mydataset import SupervisedDataset`.
"""

import functools
import sys
from collections.abc import Callable, Sequence

from shardtune.cli import run_command
from shardtune.data.dataset import SupervisedDataset
from shardtune.files.commands import run_decrypt, run_encrypt
from shardtune.options import InspectRunOptions

__all__ = ["SupervisedDataset", "main"]


def run_on_rows(name: str, argv: Sequence[str]) -> None:
    """Run inspect or freeze, for the kind of row that the arguments name."""
    inspect: Callable[[Sequence[str]], None]
    if "--decisions" in argv:
        from shardtune.decisions import commands  # it brings transformers' models, which take seconds to import

        inspect = commands.run_inspect
    else:
        from shardtune.data import commands  # type: ignore[no-redef]

        inspect = functools.partial(commands.run_inspect, cls=InspectRunOptions)  # type: ignore[call-arg]
    {"inspect": inspect, "freeze": commands.run_freeze}[name]([word for word in argv if word != "--decisions"])


def main(argv: Sequence[str] | None = None) -> None:
    for_rows = {name: functools.partial(run_on_rows, name) for name in ("inspect", "freeze")}
    words = (sys.argv[1:] if argv is None else argv) or [""]  # no command is a mistake
    run_command({**for_rows, "encrypt": run_encrypt, "decrypt": run_decrypt}, words, __doc__)


if __name__ == "__main__":
    main()
