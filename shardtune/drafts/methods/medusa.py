"""Medusa: a residual head for each further token, all reading the target's final state."""

from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardtune.drafts.loss import Prediction, Teacher
from shardtune.drafts.method import Config, Method, Pick, Propose
from shardtune.drafts.rows import Census, Rows
from shardtune.drafts.settings import DEFAULTS, DraftSettings
from shardtune.drafts.target import States, Target
from shardtune.errors import UserError


class _Block(nn.Module):
    def __init__(self, width: int, num_layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(num_layers))
        for weight in self.parameters():
            nn.init.zeros_(weight)

    def forward(self, hidden: Tensor) -> Tensor:
        for layer in self.layers:
            hidden = hidden + F.silu(layer(hidden))
        return hidden


class Medusa(Method):
    architectures: ClassVar = ("MedusaModel",)
    guesses_are_independent: ClassVar = True
    defaults: ClassVar = DEFAULTS["medusa"]

    def __init__(self, config: Config, settings: DraftSettings, target: Target) -> None:
        super().__init__(config, settings, target)
        if "num_draft_positions" in settings.given and settings.num_draft_positions != config["num_heads"]:
            raise UserError(
                f"--num_draft_positions contradicts the draft, which has {config['num_heads']} heads. Drop it."
            )
        self.num_positions = self.most_proposals = self.rows_per_token = self.num_heads = config["num_heads"]
        width, heads = config["hidden_size"], range(config["num_heads"])
        self.blocks = nn.ModuleList(_Block(width, config["num_hidden_layers"]) for _ in heads)
        self.lm_heads = nn.ModuleList(nn.Linear(width, config["vocab_size"], bias=False) for _ in heads)

    @classmethod
    def configure(cls, settings: DraftSettings, target: Target) -> Config:
        """vLLM's loader takes any other key with `num` and `heads` or `layers` in it for one of these."""
        return {
            "model_type": "medusa", "architectures": [cls.architectures[0]], "hidden_size": target.head.size(1),
            "vocab_size": len(target.head), "num_heads": settings.num_draft_positions,
            "num_hidden_layers": settings.draft_layers, "medusa_fc_bias": True,
        }  # fmt: skip

    @torch.no_grad()
    def start_from(self, census: Census) -> None:
        for weight in self.lm_heads.parameters():
            weight.copy_(self.target.head)

    def list_layers(self) -> list[nn.Module]:
        return list(self.blocks)

    def predict(self, rows: Rows, teacher: Teacher) -> list[Prediction]:
        predictions = []
        for depth, (block, head) in enumerate(zip(self.blocks, self.lm_heads.parameters(), strict=True)):
            places = rows.mine[rows.is_label(rows.mine, 2 + depth)]
            terms = [(block(teacher.states["final"][rows.send(places)]), head)]
            weights = np.full(len(places), (self.settings.position_decay or 1.0) ** depth)
            predictions.append(Prediction(terms, places, places + 2 + depth, np.full_like(places, depth), weights))
        return predictions

    def start_decoding(self) -> Propose:
        def propose(tokens: list[int], states: States, count: int, pick: Pick) -> None:
            for depth in range(count):
                pick(self.lm_heads[depth](self.blocks[depth](states["final"][-1])))

        return propose
