"""What each draft method in methods/ provides: its weights, its guesses, its export and the commands that serve it."""

import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from shardtune.data.sample import Sample
from shardtune.drafts.loss import Prediction, Teacher
from shardtune.drafts.rows import Census, Rows
from shardtune.drafts.settings import DraftSettings
from shardtune.drafts.target import States, Target
from shardtune.errors import UserError, explain_errors, suggest
from shardtune.files.paths import find_file
from shardtune.model.files import read_weights
from shardtune.model.kernels.loss import Squash
from shardtune.model.objective import Objective
from shardtune.model.parts import count_positions
from shardtune.model.sharding import local_part

Config = dict[str, Any]
Weights = dict[str, Tensor]
Pick = Callable[[Tensor], int]  # takes logits over the target's vocabulary, and returns the token proposed
Propose = Callable[[list[int], States, int, Pick], None]  # see `Method.start_decoding`
_BAD_CONFIG = (KeyError, TypeError, ValueError, RuntimeError)


def serve_by_vllm(method: str) -> str:
    settings = f'"method":"{method}","model":{{draft_in_json}},"num_speculative_tokens":{{count}}'
    return "vllm serve {target} --speculative-config '{{" + settings + "}}'"


def serve_by_sglang(algorithm: str, subfolder: str = "") -> str:
    chain = "" if algorithm == "DFLASH" else " --speculative-num-steps {count} --speculative-eagle-topk 1"
    return (
        f"python -m sglang.launch_server --model-path {{target}} --speculative-draft-model-path {{draft}}{subfolder} "
        f"--speculative-algorithm {algorithm}{chain} --speculative-num-draft-tokens {{count_with_anchor}}"
    )


def serve_by_llama_cpp(kind: str) -> str:
    borrowed = "" if kind == "simple" else " --target-model-dir {target}"
    return (
        f"convert_hf_to_gguf.py {{draft}}{borrowed} --outtype bf16 --outfile draft.gguf && "
        f"llama-server -m target.gguf -md draft.gguf --spec-type draft-{kind} --spec-draft-n-max {{count}}"
    )


class Method(nn.Module):
    """Its state dict and `config` are the export's, unless `export` says otherwise."""

    architectures: ClassVar[tuple[str, ...]] = ()  # by which an export is recognised
    defaults: ClassVar[dict[str, Any]] = {}  # of training options, and of every draft setting that it takes
    teachers: ClassVar[tuple[str, ...]] = ("online", "states")
    splits_context: ClassVar = False  # whether --cp_size works
    guesses_are_independent: ClassVar = False  # whether a tree of them can be verified
    num_exports: ClassVar = 1  # copies of its weights, for engines that differ
    engines: ClassVar[dict[str, str]] = {}  # commands, with {target}, {draft} and {count} to fill in

    taps: Sequence[int] = ()
    num_positions = 1  # that are trained
    most_proposals: int | None = None  # in a round
    rows_per_token = num_heads = 1  # for the memory plan: the most rows that it runs, and its heads
    is_started = False  # by `start_draft`
    # The objective sets these, for each of `list_models`.
    runners: Sequence[Objective] = ()
    squashes: Sequence[Squash] = ()

    def __init__(self, config: Config, settings: DraftSettings, target: Target) -> None:
        super().__init__()
        self.config, self.settings, self.target = config, settings, target

    @classmethod
    def make_default_settings(cls) -> DraftSettings:
        settings = DraftSettings()
        return settings.replace(**{name: value for name, value in cls.defaults.items() if hasattr(settings, name)})

    @classmethod
    def configure(cls, settings: DraftSettings, target: Target) -> Config:
        """Return a new draft's config."""
        raise NotImplementedError

    @classmethod
    def choose_engines(cls, config: Config) -> dict[str, str]:
        """Return the `engines` that can serve a draft with these keys in its config."""
        return cls.engines

    @classmethod
    def build(cls, settings: DraftSettings, target: Target) -> Self:
        if settings.draft_model_path:
            return cls.load(settings.draft_model_path, settings, target)
        config = cls.configure(settings, target)
        if unknown := sorted(settings.draft_config.keys() - config.keys()):
            raise UserError(f"--draft_config: the draft's config has no {unknown[0]}.{suggest(unknown[0], config)}")
        if settings.draft_config.get("num_hidden_layers") not in (None, config.get("num_hidden_layers")):
            raise UserError("--draft_config cannot change num_hidden_layers. Use --draft_layers, where it applies.")
        return cls._construct(config | settings.draft_config, settings, target, "--draft_config")

    @classmethod
    def _construct(cls, config: Config, settings: DraftSettings, target: Target, origin: str) -> Self:
        for key, size in zip(("vocab_size", "hidden_size"), target.head.shape, strict=True):
            if config.get(key) != size:
                raise UserError(f"{origin} gives a {key} of {config.get(key)}, and the target's is {size}. Match them.")
        if config.get("num_attention_heads", 1) % (config.get("num_key_value_heads") or 1):
            raise UserError(f"{origin}: num_key_value_heads must divide num_attention_heads.")
        with explain_errors(f"{origin} gives no valid draft", "Check it.", _BAD_CONFIG):
            return cls(config, settings, target)

    @classmethod
    def load(cls, path: str, settings: DraftSettings, target: Target) -> Self:
        with explain_errors(f"Cannot read the weights of the draft {path}", "Copy it again."):
            config, weights = read_config(path), read_weights(path)
        config, weights = cls.translate(config, weights, target)
        if (unadapted := read_facts(path).get("unadapted_target")) and unadapted == target.files_hash:
            raise UserError(
                f"{path} was trained together with a changed target. Give that run's merged/ as the target."
            )
        if not set(config.get("architectures") or ()) & set(cls.architectures):
            raise UserError(f"{path} holds a {', '.join(config.get('architectures') or '?')}. Choose its --method.")
        draft = cls._construct(config | {"architectures": [cls.architectures[0]]}, settings, target, path)
        expected = draft.state_dict()
        for name in sorted(expected.keys() | weights.keys()):
            if name not in weights or name not in expected or weights[name].shape != expected[name].shape:
                raise UserError(f"{path} does not fit this method and target at {name}. Check --method and the target.")
        draft.load_state_dict(weights)
        return draft

    @classmethod
    def translate(cls, config: Config, weights: Weights, target: Target) -> tuple[Config, Weights]:
        """Turn other trainers' spellings into this method's."""
        return config, weights

    def start_from(self, census: Census) -> str | None:
        """Set what a new draft takes from the target's weights or the data. Return what the user should be told."""
        return None

    def name_constants(self) -> Weights:
        """Return the buffers that came from the data. A checkpoint keeps them."""
        return dict(self.named_buffers(recurse=False))

    @torch.no_grad()
    def restore_constants(self, constants: Weights) -> None:
        for name, buffer in self.name_constants().items():
            buffer.copy_(constants[name])

    def list_layers(self) -> list[nn.Module]:
        return []

    def list_models(self) -> list[Any]:
        """Return the transformers models in it, which run by the fast path and are exported as they are."""
        return []

    def choose_lookahead(self, wanted: int | None) -> int:
        if wanted and wanted > (self.most_proposals or wanted):
            raise UserError(f"This draft proposes at most {self.most_proposals} tokens a round. Lower --lookahead.")
        return wanted or self.most_proposals or self.defaults["lookahead"]

    def count_room(self, count: int) -> float:
        """Return the length that learned tables of positions allow a text, if `count` tokens are proposed."""
        limits = map(count_positions, (self.target.model, *self.list_models()))
        return min(filter(None, limits), default=math.inf) - count

    def count(self, sample: Sample, step: int) -> tuple[int, float]:
        """Return how many guesses a sample gives, and what it adds to the loss's denominator."""
        return sample.num_labels * self.num_positions, sample.num_labels

    def predict(self, rows: Rows, teacher: Teacher) -> list[Prediction]:
        """Every weight must take part, even where there is nothing to guess: ranks reduce gradients together."""
        raise NotImplementedError

    def start_decoding(self) -> Propose:
        """Return `propose(tokens, states, count, pick)`, which drafts for one sequence and keeps its caches.

        Each round calls `pick` the same `count` times. `states` are the target's, for the new `tokens` but the last.
        """
        raise NotImplementedError

    def name_weights(self) -> Weights:
        return self.state_dict(keep_vars=True)

    def describe(self) -> Config:
        """Return what draft.json must hold, for a method whose export has no config of its own."""
        return {}

    def export(self, weights: Weights) -> dict[str, tuple[Config, Weights]]:
        """Return what to write in each subfolder; "" is the export itself."""
        return {"": (self.config, weights)}


