"""`shardtune convert`: what it writes means the same and runs at the first try. The configs are our own."""

# ruff: noqa: C408  (options read better as keywords)
import json
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import transformers
from support.ranks import ROOT
from training.test_migrating import AXOLOTL, follow

from mydataset import SupervisedDataset
from shardtune.__main__ import SCRIPT_OPTIONS, main
from shardtune.errors import UserError
from shardtune.files.spellings import COLUMNS, IMAGE_COLUMNS, KEYS, MARKS, PREFERENCE_COLUMNS
from shardtune.options.other_datasets import USUAL_NAMES
from shardtune.options.parse import option_values, read_options

BASE = "base_model: m\nlearning_rate: 1e-4\n"
HUB = "datasets: [{path: a/b, type: chat_template}]\n"
TRL = "model_name_or_path: m\ndataset_name: a/b\n"
FACTORY = "model_name_or_path: m\ndataset: mine\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    register(mine={"file_name": "m.jsonl"})
    write_rows("data/m.jsonl", *({"instruction": f"q{n}", "output": "a"} for n in range(8)))


def write_rows(path, *rows):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def register(**datasets):
    write_rows("data/dataset_info.json", datasets)


@pytest.fixture
def convert(capsys):
    """Return the script, the options that the printed command gives it, and the report."""

    def run(text, *flags):
        Path("theirs.yml").write_text(text)
        main(["convert", "theirs.yml", "--overwrite", *flags])
        printed = capsys.readouterr()
        script, words = re.search(r"(\w+)\.py'? (--config .*)", printed.out).groups()
        words = shlex.split(words.replace("FILE.py:FUNCTION", "last_number"))
        return script, read_options(SCRIPT_OPTIONS[script], words), printed.err

    return run


def refuse(capsys, *words):
    with pytest.raises(SystemExit):
        main(["convert", *words])
    return capsys.readouterr().err


