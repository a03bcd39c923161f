"""`infer.py merge`: write an adapter and its base as one plain model, with all that a run's merged/ has."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from shardtune.errors import UserError, explain_errors, say
from shardtune.files.password import obtain_password
from shardtune.files.paths import refuse_mistyped
from shardtune.files.vault import Key, list_encrypted_models, open_key
from shardtune.inference.load import load_on_cpu, load_served_tokenizer
from shardtune.inference.options import MergeOptions
from shardtune.model.lora.merge import merge_adapter
from shardtune.options.config_file import spell_command
from shardtune.options.parse import parse_command, repeat_options
from shardtune.run.export.card import write_merged_card
from shardtune.run.export.companions import Companions, read_run_config, repair_generation_config
from shardtune.run.export.engines import repeat_for_chat, say_serve_commands
from shardtune.run.export.exporter import Contents, publish_checked
from shardtune.run.export.model import ModelWriter
from shardtune.run.export.ollama import write_modelfile
from shardtune.run.published import NO_RUN
from shardtune.world import DTYPES, World


def run_merge(argv: Sequence[str]) -> None:
    options = parse_command(MergeOptions, argv)
    path, base = options.model_name_or_path, options.find_base()
    target = Path(options.output_dir).expanduser().resolve()
    refuse_mistyped(path)
    if base is None:
        raise UserError(f"{path} has no adapter_config.json. Name a LoRA run's final/, or an adapter on the Hub.")
    if Path(path, "scorer.json").exists():
        raise UserError(f"{path} is a scorer. decide.py merges one, with --init_adapter, --dry_run and --save_merged.")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} already exists. Choose another --output_dir.")
    password, key = obtain_password(options, [], World()), None
    if options.encrypt_weights is not False and (encrypted := list_encrypted_models(options)):
        key = open_key(encrypted[0], password)
    elif options.encrypt_weights and password:
        key = Key.generate(password)
    merged = merge_adapter(load_on_cpu(options, DTYPES.get(options.save_dtype, "auto")))
    tokenizer = load_served_tokenizer(options)
    end_ids = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    generation_config = repair_generation_config(merged, end_ids)
    dtype = merged.get_input_embeddings().weight.dtype
    with explain_errors(f"Cannot read {base} for the export", "Check its files."):
        writer = ModelWriter(merged, options.for_base(), dtype)
        companions = Companions(tokenizer, generation_config, base, options)
    run = read_run_config(path)
    template_kwargs = options.template_kwargs or run.get("options", {}).get("template_kwargs", {})
    system_prompt = options.system_prompt or run.get("options", {}).get("system_prompt")
    is_protected = key is not None or run.get("data", {}).get("is_protected", False)

    def write(folder: Path) -> Contents:
        companions.write(folder)
        contents = {folder: writer.write(merged.state_dict(), folder, key)}
        write_modelfile(folder, tokenizer, template_kwargs, system_prompt, is_protected)
        return contents

    num_bytes = merged.get_memory_footprint() + writer.count_extra_bytes() + companions.num_bytes
    fix = "Choose another --output_dir."
    with explain_errors(f"Cannot write {target}", fix):
        if target.exists():
            target.rmdir()
        publish_checked(target, write, num_bytes, fix, owner=NO_RUN)
    has_images = bool(run.get("data", {}).get("sets", {}).get("train", {}).get("images"))
    options = options.replace(template_kwargs=template_kwargs, system_prompt=system_prompt, has_images=has_images)
    write_merged_card(target, base, options, is_protected)
    say_serve_commands(target)
    words = shlex.join([*repeat_options(options, "trust_remote_code"), *repeat_for_chat(options)])
    say(f"Saved {target}. Talk to it: {spell_command('chat', target)} {words}".rstrip())
