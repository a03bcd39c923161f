"""The rows that `infer.py evaluate` takes: those of files or of a run, and where each one stands."""

import dataclasses
import itertools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from shardtune.data import pairs
from shardtune.data.cleaning import clean_rows, number_rows
from shardtune.data.dataset import SupervisedDataset
from shardtune.data.entries import Entry, find_entry, find_eval_entries, open_entries
from shardtune.data.mixing import hold_out, select_rows
from shardtune.data.store import Indices, store_rows
from shardtune.data.tokenizer import ChatFormat
from shardtune.errors import BAD_JSON, UserError, explain_errors, suggest
from shardtune.files.faults import collect_notes
from shardtune.files.rows import read_every_row, read_rows
from shardtune.files.spellings import PREFERENCE_COLUMNS, spell_key
from shardtune.inference.options import EvaluateOptions
from shardtune.options.config_file import name_program
from shardtune.options.data import CleaningOptions, DatasetOptions
from shardtune.options.parse import declared_fields
from shardtune.world import World


@dataclasses.dataclass(kw_only=True)
class _PairRunOptions(DatasetOptions):
    more_columns: ClassVar = EvaluateOptions.more_columns  # so that a table's header is found as the run found it


@dataclasses.dataclass
class Selection:
    """Files, how to read them, and which of their rows count."""

    entries: list[Entry]
    options: CleaningOptions
    run: dict[str, Any] | None = None  # the run_config.json that the files must match
    side: str | None = None  # train or validation, if the files are the run's --train_dataset

    @classmethod
    def from_files(cls, items: tuple[str, ...], options: CleaningOptions) -> "Selection":
        return cls(find_eval_entries(DatasetOptions(train_dataset=(), eval_dataset=items)), options)

    @classmethod
    def from_run(cls, folder: Path, name: str | None, moved: tuple[str, ...], local: dict[str, Any]) -> "Selection":
        """Return a set of a run's. `moved` takes the place of its files' paths, and `local` of those options."""
        problem, fix = f"{folder} is not a run's folder", "Give --held_out the --output_dir of the run."
        with explain_errors(problem, fix, (*BAD_JSON, AttributeError)):
            run = json.loads((folder / "run_config.json").read_bytes())
            saved: dict[str, Any] = run["options"] | local
            saved |= {key: tuple(value) for key, value in saved.items() if isinstance(value, list)}
            saved["max_length"] = int(run["fingerprint"]["--max_length"])
            saved["eval_split"] = run["fingerprint"].get("--eval_split", "rows")
            reading = _PairRunOptions if run["fingerprint"].get("rows") == pairs.KIND else DatasetOptions
            options = reading(**{key: saved[key] for key in declared_fields(DatasetOptions) if key in saved})
        kind = run["fingerprint"].get("rows", pairs.KIND)
        if kind == "prompts":
            raise UserError(
                f"The run in {folder} is one of {name_program('grpo')}, and evaluate runs no rewards. Those of its "
                f"held-out prompts are in {folder / 'metrics.jsonl'}. For the base's, repeat its command with a new "
                "--output_dir, --dry_run and --eval_on_start. To compare the two by exact match, give prompts with "
                "their answers as --dataset in place of --held_out, and add --max_new_tokens."
            )
        if kind != pairs.KIND:
            raise UserError(
                f"The run in {folder} trained on {kind}, and evaluate reads chats, text and pairs. Its evaluations "
                f"are in {folder / 'metrics.jsonl'}. To evaluate on chats, give --dataset in place of --held_out."
            )
        if options.sample_format not in ("chatml", "fourfourml") and not Path(options.sample_format).is_file():
            options = options.replace(sample_format="auto")  # an export holds the template that a file gave
        is_training_set = name == "train" and name not in run.get("data", {}).get("sets", {}).get("eval", ())
        if is_training_set and options.streaming:
            raise UserError(f"The run in {folder} streamed its rows. Name them as --dataset, in place of --held_out.")
        try:
            if is_training_set or (options.eval_fraction and name in (None, "validation")):
                return cls(list(map(find_entry, moved or options.train_dataset)), options, run, name or "validation")
            entries = cls.from_files(moved, options).entries if moved else find_eval_entries(options)
        except UserError as error:
            raise UserError(
                f"{error} Work in the folder that the run began in, or name its data as --dataset."
            ) from None
        names = [entry.name for entry in entries]
        if options.eval_fraction:
            names.insert(0, "validation")
        if not names:
            raise UserError(f"The run in {folder} held no rows out. Give --eval_set train, or else --dataset.")
        if name not in (None, *names):
            raise UserError(f"--eval_set {name} is none of: {', '.join(names)}, train.{suggest(name or '', names)}")
        return cls([next(entry for entry in entries if name in (None, entry.name))], options, run)

    @property
    def trained(self) -> dict[str, Any]:
        """The run's options, or none."""
        return self.run["options"] if self.run else {}

    def choose_format(self, chats: ChatFormat, password: str | None) -> ChatFormat:
        if self.run:
            is_pairs = "rows" in self.run["fingerprint"]
        elif "loss_type" in self.options.given or self.options.columns.keys() & {"chosen", "label"}:
            is_pairs = True
        else:
            first = self.entries[0]
            is_pairs = pairs.holds_pairs(first, self.options, password) or _adds_rejected(first, self.options, password)
        takes_rated = self.trained.get("loss_type", "kto") == "kto"  # other runs have skipped such rows
        return pairs.PairFormat.extend(chats, takes_rated=takes_rated) if is_pairs else chats

    def describe(self) -> str:
        names = ", ".join(entry.name for entry in self.entries)
        if self.run and self.side == "validation":
            return f"what --eval_fraction {self.trained['eval_fraction']:g} held out of {names}"
        return f"the training rows of {names}" if self.side else names


