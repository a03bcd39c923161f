"""The sampler against one token at a time without a cache, and the tokens that it reads."""

import collections
import contextlib
import copy
import dataclasses
from unittest import mock

import numpy as np
import pytest
import torch
from support import faults, plain, tiny
from support.pictures import needs_images

from benchmarks import tiny_images
from benchmarks.tiny_configs import build_tiny
from shardtune.api import Prompt, Sampler, TokenLosses, UserError, World
from shardtune.data.pictures import make_picture
from shardtune.data.processor import Processor
from shardtune.data.tokenizer import make_chat_format
from shardtune.inference.batch import RunningBatch
from shardtune.inference.decoding import draw_tokens
from shardtune.model.fast_path import prove_for_inference
from shardtune.model.kernels.cached import CachedPass
from shardtune.model.kernels.masks import Reach
from shardtune.model.load import choose_attention
from shardtune.model.objective import FastPath
from shardtune.options.data import DataOptions

STOP = 258


def build(family):
    model = tiny.build_model(family) if family in tiny.FAMILIES else build_tiny(family)
    model.generation_config.eos_token_id = STOP
    model.set_attn_implementation(choose_attention(model.config))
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


@contextlib.contextmanager
def watch(sampler):
    """Note each pass's number of tokens, and the logits that each prompt's reply was drawn from."""
    sampler.sample([[5]])  # its own check comes first
    sizes, logits, draw = [], {}, sampler._draw

    def note(rows, own):
        for row, each in zip(rows, own, strict=True):
            logits[tuple(row.prompt_ids), tuple(row.reply_ids), *(own.digest for own in row.pictures)] = each.clone()
        return draw(rows, own)

    embedding = sampler.model.model.get_input_embeddings()
    counting = embedding.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].numel()))
    with counting, mock.patch.object(sampler, "_draw", note):
        yield sizes, logits


def limit_cache(sampler, num_slots, num_states=3):
    slot_bytes, state_bytes = sampler._costs[sampler.model.fast_path]
    return mock.patch(
        "shardtune.inference.sampler.count_cache_bytes", lambda _: num_slots * slot_bytes + num_states * state_bytes
    )


@contextlib.contextmanager
def watch_states():
    """Note how many recurrent states the cache has room for in each pass."""
    counts, advance = [], RunningBatch.advance
    with mock.patch.object(RunningBatch, "advance", lambda own: (advance(own), counts.append(own.cache.num_states))[0]):
        yield counts


def assert_plain(model, logits):
    for (prompt, reply), found in logits.items():
        expected = model(input_ids=torch.tensor([prompt + reply]), use_cache=False).logits[0, -1]
        torch.testing.assert_close(found, expected, rtol=0, atol=2e-4)


def count_distinct(prompts):
    return len({tuple(prompt[: end + 1]) for prompt in prompts for end in range(len(prompt))})


@pytest.mark.parametrize("family", ["gemma2", "hybrid"])
@pytest.mark.parametrize("seed", range(4))
def test_any_tree_in_any_batches_passes_and_cache_gives_the_plain_logits(family, seed):
    model, random = build(family), np.random.RandomState(seed)
    prompts = [[]]
    for _ in range(8):
        stem = prompts[random.randint(len(prompts))]
        prompts.append(
            stem[: len(stem) - random.randint(9)]
            + random.randint(20, 250, random.choice([1, 5, 40, 290], p=[0.3, 0.3, 0.3, 0.1])).tolist()
        )
    sampler = open_sampler(model, 3, batch_size=[2, 5, 64, 7][seed], micro_batch_tokens=[17, 700, 100, 50][seed])
    sampler.stop_ids = list(range(0, 259, 3))
    with watch(sampler) as (sizes, logits), limit_cache(sampler, [10**6, 90][seed % 2]):
        sampler.sample(prompts[1:], 2, seed)
    assert_plain(model, logits)
    assert max(sizes) <= max(sampler.pass_tokens, sampler.batch_size)


# Each of the 12 repeats reads its last token itself. A hybrid keeps no state for a short branch, so 10 read one more.
# Nor does it keep one where prompts part until it has seen two do so.
@pytest.mark.parametrize(
    ("family", "batch_size", "num_again"), [("llama", 64, 12), ("llama", 1, 12), ("hybrid", 64, 22), ("hybrid", 2, 222)]
)
def test_a_prefix_is_read_once_and_a_finished_reply_leaves(family, batch_size, num_again):
    system = list(range(20, 220))
    prompts, sampler = (
        [[*system, 5 + number, 9] for number in range(6)],
        open_sampler(build(family), 20, batch_size=batch_size),
    )
    sampler.stop_ids = list(range(0, 259, 5))
    with watch(sampler) as (sizes, _):
        lengths = [len(reply.token_ids) for group in sampler.sample(prompts, 3) for reply in group]
    assert sum(sizes) == count_distinct(prompts) + num_again + sum(lengths) - 18 and len(set(lengths)) > 4


