"""The files beside an export's weights: the tokenizer, the generation config, and the source's that are still true."""

import contextlib
import copy
import json
import re
import shutil
from pathlib import Path
from typing import Any

import transformers

from shardtune.data.tokenizer import load_tokenizer
from shardtune.errors import UserError
from shardtune.models.files import find_file, list_files
from shardtune.models.options import LoadOptions
from shardtune.models.parts import list_end_ids
from shardtune.output.model import write_json
from shardtune.world import World

_TOKENIZER_ENTRY_BYTES = 72  # in tokenizer.json, with its merge
_WEIGHTS = re.compile(
    r"\.(safetensors|bin|pth?|ckpt|distcp|gguf|ggml|onnx(_data)?|h5|msgpack|ot|tflite|mlmodel|npz|nemo)(\.index\.json)?$"
)
_NEVER_COPIED = re.compile(
    r"(^|/)(\.|__pycache__/)"
    r"|^(config|generation_config|tokenizer|tokenizer_config)\.json$|^chat_template\.jinja$|^additional_chat_templates/"
    # These describe the old weights, or the run that made them.
    r"|^README|^(runs|wandb)/|(^|/)(events\.out|checklist\.chk|SHA256SUMS)"
    r"|^(params|adapter_config|scorer|draft|trainer_state|\w+_results|\w*quant\w*_config)\.json$"
)
_DATA = re.compile(r"\.(jsonl|ndjson|csv|tsv|parquet|arrow|xlsx|age|enc|zip|gz|zst|bz2|xz|tar|log|lock)$")
_VOCABULARY = re.compile(r"^(vocab\.(json|txt)|merges\.txt|tokenizer\.model.*|[^/]*\.(model|tiktoken))$")
_TOKEN_LISTS = ("added_tokens.json", "special_tokens_map.json")
_TEMPLATE, _TEKKEN = "chat_template.json", "tekken.json"  # Mistral's holds both the tokens and the chat format


class Companions:
    def __init__(self, tokenizer: Any, generation_config: Any, source: str | None, options: LoadOptions) -> None:
        """`tokenizer` is as it was trained with. `source` is the model's folder or Hub name, if it has one."""
        self._tokenizer, self._generation_config = tokenizer, generation_config
        origin, trust = str(tokenizer.name_or_path), options.trust_remote_code
        self._files = _choose_files(source, options.revision, tokenizer, trust) if source else {}
        tokenizer_revision = options.revision if origin == source else options.tokenizer_revision
        if origin and origin != source:
            files = _choose_files(origin, tokenizer_revision, tokenizer, trust)
            self._files |= {name: file for name, file in files.items() if _is_tokenizers(name)}
        declared = find_file(origin, "tokenizer_config.json", tokenizer_revision) if origin else None
        self._declared = json.loads(declared.read_bytes()) if declared else {}
        self.num_bytes = _TOKENIZER_ENTRY_BYTES * len(tokenizer) + sum(f.stat().st_size for f in self._files.values())

    def write(self, folder: Path) -> None:
        for name, file in self._files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileNotFoundError):  # a source that was removed meanwhile must not cost the run
                shutil.copyfile(file, folder / name)
        if self._generation_config is not None:
            self._generation_config.save_pretrained(folder)
        self._tokenizer.save_pretrained(folder)
        path = folder / "tokenizer_config.json"
        write_json(settings := self._spell_for_all(json.loads(path.read_bytes())), path)
        if "added_tokens.json" in self._files:
            added, first = self._tokenizer.get_added_vocab(), self._tokenizer.vocab_size
            write_json({token: id_ for token, id_ in added.items() if id_ >= first}, folder / "added_tokens.json")
        if "special_tokens_map.json" in self._files:
            names = [*self._tokenizer.special_tokens_map, "additional_special_tokens"]
            write_json({name: settings[name] for name in names if name in settings}, folder / "special_tokens_map.json")

    def _spell_for_all(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Return a tokenizer_config.json of transformers 5 in the spelling that version 4 and converters read too."""
        if isinstance(settings.get("extra_special_tokens"), list):
            settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
        if named := settings.pop("model_specific_special_tokens", None):
            settings["extra_special_tokens"] = named
        if settings["tokenizer_class"] == "TokenizersBackend":
            settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        added = self._tokenizer.added_tokens_decoder
        settings["added_tokens_decoder"] = {str(token_id): token.__getstate__() for token_id, token in added.items()}
        for key in ("add_bos_token", "add_eos_token", "add_prefix_space", "legacy"):  # 4 rebuilds a tokenizer by these
            settings.pop(key, None)
            settings |= {key: self._declared[key]} if key in self._declared else {}
        if "chat_template" in self._declared and isinstance(self._tokenizer.chat_template, str):
            settings["chat_template"] = self._tokenizer.chat_template
        return settings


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


def _is_tokenizers(name: str) -> bool:
    return bool(_VOCABULARY.match(name)) or name in (*_TOKEN_LISTS, _TEMPLATE, _TEKKEN)


def _choose_files(path: str, revision: str | None, tokenizer: Any, trust_remote_code: bool) -> dict[str, Path]:
    """Return the files of a model or tokenizer that hold for an export with `tokenizer`, and fetch them."""
    names = list_files(path, revision)
    # A subfolder with such files is another form of the model, such as original/ or onnx/, a dataset, or a run's.
    stale = {name.partition("/")[0] for name in names if _WEIGHTS.search(name) or _DATA.search(name)}
    names = [name for name in names if name.partition("/")[0] not in stale and not _NEVER_COPIED.search(name)]
    if any(map(_is_tokenizers, names)):
        untrue = _list_untrue(names, path, revision, tokenizer, trust_remote_code)
        names = [name for name in names if name not in untrue]
    return {name: file for name in names if (file := find_file(path, name, revision))}


def _list_untrue(names: list[str], path: str, revision: str | None, tokenizer: Any, trust: bool) -> list[str]:
    """A file of the vocabulary stays true when tokens are added, since those are listed beside it."""
    try:
        theirs = load_tokenizer(path, trust, revision)
    except UserError:
        return list(filter(_is_tokenizers, names))
    old, new = theirs.get_vocab(), tokenizer.get_vocab()
    if not old.items() <= new.items():
        return list(filter(_is_tokenizers, names))
    if theirs.chat_template != tokenizer.chat_template:
        return [_TEMPLATE, _TEKKEN]
    return [] if len(old) == len(new) else [_TEKKEN]
