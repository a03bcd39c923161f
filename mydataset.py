"""Look at, freeze and protect training data, and encrypt or decrypt a model.

    python mydataset.py inspect train.jsonl --tokenizer_path HuggingFaceTB/SmolLM2-135M-Instruct
    python mydataset.py inspect --config demo
    python mydataset.py freeze train.jsonl --tokenizer_path HuggingFaceTB/SmolLM2-135M-Instruct --output_dir frozen
    python mydataset.py encrypt train.jsonl
    python mydataset.py decrypt train.jsonl.age
    python mydataset.py decrypt outputs/final --output plain

Each command takes --help. inspect and freeze take dpo.py's rows with --preferences, and decide.py's with --decisions.
inspect takes grpo.py's with --prompts.
For your own training loop: `from mydataset import SupervisedDataset`.
"""

import functools
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from shardtune.files.commands import run_decrypt, run_encrypt
from shardtune.grpo.options import InspectPromptsOptions
from shardtune.options.data import FreezeOptions
from shardtune.options.files import DecryptOptions, EncryptOptions
from shardtune.options.parse import parse_command, run_command
from shardtune.options.training import InspectRunOptions
from shardtune.preferences.options import FreezePairsOptions, InspectPairsOptions

if TYPE_CHECKING:
    from shardtune.data.dataset import SupervisedDataset

__all__ = ["SupervisedDataset", "main"]


def __getattr__(name: str) -> Any:
    """Import the dataset only when it is asked for. It brings torch, which would double the time of `encrypt`."""
    if name != "SupervisedDataset":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from shardtune.data.dataset import SupervisedDataset

    return SupervisedDataset


def run_on_rows(name: str, argv: Sequence[str]) -> None:
    """Run inspect or freeze, for the kind of row that the arguments name."""
    words = [word for word in argv if word not in ("--decisions", "--preferences")]
    if "--decisions" in argv:
        from shardtune.decisions import scorer as decisions  # its models take seconds to import

        return (decisions.run_inspect if name == "inspect" else decisions.run_freeze)(words)
    from shardtune.data import commands

    if name == "inspect" and "--prompts" in argv:
        from shardtune.grpo.rows import PromptFormat

        words = [word for word in words if word != "--prompts"]
        return commands.run_inspect(words, InspectPromptsOptions, PromptFormat.extend)
    if name == "inspect":
        return commands.run_inspect(words, InspectPairsOptions if "--preferences" in argv else InspectRunOptions)
    commands.run_freeze(words, FreezePairsOptions if "--preferences" in argv else FreezeOptions)


def encrypt(argv: Sequence[str]) -> None:
    if not os.path.isdir((options := parse_command(EncryptOptions, argv)).file):
        return run_encrypt(argv)
    from shardtune.run.convert import encrypt_folder  # with torch, which a file need not wait for

    encrypt_folder(options)


def decrypt(argv: Sequence[str]) -> None:
    if not os.path.isdir((options := parse_command(DecryptOptions, argv)).file):
        return run_decrypt(argv)
    from shardtune.run.convert import decrypt_folder

    decrypt_folder(options)


def main(argv: Sequence[object] | None = None) -> None:
    for_rows = {name: functools.partial(run_on_rows, name) for name in ("inspect", "freeze")}
    words = (sys.argv[1:] if argv is None else argv) or [""]  # no command is a mistake
    run_command({**for_rows, "encrypt": encrypt, "decrypt": decrypt}, words, __doc__)


if __name__ == "__main__":
    main()
