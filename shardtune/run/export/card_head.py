"""The first half of a model card, which needs no run: its header, its base, and the code and commands that use it."""

import contextlib
import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import yaml

from shardtune.data.tokenizer import load_tokenizer
from shardtune.errors import UserError
from shardtune.files.paths import find_file
from shardtune.files.vault import is_encrypted
from shardtune.options.hub_adapters import name_adapter
from shardtune.options.model import LoadOptions
from shardtune.options.parse import repeat_options
from shardtune.run.export.engines import (
    LOADING_OPTIONS,
    MERGE_ADVICE,
    has_changed_base,
    repeat_for_chat,
    spell_serve_commands,
)
from shardtune.run.export.markdown import spell_block, spell_text
from shardtune.run.export.ollama import read_limits


def introduce(export: Path, base: str, merging: str, options: LoadOptions, is_protected: bool) -> Iterator[str]:
    """Yield the header, where the model comes from, and how to use it. `merging` is said of a merged adapter."""
    folder, base = base, name_adapter(base)  # a draft's target may be an adapter from the Hub
    marks = {"scorer.json": "scorer", "draft.json": "draft model", "adapter_config.json": "LoRA adapter"}
    kind = next((kind for name, kind in marks.items() if (export / name).exists()), "fine-tune")
    is_on_hub, is_adapter = not _is_local(base), (export / "adapter_config.json").exists()

    header = _read_licence(folder, options.revision) | {"tags": ["shardtune"]}
    if kind != "draft model":
        header["library_name"] = "peft" if is_adapter else "transformers"
        header["pipeline_tag"] = "text-classification" if kind == "scorer" else "text-generation"
    if options.has_images:
        header["pipeline_tag"] = "image-text-to-text"
    if is_on_hub:
        header |= {"base_model": base.partition("@")[0], "base_model_relation": "adapter" if is_adapter else "finetune"}
    yield f"---\n{yaml.safe_dump(header)}---"

    name = spell_text(hide_folder(base))
    yield f"# A {kind} {'of' if kind == 'fine-tune' else 'for'} {name}"
    origin = "a local folder"
    if is_on_hub:
        origin = f"at commit {spell_text(options.revision)}" if options.revision and base == folder else "from the Hub"
    licence = header.get("license_name") or header.get("license")
    terms = f"Its licence is {spell_text(licence)}." if licence else "Its licence could not be read from its card."
    yield f"The base is {name}, {origin}. {terms} The data may have terms of its own."
    if merging and not is_adapter and kind != "draft model":
        yield merging
    if is_adapter and has_changed_base(export):
        yield "Its base was in 4 bits or had `config_overrides`. The commands below prepare it alike; peft does not."
    if _has_changed_template(export, folder, options.revision, options.trust_remote_code):
        yield (
            "**The chat template is not the base's.** Use this folder's tokenizer and `chat_template.jinja`, "
            "or prompts will not look as they did in training."
        )

    yield "## Use"
    if is_encrypted(export):
        yield (
            "If this folder holds `key.age`, its weights are encrypted. shardtune's commands ask for the password. "
            "For anything else, `shardtune data decrypt FOLDER --output DIR` gives the ordinary folder."
        )
    yield "From within a copy of this folder:"
    yield from _describe_use(export, kind, base, options, is_protected)


def _is_local(path: str) -> bool:
    return path.startswith(("/", "~", ".")) or os.path.exists(path.partition("/")[0])


def hide_folder(path: Any) -> Any:
    """Return a Hub name as it is, and of a local path or glob the last part."""
    if isinstance(path, list):
        return [hide_folder(each) for each in path]
    if isinstance(path, dict):
        return {hide_folder(each): value for each, value in path.items()}
    return Path(os.path.abspath(path)).name if isinstance(path, str) and _is_local(path) else path


def _read_licence(base: str, revision: str | None) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, yaml.YAMLError):
        if file := find_file(base, "README.md", revision):
            data = huggingface_hub.RepoCard.load(file).data.to_dict()
            return {key: data[key] for key in ("license", "license_name", "license_link") if key in data}
    return {}


def _has_changed_template(export: Path, base: str, revision: str | None, trust_remote_code: bool) -> bool:
    if not (file := export / "chat_template.jinja").exists():
        return False
    try:
        theirs = load_tokenizer(base, trust_remote_code, revision).chat_template
    except UserError:  # the base has no tokenizer
        return True
    theirs = theirs.get("default") if isinstance(theirs, dict) else theirs
    return (theirs or "").splitlines() != file.read_text(encoding="utf-8").splitlines()


def _spell_loading(kind: str, has_images: bool, trust_remote_code: bool) -> str:
    trust = ", trust_remote_code=True" if trust_remote_code else ""
    if kind == "scorer":
        return f'from infer import load_scorer  # of shardtune\n\nscorer = load_scorer("."{trust})'
    reader = "Processor" if has_images else "Tokenizer"
    if kind == "LoRA adapter":
        auto, arguments = "AutoPeftModelForCausalLM", f', dtype="float32"{trust}'
        imports = f"from peft import {auto}\nfrom transformers import Auto{reader}, GenerationConfig"
    else:
        auto, arguments = "AutoModelForImageTextToText" if has_images else "AutoModelForCausalLM", trust
        imports = f"from transformers import {auto}, Auto{reader}"
    code = (
        f'{imports}\n\n{reader.lower()} = Auto{reader}.from_pretrained("."{trust})\n'
        f'model = {auto}.from_pretrained("."{arguments})'
    )
    if kind == "LoRA adapter":
        code += "\n# peft keeps the base's stop tokens, with which a reply may run past the end of its turn."
        code += '\nmodel.get_base_model().generation_config = GenerationConfig.from_pretrained(".")'
    return code


def _describe_use(export: Path, kind: str, base: str, options: LoadOptions, is_protected: bool) -> Iterator[str]:
    def spell_command(*words: str) -> str:
        return spell_block(
            shlex.join(["shardtune", "infer", *words, *repeat_options(options, *LOADING_OPTIONS)]), "bash"
        )

    if kind == "draft model":
        target = "../merged" if (export / "target_adapter").exists() else hide_folder(base)
        yield spell_command("speculate", "--model_name_or_path", target, "--draft_model_path", ".", "--dataset", "FILE")
        return
    if kind != "LoRA adapter" or not has_changed_base(export):
        yield spell_block(_spell_loading(kind, options.has_images, options.trust_remote_code), "python")
    words = ["score", "--dataset", "FILE"] if kind == "scorer" else ["chat"]
    if options.has_images:
        words += ["--image", "FILE"]
    if not is_protected:
        words += repeat_for_chat(options)
    yield spell_command(*words, "--model_name_or_path", ".")
    hides_base = kind == "LoRA adapter" and _is_local(base)
    where = ", where BASE is the base's folder" if hides_base else ""
    for engine, command in spell_serve_commands(export, shown_as=".").items():
        yield f"With {engine}{where}:\n\n{spell_block(command, 'bash')}"
    yield from (limit.replace("<", "&lt;") for limit in read_limits(export))
    if kind == "LoRA adapter":
        yield f"{MERGE_ADVICE} Any engine that serves the base then serves the result:"
        words = [] if is_protected else repeat_options(options, "template_kwargs", "system_prompt")
        yield spell_command("merge", "--model_name_or_path", ".", "--output_dir", "../merged", *words)
    if repeat_options(options, "template_kwargs"):
        yield "Give the chat template the `template_kwargs` that it was trained with."
    if repeat_options(options, "system_prompt"):
        yield "Begin each chat with the system prompt that it was trained with."
