"""The names that readers recognise: of columns, and of a message's roles, keys and parts.

Keys are listed as `spell_key` writes them, so `toolUseId` is found as tool_use_id. tests/files/test_services.py shows
which service or trainer writes which.
"""

import functools
import re
import unicodedata
from collections.abc import Mapping


def invert(table: dict[str, str]) -> dict[str, str]:
    return {spelling: meaning for meaning, spellings in table.items() for spelling in spellings.split()}


# What --columns calls each part of a row, and the columns that play that part without being mapped.
COLUMNS = {
    "messages": ("messages", "conversations", "conversation", "chat", "dialog", "dialogue", "turns", "chat_messages"),
    "prompt": ("prompt", "instruction", "question", "query", "problem", "user", "human"),
    "completion": ("completion", "output", "response", "answer", "solution", "assistant", "outputs", "target"),
    "text": ("text", "txt"),
    "input": ("input", "context", "inputs"),
    "system": ("system", "system_prompt", "system_message"),
    "history": ("history",),
    "reasoning": ("reasoning", "reasoning_content"),
    "tools": ("tools", "functions"),
    "template_kwargs": ("chat_template_kwargs", "template_kwargs"),
}
# These count, in this order, only for a part that has no column above. Those for the messages, the prompt, the
# completion and the text are tried only if the columns above make no layout.
FALLBACK_COLUMNS = {
    "messages": ("contents", "interactions", "dialogs"),
    "prompt": ("input_text", "text_input", "message_1", "message", "article"),
    "completion": ("output_text", "message_2", "generation", "revision", "summary"),
    "text": ("content",),
    "system": ("system_instruction", "system_instructions", "preamble", "instructions"),
    "history": ("chat_history",),
    "reasoning": (
        "thinking", "think", "thought", "thoughts", "cot", "complex_cot", "long_cot", "chain_of_thought",
        "reasoning_trace", "thinking_process", "thinking_content", "thought_process",
    ),
    "tools": ("available_tools", "tool_config"),
}  # fmt: skip
PART_OF_COLUMN = {column: part for part, columns in COLUMNS.items() for column in columns}
PART_OF_ANY_COLUMN = PART_OF_COLUMN | {name: part for part, names in FALLBACK_COLUMNS.items() for name in names}
LABEL_COLUMNS = ("label", "category", "intent", "summary")
# The same for decision rows. Of two columns for one part, a layout's own comes first.
DECISION_COLUMNS = {
    "description": ("description", "question", "text", "query", "prompt", "sentence", "utterance", "input"),
    "context": ("context", "passage", "article"),
    "options": ("options", "choices", "candidates", "endings", "answers"),
    "label": ("label", "answer", "answerkey", "answer_key", "intent", "category", "class"),
    "language": ("language", "lang"),
    "source": ("source",),
    "cohort": ("cohort",),
}
PREFERENCE_COLUMNS = {
    "chosen": ("chosen", "preferred_output", "chosen_messages", "chosen_response", "response_chosen", "response_j"),
    "rejected": (
        "rejected", "non_preferred_output", "rejected_messages", "rejected_response", "response_rejected", "response_k",
    ),
    "label": ("label", "kto_tag"),
}  # fmt: skip
DEFAULT_SYSTEM = "--system_prompt"  # the key under which a row carries that option
ROLE_KEYS = ("role", "from", "speaker")

ACCOUNT_CHATS = ("chats", "left_chats")  # the keys of a whole Telegram account, each with a `list`


ROLES = invert({
    "system": "system",
    "developer": "developer",
    "user": "user human prompter",
    "assistant": "assistant gpt chatgpt model bot ai chatbot pretrain",
    "tool": "tool observation function function_response tool_response tool_result ipython",
    "call": "function_call tool_call",  # a reply's calls, listed as a message of their own
})  # fmt: skip

# Keys before the bar must agree if several are filled. Those after it count, in order, only if none before it does.
_KEYS = {
    "role": "role from speaker | author sender",
    "content": "content value text parts | refusal message utterance body tool_results",
    "reasoning": "reasoning_content reasoning thinking | tool_plan thought thoughts",
    "tool_calls": "tool_calls function_call |",
    "tool_call_id": "tool_call_id | tool_use_id call_id",
    "detail": "train_detail training_detail |",
    "reasoning_detail": "reasoning_train_detail reasoning_training_detail |",
    # One exchange, in a list of such.
    "prompt": "| prompt instruction question query user human",
    "completion": "| completion output response answer assistant gpt bot",
    # Parts of a message's content.
    "body": "| text value content summary",
    "call_id": "| call_id tool_use_id tool_call_id id",
    "arguments": "arguments parameters args input |",
    "result": "| content output outputs response result value",
}
KEYS = {name: tuple(tuple(half.split()) for half in spellings.split("|")) for name, spellings in _KEYS.items()}

