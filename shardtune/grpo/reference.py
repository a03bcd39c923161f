"""The model that --beta keeps the policy near: the one with which the run began."""

import contextlib
from collections.abc import Callable, Iterator

from shardtune.grpo.options import GrpoOptions
from shardtune.model.sharding import local_part
from shardtune.model.token_losses import TokenLosses
from shardtune.world import announce


def keep_reference(model: TokenLosses, options: GrpoOptions) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Return what makes a block run the starting model, without gradients or dropout. Every rank must enter that.

    Call this before `Checkpoints`, which loads a resumed run's weights.
    """
    if not options.beta or (options.lora and not options.init_adapter):
        return model.as_base
    others = [local_part(own).detach().to("cpu", copy=True) for own in model.parameters() if own.requires_grad]
    gib = sum(shard.nbytes for shard in others) / 2**30
    announce(f"For --beta, each rank keeps the starting weights in {gib:.2f} GiB of host memory.")

    def exchange() -> None:
        for number, shard in enumerate(local_part(own).detach() for own in model.parameters() if own.requires_grad):
            other, others[number] = others[number], shard.to("cpu", copy=True)
            shard.copy_(other)

    @contextlib.contextmanager
    def as_start() -> Iterator[None]:
        exchange()
        try:
            with model.evaluating(as_shipped=False):
                yield
        finally:
            exchange()

    return as_start
