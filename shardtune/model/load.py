"""What surrounds `from_pretrained`: the config before it, the checks after it, and its errors in plain words.

Weights stay in the checkpoint's type, mapped from its files, so a node's ranks share one copy of them.
They also share those that transformers converts. Sharding then takes them a layer at a time.
"""

import contextlib
import copy
import inspect
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers

from shardtune.errors import UserError, say, suggest, summarise
from shardtune.files.paths import refuse_mistyped
from shardtune.files.vault import is_encrypted
from shardtune.model.conversions import take_turns
from shardtune.model.files import needs_download
from shardtune.model.load_cost import LoadCost, count_load, list_stored, require_host_room
from shardtune.model.parts import (
    declare_tying,
    find_vision_weights,
    needs_towers,
)
from shardtune.model.quantized import (
    WAY_OUT,
    accept_quantization,
    expand_mxfp4_by_expert,
    find_quantization,
    make_plain,
)
from shardtune.model.unlocked import open_folder
from shardtune.options.hub_adapters import is_hub_adapter
from shardtune.options.model import LoadOptions, ModelOptions
from shardtune.options.names import suggest_path
from shardtune.options.parse import declared_fields
from shardtune.world import World

M = TypeVar("M", bound=ModelOptions)
SCORE = "score.weight"  # what transformers' classifiers call their head


def quieten_transformers() -> None:
    """Its bars and notes would repeat on every rank. What matters in them is checked here and reported once."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    names = ["bitsandbytes", "kernels"]  # peft imports the first wherever it is installed, and that the second
    if not _is_first_on_node():
        names.append("huggingface_hub")
    for name in names:
        logging.getLogger(name).setLevel(logging.ERROR)


def _is_first_on_node() -> bool:
    return os.environ.get("LOCAL_RANK", "0") == "0"


def load_config(options: LoadOptions, needs_head: bool = True) -> Any:
    """Return the model's config, with --config_overrides. A scorer does not need the vocabulary's head."""
    path, revision = options.model_name_or_path, options.revision
    refuse_mistyped(path)
    if (adapter := getattr(options, "init_adapter", None)) and not os.path.exists(adapter):
        hint = suggest_path(adapter) or " Name a folder, or an adapter on the Hub that you have access to."
        raise UserError(f"--init_adapter {adapter} does not exist.{hint}")
    is_adapter = f"{path} is an adapter. Give its base as --model_name_or_path, and it as --init_adapter."
    if (Path(path) / "adapter_config.json").exists():
        raise UserError(is_adapter)
    try:
        config = transformers.AutoConfig.from_pretrained(
            path, revision=revision, trust_remote_code=options.trust_remote_code
        )
    except Exception as error:
        if not is_hub_adapter(path, revision):
            raise _explain_failure(path, revision, error) from None
        if options.takes_adapter:  # the cache, which held a model by this name, now knows better
            raise UserError(f"{path} has become an adapter since it was last fetched. Repeat the command.") from None
        raise UserError(is_adapter) from None
    config = override_config(config, options.config_overrides) if options.config_overrides else config
    accept_quantization(config, path)
    if not needs_head and is_classifier(config):  # its files hold no head, and a tied one takes no room
        declare_tying(config, True)
    return config


def follow_4bit_checkpoint(options: M) -> M:
    """Under LoRA, use a 4-bit checkpoint of bitsandbytes as it is, unless the user says otherwise."""
    is_open = "load_in_4bit" in declared_fields(type(options)) and "load_in_4bit" not in options.given
    if not options.lora or options.load_in_4bit or not is_open:
        return options
    if not find_quantization(load_config(options)).get("load_in_4bit"):
        return options
    packs_experts = options.quantize_experts and "quantize_experts" in options.given
    return options.replace(load_in_4bit=True, quantize_experts=packs_experts)


def build_on_meta(config: Any, adapter: str | Path | None, trust_remote_code: bool, has_images: bool = False) -> Any:
    with torch.device("meta"):
        return choose_auto_class(config, adapter, has_images).from_config(config, trust_remote_code=trust_remote_code)


def predict_load(options: LoadOptions, dtype: torch.dtype | None = None) -> LoadCost:
    """Return what loading in `dtype`, or in the checkpoint's type, takes of a host's memory. No weight is read."""
    config = load_config(options)
    with torch.random.fork_rng(devices=[]):
        adapter = getattr(options, "init_adapter", None)
        model = build_on_meta(copy.deepcopy(config), adapter, options.trust_remote_code, options.has_images)
    stored = list_stored(options.model_name_or_path, options.revision)
    return count_load(model, config, stored, dtype, getattr(options, "load_in_4bit", False))


@contextlib.contextmanager
def load_once(options: LoadOptions, world: World, dtype: torch.dtype | None = None) -> Iterator[str]:
    """Wrap `from_pretrained`, so that a node holds one copy of the weights, and is refused if it has no room for that.

    Yield the name or the folder to load. Every rank must enter, and an error on one is raised on all. The block must
    hold no collective, since the first rank of each node runs it before the others.
    """
    path = options.model_name_or_path
    with take_turns(os.path.realpath(path), world) as is_first:
        cost = None
        with contextlib.suppress(Exception):  # the block will meet the same and explain it, or loads another class
            cost = predict_load(options, dtype) if is_first else None
        if cost:
            require_host_room(cost, path)
        with explain_loading(path, options.revision), expand_mxfp4_by_expert(), open_folder(path) as files:
            yield files


@contextlib.contextmanager
def explain_loading(path: str, revision: str | None = None) -> Iterator[None]:
    """Wrap `from_pretrained`. Announces a download, and turns a failure into advice."""
    if _is_first_on_node() and needs_download(path, revision):
        say(f"Downloading the weights of {path}.")
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise _explain_failure(path, revision, error) from None


def _explain_failure(path: str, revision: str | None, error: Exception) -> UserError:
    if "trust_remote_code" in str(error):
        return UserError(f"{path} comes with Python code of its own. Pass --trust_remote_code if you trust it.")
    folder = Path(path)
    if (folder / "run_config.json").exists():
        return UserError(f"Cannot load the model {path}: it is a run's folder. Name an export, such as {folder}/final.")
    if is_encrypted(folder) and f"found in directory {path}" in str(error):
        return UserError(
            f"{path} is encrypted, and this script cannot open it. Load it within st.load_once, as sft.py does."
        )
    where = f" at --revision {revision}" if revision and not folder.exists() else ""
    return UserError(
        f"Cannot load the model {path}{where} ({summarise(error)}). "
        "Give a Hugging Face name that you have access to, or a folder with config.json and weights."
        + suggest_path(path)
    )


def override_config(config: Any, overrides: dict[str, Any]) -> Any:
    values = config.to_dict()
    places = dict(_list_keys(values))
    for key, value in overrides.items():
        # A bare name reaches into the text model's config, or into rope_parameters.
        paths = (f"text_config.{key}", key, f"text_config.rope_parameters.{key}", f"rope_parameters.{key}")
        path = next((path for path in paths if path in places), None)
        if path is None:
            raise UserError(f"--config_overrides: the model's config has no {key}.{suggest(key, places)}")
        places[path][path.rpartition(".")[2]] = value
    try:
        return type(config).from_dict(values)
    except Exception as error:
        raise UserError(f"--config_overrides gives an invalid config: {' '.join(str(error).split())}") from None


def _list_keys(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    for key, value in values.items():
        yield f"{prefix}{key}", values
        if isinstance(value, dict):
            yield from _list_keys(value, f"{prefix}{key}.")


def choose_auto_class(config: Any, adapter: str | Path | None = None, has_images: bool = False) -> Any:
    """Return AutoModelForCausalLM, or AutoModelForImageTextToText where model, `adapter` or data needs a tower."""
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    is_causal |= "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    takes_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if needs_towers(config, adapter) or (takes_images and (has_images or not is_causal)):
        return transformers.AutoModelForImageTextToText
    if not is_causal:
        raise UserError(f"A {config.model_type} model is not a causal language model. Choose a decoder-only one.")
    return transformers.AutoModelForCausalLM


def choose_attention(config: Any, attn_impl: str = "auto") -> str | None:
    """Return the `attn_implementation` to load with. It is the self-check's reference, and SDPA cannot soft-cap."""
    has_soft_cap = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    return "eager" if attn_impl == "eager" or has_soft_cap else None


