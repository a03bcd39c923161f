"""Follow all the advice on another trainer's config, add its defaults, and check the result as a run does."""

import dataclasses
import re
import reprlib
import typing
from collections.abc import Sequence
from typing import Any

from shardtune.errors import UserError
from shardtune.options.config_file import Entry
from shardtune.options.other_trainers import list_defaults
from shardtune.options.parse import Options, declared_fields
from shardtune.options.review import Review, convert_value
from shardtune.options.translations import Advice, name_trainer

# What a config may lack because its trainer takes it in Python: how to give it, and a value that passes the checks.
_NEEDS = {
    "model_name_or_path": ("MODEL", "model"),
    "train_dataset": ("DATA", ("data",)),
    "teacher_model_name_or_path": ("TEACHER", "."),
    "reward": ("FILE.py:FUNCTION", ("exact_match",)),
}
_FETCHED = ("init_adapter", "ref_model_name_or_path", "teacher_model_name_or_path")  # by the checks, from the Hub
_KERNELS = ("attn_impl", "liger")  # they change no result, and one that is named fails on a machine that lacks it
_FOLLOWS_EVALUATION = ("keep_best", "best_metric", "early_stopping_patience", "eval_on_start", "eval_generations")
_SECRET = re.compile(r"(?i)(^|hub_|auth_|hf_|access_|api_)token$|key|secret|pass|credential|webhook|_ur[il]$|^env")


@dataclasses.dataclass
class Conversion:
    values: dict[str, Any] = dataclasses.field(default_factory=dict)  # our options, from the config's lines
    defaults: dict[str, Any] = dataclasses.field(default_factory=dict)  # and from its trainer's defaults
    template: str = ""  # Jinja, which the config holds itself
    needs: list[str] = dataclasses.field(default_factory=list)  # words that the command must add
    lost: list[str] = dataclasses.field(default_factory=list)
    changed: list[str] = dataclasses.field(default_factory=list)
    needless: list[str] = dataclasses.field(default_factory=list)  # names

    def drop(self, name: str, reason: str) -> None:
        value = (self.values if name in self.values else self.defaults).pop(name)
        self.lost.append(f"{_quote(name, value)}. {reason}")


def convert(entries: Sequence[Entry], script: str, cls: type[Options]) -> Conversion:
    """`cls` holds the options of `script`. Raises UserError if the config describes a job that we cannot do."""
    given, fields, hints = (
        {entry.name: entry.value for entry in entries},
        declared_fields(cls),
        typing.get_type_hints(cls),
    )
    entries = [entry for entry in entries if entry.value not in (None, "")]
    review, result = Review(entries, fields, hints, knows_others=True, converts=True), Conversion()
    for entry in entries:
        _account_for(entry, review, script, result)
    result.changed += review.notes[:-1]  # the last is about the defaults, which follow
    values = review.values | {name: value for name, value in review.defaults.items() if name not in review.values}
    names = [name for name in (*cls.first_in_help, *fields) if name in values and name not in _KERNELS]
    result.values = {name: values[name] for name in names}
    if not values.get("lora") and not values.get("init_adapter"):  # the others ignore an adapter's lines then
        result.needless += [name for name in result.values if name.startswith("lora_")]
        result.values = {name: value for name, value in result.values.items() if not name.startswith("lora_")}
    for name, text in list_defaults(given, script).items():
        if name in fields:
            result.defaults[name] = convert_value(fields[name], hints[name], text)
    if "warmup_steps" in values:
        del result.defaults["warmup_ratio"]
    if "global_batch_size" in values:
        del result.defaults["per_device_train_batch_size"], result.defaults["gradient_accumulation_steps"]
    elif script == "grpo":
        _count_prompts(result)
    if script == "distill":
        result.changed.append("The student learns on the data's text, and writes no replies of its own.")
    if not values.keys() & {"eval_dataset", "eval_fraction"}:
        for name in filter(values.get, _FOLLOWS_EVALUATION):
            result.drop(name, "It needs eval_dataset or eval_fraction.")
    needs = [name for name in _NEEDS if name in fields and name not in values]
    if "train_dataset" in needs and (name_trainer(given) != "TRL" or "model_name_or_path" in needs):
        raise UserError("It names no data to train on. Give a training config of axolotl, LLaMA-Factory or TRL.")
    result.needs = [word for name in needs for word in (f"--{name}", _NEEDS[name][0])]
    stand_ins = {name: _NEEDS[name][1] for name in needs} | dict.fromkeys(values.keys() & _FETCHED, ".")
    if "reward" in needs:
        stand_ins["reward_weights"] = ()
    _drop_refused(result, cls, stand_ins)
    result.defaults = {name: value for name, value in result.defaults.items() if name not in result.values}
    return result


def _account_for(entry: Entry, review: Review, script: str, result: Conversion) -> None:
    """Say what became of a line, unless it was carried over exactly."""
    advice, line = review.advised.get(entry, Advice()), f"line {entry.line}, {_quote(entry.name, entry.value)}"
    if mistake := review.mistakes.get(entry):
        advice = Advice(remark=mistake, verdict="not supported")
    is_lost, remark = advice.verdict.startswith("not supported"), advice.remark.removesuffix(".")
    is_needed = entry.name in ("loss_type", "datasets", "dataset", "pretraining_dataset") and not advice.remark
    if advice.is_essential or (is_lost and is_needed) or (mistake and entry.name == "loss_type"):
        raise UserError(f"{line} is not supported. {remark or 'Check it against the manual of its trainer'}.")
    if re.match(r"--\w+ takes (NUMBER|INTEGER)", remark):
        raise UserError(f"{line} is not the number that it should be. Correct it.")
    result.template = result.template or advice.template
    if is_lost:
        result.lost.append(f"{line}. {remark or 'Not supported'}.".replace("?.", "?"))
    elif advice.settings.keys() - review.values.keys():
        result.lost.append(f"{line}. It has no effect in {script}.py.")
    elif remark:
        result.changed.append(f"{line}. {remark}.")
    elif advice.verdict:
        result.needless.append(entry.name)


def _count_prompts(result: Conversion) -> None:
    """TRL's batch counts replies, and ours counts prompts."""
    values = result.defaults | result.values
    num_replies = values["per_device_train_batch_size"] * values["gradient_accumulation_steps"]
    num_prompts, rest = divmod(num_replies, size := values.get("num_generations", 8))
    result.values |= {"per_device_train_batch_size": max(num_prompts, 1), "gradient_accumulation_steps": 1}
    if rest:
        result.changed.append(
            f"A step had {num_replies} replies a GPU, which is no whole number of prompts. For the same batch, set "
            f"global_batch_size to {num_replies} times the GPUs over {size}."
        )


def _drop_refused(result: Conversion, cls: type[Options], stand_ins: dict[str, Any]) -> None:
    """While the script would refuse the options, leave out the first one that it names, and say so."""
    while True:
        values = result.defaults | result.values | stand_ins
        try:
            return cls(given=frozenset(values), **values).check()
        except UserError as error:
            names = [name for name in re.findall(r"--(\w+)", str(error)) if name in values]
            if not names or names[0] in _NEEDS or names[0] in stand_ins:
                raise
            result.drop(names[0], str(error))


def _quote(name: str, value: Any) -> str:
    """Show an option in a few words. The files that hold this are shared, so a secret is left out."""
    if _SECRET.search(name) or isinstance(value, dict | list):
        return name
    shortener = reprlib.Repr()
    shortener.maxstring = 60
    is_word = isinstance(value, str) and re.fullmatch(r"\S{1,60}", value)
    return f"{name}: {value if is_word else shortener.repr(value)}"
