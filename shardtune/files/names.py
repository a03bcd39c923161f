"""The names that readers recognise: of columns, and of files."""

import functools
import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from shardtune.errors import UserError

# What --columns calls each part of a row, and the columns that play that part without being mapped.
COLUMNS = {
    "messages": ("messages", "conversations", "conversation", "chat", "dialog", "dialogue", "turns"),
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
ROW_PARTS = (*COLUMNS, "weight", "role", "content")  # the last two are keys of a message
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
    "chosen": ("chosen", "preferred_output", "chosen_messages", "chosen_response", "response_chosen"),
    "rejected": ("rejected", "non_preferred_output", "rejected_messages", "rejected_response", "response_rejected"),
    "label": ("label", "kto_tag"),
}
ROLE_KEYS = ("role", "from", "speaker")

FORMATS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".parquet": "arrow",
    ".arrow": "arrow",
}
WRAPPERS = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz", ".zip", ".age", ".enc")
_PAPERWORK = re.compile(
    r"(readme|licen[cs]e|notice|changelog|citation)(\.(md|txt|rst|cff))?|.*\.license"
    r"|dataset_infos?\.json|thumbs\.db|desktop\.ini|_success"
)


def normalise_name(name: object) -> str:
    """Spell a key or role one way: ' Tool Calls' and 'tool-calls' are tool_calls."""
    return "_".join(str(name).replace("\ufeff", "").replace("-", " ").lower().split())


@functools.lru_cache(maxsize=4096)
def spell_key(name: object) -> str:
    """Like `normalise_name`, and toolCalls is tool_calls too."""
    return normalise_name(re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", str(name)))


def split_name(path: str) -> tuple[str, str | None]:
    """Return a file's stem and format: 'a/val.jsonl.gz.age' gives ('val', 'json')."""
    name = PurePosixPath(PurePosixPath(path).name)
    while name.suffix.lower() in WRAPPERS:
        name = PurePosixPath(name.stem)
    kind = FORMATS.get(name.suffix.lower())
    return name.stem if kind else name.name, kind


def is_data_name(path: str) -> bool:
    return split_name(path)[1] is not None or path.lower().endswith(WRAPPERS)


def is_hidden(path: str) -> bool:
    return any(part.startswith((".", "~$", "__MACOSX")) and part != ".." for part in PurePosixPath(path).parts)


def is_paperwork(path: str) -> bool:
    """Return whether this is a README, a licence or another file that accompanies data."""
    return _PAPERWORK.fullmatch(PurePosixPath(path).name.lower()) is not None


def sort_naturally(paths: Iterable[str]) -> list[str]:
    """Sort part2 before part10, the same in every locale."""
    return sorted(paths, key=lambda path: (re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), path), path))


def pick_data_files(paths: Iterable[str], where: str, protected: bool = False) -> list[str]:
    """Choose among the files of a folder or archive. Only hidden files and paperwork may be passed over."""
    picked = sort_naturally(path for path in paths if not is_hidden(path) and not is_paperwork(path))
    if not picked:
        raise UserError(f"{where} holds no data files. Point at a file, or at a folder or archive that holds some.")
    for path in picked:
        if len(picked) > 1 and not is_data_name(path):
            raise UserError(
                f"{where} holds {'a file' if protected else path} that is of no known format. "
                "Take it out, or choose among unpacked files with a glob such as 'data/*.jsonl'."
            )
    return picked
