"""Drafts that have learnt a toy language, and the decoder's exactness."""

import collections
import functools
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from files.file_kit import make_age
from support import plain, tiny, toy
from support.ranks import ROOT
from support.toy import load

import infer
from benchmarks.tiny_configs import build_tiny
from shardtune.drafts.decode import Decoder, Sampler, summarise_rounds
from shardtune.drafts.target import ROLLS_BACK_RECURRENCES, CachedModel, require_rollback
from shardtune.errors import UserError
from shardtune.files.encryption import decrypt_bytes
from shardtune.inference import regenerate

RECIPES = {"standalone": {"losses": "soft_ce", "draft_layers": 2}, "dflash_lora": {"lora_r": 16}}


@pytest.fixture(scope="module")
def language(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    return {
        "model_name_or_path": toy.train_target(folder / "target"),
        "dataset": tiny.write_rows(folder / "rows.jsonl", toy.ROWS),
    }


@pytest.fixture(scope="module")
def taught(draft, language):
    @functools.cache
    def run(method, dry_run=False):
        settings = {"model_name_or_path": language["model_name_or_path"], "train_dataset": language["dataset"]}
        settings |= {"num_train_epochs": 12, "lr_scheduler_type": "linear", "save_steps": 0, "dry_run": dry_run}
        return draft(method, **settings | RECIPES.get(method, {})).folder / "final"

    return run


def start_corrupting(start):
    propose = start()

    def propose_from_shuffled_states(tokens, states, count, pick):
        propose(tokens, {name: value[:, torch.randperm(value.size(1))] for name, value in states.items()}, count, pick)

    return propose_from_shuffled_states


@pytest.mark.parametrize("method", toy.SHAPES)
def test_a_reloaded_draft_has_learnt_the_language_from_the_targets_states(taught, language, command, method):
    num_prompts = len(toy.ROWS) if method == "domino" else 6  # its untrained guesses vary much among prompts
    settings = language | {"lookahead": 3, "max_new_tokens": 13, "num_prompts": num_prompts, "json": True}
    trained, untrained = (
        command("speculate", draft_model_path=taught(method, dry), **settings) for dry in (False, True)
    )
    assert trained["identical"] and untrained["identical"] and trained["speedup"] > 0
    # Domino's first slot carries the last token from the target's embedding to its head, which know half the answer.
    assert trained["acceptance_length"] >= 0.8 * 4 and untrained["acceptance_length"] < (
        1.5 if method == "domino" else 1.3
    )
    assert trained["acceptance_length"] == pytest.approx(1 + sum(trained["acceptance_by_position"]))
    target, draft = load(language["model_name_or_path"], taught(method))
    draft.start_decoding = functools.partial(start_corrupting, draft.start_decoding)
    torch.manual_seed(0)
    decoded = [
        Decoder(target, [], 13).decode(target.tokenizer.encode(row["txt"][:22]), draft, 3) for row in toy.ROWS[:6]
    ]
    assert [target.tokenizer.decode(reply) for reply, _ in decoded] == [row["txt"][22:35] for row in toy.ROWS[:6]]
    corrupted = summarise_rounds([count for _, rounds in decoded for count in rounds], 3)[0]
    assert (corrupted < 0.75 * trained["acceptance_length"]) == (method != "standalone")


@pytest.mark.parametrize(
    ("method", "subfolder", "kind"), [("standalone", "", None), ("dflash", "transformers", "dflash")]
)
def test_transformers_assisted_generation_accepts_the_export(taught, language, method, subfolder, kind):
    auto_class = transformers.AutoModel if kind else transformers.AutoModelForCausalLM
    target, draft = plain.load(language["model_name_or_path"]), auto_class.from_pretrained(taught(method) / subfolder)
    tokenizer, text, passes = tiny.make_tokenizer(), toy.ROWS[0]["txt"], []
    target.register_forward_hook(lambda *_: passes.append(1))
    extra = {"speculation_type": kind} if kind else {}
    reply = target.generate(
        torch.tensor([tokenizer.encode(text[:20])]), assistant_model=draft, max_new_tokens=17, **extra
    )
    assert tokenizer.decode(reply[0]) == text[:37] and len(passes) <= 6


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "hybrid", "gpt2"])
def test_caches_roll_back_in_every_kind_of_layer(models, family):
    """The draft is the target with a little noise, so that rounds end at every position."""
    target, draft = load(*[models(family, tie_word_embeddings=False)] * 2)  # a tied one would repeat itself
    torch.manual_seed(0)
    for weight in draft.parameters():
        weight.data = weight.data + 0.015 * torch.randn_like(weight)
    prompt = list(range(20, 40))
    expected = target.model.generate(torch.tensor([prompt]), max_new_tokens=40, eos_token_id=None)[0, 20:].tolist()
    if family == "hybrid" and not ROLLS_BACK_RECURRENCES:
        with pytest.raises(UserError, match="Upgrade it"):
            Decoder(target, [], 40).decode(prompt, draft, 3)
        return
    reply, rounds = Decoder(target, [], 40).decode(prompt, draft, 3)
    assert reply == expected == Decoder(target, [], 40).decode_alone(prompt) and len(set(rounds)) > 1
    place = 1
    for count in rounds[:-2]:  # what the draft would have said without any cache
        guessed = draft.own_model.generate(torch.tensor([prompt + reply[:place]]), max_new_tokens=3, eos_token_id=None)
        assert (guessed[0, -3:] == torch.tensor(reply[place : place + 3])).cumprod(0).sum() == count
        place += count + 1
    assert Decoder(target, [expected[9]], 40).decode(prompt, draft, 3)[0] == expected[: expected.index(expected[9]) + 1]