@pytest.mark.parametrize("family", ["llama", "hybrid"])
def test_a_chats_next_turn_reads_only_what_is_new(family):
    model, queue, finals = build(family), collections.deque(Prompt([number] * 50) for number in range(20, 25)), []
    sampler = open_sampler(model, 4, temperature=0, batch_size=2)
    with watch(sampler) as (sizes, logits):
        for prompt, (reply,) in sampler.stream(queue):
            if len(prompt.token_ids) < 80:
                queue.appendleft(Prompt([*prompt.token_ids, *reply.token_ids, *range(30, 45)]))
            else:
                finals.append(len(prompt.token_ids) + len(reply.token_ids) - 1)
    assert sum(sizes) == sum(finals) and len(finals) == 5
    assert_plain(model, logits)


def test_a_hybrids_states_stay_within_the_rows_and_the_memory():
    model, queue = build("hybrid"), collections.deque([Prompt([20] * 40)])
    sampler = open_sampler(model, 2, temperature=0)
    with watch(sampler) as (_, logits), watch_states() as counts:
        for prompt, (reply,) in sampler.stream(queue):
            if len(prompt.token_ids) < 70:
                queue.append(Prompt([*prompt.token_ids, *reply.token_ids, 30, 31]))
        assert len(counts) > 10 and max(counts) == 1
        with limit_cache(sampler, 40, num_states=4):
            sampler.sample([[number, 9] for number in range(20, 32)])
        assert 4 <= max(counts) < 12
    assert_plain(model, logits)


def test_one_long_prompt_among_short_ones_gives_the_plain_logits():
    model = build("llama")
    sampler = open_sampler(model, 2)
    with watch(sampler) as (_, logits):
        sampler.sample([list(range(20, 220)) * 2, *([number] for number in range(30, 38))])
    assert_plain(model, logits)


def test_the_callers_code_keeps_its_gradients_dropout_and_random_state():
    sampler = open_sampler(build("gpt2"), 3)
    sampler.model.train()
    state = torch.get_rng_state()
    stream = sampler.stream(collections.deque(map(Prompt, draw_tree())))
    next(stream)  # and no further
    assert torch.is_grad_enabled() and all(module.training for module in sampler.model.modules())
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("path", [None, FastPath()], ids=["cache", "generate"])
def test_a_sampler_stops_when_it_is_told(path):
    sampler = open_sampler(build("llama"), 30, batch_size=2)
    with sampler.model.evaluating(path), watch(sampler) as (_, logits):
        groups = sampler.sample(draw_tree(), should_stop=lambda: len(logits) >= 6)
    assert sorted(len(reply.token_ids) for (reply,) in groups) == [0] * 5 + [3] * 2
    assert not any(reply.is_whole for (reply,) in groups)


def test_a_sampler_follows_the_model_to_another_path():
    sampler, prompts = open_sampler(build("llama"), 4), draw_tree()
    groups = sampler.sample(prompts)
    with sampler.model.evaluating(FastPath()):
        assert sampler.sample(prompts) == groups


def test_a_cache_that_raises_leaves_a_steps_gradients(capsys):
    sampler = open_sampler(build("llama"), 2)
    weight = next(sampler.model.parameters()).requires_grad_()
    weight.grad = torch.ones_like(weight)
    with mock.patch.object(CachedPass, "attend", side_effect=RuntimeError("no")):
        sampler.sample([[5, 6]])
    assert "own generate" in capsys.readouterr().err and weight.grad.all()


@pytest.mark.parametrize("family", ["zaya", "hybrid"])
def test_generate_gives_each_row_of_a_batch_its_plain_logits(family):
    model, chat_format = build(family), make_chat_format(tiny.make_tokenizer(), DataOptions())
    sampler = Sampler(TokenLosses(model, None, torch.float32, World()), chat_format, 3, temperature=0)
    with watch(sampler) as (_, logits):
        sampler.sample(draw_tree())
    assert_plain(model, logits)
    assert sampler._can_batch and any(reply for _, reply in logits)


