"""Decoding's attention against each sequence's own, and the keys that it gathers and multiplies."""

from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from shardtune.model.kernels.prefix_groups import GroupedDecoding
from shardtune.model.kernels.scores import Scores

PLAIN = Scores(0.3, 0.0, None, None)


def lay_out(prompt_lengths, num_replies, reply_length, system_length=0):
    """Return each reply's slots, in a shuffled order."""
    slots, seen = iter(range(10**6)), []

    def take(count):
        return [next(slots) for _ in range(count)]

    system = take(system_length)
    for length in prompt_lengths:
        prompt = system + take(length)
        seen += [np.array(prompt + take(reply_length)) for _ in range(num_replies)]
    return [seen[number] for number in np.random.RandomState(0).permutation(len(seen))]


def list_masks(seen):
    """Return the mask of each call of SDPA."""
    query, keys = torch.zeros(1, 1, len(seen), 2), torch.zeros(max(map(max, seen)) + 1, 1, 2)
    with mock.patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as sdpa:
        GroupedDecoding(seen, query, 1).attend(query, keys, keys, PLAIN)
    return [call.args[3] for call in sdpa.call_args_list]


@pytest.mark.parametrize("scores", [PLAIN, Scores(0.3, 0.0, 2.0, torch.arange(6.0))], ids=["sdpa", "capped"])
@pytest.mark.parametrize("seed", range(6))
def test_each_sequence_attends_as_it_would_alone(scores, seed):
    random = np.random.RandomState(seed)
    seen = lay_out(random.choice([1, 20, 300, 900], 5), random.randint(1, 6), random.choice([1, 60]), 50 * (seed % 3))
    window = [2000, 70][seed % 2]
    seen = [own[-window:] for own in seen if own is seen[0] or random.rand() < 0.8]
    torch.manual_seed(seed)
    query, is_used = torch.randn(1, 6, len(seen), 8), np.bincount(np.concatenate(seen)) > 0
    keys, values = torch.randn(len(is_used), 2, 8), torch.randn(len(is_used), 2, 4)
    keys[~is_used] = values[~is_used] = torch.nan  # as a slot may be that nothing has written
    found = GroupedDecoding(seen, query, 2).attend(query, keys, values, scores)
    for own, slots, output in zip(query[0].unbind(1), seen, found[0], strict=True):
        products = torch.einsum("hd,khd->hk", own, keys[slots].repeat_interleave(3, 1))
        weights = scores.weigh(products[None, :, None], torch.zeros(1))[0, :, 0]
        torch.testing.assert_close(output, torch.einsum("hk,khd->hd", weights, values[slots].repeat_interleave(3, 1)))


@pytest.mark.parametrize(
    ("seen", "most_calls"),
    [
        pytest.param(lay_out([900] * 16, 8, 30), 1, id="groups of replies"),
        pytest.param(lay_out([100] * 64, 1, 20), 1, id="unrelated"),
        pytest.param(lay_out([60] * 16, 1, 20, system_length=4000), 1, id="one system prompt"),
        pytest.param(lay_out([9000] + [14] * 63, 1, 2), 2, id="one long prompt"),
        pytest.param([*lay_out([400], 32, 2), *(own + 464 for own in lay_out([1560] * 8, 1, 2))], 2, id="tall, long"),
    ],
)
def test_a_key_is_gathered_once_and_meets_few_queries_that_do_not_see_it(seen, most_calls):
    num_distinct, num_seen = len(np.unique(np.concatenate(seen))), sum(map(len, seen))
    masks = list_masks(seen)
    assert len(masks) <= most_calls
    assert sum(len(mask) * mask.size(-1) for mask in masks) < 1.1 * num_distinct
    assert sum(mask.numel() for mask in masks) < 1.4 * num_seen


def test_one_long_prompt_does_not_pad_the_others():
    masks = list_masks([*(np.array([slot]) for slot in range(63)), np.arange(63, 9063)])
    assert sum(len(mask) * mask.size(-1) for mask in masks) < 9200
