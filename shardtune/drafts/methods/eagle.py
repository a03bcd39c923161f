"""EAGLE-1: predict the target's next final state from its last one, and read it with the target's head."""

import functools
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardtune.drafts.attention import Pair, Spans, attend_to_past, join
from shardtune.drafts.layers import Attend, Layer, Rotary, Rotation, complete_config, read_shape
from shardtune.drafts.loss import Prediction, Teacher, lose_as
from shardtune.drafts.method import Config, Method, Pick, Propose, Weights, serve_by_sglang, serve_by_vllm
from shardtune.drafts.rows import Rows
from shardtune.drafts.settings import DEFAULTS, DraftSettings
from shardtune.drafts.target import States, Target
from shardtune.errors import UserError

_FROM_TARGET = ("vocab_size", "max_position_embeddings", "bos_token_id", "eos_token_id", "tie_word_embeddings")


class Feedback(Method):
    """What both EAGLE methods share: a layer that reads a state and the next token, and feeds its output back."""

    splits_context: ClassVar = True
    rotary: Rotary

    def read(self, states: States) -> Tensor:
        """Return the first step's input."""
        raise NotImplementedError

    def advance(
        self, hidden: Tensor, token_ids: Tensor, rotation: Rotation, attends: Sequence[Attend]
    ) -> tuple[Tensor, list[Pair]]:
        """Return the next state, and each layer's keys and values."""
        raise NotImplementedError

    def compute_logits(self, hidden: Tensor) -> Tensor:
        """Return one state's logits, over the target's vocabulary."""
        raise NotImplementedError

    def run_first_step(self, hidden: Tensor, rows: Rows) -> tuple[Tensor, list[Pair]]:
        """Run this rank's rows, causally within each sample."""
        spans = Spans(rows.starts[rows.mine], rows.mine + 1, 1, rows)

        def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            return spans.attend(query, (rows.gather(key), rows.gather(value)))

        rotation = self.rotary.turn(rows.send(rows.depths[rows.mine]), hidden)
        return self.advance(hidden, rows.read_tokens(rows.mine, 1), rotation, [attend] * len(self.list_layers()))

    def start_decoding(self) -> Propose:
        """Only rows that were built from the target's real states stay in the cache, even if a guess was accepted."""
        kept: list[list[Pair]] = [[] for _ in self.list_layers()]

        def propose(tokens: list[int], states: States, count: int, pick: Pick) -> None:
            hidden = self.read(states)
            token_ids, caches, position = tokens[-len(hidden) :], kept, len(tokens) - 1 - len(hidden)
            for step in range(count):
                positions = torch.arange(position, position + len(hidden), device=hidden.device)
                position += len(hidden)
                attends = [functools.partial(attend_to_past, past=past, is_causal=True) for past in caches]
                rotation = self.rotary.turn(positions, hidden)
                hidden, pairs = self.advance(hidden, positions.new_tensor(token_ids), rotation, attends)
                caches = [[join([*past, pair])] for past, pair in zip(caches, pairs, strict=True)]
                if step == 0:
                    kept[:] = caches
                hidden = hidden[-1:]
                token_ids = [pick(self.compute_logits(hidden[0]))]

        return propose


