"""Measure a draft's loss and real acceptance: during training, and with `infer.py speculate`."""

import dataclasses
import json
import sys
import time
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from tqdm import tqdm

from shardtune.data.batching.dealing import Packing
from shardtune.data.batching.plan import deal_evaluation
from shardtune.data.dataset import SupervisedDataset
from shardtune.data.entries import find_entry, open_entries
from shardtune.data.length import settle_length
from shardtune.data.sample import Sample
from shardtune.data.stream import RowStream
from shardtune.drafts.decode import Decoder, Sampler, cut_prompt, summarise_rounds
from shardtune.drafts.export import load_draft
from shardtune.drafts.method import Method
from shardtune.drafts.objective import DraftLoss
from shardtune.drafts.options import DraftOptions, SpeculateOptions
from shardtune.drafts.plan import DraftStep, deal_drafts
from shardtune.drafts.rows import list_samples
from shardtune.drafts.target import load_served_target, load_target_format
from shardtune.errors import UserError
from shardtune.files.password import obtain_password
from shardtune.inference.decoding import list_stop_ids
from shardtune.model.objective import FastPath
from shardtune.options.config_file import name_program
from shardtune.options.parse import parse_command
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
        self._replies: dict[tuple[int, ...], list[int]] = {}  # a frozen target's, by lookahead and prompt

    def list_metrics(self) -> list[str]:
        """Return those that can define the best step."""
        kinds = ("loss", "expected_acceptance", "accuracy/position/1")
        names = [f"eval_{name}_{kind}" for name in self.sets for kind in kinds]
        if self.sets and self.prompts and self.options.acceptance_steps is None:  # then every evaluation decodes
            names.append(ACCEPTANCE)
        return names

    def evaluate(self, objective: DraftLoss, packing: Packing, lookahead: int) -> dict[str, float]:
        """Every rank must call this."""
        metrics, world = dict[str, float](), self.world
        packing = dataclasses.replace(packing, max_samples=self.options.max_eval_samples)

        def deal(rows: list[list[Sample]], packing: Packing, world: World) -> DraftStep:
            return deal_drafts(rows, objective.draft, packing, world)

        with objective.evaluating():
            for name, rows in self.sets.items():
                sums, denominator = torch.zeros(objective.num_sums, dtype=torch.float64, device=world.device), 0.0
                for step in deal_evaluation(rows, deal, packing, world):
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
        """Decode greedily. A frozen target writes each reply only once in a run. Every rank must call this."""
        decoder = Decoder(objective.target, self.stop_ids, self.options.acceptance_tokens, world=self.world)
        draft = objective.draft
        room = draft.count_room(lookahead) - self.options.acceptance_tokens
        prompts = [prompt[: int(max(1, min(len(prompt), room)))] for prompt in self.prompts]  # any text will do

        def list_rounds(prompt: list[int]) -> list[int]:
            fitted = decoder.fit(prompt, draft, lookahead)
            if objective.is_co_training:
                return fitted.decode(prompt, draft, lookahead)[1]
            if (key := (lookahead, *prompt)) not in self._replies:
                self._replies[key] = fitted.decode_for_replay(prompt, lookahead)
            return fitted.replay(prompt, self._replies[key], draft, lookahead)

        with objective.evaluating(FastPath()):  # a key-value cache needs the models' own attention
            rounds = objective.run_gathered(lambda: [count for prompt in prompts for count in list_rounds(prompt)])
        return {ACCEPTANCE: summarise_rounds(rounds, lookahead)[0]}


def run_speculate(argv: Sequence[str]) -> None:
    options = parse_command(SpeculateOptions, argv)
    world, entries = World(), [find_entry(item) for item in options.dataset]
    password = obtain_password(options, [source for entry in entries for source in entry.sources], world)
    chat_format = load_target_format(options)
    options = settle_length(options, entries, chat_format.tokenizer)
    stores = [part.store for part in open_entries(entries, options, chat_format, password, world)]
    rows = SupervisedDataset.from_stores(stores, None, False, {})
    prompts = [cut_prompt(rows.samples(row)[-1]) for row in range(len(rows))[: options.num_prompts]]
    target, path = load_served_target(options), options.draft_model_path
    draft = load_draft(path, target)
    if options.tree and not draft.guesses_are_independent:
        raise UserError("--tree needs guesses that do not depend on each other, as Medusa's and DFlash's. Drop it.")
    count = draft.choose_lookahead(len(options.tree) or options.lookahead)
    generator = torch.Generator().manual_seed(torch.seed() if options.seed is None else options.seed)
    sampler = Sampler(options.temperature, options.top_p, generator)
    decoder = Decoder(target, list_stop_ids(target.model, chat_format), options.max_new_tokens, sampler)
    report = measure(decoder, draft, prompts, count, [int(width) for width in options.tree])
    print(json.dumps(report) if options.json else _describe(report))


def measure(
    decoder: Decoder, draft: Method, prompts: list[list[int]], count: int, tree: Sequence[int]
) -> dict[str, Any]:
    """Time each prompt both ways in turn, after a short warm-up of each."""
    decoder.fit(max(prompts, key=len), draft, count)
    warm_up = dataclasses.replace(decoder, max_new_tokens=2, sampler=Sampler())
    warm_up.decode_alone(prompts[0][:16])
    warm_up.decode(prompts[0][:16], draft, count, tree)
    plain_seconds = seconds = 0.0
    num_plain_tokens = num_tokens = num_different = 0
    accepted: list[int] = []
    for prompt in tqdm(prompts, unit=" prompts", leave=False, disable=not sys.stderr.isatty()):
        fitted, started = decoder.fit(prompt, draft, count), time.perf_counter()
        alone = fitted.decode_alone(prompt)
        switched = time.perf_counter()
        reply, rounds = fitted.decode(prompt, draft, count, tree)
        seconds += time.perf_counter() - switched
        plain_seconds += switched - started
        num_tokens += len(reply)
        num_plain_tokens += len(alone)
        accepted += rounds
        num_different += alone != reply
    length, by_position = summarise_rounds(accepted, count)
    speed, plain_speed = num_tokens / seconds, num_plain_tokens / plain_seconds
    return {
        "acceptance_length": length, "acceptance_by_position": by_position, "speedup": speed / plain_speed,
        "identical": None if decoder.sampler.temperature else num_different == 0,
        "num_prompts": len(prompts), "num_rounds": len(accepted), "tokens_per_second": speed,
    }  # fmt: skip


def _describe(report: dict[str, Any]) -> str:
    verdicts = {
        None: "sampled",
        True: "identical to the target's own",
        False: "not always the target's own, as 16-bit ties can cause",
    }
    return (
        f"acceptance length  {report['acceptance_length']:.2f} tokens a round, over {report['num_rounds']:,} rounds\n"
        f"by position        {' '.join(f'{share:.2f}' for share in report['acceptance_by_position'])}\n"
        f"speed-up           {report['speedup']:.2f}x, at {report['tokens_per_second']:.1f} tokens/s\n"
        f"text               {verdicts[report['identical']]}"
    )
