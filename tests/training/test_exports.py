"""Loading, LoRA's targets and starts, and what comes out."""

import json
import shutil
import subprocess
import sys

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import plain, tiny
from support.ranks import ROOT
from support.runs import read_weights

LORA = {"lora": True, "lora_init": "standard", "save_merged": True}
MARKERS = {"sample_format": "fourfourml"}
EXPORTS = {
    "full": ("llama", {}),
    "full_tied_offloaded": ("llama_tied", {"cpu_offload": "on"}),
    "full_markers": ("llama_tied", MARKERS),
    "full_experts": ("moe", {}),
    "full_overridden": ("mistral", {"config_overrides": {"sliding_window": 9, "rope_theta": 50.0}}),
    "full_vision": ("llava", {}),
    "full_text_of_vision": ("hybrid_with_vision", {}),
    "lora_dropout": ("qwen2", LORA | {"lora_dropout": 0.1}),
    "olora": ("llama", LORA | {"lora_init": "auto", "reshard": "on"}),
    "olora_wider_than_the_model": ("llama", LORA | {"lora_init": "olora", "lora_r": None}),
    "olora_transposed": ("gpt2", LORA | {"lora_init": "olora", "cpu_offload": "on"}),
    "olora_experts": ("moe", LORA | {"lora_init": "olora", "lora_dropout": 0.1}),
    "pissa": ("qwen3", LORA | {"lora_init": "pissa"}),
    "lora_markers": ("llama", LORA | MARKERS),
    "olora_markers_tied_scaled": ("gemma2", LORA | MARKERS | {"lora_init": "olora"}),
    "lora_markers_head_bias": ("head_bias", LORA | MARKERS),
    "lora_vision": ("llava", LORA),
    "lora_text_of_vision": ("hybrid_with_vision", LORA),
}


@pytest.fixture(scope="module")
def exports(train, models, data):
    """Train each case, then load every export in one new process that never imports shardtune."""
    runs = {
        name: train(2, model_name_or_path=models(family), eval_dataset=data / "val.jsonl", eval_on_start=True,
                    global_batch_size=5, eval_steps=9, save_steps=0, **settings)
        for name, (family, settings) in EXPORTS.items()
    }  # fmt: skip
    folders = [
        str(path) for run in runs.values() for path in (run.folder / "final", run.folder / "merged") if path.exists()
    ]
    command = [sys.executable, ROOT / "tests/support/plain.py", data / "val.jsonl", *folders]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return runs, json.loads(result.stdout)


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_reproduces_the_eval_loss(exports, name):
    run, losses = exports[0][name], exports[1]
    first, last = run.column("eval_val_loss")
    assert abs(first - last) > 0.01
    for folder in ("final", "merged") if "lora" in EXPORTS[name][1] else ("final",):
        assert losses[str(run.folder / folder)] == pytest.approx(last, rel=1e-5)


@pytest.mark.parametrize("name", ["olora", "olora_wider_than_the_model", "olora_transposed", "pissa"])
def test_olora_and_pissa_start_from_the_same_model(exports, models, name):
    run, base = exports[0][name], plain.load(models(EXPORTS[name][0]))
    expected = plain.compute_loss(base, tiny.make_tokenizer(), tiny.make_rows(3, seed=1)).item()
    assert run.metrics[0]["eval_val_loss"] == pytest.approx(expected, rel=1e-5)
    rank = json.loads((run.folder / "final/adapter_config.json").read_text())["r"]
    assert rank == 2 * run.config["options"]["lora_r"] and f"exported at rank {rank}" in run.output


@pytest.mark.parametrize("method", ["olora", "pissa"])
def test_starting_factors_are_pefts(train, models, method):
    run = train(lora=True, lora_init=method, max_steps=1)
    start = load_file(run.folder / "step_1/state/lora_start.safetensors")
    config = peft.LoraConfig(r=3, lora_alpha=32, target_modules=["up_proj"], init_lora_weights=method)
    layer, name = (
        peft.get_peft_model(plain.load(models()), config).model.model.layers[1].mlp.up_proj,
        "model.layers.1.mlp.up_proj",
    )
    torch.testing.assert_close(start[f"{name}.A"], layer.lora_A["default"].weight)
    torch.testing.assert_close(start[f"{name}.B"], layer.lora_B["default"].weight)


def test_a_small_olora_change_survives_16_bits(train):
    def measure_change(dtype):
        weights = train(lora=True, lora_init="olora", learning_rate=1e-5, save_dtype=dtype).weights()
        down, up = (
            weights[f"base_model.model.model.layers.0.mlp.up_proj.lora_{factor}.weight"].double() for factor in "AB"
        )
        return {"change": up @ down}

    plain.assert_close(measure_change("bf16"), measure_change("fp32"), tolerance=0.01)


def test_keys_and_shapes_are_exact(exports, models):
    for name in ("full", "full_tied_offloaded", "full_experts", "full_vision"):
        source, saved = read_weights(models(EXPORTS[name][0])), exports[0][name].weights()
        assert {key: value.shape for key, value in saved.items()} == {key: value.shape for key, value in source.items()}
    adapter = exports[0]["lora_dropout"].weights()
    assert len(adapter) == 28
    assert adapter["base_model.model.model.layers.1.mlp.up_proj.lora_A.weight"].shape == (3, 32)


def test_a_vision_tower_is_kept_as_it_was(exports, models):
    source, saved = read_weights(models("llava")), exports[0]["full_vision"].weights()
    for key, value in source.items():
        assert torch.equal(saved[key], value) == ("vision" in key or "projector" in key), key
    assert not any("vision" in key for key in exports[0]["lora_vision"].weights())


