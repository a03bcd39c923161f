"""A backbone with a scalar head, which scores each branch of a group."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from shardtune.data.batching.dealing import Packing, Step
from shardtune.data.batching.packing import Batch
from shardtune.decisions.batches import GroupBatch, GroupStep, deal_groups
from shardtune.decisions.encode import Branching, Group
from shardtune.errors import UserError
from shardtune.model.files import find_adapter_weights, map_file, read_weight
from shardtune.model.load import SCORE
from shardtune.model.lora.load import PREFIX
from shardtune.model.objective import Objective
from shardtune.model.parts import declare_tying
from shardtune.world import World

Floats = npt.NDArray[np.float64]


def replace_head(model: Any, weight: Tensor | None = None) -> Any:
    """Put the scalar head where the vocabulary's was, so that any family runs it as its own."""
    table = model.get_input_embeddings().weight
    width = model.get_output_embeddings().weight.size(1)
    if weight is not None and weight.size(1) != width:
        raise UserError(
            f"The saved head reads {weight.size(1)} features, and this model has {width}. Use its own base."
        )
    if weight is None:
        weight = torch.randn(1, width) * 0.1 / width**0.5  # small, but at 0 no gradient would reach the backbone
    head = nn.Linear(width, 1, bias=False, device="meta")
    head.weight = nn.Parameter(weight.to(table.device, table.dtype))
    model.set_output_embeddings(head)
    declare_tying(model.config, False)
    return model


def read_head(path: str, revision: str | None = None) -> Tensor | None:
    """Return the head of an earlier scorer, whole or an adapter, if `path` is one."""
    adapter = find_adapter_weights(path)
    weight = map_file(adapter).get(PREFIX + SCORE) if adapter.exists() else read_weight(path, SCORE, revision)
    if weight is not None and len(weight) != 1:
        raise UserError(f"{path} has a head for {len(weight)} fixed classes. Start from its base model.")
    return weight


class BranchScores(Objective):
    """Wraps a model with a scalar head. Called with a micro-batch, it returns each branch's score, in fp32."""

    def forward(self, batch: Batch) -> Tensor:
        hidden, _ = self.run_to_head(batch)
        if hidden is None:
            raise UserError(f"A {self.config.model_type} model reads its head's weight directly, so it cannot score.")
        return F.linear(hidden.float(), self.model.get_output_embeddings().weight.float())[batch.label_predictions, 0]

    def run_plainly(self, batch: Batch) -> Tensor:
        taken: list[Tensor] = []
        with self.model.get_output_embeddings().register_forward_hook(lambda _, __, scores: taken.append(scores)):
            self.model(input_ids=batch.input_ids, use_cache=False)
        return taken[0].flatten().float()[batch.prediction_positions[batch.label_predictions]]


@torch.no_grad()
def collect_scores(objective: BranchScores, batches: list[Batch], world: World, group: Any = None) -> Tensor:
    """Return the scores that this rank, or all of the process `group`, found. Every rank must call this."""
    assert isinstance(batches[0], GroupBatch)
    blank = batches[0].to(world.device).scores
    found = torch.zeros_like(blank)
    with objective.aside(has_dropout=True):
        for batch in (batch.to(world.device) for batch in batches):
            found.view(-1)[batch.targets] = objective(batch)
    if group is not None:
        dist.all_reduce(found, group=group)
    return blank + found


def score_groups(
    objective: BranchScores, groups: Sequence[Group], branching: Branching, packing: Packing, world: World
) -> list[Floats]:
    """Return each group's scores. Every rank must call this."""
    step = deal_groups(groups, branching, packing, world)
    table = collect_scores(objective, step.micro_batches, world, dist.group.WORLD if world.size > 1 else None)
    return [row[: len(group.options)] for row, group in zip(table.double().cpu().numpy(), groups, strict=True)]


def preview_split_groups(objective: BranchScores, step: Step, world: World) -> Step:
    """Return the step, knowing the scores of any group that is split among its batches. Every rank must call this.

    Such a group costs one more forward pass, with the same dropout, and gets the gradient that it would get whole.
    """
    assert isinstance(step, GroupStep)
    changes: dict[str, Any] = {"is_previewed": True}
    if step.num_previews:
        with world.fork_rng():
            split = step.micro_batches[: step.num_previews]
            changes["scores"] = collect_scores(objective, split, world, world.context_group)
    batches = [dataclasses.replace(batch, **changes) for batch in step.micro_batches]
    return dataclasses.replace(step, micro_batches=batches)
