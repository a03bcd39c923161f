"""Options for the model, its fast path, its memory and LoRA, and those that an adapter records of its training."""

import dataclasses
import json
import logging
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from shardtune.errors import BAD_JSON, UserError, explain_errors, summarise
from shardtune.options.hub_adapters import fetch_adapter
from shardtune.options.parse import Options, declared_fields, option

if TYPE_CHECKING:
    import torch

Switch = Literal["auto", "on", "off"]
MODEL_PATHS = (
    "model_name_or_path", "tokenizer_path", "base_model", "draft_model_path", "init_adapter",
    "teacher_model_name_or_path", "ref_model_name_or_path",
)  # fmt: skip
_ADAPTER_PATHS = {  # the options that may name an adapter, each with that of its revision
    "model_name_or_path": "revision", "teacher_model_name_or_path": "teacher_revision", "draft_model_path": "",
    "ref_model_name_or_path": "ref_revision", "against": "against_revision", "init_adapter": "",
}  # fmt: skip
_NO_COMMAS = "Correct it. A comma starts the next one."
FORMAT_VERSION = 1
_RECORD = "shardtune.json"
_RECORDED = ("lora_dropout", "load_in_4bit", "quantize_experts", "config_overrides")


@dataclasses.dataclass(kw_only=True)
class LoadOptions(Options):
    takes_adapter: ClassVar[bool] = False  # as its model

    model_name_or_path: str = option(dataclasses.MISSING, "a Hugging Face model name, or a folder")
    revision: str | None = option(
        None, "the model's branch, tag or commit on the Hub (default: main; a resumed run or an adapter keeps its own)"
    )
    trust_remote_code: bool = option(False, "run Python code that comes with the model or tokenizer")
    config_overrides: dict[str, Any] = option({}, "changes to the model's config, as KEY=VALUE,... or JSON")
    dtype: Literal["auto", "bf16", "fp16", "fp32"] = option(
        "auto", "the compute type; auto is bf16 on GPUs that have it, fp16 on others, and fp32 on the CPU"
    )
    has_images: bool = False  # whether the data has any, which is known once that is read

    def __post_init__(self) -> None:
        for name in MODEL_PATHS:  # no shell has seen a config file's ~
            if path := getattr(self, name, None):
                setattr(self, name, os.path.expanduser(path))
        self._fetch_adapters()

    def _fetch_adapters(self) -> None:
        """Replace each adapter's Hub name by its folder. A revision is the adapter's, unless the name has its own."""
        for name, revision_name in _ADAPTER_PATHS.items():
            if not (path := getattr(self, name, None)) or (name == "model_name_or_path" and not self.takes_adapter):
                continue
            folder = fetch_adapter(path, getattr(self, revision_name, None), may_be_model=name != "init_adapter")
            setattr(self, name, folder)
            if folder != path and revision_name and "@" not in path:
                setattr(self, revision_name, None)  # from here on it is the base's, which the adapter records
        if "@" in (path := getattr(self, "tokenizer_path", None) or ""):  # as a run records that of --init_adapter
            vars(self)["tokenizer_path"] = fetch_adapter(path)

    def check(self) -> None:
        super().check()
        if self.revision and Path(self.model_name_or_path, "config.json").exists():
            self.notes.append(f"--revision has no effect: {self.model_name_or_path} is a folder.")

    @property
    def tokenizer_revision(self) -> str | None:
        """A tokenizer from elsewhere has none of the model's commits."""
        return self.revision if getattr(self, "tokenizer_path", None) in (None, self.model_name_or_path) else None

    def compute_dtype(self, device: "torch.device") -> "torch.dtype":
        from shardtune.world import choose_dtype

        return choose_dtype(self.dtype, device)


@dataclasses.dataclass(kw_only=True)
class FastPathOptions(Options):
    attn_impl: Literal["auto", "flash_attention_2", "flex_attention", "sdpa", "eager"] = option(
        "auto", "the attention kernel; flash_attention_2 is PyTorch's own and needs no flash-attn package"
    )
    batching: Literal["auto", "tree", "packed", "padded"] = option(
        "auto", "tree computes shared prefixes once; auto takes the first of the three that passes the self-check"
    )
    liger: Switch = option("auto", "Liger's GPU kernels for norms, MLPs, RoPE and the loss")
    compile: bool = option(False, "compile each decoder layer with torch.compile")

    def wants_liger(self, device: "torch.device") -> bool:
        can_run = device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1"
        if self.liger == "on" and not can_run:
            raise UserError("--liger on needs a GPU. Use --liger auto, which leaves it off on the CPU.")
        return self.liger != "off" and can_run


