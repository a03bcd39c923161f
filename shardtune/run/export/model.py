"""Write a whole model as its source with new weights: the same tensors under the same names, and the same config.

transformers renames and fuses some tensors as it loads them, and leaves out those for which the class has no place,
such as a vision tower or a multi-token-prediction layer. The first are put back, and the second are copied.

The config.json is the source's own, with only what the run changed. transformers would write it in its present
spelling, of which older versions and converters ignore parts in silence.
"""

import copy
import json
import re
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key, revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from shardtune.files.paths import find_file
from shardtune.files.vault import Key
from shardtune.model.files import read_weights
from shardtune.model.load import SCORE, is_classifier, load_config
from shardtune.model.parts import count_vocabulary, declare_tying, find_table, name_tables, says_tied
from shardtune.model.quantized import Tensors, dequantise, measure_dequantised, split_scales
from shardtune.model.unlocked import save_tensors
from shardtune.options.model import LoadOptions

Values = dict[str, Any]
_SET_APART = ("architectures", "dtype", "quantization_config", "transformers_version")
_OLDER_NAMES = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
_SHARD_BYTES = 5 * 10**9


def describe_config(config: Any, source: Values | None, dtype: torch.dtype) -> Values:
    """Return the content of a config.json that transformers reads as `config`, spelt as `source` is."""
    values = copy.deepcopy(source)
    if values:
        for knows_new_spelling in (False, True):  # the second pass adds what the old one cannot say
            _apply_changes(values, config, _parse(values, type(config)), knows_new_spelling)
    if not values or _list_changes(config, _parse(values, type(config))):
        values = json.loads(config.to_json_string())
        if text := values.get("text_config", values):
            _spell_rope(text, text.get("rope_parameters"))
    _declare_dtype(values, name := str(dtype).removeprefix("torch."))
    return values | {"dtype": name}


def _parse(values: Any, config_class: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:  # only the reader of files decodes an infinite bound
        (path := Path(folder, "config.json")).write_text(json.dumps(values))
        return config_class.from_json_file(path)


def _list_changes(config: Any, before: Any) -> Values:
    """Return the settings that differ. The value of a part, such as text_config, is in turn its changes."""
    old, changes = before.to_dict(), {}
    for key, value in config.to_dict().items():
        if key in config.sub_configs and value and old.get(key):
            if inner := _list_changes(getattr(config, key), getattr(before, key)):
                changes[key] = inner
        elif value != old.get(key) and key not in _SET_APART and not key.startswith("_"):
            changes[key] = value
    return changes


def _apply_changes(values: Any, config: Any, before: Any, knows_new_spelling: bool) -> None:
    for key, value in _list_changes(config, before).items():
        if key in config.sub_configs and value and getattr(before, key, None):
            parts = getattr(config, key), getattr(before, key)
            # An older config holds the text model's settings at the top, or there too.
            if key == "text_config" and (not values.get(key) or "hidden_size" in values):
                _apply_changes(values, *parts, knows_new_spelling)
            if values.get(key) or key != "text_config":
                _apply_changes(values.setdefault(key, {}), *parts, knows_new_spelling)
        elif key == "rope_parameters":
            if knows_new_spelling or key in values:
                values[key] = value
            if key not in values or "rope_theta" in values:
                _spell_rope(values, value)
        else:
            aliases = [alias for alias, name in config.attribute_map.items() if name == key and alias in values]
            values.update(dict.fromkeys([key, *aliases], value))


def _spell_rope(values: Values, parameters: Values | None) -> None:
    """Write rope_parameters as transformers 4 reads them."""
    if parameters and "full_attention" in parameters:  # one set for each type of layer
        if "rope_local_base_freq" in values:
            values["rope_local_base_freq"] = parameters["sliding_attention"]["rope_theta"]
        parameters = parameters["full_attention"] if "rope_theta" in values else None
    if not parameters or "rope_theta" not in parameters:
        return
    scaling = dict(parameters)
    for name, older in _OLDER_NAMES.items():
        if name in scaling:
            values.update(dict.fromkeys([name, older] if older in values else [name], scaling.pop(name)))
    values["rope_scaling"] = None if scaling == {"rope_type": "default"} else scaling


def _declare_dtype(values: Values, name: str) -> None:
    """No exported tensor is quantised, whatever the source's were."""
    values.pop("quantization_config", None)
    for key, value in values.items():
        if key in ("dtype", "torch_dtype"):
            values[key] = name
        elif isinstance(value, dict):
            _declare_dtype(value, name)


class Leftovers:
    """The source's tensors for which the trained model has no place. They stay mapped from its files until written."""

    def __init__(
        self, tensors: Tensors, scales: dict[str, Tensors], config: Any, num_tokens: int, dtype: torch.dtype
    ) -> None:
        """`config` is the source's. `num_tokens` and `dtype` are the export's."""
        self._tensors, self._scales = tensors, {name: scales[name] for name in tensors if name in scales}
        text_config = config.get_text_config()
        settings = getattr(config, "quantization_config", None) or getattr(text_config, "quantization_config", None)
        self._block = (settings or {}).get("weight_block_size")
        self.planned: Tensors = {}  # on the meta device, as they will be written
        table_shape = (text_config.vocab_size, getattr(text_config, "hidden_size", 0))
        usual_dtype = config.dtype or text_config.dtype
        for name, tensor in tensors.items():
            shape = measure_dequantised(name, tensor, scales[name]) if name in scales else tensor.shape
            # A multi-token-prediction layer may have its own copies of the tables, which must fit the vocabulary.
            if shape == table_shape and re.search("embed|head", name):
                shape = torch.Size([num_tokens, shape[1]])
            is_usual = name in scales or (tensor.is_floating_point() and usual_dtype in (None, tensor.dtype))
            self.planned[name] = torch.empty(shape, dtype=dtype if is_usual else tensor.dtype, device="meta")

    def count_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.planned.values())

    def read(self, name: str, embedding: Any, head: Tensor | None) -> Tensor:
        """Return one as planned. A new token's row is that of the trained `embedding` or `head`."""
        planned, tensor = self.planned[name], self._tensors[name]
        if name in self._scales:
            tensor = dequantise(tensor, self._scales[name], self._block)
        tensor = tensor.to(planned.dtype)
        if tensor.shape != planned.shape:
            table = head if "head" in name and head is not None else embedding
            tensor = torch.cat([tensor[: len(planned)], table[len(tensor) :].to(planned.dtype)])
        return tensor