def test_a_tree_accepts_more_than_its_chain_and_the_same_text(taught, language, command):
    settings = language | {
        "draft_model_path": taught("medusa", True),
        "max_new_tokens": 12,
        "num_prompts": 3,
        "json": True,
    }
    chain, tree = command("speculate", **settings), command("speculate", tree="13,3", **settings)
    assert tree["identical"] and tree["acceptance_length"] > chain["acceptance_length"] + 0.5
    with pytest.raises(UserError, match="do not depend on each other"):
        command("speculate", tree="2,2", **settings | {"draft_model_path": taught("eagle3", True)})


def test_a_dflash_tree_gives_the_same_text_and_accepts_as_much_as_a_chain_must(taught, language, command):
    settings = language | {"draft_model_path": taught("dflash", False), "max_new_tokens": 13, "num_prompts": 3}
    found = command("speculate", tree="3,2,1", json=True, **settings)
    assert found["identical"] and found["acceptance_length"] >= 0.8 * 4


def measure_chi_square(counts, expected):
    """Return the statistic in standard deviations above its mean. Rare outcomes count as one."""
    total = sum(counts.values())
    common = [key for key, share in expected.items() if share * total >= 5]
    pairs = [(counts[key], expected[key] * total) for key in common]
    pairs.append((total - sum(found for found, _ in pairs), max(1.0, total - sum(wanted for _, wanted in pairs))))
    return (sum((found - wanted) ** 2 / wanted for found, wanted in pairs) - len(common)) / (2 * len(common)) ** 0.5


@pytest.mark.parametrize("tree", [(), (2, 2)])
@torch.no_grad()
def test_sampled_text_is_distributed_as_the_targets(models, tree):
    target, draft = load(*[models(num_hidden_layers=1)] * 2)
    torch.manual_seed(0)
    for weight in draft.parameters():
        weight.data = weight.data + 0.03 * torch.randn_like(weight)
    sampler, prompt = Sampler(0.25, 0.8, torch.Generator().manual_seed(0)), [5, 6, 7]

    def list_chances(first, rest):
        chances = {(): 1.0}
        for model in (first, rest, rest):
            longer = {}
            for reply, chance in chances.items():
                shares = sampler.distribute(model(input_ids=torch.tensor([[*prompt, *reply]])).logits[0, -1])
                longer |= {(*reply, token): chance * shares[token].item() for token in shares.nonzero()[:, 0].tolist()}
            chances = longer
        return chances

    decoded = [Decoder(target, [], 3, sampler).decode(prompt, draft, 2, tree) for _ in range(500)]
    counts, expected = (
        collections.Counter(tuple(reply) for reply, _ in decoded),
        list_chances(target.model, target.model),
    )
    assert counts.keys() <= expected.keys() and {rounds[0] for _, rounds in decoded} == {0, 1, 2}
    assert (
        measure_chi_square(counts, expected)
        < 3
        < measure_chi_square(counts, list_chances(target.model, draft.own_model))
    )