@dataclasses.dataclass(kw_only=True)
class MemoryOptions(Options):
    sequences_at_once: ClassVar[int] = 1  # of --max_length, that memory must have room for

    micro_batch_tokens: int | None = option(
        None, "tokens in one forward pass on one rank (default: by free memory)", at_least=1
    )
    cpu_offload: Switch = option("auto", "keep weights, gradients and Adam's state in host memory")
    activation_checkpointing: Switch | int | str = option(
        "auto", "recompute all layers, none, this many, or those of a type such as linear_attention", at_least=0
    )
    tiled_mlp: Switch = option("auto", "for long rows: recomputed layers run their MLP on a part of the tokens at once")
    activation_offloading: Switch = option("auto", "for long rows: recomputed layers keep their inputs in host memory")
    reshard: Switch = option(
        "auto", "free each layer's gathered weights after use; off gathers and reduces once a step, in more memory"
    )
    shard_size: int | None = option(
        None, "shard over this many ranks, such as a node's, and replicate across them (default: all)", at_least=1
    )
    cp_size: int = option(1, "split each sequence over this many ranks", at_least=1)


@dataclasses.dataclass(kw_only=True)
class ModelOptions(MemoryOptions, FastPathOptions, LoadOptions):
    default_lora_init: ClassVar[Any] = "olora"
    keeps_adapters_dropout: ClassVar[bool] = True  # that of --init_adapter
    knows_other_trainers: ClassVar = True
    decided_by: ClassVar = dict.fromkeys(("lora_r", "lora_alpha", "use_rslora", "use_dora"), "init_adapter")

    fp16: bool = option(False, "the same as --dtype fp16")
    optim: Literal["adamw", "adamw_8bit", "muon"] = option(
        "adamw", "adamw_8bit keeps Adam's state in 8 bits; muon takes the layers' matrices, and leaves AdamW the rest"
    )
    freeze_parameters: tuple[str, ...] = option((), "regular expressions: freeze each weight whose name has a match")
    unfrozen_parameters: tuple[str, ...] = option((), "regular expressions: freeze each weight whose name has none")

    lora: bool = option(False, "train a LoRA adapter and freeze the model")
    load_in_4bit: bool = option(False, "QLoRA: keep the frozen layers in 4 bits (NF4), by bitsandbytes")
    quantize_experts: bool = option(True, "whether --load_in_4bit covers fused experts, which are faster in 16 bits")
    lora_r: int = option(128, "the adapter's rank", at_least=1)
    lora_expert_r: int | None = option(
        None,
        "its rank on each routed expert of a mixture, at the same scale (default: --lora_r over the number of experts "
        "that a token uses)",
        at_least=1,
    )
    lora_alpha: float = option(32, "the adapter's output is scaled by alpha / r", above=0)
    lora_dropout: float = option(0.05, "dropout on the adapter's input", at_least=0, below=1)
    lora_init: Literal["auto", "standard", "olora", "pissa"] = option(
        "auto",
        "how the adapter starts; auto is olora in sft.py and distill.py, else standard. "
        "olora and pissa export at twice the rank",
    )
    lora_target_modules: tuple[str, ...] = option(
        (), "names of the linear layers to adapt, those of experts too (default: every one but the head)"
    )
    lora_target_parameters: tuple[str, ...] = option(
        (), "names of the fused expert weights to adapt, or none (default: those that --lora_target_modules covers)"
    )
    use_rslora: bool = option(False, "rank-stabilised LoRA: scale by alpha / sqrt(r)")
    use_dora: bool = option(False, "DoRA: also train the length of each row of an adapted weight")
    lora_modules_to_save: tuple[str, ...] = option(
        (), "names of modules that train whole beside the adapter, such as embed_tokens,lm_head"
    )
    lora_tokens: tuple[str, ...] = option(
        (), "tokens whose embedding and head rows also train; new and never-trained chat tokens always do"
    )
    init_adapter: str | None = option(
        None,
        "start from this adapter's folder or Hub name, with its rank, targets, dropout, tokenizer and base's commit, "
        "and a fresh optimizer; implies --lora",
    )

    @property
    def adam_bytes(self) -> int:
        """Of the optimizer's state for each trained value. Muon keeps 4 fewer for its matrices."""
        return 2 if self.optim == "adamw_8bit" else 8

    def check(self) -> None:
        super().check()
        if self.fp16:
            if self.dtype not in ("auto", "fp16"):
                raise UserError(f"--fp16 contradicts --dtype {self.dtype}. Give one of them.")
            self.dtype = "fp16"
        if self.cpu_offload == "on" and self.reshard == "off":
            raise UserError("--reshard off would hold on the GPU what --cpu_offload on moves off it. Drop one of them.")
        for name in ("tiled_mlp", "activation_offloading"):
            if getattr(self, name) == "on" and self.activation_checkpointing in ("off", 0):
                self.notes.append(f"--{name} has no effect: it is for recomputed layers, and there are none.")
        for name in ("freeze_parameters", "unfrozen_parameters"):
            for pattern in getattr(self, name):
                with explain_errors(f"--{name} {pattern} is no regular expression", _NO_COMMAS, (re.error,)):
                    re.compile(pattern)
        for name in ("use_rslora", "use_dora"):
            if getattr(self, name) and not (self.lora or self.init_adapter):
                self.notes.append(f"Without --lora, --{name} has no effect.")
        if self.init_adapter:
            targets = {"lora_target_modules", "lora_target_parameters", "lora_expert_r", "lora_modules_to_save"}
            for name in sorted(targets & self.given):
                self.notes.append(f"--{name} has no effect: --init_adapter brings its own targets.")
            if self.lora_init in ("olora", "pissa"):
                self.notes.append(f"--lora_init {self.lora_init} has no effect: --init_adapter is the start.")
            self.lora, self.lora_init = True, "standard"
            for name, value in self.read_adapter_defaults(self.init_adapter).items():
                if name not in self.given and name in declared_fields(type(self)):
                    setattr(self, name, value)
        if self.lora_alpha % 1 == 0:  # peft and serving engines expect an integer
            self.lora_alpha = int(self.lora_alpha)
        if self.lora_init == "auto":
            self.lora_init = self.default_lora_init
        if not self.lora and (unused := sorted(name for name in self.given if name.startswith("lora_"))):
            flags, verb = " and --".join(unused), "has" if len(unused) == 1 else "have"
            self.notes.append(f"warning: Without --lora, --{flags} {verb} no effect. Add --lora to train an adapter.")
        if self.cp_size > 1 and self.batching not in ("auto", "packed"):
            raise UserError(f"--cp_size splits packed rows, so it cannot take --batching {self.batching}.")
        if self.load_in_4bit and not self.lora:
            raise UserError("A 4-bit base cannot change, so --load_in_4bit needs --lora.")

    def read_adapter_defaults(self, folder: str) -> dict[str, Any]:
        """Return the options that --init_adapter goes on with, unless they are given."""
        values = read_adapter_record(folder)
        if not self.keeps_adapters_dropout:
            values.pop("lora_dropout", None)
        if Path(folder, "tokenizer_config.json").exists():  # with the template and the tokens that it was trained on
            values["tokenizer_path"] = folder
        return values

    def check_with_torch(self) -> None:
        super().check_with_torch()
        if self.load_in_4bit:
            import_bitsandbytes("--load_in_4bit")
        if self.optim == "adamw_8bit":
            import_bitsandbytes("--optim adamw_8bit")

    def check_hardware(self, device_type: str, num_ranks: int) -> None:
        if self.attn_impl in ("flash_attention_2", "flex_attention") and device_type != "cuda":
            raise UserError(f"--attn_impl {self.attn_impl} needs a GPU to train. Use --attn_impl auto.")
        for name, size in (("shard_size", self.shard_size), ("cp_size", self.cp_size)):
            if num_ranks % (size or 1):
                raise UserError(f"--{name} {size} must divide the number of ranks, {num_ranks}.")


