"""Build any image-text model in transformers tiny and random, with its own processor, and run it the plain way."""

import contextlib
import copy
import importlib
import inspect
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES, processor_class_from_name

from benchmarks.harness import write_byte_tokenizer
from benchmarks.image_settings import KIN, SETTINGS, SPELLING
from benchmarks.tiny_configs import CHANGES, fill_randomly, shrink
from shardtune.data.pictures import make_picture
from shardtune.data.processor import Processor, require_replacements
from shardtune.model.load import choose_attention

_TOKENS = """image video audio boi eoi boa eoa vision_start vision_end image_start image_end video_start video_end
    start_image end_image context_image image_break image_boundary image_wrapper img_line_break image_patch
    eol eof sep slice_start slice_end image_id_start image_id_end vision_bos vision_eos audio_bos audio_eos image_col
    image_low_res low_res_image_start frame_start frame_end center_patch point_patch point_subpatch point_location
    segmentation_mask"""
_VOCABULARY = 384
_SPELLED = r"\]<\][\w ]+\[>\[|<\|?/?\w+\|?>|\|[A-Z]+\|"
_SLOT_NAMES = ("image_token_id", "image_token_index", "image_patch_id")
# Widths inside a tower or a projector, and those that must equal the text model's.
_WIDTHS = """out_hidden_size projection_dim text_hidden_size encoder_hidden_size projector_hidden_size mlp_dim
    output_dim projection_hidden_dim projection_intermediate_size base_channels latent_channels
    image_token_embed_dim adapter_input_size adapter_output_size vision_hidden_size output_channels
    decoder_hidden_size downsample_hidden_size"""
_PROMPT = "Look, and answer. "
# Each row is a question, the numbers of its pictures, and a reply. Two pictures of one size follow the same text.
ROWS = [
    ("Is it cold?", [0], "It is ice."),
    ("Is it red?", [0], "No."),
    ("Is it cold?", [1], "It is ice."),
    ("Which is it?", [2, 0], "The second."),
    ("Name a tree.", [], "An oak."),
]


class _NoVideo(dict[str, Any]):
    """Stands in for a video processor, which needs torchvision and is never called."""

    _auto_class = slice_mode = downsample_mode = None


