"""The embedding and the head under an adapter: which of their rows train, and the form in which peft loads them.

A table that peft adapts or saves whole trains every row already. Any other gets `TokenRows` for the tokens that must
train, saved as peft's trainable tokens. A frozen table is saved too, if the base would not give it back.
"""

from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora as peft_lora
from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper
from torch import Tensor, nn

from shardtune.errors import UserError
from shardtune.model.lora.load import PREFIX
from shardtune.model.parts import find_table, find_text_model, says_tied
from shardtune.model.vocabulary import TokenRows

_ROWS = "token_adapter.trainable_tokens_delta"
INSIDE_ROWS = "token_adapter.base_layer."  # where peft's trainable tokens keep their table


def unwrap_token_rows(model: nn.Module) -> list[Any]:
    """Take peft's trainable tokens out of the model, and return their layers."""
    wrappers = {name: module for name, module in model.named_modules() if isinstance(module, TrainableTokensWrapper)}
    for name, wrapper in wrappers.items():
        model.set_submodule(name, wrapper.token_adapter.base_layer)
    return [wrapper.token_adapter for wrapper in wrappers.values()]


class Tables:
    """Create it once peft has adapted the model and any saved weights are in place. It changes the model."""

    def __init__(
        self, model: Any, token_ids: Collection[int], changed_ids: Collection[int], is_resized: bool, has_head: bool
    ) -> None:
        """The rows of `token_ids` must train, and those of `changed_ids` are no longer the base's."""
        loaded = {layer.base_layer: layer for layer in unwrap_token_rows(model)}
        names = {module: name for name, module in model.named_modules()}
        outer = [model.get_input_embeddings()]
        if has_head:
            outer.append(model.get_output_embeddings())
        tables = [find_table(module) for module in outer]
        plain = [table for table in tables if table in outer]
        is_tied = has_head and tables[0].weight is tables[1].weight

        # peft gives the head the embedding's rows whenever the config says that they are tied.
        would_share = has_head and says_tied(model) and tables[0] in plain
        can_share = would_share and (outer[1] in plain or _is_plain_lora(outer[1]))
        is_shared = can_share and (any(layer.tied_adapter for layer in loaded.values()) if loaded else is_tied)
        with_rows = tables if is_shared else plain
        if misplaced := [names[module] for module in loaded if module not in with_rows]:
            raise UserError(
                f"trainable_token_indices reaches {misplaced[0]}, which is no plain embedding or head. "
                "Leave it out, or merge the adapter and start from the merged model."
            )
        loaded_ids = (token_id for layer in loaded.values() for token_id in layer.token_indices["default"])
        self.token_ids = sorted({*token_ids, *loaded_ids}) if with_rows else []
        self.names: dict[str, str] = {}  # the live name of each weight to export, by peft's
        self._row_keys: dict[str, str] = {}  # by a table's name, the key of the rows that stand in for its own
        if self.token_ids:
            self._add_rows(model, with_rows, loaded, is_shared)

        # Loading would tie tables that are apart here: peft by sharing rows, and transformers when it resizes them.
        would_tie = would_share and bool(self.token_ids) and not is_shared
        would_tie |= has_head and is_resized and says_tied(model) and not is_tied
        self._copies = [names[table] for table in plain] if would_tie else []  # so these go into modules_to_save
        self.loads_tied = would_tie and all(isinstance(module, peft_lora.LoraLayer) for module in outer)
        for module, table in zip(outer, tables, strict=True):
            has_rows = names[table] in self._row_keys
            is_needed = set(changed_ids).difference(self.token_ids if has_rows else ()) or (self._copies and has_rows)
            if is_needed and not isinstance(module, ModulesToSaveWrapper):
                self.names |= {PREFIX + name: name for name, _ in table.named_parameters(names[table])}
        self._mirrored = _tie_factors(model) if has_head else {}

    @torch.no_grad()
    def _add_rows(self, model: Any, tables: list[Any], loaded: dict[nn.Module, Any], is_shared: bool) -> None:
        """The rows start as those of peft's `loaded` layer for their table, or else as the table's own."""
        both = (find_table(model.get_input_embeddings()), find_table(model.get_output_embeddings()))
        embedding, head = (table if table in tables else None for table in both)
        find_text_model(model).token_rows = rows = TokenRows(self.token_ids, embedding, head, is_shared)
        names = {module: name for name, module in model.named_modules()}
        for table, (name, weight) in zip(tables, rows.named_parameters(names[rows]), strict=False):
            key = f"{PREFIX}{names[table]}.{_ROWS}"
            self.names[key], self._row_keys[names[table]] = name, key
            if layer := loaded.get(table):
                slots = [self.token_ids.index(token_id) for token_id in layer.token_indices["default"]]
                weight[slots] = layer.trainable_tokens_delta["default"].to(weight)
        if is_shared:
            self._row_keys[names[tables[1]]] = self._row_keys[names[tables[0]]]

    def export_config(self, config: Any) -> None:
        """Make a LoraConfig describe the weights that `export_weights` returns."""
        owners = [table for table, key in self._row_keys.items() if key.startswith(f"{PREFIX}{table}.")]
        config.trainable_token_indices = None if self._copies else dict.fromkeys(owners, self.token_ids) or None
        if self._copies:
            config.modules_to_save, config.ensure_weight_tying = [*(config.modules_to_save or ()), *self._copies], False

    def export_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return an adapter's whole `weights` as peft loads them."""
        saved = weights | {key: weights[source].T for key, source in self._mirrored.items()}
        for table, rows in self._row_keys.items():
            stem = f"{PREFIX}{table}."
            if self._copies:
                whole = weights[f"{stem}weight"].to(weights[rows].dtype)
                saved[f"{stem}weight"] = whole.index_copy(0, torch.tensor(self.token_ids), weights[rows])
                saved.pop(rows, None)
            else:
                for leaf in ("weight", "bias"):
                    if stem + leaf in saved:
                        saved[stem + INSIDE_ROWS + leaf] = saved.pop(stem + leaf)
        return saved


