"""Train EAGLE-3 and DFlash with speculators, on the dump, shapes and steps of a finished run of draft.py.

Its Trainer needs a GPU, so the loop is ours, around its model, collator, loss and optimizer. It gets its fastest
settings on a CPU, and no padding. Its EAGLE-3 keeps its default extra norms, without which it would meet raw taps.
"""

import math
import resource
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from speculators.models.dflash import DFlashDraftModel
from speculators.models.eagle3 import Eagle3DraftModel
from speculators.models.eagle3.data import shift_batch
from speculators.train.data import CollateFn
from speculators.train.optimizers import build_optimizers
from speculators.train.trainer import TrainerConfig
from torch import Tensor, nn

from shardtune.data.load import load_datasets
from shardtune.data.sample import Sample
from shardtune.drafts.options import DraftOptions
from shardtune.drafts.target import load_target_format
from shardtune.drafts.teachers.dump import Dumps
from shardtune.model.files import read_weights
from shardtune.run.hardware import keep_freed_memory, share_cores
from shardtune.world import World

LOSSES = {"soft_ce": "kl_div", "argmax_ce": "ce"}  # its names for ours


def build_peer(options: DraftOptions, ours: Path) -> tuple[Any, dict[str, Any]]:
    """Return a new draft with the shape, vocabulary and mask token of our export, and the arguments of its forward."""
    config, weights = transformers.AutoConfig.from_pretrained(ours), read_weights(str(ours))
    settings = {
        "verifier_name_or_path": options.model_name_or_path, "target_layer_ids": options.tap_numbers,
        "draft_vocab_size": getattr(config, "draft_vocab_size", config.vocab_size), "draft_attn_impl": "sdpa",
        "loss_fn": LOSSES[options.losses[0]], "loss_implementation": "eager",
    }  # fmt: skip
    if options.method == "eagle3":
        settings |= {"ttt_steps": options.num_draft_positions, "ttt_step_loss_decay": options.position_decay}
        settings |= dict.fromkeys(("norm_before_fc", "norm_before_residual", "norm_output"), True)
    else:
        settings |= {"block_size": options.block_size, "mask_token_id": config.dflash_config["mask_token_id"]}
        settings |= {"dflash_decay_gamma": options.loss_decay_gamma}
        settings |= {"max_anchors": (options.num_anchors or 0) * options.count_global_batch(1)}  # for the batch
    kind = Eagle3DraftModel if options.method == "eagle3" else DFlashDraftModel
    model = kind.from_training_args(config, weights.get("t2d"), weights.get("d2t"), **settings).float()
    model.verifier_norm = nn.Identity()  # the dump's final states are normed already
    return model, kind.get_trainer_kwargs(**settings)[0]


def collate(samples: list[Sample], dumps: Dumps, dtype: torch.dtype, is_shifted: bool) -> dict[str, Tensor]:
    items = [
        {
            "hidden_states": states["taps"], "verifier_last_hidden_states": states["final"],
            "input_ids": torch.tensor(sample.input_ids).long(), "loss_mask": torch.tensor(sample.trained),
            "lengths": torch.tensor([len(sample)]), "position_ids": torch.arange(len(sample)),
        }
        for sample, states in zip(samples, dumps.fetch(samples), strict=True)
    ]  # fmt: skip
    length, width = sum(len(sample) - is_shifted for sample in samples), items[0]["verifier_last_hidden_states"].size(1)
    batch = CollateFn(length, width, len(dumps.taps), dtype, shift_batch if is_shifted else None)(items)
    return {name: value for name, value in batch.items() if torch.is_tensor(value)}


def train_peer(options: DraftOptions, ours: Path, result: Path) -> None:
    """Save its trained weights, the seconds of its steps, and its peak memory."""
    world, size = World(), options.count_global_batch(1)
    share_cores(options.cpu_threads, options.numa_affinity, world)  # draft.py's threads and allocator settings
    keep_freed_memory(world)
    torch.manual_seed(options.seed)
    rows: Any = load_datasets(options, load_target_format(options), None, world)[0]
    dumps, dtype = Dumps([Path(options.train_dataset[0])]), options.compute_dtype(world.device)
    dumps.taps = options.tap_numbers
    model, arguments = build_peer(options, ours)
    (optimizer,) = build_optimizers(model, TrainerConfig(options.learning_rate, 1, "", weight_decay=0))
    num_steps = int(options.num_train_epochs) * math.ceil(len(rows) / size)
    scheduler = transformers.get_scheduler(options.lr_scheduler_type, optimizer, **options.describe_schedule(num_steps))
    model.train()
    started = time.perf_counter()
    for epoch in range(int(options.num_train_epochs)):
        order = np.random.RandomState([options.seed, epoch]).permutation(len(rows))
        for start in range(0, len(order), size):
            samples = [sample for row in order[start : start + size] for sample in rows.samples(row)]
            batch = collate(samples, dumps, dtype, is_shifted=options.method == "eagle3")
            with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
                _, loss, _ = model(**batch, **arguments)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), options.max_grad_norm)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    seconds, peak_bytes = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    torch.save({"weights": model.state_dict(), "seconds": seconds, "peak_bytes": peak_bytes}, result)


def become_peer(draft: Any, weights: dict[str, Tensor]) -> None:
    """Give our draft the peer's weights, and for EAGLE-3 its extra norms, so that the same code measures both."""
    is_eagle3 = "input_norm.weight" in weights
    borrowed = ("embed_tokens.", "verifier_") if is_eagle3 else ("embed_tokens.", "verifier_", "lm_head.")
    weights = {name: value for name, value in weights.items() if not name.startswith(borrowed)}
    if not is_eagle3:
        draft.load_state_dict(weights)
        return
    weights = {name.replace("layers.0.", "midlayer."): value for name, value in weights.items()}
    scale, eps = weights.pop("input_norm.weight"), draft.config["rms_norm_eps"]
    draft.load_state_dict(weights)
    advance, norm = draft.advance, draft.norm
    draft.midlayer.norms_residual, draft.norm = True, nn.Identity()

    def advance_normed(*arguments: Any) -> tuple[Tensor, Any]:
        hidden, pairs = advance(*arguments)
        return norm(hidden), pairs

    draft.advance = advance_normed
    draft.read = lambda states: draft.fc(torch.rms_norm(states["taps"], scale.shape, scale, eps))
