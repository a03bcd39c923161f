"""Rows that carry a teacher's top-k log-probabilities, in ModelOpt's layout: prompt_ids, gen_ids, topk_tok, topk_lp."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from shardtune.data.encoder import Encoder, is_unwanted
from shardtune.data.sample import LABEL, REPLY, START, Sample, unpack
from shardtune.data.tally import Counts, Tally
from shardtune.data.tokenizer import ChatFormat
from shardtune.drafts.rows import hash_sample
from shardtune.drafts.target import States
from shardtune.drafts.teachers.provider import StateProvider
from shardtune.files.faults import BadRow
from shardtune.files.rows import Row, read_every_row, read_rows
from shardtune.files.sources import Source
from shardtune.options.data import DataOptions


def is_sparse(file: Source, options: DataOptions, password: str | None) -> bool:
    return "topk_tok" in next(read_every_row(file, options, password)).fields  # also if --where leaves it out


@dataclasses.dataclass(frozen=True)
class SparseFormat(ChatFormat):
    vocabulary_size: int

    @functools.cached_property
    def fingerprint(self) -> dict[str, str]:
        return {"rows": "sparse policies", "tokenizer": self.hash_tokenizer()}

    def make_encoder(self, options: DataOptions, files: Sequence[Source]) -> Encoder:
        return _SparseEncoder(options, any(file.protected for file in files), self.vocabulary_size)


class _SparseEncoder(Encoder):
    def __init__(self, options: DataOptions, protected: bool, vocabulary_size: int) -> None:
        super().__init__(options, protected)
        self.size = vocabulary_size

    def encode(self, row: Row, counts: Counts) -> list[list[int]]:
        if is_unwanted(row.fields, (), counts):
            return []
        prompt, reply, ids, logs = (row.fields.get(key) for key in ("prompt_ids", "gen_ids", "topk_tok", "topk_lp"))
        if not (self._are_ids(prompt) and self._are_ids(reply)):
            raise BadRow(f"prompt_ids and gen_ids must be lists of the target's token ids, below {self.size}.")
        assert prompt and reply
        if not all(isinstance(rows, list) and len(rows) == len(reply) for rows in (ids, logs)):
            raise BadRow("topk_tok and topk_lp must each have a list for every token of gen_ids.")
        for own_ids, own_logs in zip(ids or (), logs or (), strict=True):
            if not (isinstance(own_ids, list) and isinstance(own_logs, list) and len(own_ids) == len(own_logs)):
                raise BadRow("topk_tok and topk_lp must have lists of the same lengths.")
            if not self._are_ids([token for token, log in zip(own_ids, own_logs, strict=True) if _to_probability(log)]):
                raise BadRow("each list of topk_tok needs the target's token ids, and one with a probability above 0.")
        tokens = [prompt[0] | START, *prompt[1:], *(token | LABEL | REPLY for token in reply)]
        if len(tokens) > self.options.max_length:
            if len(prompt) >= self.options.max_length:
                counts["cut_away"] += 1
                return []
            if self.options.overlong == "drop":
                counts["overlong"] += 1
                return []
            counts["truncated"] += 1
        return [tokens[: self.options.max_length]]

    def _are_ids(self, values: Any) -> bool:
        return isinstance(values, list) and bool(values) and all(type(v) is int and 0 <= v < self.size for v in values)


def _to_probability(log: Any) -> float:
    """A padding slot is null, or so low that it gives 0."""
    if log is not None and (not isinstance(log, int | float) or not log < 1e-3):
        raise BadRow("topk_lp must hold log-probabilities: numbers up to 0.")
    return 0.0 if log is None else math.exp(log)


class SparseRows(StateProvider):
    """Holds every row's top-k distributions in memory, at 8 bytes for each token id with its probability."""

    kind = "sparse"

    def __init__(
        self, files: Iterable[Source], row_format: SparseFormat, options: DataOptions, password: str | None
    ) -> None:
        self.policies: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self.widths: set[int] = set()
        for file in files:
            encoder = row_format.make_encoder(options, [file])
            for row in read_rows(file, options, password):
                for (sample,) in (unpack(tokens, False) for tokens in encoder.encode_row(row, Tally())):
                    self._add(sample, row.fields["topk_tok"], row.fields["topk_lp"])

    def _add(self, sample: Sample, ids: list[list[int]], logs: list[list[Any]]) -> None:
        self.widths |= set(map(len, ids))
        shape = (sample.num_labels, max(map(len, ids)))
        tokens, probabilities = np.zeros(shape, dtype=np.int32), np.zeros(shape, dtype=np.float32)
        for place in range(sample.num_labels):
            for slot, probability in enumerate(map(_to_probability, logs[place])):
                tokens[place, slot], probabilities[place, slot] = ids[place][slot] if probability else 0, probability
        self.policies[hash_sample(sample)] = tokens, probabilities

    def fetch(self, samples: Sequence[Sample]) -> list[States]:
        return [self._lay_out(sample) for sample in samples]

    def _lay_out(self, sample: Sample) -> States:
        """The distribution that produced a token goes to the token before it."""
        ids, probabilities = self.policies[hash_sample(sample)]
        padding = (len(sample) - sample.num_labels - 1, 1), (0, max(self.widths) - ids.shape[1])
        tables = {"top_ids": ids, "top_probabilities": probabilities}
        return {name: torch.from_numpy(np.pad(table, padding)) for name, table in tables.items()}
