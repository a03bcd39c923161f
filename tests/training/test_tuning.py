"""Epochs as the unit, Muon, DoRA and whole modules on 4 bits, freezing, and tokens of one's own.

test_recipes.py compares whole runs under these options with a plain loop.
"""

import json

import peft
import pytest
import torch
import transformers
from support import faults, groups, muon, plain, quantized, tiny

import sft
import shardtune.api as st
from shardtune.data.tokenizer import make_chat_format
from shardtune.errors import UserError
from shardtune.model.footprint import Footprint
from shardtune.model.kernels.quantize import round_weights
from shardtune.model.lora.targets import freeze_weights
from shardtune.options.parse import spell_options

ROWS, HELD_OUT = tiny.make_rows(10), tiny.make_rows(3, seed=1)


def parse(**settings):
    return st.parse_options(
        st.TrainingOptions, spell_options({"model_name_or_path": "m", "train_dataset": "d"} | settings)
    )


def list_saved_steps(run):
    return sorted(int(path.name[5:]) for path in run.folder.glob("step_*"))


@pytest.mark.parametrize("streaming", [False, True])
def test_by_epochs_a_run_evaluates_and_saves_at_each_end_and_last(train, data, streaming):
    settings = {"eval_dataset": data / "val.jsonl", "global_batch_size": 5, "num_train_epochs": 3, "max_steps": 5}
    run = train(eval_strategy="epoch", save_strategy="epoch", save_total_limit=9, streaming=streaming, **settings)
    assert [row["step"] for row in run.metrics if "eval_val_loss" in row] == list_saved_steps(run) == [2, 4, 5]


def test_a_scorer_takes_the_options_and_without_strategies_only_exports(train, tmp_path):
    rows = tiny.write_rows(tmp_path / "groups.jsonl", groups.make_rows([2, 3]))
    settings = {"script": "decide", "train_dataset": rows, "eval_dataset": rows, "lora": True, "use_dora": True}
    settings |= {"eval_strategy": "no", "save_strategy": "no", "save_steps": 1, "optim": "muon"}
    run = train(freeze_parameters="q_proj", lora_modules_to_save="norm", **settings)
    assert not list_saved_steps(run) and not any(key.startswith("eval") for row in run.metrics for key in row)
    assert "--save_steps has no effect" in run.output and "base_model.model.model.norm.weight" in run.weights()
    moved = {key.split(".")[-3] for key, weight in run.weights().items() if "lora_B" in key and weight.any()}
    assert "k_proj" in moved and "q_proj" not in moved
    train(lora_modules_to_save="lm_head", fails="A scorer's head always trains", **settings)


@pytest.mark.parametrize("mesh_shape", [(1,), (2,), (2, 1)])
def test_muon_on_shards_is_torchs_on_whole_weights(ranks, mesh_shape):
    for errors in ranks[torch.Size(mesh_shape).numel()].call(muon.measure_errors, mesh_shape):
        assert max(errors.values()) < 1e-5, errors


def test_muon_on_experts_resumes_on_another_number_of_ranks(train, models):
    settings = {"model_name_or_path": models("moe"), "optim": "muon", "num_train_epochs": 2, "global_batch_size": 10}
    run = train(2, save_steps=1, faults=[(faults.save_only_at, 1)], **settings)
    (saved,) = json.loads((run.folder / "step_1/state/state.json").read_text())["optimizers"]
    by_muon = {name.split(".", 3)[3] for name, state in saved["state"].items() if list(state) == ["momentum_buffer"]}
    assert {"mlp.experts.down_proj", "self_attn.q_proj.weight"} <= by_muon and len(by_muon) == 7
    resumed, middle = train(1, resume=run.folder / "step_1", save_steps=0, **settings), run.weights("step_1")
    changes = [{name: weight - middle[name] for name, weight in each.weights().items()} for each in (resumed, run)]
    plain.assert_close(*changes, 0.05)  # a gradient's last bit can turn a rounding to bf16


