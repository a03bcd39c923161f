"""One training sequence.

A row is stored as its sequences end to end, as 32-bit token ids with flags in the top bits. An entry with only
REPLY is no token: it holds the weight of the labels that follow in its sequence, as the top bits of a float32.
Such entries after a row's last token hold its attachment instead, three bytes each.
In place of a picture's tokens stand words of its digest, so that any hash of a row's tokens tells pictures apart.
"""

import dataclasses
import itertools
import struct
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from shardtune.data.pictures import Picture, place_pictures

START = 1 << 31  # the first token of a sequence
LABEL = 1 << 30
REPLY = 1 << 29  # a label that belongs to an assistant's reply
REJECTED = START | REPLY  # the first token of a sequence on the worse side of a preference
TOKEN = REPLY - 1  # the bits of the id itself
PICTURE = 1 << 28  # among those bits: a word of a picture's digest, and no id
OPENING = 1 << 27  # the first such word
_WORD_DIGITS, _NUM_WORDS = 6, 5

FlaggedTokens = npt.NDArray[np.uint32]
FindPicture = Callable[[str], Picture]  # by the start of its digest


@dataclasses.dataclass(frozen=True, eq=False)
class Sample:
    """`trained[i]` says that `input_ids[i]` is a label, predicted from the tokens before it. It is False at 0."""

    input_ids: npt.NDArray[np.int32]
    trained: npt.NDArray[np.bool_]
    row: int = 0  # which row of the user's data it comes from, counted from 0
    weights: npt.NDArray[np.float32] | None = None  # of each token, if any label's is not 1
    is_rejected: bool = False
    source: int = -1  # which entry of --train_dataset it comes from, unless a script has made it
    pictures: tuple[Picture, ...] = ()  # in order; none of their tokens is a label
    attachment: bytes = dataclasses.field(default=b"", repr=False)  # what its row was stored with, besides tokens

    @classmethod
    def from_reply(cls, prompt_ids: Any, reply_ids: Any, weight: float = 1.0, row: int = 0) -> Self:
        """Return a sample whose labels are the reply's tokens. The ids are flat lists, arrays or tensors, unpadded.

        `weight` may be any finite number, such as an advantage. The labels count in `step.num_labels` even if it is 0.
        Faults are left to `deal_samples`, which can raise them on every rank.
        """
        prompt, reply = (ids.tolist() if hasattr(ids, "tolist") else ids for ids in (prompt_ids, reply_ids))
        input_ids = np.array([*prompt, *reply], dtype=np.int32)
        weights = None if weight == 1 else np.full(len(input_ids), float(weight), dtype=np.float32)
        return cls(input_ids, np.arange(len(input_ids)) >= len(prompt), row, weights)

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def num_labels(self) -> int:
        return int(np.count_nonzero(self.trained))

    @property
    def token_weights(self) -> npt.NDArray[np.float32]:
        """Each token's weight in the loss, which is 0 if it is no label."""
        return self.trained * (np.float32(1) if self.weights is None else self.weights)


def flag_label(weight: float) -> int:
    """Return the flags of a reply's token. Until `write_weights`, a weight other than 1 rides above its 32 bits."""
    if weight in (0, 1):
        return LABEL | REPLY if weight else 0
    return LABEL | REPLY | int.from_bytes(struct.pack("<d", weight), "little") << 32


def write_weights(row: list[int], row_weight: float) -> list[int]:
    """Return a row as it is stored, with an entry wherever the weight of its labels changes."""
    stored, current = [], 1.0
    for token in row:
        current = 1.0 if token & START else current
        if token & LABEL:
            own = struct.unpack("<d", (token >> 32).to_bytes(8, "little"))[0] or 1.0
            if own * row_weight != current:
                current = own * row_weight
                stored.append(REPLY | (int(np.float32(current).view(np.uint32)) + 2) >> 2)
        stored.append(token & 0xFFFFFFFF)
    return stored


def write_attachment(content: bytes) -> list[int]:
    """Return the entries that store these bytes after a row's last token. Up to two zeros are added."""
    return [REPLY | int.from_bytes(content[at : at + 3], "little") for at in range(0, len(content), 3)]


def find_weights(tokens: FlaggedTokens) -> npt.NDArray[np.bool_]:
    return tokens & (START | LABEL | REPLY) == REPLY


def write_pictures(tokens: list[int], pictures: Sequence[Picture]) -> list[int]:
    """Return a sequence of a chat that has these pictures as it is stored."""
    stored = list(tokens)
    for picture in place_pictures([token & TOKEN for token in tokens], pictures):
        words = [int(picture.digest[n * _WORD_DIGITS :][:_WORD_DIGITS], 16) for n in range(_NUM_WORDS)]
        words[0] |= OPENING
        words += [0] * len(picture.token_ids)
        stored[picture.start : picture.stop] = [PICTURE | word for word in words[: len(picture.token_ids)]]
    return stored


def restore_pictures(sample: Sample, find_picture: FindPicture) -> Sample:
    """Return an unpacked sample with its pictures, and their real tokens."""
    input_ids, pictures = sample.input_ids.copy(), []
    for start in np.flatnonzero(input_ids >= PICTURE | OPENING).tolist():
        first, *others = input_ids[start : start + _NUM_WORDS].tolist()
        words = [first, *itertools.takewhile(lambda word: PICTURE <= word < PICTURE | OPENING, others)]
        found = find_picture("".join(f"{word & (OPENING - 1):0{_WORD_DIGITS}x}" for word in words))
        pictures.append(picture := dataclasses.replace(found, start=start))
        input_ids[start : picture.stop] = picture.token_ids
    return dataclasses.replace(sample, input_ids=input_ids, pictures=tuple(pictures))


def unpack(flagged: FlaggedTokens | Sequence[int], thin: bool, row: int = 0, source: int = -1) -> list[Sample]:
    """Return the sequences of the data's row number `row`, with `--mask_mode 1` applied if `thin`."""
    tokens, weights, attachment = np.asarray(flagged, dtype=np.uint32), None, b""
    if (is_weight := find_weights(tokens))[-1]:
        end = np.flatnonzero(~is_weight)[-1] + 1
        attachment = tokens[end:].astype("<u4").view(np.uint8).reshape(-1, 4)[:, :3].tobytes()
        tokens, is_weight = tokens[:end], is_weight[:end]
    if is_weight.any():
        values = np.where(is_weight, ((tokens & TOKEN) << 2).view(np.float32), np.float32(1))
        latest = np.maximum.accumulate(np.arange(len(tokens)) * (is_weight | (tokens >= START)))
        tokens, weights = tokens[~is_weight], values[latest][~is_weight]
    input_ids, trained = (tokens & TOKEN).astype(np.int32), (tokens & LABEL).astype(np.bool_)
    if thin:
        edges = np.flatnonzero(np.diff((tokens & REPLY).astype(np.bool_), prepend=False, append=False))
        for start, end in edges.reshape(-1, 2).tolist():
            if end - start >= 20:
                for block in range(start + 6, end - 5, 5):
                    trained[block : block + 4] = False
    starts = [*np.flatnonzero(tokens & START).tolist(), len(tokens)]
    parts = itertools.starmap(slice, itertools.pairwise(starts))
    return [
        Sample(
            input_ids[own], trained[own], row, weights if weights is None else weights[own], bool(flag), source,
            attachment=attachment,
        )
        for own, flag in zip(parts, tokens[starts[:-1]] & REPLY, strict=True)
    ]  # fmt: skip
