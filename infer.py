"""Use what was trained.

    python infer.py chat --model_name_or_path outputs/final
    python infer.py chat --model_name_or_path outputs/final --prompt "Where is the station?"
    python infer.py chat --model_name_or_path outputs/final --tools tools.json --messages earlier.json
    python infer.py chat --model_name_or_path OWNER/ADAPTER
    python infer.py evaluate --model_name_or_path outputs/final --dataset val.jsonl
    python infer.py evaluate --model_name_or_path outputs/final --held_out --against BASE --max_new_tokens 128
    python infer.py merge --model_name_or_path outputs/final --output_dir merged
    python infer.py score --model_name_or_path outputs/final --dataset decisions.jsonl
    python infer.py regenerate --model_name_or_path TARGET --dataset chats.jsonl --output own.jsonl
    python infer.py speculate --model_name_or_path TARGET --draft_model_path outputs/final --dataset chats.jsonl
    python infer.py dump --model_name_or_path TARGET --train_dataset own.jsonl --method eagle3 --output_dir states

`python infer.py COMMAND --help` lists a command's options.
To score in your own program: `from infer import load_scorer`.
"""

from collections.abc import Sequence

from shardtune.decisions.scorer import load_scorer, run_score
from shardtune.drafts.evaluate import run_speculate
from shardtune.drafts.teachers.dump import run_dump
from shardtune.inference.chat import run_chat as chat
from shardtune.inference.evaluate import run_evaluate
from shardtune.inference.merge import run_merge
from shardtune.inference.regenerate import run_regenerate
from shardtune.options.parse import run_command
from shardtune.run.hardware import keep_freed_memory
from shardtune.world import World

__all__ = ["load_scorer", "main"]


COMMANDS = {
    "chat": chat,
    "evaluate": run_evaluate,
    "merge": run_merge,
    "score": run_score,
    "speculate": run_speculate,
    "regenerate": run_regenerate,
    "dump": run_dump,
}


def main(argv: Sequence[object] | None = None) -> None:
    keep_freed_memory(World())
    run_command(COMMANDS, argv, __doc__)


if __name__ == "__main__":
    main()
