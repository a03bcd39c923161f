"""Load what decide.py saved, and score new rows with it."""

import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from shardtune.cli import parse_options, spell_options
from shardtune.data.options import ORDINARY_LENGTH
from shardtune.data.tally import Tally
from shardtune.decisions.encode import GroupEncoder, Labels, make_decision_format
from shardtune.decisions.export import Settings, load_scoring_model
from shardtune.decisions.groups import Group
from shardtune.decisions.metrics import Floats, log_softmax, score_groups
from shardtune.decisions.model import BranchScores
from shardtune.decisions.options import ScorerOptions
from shardtune.errors import UserError
from shardtune.fastpath.choose import prove_for_inference
from shardtune.files.faults import BadRow
from shardtune.files.rows import Row
from shardtune.models.load import quieten_transformers
from shardtune.models.parts import count_positions
from shardtune.serving.load import choose_device, load_served_tokenizer
from shardtune.world import World

_ROWS_AT_A_TIME = 256


class Choice(NamedTuple):
    selected: int
    probabilities: list[float]


class Scorer:
    """Call it with decision rows. `labels` are the options of a row that brings none."""

    def __init__(self, options: ScorerOptions) -> None:
        quieten_transformers()
        settings = Settings.read(options.model_name_or_path, options.revision)
        self._world = World(device=choose_device())
        options.no_option_list = settings.no_option_list
        options.max_length = options.max_length if "max_length" in options.given else settings.max_length
        self.row_format = make_decision_format(load_served_tokenizer(options), options)
        self.table = self.row_format.given_labels or Labels(tuple(settings.labels))
        self.labels, self.temperature = self.table.names, settings.temperature
        device = self._world.device
        dtype = options.compute_dtype(device)
        model = load_scoring_model(options, dtype, device, merges=dtype == torch.float32)
        options.max_length = min(options.max_length, count_positions(model) or options.max_length)
        self._objective = BranchScores(model.requires_grad_(False).to(device), None, dtype, self._world)
        self._given_budget, self._spare_tokens = options.micro_batch_tokens, 8192 if device.type == "cuda" else 0
        self._packing = prove_for_inference(self._objective, options, self._choose_budget(0))

    def _choose_budget(self, longest: int) -> int:
        return self._given_budget or 2 * max(longest, ORDINARY_LENGTH) + self._spare_tokens

    def __call__(self, rows: Iterable[Mapping[str, Any]]) -> list[Choice]:
        numbered = (Row(index, f"Row {index}", dict(fields)) for index, fields in enumerate(rows))
        return [self.choose(scores) for _, scores in self.score(numbered, self.table, protected=False)]

    def choose(self, scores: Floats) -> Choice:
        return Choice(int(scores.argmax()), np.exp(log_softmax(scores / self.temperature)).tolist())

    def score(self, rows: Iterable[Row], labels: Labels, protected: bool) -> Iterator[tuple[Group, Floats]]:
        encoder, tally = GroupEncoder(self.row_format, labels, protected), Tally()
        groups = (_encode(row, encoder, tally) for row in rows)
        while chunk := list(itertools.islice(groups, _ROWS_AT_A_TIME)):
            branching = self.row_format.branching
            budget = self._choose_budget(max(map(branching.measure_longest, chunk)))
            packing = dataclasses.replace(self._packing, micro_batch_tokens=budget)
            scores = score_groups(self._objective, chunk, branching, packing, self._world)
            yield from zip(chunk, scores, strict=True)
        if report := tally.describe():
            self._world.say(report)


def _encode(row: Row, encoder: GroupEncoder, tally: Tally) -> Group:
    tally.counts["read"] += 1
    try:
        if row.error is not None:
            raise BadRow(row.error)
        group = encoder.to_group(row, tally.counts)
    except BadRow as error:
        raise UserError(f"{row.where}: {error}") from None
    assert group is not None
    return group


def load_scorer(path: str | os.PathLike[str], **options: Any) -> Scorer:
    """Load an export of decide.py. The keywords are options of `infer.py score`, such as dtype or base_model.

    scorer = load_scorer("outputs/final")
    (choice,) = scorer([{"description": "My card has not come.", "options": ["card arrival", "refund"]}])
    """
    return Scorer(parse_options(ScorerOptions, spell_options(options | {"model_name_or_path": path})))
