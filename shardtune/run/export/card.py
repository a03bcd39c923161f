"""An export's model card, README.md: where the model comes from, how it was trained, and how to use it.

A card is made to be published. It holds no text of the data, and of a local file only the name. With protected data
it leaves out those names too, and every option that could quote the data, such as a column's name.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from shardtune.data.overlap import describe_overlap
from shardtune.errors import summarise
from shardtune.options.hub_adapters import name_adapter
from shardtune.options.model import MODEL_PATHS, LoadOptions
from shardtune.options.parse import declared_fields
from shardtune.options.training import TrainingOptions
from shardtune.run.export.card_head import hide_folder, introduce
from shardtune.run.export.markdown import spell_block, spell_table, spell_text
from shardtune.run.folder import OutputFolder
from shardtune.run.hiding import alias_eval_sets, drop_text_options, rename_metric
from shardtune.run.published import add_file
from shardtune.world import announce

_PATH_ENDINGS = (  # of options' names
    *MODEL_PATHS, "_path", "_file", "_dir", "_folder", "_dataset", "dataset_options", "sample_format", "reward",
)  # fmt: skip
_ALWAYS_SHOWN = (
    "learning_rate", "lr_scheduler_type", "num_train_epochs", "max_length", "seed", "lora_r", "lora_alpha", "loss_type",
    "beta", "kl_weight", "num_generations", "max_new_tokens", "temperature",
)  # fmt: skip
_NEVER_SHOWN = (
    "output_dir", "save_path", "cache_dir", "teacher_dir", "resume", "overwrite_output_dir", "extend", "askpass",
    "password_file", "report_to", "wandb_project", "run_name", "push_to_hub", "hub_model_id", "hub_private_repo",
    "teacher_url",
)  # fmt: skip


def write_cards(options: TrainingOptions, folder: OutputFolder) -> None:
    """Give the run's exports their cards, on rank 0. They are whole without one, so a failure is a warning."""
    for export in folder.list_results():
        _write_card(export, _list_parts(export, options, folder))


def write_merged_card(export: Path, base: str, options: LoadOptions, is_protected: bool) -> None:
    """Give a card to what `infer.py merge` has made of the adapter that `options` name."""

    def list_parts() -> Iterator[str]:
        adapter = options.model_name_or_path
        origin = f"It is the adapter {spell_text(hide_folder(name_adapter(adapter)))}, merged into those weights."
        yield from introduce(export, base, origin, options, is_protected)
        card = Path(adapter, "README.md")
        head, title, rest = card.read_text("utf-8", "replace").partition("\n## Data\n") if card.exists() else ("",) * 3
        if title and "\n- shardtune\n" in head:  # a run's
            yield f"What follows is from the adapter's card. Its figures were measured before the merge.\n{title}{rest}"

    _write_card(export, list_parts())


def _write_card(export: Path, parts: Iterator[str]) -> None:
    if (path := export / "README.md").exists():
        return announce(f"{path} is your own, so no model card replaces it.")
    try:
        add_file(path, "\n\n".join(parts).rstrip().encode(errors="backslashreplace") + b"\n")
    except Exception as error:
        announce(f"warning: {export} is whole, but has no model card ({summarise(error)}).")


def _list_parts(export: Path, options: TrainingOptions, folder: OutputFolder) -> Iterator[str]:
    config = folder.run_config
    merging = "It was trained as a LoRA adapter, which is merged into these weights." if options.lora else ""
    yield from introduce(export, options.model_name_or_path, merging, options, config["data"]["is_protected"])

    yield "## Data"
    sets, is_protected = config["data"]["sets"], config["data"]["is_protected"]
    aliases = alias_eval_sets(config["data"])
    named = {"train": sets["train"]} | {f"eval_{aliases.get(name, name)}": each for name, each in sets["eval"].items()}
    keys = ("rows", "source_rows", "source_tokens", "source_labels")
    yield spell_table(
        ["set", "rows used", "rows in its files", "their tokens", "their labels", "hash"],
        [
            [name, *(f"{each[key]:,}" if key in each else "streamed" for key in keys), each["hash"]]
            for name, each in named.items()
        ],
    )
    if "reward" in config["options"]:
        yield (
            "The rows are prompts, and the model was trained by GRPO on its own scored replies to them. "
            "The labels are the rows' answers, which only the rewards read."
        )
    if num_images := sets["train"].get("images"):
        yield f"The training data's files hold {num_images:,} distinct images. This folder's processor is the run's."
    for name, overlap in config["data"].get("overlaps", {}).items():
        yield f"{spell_text(f'eval_{aliases.get(name, name)}')}: {describe_overlap(overlap)}."
    if is_protected:
        yield "Encrypted data has the hash of its ciphertext. Its names, and options that are text, are left out."

    yield from _describe_metrics(export, options.keep_best, folder, aliases)

    hardware, choices = config["hardware"], config["choices"]
    versions = ", ".join(
        f"{name} {config['versions'][name]}" for name in ("shardtune", "torch", "transformers", "peft")
    )
    yield "## Training"
    yield (
        f"{choices['global_batch_size']:,} rows a step, in {choices.get('dtype')}, on {hardware['num_ranks']} × "
        f"{hardware['device']}, with {versions}. Options that were left at their defaults are mostly not listed."
    )
    yield spell_block(yaml.safe_dump(_choose_options(options, config["options"], is_protected)), "yaml")


def _describe_metrics(export: Path, keeps_best: bool, folder: OutputFolder, aliases: dict[str, str]) -> Iterator[str]:
    """Give each metric's first value, and its latest at the exported step. `aliases` rename eval sets."""
    progress, config = folder.progress, folder.run_config
    step = (keeps_best and progress.get("best_step")) or progress.get("step", 0)
    first: dict[str, str] = {}
    last: dict[str, str] = {}
    for row in map(json.loads, folder.metrics.splitlines()):
        if row["step"] > step:
            continue
        for name, value in row.items():
            if isinstance(value, float) and (name.startswith("eval_") or name.endswith(("loss", "accuracy", "reward"))):
                last[name] = f"{value:.4f} at step {row['step']:,}"
                first.setdefault(name, last[name])

    yield "## Metrics"
    if not step:
        yield "These weights are not trained: no step was taken."
        return
    yield f"These are the weights after step {step:,}, of {progress['step']:,} that were taken."
    if export != folder.final and (merged := progress.get("merged")):
        last |= {name: f"{merged[name]:.4f} at step {step:,}" for name in last if name in merged}
    elif export != folder.final and config["choices"]["save_dtype"] != "float32":
        yield "The figures were measured before the adapter was merged."
    rows = [[rename_metric(name, aliases), first[name], last[name]] for name in last]
    yield spell_table(["metric", "first", "last"], rows)


def _choose_options(options: TrainingOptions, values: dict[str, Any], is_protected: bool) -> dict[str, Any]:
    chosen, allowed = {}, drop_text_options(options, values) if is_protected else values
    for name, field in declared_fields(type(options)).items():
        value = values[name]
        is_default = value in (field.default, None, [], {})
        is_wanted = (not is_default or name in _ALWAYS_SHOWN) and (options.lora or not name.startswith("lora_"))
        if is_wanted and name not in _NEVER_SHOWN and name in allowed:
            chosen[name] = hide_folder(value) if name.endswith(_PATH_ENDINGS) else value
    return chosen
