"""The options that name rewards, which grpo.py and `infer.py regenerate` share."""

import dataclasses
import math
import os
import re

from shardtune.errors import UserError, suggest
from shardtune.options.parse import Options, option

BUILT_IN = ("exact_match", "last_number", "tool_call_match")


@dataclasses.dataclass(kw_only=True)
class RewardOptions(Options):
    reward: tuple[str, ...] = option((), f"what scores a reply: FILE.py:FUNCTION as in TRL, or {', '.join(BUILT_IN)}")
    reward_weights: tuple[str, ...] = option((), "a number for each reward; a reply's score is their weighted sum")

    def check(self) -> None:
        super().check()
        for name in self.reward:
            if name not in BUILT_IN and not re.fullmatch(r".+:\w+", name):
                raise UserError(
                    f"--reward takes FILE.py:FUNCTION, MODULE:FUNCTION or one of {', '.join(BUILT_IN)}, not {name}."
                    + suggest(name, BUILT_IN)
                )
            if (file := name.rpartition(":")[0]).endswith(".py") and not os.path.isfile(os.path.expanduser(file)):
                raise UserError(f"--reward {name}: there is no file {file}. A relative path starts at {os.getcwd()}.")
            if self.reward.count(name) > 1:
                raise UserError(f"--reward names {name} twice. Name it once, and weigh it with --reward_weights.")
        if self.reward_weights and len(self.reward_weights) != len(self.reward):
            raise UserError(f"--reward_weights needs one number for each of the {len(self.reward)} in --reward.")
        try:
            is_finite = all(math.isfinite(float(weight)) for weight in self.reward_weights)
        except ValueError:
            is_finite = False
        if not is_finite:
            raise UserError(f"--reward_weights takes finite numbers, not {','.join(self.reward_weights)}.")
