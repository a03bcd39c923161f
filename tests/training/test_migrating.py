"""Other trainers' options: those that work as they are, and the one error for the rest. The configs are our own."""

import dataclasses
import json
import re
import shlex
import typing

import pytest
import transformers
import yaml

from docs import write_options
from shardtune.__main__ import SCRIPT_OPTIONS
from shardtune.errors import UserError
from shardtune.options import other_trainers as table
from shardtune.options.parse import declared_fields, option, option_values, parse_options, read_options
from shardtune.options.review import convert_value
from shardtune.options.schedule import ScheduleName
from shardtune.options.training import TrainingOptions
from shardtune.options.translations import Advice

REQUIRED = "--model_name_or_path m --train_dataset d"
AXOLOTL = r"""
base_model: owner/model
load_in_4bit: true
load_in_8bit: false
adapter: qlora
datasets:
  - {path: owner/chats, name: en, split: "train[:20%]", type: chat_template, field_messages: talk}
  - {path: json, data_files: [a.jsonl], field_messages: talk}
val_set_size: 0.05
sequence_len: 2048
sample_packing: true
lora_r: 32
lora_expert_r:
lora_alpha:
lora_target_modules: 'model.layers.[\d]+.(mlp|self_attn).(up|q)_proj'
micro_batch_size: 3
num_epochs: 2
max_steps: 9
optimizer: adamw_torch_fused
lr_scheduler: cosine
cosine_min_lr_ratio: 0.2
warmup_steps: 0.1
bf16: auto
wandb_watch:
adam_beta3: 0.9
special_tokens: {pad_token: <pad>, eos_token: <|end|>, additional_special_tokens: [<b>]}
tokens: [<a>]
evals_per_epoch: 1
peft_use_dora: true
"""
FACTORY = """
model_name_or_path: owner/model
stage: sft
finetuning_type: lora
lora_rank: 4
lora_target: all
dataset: mine, theirs
eval_dataset: mine
template: llama3
cutoff_len: 512
mask_history: true
bf16: true
"""


def parse(line, cls=TrainingOptions):
    return read_options(cls, shlex.split(line))


def refuse(line, cls=TrainingOptions):
    with pytest.raises(UserError) as error:
        parse(line, cls)
    return str(error.value)


def follow(path):
    """Do to the file what the error says, and nothing else."""
    config, error = yaml.safe_load(path.read_text()), refuse(f"--config {path}")
    for name, advice in re.findall(r"(?m)^  line \d+: (\w+): (.*)", error):
        assert advice.startswith("replace it with") or "delete it" in advice
        del config[name]
        for line in re.findall(r"`(.*?)`", advice):
            assert not config.keys() & yaml.safe_load(line).keys(), "it would be set twice"
            config |= yaml.safe_load(line)
    path.write_text(yaml.safe_dump(config))
    return error, option_values(parse(f"--config {path}"))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--bf16", "--dtype bf16"),
        ("--bf16 True --dtype float32", "--dtype bf16"),
        ("--bf16 --dtype auto", "--dtype bf16"),
        ("--no_bf16", "--dtype fp32"),
        ("--bf16 false --fp16", "--fp16"),
        ("--dtype bfloat16", "--dtype bf16"),
        ("--torch_dtype bfloat16 --hub_strategy end", "--dtype bf16"),
        ("--torch_dtype float32 --bf16", "--dtype bf16"),
        ("--use_peft", "--lora --lora_init standard --lora_r 16"),
        ("--use-peft --lora_r 4", "--lora --lora_init standard --lora_r 4"),
        ("--lora_target_modules a b,c --eval_dataset x y", "--lora_target_modules a,b,c --eval_dataset x,y"),
        ("--gradient_checkpointing --torch_compile", "--activation_checkpointing on --compile"),
        ("--activation_checkpointing --use_liger_kernel false", "--activation_checkpointing on --liger off"),
        ("--optim adamw_torch_fused --adam_epsilon 1e-8 --loss_type nll --assistant_only_loss --packing false", ""),
        ("--optim adamw_bnb_8bit --attn_implementation sdpa", "--optim adamw_8bit --attn_impl sdpa"),
        ("--warmup_steps 0.1 --max_steps -1", "--warmup_ratio 0.1"),
        ("--completion_only_loss false --dataset_text_field body", "--no_mask --columns text=body"),
        ("--load_best_model_at_end --metric_for_best_model eval_loss", "--keep_best"),
        ("--resume_from_checkpoint step_3 --model_revision v1", "--resume step_3 --revision v1"),
    ],
)  # fmt: skip
def test_trls_flags_work_where_they_are_exact(theirs, ours):
    assert option_values(parse(f"{REQUIRED} {theirs}")) == option_values(parse(f"{REQUIRED} {ours}"))