class TapReader(Method):
    """A draft that reads the hidden states of some of the target's layers (its taps), and projects them with `fc`.

    It trains on them scaled to about 1, and the export's `fc` absorbs the scale.
    A few channels of a residual stream are hundreds of times the rest, and Adam's steps would follow those alone.
    """

    tap_scales: Tensor

    def add_projection(self, taps: Sequence[int]) -> None:
        self.taps, width = tuple(taps), self.config["hidden_size"]
        if self.settings.taps and self.settings.tap_numbers != list(taps):
            raise UserError(f"--taps contradicts the draft, which reads {','.join(map(str, taps))}. Drop --taps.")
        self.fc = nn.Linear(len(taps) * width, width, bias=False)
        self.register_buffer("tap_scales", torch.ones(len(taps) * width), persistent=False)

    def project_taps(self, taps: Tensor) -> Tensor:
        return self.fc((taps * self.tap_scales).to(self.fc.weight.dtype))

    @torch.no_grad()
    def calibrate(self, sizes: Tensor) -> None:
        """Take each channel's typical size. Powers of two change no bit of a warm start or of an export."""
        floors = sizes.view(len(self.taps), -1).median(1).values.repeat_interleave(self.config["hidden_size"])
        self.tap_scales.copy_(2 ** -torch.maximum(sizes, floors).clamp(min=2**-8).log2().round())
        if self.settings.draft_model_path:
            local_part(self.fc.weight).div_(self.tap_scales.to(local_part(self.fc.weight).device))

    def absorb_scales(self, weights: Weights) -> Weights:
        return weights | {"fc.weight": weights["fc.weight"] * self.tap_scales.to(weights["fc.weight"])}


def read_config(path: str, name: str = "config.json") -> Config:
    try:
        return json.loads(find_file(path, name).read_text())  # type: ignore[union-attr]
    except (AttributeError, OSError, ValueError):
        raise UserError(f"Cannot read {name} of the draft {path}. Name an export's folder, or a Hub name.") from None


def read_facts(path: str) -> Config:
    """Return the content of draft.json, which only our own exports have."""
    return read_config(path, "draft.json") if Path(path).is_dir() and find_file(path, "draft.json") else {}
