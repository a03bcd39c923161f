"""The packer and the dealer, on samples drawn from a small alphabet so that many begin alike."""

import collections
import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardtune.data.batching.dealing import Packing, assign, deal
from shardtune.data.batching.packing import pack, split_tokens
from shardtune.data.sample import Sample
from shardtune.world import World

seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)
batchings = st.sampled_from(["tree", "packed", "padded"])


def make_sample(ids, trained=None):
    trained = np.array([False, *(trained or [True] * len(ids))[1:-1], True])
    return Sample(np.array(ids, dtype=np.int32), trained, row=int(sum(ids)))


tokens = st.lists(st.tuples(st.sampled_from([1, 2, 256, 70_000]), st.booleans()), min_size=2, max_size=9)
sample_lists = st.lists(tokens.map(lambda pairs: make_sample(*zip(*pairs, strict=True))), min_size=1, max_size=14)


def list_labels(samples):
    """Each label with its whole context."""
    return [tuple(sample.input_ids[: place + 1]) for sample in samples for place in np.flatnonzero(sample.trained)]


def read_labels(batch):
    ids, ends, labels = batch.input_ids.flatten().tolist(), batch.tree.ends, []
    for position, target in zip(batch.prediction_positions.tolist(), batch.targets.tolist(), strict=True):
        seen = [place for place in range(position + 1) if position < ends[place]]
        assert batch.position_ids.flatten()[seen].tolist() == list(range(len(seen)))
        labels.append((*(ids[place] for place in seen), target))
    return labels


@seeded
@given(sample_lists, batchings)
def test_each_label_sees_exactly_its_own_context(samples, batching):
    batch = pack(samples, batching)
    labels = read_labels(batch)
    assert [labels[index] for index in batch.label_predictions] == list_labels(samples)
    assert batch.labels.tolist() == [label[-1] for label in list_labels(samples)]
    owners = [number for number, sample in enumerate(samples) for _ in range(sample.num_labels)]
    assert batch.label_samples.tolist() == owners and batch.label_rows.tolist() == [samples[n].row for n in owners]


@seeded
@given(sample_lists)
def test_no_token_is_computed_twice(samples):
    prefixes = {tuple(sample.input_ids[:length]) for sample in samples for length in range(1, len(sample) + 1)}
    assert pack(samples, "tree").num_tokens == len(prefixes)


@seeded
@given(
    sample_lists,
    batchings,
    st.integers(1, 40),
    st.integers(1, 5),
    st.sampled_from([None, 2]),
    st.sampled_from([None, 5]),
)
def test_a_deal_holds_each_label_once_within_its_limits(samples, batching, budget, num_ranks, max_samples, solo_length):
    packing = Packing(batching, budget, max_samples, solo_length=solo_length)
    steps = [deal(samples, packing, World(rank, num_ranks)) for rank in range(num_ranks)]
    assert len({len(step.micro_batches) for step in steps}) == 1
    found, batches = collections.Counter(), [batch for step in steps for batch in step.micro_batches]
    for batch in batches:
        assert batch.num_tokens <= max(budget, *map(len, samples))
        found.update(map(read_labels(batch).__getitem__, batch.label_predictions))
    assert found == collections.Counter(list_labels(samples))
    assert steps[0].num_labels == len(list_labels(samples)) and steps[0].num_samples == len(samples)
    assert sum(batch.share_of_step for batch in batches) == pytest.approx(1)
    assert steps[0].num_computed_tokens == sum(batch.num_tokens for batch in batches if batch.samples)
    for group in (group for parts in assign(samples, packing, num_ranks)[1] for group in parts):
        is_solo = solo_length and max(len(samples[index]) for index in group.indices) > solo_length
        assert len(group.indices) <= (1 if is_solo else max_samples or len(samples))


@seeded
@given(sample_lists, st.integers(2, 5))
def test_stretches_of_a_row_make_up_the_row(samples, num_parts):
    batch = pack(samples, "packed")
    parts = [split_tokens(batch, part, num_parts) for part in range(num_parts)]
    assert [token for part in parts for token in part.input_ids[0].tolist()][: batch.num_tokens] == batch.input_ids[
        0
    ].tolist()
    positions = [
        number * part.num_tokens + place
        for number, part in enumerate(parts)
        for place in part.prediction_positions.tolist()
    ]
    assert positions == batch.prediction_positions.tolist()
    for name in ("labels", "label_samples", "label_rows"):
        assert [value for part in parts for value in getattr(part, name)] == getattr(batch, name).tolist()


def draw_workload(num_samples, prefix_lengths, seed):
    random = np.random.RandomState(seed)
    prefixes = [random.randint(1, 50_000, length) for length in prefix_lengths]
    lengths = random.lognormal(4.8, 0.6, num_samples).astype(int) + 2
    return [
        make_sample([*prefixes[n % len(prefixes)], *random.randint(1, 50_000, length)])
        for n, length in enumerate(lengths)
    ]


@pytest.mark.parametrize("prefix_lengths", [[0], [25], [600], [300, 40, 150], [120] * 20])
@pytest.mark.parametrize("num_ranks", [2, 8, 32])
def test_ranks_costs_are_within_five_percent(num_ranks, prefix_lengths):
    for seed in range(3):
        _, by_rank = assign(draw_workload(16 * num_ranks, prefix_lengths, seed), Packing("tree", 8192), num_ranks)
        costs = [sum(group.num_tokens for group in parts) for parts in by_rank]
        assert max(costs) <= 1.05 * min(costs) and max(costs) <= 1.02 * np.mean(costs)


def test_samples_about_one_document_stay_on_one_rank():
    samples = draw_workload(32, [2000] * 4, seed=0)
    _, by_rank = assign(samples, Packing("tree", 8192), 4)
    assert sum(group.num_tokens for parts in by_rank for group in parts) == sum(map(len, samples)) - 28 * 2000


def test_a_step_that_shares_little_is_packed_for_flash_attention():
    packing = Packing("tree", 8192, least_saving=0.1)
    assert assign(draw_workload(16, [5], 0), packing, 1)[0] == "packed"
    assert assign(draw_workload(16, [50], 0), packing, 1)[0] == "tree"
    assert assign(draw_workload(16, [5], 0), dataclasses.replace(packing, least_saving=0), 1)[0] == "tree"
