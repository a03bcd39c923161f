"""A tiny real processor of SmolVLM's kind, and made-up photos."""

import io

import numpy as np
import pytest
import transformers
from PIL import Image

from support import tiny

needs_images = pytest.mark.skipif(transformers.__version__.startswith("5.17."), reason="images need transformers 5.18")
TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def save_processor(folder):
    """An image is up to four tiles and a small copy, of four slots each."""
    tokenizer = tiny.make_tokenizer(TEMPLATE)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<global-img>"]})
    images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=TEMPLATE).save_pretrained(folder)
    return folder


def draw(seed, size=(24, 24)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8))


def to_bytes(image, kind="PNG", **settings):
    image.save(file := io.BytesIO(), kind, **settings)
    return file.getvalue()
