"""Gather the trained weights on rank 0 and write them in Hugging Face's or peft's format."""

import copy
import functools
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from shardtune.data.tokenizer import RowFormat
from shardtune.errors import UserError, explain_errors
from shardtune.kernels.quantize import round_weights
from shardtune.lora.adapter import Adapter
from shardtune.lora.load import apply_adapter
from shardtune.lora.merge import merge_adapter, require_mergeable
from shardtune.models.dtypes import DTYPES
from shardtune.models.load import load_config, load_pretrained
from shardtune.models.parts import find_layers, find_table, list_end_ids, name_parameters
from shardtune.models.towers import build_whole, has_text_class, is_text_class
from shardtune.options import TrainingOptions
from shardtune.output.check import Contents, publish_checked
from shardtune.output.companions import Companions
from shardtune.output.disk import explain_write_failure, require_space
from shardtune.output.model import ModelWriter
from shardtune.sharding.fsdp import gather_to_main
from shardtune.world import World


class Exporter:
    """Gathers `model` and publishes it. Create it before sharding, while the model still has the source's types."""

    def __init__(
        self, model: Any, adapter: Adapter | None, source_dtype: torch.dtype, save_dtype: str, world: World
    ) -> None:
        self.model, self.adapter, self.world = model, adapter, world
        self.dtype, self.constants = DTYPES.get(save_dtype, source_dtype), dict[str, Tensor]()
        weights = self.name_weights()
        # Buffers, and weights that the source kept wider than the rest, such as a router's bias, keep their type.
        self._dtypes = {
            name: self.dtype
            if isinstance(weight, torch.nn.Parameter) and weight.dtype == source_dtype
            else weight.dtype
            for name, weight in weights.items()
        }
        written = weights.values() if adapter else set(weights.values())  # only a whole model keeps tied tables as one
        num_elements = sum(weight.numel() for weight in written)
        self.num_bytes = num_elements * self.dtype.itemsize * (2 if adapter and adapter.start else 1)

    def name_weights(self) -> dict[str, Tensor]:
        return self.adapter.name_weights() if self.adapter else self.model.state_dict(keep_vars=True)

    def count_merged_bytes(self) -> int:
        weights = [weight for name, weight in self.model.named_parameters() if "lora_" not in name]
        return sum(weight.numel() * (1 + (weight.dtype == torch.uint8)) for weight in weights) * self.dtype.itemsize

    def name_constants(self) -> dict[str, Tensor]:
        """Return what was derived from the data before step 1, which a resumed run must not derive again."""
        return self.constants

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
        """Return the whole weights on rank 0's CPU, only the adapter's under LoRA. Every rank must call this.

        They are converted before they are gathered. torch's helper would gather fp32 copies, and tied weights twice.
        """
        weights = self.name_weights()
        gathered: dict[int, Any] = {}
        for name, weight in weights.items():
            if id(weight) not in gathered:
                dtype = None if self.adapter else self._dtypes.get(name)
                gathered[id(weight)] = gather_to_main(weight, self.world, dtype)
        return {name: gathered[id(weight)] for name, weight in weights.items()}

    def write(self, weights: dict[str, Tensor], folder: Path) -> Contents:
        """Write a full state dict, and return what the files should hold.

        This leaves the live model alone, so it may run beside training.
        """
        raise NotImplementedError

    def save_pretrained(self, target: Path, state_dict: dict[str, Tensor]) -> None:
        """Write the folder `target`, which appears whole and checked, or not at all. Every rank must call this."""
        with self.world.together(), explain_write_failure(target):
            if self.world.is_main:
                require_space(target.parent, self.num_bytes, f"{target.name}/")
                publish_checked(target, functools.partial(self.write, state_dict))