# fmt: off
MEANINGS = [
    (BASE + HUB, "sft", dict(
        per_device_train_batch_size=1, gradient_accumulation_steps=1, lr_scheduler_type="cosine", warmup_ratio=0.03,
        max_length=512, overlong="drop", report_to="none", num_train_epochs=1, lora=False)),
    (FACTORY, "sft", dict(
        per_device_train_batch_size=8, gradient_accumulation_steps=1, lr_scheduler_type="linear", warmup_ratio=0,
        learning_rate=5e-5, num_train_epochs=3, max_length=2048, lora=True, lora_r=8, lora_alpha=16, lora_dropout=0,
        lora_init="standard", train_dataset=["data/m.jsonl"], report_to="none")),
    (TRL, "sft", dict(per_device_train_batch_size=8, learning_rate=2e-5, num_train_epochs=3, max_length=1024)),
    (TRL + "max_length: null\nmax_steps: 50\nnum_train_epochs: 1\nwarmup_steps: 0\nwarmup_ratio: 0.1", "sft", dict(
        max_length=2**17, max_steps=50, num_train_epochs=50, warmup_ratio=0.1)),
    (TRL + "use_peft: true\nlora_target_modules: all-linear\nattn_implementation: flash_attention_2", "sft", dict(
        lora_r=16, lora_target_modules=[], attn_impl="auto")),
    (TRL + "overwrite_output_dir: true\nresume_from_checkpoint: out/checkpoint-5\nreport_to: [swanlab]", "sft", dict(
        overwrite_output_dir=False, resume=False, report_to="none")),
    (TRL + "loss_type: [ipo]\nuse_peft: true\nlora_dropout: 0.1", "dpo", dict(
        loss_type="ipo", length_normalize=True, learning_rate=1e-6, lora_dropout=0)),
    (TRL + "teacher_model_name_or_path: t\ntorch_dtype: float16\nbf16: true", "distill", dict(
        kl_weight=1, kl_direction="reverse", dtype="bf16")),
    (TRL + "desirable_weight: 2", "dpo", dict(loss_type="kto", desirable_weight=2)),
    (TRL + "reward_funcs: [accuracy_reward, my.rewards.f]\nreward_weights: [1, 2]\nnum_generations: 4\n"
     "gradient_accumulation_steps: 3\nmax_completion_length: 9\ntemperature: 0.7\nloss_type: dapo", "grpo", dict(
        reward=["trl.rewards:accuracy_reward", "my.rewards:f"], reward_weights=["1", "2"], max_new_tokens=9,
        per_device_train_batch_size=6, gradient_accumulation_steps=1, temperature=0.7)),
    (BASE + HUB + "rl: grpo\nmicro_batch_size: 4\ntrl: {beta: 0.01, num_generations: 2, max_completion_length: 9}",
     "grpo", dict(beta=0.01, per_device_train_batch_size=2, max_new_tokens=9, reward=["last_number"])),
    (BASE + HUB + "micro_batch_size: 2\nbatch_size: 8\nmax_steps: 9\nnum_epochs: 2\ndataset_exact_deduplication: true\n"
     "cosine_min_lr_ratio: 0.2\nwandb_project: p\nuse_tensorboard: true\nlora_r: 4", "sft", dict(
        gradient_accumulation_steps=4, global_batch_size=None, num_train_epochs=2, deduplicate=True, notes=[],
        lr_scheduler_type="cosine_with_min_lr", report_to="wandb,tensorboard")),
    (BASE + HUB + "adapter: lora\nlora_target_linear: true\nlora_target_modules: [q_proj]\nwandb_project: p\n"
     "wandb_mode: offline", "sft", dict(lora_target_modules=[], report_to="none")),
    (BASE + HUB + "adapter: lora\nlora_target_modules: [q_proj, lm_head]", "sft", dict(lora_target_modules=["q_proj"])),
    (BASE + HUB + "rl: simpo", "dpo", dict(loss_type="simpo", beta=0.1, sft_weight=1)),
    (BASE + "pretraining_dataset: [{path: a/b, text_column: body}]\nmax_steps: 9\nval_set_size: 0.1", "sft", dict(
        streaming=True, columns={"text": "body"}, eval_fraction=0)),
    (BASE + "datasets: [{path: a/b, split: 'train[:90%]'}]\ntest_datasets: [{path: a/b, split: 'train[90%:]'}]", "sft",
     dict(eval_fraction=0.1, eval_dataset=[], dataset_weights=[])),
    (BASE + "datasets: [{path: a/b, split: 'train[:70]', weight: 0.5}]\ntest_datasets: [{path: a/b}]", "sft", dict(
        dataset_options={"a/b": {"max_samples": 70}}, dataset_weights=["0.5"], eval_dataset=["a/b@test"])),
    (FACTORY + "stage: dpo\npref_loss: orpo\npref_ftx: 0\nval_size: 2\nload_best_model_at_end: true", "dpo", dict(
        loss_type="orpo", sft_weight=1, eval_fraction=0.25, keep_best=True)),
    (FACTORY + "stage: pt\nfinetuning_type: full\nmax_samples: 3\neval_dataset: mine", "sft", dict(
        columns={"text": "instruction"}, lora=False, max_samples=3, eval_dataset=["data/m.jsonl"])),
    (FACTORY + "finetuning_type: freeze\nfreeze_trainable_layers: -2\nfreeze_trainable_modules: mlp", "sft", dict(
        unfrozen_parameters=[r"\.(0|1)\.mlp"])),
    ("shared: &s {learning_rate: 1, seed: 5}\n<<: *s\n" + BASE + HUB + "seed: 6\nseed: 7", "sft", dict(
        learning_rate=1e-4, seed=7)),
]
# fmt: on


@pytest.mark.parametrize(("text", "script", "expected"), MEANINGS, ids=range(len(MEANINGS)))
def test_it_means_what_their_config_means(convert, text, script, expected):
    chosen, options, _ = convert(text)
    values = option_values(options) | {"notes": options.notes}
    assert (chosen, {name: values[name] for name in expected}) == (script, expected)


def test_it_gives_what_following_the_advice_gives(convert):
    converted = option_values(convert(AXOLOTL)[1])
    assert converted == follow(Path("theirs.yml"))[1] | {"report_to": "none"}


