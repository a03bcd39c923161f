"""A vision-language model's own processor: what it makes of an image, in tokens and in tensors."""

import collections
import functools
import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from shardtune.errors import UserError, explain_errors, suggest, summarise
from shardtune.files.faults import BadRow
from shardtune.files.paths import find_file

_FILES = ("processor_config.json", "preprocessor_config.json")
_TEXT_INPUTS = (
    "input_ids",
    "labels",
    "attention_mask",
    "token_type_ids",
    "mm_token_type_ids",
    "text_replacement_offsets",
)
_NO_REPLACEMENTS = "{} does not say which tokens stand for an image. Upgrade transformers, or use another model."
_REFUSALS = (ValueError, TypeError, KeyError, RuntimeError)
_MOST_MARKERS = 2  # of one kind, around an image that has no slot
_MAX_SIZES = 16  # values in a tensor that only describes an image


class Layout(NamedTuple):
    """All that follows from an image's width and height."""

    text: str  # in place of the template's placeholder
    token_ids: tuple[int, ...]  # of that text, from its first added token to its last: the rest may join a neighbour
    slot_id: int
    shapes: dict[str, tuple[int, ...]]
    sizes: dict[str, Any]


class Processor:
    """It loads nothing until it is asked, so a run on text never does. `settings` are --processor_kwargs."""

    def __init__(
        self,
        path: str,
        settings: Mapping[str, Any] | None = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        self.path, self.settings = path, dict(settings or {})
        self._revision, self._trust_remote_code = revision, trust_remote_code
        self.lay_out = functools.lru_cache(maxsize=256)(self._lay_out_uncached)

    @classmethod
    def wrap(cls, loaded: Any) -> Self:
        """Take one of transformers' processors as it is."""
        processor = cls(loaded.tokenizer.name_or_path)
        processor.exists, processor.loaded = True, loaded
        return processor

    @functools.cached_property
    def exists(self) -> bool:
        return bool(self.path) and any(find_file(self.path, name, self._revision) for name in _FILES)

    @functools.cached_property
    def loaded(self) -> Any:
        """transformers' processor, whose image processor has the settings. Its tokenizer is a copy of its own."""
        if not self.exists:
            raise UserError(f"{self.path} has no image processor. Images need a vision-language model.")
        try:
            loaded = _load(self.path, self._revision, self._trust_remote_code)
        except Exception as error:  # transformers raises many kinds, by what is missing
            fix = "Install what it names, and run again." if isinstance(error, ImportError) else "Check its files."
            raise UserError(f"Cannot load the image processor of {self.path} ({summarise(error)}). {fix}") from None
        if hasattr(loaded, "tokenizer"):
            require_replacements(type(loaded))
        if not hasattr(loaded, "image_processor") or not getattr(loaded, "image_token", None):
            raise UserError(f"{type(loaded).__name__} gives images no place among the tokens. Use another model.")
        if self.settings:
            _apply_settings(loaded, self.settings)
        return loaded

    @functools.cached_property
    def key(self) -> str:
        """A hash of all that decides an image's inputs besides the image."""
        own = {name: value for name, value in self.loaded.to_dict().items() if isinstance(value, int | float | str)}
        images = self.loaded.image_processor
        described = [own, type(images).__name__, images.to_dict()]
        return hashlib.sha256(json.dumps(described, sort_keys=True, default=str).encode()).hexdigest()

    def check_settings(self) -> None:
        """Most values are checked only when they are used."""
        try:
            self.lay_out(224, 224)
        except BadRow as error:
            raise UserError(f"With these --processor_kwargs, {error}") from None

    def prepare(self, image: Any) -> dict[str, Any]:
        """Return the tensors that the model takes for one PIL image."""
        return _keep_image_inputs(self._run(image))

    @functools.cached_property
    def takes_each_alone(self) -> bool:
        """Whether an image gets the same tokens beside another. LLaVA-OneVision drops its tiles, MiniCPM numbers it."""
        from PIL import Image

        images, text = [[Image.new("RGB", (320, 240))] * 2], [" ".join([self.loaded.image_token] * 2)]
        try:
            found = self.loaded(images=images, text=text, return_tensors="pt", return_text_replacement_offsets=True)
        except ValueError:  # it takes only one
            return False
        return [own["replacement"] for own in found["text_replacement_offsets"][0]] == [self.lay_out(320, 240).text] * 2

    @functools.cached_property
    def _adds_tokens(self) -> bool:
        """Whether it does more to a chat than expand its placeholders. Emu3's puts a second BOS before it."""
        from PIL import Image

        tokenizer, images = self.loaded.tokenizer, [Image.new("RGB", (320, 240))]
        start = tokenizer.bos_token or ""
        settings = {"add_special_tokens": False, "return_tensors": "pt", "return_text_replacement_offsets": True}
        try:
            found = self.loaded(images=images, text=[start + self.loaded.image_token], **settings)
        except _REFUSALS:  # as for a size that it does not take
            return False
        text = start + found["text_replacement_offsets"][0][0]["replacement"]
        return len(found["input_ids"][0]) > len(tokenizer.encode(text, add_special_tokens=False))

    def _run(self, image: Any) -> Any:
        text = [self.loaded.image_token]
        return self.loaded(images=[image], text=text, return_tensors="pt", return_text_replacement_offsets=True)

    def _require_placeholder(self) -> None:
        """Refuse a processor that takes an ordinary image, but not its placeholder. Fuyu's and HunyuanVL's are such."""
        from PIL import Image

        image = Image.new("RGB", (320, 240))
        try:
            self.loaded.image_processor([image])
        except _REFUSALS:  # its settings are at fault
            return
        problem = f"{type(self.loaded).__name__} cannot put an image where a chat has it"
        fix = "Check --processor_kwargs, or use another model." if self.settings else "Use another model."
        with explain_errors(problem, fix):
            self._run(image)

    def _lay_out_uncached(self, width: int, height: int) -> Layout:
        """Raises BadRow for a size that the processor does not take."""
        from PIL import Image

        tokenizer = self.loaded.tokenizer
        try:
            inputs = self._run(Image.new("RGB", (width, height)))
        except _REFUSALS as error:
            self._require_placeholder()
            raise BadRow(f"the processor fails on {width} by {height} pixels ({summarise(error)}).") from None
        if not inputs.get("text_replacement_offsets", [[]])[0]:
            raise UserError(_NO_REPLACEMENTS.format(type(self.loaded).__name__))
        text = inputs["text_replacement_offsets"][0][0]["replacement"]
        if self._adds_tokens:
            raise UserError(f"{type(self.loaded).__name__} adds tokens that a chat template lacks. Use another model.")
        ids, added = tokenizer.encode(text, add_special_tokens=False), tokenizer.added_tokens_decoder
        places = [place for place, token in enumerate(ids) if token in added and added[token].content.strip()]
        slot_id = getattr(tokenizer, "image_token_id", None)  # Gemma 3's processor calls a marker so
        slot_id = self.loaded.image_token_id if slot_id is None else slot_id
        for token, count in collections.Counter(ids[place] for place in places).most_common(1):
            if count > max(ids.count(slot_id), _MOST_MARKERS):  # Llama 4 and Molmo 2 name only the placeholder
                slot_id = token
        if slot_id not in ids:
            raise BadRow(f"the processor gives {width} by {height} pixels no token. Enlarge it.")
        tensors = _keep_image_inputs(inputs)
        if others := [name for name, own in tensors.items() if not hasattr(own, "shape")]:
            raise UserError(f"{type(self.loaded).__name__} gives {others[0]}, which is no tensor. Use another model.")
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        small = [name for name, own in tensors.items() if own.numel() <= _MAX_SIZES and not own.is_floating_point()]
        sizes = {name: tensors[name].tolist() for name in small}
        return Layout(text, tuple(ids[places[0] : places[-1] + 1]), slot_id, shapes, sizes)


def require_replacements(processor_class: Any) -> None:
    """Refuse a processor that expands its placeholders in a way of its own, as BLIP-2's does."""
    if sum("replace_image_token" in vars(base) for base in processor_class.__mro__) < 2:  # ProcessorMixin's only raises
        raise UserError(_NO_REPLACEMENTS.format(processor_class.__name__))


def _keep_image_inputs(inputs: Any) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if name not in _TEXT_INPUTS}


