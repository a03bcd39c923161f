"""Gather the trained weights on rank 0, write them in Hugging Face's or peft's format, and read them back."""

import copy
import functools
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from shardtune.data import pairs
from shardtune.data.load import reads_protected
from shardtune.data.tokenizer import RowFormat
from shardtune.errors import UserError, explain_errors
from shardtune.files.atomic import begin_folder
from shardtune.model.load import load_config, load_pretrained
from shardtune.model.lora.adapter import Adapter
from shardtune.model.lora.load import apply_adapter
from shardtune.model.lora.merge import merge_adapter, replace_by_merged, require_mergeable
from shardtune.model.parts import build_whole, find_table, has_text_class, is_text_class, name_parameters
from shardtune.model.rounding import ShippedWeights
from shardtune.model.sharding import is_placed
from shardtune.model.unlocked import unlock_briefly
from shardtune.options.model import write_adapter_record
from shardtune.options.training import TrainingOptions
from shardtune.run.export.companions import Companions, repair_generation_config
from shardtune.run.export.engines import say_how_to_serve, spell_chat, spell_comparison
from shardtune.run.export.hub import name_repository, push_to_hub
from shardtune.run.export.model import ModelWriter
from shardtune.run.export.ollama import write_modelfile
from shardtune.run.folder import OutputFolder
from shardtune.run.published import FREE_AND_RESUME, explain_write_failure, publish, require_space
from shardtune.world import DTYPES, World, announce

Contents = dict[Path, dict[str, Tensor]]  # the tensors that each folder of an export should hold


def publish_checked(
    target: Path,
    write: Callable[[Path], Contents],
    num_bytes: int,
    fix: str = FREE_AND_RESUME,
    owner: str | None = None,
) -> None:
    """Have `write` fill a folder, which becomes `target` only if it passes the check. `fix` is for too small a disk."""
    require_space(target.parent, num_bytes, f"{target.name}/", fix)
    partial = begin_folder(target)
    try:
        for folder, expected in write(partial).items():
            if fault := find_fault(folder, expected):
                raise UserError(f"{target} was not saved: {fault}")
    except BaseException:
        shutil.rmtree(partial, ignore_errors=True)
        raise
    publish(target, owner)


def find_fault(folder: Path, expected: dict[str, Tensor]) -> str | None:
    """Return what is wrong with the folder's weights, and the fix. It holds a tensor at a time, or a decrypted file."""
    missing = dict(expected)
    for file in sorted([*folder.glob("*.safetensors"), *folder.glob("*.safetensors.age")]):
        with unlock_briefly(file) as plain, safetensors.safe_open(plain, "pt", backend="pread") as tensors:
            for name in tensors.keys():  # noqa: SIM118
                if name in missing and missing.pop(name).is_meta:
                    continue  # copied from the source, where it may be a mask of infinities
                tensor = tensors.get_tensor(name)
                if tensor.ndim and tensor.numel():
                    tensor = torch.stack(tensor.aminmax())  # which keeps any NaN, and is far faster to check
                # A lone number may be a bound, which some models leave infinite.
                if not (tensor.isfinite().all() if tensor.ndim else ~tensor.isnan()):
                    return (
                        f"{name} has values that are not finite. If fp16 overflowed, use --save_dtype bf16. "
                        "Otherwise the weights are damaged or have diverged: go back to an earlier checkpoint."
                    )
    if missing:
        return (
            f"its files lack {sum(tensor.numel() for tensor in missing.values()):,} values, in tensors such as "
            f"{min(missing)}. Check the disk, then try again."
        )
    return None