class ModelWriter:
    """Create it on the main thread, since building a model changes torch's default type for all of them."""

    def __init__(self, model: Any, options: LoadOptions, dtype: torch.dtype) -> None:
        """`model` may hold an adapter. If it did not come from the files that `options` name, it has no source."""
        config = copy.deepcopy(model.config)
        embedding, head = map(find_table, (model.get_input_embeddings(), model.get_output_embeddings()))
        if says_tied(model) and embedding.weight is not head.weight:
            declare_tying(config, False)  # or a serving engine would ignore the head
        self._skeleton, self._dtype = _build_skeleton(type(model), config), dtype
        path, revision = options.model_name_or_path, options.revision
        self._has_source = str(model.name_or_path) == path
        file = find_file(path, "config.json", revision) if self._has_source else None
        source = json.loads(file.read_bytes()) if file else {}
        tensors, scales = split_scales(read_weights(path, revision) if source else {})

        known, original = self._skeleton.state_dict(), config
        if source:
            original = load_config(options.replace(config_overrides={}))
            if options.config_overrides:  # the layers that they removed are not wanted back
                part = original if type(original) is type(config) else original.get_text_config()
                known |= _build_skeleton(type(model), copy.deepcopy(part)).state_dict()
        self._renamed, self._converted = _place(tensors, self._skeleton, known)
        placed = {*self._renamed, *self._converted, SCORE}  # a classifier's head does not go with new weights
        others = {name: tensor for name, tensor in tensors.items() if name not in placed}
        self._leftovers = Leftovers(others, scales, original, count_vocabulary(self._skeleton), dtype)

        if type(original) is not type(config):  # only its text model was loaded
            config, text_config = load_config(options), config
            config.text_config = text_config
            if hasattr(config, "tie_word_embeddings"):
                config.tie_word_embeddings = says_tied(self._skeleton)
        self.config = describe_config(config, source, dtype)
        if not source.get("architectures") or is_classifier(original):
            self.config["architectures"] = [type(model).__name__]
        else:
            self.config["architectures"] = source["architectures"]

    def count_extra_bytes(self) -> int:
        """Return the size of what is written beside the model's own weights: leftovers, and a tied head's copy."""
        weights = self._skeleton.state_dict(keep_vars=True)
        stored = [weights[name] for name in self._renamed.values() if name in weights]
        num_repeated = sum(weight.numel() for weight in stored) - sum(weight.numel() for weight in set(stored))
        return self._leftovers.count_bytes() + num_repeated * self._dtype.itemsize

    def write(self, weights: dict[str, Tensor], folder: Path, key: Key | None = None) -> dict[str, Tensor]:
        """Write a full state dict, and return what the files should hold."""
        own = self._name_as_source(weights)
        tables = [weights.get(f"{name}.weight") for name in name_tables(self._skeleton)]
        expected = self._leftovers.planned | own
        shards = split_state_dict_into_shards_factory(
            expected,
            get_storage_size=lambda tensor: tensor.nbytes,
            filename_pattern="model{suffix}.safetensors",
            max_shard_size=_SHARD_BYTES,
        )
        for file, names in shards.filename_to_tensors.items():
            tensors, seen = {}, set()
            for name in names:
                tensor = (own[name] if name in own else self._leftovers.read(name, *tables)).contiguous()
                tensors[name] = tensor.clone() if tensor.data_ptr() in seen else tensor  # safetensors refuses ties
                seen.add(tensor.data_ptr())
            save_tensors(tensors, folder / file, key)
        if shards.is_sharded:
            index = {"metadata": shards.metadata, "weight_map": shards.tensor_to_filename}
            write_json(index, folder / "model.safetensors.index.json")
        if not self._has_source and self._skeleton.is_remote_code():  # else it is among the source's other files
            custom_object_save(self._skeleton, folder)
        write_json(self.config, folder / "config.json")
        return expected

    def _name_as_source(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        named = {stored: weights[name] for stored, name in self._renamed.items() if name in weights}
        rest, done = {}, {*self._renamed.values(), *(self._skeleton._keys_to_ignore_on_save or ())}
        written = {(weight.data_ptr(), weight.shape) for weight in named.values()}
        for name, weight in weights.items():  # a tied weight is written as often as the source has it, or once
            if name not in done and ((place := (weight.data_ptr(), weight.shape)) not in written or not weight.numel()):
                rest[name] = weight
                written.add(place)
        # transformers adds or removes the prefix as it loads, and does not undo that.
        prefix = f"{self._skeleton.base_model_prefix}."
        has_prefix = any(stored == prefix + name for stored, name in self._renamed.items())
        for name, weight in revert_weight_conversion(self._skeleton, rest).items():
            usual = prefix + name if has_prefix and name != SCORE else name
            choices = (name, prefix + name, name.removeprefix(prefix))
            named[next((choice for choice in choices if choice in self._converted), usual)] = weight
        return named


def write_json(values: Any, path: Path) -> None:
    path.write_text(json.dumps(values, indent=2, sort_keys=True, ensure_ascii=False) + "\n", encoding="utf-8")


def _build_skeleton(model_class: Any, config: Any) -> Any:
    with torch.device("meta"):
        return model_class._from_config(config)


def _place(names: Collection[str], skeleton: Any, known: dict[str, Tensor]) -> tuple[dict[str, str], set[str]]:
    """Follow a checkpoint's names as transformers does, and leave the conversions that apply on the skeleton.

    Return the model's name of each tensor that is loaded as it is, and the tensors that are fused, split or transposed.
    """

    def follow(names: Collection[str]) -> tuple[dict[str, str], set[str]]:
        conversions, renamed, converted = get_model_conversion_mapping(skeleton), {}, set()
        renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        converters = [each for each in conversions if isinstance(each, WeightConverter)]
        for name in sorted(names):
            new, pattern = rename_source_key(name, renamings, converters, skeleton.base_model_prefix, known)
            if new not in known and name in known:
                new, pattern = name, None
            if new in known and pattern is None:
                renamed[name] = new
            elif new in known:
                converted.add(name)
        skeleton._weight_conversions = [each for each in conversions if each.was_used()] if names else None
        return renamed, converted

    renamed, converted = follow(names)
    return follow([*renamed, *converted])  # a leftover may be stored in another way, which must not count
