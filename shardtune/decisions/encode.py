"""Turn decision rows into groups of tokens that fit `--max_length`, and those into the branches that are scored."""

import dataclasses
import functools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from shardtune.data.encoder import Encoder, is_unwanted
from shardtune.data.entries import Entry, find_entry, find_eval_entries
from shardtune.data.load import reads_protected
from shardtune.data.sample import LABEL, START, TOKEN, Sample
from shardtune.data.tally import Counts
from shardtune.data.text import TextEncoder, compile_tokens, quote
from shardtune.data.tokenizer import RowFormat, add_markers, hash_json, load_tokenizer
from shardtune.decisions.options import DecisionOptions
from shardtune.decisions.rows import (
    Labels,
    adopt_labels,
    check_options,
    collect_labels,
    mention_unused,
    read_labels_file,
    to_decision,
)
from shardtune.errors import UserError
from shardtune.files.faults import BadRow, notify
from shardtune.files.rows import Row
from shardtune.files.sources import Source
from shardtune.files.values import find_columns
from shardtune.options.data import DataOptions

MARKERS = (
    "<|desc_begin|>", "<|desc_end|>", "<|enum_begin|>", "<|enum_end|>", "<|current_begin|>", "<|current_end|>",
)  # fmt: skip
Tokens = npt.NDArray[np.int32]


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """One decision, tokenised: a description and the options to choose among.

    `to_tokens` stores each part as a sequence. An option begins with an extra token, whose LABEL flag marks the answer.
    The tags come last, as the bytes of their JSON after the largest token id.
    """

    description: Tokens  # from the tokenizer's BOS through <|desc_end|>
    options: list[Tokens]
    answer: int | None
    tags: dict[str, str]

    def to_tokens(self) -> list[int]:
        first, *rest = self.description.tolist()
        tokens = [first | START, *rest]
        for number, option in enumerate(self.options):
            tokens += [START | LABEL if number == self.answer else START, *option.tolist()]
        if self.tags:
            tokens += [START | TOKEN, *json.dumps(self.tags, separators=(",", ":")).encode()]
        return tokens

    @classmethod
    def from_parts(cls, parts: Sequence[Sample]) -> "Group":
        description, *options = parts
        has_tags = options[-1].input_ids[0] == TOKEN
        tags = json.loads(bytes(options.pop().input_ids[1:].tolist())) if has_tags else {}
        answer = next((number for number, option in enumerate(options) if option.trained[0]), None)
        return cls(description.input_ids, [option.input_ids[1:] for option in options], answer, tags)

    def shuffle(self, random: np.random.RandomState) -> "Group":
        order = random.permutation(len(self.options)).tolist()
        return dataclasses.replace(self, options=[self.options[old] for old in order], answer=order.index(self.answer))


@dataclasses.dataclass(frozen=True)
class Branching:
    """Builds the model's input for each option (a branch): the description, a list of all options, then that option."""

    marker_ids: Sequence[int]  # in the order of MARKERS
    separator_ids: Sequence[int]
    has_list: bool

    def build_trunk(self, group: Group) -> Tokens:
        """Return what all the branches begin with."""
        _, _, enum_begin, enum_end, current_begin, _ = self.marker_ids
        lines = [part for option in group.options for part in (self.separator_ids, option)][1:]
        listed = [[enum_begin], *lines, [enum_end]] if self.has_list else []
        return np.concatenate([group.description, *listed, [current_begin]]).astype(np.int32)

    def build_tails(self, group: Group) -> list[Tokens]:
        return [np.append(option, np.int32(self.marker_ids[-1])) for option in group.options]

    def build_branches(self, group: Group) -> list[Tokens]:
        trunk = self.build_trunk(group)
        return [np.concatenate([trunk, tail]) for tail in self.build_tails(group)]

    def measure_longest(self, group: Group) -> int:
        return len(self.build_trunk(group)) + max(map(len, group.options)) + 1


@dataclasses.dataclass(frozen=True)
class DecisionFormat(RowFormat):
    options: DecisionOptions  # their --max_length may not be settled yet, so an encoder takes its caller's
    branching: Branching
    given_labels: Labels  # from --labels_file
    labels: dict[tuple[str, ...], Labels]  # of each entry that is a table, by its files
    training_labels: list[Labels]

    @property
    def template_token_ids(self) -> list[int]:
        return list(self.branching.marker_ids)

    @functools.cached_property
    def fingerprint(self) -> dict[str, str]:
        options = self.options
        described = {"rows": "decisions", "tokenizer": self.hash_tokenizer()}
        described["--no_option_list"] = str(options.no_option_list).lower()
        if options.num_options:
            described |= {"--num_options": options.num_options, "--seed": str(options.seed)}
        if self.given_labels:
            described["list of labels"] = hash_json(self.given_labels.names)
        return described

    @property
    def extras(self) -> dict[str, Any]:
        """The options of a row that brings none: the training table's labels, if there is just one set."""
        tables = {self.given_labels} if self.given_labels else set(self.training_labels)
        return {"labels": list(tables.pop().names)} if len(tables) == 1 else {}

    def make_encoder(self, options: DataOptions, sources: Sequence[Source]) -> "GroupEncoder":
        labels = self.given_labels or self.labels.get(tuple(source.path for source in sources), Labels())
        return GroupEncoder(self, options, labels, labels.protected or any(source.protected for source in sources))

    def find_labels(self, training: list[Entry], evaluation: list[Entry], password: str | None) -> None:
        if self.given_labels:
            return
        for number, entry in enumerate(training + evaluation):
            if not (labels := collect_labels(entry, self.options, password)):
                continue
            if number < len(training):
                self.training_labels.append(labels)
                notify(f"{entry.name} is a text/label table. Its {len(labels.names)} labels are the options.")
            else:
                labels = adopt_labels(labels, self.training_labels, entry.name)
            self.labels[tuple(source.path for source in entry.sources)] = labels
        if self.options.num_options and not self.labels and not any(entry.split for entry in training):
            raise UserError("--num_options samples from a text/label table, and these rows bring their own. Drop it.")