def test_trls_names_work_in_a_file_and_the_command_line_wins(tmp_path):
    (path := tmp_path / "trl.yaml").write_text("dataset_name: a/b\ndataset_config: en\nbf16: true\nuse_peft: true")
    options = parse(f"--model_name_or_path m --config {path} --dataset_train_split sft --dtype fp32 --lora false")
    assert (options.train_dataset, options.dtype, options.lora) == (("a/b#en@sft",), "fp32", False)
    assert "Defaults differ" in options.notes[-1] and not parse(REQUIRED).notes
    assert options.eval_dataset == ()
    assert parse(f"--model_name_or_path m --config {path} --eval_strategy epoch").eval_dataset == ("a/b#en@test",)
    assert "--bf16 contradicts --dtype" in refuse(f"{REQUIRED} --bf16 --dtype fp16")


def test_an_axolotl_config_works_at_the_second_try(tmp_path):
    (path := tmp_path / "axolotl.yml").write_text(AXOLOTL)
    error, values = follow(path)
    assert values == option_values(
        parse(
            "--lora_init standard "
            "--model_name_or_path owner/model --lora --load_in_4bit --lora_r 32 --lora_dropout 0 --max_length 2048 "
            "--train_dataset owner/chats#en a.jsonl --dataset_weights 0.2 1 --columns messages=talk --overlong drop "
            "--eval_fraction 0.05 --lora_target_modules up_proj q_proj --per_device_train_batch_size 3 --max_steps 9 "
            "--gradient_accumulation_steps 1 --num_train_epochs 2 --lr_scheduler_type cosine_with_min_lr "
            "--lr_scheduler_kwargs min_lr_rate=0.2 --warmup_ratio 0.1 --eos_token <|end|> --added_tokens <a> <b> "
            "--eval_strategy epoch --use_dora"
        )
    )
    assert "sample_packing: automatic: delete it" in error and "adam_beta3: not supported" in error
    assert f"convert {path}`" in error.splitlines()[-1] and "Did you mean" not in error


def test_a_llama_factory_config_works_at_the_second_try(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    registry = {"mine": {"file_name": "m.jsonl"}, "theirs": {"hf_hub_url": "a/b", "split": "sft"}}
    (tmp_path / "data/dataset_info.json").write_text(json.dumps(registry))
    (path := tmp_path / "factory.yaml").write_text(FACTORY)
    assert follow(path)[1] == option_values(
        parse(
            "--model_name_or_path owner/model --lora --lora_init standard --lora_r 4 --lora_alpha 8 --lora_dropout 0 "
            "--train_dataset data/m.jsonl a/b@sft --eval_dataset data/m.jsonl --max_length 512 --last_turn_only --bf16"
        )
    )


def test_one_error_has_every_kind_of_mistake_and_no_secret():
    error = refuse(
        f"{REQUIRED} --packing --learnig_rate 1 --seed x --lr_scheduler_type cosin --hub_token hunter2 --eval_steps 0.1"
        " --lr_scheduler one_cycle --datasets 3 --sequence_len 8 --wandb_name 'a b' --password hunter2"
    )
    assert len(error.splitlines()) == 13 and "hunter2" not in error
    for part in (
        "--packing: automatic", "Did you mean --learning_rate?", "--seed takes INTEGER", "Did you mean cosine?",
        "HF_TOKEN", "whole steps", "--lr_scheduler: not supported", "`--max_length 8`", "`--run_name 'a b'`",
    ):  # fmt: skip
        assert part in error
    assert "After that: A stream's length" in refuse(f"{REQUIRED} --streaming --sequence_len 8")


def test_a_pattern_of_several_branches_is_not_cut_to_its_last():
    error = refuse(f"{REQUIRED} --adapter lora --lora_target_modules '.*(q|v)_proj|.*(up|down)_proj'")
    assert "--lora_target_modules: not supported" in error and "up_proj" not in error


@pytest.mark.parametrize(
    "name", ["micro_batch_size", "load_in_8bit", "adam_beta3", "fp8", "bos_token", "lora_rank_pattern"]
)
def test_another_option_with_a_like_name_is_not_suggested(name):
    assert "Did you mean" not in refuse(f"{REQUIRED} --{name} 2")


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--rl orpo", r"`--loss_type orpo`, and run .*dpo"),
        ("--beta 0.2", r"keep it, and run .*dpo"),
        ("--teacher_model_name_or_path t --beta 1", r"`--kl_direction reverse`, and run .*distill"),
        ("--max_completion_length 9", r"`--max_new_tokens 9`, and run .*grpo"),
        ("--stage ppo", "another kind of training"),
    ],
)
def test_another_kind_of_training_is_sent_to_its_script(flags, advice):
    assert re.search(advice, refuse(f"{REQUIRED} {flags}"))


