"""The files beside an export's weights: the tokenizer, the processor, the generation config, and some of the source's.

An export gets published, and a local source's folder may hold anything. So a file is copied only if it is known to
belong to a model, is still true, and is none of the run's inputs.
"""

import copy
import json
import re
from pathlib import Path
from typing import Any

import transformers
from transformers.dynamic_module_utils import get_relative_imports

from shardtune.data.processor import Processor
from shardtune.data.tokenizer import load_tokenizer
from shardtune.errors import UserError, say
from shardtune.files.paths import find_file
from shardtune.model.files import list_files
from shardtune.model.parts import list_end_ids
from shardtune.options.model import LoadOptions
from shardtune.run.export.model import write_json
from shardtune.run.folder import find_data_files
from shardtune.run.published import read_json_or_empty
from shardtune.world import announce

_TOKENIZER_ENTRY_BYTES = 72  # in tokenizer.json, with its merge
_NUM_NAMED = 8  # of the files that are left behind
_LEGAL = re.compile(
    r"((model|code|third.party)[_-])?(licen[cs]es?|notices?|copying|copyright|(acceptable_)?use_policy)"
    r"([_.-](model|code|weights|agreement|apache|mit|deepseek|llama|gemma|qwen)[\d._-]*)?(\.(txt|md|rst|pdf))?",
    re.IGNORECASE,
)
_IMAGE_CONFIGS = ("preprocessor_config.json", "processor_config.json")  # the second may hold the first, and then wins
_PROCESSORS = (*_IMAGE_CONFIGS, "video_preprocessor_config.json", "audio_tokenizer_config.json")
_VOCABULARY = re.compile(r"(tokenizer|spiece|tiktoken|sentencepiece(\.bpe)?)\.model(\.v\w+)?")
_BYTE_PAIRS = {"vocab.json", "merges.txt"}  # either alone may be a user's own file
_NOT_MISSED = re.compile(  # an export has its own, or they describe the old weights or the run that made them
    r"\..*|__pycache__/|README.*|Modelfile|(runs|wandb|state|onnx|original|additional_chat_templates)/|chat_template\.jinja"
    r"|((generation_|tokenizer_|adapter_)?config|tokenizer|params|scorer|draft|trainer_state|\w+_results)\.json"
    r"|.*\.(safetensors|pth?|gguf|onnx|h5|msgpack|ot|tflite)(\.index\.json|\.age)?|key\.age"
    r"|(pytorch_model|adapter_model|training_args).*\.bin(\.index\.json|\.age)?"
)
_TOKEN_LISTS = ("added_tokens.json", "special_tokens_map.json")
_TEMPLATE, _TEKKEN = "chat_template.json", "tekken.json"  # Mistral's holds both the tokens and the chat format


class Companions:
    def __init__(self, tokenizer: Any, generation_config: Any, source: str | None, options: LoadOptions) -> None:
        """`tokenizer` is as it was trained with. `source` is the model's folder or Hub name, if it has one."""
        self._tokenizer, self._generation_config = tokenizer, generation_config
        origin, trust = str(tokenizer.name_or_path), options.trust_remote_code
        tokenizer_revision = options.revision if origin == source else options.tokenizer_revision
        files = _choose_files(source, options.revision, tokenizer, trust) if source else {}
        if origin and origin != source:
            files |= _choose_files(origin, tokenizer_revision, tokenizer, trust, is_model=False)
            if source and (theirs := find_image_configs(origin, tokenizer_revision)):  # they go with the tokenizer
                files = {name: file for name, file in files.items() if name not in _IMAGE_CONFIGS} | theirs
        inputs = _find_inputs(vars(options))
        files = {name: file for name, file in files.items() if not any(map(file.samefile, inputs))}
        self._files = {name: file.read_bytes() for name, file in files.items()}  # the source may go while the run lasts
        if options.has_images:
            self._replace_templates(tokenizer.chat_template)
        if source:
            _tell_left_behind(source, options.revision, set(self._files))
        declared = find_file(origin, "tokenizer_config.json", tokenizer_revision) if origin else None
        self._declared = json.loads(declared.read_bytes()) if declared else {}
        self.num_bytes = _TOKENIZER_ENTRY_BYTES * len(tokenizer) + sum(map(len, self._files.values()))

    def _replace_templates(self, template: Any) -> None:
        """A processor prefers these files' templates to the tokenizer's, which is the one that was trained."""
        for name in self._files.keys() & {_TEMPLATE, "processor_config.json"}:
            if (config := json.loads(self._files[name])).get("chat_template", template) != template:
                self._files[name] = _dump(config | {"chat_template": template})

    def keep_settings(self, processor: Processor) -> None:
        """Put --processor_kwargs into the copied files.

        The processor's own `save_pretrained` would lose whatever could not be loaded here, such as its part for video.
        """
        if not processor.settings:
            return
        loaded = processor.loaded
        images = json.loads(loaded.image_processor.to_json_string())
        alone, whole = _IMAGE_CONFIGS
        configs = {alone: images | {"processor_class": type(loaded).__name__}}
        if "image_processor" in (config := json.loads(self._files.get(whole, "{}"))):
            configs[whole] = config | {"image_processor": images}
        self._files |= {name: _dump(config) for name, config in configs.items()}

    def write(self, folder: Path) -> None:
        for name, content in self._files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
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
            if key in self._declared:
                settings[key] = self._declared[key]
        if "chat_template" in self._declared and isinstance(self._tokenizer.chat_template, str):
            settings["chat_template"] = self._tokenizer.chat_template
        return settings


