"""Predict a run's memory from the model's shapes alone, so that it also works on a model with no weights."""

import dataclasses
import functools
import math
import operator
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn

from shardtune.data.pictures import Picture
from shardtune.model.activations import (
    NUM_TILES,
    count_key_elements,
    count_query_elements,
    count_saved_bytes,
    find_fused_mlps,
    join_tiled,
    share_in_use,
)
from shardtune.model.kernels.branches import count_most_keys
from shardtune.model.kernels.experts import count_factor_elements
from shardtune.model.kernels.loss import count_chunk_rows
from shardtune.model.kernels.quantize import count_expanded_bytes, count_packed_bytes
from shardtune.model.lora.start import find_dora_layers
from shardtune.model.lora.targets import count_chosen_experts
from shardtune.model.memory_plan import MemoryPlan
from shardtune.model.optimizers import WORKING_BYTES, find_hidden_matrices
from shardtune.model.parts import find_layers, find_other_modalities, has_experts
from shardtune.model.tower_cost import measure_tower
from shardtune.options.model import ModelOptions


@dataclasses.dataclass(frozen=True)
class Unit:
    """The parameters that FSDP gathers together."""

    num_trainable: int
    num_frozen: int
    frozen_bytes: float

    @classmethod
    def of(cls, weights: Collection[nn.Parameter], item_bytes: int, packed: Mapping[Tensor, float] = {}) -> "Unit":
        frozen = [weight for weight in weights if not weight.requires_grad]
        return cls(
            sum(weight.numel() for weight in weights if weight.requires_grad),
            sum(weight.numel() for weight in frozen),
            sum(packed.get(weight, weight.numel() * item_bytes) for weight in frozen),
        )

    def __add__(self, other: "Unit") -> "Unit":
        return Unit(*map(operator.add, dataclasses.astuple(self), dataclasses.astuple(other)))


class Peak(NamedTuple):
    """The bytes on a device at its fullest."""

    weights: float
    gradients: float
    optimizer: float
    activations: float


