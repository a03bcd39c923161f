"""Which rows are chosen must never change, or a released checkpoint would resume on other data.

The digests were computed by version 0.1.0.
"""

import hashlib
import tracemalloc

import numpy as np
import pytest
from data.data_kit import load, write_chats

from shardtune.data.mixing import hold_out, select_rows
from shardtune.data.tokenizer import hash_json


class Origins:
    """What choosing rows needs of a store."""

    def __init__(self, origins):
        self.origins = origins

    def __len__(self):
        return len(self.origins)


def digest_choice(weights, fraction, seed):
    """The entries have single rows, texts in three pieces, repeated rows as in a frozen split, and one row."""
    origins = [np.arange(40_000), np.arange(20_000) // 3, np.arange(900) % 400 * 2, np.arange(1)]
    train, held_out = select_rows(hold_out([Origins(own) for own in origins], fraction, seed, "rows"), weights, seed)
    return len(train), len(held_out), hashlib.sha256(train.tobytes() + held_out.tobytes()).hexdigest()[:16]


def digest_datasets(folder):
    paths = [write_chats(folder / f"{name}.jsonl", 20, name) for name in "ab"]
    train, eval_sets = load(*paths, dataset_weights=("0.5", "2.25"), eval_fraction=0.2, eval_split="rows", seed=7)
    rows = [[data.locate(row)[1] for row in range(len(data))] for data in (train, eval_sets["validation"])]
    selection = {
        name: train.fingerprint[name] for name in ("--train_dataset", "--dataset_weights", "--eval_fraction", "--seed")
    }
    return hash_json([rows, selection])[:16]


@pytest.mark.parametrize(
    ("weights", "fraction", "seed", "expected"),
    [
        ([1, 1, 1, 1], 0.05, 0, (57930, 2971, "6066cef9a166a540")),
        ([0.3, 2, 1.5, 0.01], 0, 1, (53351, 0, "ce34ba60cca3df54")),
        ([2.75, 0.999999, 1.0001, 3], 0.5, 1099511627776, (65459, 30396, "a37cfb1c4e5aef49")),
        ([1, 0.5, 1, 1], 1e-09, -3, (50900, 1, "9787b9bb580da437")),
        ([1, 1, 1, 0.5], 0.9999999, 5, (1, 60900, "b4a918abbef99555")),
    ],
)
def test_the_rows_are_those_that_the_release_chose(weights, fraction, seed, expected):
    assert digest_choice(weights, fraction, seed) == expected


def test_the_datasets_and_their_fingerprint_are_the_releases(tmp_path):
    assert digest_datasets(tmp_path) == "94df896fd38119db"


def test_choosing_holds_little_more_than_its_result():
    store = Origins(np.arange(1_000_000))
    tracemalloc.start()
    select_rows(hold_out([store], 0.01, 0, "rows"), [0.9], 0)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 13 * len(store)
