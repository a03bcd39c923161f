"""Use what was trained.

    python infer.py chat --model_name_or_path outputs/final
    python infer.py chat --model_name_or_path outputs/final --prompt "Where is the station?"
    python infer.py score --model_name_or_path outputs/final --dataset decisions.jsonl

`python infer.py COMMAND --help` lists a command's options.
To score in your own program: `from infer import load_scorer`.
"""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

from shardtune.cli import option, parse_options
from shardtune.data.options import DataOptions
from shardtune.data.tokenizer import load_chat_format
from shardtune.decisions.commands import run_score
from shardtune.decisions.scorer import load_scorer
from shardtune.errors import UserError, exit_on_user_error, suggest
from shardtune.serving.chat import SamplingOptions, stream_reply
from shardtune.serving.load import ServingOptions, load_trained

__all__ = ["load_scorer", "main"]


@dataclasses.dataclass(kw_only=True)
class ChatOptions(SamplingOptions, ServingOptions):
    prompt: str | None = option(None, "answer this and exit, instead of reading messages from standard input")
    system: str | None = option(None, "a system prompt")
    sample_format: str = option("auto", "as in training; an export brings the format that it was trained with")
    template_kwargs: dict[str, Any] = option({}, "arguments of the chat template, such as enable_thinking=false")


def chat(argv: Sequence[str]) -> None:
    """Talk to a model or an adapter. /reset starts a new conversation, and /exit or Ctrl-D leaves."""
    options = parse_options(ChatOptions, argv, chat.__doc__, command="chat")
    model = load_trained(options)
    data_options = DataOptions(
        sample_format=options.sample_format,
        template_kwargs=options.template_kwargs,
        trust_remote_code=options.trust_remote_code,
    )
    chat_format = load_chat_format(options.find_tokenizer(), data_options)
    if chat_format.added_token_ids:
        raise UserError(f"{options.model_name_or_path} was not trained with a chat format. Fine-tune it first.")
    opening = [{"role": "system", "content": options.system}] if options.system else []
    if options.prompt is not None:
        stream_reply(model, chat_format, [*opening, {"role": "user", "content": options.prompt}], options)
        return
    messages, is_typed = list(opening), sys.stdin.isatty()
    if is_typed:
        print(chat.__doc__, file=sys.stderr)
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


def main(argv: Sequence[str] | None = None) -> None:
    commands = {"chat": chat, "score": run_score}
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    with exit_on_user_error():
        if name in ("-h", "--help"):
            print(__doc__)
        elif name not in commands:
            raise UserError(f"{name} is none of the commands: {', '.join(commands)}.{suggest(name, commands)}")
        else:
            commands[name](arguments)


if __name__ == "__main__":
    main()
