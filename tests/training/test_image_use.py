"""What is done with a model that saw images: its exports, its replies, and infer.py's evaluate and chat."""

import base64
import contextlib
import functools
import io
import json
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from support import faults, plain, tiny
from support.pictures import needs_images
from support.vaults import cheap_scrypt

import infer
import mydataset
from benchmarks.tiny_images import ROWS, compute_losses, draw_picture, save_pictures, save_tiny, write_row
from shardtune.data.processor import Processor
from shardtune.errors import escape_controls
from shardtune.inference.comparison import compare, compare_all, pool_by_pictures
from shardtune.model.parts import list_end_ids
from shardtune.options.parse import spell_options
from shardtune.run.export.engines import spell_serve_commands

pytestmark = needs_images
ONE_TILE = {"do_image_splitting": False}
COUNT = 5  # tokens in a reply


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    @functools.cache
    def save(family):
        save_tiny(family, folder := tmp_path_factory.mktemp(family))
        return folder

    return save


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    save_pictures(folder := tmp_path_factory.mktemp("rows"))
    tiny.write_rows(folder / "rows.jsonl", [write_row(*row) for row in ROWS])
    return folder / "rows.jsonl"


@pytest.fixture(scope="module")
def tuned(train, base, rows):
    """On two ranks, of which one has no picture for the last reply."""
    return train(
        2, model_name_or_path=base("idefics3"), train_dataset=rows, eval_dataset=rows, processor_kwargs=ONE_TILE,
        lora=True, save_merged=True, learning_rate=1e-3, eval_generations=5, eval_generation_tokens=COUNT,
    )  # fmt: skip


@pytest.fixture
def run_infer(capsys):
    def run(command, *words, fails=None, **settings):
        capsys.readouterr()
        with pytest.raises(SystemExit) if fails else contextlib.nullcontext():
            infer.main([command, *map(str, words), *spell_options(settings)])
        printed = capsys.readouterr()
        assert (fails or "") in printed.err
        return printed.out

    return run


@torch.no_grad()
def measure_plainly(model, processor):
    return pytest.approx(torch.cat(compute_losses(model, processor)).mean().item(), rel=1e-4)


@torch.no_grad()
def reply_plainly(model, processor, messages, numbers):
    """One prompt alone, from its pixels."""
    text = processor.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    images = {"images": [list(map(draw_picture, numbers))]} if numbers else {}
    inputs = processor(text=[text], **images, return_tensors="pt", add_special_tokens=False)
    ends = [processor.tokenizer.eos_token_id, *list_end_ids(model.generation_config)]
    (ids,) = model.generate(**inputs, max_new_tokens=COUNT, eos_token_id=ends).tolist()
    return [token for token in ids[inputs["input_ids"].size(1) :] if token not in ends]


def list_plain_replies(model, processor):
    replies = (reply_plainly(model, processor, write_row(*row)["messages"][:1], row[1]) for row in ROWS)
    return [processor.tokenizer.decode(reply, clean_up_tokenization_spaces=False) for reply in replies]


@pytest.mark.parametrize("name", ["final", "merged"])
def test_the_code_on_a_card_gives_the_trained_loss(tuned, base, name):
    card = (tuned.folder / name / "README.md").read_text()
    with contextlib.chdir(tuned.folder / name):
        exec(re.search(r"(?s)```python\n(.*?)```", card)[1], loaded := {})
    loss = tuned.column("eval_rows_loss")[-1]
    assert loss == measure_plainly(loaded["model"], loaded["processor"])
    assert loss != measure_plainly(loaded["model"], transformers.AutoProcessor.from_pretrained(base("idefics3")))
    assert "pipeline_tag: image-text-to-text" in card and "3 distinct images" in card and "--image FILE" in card
    assert ("vllm serve" in card) == (name == "merged")  # an engine would give the adapter its base's resolution


def test_merging_and_training_on_keep_an_adapters_resolution(tuned, train, base, rows, run_infer, tmp_path):
    run_infer("merge", model_name_or_path=tuned.folder / "final", output_dir=tmp_path / "merged")
    settings = {"model_name_or_path": base("idefics3"), "train_dataset": rows, "eval_dataset": rows}
    later = train(init_adapter=tuned.folder / "final", learning_rate=0, lora_r=None, **settings)
    loss = tuned.column("eval_rows_loss")[-1]
    assert later.column("eval_rows_loss")[-1] == pytest.approx(loss, rel=1e-4)
    for folder in (tmp_path / "merged", later.folder / "final"):
        assert loss == measure_plainly(plain.load(folder), transformers.AutoProcessor.from_pretrained(folder))


