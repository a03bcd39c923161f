"""Option parsing, and the presets."""

import pytest
from support.ranks import ROOT

from docs import write_options
from shardtune.errors import UserError
from shardtune.model.files import needs_download
from shardtune.options.files import EncryptOptions
from shardtune.options.parse import option_values, parse_options
from shardtune.options.training import TrainingOptions

REQUIRED = ["--model_name_or_path", "m", "--train_dataset", "a.jsonl,b/*.jsonl"]


def parse(*words):
    return parse_options(TrainingOptions, [*REQUIRED, *map(str, words)])


def test_released_names_keep_their_defaults():
    expected = {
        "tokenizer_path": None, "eval_dataset": [], "max_length": 2**17, "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 4, "per_device_eval_batch_size": 2, "num_train_epochs": 1, "max_steps": None,
        "learning_rate": 1e-5, "weight_decay": 0, "max_grad_norm": 1, "lr_scheduler_type": "constant_with_warmup",
        "warmup_steps": 15, "seed": 3407, "eval_steps": None, "save_steps": None, "sample_format": "auto",
        "no_mask": False, "attn_impl": "auto", "report_to": "wandb", "fp16": False, "lora": False, "lora_r": 128,
        "lora_alpha": 32, "lora_dropout": 0.05, "askpass": False, "output_dir": "outputs", "save_path": "final",
        "batching": "auto", "liger": "auto", "dtype": "auto", "cpu_offload": "auto", "lora_init": "olora",
        "activation_checkpointing": "auto", "save_merged": False, "save_total_limit": 2, "mask_mode": 0,
        "logging_steps": 1, "trust_remote_code": False, "resume": False, "train_dataset": ["a.jsonl", "b/*.jsonl"],
    }  # fmt: skip
    values = option_values(parse())
    assert {name: values[name] for name in expected} == expected


def test_the_command_line_wins_over_the_file_over_the_default(tmp_path):
    path = tmp_path / "run.yaml"
    path.write_text(
        "learning-rate: 3e-4\nlora: yes\nseed: 1\ncpu_offload: on\nrun_name: 007\nmax_steps:\n"
        "eval_dataset: [x.jsonl, y.jsonl]\nconfig_overrides: {a: 1e6, b: '1e6'}\n"
    )
    options = parse(
        "--config", path, "--seed=2", "--lora", "false", "--lora-r", 4, "--activation_checkpointing", 1, "--resume"
    )
    assert (options.learning_rate, options.lora, options.seed, options.lora_r) == (3e-4, False, 2, 4)
    assert (options.cpu_offload, options.run_name, options.activation_checkpointing, options.resume) == (
        "on",
        "007",
        1,
        True,
    )
    assert (options.eval_dataset, options.config_overrides) == (("x.jsonl", "y.jsonl"), {"a": 1e6, "b": "1e6"})
    assert parse("--config_overrides", "a=1e-3,b=gelu,c=false").config_overrides == {"a": 1e-3, "b": "gelu", "c": False}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--learnig_rate", "1"], "Did you mean --learning_rate"),
        (["--password", "hunter2"], "never an option"),
        (["--max_length", "long"], "--max_length takes INTEGER"),
        (["--learning_rate", "nan"], "must be finite"),
        (["--lora_dropout", "1"], "must be below 1"),
        (["--batching", "trie"], "auto|tree|packed|padded"),
        (["--lr_scheduler_type", "cosin"], "Did you mean cosine"),
        (["--fp16", "--dtype", "bf16"], "contradicts"),
        (["--save_merged"], "needs --lora"),
        (["--streaming"], "needs --max_steps"),
        (["--save_path", "step_1"], "a folder of its own"),
        (["--resume", "--overwrite_output_dir"], "Give one of them"),
        (["--seed", "1", "stray.jsonl"], "belongs to no option"),
        (["--config", "missing.yaml"], "Cannot read --config"),
        (["--config", "eagle3"], "To train a draft"),
        (["--config", "lora8b"], "Did you mean lora_8b"),
    ],
)
def test_mistakes(words, message):
    with pytest.raises(UserError) as error:
        parse(*words)
    assert message in str(error.value) and "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nlora_alfha: 8", "line 2: Unknown option lora_alfha. Did you mean lora_alpha?"),
        ("seed: 1\nseed: 2", "set twice"),
        ("- a", "name: value"),
        ("seed: [", "not valid YAML"),
        ("password: x", "never an option"),
    ],
)
def test_mistakes_in_a_file(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(UserError) as error:
        parse("--config", tmp_path / "run.yaml")
    assert message in str(error.value)


@pytest.mark.parametrize("name", ["demo", "lora", "lora_8b", "full_8b", "offload_70b", "classic"])
def test_each_preset_trains_a_tiny_model(train, data, name):
    settings = {
        "config": ROOT / f"configs/{name}.yaml",
        "eval_dataset": data / "val.jsonl",
        "max_steps": 2,
        "global_batch_size": 4,
    }
    run = train(2, lora=name == "classic" or None, **settings)
    assert run.column("step")[-2:] == [1, 2] and run.weights()
    assert ("k_proj" not in run.output and "by olora" in run.output and "<|says|>" in run.output) == (name == "classic")


def test_the_option_reference_is_up_to_date():
    assert write_options.PAGE.read_text() == write_options.render(), "run `make docs`"
    assert write_options.MIGRATING.read_text() == write_options.render_migrating(), "run `make docs`"


def test_a_preset_is_found_by_name_with_its_data_unless_a_file_has_that_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "demo").mkdir()
    options = parse_options(TrainingOptions, ["--config", "demo"])
    assert options.train_dataset == (str(ROOT.resolve() / "examples/captain_train.jsonl"),) and options.lora
    (tmp_path / "lora_8b").write_text("seed: 5")
    assert (parse("--config", "lora_8b").seed, parse("--config", "lora_8b").lora) == (5, False)


