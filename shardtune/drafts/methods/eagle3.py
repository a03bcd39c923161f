"""EAGLE-3: one layer over three of the target's states, trained on its own outputs, with a reduced vocabulary."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from shardtune.drafts.attention import Pair, Spans
from shardtune.drafts.layers import Attend, Layer, Rotary, Rotation, complete_config, make_norm, read_shape
from shardtune.drafts.loss import Lesson, Mix, Prediction, Teacher, lose_as
from shardtune.drafts.method import Config, TapReader, Weights, serve_by_llama_cpp, serve_by_sglang, serve_by_vllm
from shardtune.drafts.methods.eagle import Feedback
from shardtune.drafts.rows import Census, Rows
from shardtune.drafts.settings import DEFAULTS, DraftSettings
from shardtune.drafts.target import States, Target, check_taps
from shardtune.errors import UserError

_IDS = "eagle_aux_hidden_state_layer_ids"
_NORMED = "norm_before_residual"
_VARIANTS = ("norm_before_fc", "fc_norm", "norm_output")
_USUAL_VOCABULARY = 32000


class Eagle3(TapReader, Feedback):
    architectures: ClassVar = (
        "LlamaForCausalLMEagle3",
        "Eagle3LlamaForCausalLM",
        "Eagle3DraftModel",
        "Eagle3Speculator",
    )
    defaults: ClassVar = DEFAULTS["eagle3"]
    engines: ClassVar = {
        "vLLM": serve_by_vllm("eagle3"),
        "SGLang": serve_by_sglang("EAGLE3"),
        "llama.cpp": serve_by_llama_cpp("eagle3"),
    }
    d2t: Tensor  # an offset: the draft's token i is the target's i + d2t[i]
    t2d: Tensor

    def __init__(self, config: Config, settings: DraftSettings, target: Target) -> None:
        taps = config.get(_IDS) or [tap + 1 for tap in (config.get("eagle_config") or {}).get(_IDS) or ()]
        taps = taps or settings.tap_numbers or [2, target.num_layers // 2, target.num_layers - 3]
        check_taps(taps, target, not settings.taps)
        if len(taps) != 3:
            raise UserError("EAGLE-3 reads three taps, and serving engines expect that. Give three --taps.")
        # SGLang adds 1 to the ids that it reads; vLLM and llama.cpp read the other key as it is.
        ids = {_IDS: taps, "eagle_config": {"use_aux_hidden_state": True, _IDS: [tap - 1 for tap in taps]}}
        super().__init__(complete_config(config) | ids, settings, target)
        shape, size = read_shape(self.config), config["draft_vocab_size"]
        self.num_positions = self.rows_per_token = settings.num_draft_positions or 1
        self.add_projection(taps)
        self.midlayer, self.norm, self.rotary = Layer(shape, is_eagle3=True), make_norm(shape), Rotary(shape)
        self.midlayer.norms_residual = bool(config.get(_NORMED))
        self.lm_head = nn.Linear(shape.hidden_size, size, bias=False).requires_grad_(not settings.freeze_embeddings)
        self.register_buffer("d2t", torch.zeros(size, dtype=torch.int64))
        self.register_buffer("t2d", torch.arange(config["vocab_size"]) < size)

    @classmethod
    def configure(cls, settings: DraftSettings, target: Target) -> Config:
        if (settings.draft_vocab_size or 0) > len(target.head):
            raise UserError(f"--draft_vocab_size is more than the target's {len(target.head):,} tokens. Lower it.")
        size = settings.draft_vocab_size or min(_USUAL_VOCABULARY, len(target.head))
        names = {"architectures": [cls.architectures[0]], "model_type": "llama", "draft_vocab_size": size}
        return target.describe_shape() | names | {_NORMED: False}

    @classmethod
    def choose_engines(cls, config: Config) -> dict[str, str]:
        """SGLang would load the variant with a normed residual, and run it as the usual one."""
        return {"vLLM": cls.engines["vLLM"]} if config.get(_NORMED) else cls.engines

    @classmethod
    def translate(cls, config: Config, weights: Weights, target: Target) -> tuple[Config, Weights]:
        for flag in _VARIANTS:
            if config.get(flag) or (config.get("eagle_config") or {}).get(flag):
                raise UserError(f"This draft is a variant of EAGLE-3 with {flag}, which is not supported. Use another.")
        is_normed = bool(config.get(_NORMED) or (config.get("eagle_config") or {}).get(_NORMED))
        if inner := config.get("transformer_layer_config"):  # as speculators saves it
            config = inner | {key: config.get(key) for key in ("architectures", "draft_vocab_size", _IDS)}
        if "midlayer.hidden_norm.weight" in weights:  # the authors' own drafts call themselves plain Llamas
            config = config | {"architectures": [cls.architectures[0]]}
        size = config.get("draft_vocab_size") or config["vocab_size"]
        whole = {"d2t": torch.zeros(size, dtype=torch.int64), "t2d": torch.ones(size, dtype=torch.bool)}
        own = {name.replace("layers.0.", "midlayer."): value for name, value in weights.items() if "embed_" not in name}
        return config | {"draft_vocab_size": size, "model_type": "llama", _NORMED: is_normed}, whole | own

    @classmethod
    def load(cls, path: str, settings: DraftSettings, target: Target) -> Self:
        draft = super().load(path, settings, target)
        if not torch.equal(draft.vocabulary, draft.t2d.nonzero()[:, 0]):
            raise UserError(f"The vocabulary maps of {path}, d2t and t2d, disagree. The export is damaged.")
        return draft

    @torch.no_grad()
    def start_from(self, census: Census) -> str | None:
        size, whole = len(self.d2t), len(self.t2d)
        is_blind = census.is_protected and self.settings.draft_vocab_size is None
        if is_blind:
            counts = np.zeros(whole, dtype=np.int64)
            counts[list(census.template_ids)] = 1
        else:
            counts = census.count(whole, labels_only=True)
        kept = torch.from_numpy(np.sort(np.argsort(-counts, kind="stable")[:size]))
        self.d2t.copy_(kept - torch.arange(size))
        self.t2d.zero_()[kept] = True
        self.lm_head.weight.copy_(self.target.head[kept])
        if size == whole:
            return None
        if is_blind:
            return (
                f"The draft's vocabulary is the tokenizer's first {size:,} tokens: choosing by the protected data "
                "would show which tokens it uses. --draft_vocab_size allows that."
            )
        return f"The draft's {size:,} tokens cover {counts[kept].sum() / max(1, counts.sum()):.2%} of the labels."

    @torch.no_grad()
    def restore_constants(self, constants: Weights) -> None:
        super().restore_constants(constants)
        if not self.settings.draft_model_path:  # a checkpoint holds no frozen head
            self.lm_head.weight.copy_(self.target.head[self.vocabulary])

    @property
    def vocabulary(self) -> Tensor:
        return self.d2t + torch.arange(len(self.d2t), device=self.d2t.device)

    def list_layers(self) -> list[nn.Module]:
        return [self.midlayer]

    def read(self, states: States) -> Tensor:
        return self.project_taps(states["taps"])

    def advance(
        self, hidden: Tensor, token_ids: Tensor, rotation: Rotation, attends: Sequence[Attend]
    ) -> tuple[Tensor, list[Pair]]:
        hidden, pair = self.midlayer(hidden, rotation, attends[0], self.target.embed(token_ids))
        return hidden, [pair]

    def compute_logits(self, hidden: Tensor) -> Tensor:
        logits = self.lm_head(self.norm(hidden))
        return logits.new_full(self.t2d.shape, -torch.inf).index_copy_(0, self.vocabulary, logits)

    def predict(self, rows: Rows, teacher: Teacher) -> list[Prediction]:
        hidden, layer = self.read(teacher.states), self.midlayer
        inputs = layer.norm_inputs(hidden, self.target.embed(rows.read_tokens(rows.mine, 1)))
        first = layer.self_attn.project(inputs, self.rotary.turn(rows.send(rows.depths[rows.mine]), hidden))
        # All rows give keys and values. The rest runs on those from which some step guesses, and always on one.
        is_active = rows.is_label(rows.mine[:, None], np.arange(2, 2 + self.num_positions)).any(1)
        active = np.union1d(np.flatnonzero(is_active), [0])
        places, hidden = rows.mine[active], hidden[rows.send(active)]
        spans, context = Spans(rows.starts[places], places + 1, 1, rows), (rows.gather(first[0]), rows.gather(first[1]))
        outputs, origins = [], []
        earlier: tuple[Pair, ...] = ()

        def attend(query: Tensor, key: Tensor, value: Tensor, earlier: tuple[Pair, ...]) -> Tensor:
            return spans.attend(query, context, (*earlier, (key, value))[1:])  # the first step's are in the context

        for step in range(self.num_positions):
            rotation = self.rotary.turn(rows.send(rows.depths[places] + step), hidden)
            attends = [functools.partial(attend, earlier=earlier)]
            hidden, pairs = self.advance(hidden, rows.read_tokens(places, 1 + step), rotation, attends)
            earlier += tuple(pairs)
            chosen = np.flatnonzero(rows.is_label(places, 2 + step))
            outputs.append(hidden[rows.send(chosen)])
            origins.append(places[chosen])
        depths = np.repeat(np.arange(self.num_positions), [len(own) for own in origins])
        terms, starts = [(self.norm(torch.cat(outputs)), self.lm_head.weight)], np.concatenate(origins)
        weights = (self.settings.position_decay or 1.0) ** depths
        prediction = Prediction(terms, starts, starts + 2 + depths, depths, weights, vocabulary=self.vocabulary)
        return self._add_co_training(prediction, rows, teacher) if "unadapted" in teacher.states else [prediction]

    def _add_co_training(self, prediction: Prediction, rows: Rows, teacher: Teacher) -> list[Prediction]:
        """Hold the adapted target near the plain one, and on half the steps let it move towards the draft."""
        final, head, vocabulary = teacher.states["final"], self.target.head, self.vocabulary

        def lose_with_live_teacher(parts: Sequence[Tensor], lesson: Lesson) -> tuple[Tensor, Tensor]:
            soft = self.target.finish_logits(parts[1], vocabulary).softmax(1)
            return dataclasses.replace(lesson, soft=soft).weigh(parts[0]) + 0 * soft[:, 0], parts[0]

        if np.random.RandomState([rows.step, 3]).rand() < 0.5:
            terms = [*prediction.terms, (final[rows.send(prediction.labels - 1)], head[vocabulary])]
            prediction = dataclasses.replace(prediction, terms=terms, lose=lose_with_live_teacher)
        places = rows.mine[rows.is_label(rows.mine, 1)]
        plain: dict[str, Any] = {"states": {"final": teacher.states["unadapted"]}, "mix": Mix({"soft_ce": 1.0})}
        terms, weights = [(final[rows.send(places)], head)], np.full(len(places), self.settings.preservation_weight)
        preservation = Prediction(terms, places, places + 1, np.full_like(places, -1), weights, lose_as(self.target))
        return [prediction, dataclasses.replace(preservation, teacher=dataclasses.replace(teacher, **plain))]

    def export(self, weights: Weights) -> dict[str, tuple[Config, Weights]]:
        if len(self.d2t) == len(self.t2d):  # vLLM refuses maps of a vocabulary that is not reduced
            weights = {name: weight for name, weight in weights.items() if name not in ("d2t", "t2d")}
        return {"": (self.config, self.absorb_scales(weights))}
