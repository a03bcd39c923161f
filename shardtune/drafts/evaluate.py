"""A draft's evaluation: its loss and accuracy on held-out rows, and its real acceptance when decoding."""

import dataclasses

import torch
import torch.distributed as dist

from shardtune.data.batching.dealing import Packing
from shardtune.data.batching.plan import deal_evaluation
from shardtune.data.dataset import SupervisedDataset
from shardtune.data.stream import RowStream
from shardtune.drafts.decode import Decoder, cut_prompt, summarise_rounds
from shardtune.drafts.objective import DraftLoss
from shardtune.drafts.options import DraftOptions
from shardtune.drafts.plan import deal_drafts, list_samples
from shardtune.errors import UserError
from shardtune.model.objective import FastPath
from shardtune.options.config_file import name_program
from shardtune.world import World, announce

ACCEPTANCE = "eval_acceptance_length"


class Evaluation:
    """Scores a draft on the evaluation sets, and decodes a few prompts with it."""

    def __init__(
        self,
        sets: dict[str, SupervisedDataset],
        train_set: SupervisedDataset | RowStream,
        stop_ids: list[int],
        has_target: bool,
        options: DraftOptions,
        world: World,
    ) -> None:
        self.sets, self.stop_ids, self.options, self.world = sets, stop_ids, options, world
        if options.acceptance_steps and not has_target:
            raise UserError("--acceptance_steps decodes with the target, which this run does not load. Drop it.")
        if not has_target:
            announce(f"Real acceptance needs the whole target. Measure it later: {name_program('infer')} speculate.")
        rows = next(iter(sets.values()), train_set)
        count = options.acceptance_prompts if has_target and options.acceptance_steps != 0 else 0
        self.prompts = [cut_prompt(sample) for sample in list_samples(rows, count)]

    def list_metrics(self) -> list[str]:
        """Return those that can define the best step."""
        kinds = ("loss", "expected_acceptance", "accuracy/position/1")
        is_always_decoded = self.sets and self.prompts and self.options.acceptance_steps is None
        return [f"eval_{name}_{kind}" for name in self.sets for kind in kinds] + [ACCEPTANCE] * bool(is_always_decoded)

    def evaluate(self, objective: DraftLoss, packing: Packing, lookahead: int) -> dict[str, float]:
        """Every rank must call this."""
        metrics, world = dict[str, float](), self.world
        packing = dataclasses.replace(packing, max_samples=self.options.max_eval_samples)
        with objective.evaluating():
            for name, rows in self.sets.items():
                sums, denominator = torch.zeros(objective.num_sums, dtype=torch.float64, device=world.device), 0.0
                for step in deal_evaluation(
                    rows, lambda own, *how: deal_drafts(own, objective.draft, *how), packing, world
                ):
                    denominator += step.denominator
                    for batch in step.micro_batches:
                        sums += objective(batch.to(world.device)).sums
                dist.all_reduce(sums)
                own = {"loss": sums[0].item() / denominator} | objective.describe(sums.tolist(), lookahead)
                metrics |= {f"eval_{name}_{kind}": value for kind, value in own.items()}
        return metrics

    def decodes_after(self, step: int, is_evaluated: bool, is_last: bool) -> bool:
        every = self.options.acceptance_steps
        if not self.prompts or self.options.timed_steps:
            return False
        return is_evaluated if every is None else is_last or step % every == 0

    def decode(self, objective: DraftLoss, lookahead: int) -> dict[str, float]:
        """Decode greedily. Every rank must call this."""
        decoder = Decoder(objective.target, self.stop_ids, self.options.acceptance_tokens, world=self.world)
        draft = objective.draft
        room = draft.count_room(lookahead) - self.options.acceptance_tokens
        prompts = [prompt[: int(max(1, min(len(prompt), room)))] for prompt in self.prompts]  # any text will do

        def decode() -> list[tuple[list[int], list[int]]]:
            return [decoder.fit(prompt, draft, lookahead).decode(prompt, draft, lookahead) for prompt in prompts]

        with objective.evaluating(FastPath()):  # a key-value cache needs the models' own attention
            decoded = objective.run_gathered(decode)
        return {ACCEPTANCE: summarise_rounds([count for _, rounds in decoded for count in rounds], lookahead)[0]}
