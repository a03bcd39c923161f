"""Rows with images: every layout gives what the processor gives, and pictures are told apart wherever rows are."""

import base64
import dataclasses
import json
import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import pyzipper
import torch
import transformers
from data.data_kit import assistant, chat, make_tokenizer, user, write_rows
from files.file_kit import make_age
from support.pictures import draw, needs_images, save_processor, to_bytes

from shardtune.data import prepare
from shardtune.data.commands import run_freeze, run_inspect
from shardtune.data.dataset import SupervisedDataset
from shardtune.data.load import load_datasets
from shardtune.data.pairs import PairFormat
from shardtune.data.tokenizer import load_chat_format, make_chat_format
from shardtune.distillation.options import DistillOptions
from shardtune.drafts.options import DraftOptions, SpeculateOptions
from shardtune.errors import UserError
from shardtune.options.data import DatasetOptions
from shardtune.preferences.pairs import KtoPlan, _mark
from shardtune.world import World

pytestmark = needs_images
IMAGES = {"a.png": draw(0), "b.png": draw(1), "wide.png": draw(2, (40, 10))}
A = to_bytes(IMAGES["a.png"])
BASE64 = base64.b64encode(A).decode()
URL = f"data:image/png;base64,{BASE64}"
SLOT = {"type": "image"}


def text(words):
    return {"type": "text", "text": words}


def ask(*parts):
    return {"messages": [user([*parts, text("Q")]), assistant("A")]}


def row(image, question="Q"):
    return {"image": image, "question": question, "answer": "A"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(save_processor(tmp_path_factory.mktemp("processor")))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data").mkdir()
    for name, image in IMAGES.items():
        image.save(tmp_path / "data" / name)
    return tmp_path / "data"


@pytest.fixture
def load(model, folder):
    def load(rows, password=None, pairs=False, whole=False, **settings):
        path = write_rows(folder / "rows.jsonl", rows) if isinstance(rows, list) else str(rows)
        options = DatasetOptions(train_dataset=(path,), **settings)
        options.check()
        chats = load_chat_format(model, options, takes_weights=True)
        datasets = load_datasets(
            options, PairFormat.extend(chats, takes_rated=True) if pairs else chats, password, World()
        )
        return datasets if whole else datasets[0]

    return load


@pytest.fixture(scope="module")
def assert_plain(model):
    processor = transformers.AutoProcessor.from_pretrained(model)
    one_turn = [("user", [SLOT, text("Q")]), ("assistant", [text("A")])]

    def assert_plain(sample, turns=one_turn, names=("a.png",)):
        messages = [{"role": role, "content": content} for role, content in turns]
        rendered, images = processor.apply_chat_template(messages), [IMAGES[name] for name in names]
        assert sample.input_ids.tolist() == processor(text=rendered.rstrip(), images=images)["input_ids"][0]
        assert processor.decode(sample.input_ids[sample.trained]) == "A<|im_end|>" * rendered.count("assistant")
        for picture, image in zip(sample.pictures, images, strict=True):
            wanted = processor(text="<image>", images=[image], return_tensors="pt")
            assert sample.input_ids[picture.start : picture.stop].tolist() == wanted["input_ids"][0].tolist()
            assert torch.equal(picture.load()["pixel_values"], wanted["pixel_values"])
            assert picture.shapes["pixel_values"] == wanted["pixel_values"].shape

    return assert_plain


def test_every_layout_gives_what_the_processor_gives(load, folder, assert_plain):
    rows = [
        row("a.png"),
        row(str(folder / "a.png")),
        row(".\\a.png"),
        row(URL),
        row(BASE64),
        row({"bytes": None, "path": "a.png"}),
        {"file_name": "a.png", "prompt": "Q", "completion": "A"},
        ask(SLOT) | {"images": ["a.png"]},  # TRL
        ask({"type": "image", "text": None, "index": 0}) | {"images": ["a.png"]},
        {"prompt": [user("Q")], "completion": [assistant("A")], "image": "a.png"},
        {"messages": chat("<image>Q", "A"), "images": ["a.png"]},  # LLaMA-Factory and ms-swift
        {"instruction": "<image>Q", "input": "", "output": "A", "images": "a.png"},
        {"image": "a.png", "conversations": [{"from": "human", "value": "<image>\nQ"}, {"from": "gpt", "value": "A"}]},
        ask({"type": "image", "path": "a.png"}),  # axolotl
        ask({"type": "image", "path": "a.png"}) | {"images": ["a.png"]},
        ask({"type": "image", "base64": BASE64}),
        ask({"type": "image", "image": (folder / "a.png").as_uri()}),
        ask({"type": "image_url", "image_url": {"url": URL, "detail": "low"}}),  # OpenAI
        ask({"type": "input_image", "image_url": URL}),
        ask({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}}),  # Anthropic
        ask({"image": {"format": "png", "source": {"bytes": BASE64}}}),  # Bedrock
        ask({"inlineData": {"mimeType": "image/png", "data": BASE64}}),  # Google
        {"messages": [user("Q") | {"images": [BASE64]}, assistant("A")]},  # Ollama
    ]
    dataset = load(rows)
    for number in range(len(rows)):
        assert_plain(*dataset.samples(number))
    assert (dataset.num_pictures, dataset.num_copies) == (1, len(rows) - 1)


