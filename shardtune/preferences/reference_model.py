"""Which model is the reference: the options that load a named one, and a hash of what decides its values."""

import json
from typing import Any

from peft.tuners.lora import LoraLayer

from shardtune.data.pairs import PairFormat
from shardtune.data.tokenizer import hash_json
from shardtune.errors import UserError
from shardtune.files.paths import refuse_mistyped
from shardtune.inference.load import load_served_tokenizer
from shardtune.inference.serving_options import ServingOptions
from shardtune.model.load import follow_4bit_checkpoint
from shardtune.preferences.options import PreferenceOptions
from shardtune.world import World


def describe_reference(options: PreferenceOptions, pair_format: PairFormat, world: World) -> PreferenceOptions:
    """Return the options that load --ref_model_name_or_path as the model. Every rank must call this."""
    path, ours = str(options.ref_model_name_or_path), pair_format.tokenizer.get_vocab()
    before_markers = {token: ours[token] for token in ours if ours[token] not in pair_format.added_token_ids}
    with world.together():
        named = ServingOptions(
            model_name_or_path=path, revision=options.ref_revision, trust_remote_code=options.trust_remote_code
        )
        refuse_mistyped(path, "reference")
        if load_served_tokenizer(named).get_vocab() not in (ours, before_markers):
            raise UserError(f"The reference {path} has another tokenizer. Name one with the model's.")
    base = named.find_base()
    world.require_same({"the reference": bool(base)})  # an adapter loads with other collectives
    own = options.replace(
        model_name_or_path=base or path, revision=named.revision, lora=bool(base),
        init_adapter=path if base else None, lora_init="standard",
        activation_checkpointing="off", freeze_parameters=(), unfrozen_parameters=(),
        given=options.given - {"lora_r", "lora_alpha", "use_rslora", "use_dora"},  # those are the policy's
    )  # fmt: skip
    with world.together():
        return follow_4bit_checkpoint(own)


def identify_model(model: Any, fingerprint: str, options: PreferenceOptions) -> dict[str, str]:
    """Hash what decides the table's values, besides the compute type: the `model` itself, and lesser `settings`."""
    sample, _, whole = fingerprint.partition(":")
    sample = hash_json([sample, options.config_overrides, options.load_in_4bit, options.seed])
    scales = [layer.scaling for layer in model.modules() if isinstance(layer, LoraLayer)]
    config = json.loads(model.config.to_json_string())
    config.pop("transformers_version", None)
    settings = [config, scales, options.quantize_experts, options.lora and options.lora_init]
    return {"model": f"{sample}:{hash_json(whole)}", "settings": hash_json(settings)}
