"""The options of draft.py, with each method's defaults, and of infer.py's commands for drafts."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, Literal

from shardtune.drafts.settings import DEFAULTS, DraftSettings
from shardtune.errors import UserError, suggest
from shardtune.inference.options import SamplingOptions
from shardtune.inference.serving_options import ServingOptions
from shardtune.options.config_file import name_program
from shardtune.options.data import DataOptions, FreezeOptions
from shardtune.options.parse import declared_fields, is_given, option, option_values
from shardtune.options.training import TrainingOptions

if TYPE_CHECKING:
    from shardtune.drafts.method import Method

MethodName = Literal["standalone", "eagle3", "dflash", "eagle", "medusa", "domino", "dflash_lora"]
_WARMUP = {"warmup_steps", "warmup_ratio"}  # the user's choice of either replaces a method's
_FOR_EVERY_METHOD = {"draft_model_path", "top_k", "top_p"}
_FOR_NEW_DRAFTS = {"draft_layers", "draft_config", "draft_vocab_size", "block_size", "mask_token"}


@dataclasses.dataclass(kw_only=True)
class DraftOptions(TrainingOptions, ServingOptions, DraftSettings):
    """The options of draft.py. Each method brings defaults of its own."""

    default_lora_init: ClassVar = "standard"
    omitted: ClassVar = (
        "mask_mode", "lora_init", "lora_tokens", "init_adapter", "load_in_4bit", "quantize_experts", "save_merged",
        "use_dora", "lora_modules_to_save", "freeze_parameters", "unfrozen_parameters", "eos_token", "added_tokens",
        "eval_generations", "eval_generation_tokens", "processor_kwargs", "image_folder",
    )  # fmt: skip
    takes_images: ClassVar = False
    varying_defaults: ClassVar = {
        name: "by the method"
        for defaults in DEFAULTS.values()
        for name, default in defaults.items()
        if default is not False and default not in (None, (), {}, getattr(DraftSettings, name, None))
    }

    method: MethodName = option(dataclasses.MISSING, "the kind of draft; each has its own defaults")
    model_name_or_path: str = option(dataclasses.MISSING, "the target: a Hub name, a folder, or an output of sft.py")
    lora: bool = option(False, "EAGLE-3: co-train a LoRA on the target, which is then exported as merged/")
    lora_target_modules: tuple[str, ...] = option((), "names of the target's linear layers to adapt")
    acceptance_steps: int | None = option(
        None,
        "steps between measuring real acceptance by decoding; 0 never does (default: at each evaluation)",
        at_least=0,
    )
    acceptance_prompts: int = option(8, "prompts to decode for that, from the first eval set", at_least=1)
    acceptance_tokens: int = option(64, "the most tokens to decode for each", at_least=2)
    teacher_dir: str | None = option(
        None, "take the target's states from `infer.py dump` processes that share this folder"
    )
    teacher_url: str | None = option(
        None, "take them from the vLLM server at this address; the run says how to start it"
    )
    teacher_timeout_seconds: float = option(120, "fail when no such process has been alive for this long", above=0)
    allow_other_top_k: bool = option(
        False, "train on a sparse teacher that was filtered otherwise than --top_k and --top_p"
    )

    @property
    def method_class(self) -> type["Method"]:
        from shardtune.drafts.methods import METHODS

        return METHODS[self.method]

    def check(self) -> None:
        defaults = DEFAULTS[self.method]
        for name, value in defaults.items():
            if self.given.isdisjoint(_WARMUP if name in _WARMUP else [name]):
                setattr(self, name, value)
        self._refuse_unused_settings()
        if self.method == "standalone":
            self.notes.append(f"For a small model that serves alone, not as a draft, use {name_program('distill')}.")
        if self.method == "dflash_lora":
            if not self.lora:
                raise UserError("This method's draft is an adapter, so it cannot do without --lora.")
            self.init_adapter = self.draft_model_path
            if "min_completion_tokens" not in self.given:
                self.min_completion_tokens = 2 * (self.block_size or 0)
        super().check()
        weights = self.loss_weights
        _ = self.tap_numbers  # which refuses bad ones
        if not weights or ("regression" in weights and "regression" not in defaults["losses"]):
            raise UserError("--losses needs a loss with a weight above 0, and regression is only for --method eagle.")
        if self.batching == "tree":
            raise UserError("A draft's own rows share no tokens. Use --batching auto, under which its target's do.")
        if self.lora and self.find_base():
            raise UserError(
                "The target is an adapter, and this run would add a second. Give its merged/ as the target."
            )
        if not self.lora and (names := {"draft_only_steps", "preservation_weight"} & self.given):
            raise UserError(f"--{min(names)} steers the co-training of the target, so it needs --lora.")

    def _refuse_unused_settings(self) -> None:
        for name in sorted((declared_fields(DraftSettings).keys() | {"lora"}) & self.given - _FOR_EVERY_METHOD):
            if name not in DEFAULTS[self.method] and getattr(self, name) is not False:
                takers = ", ".join(other for other in DEFAULTS if name in DEFAULTS[other])
                is_student = (name, self.method) == ("lora", "standalone")
                fix = f"{name_program('distill')} trains a LoRA student." if is_student else "Drop it."
                raise UserError(f"--{name} is not for --method {self.method}, only for: {takers}. {fix}")
            if name in _FOR_NEW_DRAFTS and self.draft_model_path and not self.draft_random_init:
                raise UserError(
                    f"--{name} shapes a new draft, and --draft_model_path brings its own. Drop one of them."
                )

    def check_with_torch(self) -> None:
        super().check_with_torch()
        if self.cp_size > 1 and not self.method_class.splits_context:
            raise UserError(f"--cp_size is only for the EAGLE methods: {self.method} needs whole sequences. Drop it.")

    def describe_method(self) -> dict[str, str]:
        values, free = option_values(self), ["draft_model_path", "lookahead"]
        if self.method == "eagle3" and not self.freeze_embeddings:  # its older checkpoints do not record that
            free.append("freeze_embeddings")
        names = [
            name for name in declared_fields(DraftSettings) if name in self.method_class.defaults or "top_" in name
        ]
        return {f"--{name}": str(values[name]) for name in ("method", *names) if name not in free}


@dataclasses.dataclass(kw_only=True)
class SpeculateOptions(SamplingOptions, DataOptions, ServingOptions):  # type: ignore[misc]
    """Decode with a draft, and report its acceptance and the speed-up over the target alone."""

    command_name: ClassVar = "speculate"
    omitted: ClassVar = (
        "last_turn_only", "no_mask", "mask_mode", "min_completion_tokens", "eos_token", "added_tokens",
        "processor_kwargs", "image_folder",
    )  # fmt: skip
    takes_images: ClassVar = False

    model_name_or_path: str = option(dataclasses.MISSING, "the target: a Hub name, a folder, or an output of sft.py")
    draft_model_path: str = option(dataclasses.MISSING, "an export of draft.py, a published draft, or a small model")
    dataset: tuple[str, ...] = option(
        dataclasses.MISSING, "chats; each row's messages before its last reply are a prompt"
    )
    max_new_tokens: int = option(128, "the longest reply", at_least=2)
    num_prompts: int | None = option(None, "decode only the first this many rows", at_least=1)
    lookahead: int | None = option(None, "tokens proposed in a round (default: by the method)", at_least=1)
    tree: tuple[str, ...] = option((), "Medusa and DFlash: verify this many candidates at each position, as in 3,2,1")
    json: bool = option(False, "print only one JSON object")

    def check(self) -> None:
        super().check()
        self.last_turn_only = True
        if not self.dataset:
            raise UserError("--dataset is empty. Name at least one file.")
        are_widths = all(width.isdecimal() and 1 <= int(width) <= 32 for width in self.tree)
        if not are_widths or (self.tree and self.lookahead):
            raise UserError("--tree takes numbers from 1 to 32, such as 3,2,1, and its length replaces --lookahead.")


@dataclasses.dataclass(kw_only=True)
class ProducerOptions(ServingOptions):
    """Stream the target's states to a running draft.py."""

    command_name: ClassVar = "dump"

    teacher_dir: str | None = option(None, "write no dump, but answer the draft.py that is given this same folder")
    micro_batch_tokens: int | None = option(None, "tokens in one forward pass", at_least=1)