def test_tables_and_archives(load, folder, tmp_path, assert_plain):
    (folder / "rows.csv").write_text('image,question,answer\na.png,Q,A\n"[""a.png""]",Q,A\n[\'a.png\'],Q,A\n,Q,A\n')
    dataset = load(folder)
    assert [len(dataset.samples(number)[0].pictures) for number in range(4)] == [1, 1, 1, 0]
    pq.write_table(pa.Table.from_pylist([row({"bytes": A, "path": "gone.png"})]), tmp_path / "rows.parquet")
    for path in (folder, shutil.make_archive(tmp_path / "all", "zip", tmp_path, "data"), tmp_path / "rows.parquet"):
        assert_plain(*load(path).samples(0))
    elsewhere = write_rows(tmp_path / "rows.jsonl", [{"photo": "a.png", "ask": "Q", "say": "A"}])
    columns = {"images": "photo", "prompt": "ask", "completion": "say"}
    assert_plain(*load(elsewhere, columns=columns, image_folder=str(folder)).samples(0))


def test_several_images_in_user_and_tool_turns(load, assert_plain):
    result = {"type": "tool_result", "content": [text("R"), {"type": "image", "path": "a.png"}]}
    messages = [user([SLOT, text("and"), SLOT]), assistant("A"), user([result]), assistant("A")]
    (sample,) = load([{"messages": messages, "images": ["wide.png", "b.png"]}]).samples(0)
    reply = ("assistant", [text("A")])
    turns = [("user", [SLOT, text("and"), SLOT]), reply, ("tool", [text("R"), SLOT]), reply]
    assert_plain(sample, turns, ["wide.png", "b.png", "a.png"])


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (row("gone.png"), r"'gone.png' cannot be used: there is no such file"),
        (row("file://[scans]/a.png"), "no such file"),
        (row("[{[1]: 2}]"), "no such file"),
        (row("rows.jsonl"), "none of the formats"),
        (row("https://example.invalid/a.png"), "not fetched"),
        (row(URL[:200]), "cut short"),
        (row(["a.png", "b.png"], "<image>Q"), "number 1, and its images 2"),
        (row([], "<image>Q"), "number 1, and its images 0"),
        (ask(SLOT), "number 1, and its images 0"),
        ({"messages": chat("Q", "<image>"), "image": "a.png"}, "message 2 has an image"),
        ({"text": "A caption", "image": "a.png"}, "no user turn"),
        ({"question": "Q", "answer": "A", "image_1": "a.png"}, "unknown name holds an image"),
        ({"messages": chat("Q", "A"), "img": [{"bytes": None, "path": "a.png"}]}, "unknown name holds an image"),
        (row("a.png") | {"videos": ["a.mp4"]}, "video content"),
    ],
)
def test_a_bad_row_is_found_before_training(load, bad, cause):
    with pytest.raises(UserError, match=f"rows.jsonl, line 2: .*{cause}"):
        load([row("a.png"), bad])
    assert len(load([row("a.png"), bad], skip_bad_rows=True)) == 1


def test_the_slot_token_is_text_in_a_prompt_and_refused_in_a_reply(load):
    dataset = load([row("a.png"), {"messages": chat("<image>", "A")}])
    assert dataset.samples(0)[0].pictures[0].slot_id not in dataset.samples(1)[0].input_ids
    with pytest.raises(UserError, match=r"row 1.*spells the token"):
        load([row("a.png"), {"messages": chat("Q", "<image>")}])


@pytest.mark.parametrize("no_mask", [False, True])
def test_no_cut_or_label_falls_inside_an_image(load, no_mask):
    rows = [{"messages": chat("Q", "A", "<image>Q", "A"), "image": "a.png"}]
    (whole,) = load(rows, no_mask=no_mask).samples(0)
    (picture,) = whole.pictures
    assert not whole.trained[picture.start : picture.stop].any()
    for length in (picture.start + 1, picture.start + 30, picture.stop - 1):
        (cut,) = load(rows, max_length=length, no_mask=no_mask).samples(0)
        assert not cut.pictures
        assert len(cut) <= picture.start


