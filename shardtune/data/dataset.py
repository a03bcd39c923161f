"""Tokenised rows with random access."""

import bisect
import collections
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from shardtune.data.cleaning import clean_rows, number_rows
from shardtune.data.entries import Entry, describe_entries, find_entry, open_entries
from shardtune.data.length import settle_length
from shardtune.data.overlap import Overlaps
from shardtune.data.pictures import Picture
from shardtune.data.sample import LABEL, REPLY, FlaggedTokens, Sample, restore_pictures, unpack
from shardtune.data.store import Indices, Mapping, Store
from shardtune.data.tally import Counts
from shardtune.data.tokenizer import load_chat_format, make_chat_format
from shardtune.errors import UserError
from shardtune.files.in_memory import hold_rows
from shardtune.options.data import CleaningOptions, DataOptions, Length
from shardtune.options.parse import parse_options, spell_options
from shardtune.world import World

IGNORED = -100


def _find_entries(data: Any, ignored_columns: Sequence[str]) -> list[Entry]:
    items = data.split(",") if isinstance(data, str) else [data] if isinstance(data, os.PathLike) else data
    if isinstance(items, Iterator):  # a glob, say
        items = list(items)
    if isinstance(items, list | tuple) and items and all(isinstance(item, str | os.PathLike) for item in items):
        return [find_entry(os.fspath(item).strip()) for item in items]
    source = hold_rows(items, ignored_columns)
    return [Entry(source.name, [source])]


