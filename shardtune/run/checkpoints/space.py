"""Work out the most disk that a run will hold at once, so that too little is found before step 1, and keep to it."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from torch.optim import Optimizer

from shardtune.data.batching.plan import StepPlan
from shardtune.options.training import TrainingOptions
from shardtune.run.checkpoints.disk import list_checkpoints
from shardtune.run.checkpoints.verify import is_resumable
from shardtune.run.export.exporter import Exporter
from shardtune.run.folder import OutputFolder
from shardtune.run.published import find_existing, list_files, remove_folder, require_space
from shardtune.world import announce

_PIECE_BYTES = 2048  # the archive around each stored shard, and its entry in the index
_FIX = "Free some space, choose another --output_dir, or keep less: --save_total_limit, --save_state_only."


def count_value_bytes(adam_bytes: int, has_start: bool) -> int:
    """Return what a checkpoint holds for each trained value: it in fp32, its moments, and OLoRA's or PiSSA's start."""
    return (8 if has_start else 4) + adam_bytes


def count_state_bytes(exporter: Exporter, optimizers: Sequence[Optimizer], adam_bytes: int, num_ranks: int) -> int:
    """Return the size of a checkpoint's state/."""
    trained = [weight.numel() for weight in exporter.model.parameters() if weight.requires_grad]
    has_start = bool(exporter.adapter and exporter.adapter.start)
    by_muon = (group["params"] for each in optimizers for group in each.param_groups if group.get("is_muon"))
    num_bytes = sum(trained) * count_value_bytes(adam_bytes, has_start)
    num_bytes -= 4 * sum(weight.numel() for weights in by_muon for weight in weights)  # one moment, not two
    return num_bytes + 3 * len(trained) * num_ranks * _PIECE_BYTES


def require_room(
    checkpoint_bytes: int,
    exporter: Exporter,
    plan: StepPlan,
    num_done: int,
    options: TrainingOptions,
    folder: OutputFolder,
) -> None:
    """Refuse a disk that cannot hold what the run is sure to write, and warn if saving by the clock may fill it."""
    every, num_steps = options.save_steps, num_done if options.dry_run else plan.num_steps
    if num_steps <= num_done:
        num_saves = 0
    elif options.save_strategy == "epoch":  # the last step may end none
        num_saves = plan.count_epochs(num_steps - 1) - plan.count_epochs(num_done) + 1
    elif every:
        num_saves = -(-num_steps // every) - num_done // every
    else:
        num_saves = 1 if every is None or options.keep_best else 0
    earlier = [path for path in list_checkpoints(folder.path).values() if folder.may_remove(path)]
    replaced: list[Path] = []
    if options.overwrite_output_dir:
        replaced = folder.list_own()
    elif num_saves:
        replaced, num_saves = earlier, num_saves + len(earlier)
    freed_bytes = sum(map(_count_bytes, replaced))

    num_epochs = plan.count_epochs(num_steps) - plan.count_epochs(num_done) if options.save_epochs else 0
    merged_bytes = exporter.count_merged_bytes() if options.save_merged else 0
    is_beside = find_existing(folder.final).stat().st_dev == folder.path.stat().st_dev
    export_bytes = merged_bytes
    if is_beside:
        export_bytes += exporter.num_bytes
    else:
        require_space(folder.final, exporter.num_bytes, "the export", "Free some space, or choose another --save_path.")

    def count_peak(num_saves: float) -> tuple[int, str]:
        """A new checkpoint is written before the oldest goes, and the exports come after the last."""
        num_kept = options.save_total_limit + options.keep_best
        at_a_save, at_the_end = int(min(num_saves, num_kept + 1)), int(min(num_saves, num_kept))
        num_bytes, purpose = max(
            (at_a_save * checkpoint_bytes, f"holding {at_a_save} checkpoint(s) at once"),
            (at_the_end * checkpoint_bytes + export_bytes, f"the export with {at_the_end} checkpoint(s)"),
        )
        return num_bytes + num_epochs * exporter.num_bytes - freed_bytes, purpose

    require_space(folder.path, *count_peak(num_saves), _FIX)
    most_bytes, purpose = count_peak(num_saves + num_steps - num_done if every is None else num_saves)
    if most_bytes > shutil.disk_usage(folder.path).free:
        announce(
            f"If this run lasts over half an hour, the disk of {folder.path} will fill: {purpose} needs "
            f"{most_bytes / 2**20:,.0f} MiB. {_FIX}"
        )


def prune_checkpoints(folder: OutputFolder, limit: int, best_step: int | None) -> None:
    """Remove the run's own checkpoints, but for the best and the newest `limit` that can be resumed."""
    num_kept = 0
    for step, path in list_checkpoints(folder.path).items():
        if step != best_step and folder.may_remove(path):
            if num_kept < limit and is_resumable(path):
                num_kept += 1
            else:
                remove_folder(path)


def _count_bytes(published: Path) -> int:
    return sum(size for name, size in list_files(published).items() if (published / name).exists())
