"""Each family's real processor and chat template, loaded from a folder. Expectations come from transformers alone."""

import importlib.util
import json
import re
from pathlib import Path

import pytest
import torch
from data.data_kit import assistant, user, write_rows
from support import tiny
from support.pictures import draw, needs_images

from shardtune.data.load import load_datasets
from shardtune.data.tokenizer import load_chat_format
from shardtune.errors import UserError
from shardtune.options.data import DatasetOptions
from shardtune.world import World

pytestmark = needs_images
TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
HAS_TORCHVISION = importlib.util.find_spec("torchvision") is not None
QWEN = {"image_token": "<|image_pad|>"}, "Qwen2VLImageProcessor", {"max_pixels": 56 * 84}
GEMMA_3 = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
GEMMA_4 = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
GEMMA_4 |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
FAMILIES = {  # by template: the processor, its own settings, named tokens, the image processor, --processor_kwargs
    "qwen2_5_vl": ("Qwen2_5_VLProcessor", {}, *QWEN),
    "qwen3_vl": ("Qwen3VLProcessor", {}, *QWEN),
    "qwen3_5_nothink": ("Qwen3VLProcessor", {}, *QWEN),
    "llava_next": ("LlavaProcessor", {"patch_size": 112}, {"image_token": "<image>"}, "CLIPImageProcessor", {}),
    "gemma3": ("Gemma3Processor", {"image_seq_length": 4}, GEMMA_3, "Gemma3ImageProcessor", {}),
    "gemma4": ("Gemma4Processor", {}, GEMMA_4, "Gemma4ImageProcessor", {"max_soft_tokens": 70}),
    "mistral_medium_3_5": ("PixtralProcessor", {}, {"end_token": "[IMG_END]"}, "PixtralImageProcessor", {}),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_and_pixels_are_the_processors(family, tmp_path):
    name, settings, named, images_name, kwargs = FAMILIES[family]
    template = (TEMPLATES / f"{family}.jinja").read_text()
    tokenizer = tiny.make_tokenizer(template)
    markers = re.findall(r"<\|[\w|]+>|<\w+\|>|<\w+_of_\w+>|\[/?(?:IMG|INST|SYSTEM_PROMPT)\]", template)
    tokenizer.add_special_tokens({"bos_token": "<s>", "extra_special_tokens": [*markers, "[IMG_BREAK]"]})
    tokenizer.add_tokens(list(named.values()), special_tokens=True)
    tokenizer.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "tokenizer_config.json").read_text())
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config | named))
    parts = {
        "image_processor": {"image_processor_type": images_name},
        "video_processor": {"video_processor_type": images_name.replace("Image", "Video")},
        "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
    }
    (tmp_path / "processor_config.json").write_text(json.dumps({"processor_class": name} | settings | parts))

    images = [draw(0, (90, 60)), draw(1, (10, 12)), draw(2, (200, 300))]
    for number, image in enumerate(images):
        image.save(tmp_path / f"{number}.png")
    slot, question = {"type": "image"}, {"type": "text", "text": "What?"}
    answer = assistant([{"type": "text", "text": "That."}])
    messages = [user([slot, slot, question]), answer, user([question, slot]), answer]
    path = write_rows(tmp_path / "rows.jsonl", [{"messages": messages, "images": ["0.png", "1.png", "2.png"]}])
    options = DatasetOptions(train_dataset=(path,), processor_kwargs=kwargs, last_turn_only=True)
    options.check()
    chat_format = load_chat_format(str(tmp_path), options)
    if name == "PixtralProcessor" and not HAS_TORCHVISION:
        with pytest.raises(UserError, match=r"(?i)torchvision"):
            load_datasets(options, chat_format, None, World())
        return
    (sample,) = load_datasets(options, chat_format, None, World())[0].samples(0)

    processor = chat_format.processor.loaded
    prompt = tokenizer.apply_chat_template(messages[:-1], tokenize=False, add_generation_prompt=True)
    wanted = processor(text=[prompt], images=[images], add_special_tokens=False, return_tensors="pt")
    assert sample.input_ids[~sample.trained].tolist() == wanted["input_ids"][0].tolist()
    slot_id = tokenizer.convert_tokens_to_ids(named.get("image_token", "[IMG]"))
    assert sum(picture.num_slots for picture in sample.pictures) == (sample.input_ids == slot_id).sum()
    for picture, image in zip(sample.pictures, images, strict=True):
        alone = processor(text=[processor.image_token], images=[image], return_tensors="pt")
        assert all(torch.equal(tensor, alone[key]) for key, tensor in picture.load().items())
        assert all(alone[key].tolist() == value for key, value in picture.sizes.items())
    if "max_pixels" in kwargs:
        assert max(picture.num_slots for picture in sample.pictures) == 6
        assert [picture.sizes["image_grid_thw"][0] for picture in sample.pictures] == wanted["image_grid_thw"].tolist()