def test_trls_script_can_be_named_and_its_labels_follow_the_rows(convert):
    assert convert(TRL, "--script", "dpo")[0] == "dpo" and convert(TRL, "--script", "kto")[1].loss_type == "kto"
    chat = {"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]}
    write_rows("set/train-0.jsonl", chat)
    write_rows("set/test.jsonl", chat)
    options = convert("model_name_or_path: m\ndataset_name: set\neval_strategy: epoch")[1]
    assert (options.train_dataset, options.eval_dataset) == (("set/train-0.jsonl",), ("set/test.jsonl",))
    assert options.no_mask


@pytest.mark.parametrize(
    ("lines", "trains_whole_chats", "trains_prompts"),
    [
        ("", True, False),
        ("assistant_only_loss: false", True, False),
        ("completion_only_loss: true", True, False),
        ("completion_only_loss: false", True, True),
        ("completion_only_loss: false\nassistant_only_loss: true", False, False),
    ],
)
def test_trls_two_masks_train_the_same_tokens(convert, lines, trains_whole_chats, trains_prompts):
    write_rows("chats/train.jsonl", {"messages": [{"role": "user", "content": "q"}]})
    write_rows("prompts/train.jsonl", {"prompt": "q", "completion": "a"})
    masks = [
        convert(f"model_name_or_path: m\ndataset_name: {name}\n{lines}")[1].no_mask for name in ("chats", "prompts")
    ]
    assert masks == [trains_whole_chats, trains_prompts]


def test_trls_config_for_pairs_is_not_taken_for_sft(capsys):
    write_rows("set/train.jsonl", {"prompt": "q", "chosen": "a", "rejected": "b"})
    Path("theirs.yml").write_text("model_name_or_path: m\ndataset_name: set")
    assert "--script dpo" in refuse(capsys, "theirs.yml") and not Path("theirs.shardtune.yaml").exists()


def test_each_dataset_keeps_its_fields_roles_and_system_prompt(convert, models):
    write_rows("a.jsonl", {"Frage": "q1", "answer": "a1"}, {"Frage": "q2", "answer": "a2", "system": "Own."})
    write_rows("b.jsonl", {"conversations": [{"who": "me", "value": "q3"}, {"who": "it", "value": "a3"}]})
    write_rows("c.jsonl", *[{"ask": "q4", "Frage": "a4", "answer": "no"}] * 2)
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}"
    template += "{% if add_generation_prompt %}assistant:{% endif %}"
    _, options, report = convert(
        f"{BASE}roles_to_train: [assistant]\nchat_template: jinja\nchat_template_jinja: '{template}'\ndatasets:\n"
        "- {path: a.jsonl, type: {system_prompt: 'One, \"word\": # no', field_instruction: Frage}}\n"
        "- {path: c.jsonl, split: 'train[:1]', type: {field_instruction: ask, field_output: Frage}}\n"
        "- {path: b.jsonl, type: chat_template, field_messages: conversations, roles_to_train: [it],\n"
        "   message_property_mappings: {role: who, content: value}, roles: {user: [me], assistant: [it]}}"
    )
    assert report == "" and Path(options.sample_format).read_text() == template
    chosen = {name: getattr(options, name) for name in ("columns", "roles", "dataset_options", "sample_format")}
    dataset = SupervisedDataset(options.train_dataset, models("llama"), **chosen)
    assert [dataset.tokenizer.decode(item["input_ids"]).split("<|im_end|>")[:-1] for item in dataset] == [
        ['system:One, "word": # no', "user:q1", "assistant:a1"],
        ["system:Own.", "user:q2", "assistant:a2"],
        ["user:q4", "assistant:a4"],
        ["user:q3", "assistant:a3"],
    ]


def test_config_names_the_command_and_loses_no_template():
    Path("theirs.yml").write_text("model_name_or_path: m\ndatasets: [{path: a/b, chat_template_jinja: '{{ x }}'}]")
    with pytest.raises(UserError, match=r"(?s)sample_format.*shardtune convert theirs.yml"):
        read_options(SCRIPT_OPTIONS["sft"], ["--config", "theirs.yml"])


def test_the_usual_names_are_ones_that_the_readers_know():
    known = COLUMNS | PREFERENCE_COLUMNS | {"images": IMAGE_COLUMNS, "weight": MARKS}
    known |= {part: KEYS[part][0] for part in ("role", "content", "reasoning")}
    assert not [name for part, names in USUAL_NAMES.items() for name in names.split() if name not in known[part]]


