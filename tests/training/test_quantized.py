"""Training from quantised checkpoints, against plain models with the same values."""

import functools
import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import plain, quantized, tiny

import sft
from shardtune.errors import UserError
from shardtune.model.load import follow_4bit_checkpoint, load_config, load_pretrained
from shardtune.options.model import LoadOptions
from shardtune.options.parse import parse_options, spell_options
from shardtune.options.training import TrainingOptions
from shardtune.world import World

ROWS = tiny.make_rows(10)
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
SOURCES = {
    "fp8": (quantized.save_fp8, "qwen3", {}),
    "fp8 experts": (quantized.save_fp8, "moe", {}),
    "fp8 fused experts": (quantized.save_fp8, "moe", {"is_fused": True}),
    "fp8 with vision": (quantized.save_fp8, "hybrid_with_vision", {}),
    "mxfp4": (quantized.save_mxfp4, "sinks", {}),
    "nf4": (quantized.save_bitsandbytes, "qwen2", NF4 | {"llm_int8_skip_modules": ["lm_head", "o_proj"]}),
    "fp4 beside experts": (
        quantized.save_bitsandbytes,
        "moe",
        {"load_in_4bit": True, "bnb_4bit_quant_storage": "bfloat16"},
    ),
    "nf4 transposed": (quantized.save_bitsandbytes, "gpt2", NF4),
    "int8": (quantized.save_bitsandbytes, "llama", {"load_in_8bit": True}),
}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """sources(kind) is a quantised checkpoint's folder, and its plain twin's."""

    @functools.cache
    def save(kind):
        function, family, settings = SOURCES[kind]
        return function(family, tmp_path_factory.mktemp("source"), **settings)

    return save


def load(folder):
    return load_pretrained(LoadOptions(model_name_or_path=str(folder)))


def assert_is_plain(folder, twin):
    assert "quant" not in (folder / "config.json").read_text()
    weights = {name: weight for file in folder.glob("*.safetensors") for name, weight in load_file(file).items()}
    assert weights.keys() <= load_file(twin / "model.safetensors").keys()
    assert {weight.dtype for weight in weights.values()} == {torch.float32}


@pytest.mark.parametrize("kind", SOURCES)
def test_a_checkpoint_loads_as_its_plain_twin(sources, kind):
    if kind == "fp8 fused experts" and transformers.__version__.startswith("5.17."):
        with pytest.raises(UserError, match="transformers cannot undo"):
            load(sources(kind)[0])
        return
    model, twin = map(load, sources(kind))
    plain.assert_close(model.state_dict(), twin.state_dict(), 1e-6)
    assert list(map(type, model.modules())) == list(map(type, twin.modules()))
    assert all(weight.requires_grad for weight in model.parameters())
    assert "quantization" not in model.config.to_json_string()


@pytest.mark.parametrize(("kind", "num_ranks"), [("fp8 experts", 2), ("mxfp4", 1), ("nf4", 1)])
def test_full_training_has_the_twins_gradients_and_a_plain_export(train, sources, kind, num_ranks):
    folder, twin = sources(kind)
    run = train(num_ranks, model_name_or_path=folder, global_batch_size=10, save_steps=0, record_gradients=True)
    loss, gradients = plain.compute_gradients(twin, tiny.make_tokenizer(), ROWS)
    assert run.column("loss") == pytest.approx([loss], rel=1e-5)
    plain.assert_close(run.gradients[0], gradients)
    assert_is_plain(run.folder / "final", twin)
    plain.load(run.folder / "final")


@pytest.mark.parametrize(
    ("kind", "num_ranks", "reshard"), [("mxfp4", 2, "on"), ("nf4", 2, "on"), ("fp4 beside experts", 1, "off")]
)
def test_lora_has_the_twins_gradients_merges_and_resumes(train, sources, data, kind, num_ranks, reshard):
    if (kind, reshard) == ("nf4", "on") and torch.__version__ < "2.12":
        pytest.skip("FSDP cannot shard bytes")
    folder, twin = sources(kind)
    settings = {"model_name_or_path": folder, "lora": True, "reshard": reshard, "eval_dataset": data / "val.jsonl"}
    settings |= {"global_batch_size": 10, "num_train_epochs": 2, "save_steps": 1, "lora_init": "standard"}
    run = train(num_ranks, record_gradients=True, save_merged=True, **settings)
    assert run.config["options"]["load_in_4bit"] == (kind != "mxfp4")
    reference = peft.PeftModel.from_pretrained(plain.load(twin), run.folder / "step_1", is_trainable=True)
    plain.compute_loss(reference, tiny.make_tokenizer(), ROWS).backward()
    weights = reference.get_base_model().named_parameters()
    plain.assert_close(run.gradients[1], {name: weight.grad for name, weight in weights if weight.requires_grad})
    loss = plain.compute_loss(plain.load(run.folder / "merged"), tiny.make_tokenizer(), tiny.make_rows(3, seed=1))
    assert loss.item() == pytest.approx(run.metrics[-1]["eval_val_loss"], rel=1e-5)
    assert_is_plain(run.folder / "merged", twin)
    plain.assert_close(train(num_ranks, resume=run.folder / "step_1", **settings).weights(), run.weights(), 0)


@pytest.mark.parametrize(
    ("settings", "stays_packed"),
    [({}, True), ({"lora_init": "pissa"}, True), ({"load_in_4bit": False}, False)],
)
def test_a_4_bit_base_is_never_expanded_unless_asked(sources, defaults, settings, stays_packed):
    words = spell_options(defaults | {"model_name_or_path": sources("nf4")[0], "lora": True} | settings)
    options = follow_4bit_checkpoint(parse_options(TrainingOptions, words))
    weight = sft.load_model(options, World()).model.layers[0].mlp.up_proj.weight
    assert (weight.untyped_storage().nbytes() < weight.numel()) == options.load_in_4bit == stays_packed


@pytest.mark.parametrize("method", ["gptq", "awq", "compressed-tensors", "unheard-of"])
def test_another_format_is_refused_by_its_config(models, tmp_path, method):
    quantized.declare(folder := shutil.copytree(models(), tmp_path / "model"), {"quant_method": method})
    with pytest.raises(UserError, match=f"quantised by {method}, .* the 16-bit model"):
        load_config(LoadOptions(model_name_or_path=str(folder)))


def test_scales_that_were_not_applied_are_refused_on_every_rank(train, tmp_path):
    folder = quantized.save_fp8("llama", tmp_path, scale_suffix="_scale")[0]
    train(2, model_name_or_path=folder, fails="weight_scale is unused. Give the 16-bit model")


def test_a_text_models_own_settings_count(sources, tmp_path):
    folder = shutil.copytree(sources("fp8 with vision")[0], tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["quantization_config"] = config.pop("quantization_config")
    (folder / "config.json").write_text(json.dumps(config))
    plain.assert_close((model := load(folder)).state_dict(), load(sources("fp8 with vision")[1]).state_dict(), 1e-6)
    assert "quantization" not in model.config.to_json_string()
