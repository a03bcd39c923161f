"""Lay the samples of a micro-batch out as tensors: a flat prefix tree, a packed row, or padded rows."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
import numpy.typing as npt
import torch
import torch.nn.functional as F

from shardtune.data.pictures import Picture
from shardtune.data.sample import Sample

Batching = Literal["tree", "packed", "padded"]
Integers = npt.NDArray[np.int64]


@dataclasses.dataclass(frozen=True, eq=False)
class Tree:
    """Tokens in depth-first order, so token j is token i or an ancestor of it exactly when j <= i < ends[j].

    Packed and padded samples are trees too, in which nothing branches.
    """

    depths: Integers
    ends: Integers
    starts: Integers  # where each sample's unshared tokens begin, then the total
    last_slots: Integers | None = None  # with pictures: where each token's unbroken run of slots ends, or its own place

    @property
    def shares_tokens(self) -> bool:
        return bool(self.depths[self.starts[:-1]].any())


@dataclasses.dataclass(frozen=True, eq=False)
class Batch:
    """One rank's micro-batch. Its labels are those of its first sample, in order, then those of the next, and so on.

    Samples that share a prefix share the predictions within it, so there may be fewer predictions than labels.
    """

    input_ids: torch.Tensor  # [rows, tokens]; one row unless padded
    position_ids: torch.Tensor  # [rows, tokens]
    is_real: torch.Tensor  # [rows, tokens]; False on padding
    prediction_positions: torch.Tensor  # [predictions], into the flattened tokens; a branch point has one per target
    targets: torch.Tensor  # [predictions]
    label_predictions: torch.Tensor  # [labels], into the two above
    label_samples: torch.Tensor  # [labels], into `samples`
    label_rows: torch.Tensor  # [labels]: the row of the user's data
    weights: torch.Tensor  # [labels]: 1, unless the data gives another
    last_positions: Integers  # of each sample's last token
    samples: Sequence[Sample]  # none in a filler
    tree: Tree
    share_of_step: float = 0.0  # of the step's tokens, over all ranks
    first_token: int = 0  # where in the whole row this rank's stretch begins, under --cp_size
    pictures: Sequence[Picture] = ()  # in the order of their slots; one that several branches hold comes in each
    fetched: dict[str, Any] = dataclasses.field(default_factory=dict)  # by digest, what was read ahead for them

    @property
    def num_tokens(self) -> int:
        return self.input_ids.numel()

    @property
    def labels(self) -> torch.Tensor:
        """Each label's token id."""
        return self.targets[self.label_predictions]

    @property
    def token_samples(self) -> torch.Tensor:
        """[rows, tokens]: each token's index into `samples`, or -1 on padding and in a filler. It is built on each use.

        A token's place in its sample is its `position_ids`. One that several samples share in a tree goes to the
        sample that ends first in the row. Under --cp_size these are this rank's tokens, and `samples` stays whole.
        """
        places = self.first_token + np.arange(self.num_tokens)
        order = np.argsort(self.last_positions[: len(self.samples)], kind="stable")
        last_positions = np.append(self.last_positions[order], len(self.tree.ends))  # padding may follow them all
        following = np.searchsorted(last_positions, places)  # the next sample to end
        is_inside = last_positions[following] < self.tree.ends[places]
        indices = np.where(is_inside, np.append(order, -1)[following], -1)
        return send(indices, self.input_ids.device).view_as(self.input_ids)

    def to(self, device: torch.device) -> Self:
        tensors = {name: send(value, device) for name, value in vars(self).items() if torch.is_tensor(value)}
        return dataclasses.replace(self, **tensors)  # type: ignore[arg-type]


