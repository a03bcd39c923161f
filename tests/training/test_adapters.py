"""Adapters as peft saves them: each goes on training from peft's own loss, runs, and merges."""

import dataclasses
import json
import random
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file
from support import plain, tiny
from support.runs import read_weights

import infer
from shardtune.errors import UserError
from shardtune.inference.load import ServingOptions, load_trained
from shardtune.run.export.exporter import publish_checked

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ROWS = tiny.make_rows(3, seed=1)
TABLES, MARKERS = ["embed_tokens", "lm_head"], {"sample_format": "fourfourml"}


@dataclasses.dataclass
class Kind:
    family: str
    config: dict = dataclasses.field(default_factory=dict)
    also: tuple = ()  # targets beside q_proj
    saving: dict = dataclasses.field(default_factory=dict)
    num_tokens: int = 0  # that the base is resized to. The adapter's tokenizer has two more than the base's
    options: dict = dataclasses.field(default_factory=dict)


BARE = {"save_embedding_layers": False}
KINDS = {
    "whole_tables": Kind("llama", {"modules_to_save": TABLES}),
    "whole_tables_grown": Kind("llama_tied", {"modules_to_save": TABLES}, num_tokens=261),
    "whole_head_and_rows": Kind("llama_tied", {"modules_to_save": ["lm_head"]}, options={"lora_tokens": "a"}),
    "whole_embedding_and_rows": Kind("llama_tied", {"modules_to_save": ["embed_tokens"]}, options={"lora_tokens": "a"}),
    "head": Kind("llama_tied", also=("lm_head",), saving=BARE),
    "head_and_rows": Kind("llama_tied", also=("lm_head",), options={"lora_tokens": "<|im_end|>"}),
    "embedding": Kind("gemma2", also=("embed_tokens",)),
    "one_lora_for_both": Kind("llama_tied", {"ensure_weight_tying": True}, also=("embed_tokens",), num_tokens=261),
    "dora_tables": Kind("llama_tied", {"use_dora": True}, also=tuple(TABLES)),
    "grown_in_pickle": Kind("head_bias", saving={"safe_serialization": False}, num_tokens=261),
    "grown_with_spare_rows": Kind("llama", also=tuple(TABLES), num_tokens=264),
    "shrunk": Kind("padded", num_tokens=261),
    "rows_grown": Kind("llama_tied", {"trainable_token_indices": [260, 64, 259]}, num_tokens=261),
    "rows_apart": Kind("llama_tied", {"trainable_token_indices": {"embed_tokens": [65, 64], "lm_head": [66]}}),
    "rows_and_biases": Kind("head_bias", {"trainable_token_indices": [64], "bias": "all", "lora_bias": True}),
    "rows_falsely_tied": Kind("falsely_tied", {"trainable_token_indices": [64]}),
    "patterns": Kind("qwen2", {"target_modules": r".*\.1\..*_proj", "rank_pattern": {"up_proj": 5}, "use_rslora": True,
                               "alpha_pattern": {"q_proj": 3}, "bias": "lora_only"}),
    "olora_in_one_layer": Kind("llama", {"init_lora_weights": "olora", "layers_to_transform": [1]}),
    "replicated_layers": Kind("llama", {"layer_replication": [(0, 2), (1, 2)]}),
    "vision_tower": Kind("llava", {"task_type": None}),
}  # fmt: skip


