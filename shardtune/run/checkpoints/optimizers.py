"""Turn the trained weights and the state of any optimizers into tensors that reshard, and back.

The state is read directly: torch's state-dict helpers take a dummy step on an optimizer that has taken none, and leave
out weights that have had no gradient. state.json describes each entry, so loading needs no step either:

    {"value": V}                 a Python value
    {"value": V, "dtype": T}     a tensor of one number
    {"dtype": T}                 a tensor that is shaped and sharded like its weight
    {"dtype": T, "shape": S}     any other, stored whole; "on_mesh" says that it was a DTensor
"""

import itertools
import json
from collections.abc import Sequence
from typing import Any

import torch
from safetensors.torch import load
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate
from torch.optim import Optimizer

from shardtune.errors import UserError, explain_errors
from shardtune.model.files import hash_values
from shardtune.model.optimizers import AdamW8bit
from shardtune.model.parts import name_parameters
from shardtune.model.sharding import is_placed, local_part, take_local_rows
from shardtune.options.schedule import follows_metric
from shardtune.run.checkpoints.disk import LORA_START, Checkpoint
from shardtune.run.checkpoints.state import RunState
from shardtune.world import World, list_differences

_PLAIN = (bool, int, float, str, type(None))


class TrainingTensors:
    """The trained weights, with the state of the optimizers and the schedulers.

    Create it while the weights are sharded, and before the first step. Every rank must make every call.
    """

    def __init__(
        self,
        root: nn.Module,
        exported: nn.Module,
        optimizers: Sequence[Optimizer],
        schedulers: Sequence[Any],
        own_state: dict[str, Any] | None,
        world: World,
    ) -> None:
        """The `root` is or holds the `exported` model, and may have weights of the script's own beside it."""
        self.optimizers, self.schedulers, self.world = optimizers, schedulers, world
        self._own_state = {} if own_state is None else own_state
        self._weights = name_parameters(exported)
        inner = set(self._weights.values())
        self._weights |= {f"root.{name}": each for name, each in name_parameters(root).items() if each not in inner}
        self._names = {weight: name for name, weight in self._weights.items()}
        self._trained = {name for name, weight in self._weights.items() if weight.requires_grad}
        self._first_groups = [[dict(group) for group in optimizer.param_groups] for optimizer in optimizers]
        held = {weight for optimizer in optimizers for weight in _list_weights(optimizer)}
        is_unsharded = any(weight.ndim and not is_placed(weight) for weight in held - inner)
        if held - self._names.keys() or is_unsharded:
            raise UserError(
                "An optimizer holds a tensor that is none of the sharded model's weights. "
                "Build it after fully_shard, and add any weight of your own to the model before that."
            )
        if unheld := [name for name in self._trained if self._weights[name] not in held]:
            raise UserError(
                f"{min(unheld)} requires a gradient, but no optimizer that Checkpoints was given holds it. "
                "Give it every optimizer, or freeze the weight with requires_grad_(False)."
            )
        for optimizer in optimizers:  # a scheduler wraps its optimizer's `step`
            if "step" in vars(optimizer) and not any(scheduler.optimizer is optimizer for scheduler in schedulers):
                raise UserError("A resume would start an optimizer's schedule again. Give Checkpoints its scheduler.")
        self._first_layouts = self._describe_own_tensors()

    def _list_own_tensors(self) -> dict[str, Tensor]:
        return {f"own.{name}": value.detach() for name, value in self._own_state.items() if torch.is_tensor(value)}

    def _describe_own_tensors(self) -> dict[str, str]:
        return {name: f"{value.dtype} {list(value.shape)}" for name, value in self._list_own_tensors().items()}

    def check_step(self, state: RunState) -> None:
        """Refuse a step that ends in a state which cannot be saved, or which a resume would not bring back."""
        if any(weight.grad is not None and local_part(weight.grad).any() for weight in self._weights.values()):
            problem = "The step has left its gradients for the next. Call model.zero_grad() after optimizer.step()."
        else:
            problem = None
        for scheduler in self.schedulers:
            if not follows_metric(scheduler) and getattr(scheduler, "last_epoch", state.step) != state.step:
                problem = "A resume replays a scheduler once for each step, so call scheduler.step() once in each."
        if problem := self.world.find_failure(problem):
            raise UserError(problem)
        self.collect(state)
        if changed := list_differences(self._first_layouts, state.own_tensors):
            raise UserError(f"A resume could not fill {changed[0]}. Put it in own_state in its final type and shape.")
        if changed := [name for name, value in state.own_state.items() if value != self._own_state.get(name)]:
            raise UserError(
                f"JSON would change {changed[0]} of own_state. Use lists, and text for a dictionary's keys."
            )

    def collect(self, state: RunState) -> dict[str, Tensor]:
        """Return the tensors to save, and describe the optimizers, the schedulers and the script's own in `state`."""
        self._trained |= {name for name, weight in self._weights.items() if weight.requires_grad}
        tensors = {f"weight.{name}": weight.detach() for name, weight in self._weights.items() if name in self._trained}
        described = []
        for number, optimizer in enumerate(self.optimizers):
            entries: dict[str, dict[str, Any]] = {}
            for weight in _list_weights(optimizer):
                name, kept = self._names[weight], optimizer.state.get(weight, {})
                if name not in self._trained:
                    continue
                if kept and isinstance(optimizer, AdamW8bit):
                    kept = optimizer.export_state(weight, self.world.device)
                entries[name] = {}
                for key, value in kept.items():
                    entries[name][key], tensor = _describe(key, value, weight)
                    if tensor is not None:
                        tensors[_name_tensor(number, key, name)] = tensor
            described.append(
                {"class": type(optimizer).__name__, "groups": self._list_changes(number), "state": entries}
            )
        tensors |= self._list_own_tensors()
        values = {name: value for name, value in self._own_state.items() if not torch.is_tensor(value)}
        with explain_errors("own_state cannot be saved", "Keep tensors and what JSON holds in it, under names."):
            values = json.loads(json.dumps(values))
        whole = {name: value for name, value in tensors.items() if not isinstance(value, DTensor)}
        sums = {name: hash_values(value).hex() for name, value in whole.items() if self.world.size > 1}
        sums |= {f"own.{name}": repr(value) for name, value in values.items()}
        if differing := [name for theirs in self.world.gather(sums) for name in list_differences(sums, theirs)]:
            raise UserError(f"{differing[0]} differs between ranks, so it cannot be saved. Keep it in a DTensor.")
        state.optimizers, state.own_state, state.own_tensors = described, values, self._describe_own_tensors()
        state.schedulers = [each.state_dict() if follows_metric(each) else {} for each in self.schedulers]
        return tensors

    def _list_changes(self, number: int) -> list[dict[str, Any]]:
        """Return the settings that training has changed in each group. The others stay the script's to choose."""
        optimizer = self.optimizers[number]
        is_scheduled = any(each.optimizer is optimizer and not follows_metric(each) for each in self.schedulers)
        return [
            {
                key: value
                for key, value in group.items()
                if isinstance(value, _PLAIN) and value != first.get(key) and not (key == "lr" and is_scheduled)
            }
            for group, first in zip(optimizer.param_groups, self._first_groups[number], strict=False)
        ]

    def load_weights(self, checkpoint: Checkpoint) -> None:
        """Restore the trained weights, with any that were frozen during the run and that an optimizer still holds."""
        names = self._trained.union(*(saved["state"] for saved in checkpoint.state.optimizers))
        if lacking := names - self._weights.keys():
            raise checkpoint.refuse([f"it trained {min(lacking)}, which this model lacks"])
        checkpoint.read_tensors({f"weight.{name}": self._weights[name].detach() for name in sorted(names)})
        self._trained = names
        if checkpoint.state.stored_version < 3 and (start := checkpoint.read(LORA_START)):
            self._subtract_start(load(start), names)

    def _subtract_start(self, start: dict[str, Tensor], loaded_names: set[str]) -> None:
        """Before version 3, a checkpoint holds OLoRA's and PiSSA's whole factors, and not their change."""
        for key, factor in start.items():
            layer, _, letter = key.rpartition(".")
            if (name := f"{layer}.lora_{letter}.default.weight") in loaded_names:
                own = local_part(weight := self._weights[name].detach())
                own -= take_local_rows(factor, weight).to(own.device)

    def load(self, checkpoint: Checkpoint) -> None:
        """Restore the weights, the optimizers, the schedulers and the script's own state."""
        state, classes = checkpoint.state, [type(optimizer).__name__ for optimizer in self.optimizers]
        if (before := [saved["class"] for saved in state.optimizers]) != classes:
            raise checkpoint.refuse([f"the optimizer was {' and '.join(before)} and is now {' and '.join(classes)}"])
        for scheduler, saved in itertools.zip_longest(self.schedulers, state.schedulers[: len(self.schedulers)]):
            if not follows_metric(scheduler):  # replaying it, unlike its state dict, also serves a run that is extended
                for _ in range(state.step):
                    scheduler.step()
            elif saved:
                scheduler.load_state_dict(saved)
        for number, saved in enumerate(state.optimizers):
            self._load_optimizer(number, saved, checkpoint)
        self.load_weights(checkpoint)
        if differing := list_differences(state.own_tensors, self._first_layouts):
            saved_layout = state.own_tensors.get(name := differing[0], "missing")
            raise checkpoint.refuse([f"its own_state and the script's differ in {name}, which was {saved_layout}"])
        if own := self._list_own_tensors():
            checkpoint.read_tensors(own)
        for name, value in state.own_state.items():
            held = self._own_state.get(name)  # a list or a dictionary is filled in place, as the script may hold it too
            if isinstance(held, list):
                held[:] = value
            elif isinstance(held, dict):
                held.clear()
                held.update(value)
            else:
                self._own_state[name] = value

    def _load_optimizer(self, number: int, saved: dict[str, Any], checkpoint: Checkpoint) -> None:
        optimizer, num_shards = self.optimizers[number], checkpoint.state.choices["memory"]["shard_size"]
        places = {self._names[weight]: place for place, weight in enumerate(_list_weights(optimizer))}
        if lacking := saved["state"].keys() - places.keys():
            raise checkpoint.refuse([f"{saved['class']} trained {min(lacking)}, and now does not"])
        states, tensors = {}, dict[str, Tensor]()
        for name, entries in saved["state"].items():
            if not entries:
                continue
            weight = self._weights[name]
            if isinstance(optimizer, AdamW8bit):
                states[name] = optimizer.expect_state(weight, entries["step"]["value"], num_shards)
            else:
                states[name] = {key: _allocate(entry, weight) for key, entry in entries.items()}
            stored = (key for key in states[name] if "value" not in entries.get(key, ()))
            tensors |= {_name_tensor(number, key, name): states[name][key] for key in stored}
        checkpoint.read_tensors(tensors)
        for group, changes in zip(optimizer.param_groups, saved["groups"], strict=False):
            group.update(changes)
        if isinstance(optimizer, AdamW8bit):
            for name, state in states.items():
                optimizer.import_state(self._weights[name], state, num_shards)
            return
        for name, state in states.items():
            for key, entry in saved["state"][name].items():
                if entry.get("on_mesh") and isinstance(self._weights[name], DTensor):
                    mesh = self._weights[name].device_mesh  # type: ignore[attr-defined]
                    state[key] = DTensor.from_local(state[key], mesh, [Replicate()] * mesh.ndim)
        # This puts each tensor on the device where this kind of optimizer keeps it.
        optimizer.load_state_dict(optimizer.state_dict() | {"state": {places[name]: states[name] for name in states}})