@pytest.mark.parametrize("method", toy.SHAPES)
@torch.no_grad()
def test_with_each_method_the_first_drafted_token_is_sampled_as_the_targets(taught, language, method):
    """Hot enough for the target and the draft to differ, and for EAGLE-3's vocabulary to lack likely tokens."""
    target, draft = load(language["model_name_or_path"], taught(method))
    sampler, prompt = Sampler(2.0, generator=torch.Generator().manual_seed(0)), target.tokenizer.encode("abcd")
    model = CachedModel(target, draft.taps, 1)
    logits, states = model.feed(prompt, 2)
    model.keep([], 1)
    decoder, states = Decoder(target, [], 2, sampler), {name: value[:-1] for name, value in states.items()}
    counts, lengths = collections.Counter(), set()
    for _ in range(200):
        tokens, _ = decoder._run_round(model, draft.start_decoding(), prompt, states, 1, ())
        model.keep([], len(tokens))
        counts[tokens[0]] += 1
        lengths.add(len(tokens))
    expected, colder = (dict(enumerate((logits[1] / heat).softmax(0).tolist())) for heat in (2.0, 1.5))
    assert lengths == {1, 2} and measure_chi_square(counts, expected) < 3 < measure_chi_square(counts, colder)


def test_speculate_samples_repeatably(taught, language, command):
    settings = language | {"draft_model_path": taught("dflash"), "max_new_tokens": 9, "num_prompts": 3, "json": True}
    first, second = (command("speculate", temperature=1.5, seed=1, tree="2,2", **settings) for _ in range(2))
    assert first["identical"] is None and 1 < first["acceptance_length"] == second["acceptance_length"] < 3


@pytest.mark.parametrize("method", toy.SHAPES)
def test_an_export_of_format_1_decodes_as_it_did(method):
    fixtures = Path(__file__).with_name("drafts_v1")
    target, draft = load(fixtures / "target", fixtures / method)
    seen = []
    with torch.no_grad():
        states = CachedModel(target, draft.taps).feed([1, 2, 3])[1]
        draft.start_decoding()([1, 2, 3, 4], states, 2, lambda logits: seen.append(logits.max().item()) or 5)
    assert seen == pytest.approx(json.loads((fixtures / "expected.json").read_text())[method], abs=1e-4)


CHATS = [row for row in tiny.make_rows(10) if "messages" in row]


def test_regenerate_answers_each_turn_as_the_target_would_alone(command, models, tmp_path):
    settings = {"model_name_or_path": models(), "dataset": tiny.write_rows(tmp_path / "in.jsonl", CHATS)}
    command("regenerate", output=tmp_path / "out.jsonl", max_new_tokens=5, batch_size=4, **settings)
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_bytes().splitlines()]
    model, tokenizer = plain.load(models()), tiny.make_tokenizer()
    for row, before in zip(rows, CHATS, strict=True):
        for turn, (message, earlier) in enumerate(zip(row["messages"], before["messages"], strict=True)):
            if earlier["role"] == "assistant":
                prompt = tokenizer.apply_chat_template(row["messages"][:turn], add_generation_prompt=True)["input_ids"]
                reply = model.generate(torch.tensor([prompt]), max_new_tokens=5)[0, len(prompt) :]
                earlier = earlier | {"content": tokenizer.decode(reply).removesuffix("<|im_end|>")}
                earlier |= {} if reply[-1] == tokenizer.eos_token_id else {"is_cut": True}
            assert message == earlier
    with pytest.raises(UserError, match="already exists"):
        command("regenerate", output=tmp_path / "out.jsonl", **settings)


def test_regenerate_resumes_and_keeps_protected_rows_encrypted(command, models, tmp_path, monkeypatch):
    path = tiny.write_rows(tmp_path / "in.jsonl", CHATS[:4])
    settings = {"model_name_or_path": models(), "max_new_tokens": 4, "part_rows": 2, "temperature": 1, "seed": 1}
    command("regenerate", dataset=path, output=tmp_path / "whole.jsonl", **settings)
    (private := tmp_path / "private").mkdir()
    (private / "in.jsonl.age").write_bytes(make_age(path.read_bytes(), "open"))
    (tmp_path / "password").write_text("open")
    settings |= {
        "dataset": private / "in.jsonl.age",
        "output": private / "out.jsonl",
        "password_file": tmp_path / "password",
    }
    monkeypatch.setattr(regenerate, "encrypt_bytes", make_age)  # the same format, without seconds of scrypt a part
    rewrite, calls = regenerate.Rewriter.rewrite, []

    def fail_once(*args):
        calls.append(1)
        return rewrite(*args) if len(calls) != 2 else 1 / 0

    monkeypatch.setattr(regenerate.Rewriter, "rewrite", fail_once)
    with pytest.raises(ZeroDivisionError):
        command("regenerate", **settings)
    assert not any(b"Be bri" in file.read_bytes() for file in private.rglob("*") if file.is_file())
    with pytest.raises(UserError, match="another --temperature"):
        command("regenerate", **settings | {"temperature": 0.5})
    command("regenerate", **settings)
    assert len(calls) == 3 and sorted(file.name for file in private.iterdir()) == ["in.jsonl.age", "out.jsonl.age"]
    assert (
        decrypt_bytes((private / "out.jsonl.age").read_bytes(), "open", "") == (tmp_path / "whole.jsonl").read_bytes()
    )