def test_a_mistyped_model_folder_is_explained(train):
    folder = train(dry_run=True).folder
    train(2, model_name_or_path=folder, fails=f"Name an export, such as {folder}/final")
    train(2, model_name_or_path=folder / "finl", fails=f"Did you mean {folder}/final?")


def test_the_command_line_replaces_a_presets_warm_up_and_hears_of_a_batch_option_without_effect():
    options = parse("--config", "demo", "--warmup_ratio", 0.1, "--gradient_accumulation_steps", 64)
    assert options.warmup_ratio == 0.1 and options.count_global_batch(1) == 8
    assert "--gradient_accumulation_steps has no effect" in options.notes[0]
    with pytest.raises(UserError, match="both set the warm-up"):
        parse("--warmup_steps", 2, "--warmup_ratio", 0.1)


@pytest.mark.parametrize(("words", "armor"), [("--armor a", True), ("a --armor", True), ("--armor false a", False)])
def test_a_switch_leaves_the_file_after_it_alone(words, armor):
    options = parse_options(EncryptOptions, words.split(), positional=["file"])
    assert (options.file, options.armor) == ("a", armor)


def test_a_models_path_may_start_at_home(monkeypatch):
    monkeypatch.setenv("HOME", "/home/of/mine")
    options = parse("--model_name_or_path", "~/m", "--init_adapter", "~/a")
    assert (options.model_name_or_path, options.init_adapter) == ("/home/of/mine/m", "/home/of/mine/a")


def test_timing_never_evaluates():
    assert not parse("--config", "demo", "--timed_steps", 1).eval_on_start


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ([], "repeat the command with --resume."),
        (["--resume"], "the same command to go on."),
        (["--resume", "step_1"], "--resume in place of --resume DIR."),
        (["--overwrite_output_dir"], "--resume in place of --overwrite_output_dir."),
    ],
)
def test_the_advice_after_a_stop_suits_the_command(words, advice):
    assert parse(*words).describe_resuming().endswith(advice)


def test_weights_need_downloading_until_every_shard_is_cached(models, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert needs_download("owner/name") and not needs_download(str(models()))
    (snapshot := tmp_path / "models--owner--name/snapshots" / ("0" * 40)).mkdir(parents=True)
    (tmp_path / "models--owner--name/refs").mkdir()
    (tmp_path / "models--owner--name/refs/main").write_text(snapshot.name)
    (snapshot / "model.safetensors.index.json").write_text('{"weight_map": {"a": "first", "b": "second"}}')
    for name in ("first", "second"):
        assert needs_download("owner/name")
        (snapshot / name).touch()
    assert not needs_download("owner/name")