def test_the_export_has_the_sources_type_unless_told(train, models):
    source = models("llama", torch.bfloat16)
    for save_dtype, expected in ((None, "bfloat16"), ("fp16", "float16")):
        run = train(model_name_or_path=source, save_dtype=save_dtype, max_steps=1)
        assert {str(weight.dtype) for weight in run.weights().values()} == {f"torch.{expected}"}
        assert json.loads((run.folder / "final/config.json").read_text())["dtype"] == expected


@pytest.mark.parametrize("family", ["llama", "llama_tied"])
def test_token_rows_get_the_gradient_of_full_tables(train, models, family):
    run = train(
        2,
        model_name_or_path=models(family),
        lora=True,
        lora_init="standard",
        lora_tokens="a,<|im_end|>",
        global_batch_size=10,
        record_gradients=True,
    )
    _, full = plain.compute_gradients(models(family), tiny.make_tokenizer(), tiny.make_rows(10))
    ids = tiny.make_tokenizer().convert_tokens_to_ids(["a", "<|im_end|>"])
    tables = {"token_rows.input_rows": "model.embed_tokens.weight", "token_rows.output_rows": "lm_head.weight"}
    expected = {name: full[table][ids] for name, table in tables.items() if table in full}
    plain.assert_close({name: value for name, value in run.gradients[0].items() if "token_rows" in name}, expected)
    assert run.path["loss"] == "chunked"


@pytest.mark.parametrize("kind", ["new", "never_trained"])
def test_chat_tokens_are_learnt_under_lora_and_end_the_turn(train, models, tmp_path, kind):
    source = shutil.copytree(models("llama_tied"), tmp_path / "model")
    if kind == "never_trained":
        weights = read_weights(source)
        weights["model.embed_tokens.weight"][257:] = 1e-3
        save_file(weights, source / "model.safetensors")
    question = [{"role": "user", "content": "hi"}]
    rows = tiny.write_rows(tmp_path / "t.jsonl", [{"messages": [*question, {"role": "assistant", "content": "ok"}]}])
    run = train(
        model_name_or_path=source,
        train_dataset=rows,
        lora=True,
        lora_r=8,
        num_train_epochs=80,
        learning_rate=2e-2,
        lr_scheduler_type="linear",
        sample_format="fourfourml" if kind == "new" else "auto",
    )
    assert ("<|end|>" if kind == "new" else "<|im_start|> <|im_end|>") in run.output

    final = run.folder / "final"
    tokenizer, config = (
        transformers.AutoTokenizer.from_pretrained(final),
        transformers.GenerationConfig.from_pretrained(final),
    )
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    reply = plain.load(final).generate(**prompt, eos_token_id=config.eos_token_id, max_new_tokens=9)[
        0, prompt["input_ids"].size(1) :
    ]
    assert tokenizer.decode(reply) == ("ok<|end|>" if kind == "new" else "ok<|im_end|>")


def test_init_adapter_starts_from_the_trained_weights(train, exports, models, data):
    earlier = exports[0]["olora_markers_tied_scaled"]
    settings = {"init_adapter": earlier.folder / "final", "model_name_or_path": models("gemma2"), "lora_r": None}
    run = train(2, eval_dataset=data / "val.jsonl", eval_on_start=True, **settings, **MARKERS)
    assert run.metrics[0]["eval_val_loss"] == pytest.approx(earlier.column("eval_val_loss")[-1], rel=1e-5)
    train(**settings, tokenizer_path=models("gemma2"), fails="has tokens that this run lacks")
    train(**settings | {"lora_r": 5}, **MARKERS, fails="--lora_r 5 contradicts")
    train(model_name_or_path=earlier.folder / "final", fails="is an adapter")


def test_a_target_that_matches_nothing_lists_the_layers(train):
    run = train(2, lora=True, lora_target_modules="q_proj,qkv_proj", fails="qkv_proj, which matches nothing")
    assert "down_proj, gate_proj, k_proj" in run.error


def test_lora_reaches_linear_attention_and_says_so(exports):
    assert "1 in_proj_qkv" in exports[0]["lora_text_of_vision"].output


def test_an_unfilled_weight_is_fatal(train, models, tmp_path):
    source = shutil.copytree(models(), tmp_path / "model")
    weights = read_weights(source)
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file(weights, source / "model.safetensors")
    train(2, model_name_or_path=source, fails="model.layers.1.mlp.up_proj.weight")
    train(config_overrides={"intermediate_size": 64}, fails="in other shapes")


def test_an_invalid_generation_config_is_repaired(train, models, tmp_path):
    source = shutil.copytree(models(), tmp_path / "model")
    inherited = {"do_sample": False, "temperature": 0.6, "repetition_penalty": 1.1, "eos_token_id": 256}
    (source / "generation_config.json").write_text(json.dumps(inherited))
    run = train(model_name_or_path=source, max_steps=1)
    saved = json.loads((run.folder / "final/generation_config.json").read_text())
    assert "temperature" not in saved and "temperature" in run.output
    assert (saved["repetition_penalty"], saved["eos_token_id"]) == (1.1, [258, 256])


def test_mistakes_about_the_model(train, models, tmp_path):
    train(2, model_name_or_path=tmp_path / "nowhere", fails="nowhere is not a folder: it does not exist")
    train(config_overrides={"hiden_act": "gelu"}, fails="Did you mean hidden_act?")
    train(model_name_or_path=models("gpt2", max_position_embeddings=64), max_length=1024, fails="Set --max_length 64")
