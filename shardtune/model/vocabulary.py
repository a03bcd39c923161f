"""Embedding and head rows for chat tokens that the model has never learnt."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardtune.data.tokenizer import RowFormat
from shardtune.errors import UserError
from shardtune.model.parts import count_vocabulary, is_tied
from shardtune.world import announce

_SAMPLED_ROWS = 4096  # stand in for the whole table, which may not fit in fp32 on every rank at once
# The cosine between two rows that were never trained. All unused head rows get the same pushes, and end up alike.
# Unused input rows get none, so they are alike only as copies, from which a little training has moved any other.
_ALIKE_IN_HEAD, _ALIKE_IN_EMBEDDING = 0.999, 0.99999


def add_token_rows(model: Any, row_format: RowFormat) -> list[int]:
    """Give each new token a row. Return the tokens whose rows must train even when the tables are frozen."""
    tokenizer, num_rows = row_format.tokenizer, len(model.get_input_embeddings().weight)
    new_ids = sorted({*row_format.added_token_ids, *range(num_rows, len(tokenizer))})
    untrained_ids = _find_untrained(model, tokenizer, row_format.template_token_ids, new_ids)
    token_ids = sorted({*new_ids, *untrained_ids, *row_format.named_token_ids})
    beyond_head = [token_id for token_id in token_ids if token_id >= _count_shared(model)]
    if beyond_head and len(tokenizer) <= num_rows:  # else both tables are about to grow
        raise UserError(
            f"The model's head has fewer rows than its embedding, and none for {name_tokens(tokenizer, beyond_head)}. "
            "Use a chat template and an --eos_token that need only the model's own tokens, and no --added_tokens."
        )
    if new_ids:
        start_token_rows(model, new_ids)
        announce(f"New tokens, whose rows will be trained: {name_tokens(tokenizer, new_ids)}")
    if untrained_ids:
        announce(f"Chat tokens that the model never learnt, and will now: {name_tokens(tokenizer, untrained_ids)}")
    return token_ids


def start_token_rows(model: Any, token_ids: list[int]) -> None:
    """Give new tokens, in rising order, the rows that every run starts them with. The tables grow if they must."""
    num_rows = len(model.get_input_embeddings().weight)
    if token_ids[-1] >= num_rows:
        resize_vocabulary(model, token_ids[-1] + 1)
    _initialise_rows(model, token_ids, min(num_rows, token_ids[0]))


@torch.no_grad()
def resize_vocabulary(model: Any, num_tokens: int) -> None:
    """Cut the embedding and the head to `num_tokens` rows, or add rows that start near the mean."""
    if num_tokens == (num_old := count_vocabulary(model)):
        return
    own_head = None if is_tied(model) else model.get_output_embeddings().weight.detach()
    model.resize_token_embeddings(num_tokens, mean_resizing=False)
    head = model.get_output_embeddings()
    if own_head is not None and is_tied(model):  # transformers has gone by the config, and dropped the head
        head.weight = nn.Parameter(F.pad(own_head, (0, 0, 0, num_tokens - num_old)))
    if num_tokens > num_old:
        _initialise_rows(model, list(range(num_old, num_tokens)), num_old)
        if (bias := getattr(head, "bias", None)) is not None:
            # An adapter may store no bias, so this must be what resize_token_embeddings gives whoever loads one.
            bias[num_old:] = bias[:num_old].float().mean().to(bias.dtype)


def name_tokens(tokenizer: Any, token_ids: Sequence[int]) -> str:
    more = f" and {len(token_ids) - 8} more" if len(token_ids) > 8 else ""
    return " ".join(tokenizer.convert_ids_to_tokens(list(token_ids[:8]))) + more


def _list_tables(model: Any) -> list[Tensor]:
    return list(dict.fromkeys([model.get_input_embeddings().weight, model.get_output_embeddings().weight]))


def _sample_rows(table: Tensor, num_rows: int) -> Tensor:
    return table[: num_rows : max(1, num_rows // _SAMPLED_ROWS)].float()


def _count_shared(model: Any) -> int:
    """An embedding may have rows that the head lacks, for tokens that the model only reads."""
    return min(map(len, _list_tables(model)))


def _find_untrained(model: Any, tokenizer: Any, token_ids: Sequence[int], new_ids: list[int]) -> list[int]:
    """Return those of `token_ids` that have rows in both tables, and whose rows look like unused tokens'."""
    num_rows = _count_shared(model)
    spare_ids = {*tokenizer.added_tokens_decoder, *range(len(tokenizer), num_rows)} - set(new_ids)
    spare_ids = {token_id for token_id in spare_ids if token_id < num_rows}
    return [
        token_id
        for token_id in token_ids
        if token_id < num_rows and token_id not in new_ids
        if _looks_untrained(model, token_id, sorted(spare_ids - {token_id}))
    ]