def test_a_factory_dpo_config_goes_on_from_an_adapter_of_another_rank(convert, defaults):
    base = transformers.AutoModelForCausalLM.from_pretrained(defaults["model_name_or_path"])
    peft.get_peft_model(base, peft.LoraConfig(r=16, task_type="CAUSAL_LM")).save_pretrained(adapter := "adapter")
    columns = {"messages": "talk", "chosen": "good", "rejected": "bad"}
    tags = {"role_tag": "r", "content_tag": "c", "user_tag": "me", "assistant_tag": "it"}
    register(mine={"file_name": "m.jsonl", "ranking": True, "formatting": "sharegpt", "columns": columns, "tags": tags})
    row = {"talk": [{"r": "me", "c": "q"}], "good": {"r": "it", "c": "yes"}, "bad": {"r": "it", "c": "no"}}
    write_rows("data/m.jsonl", row, row)
    text = (
        f"model_name_or_path: {defaults['model_name_or_path']}\nadapter_name_or_path: {adapter}\nstage: dpo\n"
        "finetuning_type: lora\nlora_rank: 8\nlora_alpha: 16\ndataset: mine\ntemplate: qwen3\nenable_thinking: false\n"
        "default_system: Be brief.\ncutoff_len: 64\nmax_steps: 2\noutput_dir: out"
    )
    script, options, _ = convert(text)
    assert options.ref_model_name_or_path == str(defaults["model_name_or_path"])
    main([script, "--config", "theirs.shardtune.yaml"])
    assert json.loads(Path("out/final/adapter_config.json").read_text())["r"] == 16
    assert len(Path("out/metrics.jsonl").read_text().splitlines()) >= 2


def test_what_is_lost_is_listed_as_text_and_without_secrets(convert):
    _, options, report = convert(
        f'{BASE}{HUB}load_in_8bit: true\nodd: "a\\nlora: true\\u2028lora: true\\e[2J"\n"b\\nseed: 1\\x85seed": 2\n'
        "hub_token: hunter2\nswanlab_api_key: hunter2\nenv: {HF_TOKEN: hunter2}\nlora_r: 4\noptimizer: lion_8bit"
    )
    written = Path("theirs.shardtune.yaml").read_text()
    for text in (report, written):
        assert "line 4, load_in_8bit: true. load_in_4bit" in text and "lion_8bit" in text and "hub_token" in text
        assert "hunter2" not in text and "\x1b" not in text
    assert not options.given & {"lora", "seed"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FACTORY + "stage: rm", "stage: rm is not supported"),
        (TRL + "loss_type: hinge", "loss_type: hinge is not supported"),
        (BASE + HUB + "num_epochs: three", "line 4, num_epochs: three is not the number"),
        (FACTORY + "adapter_name_or_path: a,b", "merge"),
        (BASE + "datasets: [{name: a}]", "datasets is not supported"),
        ("num_processes: 8", "names no data"),
        ("model_name_or_path: m\ntrain_dataset: d", "give it to --config"),
        ("a: [", "not valid YAML"),
    ],
)
def test_a_job_that_we_cannot_do_writes_nothing(capsys, text, message):
    Path("theirs.yml").write_text(text)
    assert message in refuse(capsys, "theirs.yml") and not Path("theirs.shardtune.yaml").exists()


def test_an_adapter_on_the_hub_is_kept_and_not_fetched(monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it went to the network"))
    Path("theirs.yml").write_text(f"{FACTORY}stage: dpo\nadapter_name_or_path: owner/adapter\nref_model: owner/model")
    main(["convert", "theirs.yml"])
    assert "init_adapter: owner/adapter\n" in Path("theirs.shardtune.yaml").read_text()


def test_the_other_trainers_results_keep_their_folder(convert):
    assert convert(f"{BASE}{HUB}output_dir: out")[1].output_dir == "out"
    write_rows("out/adapter_config.json", {})
    assert convert(f"{BASE}{HUB}output_dir: ./out/")[1].output_dir == "out-2"


def test_no_file_is_replaced_unasked(capsys):
    Path("theirs.yml").write_text(BASE + HUB)
    Path("theirs.shardtune.yaml").write_text("mine")
    assert "--overwrite" in refuse(capsys, "theirs.yml")
    assert "is the config to convert" in refuse(capsys, "theirs.yml", "--output", "./theirs.yml", "--overwrite")
    assert (Path("theirs.yml").read_text(), Path("theirs.shardtune.yaml").read_text()) == (BASE + HUB, "mine")


def test_it_needs_no_torch_and_reads_json_as_windows_saves_it():
    config = {"model_name_or_path": "m", "dataset": "mine", "val_size": 2}
    Path("theirs.json").write_text(json.dumps(config, indent="\t"), "utf-8-sig", newline="\r\n")
    program = f"import sys; sys.path.insert(0, {str(ROOT)!r}); from shardtune.__main__ import main; main(); "
    program += "assert not {'torch', 'transformers'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", program, "convert", "theirs.json"], check=True)
    assert "eval_fraction: 0.25" in Path("theirs.shardtune.yaml").read_text()
