"""The sampler against one token at a time without a cache, and the tokens that it reads."""

import collections
import copy

import numpy as np
import pytest
import torch
from support import tiny

from benchmarks.tiny_configs import build_tiny
from shardtune.data.tokenizer import make_chat_format
from shardtune.inference.sampler import Prompt, Sampler
from shardtune.model.fast_path import prove_for_inference
from shardtune.model.token_losses import TokenLosses
from shardtune.options.data import DataOptions
from shardtune.world import World

STOP = 258


def build(family):
    model = tiny.build_model(family) if family in tiny.FAMILIES else build_tiny(family)
    model.generation_config.eos_token_id = STOP
    return model.eval().requires_grad_(False)


def open_sampler(model, max_new_tokens, **settings):
    losses = TokenLosses(copy.deepcopy(model), None, model.dtype, World())
    prove_for_inference(losses, 512)
    return Sampler(losses, make_chat_format(tiny.make_tokenizer(), DataOptions()), max_new_tokens, **settings)


def draw_tree():
    """Prompts that part at several depths, repeat, and begin with one another."""
    random = np.random.RandomState(0)
    system, chat, *tails = (random.randint(20, 250, size).tolist() for size in (40, 35, 1, 3, 9, 30, 5))
    return [
        system + tails[0],
        tails[3],
        system + chat,
        system + chat + tails[2],
        system + chat,
        system + tails[1],
        tails[0],
    ]


def decode_plainly(model, prompt, count):
    ids = list(prompt)
    while len(ids) < len(prompt) + count and ids[-1] != STOP:
        ids.append(int(model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
    return ids[len(prompt) :]


@pytest.mark.parametrize(
    "family", ["llama", "gemma2", "sinks", "chunked", "gpt2", "hybrid", "lfm2", "bamba", "mamba2", "deepseek_v3"]
)
def test_greedy_replies_from_the_cache_are_the_plain_ones(family, capsys):
    model, prompts = build(family), draw_tree()
    sampler, expected = open_sampler(model, 5, temperature=0), [decode_plainly(model, ids, 5) for ids in prompts]
    for sampler.batch_size in (64, 3):
        assert [reply.token_ids for (reply,) in sampler.sample(prompts)] == expected
    assert "own generate" not in capsys.readouterr().err