def refuse_late_update(schedulers: Sequence[Any], state: RunState, optimizer: Any, *_: Any) -> None:
    if state.is_reporting:
        raise UserError("The step's evaluation would miss this update. Call optimizer.step() before should_evaluate.")
    for scheduler in schedulers:
        if scheduler.optimizer is optimizer and scheduler.last_epoch == state.step and not follows_metric(scheduler):
            raise UserError("This update would take the next one's learning rate. Call scheduler.step() after it.")


def _list_weights(optimizer: Optimizer) -> list[Any]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _name_tensor(optimizer_number: int, key: str, weight_name: str) -> str:
    return f"{optimizer_number or ''}{key}.{weight_name}"


def _describe(key: str, value: Any, weight: Tensor) -> tuple[dict[str, Any], Tensor | None]:
    """Return an entry of the state's description, and the tensor to store with it, if there is one."""
    if isinstance(value, _PLAIN):
        return {"value": value}, None
    if not torch.is_tensor(value):
        raise UserError(f"The optimizer's {key} is a {type(value).__name__}. Checkpoints hold tensors and numbers.")
    entry: dict[str, Any] = {"dtype": str(value.dtype).removeprefix("torch.")}
    if value.shape == weight.shape and isinstance(value, DTensor) == isinstance(weight, DTensor) and key != "step":
        is_moved = isinstance(weight, DTensor) and value.placements != weight.placements  # type: ignore[attr-defined]
        return entry, value.redistribute(placements=weight.placements) if is_moved else value  # type: ignore[attr-defined]
    if isinstance(value, DTensor):
        return entry | {"shape": list(value.shape), "on_mesh": True}, value.full_tensor()
    return (entry | {"shape": list(value.shape)}, value) if value.ndim else (entry | {"value": value.item()}, None)


def _allocate(entry: dict[str, Any], weight: Tensor) -> Any:
    if "dtype" not in entry:
        return entry["value"]
    dtype = getattr(torch, entry["dtype"])
    if "value" in entry:
        return torch.tensor(entry["value"], dtype=dtype)
    return torch.zeros(entry["shape"], dtype=dtype) if "shape" in entry else torch.zeros_like(weight, dtype=dtype)
