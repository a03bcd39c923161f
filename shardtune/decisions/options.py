"""The options of decision rows, and of training on them."""

import dataclasses
import re
from typing import Any, ClassVar, Literal

from shardtune.cli import option
from shardtune.data.options import DataOptions
from shardtune.errors import UserError
from shardtune.files.names import DECISION_COLUMNS
from shardtune.options import TrainingOptions


@dataclasses.dataclass(kw_only=True)
class DecisionOptions(DataOptions):
    row_parts: ClassVar = tuple(DECISION_COLUMNS)
    more_columns: ClassVar = tuple(name for names in DECISION_COLUMNS.values() for name in names)
    omitted: ClassVar[tuple[str, ...]] = (
        "sample_format", "template_kwargs", "reasoning", "preformatted", "last_turn_only", "no_mask", "mask_mode",
        "min_completion_tokens", "text_rows", "roles", "group_by", "order_by", "eos_token", "added_tokens",
    )  # fmt: skip

    columns: dict[str, Any] = option(
        {},
        f"which columns hold a row's parts, as in description=Text,label=Thema. Parts: {', '.join(DECISION_COLUMNS)}",
    )
    max_length: int = option(1024, "the most tokens in a branch: description, option list and one option", at_least=8)
    overlong: Literal["truncate", "drop", "refuse"] = option(  # type: ignore[assignment]
        "truncate", "a group over --max_length has the end of its description cut, is dropped, or is a bad row"
    )
    no_option_list: bool = option(False, "show each branch only its own option, as for a reranker's long candidates")
    num_options: str | None = option(
        None, "options to sample for each row of a text/label table: a number, or a range such as 2-8 (default: all)"
    )
    labels_file: str | None = option(
        None, "a text/label table's options, one a line (default: the table's distinct labels)"
    )

    @property
    def option_range(self) -> tuple[int, int] | None:
        if self.num_options is None:
            return None
        match = re.fullmatch(r"([0-9]+)(?:-([0-9]+))?", self.num_options)
        if not match or not 2 <= int(match[1]) <= int(match[2] or match[1]):
            raise UserError(f"--num_options takes a number from 2 up, or a range such as 2-8, not {self.num_options}.")
        return int(match[1]), int(match[2] or match[1])

    def check(self) -> None:
        super().check()
        _ = self.option_range


@dataclasses.dataclass(kw_only=True)
class DecideOptions(DecisionOptions, TrainingOptions):
    default_lora_init: ClassVar = "standard"
