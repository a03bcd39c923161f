"""Each method's training pass against its own decoding, and its loss against the formula."""

import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import plain, tiny, toy

import sft
from shardtune.data.batching.dealing import Packing
from shardtune.data.batching.packing import pack
from shardtune.data.sample import Sample
from shardtune.drafts import attention, loss
from shardtune.drafts.attention import Spans
from shardtune.drafts.objective import DraftLoss
from shardtune.drafts.options import DraftOptions
from shardtune.drafts.plan import deal_drafts
from shardtune.drafts.rows import Rows
from shardtune.drafts.target import CachedModel, Target
from shardtune.model.kernels.loss import Squash
from shardtune.model.objective import FastPath
from shardtune.options.parse import parse_options, spell_options
from shardtune.world import World


def make_sample(length, seed, first_label=5):
    trained = (np.arange(length) >= first_label) & (np.arange(length) // 3 != 4)  # two replies
    return Sample(np.random.RandomState(seed).randint(0, 40, length).astype(np.int32), trained)


SAMPLES = [make_sample(30, 0), make_sample(9, 1, first_label=1), make_sample(21, 2)]


def build(method, family="llama", path=FastPath("packed", "blocks"), **settings):  # noqa: B008
    settings = {"method": method, "model_name_or_path": "none", "train_dataset": "none"} | toy.SHAPES[method] | settings
    options, model = parse_options(DraftOptions, spell_options(settings)), tiny.build_model(family, num_hidden_layers=4)
    torch.manual_seed(0)
    draft = options.method_class.build(
        options, Target(model.requires_grad_(False), model.config, tiny.make_tokenizer())
    )
    sft.add_lora(model, dataclasses.replace(options, lora_dropout=0.0))
    objective = DraftLoss(draft, None, None, torch.float32, World()).eval()
    with torch.no_grad():  # large enough for attention to depend on what it sees
        for weight in (weight for weight in objective.parameters() if weight.requires_grad):
            weight.add_(0.2 * torch.randn_like(weight))
    draft.squashes = [Squash()]
    objective.take_path(path)
    return objective


def run(objective, samples=SAMPLES, step=0, progress=1.0):
    """Return the losses, the step's denominator, and each guess's logits by (sample, label, position)."""
    rows = [[sample] for sample in samples]
    work = deal_drafts(rows, objective.draft, Packing(objective.fast_path.batching, 9999), World(), step, progress)
    (batch,), predictions, predict = work.micro_batches, [], objective.draft.predict
    objective.draft.predict = lambda *args: predictions.extend(found := predict(*args)) or found
    losses = objective(batch)
    del objective.draft.predict
    guesses = {}
    for own in predictions:
        logits = sum(hidden @ weight.T for hidden, weight in own.terms)
        for row, label, depth in zip(logits, own.labels.tolist(), own.depths.tolist(), strict=True):
            number = np.searchsorted(batch.tree.starts, label, side="right") - 1
            guesses[samples.index(batch.samples[number]), label - int(batch.tree.starts[number]), depth] = row
    return losses, work.denominator, guesses


def force(sample, length, seen):
    return lambda logits: seen.append(logits) or int(sample.input_ids.take(length + len(seen) - 1, mode="clip"))


@pytest.mark.parametrize(("family", "path"), [("llama", FastPath("packed", "blocks")), ("qwen3", FastPath())])
@pytest.mark.parametrize("method", toy.SHAPES)
@torch.no_grad()
def test_training_logits_equal_decoding_logits(method, family, path):
    """Decoding has seen neither later tokens nor other samples, so these change nothing in training either."""
    objective = build(method, family, path)
    draft, (_, _, guesses) = objective.draft, run(objective)
    assert {depth for _, _, depth in guesses} == set(range(draft.num_positions)) and len(guesses) > 30
    objective.take_path(FastPath())
    for number, sample in enumerate(SAMPLES):
        model, propose, tokens = (
            CachedModel(draft.target, draft.taps),
            draft.start_decoding(),
            sample.input_ids.tolist(),
        )
        for length in sorted({label - depth for own, label, depth in guesses if own == number} - {1}):
            seen, states = [], model.feed(tokens[model.length : length - 1])[1]
            propose(tokens[:length], states, max(2, draft.num_positions), force(sample, length, seen))
            for depth, logits in enumerate(seen):
                if (trained := guesses.get((number, length + depth, depth))) is not None:
                    torch.testing.assert_close(logits[logits.isfinite()], trained, rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize("method", toy.SHAPES)
def test_a_target_that_shares_prefixes_teaches_the_same(method):
    fork = Sample(np.concatenate([SAMPLES[0].input_ids[:18], SAMPLES[2].input_ids[:3]]), SAMPLES[2].trained)
    sizes, results = [], []
    for batching in ("tree", "packed"):
        objective = build(method, path=FastPath(batching, "blocks"))
        hook = objective.model.get_input_embeddings().register_forward_pre_hook(
            lambda _, inputs: sizes.append(inputs[0].numel()) or hook.remove()  # noqa: B023  (the target's pass is first)
        )
        losses = run(objective, [*SAMPLES, fork], step=1)[0]
        losses.total.backward()
        gradients = {name: weight.grad for name, weight in objective.named_parameters() if weight.requires_grad}
        results.append(gradients | {"sums": losses.sums})
    assert sizes[0] == sizes[1] - 18
    plain.assert_close(*results)


def filter_for_sampling(logits):
    values, ids = logits.topk(20)
    kept = [p for place, p in enumerate(values.softmax(0)) if values.softmax(0)[:place].sum() < 0.95]
    return torch.zeros(len(logits)).index_put((ids[: len(kept)],), torch.stack(kept) / sum(kept))


FORMULAS = {
    "ce": lambda q, p, token: -q.log_softmax(0)[token],
    "soft_ce": lambda q, p, token: -(p.softmax(0) * q.log_softmax(0)).sum(),
    "tvd": lambda q, p, token: (p.softmax(0) - q.softmax(0)).abs().sum() / 2,
    "tvd_deploy": lambda q, p, token: (filter_for_sampling(p) - filter_for_sampling(q)).abs().sum() / 2,
    "tvd_ce": lambda q, p, token: 0.9 * FORMULAS["tvd"](q, p, token) - 0.1 * q.log_softmax(0)[p.argmax()],
    "ce=0.5,soft_ce=2": lambda *args: 0.5 * FORMULAS["ce"](*args) + 2 * FORMULAS["soft_ce"](*args),
}


@pytest.mark.parametrize(
    ("method", "name", "decay"),
    [
        *(("standalone", name, 1) for name in FORMULAS),
        ("eagle3", "soft_ce", 0.8),
        ("dflash", "ce", np.exp(-1 / 2.5)),
        ("dflash", "soft_ce", np.exp(-1 / 2.5)),
        ("domino", "ce", np.exp(-1 / 2.5)),
        ("eagle", "ce=0.5,soft_ce=2", 1),
        ("medusa", "ce", 1),
        ("dflash_lora", "ce", 1),
    ],
)
def test_the_chunked_loss_its_gradient_and_the_accuracy_equal_the_formulas(method, name, decay, monkeypatch):
    monkeypatch.setattr(loss, "count_rows", lambda *_: 7)
    objective, size = build(method, losses=name), 40 if method == "eagle3" else tiny.VOCABULARY
    losses, denominator, guesses = run(objective)
    target = tiny.build_model("llama", num_hidden_layers=4)
    teachers = [
        target(input_ids=torch.from_numpy(sample.input_ids).long()[None]).logits[0].detach() for sample in SAMPLES
    ]
    total, hits = 0, np.zeros((2, objective.draft.num_positions))
    for (number, label, depth), logits in guesses.items():
        teacher, token = teachers[number][label - 1], SAMPLES[number].input_ids[label]
        assert SAMPLES[number].trained[label]
        hits[:, depth] += [logits.argmax() == teacher.argmax(), 1]
        total = total + decay**depth * FORMULAS[name](logits, teacher[:size], token) * (teacher.argmax() < size)
    assert losses.sums.tolist() == pytest.approx([total.item(), *hits.flatten()], rel=1e-4) and total > 0
    by_blocks = sum(decay**depth for _, _, depth in guesses)
    assert denominator == pytest.approx(
        by_blocks if "block_size" in toy.SHAPES[method] else sum(s.num_labels for s in SAMPLES)
    )
    weights = [weight for weight in objective.parameters() if weight.requires_grad]
    expected = torch.autograd.grad(total, weights, retain_graph=True)
    for found, wanted in zip(torch.autograd.grad(losses.total, weights), expected, strict=True):
        assert (found - wanted).norm() <= 1e-4 * wanted.norm() + 1e-6


def test_eagle_regresses_on_the_next_final_state_and_only_its_input_has_noise():
    objective, sample = build("eagle", losses="regression", feature_noise=0.1), make_sample(12, 0)
    losses, _, guesses = run(objective, [sample])
    objective.take_path(FastPath())
    final = objective.model.model(input_ids=torch.from_numpy(sample.input_ids).long()[None]).last_hidden_state[0]
    states = torch.linalg.lstsq(objective.target.head, torch.stack([*guesses.values()]).T).solution.T
    expected = F.smooth_l1_loss(states, final[[label - 1 for _, label, _ in guesses]]) * len(guesses)
    assert losses.total.item() == pytest.approx(expected.item(), rel=1e-3)
    assert run(objective.train(), [sample])[0].total != losses.total == run(objective.eval(), [sample])[0].total


def test_dominos_curriculum_moves_from_the_uncorrected_loss_to_the_corrected():
    objective = build("domino", num_anchors=99)
    start, middle, end = (run(objective, step=1, progress=progress)[0].total.item() for progress in (0, 0.25, 1))
    assert middle == pytest.approx(0.75 * start + 0.25 * end) and abs(start - end) > 1
    torch.nn.init.zeros_(objective.draft.embed_proj[2].weight)
    assert run(objective)[0].total.item() == pytest.approx(start)


@torch.no_grad()
def test_with_a_zero_adapter_and_no_later_slot_the_anchor_gives_the_targets_logits():
    objective, tokens = build("dflash_lora", path=FastPath()), SAMPLES[0].input_ids.tolist()
    for weight in (weight for name, weight in objective.named_parameters() if "lora_B" in name):
        weight.zero_()
    logits, states = CachedModel(objective.target, objective.draft.taps).feed(tokens)
    hidden = objective.draft.run_model(
        states["taps"][:-1], torch.tensor(tokens[-1:]), torch.arange(30), use_cache=False
    )
    torch.testing.assert_close(hidden @ objective.target.head.T, logits, rtol=1e-4, atol=1e-4)


def test_anchors_change_with_the_step_but_not_with_the_batch():
    objective = build("dflash", num_anchors=3)
    first, second = (set(run(objective, step=step)[2]) for step in (1, 2))
    assert first != second and set(run(objective, SAMPLES[:1], step=1)[2]) == {key for key in first if key[0] == 0}


@pytest.mark.parametrize(("method", "name"), [("eagle3", "num_draft_positions"), ("dflash", "num_anchors")])
def test_memory_grows_linearly_with_depth_and_anchors(method, name):
    def count_saved_bytes(size):
        objective, saved = build(method, **{name: size}), {}

        def note(tensor):
            saved[tensor.untyped_storage().data_ptr()] = tensor
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            run(objective, [Sample(np.ones(200, dtype=np.int32), np.arange(200) > 0)])
        return sum(tensor.untyped_storage().nbytes() for tensor in saved.values())

    small, middle, large = map(count_saved_bytes, (4, 12, 20))
    assert 0 < large - middle <= 1.02 * (middle - small)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("group_size", [1, 5])
@torch.no_grad()
def test_the_flex_mask_equals_the_plain_one(group_size):
    batch = pack([make_sample(length, 0) for length in (300, 7, 150)], "packed")
    rows, flexible = Rows(batch, World()), Rows(batch, World(), uses_flex=True)
    anchors = np.arange(0, 457, group_size)
    query, key, value = (torch.randn(len(anchors) * group_size, heads, 16) for heads in (4, 2, 2))
    context = (torch.randn(457, 2, 16), torch.randn(457, 2, 16))
    spans = [Spans(rows.starts[anchors], anchors, group_size, own) for own in (rows, flexible)]
    torch.testing.assert_close(*(own.attend(query, context, [(key, value)]) for own in spans))
    mask = spans[1]._block_mask  # without compilation, flex reads only the mask's function, and not its blocks
    places = torch.arange(512)
    visible = mask.mask_mod(0, 0, places[:, None], places).view(4, 128, 4, 128)
    assert torch.equal(mask.to_dense()[0, 0].bool() | visible.any(3).any(1), mask.to_dense()[0, 0].bool())
    assert torch.equal(mask.full_kv_num_blocks[0, 0], visible.all(3).all(1).sum(1).int()) and mask.sparsity() > 30


@pytest.mark.parametrize(("group_size", "num_private"), [(1, 0), (1, 3), (5, 1)])
def test_merged_softmaxes_and_chunks_have_the_same_gradients(group_size, num_private, monkeypatch):
    def run_flex(query, key, value, mask, scale, needs_totals):  # the real one has no backward pass on a CPU
        visible = mask.mask_mod(0, 0, torch.arange(query.size(2))[:, None], torch.arange(key.size(2)))
        logits = (scale * query @ key.repeat_interleave(2, 1).mT).masked_fill(~visible, -torch.inf)
        return logits.softmax(-1) @ value.repeat_interleave(2, 1), logits.logsumexp(-1)

    monkeypatch.setattr(attention, "run_flex", run_flex)
    batch, anchors = pack([make_sample(length, 0) for length in (140, 7, 9, 80)], "packed"), np.arange(0, 236, 2)
    size = len(anchors) * group_size
    shapes = [(size, 4, 16), *[(236, 2, 16)] * 2, *[(size, 2, 16)] * 2 * num_private]
    query, *others = inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    (context, *private), results = zip(others[::2], others[1::2], strict=True), []
    for rows in (Rows(batch, World()), Rows(batch, World(), uses_flex=True)):
        output = Spans(rows.starts[anchors], anchors + 1, group_size, rows).attend(query, context, private)
        results.append((output, *torch.autograd.grad(output.square().sum(), inputs)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_a_filler_reaches_every_weight_and_adds_nothing():
    for method in toy.SHAPES:
        objective = build(method)
        work = deal_drafts(
            [[SAMPLES[0]]], objective.draft, Packing("packed", 99), dataclasses.replace(World(), rank=1, size=2)
        )
        losses = objective(work.micro_batches[0])
        losses.total.backward()
        assert not losses.sums.any()
        assert all(not weight.grad.any() for weight in objective.parameters() if weight.requires_grad), method


def test_accuracies_become_an_expected_acceptance_that_repeats_the_last_position():
    found = build("medusa").describe([0.0, 8, 3, 1, 10, 6, 4], lookahead=4)
    by_position = {f"accuracy/position/{number}": value for number, value in enumerate((0.8, 0.5, 0.25), 1)}
    assert found == pytest.approx(by_position | {"expected_acceptance": 1 + 0.8 + 0.4 + 0.1 + 0.025})


def test_the_preservation_loss_is_the_soft_ce_from_the_plain_target_to_the_adapted_one():
    objective, sample = build("eagle3", lora=True, preservation_weight=0), SAMPLES[0]
    without = run(objective, [sample], step=1)[0].total
    objective.draft.settings = objective.draft.settings.replace(preservation_weight=0.3)
    added = run(objective, [sample], step=1)[0].total - without
    objective.take_path(FastPath())
    inputs, before = torch.from_numpy(sample.input_ids).long()[None], np.flatnonzero(sample.trained) - 1
    models = (objective.model, tiny.build_model("llama", num_hidden_layers=4))
    adapted, unadapted = (model(input_ids=inputs).logits[0, before] for model in models)
    assert added.item() == pytest.approx(-0.3 * (unadapted.softmax(1) * adapted.log_softmax(1)).sum().item(), rel=1e-4)
    assert (adapted - unadapted).abs().max() > 0.5


def test_the_options_of_decay_and_of_the_curriculum():
    _, denominator, guesses = run(build("dflash", loss_decay_gamma=1))
    assert denominator == pytest.approx(sum(np.exp(-depth) for _, _, depth in guesses))
    usual, halved = (build("domino", **own) for own in ({}, {"base_loss_start": 0.5, "base_loss_span": 0.5}))
    found, expected = run(halved, step=1, progress=0.25)[0].total, run(usual, step=1, progress=0.75)[0].total
    assert found.item() == pytest.approx(expected.item())


@pytest.mark.parametrize(("is_gaussian", "deviation"), [(True, 0.1), (False, 0.1 * 512 / 200 / 3**0.5)])
def test_eagles_two_kinds_of_noise(is_gaussian, deviation):
    objective, inputs = build("eagle", feature_noise=0.1, gaussian_noise=is_gaussian), []
    objective.draft.fc.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    for is_training in (True, False):
        run(objective.train(is_training), [make_sample(200, 0)])
    on_tokens, on_features = (inputs[0] - inputs[1]).chunk(2, dim=1)
    assert not on_tokens.any() and on_features.std().item() == pytest.approx(deviation, rel=0.05)
