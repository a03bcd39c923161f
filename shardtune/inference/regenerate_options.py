"""The options of `infer.py regenerate`."""

import dataclasses
from typing import ClassVar

from shardtune.errors import UserError
from shardtune.inference.options import SamplingOptions
from shardtune.inference.reward_options import RewardOptions
from shardtune.inference.serving_options import ServingOptions
from shardtune.options.data import DataOptions
from shardtune.options.parse import option


@dataclasses.dataclass(kw_only=True)
class RegenerateOptions(RewardOptions, SamplingOptions, DataOptions, ServingOptions):  # type: ignore[misc]
    """Write a model's own replies to prompts and chats, or the best by a reward. The same command resumes."""

    command_name: ClassVar = "regenerate"
    omitted: ClassVar = (
        "max_length", "preformatted", "no_mask", "mask_mode", "overlong", "min_completion_tokens", "cache_dir",
        "num_proc", "text_rows", "eos_token", "added_tokens",
    )  # fmt: skip
    varying_defaults: ClassVar = {"temperature": "0, or 1 for several generations"}

    dataset: tuple[str, ...] = option(dataclasses.MISSING, "bare prompts, or chats in any layout that training reads")
    output: str = option(dataclasses.MISSING, "the JSONL file to write; .age is added if the input is protected")
    num_generations: int = option(1, "replies to each prompt, of which the best by --reward is written", at_least=1)
    pairs: bool = option(False, "write the best and the worst reply as a preference pair, for dpo.py")
    last_turn_only: bool = option(False, "rewrite only the last reply of each conversation, as --reward always does")
    batch_size: int = option(32, "replies generated at once", at_least=1)
    part_rows: int = option(256, "rows saved at a time, which is the most that an interruption loses", at_least=1)

    def check(self) -> None:
        super().check()
        if self.pairs and self.num_generations == 1:
            raise UserError("--pairs needs replies to choose from. Add --num_generations 8, say, and a --reward.")
        if self.num_generations > 1:
            if not self.reward:
                raise UserError("--num_generations needs a --reward to choose among the replies. Add one.")
            if "temperature" not in self.given:
                self.temperature = 1.0
            if not self.temperature:
                raise UserError("At --temperature 0 all of --num_generations are the same reply. Raise it.")