def test_processor_kwargs_set_the_resolution(load):
    (picture,) = load([row("a.png")], processor_kwargs={"do_image_splitting": False}).samples(0)[0].pictures
    (tiled,) = load([row("a.png")]).samples(0)[0].pictures
    assert (picture.num_slots, tiled.num_slots, picture.load()["pixel_values"].shape[1]) == (4, 20, 1)
    assert picture.digest != tiled.digest
    with pytest.raises(UserError, match="Did you mean do_image_splitting"):
        load([row("a.png")], processor_kwargs={"image_splitting": False})
    with pytest.raises(UserError, match="--processor_kwargs"):
        load([row("a.png")], processor_kwargs={"size": {"longest_edge": "large"}})


def test_a_changed_picture_is_noticed_by_the_cache_the_fingerprint_and_the_step(load, folder, preparations):
    before = load([row("a.png")])
    assert load([row("a.png")]).fingerprint == before.fingerprint
    assert len(preparations) == 1
    status = (folder / "a.png").stat()
    IMAGES["b.png"].save(folder / "a.png")
    os.utime(folder / "a.png", ns=(status.st_atime_ns, status.st_mtime_ns))
    after = load([row("a.png")])
    assert {name for name, value in after.fingerprint.items() if before.fingerprint[name] != value} == {
        "--train_dataset",
        "an image or a row of --train_dataset",
    }
    with pytest.raises(UserError, match=r"a\.png' has changed"):
        before.samples(0)[0].pictures[0].load()


def test_the_cache_follows_a_moved_folder_a_mended_image_and_a_lost_copy(load, folder, token_cache, assert_plain):
    rows = [row("a.png"), row("late.png"), row(URL, "Other")]
    assert len(load(rows, skip_bad_rows=True)) == 2
    shutil.copy(folder / "b.png", folder / "late.png")
    first = load(rows, skip_bad_rows=True)
    assert len(first) == 3
    moved = shutil.copytree(folder, folder.with_name("moved"))
    assert load(moved, skip_bad_rows=True).fingerprint == first.fingerprint
    IMAGES["b.png"].save(folder / "a.png")
    load(folder, skip_bad_rows=True)
    assert_plain(*load(moved, skip_bad_rows=True).samples(0))
    load([row(URL)])
    shutil.rmtree(token_cache / "images")
    assert_plain(*load([row(URL)]).samples(0))


@pytest.mark.parametrize("kind", ["zip", "zip in age", "folder", "rows"])
def test_encrypted_pictures_stay_encrypted(load, tmp_path, token_cache, assert_plain, preparations, kind):
    files = {"a.png": A, "rows.jsonl": json.dumps(row(URL if kind == "rows" else "a.png")).encode()}
    (path := tmp_path / "locked").mkdir()
    if kind == "zip":
        with pyzipper.AESZipFile(path / "all.zip", "w", encryption=pyzipper.WZ_AES) as archive:
            archive.setpassword(b"pw")
            archive.writestr("large.png", to_bytes(draw(5, (700, 700))))  # stored, and past what is checked at once
            for name, content in files.items():
                archive.writestr(name, content)
    elif kind == "zip in age":
        with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
            for name, content in files.items():
                archive.writestr(name, content)
        (path / "all.zip.age").write_bytes(make_age((tmp_path / "all.zip").read_bytes(), "pw"))
    else:
        for name, content in files.items():
            (path / f"{name}.age").write_bytes(make_age(content, "pw"))
    for _ in range(2):
        (sample,) = load(path, "pw").samples(0)
        assert_plain(sample)
    assert len(preparations) == 1
    assert sample.pictures[0].secret
    stored = [file for file in token_cache.rglob("*") if file.is_file()]
    assert any("images" in file.parts for file in stored)
    for file in stored:
        for secret in (A[:4], A[100:116], sample.pictures[0].digest.encode(), b"a.png"):
            assert secret not in bytes(file) + file.read_bytes()


def test_workers_read_an_archive_as_one_process_does(load, folder, tmp_path, monkeypatch):
    write_rows(folder / "rows.jsonl", [row(name, f"Q{n}") for n, name in enumerate([*IMAGES] * 4)])
    path = shutil.make_archive(tmp_path / "all", "zip", folder)
    monkeypatch.setattr(prepare, "_CHUNK_BYTES", 1)
    alone, forked = (load(path, num_proc=count, cache_dir=str(tmp_path / str(count))) for count in (1, 2))
    assert alone.fingerprint == forked.fingerprint
    assert [np.asarray(forked.samples(n)[0].pictures[0].open()).tolist() for n in range(3)] == [
        np.asarray(image).tolist() for image in IMAGES.values()
    ]


