"""The token cache, plain and encrypted: damage, passwords, and data that changes while it is read."""

import gzip
import os
import pickle
import tempfile
from pathlib import Path

import pytest
import pyzipper
from data.data_kit import all_rows, chat, load, write_chats, write_rows
from files.file_kit import make_age, make_enc
from support.faults import before

from shardtune.data import entries, prepare
from shardtune.data.encode import RowEncoder
from shardtune.data.store import Address
from shardtune.errors import UserError
from shardtune.files import archives


def lock(plain, suffix=".age", password="pw"):
    path, content = Path(f"{plain}{suffix}"), Path(plain).read_bytes()
    if suffix == ".zip":
        with pyzipper.AESZipFile(path, "w", encryption=pyzipper.WZ_AES) as archive:
            archive.setpassword(password.encode())
            archive.writestr("a.jsonl", content)
    else:
        path.write_bytes((make_age if suffix == ".age" else make_enc)(content, password))
    return path


def flip(content, at):
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


@pytest.mark.parametrize("pattern", ["*.tokens", "*.sha256", "*.encrypted"])
def test_a_damaged_cache_is_rebuilt_with_a_note(tmp_path, token_cache, capsys, pattern):
    path = write_chats(tmp_path / "a.jsonl", 3)
    path = lock(path) if pattern == "*.encrypted" else path
    expected = all_rows(load(path, password="pw")[0])
    (cached,) = token_cache.glob(pattern)
    whole = cached.read_bytes()
    flipped = [flip(whole, at) for at in range(0, len(whole), len(whole) // 9)]
    for content in (*flipped, bytes(32) + whole[32:], bytes(len(whole)), whole[:-9], whole[4:], whole + b"\0", b""):
        assert "is damaged" not in capsys.readouterr().err
        cached.write_bytes(content)
        assert all_rows(load(path, password="pw")[0]) == expected
        assert capsys.readouterr().err.count("is damaged, and is being rebuilt") == 1
    assert all_rows(load(path, password="pw")[0]) == expected and "(cached)" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", [".age", ".enc", ".zip"])
def test_only_the_files_password_opens_its_cache(tmp_path, token_cache, preparations, suffix):
    plain = write_chats(tmp_path / "a.jsonl", 3)
    path = lock(plain, suffix)
    assert all_rows(load(path, password="pw")[0]) == all_rows(load(path, password="pw")[0]) and len(preparations) == 1
    for password in ("other", None):
        with pytest.raises(UserError, match=r"(Wrong|its) password"):
            load(path, password=password)
    assert len(list(token_cache.glob("*.encrypted"))) == 1
    load(lock(plain, suffix, "new"), password="new")
    assert len(list(token_cache.glob("*.encrypted"))) == 2


def test_protected_rows_reach_the_disk_only_encrypted(tmp_path, token_cache, monkeypatch, capsys):
    monkeypatch.setattr(prepare, "_CHUNK_BYTES", 500)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    plain = write_rows(tmp_path / "a.jsonl", [{"messages": chat("SECRET", "a" * 99)}] * 200 + [{"SECRET": 1}])
    locked = lock(plain)
    dataset, _ = load(locked, password="pw", num_proc=2, skip_bad_rows=True)
    assert set(tmp_path.iterdir()) == {Path(plain), locked} and "SECRET" not in capsys.readouterr().err
    (content,) = filter(None, (path.read_bytes() for path in token_cache.iterdir()))
    assert len(gzip.compress(content)) > len(content) > 2**16
    for same in (pickle.loads(pickle.dumps(dataset)), load(locked, password="pw", skip_bad_rows=True)[0]):
        assert all_rows(same) == all_rows(dataset)
    assert all_rows(dataset) == all_rows(load(plain, skip_bad_rows=True)[0])


def test_protected_rows_need_no_cache(tmp_path, capsys):
    assert len(load(lock(write_chats(tmp_path / "a.jsonl", 3)), password="pw", cache_dir=os.devnull)[0]) == 3
    assert "so a restart tokenises" in capsys.readouterr().err


def test_another_processes_file_is_not_taken_for_the_shared_one(tmp_path):
    dataset, _ = load(lock(write_chats(tmp_path / "a.jsonl", 3)), password="pw")
    address = dataset._stores[0].content.locate()
    assert address.attach() is not None and Address(__file__, address.identity, None).attach() is None


def test_damage_in_a_protected_zip_is_not_blamed_on_a_row(tmp_path):
    rows = [{"text": "a", "id": "x" * 2**19}] * 12
    path = lock(write_rows(tmp_path / "a.jsonl", rows), ".zip")
    path.write_bytes(flip(path.read_bytes(), 30 + len("a.jsonl") + 11 + 18))  # after the headers: the first brace
    with pytest.raises(UserError, match="is damaged"):
        load(path, password="pw")


def test_nothing_is_read_past_a_row_that_ends_the_run(tmp_path):
    (path := tmp_path / "a.jsonl.gz").write_bytes(
        gzip.compress(b"{broken\n{}\n{}\n") + gzip.compress(b"a" * 2**20) * 99
    )
    reads = []
    with before(archives.ExpandingReader, "readinto", lambda *_: reads.append(1)), pytest.raises(UserError):
        load(path)
    assert len(reads) < 5


def keep_size_and_time(path, old, new):
    status = path.stat()
    path.write_bytes(path.read_bytes().replace(old, new))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


CHANGES = {
    "edited": lambda path: path.write_bytes(path.read_bytes().replace(b"answer", b"ANSWER")),
    "appended": lambda path: path.write_bytes(path.read_bytes() + b'{"text": "half of a'),
    "cut": lambda path: os.truncate(path, 30),
    "replaced": lambda path: os.replace(write_chats(path.with_name("new"), 2), path),
    "removed": Path.unlink,
    "edited quietly": lambda path: keep_size_and_time(path, b"answer", b"ANSWER"),
    "broken quietly": lambda path: keep_size_and_time(path, b"{", b"]"),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("moment", [(entries, "prepare_store"), (RowEncoder, "encode_row")], ids=["hashed", "opened"])
def test_a_file_that_changes_is_named_and_leaves_no_cache(tmp_path, token_cache, change, moment):
    path, changes = Path(write_chats(tmp_path / "a.jsonl", 3)), [CHANGES[change]]
    with (
        before(*moment, lambda *_: changes and changes.pop()(path)),
        pytest.raises(UserError, match=r"a\.jsonl changed while it was being read"),
    ):
        load(path, skip_bad_rows=moment[0] is entries)
    assert {path.suffix for path in token_cache.iterdir()} <= {".lock"}


@pytest.mark.parametrize("change", [*CHANGES, "chmod"])
def test_a_stream_notices_a_change_and_only_a_change(tmp_path, change):
    rows = [{"messages": chat("q", "answer"), "id": "x" * 2**18}] * 8
    path = Path(write_rows(tmp_path / "a.jsonl", rows))
    stream, _ = load(path, streaming=True, shuffle_buffer=1)
    stream.require_unchanged()
    CHANGES.get(change, lambda path: path.chmod(0o400))(path)

    def take():
        try:
            return stream.take(6)
        finally:
            stream.require_unchanged()

    if change == "chmod":
        assert len(take()) == 6
    else:
        with pytest.raises(UserError, match=r"a\.jsonl changed"):
            take()
