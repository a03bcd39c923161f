"""DFlash and Domino: drafts that fill in a whole block of mask tokens after an anchor, in one pass.

DFlash is a few layers that read the target's states as keys and values. Domino shifts its labels, and adds a GRU that
corrects each slot for the tokens chosen before it.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from shardtune.data.batching.packing import Integers
from shardtune.data.sample import Sample
from shardtune.drafts.attention import Pair, Spans, attend_to_past, join
from shardtune.drafts.layers import Attend, Layer, Rotary, complete_config, make_norm, read_shape
from shardtune.drafts.loss import Lesson, Prediction, Teacher
from shardtune.drafts.method import (
    Config,
    Method,
    Pick,
    Propose,
    TapReader,
    Weights,
    serve_by_llama_cpp,
    serve_by_sglang,
    serve_by_vllm,
)
from shardtune.drafts.rows import Census, Rows, hash_sample
from shardtune.drafts.settings import DEFAULTS, DraftSettings
from shardtune.drafts.target import States, Target, check_taps
from shardtune.errors import UserError

_FOR_TRANSFORMERS = {"fc.weight": "encoder.fc.weight", "hidden_norm.weight": "encoder.output_norm_enc.weight"}
_SIZES = {"gru_hidden_dim": 1024, "emb_dim": 256}


class BlockMethod(Method):
    """What DFlash-LoRA shares too: the blocks, their anchors and their mask token."""

    shift: ClassVar = 0  # slot k guesses the token k + shift after the anchor
    guesses_are_independent: ClassVar = True
    mask_id: Tensor

    def set_blocks(self, block_size: int, mask_id: int | None) -> None:
        self.block_size, self.rows_per_token, self.most_proposals = block_size, block_size, block_size - 1
        self.num_positions = block_size - 1 + self.shift
        self.register_buffer("mask_id", torch.tensor(mask_id or 0), persistent=False)
        gamma = self.settings.loss_decay_gamma
        gamma = (3 * block_size + 8) / 8 if gamma is None else gamma  # the published 7 for 16 and 4 for 8
        self._decay = np.exp(-np.arange(self.num_positions) / gamma) if gamma else np.ones(self.num_positions)

    def start_from(self, census: Census) -> str | None:
        """Serving never enlarges the embedding, so the mask must be one of its rows that no text will use."""
        tokenizer, size, given = self.target.tokenizer, len(self.target.head), self.settings.mask_token
        own = (getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "unk"))
        used = {*np.flatnonzero(census.count(size, labels_only=False)).tolist(), *census.template_ids, *own}
        if given is not None:
            chosen = int(given) if given.isdecimal() else tokenizer.get_vocab().get(given, size)
            if chosen >= size or chosen in used:
                reason = "no row of the target's embedding" if chosen >= size else "used by the data or the template"
                raise UserError(f"--mask_token {given} is {reason}. Choose another.")
        else:
            special = [index for index, token in tokenizer.added_tokens_decoder.items() if token.special]
            spare = [index for index in (*range(len(tokenizer), size), *sorted(special)[::-1]) if index not in used]
            if not spare:
                raise UserError("The target has no spare token for the mask. Name one that never occurs: --mask_token.")
            chosen = spare[0]
        self.mask_id.fill_(chosen)
        return f"The mask token is {chosen}, {tokenizer.convert_ids_to_tokens(chosen) or 'a spare row'}."

    def choose_anchors(self, sample: Sample, step: int) -> Integers:
        """Return where blocks start. That follows from the sample, the step and the seed, on whichever rank."""
        anchors = np.flatnonzero(sample.trained[:-1] & sample.trained[1:])
        random = np.random.RandomState([*divmod(hash_sample(sample), 2**32), step, self.settings.seed % 2**32])
        return np.sort(random.permutation(anchors)[: self.settings.num_anchors])

    def count(self, sample: Sample, step: int) -> tuple[int, float]:
        trained = np.pad(sample.trained, (0, self.num_positions))
        counted = trained[self.choose_anchors(sample, step)[:, None] + np.arange(1, self.num_positions + 1)]
        return int(counted.sum()), float((counted * self._decay).sum())

    def fill_blocks(self, anchor_ids: Tensor) -> Tensor:
        return torch.cat([anchor_ids[:, None], self.mask_id.expand(len(anchor_ids), self.block_size - 1)], 1).flatten()

    def run_blocks(self, token_ids: Tensor, positions: Tensor, spans: Spans, rows: Rows, states: States) -> Tensor:
        """Return the head's input for each slot."""
        raise NotImplementedError

    def predict(self, rows: Rows, teacher: Teacher) -> list[Prediction]:
        found = [
            offset + (np.arange(len(sample) - 1) if rows.is_check else self.choose_anchors(sample, rows.step))
            for offset, sample in rows.samples
        ]
        real = np.concatenate([np.zeros(0, dtype=np.int64), *found])
        anchors = real if len(real) else np.zeros(1, dtype=np.int64)  # one block that guesses nothing
        positions = rows.send((rows.depths[anchors, None] + np.arange(self.block_size)).flatten())
        spans = Spans(rows.starts[anchors], anchors, self.block_size, rows)
        hidden = self.run_blocks(self.fill_blocks(rows.read_tokens(anchors)), positions, spans, rows, teacher.states)
        blocks, depths = np.nonzero(rows.is_label(real[:, None], np.arange(1, self.num_positions + 1)))
        slots = rows.send(blocks * self.block_size + depths + 1 - self.shift)
        terms, origins = [(hidden[slots], self.target.head)], anchors[blocks]
        prediction = Prediction(terms, origins, origins + 1 + depths, depths, self._decay[depths])
        return [self.refine(prediction, anchors, slots, rows)]

    def refine(self, prediction: Prediction, anchors: Integers, slots: Tensor, rows: Rows) -> Prediction:
        return prediction