@pytest.fixture(scope="module")
def bases(models, tmp_path_factory):
    falsely_tied = shutil.copytree(models(), tmp_path_factory.mktemp("bases") / "falsely_tied")
    config = json.loads((falsely_tied / "config.json").read_text())
    (falsely_tied / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    others = {"falsely_tied": falsely_tied, "padded": models("head_bias", vocab_size=272)}
    return lambda family: others.get(family) or models(family)


def save_adapter(base, folder, kind):
    """Return the loss of the adapter that is saved."""
    torch.manual_seed(0)
    model, tokenizer = plain.load(base), tiny.make_tokenizer()
    if kind.num_tokens:
        tokenizer.add_tokens(["abc", "de"])
        tokenizer.save_pretrained(folder)
        model.resize_token_embeddings(kind.num_tokens, mean_resizing=False)
    settings = {"r": 3, "task_type": "CAUSAL_LM", "target_modules": ["q_proj", *kind.also]} | kind.config
    model = peft.get_peft_model(model, peft.LoraConfig(**settings)).eval()
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    model.save_pretrained(folder, **kind.saving)
    return measure(model, tokenizer)


@torch.no_grad()
def measure(model, tokenizer):
    return pytest.approx(plain.compute_loss(model, tokenizer, ROWS).item(), rel=1e-5)


def measure_export(folder, base=None):
    """An adapter whose tables are not the size of its tokenizer needs its `base` resized by hand."""
    model = plain.load(folder) if base is None else peft.PeftModel.from_pretrained(base, folder).eval()
    return measure(model, transformers.AutoTokenizer.from_pretrained(folder))


def merge(adapter, target, *words):
    infer.main(["merge", "--model_name_or_path", str(adapter), "--output_dir", str(target), *words])
    return target


@pytest.fixture
def evaluated(train, data):
    settings = {"eval_dataset": data / "val.jsonl", "eval_on_start": True, "save_merged": True, "save_steps": 0}
    settings |= {"train_dataset": data / "val.jsonl", "lora_r": None, "max_steps": 1}
    return lambda num_ranks=1, **changes: train(num_ranks, **settings | changes)


@pytest.mark.parametrize("name", KINDS)
def test_an_adapter_of_pefts_runs_merges_and_goes_on_training(evaluated, bases, tmp_path, name):
    kind, adapter = KINDS[name], tmp_path / "adapter"
    loss = save_adapter(base := bases(kind.family), adapter, kind)
    tokenizer = transformers.AutoTokenizer.from_pretrained(adapter if kind.num_tokens else base)
    assert measure(load_trained(ServingOptions(model_name_or_path=str(adapter))), tokenizer) == loss.expected
    assert measure_export(merge(adapter, tmp_path / "merged")) == loss.expected

    settings = {"model_name_or_path": base, "init_adapter": adapter, "tokenizer_path": tokenizer.name_or_path}
    run = evaluated(1 + list(KINDS).index(name) % 2, **settings, **kind.options)
    first, last = run.column("eval_val_loss")
    assert first == loss and last != loss
    assert run.path["batching"] == "tree" or name == "replicated_layers"
    resized = plain.load(base) if name in ("shrunk", "grown_with_spare_rows") else None
    if resized:
        resized.resize_token_embeddings(kind.num_tokens)
    assert last == measure_export(run.folder / "final", resized) and last == measure_export(run.folder / "merged")


def test_one_lora_for_tied_tables_gets_the_gradient_of_both(evaluated, bases, tmp_path):
    save_adapter(bases("llama_tied"), tmp_path, Kind("llama_tied", {"ensure_weight_tying": True}, ("embed_tokens",)))
    _, expected = plain.compute_gradients(tmp_path, tiny.make_tokenizer(), ROWS)
    for own, other in ("AB", "BA"):
        expected[f"model.embed_tokens.lora_embedding_{own}.default"] += expected.pop(
            f"lm_head.lora_{other}.default.weight"
        ).T
    run = evaluated(
        2, model_name_or_path=bases("llama_tied"), init_adapter=tmp_path, global_batch_size=3, record_gradients=True
    )
    plain.assert_close(run.gradients[0], expected)


def draw_case(seed):
    """Every base meets a full run, a new LoRA and a continued one. The seed draws the rest."""
    generator = random.Random(seed)
    family = ["llama", "llama_tied", "falsely_tied", "padded"][seed % 4]
    tokens = generator.choice([MARKERS, MARKERS, {}])
    if seed // 4 % 3 == 0:
        return family, None, tokens
    tokens = tokens | generator.choice([{}, {"lora_tokens": "a,<|im_end|>"}])
    if seed // 4 % 3 == 1:
        start = generator.choice(["standard", "olora", "pissa"])
        targets = generator.choice([None, "q_proj,v_proj"])
        return family, None, tokens | {"lora": True, "lora_r": 3, "lora_init": start, "lora_target_modules": targets}
    also, whole = generator.choice(
        [((), TABLES), ((), ["lm_head"]), (("lm_head",), None), (("embed_tokens",), ["lm_head"]), ((), None)]
    )
    return family, Kind(family, {"modules_to_save": whole}, also), tokens


@pytest.mark.parametrize("seed", range(12))
def test_final_and_merged_reload_to_the_trained_loss(evaluated, bases, tmp_path, seed):
    family, kind, options = draw_case(seed)
    if kind:
        save_adapter(bases(family), tmp_path, kind)
        options = options | {"lora": True, "init_adapter": tmp_path}
    is_lora = "lora" in options
    run = evaluated(1 + (seed + seed // 4) % 2, model_name_or_path=bases(family), save_merged=is_lora, **options)
    first, last = run.column("eval_val_loss")
    assert abs(first - last) > 0.01
    for folder in ("final", "merged") if is_lora else ("final",):
        assert last == measure_export(run.folder / folder), folder


def test_a_head_that_the_config_calls_tied_is_kept(train, bases):
    run = train(model_name_or_path=bases("falsely_tied"), dry_run=True, **MARKERS)
    head = run.weights()["lm_head.weight"]
    assert len(head) == 262 and torch.equal(head[:259], read_weights(bases("falsely_tied"))["lm_head.weight"])
    assert "which is kept" in run.output
    assert not json.loads((run.folder / "final/config.json").read_text())["tie_word_embeddings"]


def test_merged_tables_stay_tied_while_they_are_equal(bases, tmp_path):
    for name, is_tied in (("rows_grown", True), ("head", False)):
        save_adapter(bases("llama_tied"), tmp_path / name, KINDS[name])
        merged = merge(tmp_path / name, tmp_path / f"{name}_merged")
        assert json.loads((merged / "config.json").read_text())["tie_word_embeddings"] == is_tied
        assert ("lm_head.weight" in read_weights(merged)) != is_tied


UP = "base_model.model.model.layers.0.self_attn.q_proj.lora_B.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({UP.replace("layers", "language_model.layers"): torch.ones(32, 3)}, "which has no place"),
        ({UP: None}, "it lacks"),
        ({"base_model.model.model.norm.weight": None}, "it lacks"),
        ({UP: torch.ones(16, 3)}, "size mismatch"),
        ({UP: torch.full((32, 3), torch.nan)}, "is not finite"),
    ],
)
def test_an_adapter_that_does_not_fit_is_never_the_bare_base(train, bases, tmp_path, capsys, change, message):
    save_adapter(bases("llama"), tmp_path, Kind("llama", {"modules_to_save": ["model.norm"]}))
    weights = {key: weight.clone() for key, weight in (read_weights(tmp_path) | change).items() if weight is not None}
    save_file(weights, tmp_path / "adapter_model.safetensors")
    train(2, init_adapter=tmp_path, fails=message)
    with pytest.raises(SystemExit):
        infer.main(["chat", "--model_name_or_path", str(tmp_path), "--prompt", "hi"])
    assert message in capsys.readouterr().err


def test_mistakes_in_merging(bases, tmp_path, capsys):
    save_adapter(bases("llama"), tmp_path / "biased", Kind("llama", {"lora_bias": True}))
    for source, target, message in (
        (bases("llama"), tmp_path / "new", "has no adapter_config.json"),
        (tmp_path / "biased", tmp_path, "already exists"),
        (tmp_path / "biased", tmp_path / "new", "lora_bias cannot be merged"),
    ):
        with pytest.raises(SystemExit):
            merge(source, target)
        assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["biased"]


def test_an_adapter_that_names_no_base_needs_base_model(bases, tmp_path, capsys):
    loss = save_adapter(bases("llama"), tmp_path, Kind("llama"))
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    (tmp_path / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": None}))
    with pytest.raises(SystemExit):
        merge(tmp_path, tmp_path / "merged")
    assert "Give it as --base_model" in capsys.readouterr().err
    assert measure_export(merge(tmp_path, tmp_path / "merged", "--base_model", str(bases("llama")))) == loss.expected


def test_an_export_that_overflows_is_not_published(train, models, tmp_path):
    source = shutil.copytree(models(), tmp_path / "model")
    weights = {key: weight.clone() for key, weight in read_weights(source).items()}
    weights["model.embed_tokens.weight"][200, 0] = 1e6
    save_file(weights, source / "model.safetensors")
    settings = {"model_name_or_path": source, "save_dtype": "fp16", "dry_run": True}
    run = train(2, **settings, fails="model.embed_tokens.weight has values that are not finite")
    assert not list(run.folder.glob("*final*"))
    run = train(**settings, lora=True, save_merged=True, fails="merged was not saved")
    assert not list(run.folder.glob("*merged*"))


def test_an_export_that_lacks_a_tensor_is_not_published(tmp_path):
    def write(folder):
        save_file({"kept": torch.ones(2), "bound": torch.tensor(torch.inf)}, folder / "model.safetensors")
        return {folder: {"kept": torch.ones(2), "bound": torch.ones(()), "lost": torch.ones(3)}}

    with pytest.raises(UserError, match="lack 3 values, in tensors such as lost"):
        publish_checked(tmp_path / "final", write, 0)
    assert not list(tmp_path.iterdir())
