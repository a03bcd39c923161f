"""Run one model over the rows of `infer.py evaluate`: each label's loss, and the replies that it generates."""

import collections
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import peft
import torch
from tqdm import tqdm

from shardtune.data.batching.dealing import Packing, assign_whole
from shardtune.data.batching.packing import Batch, pack
from shardtune.data.batching.plan import chunk_rows, deal_rows
from shardtune.data.dataset import SupervisedDataset
from shardtune.data.load import measure_longest
from shardtune.data.sample import Sample
from shardtune.data.store import Indices
from shardtune.data.turns import TurnCutter
from shardtune.errors import UserError
from shardtune.inference.calls import choose_reader
from shardtune.inference.comparison import MATCHES, Sums, average, match
from shardtune.inference.decoding import list_exchanges
from shardtune.inference.held_out import Rows
from shardtune.inference.load import load_trained, unwrap_adapter
from shardtune.inference.prompts import Prompt
from shardtune.inference.ranking import Sides, count_pairs, rank_pairs
from shardtune.inference.sampler import Sampler
from shardtune.inference.serving_options import ServingOptions
from shardtune.inference.verbatim import Recall
from shardtune.model.fast_path import prove_for_inference
from shardtune.model.kernels.quantize import round_weights
from shardtune.model.parts import check_positions, count_vocabulary, find_layers
from shardtune.model.token_losses import TokenLosses
from shardtune.model.vocabulary import resize_vocabulary, start_token_rows
from shardtune.options.data import DataOptions
from shardtune.world import World, announce


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A model to load, and the rows in the tokens that it gets."""

    loading: ServingOptions
    rows: Rows
    # What a run did to its reference before step 1.
    new_token_ids: Sequence[int] = ()
    rounds_to_4bit: bool = False
    rounds_experts: bool = False


@dataclasses.dataclass
class Result:
    """One model's. Rows are in the order of their numbers."""

    name: str
    sums: Sums
    counts: dict[str, int]
    recall: Recall
    sides: Sides
    replies: dict[int, list[dict[str, Any]]] = dataclasses.field(default_factory=dict)  # by a row's place

    def summarise(self) -> dict[str, Any]:
        return {"model": self.name} | average(self.sums) | self.counts

    def describe_row(self, place: int, with_text: bool) -> dict[str, Any]:
        has_text = with_text and place in self.replies
        return average(self.sums, [place]) | ({"replies": self.replies[place]} if has_text else {})


def load_candidate(
    candidate: Candidate,
    dataset: SupervisedDataset,
    micro_batch_tokens: int | None,
    cache_dir: str | None,
    world: World,
) -> tuple[TokenLosses, Packing]:
    """Return the model, proven on its fast path, and how its micro-batches are packed."""
    loading = candidate.loading.replace(has_images=dataset.has_pictures)
    name, num_tokens = loading.model_name_or_path, len(candidate.rows.chat_format.tokenizer)
    inner = unwrap_adapter(load_trained(loading).requires_grad_(False))
    if isinstance(inner, peft.PeftModel):
        raise UserError(f"{name} is an adapter that acts on its prompt, which cannot be evaluated. Use a LoRA.")
    if candidate.new_token_ids:
        start_token_rows(inner, list(candidate.new_token_ids))
    if candidate.rounds_to_4bit:
        announce(f"{name} is rounded to 4 bits, as it was in the run.")
        for layer in find_layers(inner):
            round_weights(layer, world.device, candidate.rounds_experts)
    if (num_new := num_tokens - count_vocabulary(inner)) > 0:
        announce(f"{name} lacks {num_new} of the chat format's tokens, which get untrained rows.")
        resize_vocabulary(inner, num_tokens)

    model = TokenLosses(inner.requires_grad_(False), None, loading.compute_dtype(world.device), world)
    if model.tower:
        model.tower.expect([dataset], cache_dir, world)
    longest = measure_longest(dataset, {}, candidate.rows.selection.options.max_length)
    check_positions(model.model, longest)
    budget = micro_batch_tokens or 2 * longest + (8192 if world.device.type == "cuda" else 2048)
    return model, prove_for_inference(model, budget)


