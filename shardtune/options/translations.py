"""The rules for other trainers' options that take more than a line of the table in other_trainers.py.

Each takes the option's value, and the values of all the options that the user gave, and advises what to write instead.
"""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardtune.options.config_file import TRUTH

Given = Mapping[str, Any]
_SIGNS = {  # options that only this trainer has, one of which each of its configs has
    "axolotl": {"base_model", "sequence_len", "micro_batch_size", "num_epochs", "adapter", "rl", "pretraining_dataset"},
    "LLaMA-Factory": {"stage", "finetuning_type", "dataset", "template", "cutoff_len", "lora_rank"},
}


@dataclasses.dataclass(frozen=True)
class Advice:
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # ours, with values as a config file has them
    remark: str = ""  # how the result differs
    defaults: dict[str, Any] = dataclasses.field(default_factory=dict)  # the other trainer's, unless the user set them
    verdict: str = ""  # why there is nothing to write
    note: str = ""  # printed when the option is taken as it is
    template: str = ""  # Jinja, which sample_format takes only from a file
    is_essential: bool = False  # whether the job would be another without the option

    @property
    def is_exact(self) -> bool:
        return not (self.remark or self.verdict or self.template)


NOTHING = Advice()


def write(remark: str = "", **settings: Any) -> Advice:
    return Advice(settings, remark)


def automatic(remark: str = "") -> Advice:
    return Advice(remark=remark, verdict="automatic: delete it")


def unsupported(remark: str = "") -> Advice:
    return Advice(remark=remark, verdict="not supported: delete it")


def other_job(remark: str = "Without it, this would be another kind of training") -> Advice:
    return Advice(remark=remark, verdict="not supported", is_essential=True)


def is_on(value: Any) -> bool:
    return TRUTH.get(str(value).lower(), False)


def name_trainer(given: Given) -> str:
    if isinstance(items := given.get("datasets"), list) and any(isinstance(x, dict) and "type" in x for x in items):
        return "axolotl"
    return next((trainer for trainer, signs in _SIGNS.items() if signs & given.keys()), "TRL")


def name_script(given: Given) -> str:
    """TRL's configs do not say which of its scripts they are for, but their options tend to show it."""
    names = {name for name, value in given.items() if value is not None}
    if "teacher_model_name_or_path" in names or is_on(given.get("kd_trainer")):
        return "distill"
    if name_trainer(given) != "TRL":
        kind = given.get("rl") or given.get("stage") or "sft"
        return {"sft": "sft", "pt": "sft", "grpo": "grpo"}.get(str(kind), "dpo")
    if names & {"num_generations", "reward_funcs", "max_completion_length", "reward"}:
        return "grpo"
    signs = {"beta", "label_smoothing", "desirable_weight", "undesirable_weight", "precompute_ref_log_probs"}
    return "dpo" if names & signs or given.get("loss_type") not in (None, "nll", "chunked_nll", "dft") else "sft"


def no_bf16(_: str, given: Given) -> Advice:
    """Without bf16 or fp16, the others compute in the weights' type, which in TRL is fp32."""
    return NOTHING if is_on(given.get("fp16")) else Advice(defaults={"dtype": "fp32"})


