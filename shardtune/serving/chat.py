"""Generate one reply, in the context that training used."""

import dataclasses
import sys
from typing import Any

import torch
import transformers

from shardtune.cli import Options, option
from shardtune.data.options import DataOptions
from shardtune.data.template import TemplateFailure
from shardtune.data.tokenizer import ChatFormat
from shardtune.data.turns import TurnCutter
from shardtune.errors import UserError
from shardtune.models.load import count_positions


@dataclasses.dataclass(kw_only=True)
class SamplingOptions(Options):
    max_new_tokens: int = option(512, "the longest reply", at_least=1)
    temperature: float = option(0.0, "0 always takes the likeliest token", at_least=0)
    top_p: float = option(1.0, "sample among the likeliest tokens that make up this much probability", above=0)
    seed: int | None = option(None, "makes sampling repeatable", at_least=0)

    def check(self) -> None:
        super().check()
        if self.top_p > 1:
            raise UserError(f"--top_p must be at most 1, not {self.top_p}.")


def stream_reply(model: Any, chat_format: ChatFormat, messages: list[dict[str, str]], options: SamplingOptions) -> str:
    """Print the reply as it is generated, and return it."""
    tokenizer = chat_format.tokenizer
    try:
        as_text, _ = TurnCutter(chat_format, DataOptions()).prepare(messages, None)  # a typed marker opens no turn
        prompt_ids = chat_format.text.encode(chat_format.template.render(as_text, prompt=True))
    except TemplateFailure as error:
        raise UserError(f"The chat template refuses this conversation ({error}).") from None
    room = (count_positions(model) or sys.maxsize) - len(prompt_ids)
    if room < 1:
        raise UserError(f"The conversation fills the model's {count_positions(model)} positions. Start a shorter one.")
    inherited = model.generation_config.eos_token_id
    stop_ids = [*chat_format.stop_token_ids, *([inherited] if isinstance(inherited, int) else inherited or [])]
    sampling = {"temperature": options.temperature, "top_p": options.top_p, "top_k": 0} if options.temperature else {}
    if options.seed is not None:
        torch.manual_seed(options.seed)
    input_ids = torch.tensor([prompt_ids], device=model.device)
    reply_ids = model.generate(
        input_ids=input_ids,
        attention_mask=torch.ones_like(input_ids),
        max_new_tokens=min(options.max_new_tokens, room),
        do_sample=bool(sampling),
        eos_token_id=stop_ids,
        pad_token_id=stop_ids[0],
        use_cache=True,
        streamer=transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
        **sampling,
    )[0, len(prompt_ids) :]
    if int(reply_ids[-1]) not in stop_ids:
        print(f"(cut after {len(reply_ids)} tokens; see --max_new_tokens)", file=sys.stderr)
    return tokenizer.decode(reply_ids, skip_special_tokens=True)