class Exporter:
    """Gathers `model` and publishes it. Create it before sharding, while the model still has the source's types."""

    keeps_wide_weights = True  # such as a router's bias, which the source holds in fp32 beside 16-bit weights

    def __init__(
        self, model: Any, adapter: Adapter | None, source: Any, options: TrainingOptions, world: World
    ) -> None:
        """`source` is the transformers model that was loaded, which `model` is or holds."""
        if any(map(is_placed, model.parameters())):
            raise UserError("Create the exporter before sharding, while the weights still have their source's types.")
        self.model, self.adapter, self.options, self.world = model, adapter, options, world
        self.trained_adapter, self.writes_merged = adapter, options.save_merged
        source_dtype = find_table(source.get_input_embeddings()).weight.dtype
        self.dtype = DTYPES.get(options.save_dtype, source_dtype)
        self.shipped = source.shipped_weights = ShippedWeights(  # where `Objective.evaluating` finds them
            self.name_weights, source_dtype, options.compute_dtype(world.device), self.dtype,
            self.keeps_wide_weights and not adapter, world,
        )  # fmt: skip
        weights = self.name_weights()
        written = weights.values() if adapter else set(weights.values())  # only a whole model keeps tied tables as one
        num_elements = sum(weight.numel() for weight in written)
        self.num_bytes = num_elements * self.dtype.itemsize * (2 if adapter and adapter.has_start else 1)

    def name_weights(self) -> dict[str, Tensor]:
        return self.adapter.name_weights() if self.adapter else self.model.state_dict(keep_vars=True)

    def count_merged_bytes(self) -> int:
        weights = [weight for name, weight in self.model.named_parameters() if "lora_" not in name]
        return sum(weight.numel() * (1 + (weight.dtype == torch.uint8)) for weight in weights) * self.dtype.itemsize

    def name_constants(self) -> dict[str, Tensor]:
        """Return what was derived from the data before step 1, which a resumed run must not derive again."""
        return {}

    def require_trained_weights(self) -> None:
        """Refuse a weight that trains, and that the export would leave out."""
        exported = set(self.name_weights().values())
        for name, weight in name_parameters(self.model).items():
            if weight.requires_grad and weight not in exported:
                raise UserError(
                    f"{name} trains, but the adapter would be saved without it. "
                    "Name its module in LoraConfig's modules_to_save, or leave it frozen."
                )

    def full_state_dict(self) -> dict[str, Tensor]:
        """Return the whole weights on rank 0's CPU, only the adapter's under LoRA. Every rank must call this."""
        return self.shipped.gather()

    def write(self, weights: dict[str, Tensor], folder: Path) -> Contents:
        """Write a full state dict, encrypted if `world` has a key, and return what the files should hold.

        This leaves the live model alone, so it may run beside training.
        """
        raise NotImplementedError

    def save_pretrained(self, target: Path, state_dict: dict[str, Tensor]) -> None:
        """Write the folder `target`, which appears whole and checked, or not at all. Every rank must call this."""
        with self.world.together(), explain_write_failure(target):
            if self.world.is_main:
                publish_checked(target, functools.partial(self.write, state_dict), self.num_bytes)

    def say_how_to_use(self, folder: OutputFolder) -> None:
        """Print a run's last lines: the commands that use its result."""
        if self.world.is_main and folder.list_results():
            self._say_commands(folder)

    def _say_commands(self, folder: OutputFolder) -> None:
        raise NotImplementedError

    def push_to_hub(self, folder: OutputFolder) -> None:
        """Upload the run's result with its model card, but not in a dry run. Every rank must call this."""
        with self.world.together():
            if self.world.is_main and not self.options.dry_run:
                if not (folder.final / "README.md").exists() and folder.progress["status"] == "running":
                    raise UserError("The model card is written as RunLog's `with` block ends. Upload after that.")
                push_to_hub(folder, name_repository(self.options.hub_model_id, folder), self.options.hub_private_repo)


