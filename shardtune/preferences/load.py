"""From the options to the format of the rows, and to a named reference's own options."""

from shardtune.data.pairs import PairFormat
from shardtune.data.tokenizer import load_chat_format
from shardtune.errors import UserError
from shardtune.files.paths import refuse_mistyped
from shardtune.inference.load import load_served_tokenizer
from shardtune.inference.options import ServingOptions
from shardtune.model.load import follow_4bit_checkpoint
from shardtune.preferences.options import PreferenceOptions
from shardtune.world import World


def load_pair_format(options: PreferenceOptions) -> PairFormat:
    """Return the tokenizer and its chat template, set to read preference rows."""
    path = options.tokenizer_path or options.model_name_or_path
    chats = load_chat_format(path, options, revision=options.tokenizer_revision)
    return PairFormat.extend(chats, takes_rated=options.loss_type == "kto")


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