class DFlash(TapReader, BlockMethod):
    architectures: ClassVar = ("DFlashDraftModel", "DominoDraftModel")
    defaults: ClassVar = DEFAULTS["dflash"]
    num_exports: ClassVar = 2
    engines: ClassVar = {
        "vLLM": serve_by_vllm("dflash"),
        "SGLang": serve_by_sglang("DFLASH"),
        "llama.cpp": serve_by_llama_cpp("dflash"),
    }

    def __init__(self, config: Config, settings: DraftSettings, target: Target) -> None:
        super().__init__(complete_config(config), settings, target)
        shape, own = read_shape(self.config), config["dflash_config"]
        if bool(own.get("shift_label")) != bool(self.shift):
            raise UserError("DFlash and Domino drafts guess different tokens. Choose the draft's own --method.")
        if set(config.get("layer_types") or ()) - {"full_attention"}:
            raise UserError("This draft has sliding-window layers, which are not supported. Use another.")
        if config.get("num_target_layers", target.num_layers) != target.num_layers:
            raise UserError(f"This draft is for a target of {config['num_target_layers']} layers. Use its own target.")
        taps = [layer + 1 for layer in own["target_layer_ids"]]  # an id means that layer's output
        check_taps(taps, target, not settings.taps)
        self.add_projection(taps)
        self.set_blocks(config["block_size"], own["mask_token_id"])
        self.layers = nn.ModuleList(Layer(shape, norms_heads=True) for _ in range(config["num_hidden_layers"]))
        self.hidden_norm, self.norm, self.rotary = make_norm(shape), make_norm(shape), Rotary(shape)

    @classmethod
    def configure(cls, settings: DraftSettings, target: Target) -> Config:
        depth, total = settings.draft_layers or 1, target.num_layers
        usual = [round(1 + layer * (total - 4) / (depth - 1)) for layer in range(depth)] if depth > 1 else [total // 2]
        layer_ids = [tap - 1 for tap in settings.tap_numbers] or usual
        return target.describe_shape() | {
            "architectures": [cls.architectures[0]], "model_type": "qwen3", "num_hidden_layers": depth,
            "layer_types": ["full_attention"] * depth, "block_size": settings.block_size, "num_target_layers": total,
            "dflash_config": {"mask_token_id": None, "target_layer_ids": layer_ids},
        }  # fmt: skip

    def list_layers(self) -> list[nn.Module]:
        return list(self.layers)

    def read_context(self, taps: Tensor, positions: Tensor) -> list[Pair]:
        context = self.hidden_norm(self.project_taps(taps))
        rotation = self.rotary.turn(positions, context)
        return [layer.self_attn.project(context, rotation) for layer in self.layers]  # type: ignore[operator,union-attr]

    def run_layers(self, token_ids: Tensor, positions: Tensor, attends: Sequence[Attend]) -> Tensor:
        hidden = self.target.embed(token_ids)
        rotation = self.rotary.turn(positions, hidden)
        for layer, attend in zip(self.layers, attends, strict=True):
            hidden, _ = layer(hidden, rotation, attend)
        return self.norm(hidden)

    def run_blocks(self, token_ids: Tensor, positions: Tensor, spans: Spans, rows: Rows, states: States) -> Tensor:
        def attend(query: Tensor, key: Tensor, value: Tensor, context: Pair) -> Tensor:
            return spans.attend(query, context, [(key, value)])

        contexts = self.read_context(states["taps"], rows.send(rows.depths))
        return self.run_layers(token_ids, positions, [functools.partial(attend, context=own) for own in contexts])

    def start_decoding(self) -> Propose:
        contexts: list[list[Pair]] = [[] for _ in self.layers]

        def propose(tokens: list[int], states: States, count: int, pick: Pick) -> None:
            anchor, num_new = len(tokens) - 1, len(states["taps"])
            positions = torch.arange(anchor - num_new, anchor + self.block_size, device=self.mask_id.device)
            new = self.read_context(states["taps"], positions[:num_new])
            contexts[:] = [[join([*past, pair])] for past, pair in zip(contexts, new, strict=True)]
            attends = [functools.partial(attend_to_past, past=past, is_causal=False) for past in contexts]
            hidden = self.run_layers(self.fill_blocks(positions.new_tensor(tokens[-1:])), positions[num_new:], attends)
            self.pick_from_block(hidden, tokens[-1], count, pick)

        return propose

    def pick_from_block(self, hidden: Tensor, anchor: int, count: int, pick: Pick) -> None:
        for logits in hidden[1 : count + 1] @ self.target.head.T:
            pick(logits)

    def export(self, weights: Weights) -> dict[str, tuple[Config, Weights]]:
        own, weights = self.config["dflash_config"] | {"mask_token_id": int(self.mask_id)}, self.absorb_scales(weights)
        names = {"model_type": "muse_glimmer_assistant", "architectures": ["MuseGlimmerAssistantModel"]}
        renamed = {_FOR_TRANSFORMERS.get(name, name): weight for name, weight in weights.items()}
        config = self.config | {"dflash_config": own}
        return {"": (config, weights), "transformers": (config | names | own, renamed)}


class _Gru(nn.Module):
    """nn.GRU keeps its own list of its weights, which FSDP's gathered ones never enter."""

    def __init__(self, input_width: int, width: int) -> None:
        super().__init__()
        self.width = width
        self.weight_ih_l0 = nn.Parameter(torch.empty(3 * width, input_width).uniform_(-(width**-0.5), width**-0.5))
        self.weight_hh_l0 = nn.Parameter(torch.empty(3 * width, width).uniform_(-(width**-0.5), width**-0.5))

    def forward(self, inputs: Tensor, state: Tensor | None) -> Tensor:
        state = inputs.new_zeros(len(inputs), self.width) if state is None else state
        return torch.gru_cell(inputs, state, self.weight_ih_l0, self.weight_hh_l0)


class Domino(DFlash):
    shift: ClassVar = 1
    guesses_are_independent: ClassVar = False
    num_exports: ClassVar = 1
    defaults: ClassVar = DEFAULTS["domino"]
    engines: ClassVar = {"SGLang": serve_by_sglang("DFLASH")}

    def __init__(self, config: Config, settings: DraftSettings, target: Target) -> None:
        own = config["dflash_config"] | {key: config[key] for key in _SIZES if key in config}
        super().__init__(
            {key: config[key] for key in config if key not in _SIZES} | {"dflash_config": own}, settings, target
        )
        self.prefix_gru = _Gru(config["hidden_size"], own["gru_hidden_dim"])
        self.embed_proj = nn.Sequential(
            nn.Linear(config["hidden_size"] + own["gru_hidden_dim"], own["emb_dim"], bias=False),
            nn.SiLU(),
            nn.Linear(own["emb_dim"], config["vocab_size"], bias=False),
        )

    @classmethod
    def configure(cls, settings: DraftSettings, target: Target) -> Config:
        config = super().configure(settings, target)
        config["dflash_config"] |= {"projector_type": "domino", "shift_label": True, "pure_draft_prefix_len": 1}
        return config | _SIZES

    def refine(self, prediction: Prediction, anchors: Integers, slots: Tensor, rows: Rows) -> Prediction:
        states: list[Tensor] = []
        for inputs in self.target.embed(rows.read_tokens(anchors[:, None], np.arange(self.block_size))).unbind(1):
            states.append(self.prefix_gru(inputs, states[-1] if states else None))
        inputs = torch.cat([prediction.terms[0][0], torch.stack(states, 1).flatten(0, 1)[slots]], dim=1)
        narrow = self.embed_proj[:2](inputs) * rows.send(prediction.depths > 0)[:, None]
        share = 0.0  # of the uncorrected loss, which evaluation leaves out
        if rows.step:
            share = self.settings.base_loss_start * max(0.0, 1 - rows.progress / self.settings.base_loss_span)

        def lose(parts: Sequence[Tensor], lesson: Lesson) -> tuple[Tensor, Tensor]:
            corrected = parts[0] + parts[1]
            return (1 - share) * lesson.weigh(corrected) + (share * lesson.weigh(parts[0]) if share else 0), corrected

        return dataclasses.replace(
            prediction, terms=[*prediction.terms, (narrow, self.get_parameter("embed_proj.2.weight"))], lose=lose
        )

    def pick_from_block(self, hidden: Tensor, anchor: int, count: int, pick: Pick) -> None:
        token, state = anchor, None
        for slot, logits in enumerate(hidden[:count] @ self.target.head.T):
            state = self.prefix_gru(self.target.embed(self.mask_id.new_tensor([token])), state)
            token = pick(logits + self.embed_proj(torch.cat([hidden[slot], state[0]])) if slot else logits)

    def export(self, weights: Weights) -> dict[str, tuple[Config, Weights]]:
        return {"": super().export(weights)[""]}
