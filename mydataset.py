"""Look at, freeze and protect training data.

    python mydataset.py inspect train.jsonl --tokenizer_path HuggingFaceTB/SmolLM2-135M-Instruct
    python mydataset.py inspect --config demo
    python mydataset.py freeze train.jsonl --tokenizer_path HuggingFaceTB/SmolLM2-135M-Instruct --output_dir frozen
    python mydataset.py encrypt train.jsonl
    python mydataset.py decrypt train.jsonl.age

Each command takes --help. inspect and freeze take dpo.py's rows with --preferences, and decide.py's with --decisions.
For your own training loop: `from mydataset import SupervisedDataset`.
"""

import functools
import sys
from collections.abc import Sequence

from shardtune.data.dataset import SupervisedDataset
from shardtune.files.commands import run_decrypt, run_encrypt
from shardtune.options.data import FreezeOptions
from shardtune.options.parse import run_command
from shardtune.options.training import InspectRunOptions
from shardtune.preferences.options import FreezePairsOptions, InspectPairsOptions

__all__ = ["SupervisedDataset", "main"]


def run_on_rows(name: str, argv: Sequence[str]) -> None:
    """Run inspect or freeze, for the kind of row that the arguments name."""
    words = [word for word in argv if word not in ("--decisions", "--preferences")]
    if "--decisions" in argv:
        from shardtune.decisions import scorer as decisions  # its models take seconds to import

        return (decisions.run_inspect if name == "inspect" else decisions.run_freeze)(words)
    from shardtune.data import commands

    if name == "inspect":
        return commands.run_inspect(words, InspectPairsOptions if "--preferences" in argv else InspectRunOptions)
    commands.run_freeze(words, FreezePairsOptions if "--preferences" in argv else FreezeOptions)


def main(argv: Sequence[str] | None = None) -> None:
    for_rows = {name: functools.partial(run_on_rows, name) for name in ("inspect", "freeze")}
    words = (sys.argv[1:] if argv is None else argv) or [""]  # no command is a mistake
    run_command({**for_rows, "encrypt": run_encrypt, "decrypt": run_decrypt}, words, __doc__)


if __name__ == "__main__":
    main()