def test_a_scripts_own_option_is_never_translated():
    @dataclasses.dataclass(kw_only=True)
    class Mine(TrainingOptions):
        packing: int = option(0, "a user's own")
        optim: typing.Literal["adamw", "adamw_torch"] = option("adamw", "a user's own")

    options = parse(f"{REQUIRED} --packing 3 --optim adamw_torch --bf16 --lora_target_modules '.*(q|k)_proj'", Mine)
    assert (options.packing, options.optim, options.lora_target_modules) == (3, "adamw_torch", (".*(q|k)_proj",))


def test_the_table_leads_to_options_and_values_that_exist():
    declared = {name: cls for cls in SCRIPT_OPTIONS.values() for name in declared_fields(cls)}
    named = {*table.OTHER_MEANINGS, *table.OTHER_VALUES, *table.SCRIPT_OF}
    named |= {name for names in write_options.LEADS_TO for name in names.split()}
    assert named <= declared.keys()

    def list_settings(how):
        if isinstance(how, dict):
            return [setting for each in how.values() for setting in list_settings(each)]
        if isinstance(how, Advice):
            return [*how.settings.items(), *how.defaults.items()]
        return [(how, None)] if isinstance(how, str) else []

    refused = set()
    for how in [*(how for _, how in table.RULES.values()), *table.OTHER_VALUES.values()]:
        for name, value in list_settings(how):
            assert name in declared
            if value and (cls := declared.get(name)):
                try:
                    convert_value(declared_fields(cls)[name], typing.get_type_hints(cls)[name], value)
                except UserError:
                    refused.add(value)
    assert not refused
    assert all(name in declared_fields(SCRIPT_OPTIONS[script]) for name, script in table.SCRIPT_OF.items())
    assert len(table.RULES) == sum(len(names.split()) for rules in table.TABLE.values() for names in rules)
    assert not [name for name in declared_fields(TrainingOptions) if table.look_up(name)]


def test_trls_own_names_are_answered_without_a_guess():
    trl = pytest.importorskip("trl")
    names = {
        field.name
        for cls in (trl.SFTConfig, trl.ModelConfig, trl.ScriptArguments, trl.DatasetMixtureConfig, trl.DPOConfig)
        for field in dataclasses.fields(cls)
    } - declared_fields(TrainingOptions).keys()
    error = refuse(f"{REQUIRED} " + " ".join(f"--{name} 7" for name in names))
    assert "Did you mean" not in error and "Unknown" not in error and len(error.splitlines()) > 80
    assert parse(f"{REQUIRED} --use_peft").lora_r == trl.ModelConfig.lora_r


def test_the_schedules_are_those_of_transformers():
    assert set(typing.get_args(ScheduleName)) == {kind.value for kind in transformers.SchedulerType}
    with pytest.raises(UserError, match="cosine fails"):
        parse_options(TrainingOptions, shlex.split(f"{REQUIRED} --lr_scheduler_type cosine --lr_scheduler_kwargs a=1"))