class SupervisedDataset(torch.utils.data.Dataset[dict[str, torch.Tensor]]):
    """Chats or plain text as `input_ids` and unshifted `labels`, for any training loop.

        dataset = SupervisedDataset("chats.jsonl", tokenizer)
        loader = DataLoader(dataset, batch_size=8, shuffle=True, collate_fn=dataset.collate)

    `path` is anything that `--train_dataset` takes, or a list of such, or the rows themselves: a `datasets.Dataset`
    or a list. `tokenizer` is a tokenizer or its path; it is given the template and markers of `sample_format`, so
    resize the model's embeddings if it grew. Other keywords are the data options. A conversation whose template
    rewrites history gives one item per sequence.

    Data with weights other than 0 and 1 needs `weights=True`. Items then have each token's, for the loss to apply.
    """

    _gives_weights = False
    # What a run's training set knows besides its rows. The last two are only on rank 0.
    source_names: Sequence[str] = ()
    num_copies = 0
    overlaps = Overlaps({})

    def __init__(
        self,
        path: Any,
        tokenizer: Any,
        max_length: Length = DataOptions.max_length,
        *,
        password: str | None = None,
        weights: bool = False,
        **options: Any,
    ) -> None:
        chosen = parse_options(CleaningOptions, spell_options(options | {"max_length": max_length}))
        if isinstance(tokenizer, str | os.PathLike):
            chat_format = load_chat_format(str(tokenizer), chosen, weights)
        else:
            chat_format = make_chat_format(tokenizer, chosen, weights)
        entries = _find_entries(path, chosen.ignore_columns)
        chosen = settle_length(chosen, entries, chat_format.tokenizer)
        opened = open_entries(entries, chosen, chat_format, password, World())
        if any(part.store.albums for part in opened):
            raise UserError("The rows have images, and SupervisedDataset gives only tokens. Train them with sft.py.")
        stores = [Store(part.store.content, by_sequence=True) for part in opened]
        rows = None
        if chosen.skip_rows or chosen.deduplicate:
            whole, names = [part.store for part in opened], [entry.name for entry in entries]
            is_kept = np.concatenate(clean_rows(whole, names, chosen.skip_rows, chosen.deduplicate).is_kept)
            rows = np.flatnonzero(
                np.isin(np.concatenate(number_rows(stores)), np.concatenate(number_rows(whole))[is_kept])
            )
        self._fill(stores, rows, bool(chosen.mask_mode), describe_entries(opened, "data"))
        self.tokenizer, self._gives_weights = chat_format.tokenizer, weights

    @classmethod
    def from_stores(
        cls, stores: list[Store], rows: Indices | None, thin: bool, fingerprint: dict[str, str]
    ) -> "SupervisedDataset":
        """Wrap the given rows of the stores, or all. Here a row keeps its sequences together: use `samples`."""
        dataset = cls.__new__(cls)
        dataset._fill(stores, rows, thin, fingerprint)
        return dataset

    def select_all(self) -> "SupervisedDataset":
        """Return each row of its files once, also those that were held out."""
        return self.from_stores(self._stores, None, self._thin, self.fingerprint)

    def select(self, places: Indices) -> "SupervisedDataset":
        rows = places if isinstance(self._rows, range) else self._rows[places]
        return self.from_stores(self._stores, rows, self._thin, self.fingerprint)

    def _fill(self, stores: list[Store], rows: Indices | None, thin: bool, fingerprint: dict[str, str]) -> None:
        self._stores, self._thin, self.fingerprint = stores, thin, fingerprint
        self._firsts = [0, *itertools.accumulate(len(store) for store in stores)]
        self._first_origins = [0, *itertools.accumulate(store.num_origins for store in stores)]
        self._rows: Indices | range = range(self._firsts[-1]) if rows is None else rows

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def may_change(self) -> bool:
        """Frozen splits are mapped from the user's own files."""
        return any(store.is_frozen for store in self._stores)

    @property
    def num_pictures(self) -> int:
        """How many distinct ones its files have."""
        return sum(len(album) for store in self._stores for album in store.albums)

    def list_pictures(self) -> Iterator[Picture]:
        """Yield the distinct ones of each of its files."""
        return (picture for store in self._stores for album in store.albums for picture in album)

    @property
    def has_pictures(self) -> bool:
        return any(store.albums for store in self._stores)

    def require_unchanged(self) -> None:
        for store in self._stores:
            if isinstance(store.content, Mapping):
                store.content.require_unchanged()

    def count(self) -> dict[str, int]:
        """Return its number of rows, and what its sources held before rows were held out or repeated."""
        kept = self.count_cuts()
        source = {"source_rows": self._firsts[-1], "source_tokens": kept["tokens"], "source_labels": kept["labels"]}
        return {"rows": len(self)} | source

    def measure_rows(self) -> Indices:
        """Return each row's number of tokens, without reading them."""
        lengths = np.concatenate([store.measure_rows() for store in self._stores])
        return lengths if isinstance(self._rows, range) else lengths[self._rows]

    def measure_sequences(self) -> Indices:
        """Return the length of each sequence in its files. This reads all their tokens."""
        return np.concatenate([Store(store.content, by_sequence=True).measure_rows() for store in self._stores])

    def measure_longest(self) -> int:
        """Return a length that no sequence exceeds."""
        lengths = self.measure_rows()
        is_one_sequence = len(self.samples(int(lengths.argmax()))) == 1
        return int(lengths.max() if is_one_sequence else min(lengths.max(), self.measure_sequences().max()))

    def count_cuts(self) -> Counts:
        """Return what --max_length did to its files, for `describe_losses`."""
        counts: Counts = collections.Counter()
        for store in self._stores:
            counts.update(store.count_cuts())
        return counts

    def locate(self, row: int) -> tuple[FlaggedTokens, int]:
        """Return a row's flagged tokens, and which row of the input it came from, counting through all files."""
        return self._find(row)[:2]

    def _find(self, row: int) -> tuple[FlaggedTokens, int, int]:
        number = int(self._rows[row])
        part = bisect.bisect_right(self._firsts, number) - 1
        store, index = self._stores[part], number - self._firsts[part]
        return store[index], self._first_origins[part] + int(store.origins[index]), part

    def samples(self, row: int, replies_only: bool = False) -> list[Sample]:
        """Return a row's sequences. Each has a label, and ends with one.

        With `replies_only`, the labels are the trained replies, whatever --no_mask and --mask_mode say.
        """
        tokens, origin, source = self._find(row)
        if replies_only:
            tokens = np.where(tokens & REPLY, tokens, tokens & ~np.uint32(LABEL))
        samples, store = unpack(tokens, self._thin and not replies_only, origin, source), self._stores[source]
        return [restore_pictures(sample, store.find_picture) for sample in samples] if store.albums else samples

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        sample, *others = self.samples(index)
        if others:
            raise ValueError(f"Row {index} is {1 + len(others)} sequences. Read it with samples().")
        input_ids = sample.input_ids.astype(np.int64)
        labels = np.where(sample.trained, input_ids, IGNORED)
        item = {"input_ids": torch.from_numpy(input_ids), "labels": torch.from_numpy(labels)}
        if self._gives_weights:
            item["weights"] = torch.from_numpy(sample.token_weights)
        return item

    @staticmethod
    def collate(items: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        """Pad items on the right into the keyword arguments of a transformers model."""
        input_ids = [item["input_ids"] for item in items]
        batch = {
            "input_ids": pad_sequence(input_ids, batch_first=True),
            "attention_mask": pad_sequence([torch.ones_like(ids) for ids in input_ids], batch_first=True),
            "labels": pad_sequence([item["labels"] for item in items], batch_first=True, padding_value=IGNORED),
        }
        if "weights" in items[0]:
            batch["weights"] = pad_sequence([item["weights"] for item in items], batch_first=True)
        return batch
