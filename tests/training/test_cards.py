"""The model card, read as a Markdown parser and the Hub's client read it, and --push_to_hub against a stand-in."""

import contextlib
import html
import json
import re
import shlex
import shutil

import huggingface_hub
import pytest
import yaml
from files.file_kit import make_age
from markdown_it import MarkdownIt
from support import faults, plain, servers, tiny
from support.runs import read_weights

from shardtune.inference.options import ChatOptions, MergeOptions
from shardtune.options.parse import parse_command
from shardtune.run.export.markdown import spell_block, spell_table
from shardtune.run.published import list_files, remove_folder

ODD = "a|b `c` <img src=x> [d](e) *f* $(g) 'h' #i: \\"
MARKDOWN = MarkdownIt("commonmark").enable("table")


def read_card(folder):
    """Return its header, its text and its code blocks."""
    card = huggingface_hub.ModelCard.load(folder / "README.md")
    blocks = [(token.info, token.content) for token in MARKDOWN.parse(card.text) if token.type == "fence"]
    return card.data.to_dict(), card.text, blocks


@pytest.mark.parametrize("text", [ODD, "x\n\n# y\r\n````\n---", "_a_", "\\|", "www.example.com", "&amp;", "é 東京"])
def test_any_string_stays_text(text):
    cells = re.findall(r"(?s)<td>(.*?)</td>", MARKDOWN.render(spell_table(["a", "b"], [[text, 1]])))
    assert [html.unescape(re.sub("</?code>", "", cell).replace("<br>", "\n")) for cell in cells] == [text, "1"]
    (block,) = MARKDOWN.parse(spell_block(text, "yaml"))
    assert block.content.splitlines() == text.splitlines()


def test_a_card_tells_the_run_and_its_code_loads_the_model(train, models, data, tmp_path):
    base = shutil.copytree(models(), tmp_path / ODD)
    (base / "README.md").write_text(f"---\n{yaml.safe_dump({'license': 'other', 'license_name': ODD})}---\n")
    settings = {"model_name_or_path": base, "lora": True, "lora_r": 12, "save_merged": True, "global_batch_size": 5}
    eval_file = shutil.copy(data / "val.jsonl", tmp_path / "<v>.jsonl")
    (template := tmp_path / "new.jinja").write_text("Hello. {{ name }}" + tiny.CHATML)
    settings |= {"template_kwargs": {"name": ODD}, "trust_remote_code": True}
    run = train(2, eval_dataset=eval_file, sample_format=template, **settings)
    for name in ("merged", "final"):
        header, text, blocks = read_card(run.folder / name)
        assert (header["license"], header["license_name"], "base_model" in header) == ("other", ODD, False)
        assert not any(tag in MARKDOWN.render(text) for tag in ("<img", "<a ", "<em", "<v>"))
        counts = run.output.partition("train.jsonl: ")[2].split()[:6:2]  # rows, tokens and labels
        assert f"| train | 10 | {' | '.join(counts)} |" in text and run.config["fingerprint"]["--train_dataset"] in text
        assert f"{run.column('eval_<v>_loss')[-1]:.4f} at step 2" in text and "template is not the base's" in text
        options = yaml.safe_load(dict(blocks)["yaml"])
        assert (options["model_name_or_path"], options["train_dataset"], options["lora_r"]) == (
            ODD,
            ["train.jsonl"],
            12,
        )
        assert not any(str(folder) in text for folder in (run.folder, data, tmp_path))
        assert list_files(run.folder / name)["README.md"] == (run.folder / name / "README.md").stat().st_size
        with contextlib.chdir(run.folder / name):
            exec(dict(blocks)["python"], loaded := {})
        assert loaded["tokenizer"].chat_template.startswith("Hello. ")
        assert hasattr(loaded["model"], "peft_config") == (name == "final") == (header["library_name"] == "peft")
    (words,) = (shlex.split(code) for _, code in blocks if code.startswith("vllm"))
    assert words[2] == "BASE" and "vLLM, where BASE is" in text
    assert words[words.index("--max-lora-rank") + 1] == "32"  # OLoRA exports twice the rank
    chat, merge = (shlex.split(code)[3:] for _, code in blocks if code.startswith("shardtune"))
    assert parse_command(ChatOptions, chat).template_kwargs == {"name": ODD}
    assert parse_command(ChatOptions, chat).trust_remote_code and parse_command(MergeOptions, merge).trust_remote_code
    remove_folder(run.folder / "final")
    assert not (run.folder / "final").exists()


