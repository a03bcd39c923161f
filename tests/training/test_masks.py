"""Blockwise attention on long samples: what its masks and keys cost, and that they are right."""

import numpy as np
import pytest
import torch
from support import plain

from shardtune.data.batching.packing import pack
from shardtune.data.sample import Sample
from shardtune.model.kernels.attention import attend
from shardtune.model.kernels.masks import Reach, TreeAttention
from shardtune.world import World


def make_samples(length, num_shared):
    """Two samples. With `num_shared` 0, the second is short."""
    first = np.arange(1, length + 1, dtype=np.int32)
    second = np.concatenate([first[:num_shared], -first[num_shared : length if num_shared else 9]]) % 2**20
    return [Sample(ids, np.arange(len(ids)) > 0) for ids in (first, second)]


@pytest.mark.parametrize("shared", [0, 0.02, 0.5])
@pytest.mark.parametrize("reach", [Reach(), Reach(window=128), Reach(window=4096), Reach(chunk=2048)])
def test_masks_and_keys_grow_with_the_length_and_not_its_square(reach, shared):
    for length in (8192, 32768):
        batch = pack(make_samples(length, int(shared * length)), "tree")
        blocks = TreeAttention(batch.tree, "sdpa", World()).blocks(reach, torch.bfloat16)
        storages = [mask.untyped_storage() for mask in blocks.masks if mask is not None]
        assert sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()) <= 8 * batch.num_tokens
        assert sum(blocks.key_sizes) <= 3 * batch.num_tokens


@pytest.mark.parametrize("kernel", ["sdpa", "eager"])
@pytest.mark.parametrize("reach", [Reach(), Reach(window=7), Reach(window=130), Reach(chunk=40), Reach(chunk=150)])
def test_a_long_branch_has_the_gradients_of_its_sample_alone(reach, kernel):
    length, num_shared = 700, 210
    batch = pack(make_samples(length, num_shared), "tree")
    torch.manual_seed(0)
    query, key, value = inputs = [torch.randn(1, 2, batch.num_tokens, 8, requires_grad=True) for _ in range(3)]
    found, _ = attend(None, *inputs, reach, tree_attention=TreeAttention(batch.tree, kernel, World()))
    depths, path = np.arange(length), [*range(num_shared), *range(length, batch.num_tokens)]
    mask = torch.from_numpy((depths <= depths[:, None]) & (depths >= reach.lowest_depths(depths)[:, None]))
    alone = torch.nn.functional.scaled_dot_product_attention(*(states[:, :, path] for states in inputs), mask)

    def differentiate(output):
        return dict(zip("qkv", torch.autograd.grad(output.square().sum(), (query, key, value)), strict=True))

    plain.assert_close(differentiate(found[:, path]), differentiate(alone))