def _adds_rejected(entry: Entry, options: CleaningOptions, password: str | None) -> bool:
    """Return whether the first row is a chat that is also a pair, as in UltraFeedback and ms-swift."""
    if entry.split or "completion" in options.columns:
        return False
    with collect_notes({}):
        rows = (row for source in entry.sources for row in read_rows(source, options, password))
        filled = {spell_key(key) for key, value in next((row.fields for row in rows), {}).items() if value}
    if "chosen" not in filled:
        filled.discard("rejected")  # on its own, it may be a flag
    return not filled.isdisjoint((*PREFERENCE_COLUMNS["rejected"], "rejected_images"))


class Rows:
    """A selection's files in one chat format. A row's number counts from 0 through all of them."""

    def __init__(self, selection: Selection, chat_format: ChatFormat, password: str | None) -> None:
        self.selection, self.chat_format, self._password = selection, chat_format, password
        self._opened = open_entries(selection.entries, selection.options, chat_format, password, World())
        self._stores = [part.store for part in self._opened]
        self._firsts = [0, *itertools.accumulate(store.num_origins for store in self._stores)]
        self.numbers: Indices = np.concatenate(number_rows(self._stores))

    def choose(self) -> Indices:
        """Return the selected rows' numbers. Other data or tokens than the run's could let trained rows in."""
        selection = self.selection
        if selection.run is not None:
            saved, data_hash = selection.run["fingerprint"], ",".join(part.data_hash for part in self._opened)
            keys = ["--train_dataset"] if selection.side else saved.keys() - {"--train_dataset"}
            if not any(saved[key].rpartition(":")[2] == data_hash for key in keys):
                raise UserError(
                    f"{', '.join(entry.name for entry in selection.entries)} is not the data that the run read, or has "
                    "changed since. Name the run's own as --dataset."
                )
            changed = [key for key, value in self._opened[0].encoding.items() if saved.get(key) != value]
            if selection.side and changed:
                raise UserError(
                    f"The run had another {changed[0]}, on which its choice of rows depends. "
                    "Give the run's export as --model_name_or_path, and other models as --against."
                )
        options, names = selection.options, [entry.name for entry in selection.entries]
        if selection.run and not selection.side:  # a run cleans only its training rows
            kept = [np.ones(len(store), np.bool_) for store in self._stores]
        else:
            kept = clean_rows(self._stores, names, options.skip_rows, options.deduplicate).is_kept
        rows = np.flatnonzero(np.concatenate(kept))
        if selection.side:
            assert isinstance(options, DatasetOptions)
            held = hold_out(self._stores, options.eval_fraction, options.seed, options.eval_split)
            rows = select_rows(held, options.weights, options.seed, kept)[selection.side == "validation"]
        return np.unique(self.numbers[rows])

    @property
    def are_preferences(self) -> bool:
        return isinstance(self.chat_format, pairs.PairFormat)

    def take(self, numbers: Indices) -> SupervisedDataset:
        """Return each of these rows once, though frozen data may repeat a row by its weight."""
        distinct, firsts = np.unique(self.numbers, return_index=True)
        rows = firsts[np.isin(distinct, numbers)]
        if not self.are_preferences:  # a long text is stored as several pieces
            stretches = np.cumsum(np.diff(self.numbers, prepend=-1) != 0)
            rows = np.flatnonzero(np.isin(stretches, stretches[rows]))
        return SupervisedDataset.from_stores(self._stores, rows, False, {})

    def take_chosen(self, numbers: Indices) -> SupervisedDataset:
        """Return these rows without their rejected replies."""
        dataset = self.take(numbers)
        if not self.are_preferences:
            return dataset
        chosen = {number: pairs.cut_chosen(tokens) for tokens, number in map(dataset.locate, range(len(dataset)))}
        kept = [number for number, tokens in chosen.items() if len(tokens)]
        store = store_rows([[chosen[number]] for number in kept], np.array(kept), self._stores)
        return SupervisedDataset.from_stores([store], None, False, {})

    def find_places(self, numbers: Iterable[int]) -> dict[int, str]:
        """Return where each row stands, such as "chats.jsonl, line 7". This reads the files again."""
        places, wanted, options = dict[int, str](), set(numbers), self.selection.options
        for entry, (first, end) in zip(self.selection.entries, itertools.pairwise(self._firsts), strict=True):
            own = {number for number in wanted if first <= number < end}
            if entry.split:
                places |= {number: f"{entry.split.path}, row {number - first} of its source" for number in own}
            elif own:
                rows = (row for source in entry.sources for row in read_every_row(source, options, self._password))
                numbered = zip(range(first, max(own) + 1), rows, strict=False)
                places |= {number: row.where for number, row in numbered if number in own}
        return places