def make_decision_format(tokenizer: Any, options: DecisionOptions) -> DecisionFormat:
    added_token_ids = add_markers(tokenizer, MARKERS)
    text = TextEncoder(tokenizer)
    branching = Branching(tokenizer.convert_tokens_to_ids(MARKERS), text.encode_apart("\n"), not options.no_option_list)
    given = read_labels_file(options.labels_file, options.encoding) if options.labels_file else Labels()
    return DecisionFormat(tokenizer, text, added_token_ids, options, branching, given, {}, [])


def load_decision_format(
    path: str, options: Any, password: str | None, local_rank: int = 0, revision: str | None = None
) -> DecisionFormat:
    """Load the tokenizer, and the labels of a run's tables. `options` are both DecisionOptions and DatasetOptions."""
    row_format = make_decision_format(load_tokenizer(path, options.trust_remote_code, revision), options)
    if local_rank > 0 and reads_protected(options):  # such labels serve only to tokenise, which the first rank does
        return row_format
    row_format.find_labels([find_entry(item) for item in options.train_dataset], find_eval_entries(options), password)
    return row_format


class GroupEncoder(Encoder):
    options: DecisionOptions

    def __init__(self, row_format: DecisionFormat, options: DataOptions, labels: Labels, protected: bool) -> None:
        super().__init__(options, protected)
        self.text, self.branching, self.labels = row_format.text, row_format.branching, labels
        self.key, self._places = hash_json(labels.names), {name: place for place, name in enumerate(labels.names)}
        self._special = compile_tokens(self.text.special)
        self._encode_option = functools.lru_cache(maxsize=4096)(self._encode_text)

    def encode(self, row: Row, counts: Counts) -> list[list[int]]:
        if is_unwanted(row.fields, find_columns(row.fields, self.options.columns)[1].values(), counts):
            return []
        group = self.to_group(row, counts)
        mention_unused(row.fields, self.options.columns, self.protected)
        if group and group.answer is None:
            raise BadRow("the row has no label. Add one, or name its column with --columns label=COLUMN.")
        return [group.to_tokens()] if group else []

    def to_group(self, row: Row, counts: Counts) -> Group | None:
        """Return None for a row that is dropped. Raises BadRow."""
        decision = to_decision(row.fields, self.options.columns, self.protected)
        texts, answer = decision.options, decision.label
        if texts is None:
            texts, answer = self._sample_options(decision.label, row.index)
        assert not isinstance(answer, str)
        options = [self._encode_option(text) for text in texts]
        check_options([option.tobytes() for option in options])  # the tokenizer may erase a difference
        begin, end = self.branching.marker_ids[:2]
        text_ids = self._encode_text(decision.description).tolist()

        def build(kept_ids: list[int]) -> Group:
            return Group(
                np.array([*self.text.prefix_ids, begin, *kept_ids, end], np.int32), options, answer, decision.tags
            )

        length = self.branching.measure_longest(group := build(text_ids))
        if (excess := length - self.options.max_length) <= 0:
            return group
        if self.options.overlong == "drop":
            counts["overlong"] += 1
            return None
        if excess >= len(text_ids):
            fix = "Raise --max_length, or use fewer options"
            if self.branching.has_list:
                fix += " or --no_option_list"
            raise BadRow(f"the options need {length - len(text_ids)} tokens, and leave the description no room. {fix}.")
        if self.options.overlong == "refuse":
            raise BadRow(f"a branch has {length} tokens. Raise --max_length, or use --overlong truncate.")
        counts["truncated"] += 1
        return build(text_ids[:-excess])

    def _encode_text(self, text: str) -> Tokens:
        return np.array(self.text.encode(quote(text, self._special)), dtype=np.int32)

    def _sample_options(self, label: Any, row_index: int) -> tuple[list[str], int | None]:
        """The options keep the labels' order, so the answer's place gives nothing away."""
        labels, answer, wanted = self.labels.names, self._places.get(label), self.options.option_range
        if len(labels) < 2:
            raise BadRow(
                "the row has no options, and there are not two distinct labels to take them from. "
                "Add options, or list them in --labels_file."
            )
        if answer is None and label is not None:
            if not (self.labels.are_numbered and label.isdecimal() and int(label) < len(labels)):
                raise BadRow(f"the label matches none of the {len(labels)} labels. Correct it, or see --labels_file.")
            answer = int(label)
        if wanted is None or answer is None:
            return list(labels), answer
        if wanted[1] > len(labels):
            raise UserError(
                f"--num_options {self.options.num_options} is more than the {len(labels)} labels. Lower it."
            )
        random = np.random.RandomState([self.options.seed % 2**32, row_index])
        others = random.permutation(len(labels) - 1)[: random.randint(wanted[0], wanted[1] + 1) - 1]
        places = sorted([answer, *(others + (others >= answer)).tolist()])
        return [labels[place] for place in places], places.index(answer)
