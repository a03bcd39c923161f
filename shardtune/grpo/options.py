"""The options of grpo.py."""

import dataclasses
from typing import ClassVar

from shardtune.errors import UserError
from shardtune.inference.reward_options import BUILT_IN, RewardOptions
from shardtune.options.parse import option
from shardtune.options.training import InspectRunOptions, TrainingOptions


@dataclasses.dataclass(kw_only=True)
class GrpoOptions(RewardOptions, TrainingOptions):
    """Those of sft.py, with the rewards and how replies are sampled. A batch counts prompts."""

    needs_reward: ClassVar = True
    default_lora_init: ClassVar = "standard"
    keeps_adapters_dropout: ClassVar = False  # it would set the model that trains apart from the one that sampled
    omitted: ClassVar = ("no_mask", "mask_mode", "last_turn_only", "overlong", "min_completion_tokens")
    first_in_help: ClassVar = (*TrainingOptions.first_in_help, "reward", "num_generations", "max_new_tokens", "beta")
    varying_defaults: ClassVar = {"learning_rate": "1e-06, or 1e-05 with --lora"}

    num_generations: int = option(8, "replies to each prompt, which are compared with each other", at_least=2)
    num_generations_eval: int = option(0, "replies sampled for a held-out prompt; 0 takes the greedy one", at_least=0)
    max_new_tokens: int = option(512, "the longest reply; one that is cut is scored and trained as it is", at_least=1)
    temperature: float = option(1.0, "divides the logits, in sampling and in the loss", above=0)
    beta: float = option(0.0, "the weight of the KL divergence from the model as the run began", at_least=0)
    sampling_batch_size: int = option(256, "the most replies that a rank generates at once", at_least=1)
    preformatted: bool = option(False, "continue a prompt that is a text as it stands, without the chat template")
    lora_r: int = option(16, "the adapter's rank", at_least=1)
    lora_dropout: float = option(0.0, "above 0, this also switches on the model's own dropout", at_least=0, below=1)

    def check(self) -> None:
        super().check()
        if self.needs_reward and not self.reward and not self.estimate:
            raise UserError(f"--reward is required: FILE.py:FUNCTION, or one of {', '.join(BUILT_IN)}.")
        if self.max_new_tokens >= self.max_length:
            raise UserError("--max_length counts a prompt and its reply, so it must be above --max_new_tokens.")
        if "learning_rate" not in self.given and not self.lora:
            self.learning_rate = 1e-6
        if self.max_eval_samples:
            self.notes.append("--per_device_eval_batch_size has no effect: evaluation takes --sampling_batch_size.")

    def describe_method(self) -> dict[str, str]:
        names = ("num_generations", "num_generations_eval", "max_new_tokens", "temperature", "beta")
        return {f"--{name}": str(getattr(self, name)) for name in names} | {
            "--reward": ",".join(name.rpartition(":")[2] for name in self.reward),  # a file may move
            "--reward_weights": str([float(weight) for weight in self.reward_weights] or [1.0] * len(self.reward)),
        }


@dataclasses.dataclass(kw_only=True)
class InspectPromptsOptions(InspectRunOptions, GrpoOptions):
    """Show the prompts that grpo.py would see, with each one's answer in the place of labels. It takes its options."""

    command_name: ClassVar = "inspect --prompts"
    needs_reward: ClassVar = False