def score_rows(
    name: str, model: TokenLosses, packing: Packing, dataset: SupervisedDataset, numbers: Indices, recall: Recall
) -> Result:
    """Return what one forward pass over the rows shows. Any row that is no preference has only a chosen side."""
    sums = np.zeros((len(numbers), 2, 3))  # the loss, hits and labels of each row's chosen and rejected side
    with model.evaluating(), tqdm(total=0, unit=" labels", leave=False, disable=None) as bar:
        bar.reset(sum(sample.num_labels for index in range(len(dataset)) for sample in dataset.samples(index)))
        for chunk in chunk_rows(dataset, model.world):
            hits: dict[Sample, np.ndarray] = {}
            for batch in pack_rows(chunk, packing, model.world):
                losses = model(batch.to(model.world.device))
                values = torch.stack([losses, model.token_hits, torch.ones_like(losses)], 1).cpu().numpy()
                sides = np.array([int(sample.is_rejected) for sample in batch.samples])[batch.label_samples.numpy()]
                np.add.at(sums, (np.searchsorted(numbers, batch.label_rows.numpy()), sides), values)
                ends = np.cumsum([sample.num_labels for sample in batch.samples])
                hits.update(zip(batch.samples, np.split(values[:, 1], ends), strict=False))
                bar.update(len(values))
            for sample in itertools.chain.from_iterable(chunk):
                if not sample.is_rejected:
                    recall.add(sample, hits[sample])

    chosen, has_chosen = sums[:, 0], sums[:, 0, 2] > 0
    metrics = {"loss": chosen[:, [0, 2]], "token_accuracy": chosen[:, [1, 2]]}
    metrics["verbatim_rate"] = np.column_stack([np.isin(numbers, list(recall.spans)), has_chosen]).astype(float)
    counts = {"num_labels": int(chosen[:, 2].sum()), "num_short_rows": int(has_chosen.sum()) - len(recall.long_rows)}
    return Result(name, metrics, counts, recall, Sides(-sums[..., 0], sums[..., 2]))


def pack_rows(rows: list[list[Sample]], packing: Packing, world: World) -> list[Batch]:
    """Return micro-batches. The sides of a pair stay together, so that a tree computes their prompt once."""
    samples = list(itertools.chain.from_iterable(rows))
    has_solo = packing.solo_length is not None and max(map(len, samples)) > packing.solo_length
    if packing.batching != "tree" or has_solo or not any(sample.is_rejected for sample in samples):
        return deal_rows(rows, packing, world).micro_batches
    (parts,) = assign_whole(rows, packing, 1)
    return [pack([sample for index in part.indices for sample in rows[index]], "tree") for part in parts]


def add_rankings(result: Result) -> None:
    result.sums = rank_pairs(result.sides) | result.sums
    result.counts |= count_pairs(result.sides)


def add_matches(result: Result, sampler: Sampler, dataset: SupervisedDataset, numbers: Indices) -> None:
    """Generate every trained reply after the data's own earlier turns, and match it with the data's."""
    chat_format = sampler.chat_format
    every = [exchange for index in range(len(dataset)) for exchange in list_exchanges(dataset, index, chat_format)]
    exchanges = [exchange for exchange in every if exchange.reference.is_whole]
    if not every:
        announce("The rows are plain text, which has no replies to generate.")
    elif len(exchanges) < len(every):
        announce(
            f"{len(every) - len(exchanges):,} replies are not generated: --max_length or a mask cuts the data's own."
        )
    reader = choose_reader(TurnCutter(chat_format.text, chat_format.template, DataOptions.reasoning))
    if reader is None:
        announce("This chat template's way of writing tool calls is unknown, so they count only towards exact_match.")
    replies = [group[0] for group in sampler.sample([Prompt(each.prompt_ids, each.pictures) for each in exchanges])]
    sums, texts = {name: np.zeros((len(numbers), 2)) for name in MATCHES}, collections.defaultdict(list)
    for exchange, reply in zip(exchanges, replies, strict=True):
        place, matches = int(np.searchsorted(numbers, exchange.row)), dict(match(reply, exchange.reference, reader))
        for name, is_true in matches.items():
            sums[name][place] += is_true, 1
        texts[place].append({"reference": exchange.reference.text, "reply": reply.text} | matches)
    num_with_calls, num_cut = int(sums["tool_name_match"][:, 1].sum()), sum(not reply.is_whole for reply in replies)
    result.sums |= sums if num_with_calls else {"exact_match": sums["exact_match"]}
    result.counts |= {"num_replies": len(replies), "num_replies_with_calls": num_with_calls, "num_cut_replies": num_cut}
    result.replies = dict(texts)
    if num_cut:
        num_long = sum(
            len(chat_format.text.encode(exchange.reference.text)) >= sampler.max_new_tokens for exchange in exchanges
        )
        ceiling = f", nor would {num_long:,} of the data's own, which so cannot match exactly" if num_long else ""
        announce(f"{num_cut:,} of its {len(replies):,} replies did not end within --max_new_tokens{ceiling}.")
