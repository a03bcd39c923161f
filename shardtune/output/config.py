"""An export's config.json: the source's own, with only what the run changed.

transformers would write it in its present spelling, of which older versions and converters ignore parts in silence.
"""

import copy
import json
import tempfile
from pathlib import Path
from typing import Any

import torch

Values = dict[str, Any]
_SET_APART = ("architectures", "dtype", "quantization_config", "transformers_version")
_OLDER_NAMES = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}


def describe_config(config: Any, source: Values | None, dtype: torch.dtype) -> Values:
    """Return the content of a config.json that transformers reads as `config`, spelt as `source` is."""
    values = copy.deepcopy(source)
    for knows_new_spelling in (False, True) if values else ():  # the second pass adds what the old one cannot say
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
