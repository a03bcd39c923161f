"""Generate replies, in the context that training used."""

import sys
from typing import Any

import torch

from shardtune.data.options import DataOptions
from shardtune.data.template import Message, TemplateFailure, Tools
from shardtune.data.tokenizer import ChatFormat, load_chat_format
from shardtune.data.turns import TurnCutter
from shardtune.errors import UserError
from shardtune.fastpath.token_losses import TokenLosses
from shardtune.models.parts import count_positions, list_end_ids
from shardtune.serving.options import SamplingOptions, ServingOptions


def encode_prompt(
    chat_format: ChatFormat, cutter: TurnCutter, messages: list[Message], tools: Tools = None
) -> list[int]:
    try:
        as_text, tools = cutter.prepare(messages, tools)  # a typed marker opens no turn
        return chat_format.text.encode(cutter.template.render(as_text, tools, prompt=True))
    except TemplateFailure as error:
        raise UserError(f"The chat template refuses this conversation ({error}).") from None


def list_stop_ids(model: Any, chat_format: ChatFormat) -> list[int]:
    return [*chat_format.stop_token_ids, *list_end_ids(model.generation_config)]


def load_served_format(options: ServingOptions, data_options: DataOptions) -> ChatFormat:
    chat_format = load_chat_format(options.find_tokenizer(), data_options, revision=options.tokenizer_revision)
    if chat_format.added_token_ids:
        raise UserError(f"{options.model_name_or_path} was not trained with this chat format. Fine-tune it first.")
    return chat_format


def generate(
    model: Any, prompts: list[list[int]], stop_ids: list[int], options: SamplingOptions, streamer: Any = None
) -> list[list[int]]:
    """Return each prompt's reply, padded with a stop token. The options replace the model's own sampling settings."""
    width, pad = max(map(len, prompts)), stop_ids[0]
    inner, device = (model.model, model.world.device) if isinstance(model, TokenLosses) else (model, model.device)
    input_ids = torch.tensor([[pad] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
    sampling = {"temperature": options.temperature, "top_p": options.top_p, "top_k": 0} if options.temperature else {}
    return model.generate(
        input_ids=input_ids,
        attention_mask=input_ids.new_tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]),
        max_new_tokens=min(options.max_new_tokens, (count_positions(inner) or sys.maxsize) - width),
        eos_token_id=stop_ids,
        pad_token_id=pad,
        use_cache=True,
        streamer=streamer,
        do_sample=bool(sampling),
        repetition_penalty=1.0,
        **sampling,
    )[:, width:].tolist()