@dataclasses.dataclass(kw_only=True)
class DumpOptions(ProducerOptions, FreezeOptions):
    """Write the target's states or top-k policy for a dataset, to train on as `draft.py --train_dataset FOLDER`.

    The same command goes on after an interruption. With --teacher_dir, stream the states to a running draft.py instead.
    """

    command_name: ClassVar = "dump"
    positional_name: ClassVar = ""
    omitted: ClassVar = ("streaming", "shuffle_buffer", "mask_mode", "eos_token", "added_tokens")

    method: tuple[str, ...] = option((), "keep the taps that these methods read by default, such as eagle3,dflash")
    taps: tuple[str, ...] = option((), "further hidden states to keep, where N is the input of layer N")
    top_k: int | None = option(None, "write the target's likeliest tokens in place of its states", at_least=1)
    top_p: float = option(0.95, "with --top_k: keep those that make up this much probability", above=0)
    temperature: float = option(1.0, "with --top_k: the temperature of that policy", above=0)
    shard_tokens: int = option(32768, "tokens in a shard, which is the most that an interruption loses", at_least=1)
    dry_run: bool = option(False, "print the size, and exit")

    def check(self) -> None:
        super().check()
        if unfit := [name for name in self.method if name not in DEFAULTS or name == "dflash_lora"]:
            name = unfit[0]
            raise UserError(f"--method {name} does not train from a dump.{suggest(name, DEFAULTS.keys() - {name})}")
        if self.top_k and (self.taps or set(self.method) - {"standalone"}):
            raise UserError("--top_k keeps no states, so it serves only --method standalone. Drop it, or --taps.")
        if not (self.top_k or self.taps or self.method):
            raise UserError("Say what to keep: --method for a draft's usual states, --taps, or --top_k for the policy.")
        if not self.top_k and (names := {"top_p", "temperature"} & self.given):
            raise UserError(f"--{min(names)} filters the policy, so it needs --top_k.")


def choose_dump_options(argv: Sequence[str]) -> type[ProducerOptions]:
    return ProducerOptions if is_given("teacher_dir", argv) else DumpOptions