@pytest.mark.parametrize("is_packed", [False, True], ids=["16 bits", "4 bits"])
def test_dora_and_a_whole_layer_on_4_bits_are_pefts_on_the_rounded_base(train, models, data, tmp_path, is_packed):
    if is_packed:
        folder, twin = quantized.save_bitsandbytes("qwen2", tmp_path, load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = plain.load(twin if is_packed else (folder := models("qwen2")))
    if not is_packed:
        for layer in base.model.layers:
            whole = layer.self_attn.o_proj.weight.clone()
            round_weights(layer, torch.device("cpu"), True)
            layer.self_attn.o_proj.weight.data = whole.detach()
    settings = {"model_name_or_path": folder, "eval_dataset": data / "val.jsonl", "eval_on_start": True, "lora": True}
    settings |= {
        "load_in_4bit": True,
        "use_dora": True,
        "lora_modules_to_save": "o_proj",
        "global_batch_size": 10,
        "lora_init": "standard",
    }
    run = train(1 + is_packed, record_gradients=True, save_merged=True, save_epochs=True, save_steps=0,
                num_train_epochs=2, **settings)  # fmt: skip
    tokenizer, losses = tiny.make_tokenizer(), run.column("eval_val_loss")
    assert plain.compute_loss(base, tokenizer, HELD_OUT).item() == pytest.approx(losses[0], rel=1e-5)
    reference = peft.PeftModel.from_pretrained(base, run.folder / "epoch_1", is_trainable=True)
    plain.compute_loss(reference, tokenizer, ROWS).backward()
    weights = reference.get_base_model().named_parameters()
    plain.assert_close(run.gradients[1], {name: weight.grad for name, weight in weights if weight.requires_grad})
    merged = plain.load(run.folder / "merged")
    assert plain.compute_loss(merged, tokenizer, HELD_OUT).item() == pytest.approx(losses[-1], rel=1e-5)


def test_dora_starts_as_a_16_bit_base_is(train, models, data):
    folder = models("llama", torch.bfloat16)
    settings = {"model_name_or_path": folder, "eval_dataset": data / "val.jsonl", "eval_on_start": True}
    run = train(lora=True, use_dora=True, use_rslora=True, dry_run=True, **settings)
    loss = plain.compute_loss(plain.load(folder), tiny.make_tokenizer(), HELD_OUT)
    assert run.column("eval_val_loss") == [pytest.approx(loss.item(), rel=1e-5)]


def test_a_whole_module_is_named_so_that_no_tower_takes_it(train, models, data):
    settings = {"model_name_or_path": models("hybrid_with_vision"), "eval_dataset": data / "val.jsonl", "max_steps": 1}
    run = train(lora=True, lora_modules_to_save="norm", save_steps=0, **settings)
    loss = plain.compute_loss(plain.load(run.folder / "final"), tiny.make_tokenizer(), HELD_OUT)
    assert loss.item() == pytest.approx(run.column("eval_val_loss")[0], rel=1e-5)


@pytest.mark.parametrize(("family", "lora"), [("llama", False), ("llama_tied", True)])
def test_a_model_learns_its_own_tokens_and_stops_at_the_end_token(train, models, tmp_path, family, lora):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"txt": "ab<go>"}])
    settings = {"model_name_or_path": models(family), "train_dataset": rows, "save_steps": 0, "eos_token": "<stop>"}
    run = train(lora=lora, save_merged=lora, added_tokens="<go>,<x>", num_train_epochs=25, learning_rate=0.02,
                lora_init="standard", **settings)  # fmt: skip
    assert "only plain text teaches the model to write <stop>" in run.output
    folder = run.folder / ("merged" if lora else "final")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    output = plain.load(folder).generate(**tokenizer("a", return_tensors="pt"), max_new_tokens=9)
    assert tokenizer.convert_ids_to_tokens(output[0]) == ["a", "b", "<go>", "<stop>"]
    if lora:
        settings |= {"init_adapter": run.folder / "final", "eval_dataset": rows, "eval_on_start": True, "dry_run": True}
        loss = plain.compute_loss(plain.load(run.folder / "final"), tokenizer, [{"txt": "ab<go>"}]).item()
        assert train(added_tokens="<go>,<x>", **settings).column("eval_rows_loss") == [pytest.approx(loss, abs=1e-5)]
        train(
            added_tokens="<x>,<go>", tokenizer_path=models(family), fails="has <go> where this run has <x>", **settings
        )


