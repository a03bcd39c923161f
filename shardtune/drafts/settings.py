"""The options that shape a draft and its loss, and which of them each method takes, with what defaults."""

import dataclasses
from typing import Any

from shardtune.errors import UserError, suggest
from shardtune.options.parse import Options, option

LOSSES = ("ce", "soft_ce", "argmax_ce", "tvd", "tvd_deploy", "tvd_ce", "regression")


@dataclasses.dataclass(kw_only=True)
class DraftSettings(Options):
    seed: int = 0  # the training options declare these two
    trust_remote_code: bool = False

    draft_model_path: str | None = option(None, "start from this earlier export, published draft or small model")
    draft_layers: int | None = option(None, "a new draft's layers; in Medusa, each head's residual steps", at_least=1)
    draft_config: dict[str, Any] = option({}, "changes to a new draft's config, such as intermediate_size=2048")
    taps: tuple[str, ...] = option((), "the target's hidden states to read, where N is the input of layer N, from 0")
    losses: tuple[str, ...] = option((), f"the loss, as NAME or NAME=WEIGHT,... out of {', '.join(LOSSES)}")
    lookahead: int | None = option(None, "tokens proposed in a round, for expected and real acceptance", at_least=1)
    top_k: int = option(20, "the filter of tvd_deploy keeps this many tokens", at_least=1)
    top_p: float = option(0.95, "and of those, the likeliest that make up this much probability", above=0, at_most=1)

    draft_random_init: bool = option(False, "standalone: take only the config of --draft_model_path")
    freeze_embeddings: bool = option(False, "standalone, EAGLE-3: do not train the draft's embedding and head")
    swap_vocabulary: bool = option(False, "standalone: move a draft with another tokenizer onto the target's")

    num_draft_positions: int | None = option(None, "EAGLE-3's unrolled steps, or Medusa's heads", at_least=1)
    position_decay: float | None = option(None, "each further position's loss weighs this much of the last's", above=0)
    draft_vocab_size: int | None = option(None, "EAGLE-3: propose only this many of the commonest tokens", at_least=2)
    draft_only_steps: int = option(0, "EAGLE-3 with --lora: steps before the target's adapter trains", at_least=0)
    preservation_weight: float = option(0.1, "EAGLE-3 with --lora: holds the target near what it was", at_least=0)
    feature_noise: float = option(0.1, "EAGLE-1: noise on the input features, see --gaussian_noise", at_least=0)
    gaussian_noise: bool = option(False, "EAGLE-1: the noise is a deviation, not a uniform bound at 512 tokens")

    block_size: int | None = option(None, "DFlash: tokens in a block, the anchor included", at_least=2)
    num_anchors: int | None = option(None, "DFlash: the most blocks trained in one sequence", at_least=1)
    loss_decay_gamma: float | None = option(
        None, "DFlash: a slot's weight falls by e over this many, as suits the block size; 0 is no decay", at_least=0
    )
    mask_token: str | None = option(None, "DFlash: an unused token or its id (default: one is chosen)")
    context_len: int = option(0, "DFlash-LoRA: tokens before the first block", at_least=0)
    base_loss_start: float = option(1.0, "Domino: the uncorrected loss's share at first", at_least=0, at_most=1)
    base_loss_span: float = option(1.0, "Domino: the part of the run over which that share falls to 0", above=0)

    @property
    def loss_weights(self) -> dict[str, float]:
        weights: dict[str, float] = {}
        for name, _, text in (item.partition("=") for item in self.losses):
            if name not in LOSSES:
                raise UserError(f"--losses names {name}, which is none of: {', '.join(LOSSES)}.{suggest(name, LOSSES)}")
            if not (text or "1").replace(".", "", 1).replace("e-", "", 1).isdecimal():
                raise UserError(f"--losses gives {name} the weight {text}. Give a number from 0 up.")
            shares = {"tvd": 0.9, "argmax_ce": 0.1} if name == "tvd_ce" else {name: 1.0}
            for part, share in shares.items():
                weights[part] = weights.get(part, 0) + share * float(text or 1)
        return {name: weight for name, weight in weights.items() if weight}

    @property
    def tap_numbers(self) -> list[int]:
        if not all(tap.isdecimal() for tap in self.taps):
            raise UserError(f"--taps takes layer numbers such as 2,16,29, not {','.join(self.taps)}.")
        return [int(tap) for tap in self.taps]


_DFLASH = {
    "learning_rate": 6e-4, "lr_scheduler_type": "cosine", "warmup_ratio": 0.04, "num_train_epochs": 6,
    "losses": ("ce",), "lookahead": None, "taps": (), "draft_layers": 5, "draft_config": {},
    "block_size": 16, "num_anchors": 512, "loss_decay_gamma": None, "mask_token": None,
}  # fmt: skip
# By method: the defaults of training options, and of every draft setting that it takes.
DEFAULTS: dict[str, dict[str, Any]] = {
    "standalone": {
        "learning_rate": 1e-4, "lr_scheduler_type": "cosine", "warmup_ratio": 0.03,
        "losses": ("tvd",), "lookahead": 4, "draft_layers": 2, "draft_config": {}, "draft_random_init": False,
        "freeze_embeddings": False, "swap_vocabulary": False,
    },
    "eagle3": {
        "learning_rate": 1e-4, "lr_scheduler_type": "cosine", "warmup_ratio": 0.015, "max_grad_norm": 0.5,
        "num_train_epochs": 10, "lora": False, "lora_r": 64, "lora_alpha": 16, "lora_dropout": 0.0,
        "losses": ("soft_ce",), "lookahead": 3, "taps": (), "num_draft_positions": 7, "position_decay": 0.8,
        "draft_vocab_size": None, "draft_config": {}, "draft_only_steps": 0, "preservation_weight": 0.1,
        "freeze_embeddings": False,
    },
    "dflash": _DFLASH,
    "eagle": {
        "learning_rate": 3e-5, "adam_beta2": 0.95, "max_grad_norm": 0.5, "warmup_steps": 2000, "num_train_epochs": 20,
        "losses": ("regression", "soft_ce=0.1"), "lookahead": 3, "draft_layers": 1,
        "draft_config": {}, "feature_noise": 0.1, "gaussian_noise": False,
    },
    "medusa": {
        "learning_rate": 1e-3, "lr_scheduler_type": "cosine", "warmup_ratio": 0.1, "num_train_epochs": 2,
        "losses": ("ce",), "lookahead": None, "draft_layers": 1, "num_draft_positions": 3,
        "position_decay": 1.0,
    },
    "domino": _DFLASH | {"num_anchors": 256, "base_loss_start": 1.0, "base_loss_span": 1.0},
    "dflash_lora": {
        "learning_rate": 2e-4, "lr_scheduler_type": "cosine", "warmup_ratio": 0.04, "num_train_epochs": 3,
        "lora": True, "lora_r": 16, "lora_alpha": 32, "lora_dropout": 0.05,
        "lora_target_modules": ("q_proj", "k_proj", "v_proj", "o_proj"), "losses": ("ce",), "lookahead": None,
        "block_size": 16, "loss_decay_gamma": 0.0, "mask_token": None, "context_len": 0,
    },
}  # fmt: skip
