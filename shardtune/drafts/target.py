"""The model that a draft serves: load it, read its hidden states, and decode with a cache that can be rolled back."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.cache_utils import DynamicLayer, LinearAttentionCacheLayerMixin

from shardtune.data.encode import RowEncoder
from shardtune.data.encoder import Encoder
from shardtune.data.tally import Counts
from shardtune.data.text import TextEncoder
from shardtune.data.tokenizer import ChatFormat, hash_json, load_chat_format
from shardtune.errors import UserError
from shardtune.files.conversations import Conversation
from shardtune.files.faults import BadRow
from shardtune.files.sources import Source
from shardtune.inference.load import choose_device, load_served_tokenizer
from shardtune.inference.serving_options import ServingOptions
from shardtune.model.files import hash_weight_files, sample_weight_files
from shardtune.model.kernels.loss import Squash, measure_squash, tap_head
from shardtune.model.load import load_config, load_pretrained, quieten_transformers
from shardtune.model.lora.load import apply_adapter
from shardtune.model.lora.merge import merge_adapter, without_adapter
from shardtune.model.parts import find_layer_list, forget_rope_length, sample_weights
from shardtune.options.data import DataOptions
from shardtune.world import World

_RECORDING = inspect.signature(LinearAttentionCacheLayerMixin.activate_past_recording)
ROLLS_BACK_RECURRENCES = "recurrent_states_to_keep" in _RECORDING.parameters  # not in transformers 5.17

# Each is [tokens, ...]. `taps` joins the inputs of some layers, and `final` is the head's input, already normed.
# A dump also has `top`, the likeliest next token wherever that is supervised.
# A sparse teacher has `top_ids` and `top_probabilities` in their place, for the token that comes next.
States = dict[str, Tensor]


@dataclasses.dataclass
class Target:
    """The model that a draft is for. It is no nn.Module, so that a draft can hold it without owning its weights."""

    model: Any  # without layers, when a dump or a producer stands in for them
    config: Any  # of the whole text model
    tokenizer: Any
    path: str | None = None  # of its files, unless an adapter has been merged into them
    revision: str | None = None
    adapter_is_draft: bool = False
    squash: Squash = dataclasses.field(default_factory=Squash)
    sources: tuple[str, ...] = ()  # the base, and any adapter that has been merged into it
    _whole_hash: str | None = dataclasses.field(default=None, init=False)

    @property
    def num_layers(self) -> int:
        return self.config.num_hidden_layers

    @property
    def head(self) -> Tensor:
        return self.model.get_output_embeddings().weight

    @functools.cached_property
    def layers(self) -> nn.ModuleList:
        """The live list, so that a hook goes outside any wrapper that recomputes a layer."""
        return find_layer_list(self.model)

    @functools.cached_property
    def files_hash(self) -> str | None:
        """Of each tensor's first values, which tell the target from itself with an adapter merged in."""
        return self.path and sample_weight_files(self.path, self.revision)

    def hash_files(self, world: World) -> str:
        """Hash every stored value, of layers that are not loaded too. Every rank must make the first call."""
        if self._whole_hash is None:
            self._whole_hash = hash_json([hash_weight_files(path, self.revision, world) for path in self.sources])
        return self._whole_hash

    def fingerprint(self, world: World) -> str:
        """Like `fingerprint_weights`, but by the files, since a merge may round otherwise on another machine."""
        return f"{sample_weights(self.model)}:{self.hash_files(world)}"

    def finish_logits(self, products: Tensor, vocabulary: Tensor | None = None) -> Tensor:
        """Turn products with the head's weight, or with some of its rows, into what the model makes of them."""
        bias = self.model.get_output_embeddings().bias
        if bias is not None:
            products = products + (bias if vocabulary is None else bias[vocabulary])
        return self.squash.apply(products)

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.model.get_input_embeddings()(token_ids)

    def describe_shape(self) -> dict[str, Any]:
        """Return the config of one standard layer as large as the target's, with plain RoPE at its base."""
        config, (vocabulary_size, width) = self.config, self.head.shape
        if self.model.get_input_embeddings().weight.size(1) != width or config.hidden_size != width:
            raise UserError("This target's embedding is not as wide as its layers. Use --method standalone.")
        num_heads, rope = config.num_attention_heads, getattr(config, "rope_parameters", None) or {}
        inner = getattr(config, "intermediate_size", None)
        return {
            "hidden_size": width,
            "intermediate_size": inner if isinstance(inner, int) else 4 * width,
            "num_hidden_layers": 1,
            "num_attention_heads": num_heads,
            "num_key_value_heads": getattr(config, "num_key_value_heads", None) or num_heads,
            "head_dim": getattr(config, "head_dim", None) or width // num_heads,
            "hidden_act": "silu",
            "rms_norm_eps": getattr(config, "rms_norm_eps", None) or 1e-6,
            "vocab_size": vocabulary_size,
            "max_position_embeddings": getattr(config, "max_position_embeddings", None) or 2048,
            "rope_theta": float(rope.get("full_attention", rope).get("rope_theta", 10000)),
            "attention_bias": False,
            "tie_word_embeddings": False,
            "bos_token_id": self.tokenizer.bos_token_id,
            "eos_token_id": self.tokenizer.eos_token_id,
        }

    @contextlib.contextmanager
    def tap(self, taps: Sequence[int], num_logits: int = 0) -> Iterator[States]:
        """Capture a forward pass's inputs to the layers `taps` and to the head, which sees the last `num_logits`.

        The states are there once the block has ended.
        """
        states: States = {}
        inputs: list[Tensor] = []

        def take_input(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            inputs.append((args[0] if args else kwargs["hidden_states"]).flatten(0, 1))

        with contextlib.ExitStack() as hooks, tap_head(self.model, num_logits=num_logits) as taken:
            for tap in taps:
                hooks.enter_context(self.layers[tap].register_forward_pre_hook(take_input, with_kwargs=True))
            yield states
        if not taken:
            raise UserError(f"A {self.config.model_type} model reads its head's weight directly, so it cannot teach.")
        states["final"] = final = taken[-1]
        states["taps"] = torch.cat([final[:, :0], *inputs], dim=1).to(final.dtype)

    def without_adapter(self, applies: bool) -> contextlib.AbstractContextManager[None]:
        return without_adapter(self.model) if applies else contextlib.nullcontext()


def locate_base(options: Any, has_layers: bool = True) -> Any:
    """Return the options that load the target's base. `options` are ServingOptions, and may be more."""
    loading = options.for_base()
    if has_layers:
        return loading
    config = load_config(loading).get_text_config()
    overrides: dict[str, Any] = {config.attribute_map.get("num_hidden_layers", "num_hidden_layers"): 0}
    per_layer = [name for name in config.to_dict() if name.endswith(("layer_types", "no_rope_layers"))]
    overrides |= {name: [] for name in per_layer if getattr(config, name) is not None}
    return loading.replace(config_overrides=loading.config_overrides | overrides)


def make_target(model: Any, options: ServingOptions, tokenizer: Any) -> Target:
    """Freeze a loaded base, after merging into it the adapter that the options may name."""
    path, base = Path(options.model_name_or_path), options.find_base()
    if base is not None and not next(model.parameters()).is_meta:
        model = merge_adapter(apply_adapter(model, path))
    config = load_config(options.for_base()).get_text_config()
    files = None if base else options.model_name_or_path
    sources = (base, options.model_name_or_path) if base else (options.model_name_or_path,)
    return Target(model.requires_grad_(False).eval(), config, tokenizer, files, options.revision, sources=sources)


def load_served_target(options: ServingOptions) -> Target:
    """Load a target in one process, for decoding or dumping."""
    quieten_transformers()
    device = choose_device()
    tokenizer = load_served_tokenizer(options)
    target = make_target(load_pretrained(options.for_base(), options.compute_dtype(device)), options, tokenizer)
    model = target.model.to(device)
    target.squash = measure_squash(model, torch.ones(1, 2, dtype=torch.int64, device=device))
    return target


def check_taps(taps: Sequence[int], target: Target, is_default: bool) -> None:
    if list(taps) != sorted(set(taps)) or not all(1 <= tap < target.num_layers for tap in taps):
        which = "The usual taps" if is_default else "The taps"
        raise UserError(
            f"{which} {','.join(map(str, taps))} do not suit a target of {target.num_layers} "
            f"layers: they must rise, from 1 to at most {target.num_layers - 1}. Choose --taps, or another method."
        )


@dataclasses.dataclass(frozen=True)
class _TextFormat(ChatFormat):
    """A frozen target cannot learn new markers, so without a chat template of its own it takes only plain text."""

    @property
    def warning(self) -> None:
        return None

    def make_encoder(self, options: DataOptions, sources: Sequence[Source]) -> Encoder:
        return _TextEncoder(self.text, self.template, options, any(source.protected for source in sources))


class _TextEncoder(RowEncoder):
    def _encode_conversation(self, record: Conversation, pictures: Any, counts: Counts) -> list[list[int]]:
        raise BadRow("the target was not trained with this chat format. Fine-tune it first, or give it plain text.")


def load_target_format(options: Any) -> ChatFormat:
    """`options` are both ServingOptions and DataOptions."""
    chat_format = load_chat_format(options.find_tokenizer(), options, revision=options.tokenizer_revision)
    if not chat_format.added_token_ids:
        return chat_format
    tokenizer = load_served_tokenizer(options)
    return _TextFormat(tokenizer, TextEncoder(tokenizer), [], chat_format.template)


def require_rollback(model: Any) -> None:
    """Refuse a model that would ignore the cache, or keep a rejected token in a recurrent layer's state."""
    if not {"cache", "past_key_values"} & inspect.signature(type(model).forward).parameters.keys():
        raise UserError(
            f"A {model.config.model_type} model has no cache that rejected tokens can be taken out of, so it cannot "
            "decode speculatively. Choose another, or in training give --acceptance_steps 0."
        )
    layers = transformers.DynamicCache(config=model.config).layers
    if not ROLLS_BACK_RECURRENCES and any(isinstance(layer, LinearAttentionCacheLayerMixin) for layer in layers):
        raise UserError(
            "This transformers cannot take rejected tokens out of recurrent layers. Upgrade it to 5.27, "
            "or in training give --acceptance_steps 0."
        )


def name_cache(model: Any, cache: Any) -> dict[str, Any]:
    """Return the forward's arguments, whose name depends on transformers' version."""
    name = "cache" if "cache" in inspect.signature(type(model).forward).parameters else "past_key_values"
    return {name: cache, "use_cache": True}


def make_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Return [queries, keys] as the mask that a model's own attention takes as it is."""
    return torch.where(visible, 0, torch.finfo(dtype).min).to(dtype)[None, None]


class CachedModel:
    """A transformers model with a key-value cache that can be rolled back."""

    def __init__(self, target: Target, taps: Sequence[int] = (), most_dropped: int = 0) -> None:
        self.target, self.taps, self.most_dropped, self.length = target, taps, most_dropped, 0
        self.cache = transformers.DynamicCache(config=target.model.config)
        self._is_all_full = all(type(layer) is DynamicLayer for layer in self.cache.layers)
        if most_dropped:
            require_rollback(target.model)
        if most_dropped and not ROLLS_BACK_RECURRENCES:
            self.cache = transformers.DynamicCache()  # its windows fail to roll back too, so keep every key

    def feed(self, tokens: Sequence[int], num_logits: int = 1, parents: Sequence[int] = ()) -> tuple[Tensor, States]:
        """Return the last tokens' logits and all their states. With `parents` they are a tree, whose root has -1."""
        model, device = self.target.model, self.target.head.device
        forget_rope_length(model, self.length + len(tokens))
        inputs = {"input_ids": torch.tensor([tokens], device=device)}
        if parents:
            inputs |= self._describe_tree(parents)
        with (
            self.target.without_adapter(self.target.adapter_is_draft),
            self.target.tap(self.taps, num_logits) as states,
        ):
            logits = model(**inputs, **name_cache(model, self.cache)).logits[0].float()
        if self.length == 0 and self.most_dropped and ROLLS_BACK_RECURRENCES:
            self.cache.activate_past_recording(recurrent_states_to_keep=self.most_dropped)  # windows and recurrences
        self.length += len(tokens)
        return logits, states

    def keep(self, path: Sequence[int], num_fed: int) -> None:
        """Of the last `num_fed` tokens, forget all but those at `path`."""
        if list(path) != list(range(len(path))):
            start = self.length - num_fed
            for states in (states for layer in self.cache.layers for states in (layer.keys, layer.values)):
                states[:, :, start : start + len(path)] = states[:, :, [start + node for node in path]]
        self.cache.crop(len(path) - num_fed)
        self.length -= num_fed - len(path)

    def _describe_tree(self, parents: Sequence[int]) -> dict[str, Tensor]:
        if not self._is_all_full:
            raise UserError("A tree can be verified only by a target with full attention in every layer. Drop --tree.")
        visible = torch.eye(len(parents), dtype=torch.bool)
        for node, parent in enumerate(parents):
            if parent >= 0:
                visible[node] |= visible[parent]
        whole = torch.cat([visible.new_ones(len(parents), self.length), visible], dim=1).to(self.target.head.device)
        return {"attention_mask": make_mask(whole, self.target.head.dtype), "position_ids": whole.sum(1)[None] - 1}