def test_copies_and_overlaps_tell_pictures_apart(load, folder):
    others = write_rows(folder / "eval.jsonl", [row("a.png"), row(URL, "New"), row("b.png", "Other")])
    dataset = load([row("a.png"), row("b.png"), row("a.png", "Other"), row(URL)], eval_dataset=(others,))
    assert dataset.num_copies == 1
    assert dataset.overlaps.count() == {"eval": {"rows": 3, "trained": 1, "copies": 1}}


def test_a_pictures_rows_stay_on_one_side(load, folder):
    for number in range(12):
        draw(number).save(folder / f"{number}.png")
    rows = [row(f"{n % 12}.png", f"Q{n // 12}") for n in range(36)] + [row(["0.png", "1.png"]), row(None)]
    for seed in range(3):
        train, eval_sets = load(rows, whole=True, eval_fraction=0.3, seed=seed)
        trained, held = (
            {picture.digest for n in range(len(side)) for picture in side.samples(n)[0].pictures}
            for side in (train, eval_sets["validation"])
        )
        assert len(held) >= 3
        assert len(trained) + len(held) == len(trained | held) == 12


def test_pairs(load, assert_plain):
    sides = {"chosen": [assistant("A")], "rejected": [assistant("B")]}
    whole = ask({"type": "image", "path": "a.png"})["messages"]
    rows = [
        {"prompt": [user([SLOT, text("Q")])], "images": ["a.png"]} | sides,
        {"chosen": whole, "rejected": [whole[0], assistant("B")]},
        {"messages": chat("<image>Q", "A"), "rejected_response": "B", "images": ["a.png"]},
        {"messages": chat("<image>Q", "A"), "images": ["a.png"], "rejected_images": ["b.png"]},
    ]
    dataset = load(rows, pairs=True)
    for number, name in enumerate(["a.png", "a.png", "a.png", "b.png"]):
        chosen, rejected = dataset.samples(number)
        assert_plain(chosen)
        assert rejected.is_rejected
        assert np.array_equal(rejected.pictures[0].open(), IMAGES[name])
    assert len({sample.key for sample in _mark([chosen, rejected], 0)}) == 2  # for the reference's log-probabilities
    assert KtoPlan(dataset, 2, 0, 1, None, 1000)._graft(chosen, rejected).pictures == chosen.pictures


def test_what_cannot_carry_images_refuses_them(load, model, folder, tmp_path):
    path = write_rows(folder / "rows.jsonl", [row("a.png")] * 2)
    load(path)  # the cache then has them
    refusal = r"image content.*Images need a vision-language model, and sft\.py or dpo\.py"
    with pytest.raises(UserError, match=refusal):
        load(path, streaming=True)
    with pytest.raises(UserError, match=refusal):
        run_freeze([path, "--tokenizer_path", model, "--output_dir", str(tmp_path / "frozen")])
    with pytest.raises(UserError, match="gives only tokens"):
        SupervisedDataset(path, model)
    options = DatasetOptions(train_dataset=(path,))
    options.check()
    with pytest.raises(UserError, match=refusal):
        load_datasets(options, make_chat_format(make_tokenizer(), options), None, World())
    for script in (DistillOptions, DraftOptions, SpeculateOptions):
        own = type("Own", (DatasetOptions,), {"takes_images": script.takes_images})(**dataclasses.asdict(options))
        with pytest.raises(UserError, match=refusal):
            load_datasets(own, load_chat_format(model, options), None, World())


@pytest.mark.parametrize(
    "settings", [{"skip_bad_rows": True}, {"columns": {"prompt": "question", "completion": "answer"}}]
)
def test_tokens_that_were_cached_without_their_images_are_made_again(load, model, folder, tmp_path, settings):
    path = write_rows(folder / "rows.jsonl", [row("a.png"), row(None, "Other")])
    text_model = shutil.copytree(model, tmp_path / "text", ignore=shutil.ignore_patterns("*processor_config.json"))
    options = DatasetOptions(train_dataset=(path,), **settings)
    options.check()
    assert not load_datasets(options, load_chat_format(str(text_model), options, True), None, World())[0].has_pictures
    assert load(path, **settings).has_pictures


def test_a_template_that_shows_no_image_is_refused(load):
    with pytest.raises(UserError, match="writes 0 placeholders for 1 images"):
        load([row("a.png")], sample_format="chatml")


def test_inspect_shows_each_images_size_and_tokens(model, folder, capsys):
    path = write_rows(Path(folder, "rows.jsonl"), [row("a.png"), row("wide.png")])
    run_inspect([path, "--tokenizer_path", model])
    shown = capsys.readouterr().out
    assert "2 distinct, from 40x10 to 24x24 pixels" in shown
    run_inspect([path, "--tokenizer_path", model, "--json"])
    (image,) = json.loads(capsys.readouterr().out.splitlines()[-1])["images"]
    assert f"user\n<image 40x10, {image['stop'] - image['start']} tokens>Q" in shown
