"""Use what was trained.

    python infer.py chat --model_name_or_path outputs/final
    python infer.py chat --model_name_or_path outputs/final --prompt "Where is the station?"
    python infer.py merge --model_name_or_path outputs/final --output_dir merged
    python infer.py score --model_name_or_path outputs/final --dataset decisions.jsonl
    python infer.py regenerate --model_name_or_path TARGET --dataset chats.jsonl --output own.jsonl
    python infer.py speculate --model_name_or_path TARGET --draft_model_path outputs/final --dataset chats.jsonl
    python infer.py dump --model_name_or_path TARGET --train_dataset own.jsonl --method eagle3 --output_dir states

`python infer.py COMMAND --help` lists a command's options.
To score in your own program: `from infer import load_scorer`.
"""

import sys
from collections.abc import Sequence

from shardtune.cli import parse_command, run_command
from shardtune.data.options import DataOptions
from shardtune.decisions.commands import run_score
from shardtune.decisions.scorer import load_scorer
from shardtune.drafts.speculate import run_speculate
from shardtune.drafts.teachers.command import run_dump
from shardtune.serving.chat import load_served_format, stream_reply
from shardtune.serving.load import load_trained
from shardtune.serving.merge import run_merge
from shardtune.serving.options import ChatOptions
from shardtune.serving.regenerate import run_regenerate

__all__ = ["load_scorer", "main"]


def chat(argv: Sequence[str]) -> None:
    options = parse_command(ChatOptions, argv)
    model = load_trained(options)
    data_options = DataOptions(
        sample_format=options.sample_format,
        template_kwargs=options.template_kwargs,
        trust_remote_code=options.trust_remote_code,
    )
    chat_format = load_served_format(options, data_options)
    opening = [{"role": "system", "content": options.system}] if options.system else []
    if options.prompt is not None:
        stream_reply(model, chat_format, [*opening, {"role": "user", "content": options.prompt}], options)
        return
    messages, is_typed = list(opening), sys.stdin.isatty()
    if is_typed:
        print(ChatOptions.__doc__, file=sys.stderr)
    while True:
        try:
            text = input("> " if is_typed else "").strip()
        except EOFError:
            return
        if text == "/exit":
            return
        if text == "/reset":
            messages = list(opening)
        elif text:
            messages.append({"role": "user", "content": text})
            messages.append({"role": "assistant", "content": stream_reply(model, chat_format, messages, options)})


COMMANDS = {
    "chat": chat,
    "merge": run_merge,
    "score": run_score,
    "speculate": run_speculate,
    "regenerate": run_regenerate,
    "dump": run_dump,
}


def main(argv: Sequence[str] | None = None) -> None:
    run_command(COMMANDS, argv, __doc__)


if __name__ == "__main__":
    main()