def test_a_sampled_reply_follows_from_the_seed_and_its_key_alone():
    model, prompts = build("llama"), [Prompt(ids, key=(row,)) for row, ids in enumerate(draw_tree())]
    sampler = open_sampler(model, 6)
    groups = sampler.sample(prompts, 2, seed=(1, 2))
    assert len({tuple(reply.token_ids) for group in groups for reply in group}) == 14
    assert sampler.sample(prompts[::-3], 2, (1, 2)) == groups[::-3] != sampler.sample(prompts[::-3], 2, (1, 3))
    assert [group for _, group in sampler.stream(collections.deque(prompts[2:3]), 2, (1, 2))] == groups[2:3]
    by_generate = Sampler(TokenLosses(model, None, torch.float32, World()), sampler.chat_format, 6, batch_size=3)
    assert by_generate.sample(prompts, 2, (1, 2)) == groups


@pytest.mark.parametrize(("temperature", "top_p"), [(1, 1), (2, 0.6)])
def test_tokens_come_from_the_whole_distribution_unless_told_otherwise(temperature, top_p):
    shares = torch.linspace(1, 3, 70) / 140
    drawn = draw_tokens(
        temperature * shares.log().repeat(20_000, 1), temperature, top_p, [np.random.default_rng(0)] * 20_000
    )
    shares *= shares.cumsum(0) > 1 - top_p
    counts, expected = drawn.bincount(), 20_000 * shares / shares.sum()
    assert torch.equal(counts > 0, shares > 0) and ((counts - expected).abs() <= 4 * expected.sqrt()).all()


def test_a_reply_ends_at_an_end_that_is_spelt_as_text():
    template = "{% for m in messages %}{{ m.role + ': ' + m.content + '<end>' }}{% endfor %}"
    template += "{{ 'assistant: ' * add_generation_prompt }}"
    chat_format = make_chat_format(tiny.make_tokenizer(template), DataOptions())
    sampler = Sampler(open_sampler(build("llama"), 1).model, chat_format, 20)
    tokens = iter(chat_format.tokenizer.encode("Yes<end>user: and so on and on"))
    with mock.patch.object(sampler, "_draw", lambda *_: torch.tensor([next(tokens)])):
        ((reply,),) = sampler.sample([[5, 6]])
    assert reply == ("Yes", True, chat_format.tokenizer.encode("Yes<end>"))


@pytest.mark.parametrize(("family", "method"), [("llama", "attend"), ("hybrid", "carry")])
def test_a_cache_that_is_wrong_gives_way_to_generate(family, method, capsys):
    original, model, prompts = getattr(CachedPass, method), build(family), draw_tree()[:3]
    mistakes = {
        "attend": lambda own, *given: original(own, *given[:3], Reach(5 if own.is_decoding else None), given[4]),
        "carry": lambda layout, run: original(layout, lambda tokens, num_rows, _: run(tokens, num_rows, None)),
    }
    with mock.patch.object(CachedPass, method, mistakes[method]):
        groups = open_sampler(model, 4, temperature=0).sample(prompts)
    assert [reply.token_ids for (reply,) in groups] == [decode_plainly(model, ids, 4) for ids in prompts]
    assert "own generate, which reads every prompt whole: logits from the cache are off" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([], "Prompt 1 cannot"),
        ([[1, 2]], "flat"),
        ("Hi", "flat"),
        ([-100, 4], "padding"),
        ([5] * 256, "256 positions"),
        ([5, 5000], "beyond the model's"),
        ([5, 2**32 + 5], "beyond the model's"),
        (Prompt([5], key=("a",)), "its key"),
        (Prompt([5], [object()]), "loaded for text"),
    ],
)
def test_a_bad_prompt_is_named(prompt, message):
    model = TokenLosses(build("gpt2"), None, torch.float32, World())
    with pytest.raises(UserError, match=message):
        Sampler(model, make_chat_format(tiny.make_tokenizer(), DataOptions()), 4).sample([[5], prompt])


@needs_images
@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "qwen3_5", "gemma3"])
def test_a_picture_is_read_once_and_gives_the_plain_logits(family, tmp_path, capsys):
    processor, model = tiny_images.save_tiny(family, tmp_path), tiny_images.load_plainly(tmp_path).requires_grad_(False)
    pictures = [make_picture(tiny_images.draw_picture(number), Processor(str(tmp_path))) for number in range(3)]
    prompts, inputs = [], {}
    for question, numbers, _ in tiny_images.ROWS:
        messages = tiny_images.write_row(question, numbers, "")["messages"][:1]
        text = processor.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        images = {"images": [list(map(tiny_images.draw_picture, numbers))]} if numbers else {}
        own = processor(text=[text], **images, return_tensors="pt", add_special_tokens=False)
        ids = own["input_ids"][0].tolist()
        prompts.append(Prompt(ids, [pictures[number] for number in numbers]))
        inputs[tuple(ids), *(pictures[number].digest for number in numbers)] = own
    model.sees_images = True
    sampler = open_sampler(model, 3, temperature=0, micro_batch_tokens=30)
    with watch(sampler) as (_, logits):
        sampler.sample(prompts)
    assert sampler.model.tower.num_encoded <= 4 and "own generate" not in capsys.readouterr().err
    for (ids, *digests), own in inputs.items():
        output = model.generate(
            **own, max_new_tokens=3, eos_token_id=sampler.stop_ids, output_logits=True, return_dict_in_generate=True
        )
        for count, expected in enumerate(output.logits):
            reply = tuple(output.sequences[0, len(ids) :].tolist()[:count])
            torch.testing.assert_close(logits[ids, reply, *digests], expected[0], rtol=0, atol=2e-4)
    ids, own, _ = next(prompt for prompt in prompts if prompt.pictures)
    for bad in (Prompt(ids), Prompt(ids[: ids.index(own[0].slot_id) + 1], own), Prompt([20, 21], own)):
        with pytest.raises(UserError, match=r"Prompt 0 cannot be answered: .* picture"):
            sampler.sample([bad])


