"""The options that the training scripts share."""

import dataclasses
import importlib.util
import math
import re
from pathlib import PurePath
from typing import Any, ClassVar, Literal, TypeVar

from shardtune.errors import UserError, suggest
from shardtune.options.data import BatchSize, DatasetOptions, InspectOptions
from shardtune.options.model import ModelOptions, Switch
from shardtune.options.parse import option
from shardtune.options.schedule import METRIC_SCHEDULES, ScheduleName, check_schedule, complete_schedule_arguments

Strategy = Literal["steps", "epoch", "no"]
WARM_UP_STEPS = 3  # before --timed_steps
_TRACKERS = ("wandb", "tensorboard", "mlflow")
_RESERVED = (
    r"merged|wandb|(step|epoch)_\d+|metrics\.jsonl|progress\.json|run_config\.json|curves\.png|generations\.json.*"
)


@dataclasses.dataclass(kw_only=True)
class TrainingOptions(DatasetOptions, ModelOptions):
    """The options of sft.py. A script with options of its own inherits from this class."""

    rivals: ClassVar = (("warmup_steps", "warmup_ratio"),)
    first_in_help: ClassVar[tuple[str, ...]] = (
        "model_name_or_path", "train_dataset", "eval_dataset", "eval_fraction", "output_dir", "lora", "max_length",
        "learning_rate", "num_train_epochs", "global_batch_size", "resume",
    )  # fmt: skip

    train_dataset: tuple[str, ...] = option((), "required: files, folders, globs or Hub names; or one frozen folder")
    per_device_train_batch_size: int = option(2, "a factor of the global batch; see --global_batch_size", at_least=1)
    gradient_accumulation_steps: int = option(4, "a factor of the global batch; see --global_batch_size", at_least=1)
    global_batch_size: BatchSize = option(
        None,
        "rows a step (default: --per_device_train_batch_size times --gradient_accumulation_steps times the number of "
        "data-parallel ranks)",
        at_least=1,
    )
    per_device_eval_batch_size: int = option(
        2, "when given, the most sequences in an evaluation micro-batch; otherwise the token budget decides", at_least=1
    )
    num_train_epochs: float = option(1, "passes over the data; fractions are allowed", above=0)
    max_steps: int | None = option(None, "stop here if the epochs have not ended first; -1 is no limit", at_least=-1)

    learning_rate: float = option(1e-5, "the peak learning rate", at_least=0)
    weight_decay: float = option(0.0, "decoupled, on matrices only", at_least=0)
    adam_beta1: float = option(0.9, "the decay of Adam's mean", at_least=0, below=1)
    adam_beta2: float = option(0.999, "the decay of Adam's second moment", at_least=0, below=1)
    max_grad_norm: float = option(1.0, "clip the gradient to this norm; 0 does not clip", at_least=0)
    lr_scheduler_type: ScheduleName = option("constant_with_warmup", "any of transformers' scheduler names")
    lr_scheduler_kwargs: dict[str, Any] = option({}, "the scheduler's own arguments, such as min_lr_rate=0.05")
    warmup_steps: int = option(
        15, "steps over which the learning rate rises from 0; unless given, at most a tenth of the run", at_least=0
    )
    warmup_ratio: float | None = option(None, "the warm-up as a share of all steps", at_least=0, below=1)
    max_skipped_steps: int = option(
        0, "skip this many steps in a row whose loss or gradient is not finite, before stopping", at_least=0
    )

    eval_strategy: Strategy = option("steps", "evaluate by --eval_steps, after each epoch, or never")
    eval_steps: int | None = option(None, "steps between evaluations (default: about ten a run)", at_least=1)
    eval_on_start: bool = option(False, "also evaluate before training, as step 0")
    eval_generations: int = option(0, "write replies to this many held-out prompts at each evaluation", at_least=0)
    eval_generation_tokens: int = option(128, "the longest of those replies", at_least=1)
    best_metric: str | None = option(
        None, "the metric that defines the best step (default: the first eval set's loss); an accuracy is maximised"
    )
    keep_best: bool = option(False, "keep the best step's checkpoint, and export it in place of the last step")
    early_stopping_patience: int | None = option(None, "stop after this many evaluations without a gain", at_least=1)
    early_stopping_delta: float = option(0.0, "the least change that counts as a gain", at_least=0)
    early_stopping_relative: bool = option(False, "the delta is a share of the best value so far")
    early_stopping_threshold: float | None = option(None, "stop as soon as the metric is this good")
    early_stopping_warmup_steps: int = option(0, "evaluations up to this step never count towards a stop", at_least=0)

    output_dir: str = option("outputs", "the run's folder")
    save_path: str = option("final", "where the result goes, within --output_dir")
    save_dtype: Literal["auto", "bf16", "fp16", "fp32"] = option(
        "auto", "the export's type; auto is the source model's"
    )
    save_merged: bool = option(False, "with --lora, also write the adapter merged into its base, as merged/")
    encrypt_weights: bool | None = option(
        None, "encrypt checkpoints and exports with the password (default: if any of the data or models is encrypted)"
    )
    save_strategy: Strategy = option(
        "steps", "write a checkpoint by --save_steps, after each epoch, or only when interrupted"
    )
    save_steps: int | None = option(
        None, "steps between checkpoints; 0 writes none unless interrupted (default: every 30 minutes)", at_least=0
    )
    save_total_limit: int = option(2, "checkpoints to keep, besides the best and epoch snapshots", at_least=1)
    save_epochs: bool = option(False, "export a snapshot after each epoch, as epoch_N/")
    save_state_only: bool = option(False, "leave the loadable model out of checkpoints, to save time and disk")
    async_save: Switch = option("auto", "write checkpoints in the background; auto does if host memory allows")
    resume: bool | str = option(
        False, "go on from the newest checkpoint in --output_dir, if any, or from the one named"
    )
    extend: bool = option(False, "let a resumed run change --max_steps and --num_train_epochs")
    overwrite_output_dir: bool = option(False, "remove an earlier run's files from --output_dir")
    dry_run: bool = option(False, "check everything, export the untrained result, and exit")
    push_to_hub: bool = option(False, "upload the result, with its model card, to the Hugging Face Hub")
    hub_model_id: str | None = option(None, "the repository, as NAME or OWNER/NAME (default: --output_dir's name)")
    hub_private_repo: bool = option(True, "create the repository as private, and refuse one that is public")

    # A list is checked, and then joined: scripts compare it with "wandb".
    report_to: tuple[str, ...] | str = option(
        "wandb", "where metrics go besides metrics.jsonl: any of wandb, tensorboard and mlflow, or none"
    )
    wandb_project: str | None = option(None, "the wandb project (default: $WANDB_PROJECT, else shardtune)")
    run_name: str | None = option(None, "the run's name in wandb and MLflow")
    logging_steps: int = option(1, "steps between logged ones; evaluated and last steps are always logged", at_least=1)

    deterministic: bool = option(False, "use only deterministic GPU kernels, so that a resumed run is bit-identical")
    rank_timeout_seconds: float = option(300, "end the job when a rank has been silent for this long", at_least=1)
    cpu_threads: int | None = option(None, "threads a rank (default: the node's cores over its ranks)", at_least=1)
    numa_affinity: bool = option(False, "keep each rank on the cores that are near its GPU")
    timed_steps: int | None = option(
        None, "time this many steps after three to warm up, then exit without evaluating or saving", at_least=1
    )
    profile_step: int | None = option(None, "write a profiler trace of this step, as trace.json", at_least=1)
    memory_snapshot_step: int | None = option(None, "record CUDA's allocations in this step", at_least=1)
    estimate: bool = option(False, "print the memory, settings and, given the data, time of a run on GPUs, and exit")
    num_gpus: int = option(1, "for --estimate: GPUs in all", at_least=1)
    gpu_memory_gib: float = option(80, "for --estimate: each GPU's memory", above=1)
    gpus_per_node: int = option(8, "for --estimate: GPUs in a node", at_least=1)
    gpu_tflops: float = option(400, "for --estimate: what each GPU sustains; an H100 is assumed to give 400", above=0)

    def check(self) -> None:
        if not self.train_dataset:
            if not self.estimate:
                raise UserError("--train_dataset is required: files, folders, globs or Hub names, comma-separated.")
            self.train_dataset = ("none",)
        super().check()
        hardware = {"num_gpus", "gpu_memory_gib", "gpus_per_node", "gpu_tflops"}
        if hardware & self.given and not self.estimate:
            name = min(hardware & self.given)
            raise UserError(f"--{name} only describes the hardware to --estimate. torchrun decides what a run uses.")
        if self.timed_steps:
            if self.resume:
                raise UserError(
                    "--timed_steps saves nothing, so it cannot --resume. Give it an --output_dir of its own."
                )
            self.max_steps = self.num_train_epochs = WARM_UP_STEPS + self.timed_steps
            self.save_steps, self.save_epochs, self.keep_best, self.eval_on_start = 0, False, False, False
            self.eval_strategy = self.save_strategy = "no"
        self._check_strategies()
        if self.max_steps == 0:
            raise UserError("--max_steps 0 would train nothing. Use --dry_run to export the untrained model.")
        if self.max_steps == -1:
            self.max_steps = None
        if self.warmup_ratio is not None and "warmup_steps" in self.given:
            raise UserError("--warmup_ratio and --warmup_steps both set the warm-up. Give one of them.")
        if self.lr_scheduler_type in ("constant", *METRIC_SCHEDULES):
            name = "warmup_steps" if self.warmup_ratio is None else "warmup_ratio"
            if name in self.given and getattr(self, name):
                self.notes.append(
                    f"--{name} has no effect: --lr_scheduler_type {self.lr_scheduler_type} has no warm-up."
                )
        factors = sorted({"per_device_train_batch_size", "gradient_accumulation_steps"} & self.given)
        if self.global_batch_size and factors:
            self.notes.append(
                f"--{factors[0]} has no effect: a step is --global_batch_size {self.global_batch_size} rows, "
                "and --micro_batch_tokens bounds the memory."
            )
        if self.early_stopping_patience is None and {"early_stopping_delta", "early_stopping_relative"} & self.given:
            raise UserError("--early_stopping_delta and --early_stopping_relative need --early_stopping_patience.")
        if self.streaming and (self.max_steps is None or self.num_train_epochs % 1):
            raise UserError("A stream's length is unknown, so --streaming needs --max_steps and whole epochs.")
        if self.save_merged and not self.lora:
            raise UserError("--save_merged merges an adapter, so it needs --lora.")
        if self.resume is True and self.overwrite_output_dir:
            raise UserError("--resume goes on from the run that --overwrite_output_dir would remove. Give one of them.")
        if self.extend and not self.resume:
            raise UserError("--extend lengthens an earlier run, so it needs --resume.")
        self._check_reporting()
        parts = PurePath(self.save_path).parts
        if not parts or ".." in parts or re.fullmatch(_RESERVED, parts[0]):
            raise UserError(f"--save_path {self.save_path} needs a folder of its own, such as final.")

    def _check_strategies(self) -> None:
        for kind, strategy in (("eval", self.eval_strategy), ("save", self.save_strategy)):
            if strategy != "steps" and getattr(self, f"{kind}_steps") and not self.timed_steps:
                self.notes.append(f"--{kind}_steps has no effect under --{kind}_strategy {strategy}.")
        if self.save_strategy != "steps":
            self.save_steps = 0
        if self.eval_strategy == "no" and not self.timed_steps and (features := self.list_metric_followers()):
            raise UserError(f"{features[0]} follows the evaluations, so --eval_strategy must be steps or epoch.")

    def list_metric_followers(self) -> list[str]:
        """Name the features in use that act on an evaluation's result."""
        features = {
            "--keep_best": self.keep_best,
            f"--lr_scheduler_type {self.lr_scheduler_type}": self.lr_scheduler_type in METRIC_SCHEDULES,
            "Early stopping": (self.early_stopping_patience, self.early_stopping_threshold) != (None, None),
        }
        return [name for name, is_used in features.items() if is_used]

    def _check_reporting(self) -> None:
        if not isinstance(self.report_to, str):
            self.report_to = ",".join(dict.fromkeys(self.report_to)) or "none"
        if self.report_to != "none":
            for name in self.report_to.split(","):
                _check_tracker(name)
        if not self.push_to_hub and (unused := sorted({"hub_model_id", "hub_private_repo"} & self.given)):
            self.notes.append(f"Without --push_to_hub, --{unused[0]} has no effect.")
        if self.push_to_hub and self.timed_steps:
            raise UserError("--timed_steps saves nothing, so there is nothing for --push_to_hub. Give one of them.")

    def check_with_torch(self) -> None:
        import torch

        super().check_with_torch()
        if self.memory_snapshot_step and not torch.cuda.is_available():
            raise UserError("--memory_snapshot_step needs a GPU. Use --profile_step on the CPU.")
        check_schedule(self.lr_scheduler_type, self.lr_scheduler_kwargs, self.learning_rate)

    def count_warmup_steps(self, num_steps: int) -> int:
        if self.warmup_ratio is not None:
            return math.ceil(round(self.warmup_ratio * num_steps, 9))
        return self.warmup_steps if "warmup_steps" in self.given else min(self.warmup_steps, num_steps // 10)

    def describe_schedule(self, num_steps: int) -> dict[str, Any]:
        """Return the keyword arguments of transformers' `get_scheduler`."""
        warmup = self.count_warmup_steps(num_steps)
        arguments = complete_schedule_arguments(self.lr_scheduler_type, self.lr_scheduler_kwargs, num_steps)
        length = max(num_steps, warmup + 1)  # a run that is all warm-up would divide by zero after its last step
        return {"num_warmup_steps": warmup, "num_training_steps": length, "scheduler_specific_kwargs": arguments}

    def count_eval_steps(self, num_steps: int) -> int:
        """Return the steps between evaluations."""
        return self.eval_steps or math.ceil(num_steps / 10)

    @property
    def trackers(self) -> list[str]:
        return [name for name in _TRACKERS if name in self.report_to and not self.dry_run]

    @property
    def max_eval_samples(self) -> int | None:
        return self.per_device_eval_batch_size if "per_device_eval_batch_size" in self.given else None

    def describe_method(self) -> dict[str, str]:
        """Return, by flag, any further options that a resumed run must keep. A subclass names its own."""
        return {}

    def describe_resuming(self) -> str:
        if self.resume is True:
            return "Run the same command to go on."
        rivals = []
        if self.resume:
            rivals.append("--resume DIR")
        if self.overwrite_output_dir:
            rivals.append("--overwrite_output_dir")
        in_place = f" in place of {' and '.join(rivals)}" if rivals else ""
        return f"To go on, repeat the command with --resume{in_place}."

    def count_global_batch(self, num_data_ranks: int) -> int:
        return (
            self.global_batch_size
            or self.per_device_train_batch_size * self.gradient_accumulation_steps * num_data_ranks
        )


O = TypeVar("O", bound=TrainingOptions)  # noqa: E741


@dataclasses.dataclass(kw_only=True)
class InspectRunOptions(InspectOptions, TrainingOptions):
    __doc__ = f"{InspectOptions.__doc__}\n\nIt takes a run's own --config and options."

    def check_with_torch(self) -> None:
        """The run may be meant for another machine."""

    def find_revision(self) -> str | None:
        return self.tokenizer_revision

    def count_step_rows(self) -> int:
        return self.count_global_batch(1)


def _check_tracker(name: str) -> None:
    if name not in _TRACKERS:
        raise UserError(
            f"--report_to takes any of {', '.join(_TRACKERS)}, or none alone, not {name!r}.{suggest(name, _TRACKERS)}"
        )
    if name != "wandb" and not importlib.util.find_spec(name):
        raise UserError(f'--report_to {name} needs that package. In the clone: pip install ".[{name}]"')