class ModelExporter(Exporter):
    """For a transformers model, whole or as an adapter, with its tokenizer. Every rank must create it."""

    def __init__(
        self, model: Any, adapter: Adapter | None, row_format: RowFormat, options: TrainingOptions, world: World
    ) -> None:
        source_dtype = find_table(model.get_input_embeddings()).weight.dtype
        super().__init__(model, adapter, source_dtype, options.save_dtype, world)
        self._loading = options
        self.tokenizer = copy.deepcopy(row_format.tokenizer)  # a stream's thread is using the original
        self.generation_config = repair_generation_config(model, row_format.stop_token_ids, world)
        path, revision = options.model_name_or_path, options.revision
        source = path if str(model.name_or_path) == path else None  # a draft is another model
        if adapter:
            config = load_config(options) if source and is_text_class(model) else None
            self._whole = build_whole(config) if config and has_text_class(config) else None
            self.adapter_config = adapter.export_config(path, revision, self._whole)
            if options.save_merged:
                require_mergeable(model, "Drop it, or --save_merged.")
            if options.config_overrides:
                world.say(
                    "An adapter cannot hold --config_overrides. Give them again to load it, or use --save_merged."
                )
        sizes = (0, 0)
        with world.together(), explain_errors(f"Cannot read {path} for the export", "Check its files."):
            if world.is_main:
                self._companions = Companions(self.tokenizer, source, options)
                if not adapter or options.save_merged:
                    self._writer = ModelWriter(model, options, self.dtype)
                extra_bytes = self._writer.count_extra_bytes() if not adapter or options.save_merged else 0
                sizes = (self._companions.num_bytes, extra_bytes)
        companion_bytes, extra_bytes = world.broadcast(sizes)
        self.num_bytes += companion_bytes + (0 if adapter else extra_bytes)
        self._merged_extra_bytes = companion_bytes + extra_bytes

    def count_merged_bytes(self) -> int:
        return super().count_merged_bytes() + self._merged_extra_bytes

    def write(self, weights: dict[str, Tensor], folder: Path) -> Contents:
        self._write_companions(folder)
        if self.adapter:
            return {folder: self.adapter.write(weights, self.adapter_config, self.dtype, folder, self._whole)}
        return {folder: self._writer.write(weights, folder)}

    def _write_companions(self, folder: Path) -> None:
        self._companions.write(folder)
        self.generation_config.save_pretrained(folder)

    def save_merged(self, adapter: Path, target: Path) -> None:
        """Merge the exported adapter into a fresh copy of its base. Every rank must call this."""
        with self.world.together(), explain_write_failure(target):
            if self.world.is_main:
                merged = self._load_merged(adapter)
                self._writer = ModelWriter(merged, self._loading, self.dtype)  # merging may have untied the tables
                num_bytes = merged.get_memory_footprint() + self._writer.count_extra_bytes()
                require_space(target.parent, num_bytes + self._companions.num_bytes, f"{target.name}/")
                publish_checked(target, functools.partial(self._write_merged, merged))

    def _load_merged(self, adapter: Path) -> Any:
        base = load_pretrained(self._loading, self.dtype, adapter=adapter)
        for layer in find_layers(base) if self._loading.load_in_4bit else ():
            round_weights(layer, self.world.device, self._loading.quantize_experts)  # as the adapter was trained
        return merge_adapter(apply_adapter(base, adapter))

    def _write_merged(self, merged: Any, folder: Path) -> Contents:
        self._write_companions(folder)
        return {folder: self._writer.write(merged.state_dict(), folder)}


def repair_generation_config(model: Any, stop_token_ids: list[int], world: World) -> Any:
    """Add the template's stop tokens, and drop settings that would make transformers refuse the save."""
    inherited = getattr(model, "generation_config", None) or transformers.GenerationConfig()
    settings = inherited.to_diff_dict()
    settings.pop("_from_model_config", None)
    settings["eos_token_id"] = list(dict.fromkeys([*stop_token_ids, *list_end_ids(inherited)]))
    repaired, dropped = transformers.GenerationConfig(), []
    for name in sorted(settings, key=lambda name: name not in ("do_sample", "num_beams", "use_cache")):
        trial = copy.deepcopy(repaired)
        setattr(trial, name, settings[name])
        try:
            trial.validate(strict=True)
            repaired = trial
        except ValueError:
            dropped.append(name)
    if dropped:
        world.say(f"The model's generation config contradicts itself. The export leaves out: {', '.join(dropped)}.")
    return repaired
