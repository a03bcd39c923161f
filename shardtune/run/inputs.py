"""What a run needs to know about its data before the model loads."""

import os

from shardtune.data.dataset import SupervisedDataset
from shardtune.data.load import list_sources
from shardtune.data.stream import RowStream
from shardtune.errors import UserError
from shardtune.files.password import obtain_password, will_prompt
from shardtune.run.options import TrainingOptions
from shardtune.world import World


def ask_password(options: TrainingOptions, world: World) -> str | None:
    """Return the password of the protected files, typed once on rank 0 if need be. Every rank must call this."""
    with world.together():
        sources = list_sources(options)
        if int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)):
            if world.is_main and will_prompt(options, sources):
                raise UserError("Nobody would be there to type the password after a restart. Use --password_file.")
            if not options.resume:
                raise UserError("torchrun's --max-restarts needs --resume, or a restart could not go on with the run.")
    return obtain_password(options, sources, world)


def fingerprint_data(
    train_set: SupervisedDataset | RowStream, eval_sets: dict[str, SupervisedDataset]
) -> dict[str, str]:
    evaluation = {
        f"the eval set {name}": rows.fingerprint.get("--eval_dataset", "") for name, rows in eval_sets.items()
    }
    return train_set.fingerprint | evaluation


def measure_longest(
    train_set: SupervisedDataset | RowStream, eval_sets: dict[str, SupervisedDataset], max_length: int
) -> int:
    """Return a length that no sequence exceeds."""
    if isinstance(train_set, RowStream):
        return max_length
    return min(max_length, max(int(rows.measure_rows().max()) for rows in (train_set, *eval_sets.values())))
