"""The commands for decision rows: score them, look at them, and freeze them."""

import collections
import json
from collections.abc import Iterator, Sequence

import numpy as np

from shardtune.cli import parse_command
from shardtune.data import commands
from shardtune.data.dataset import SupervisedDataset
from shardtune.data.entries import find_entry
from shardtune.data.frozen import check_destination
from shardtune.data.load import list_sources
from shardtune.decisions.encode import DecisionFormat, load_decision_format
from shardtune.decisions.groups import Group
from shardtune.decisions.metrics import Answers, list_groups, pad_scores
from shardtune.decisions.options import FreezeDecisionsOptions, InspectDecisionsOptions, ScoreOptions
from shardtune.decisions.scorer import Scorer
from shardtune.errors import UserError
from shardtune.files.password import obtain_password
from shardtune.files.rows import read_rows
from shardtune.terminal import say
from shardtune.world import World


def run_score(argv: Sequence[str]) -> None:
    options = parse_command(ScoreOptions, argv)
    entries = [find_entry(item) for item in options.dataset]
    if not entries or any(entry.split for entry in entries):
        raise UserError("--dataset needs files of decision rows. A frozen folder serves only for training.")
    password = obtain_password(options, [source for entry in entries for source in entry.sources], World())
    scorer, labelled = Scorer(options), []
    if not scorer.labels:
        scorer.row_format.find_labels(entries, [], password)

    def describe_rows() -> Iterator[str]:
        for entry in entries:
            labels = scorer.table or scorer.row_format.make_encoder(options, entry.sources).labels
            rows = (row for source in entry.sources for row in read_rows(source, options, password))
            for group, scores in scorer.score(rows, labels, entry.protected):
                choice = scorer.choose(scores)
                labelled.extend([(group, scores)] if group.answer is not None else [])
                tokens = [] if entry.protected else group.options[choice.selected].tolist()
                text = commands.show_tokens(tokens, scorer.row_format.tokenizer).replace("\n", " ")
                plain = f"{choice.selected}\t{max(choice.probabilities):.3f}\t{text}".rstrip()
                yield json.dumps(choice._asdict()) if options.json else plain

    commands.print_lines(describe_rows())
    if labelled:
        groups, scores = zip(*labelled, strict=True)
        answers = Answers.of(groups, collections.Counter(), any(entry.protected for entry in entries))
        say(f"Over {len(groups):,} rows with labels:")
        for name, value in answers.measure(pad_scores(scores), scorer.temperature).items():
            say(f"  {name:<28}{value:.4f}")


def run_inspect(argv: Sequence[str]) -> None:
    options = parse_command(InspectDecisionsOptions, argv)
    path = commands.require_tokenizer(options.find_tokenizer())
    password = obtain_password(options, list_sources(options), World())
    row_format = load_decision_format(path, options, password, revision=options.find_revision())
    rows = commands.load_training_rows(options, row_format, password)
    commands.print_lines(_dump(rows, row_format) if options.json else _summarise(rows, row_format, options.num_shown))


def run_freeze(argv: Sequence[str]) -> None:
    options = parse_command(FreezeDecisionsOptions, argv)
    check_destination(options.folder)
    path = commands.require_tokenizer(options.tokenizer_path)
    password = obtain_password(options, list_sources(options), World())
    commands.freeze(options, load_decision_format(path, options, password), password)


def _dump(rows: SupervisedDataset, row_format: DecisionFormat) -> Iterator[str]:
    for row, group in enumerate(list_groups(rows)):
        branches = [branch.tolist() for branch in row_format.branching.build_branches(group)]
        yield json.dumps({"row": rows.locate(row)[1], "branches": branches, "label": group.answer} | group.tags)


def _summarise(rows: SupervisedDataset, row_format: DecisionFormat, num_shown: int) -> Iterator[str]:
    branching = row_format.branching
    sizes = np.array([(len(group.options), branching.measure_longest(group)) for group in list_groups(rows)])
    yield f"rows       {len(rows):,}"
    for title, values in zip(("options", "length"), sizes.T, strict=True):
        yield f"{title:<11}least {values.min():,}, median {np.median(values):,.0f}, most {values.max():,}"
    for row in range(min(num_shown, len(rows))):
        group = Group.from_parts(rows.samples(row))
        yield f"\nrow {rows.locate(row)[1]}, with * before the answer's branch:"
        yield commands.show_tokens(branching.build_trunk(group).tolist(), row_format.tokenizer)
        for number, tail in enumerate(branching.build_tails(group)):
            yield f"  {' *'[number == group.answer]} {commands.show_tokens(tail.tolist(), row_format.tokenizer)}"
