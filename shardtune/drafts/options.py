"""The options of draft.py: the shared ones with each method's defaults, and what cannot go together."""

import dataclasses
from pathlib import Path
from typing import ClassVar, Literal

from shardtune.cli import declared_fields, option, option_values
from shardtune.drafts.method import Method
from shardtune.drafts.methods import METHODS
from shardtune.drafts.settings import DraftSettings
from shardtune.drafts.teachers.dump import MANIFEST, read_manifest
from shardtune.errors import UserError
from shardtune.options import TrainingOptions
from shardtune.serving.load import ServingOptions

MethodName = Literal["standalone", "eagle3", "dflash", "eagle", "medusa", "domino", "dflash_lora"]
_FOR_EVERY_METHOD = {"draft_model_path", "top_k", "top_p"}
_FOR_NEW_DRAFTS = {"draft_layers", "draft_config", "draft_vocab_size", "block_size", "mask_token"}


def take_defaults(settings: DraftSettings, method: type[Method]) -> None:
    given = settings.given | (
        {"warmup_steps", "warmup_ratio"} if {"warmup_steps", "warmup_ratio"} & settings.given else set()
    )
    for name, value in method.defaults.items():
        if name not in given:
            setattr(settings, name, value)


@dataclasses.dataclass(kw_only=True)
class DraftOptions(TrainingOptions, ServingOptions, DraftSettings):
    default_lora_init: ClassVar = "standard"
    omitted: ClassVar = (
        "mask_mode", "lora_init", "lora_tokens", "init_adapter", "load_in_4bit", "quantize_experts", "save_merged",
        "use_dora", "lora_modules_to_save", "freeze_parameters", "unfrozen_parameters", "eos_token", "added_tokens",
    )  # fmt: skip
    varying_defaults: ClassVar = {
        name: "by the method"
        for method in METHODS.values()
        for name, default in method.defaults.items()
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
    teacher_timeout_seconds: float = option(120, "fail when no such process has been alive for this long", above=0)
    allow_other_top_k: bool = option(
        False, "train on a sparse teacher that was filtered otherwise than --top_k and --top_p"
    )

    @property
    def method_class(self) -> type[Method]:
        return METHODS[self.method]

    def check(self) -> None:
        method = self.method_class
        take_defaults(self, method)
        for name in sorted((declared_fields(DraftSettings).keys() | {"lora"}) & self.given - _FOR_EVERY_METHOD):
            if name not in method.defaults and getattr(self, name) is not False:
                takers = ", ".join(other for other, cls in METHODS.items() if name in cls.defaults)
                raise UserError(f"--{name} is not for --method {self.method}, only for: {takers}. Drop it.")
            if name in _FOR_NEW_DRAFTS and self.draft_model_path and not self.draft_random_init:
                raise UserError(
                    f"--{name} shapes a new draft, and --draft_model_path brings its own. Drop one of them."
                )
        method.check_options(self)
        if (folder := Path(next(iter(self.train_dataset), "")).expanduser()).joinpath(MANIFEST).exists():
            self.max_length = self.max_length if "max_length" in self.given else read_manifest(folder)["max_length"]
        super().check()
        weights, _ = self.loss_weights, self.tap_numbers
        if not weights or ("regression" in weights and "regression" not in method.defaults["losses"]):
            raise UserError("--losses needs a loss with a weight above 0, and regression is only for --method eagle.")
        for name in (name for name in ("top_p", "base_loss_start") if getattr(self, name) > 1):
            raise UserError(f"--{name} must be at most 1, not {getattr(self, name)}.")
        if self.batching == "tree":
            raise UserError("Drafts train on rows that share no tokens. Use --batching auto, packed or padded.")
        if self.cp_size > 1 and not method.splits_context:
            raise UserError(f"--cp_size is only for the EAGLE methods: {self.method} needs whole sequences. Drop it.")
        if self.lora and self.find_base():
            raise UserError(
                "The target is an adapter, and this run would add a second. Give its merged/ as the target."
            )
        for name in sorted({"draft_only_steps", "preservation_weight"} & self.given) if not self.lora else ():
            raise UserError(f"--{name} steers the co-training of the target, so it needs --lora.")

    def describe_method(self) -> dict[str, str]:
        values, free = option_values(self), ("draft_model_path", "lookahead")
        names = [
            name for name in declared_fields(DraftSettings) if name in self.method_class.defaults or "top_" in name
        ]
        return {f"--{name}": str(values[name]) for name in ("method", *names) if name not in free}
