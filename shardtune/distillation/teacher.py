"""The teacher: a draft's target, live or dumped, as an FSDP root of its own that only runs forward."""

import contextlib
import dataclasses
import functools
import shlex
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from shardtune.data.batching.packing import Batch, send
from shardtune.data.load import Datasets
from shardtune.data.tokenizer import load_chat_format, load_tokenizer
from shardtune.distillation.options import DistillOptions
from shardtune.drafts.rows import list_samples, trace_samples
from shardtune.drafts.target import locate_base, make_target
from shardtune.drafts.teachers.dump import Dumps, list_dumps
from shardtune.errors import UserError
from shardtune.inference.load import load_served_tokenizer
from shardtune.inference.serving_options import ServingOptions
from shardtune.model.kernels.liger import Liger
from shardtune.model.load import load_config
from shardtune.model.lockstep import abandon_pass
from shardtune.model.memory_plan import MemoryPlan
from shardtune.model.token_losses import TokenLosses
from shardtune.options.config_file import name_program
from shardtune.options.training import TrainingOptions
from shardtune.run.checkpoints.resume import Resume
from shardtune.world import World

_STUDENTS_OWN = ("config_overrides", "tokenizer_path", "lora", "init_adapter", "load_in_4bit")


@dataclasses.dataclass(kw_only=True)
class TeacherOptions(TrainingOptions, ServingOptions):
    """The run's options with the teacher as their model, so that sft.py's functions load and shard it."""

    dumps: Dumps | None = None  # its final states, which stand in for its layers

    @property
    def base(self) -> Self:
        """What to load: an adapter's base, and beside dumps only the embedding and the head."""
        return locate_base(self, has_layers=self.dumps is None)


def find_teacher(options: DistillOptions, world: World) -> TeacherOptions:
    """Describe the teacher, and refuse one that cannot teach, before any data or weights are read.

    Every rank must call this.
    """
    with world.together():
        teacher = describe_teacher(options)
        load_config(teacher.base)
        path = options.tokenizer_path or options.model_name_or_path
        chat_format = load_chat_format(path, options, takes_weights=True, revision=options.tokenizer_revision)
        require_same_vocabulary(chat_format.tokenizer, options, teacher)
    return teacher


def describe_teacher(options: DistillOptions) -> TeacherOptions:
    names = [field.name for field in dataclasses.fields(TrainingOptions) if field.name not in _STUDENTS_OWN]
    own: Any = {"model_name_or_path": options.teacher_model_name_or_path, "revision": options.teacher_revision}
    if dumps := list_dumps(options.train_dataset + options.eval_dataset):
        own["dumps"] = Dumps(dumps)
        if own["dumps"].policy:
            raise UserError(f"KL needs whole logits, and {dumps[0]} holds the top k. Dump again, without --top_k.")
    return TeacherOptions(**{name: getattr(options, name) for name in names} | own).replace()  # which is frozen


def require_same_vocabulary(tokenizer: Any, options: DistillOptions, teacher: TeacherOptions) -> None:
    """Both models read the same ids. Tables may be padded to different sizes, so only the tokenizers can tell."""
    student, theirs = options.model_name_or_path, load_served_tokenizer(teacher).get_vocab().items()
    learnt = tokenizer  # the one whose ids the student's weights know
    if options.tokenizer_path:
        with contextlib.suppress(UserError):  # it may be given because the student has no tokenizer
            learnt = load_tokenizer(student, options.trust_remote_code, options.revision)
    added = learnt.added_tokens_decoder
    if lost := {pair for pair in learnt.get_vocab().items() if pair[1] not in added} - theirs:
        raise UserError(
            f"{len(lost):,} of the tokens of {student} have another id or none in the teacher. Choose a teacher of "
            f"the same family, or first move the student onto its tokenizer: {name_program('draft')} --method "
            "standalone --swap_vocabulary."
        )
    if odd := sorted(token for token, _ in tokenizer.get_vocab().items() ^ theirs):
        raise UserError(
            f"The student's and the teacher's special tokens differ, such as {odd[0]}. Train with the teacher's own "
            f"tokenizer and chat template: --tokenizer_path {shlex.quote(teacher.find_tokenizer())}. If that has no "
            "template, give --sample_format a Jinja file that needs no new token."
        )


class Teacher(TokenLosses):
    """It passes the self-check as any model does. Every rank must create it, and call `read_states` together."""

    def __init__(
        self, base: Any, liger: Liger | None, options: TeacherOptions, datasets: Datasets, resume: Resume, world: World
    ) -> None:
        with world.together():
            target = make_target(base, options, tokenizer=None)  # frozen, with its adapter merged in
        resume.require_same("the teacher", target.fingerprint(world))
        with world.together():
            if options.dumps:
                options.dumps.connect(target, taps=())
                for name, rows in {"--train_dataset": datasets[0], **datasets[1]}.items():
                    options.dumps.check_samples(list_samples(rows), name)
        super().__init__(target.model, liger, options.compute_dtype(world.device), world)
        self.target, self.dumps, self.balancing_weight, self.training = target, options.dumps, 0.0, False

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def plan_recomputing(self, memory: MemoryPlan, may_grow: bool) -> dict[nn.Module, Callable[..., Any]]:
        return {}

    @torch.no_grad()
    def read_states(self, batch: Batch, is_made_up: bool = False) -> Tensor:
        """Return the head's input for each prediction. The head stays gathered until the next call."""
        abandon_pass(self, self.world)  # FSDP keeps notes of each pass until a backward one, which never comes
        if self.dumps and not is_made_up:
            return self.run_gathered(functools.partial(self._look_up, self.dumps, batch))
        return self.run_gathered(lambda: self.run_to_head(batch)[0]).to(self.target.head.dtype)  # type: ignore[union-attr]

    def _look_up(self, dumps: Dumps, batch: Batch) -> Tensor:
        head = self.target.head
        row = torch.zeros(len(batch.tree.depths), head.size(1), dtype=head.dtype)
        for places, states in zip(trace_samples(batch), dumps.fetch(batch.samples), strict=True):
            row[places] = states["final"].to(head.dtype)
        own = row.chunk(self.world.context_size)[self.world.context_rank]
        return send(own, self.world.device)[batch.prediction_positions]