def _is_plain_lora(layer: nn.Module) -> bool:
    return isinstance(layer, peft_lora.Linear) and not layer.lora_variant


class _Transposed(nn.Module):
    """A head's LoRA factor that is one of the embedding's, transposed."""

    def __init__(self, factors: nn.ParameterDict) -> None:
        super().__init__()
        self._factors = (factors,)  # not a child, and not the weight itself, which FSDP replaces

    @property
    def weight(self) -> Tensor:
        return self._factors[0]["default"].T

    def forward(self, inputs: Tensor) -> Tensor:
        return F.linear(inputs, self.weight)


def _tie_factors(model: Any) -> dict[str, str]:
    """Keep the LoRA that `ensure_weight_tying` shares one. Return the saved key of each view, with that of its source.

    peft makes the head's factors views of the embedding's, and sharding would part them.
    """
    config, embedding, head = model.peft_config["default"], model.get_input_embeddings(), model.get_output_embeddings()
    if not getattr(config, "target_modules_to_tie", None):
        return {}
    names = {module: name for name, module in model.named_modules()}
    pairs = {"lora_A": "lora_embedding_B", "lora_B": "lora_embedding_A"}
    views = {own: _Transposed(getattr(embedding, source)) for own, source in pairs.items()}
    if all(torch.equal(getattr(head, own)["default"].weight, view.weight) for own, view in views.items()):
        for own, view in views.items():
            getattr(head, own)["default"] = view
        return {f"{PREFIX}{names[head]}.{own}.weight": f"{PREFIX}{names[embedding]}.{pairs[own]}" for own in pairs}
    # On a 16-bit base, peft parts them itself, and they have trained apart.
    for own in pairs:
        weight = getattr(head, own)["default"].weight
        weight.data = weight.data.contiguous()
    targets, config.ensure_weight_tying = config.target_modules, False
    config.target_modules = f"{targets}|{names[head]}" if isinstance(targets, str) else {*targets, names[head]}
    return {}
