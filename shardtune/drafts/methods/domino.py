"""Domino: DFlash with shifted labels, and a GRU that corrects each slot for the tokens chosen before it."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from shardtune.data.batching.packing import Integers
from shardtune.drafts import method as engines
from shardtune.drafts.loss import Lesson, Prediction
from shardtune.drafts.method import Config, Pick, Weights
from shardtune.drafts.methods.dflash import DFlash
from shardtune.drafts.rows import Rows
from shardtune.drafts.settings import DEFAULTS, DraftSettings
from shardtune.drafts.target import Target

_SIZES = {"gru_hidden_dim": 1024, "emb_dim": 256}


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
    engines: ClassVar = {"SGLang": engines.serve_by_sglang("DFLASH")}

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
        share = (
            self.settings.base_loss_start * max(0.0, 1 - rows.progress / self.settings.base_loss_span) * bool(rows.step)
        )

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
