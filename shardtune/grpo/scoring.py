"""Score groups of replies, a share on each rank, in training and on held-out prompts, and sum them up for the log."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from shardtune.data.batching.plan import DataFailed, StepPlan
from shardtune.data.dataset import SupervisedDataset
from shardtune.data.sample import Sample
from shardtune.data.tokenizer import hash_json
from shardtune.errors import UserError, say_once
from shardtune.files.sources import hash_file
from shardtune.grpo.options import GrpoOptions
from shardtune.grpo.plan import list_prompts
from shardtune.grpo.rows import COLUMN, PromptFormat, read_attachment
from shardtune.inference.rewards import Groups, Rewards, TrainerState
from shardtune.inference.sampler import Sampler
from shardtune.world import World

_NOTHING_TO_LEARN = (
    "note: in this step the replies to each prompt all have the same reward, which teaches nothing. If `equal_share` "
    "stays at 1, check --reward, raise --max_new_tokens or --num_generations, or fine-tune first."
)


class RewardFailed(DataFailed):
    resumes = "once the reward is mended"


class Scorer:
    """Every rank must create it, and make every call. A reward's failure is raised on all of them."""

    def __init__(
        self,
        plan: StepPlan,
        eval_sets: dict[str, SupervisedDataset],
        prompt_format: PromptFormat,
        is_protected: bool,
        options: GrpoOptions,
        world: World,
    ) -> None:
        with world.together():
            self._rewards = Rewards(options.reward, options.reward_weights, prompt_format)
        files = [Path(name.rpartition(":")[0]).expanduser() for name in options.reward if ".py:" in name]
        self.code_hash = hash_json([hash_file(file) for file in files])
        self._plan, self._eval_sets, self._is_protected, self._world = plan, eval_sets, is_protected, world
        self._train_name = ",".join(options.train_dataset)
        self._held_out_name = "validation" if options.eval_fraction else None  # its rows are the training data's
        keys = {key for rows in (plan.rows, *eval_sets.values()) for key in rows.count_cuts()}
        self._columns = sorted(key.removeprefix(COLUMN) for key in keys if key.startswith(COLUMN))
        kinds = ["reward", *(f"reward/{name}" for name in self._rewards.names), "reply_tokens", "cut_share"]
        self.metric_names = [f"eval_{name}_{kind}" for name in eval_sets for kind in kinds]

    def score(
        self, rows: Sequence[Sample], groups: Groups, num_steps_done: int, name: str | None = None
    ) -> tuple[np.ndarray, dict[str, float]]:
        """Return the rewards as [prompts, replies], with NaN where none applies, and their metrics.

        `name` is that of the rows' eval set, if they have one.
        """
        world, plan = self._world, self._plan
        data = self._train_name if name in (None, self._held_out_name) else name
        own = np.array_split(np.arange(len(rows)), world.size)[world.rank]
        state = TrainerState(num_steps_done, plan.num_steps, plan.count_epochs(num_steps_done))
        restored = [
            read_attachment(rows[n], f"{data}, row {rows[n].row}, counted from 0", self._is_protected, self._columns)
            for n in own
        ]
        try:
            with world.together():
                scores = self._rewards.score(restored, [groups[n] for n in own], state)
        except UserError as error:
            raise RewardFailed(str(error)) from None
        parts = [part for part in world.gather(scores) if part.total.size]
        total, replies = np.concatenate([part.total for part in parts]), [reply for own in groups for reply in own]

        logged = sorted({key for part in parts for key in part.metrics})
        metrics = {key: _average([part.metrics.get(key, math.nan) for part in parts]) for key in logged}
        metrics["reward"] = _average(total)
        for key in self._rewards.names:
            metrics[f"reward/{key}"] = _average(np.concatenate([part.by_reward[key] for part in parts]))
        if compared := [own for own in (own[~np.isnan(own)] for own in total) if len(own) > 1]:
            metrics["reward_std"] = _average([own.std(ddof=1) for own in compared])  # within a group
            metrics["equal_share"] = _average([own.min() == own.max() for own in compared])
        if name is None and len(sources := plan.rows.source_names) > 1:
            for source in sorted({row.source for row in rows}):
                metrics[f"train_{sources[source]}_reward"] = _average(total[[row.source == source for row in rows]])
        if name is None and metrics.get("equal_share", 1) == 1 and world.is_main:
            say_once(_NOTHING_TO_LEARN)
        metrics["reply_tokens"] = _average([len(reply.token_ids) for reply in replies])
        metrics["cut_share"] = _average([not reply.is_whole for reply in replies])
        return total, metrics

    def evaluate(self, sampler: Sampler, num_generations: int, seed: int, num_steps_done: int) -> dict[str, float]:
        """Return the metrics of each eval set, for the weights as they ship."""
        metrics: dict[str, float] = {}
        with sampler.model.evaluating():
            stored = {name: [own.samples(n)[0] for n in range(len(own))] for name, own in self._eval_sets.items()}
            groups = {name: sampler.sample(list_prompts(rows), num_generations, seed) for name, rows in stored.items()}
        for name, rows in stored.items():
            own = self.score(rows, groups[name], num_steps_done, name)[1]
            metrics |= {f"eval_{name}_{kind}": value for kind, value in own.items()}
        return metrics


def _average(values: Sequence[float] | np.ndarray) -> float:
    values = np.asarray(values, dtype=np.float64)
    return math.nan if np.isnan(values).all() else float(np.nanmean(values))
