"""Look at, freeze and protect training data.

    python mydataset.py inspect train.jsonl --tokenizer_path HuggingFaceTB/SmolLM2-135M-Instruct
    python mydataset.py freeze train.jsonl --tokenizer_path HuggingFaceTB/SmolLM2-135M-Instruct --output_dir frozen
    python mydataset.py encrypt train.jsonl
    python mydataset.py decrypt train.jsonl.age

Each command takes --help. With --decisions, inspect and freeze take the rows of decide.py.
For your own training loop: `from mydataset import SupervisedDataset`.
"""

import sys
from collections.abc import Sequence

from shardtune.data.commands import run_freeze, run_inspect
from shardtune.data.dataset import SupervisedDataset
from shardtune.errors import UserError, exit_on_user_error, suggest
from shardtune.files.commands import run_decrypt, run_encrypt

__all__ = ["SupervisedDataset", "main"]

COMMANDS = {"inspect": run_inspect, "freeze": run_freeze, "encrypt": run_encrypt, "decrypt": run_decrypt}


def main(argv: Sequence[str] | None = None) -> None:
    with exit_on_user_error():
        command, *arguments = (sys.argv[1:] if argv is None else argv) or [""]
        if command in ("-h", "--help"):
            print(__doc__)
        elif command in ("inspect", "freeze") and "--decisions" in arguments:
            from shardtune.decisions import commands  # it brings transformers' models, which take seconds to import

            arguments.remove("--decisions")
            (commands.run_inspect if command == "inspect" else commands.run_freeze)(arguments)
        elif command in COMMANDS:
            COMMANDS[command](arguments)
        else:
            raise UserError(f"Start with a command: {', '.join(COMMANDS)}.{suggest(command, COMMANDS)}")


if __name__ == "__main__":
    main()
