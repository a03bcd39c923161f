"""The real Ollama, on the CPU, imports exports by their Modelfile. It must render and reply as we do."""

import json
import os
import shutil
import subprocess
import time
import urllib.error
import urllib.request

import pytest
import transformers
from support import chats, commands, tiny
from support.ranks import ROOT

import infer
from shardtune.data.template import TOOLS, Template, TemplateFailure
from shardtune.options.parse import spell_options
from shardtune.run.export.engines import spell_serve_commands
from shardtune.run.export.ollama import NO_CHAT, read_limits, write_modelfile

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FAMILIES = sorted(path.stem for path in chats.TEMPLATES.glob("*.jinja") if not path.stem.endswith("_training"))


class Ollama:
    def __init__(self, folder):
        self.host = f"127.0.0.1:{commands.find_free_port()}"
        self.variables = os.environ | {
            "OLLAMA_HOST": self.host, "OLLAMA_MODELS": str(folder), "OLLAMA_NO_CLOUD": "1", "HOME": str(folder),
            "PATH": f"{ROOT / '.venv-ollama/bin'}:{os.environ['PATH']}",
        }  # fmt: skip

    def create(self, folder):
        """Run the command that we print, up to the chat that it opens."""
        command = spell_serve_commands(folder)["Ollama"].removesuffix(" && ollama run tuned")
        done = subprocess.run(command, shell=True, env=self.variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-500:]

    def ask(self, route, options=(), **request):
        request = {"model": "tuned", "stream": False, "options": {"num_thread": 1, **dict(options)}} | request
        try:
            return json.load(urllib.request.urlopen(f"http://{self.host}/api/{route}", json.dumps(request).encode()))
        except urllib.error.HTTPError as error:
            return json.load(error)

    def render(self, messages, **request):
        answer = self.ask("chat", messages=messages, _debug_render_only=True, **request)
        return answer.get("error") or answer["_debug_info"]["rendered_template"]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    ollama = Ollama(folder := tmp_path_factory.mktemp("ollama"))
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(["ollama", "serve"], env=ollama.variables, stdout=log, stderr=log)
    try:
        while subprocess.run(["ollama", "list"], env=ollama.variables, capture_output=True).returncode:
            assert server.poll() is None, (folder / "log").read_text()
            time.sleep(0.1)
        yield ollama
    finally:
        server.terminate()
        server.wait()
        shutil.rmtree(folder / "blobs")


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    """export(tokenizer) is a tiny model's folder, with a Modelfile for that tokenizer's template."""
    folder = tmp_path_factory.mktemp("an export's folder")
    tiny.save_model("llama", folder, hidden_size=128, head_dim=32, max_position_embeddings=8192)
    (folder / "generation_config.json").write_text('{"eos_token_id": [258]}')
    stored = chats.make_tokenizer("smollm2")
    stored.save_pretrained(folder)
    backend = json.loads((folder / "tokenizer.json").read_text())
    backend["model"]["merges"] = ["\u00ff \u00fe"]  # Ollama needs one
    (folder / "tokenizer.json").write_text(json.dumps(backend))
    settings = json.loads((folder / "tokenizer_config.json").read_text())

    def write(tokenizer, template_kwargs=(), **changes):
        (folder / "tokenizer_config.json").write_text(json.dumps(settings | changes))
        write_modelfile(folder, tokenizer, dict(template_kwargs), None, is_protected=False)
        return folder

    return write


def render(tokenizer, messages, **kwargs):
    return Template(tokenizer, tokenizer.get_added_vocab(), kwargs).render(messages, prompt=True)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_real_template_renders_alike_or_is_refused(ollama, export, name):
    limits = read_limits(folder := export(tokenizer := chats.make_tokenizer(name)))
    if limits and limits[0].startswith(NO_CHAT):
        pytest.skip(limits[0])
    ollama.create(folder)
    for messages in chats.CHATS:
        if "refuses a system turn" in str(limits) and messages[0]["role"] == "system":
            assert "takes no such order of roles" in ollama.render(messages)
        else:
            assert ollama.render(messages) == render(tokenizer, messages)


def test_any_text_in_a_template_stays_text(ollama, export):
    tokenizer = tiny.make_tokenizer("{{ persona }}" + tiny.CHATML)
    ollama.create(export(tokenizer, {"persona": chats.ODD}))
    assert ollama.render(chats.CHATS[0]) == render(tokenizer, chats.CHATS[0], persona=chats.ODD)
    assert ollama.ask("show")["parameters"].split().count("temperature") == 1


@pytest.mark.parametrize("name", ["smollm2", "llama3", "gemma3"])
def test_a_runs_system_prompt_opens_each_chat_that_has_none(ollama, export, name):
    folder, system = export(tokenizer := chats.make_tokenizer(name)), {"role": "system", "content": chats.ODD}
    write_modelfile(folder, tokenizer, {}, system["content"], is_protected=False)
    ollama.create(folder)
    for messages in chats.CHATS:
        trained = messages if messages[0]["role"] == "system" else [system, *messages]
        assert ollama.render(messages) == render(tokenizer, trained)


