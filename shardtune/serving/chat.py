"""The prompt and the stop tokens of a reply, as training had them."""

from typing import Any

from shardtune.data.options import DataOptions
from shardtune.data.template import Message, TemplateFailure, Tools
from shardtune.data.tokenizer import ChatFormat, load_chat_format
from shardtune.data.turns import TurnCutter
from shardtune.errors import UserError
from shardtune.models.parts import list_end_ids
from shardtune.serving.options import ServingOptions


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
