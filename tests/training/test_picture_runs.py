"""What the scripts make of rows with images: a resume knows its pictures, and those that cannot train them say so."""

import pytest
import torch
import transformers
from support import plain, reward_kit, tiny
from support.pictures import draw, needs_images, save_processor

import grpo

pytestmark = needs_images


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = save_processor(tmp_path_factory.mktemp("base"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    config = transformers.Idefics3Config(
        text_config=tiny.SIZES | {"model_type": "llama", "vocab_size": len(tokenizer)},
        vision_config=tiny.VISION,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        scale_factor=1,
        pad_token_id=None,
    )
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return folder


@pytest.fixture
def settings(base, tmp_path):
    for number in range(4):
        draw(number).save(tmp_path / f"{number}.png")
    rows = [{"image": f"{number}.png", "question": "What?", "answer": "That."} for number in range(4)]
    return {"model_name_or_path": base, "train_dataset": tiny.write_rows(tmp_path / "rows.jsonl", rows)}


def test_a_resume_refuses_a_changed_picture(train, settings, tmp_path):
    settings |= {"output_dir": tmp_path / "run", "global_batch_size": 2, "max_steps": 2, "save_steps": 1}
    train(**settings)
    settings |= {"resume": tmp_path / "run/step_1", "output_dir": tmp_path / "again"}
    draw(9).save(tmp_path / "3.png")
    train(**settings, fails="an image or a row of --train_dataset changed")
    draw(3).save(tmp_path / "3.png")
    train(**settings)


def test_grpo_samples_and_trains_behind_each_rows_own_picture(train, settings, base, tmp_path):
    (notes := tmp_path / "notes").mkdir()
    rows = [{"image": f"{n}.png", "prompt": "What?", "tag": str(n), "notes": str(notes)} for n in range(2)]
    tiny.write_rows(settings["train_dataset"], rows)
    settings |= {"reward": reward_kit.name("mixed", "note"), "num_generations": 2, "max_new_tokens": 3}
    run = train(script="grpo", **settings, record_gradients=True)
    model, processor, found = plain.load(base), transformers.AutoProcessor.from_pretrained(base), []
    for own in reward_kit.read_notes(notes):
        parts = [{"type": "image"}, {"type": "text", "text": own["prompts"]}]
        text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
        inputs, reply = processor(text=text, images=draw(int(own["tag"])), return_tensors="pt"), own["completion_ids"]
        ids = torch.cat([inputs.input_ids, torch.tensor([reply])], 1)
        logits = model(input_ids=ids, pixel_values=inputs.pixel_values).logits[0, -len(reply) - 1 : -1]
        found.append((logits.log_softmax(1)[range(len(reply)), reply], reward_kit.mixed([reply], ["a"])[0]))
    advantages = grpo.compute_advantages(torch.tensor([reward for _, reward in found]).view(2, 2)).flatten()
    weighted = torch.cat([-advantage * logps for advantage, (logps, _) in zip(advantages, found, strict=True)])
    weighted.mean().backward()
    plain.assert_close(run.gradients[0], {name: model.get_parameter(name).grad for name in run.gradients[0]})


@pytest.mark.parametrize("script", ["distill", "draft", "decide"])
def test_other_scripts_refuse_images(train, settings, base, script):
    own = {"distill": {"teacher_model_name_or_path": base}, "draft": {"method": "medusa"}, "decide": {}}[script]
    train(script=script, **settings, **own, fails="Images need a vision-language model, and sft.py or dpo.py")


@pytest.mark.parametrize(("loss_type", "first_loss"), [("sigmoid", 0.693147), ("kto", 0.5)])
def test_a_pair_whose_sides_differ_only_in_their_picture_has_a_reference_for_each(
    train, settings, tmp_path, loss_type, first_loss
):
    messages = [{"role": "user", "content": "<image>What?"}, {"role": "assistant", "content": "That."}]
    rows = [{"messages": messages, "images": [f"{n}.png"], "rejected_images": [f"{n + 2}.png"]} for n in range(2)]
    tiny.write_rows(settings["train_dataset"], rows)
    run = train(script="dpo", **settings, loss_type=loss_type, global_batch_size=2, max_steps=1, beta=10)
    assert run.column("chosen_logp")[0] != pytest.approx(run.column("rejected_logp")[0], abs=1e-4)
    assert run.column("loss")[0] == pytest.approx(first_loss, abs=1e-4)
