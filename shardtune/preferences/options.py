"""The options of tuning on preferences."""

import dataclasses
from typing import Any, ClassVar, Literal

from shardtune.files.spellings import PREFERENCE_COLUMNS
from shardtune.options.data import DataOptions, FreezeOptions
from shardtune.options.files import ROW_PARTS
from shardtune.options.parse import option
from shardtune.options.training import InspectRunOptions, TrainingOptions

_LOSSES_OF = {  # the losses that each option belongs to
    "simpo_gamma": ("simpo",),
    "label_smoothing": ("dpo", "simpo", "orpo"),
    "length_normalize": ("dpo", "ipo"),
    "desirable_weight": ("kto",),
    "undesirable_weight": ("kto",),
    "ref_model_name_or_path": ("dpo", "ipo", "kto"),
}


@dataclasses.dataclass(kw_only=True)
class PairOptions(DataOptions):
    sequences_at_once: ClassVar = 2
    row_parts: ClassVar = (*ROW_PARTS, *PREFERENCE_COLUMNS)
    more_columns: ClassVar = tuple(name for names in PREFERENCE_COLUMNS.values() for name in names)
    omitted: ClassVar[tuple[str, ...]] = ("preformatted", "no_mask", "mask_mode", "text_rows", "group_by", "order_by")

    columns: dict[str, Any] = option({}, "as for sft.py, with the further parts chosen, rejected and label")


@dataclasses.dataclass(kw_only=True)
class PreferenceOptions(PairOptions, TrainingOptions):
    """The options of dpo.py."""

    default_lora_init: ClassVar = "standard"
    keeps_adapters_dropout: ClassVar = False  # it would set the policy apart from its reference
    varying_defaults: ClassVar = {"beta": "0.1, or 2 for simpo", "sft_weight": "0, or 1 for orpo"}

    loss_type: Literal["dpo", "sigmoid", "ipo", "simpo", "orpo", "kto"] = option("dpo", "sigmoid is dpo by TRL's name")
    beta: float = option(0.1, "the scale of the rewards; IPO's tau, and the weight of ORPO's odds ratio", above=0)
    simpo_gamma: float = option(0.5, "SimPO's margin, subtracted after scaling by --beta", at_least=0)
    label_smoothing: float = option(
        0.0, "the assumed share of pairs that are the wrong way round", at_least=0, below=0.5
    )
    sft_weight: float = option(0.0, "the weight of the chosen reply's mean cross-entropy", at_least=0)
    length_normalize: bool = option(False, "divide each reward by its reply's tokens, as TRL does for ipo")
    desirable_weight: float = option(1.0, "KTO's weight of a desirable reply", at_least=0)
    undesirable_weight: float = option(1.0, "KTO's weight of an undesirable reply", at_least=0)
    ref_model_name_or_path: str | None = option(
        None, "a model or an adapter to take as the reference (default: the model as the run begins)"
    )
    ref_revision: str | None = option(
        None, "its branch, tag or commit on the Hub (default: main; a resumed run or an adapter keeps its own)"
    )
    lora_r: int = option(16, "the adapter's rank", at_least=1)
    lora_dropout: float = option(0.0, "above 0, this also switches on the model's own dropout", at_least=0, below=1)

    @property
    def uses_reference(self) -> bool:
        return self.loss_type in _LOSSES_OF["ref_model_name_or_path"]

    def check(self) -> None:
        super().check()
        if self.loss_type == "sigmoid":
            self.loss_type = "dpo"
        if self.loss_type == "simpo" and "beta" not in self.given:
            self.beta = 2.0
        if self.loss_type == "orpo" and "sft_weight" not in self.given:
            self.sft_weight = 1.0
        for name, losses in _LOSSES_OF.items():
            if self.loss_type not in losses and getattr(self, name) != getattr(PreferenceOptions, name):
                self.notes.append(f"--{name} has no effect: it is for --loss_type {' or '.join(losses)}.")
                setattr(self, name, getattr(PreferenceOptions, name))
        if self.ref_revision and not self.ref_model_name_or_path:
            self.notes.append("--ref_revision has no effect without --ref_model_name_or_path.")
        if self.loss_type == "ipo" and "length_normalize" not in self.given:
            self.notes.append(
                "ipo sums each reply's tokens, as its paper does. For TRL's mean, add --length_normalize."
            )
        if self.max_eval_samples:
            self.notes.append("--per_device_eval_batch_size has no effect: evaluation batches as training does.")

    def describe_method(self) -> dict[str, str]:
        values = {name: getattr(self, name) for name in ("loss_type", "beta", "sft_weight", *_LOSSES_OF)}
        values["ref_model_name_or_path"] = bool(self.ref_model_name_or_path)  # it may move: its weights are compared
        return super().describe_method() | {f"--{name}": str(value) for name, value in values.items()}


@dataclasses.dataclass(kw_only=True)
class InspectPairsOptions(InspectRunOptions, PreferenceOptions):
    """Show what dpo.py would see: counts, lengths, and both sides of the first rows. It takes dpo.py's options."""

    command_name: ClassVar = "inspect --preferences"


@dataclasses.dataclass(kw_only=True)
class FreezePairsOptions(PairOptions, FreezeOptions):
    """Tokenise preference rows once into train and validation splits, for dpo.py's `--train_dataset FOLDER`."""

    command_name: ClassVar = "freeze --preferences"
