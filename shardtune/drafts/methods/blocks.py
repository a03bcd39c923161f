"""What the DFlash methods share: blocks of mask tokens after an anchor, whose slots are guessed all at once."""

from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from shardtune.data.batching.packing import Integers
from shardtune.data.sample import Sample
from shardtune.drafts.attention import Spans
from shardtune.drafts.loss import Prediction, Teacher
from shardtune.drafts.method import Census, Method
from shardtune.drafts.rows import Rows, hash_sample
from shardtune.drafts.target import States
from shardtune.errors import UserError


class BlockMethod(Method):
    shift: ClassVar = 0  # slot k guesses the token k + shift after the anchor
    guesses_are_independent: ClassVar = True
    mask_id: Tensor

    def set_blocks(self, block_size: int, mask_id: int | None) -> None:
        self.block_size, self.rows_per_token, self.most_proposals = block_size, block_size, block_size - 1
        self.num_positions = block_size - 1 + self.shift
        self.register_buffer("mask_id", torch.tensor(mask_id or 0), persistent=False)
        gamma = self.settings.loss_decay_gamma
        gamma = (3 * block_size + 8) / 8 if gamma is None else gamma  # the published 7 for 16 and 4 for 8
        self._decay = np.exp(-np.arange(self.num_positions) / gamma) if gamma else np.ones(self.num_positions)

    def start_from(self, census: Census) -> str | None:
        """Serving never enlarges the embedding, so the mask must be one of its rows that no text will use."""
        tokenizer, size, given = self.target.tokenizer, len(self.target.head), self.settings.mask_token
        own = (getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "unk"))
        used = {*np.flatnonzero(census.count(size, labels_only=False)).tolist(), *census.template_ids, *own}
        if given is not None:
            chosen = int(given) if given.isdecimal() else tokenizer.get_vocab().get(given, size)
            if chosen >= size or chosen in used:
                reason = "no row of the target's embedding" if chosen >= size else "used by the data or the template"
                raise UserError(f"--mask_token {given} is {reason}. Choose another.")
        else:
            special = [index for index, token in tokenizer.added_tokens_decoder.items() if token.special]
            spare = [index for index in (*range(len(tokenizer), size), *sorted(special)[::-1]) if index not in used]
            if not spare:
                raise UserError("The target has no spare token for the mask. Name one that never occurs: --mask_token.")
            chosen = spare[0]
        self.mask_id.fill_(chosen)
        return f"The mask token is {chosen}, {tokenizer.convert_ids_to_tokens(chosen) or 'a spare row'}."

    def choose_anchors(self, sample: Sample, step: int) -> Integers:
        """Return where blocks start. That follows from the sample, the step and the seed, on whichever rank."""
        anchors = np.flatnonzero(sample.trained[:-1] & sample.trained[1:])
        random = np.random.RandomState([*divmod(hash_sample(sample), 2**32), step, self.settings.seed % 2**32])
        return np.sort(random.permutation(anchors)[: self.settings.num_anchors])

    def count(self, sample: Sample, step: int) -> tuple[int, float]:
        trained = np.pad(sample.trained, (0, self.num_positions))
        counted = trained[self.choose_anchors(sample, step)[:, None] + np.arange(1, self.num_positions + 1)]
        return int(counted.sum()), float((counted * self._decay).sum())

    def fill_blocks(self, anchor_ids: Tensor) -> Tensor:
        return torch.cat([anchor_ids[:, None], self.mask_id.expand(len(anchor_ids), self.block_size - 1)], 1).flatten()

    def run_blocks(self, token_ids: Tensor, positions: Tensor, spans: Spans, rows: Rows, states: States) -> Tensor:
        """Return the head's input for each slot."""
        raise NotImplementedError

    def predict(self, rows: Rows, teacher: Teacher) -> list[Prediction]:
        found = [
            offset + (np.arange(len(sample) - 1) if rows.is_check else self.choose_anchors(sample, rows.step))
            for offset, sample in rows.samples
        ]
        real = np.concatenate([np.zeros(0, dtype=np.int64), *found])
        anchors = real if len(real) else np.zeros(1, dtype=np.int64)  # one block that guesses nothing
        positions = rows.send((rows.depths[anchors, None] + np.arange(self.block_size)).flatten())
        spans = Spans(rows.starts[anchors], anchors, self.block_size, rows)
        hidden = self.run_blocks(self.fill_blocks(rows.read_tokens(anchors)), positions, spans, rows, teacher.states)
        blocks, depths = np.nonzero(rows.is_label(real[:, None], np.arange(1, self.num_positions + 1)))
        slots = rows.send(blocks * self.block_size + depths + 1 - self.shift)
        terms, origins = [(hidden[slots], self.target.head)], anchors[blocks]
        prediction = Prediction(terms, origins, origins + 1 + depths, depths, self._decay[depths])
        return [self.refine(prediction, anchors, slots, rows)]

    def refine(self, prediction: Prediction, anchors: Integers, slots: Tensor, rows: Rows) -> Prediction:
        return prediction