class Eagle(Feedback):
    architectures: ClassVar = ("LlamaForCausalLM", "LlamaForCausalLMEagle")
    defaults: ClassVar = DEFAULTS["eagle"]
    num_exports: ClassVar = 2
    engines: ClassVar = {"vLLM": serve_by_vllm("eagle"), "SGLang": serve_by_sglang("EAGLE", "/sglang")}

    def __init__(self, config: Config, settings: DraftSettings, target: Target) -> None:
        super().__init__(complete_config(config), settings, target)
        shape = read_shape(self.config)
        self.fc, self.rotary = nn.Linear(2 * shape.hidden_size, shape.hidden_size, bias=False), Rotary(shape)
        self.layers = nn.ModuleList(
            Layer(shape, norms_input=number > 0) for number in range(config["num_hidden_layers"])
        )

    @classmethod
    def configure(cls, settings: DraftSettings, target: Target) -> Config:
        names = {"architectures": [cls.architectures[0]], "model_type": "llama"}
        return target.describe_shape() | names | {"num_hidden_layers": settings.draft_layers}

    @classmethod
    def translate(cls, config: Config, weights: Weights, target: Target) -> tuple[Config, Weights]:
        """A standalone model gives its layers, with a projection that at first passes on the embedding."""
        weights = {name.removeprefix("model."): value for name, value in weights.items()}
        if "fc.weight" not in weights:
            if config.get("model_type") != "llama":
                raise UserError(f"EAGLE's layers are a Llama's, and this is a {config.get('model_type')}. Use a Llama.")
            shape = target.describe_shape()
            config = config | {key: shape[key] for key in _FROM_TARGET}
            width, first_norm = config["hidden_size"], weights.pop("layers.0.input_layernorm.weight", None)
            weights = {name: value for name, value in weights.items() if name.startswith("layers.")}
            weights["fc.weight"] = torch.eye(width, 2 * width) + 1e-3 * torch.randn(width, 2 * width) / width**0.5
            # The first layer has no input norm, so its projections take what that did to a typical embedding.
            if first_norm is not None:
                table = target.model.get_input_embeddings().weight[:4096]
                size = 1.0 if table.is_meta else table.float().square().mean().sqrt()
                for name in (f"layers.0.self_attn.{part}_proj.weight" for part in "qkv"):
                    weights[name] = weights[name].float() * first_norm / size
        if weights.pop("fc.bias", torch.zeros(1)).any():
            raise UserError("This draft's fc has a bias, which vLLM cannot load. Start from one without.")
        weights.pop("embed_tokens.weight", None)
        return config, weights

    def list_layers(self) -> list[nn.Module]:
        return list(self.layers)

    def read(self, states: States) -> Tensor:
        return states["final"]

    def advance(
        self, hidden: Tensor, token_ids: Tensor, rotation: Rotation, attends: Sequence[Attend]
    ) -> tuple[Tensor, list[Pair]]:
        hidden, pairs = self.fc(torch.cat([self.target.embed(token_ids), hidden], dim=1)), []
        for layer, attend in zip(self.layers, attends, strict=True):
            hidden, pair = layer(hidden, rotation, attend)
            pairs.append(pair)
        return hidden, pairs

    def compute_logits(self, hidden: Tensor) -> Tensor:
        return self.target.finish_logits(self.target.head @ hidden)

    def predict(self, rows: Rows, teacher: Teacher) -> list[Prediction]:
        final, settings = teacher.states["final"], self.settings
        features = final[rows.send(rows.mine)]
        if self.training and settings.gaussian_noise:
            features = features + settings.feature_noise * torch.randn_like(features)
        elif self.training:
            bounds = settings.feature_noise * 512 / np.maximum(1, rows.stops - rows.starts)[rows.mine]
            features = features + (2 * torch.rand_like(features) - 1) * rows.send(bounds[:, None]).to(features.dtype)
        chosen = np.flatnonzero(rows.is_label(rows.mine, 2))
        hidden, places = self.run_first_step(features, rows)[0][rows.send(chosen)], rows.mine[chosen]
        distances = F.smooth_l1_loss(hidden.float(), final[rows.send(places + 1)].float(), reduction="none").mean(1)
        extra = settings.loss_weights.get("regression", 0.0) * distances
        terms, depths, weights = [(hidden, self.target.head)], np.zeros_like(places), np.ones(len(places))
        return [Prediction(terms, places, places + 2, depths, weights, lose_as(self.target), extra_losses=extra)]

    def name_weights(self) -> Weights:
        return super().name_weights() | {"embed_tokens.weight": self.target.model.get_input_embeddings().weight}

    def export(self, weights: Weights) -> dict[str, tuple[Config, Weights]]:
        bias = {"fc.bias": weights["fc.weight"].new_zeros(self.config["hidden_size"])}
        return {
            "": (self.config, weights),
            "sglang": (self.config | {"architectures": [self.architectures[1]]}, weights | bias),
        }
