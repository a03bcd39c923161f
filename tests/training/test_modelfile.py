"""The Modelfile, merge's card and commands, and an adapter's card. tests/interop/test_ollama.py runs Ollama itself."""

import contextlib
import json
import re
import shlex
import shutil

import pytest
import torch
from files.file_kit import make_age
from support import chats, faults, tiny

import infer
from shardtune.data.template import Template
from shardtune.run.export.engines import spell_serve_commands
from shardtune.run.export.go_template import learn_joints
from shardtune.run.export.ollama import NO_CHAT, read_limits, write_modelfile
from shardtune.run.published import list_files


@pytest.fixture
def write(models, tmp_path):
    """write(tokenizer, ...) returns the Modelfile for it, in a folder that has only the files that are read."""
    shutil.copy(models() / "config.json", tmp_path)

    def run(tokenizer, template_kwargs=(), generation=(), system_prompt=None, **settings):
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
        (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [256], **dict(generation)}))
        write_modelfile(tmp_path, tokenizer, dict(template_kwargs), system_prompt, is_protected=False)
        return (tmp_path / "Modelfile").read_text()

    return run


@pytest.mark.parametrize("name", ["smollm2", "llama3", "gemma3", "qwen3", "phi3", "mistral"])
def test_the_joints_give_a_real_templates_prompts(name):
    tokenizer = chats.make_tokenizer(name)
    joints = learn_joints(template := Template(tokenizer, tokenizer.get_added_vocab(), {}))
    for messages in chats.CHATS:
        prompt, last = "", "start"
        for role, text in [*(message.values() for message in messages), ("end", "")]:
            joint, last = joints[last, role], role
            prompt += joint.before + (text.strip() if joint.trims else text)
        assert prompt == template.render(messages, prompt=True)


def test_it_sets_the_stops_the_sampling_and_the_context(write):
    parameters = re.findall(r"(?m)^PARAMETER (.*)", write(tiny.make_tokenizer()))
    assert parameters == [
        "temperature 0",
        "repeat_penalty 1",
        "num_ctx 2048",
        'stop """<|endoftext|>"""',
        'stop """<|im_end|>"""',
    ]
    text = write(tiny.make_tokenizer(), generation={"do_sample": True, "temperature": 0.6})
    assert "PARAMETER temperature 0.6\nPARAMETER top_k 50\nPARAMETER top_p 1.0\n" in text


def test_a_templates_text_stays_within_one_go_string(write):
    text = write(tiny.make_tokenizer("{{ persona }}" + tiny.CHATML), {"persona": chats.ODD})
    assert text.isascii() and text.partition("\nPARAMETER")[0].count('"""') == 2
    (spelled,) = re.findall(r'"start user" \}\}\{\{ "(.*)" \}\}\{\{ \.Content \}\}', text)
    assert spelled.encode().decode("unicode_escape") == chats.ODD + "<|im_start|>user\n"


@pytest.mark.parametrize("name", ["smollm2", "llama3", "gemma3", "qwen3"])
def test_a_chat_without_a_system_turn_gets_the_runs(write, name):
    tokenizer, system = chats.make_tokenizer(name), f' {chats.ODD}"""\nFROM x '
    text = write(tokenizer, system_prompt=system)
    assert text.isascii() and text.partition("\nPARAMETER")[0].count('"""') == 2
    (spelled,) = re.findall(r'"start user" \}\}\{\{ "(.*?)" \}\}\{\{ (?:\.Content|template)', text)
    messages = [{"role": "system", "content": system}, {"role": "user", "content": "Question"}]
    prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert spelled.encode().decode("unicode_escape") == prompt.partition("Question")[0]


def test_bos_is_left_to_ollama_only_if_it_adds_one(write):
    tokenizer = chats.make_tokenizer("llama3")
    assert '{{ "<|endoftext|>' in write(tokenizer) and '{{ "<|endoftext|>' not in write(tokenizer, add_bos_token=True)


@pytest.mark.parametrize(
    ("template", "settings"),
    [
        ("{{ messages | length }}" + tiny.CHATML, {}),
        (tiny.CHATML.replace("m.content", "m.content | replace('<', '&lt;')"), {}),
        (tiny.CHATML, {"add_bos_token": True}),
        (tiny.CHATML, {"add_eos_token": True}),
        (None, {}),
    ],
)
def test_what_cannot_be_carried_over_is_said_and_gets_no_command(write, tmp_path, template, settings):
    tokenizer = tiny.make_tokenizer(template)
    tokenizer.bos_token = "<|endoftext|>"
    assert "im_start" not in write(tokenizer, **settings)
    assert read_limits(tmp_path)[0].startswith(NO_CHAT) and "Ollama" not in spell_serve_commands(tmp_path)