def check_loaded(
    model: Any, report: dict[str, Any], path: str, needs_head: bool = True, keeps_4bit: bool = False
) -> list[str]:
    """Refuse a model whose files left a weight unfilled. Return the names in them that it has no place for.

    A quantised model becomes a plain one. With `keeps_4bit`, bitsandbytes' codes stay packed for `WeightPlacer`.
    """
    unfilled = sorted([*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])])
    unfilled += [name for name, tensor in (*model.named_parameters(), *model.named_buffers()) if tensor.is_meta]
    if not needs_head:
        head = next(name for name, module in model.named_modules() if module is model.get_output_embeddings())
        unfilled = [name for name in unfilled if not name.startswith(f"{head}.")]
    if unfilled and getattr(model, "hf_quantizer", None):
        raise UserError(f"transformers cannot load {unfilled[0]} from the quantised files of {path}. {WAY_OUT}")
    if unfilled:
        raise UserError(
            f"{path} lacks {len(unfilled)} of the model's weights, or has them in other shapes: "
            f"{', '.join(unfilled[:3])}. They would train from noise. Check the files and --config_overrides."
        )
    model.name_or_path = model.config.name_or_path = path  # an encrypted one was loaded through links
    make_plain(model, report["unexpected_keys"], path, keeps_4bit)
    return sorted(name for name in report["unexpected_keys"] if needs_head or name != SCORE)


def load_pretrained(
    options: LoadOptions, dtype: torch.dtype | str = "auto", needs_head: bool = True, adapter: Path | None = None
) -> Any:
    """Load a model in one process, to run it or to merge into it. The scripts load the one that they train."""
    config, path = load_config(options, needs_head), options.model_name_or_path
    with load_once(options, World(), dtype if isinstance(dtype, torch.dtype) else None) as files:
        model, report = choose_auto_class(config, adapter, options.has_images).from_pretrained(
            files, revision=options.revision, config=config, dtype=dtype, attn_implementation=choose_attention(config),
            trust_remote_code=options.trust_remote_code, output_loading_info=True, ignore_mismatched_sizes=True,
            use_kernels=False, device_map="cpu",
        )  # fmt: skip
    check_loaded(model, report, path, needs_head)
    if options.has_images:
        accept_images(model)
    return model


def accept_images(model: Any) -> None:
    """Let the model's tower run, or refuse a model whose forward cannot be given its features."""
    kind = model.config.model_type
    if not find_vision_weights(model):
        raise UserError(f"The data has images, but a {kind} model has no vision tower. Choose a vision-language model.")
    require_encoded_images(model, kind)
    model.sees_images = True


def require_encoded_images(model: Any, kind: str) -> None:
    if "mm_encoder_outputs" not in inspect.signature(model.forward).parameters:
        raise UserError(
            f"In transformers {transformers.__version__}, a {kind} model cannot take images that are already encoded. "
            "Images need transformers 5.18 or newer, and a family that puts them among its tokens."
        )


def is_classifier(config: Any) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