def draw_picture(number: int) -> Image.Image:
    colours = np.random.RandomState(number).randint(0, 256, (6, 6, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize((64, 96) if number == 2 else (128, 96))


def save_pictures(folder: Path) -> None:
    for number in range(3):
        draw_picture(number).save(folder / f"{number}.png")


def write_row(question: str, numbers: list[int], reply: str) -> dict[str, Any]:
    parts = [
        {"type": "text", "text": _PROMPT},
        *({"type": "image"} for _ in numbers),
        {"type": "text", "text": question},
    ]
    messages = [{"role": "user", "content": parts}, {"role": "assistant", "content": [{"type": "text", "text": reply}]}]
    return {"messages": messages, "images": [f"{number}.png" for number in numbers]}


@contextlib.contextmanager
def lend_pixtral() -> Iterator[None]:
    """transformers withholds Mistral 3's processor without torchvision, although it runs on Pillow too."""
    package = "transformers.models.pixtral"
    if not transformers.utils.is_torchvision_available():
        on_pillow = importlib.import_module(f"{package}.image_processing_pil_pixtral")
        sys.modules.setdefault(f"{package}.image_processing_pixtral", on_pillow)
    real = importlib.import_module(f"{package}.processing_pixtral").PixtralProcessor
    with mock.patch(f"{package}.PixtralProcessor", real), mock.patch("transformers.PixtralProcessor", real):
        yield


@lend_pixtral()
def save_tiny(family: str, folder: Path) -> Any:
    """Write the model and its processor to the folder, and return the processor."""
    settings, config_class = SETTINGS.get(family, {}), transformers.CONFIG_MAPPING[family]
    values = config_class().to_dict()
    if "vision_config" in values and not values["vision_config"]:
        values["vision_config"] = config_class.sub_configs["vision_config"]().to_dict()
    values = _narrow(shrink(values)) | settings.get("config", {})
    text, vision = values.get("text_config") or values, values.get("vision_config", {})
    for part in ("adapter", "audio", "vq", "high_res_vision"):
        (values.get(f"{part}_config") or {}).update(settings.get(part, {}))
    for part in ("sam", "encoder"):
        vision.get(f"{part}_config", {}).update(settings.get(part, {}))
    text.update(copy.deepcopy(CHANGES.get(family, {})) | settings.get("text", {}))
    text.update({name: _VOCABULARY for name in text if name.startswith(("vocab_size", "unpadded_vocab"))})
    if isinstance(vision.get("image_size"), int) and isinstance(vision.get("patch_size"), int):
        vision["image_size"] = 4 * vision["patch_size"]
    if "num_key_value_heads" in vision:
        vision["num_key_value_heads"] = 4
    vision.update(settings.get("vision", {}))
    if isinstance(rope := text.get("rope_parameters"), dict) and hasattr(_find_base_class(family), "get_rope_index"):
        for own in [own for own in rope.values() if isinstance(own, dict)] or [rope]:
            own |= {
                "mrope_section": settings.get("mrope", [2, 1, 1]),
                "partial_rotary_factor": 1.0,
                "rope_theta": 100.0,
            }
        if "partial_rotary_factor" in text:
            text["partial_rotary_factor"] = 1.0
    processor = _build_processor(KIN.get(family, family), folder, values | vision, settings)
    processor.save_pretrained(folder)
    picture = make_picture(draw_picture(0), Processor(str(folder)))  # a run meets it first, and may refuse it
    for name in values:
        if name.endswith(("_token_id", "_token_index")) and name[:3] not in ("bos", "eos", "pad"):
            token = f"{name.rpartition('_')[0]}_id"
            values[name] = getattr(processor.tokenizer, token, None) or getattr(processor, token, _VOCABULARY - 1)
    values |= {name: picture.slot_id for name in _SLOT_NAMES if name in values}
    values |= {name: processor.tokenizer.convert_tokens_to_ids(own) for name, own in settings.get("ids", {}).items()}
    if "vocabulary_map" in values:
        values["vocabulary_map"] = processor.tokenizer.get_vocab() | settings.get("codes", {})
    fill_randomly(config_class.from_dict(values), transformers.AutoModelForImageTextToText).save_pretrained(folder)
    return processor


def _narrow(values: dict[str, Any]) -> dict[str, Any]:
    small = {
        name: _narrow(own) if isinstance(own, dict) and name != "text_config" else own for name, own in values.items()
    }
    return small | {name: 32 for name in _WIDTHS.split() if values.get(name)}


def _find_base_class(family: str) -> Any:
    return transformers.MODEL_MAPPING.get(transformers.CONFIG_MAPPING[family], None)


def _build_processor(family: str, folder: Path, values: dict[str, Any], settings: dict[str, Any]) -> Any:
    """Each argument that is named like one of the config's `values` takes that."""
    own_class = processor_class_from_name(PROCESSOR_MAPPING_NAMES[family])
    require_replacements(own_class)  # as a run would
    write_byte_tokenizer(folder)
    tokens = {f"{name}_token": f"<{name}>" for name in _TOKENS.split()}
    tokens |= settings.get("tokens", {})
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        folder, extra_special_tokens=tokens, pad_token="<pad>", bos_token="<bos>"
    )
    tokenizer.add_tokens(["[IMG_BREAK]", "[IMG_END]", "<global-img>"], special_tokens=True)
    if family in SPELLING.split():
        source = inspect.getsource(sys.modules[own_class.__module__])
        tokenizer.add_tokens(sorted(set(re.findall(_SPELLED, source))), special_tokens=True)
    arguments = {"image_processor": _build_image_processor(family, values, settings), "tokenizer": tokenizer}
    values = values | {"image_token": "<image>", "num_additional_image_tokens": int("clip" in values["model_type"])}
    values |= settings.get("processor", {})
    values.setdefault("num_image_tokens", 16)
    config_class = transformers.CONFIG_MAPPING[family]
    for name in inspect.signature(own_class.__init__).parameters.keys() - arguments.keys():
        if name == "video_processor":
            arguments[name] = _build_video_processor(config_class)
        elif name == "feature_extractor":
            extractor = transformers.FEATURE_EXTRACTOR_MAPPING.get(config_class, transformers.WhisperFeatureExtractor)
            arguments[name] = extractor()
        elif name in values:
            arguments[name] = values[name]
    lenient_class = type(own_class.__name__, (own_class,), {"check_argument_for_proper_class": lambda *_: None})
    processor = lenient_class(**arguments)
    image = settings.get("placeholder", "<image_start>{}<image_end>").format(processor.image_token)
    processor.chat_template = tokenizer.chat_template = (
        "{% for message in messages %}{{ message.role }}:{% if message.content is string %}{{ message.content }}"
        f"{{% else %}}{{% for part in message.content %}}{{{{ '{image}' if part.type == 'image' else part.text }}}}"
        "{% endfor %}{% endif %}<eos>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )
    return processor


def _build_image_processor(family: str, values: dict[str, Any], settings: dict[str, Any]) -> Any:
    backends = IMAGE_PROCESSOR_MAPPING_NAMES[family]
    has_torchvision = transformers.utils.is_torchvision_available()
    uses_pillow = "pil" in backends and not (has_torchvision and "torchvision" in backends)  # as a run chooses
    image_class = getattr(transformers, backends["pil" if uses_pillow else "torchvision"])
    sizes = {}
    if "patch_size" in image_class.valid_kwargs.__annotations__:
        sizes["patch_size"] = values["patch_size"]
    if isinstance(side := values.get("image_size"), int):
        for name in ("size", "crop_size"):
            default = dict(getattr(image_class, name, None) or {})
            if default and default.keys() <= {"height", "width", "shortest_edge"}:
                sizes[name] = dict.fromkeys(default, side)
    return image_class(**sizes | settings.get("images", {}))


def _build_video_processor(config_class: Any) -> Any:
    if not transformers.utils.is_torchvision_available():
        return _NoVideo()
    found = transformers.VIDEO_PROCESSOR_MAPPING.get(config_class, transformers.Qwen2VLVideoProcessor)
    return (found["torchvision"] if isinstance(found, dict) else found)(draw_on_frames=False)  # needs a font


def load_plainly(folder: Path) -> Any:
    attention = choose_attention(transformers.AutoConfig.from_pretrained(folder))
    return transformers.AutoModelForImageTextToText.from_pretrained(
        folder, attn_implementation=attention, dtype=torch.float32
    )


def compute_losses(model: Any, processor: Any, rows: list[Any] = ROWS) -> list[torch.Tensor]:
    """Return the losses of each row's reply, from the processor and the model's forward alone, one row at a time."""
    losses = []
    for question, numbers, reply in rows:
        text = processor.tokenizer.apply_chat_template(write_row(question, numbers, reply)["messages"], tokenize=False)
        settings: dict[str, Any] = {"text": [text], "return_tensors": "pt", "add_special_tokens": False}
        if pictures := list(map(draw_picture, numbers)):
            if "mm_token_type_ids" in inspect.signature(model.forward).parameters:
                settings["return_mm_token_type_ids"] = True
            inputs = processor(images=[pictures] if len(pictures) > 1 else pictures, **settings).to(torch.float32)
        else:
            inputs = processor.tokenizer(**settings)
        count = len(reply) + 1
        logits = model(**inputs, use_cache=False).logits[0, -count - 1 : -1]
        losses.append(F.cross_entropy(logits.float(), inputs["input_ids"][0, -count:], reduction="none"))
    return losses
