"""The model that --beta keeps the policy near: the one with which the run began."""

import contextlib
from collections.abc import Iterator

import torch

from shardtune.model.sharding import local_part
from shardtune.model.token_losses import TokenLosses
from shardtune.world import announce


class StartingWeights:
    """A copy of this rank's trained shards, on the host, for a run whose start is not `model.as_base()`.

    Create it before `Checkpoints`, which loads a resumed run's weights.
    """

    def __init__(self, model: TokenLosses) -> None:
        self._model = model
        self._others = [shard.to("cpu", copy=True) for shard in self._list_shards()]
        gib = sum(shard.nbytes for shard in self._others) / 2**30
        announce(f"For --beta, each rank keeps the starting weights in {gib:.2f} GiB of host memory.")

    @contextlib.contextmanager
    def put_in_place(self) -> Iterator[None]:
        """Be the starting model for the block, without gradients or dropout. Every rank must enter it."""
        self._exchange()
        try:
            with self._model.evaluating(as_shipped=False):
                yield
        finally:
            self._exchange()

    def _list_shards(self) -> list[torch.Tensor]:
        return [local_part(weight).detach() for weight in self._model.parameters() if weight.requires_grad]

    def _exchange(self) -> None:
        for number, shard in enumerate(self._list_shards()):
            other, self._others[number] = self._others[number], shard.to("cpu", copy=True)
            shard.copy_(other)