@pytest.mark.parametrize("lora", [False, True])
def test_an_encrypted_export_of_a_model_with_a_text_class_keeps_its_tower(
    train, base, rows, tmp_path, monkeypatch, lora
):
    settings = {"model_name_or_path": base("qwen3_5"), "train_dataset": rows, "eval_dataset": rows, "lora": lora}
    if not lora:
        settings |= {"processor_kwargs": {"size": {"shortest_edge": 32**2, "longest_edge": 64**2}}}
        settings |= {"unfrozen_parameters": "merger,layers"}
    run = train(encrypt_weights=True, faults=[(faults.set_variable, "PASS", "zebra")], **settings)
    monkeypatch.setenv("PASS", "zebra")
    with cheap_scrypt():
        mydataset.main(["decrypt", str(run.folder / "final"), "--output", str(folder := tmp_path / "plain")])
    model = plain.load(folder) if lora else transformers.AutoModelForImageTextToText.from_pretrained(folder)
    assert run.column("eval_rows_loss")[-1] == measure_plainly(model, Processor(str(folder)).loaded)
    assert "vLLM" in spell_serve_commands(folder)


def test_an_adapter_that_was_trained_on_text_goes_on_with_images(train, base, rows):
    settings = {"model_name_or_path": base("qwen3_5"), "lora": True, "max_steps": 1}
    first = train(**settings)
    run = train(**settings, train_dataset=rows, init_adapter=first.folder / "final", lora_r=None)
    assert run.weights().keys() == first.weights().keys()


def test_an_adapter_on_the_tower_is_not_offered_to_an_engine(train, base, rows):
    run = train(model_name_or_path=base("idefics3"), train_dataset=rows, lora=True, lora_target_modules="fc1")
    assert "vLLM cannot load an adapter with factors on the vision tower" in run.output
    assert "vllm serve" not in run.output


def test_an_exports_processor_has_the_template_that_was_trained(train, base, rows, tmp_path):
    source = shutil.copytree(base("idefics3"), tmp_path / "source")
    (source / "chat_template.json").write_text(json.dumps({"chat_template": "another"}))
    final = train(model_name_or_path=source, train_dataset=rows, dry_run=True).folder / "final"
    assert (
        transformers.AutoProcessor.from_pretrained(final).chat_template == (final / "chat_template.jinja").read_text()
    )


def test_an_adapter_on_the_tower_has_other_features_at_another_scale(train, base, rows, run_infer):
    settings = {"lora": True, "lora_target_modules": "connector", "learning_rate": 0.1, "max_steps": 1}
    folder = train(model_name_or_path=base("idefics3"), train_dataset=rows, **settings).folder / "final"
    evaluate = functools.partial(run_infer, "evaluate", "--json", model_name_or_path=folder, dataset=rows)
    evaluate()
    config = folder / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 1}))
    assert evaluate() == evaluate(cache_dir=folder.parent / "empty")


def test_generations_during_a_run_see_their_pictures(tuned):
    lines = [json.loads(line) for line in (tuned.folder / "generations.jsonl").read_text().splitlines()][-len(ROWS) :]
    processor = transformers.AutoProcessor.from_pretrained(tuned.folder / "final")
    assert [line["reply"] for line in lines] == list_plain_replies(plain.load(tuned.folder / "final"), processor)
    assert lines[0]["reply"] != lines[2]["reply"]  # only their pictures differ
    assert re.findall(r"\[image, .*?\]", lines[3]["prompt"]) == ["[image, 64 x 96]", "[image, 128 x 96]"]
    assert "<image>" not in lines[3]["prompt"]


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_evaluate_gives_each_row_its_plain_loss_and_reply(base, rows, run_infer, tmp_path, family):
    settings = {"max_new_tokens": COUNT, "output": tmp_path / "out.jsonl"}
    run_infer("evaluate", model_name_or_path=base(family), dataset=rows, **settings)
    lines = [json.loads(line) for line in settings["output"].read_text().splitlines()]
    model = transformers.AutoModelForImageTextToText.from_pretrained(base(family))
    processor = Processor(str(base(family))).loaded
    losses = [row.mean().item() for row in compute_losses(model, processor)]
    assert [line["loss"] for line in lines] == pytest.approx(losses, rel=1e-4)
    replies = [line["replies"][0]["reply"] for line in lines]
    assert replies == list_plain_replies(model, processor) and replies[0] != replies[2]  # only their pictures differ


