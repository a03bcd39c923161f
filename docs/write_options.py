"""Write the tables of docs/options.md and docs/migrating.md from the code: `make docs`."""

import sys
import textwrap
import typing
from pathlib import Path

PAGE = Path(__file__).with_name("options.md")
MIGRATING = PAGE.with_name("migrating.md")
MARK = "<!-- `make docs` writes the rest. -->\n"
# Our options, for those of other trainers whose rule in the table is a function, or only a remark.
LEADS_TO = {
    "added_tokens": "add_tokens add_special_tokens",
    "added_tokens eos_token": "special_tokens tokens",
    "beta kl_direction": "beta",
    "best_metric": "metric_for_best_model",
    "columns": "dataset_text_field",
    "config_overrides": "router_aux_loss_coef moe_aux_loss_coef",
    "cpu_offload": "fsdp_config",
    "dtype": "bf16 torch_dtype",
    "eval_dataset": "dataset_test_split test_datasets",
    "eval_fraction": "test_split_size val_set_size val_size",
    "eval_strategy": "evals_per_epoch",
    "gradient_accumulation_steps": "batch_size",
    "init_adapter": "adapter_name_or_path",
    "kl_weight": "kd_alpha kd_ce_alpha",
    "lora": "use_peft adapter finetuning_type",
    "lora_r": "lora_rank",
    "lora_target_modules": "lora_target_linear lora_target",
    "lora_tokens": "peft_trainable_token_indices",
    "lr_scheduler_kwargs": "cosine_min_lr_ratio",
    "max_length": "sequence_len",
    "num_train_epochs": "num_epochs",
    "per_device_train_batch_size": "micro_batch_size",
    "ref_model_name_or_path": "ref_model ref_model_adapters",
    "report_to": "use_wandb use_tensorboard use_mlflow",
    "resume": "resume_from_checkpoint",
    "reward": "reward_funcs",
    "sample_format": "chat_template_path chat_template_jinja",
    "sft_weight": "pref_ftx",
    "temperature": "temperature",
    "template_kwargs": "enable_thinking",
    "train_dataset": "dataset_name datasets dataset_config dataset_train_split pretraining_dataset dataset",
    "use_dora": "peft_use_dora",
    "use_rslora": "peft_use_rslora",
}
sys.path.insert(0, str(PAGE.parent.parent))


def render() -> str:
    from shardtune.decisions.options import DecideOptions, ScoreOptions
    from shardtune.distillation.options import DistillOptions
    from shardtune.drafts.options import DraftOptions, DumpOptions, SpeculateOptions
    from shardtune.grpo.options import GrpoOptions
    from shardtune.inference.options import ChatOptions, EvaluateOptions, MergeOptions
    from shardtune.inference.regenerate_options import RegenerateOptions
    from shardtune.options.data import DatasetOptions, FreezeOptions, InspectOptions
    from shardtune.options.files import DecryptOptions, EncryptOptions
    from shardtune.options.model import ModelOptions
    from shardtune.options.parse import declared_fields, describe_default
    from shardtune.options.review import name_type
    from shardtune.options.training import TrainingOptions
    from shardtune.preferences.options import PreferenceOptions

    data, model = declared_fields(DatasetOptions), declared_fields(ModelOptions)
    training, chat = declared_fields(TrainingOptions), declared_fields(ChatOptions)
    sections = [
        ("sft.py: the model", TrainingOptions, list(model)),
        ("sft.py: the data", TrainingOptions, [name for name in data if name not in model]),
        ("sft.py: the run", TrainingOptions, [name for name in training if name not in data | model]),
        ("infer.py chat", ChatOptions, list(chat)),
    ]
    others = {
        "dpo.py": PreferenceOptions, "grpo.py": GrpoOptions, "distill.py": DistillOptions, "draft.py": DraftOptions,
        "decide.py": DecideOptions,
        "infer.py evaluate": EvaluateOptions, "infer.py merge": MergeOptions, "infer.py score": ScoreOptions,
        "infer.py speculate": SpeculateOptions, "infer.py regenerate": RegenerateOptions, "infer.py dump": DumpOptions,
        "mydataset.py inspect": InspectOptions, "mydataset.py freeze": FreezeOptions,
        "mydataset.py encrypt": EncryptOptions, "mydataset.py decrypt": DecryptOptions,
    }  # fmt: skip

    def describe(cls: typing.Any, name: str) -> tuple[str, ...]:
        spelling, default = "`FILE`" if name == "file" else f"`--{name}`", describe_default(cls, name)
        default = f"`{default}`" if default and name not in cls.varying_defaults else default
        kind = name_type(typing.get_type_hints(cls)[name])
        return spelling, kind, default, declared_fields(cls)[name].metadata["help"]

    for title, cls in others.items():
        above = (TrainingOptions,) if issubclass(cls, TrainingOptions) else (TrainingOptions, ChatOptions)
        known = {describe(earlier, name) for earlier in above for name in declared_fields(earlier)}
        sections.append((title, cls, [name for name in declared_fields(cls) if describe(cls, name) not in known]))
    lines = []
    for title, cls, names in sections:
        lines += [f"\n## {title}\n", "| option | takes | default | meaning |", "|---|---|---|---|"]
        for cells in (describe(cls, name) for name in names):
            lines.append("| " + " | ".join(cell.replace("|", ", ").replace("<", "&lt;") for cell in cells) + " |")
        if title in others and issubclass(cls, TrainingOptions):
            lines.append(
                f"\nIt also takes sft.py's options, except {', '.join(f'`--{name}`' for name in cls.omitted)}."
            )
        elif title in others:
            shared = (f"`--{name}`" for name in declared_fields(cls) if name not in names)
            lines.append(f"\nIt also takes, as above: {', '.join(shared)}.")
    return PAGE.read_text().partition(MARK)[0] + MARK + "\n".join(lines) + "\n"


def render_migrating() -> str:
    from shardtune.options.other_trainers import RULES, SCRIPT_OF, TABLE
    from shardtune.options.translations import Advice

    def quote(names: typing.Iterable[str]) -> str:
        return ", ".join(f"`{name}`" for name in names)

    listed = {name: ours.split() for ours, names in LEADS_TO.items() for name in names.split()}
    rows: dict[tuple[str, ...], dict[str, list[str]]] = {}
    unsupported = []
    for name, (trainer, rule) in RULES.items():
        outcomes = list(rule.values()) if isinstance(rule, dict) else [rule]
        advice = [outcome for outcome in outcomes if isinstance(outcome, Advice)]
        ours = {*listed.get(name, ()), *(outcome for outcome in outcomes if isinstance(outcome, str))}
        ours |= {option for each in advice for option in each.settings}
        if ours:
            rows.setdefault(tuple(sorted(ours)), {trainer: [] for trainer in TABLE})[trainer].append(name)
        elif not any(each.verdict.startswith("automatic") for each in advice):
            unsupported.append(name)
    text = f"**Not supported, or only at their defaults:** {quote(unsupported)}, and any other name that is not ours."
    lines = ["", textwrap.fill(text, 120, break_on_hyphens=False), ""]
    lines += [f"| {' | '.join(TABLE)} | shardtune |", "|---|---|---|---|"]
    for options, theirs in sorted(rows.items()):
        cell = ", ".join(f"`{name}` ({SCRIPT_OF[name]}.py)" if name in SCRIPT_OF else f"`{name}`" for name in options)
        lines.append(f"| {' | '.join(map(quote, theirs.values()))} | {cell} |")
    return MIGRATING.read_text().partition(MARK)[0] + MARK + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
    MIGRATING.write_text(render_migrating())
