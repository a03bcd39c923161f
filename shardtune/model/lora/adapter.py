"""The adapter that peft has put into a model: how it starts, and its saved form, which peft loads on the plain base."""

import collections
import copy
import json
import re
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from peft.tuners import lora as peft_lora
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import ModulesToSaveWrapper
from torch import Tensor, nn

from shardtune.data.tokenizer import hash_json
from shardtune.errors import UserError
from shardtune.files.vault import Key
from shardtune.model.files import ADAPTER_WEIGHTS
from shardtune.model.kernels.experts import keep_experts_wide
from shardtune.model.load import choose_auto_class, load_config
from shardtune.model.lora.load import (
    PREFIX,
    add_tokens,
    count_saved_tokens,
    place_weights,
    read_adapter,
    rename_modules,
)
from shardtune.model.lora.start import (
    Factors,
    attach_start,
    double_rank,
    factor_base,
    find_dora_layers,
    join_start,
    prepare_whole_modules,
    start_dora,
)
from shardtune.model.lora.tables import INSIDE_ROWS, Tables
from shardtune.model.lora.targets import freeze_weights, spell_out
from shardtune.model.parts import (
    count_trained,
    count_vocabulary,
    has_experts,
    has_text_class,
    is_text_class,
    name_in_whole,
)
from shardtune.model.unlocked import save_tensors
from shardtune.options.model import ModelOptions
from shardtune.world import World, announce


