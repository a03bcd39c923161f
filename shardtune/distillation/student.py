"""The student beside its teacher: their logits compared a chunk at a time, one way to batch, and their memory."""

import dataclasses
from collections.abc import Callable
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from shardtune.data.batching.dealing import Packing
from shardtune.data.batching.packing import Batch, Batching
from shardtune.distillation.options import DistillOptions
from shardtune.distillation.teacher import Teacher, describe_teacher
from shardtune.errors import UserError
from shardtune.model.fast_path import choose_fast_path
from shardtune.model.footprint import Footprint
from shardtune.model.kernels.attention import switch_flash_3
from shardtune.model.kernels.liger import Liger
from shardtune.model.kernels.loss import count_chunk_rows
from shardtune.model.objective import FastPath
from shardtune.model.parts import count_vocabulary
from shardtune.model.rehearsal import rehearse
from shardtune.model.token_losses import TokenLosses
from shardtune.options.model import ModelOptions
from shardtune.run.estimate import build_weightless
from shardtune.world import World, announce

_LOGIT_COPIES = 9  # in fp32: both models' logits, their log-softmaxes, and the student's gradients


class Student(TokenLosses):
    """`compare_logits(logits, teacher_logits, targets)` gets a chunk of n labels in fp32, and returns [n, 2]."""

    teacher: Teacher

    def __init__(
        self,
        model: Any,
        teacher: Teacher,
        compare_logits: Callable[[Tensor, Tensor, Tensor], Tensor],
        liger: Liger | None,
        dtype: torch.dtype,
        world: World,
    ) -> None:
        super().__init__(model, liger, dtype, world)
        vars(self)["teacher"] = teacher  # as a submodule, it would fall to this FSDP root
        self.compare_logits = compare_logits

    def count_footprint(self, options: ModelOptions) -> Footprint:
        return DistillFootprint(self.model, options, self.dtype, self.world.device.type)

    def compare(self, batch: Batch, is_made_up: bool = False) -> Tensor:
        """Run both models on the micro-batch, and return each label's plain loss and KL. Every rank must call this."""
        switch_flash_3(self.teacher.fast_path.flash_3)
        states = self.teacher.read_states(batch, is_made_up)
        switch_flash_3(self.fast_path.flash_3)

        def compare_chunk(logits: Tensor, targets: Tensor, states: Tensor) -> Tensor:
            return self.compare_logits(logits, self.teacher.compute_logits(states), targets)

        return self(batch, compare_chunk, states)

    def measure(self, batch: Batch) -> dict[str, Tensor]:
        plain, kl = self.compare(batch).T
        return {"loss": plain, "token_accuracy": self.token_hits, "kl_loss": kl}

    def draw_tokens(self, count: int, random: np.random.RandomState) -> np.ndarray:
        """The teacher reads them too, and its table may be padded to a smaller size."""
        return super().draw_tokens(count, random) % count_vocabulary(self.teacher.model)

    def run_for_rehearsal(self, batch: Batch) -> Tensor:
        return self.compare(batch, is_made_up=True).sum()


def prove_fast_paths(student: Student, options: DistillOptions, world: World, saved: FastPath | None) -> Packing:
    """Do what `prove_fast_path` does for both models, on the plainer of their packings. Every rank must call this."""
    teacher, num_tokens = student.teacher, student.memory.micro_batch_tokens
    if not isinstance(student, FSDPModule) or not isinstance(teacher, FSDPModule):
        raise UserError(
            "The self-check proves the models as they will run, so shard the student and the teacher first."
        )
    packing = choose_fast_path(student, options, num_tokens, world, saved)
    announce("Checking the teacher.")
    taught = choose_fast_path(teacher, options, num_tokens, world)
    if teacher.fast_path.loss == "logits":
        raise UserError("The teacher's logits do not follow from its head alone, a chunk at a time. Choose another.")
    batching = max(packing.batching, taught.batching, key=get_args(Batching).index)
    for name, model in {"student": student, "teacher": teacher}.items():
        if model.fast_path.batching != batching:
            announce(f"Both models read the same micro-batches, so the {name} takes {batching} rows too.")
            choose_fast_path(model, options.replace(batching=batching), num_tokens, world)
    solo_length = min(filter(None, (packing.solo_length, taught.solo_length)), default=None)
    return rehearse(student, dataclasses.replace(packing, batching=batching, solo_length=solo_length), options, world)


class DistillFootprint(Footprint):
    """The student's, and a teacher that keeps no activations."""

    def __init__(self, model: Any, options: Any, *where: Any) -> None:
        super().__init__(model, options, *where)
        teacher = describe_teacher(options)
        theirs = Footprint(build_weightless(teacher.base).requires_grad_(False), teacher, *where)
        self.models["the teacher"] = theirs.model
        self.layers, self.root = self.layers + theirs.layers, self.root + theirs.root
        self.num_frozen += theirs.num_frozen
        self._pinned_bytes += theirs._pinned_bytes
        self.token_flops += theirs.forward_flops
        self.other_token_bytes = max(theirs.token_bytes, default=0) + theirs.width * self.item_bytes
        size = max(self.vocabulary_size, theirs.vocabulary_size)
        self.other_bytes = 4 * _LOGIT_COPIES * size * count_chunk_rows(4 * self.vocabulary_size, self.device_type)
        self._label_flops = 2 * theirs.vocabulary_size * theirs.width

    def count_flops(self, num_tokens: int, num_labels: int) -> float:
        return super().count_flops(num_tokens, num_labels) + num_labels * self._label_flops