def write_adapter_record(values: dict[str, Any], folder: Path) -> None:
    """Write shardtune.json, with the options that peft's config cannot hold: 4 bits, overrides, uneven dropout."""
    if values:
        (folder / _RECORD).write_text(json.dumps({"format_version": FORMAT_VERSION, **values}, indent=2) + "\n")


def read_adapter_record(folder: str | Path) -> dict[str, Any]:
    """Return the options that the adapter in `folder` records. A model records none."""
    config, record = Path(folder, "adapter_config.json"), Path(folder, _RECORD)
    if not config.exists():
        return {}
    with explain_errors(f"The adapter {folder} is damaged", "Copy it again.", BAD_JSON):
        values = {"lora_dropout": dict(json.loads(config.read_bytes())).get("lora_dropout") or 0.0}
        if record.exists():
            values |= json.loads(record.read_bytes())
            if (version := values.pop("format_version")) > FORMAT_VERSION:
                raise UserError(f"{record} has format version {version}. Upgrade shardtune to use it.")
    return {name: values[name] for name in _RECORDED if name in values}  # a stranger's may hold trust_remote_code


def import_bitsandbytes(flag: str) -> Any:
    from shardtune.world import set_gpu_defaults  # with torch, which parsing does without

    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # it reports optional inference kernels
    set_gpu_defaults()  # since importing it starts CUDA
    try:
        import bitsandbytes.functional
    except Exception as error:
        raise UserError(f"{flag} needs bitsandbytes ({summarise(error)}). Run: pip install bitsandbytes") from None
    return bitsandbytes.functional
