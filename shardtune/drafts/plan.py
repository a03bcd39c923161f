"""Plan a draft's run: steps that count its guesses, and the memory and arithmetic that they take."""

import dataclasses
import functools
from typing import Any

import torch

from shardtune.data.batching.dealing import Packing, Step, deal
from shardtune.data.batching.packing import Batch, pack
from shardtune.data.batching.plan import StepPlan
from shardtune.data.dataset import SupervisedDataset
from shardtune.data.load import reads_protected
from shardtune.data.sample import Sample
from shardtune.data.stream import RowStream
from shardtune.data.tokenizer import ChatFormat
from shardtune.drafts.loss import count_rows
from shardtune.drafts.method import Method
from shardtune.drafts.options import DraftOptions
from shardtune.drafts.rows import Census, DraftBatch, list_samples
from shardtune.drafts.target import locate_base, make_target
from shardtune.drafts.teachers.provider import StateProvider
from shardtune.errors import UserError
from shardtune.inference.load import load_served_tokenizer
from shardtune.model.activations import count_saved_bytes, find_fused_mlps
from shardtune.model.footprint import Footprint, Unit
from shardtune.model.parts import find_layers
from shardtune.options.model import ModelOptions
from shardtune.run.checkpoints.resume import Resume
from shardtune.run.estimate import build_weightless
from shardtune.world import World, announce

_LOGIT_COPIES = 6  # in fp32: the teacher's logits and probabilities, and the draft's with their gradients


@dataclasses.dataclass(frozen=True, kw_only=True)
class DraftStep(Step):
    """`num_labels` counts guesses."""

    counts = (*Step.counts, "total_weight")

    total_weight: float

    @property
    def denominator(self) -> float:
        return self.total_weight or 1.0


@dataclasses.dataclass(frozen=True)
class DraftPlan(StepPlan):
    """Steps that count the draft's guesses. It tells the `provider` of states which samples are coming."""

    draft: Method
    provider: StateProvider | None

    def deal_step(self, rows: list[list[Sample]], number: int, packing: Packing, world: World) -> DraftStep:
        step = deal_drafts(rows, self.draft, packing, world, number, (number - 1) / self.num_steps)
        if self.provider:
            for batch in step.micro_batches:
                self.provider.announce(batch.samples)
        return step

    def deal_trial(self, rows: list[list[Sample]], number: int, packing: Packing, world: World) -> DraftStep:
        return deal_drafts(rows, self.draft, packing, world, number)


def deal_drafts(
    rows: list[list[Sample]], draft: Method, packing: Packing, world: World, step: int = 0, progress: float = 1.0
) -> DraftStep:
    samples = [sample for row in rows for sample in row]
    is_tree = packing.batching == "tree"  # for the target alone: a draft reads each sample whole
    dealt = deal(samples, dataclasses.replace(packing, batching="packed") if is_tree else packing, world)
    counts = [draft.count(sample, step) for sample in samples]

    def extend(batch: Batch) -> DraftBatch:
        tree = pack(batch.samples, "tree") if is_tree and batch.samples else batch
        is_worth_it = tree.num_tokens < (1 - packing.least_saving) * batch.num_tokens
        return DraftBatch(**vars(batch), step=step, progress=progress, shared=tree if is_worth_it else None)

    changes: dict[str, Any] = {
        "micro_batches": [extend(batch) for batch in dealt.micro_batches],
        "num_labels": sum(count for count, _ in counts),
    }
    return DraftStep(**vars(dealt) | changes, total_weight=float(sum(weight for _, weight in counts)))


def require_guesses(draft: Method, rows: SupervisedDataset | RowStream) -> None:
    """Refuse data from which this draft could learn nothing."""
    if not any(draft.count(sample, 1)[0] for sample in list_samples(rows)):
        raise UserError("No row gives this draft a token to guess. Use longer replies, or a lower --context_len.")


class DraftFootprint(Footprint):
    """A target that keeps no activations, and a draft for which every token is a label and, for blocks, an anchor."""

    shares_prefixes = False

    def __init__(self, draft: Method, options: ModelOptions, dtype: torch.dtype, device_type: str) -> None:
        target = draft.target
        super().__init__(target.model, options, dtype, device_type)
        for model in draft.list_models():  # a standalone draft is one
            self.models["the draft"] = model
        item, passes = self.item_bytes, draft.rows_per_token
        working_bytes = max(self.token_bytes, default=0)  # of the target's layer that is running
        if options.lora:
            num_runs = 1 + target.adapter_is_draft
            self.saved_bytes = [(plain * num_runs, liger * num_runs) for plain, liger in self.saved_bytes]
        else:
            self.saved_bytes, self.factor_bytes, self.token_flops = [], [], self.token_flops / 2
        layers = draft.list_layers()
        for layer in layers:  # Liger patches only the target
            mlps = find_fused_mlps(layer)
            size = passes * count_saved_bytes(layer, None, self.width, dtype, device_type, False, mlps)[0]
            self.saved_bytes.append((size, size))
        self.factor_bytes += [0] * len(layers)
        sharded = [layer for model in draft.list_models() for layer in find_layers(model)]
        self.layers += [Unit.of(list(layer.parameters()), item) for layer in sharded]
        own = Unit.of(set(draft.parameters()) - {weight for layer in sharded for weight in layer.parameters()}, item)
        self.root += own
        self.num_trainable = sum(unit.num_trainable for unit in (self.root, *self.layers))
        per_guess = 3 * item + 4  # its input to the head, and that one's gradient
        self.other_token_bytes = working_bytes + self.width * (2 * (len(draft.taps) + 1) * item + passes * per_guess)
        heads = sum(
            weight.numel() for weight in draft.parameters() if weight.ndim == 2 and len(weight) > 8 * self.width
        )
        logits = count_rows(self.vocabulary_size, device_type) * self.vocabulary_size
        self.other_bytes = 4 * (heads + _LOGIT_COPIES * logits)
        self._guess_flops = 6 * sum(weight.numel() for layer in layers for weight in layer.parameters())
        # A draft without a head of its own borrows the target's, which is frozen.
        self._guess_flops += 6 * heads // max(1, draft.num_heads) if heads else 4 * target.head.numel()

    def count_flops(self, num_tokens: int, num_labels: int) -> float:
        return num_tokens * self.token_flops + num_labels * self._guess_flops


def start_draft(draft: Method, chat_format: ChatFormat, resume: Resume, options: DraftOptions) -> None:
    """Give a new draft what it takes from the target's weights and the data, and a resumed one what it took then."""
    draft.is_started = True
    if resume.checkpoint:
        draft.restore_constants(resume.read_constants())
    elif not options.draft_model_path:
        samples = functools.partial(list_samples, resume.plan.rows)
        if note := draft.start_from(Census(samples, chat_format.template_token_ids, reads_protected(options))):
            announce(note)


def build_weightless_draft(options: DraftOptions) -> Method:
    """For --estimate. The target stays without weights; the draft is built, since it may come from files."""
    model = build_weightless(locate_base(options, has_layers=not (options.teacher_dir or options.teacher_url)))
    tokenizer = load_served_tokenizer(options)
    target = make_target(model, options, tokenizer)
    with torch.device("cpu" if options.draft_model_path else "meta"):
        return options.method_class.build(options, target)
