"""The options of infer.py's commands on language models."""

import dataclasses
import os
from typing import Any, ClassVar, Literal

from shardtune.errors import UserError
from shardtune.files.spellings import PREFERENCE_COLUMNS
from shardtune.inference.serving_options import ServingOptions
from shardtune.options.data import CleaningOptions, Length
from shardtune.options.files import ROW_PARTS, PasswordOptions
from shardtune.options.parse import Options, declared_fields, option


@dataclasses.dataclass(kw_only=True)
class SamplingOptions(Options):
    max_new_tokens: int = option(512, "the longest reply", at_least=1)
    temperature: float = option(0.0, "0 takes the likeliest token; no repetition penalty applies", at_least=0)
    top_p: float = option(
        1.0, "sample among the likeliest tokens that make up this much probability", above=0, at_most=1
    )
    seed: int | None = option(None, "makes sampling repeatable", at_least=0)


@dataclasses.dataclass(kw_only=True)
class ChatOptions(PasswordOptions, SamplingOptions, ServingOptions):
    """Talk to a model or an adapter. /tool RESULT answers a call, /reset starts again, and /exit or Ctrl-D leaves."""

    command_name: ClassVar = "chat"

    prompt: str | None = option(None, "answer this and exit, instead of reading messages from standard input")
    image: tuple[str, ...] = option((), "files of pictures, comma-separated, that open the first question")
    system: str | None = option(None, "a system prompt")
    tools: str | None = option(None, "a JSON file of the tools' schemas")
    messages: str | None = option(
        None, "a file of earlier turns: a list of messages, or one chat of the training data, with its tools"
    )
    sample_format: str = option("auto", "as in training; an export brings the format that it was trained with")
    template_kwargs: dict[str, Any] = option({}, "arguments of the chat template, such as enable_thinking=false")
    processor_kwargs: dict[str, Any] = option({}, "settings of the image processor; an export brings its run's")

    def check(self) -> None:
        super().check()
        for path in self.image:
            if not os.path.isfile(os.path.expanduser(path)):
                raise UserError(f"--image {path} is no file. Name one on this machine; a comma starts the next.")


@dataclasses.dataclass(kw_only=True)
class EvaluateOptions(CleaningOptions, ServingOptions):
    """Give loss, token accuracy, what is learnt by heart, how pairs are ranked, and how often replies match."""

    command_name: ClassVar = "evaluate"
    omitted: ClassVar = ("mask_mode", "seed")
    row_parts: ClassVar = (*ROW_PARTS, "chosen", "rejected", "label")
    more_columns: ClassVar = (*PREFERENCE_COLUMNS["chosen"], *PREFERENCE_COLUMNS["rejected"])
    # These describe the machine and not the rows, so --held_out never takes them from the run.
    local: ClassVar = ("tokenizer_path", "trust_remote_code", "askpass", "password_file", "cache_dir", "num_proc")
    reward_options: ClassVar = ("loss_type", "beta", "length_normalize")
    varying_defaults: ClassVar = {"beta": "0.1, or 2 for simpo"}

    dataset: tuple[str, ...] = option(
        (), "anything that --eval_dataset takes; with --held_out, where its files now are"
    )
    held_out: bool | str = option(
        False, "take an eval set, with its data options, from the run that holds the model, or from the one named"
    )
    eval_set: str | None = option(None, "which of the run's, or train (default: validation, else the first)")
    max_length: Length = option("auto", "the most tokens in a sequence; auto is the models' positions", at_least=2)
    max_rows: int | None = option(None, "take only the first so many rows", at_least=1)
    list_rows: bool = option(False, "print where each row stands in its file, and evaluate nothing")
    num_shown: int = option(5, "how many rows each list shows, such as that of the highest losses", at_least=0)
    verbatim_tokens: int = option(20, "so many labels on end, all predicted, count towards verbatim_rate", at_least=1)
    against: str | None = option(None, "a second model or adapter to compare with, such as the base")
    against_revision: str | None = option(
        None, "its commit on the Hub (default: the one that was trained on, if known)"
    )
    loss_type: Literal["dpo", "sigmoid", "ipo", "simpo", "orpo", "kto"] = option(
        "dpo", "for pairs in --dataset: give the rewards that dpo.py logs under this loss"
    )
    beta: float = option(0.1, "the scale of those rewards", above=0)
    length_normalize: bool = option(False, "divide each of those rewards by its reply's tokens")
    max_new_tokens: int | None = option(
        None, "also generate each reply, greedily and up to this long, and match it with the data's", at_least=1
    )
    batch_size: int = option(64, "replies generated at once", at_least=1)
    micro_batch_tokens: int | None = option(None, "tokens in one forward pass", at_least=1)
    output: str | None = option(None, "a JSONL file for each row's metrics and replies; protected data adds .age")
    json: bool = option(False, "print only one JSON object")

    def check(self) -> None:
        super().check()
        if not self.dataset and not self.held_out:
            raise UserError("Name the rows: --dataset FILE, or --held_out RUN for those that a run evaluated on.")
        for name, needed in (("eval_set", "held_out"), ("against_revision", "against")):
            if getattr(self, name) and not getattr(self, needed):
                raise UserError(f"--{name} needs --{needed}.")
        if self.loss_type == "simpo" and "beta" not in self.given:
            self.beta = 2.0
        if self.length_normalize and self.loss_type not in ("dpo", "sigmoid", "ipo"):
            raise UserError(f"--length_normalize is for --loss_type dpo or ipo, not {self.loss_type}. Remove it.")
        of_any_run = {*declared_fields(CleaningOptions), *self.reward_options} - {*self.local, "image_folder"}
        of_the_run = self.given & of_any_run
        if self.held_out and of_the_run:
            raise UserError(f"--held_out reads the rows as the run did, so it takes no --{min(of_the_run)}. Remove it.")


@dataclasses.dataclass(kw_only=True)
class MergeOptions(PasswordOptions, ServingOptions):
    """Merge a LoRA adapter into its base, on the CPU. The result is a plain transformers model, with its tokenizer."""

    command_name: ClassVar = "merge"
    omitted: ClassVar = ("dtype",)

    model_name_or_path: str = option(dataclasses.MISSING, "a peft adapter's folder or Hub name")
    output_dir: str = option(dataclasses.MISSING, "a new folder for the merged model")
    save_dtype: Literal["auto", "bf16", "fp16", "fp32"] = option("auto", "the merged model's type; auto is the base's")
    encrypt_weights: bool | None = option(None, "encrypt the result (default: if the adapter or its base is encrypted)")
    template_kwargs: dict[str, Any] = option(
        {}, "arguments of the chat template, for the Modelfile (default: those of the run that holds the adapter)"
    )
    system_prompt: str | None = option(
        None, "the Modelfile's system prompt for a chat that has none (default: likewise)"
    )
