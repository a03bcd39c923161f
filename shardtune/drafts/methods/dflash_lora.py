"""DFlash-LoRA: the target itself, with an adapter, fills in blocks, while each layer reads the plain target's states.

The context and the blocks go through the model as one row, and before each layer the context is put back to what the
target had there. So any family's own layers serve, and its weights are in memory once.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from shardtune.data.batching.packing import Integers
from shardtune.data.sample import Sample
from shardtune.drafts.attention import Spans
from shardtune.drafts.loss import Prediction, lose_as
from shardtune.drafts.method import Config, Pick, Propose, read_config
from shardtune.drafts.methods.dflash import BlockMethod
from shardtune.drafts.rows import Rows
from shardtune.drafts.settings import DEFAULTS, DraftSettings
from shardtune.drafts.target import States, Target, make_mask, name_cache
from shardtune.errors import UserError
from shardtune.model.kernels.attention import NAME
from shardtune.model.lora.load import apply_adapter


class DFlashLora(BlockMethod):
    teachers: ClassVar = ("online",)
    defaults: ClassVar = DEFAULTS["dflash_lora"]

    def __init__(self, config: Config, settings: DraftSettings, target: Target) -> None:
        super().__init__(config, settings, target)
        if any(
            "attention" not in kind or "linear" in kind for kind in getattr(target.config, "layer_types", None) or ()
        ):
            raise UserError("dflash_lora needs attention in every layer of the target. Use --method dflash.")
        target.adapter_is_draft, self.taps = True, range(target.num_layers)
        self.set_blocks(config["block_size"], config["mask_token_id"])
        self.rows_per_token = 1

    @classmethod
    def build(cls, settings: DraftSettings, target: Target) -> Self:
        """The script adds the adapter, as in fine-tuning."""
        path = settings.draft_model_path
        config = read_config(path, "draft.json") if path else {"block_size": settings.block_size, "mask_token_id": None}
        if "block_size" not in config:
            raise UserError(f"{path} holds a draft of the method {config.get('method')}. Choose its --method.")
        return cls(config, settings, target)

    @classmethod
    def load(cls, path: str, settings: DraftSettings, target: Target) -> Self:
        apply_adapter(target.model, Path(path))
        return cls(read_config(path, "draft.json"), settings, target)

    def describe(self) -> Config:
        return {
            "block_size": self.block_size,
            "mask_token_id": int(self.mask_id),
            "context_len": self.settings.context_len,
        }

    def choose_anchors(self, sample: Sample, step: int) -> Integers:
        anchors = np.arange(self.settings.context_len, len(sample), self.block_size)
        return anchors[
            np.pad(sample.trained, (0, self.block_size))[anchors[:, None] + np.arange(1, self.block_size)].any(1)
        ]

    def run_model(self, taps: Tensor, token_ids: Tensor, positions: Tensor, **inputs: Any) -> Tensor:
        """Return the blocks' final states. `positions` are the context's, then the blocks'."""
        input_ids = torch.cat([token_ids.new_zeros(len(taps)), token_ids])[None]
        with self._inject(taps), self.target.tap(()) as states:
            self.target.model(input_ids=input_ids, position_ids=positions[None], **inputs)
        return states["final"][len(taps) :]

    @contextlib.contextmanager
    def _inject(self, taps: Tensor) -> Iterator[None]:
        def put_back(_: nn.Module, args: tuple[Tensor, ...], context: Tensor) -> tuple[Tensor, ...]:
            return torch.cat([context[None].to(args[0].dtype), args[0][:, len(context) :]], dim=1), *args[1:]

        with contextlib.ExitStack() as hooks:
            for layer, context in zip(self.target.layers, taps.chunk(len(self.taps), dim=1), strict=True):
                hooks.enter_context(layer.register_forward_pre_hook(functools.partial(put_back, context=context)))
            yield

    def run_blocks(self, token_ids: Tensor, positions: Tensor, spans: Spans, rows: Rows, states: States) -> Tensor:
        size, positions = len(rows.tokens), torch.cat([rows.send(rows.depths), positions])

        def attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
            blocks = spans.attend(query[size:], (key[:size], value[:size]), [(key[size:], value[size:])], scale)
            return torch.cat([blocks.new_zeros(size, *blocks.shape[1:]), blocks])

        inputs: dict[str, Any]
        if self.target.model.config.get_text_config()._attn_implementation == NAME:
            inputs = {"tree_attention": attend, "attention_mask": torch.ones_like(positions)[None]}
        else:  # the model's own attention, with the whole mask
            places = np.arange(len(positions))
            groups = np.where(places < size, -1 - places, (places - size) // self.block_size)
            visible = groups[:, None] == groups
            visible[size:] |= (spans.starts[:, None] <= places) & (places < spans.stops[:, None])
            inputs = {"attention_mask": make_mask(rows.send(visible), states["final"].dtype)}
        return self.run_model(states["taps"], token_ids, positions, use_cache=False, **inputs)

    def refine(self, prediction: Prediction, anchors: Integers, slots: Tensor, rows: Rows) -> Prediction:
        return dataclasses.replace(prediction, lose=lose_as(self.target))

    def count_room(self, count: int) -> float:
        return super().count_room(self.block_size)

    def start_decoding(self) -> Propose:
        cache = transformers.DynamicCache()

        def propose(tokens: list[int], states: States, count: int, pick: Pick) -> None:
            taps, anchor = states["taps"], len(tokens) - 1
            positions = torch.arange(anchor - len(taps), anchor + self.block_size, device=taps.device)
            visible = torch.ones(len(positions), anchor + self.block_size, dtype=torch.bool, device=taps.device)
            inputs = {"attention_mask": make_mask(visible, taps.dtype), **name_cache(self.target.model, cache)}
            hidden = self.run_model(taps, self.fill_blocks(positions.new_tensor(tokens[-1:])), positions, **inputs)
            cache.crop(-self.block_size)
            for logits in self.target.finish_logits(hidden[1 : count + 1] @ self.target.head.T):
                pick(logits)

        return propose
