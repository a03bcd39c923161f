"""Attention in decoding, where each sequence has one query. Sequences that share a prefix gather its keys once.

They form a group, whose queries meet all of its keys under a mask. A larger group gathers less but multiplies more, so
its size follows from the two costs. Groups of like cost are padded into one batch, which is one call of SDPA.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shardtune.data.batching.packing import Integers, send
from shardtune.model.kernels.scores import Scores, make_mask, run_eager

_KEY_ALIGNMENT = 16  # a GPU's kernel would copy a mask of any other width in each layer


class _Costs(NamedTuple):
    """In products of one query with one key. A GPU's follow from an H100's rates, and were not measured."""

    key: int  # of gathering one
    call: int


_CPU_COSTS, _GPU_COSTS = _Costs(key=12, call=15_000), _Costs(key=40, call=1_000_000)


@dataclasses.dataclass
class _Group:
    slots: list[Integers] = dataclasses.field(default_factory=list)  # of the keys that each sequence adds
    seen: dict[int, Integers] = dataclasses.field(default_factory=dict)  # by sequence, its places among those keys
    num_keys: int = 0

    def estimate(self, costs: _Costs) -> int:
        return self.num_keys * (costs.key + len(self.seen))

    def gains_by(self, num_seen: int, num_new: int, costs: _Costs) -> bool:
        """Return whether one more sequence costs less here than alone, and less than this group's others do."""
        added = self.num_keys + num_new * (costs.key + len(self.seen) + 1)
        return added <= min(num_seen * (costs.key + 1), self.estimate(costs) / len(self.seen))


class _Call(NamedTuple):
    """Each group has as many seats as the largest has sequences, and as many keys as the longest."""

    queries: Tensor  # [groups * heads that share a key * seats * key heads], among all sequences' heads
    keys: Tensor  # [groups * keys], among the slots
    mask: Tensor  # [groups, 1, heads that share a key * seats, keys], additive


class GroupedDecoding:
    """One pass's calls, for the layers of one shape whose queries see these slots of the cache.

    A GPU waits for the host in decoding, so all that can be is worked out here, once for those layers.
    """

    def __init__(self, seen: Sequence[Integers], query: Tensor, num_key_heads: int) -> None:
        device, num_heads = query.device, query.size(1)
        costs = _CPU_COSTS if device.type == "cpu" else _GPU_COSTS
        self._calls, all_heads = list[_Call](), []
        for groups in _batch_groups(_form_groups(seen, costs), costs):
            sequences, slots, is_visible = _pad_groups(groups, 1 if device.type == "cpu" else _KEY_ALIGNMENT)
            heads = sequences[:, None] * num_heads + np.arange(num_heads)[:, None]  # [groups, heads, seats]
            all_heads.append(heads.reshape(len(groups), num_key_heads, -1).swapaxes(1, 2).ravel())
            mask = make_mask(send(is_visible, device), query.dtype).repeat(1, 1, num_heads // num_key_heads, 1)
            self._calls.append(_Call(send(all_heads[-1], device), send(slots.ravel(), device), mask))
        self._order = send(np.unique(np.concatenate(all_heads), return_index=True)[1], device)

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, scores: Scores) -> Tensor:
        """Take [1, heads, sequences, size] and two of [slots, key heads, size]. Return [1, sequences, heads, size]."""
        (_, num_heads, num_sequences, size), num_key_heads = query.shape, keys.size(1)
        by_head, outputs = query.transpose(1, 2).reshape(-1, size), []
        for call in self._calls:
            num_groups, _, num_queries, _ = call.mask.shape  # the heads that share a key stand where more queries would
            queries, own_keys, own_values = (
                states.index_select(0, places).view(num_groups, -1, num_key_heads, states.size(-1)).transpose(1, 2)
                for states, places in ((by_head, call.queries), (keys, call.keys), (values, call.keys))
            )
            if scores.is_reshaped:  # a sink is one head's
                queries = queries.reshape(num_groups, num_heads, -1, size)
                output = run_eager(queries, own_keys, own_values, call.mask[:, :, : queries.size(2)], scores)
                output = output.view(num_groups, num_key_heads, num_queries, -1)
            else:
                output = F.scaled_dot_product_attention(queries, own_keys, own_values, call.mask, scale=scores.scale)
            outputs.append(output.transpose(1, 2).flatten(0, 2))
        joined = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        return joined.index_select(0, self._order).view(1, num_sequences, num_heads, -1)


def _form_groups(seen: Sequence[Integers], costs: _Costs) -> list[_Group]:
    groups, first = list[_Group](), 0  # where the last group's keys begin, among those of all groups
    places = np.full(max(own.max() for own in seen) + 1, -1)  # of each slot, among those
    for sequence in sorted(range(len(seen)), key=lambda number: seen[number].tobytes()):
        new = (slots := seen[sequence])[places[slots] < first]
        if not (groups and groups[-1].gains_by(len(slots), len(new), costs)):
            first, new = first + (groups[-1].num_keys if groups else 0), slots
            groups.append(_Group())
        group = groups[-1]
        places[new] = first + group.num_keys + np.arange(len(new))
        group.slots.append(new)
        group.seen[sequence] = places[slots] - first
        group.num_keys += len(new)
    return groups


def _batch_groups(groups: list[_Group], costs: _Costs) -> list[list[_Group]]:
    """Begin another call wherever that spares more padding than it costs, if the groups to come are like this one."""
    batches, num_keys, num_seats = list[list[_Group]](), 0, 0  # the last batch is padded to those
    for number, group in enumerate(sorted(groups, key=lambda group: -group.estimate(costs))):
        earlier = num_keys * (costs.key + num_seats)
        num_keys, num_seats = max(num_keys, group.num_keys), max(num_seats, len(group.seen))
        padded = num_keys * (costs.key + num_seats)
        own_padding = (padded - group.estimate(costs)) * (len(groups) - number)
        if batches and own_padding + (padded - earlier) * len(batches[-1]) < costs.call:
            batches[-1].append(group)
        else:
            batches.append([group])
            num_keys, num_seats = group.num_keys, len(group.seen)
    return batches


def _pad_groups(groups: list[_Group], alignment: int) -> tuple[Integers, Integers, np.ndarray]:
    """Return each group's sequences, its slots, and which of these each sees. A spare seat repeats the last."""
    num_seats = max(len(group.seen) for group in groups)
    num_keys = -(-max(group.num_keys for group in groups) // alignment) * alignment
    sequences = np.empty((len(groups), num_seats), np.int64)
    slots = np.full((len(groups), num_keys), groups[0].slots[0][0])  # padding must hold finite values
    is_visible = np.zeros((len(groups), 1, num_seats, num_keys), np.bool_)
    for number, group in enumerate(groups):
        slots[number, : group.num_keys] = np.concatenate(group.slots)
        for seat, (sequence, places) in enumerate(group.seen.items()):
            sequences[number, seat:] = sequence
            is_visible[number, 0, seat][places] = True
        is_visible[number, 0, len(group.seen) :] = is_visible[number, 0, len(group.seen) - 1]
    return sequences, slots, is_visible
