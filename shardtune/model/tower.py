"""The vision tower and its projector: encode each distinct picture once, and give the model's forward the features.

A picture is always encoded alone, so its features are the same whatever its neighbours, and whether or not cached.
"""

import contextlib
import functools
import inspect
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers.modeling_outputs import BaseModelOutputWithPooling

from shardtune.data.batching.packing import Batch, send
from shardtune.data.batching.survey import find_largest_picture
from shardtune.data.cache import locate_cache
from shardtune.data.dataset import SupervisedDataset
from shardtune.data.pictures import Picture, make_picture
from shardtune.data.sample import Sample
from shardtune.data.stream import RowStream
from shardtune.model.features import FeatureCache, Features
from shardtune.model.files import hash_tensors
from shardtune.model.parts import find_vision_weights
from shardtune.world import World, announce

NEEDS_TOWER = (
    "The data has images, but the model was loaded for text. As in sft.py, put "
    "`options = options.replace(has_images=plan.has_images(eval_sets))` before load_model, and give "
    "`options.has_images` to st.choose_auto_class."
)
_AHEAD_BYTES = 2**30  # of a coming step's pixels and features; the rest of a larger step is fetched as it runs
_NUM_THREADS = 4
_UNUSED = ("last_hidden_state", "hidden_states", "attentions")


class Fetched(NamedTuple):
    """What the host can do for a picture: find its features, or else prepare its pixels."""

    features: Features | None
    pixels: dict[str, Tensor] | None = None


