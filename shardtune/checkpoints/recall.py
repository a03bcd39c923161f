"""The options that a resumed run takes from its checkpoint, so that a dropped flag or a new default changes nothing."""

import re
from pathlib import Path
from typing import Any

from shardtune.cli import option_values
from shardtune.errors import UserError
from shardtune.options import TrainingOptions

COMMIT_OPTIONS = {  # each with the option that names its model
    "revision": "model_name_or_path",
    "teacher_revision": "teacher_model_name_or_path",
    "ref_revision": "ref_model_name_or_path",
}
_RECALLED = (
    "warmup_steps", "warmup_ratio", "lora_expert_r", "lora_dropout", "lora_init", "lora_target_parameters",
    "quantize_experts", "eval_split", "eval_steps", "keep_best", "best_metric", "save_merged", "save_total_limit",
    "save_dtype", "save_path", "save_epochs",
)  # fmt: skip


def recall_options(options: TrainingOptions, saved: dict[str, Any]) -> dict[str, Any]:
    """Return the `saved` values that replace those of `options`. What the user gave stays, as does its rival."""
    if not saved:
        return {}
    now, names = option_values(options), set(_RECALLED)
    if not options.extend:  # which may be meant to go past an early stop
        names |= {name for name in now if name.startswith("early_stopping")}
    if Path(saved["save_path"]).is_absolute() and saved["output_dir"] != options.output_dir:
        names.remove("save_path")  # it holds the other folder's result
    if saved["tokenizer_path"] is None:  # and so not that of --init_adapter
        names.add("tokenizer_path")
    names -= options.given | {name for pair in options.rivals if options.given.intersection(pair) for name in pair}
    for name, model in COMMIT_OPTIONS.items():
        if now.get(model) and saved.get(name) and not re.fullmatch("[0-9a-f]{40}", now.get(name) or ""):
            is_adapter = Path(now[model], "adapter_config.json").exists()  # it may have moved, but not its base
            if is_adapter or now[model] == saved[model]:
                names.add(name)
    changes = {name: saved[name] for name in now if name in names and saved.get(name, now[name]) != now[name]}
    if "warmup_steps" in names and "warmup_steps" in saved and saved["warmup_ratio"] is None:
        changes["warmup_steps"] = saved["warmup_steps"]  # even the default's number, which a short run would lower
    if changes.get("keep_best") and options.eval_strategy == "no":
        raise UserError("This run has --keep_best, which needs evaluations. Drop --eval_strategy no.")
    return {name: tuple(value) if isinstance(value, list) else value for name, value in changes.items()}
