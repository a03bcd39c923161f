"""Where the password comes from, and how it reaches other ranks."""

import dataclasses
import os
import pickle
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest
from files.file_kit import FIXTURES, JSONL, PASSWORD, make_enc, type_into, write

from shardtune.errors import UserError
from shardtune.files import password as password_module
from shardtune.files.password import obtain_password, will_prompt
from shardtune.files.sources import Source, find_sources
from shardtune.options.files import PasswordOptions
from shardtune.world import World

PROTECTED = find_sources(str(FIXTURES / "aes.zip"))
OPEN = [Source("a", "a.jsonl")]


@pytest.fixture(autouse=True)
def no_terminal_or_variable(monkeypatch):
    monkeypatch.delenv("PASS", raising=False)
    with open(os.devnull) as null:
        monkeypatch.setattr(sys, "stdin", null)
        yield


@pytest.fixture
def pipe(monkeypatch):
    reading, writing = os.pipe()
    with open(reading) as stdin, open(writing, "wb", buffering=0) as feed:
        monkeypatch.setattr(sys, "stdin", stdin)
        yield feed


def obtain(sources=PROTECTED, **options):
    return obtain_password(PasswordOptions(**options), sources, World())


def test_the_variable_is_removed_whether_or_not_it_is_used(monkeypatch, tmp_path):
    file = str(write(tmp_path / "password", PASSWORD))
    for value, sources, options in (
        (PASSWORD, PROTECTED, {}),
        (PASSWORD, OPEN, {}),
        ("x", OPEN, {"password_file": file}),
    ):
        monkeypatch.setenv("PASS", value)
        assert obtain(sources, **options) == PASSWORD and "PASS" not in os.environ
    assert obtain(OPEN) is None


@pytest.mark.parametrize(("ending", "encoding"), [("\n", "utf-8"), ("\r\nnote\r\n", "utf-8-sig"), ("\r\n", "utf-16")])
def test_password_files_as_editors_save_them(tmp_path, ending, encoding):
    assert obtain(password_file=str(write(tmp_path / "password", (PASSWORD + ending).encode(encoding)))) == PASSWORD


@pytest.mark.parametrize(
    ("content", "reason"), [(b"\n", "first line"), (b"\xff", "UTF-8"), (b"hunter2", "Wrong"), (None, "No such file")]
)
def test_a_bad_password_file_is_not_quoted(tmp_path, content, reason):
    path = tmp_path / "hunter2" if content is None else write(tmp_path / "password", content)
    with pytest.raises(UserError, match=reason) as raised:
        obtain(password_file=str(path))
    assert "hunter2" not in str(raised.value).replace(str(tmp_path / "password"), "")


@pytest.mark.parametrize("askpass", [False, True])
def test_no_terminal_is_an_error_that_names_the_other_ways(askpass):
    with pytest.raises(UserError, match=r"--password_file.*PASS"):
        obtain(askpass=askpass)


def test_an_idle_pipe_is_an_error_but_a_piped_password_is_taken(pipe):
    started = time.monotonic()
    with pytest.raises(UserError, match="--password_file"):
        obtain(askpass=True)
    assert time.monotonic() - started < 5
    pipe.write(f"{PASSWORD}\nrest\n".encode())
    assert obtain(askpass=True) == PASSWORD and sys.stdin.readline() == "rest\n"


def test_will_prompt(monkeypatch):
    assert will_prompt(PasswordOptions(), PROTECTED) and not will_prompt(PasswordOptions(), OPEN)
    assert not will_prompt(PasswordOptions(password_file="a"), PROTECTED)
    monkeypatch.setenv("PASS", "a")
    assert will_prompt(PasswordOptions(askpass=True), OPEN) and not will_prompt(PasswordOptions(), PROTECTED)


def test_every_source_is_checked_and_enc_is_warned_of(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PASS", PASSWORD)
    assert obtain(PROTECTED + find_sources(str(FIXTURES / "rows.jsonl.enc"))) == PASSWORD
    assert "no integrity check" in capsys.readouterr().err
    monkeypatch.setenv("PASS", PASSWORD)
    with pytest.raises(UserError, match=r"b\.enc.*the same one"):
        obtain(PROTECTED + find_sources(str(write(tmp_path / "b.enc", make_enc(JSONL, "other")))))


def test_a_terminal_is_asked_without_echo_and_gets_three_tries():
    code = (
        "import sys; from shardtune.options import files; "
        "from shardtune.files import password, sources; from shardtune.world import World\n"
        "found = sources.find_sources(sys.argv[1])\n"
        "ask = lambda: password.obtain_password(files.PasswordOptions(), found, World())\n"
        "print('length', len(ask())); ask()"
    )
    answers = ["typo1", "typo2", PASSWORD, "typo3", "typo4", "typo5"]
    status, shown = type_into([sys.executable, "-c", code, FIXTURES / "aes.zip"], *answers)
    assert status == 1 and f"length {len(PASSWORD)}" in shown and shown.count("Try again") == 4
    assert not any(answer in shown for answer in answers)


@dataclasses.dataclass
class TappedWorld(World):
    """Ranks as threads, with a record of everything that would cross the network."""

    barrier: Any = None
    wire: Any = None

    def gather(self, value):
        self.wire[self.rank].append(pickle.dumps(value))
        self.barrier.wait()
        values = [pickle.loads(sent[-1]) for sent in self.wire]
        self.barrier.wait()
        return values

    def agree(self, *values):
        return list(map(max, zip(*self.gather(values), strict=True)))

    def broadcast(self, value):
        return self.gather(value)[0]


def obtain_on_ranks(options, sources_by_rank):
    size = len(sources_by_rank)
    barrier, wire = threading.Barrier(size, timeout=20), [[] for _ in range(size)]
    worlds = [TappedWorld(rank=rank, size=size, barrier=barrier, wire=wire) for rank in range(size)]
    with ThreadPoolExecutor(size) as pool:
        runs = [pool.submit(obtain_password, options, sources_by_rank[world.rank], world) for world in worlds]
    return [run.exception() or run.result() for run in runs], b"".join(data for sent in wire for data in sent)


def test_rank_0_alone_is_asked_and_the_network_sees_no_password(monkeypatch):
    answers = ["a typo", PASSWORD]
    monkeypatch.setattr(password_module, "has_terminal", lambda: True)
    monkeypatch.setattr(password_module.getpass, "getpass", lambda question: answers.pop(0))
    results, traffic = obtain_on_ranks(PasswordOptions(), [PROTECTED] * 3)
    assert results == [PASSWORD] * 3 and not answers
    assert b"X25519" in traffic and PASSWORD.encode() not in traffic and b"a typo" not in traffic


def test_a_changed_byte_on_one_node_fails_every_rank(tmp_path):
    good = FIXTURES / "rows.jsonl.age"
    changed = write(tmp_path / "changed.age", good.read_bytes()[:-1] + b"?")
    options = PasswordOptions(password_file=str(write(tmp_path / "password", PASSWORD)))
    results, _ = obtain_on_ranks(options, [find_sources(str(good)), find_sources(str(changed))])
    assert all(isinstance(result, UserError) and "changed.age is damaged" in str(result) for result in results)
