"""The options of decision rows, and of training on them."""

import dataclasses
import re
from typing import Any, ClassVar, Literal

from shardtune.errors import UserError
from shardtune.files.spellings import DECISION_COLUMNS
from shardtune.inference.serving_options import ServingOptions
from shardtune.options.data import DataOptions, FreezeOptions, Length
from shardtune.options.parse import option
from shardtune.options.training import InspectRunOptions, TrainingOptions


@dataclasses.dataclass(kw_only=True)
class DecisionOptions(DataOptions):
    sequences_at_once: ClassVar = 2  # a branch, and room for more on the same trunk
    row_parts: ClassVar = tuple(DECISION_COLUMNS)
    more_columns: ClassVar = tuple(name for names in DECISION_COLUMNS.values() for name in names)
    omitted: ClassVar[tuple[str, ...]] = (
        "sample_format", "template_kwargs", "reasoning", "preformatted", "last_turn_only", "no_mask", "mask_mode",
        "min_completion_tokens", "text_rows", "roles", "group_by", "order_by", "eos_token", "added_tokens",
        "processor_kwargs", "image_folder", "system_prompt", "dataset_options",
    )  # fmt: skip

    columns: dict[str, Any] = option(
        {},
        f"which columns hold a row's parts, as in description=Text,label=Thema. Parts: {', '.join(DECISION_COLUMNS)}",
    )
    max_length: Length = option(
        "auto", "the most tokens in a branch: description, option list and one option", at_least=8
    )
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
    """The options of decide.py."""

    default_lora_init: ClassVar = "standard"
    omitted: ClassVar = (*DecisionOptions.omitted, "eval_generations", "eval_generation_tokens")


@dataclasses.dataclass(kw_only=True)
class ScorerOptions(DecisionOptions, ServingOptions):
    omitted: ClassVar = (
        *DecisionOptions.omitted, "no_option_list", "num_options", "seed", "skip_bad_rows", "cache_dir", "num_proc",
    )  # fmt: skip

    max_length: int = option(None, "the most tokens in a branch (default: as in training)", at_least=8)
    overlong: str = option(
        "truncate", "a longer group has the end of its description cut (truncate), or fails (refuse)"
    )  # type: ignore[assignment]
    micro_batch_tokens: int | None = option(None, "tokens in one forward pass", at_least=1)

    def check(self) -> None:
        if self.overlong not in ("truncate", "refuse"):
            raise UserError(f"--overlong takes truncate|refuse, not {self.overlong!r}: each row gets an answer.")
        self.max_length = self.max_length or DecisionOptions.max_length  # until `Scorer` reads the training's
        super().check()


@dataclasses.dataclass(kw_only=True)
class ScoreOptions(ScorerOptions):
    """Pick an option for each row. Where rows have labels, the metrics follow on standard error."""

    command_name: ClassVar = "score"

    dataset: tuple[str, ...] = option(dataclasses.MISSING, "decision rows, with or without labels")
    json: bool = option(False, "print only one JSON line per row, with selected and probabilities")


@dataclasses.dataclass(kw_only=True)
class InspectDecisionsOptions(DecisionOptions, InspectRunOptions):
    """Show what decide.py would see: counts, lengths, and the first groups."""

    command_name: ClassVar = "inspect --decisions"

    json: bool = option(False, "print only one JSON line per row, with its branches and label")


@dataclasses.dataclass(kw_only=True)
class FreezeDecisionsOptions(DecisionOptions, FreezeOptions):
    """Tokenise decision rows once into train and validation splits, for decide.py's `--train_dataset FOLDER`."""

    command_name: ClassVar = "freeze --decisions"
