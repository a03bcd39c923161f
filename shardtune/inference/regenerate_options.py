"""The options of `infer.py regenerate`."""

import dataclasses
from typing import ClassVar

from shardtune.inference.options import SamplingOptions
from shardtune.inference.serving_options import ServingOptions
from shardtune.options.data import DataOptions
from shardtune.options.parse import option


@dataclasses.dataclass(kw_only=True)
class RegenerateOptions(SamplingOptions, DataOptions, ServingOptions):  # type: ignore[misc]
    """Rewrite each reply with the model's own, for a draft to learn. The same command goes on after an interruption."""

    command_name: ClassVar = "regenerate"
    omitted: ClassVar = (
        "max_length", "preformatted", "no_mask", "mask_mode", "overlong", "min_completion_tokens", "cache_dir",
        "num_proc", "text_rows", "eos_token", "added_tokens",
    )  # fmt: skip

    dataset: tuple[str, ...] = option(dataclasses.MISSING, "chats, in any layout that training reads")
    output: str = option(dataclasses.MISSING, "the JSONL file to write; .age is added if the input is protected")
    last_turn_only: bool = option(False, "rewrite only the last reply of each conversation")
    batch_size: int = option(32, "conversations generated at once", at_least=1)
    part_rows: int = option(256, "rows saved at a time, which is the most that an interruption loses", at_least=1)
