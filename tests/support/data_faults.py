"""What happens to a run's data, and who works on it. Like faults, each is a context manager of (world, run, ...)."""

import collections
import contextlib
import os
from pathlib import Path
from unittest import mock

from shardtune.data.encode import Encoder
from shardtune.data.load import load_datasets
from shardtune.data.store import Address
from shardtune.data.tokenizer import load_chat_format
from shardtune.files import age, encryption
from shardtune.files.password import obtain_password
from shardtune.files.sources import find_sources
from shardtune.options.data import DatasetOptions
from support.faults import before, before_each_step


def overwrite(world, run, path, step, rank=0):
    def write(now):
        if now.number == step and world.rank == rank:
            with open(path, "r+b") as file:
                file.write(b"\1" * 64)

    return before_each_step(write)


def load_protected(world, can_attach=True, **settings):
    """Return the rows, the file that this rank maps them from, and a count of its work."""
    options, counts = DatasetOptions(num_proc=1, **settings), collections.Counter()
    options.check()
    age.known_keys.clear()
    with (
        before(age, "_unwrap_key", lambda *_: counts.update(["scrypt"])),
        before(encryption, "open_age", lambda *_: counts.update(["opened"])),
        before(Encoder, "encode_row", lambda *_: counts.update(["tokenised"])),
        contextlib.nullcontext() if can_attach else mock.patch.object(Address, "attach", lambda _: None),
    ):
        password = obtain_password(options, find_sources(options.train_dataset[0]), world)
        rows, _ = load_datasets(options, load_chat_format(options.tokenizer_path, options), password, world)
    link = Path(rows._stores[0].content.locate().link)
    return [rows.locate(row)[0].tolist() for row in range(len(rows))], (os.readlink(link), link.stat().st_ino), counts