class Tower:
    """Create it once the model's weights are frozen or not, and call `expect` before they are sharded."""

    def __init__(self, model: Any, dtype: torch.dtype, device: torch.device) -> None:
        self.model, self.dtype, self.device = model, dtype, device
        weights = find_vision_weights(model)
        parts = (module for module in model.modules() if _holds_only(module, weights))
        self._modules = list(dict.fromkeys(inner for part in parts for inner in part.modules()))
        self.trains = any(weight.requires_grad for weight in weights)
        self._encode, self._rope = _find_method(model, "get_image_features"), _find_method(model, "get_rope_index")
        self._arguments = _list_arguments(model.forward)
        # Qwen3-Omni has no token types, and without a mask it numbers an image's tokens like text.
        self.needs_mask = bool(self._rope) and "mm_token_type_ids" not in self._arguments
        self._pool = ThreadPoolExecutor(_NUM_THREADS)
        self._own_outputs: dict[str, Any] = {}  # of the self-check's reference
        self.cache: FeatureCache | None = None
        self.largest: Picture | None = None
        self.num_encoded = 0

    def expect(self, datasets: Iterable[SupervisedDataset | RowStream], cache_dir: str | None, world: World) -> None:
        """Look at the data's pictures, open the cache and say what trains. Every rank must call this."""
        self.largest = find_largest_picture(datasets)
        vision = find_vision_weights(self.model)
        weights = {name: weight for name, weight in self.model.named_parameters() if weight in vision}
        if self.trains:
            trained = [name for name, weight in weights.items() if weight.requires_grad]
            parts = dict.fromkeys(name.removeprefix("model.").partition(".")[0] for name in trained)
            count = sum(weights[name].numel() for name in trained)
            announce(f"Images: {count:,} parameters train in {' and '.join(parts)}, so every step encodes its images.")
            return
        settings = [self.model.config.to_dict(), self.dtype, self.device.type, transformers.__version__]
        settings += [getattr(module, "scaling", None) for module in self._modules]  # an adapter's, by its lora_alpha
        tower = f"{hash_tensors(weights, self.model.name_or_path, world)} {settings}"
        self.cache = FeatureCache(locate_cache(cache_dir) / "features", tower, world.size)
        announce(
            f"Images: the tower and the projector are frozen ({sum(map(torch.numel, vision)):,} parameters). Their "
            f"features are kept in {self.cache.folder}, up to {self.cache.budget_bytes / 2**30:.1f} GiB."
        )

    @functools.cached_property
    def examples(self) -> list[Picture]:
        """Two small made-up pictures, one wide and one tall, for the self-check."""
        from PIL import Image

        if self.largest is None:
            return []
        colours = np.random.RandomState(0).randint(0, 256, (2, 8, 8, 3), dtype=np.uint8)
        images = (Image.fromarray(own).resize(size) for own, size in zip(colours, [(224, 128), (96, 192)], strict=True))
        return [make_picture(image, self.largest.processor) for image in images]

    def read_ahead(self, batches: Sequence[Batch]) -> None:
        """Fetch a coming step's pictures, on the plan's thread."""
        fetched, size = dict[str, Fetched](), 0
        for batch in batches:
            for digest, each in self._fetch_all(own for own in batch.pictures if own.digest not in fetched):
                fetched[digest] = each
                size += sum(leaf.nbytes for leaf in tree_leaves(each) if torch.is_tensor(leaf))
                if size > _AHEAD_BYTES:
                    break
            batch.fetched.update({own.digest: fetched[own.digest] for own in batch.pictures if own.digest in fetched})
            if size > _AHEAD_BYTES:
                return

    def name_inputs(
        self, pictures: Sequence[Picture], input_ids: Tensor, fetched: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        """Return what `forward` and `generate` take besides `input_ids`, whose slots the `pictures` fill in order."""
        if not pictures:
            return {}
        distinct, fetched = {picture.digest: picture for picture in pictures}, fetched or {}
        features = {digest: self._finish(own, fetched[digest]) for digest, own in distinct.items() if digest in fetched}
        for digest, each in self._fetch_all(own for own in pictures if own.digest not in fetched):
            features[digest] = self._finish(distinct[digest], each)
        in_order = [features[picture.digest] for picture in pictures]
        output = BaseModelOutputWithPooling(pooler_output=_join([each["pooler_output"] for each in in_order]))
        vars(output)["router_logits"] = None  # Granite Docling reads it even where its tower gives none
        for name in in_order[0].keys() - {"pooler_output"}:
            output[name] = _join([each[name] for each in in_order])
        return {"mm_encoder_outputs": {"image": output}, **self._describe(pictures, input_ids, self._arguments)}

    def find_positions(self, batch: Batch) -> Tensor:
        """Return the `position_ids` of a tree. Under M-RoPE, three more follow the depth: [4, rows, tokens]."""
        if self._rope is None or not batch.pictures:
            return batch.position_ids
        positions = torch.from_numpy(batch.tree.depths).repeat(4, 1)
        for sample, last in zip(batch.samples, batch.last_positions, strict=True):
            if (own := self.find_rope_positions(sample.input_ids, sample.pictures)) is not None:
                positions[1:, np.flatnonzero(batch.tree.ends[: last + 1] > last)] = own
        return send(positions, self.device).view(4, *batch.input_ids.shape)

    def find_rope_positions(self, token_ids: np.ndarray, pictures: Sequence[Picture]) -> Tensor | None:
        """Return one sequence's three positions under M-RoPE, [3, tokens], unless they are just its depths."""
        if self._rope is None or not pictures:
            return None
        ids = torch.from_numpy(token_ids).long()[None]
        inputs = self._describe(pictures, ids, _list_arguments(self._rope))
        if self.needs_mask:
            inputs["attention_mask"] = torch.ones_like(ids)
        return self._rope(ids, **inputs)[0][:, 0].long()

    def run_plainly(self, sample: Sample) -> Tensor:
        """Return the logits of a sample's labels, by the model's own forward on the pixels of its one picture."""
        (picture,), ids = sample.pictures, send(sample.input_ids.astype(np.int64), self.device)[None]
        inputs: dict[str, Any] = self._describe([picture], ids, self._arguments)
        inputs["attention_mask"] = torch.ones_like(ids)  # as a processor gives it
        if (earlier := self._own_outputs.get(picture.digest)) is None:
            inputs |= self._to_device(picture.load())
        else:
            inputs["mm_encoder_outputs"] = {"image": earlier}
        num_kept = len(sample) - int(sample.trained.argmax()) + 1
        if "logits_to_keep" in self._arguments:
            inputs["logits_to_keep"] = num_kept
        output = self.model(input_ids=ids, use_cache=False, **inputs)
        if not self.trains:
            self._own_outputs[picture.digest] = getattr(output, "image_outputs", None)
        return output.logits[0, -num_kept:-1]

    def end_check(self) -> None:
        self._own_outputs.clear()

    @contextlib.contextmanager
    def without_cache(self) -> Iterator[None]:
        """For a block in which the tower has other weights than those that the cache is for."""
        cache, self.cache = self.cache, None
        try:
            yield
        finally:
            self.cache = cache

    @contextlib.contextmanager
    def reach_every_weight(self) -> Iterator[None]:
        """Give each trained weight a gradient, if only of zero, so that ranks reduce alike with images or not."""
        if not (self.trains and torch.is_grad_enabled()):
            yield
            return
        weights = (weight for module in self._modules for weight in module.parameters(recurse=False))
        zero: Any = sum(weight.flatten()[:0].sum() for weight in weights if weight.requires_grad)
        with self.model.get_input_embeddings().register_forward_hook(lambda _, __, output: output + zero):
            yield

    def _describe(self, pictures: Sequence[Picture], input_ids: Tensor, arguments: set[str]) -> dict[str, Tensor]:
        """Return those of a processor's outputs that say where the images lie, and that are among the `arguments`."""
        inputs: dict[str, Tensor] = {}
        if names := [name for name in ("mm_token_type_ids", "token_type_ids") if name in arguments]:
            inputs[names[0]] = (input_ids == pictures[0].slot_id).long()
        if self._rope and "image_grid_thw" in arguments:
            grids = [grid for picture in pictures for grid in picture.sizes["image_grid_thw"]]
            inputs["image_grid_thw"] = send(np.array(grids), input_ids.device)
        return inputs

    def _fetch_all(self, pictures: Iterable[Picture]) -> Iterator[tuple[str, Fetched]]:
        """Yield each distinct picture's digest and what was fetched, with only a few under way at a time."""
        distinct = list({picture.digest: picture for picture in pictures}.values())
        coming = [self._pool.submit(self._fetch, picture) for picture in distinct[:_NUM_THREADS]]
        for number, picture in enumerate(distinct, start=_NUM_THREADS):
            coming += [self._pool.submit(self._fetch, later) for later in distinct[number : number + 1]]
            yield picture.digest, coming.pop(0).result()

    def _fetch(self, picture: Picture) -> Fetched:
        features = cache.read(picture) if (cache := self.cache) else None  # another thread may take it away
        return Fetched(features) if features else Fetched(None, picture.load())

    def _finish(self, picture: Picture, fetched: Fetched) -> Features:
        """Return a picture's features on the device. A step that ran meanwhile may have cached them."""
        if features := fetched.features or (self.cache and self.cache.read(picture)):
            return dict(tree_map_only(Tensor, lambda tensor: send(tensor, self.device), features))
        for module in self._modules:
            # Dropout's noise would be cached. A batch norm would take one picture's statistics, each rank its own.
            if not self.trains or hasattr(module, "running_mean"):
                module.training = False
        arguments = _list_arguments(self._encode)
        pixels = {name: value for name, value in (fetched.pixels or {}).items() if name in arguments}
        output = self._encode(**self._to_device(pixels), return_dict=True)
        features = {name: value for name, value in output.items() if name not in _UNUSED}
        self.num_encoded += 1
        if self.cache and picture.digest:  # the rehearsal's has none, so that it is always encoded
            self.cache.write(picture, tree_map_only(Tensor, lambda tensor: tensor.to("cpu", copy=True), features))
        return features

    def _to_device(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        sent = {name: send(value, self.device) for name, value in inputs.items()}
        return {name: value.to(self.dtype) if value.is_floating_point() else value for name, value in sent.items()}


def _join(values: list[Any]) -> Any:
    """Join one field of several pictures' features. It is a tensor, a list by image, or a list of those by layer."""
    if torch.is_tensor(values[0]):
        return torch.cat(values)
    if torch.is_tensor(values[0][0]):
        return [entry for value in values for entry in value]
    return [_join(list(layer)) for layer in zip(*values, strict=True)]


def _holds_only(module: nn.Module, weights: set[nn.Parameter]) -> bool:
    first = next(module.parameters(), None)
    return first is not None and first in weights and weights.issuperset(module.parameters())


def _find_method(model: Any, name: str) -> Any:
    return getattr(model.base_model, name, None) or getattr(model, name, None)


def _list_arguments(function: Any) -> set[str]:
    return set(inspect.signature(function).parameters)
