"""A generated reply is that prompt's own: whatever shares its batch, and whatever the base's generation config says."""

import copy
import json

import numpy as np
import peft
import pytest
import torch
import transformers
from support import tiny

import infer
from benchmarks.tiny_configs import build_tiny
from shardtune.data.tokenizer import make_chat_format
from shardtune.inference.decoding import can_batch, decode_reply, generate
from shardtune.inference.sampler import Sampler
from shardtune.model.token_losses import TokenLosses
from shardtune.options.data import DataOptions
from shardtune.options.parse import spell_options
from shardtune.world import World

STOP = 258


def draw_prompts(*lengths):
    random = np.random.RandomState(0)
    return [random.randint(20, 250, length).tolist() for length in lengths]


@torch.no_grad()
def decode_plainly(model, prompt, count):
    """One token at a time, without `generate` or a cache."""
    model, ids = copy.deepcopy(model).eval(), list(prompt)
    while len(ids) < len(prompt) + count and ids[-1] != STOP:
        ids.append(int(model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
    return ids[len(prompt) :]


def reply_in_batches(model, prompts, count):
    chat_format = make_chat_format(tiny.make_tokenizer(), DataOptions())
    sampler = Sampler(TokenLosses(model, None, torch.float32, World()), chat_format, count, temperature=0)
    return [reply for (reply,) in sampler.sample(prompts)]


@pytest.mark.parametrize(
    ("family", "longest"), [("gpt2", 254), ("long_rope", 90), ("rwkv", 40), ("bart", 40), ("hybrid", 40)]
)
def test_a_reply_in_a_batch_is_the_reply_alone(family, longest):
    model = tiny.build_model(family) if family in tiny.FAMILIES else build_tiny(family)
    model.generation_config.eos_token_id = STOP
    prompts, chat_format = draw_prompts(9, longest, 9, 20), make_chat_format(tiny.make_tokenizer(), DataOptions())
    expected = [decode_plainly(model, prompt, min(6, 256 - len(prompt))) for prompt in prompts]
    assert reply_in_batches(model, prompts, 6) == [decode_reply(ids, [STOP], chat_format) for ids in expected]


def test_dynamic_rope_forgets_the_prompts_before():
    model, prompts = tiny.build_model("dynamic_rope"), draw_prompts(200, 90, 10)
    alone = [reply_in_batches(copy.deepcopy(model), [prompt], 8)[0] for prompt in prompts]
    assert reply_in_batches(model, prompts, 8) == alone


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_only_models_that_mind_their_padding_are_batched(dtype):
    assert all(can_batch(tiny.build_model(family).to(dtype).eval(), [STOP]) for family in ("llama", "gpt2", "moe"))
    assert not any(can_batch(build_tiny(family).to(dtype), [STOP]) for family in ("rwkv", "bart", "recurrent_gemma"))


@pytest.mark.parametrize("is_adapted", [False, True])
def test_the_bases_generation_config_changes_nothing_and_is_kept(is_adapted):
    model, (prompt,) = tiny.build_model("llama").eval(), draw_prompts(9)
    expected = decode_plainly(model, prompt, 12)
    model.generation_config = config = transformers.GenerationConfig(
        num_beams=3, num_return_sequences=2, no_repeat_ngram_size=1, repetition_penalty=5.0, min_length=50,
        suppress_tokens=expected[:2], bad_words_ids=[expected[2:4]], forced_eos_token_id=7, stop_strings=["a"],
        sequence_bias=[[[9], 50.0]], return_dict_in_generate=True, do_sample=True, top_k=2, eos_token_id=STOP,
    )  # fmt: skip
    settings = config.to_dict()
    if is_adapted:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM"))
    assert [generate(model, [prompt], [STOP], 12) for _ in range(2)] == [[expected]] * 2
    assert model.generation_config.to_dict() == settings


@pytest.mark.parametrize("temperature", [0, 1])
def test_regenerate_writes_the_same_in_any_batches_and_parts(models, tmp_path, temperature):
    questions = ["a" * 233, "b", "b", "c" * 30]
    rows = [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": "."}]} for q in questions]
    settings = {"model_name_or_path": models("gpt2"), "dataset": tiny.write_rows(tmp_path / "rows.jsonl", rows)}
    settings |= {"max_new_tokens": 12, "temperature": temperature, "seed": 1}
    for size in (1, 4):
        own = {"batch_size": size, "part_rows": size, "output": tmp_path / f"{size}.jsonl"}
        infer.main(["regenerate", *spell_options(settings | own)])
    alone, batched = (
        [json.loads(line) for line in (tmp_path / f"{size}.jsonl").read_bytes().splitlines()] for size in (1, 4)
    )
    assert alone == batched and (alone[1] == alone[2]) == (temperature == 0)


def test_regenerate_cuts_no_reply_unasked(models, tmp_path, capsys):
    rows = [{"messages": [{"role": "user", "content": "a" * 233}, {"role": "assistant", "content": "Its own."}]}]
    settings = {"model_name_or_path": models("gpt2"), "dataset": tiny.write_rows(tmp_path / "rows.jsonl", rows)}
    infer.main(["regenerate", *spell_options(settings | {"output": tmp_path / "out.jsonl"})])
    assert [json.loads((tmp_path / "out.jsonl").read_text())] == rows
    assert "1 kept as they were, since the model's own did not end" in capsys.readouterr().err