def sample_in_each_step(world, run):
    def sample(number, root):
        sampler = Sampler(root, make_chat_format(tiny.make_tokenizer(), DataOptions()), 5, batch_size=3)
        sampler.stop_ids = list(range(0, 259, 4))
        run.notes[number] = sampler.sample([*draw_tree(), [7] * 90], 2, number), sampler.sample([[5, 6]])

    return faults.before_each_clip(sample)


@pytest.mark.parametrize(("family", "lora"), [("llama", False), ("hybrid", True), ("dynamic_rope", True)])
def test_sharded_ranks_sample_what_one_does_and_train_as_without(train, models, family, lora):
    """One rank has nothing to write in the second call. Under dynamic RoPE, one alone has a prompt for `generate`."""
    settings = {"model_name_or_path": models(family), "lora": lora, "max_steps": 2}
    settings["global_batch_size"] = 4
    one, two = (train(size, faults=[(sample_in_each_step,)], **settings) for size in (1, 2))
    assert one.notes == two.notes and len(one.notes) == 2 and "own generate" not in two.output
    plain.assert_close(two.weights(), train(2, **settings).weights(), tolerance=0)


def sample_wrongly(world, run):
    """Each mistake is made on rank 1 alone, and every rank must hear of it."""

    def sample(number, root):
        sampler = Sampler(root, make_chat_format(tiny.make_tokenizer(), DataOptions()), 3)
        calls = {
            "different prompts": lambda: sampler.sample([[5, 6 + world.rank]]),
            "or seeds": lambda: sampler.sample([[5, 6]], seed=world.rank),
            "On rank 1: Prompt 0 cannot": lambda: sampler.sample([[5, 5000 * world.rank]]),
            "On rank 1: Prompt 1 cannot": lambda: list(sampler.stream(collections.deque([[5, 5000 * world.rank]]))),
        }
        for message, call in calls.items():
            with pytest.raises(UserError, match=message):
                call()
        prompts = [[5, 6]] * 3
        own = [group for _, group in sampler.stream(collections.deque(prompts[world.rank :: 2]))]
        assert own == sampler.sample(prompts)[world.rank :: 2]
        run.notes[number] = own

    return faults.before_each_clip(sample)


@pytest.mark.parametrize("settings", [{"cp_size": 2}, {"reshard": "off", "lora": True}], ids=["cp", "gathered"])
def test_ranks_stream_their_own_prompts_and_share_a_mistake(train, settings):
    run = train(2, faults=[(sample_wrongly,)], max_steps=1, **settings)
    assert run.notes and "own generate" not in run.output


def lose_a_picture(world, run, folder):
    def fail():
        raise UserError("The file has changed.")

    def sample(number, root):
        picture = make_picture(tiny_images.draw_picture(0), Processor(str(folder)))
        prompt = Prompt([*picture.token_ids, 20], [dataclasses.replace(picture, read=fail) if world.rank else picture])
        with pytest.raises(UserError, match="On rank 1: The file has changed"):
            Sampler(root, make_chat_format(tiny.make_tokenizer(), DataOptions()), 2).sample([prompt], 2)
        run.notes[number] = True

    return faults.before_each_clip(sample)


@needs_images
def test_a_picture_that_one_rank_cannot_read_is_an_error_on_all(train, tmp_path):
    tiny_images.save_tiny("qwen3_vl", folder := tmp_path / "model")
    tiny_images.save_pictures(tmp_path)
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [tiny_images.write_row(*row) for row in tiny_images.ROWS])
    assert train(2, faults=[(lose_a_picture, folder)], model_name_or_path=folder, train_dataset=rows, max_steps=1).notes
