"""A scorer's saved form: a transformers classifier with one label, or peft's adapter for one, plus scorer.json."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

from shardtune.decisions.encode import DecisionFormat
from shardtune.decisions.model import read_head, replace_head
from shardtune.errors import BAD_JSON, UserError, explain_errors
from shardtune.files.paths import find_file
from shardtune.inference.load import load_base
from shardtune.inference.serving_options import ServingOptions
from shardtune.model.kernels.quantize import round_weights
from shardtune.model.load import SCORE
from shardtune.model.lora.adapter import Adapter
from shardtune.model.lora.load import PREFIX, apply_adapter, fit_tables, read_adapter
from shardtune.model.lora.merge import merge_adapter
from shardtune.model.parts import find_layers, is_text_class
from shardtune.options.config_file import spell_command
from shardtune.options.model import read_adapter_record
from shardtune.options.training import TrainingOptions
from shardtune.run.checkpoints.state import RunState
from shardtune.run.export.engines import say_how_to_serve
from shardtune.run.export.exporter import Contents, ModelExporter
from shardtune.run.export.model import write_json
from shardtune.run.folder import OutputFolder
from shardtune.world import World, announce

FORMAT_VERSION = 1
_SETTINGS = "scorer.json"


@dataclasses.dataclass(frozen=True)
class Settings:
    """What scoring needs besides the weights and the tokenizer."""

    no_option_list: bool
    max_length: int
    labels: list[str]  # the options of a row that brings none
    temperature: float = 1.0
    # How an adapter's base was prepared.
    load_in_4bit: bool = False
    quantize_experts: bool = False
    config_overrides: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def read(cls, path: str, revision: str | None = None) -> "Settings":
        fix = "Name what decide.py saved, such as outputs/final."
        with explain_errors(f"{path} has no whole {_SETTINGS}", fix, BAD_JSON):
            values = json.loads((find_file(path, _SETTINGS, revision) or Path(path) / _SETTINGS).read_text())
            if (version := values.pop("format_version")) > FORMAT_VERSION:
                raise UserError(f"{path} has format version {version}. Upgrade shardtune to use it.")
            return cls(**values)

    def write(self, folder: Path) -> None:
        values = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        (folder / _SETTINGS).write_text(json.dumps(values, indent=2) + "\n")


class ScorerExporter(ModelExporter):
    """Writes the scalar head as a classifier's, and scorer.json, which holds no labels of protected data."""

    generates_text = False

    def __init__(
        self,
        model: Any,
        adapter: Adapter | None,
        row_format: DecisionFormat,
        state: RunState,
        is_protected: bool,
        options: TrainingOptions,
        world: World,
    ) -> None:
        super().__init__(model, adapter, row_format, options, world)
        labels = [] if is_protected else row_format.extras.get("labels", [])
        self.state, self.settings = state, Settings(not row_format.branching.has_list, options.max_length, labels)
        start = options.init_adapter
        self._first_temperature = Settings.read(start).temperature if start and Path(start, _SETTINGS).exists() else 1.0
        if adapter:
            saved_whole = [*(self.adapter_config["modules_to_save"] or ()), "score"]
            self.adapter_config |= {"task_type": "SEQ_CLS", "modules_to_save": saved_whole, "auto_mapping": None}

    @property
    def _temperature(self) -> float:
        """The latest evaluation's. Until a step has changed the weights, that of --init_adapter holds too."""
        return self.state.fitted.get("temperature", 1.0 if self.state.step else self._first_temperature)

    def name_weights(self) -> dict[str, Tensor]:
        if self.adapter:
            return super().name_weights() | {PREFIX + SCORE: self.model.get_output_embeddings().weight}
        return _name_as_classifier(self.model)

    def full_state_dict(self) -> dict[str, Tensor]:
        """The temperature goes with the weights, since they may be written while training goes on."""
        temperature = torch.tensor(self._temperature, dtype=torch.float64)
        return super().full_state_dict() | {"temperature": temperature}

    def write(self, weights: dict[str, Tensor], folder: Path) -> Contents:
        weights = dict(weights)
        settings = dataclasses.replace(self.settings, temperature=weights.pop("temperature").item())
        contents = super().write(weights, folder)
        if self.adapter:
            names = ("load_in_4bit", "quantize_experts", "config_overrides")
            dataclasses.replace(settings, **{name: getattr(self.options, name) for name in names}).write(folder)
        else:
            self._finish_classifier(settings, folder)
        return contents

    def _say_commands(self, folder: OutputFolder) -> None:
        say_how_to_serve(folder, self.writes_merged)
        saved = " and ".join(map(str, folder.exports))
        announce(f"Saved {saved}. Use it: {spell_command('score', folder.final)} --dataset FILE")

    def _load_merged(self, adapter: Path) -> Any:
        loading = ServingOptions(model_name_or_path=str(adapter), trust_remote_code=self.options.trust_remote_code)
        return load_scoring_model(loading, self.dtype, self.world.device)

    def _write_merged(self, merged: Any, folder: Path) -> Contents:
        self._companions.write(folder)
        contents = {folder: self._writer.write(_name_as_classifier(merged), folder, self.world.key)}
        self._finish_classifier(dataclasses.replace(self.settings, temperature=self._temperature), folder)
        return contents

    def _finish_classifier(self, settings: Settings, folder: Path) -> None:
        config = json.loads((folder / "config.json").read_bytes())
        fallback = type(self.model).__name__.partition("For")[0] + "ForSequenceClassification"
        config["architectures"] = [MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.get(config["model_type"], fallback)]
        config |= {"id2label": {"0": "score"}, "label2id": {"score": 0}}
        write_json(config, folder / "config.json")
        settings.write(folder)


def _name_as_classifier(model: Any) -> dict[str, Tensor]:
    head = model.get_output_embeddings().weight
    return {SCORE if weight is head else name: weight for name, weight in model.state_dict(keep_vars=True).items()}


def load_scoring_model(options: ServingOptions, dtype: torch.dtype, device: torch.device) -> Any:
    """Return an export as a model whose head is the scalar one, on the CPU."""
    path, base = options.model_name_or_path, options.find_base()
    settings = Settings.read(path, options.revision)
    overrides = settings.config_overrides | options.config_overrides
    model = load_base(options.replace(config_overrides=overrides), dtype, needs_head=False)
    if (head := read_head(path, options.revision)) is None:
        raise UserError(f"{path} lacks its {SCORE}. Copy the folder again.")
    if base is not None:
        fit_tables(model, path)
    replace_head(model, head)
    if base is None:
        return model
    if settings.load_in_4bit and "load_in_4bit" not in read_adapter_record(path):  # as earlier releases wrote it
        for layer in find_layers(model):
            round_weights(layer, device, settings.quantize_experts)
    saved_whole = [
        name for name in read_adapter(path, is_text_class(model))[0].modules_to_save or () if name != "score"
    ]
    return merge_adapter(apply_adapter(model, Path(path), task_type=None, modules_to_save=saved_whole or None))