class Adapter:
    """It reads everything from the model, so it follows whatever LoraConfig the script gave."""

    def __init__(self, model: Any, tables: Tables, loaded_names: set[str]) -> None:
        """`loaded_names` are the weights that a saved adapter has filled. The export keeps even the frozen ones."""
        self.model, self.config, self.tables = model, model.peft_config["default"], tables
        self.layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, peft_lora.LoraLayer)}
        self.linear_layers = {name: layer for name, layer in self.layers.items() if isinstance(layer, peft_lora.Linear)}
        self.start: Factors = {}  # OLoRA's or PiSSA's, in fp32, on rank 0
        self.has_start = False
        # peft's helper would gather sharded weights on every rank, so it only names them, before they are sharded.
        live = model.state_dict(keep_vars=True)
        names = {id(weight): name for name, weight in live.items()}
        saved = peft.get_peft_model_state_dict(model, live, save_embedding_layers=False)
        self._names = {PREFIX + key: names[id(weight)] for key, weight in saved.items()} | tables.names
        others = (loaded_names & live.keys()) - set(self._names.values())
        self._names |= {
            PREFIX + name: name
            for name in sorted(others)
            if not re.search(r"original_module\.|modules_to_save\.", name)
        }

    def name_weights(self) -> dict[str, Tensor]:
        """Return the live weights under the names that peft saves them by."""
        live = self.model.state_dict(keep_vars=True)
        return {key: live[name] for key, name in self._names.items()}

    def describe(self) -> str:
        names = collections.Counter(
            f"experts.{layer.parameter_name} (no dropout)"
            if isinstance(layer, peft_lora.ParamWrapper)
            else name.rpartition(".")[2]
            for name, layer in self.layers.items()
        )
        targets = ", ".join(f"{count} {name}" for name, count in names.items())
        rows = f", and the rows of {len(self.tables.token_ids)} tokens" if self.tables.token_ids else ""
        whole = f", and {', '.join(self.config.modules_to_save)} whole" if self.config.modules_to_save else ""
        kind = "DoRA" if self.config.use_dora else "LoRA"
        if self.config.use_rslora:
            kind = f"rs{kind}"
        return f"{kind} of rank {self.config.r} on {targets}{rows}{whole}: {count_trained(self.model):,} parameters."

    def fingerprint(self) -> str:
        """Return the settings that change what saved weights mean without changing their names or shapes."""
        return hash_json([self.config.init_lora_weights, [layer.scaling["default"] for layer in self.layers.values()]])

    def export_config(self, base: str, revision: str | None, whole: Any = None) -> dict[str, Any]:
        """Return the content of adapter_config.json. It is for `whole`, if the model is only the text part of that."""
        declared = self.model if whole is None else whole
        is_causal_lm = whole is None and choose_auto_class(self.model.config) is transformers.AutoModelForCausalLM
        is_causal_lm &= not has_text_class(self.model.config)
        config = copy.deepcopy(self.config)
        config.base_model_name_or_path = str(Path(base).resolve()) if Path(base).is_dir() else base
        config.revision = None if Path(base).is_dir() else revision
        config.inference_mode, config.task_type = True, "CAUSAL_LM" if is_causal_lm else None
        self.tables.export_config(config)
        if self.has_start:
            double_rank(config)
        if whole is not None:
            # Full names keep it out of the towers, and make peft refuse the text class, on which it would do nothing.
            config.target_modules = [name for name in self.layers if check_target_module_exists(config, name)]
            config.target_parameters = [
                f"{name.replace('.base_layer', '')}.{layer.parameter_name}"
                for name, layer in self.layers.items()
                if isinstance(layer, peft_lora.ParamWrapper)
            ] or None
            config.modules_to_save = spell_out(config.modules_to_save or (), self.model) or None
            rename_modules(config, lambda name: name_in_whole(name, whole))
        if not is_causal_lm:
            model_class = type(declared)
            config.auto_mapping = {"base_model_class": model_class.__name__, "parent_library": model_class.__module__}
        return {key: sorted(value) if isinstance(value, set) else value for key, value in config.to_dict().items()}

    def write(
        self, weights: dict[str, Tensor], config: dict[str, Any], dtype: torch.dtype, folder: Path, whole: Any = None,
        key: Key | None = None,
    ) -> dict[str, Tensor]:  # fmt: skip
        """Write the full `weights`, named as by `name_weights`, and return them as they were written."""
        weights = self.tables.export_weights(weights)
        if self.has_start:
            for name, layer in self.layers.items():
                down, up = f"{PREFIX}{name}.lora_A.weight", f"{PREFIX}{name}.lora_B.weight"
                weights[down], weights[up] = join_start(name, layer, weights[down], weights[up], self.start)
        if whole is not None:
            weights = {PREFIX + name_in_whole(name.removeprefix(PREFIX), whole): weights[name] for name in weights}
        # The copy parts tied tables, which safetensors refuses.
        tensors = {
            name: weight.to(weight.dtype if "lora_magnitude" in name else dtype, copy=True).contiguous()
            for name, weight in weights.items()
        }
        save_tensors(tensors, folder / ADAPTER_WEIGHTS, key)
        (folder / "adapter_config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
        return tensors


def start_adapter(
    model: Any, token_ids: list[int], tokenizer: Any, options: ModelOptions, world: World, saved_start: Factors | None
) -> Adapter | None:
    """Start the adapter of `get_peft_model`, under --lora, and then freeze the weights that the options name.

    It starts from --init_adapter or by --lora_init, and a resumed run passes its `saved_start`. The rows of `token_ids`
    and --lora_tokens train. Every rank must call this.
    """
    if options.lora != hasattr(model, "peft_config"):
        raise UserError("Adapt the model with get_peft_model before start_adapter, under --lora and only then.")
    adapter = _start(model, token_ids, tokenizer, options, world, saved_start) if options.lora else None
    freeze_weights(model, token_ids, options.freeze_parameters, options.unfrozen_parameters)
    return adapter


@torch.no_grad()
def _start(
    model: Any, token_ids: list[int], tokenizer: Any, options: ModelOptions, world: World, saved_start: Factors | None
) -> Adapter:
    has_head = count_vocabulary(model, of_head=True) > 1  # a scorer's is not the vocabulary's
    vocabulary, folder, num_tokens = tokenizer.get_vocab(), options.init_adapter, count_vocabulary(model)
    if unknown := [token for token in options.lora_tokens if token not in vocabulary]:
        raise UserError(f"--lora_tokens names {unknown[0]}, which is not one token of this tokenizer.")
    if not has_head and isinstance(model.get_output_embeddings(), ModulesToSaveWrapper):
        raise UserError("A scorer's head always trains and is saved. Leave it out of --lora_modules_to_save.")
    with world.together():
        prepare_whole_modules(model, options.load_in_4bit and options.quantize_experts)
        loaded_names = _load_weights(model, folder, token_ids) if folder else set()
        num_in_base = load_config(options, has_head).get_text_config().vocab_size
        trained_ids = {*token_ids, *(vocabulary[token] for token in options.lora_tokens)}
        changed_ids = {*token_ids, *range(num_in_base, num_tokens)}
        tables = Tables(model, trained_ids, changed_ids, num_tokens != num_in_base, has_head)
    adapter = Adapter(model, tables, loaded_names)
    others = set(adapter.layers.values()) - {layer for layer, _ in find_dora_layers(model)}
    if options.load_in_4bit and any(layer.lora_variant for layer in others):
        raise UserError("This variant of LoRA reads the base's weights, which --load_in_4bit packs. Drop one of them.")
    start_dora(model, options.load_in_4bit, bool(folder), world.device)
    if not options.quantize_experts:
        keep_experts_wide(model)
    _add_dropout(adapter, options.lora_dropout, is_loaded=bool(folder))
    announce(adapter.describe())
    if not has_head:
        model.get_output_embeddings().requires_grad_(True)
    if tables.loads_tied:
        announce("AutoPeftModel would tie this base's head as it resizes it. Use the merged model, or infer.py.")
    if options.lora_init != "standard" and adapter.linear_layers:
        _start_from_base(adapter, options.lora_init, saved_start, world)
    return adapter


def _start_from_base(adapter: Adapter, method: str, saved_start: Factors | None, world: World) -> None:
    """Start by OLoRA or PiSSA, where the LoraConfig allows that."""
    is_linear = all(isinstance(layer, peft_lora.Linear | peft_lora.ParamWrapper) for layer in adapter.layers.values())
    adapts_head = isinstance(adapter.model.get_output_embeddings(), peft_lora.LoraLayer)
    if adapter.config.init_lora_weights is not True or not is_linear or adapts_head:
        announce(f"It starts as LoraConfig says. {method} is only for decoder layers that peft starts by its default.")
        return
    start = saved_start or factor_base(adapter.linear_layers, method, world)
    attach_start(adapter.linear_layers, start)
    adapter.has_start, adapter.start = True, start if world.is_main else {}
    announce(f"It starts by {method}, so it is exported at rank {2 * adapter.config.r}, for the untouched base.")


def _load_weights(model: Any, folder: str, new_ids: list[int]) -> set[str]:
    """Load --init_adapter, and return the names that it fills, as they are without peft's trainable tokens."""
    weights = read_adapter(folder, is_text_class(model))[1]
    if count_saved_tokens(weights, model) in new_ids:  # this run's tokens go on from where the adapter's end
        weights = add_tokens(weights, model)
    for weight in model.parameters():
        if weight.requires_grad:  # peft keeps whole modules in the base's type, which would round them
            weight.data = weight.data.float()
    return {name.replace(INSIDE_ROWS, "") for name in place_weights(model, weights, folder)}


def _add_dropout(adapter: Adapter, dropout: float, is_loaded: bool) -> None:
    """peft refuses dropout beside fused experts, whose input it never sees, so the linear layers get it here."""
    if dropout and not adapter.config.lora_dropout and (is_loaded or has_experts(adapter.model)):
        for layer in adapter.linear_layers.values():
            layer.lora_dropout["default"] = nn.Dropout(dropout)
        adapter.config.lora_dropout = dropout if len(adapter.linear_layers) == len(adapter.layers) else 0.0