def test_the_base_is_compared_at_the_runs_resolution(tuned, base, run_infer):
    settings = {"model_name_or_path": tuned.folder / "final", "against": base("idefics3"), "json": True}
    report = json.loads(run_infer("evaluate", held_out=True, **settings))
    assert report["loss"] == pytest.approx(tuned.column("eval_rows_loss")[-1], rel=1e-4)
    processor = transformers.AutoProcessor.from_pretrained(base("idefics3"), **ONE_TILE)
    assert report["against"]["loss"] == measure_plainly(plain.load(base("idefics3")), processor)
    assert (report["num_rows"], report["num_pictures"]) == (5, 3)


def test_asking_more_about_the_same_pictures_does_not_narrow_an_interval():
    first, second = np.array([[1, 1], [1, 1], [0, 1], [1, 1]]), np.array([[0, 1], [1, 1], [1, 1], [0, 1]])
    pictures = [frozenset(name) for name in "abcd" for _ in range(7)]
    pooled = (pool_by_pictures({"exact_match": sums.repeat(7, 0)}, pictures) for sums in (first, second))
    assert compare_all(*pooled)["exact_match"] == pytest.approx(compare(first, second, True))
    assert (pool_by_pictures({"loss": first}, [frozenset()] * 4)["loss"] == first).all()  # rows of text stay apart


def test_a_chat_shows_its_pictures_as_training_did(tuned, rows, run_infer, monkeypatch, tmp_path):
    folder, files = tuned.folder / "final", [rows.parent / f"{number}.png" for number in range(3)]
    model, processor = plain.load(folder), transformers.AutoProcessor.from_pretrained(folder)

    def chat(typed, *words, **settings):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        return run_infer("chat", *words, model_name_or_path=folder, max_new_tokens=COUNT, **settings)

    def spell(reply):
        return escape_controls(processor.tokenizer.decode(reply, skip_special_tokens=True)) + "\n"

    question = [{"role": "user", "content": [{"type": "image"}, {"type": "image"}, {"type": "text", "text": "Hm?"}]}]
    first, other = (spell(reply_plainly(model, processor, question, numbers)) for numbers in ([2, 0], [1, 1]))
    assert chat("", "--image", files[2], "--image", files[0], prompt="Hm?") == first != other
    assert chat("Hm?\n/reset\nHm?\n", "--image", files[2], files[0]) == first * 2
    row = write_row(*ROWS[3])
    del row["messages"][1]
    tiny.write_rows(earlier := rows.with_name("earlier.jsonl"), [row])
    assert chat("", messages=earlier) == spell(reply_plainly(model, processor, row["messages"], [2, 0]))


def test_images_that_cannot_be_shown_are_refused(base, models, rows, run_infer, tmp_path):
    seeing, picture = {"model_name_or_path": base("idefics3")}, rows.with_name("0.png")
    run_infer("chat", image=rows, fails=f"--image {rows}: it is in none of the formats", **seeing)
    run_infer("chat", image="absent.png", fails="--image absent.png is no file", **seeing)
    run_infer("chat", image=picture, model_name_or_path=models(), fails="Images need a vision-language model")
    run_infer("evaluate", dataset=rows, against=models(), fails="Images need a vision-language model", **seeing)
    run_infer(
        "regenerate",
        dataset=rows,
        output=tmp_path / "own.jsonl",
        fails="has image content",
        model_name_or_path=models(),
    )


def test_regenerate_answers_about_pictures_in_rows_that_training_reads(base, rows, run_infer, tmp_path):
    """The first picture is in the row itself, and the others are files beside it."""
    given = [json.loads(line) for line in rows.read_text().splitlines()]
    given[0]["images"] = [base64.b64encode(rows.with_name("0.png").read_bytes()).decode()]
    del given[1]["messages"][-1]
    folder, output = base("idefics3"), tmp_path / "own.jsonl"
    dataset = tiny.write_rows(rows.with_name("mixed.jsonl"), given)
    run_infer("regenerate", model_name_or_path=folder, dataset=dataset, output=output, max_new_tokens=COUNT)
    written = [json.loads(line) for line in output.read_bytes().splitlines()]
    with_replies = [write_row(*row) for row in ROWS]
    for row, own in zip(with_replies, written, strict=True):
        row["messages"][-1] = own["messages"][-1]
    measure = functools.partial(run_infer, "evaluate", model_name_or_path=folder, json=True)
    expected = json.loads(measure(dataset=tiny.write_rows(rows.with_name("answered.jsonl"), with_replies)))
    assert json.loads(measure(dataset=output))["loss"] == pytest.approx(expected["loss"], rel=1e-6)
    measure(dataset=rows, max_new_tokens=COUNT, output=tmp_path / "replies.jsonl")
    replies = [json.loads(line)["replies"][0]["reply"] for line in (tmp_path / "replies.jsonl").open()]
    assert [row["messages"][-1]["content"] for row in written] == replies
