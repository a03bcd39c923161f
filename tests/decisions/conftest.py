import functools

import pytest
from support import groups, tiny


@pytest.fixture(scope="session")
def decisions(tmp_path_factory):
    """A folder with train.jsonl (7 groups) and val.jsonl (9 groups)."""
    folder = tmp_path_factory.mktemp("decisions")
    tiny.write_rows(folder / "train.jsonl", groups.make_rows([2, 8, 3, 5, 2, 4, 3]))
    tiny.write_rows(folder / "val.jsonl", groups.make_rows([2, 3, 4] * 3, seed=1))
    return folder


@pytest.fixture(scope="session")
def decide(train, decisions):
    return functools.partial(train, script="decide", train_dataset=decisions / "train.jsonl")
