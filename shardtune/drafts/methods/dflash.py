"""DFlash: a few layers that fill in a whole block in one pass, reading the target's states as keys and values."""

import functools
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from shardtune.drafts import method as engines
from shardtune.drafts.attention import Pair, Spans, attend_to_past, join
from shardtune.drafts.layers import Attend, Layer, Rotary, complete_config, make_norm, read_shape
from shardtune.drafts.method import Config, Pick, Propose, TapReader, Weights
from shardtune.drafts.methods.blocks import BlockMethod
from shardtune.drafts.rows import Rows
from shardtune.drafts.settings import DEFAULTS, DraftSettings
from shardtune.drafts.target import States, Target, check_taps
from shardtune.errors import UserError

_FOR_TRANSFORMERS = {"fc.weight": "encoder.fc.weight", "hidden_norm.weight": "encoder.output_norm_enc.weight"}


class DFlash(TapReader, BlockMethod):
    architectures: ClassVar = ("DFlashDraftModel", "DominoDraftModel")
    defaults: ClassVar = DEFAULTS["dflash"]
    num_exports: ClassVar = 2
    engines: ClassVar = {
        "vLLM": engines.serve_by_vllm("dflash"),
        "SGLang": engines.serve_by_sglang("DFLASH"),
        "llama.cpp": engines.serve_by_llama_cpp("dflash"),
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
