"""How the services and trainers spell the roles, keys and parts of a message.

tests/files/test_services.py shows who writes which.
Keys are listed as `spell_key` writes them, so `toolUseId` is found as tool_use_id.
"""


def _invert(table: dict[str, str]) -> dict[str, str]:
    return {spelling: meaning for meaning, spellings in table.items() for spelling in spellings.split()}


CHAT_ROLES = ("system", "developer", "user", "assistant", "tool")
ROLES = _invert({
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
PARTS = _invert({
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
SPEAKER_COLUMNS = ("from", "speaker", "author", "sender", "who", "direction", "actor", "participant")
SPEAKERS = frozenset((*ROLES, "agent", "customer", "client", "support", "operator", "visitor", "inbound", "outbound"))
CHAT_NOUNS = ("ticket", "conversation", "conv", "thread", "chat", "session", "dialog", "dialogue", "case", "call")
ORDER_COLUMNS = (
    "created_at", "created", "sent_at", "timestamp", "time", "datetime", "date", "turn", "turn_id", "turn_index", "seq",
    "sequence", "position", "order",
)  # fmt: skip