# A part's kind is its `type`, or else the first of its keys that is listed here.
PARTS = invert({
    "text": "text input_text output_text refusal value content",
    "reasoning": "thinking reasoning reasoning_content reasoning_text summary_text",
    "call": "tool_use tool_call tool_calls function_call function",
    "result": "tool_result tool_response function_response function_call_output outputs",
    "data": "json document search_result resource",
    "tools": "tools",
    "unreadable": "redacted_thinking redacted_content",
})  # fmt: skip
FILES = ("inline_data", "file_data", "file", "input_file")
MEDIA = ("image", "audio", "video")
IMAGE_COLUMNS = ("images", "image", "image_path", "image_paths", "image_file", "image_url", "image_urls", "file_name")
IMAGE_PARTS = ("image", "image_url", "input_image")
# Of these keys of an image, the first that is filled counts.
IMAGE_KEYS = ("bytes", "base64", "data", "image", "image_url", "source", "path", "url")
# The blocks that a tool's result may hold, each with the keys that tell it from a tool's own data of that `type`.
BLOCKS = {
    "document": ("document", "source", "source_type"),
    "document_url": ("document_url",),
    "search_result": ("content",),
    "web_search_result": ("encrypted_content",),
    "resource": ("resource", "uri"),
    "resource_link": ("uri",),
    "reference": ("reference_ids",),
    "tool_reference": ("tool_name",),
    "browser_state": ("tabs",),
    "container_upload": ("file_id",),
    "thinking": ("thinking",),
    "file": ("file", "file_id", "file_data", "base64", "source_type"),
    "input_file": ("file_id", "file_data", "file_url"),
}
# What a service needs to carry a chat. It is no content, so no note lists it.
PLUMBING = frozenset(("type", "id", "index", "signature", "thought_signature", "cache_control", "cache_point"))
USUALLY_FALSE = frozenset(("is_error", "prefix", "thought"))  # so these are listed only if true

# Marks. Each holds a weight, or true or false for 1 and 0.
WEIGHTS = ("weight", "loss_weight", "loss_scale", "sample_weight", "loss_mask", "step_loss_mask", "kto_tag")
SWITCHES = ("train", "training", "trainable", "loss", "compute_loss", "output_with_loss")  # on a row, never a weight
INVERSE_SWITCHES = ("masked",)
MARKS = frozenset((*WEIGHTS, *SWITCHES, *INVERSE_SWITCHES))
PROMPT_MARKS = frozenset(("train", "training", "trainable", "loss_weight"))  # the others are defined for replies only
TOKEN_MASKS = ("completion_mask", "assistant_masks", "loss_mask", "attention_mask")  # beside input_ids

TOOL_LISTS = ("function_declarations", "tools")
SERVICE_TOOLS = ("connectors", "mcp_servers", "web_search_options")  # keys of a request that switch such tools on
SCHEMAS = ("input_schema", "parameters_json_schema")  # other names for a tool's `parameters`

# A table with a row for each message: its speakers, the chat that a row belongs to, and the order within that.
WHOLE_FILE = "whole_file"  # what --group_by takes, in place of a column, for a table that is one chat
MESSAGE_COLUMNS = ("role", "speaker", "content", "message")
SPEAKER_COLUMNS = ("from", "speaker", "author", "sender", "who", "direction", "actor", "participant")
SPEAKERS = frozenset((*ROLES, "agent", "customer", "client", "support", "operator", "visitor", "inbound", "outbound"))
CHAT_NOUNS = ("ticket", "conversation", "conv", "thread", "chat", "session", "dialog", "dialogue", "case", "call")
ORDER_COLUMNS = (
    "created_at", "created", "sent_at", "timestamp", "time", "datetime", "date", "turn", "turn_id", "turn_index", "seq",
    "sequence", "position", "order",
)  # fmt: skip


def normalise_name(name: object) -> str:
    """Spell a key or role one way: ' Tool Calls' and 'tool-calls' are tool_calls."""
    return "_".join(unicodedata.normalize("NFC", str(name)).replace("\ufeff", "").replace("-", " ").lower().split())


@functools.lru_cache(maxsize=4096)
def spell_key(name: object) -> str:
    """Like `normalise_name`, and toolCalls is tool_calls too."""
    return normalise_name(re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", str(name)))


def name_role(spelling: object, roles: Mapping[str, str]) -> str | None:
    """Return what a role means: by --roles, by its usual meaning, or else by what --roles says of `others`."""
    if not (name := normalise_name(spelling) if isinstance(spelling, str | int) else ""):
        return None
    own = {normalise_name(key): role for key, role in roles.items()}
    return own.get(name) or ROLES.get(name) or own.get("others")