class ModelExporter(Exporter):
    """For a transformers model, whole or as an adapter, with its tokenizer. Every rank must create it."""

    generates_text = True

    def __init__(
        self, model: Any, adapter: Adapter | None, row_format: RowFormat, options: TrainingOptions, world: World
    ) -> None:
        super().__init__(model, adapter, model, options, world)
        tokenizer = copy.deepcopy(row_format.tokenizer)  # a stream's thread is using the original
        generation = repair_generation_config(model, row_format.stop_token_ids) if self.generates_text else None
        path, revision = options.model_name_or_path, options.revision
        source = path if str(model.name_or_path) == path else None  # a draft is another model
        if adapter:
            config = load_config(options) if source and is_text_class(model) else None
            self._whole = build_whole(config) if config and has_text_class(config) else None
            self.adapter_config = adapter.export_config(path, revision, self._whole)
            if options.save_merged:
                require_mergeable(model, "Drop it, or --save_merged.")
            self._record = _describe_training(adapter, options)
        companion_bytes = extra_bytes = 0
        self._tokenizer = tokenizer
        self._hides_text = bool(options.template_kwargs or options.system_prompt) and reads_protected(options)
        with world.together(), explain_errors(f"Cannot read {path} for the export", "Check its files."):
            if world.is_main:
                self._companions = Companions(tokenizer, generation, source, options)
                self._companions.keep_settings(row_format.processor)
                companion_bytes = self._companions.num_bytes
                if not adapter or options.save_merged:
                    self._writer = ModelWriter(model, options, self.dtype)
                    extra_bytes = self._writer.count_extra_bytes()
        companion_bytes, extra_bytes = world.broadcast((companion_bytes, extra_bytes))
        self.num_bytes += companion_bytes + (0 if adapter else extra_bytes)
        self._merged_extra_bytes = companion_bytes + extra_bytes

    def count_merged_bytes(self) -> int:
        return super().count_merged_bytes() + self._merged_extra_bytes

    def write(self, weights: dict[str, Tensor], folder: Path) -> Contents:
        key = self.world.key
        self._companions.write(folder)
        if self.adapter:
            write_adapter_record(self._record, folder)
            return {folder: self.adapter.write(weights, self.adapter_config, self.dtype, folder, self._whole, key)}
        return self._write_whole(weights, folder)

    def _write_whole(self, weights: dict[str, Tensor], folder: Path) -> Contents:
        options, contents = self.options, {folder: self._writer.write(weights, folder, self.world.key)}
        if self.generates_text:
            max_length = 0 if options.auto_length else options.max_length
            write_modelfile(
                folder, self._tokenizer, options.template_kwargs, options.system_prompt, self._hides_text, max_length
            )
        return contents

    def _say_commands(self, folder: OutputFolder) -> None:
        say_how_to_serve(folder, self.writes_merged)
        kind = folder.run_config["fingerprint"].get("rows")  # of chats and text, none
        if kind in (None, pairs.KIND):  # `evaluate` reads no others
            command = spell_comparison(self.options, folder, bool(folder.data["sets"]["eval"]), kind == pairs.KIND)
            announce(f"Compare it with {'the reference' if kind else 'the base'}: {command}")
        announce(f"Saved {' and '.join(map(str, folder.exports))}. Talk to it: {spell_chat(self.options, folder)}")

    def save_merged(self, folder: OutputFolder, evaluate: Callable[[], dict[str, float]]) -> None:
        """Write merged/ from the adapter in the run's final/. Every rank must call this, after training.

        Rounding to 16 bits moves the result a little. So the live model becomes the merged one, if it can, and is
        evaluated for that one's card.
        """
        if not self.world.broadcast(folder.final in folder.list_results()):
            raise UserError(f"save_merged reads the adapter in {folder.final}, so call save_pretrained before it.")
        weights = self.write_merged(folder.final, folder.path / "merged")
        is_evaluated = self.world.broadcast(b'"eval_' in folder.metrics)
        if is_evaluated and self.dtype != torch.float32 and replace_by_merged(self.model, weights, self.world):
            folder.report(merged=evaluate())

    def write_merged(self, adapter: Path, target: Path) -> dict[str, Tensor]:
        """Merge an exported adapter into a fresh copy of its base. Return that one's weights, on rank 0."""
        weights = {}
        with self.world.together(), explain_write_failure(target):
            if self.world.is_main:
                merged = self._load_merged(adapter)
                self._writer = ModelWriter(merged, self.options, self.dtype)  # merging may have untied the tables
                extra_bytes = self._writer.count_extra_bytes() + self._companions.num_bytes
                write = functools.partial(self._write_merged, merged)
                publish_checked(target, write, merged.get_memory_footprint() + extra_bytes)
                weights = merged.state_dict()
        return weights

    def _load_merged(self, adapter: Path) -> Any:
        base = load_pretrained(self.options, self.dtype, adapter=adapter)
        return merge_adapter(apply_adapter(base, adapter))

    def _write_merged(self, merged: Any, folder: Path) -> Contents:
        self._companions.write(folder)
        return self._write_whole(merged.state_dict(), folder)


def _describe_training(adapter: Adapter, options: TrainingOptions) -> dict[str, Any]:
    """Return the options that shaped an adapter, and that peft's config cannot hold."""
    values: dict[str, Any] = {}
    if options.load_in_4bit:
        values |= {"load_in_4bit": True, "quantize_experts": options.quantize_experts}
    if options.config_overrides:
        values["config_overrides"] = options.config_overrides
    if options.lora_dropout and len(adapter.linear_layers) < len(adapter.layers) and not adapter.config.lora_dropout:
        values["lora_dropout"] = options.lora_dropout
    return values
