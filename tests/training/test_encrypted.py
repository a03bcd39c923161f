"""Runs on protected data or from an encrypted model, against the same runs in the clear."""

import hmac
import json
import os
import shlex
import shutil
import signal
import sys
from pathlib import Path

import pytest
from files.file_kit import make_age, type_into
from support import commands, faults, groups, pairs, plain, tiny, vaults
from support.ranks import ROOT
from support.runs import read_weights

import infer
import mydataset
from shardtune.errors import UserError
from shardtune.files.age import write_payload
from shardtune.files.encryption import decrypt_bytes, derive_secret
from shardtune.files.vault import forget_keys
from shardtune.model.unlocked import release_plaintexts
from shardtune.options.parse import spell_options

RUN = {"global_batch_size": 4, "max_steps": 3, "save_steps": 1, "save_total_limit": 9}
ONE_STEP = {"global_batch_size": 2, "max_steps": 1, "save_steps": 0}
STORED = Path(__file__).parent / "encrypted_v1"


@pytest.fixture(autouse=True)
def as_a_new_process():
    with vaults.cheap_scrypt():
        yield
    forget_keys()
    release_plaintexts()


@pytest.fixture(scope="module")
def password(tmp_path_factory):
    (path := tmp_path_factory.mktemp("password") / "password").write_text("open")
    return {"password_file": path}


def protect(path, folder):
    (protected := folder / f"{path.name}.age").write_bytes(make_age(path.read_bytes(), "open"))
    return protected


@pytest.fixture(scope="module")
def private(data, password, tmp_path_factory):
    return password | {"train_dataset": protect(data / "train.jsonl", tmp_path_factory.mktemp("private"))}


@pytest.fixture(scope="module")
def clear(train, private):
    return train(2, encrypt_weights=False, faults=[(faults.save_only_at, 2)], **RUN | private)


@pytest.fixture(scope="module")
def locked(train, private):
    return train(2, faults=[(faults.save_only_at, 1, 2), (vaults.write_small_files,)], **RUN | private)