def test_a_card_gives_nothing_of_protected_data_away(train, tmp_path):
    rows = "".join(json.dumps({"zebra_q": f"zebra {n}?", "zebra_a": "zebra!"}) + "\n" for n in range(4))
    (path := tmp_path / "zebra.jsonl.age").write_bytes(make_age(rows.encode(), "zebra"))
    settings = {"train_dataset": path, "eval_dataset": path, "columns": "prompt=zebra_q,completion=zebra_a"}
    settings |= {"best_metric": "eval_zebra_loss", "keep_best": True, "num_train_epochs": 2, "learning_rate": 0}
    run = train(faults=[(faults.set_variable, "PASS", "zebra")], **settings)
    text = (run.folder / "final/README.md").read_text()
    assert "zebra" not in text and "eval_set1_loss" in text and "template is not" not in text
    assert "after step 1, of 2" in text and "at step 2" not in text


@pytest.fixture
def hub():
    with servers.Hub() as hub:
        yield hub


def test_an_upload_is_private_and_a_failed_one_loses_nothing(train, hub, tmp_path):
    folder, final = tmp_path / "tuned", tmp_path / "tuned/final"
    settings = {"push_to_hub": True, "output_dir": folder, "resume": True, "faults": [(servers.use_hub, hub.url)]}
    hub.failures = {"/api/": 503}
    run = train(2, fails=f"hf upload tuned {final} . --private", **settings)
    assert "the Hub does not answer" in run.output and run.progress["status"] == "finished"
    assert "--include=model.safetensors" in shlex.split(run.error.partition("Try: ")[2]), "and not the whole folder"
    weights, hub.failures = run.weights(), {}
    hub.files["me/tuned"] = {"adapter_config.json": b"of an earlier run", "scorer.json": b"too", "notes.md": b"kept"}
    (final / "rows.jsonl").write_text("the user's own")
    assert f"Uploaded {final}" in train(2, **settings).output and hub.is_private == {"me/tuned": True}
    plain.assert_close(read_weights(final), weights, 0)
    files = {path.name: path.read_bytes() for path in final.iterdir() if path.name not in ("rows.jsonl", ".shardtune")}
    assert hub.files["me/tuned"] == files | {"notes.md": b"kept"} and "README.md" in files


def test_an_upload_that_cannot_succeed_is_refused_before_step_1(train, hub):
    def attempt(token=servers.TOKEN, **settings):
        settings = {"hub_model_id": "team/open", "max_steps": 1} | settings
        return train(2, push_to_hub=True, faults=[(servers.use_hub, hub.url, token)], **settings)

    hub.is_private["team/open"], hub.failures = False, {"team/theirs/auth-check": 403}
    for settings in (
        {"token": "", "fails": "hf auth login"},
        {"token": "hf_expired", "fails": "hf auth whoami"},
        {"hub_model_id": "team/theirs", "fails": "may write"},
        {"hub_model_id": "not a name", "fails": "--hub_model_id"},
        {"fails": "team/open is public"},
    ):
        assert not (attempt(**settings).folder / "metrics.jsonl").exists()
    attempt(dry_run=True, hub_model_id="unmade")
    assert "me/unmade" not in hub.is_private and not any(hub.files.values())
    attempt(hub_private_repo=False)
    assert "model.safetensors" in hub.files["team/open"]