def _load(path: str, revision: str | None, trust_remote_code: bool) -> Any:
    """Many need torchvision only for their video processor, which is never called. They then get a stand-in."""
    import transformers

    if not transformers.utils.is_torchvision_available():
        files = filter(None, (find_file(path, name, revision) for name in _FILES))
        name = next(filter(None, (json.loads(file.read_bytes()).get("processor_class") for file in files)), "")
        if hasattr(transformers, name) and "video_processor" in (base := getattr(transformers, name)).get_attributes():
            lenient: Any = type(name, (base,), {"check_argument_for_proper_class": lambda *_: None})
            return lenient.from_pretrained(path, revision=revision, video_processor={})
    return transformers.AutoProcessor.from_pretrained(path, revision=revision, trust_remote_code=trust_remote_code)


def _apply_settings(loaded: Any, settings: dict[str, Any]) -> None:
    """They go into the image processor itself, so that an export keeps them."""
    images = loaded.image_processor
    known = list(images.valid_kwargs.__annotations__)
    for name, value in settings.items():
        if name not in known:
            hint = suggest(name, known) or f" It has {', '.join(known)}."
            raise UserError(f"--processor_kwargs sets {name}, which {type(images).__name__} does not have.{hint}")
        if getattr(loaded, "images_kwargs", {}).get(name, value) != value:
            raise UserError(f"--processor_kwargs sets {name}, which {type(loaded).__name__} overrides. Remove it.")
    try:
        loaded.image_processor = type(images).from_dict(images.to_dict(), **settings)
    except (ValueError, TypeError) as error:
        raise UserError(f"The image processor refuses --processor_kwargs ({summarise(error)}). Correct them.") from None