def repair_generation_config(model: Any, stop_token_ids: list[int]) -> Any:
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
        announce(f"The model's generation config contradicts itself. The export leaves out: {', '.join(dropped)}.")
    return repaired


def _dump(config: dict[str, Any]) -> bytes:
    return json.dumps(config, indent=2).encode() + b"\n"


def find_image_configs(path: str, revision: str | None = None) -> dict[str, Path]:
    return {name: file for name in _IMAGE_CONFIGS if (file := find_file(path, name, revision))}


def _is_tokenizers(name: str) -> bool:
    return bool(_VOCABULARY.fullmatch(name)) or name in (*_TOKEN_LISTS, _TEMPLATE, _TEKKEN)


def _choose_files(
    path: str, revision: str | None, tokenizer: Any, trust_remote_code: bool, is_model: bool = True
) -> dict[str, Path]:
    """Return the files of a model or tokenizer that hold for an export with `tokenizer`, and fetch them."""
    present = list_files(path, revision)
    declared = set(tokenizer.vocab_files_names.values()) - {"tokenizer.json", "tokenizer_config.json"}
    has_both = all(name in present and find_file(path, name, revision) for name in _BYTE_PAIRS)
    declared = declared | _BYTE_PAIRS if has_both else declared - _BYTE_PAIRS
    names = [name for name in present if _is_tokenizers(name) or name in declared]
    if names:
        untrue = _list_untrue(names, path, revision, tokenizer, trust_remote_code)
        names = [name for name in names if name not in untrue]
    if is_model:
        names += [name for name in present if name in _PROCESSORS or _LEGAL.fullmatch(name)]
        names += _list_code(path, revision, present)
    return {name: file for name in names if (file := find_file(path, name, revision))}


def _list_code(path: str, revision: str | None, present: list[str]) -> list[str]:
    """Return the modules that the configs' auto_map names, and those that these import."""
    pending, names = ["custom_generate/generate.py"], []
    for config in {"config.json", "tokenizer_config.json", *_PROCESSORS}.intersection(present):
        if file := find_file(path, config, revision):
            auto_map = json.dumps(read_json_or_empty(file).get("auto_map"))  # whose values may be lists
            pending += [f"{module}.py" for module in re.findall(r'([\w/-]+)\.\w+"', auto_map)]
    while pending:
        name = pending.pop()
        if name in present and name not in names and (file := find_file(path, name, revision)):
            names.append(name)
            for module in get_relative_imports(file):
                stem = Path(name).parent / module.replace(".", "/")
                pending += [f"{stem}.py", f"{stem}/__init__.py"]
    return names


def _find_inputs(values: dict[str, Any]) -> list[Path]:
    """Return the files that are the run's and no model's. To merge an adapter, those of the run that trained it."""
    trained = read_run_config(values["model_name_or_path"]).get("options", {})
    return list(filter(Path.exists, find_data_files(values) | find_data_files(trained)))


def read_run_config(export: str) -> dict[str, Any]:
    """Return the record of the run whose folder holds an export, if one does."""
    return read_json_or_empty(Path(export).absolute().parent / "run_config.json")


def _tell_left_behind(source: str, revision: str | None, copied: set[str]) -> None:
    names = [name for name in list_files(source, revision) if name not in copied]
    if not Path(source).is_dir():  # offline, the list has guesses
        names = [name for name in names if not (_is_tokenizers(name) or name in _BYTE_PAIRS or _LEGAL.fullmatch(name))]
    entries = {"".join(name.partition("/")[:2]) for name in names}  # a subfolder counts once
    if left := sorted(entry for entry in entries if not _NOT_MISSED.fullmatch(entry)):
        more = f" and {len(left) - _NUM_NAMED:,} more" if len(left) > _NUM_NAMED else ""
        say(f"Only a model's own files are copied from {source}. Left behind: {', '.join(left[:_NUM_NAMED])}{more}.")


def _list_untrue(names: list[str], path: str, revision: str | None, tokenizer: Any, trust: bool) -> list[str]:
    """A file of the vocabulary stays true when tokens are added, since those are listed beside it."""
    try:
        theirs = load_tokenizer(path, trust, revision)
    except UserError:
        return names
    old, new = theirs.get_vocab(), tokenizer.get_vocab()
    if not old.items() <= new.items():
        return names
    if theirs.chat_template != tokenizer.chat_template:
        return [_TEMPLATE, _TEKKEN]
    return [] if len(old) == len(new) else [_TEKKEN]
