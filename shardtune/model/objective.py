"""The FSDP root: a small module that holds the model, and runs a micro-batch through it by the chosen path.

It is the root, and not the model itself, so that the head's weight is still gathered when a fused loss reads it.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from shardtune.data.batching.packing import Batch, Batching
from shardtune.data.batching.plan import StepPlan
from shardtune.data.pictures import Picture
from shardtune.errors import UserError
from shardtune.model.copies import ComputeCopies
from shardtune.model.footprint import Footprint
from shardtune.model.kernels.attention import NAME, register_tree_attention, switch_flash_3
from shardtune.model.kernels.layout import Folding, Layout, fold_rows, follow
from shardtune.model.kernels.liger import Liger
from shardtune.model.kernels.linear import FusedLinears
from shardtune.model.kernels.loss import tap_head
from shardtune.model.kernels.masks import Kernel, TreeAttention
from shardtune.model.kernels.recurrence import Mixers
from shardtune.model.memory_plan import MemoryPlan
from shardtune.model.parts import (
    find_layer_list,
    find_layers,
    find_solo_length,
    find_text_model,
    forget_rope_length,
    has_experts,
    sees_images,
)
from shardtune.model.recomputing import list_recomputers
from shardtune.model.sharding import keep_sharding, reshard
from shardtune.model.tower import NEEDS_TOWER, Tower
from shardtune.options.model import ModelOptions
from shardtune.world import World

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class FastPath:
    """How a micro-batch is run. The defaults are the plain path, which leaves everything to the model."""

    batching: Batching = "padded"
    attention: Kernel | Literal["model"] = "model"
    loss: Literal["liger", "chunked", "logits"] = "logits"
    liger_layers: bool = False
    fused_linears: bool = False
    flash_3: bool = False
    folded: bool = False  # padded rows share their prefixes wherever a module needs no rows
    cudnn: bool = False  # "auto" attention may take these two, where they cost less than flash
    flex: bool = False


@dataclasses.dataclass
class Results:
    """What a call leaves behind, besides the values that it returns."""

    balancing_loss: Tensor
    label_predictions: Tensor | None = None
    head_inputs: Tensor | None = None  # [predictions, width]
    token_hits: Tensor | None = None


class Objective(nn.Module):
    """A subclass's `forward` takes a micro-batch, and returns one differentiable value for each of its labels.

    For a mixture of experts, `balancing_loss` is then that micro-batch's part of the step's router loss, and
    `balancing_weight` the config's coefficient. Both are 0 for a dense model.

    A call without gradients does not disturb one with them. Its own results can be read only while gradients are off.
    """

    fuses_loss = False  # whether `path.loss` matters
    shares_prefixes = True
    footprint: Footprint  # `plan_memory` sets these three
    memory: MemoryPlan
    step_plan: StepPlan

    def __init__(self, model: Any, liger: Liger | None, dtype: torch.dtype, world: World) -> None:
        super().__init__()
        self.model, self.world, self.fast_path = model, world, FastPath()
        self.dtype = dtype
        self.liger = liger if liger and liger.is_usable else None
        self.config = model.config.get_text_config()
        self.own_attention = self.config._attn_implementation
        self.has_experts = has_experts(model)
        self.balancing_weight = 0.0
        if self.has_experts:
            self.balancing_weight = float(getattr(self.config, "router_aux_loss_coef", None) or 0)
        head = model.get_output_embeddings()
        plain_heads = [head] if type(head) is nn.Linear else []
        self.fused_linears = FusedLinears([*find_layers(model), *plain_heads], world.device, dtype)
        self.mixers = Mixers(find_layer_list(model), self.config)
        self.folding = Folding(find_layer_list(model), self.mixers.scanning)
        self.tower = Tower(model, dtype, world.device) if sees_images(model) else None
        self._zero = torch.zeros((), device=world.device)
        self._latest = self._latest_with_gradients = Results(self._zero)
        self._is_aside = False  # within `aside`
        self.num_tokens = 1  # of the latest micro-batch
        self.copies = ComputeCopies()  # `WeightPlacer` sets them
        self._known_modules: list[nn.Module] = []  # from the self-check on; peft adds thousands, which are slow to walk
        self._weight_tables: list[dict[str, Any]] = []
        register_tree_attention()

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        """Each step comes here twice, to clip the gradients and to drop them."""
        if not (recurse and self._weight_tables):
            return super().parameters(recurse)
        weights = {id(each): each for table in self._weight_tables for each in table.values() if each is not None}
        return iter(weights.values())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() or self._is_aside:
            return super().__call__(*args, **kwargs)
        with keep_sharding(self):
            return super().__call__(*args, **kwargs)

    @property
    def results(self) -> Results:
        return self._latest_with_gradients if torch.is_grad_enabled() else self._latest

    @property
    def balancing_loss(self) -> Tensor:
        return self.results.balancing_loss

    @property
    def hidden_states(self) -> Tensor:
        """After a call, the head's input at the token that predicts each label: [labels, width], with a gradient."""
        inputs, places = self.results.head_inputs, self.results.label_predictions
        if inputs is None or places is None:
            raise UserError("There are no hidden_states: call model(batch) first, on a model that calls its own head.")
        return inputs.index_select(0, places)

    def count_footprint(self, options: ModelOptions) -> Footprint:
        return Footprint(self.model, options, self.dtype, self.world.device.type)

    def list_layers(self) -> list[nn.Module]:
        """Return the layers that are sharded and compiled one by one. All else belongs to the root."""
        return find_layers(self.model)

    def list_trained_layers(self) -> list[nn.Module]:
        """Return the layers that keep activations, and so can be recomputed."""
        return self.list_layers()

    def plan_recomputing(self, memory: MemoryPlan, may_grow: bool) -> dict[nn.Module, Callable[..., Any]]:
        """Return the layers that may be recomputed, each with its `checkpoint_fn`, which follows `self.memory`."""
        self.memory = memory
        return list_recomputers(self.list_trained_layers(), may_grow, lambda: (self.memory, self.num_tokens))

    def take_path(self, path: FastPath) -> None:
        """Switch the model's attention and kernels to those of `path`."""
        self.fast_path = path
        self._known_modules = list(self.modules())
        self._weight_tables = [module._parameters for module in self._known_modules if module._parameters]
        switch_flash_3(path.flash_3)
        self.folding.switch(path.folded)
        if path.folded or path.batching != "padded":
            self.mixers.wrap_functions()
        if self.liger:
            self.liger.switch(path.liger_layers)
        if self.tower and self.tower.cache:
            self.tower.cache.variant = "liger" if path.liger_layers else ""  # which has kernels for towers too
        self.fused_linears.switch(path.fused_linears)
        wanted = self.own_attention if path.attention == "model" else NAME
        find_text_model(self.model).set_attn_implementation(wanted)  # type: ignore[operator]
        if self.config._attn_implementation != wanted:
            raise NotImplementedError("the model does not let its attention be replaced")

    def run_gathered(self, function: Callable[[], T]) -> T:
        """Call `function` with the root's weights gathered, as in a forward pass. Every rank must call this."""
        self.copies.make()
        return function()

    @contextlib.contextmanager
    def aside(self, has_dropout: bool = False) -> Iterator[None]:
        """Switch gradients and dropout off for a block that leaves no trace. It may come anywhere in a step."""
        was_aside, latest, self._is_aside = self._is_aside, self._latest, True
        paused = [module for module in self._known_modules or self.modules() if module.training and not has_dropout]
        for module in paused:
            vars(module)["training"] = False  # as `eval` does, in a tenth of the time
        try:
            with torch.no_grad(), keep_sharding(self):
                yield
        finally:
            self._is_aside, self._latest = was_aside, latest
            for module in paused:
                vars(module)["training"] = True

    @contextlib.contextmanager
    def evaluating(self, path: FastPath | None = None, as_shipped: bool = True) -> Iterator[None]:
        """Switch dropout and gradients off for the block, and take another `path` if one is given.

        With `as_shipped`, the weights are rounded as an export would be, so that what is measured is true of that.
        """
        earlier = self.fast_path
        shipped = getattr(self.model, "shipped_weights", None) if as_shipped else None
        with self.aside():
            self.take_path(path or earlier)
            reshard(self)
            with contextlib.ExitStack() as stack:
                if shipped:
                    stack.enter_context(shipped.put_in_place())
                if shipped and shipped.rounds_frozen and self.tower:
                    stack.enter_context(self.tower.without_cache())
                yield
                reshard(self)
            self.take_path(earlier)

    def study_model(self, batch: Batch) -> None:
        """Learn what the fast path needs to know about the model, before the self-check."""

    def run_plainly(self, batch: Batch) -> Tensor:
        """Return what `forward` does, from padded rows and nothing but the model's forward: the check's reference."""
        raise NotImplementedError

    def run_for_check(self, batch: Batch, plain: bool) -> tuple[Tensor, Tensor]:
        """Return a sum to differentiate, and each label's value. Uneven factors prove each label's own gradient."""
        values = self.run_gathered(lambda: self.run_plainly(batch)) if plain else self(batch)
        return values @ (0.2 + batch.labels % 7 / 10), values

    def run_for_rehearsal(self, batch: Batch) -> Tensor:
        """Return a sum to differentiate, for which a made-up batch takes as much memory as a real one."""
        return self(batch).sum()

    def run_model(self, batch: Batch) -> Any:
        """Return the output of the transformers model, run by the current path, and begin its `results`."""
        self._latest = results = Results(self._zero, batch.label_predictions)  # frees the last call's hidden states
        if torch.is_grad_enabled():
            self._latest_with_gradients = results
        inputs, layout = self._name_text(batch)
        forget_rope_length(self.model, int(batch.tree.depths.max()) + 1)
        self.num_tokens = batch.num_tokens
        inputs |= self.name_images(batch.pictures, batch.input_ids, batch.fetched)
        if self.tower and self.tower.needs_mask and batch.pictures and inputs.get("attention_mask") is None:
            inputs["attention_mask"] = torch.ones_like(batch.input_ids)
        with follow(layout), self.tower.reach_every_weight() if self.tower else contextlib.nullcontext():
            output = self.model(**inputs)
        if self.balancing_weight and torch.is_tensor(getattr(output, "aux_loss", None)):
            results.balancing_loss = output.aux_loss.float() * batch.share_of_step
        return output

    def _name_text(self, batch: Batch) -> tuple[dict[str, Any], Layout | None]:
        """Return the model's inputs for the tokens, and how those are laid out if they are not plain rows."""
        path = self.fast_path
        inputs: dict[str, Any] = {"input_ids": batch.input_ids, "use_cache": False}
        layout: Layout | None = fold_rows(batch, self.world.device) if path.folded else None
        if self.balancing_weight:  # right padding needs no mask, but must not count towards the balance
            inputs |= {"output_router_logits": True, "attention_mask": None if layout else batch.is_real.long()}
        if path.attention != "model":
            # Without a mask, transformers would search position_ids for packed samples, and wait for the device.
            positions = self.tower.find_positions(batch) if self.tower else batch.position_ids
            inputs |= {"position_ids": positions, "attention_mask": batch.is_real.long()}
            attention = TreeAttention(batch.tree, path.attention, self.world, path.cudnn, path.flex)
            inputs["tree_attention"] = attention
            layout = Layout(batch.tree, self.world.device, attention)
        return inputs, layout

    def name_images(self, pictures: Sequence[Picture], input_ids: Tensor, fetched: Any = None) -> dict[str, Any]:
        """Return the model's inputs for the pictures that fill the slots of `input_ids`, in order."""
        if not pictures:
            return {}
        if not self.tower:
            raise UserError(NEEDS_TOWER)
        return self.tower.name_inputs(pictures, input_ids, fetched)

    def run_to_head(self, batch: Batch, runs_head: bool = False) -> tuple[Tensor | None, Any]:
        """Return the head's input for each prediction, if the model calls its head, and the model's output."""
        with tap_head(self.model, batch.prediction_positions, None if runs_head else 0) as taken:
            output = self.run_model(batch)
        self.results.head_inputs = taken[0] if taken else None
        return self.results.head_inputs, output

    def draw_tokens(self, count: int, random: np.random.RandomState) -> np.ndarray:
        """Return ordinary tokens. Special ones gather at both ends of a vocabulary, and may have no row in the head."""
        size = min(len(self.model.get_input_embeddings().weight), getattr(self.config, "vocab_size", 2000))
        first, end = min(16, size // 4), min(size, 2000)
        return random.choice(np.setdiff1d(np.arange(first, end), self.slot_ids), count).astype(np.int32)

    @property
    def slot_ids(self) -> list[int]:
        """The tokens that stand for an image or the like. One that no picture fills is an error."""
        found = (getattr(self.model.config, f"{kind}_token_id", None) for kind in ("image", "video", "audio"))
        return [token for token in found if token is not None] if self.tower else []

    @property
    def solo_length(self) -> int | None:
        """The length beyond which this model's RoPE changes for everything in a batch."""
        return find_solo_length(self.config)
