"""What the sampler is asked: a prompt, and the checks that keep a bad one from reaching the model."""

import hashlib
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from shardtune.data.pictures import Picture, place_pictures
from shardtune.errors import UserError
from shardtune.files.faults import BadRow
from shardtune.model.parts import count_positions, count_vocabulary
from shardtune.model.token_losses import TokenLosses
from shardtune.model.tower import NEEDS_TOWER


class Prompt(NamedTuple):
    token_ids: Any  # a flat list, array or tensor
    pictures: Sequence[Picture] = ()
    key: tuple[int, ...] = ()  # fixes its random numbers, with the seed: its row, say. By default, its place.


class PromptReader:
    """Knows what a model can read. On a GPU, a token that it lacks would end the process without a cause."""

    def __init__(self, model: TokenLosses) -> None:
        self.num_positions = count_positions(model.model) or sys.maxsize
        self._num_tokens, self._slot_ids = count_vocabulary(model.model), model.slot_ids
        self._has_tower = model.tower is not None

    def read(self, prompt: Prompt | Any, place: int) -> Prompt:
        """Return the prompt with its ids as an array, its pictures placed, and a key."""
        token_ids, pictures, key = prompt if isinstance(prompt, Prompt) else Prompt(prompt)
        try:
            ids = self._read_ids(token_ids)
            return Prompt(ids, self._place_pictures(ids, pictures), _read_key(key) or (place,))
        except BadRow as fault:
            raise UserError(f"Prompt {place} cannot be answered: {fault}") from None

    def _read_ids(self, token_ids: Any) -> np.ndarray:
        ids = np.asarray(token_ids.cpu() if torch.is_tensor(token_ids) else token_ids)
        if ids.ndim != 1 or ids.dtype.kind not in "iu" or not len(ids) or ids.min() < 0:
            raise BadRow("it is not one flat list of token ids. Give it one at least, without padding.")
        if len(ids) >= self.num_positions:
            raise BadRow(f"it fills the model's {self.num_positions:,} positions. Shorten it.")
        if not set(ids[ids >= self._num_tokens].tolist()) <= set(self._slot_ids):  # a slot may have no embedding
            raise BadRow(f"it has an id beyond the model's {self._num_tokens:,} tokens. Use the model's own tokenizer.")
        return ids.astype(np.int32)

    def _place_pictures(self, ids: np.ndarray, pictures: Sequence[Picture]) -> tuple[Picture, ...]:
        if pictures and not self._has_tower:
            raise UserError(NEEDS_TOWER)
        placed = place_pictures(ids.tolist(), pictures) if pictures else ()
        if len(placed) < len(pictures) or any(picture.stop > len(ids) for picture in placed):
            raise BadRow("it lacks some of its pictures' tokens. Encode it with the model's processor, and cut none.")
        if np.isin(ids, self._slot_ids).sum() > sum(picture.num_slots for picture in placed):
            raise BadRow("it has tokens that stand for an image, and no picture for them. Give Prompt(ids, pictures).")
        return placed


def _read_key(key: Any) -> tuple[int, ...]:
    parts = np.atleast_1d(key)
    if parts.size and (parts.ndim > 1 or parts.dtype.kind not in "iu" or parts.min() < 0):
        raise BadRow("its key is not a tuple of whole numbers from 0 on. Give it (row,), for example.")
    return tuple(parts.tolist())


def hash_prompts(prompts: Sequence[Prompt]) -> bytes:
    """Return what tells these prompts, from `PromptReader.read`, from any others."""
    digest = hashlib.sha256()
    for ids, pictures, key in prompts:
        digest.update(f"{len(ids)} {key} {[picture.digest for picture in pictures]}".encode() + ids.tobytes())
    return digest.digest()