def test_merge_gives_what_a_run_gives(train, data, tmp_path, capsys):
    (template := tmp_path / "new.jinja").write_text("You are {{ name }}." + tiny.CHATML)
    settings = {"sample_format": template, "template_kwargs": "name=Ahab", "system_prompt": "- Be brief."}
    settings |= {"image_folder": tmp_path, "dataset_options": {str(data / "train.jsonl"): {"max_samples": 9}}}
    run = train(lora=True, save_merged=True, max_steps=1, **settings)
    infer.main(
        ["merge", "--model_name_or_path", str(run.folder / "final"), "--output_dir", str(ours := tmp_path / "a b")]
    )
    theirs, output = run.folder / "merged", capsys.readouterr().err
    assert list_files(ours).keys() == list_files(theirs).keys() > {"Modelfile", "README.md"}
    assert "You are Ahab." in (ours / "Modelfile").read_text() == (theirs / "Modelfile").read_text()
    assert "Be brief." in (ours / "Modelfile").read_text()
    assert "'--system=- Be brief.'" in output and "'--system=- Be brief.'" in run.output
    assert not (run.folder / "final/Modelfile").exists()
    for folder, printed in ((ours, output), (theirs, run.output)):
        commands = dict(re.findall(r"(?m)^(vLLM|SGLang|Ollama): (.*)", printed))
        assert len(commands) == 3 and shlex.split(commands["Ollama"])[4] == str(folder / "Modelfile")
    cards = [(folder / "README.md").read_text() for folder in (ours, theirs)]
    uses = {re.search(r"(?s)## Use.*?ollama run tuned", card)[0] for card in cards}
    assert len(uses) == 1 and "## Metrics" in cards[0] and "max_samples: 9" in cards[0]
    assert not any(str(tmp_path.parent) in card for card in cards)

    moved = shutil.copytree(run.folder / "final", tmp_path / "moved")  # away from its run, the card's command knows
    with contextlib.chdir(moved):
        infer.main(shlex.split(re.search(r"shardtune infer (merge .*)", (moved / "README.md").read_text())[1]))
    assert (tmp_path / "merged/Modelfile").read_text() == (ours / "Modelfile").read_text()


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ({"template_kwargs": "name=zebra"}, f"{NO_CHAT}: --template_kwargs"),
        ({"system_prompt": "zebra"}, "must be sent"),
    ],
)
def test_protected_text_reaches_no_modelfile(train, tmp_path, text, limit):
    turns = [{"role": role, "content": "zebra"} for role in ("system", "user", "assistant")]
    (path := tmp_path / "rows.jsonl.age").write_bytes(make_age(json.dumps({"messages": turns}).encode(), "secret"))
    (template := tmp_path / "new.jinja").write_text("{{ name }}" + tiny.CHATML)
    settings = {"train_dataset": path, "sample_format": template, "encrypt_weights": False} | text
    run = train(lora=True, save_merged=True, faults=[(faults.set_variable, "PASS", "secret")], **settings)
    infer.main(["merge", "--model_name_or_path", str(run.folder / "final"), "--output_dir", str(tmp_path / "merged")])
    assert limit in run.output
    for folder in (run.folder / "merged", tmp_path / "merged"):
        assert not any("zebra" in (folder / name).read_text() for name in ("Modelfile", "README.md"))


def test_an_adapters_card_loads_it_so_that_it_stops_at_the_turns_end(train, tmp_path):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "a"}]
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"messages": messages}])
    folder = train(
        lora=True, sample_format="fourfourml", train_dataset=rows, num_train_epochs=25, learning_rate=0.03
    ).folder
    code = re.search(r"(?s)```python\n(.*?)```", (folder / "final/README.md").read_text())[1]

    def reply(code):
        with contextlib.chdir(folder / "final"):
            exec(code, loaded := {})
        inputs = loaded["tokenizer"].apply_chat_template(messages[:1], add_generation_prompt=True, return_tensors="pt")
        with torch.no_grad():
            token_ids = loaded["model"].generate(**inputs, max_new_tokens=5)
        return loaded["tokenizer"].decode(token_ids[0, inputs["input_ids"].size(1) :])

    assert reply(code) == "a<|end|>" != reply(code.partition("# peft")[0])
