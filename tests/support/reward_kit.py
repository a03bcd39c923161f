"""Rewards that tests name in --reward. One writes down what it is given, which is how a test learns the replies."""

import json
import os
from pathlib import Path

PATH = Path(__file__)


def name(*functions):
    return ",".join(f"{PATH}:{function}" for function in functions)


def mixed(completion_ids, tag, **_):
    """It varies within a group, except where the row's tag is `flat`."""
    return [0.1 if own == "flat" else sum(ids) % 7 / 3 for ids, own in zip(completion_ids, tag, strict=True)]


def length(completion_ids, tag, **_):
    """It does not apply to some replies."""
    return [
        None if own == "flat" or ids[0] % 4 == 0 else len(ids) for ids, own in zip(completion_ids, tag, strict=True)
    ]


def constant(completions, **_):
    return [0.1] * len(completions)


def note(notes, trainer_state, log_metric, log_extra, **columns):
    with Path(notes[0], f"{os.getpid()}.jsonl").open("a") as file:
        for values in zip(*columns.values(), strict=True):
            file.write(json.dumps(dict(zip(columns, values, strict=True), step=trainer_state.global_step)) + "\n")
    return [None] * len(notes)


def read_notes(folder):
    """Return what `note` has written so far, and remove it."""
    paths = sorted(folder.glob("*.jsonl"))
    found = [json.loads(line) for path in paths for line in path.read_text().splitlines()]
    for path in paths:
        path.unlink()
    return found