def send(values: torch.Tensor | np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy to the device without making the host wait for it."""
    tensor = torch.as_tensor(values)
    if device.type == "cpu" or tensor.device.type != "cpu":
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)


def sort_by_prefix(samples: Sequence[Sample]) -> tuple[list[int], Integers]:
    """Return a depth-first order, and how many tokens each sample in it shares with the one before."""
    numbers = dict[str, int]()
    keys = [tell_pictures_apart(sample.input_ids, sample.pictures, numbers) for sample in samples]
    order = sorted(range(len(samples)), key=lambda index: keys[index].tobytes())
    shared = np.zeros(len(samples), dtype=np.int64)
    for place in range(1, len(order)):
        shared[place] = count_shared(keys[order[place - 1]], keys[order[place]])
    return order, shared


def count_shared(first: np.ndarray, second: np.ndarray) -> int:
    """Return the length of the prefix that both have."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def tell_pictures_apart(token_ids: np.ndarray, pictures: Sequence[Picture], numbers: dict[str, int]) -> np.ndarray:
    """Return the ids, with a picture's own number for its first token. Only equal pictures then merge."""
    keys = token_ids.copy() if pictures else token_ids
    for picture in pictures:
        keys[picture.start] = -1 - numbers.setdefault(picture.digest, len(numbers))
    return keys


def count_packed_tokens(samples: Sequence[Sample], batching: Batching) -> int:
    """Return the `num_tokens` of the batch that `pack` would make, without making it."""
    if batching == "padded":
        return len(samples) * max(map(len, samples))
    return sum(map(len, samples)) - (int(sort_by_prefix(samples)[1].sum()) if batching == "tree" else 0)


def pack(samples: Sequence[Sample], batching: Batching, pad_token_id: int = 0) -> Batch:
    """Return the samples as one micro-batch, on the CPU."""
    if batching == "tree":
        order, shared = sort_by_prefix(samples)
    else:
        order, shared = list(range(len(samples))), np.zeros(len(samples), dtype=np.int64)
    lengths = np.array([len(samples[index]) for index in order])
    widths = np.full_like(lengths, lengths.max()) if batching == "padded" else lengths
    starts = np.concatenate([[0], np.cumsum(widths - shared)])
    input_ids = np.full(starts[-1], pad_token_id, dtype=np.int64)
    is_real = np.zeros(starts[-1], dtype=np.bool_)
    depths, ends = np.empty_like(input_ids), np.empty_like(input_ids)
    labels, last_positions = {}, np.empty_like(lengths)
    path = np.empty(0, dtype=np.int64)  # the place of each token of the current sample
    pictures: list[Picture] = []
    for index, num_shared, start, end in zip(order, shared, starts[:-1], starts[1:], strict=True):
        sample = samples[index]
        path = np.concatenate([path[:num_shared], np.arange(start, end)])
        input_ids[path[: len(sample)]] = sample.input_ids
        is_real[path[: len(sample)]] = True
        depths[path] = np.arange(len(path))
        ends[path], last_positions[index] = end, path[len(sample) - 1]
        if sample.pictures:
            pictures += [picture for picture in sample.pictures if picture.start >= num_shared]
        trained = np.flatnonzero(sample.trained)
        labels[index] = path[trained - 1] << 32 | sample.input_ids[trained]  # (position, target) as one sortable key
    in_order = [labels[index] for index in range(len(samples))]
    keys, label_predictions = np.unique(np.concatenate(in_order), return_inverse=True)
    label_samples = np.repeat(np.arange(len(samples)), [len(own) for own in in_order])
    num_rows = len(samples) if batching == "padded" else 1
    return Batch(
        input_ids=torch.from_numpy(input_ids).view(num_rows, -1),
        position_ids=torch.from_numpy(depths).view(num_rows, -1),
        is_real=torch.from_numpy(is_real).view(num_rows, -1),
        prediction_positions=torch.from_numpy(keys >> 32),
        targets=torch.from_numpy(keys & 0xFFFFFFFF),
        label_predictions=torch.from_numpy(label_predictions),
        label_samples=torch.from_numpy(label_samples),
        label_rows=torch.tensor([sample.row for sample in samples])[label_samples],
        weights=torch.from_numpy(np.concatenate([sample.token_weights[sample.trained] for sample in samples])),
        last_positions=last_positions,
        samples=samples,
        tree=Tree(depths, ends, np.unique(starts), find_last_slots(input_ids, depths, pictures)),
        pictures=pictures,
    )


def find_last_slots(input_ids: Integers, depths: Integers, pictures: Sequence[Picture]) -> Integers | None:
    if not pictures:
        return None
    is_slot = input_ids == pictures[0].slot_id
    lasts = np.flatnonzero(~np.append(is_slot[:-1] & is_slot[1:] & (np.diff(depths) == 1), False))
    return lasts[np.searchsorted(lasts, np.arange(len(input_ids)))]


def pack_filler() -> Batch:
    """Return a batch without labels, for a rank that has run out of samples: FSDP needs every rank in every pass."""
    return dataclasses.replace(pack([Sample(np.ones(2, dtype=np.int32), np.zeros(2, np.bool_))], "packed"), samples=())


def split_tokens(batch: Batch, part: int, num_parts: int) -> Batch:
    """Return one of several equal stretches of a packed row, with its labels. The tree stays whole, for attention."""
    if num_parts == 1:
        return batch
    tree, size = batch.tree, -(-batch.num_tokens // num_parts)
    num_padding = size * num_parts - batch.num_tokens
    tree = Tree(
        np.concatenate([tree.depths, np.arange(num_padding)]),
        np.concatenate([tree.ends, np.full(num_padding, size * num_parts)]),
        np.union1d(tree.starts, [size * num_parts]),
    )
    tokens, mine = slice(part * size, (part + 1) * size), batch.prediction_positions // size == part
    is_real, my_labels = F.pad(batch.is_real, (0, num_padding))[:, tokens], mine[batch.label_predictions]
    return dataclasses.replace(
        batch,
        input_ids=F.pad(batch.input_ids, (0, num_padding))[:, tokens],
        position_ids=torch.from_numpy(tree.depths)[None, tokens],
        is_real=is_real if is_real.any() else ~is_real,  # a mean over no tokens would not be finite
        prediction_positions=batch.prediction_positions[mine] - part * size,
        targets=batch.targets[mine],
        label_predictions=(mine.cumsum(0) - 1)[batch.label_predictions[my_labels]],
        label_samples=batch.label_samples[my_labels],
        label_rows=batch.label_rows[my_labels],
        weights=batch.weights[my_labels],
        tree=tree,
        share_of_step=batch.share_of_step * int(is_real.sum()) / batch.num_tokens,
        first_token=part * size,
    )