def list_files(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def assert_encrypted(folder):
    names = list_files(folder)
    assert not [name for name in names if name.endswith((".safetensors", ".distcp"))]
    assert any(name.endswith((".safetensors.age", ".distcp.age")) for name in names)


def run_infer(capsys, name, **settings):
    forget_keys()
    capsys.readouterr()
    infer.COMMANDS[name](spell_options(settings))
    return capsys.readouterr().out


def test_the_last_lines_decrypt_gives_the_folder_of_a_plain_run(locked, clear, password):
    assert_encrypted(locked.folder)
    (line,) = [line for line in locked.output.splitlines() if "mydataset.py decrypt" in line]
    mydataset.main([*(words := shlex.split(line.partition("mydataset.py ")[2])), *spell_options(password)])
    opened, expected = Path(words[-1]), clear.folder / "final"
    assert f"vllm serve {opened}\n" in locked.output and "decrypt" not in clear.output
    assert list_files(opened) == list_files(expected) and opened.stat().st_mode & 0o077 == 0
    assert (opened / "model.safetensors").read_bytes() == (expected / "model.safetensors").read_bytes()
    shutil.rmtree(opened)


@pytest.mark.skipif(not shutil.which("age"), reason="the age program is not installed")
def test_the_age_program_opens_an_export_and_a_ranks_shards(locked, clear, tmp_path):
    def run_age(key, path):
        assert type_into(["age", "-d", "-i", key, "-o", tmp_path / path.stem, path], "open")[0] == 0
        return (tmp_path / path.stem).read_bytes()

    final, state = locked.folder / "final", locked.folder / "step_2/state"
    assert run_age(final / "key.age", final / "model.safetensors.age") == (
        (clear.folder / "final/model.safetensors").read_bytes()
    )
    assert run_age(state / "key.age", state / "tensors/0/__1_0_0.distcp.age").startswith(b"PK")


def test_each_rank_resumes_from_its_own_files_or_others_from_all(train, locked, clear, private):
    settings = RUN | private | {"resume": locked.folder / "step_2", "save_steps": 0}
    run = train(2, faults=[(vaults.note_reading,)], **settings)
    plain.assert_close(run.weights(), clear.weights(), tolerance=0)
    files = [name.rpartition("/")[2] for name in list_files(locked.folder / "step_2") if ".distcp" in name]
    for rank, names in enumerate(run.notes["files"]):  # the checking is shared out by size, so one may be another's
        own = {name for name in files if name.startswith(f"__{rank}_")}
        assert len(own) > 2 and own <= set(names) and sum(name not in own for name in names) <= 1
    assert (run.folder / "final/key.age").read_bytes() == (locked.folder / "final/key.age").read_bytes()
    assert train(1, **settings).column("loss") == pytest.approx(clear.column("loss"), rel=1e-5)


@pytest.mark.parametrize("name", ["tensors/0/__1_0_0.distcp.age", "key.age"])
def test_a_damaged_checkpoint_is_passed_over(train, locked, clear, private, tmp_path, name):
    for step in ("step_1", "step_2"):
        shutil.copytree(locked.folder / step, tmp_path / step)
    content = bytearray((path := tmp_path / "step_2/state" / name).read_bytes())
    content[len(content) // 3] ^= 1
    path.write_bytes(content)
    run = train(2, resume=True, output_dir=tmp_path, **RUN | private | {"save_steps": 0})
    assert f"{path} is damaged" in run.output and "after step 1" in run.output
    plain.assert_close(run.weights(), clear.weights(), tolerance=0)


def test_a_plain_checkpoint_resumes_as_it_is_or_encrypted_by_the_command(train, clear, private, password, tmp_path):
    settings = RUN | private | {"save_steps": 0, "encrypt_weights": True}
    mydataset.main(["encrypt", str(clear.folder / "step_2"), f"--output={tmp_path}/sealed", *spell_options(password)])
    assert_encrypted(tmp_path / "sealed")
    for checkpoint in (clear.folder / "step_2", tmp_path / "sealed"):
        run = train(2, resume=checkpoint, **settings)
        assert_encrypted(run.folder)
        assert ("is not encrypted" in run.output) == (checkpoint.name == "step_2")
        plain.assert_close(run.weights(), clear.weights(), tolerance=0)


def test_a_kill_in_mid_write_leaves_no_plain_weight(train, defaults, clear, private, tmp_path):
    lines = ["import sft", "from support import vaults", "vaults.die_while_writing('step_3')", "vaults.cheap_scrypt()"]
    (script := tmp_path / "dying.py").write_text("\n".join([*lines, "sft.main()"]))
    (scratch := tmp_path / "tmp").mkdir()
    settings = RUN | private | {"output_dir": tmp_path / "out", "resume": True, "save_state_only": True}
    status, output = commands.finish(commands.start(None, defaults | settings, script=script, TMPDIR=scratch))
    assert status == -signal.SIGKILL and list((tmp_path / "out").glob(".step_3.partial/state/tensors/0/*")), output
    assert_encrypted(tmp_path)
    # One that the run left as it was, since no row has its token, and that every checkpoint and export holds.
    row = clear.weights()["model.embed_tokens.weight"][tiny.make_tokenizer().encode("~")[0]].numpy().tobytes()
    assert row in (clear.folder / "step_2/state/tensors/0/__0_0.distcp").read_bytes()
    assert not any(row in (tmp_path / name).read_bytes() for name in list_files(tmp_path))
    assert train(1, **settings).column("loss") == pytest.approx(clear.column("loss"), rel=1e-5)


def test_mistakes_are_told_before_step_one(train, locked, private, tmp_path):
    train(2, push_to_hub=True, fails="add --encrypt_weights false", **private)
    train(2, model_name_or_path=locked.folder / "final", fails="final needs a password")
    train(encrypt_weights=True, fails="--encrypt_weights needs a password")
    (tmp_path / "wrong").write_text("shut")
    train(2, model_name_or_path=locked.folder / "final", password_file=tmp_path / "wrong", fails="Wrong password")
    train(2, resume=locked.folder / "step_1", password_file=tmp_path / "wrong", fails="Wrong password")
    final = shutil.copytree(locked.folder / "final", tmp_path / "final")
    os.truncate(final / "model.safetensors.age", 70_000)
    train(2, model_name_or_path=final, fails="model.safetensors.age is damaged", **private)
    (final / "key.age").unlink()
    train(2, model_name_or_path=final, fails="copy the whole folder", **private)


def test_a_typed_password_is_asked_for_once_and_a_new_one_twice(locked, private, tmp_path):
    lines = [
        "from shardtune.files.password import obtain_password",
        "from shardtune.files.sources import find_sources",
        "from shardtune.options.training import TrainingOptions",
        "import contextlib, types",
        "def make_world(): return types.SimpleNamespace(password=None, size=1, is_main=True, local_rank=0,"
        " together=contextlib.nullcontext, broadcast=lambda value: value, find_failure=lambda value: value)",
        f"options, world = TrainingOptions(model_name_or_path='{locked.folder}/final', askpass=True), make_world()",
        f"for sources in ([], find_sources('{private['train_dataset']}')): obtain_password(options, sources, world)",
        "print(len(obtain_password(TrainingOptions(model_name_or_path='m', encrypt_weights=True), [], make_world())))",
    ]
    status, shown = type_into([sys.executable, "-c", "\n".join(lines)], "open", "a typo", "a tpyo", "new", "new")
    assert status == 0 and shown.count("differ") == 1 and shown.split()[-1] == "3", shown


def test_what_starts_from_an_encrypted_model_is_encrypted(train, locked, clear, data, password, tmp_path, capsys):
    settings = ONE_STEP | {"lora": True, "save_merged": True, "save_steps": 1, "eval_dataset": data / "val.jsonl"}
    settings |= {"eval_generations": 1, "eval_generation_tokens": 2}
    expected = train(2, model_name_or_path=clear.folder / "final", **settings)
    settings |= password | {"model_name_or_path": locked.folder / "final"}
    run = train(2, faults=[(vaults.note_reading,)], **settings)
    assert_encrypted(run.folder)
    first, second = run.notes["memory"]
    assert len(first) == 1 and first == second and run.notes["files"][1] == [], "a node holds one copy"
    assert "generations.jsonl.age" in list_files(run.folder) and "shardtune-" not in str(run.config)
    for name in ("final", "merged"):
        plain.assert_close(run.weights(name), expected.weights(name), tolerance=0)
    assert list_files(run.folder / "merged") == sorted(
        {*list_files(expected.folder / "merged"), "key.age", "model.safetensors.age"} - {"model.safetensors"}
    )
    again = train(init_adapter=run.folder / "final", lora_r=None, **ONE_STEP | password)  # on a plain base
    assert_encrypted(again.folder)

    rows = {"dataset": data / "val.jsonl", "json": True, "output": tmp_path / "rows.jsonl"}
    adapter = {"model_name_or_path": run.folder / "final", **password}
    report = json.loads(run_infer(capsys, "evaluate", against=locked.folder / "final", **adapter | rows))
    assert report["loss"] == pytest.approx(run.metrics[-1]["eval_val_loss"], rel=1e-5)
    assert list_files(tmp_path) == ["rows.jsonl.age"]
    question = {"prompt": "Hello", "max_new_tokens": 3}
    assert run_infer(capsys, "chat", **adapter | question) == run_infer(
        capsys, "chat", model_name_or_path=expected.folder / "final", **question
    )
    run_infer(capsys, "merge", output_dir=tmp_path / "merged", **adapter)
    assert_encrypted(tmp_path / "merged")
    plain.assert_close(read_weights(tmp_path / "merged", "open"), expected.weights("merged"), tolerance=0)


def test_an_encrypted_teacher_or_reference_makes_the_result_encrypted(train, locked, clear, password, tmp_path):
    rows = tiny.write_rows(tmp_path / "pairs.jsonl", pairs.make_pairs(2))
    for name, own in (
        ("teacher_model_name_or_path", {"script": "distill"}),
        ("ref_model_name_or_path", {"script": "dpo", "train_dataset": rows}),
    ):
        run = train(**ONE_STEP | own | password | {name: locked.folder / "final"})
        assert_encrypted(run.folder)
        assert run.column("loss") == train(**ONE_STEP | own | {name: clear.folder / "final"}).column("loss")


def test_a_references_table_in_the_earlier_encryption_is_still_taken(train, password, tmp_path):
    rows = protect(tiny.write_rows(tmp_path / "pairs.jsonl", pairs.make_pairs(2)), tmp_path)
    settings = ONE_STEP | password | {"script": "dpo", "train_dataset": rows}
    first = train(**settings | {"save_steps": 1})
    constants = vaults.read_encrypted(first.folder / "step_1/state/constants.safetensors.age", "open")
    (tmp_path / "out").mkdir()
    with (tmp_path / "out/reference.partial").open("wb") as file:
        key = hmac.digest(derive_secret(str(rows), "open"), b"reference", "sha256")
        write_payload(constants["reference"].numpy().tobytes(), key, file)
    assert "Going on from the reference's" in train(output_dir=tmp_path / "out", **settings).output


def test_a_scorer_opens_with_its_password(train, password, tmp_path, monkeypatch):
    rows = groups.make_rows([2, 3])
    path = protect(tiny.write_rows(tmp_path / "rows.jsonl", rows), tmp_path)
    final = train(script="decide", train_dataset=path, lora=True, **ONE_STEP | password).folder / "final"
    assert_encrypted(final)
    with pytest.raises(UserError, match="needs a password"):
        infer.load_scorer(final)
    mydataset.main(["decrypt", str(final), f"--output={tmp_path}/plain", *spell_options(password)])
    expected = infer.load_scorer(tmp_path / "plain")(rows)
    forget_keys()
    assert infer.load_scorer(final, password="open")(rows) == expected
    monkeypatch.setenv("PASS", "shut")
    with pytest.raises(UserError, match="Wrong password"):
        infer.load_scorer(final)


def test_a_dump_and_its_draft_are_encrypted(train, locked, private, password, tmp_path, capsys):
    target = {"model_name_or_path": locked.folder / "final", "method": "medusa"}
    dumping = target | private | {"output_dir": tmp_path / "dump", "shard_tokens": 200, "eval_fraction": 0}
    run_infer(capsys, "dump", **dumping)
    (tmp_path / "dump/sample_00000003.safetensors.age").unlink()
    run_infer(capsys, "dump", **dumping)  # which goes on
    assert all(name.endswith((".age", ".json")) for name in list_files(tmp_path / "dump"))
    settings = ONE_STEP | target | {"script": "draft", "acceptance_steps": 0}
    run = train(train_dataset=tmp_path / "dump", **settings | password)
    assert_encrypted(run.folder)
    assert run.column("loss") == pytest.approx(train(**settings | private).column("loss"), rel=1e-4)
    train(teacher_dir=tmp_path / "shared", fails="in the clear", **settings | password)
    decoding = {"dataset": private["train_dataset"], "num_prompts": 1, "max_new_tokens": 3, "json": True}
    decoding |= {"model_name_or_path": locked.folder / "final", "draft_model_path": run.folder / "final"}
    assert json.loads(run_infer(capsys, "speculate", **decoding | password))


def test_folders_go_through_encrypt_and_decrypt_unchanged(models, data, password, tmp_path, capsys, monkeypatch):
    def convert(name, folder, *words):
        mydataset.main([name, str(folder), *words, *spell_options(password)])

    monkeypatch.setattr("shardtune.files.commands.encrypt_bytes", lambda content, key, _: make_age(content, key))
    tiny.build_model("llama").save_pretrained(model := tmp_path / "model", max_shard_size=60_000)
    (model / "notes.json").write_text("private")
    for folder in (model, shutil.copytree(data, tmp_path / "data")):
        convert("encrypt", folder)
        readable = [name for name in list_files(Path(f"{folder}.age")) if not name.endswith(".age")]
        assert readable == [name for name in list_files(folder) if name.endswith(("config.json", "index.json"))]
        convert("decrypt", f"{folder}.age", f"--output={folder}.again")
        again = Path(f"{folder}.again")
        assert {name: (again / name).read_bytes() for name in list_files(again)} == {
            name: (folder / name).read_bytes() for name in list_files(folder)
        }
    assert decrypt_bytes((tmp_path / "data.age/val.jsonl.age").read_bytes(), "open", "").startswith(b"{")
    os.truncate(max(Path(f"{model}.age").glob("*.safetensors.age")), 500)
    before = list_files(tmp_path)
    for words, reason in (
        (["decrypt", f"{model}.age"], "never overwritten"),
        (["decrypt", model, "--output=a"], "not encrypted"),
        (["encrypt", f"{model}.age"], "already encrypted"),
        (["decrypt", f"{model}.age", f"--output={tmp_path}/new"], "is damaged"),
    ):
        with pytest.raises(SystemExit):
            convert(*words)
        assert reason in capsys.readouterr().err and list_files(tmp_path) == before


def test_a_stored_encrypted_checkpoint_resumes_and_loads(train, password, capsys):
    stored = json.loads((STORED / "run.json").read_text())
    inputs = ROOT / "tests/training/checkpoint_v1"
    settings = stored["settings"] | {"model_name_or_path": inputs / "model", "train_dataset": inputs / "train.jsonl"}
    run = train(resume=STORED / "step_1", **settings | password | {"save_steps": 0})
    assert run.column("loss") == pytest.approx(stored["losses"], rel=1e-5)
    assert_encrypted(run.folder)
    loading = {"model_name_or_path": STORED / "step_1", "base_model": inputs / "model", "max_new_tokens": 1}
    assert run_infer(capsys, "chat", prompt="a", **loading | password)
