"""A micro-batch's labels summed by reply, and the metrics of those sums."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from shardtune.batching.packing import Batch, send
from shardtune.world import World

METRICS = (
    "loss",
    "reward_accuracy",
    "chosen_reward",
    "rejected_reward",
    "reward_margin",
    "chosen_logp",
    "rejected_logp",
)


class Pairs:
    """Every tensor here is [pairs, 2]: the chosen reply, then the rejected. A side that a rated reply lacks is 0."""

    def __init__(self, batch: Batch, world: World) -> None:
        samples: Sequence[Any] = batch.samples
        slots = np.array([sample.slot for sample in samples], dtype=np.int64)
        self.keys, lengths = np.zeros((2, slots.max(initial=-1) // 2 + 1, 2), dtype=np.int64)  # on the host
        self.keys.flat[slots] = [sample.key for sample in samples]
        np.add.at(lengths.reshape(-1), slots, [sample.num_labels for sample in samples])
        self.is_present = send(lengths > 0, world.device)
        self.lengths = send(np.maximum(lengths, 1), world.device)  # in labels, and 1 for a missing side
        self._label_slots, self._world = send(slots, world.device)[batch.label_samples], world

    def sum(self, values: Tensor) -> Tensor:
        """Add up a value for each label by reply, in fp64. Under --cp_size, every rank must call this."""
        sums = values.new_zeros(self.keys.size, dtype=torch.float64).index_add(0, self._label_slots, values.double())
        if self._world.context_size > 1 and self.keys.size:  # each rank has the gradient of its own labels
            dist.all_reduce(whole := sums.detach().clone(), group=self._world.context_group)
            sums = whole + (sums - sums.detach())
        return sums.view(-1, 2)

    @torch.no_grad()
    def tally(self, losses: Tensor, rewards: Tensor, logps: Tensor) -> Tensor:
        """Return sums for `average_metrics`, to be added up over micro-batches and ranks. `losses` is [pairs]."""
        is_right = rewards[:, 0] > rewards[:, 1]
        return torch.column_stack([torch.ones_like(losses), losses, is_right, self.is_present, rewards, logps]).sum(0)


def average_metrics(sums: Sequence[float], prefix: str = "") -> dict[str, float]:
    """Rated replies may all be of one kind. The other's metrics are then NaN."""
    num_pairs, loss, num_right, num_chosen, num_rejected, *by_side = sums
    chosen, rejected, *logps = (
        total / count if count else np.nan for total, count in zip(by_side, 2 * [num_chosen, num_rejected], strict=True)
    )
    values = (loss / num_pairs, num_right / num_pairs, chosen, rejected, chosen - rejected, *logps)
    return {prefix + name: value for name, value in zip(METRICS, values, strict=True)}
