"""What a run is and where it stands: all that a checkpoint holds besides tensors."""

import dataclasses
import importlib.metadata
import platform
import re
import secrets
import time
from typing import Any

import torch

from shardtune import __version__
from shardtune.data.batching.plan import StepPlan
from shardtune.model.gradients import LossScale
from shardtune.options.parse import option_values
from shardtune.options.training import TrainingOptions
from shardtune.run.evaluation import Best
from shardtune.world import World

FORMAT_VERSION = 3


@dataclasses.dataclass
class RunState:
    """What state.json holds. The random state is not here: it follows from the seed, the step and the rank."""

    run_id: str  # also wandb's
    started: float  # seconds since 1970; tells the newer of two runs that used one folder on different nodes
    options: dict[str, Any]
    hardware: dict[str, Any]
    fingerprint: dict[str, str]  # of the data, the tokenizer and the method
    global_batch_size: int
    loss_scale: LossScale
    best: Best
    choices: dict[str, Any] = dataclasses.field(default_factory=dict)  # what each `auto` chose
    required: dict[str, str] = dataclasses.field(default_factory=dict)  # by the script, such as the model's weights
    is_dithered: bool = False  # the trained weights; see model/rounding.py
    step: int = 0
    stream: dict[str, Any] | None = None
    optimizers: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # see optimizers.py
    schedulers: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    fitted: dict[str, float] = dataclasses.field(default_factory=dict)  # by the latest evaluation, for the export
    own_state: dict[str, Any] = dataclasses.field(default_factory=dict)  # the script's; its tensors are stored apart
    own_tensors: dict[str, str] = dataclasses.field(default_factory=dict)  # the type and shape of each
    is_reporting = False  # from `log.should_evaluate` to the step's end; not stored
    has_ended = False  # the optimizers are emptied, for the export; not stored
    is_measured = True  # the logged evaluation of this step is true of what the run would export; not stored
    stored_version = FORMAT_VERSION  # of the checkpoint that it was read from; not a dataclass field, so not stored

    @classmethod
    def fresh(
        cls, options: TrainingOptions, plan: StepPlan, fingerprint: dict[str, str], metric: str | None, world: World
    ) -> "RunState":
        """Return the state of a run before step 1. Every rank must call this."""
        run_id, started, hardware = world.broadcast((secrets.token_hex(6), time.time(), describe_hardware(world)))
        values = option_values(options)
        if options.warmup_ratio is None:  # the number, so that an extended run does not warm up again
            values["warmup_steps"] = options.count_warmup_steps(plan.num_steps)
        loss_scale = LossScale.for_dtype(options.compute_dtype(world.device))
        return cls(run_id, started, values, hardware, fingerprint, plan.global_batch_size, loss_scale, Best(metric))

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "RunState":
        stored_version = values["format_version"]
        if values["format_version"] == 1:
            values = _migrate_version_1(values)
        if values["format_version"] == 2:
            values = _migrate_version_2(values)
        fields = {name: value for name, value in values.items() if name != "format_version"}
        fields.update(loss_scale=LossScale(**values["loss_scale"]), best=Best(**values["best"]))
        state = cls(**fields)
        state.stored_version = stored_version
        return state

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}

    def describe(self) -> dict[str, Any]:
        """Return the content of run_config.json."""
        packages = ("torch", "transformers", "peft", "liger-kernel", "wandb")
        versions = {name: _find_version(name) for name in packages}
        return {
            "run_id": self.run_id,
            "options": self.options,
            "choices": {"global_batch_size": self.global_batch_size, **self.choices},
            "versions": {"shardtune": __version__, "python": platform.python_version(), **versions},
            "hardware": self.hardware,
            "fingerprint": self.required | self.fingerprint,
        }


def _migrate_version_1(values: dict[str, Any]) -> dict[str, Any]:
    """Return a state of version 1 as one of version 2.

    Version 1 has one optimizer, AdamW, with one learning rate for both of its groups. Its --load_in_4bit and
    --lora_target_modules leave fused experts out.
    """
    values, options = dict(values), dict(values["options"])
    options |= {"lora_expert_r": None, "quantize_experts": not options.get("load_in_4bit")}
    if options["lora_target_modules"] and not options["lora_target_parameters"]:
        options["lora_target_parameters"] = ["none"]
    steps, schedule = values.pop("adam_steps"), values.pop("schedule")
    moments = {moment: {"dtype": "float32"} for moment in ("exp_avg", "exp_avg_sq")}
    optimizer = {
        "class": "AdamW8bit" if options["optim"] == "adamw_8bit" else "AdamW",
        "groups": [{"lr": schedule["rate"]}] * 2 if schedule else [],
        "state": {name: {"step": {"value": step, "dtype": "float32"}, **moments} for name, step in steps.items()},
    }
    scheduler = schedule["scheduler"] if schedule else {}
    scheduler = {name: value for name, value in scheduler.items() if not name.endswith(("_lr", "_lrs"))}
    return values | {"format_version": 2, "options": options, "optimizers": [optimizer], "schedulers": [scheduler]}


def _migrate_version_2(values: dict[str, Any]) -> dict[str, Any]:
    """Return a state of version 2 as one of version 3, with what its defaults meant spelt out.

    In version 2, --eval_fraction holds out single rows, and a routed expert has the dense layers' rank. Its
    fingerprint also holds what the script has required.
    """
    options = values["options"] | {"eval_split": "rows"}
    if options["lora"]:
        options["lora_expert_r"] = options["lora_expert_r"] or options["lora_r"]
    own = r"--.*|eval set \d+|tokenizer|chat template|rows|list of labels"
    fingerprint = {name: value for name, value in values["fingerprint"].items() if re.fullmatch(own, name)}
    required = {name: value for name, value in values["fingerprint"].items() if name not in fingerprint}
    return values | {"format_version": 3, "options": options, "fingerprint": fingerprint, "required": required}


def describe_hardware(world: World) -> dict[str, Any]:
    on_gpu = world.device.type == "cuda"
    return {
        "device": torch.cuda.get_device_name(world.device) if on_gpu else f"cpu ({platform.machine()})",
        "num_ranks": world.size,
        "cpu_threads": torch.get_num_threads(),
    }


def _find_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
