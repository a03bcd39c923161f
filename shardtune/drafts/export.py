"""A draft's saved form, which serving engines load as it is, plus draft.json. And loading it again."""

import json
import shlex
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardtune.data.tokenizer import RowFormat
from shardtune.drafts.method import Method, read_config, read_facts
from shardtune.drafts.methods import METHODS
from shardtune.drafts.objective import DraftLoss
from shardtune.drafts.options import DraftOptions
from shardtune.drafts.target import Target
from shardtune.errors import UserError
from shardtune.model.files import read_weight
from shardtune.model.lora.adapter import Adapter
from shardtune.model.unlocked import save_tensors
from shardtune.options.config_file import name_program
from shardtune.options.hub_adapters import name_adapter
from shardtune.run.export.engines import name_plain, say_how_to_decrypt
from shardtune.run.export.exporter import Contents, Exporter, ModelExporter
from shardtune.run.folder import OutputFolder
from shardtune.world import DTYPES, World, announce

FORMAT_VERSION = 1
_ADAPTER = "target_adapter"
_INNER = "inner/"  # before the names of the weights that transformers or peft write


class DraftExporter(Exporter):
    """Writes the draft as its engines load it, and the adapter of a target that was trained with it."""

    keeps_wide_weights = False

    def __init__(
        self, objective: DraftLoss, adapter: Adapter | None, row_format: RowFormat, options: DraftOptions, world: World
    ) -> None:
        if not objective.draft.is_started:
            raise UserError("The draft lacks what it takes from the target and the data. Call start_draft first.")
        self.draft, self.method, self.is_co_trained = objective.draft, options.method, objective.is_co_training
        dtype = DTYPES.get(options.save_dtype, objective.model.get_input_embeddings().weight.dtype)
        name: Any = {value: name for name, value in DTYPES.items()}[dtype]
        typed = options.replace(save_dtype=name)
        models = [objective.model] if adapter else self.draft.list_models()
        self.inner = ModelExporter(models[0], adapter, row_format, typed, world) if models else None
        super().__init__(objective, None, objective.model, options, world)
        self.trained_adapter, self.writes_merged = adapter, bool(self.inner and self.is_co_trained)
        self._target_path = name_adapter(options.model_name_or_path)
        self._lookahead = self.draft.choose_lookahead(options.lookahead)
        self._target_is_adapter = options.find_base() is not None
        self.num_bytes *= self.draft.num_exports

    def name_weights(self) -> dict[str, Tensor]:
        inner = self.inner.name_weights() if self.inner else {}
        return self.draft.name_weights() | {_INNER + name: weight for name, weight in inner.items()}

    def name_constants(self) -> dict[str, Tensor]:
        return {name: tensor.cpu() for name, tensor in self.draft.name_constants().items()}

    def write(self, weights: dict[str, Tensor], folder: Path) -> Contents:
        contents: Contents = {}
        own = {name: weight for name, weight in weights.items() if not name.startswith(_INNER)}
        dtype = str(self.dtype).removeprefix("torch.")
        if own:
            for name, (config, tensors) in self.draft.export(own).items():
                (folder / name).mkdir(exist_ok=True)
                save_tensors(tensors, folder / name / "model.safetensors", self.world.key)
                contents[folder / name] = tensors
                _write_json(config | {"dtype": dtype, "torch_dtype": dtype}, folder / name / "config.json")
        if self.inner:
            (place := folder / _ADAPTER if own else folder).mkdir(exist_ok=True)
            inner = {name.removeprefix(_INNER): weights[name] for name in weights if name not in own}
            contents |= self.inner.write(inner, place)
        facts: dict[str, Any] = {"format_version": FORMAT_VERSION, "method": self.method, "target": self._target_path}
        if self.is_co_trained:
            facts["unadapted_target"] = self.draft.target.files_hash
        _write_json(facts | self.draft.describe(), folder / "draft.json")
        return contents

    def save_merged(self, folder: OutputFolder, _: Any) -> None:
        """Write the target that was trained with the draft, as merged/. Every rank must call this."""
        assert self.inner
        self.inner.write_merged(folder.final / _ADAPTER, folder.path / "merged")

    def _say_commands(self, folder: OutputFolder) -> None:
        target = str(folder.path / "merged") if self.writes_merged else self._target_path
        say_how_to_decrypt(folder.final, Path(target))
        announce(_describe_serving(folder.final, target, self._target_is_adapter, self._lookahead, self.draft))


def _write_json(values: dict[str, Any], path: Path) -> None:
    path.write_text(json.dumps(values, indent=2, sort_keys=True) + "\n")


def describe_engines(options: DraftOptions) -> str:
    """Say, before training, which engines will be able to serve the draft."""
    if names := ", ".join(options.method_class.choose_engines(options.draft_config)):
        return f"A draft by {options.method} can be served by: {names}."
    return f"No current serving engine loads a draft by {options.method}. Only {name_program('infer')} speculate does."


def _describe_serving(final: Path, target: str, target_is_adapter: bool, lookahead: int, draft: Method) -> str:
    """Return a run's last lines: the commands that measure and serve the draft in `final`."""
    measure = ["speculate", "--model_name_or_path", target, "--draft_model_path", str(final), "--dataset", "FILE"]
    lines = [f"Saved {final}. Measure it: {name_program('infer')} {shlex.join(measure)}"]
    paths = {"target": shlex.quote(name_plain(target)), "draft": shlex.quote(name_plain(final))}
    paths["draft_in_json"] = json.dumps(name_plain(final)).replace("'", "\\u0027")
    if target_is_adapter and draft.engines:
        lines.append("An engine needs the target merged: fine-tune with --save_merged, and serve that folder.")
        paths["target"] = "MERGED"
    count = lookahead if draft.most_proposals is None else draft.most_proposals
    for name, command in draft.choose_engines(draft.config).items():
        lines.append(f"{name}: {command.format(**paths, count=count, count_with_anchor=count + 1)}")
    return "\n".join(lines)


def find_method(path: str) -> str:
    """Recognise an export of ours by its draft.json, and any other by its config."""
    if facts := read_facts(path):
        if facts.get("format_version", 0) > FORMAT_VERSION or facts.get("method") not in METHODS:
            raise UserError(f"{path} was written by a newer shardtune. Upgrade to use it.")
        return facts["method"]
    config = read_config(path)
    if "dflash_config" in config:
        return "domino" if config["dflash_config"].get("shift_label") else "dflash"
    if "draft_vocab_size" in config or config.get("model_type") == "medusa":
        return "eagle3" if "draft_vocab_size" in config else "medusa"
    return "standalone" if read_weight(path, "fc.weight") is None else "eagle"


def load_draft(path: str, target: Target) -> Method:
    """Load a draft for decoding, on the target's device and in its type."""
    method = METHODS[find_method(path)]
    draft = method.load(path, method.make_default_settings(), target)
    with torch.no_grad():  # buffers, such as RoPE's frequencies, keep their width
        for weight in (*draft.parameters(), *target.model.parameters()):
            weight.data = weight.data.to(target.head.dtype)
    target.model.eval()
    return draft.to(target.head.device).eval()
