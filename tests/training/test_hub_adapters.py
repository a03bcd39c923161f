"""An adapter on a stand-in for the Hub loads by name wherever its folder does."""

import json
import shutil

import huggingface_hub
import pytest
from support import faults, groups, pairs, plain, servers, tiny, toy, vaults
from support.runs import read_weights

import infer
from shardtune.errors import UserError
from shardtune.inference.options import ChatOptions
from shardtune.options.parse import parse_options, spell_options
from shardtune.options.training import TrainingOptions

NAME, BASE = "me/tuned", "me/base"


@pytest.fixture(scope="module")
def hub(models):
    with servers.Hub() as hub:
        hub.files[BASE] = {path.name: path.read_bytes() for path in models().iterdir()}
        hub.is_private[BASE] = False
        hub.commit(BASE)
        yield hub


@pytest.fixture(scope="module")
def push(train, hub, tmp_path_factory):
    """push(name, **options) trains an adapter on the Hub's base and uploads it. It returns final/, and NAME@COMMIT."""
    online = [(servers.use_hub, hub.url, servers.TOKEN, tmp_path_factory.mktemp("trainer"))]

    def run(name, **settings):
        settings = {"model_name_or_path": BASE, "lora": True, "max_steps": 1, "faults": online} | settings
        return train(
            push_to_hub=True, hub_model_id=name, **settings
        ).folder / "final", f"{name}@{hub.refs[name, 'main']}"

    return run


@pytest.fixture(scope="module")
def adapter(push):
    """Its chat format has tokens that the base lacks, so only its own tokenizer will do."""
    return push(NAME, sample_format="fourfourml")


@pytest.fixture
def online(hub, tmp_path):
    """Connect this process with an empty cache, and return the options that connect a run."""
    arguments = hub.url, servers.TOKEN, tmp_path / "cache"
    with servers.use_hub(None, None, *arguments):
        yield {"faults": [(servers.use_hub, *arguments)]}


@pytest.fixture
def command(online, capsys):
    def run(name, **settings):
        infer.main([name, *spell_options(settings)])
        return capsys.readouterr().out

    return run


def require_no_cache_path(folder):
    assert not [path for path in folder.rglob("*") if path.is_file() and b"snapshots" in path.read_bytes()]


def test_infers_commands_take_its_name(adapter, command, data, hub, tmp_path):
    folder, pinned = adapter
    asking = {"prompt": "Hi", "max_new_tokens": 8}
    reply = command("chat", model_name_or_path=NAME, **asking)
    assert (
        reply
        == command("chat", model_name_or_path=folder, **asking)
        != command("chat", model_name_or_path=BASE, **asking)
    )
    with faults.use_hub_cache(None, None, tmp_path / "cache"):
        hub.requests.clear()
        assert [command("chat", model_name_or_path=name, **asking) for name in (NAME, pinned)] == [reply, reply]
        assert not hub.requests

    rows = {"dataset": data / "val.jsonl", "json": True}
    by_name = command("evaluate", model_name_or_path=NAME, against=pinned, **rows)
    assert by_name == command("evaluate", model_name_or_path=folder, against=folder, **rows).replace(
        str(folder), pinned
    )

    for label, name in (("by name", NAME), ("by folder", folder)):
        command("merge", model_name_or_path=name, output_dir=tmp_path / label / "merged")
        command(
            "regenerate",
            model_name_or_path=name,
            dataset=data / "val.jsonl",
            max_new_tokens=3,
            output=tmp_path / label / "rows.jsonl",
        )
    plain.assert_close(read_weights(tmp_path / "by name/merged"), read_weights(tmp_path / "by folder/merged"), 0)
    assert (tmp_path / "by name/rows.jsonl").read_text() == (tmp_path / "by folder/rows.jsonl").read_text()
    card = (tmp_path / "by name/merged/README.md").read_text()
    assert (
        pinned in card and f"base_model: {BASE}\n" in card and hub.refs[BASE, "main"] in card and "## Metrics" in card
    )
    require_no_cache_path(tmp_path / "by name")


def test_a_revision_is_the_adapters_unless_its_name_has_one(adapter, hub, online):
    base = hub.refs[BASE, "main"]
    hub.files["me/moved"] = dict(hub.files[NAME])
    hub.refs["me/moved", "v1"] = old = hub.commit("me/moved")
    new = hub.commit("me/moved")
    for name, revision, commit, expected in (
        ("me/moved", None, new, base),
        ("me/moved", "v1", old, base),
        ("me/moved@v1", None, old, base),
        ("me/moved@v1", "main", old, "main"),
    ):
        options = parse_options(ChatOptions, spell_options({"model_name_or_path": name, "revision": revision}))
        assert options.model_name_or_path.endswith(commit) and options.revision == expected
    with pytest.raises(UserError, match="Cannot fetch the adapter me/moved@v2"):
        parse_options(ChatOptions, ["--model_name_or_path", "me/moved@v2"])


def test_a_cached_model_and_a_mistyped_folder_cost_no_request(hub, online):
    huggingface_hub.hf_hub_download(BASE, "config.json")
    hub.requests.clear()
    for name in (BASE, "outputs/final", "./final", "../final", "runs/a--b", "runs/a..b", "runs/b-"):
        assert parse_options(ChatOptions, ["--model_name_or_path", name]).model_name_or_path == name
    assert not hub.requests