@torch.no_grad()
def _looks_untrained(model: Any, token_id: int, spare_ids: list[int]) -> bool:
    """Return whether a row of the token has decayed towards zero, or is like that of a spare token."""
    for table in _list_tables(model):
        row = table[token_id].float()
        if row.norm() < 0.02 * _sample_rows(table, len(table)).norm(dim=1).median():
            return True
        alike = _ALIKE_IN_HEAD if table is model.get_output_embeddings().weight else _ALIKE_IN_EMBEDDING
        if spare_ids and F.cosine_similarity(table[spare_ids].float(), row[None]).max() > alike:
            return True
    return False


@torch.no_grad()
def _initialise_rows(model: Any, token_ids: list[int], num_old_rows: int) -> None:
    """Start near the mean row, which leaves the old tokens' probabilities almost as they were."""
    generator = torch.Generator().manual_seed(0)
    for table in _list_tables(model):
        old = _sample_rows(table, num_old_rows)
        noise = torch.randn(len(token_ids), table.size(1), generator=generator).to(table.device)
        table[token_ids] = (old.mean(0) + 0.1 * old.std(0) * noise).to(table.dtype)


class TokenRows(nn.Module):
    """A few trainable rows that stand in for those of a frozen embedding and head.

    peft's trainable tokens, whose saved form this shares, copy the table and form its whole gradient on each pass.
    """

    token_ids: Tensor
    slots: Tensor
    input_rows: Any
    is_enabled = True

    def __init__(self, token_ids: list[int], embedding: Any, head: Any, is_shared: bool) -> None:
        """A table that is None gets no rows. If they are shared, the head gets the embedding's."""
        super().__init__()
        slots = torch.full((len((embedding or head).weight),), -1)
        slots[token_ids] = torch.arange(len(token_ids))
        self.register_buffer("token_ids", torch.tensor(token_ids), persistent=False)
        self.register_buffer("slots", slots, persistent=False)
        self.is_shared = is_shared
        self.input_rows = nn.Parameter(embedding.weight.detach()[token_ids].float()) if embedding else None
        self.output_rows = nn.Parameter(head.weight.detach()[token_ids].float()) if head and not is_shared else None
        for table, hook in ((embedding, self._replace_embeddings), (head, self._replace_logits)):
            if table:
                table.register_forward_hook(hook)

    @property
    def head_rows(self) -> Any:
        if not self.is_enabled:
            return None
        return self.input_rows if self.is_shared else self.output_rows

    def _replace_embeddings(self, embedding: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if not self.is_enabled:
            return output
        slots = self.slots[inputs[0]]
        rows = F.embedding(slots.clamp(min=0), self.input_rows) * getattr(embedding, "embed_scale", 1.0)
        return torch.where(slots[..., None] >= 0, rows.to(output.dtype), output)

    def _replace_logits(self, head: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if not self.is_enabled:
            return output
        bias = None if head.bias is None else head.bias[self.token_ids]
        return output.index_copy(-1, self.token_ids, F.linear(inputs[0], self.head_rows, bias))