def dtype(value: str, given: Given) -> Advice:
    """TRL's is the type of the weights. Where bf16 or fp16 is set, that is the compute type, which ours is."""
    advice = write(dtype={"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}[value])
    return NOTHING if is_on(given.get("bf16")) or is_on(given.get("fp16")) else advice


def whole_rows(_: str, given: Given) -> Advice:
    """TRL applies the assistant's mask whatever completion_only_loss says."""
    return NOTHING if is_on(given.get("assistant_only_loss")) else write(no_mask="true")


def share_of_run(value: str, _: Given) -> Advice | None:
    """transformers reads a number of steps below 1 as a share of the run."""
    return unsupported("It takes whole steps, not a share of the run") if 0 < float(value) < 1 else None


def held_out(value: str, _: Given) -> Advice:
    if float(value) >= 1:
        return unsupported("Give eval_fraction, a share of the rows, in place of their number")
    return write(eval_fraction=value) if float(value) else NOTHING


def cosine(value: str, given: Given) -> Advice:
    return write(lr_scheduler_type=value) if given.get("cosine_min_lr_ratio") is None else NOTHING


def cosine_floor(value: str, given: Given) -> Advice:
    if given.get("lr_scheduler") not in (None, "cosine"):
        return NOTHING
    return write(lr_scheduler_type="cosine_with_min_lr", lr_scheduler_kwargs={"min_lr_rate": float(value)})


def max_steps(value: str, given: Given) -> Advice:
    """In transformers it overrides the epochs. In axolotl, as here, it only shortens the run, unless that streams."""
    is_streamed = given.get("pretraining_dataset") or is_on(given.get("streaming"))
    if int(value) < 1 or (name_trainer(given) == "axolotl" and not is_streamed):
        return write(max_steps=value)
    return write("The epochs are raised so that max_steps ends the run", max_steps=value, num_train_epochs=value)


def epochs(value: str, given: Given) -> Advice:
    is_overridden = "num_train_epochs" in max_steps(given.get("max_steps") or "-1", given).settings
    return NOTHING if is_overridden else write(num_train_epochs=value)


def warmup_ratio(value: str, given: Given) -> Advice:
    return NOTHING if float(given.get("warmup_steps") or 0) else write(warmup_ratio=value)


def warmup_steps(value: str, given: Given) -> Advice:
    return NOTHING if given.get("warmup_ratio") and not float(value) else write(warmup_steps=value)


def batch_size(value: str, given: Given) -> Advice:
    """axolotl's counts the rows of one GPU."""
    return write(gradient_accumulation_steps=str(int(value) // int(given.get("micro_batch_size") or 1)))


def resume(value: str, _: Given) -> Advice:
    if re.search(r"checkpoint-\d+/?$", value):
        return unsupported("That checkpoint is not ours. Start from it, as model_name_or_path or init_adapter")
    return write(resume=value)


def trackers(_: str, given: Given) -> Advice:
    """axolotl has a switch for each, and a project implies it."""
    is_used = {
        "wandb": is_on(given.get("use_wandb", bool(given.get("wandb_project")))),
        "tensorboard": is_on(given.get("use_tensorboard")),
        "mlflow": is_on(given.get("use_mlflow", bool(given.get("mlflow_experiment_name")))),
    }
    is_used["wandb"] &= given.get("wandb_mode") not in ("disabled", "offline")
    return Advice(defaults={"report_to": ",".join(name for name in is_used if is_used[name]) or "none"})


def hub_model_id(value: str, given: Given) -> Advice:
    if name_trainer(given) != "axolotl" or "push_to_hub" in given:
        return write(hub_model_id=value)
    return write("The result is uploaded, privately, at the end", hub_model_id=value, push_to_hub="true")


def unfrozen(value: str, _: Given) -> Advice:
    whole = re.sub(r"\[\d*:\d*\](?=,|$)", "", value)
    return write(
        "" if whole == value else "Whole weights train, not some rows: see lora_tokens", unfrozen_parameters=whole
    )


def rewards(value: str, _: Given) -> Advice:
    """A name is one of TRL's own, or a function with its module. Anything else is a model, or a script's own."""
    names = []
    for name in value.split(","):
        module, _dot, function = name.rpartition(".")
        if "/" in name or not (
            module or name in ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")
        ):
            return unsupported(f"{name} is no function in a module. Name each reward as FILE.py:FUNCTION")
        file = f"{module.replace('.', '/')}.py"
        names.append(f"{file if Path(file).is_file() else module or 'trl.rewards'}:{function}")
    return write(reward=",".join(names))


def sft_weight(value: str, given: Given) -> Advice:
    """LLaMA-Factory adds it to what ORPO has anyway."""
    return write(sft_weight=f"{float(value) + (given.get('pref_loss') == 'orpo'):g}")


def evals_per_epoch(value: str, given: Given) -> Advice:
    if not given.get("test_datasets") and not float(given.get("val_set_size") or 0):
        return NOTHING  # there is nothing to evaluate on
    if int(value) > 1:
        return automatic("The default is about ten evaluations a run; see eval_steps")
    return write(eval_strategy="epoch") if int(value) else NOTHING


def factory_tokens(_: str, given: Given) -> Advice:
    return write(added_tokens=",".join(filter(None, map(given.get, ("add_tokens", "add_special_tokens")))))


def beta(value: str, given: Given) -> Advice:
    """In TRL's distillation, it leads from the forward KL divergence to the reverse."""
    if "teacher_model_name_or_path" not in given:
        return write(beta=value)
    direction = {0.0: "forward", 1.0: "reverse"}.get(float(value))
    return write(kl_direction=direction) if direction else unsupported("kl_direction is forward or reverse")


def temperature(value: str, given: Given) -> Advice:
    return write(temperature=value) if name_script(given) in ("distill", "grpo") else unsupported()


def kd_weights(_: str, given: Given) -> Advice:
    kl, plain = float(given.get("kd_alpha") or 1), float(given.get("kd_ce_alpha") or 0)
    return write(kl_weight=f"{kl / (kl + plain):g}")


def special_tokens(value: dict[str, Any], given: Given) -> Advice:
    added = value.get("additional_special_tokens") or ()  # `tokens` takes them, where there are both
    settings = {"eos_token": value.get("eos_token"), "added_tokens": not given.get("tokens") and ",".join(added)}
    lost = sorted(value.keys() - {"eos_token", "additional_special_tokens", "pad_token"})
    remark = f"The tokenizer keeps its own {' and '.join(lost)}" if lost else ""
    if settings := {name: text for name, text in settings.items() if text}:
        return Advice(settings, remark)
    return unsupported(remark) if lost else automatic()


def tokens(value: Any, given: Given) -> Advice:
    if isinstance(value, dict):  # the older name of special_tokens
        return special_tokens(value, {})
    more = (given.get("special_tokens") or {}).get("additional_special_tokens") or ()
    return write(added_tokens=",".join([value, *more]))


def fsdp_config(value: Any, _: Given) -> Advice:
    is_offloaded = isinstance(value, dict) and (value.get("offload_params") or value.get("fsdp_offload_params"))
    return write("The rest is automatic", cpu_offload="on") if is_offloaded else automatic()


def template_path(value: str, _: Given) -> Advice:
    if value.endswith((".jinja", ".j2")):
        return write(sample_format=value)
    return write("This takes that whole tokenizer. For its template alone, see sample_format", tokenizer_path=value)


def template_name(value: str, _: Given) -> Advice:
    if "{" in value:
        return Advice(template=value)
    return automatic("The tokenizer's template is used; for another, or if it has none, see sample_format")


def template_text(value: str, _: Given) -> Advice:
    return Advice(template=value) if "{" in value else write(sample_format=value)