def test_a_draft_with_few_positions_shortens_the_reply_or_names_the_prompt(command, models, tmp_path):
    settings = {"model_name_or_path": models(), "draft_model_path": models("gpt2"), "json": True}
    near, beyond = (tiny.write_rows(tmp_path / f"{size}.jsonl", [{"txt": "a" * size}]) for size in (490, 520))
    assert command("speculate", dataset=near, **settings)["identical"]
    with pytest.raises(UserError, match="260 tokens fills the models' positions"):
        command("speculate", dataset=beyond, **settings)


def test_a_failed_start_does_not_bind_regenerate(command, models, tmp_path):
    settings = {"model_name_or_path": models(), "dataset": tiny.write_rows(tmp_path / "in.jsonl", CHATS[:1])}
    settings |= {"output": tmp_path / "out.jsonl", "max_new_tokens": 2}
    with pytest.raises(UserError, match="config has no nothing"):
        command("regenerate", config_overrides="nothing=1", **settings)
    command("regenerate", **settings)
    assert len(settings["output"].read_bytes().splitlines()) == 1


@pytest.mark.parametrize(
    ("export", "use"), [("drafts/drafts_v1/medusa", "speculate"), ("decisions/scorer_v1", "score")]
)
def test_chat_names_the_command_for_another_kind_of_export(command, export, use):
    with pytest.raises(UserError, match=f"infer.py {use}"):
        command("chat", model_name_or_path=ROOT / "tests" / export, prompt="hi")


def test_chat_is_greedy_whatever_the_models_own_penalty(models, tmp_path, capsys):
    folder = shutil.copytree(models(), tmp_path / "model")
    (folder / "generation_config.json").write_text('{"repetition_penalty": 5.0}')
    replies = []
    for path in (models(), folder):
        infer.chat([f"--model_name_or_path={path}", "--prompt=hi", "--max_new_tokens=24"])
        replies.append(capsys.readouterr().out)
    assert replies[0] == replies[1] and replies[0].strip()


def test_regenerate_passes_weights_and_template_arguments_on(command, models, tmp_path):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "old", "weight": 0.5}]
    row = {"messages": messages, "chat_template_kwargs": {"effort": "high"}, "weight": 2}
    (tmp_path / "in.jsonl").write_text(json.dumps(row))
    settings = {"model_name_or_path": models(), "max_new_tokens": 1}
    command("regenerate", dataset=tmp_path / "in.jsonl", output=tmp_path / "out.jsonl", **settings)
    written = json.loads((tmp_path / "out.jsonl").read_text())
    assert written["messages"][1]["content"] != "old" and written["messages"][1].pop("is_cut")
    written["messages"][1]["content"] = "old"
    assert written == row


@pytest.mark.parametrize("is_random", [False, True])
def test_a_drafts_table_may_be_larger_than_the_targets(draft, command, models, target, data, is_random):
    larger = models("llama", vocab_size=320, pad_token_id=300)
    run = draft("standalone", draft_model_path=larger, draft_random_init=is_random, max_steps=1, save_steps=0)
    settings = {"model_name_or_path": target, "dataset": data / "val.jsonl", "max_new_tokens": 4, "json": True}
    for path in (larger, run.folder / "final"):
        assert command("speculate", draft_model_path=path, num_prompts=1, **settings)["identical"]


def test_a_model_that_ignores_the_cache_is_refused():
    with pytest.raises(UserError, match="rwkv model has no cache"):
        require_rollback(build_tiny("rwkv"))
