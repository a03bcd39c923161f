"""What an adapter records of its training, so that whatever loads it again gets the model that was trained.

peft's config cannot say that the base was in 4 bits or had another config, nor give dropout to only some layers. Where
one of those holds, shardtune.json stands beside it, with the options' names and values.
"""

import json
from pathlib import Path
from typing import Any

from shardtune.errors import BAD_JSON, UserError, explain_errors

FORMAT_VERSION = 1
_RECORD = "shardtune.json"


def write_adapter_record(values: dict[str, Any], folder: Path) -> None:
    if values:
        (folder / _RECORD).write_text(json.dumps({"format_version": FORMAT_VERSION, **values}, indent=2) + "\n")


def read_adapter_record(folder: str | Path) -> dict[str, Any]:
    """Return the options that the adapter in `folder` records. Any other folder, or a Hub name, records none."""
    config, record = Path(folder, "adapter_config.json"), Path(folder, _RECORD)
    if not config.exists():
        return {}
    with explain_errors(f"The adapter {folder} is damaged", "Copy it again.", BAD_JSON):
        values = {"lora_dropout": dict(json.loads(config.read_bytes())).get("lora_dropout") or 0.0}
        if record.exists():
            values |= json.loads(record.read_bytes())
            if (version := values.pop("format_version")) > FORMAT_VERSION:
                raise UserError(f"{record} has format version {version}. Upgrade shardtune to use it.")
    return values