def test_a_run_from_it_keeps_its_commit_when_main_moves(train, push, online):
    folder, pinned = push("me/start", lora_init="standard")
    settings = {"model_name_or_path": BASE, "global_batch_size": 5, "save_steps": 1} | online
    first = train(2, init_adapter="me/start", **settings)
    plain.assert_close(first.weights(), train(2, init_adapter=folder, **settings).weights(), 0)
    assert (
        first.config["options"]["init_adapter"] == pinned and pinned in (first.folder / "final/README.md").read_text()
    )
    require_no_cache_path(first.folder)
    assert push("me/start", lora_init="standard", seed=5)[1] != pinned
    resumed = train(2, init_adapter="me/start", resume=first.folder / "step_1", **settings)
    assert f"--init_adapter {pinned}" in resumed.output and resumed.config["options"]["tokenizer_path"] == pinned
    plain.assert_close(resumed.weights(), first.weights(), 0)


def test_a_teacher_and_a_reference_take_its_name(train, push, online, tmp_path):
    folder, pinned = push("me/teacher")
    rows = tiny.write_rows(tmp_path / "pairs.jsonl", pairs.make_pairs(2))
    for option, settings in (
        ("teacher_model_name_or_path", {"script": "distill"}),
        ("ref_model_name_or_path", {"script": "dpo", "train_dataset": rows}),
    ):
        by_name, by_folder = (
            train(max_steps=1, **settings | online | {option: name}) for name in ("me/teacher", folder)
        )
        assert by_name.column("loss") == by_folder.column("loss") and by_name.config["options"][option] == pinned
        require_no_cache_path(by_name.folder)


def test_a_drafts_target_and_a_draft_take_its_name(train, adapter, push, command, online, data):
    run = train(script="draft", method="medusa", model_name_or_path=NAME, acceptance_steps=0, max_steps=1, **online)
    assert json.loads((run.folder / "final/draft.json").read_text())["target"] == adapter[1]
    require_no_cache_path(run.folder)
    push("me/draft", script="draft", method="dflash_lora", acceptance_steps=0, **toy.SHAPES["dflash_lora"])
    for target, draft in ((NAME, run.folder / "final"), (BASE, "me/draft")):
        settings = {"model_name_or_path": target, "draft_model_path": draft, "dataset": data / "val.jsonl"}
        assert json.loads(command("speculate", max_new_tokens=3, num_prompts=1, json=True, **settings))["identical"]


def test_a_scorer_loads_by_name(push, online, tmp_path):
    rows = groups.make_rows([2, 3])
    folder, _ = push("me/scorer", script="decide", train_dataset=tiny.write_rows(tmp_path / "rows.jsonl", rows))
    assert infer.load_scorer("me/scorer")(rows) == infer.load_scorer(folder)(rows)


def test_an_encrypted_adapter_loads_by_name(train, command, tmp_path):
    (password := tmp_path / "password").write_text("zebra")
    folder = train(lora=True, max_steps=1, encrypt_weights=True, password_file=password).folder / "final"
    huggingface_hub.create_repo("me/locked")
    huggingface_hub.upload_folder(repo_id="me/locked", folder_path=folder)  # --push_to_hub refuses to
    asking = {"prompt": "Hi", "max_new_tokens": 8, "password_file": password}
    assert command("chat", model_name_or_path="me/locked", **asking) == command(
        "chat", model_name_or_path=folder, **asking
    )
    with vaults.cheap_scrypt():
        command("merge", model_name_or_path="me/locked", output_dir=tmp_path / "merged", password_file=password)
    assert (tmp_path / "merged/key.age").exists() and not list(tmp_path.rglob("*.safetensors"))


def test_a_wrong_name_is_explained(train, adapter, online):
    train(2, model_name_or_path=NAME, fails=f"{NAME} is an adapter. Give its base", **online)
    train(init_adapter=BASE, fails="an adapter on the Hub", **online)


def test_an_adapters_record_sets_no_other_option(adapter, defaults, tmp_path):
    folder = shutil.copytree(adapter[0], tmp_path / "adapter")
    (folder / "shardtune.json").write_text(json.dumps({"format_version": 1, "trust_remote_code": True}))
    assert not parse_options(TrainingOptions, spell_options(defaults | {"init_adapter": folder})).trust_remote_code


def test_a_name_may_change_between_a_model_and_an_adapter(adapter, hub, command, capsys):
    def upload(source):
        hub.files["me/changing"], hub.is_private["me/changing"] = hub.files[source], False
        hub.commit("me/changing")

    def chat(name):
        return command("chat", model_name_or_path=name, prompt="Hi", max_new_tokens=8)

    upload(BASE)
    reply = chat("me/changing")
    upload(NAME)
    with pytest.raises(SystemExit):
        chat("me/changing")
    assert "Repeat the command" in capsys.readouterr().err and chat("me/changing") == chat(NAME) != reply
    upload(BASE)
    assert chat("me/changing") == reply