@pytest.mark.parametrize("add_bos_token", [False, True])
def test_a_prompt_has_one_bos(ollama, export, add_bos_token):
    tokenizer, messages = chats.make_tokenizer("llama3"), [{"role": "user", "content": "Hi"}]
    ollama.create(export(tokenizer, add_bos_token=add_bos_token))
    answer = ollama.ask("chat", {"num_predict": 1}, messages=messages)
    assert answer["prompt_eval_count"] == len(tokenizer.encode(render(tokenizer, messages), add_special_tokens=False))


def test_repeats_are_not_penalised_as_they_would_be(ollama, export):
    def reply(**options):
        return ollama.ask("chat", {"num_predict": 80, **options}, messages=chats.CHATS[0])["message"]["content"]

    ollama.create(folder := export(tiny.make_tokenizer()))
    ours, penalised = reply(), reply(repeat_penalty=1.1)
    assert ours == reply(repeat_penalty=1.0) != penalised
    (folder / "Modelfile").write_text((folder / "Modelfile").read_text().replace("PARAMETER repeat_penalty 1\n", ""))
    ollama.create(folder)
    assert reply() == penalised


def test_reasoning_leaves_the_reply_if_it_would_leave_the_history(ollama, export):
    ollama.create(export(chats.make_tokenizer("qwen3_thinking_2507")))  # whose prompt opens <think>
    message = ollama.ask("chat", {"num_predict": 8}, messages=chats.CHATS[0])["message"]
    assert message["thinking"] and not message["content"]


def test_what_is_not_carried_over_is_an_error(ollama, export):
    ollama.create(folder := export(tiny.make_tokenizer()))
    assert "does not support tools" in ollama.render(chats.CHATS[0], tools=TOOLS)
    assert "no such order" in ollama.render(chats.make_chat("user", "assistant", "tool"))
    export(tiny.make_tokenizer("{{ messages | length }}" + tiny.CHATML))
    subprocess.run(["ollama", "create", "tuned"], cwd=folder, env=ollama.variables, capture_output=True, check=True)
    assert "only raw prompts" in ollama.render(chats.CHATS[0])
    assert ollama.ask("generate", {"num_predict": 2}, prompt="Hi", raw=True)["done"]


def test_a_chat_that_outgrows_the_context_keeps_its_system_turn(ollama, export):
    ollama.create(export(tokenizer := chats.make_tokenizer("gemma3")))  # which takes no reply as the first turn
    messages = chats.CHATS[3]
    expected = render(tokenizer, [messages[0], messages[-1]])
    with pytest.raises(TemplateFailure):
        render(tokenizer, [messages[0], *messages[-2:]])
    assert ollama.render(messages, options={"num_ctx": len(expected.encode()) + 50}) == expected


@pytest.mark.parametrize("how", ["full", "merged", "merge", "fourfourml", "chatml"])
def test_a_fine_tune_replies_as_in_our_chat(ollama, train, tmp_path, capsys, how):
    things = ["station", "harbour", "lighthouse", "market", "bakery", "school", "bridge", "mill"]
    rows = [
        {"prompt": f"Where is the {thing}?", "completion": f"Arr, the {thing} be north, north!"} for thing in things
    ]
    settings = {"model_name_or_path": MODEL, "train_dataset": tiny.write_rows(tmp_path / "rows.jsonl", rows)}
    settings |= {"global_batch_size": 2, "num_train_epochs": 2, "learning_rate": 2e-4}
    settings |= {"lora": True, "lora_r": 16, "save_merged": True}
    settings |= {
        "full": {"lora": False, "save_merged": False, "learning_rate": 1e-4},
        "merge": {"save_merged": False},
        "fourfourml": {"sample_format": "fourfourml", "num_train_epochs": 5, "learning_rate": 2e-3},
        "chatml": {"sample_format": "chatml"},
    }.get(how, {})
    run = train(save_strategy="no", **settings)
    folder = run.folder / ("final" if how == "full" else "merged")
    if how == "merge":
        infer.main(["merge", *spell_options({"model_name_or_path": run.folder / "final", "output_dir": folder})])
    ollama.create(folder)
    tokenizer, reasons = transformers.AutoTokenizer.from_pretrained(folder), set()
    for messages in ([], [{"role": "system", "content": "You keep a lighthouse."}]):
        for question in ("Where is the library?", "How do I boil an egg?"):
            messages.append({"role": "user", "content": question})
            (file := tmp_path / "chat.json").write_text(json.dumps(messages[:-1]))
            asking = {"model_name_or_path": folder, "prompt": question, "max_new_tokens": 24}
            capsys.readouterr()
            infer.main(["chat", *spell_options(asking | {"messages": file if messages[:-1] else None})])
            ours = capsys.readouterr().out
            theirs = ollama.ask("chat", {"num_predict": 24}, messages=messages)
            assert ollama.render(messages) == render(tokenizer, messages)
            assert theirs["message"]["content"].strip() == ours.strip() != ""
            assert theirs["prompt_eval_count"] == len(tokenizer.encode(render(tokenizer, messages)))
            messages.append(theirs["message"])
            reasons.add(theirs["done_reason"])
    assert "stop" in reasons
    shutil.rmtree(run.folder)