def test_a_template_writes_the_new_end_token_and_a_chat_may_hold_added_ones():
    options = parse(eos_token="<|endoftext|>", added_tokens="<go>,<|im_start|>")
    chat_format = make_chat_format(
        tiny.make_tokenizer(tiny.CHATML.replace("'<|im_end|>\\n'", "eos_token + '\\n'")), options
    )
    assert (chat_format.stop_token_ids, chat_format.added_token_ids, chat_format.warning) == ([256], [259], None)
    assert chat_format.named_token_ids == (256, 259, 257)
    assert chat_format.text.special == {"<|endoftext|>", "<|im_start|>", "<|im_end|>"}
    same, usual = (make_chat_format(tiny.make_tokenizer(), each) for each in (parse(eos_token="<|im_end|>"), parse()))
    assert same.fingerprint == usual.fingerprint != chat_format.fingerprint and not same.named_token_ids


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", {"freeze_parameters": "mlp,attn_norm"}, "attn_norm matches no weight.*layers.N.mlp.up_proj"),
        ("llama", {"unfrozen_parameters": "("}, "no regular expression"),
        ("llama", {"freeze_parameters": "."}, "has the rows of tokens"),
        ("llama_tied", {"freeze_parameters": "lm_head"}, "embed_tokens.weight would be frozen"),
        ("llama", {"lora": True, "freeze_parameters": "lora"}, "Every weight is frozen"),
        ("llama", {"lora": True, "unfrozen_parameters": "lm_head"}, "--lora_modules_to_save"),
        ("llama", {"lora": True, "lora_modules_to_save": "lm_head,embed_token"}, "Did you mean embed_tokens"),
        ("moe", {"lora": True, "use_dora": True}, "its layer for fused experts"),
        ("llama", {"eval_strategy": "no", "keep_best": True}, "--keep_best follows the evaluations"),
        ("llama", {"eos_token": ""}, "--eos_token is blank"),
    ],
)
def test_what_cannot_work_is_refused(family, settings, message):
    with pytest.raises(UserError, match=message):
        options = parse(**settings)
        model = sft.add_lora(tiny.build_model(family), options)
        freeze_weights(model, [258], options.freeze_parameters, options.unfrozen_parameters)


def test_under_rslora_experts_of_another_rank_keep_the_scale():
    model = sft.add_lora(tiny.build_model("moe"), parse(lora=True, use_rslora=True, lora_r=16, lora_expert_r=2))
    layers = [module for module in model.modules() if isinstance(module, peft.tuners.lora.LoraLayer)]
    assert {(layer.r["default"], round(layer.scaling["default"], 9)) for layer in layers} == {(16, 8), (2, 8)}


def test_the_estimate_counts_frozen_weights_and_muons_one_moment(models, capsys):
    sft.main(spell_options({"model_name_or_path": models(), "estimate": True, "unfrozen_parameters": "lm_head"}))
    assert f"{tiny.VOCABULARY * 32:,} trainable" in capsys.readouterr().out
    model, options = tiny.build_model("llama"), parse(optim="muon", unfrozen_parameters="_proj")
    freeze_weights(model, (), options.freeze_parameters, options.unfrozen_parameters)
    assert Footprint(model, options, torch.bfloat16, "cuda").adam_bytes == 4


def test_experts_that_train_whole_get_neither_an_adapter_nor_4_bits(train, models):
    settings = {"model_name_or_path": models("moe"), "lora": True, "lora_modules_to_save": "mlp"}
    train(fails="Add --lora_target_parameters none", **settings)
    train(fails="Add --quantize_experts false", lora_target_parameters="none", load_in_4bit=True, **settings)
