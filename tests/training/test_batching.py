"""The packer and the dealer, on samples drawn from a small alphabet so that many begin alike."""

import collections
import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import made_samples

from shardtune.data.batching.dealing import Packing, assign, deal
from shardtune.data.batching.packing import pack, pack_filler, split_tokens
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


@seeded
@given(sample_lists, batchings, st.integers(1, 5))
def test_each_token_names_a_sample_that_has_it(samples, batching, num_parts):
    batch, num_parts = pack(samples, batching), num_parts if batching == "packed" else 1
    parts = [split_tokens(batch, part, num_parts) for part in range(num_parts)]
    assert all(part.token_samples.shape == part.input_ids.shape for part in parts)
    owners = torch.cat([part.token_samples.flatten() for part in parts]).tolist()
    expected = [-1] * len(owners)
    for number in sorted(range(len(samples)), key=lambda number: (batch.last_positions[number], number), reverse=True):
        last = batch.last_positions[number]
        path = [place for place in range(last + 1) if last < batch.tree.ends[place]]
        assert batch.input_ids.flatten()[path].tolist() == samples[number].input_ids.tolist()
        for place in path:
            expected[place] = number
    assert owners == expected
    assert split_tokens(pack_filler(), num_parts - 1, num_parts).token_samples.unique().tolist() == [-1]


def test_noise_by_token_samples_depends_on_neither_the_budget_nor_the_ranks():
    def add_noise(batch, embeddings):
        noise, owners = torch.zeros_like(embeddings), batch.token_samples
        for number, sample in enumerate(batch.samples):
            generator = torch.Generator().manual_seed(hash((42, 1, sample.row)))
            own = torch.rand(len(sample), noise.size(-1), generator=generator) * 2 - 1
            noise[owners == number] = own[batch.position_ids[owners == number]] * 5 / own.numel() ** 0.5
        return embeddings + noise

    samples = [Sample.from_reply([1, 2, 3], range(4, 5 + row), row=row) for row in range(7)]
    alone = [add_noise(pack([sample], "packed"), torch.zeros(1, len(sample), 4))[0].tolist() for sample in samples]
    expected = sorted(vector for own in alone for vector in own)
    for batching, budget, size, context_size in [("packed", 99, 1, 1), ("padded", 20, 3, 1), ("packed", 12, 6, 3)]:
        found = []
        for rank in range(size):
            step = deal(samples, Packing(batching, budget), World(rank, size, context_size=context_size))
            for batch in step.micro_batches:
                noise = add_noise(batch, torch.zeros(*batch.input_ids.shape, 4))
                found += noise[noise.any(-1)].tolist()
        assert sorted(found) == expected


def make_replies(count):
    return [
        Sample.from_reply(torch.tensor([1, 2]), [3 + n] * (1 + n % 3), weight=n / 2 - 1, row=n) for n in range(count)
    ]


@pytest.mark.parametrize(
    ("context_size", "shares"),
    [(1, [(0, 8), (8, 16)]), (1, [(0, 0), (0, 16)]), (1, [(0, 1), (0, 0)]), (2, [(0, 16)] * 2), (2, [(0, 0), (0, 16)])],
)
def test_samples_made_on_any_rank_are_each_trained_once(ranks, context_size, shares):
    count = max(end for _, end in shares)
    samples = make_replies(count)
    steps = ranks[2].call(made_samples.deal_own, [samples[start:end] for start, end in shares], context_size)
    expected = [(n, 3 + n, n / 2 - 1) for n in range(count) for _ in range(1 + n % 3)]
    labels = [
        label
        for step in steps
        for batch in step.micro_batches
        for label in zip(batch.label_rows.tolist(), batch.labels.tolist(), batch.weights.tolist(), strict=True)
    ]
    assert sorted(labels) == expected and len(steps[0].micro_batches) == len(steps[1].micro_batches)
    for rank, step in enumerate(steps):
        assert (step.num_samples, step.num_labels, step.num_tokens) == (count, len(expected), 2 * count + len(expected))
        assert (step.number, step.seed, step.is_last) == (7, rank, True)
    first, second = (sum(batch.num_tokens for batch in step.micro_batches) for step in steps)
    assert abs(first - second) <= 5  # the longest sample


@pytest.mark.parametrize(
    ("context_size", "by_rank", "cause"),
    [
        (1, [[], []], "no rank gave a sample"),
        (1, [[], [Sample.from_reply([1], [])]], "no sample has a label"),
        (1, [make_replies(2), [Sample.from_reply([], [1, 2])]], "sample 0 of rank 1 has an empty prompt"),
        (1, [make_replies(2), [Sample.from_reply([], [])]], "sample 0 of rank 1 has an empty prompt"),
        (1, [[Sample.from_reply([1], [2, -100])], []], "negative token id"),
        (1, [[Sample.from_reply([1], [2], float("nan"))], []], "not finite"),
        (1, [[], [[1, 2]]], "is not a Sample"),
        (2, [make_replies(2), make_replies(3)[1:]], "gave different samples"),
    ],
)
def test_bad_samples_get_one_error_on_every_rank(ranks, context_size, by_rank, cause):
    first, second = ranks[2].call(made_samples.deal_own, by_rank, context_size)
    assert first == second and cause in first
