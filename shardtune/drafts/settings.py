"""The options that shape a draft and its loss. A method says which of them it takes, and with what defaults."""

import dataclasses
from typing import Any

from shardtune.cli import Options, option
from shardtune.errors import UserError, suggest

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
            for part, share in {"tvd": 0.9, "argmax_ce": 0.1}.items() if name == "tvd_ce" else [(name, 1.0)]:
                weights[part] = weights.get(part, 0) + share * float(text or 1)
        return {name: weight for name, weight in weights.items() if weight}

    @property
    def tap_numbers(self) -> list[int]:
        if not all(tap.isdecimal() for tap in self.taps):
            raise UserError(f"--taps takes layer numbers such as 2,16,29, not {','.join(self.taps)}.")
        return [int(tap) for tap in self.taps]