class Footprint:
    """Bytes of tensors on one rank, for any plan, and a step's arithmetic. Take it before the model is sharded."""

    other_token_bytes = other_bytes = 0.0  # what another objective keeps outside the layers
    pixel_cost = 0.0  # the tower's work on one of a picture's values, in tokens
    tower_bytes = 0.0  # that it takes while it encodes one picture
    shares_prefixes = True
    is_rehearsed = False

    def __init__(self, model: Any, options: ModelOptions, dtype: torch.dtype, device_type: str) -> None:
        config, layers, head = model.config.get_text_config(), find_layers(model), model.get_output_embeddings()
        self.model, self.model_dtype = model, model.config.dtype
        self.models = {"the model": model}  # all that read the rows
        self.item_bytes, self._adam_bytes, self.device_type = dtype.itemsize, options.adam_bytes, device_type
        self.layer_types = getattr(config, "layer_types", None) or []
        self.width = model.get_input_embeddings().weight.size(1)
        self.vocabulary_size = len(head.weight) if head is not None else 0
        self.head_trains = head is not None and head.weight.requires_grad
        # The fast path that is hoped for. If the self-check steps down, the rehearsal corrects these.
        self.liger_layers = device_type == "cuda" and options.liger != "off"
        self.fused_linears = True
        self.loss = "liger" if self.liger_layers else "chunked"
        # glibc's per-thread caches pin small blocks between freed tensors, so batches of other shapes fit the holes
        # badly. The heap grows for a few steps, until it holds about a third more than the activations.
        self.heap_factor = 1.35 if device_type == "cpu" else 1.0
        self._muon_shapes = []
        if options.optim == "muon":
            self._muon_shapes = [weight.shape for weight in find_hidden_matrices(layers)]
        self._key_bytes = 0
        if device_type == "cuda" and self.shares_prefixes and options.batching in ("auto", "tree"):
            self._key_bytes = dtype.itemsize * max(map(count_key_elements, model.modules()))
        packed: dict[Tensor, float] = {}
        if options.load_in_4bit:
            for layer in layers:
                packed |= count_packed_bytes(layer, options.quantize_experts)
        self._measure_weights(layers, packed)
        self._measure_activations(layers, dtype, bool(options.lora_dropout))
        self._measure_adapters(layers, packed, bool(options.lora_dropout))
        in_use = [
            (weight.numel() * share_in_use(name, weight, config), weight.requires_grad)
            for layer in layers
            for name, weight in layer.named_parameters()
        ]
        self.forward_flops = sum(2 * size for size, _ in in_use)  # of one token
        self.token_flops = sum((6 if trains else 4) * size for size, trains in in_use)

    def _measure_weights(self, layers: list[nn.Module], packed: dict[Tensor, float]) -> None:
        item, weights = self.item_bytes, set(self.model.parameters()) - find_other_modalities(self.model)
        self.layers = [Unit.of(list(layer.parameters()), item, packed) for layer in layers]
        self.root = Unit.of(weights - {weight for layer in layers for weight in layer.parameters()}, item)
        self.num_trainable = sum(unit.num_trainable for unit in (self.root, *self.layers))
        self.num_frozen = sum(unit.num_frozen for unit in (self.root, *self.layers))
        self._expanded_bytes = max((count_expanded_bytes(weight, item) for weight in packed), default=0.0)
        self._pinned_bytes: list[float] = []  # of each weight and gradient
        for weight in weights:
            if weight.requires_grad:
                self._pinned_bytes += [4 * weight.numel(), 4 * weight.numel()]
            else:
                self._pinned_bytes.append(weight.numel() * (0.5 if weight in packed else item))

    def _measure_activations(self, layers: list[nn.Module], dtype: torch.dtype, has_dropout: bool) -> None:
        model, config, item = self.model, self.model.config.get_text_config(), self.item_bytes
        count = functools.partial(
            count_saved_bytes,
            config=config,
            width=self.width,
            dtype=dtype,
            device_type=self.device_type,
            has_dropout=has_dropout,
        )
        mlps = {layer: find_fused_mlps(layer) for layer in layers}
        self.saved_bytes = [count(layer, fused_mlps=mlps[layer]) for layer in layers]
        # The part of that which tiles divide.
        self._mlp_bytes = [count(join_tiled(layer), fused_mlps=mlps[layer]) for layer in layers]
        unfused = [count(layer, fused_mlps=None) for layer in layers]
        self._unfused_bytes = np.subtract(unfused, self.saved_bytes).reshape(-1, 2).max(0, initial=0).tolist()
        # A fused MLP's backward pass holds so many more tensors of its inner width, without Liger and with it.
        inner = max((mlp.down_proj.in_features for layer in layers for mlp in mlps[layer]), default=0)
        self._product_bytes = [(num_held + has_dropout) * inner * item for num_held in (4, 2)]
        # Where a product expands no 4-bit weights, it holds two results for each expert that a token chose.
        self._routed_bytes = 2 * count_chosen_experts(config) * self.width * item if has_experts(model) else 0
        self._query_bytes = item * max(count_query_elements(module) for module in model.modules())

    def _measure_adapters(self, layers: list[nn.Module], packed: dict[Tensor, float], has_dropout: bool) -> None:
        """Count the copies of weights that each layer keeps for any batch, and what DoRA adds."""
        item, self.factor_bytes, self._dora_bytes = self.item_bytes, list[int](), 0
        for index, layer in enumerate(layers):
            # Experts' factors are put into the order that their products need, and a start is joined to its change.
            num_copied = sum(count_factor_elements(each) for each in layer.modules() if isinstance(each, ParamWrapper))
            starts = (weight for name, weight in layer.named_parameters() if name.endswith(".default.start"))
            num_copied += sum(2 * weight.numel() for weight in starts)
            for linear, _ in find_dora_layers(layer):
                # It keeps the base's and the branch's outputs. Its norm takes an identity matrix and whole weights.
                size, kept = linear.in_features * linear.out_features, 2 * linear.out_features * item
                self.saved_bytes[index] = (self.saved_bytes[index][0] + kept, self.saved_bytes[index][1] + kept)
                if has_dropout and linear.base_layer.weight in packed:
                    num_copied += size
                self._dora_bytes = max(self._dora_bytes, (linear.in_features**2 + 4 * size) * item)
            self.factor_bytes.append(num_copied * item)

    def count_tower(self, largest: Picture | None) -> None:
        """Add the vision tower's work. Any token of a micro-batch may be a slot of a picture like the `largest`."""
        if largest:
            cost = measure_tower(self.model, largest, self.item_bytes)
            self.pixel_cost = cost.flops / largest.num_values / self.token_flops
            self.tower_bytes = cost.passing_bytes
            self.other_token_bytes += cost.kept_bytes / largest.num_slots

    @property
    def adam_bytes(self) -> int:
        """The optimizer's state for each trained value, on average and rounded up."""
        return self._adam_bytes - 4 * sum(shape.numel() for shape in self._muon_shapes) // max(1, self.num_trainable)

    @property
    def token_bytes(self) -> list[float]:
        """What each layer keeps of one token, unless it is recomputed."""
        more = 0 if self.fused_linears else self._unfused_bytes[self.liger_layers]
        return [pair[self.liger_layers] + more for pair in self.saved_bytes]

    def count_flops(self, num_tokens: int, num_labels: int) -> float:
        """Products with weights, forward and backward. Attention's own and recomputed ones do not count."""
        label_flops = self.vocabulary_size * self.width * (6 if self.head_trains else 4)
        return num_tokens * self.token_flops + num_labels * label_flops

    def count_gathered_bytes(self, num_tokens: int) -> int:
        """The most that one layer's attention takes for the keys that it gathers, beyond the tree's own."""
        return (count_most_keys(num_tokens) - num_tokens) * self._key_bytes

    def count_host_bytes(self, plan: MemoryPlan) -> float:
        """What offload keeps in the host's memory. The pinned allocator rounds each shard up to a power of two."""
        if not plan.cpu_offload:
            return self._count_offloaded_bytes(plan)
        rounding = 0
        if self.device_type == "cuda":
            shards = [math.ceil(size / plan.shard_size) for size in self._pinned_bytes]
            rounding = sum(2 ** (size - 1).bit_length() - size for size in shards)
        return self._count_offloaded_bytes(plan) + sum(self._count_sharded_bytes(plan)) + rounding

    def _count_offloaded_bytes(self, plan: MemoryPlan) -> int:
        if self.device_type == "cpu" or not plan.offloads_inputs(plan.fullest):
            return 0
        return len(plan.recomputed_layers) * plan.fullest * self.width * self.item_bytes

    def _count_layer_bytes(self, plan: MemoryPlan, num_tokens: int) -> tuple[float, float]:
        """What the hungriest layer keeps of a micro-batch, and the most that it holds beside that for a moment."""
        state, token_bytes = self.width * self.item_bytes, self.token_bytes
        kept = max(token_bytes, default=0)
        product = self._product_bytes[self.liger_layers] if self.fused_linears else 0
        passing = max(0.3 * kept, product + 2 * state, self._routed_bytes)
        if plan.tiles(num_tokens) and len(plan.recomputed_layers) == len(token_bytes) == len(self._mlp_bytes) > 0:
            mlps = [pair[self.liger_layers] - 2 * state for pair in self._mlp_bytes]  # every count includes two inputs
            rest = max(full - mlp for full, mlp in zip(token_bytes, mlps, strict=True))
            # The peak is then in attention's backward pass, with its gradients and workspace, or else in one tile's.
            beside = max(7 * max(state, self._query_bytes), 3 * state + (max(mlps) + passing) / NUM_TILES)
            if rest + beside < kept + passing:
                kept, passing = rest, beside
        keys = self.count_gathered_bytes(num_tokens) if num_tokens > plan.longest else 0  # a lone row gathers none
        return num_tokens * kept, max(num_tokens * passing, self._expanded_bytes, keys)

    def _count_logit_bytes(self, num_labels: int) -> int:
        item, chunk = self.item_bytes, min(num_labels, count_chunk_rows(self.vocabulary_size or 1, self.device_type))
        sizes = {
            "liger": chunk * item,
            "chunked": chunk * (item if item == 4 else 2 * item + 4),
            "logits": num_labels * 12,  # in fp32: their log-softmax, its gradient, and their own
        }
        return self.vocabulary_size * sizes[self.loss]

    def count_peak_bytes(self, plan: MemoryPlan) -> float:
        return sum(self.itemise_peak(plan))

    def itemise_peak(self, plan: MemoryPlan) -> Peak:
        """The device's peak, in a step of several of the fullest micro-batches, or else in an evaluation."""
        item, num_tokens, size, root = self.item_bytes, plan.fullest, plan.shard_size, self.root
        layer = max(self.layers, key=lambda unit: unit.num_trainable + unit.num_frozen, default=Unit(0, 0, 0))
        is_on_device = not plan.cpu_offload or self.device_type == "cpu"
        weights, gradients, optimizer = self._count_sharded_bytes(plan) if is_on_device else (0, 0, 0)
        gathered = 2.0 * max(self.factor_bytes, default=0) + self._dora_bytes  # a recomputed copy, and its gradient
        if plan.reshard:
            weights += root.num_trainable * item + root.frozen_bytes
            gathered += (layer.num_trainable * item + layer.frozen_bytes) * (2 if size > 1 else 1)  # one is in flight
        else:  # the gathered weights stay, and whole gradients pile up in place of sharded ones
            weights += 0 if plan.is_alone and item == 4 else self.num_trainable * item
            gradients += self.num_trainable * (4 - 4 / size)
        recomputed, token_bytes = set(plan.recomputed_layers), self.token_bytes
        kept = [self.width * item if index in recomputed else full for index, full in enumerate(token_bytes)]
        saved = num_tokens * (sum(kept) + self.other_token_bytes) - self._count_offloaded_bytes(plan)
        saved += sum(copy for index, copy in enumerate(self.factor_bytes) if index not in recomputed)

        # What comes on top of that at three moments: in the head, in a layer's backward pass, and at the end.
        head = self.vocabulary_size * self.width if self.head_trains else 0
        logits = max(self._count_logit_bytes(plan.fullest_labels), head * item if item < 4 else 0)
        by_labels = self.width * (2 * item * num_tokens + (4 + 2 * item) * plan.fullest_labels) + logits
        again, passing = self._count_layer_bytes(plan, num_tokens)
        running = again + passing if recomputed else passing
        moments = [
            Peak(0, head * 4, 0, self.heap_factor * (saved + by_labels)),
            Peak(gathered, head * item + layer.num_trainable * (item + 4), 0, self.heap_factor * (saved + running)),
            # The root's gradients are reduced last, through an fp32 copy, once its gathered weights are freed.
            Peak(0, root.num_trainable * (4 if plan.reshard else 4 - item), 0, 0),
        ]
        if num_eval := plan.fullest_eval:  # it keeps no activations, and runs when the gradients are gone
            in_layer = self._count_layer_bytes(plan, num_eval)[0] + num_eval * self.other_token_bytes
            in_layer += self._expanded_bytes
            moments.append(
                Peak(gathered, -gradients, 0, self.heap_factor * max(in_layer, self._count_logit_bytes(num_eval)))
            )
        if self.tower_bytes:  # it runs before the layers
            moments.append(Peak(0, 0, 0, self.heap_factor * (num_tokens * self.other_token_bytes + self.tower_bytes)))
        if self._muon_shapes:  # a rank works on one whole matrix, or on its own experts
            largest = max(max(shape[-2:].numel(), shape.numel() / size) for shape in self._muon_shapes)
            moments.append(Peak(0, 0, WORKING_BYTES * largest, 0))
        held = Peak(weights, gradients, optimizer, self.other_bytes)
        return Peak(*map(sum, zip(held, max(moments, key=sum), strict=True)))

    def _count_sharded_bytes(self, plan: MemoryPlan) -> tuple[float, float, float]:
        """Weights, gradients and Adam's state."""
        frozen = sum(unit.frozen_bytes for unit in (self.root, *self.layers)) / (plan.shard_size if plan.reshard else 1)
        num_trained = self.num_trainable / plan.shard_size
        return frozen + 4 * num_trained, 4 * num_trained, self.adam_bytes * num_trained
