"""Opening protected files, and the commands that make and undo them."""

import base64
import importlib
import os
import shutil
import sys
import tracemalloc
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pyrage
import pytest
import pyzipper
from files.file_kit import (
    FIXTURES,
    JSONL,
    PASSWORD,
    ROWS,
    make_age,
    make_enc,
    read,
    read_fields,
    to_jsonl,
    type_into,
    write,
)

from shardtune.errors import UserError
from shardtune.files import age, commands
from shardtune.files.age import WrongPassword
from shardtune.files.commands import run_decrypt, run_encrypt
from shardtune.files.encryption import decrypt_bytes, verify
from shardtune.files.rows import read_rows
from shardtune.files.sources import find_sources
from shardtune.options.files import FileOptions

NAMES = ["rows.jsonl.age", "rows.jsonl.enc", "aes.zip", "zipcrypto.zip"]
needs_age = pytest.mark.skipif(not shutil.which("age"), reason="the age program is not installed")


@pytest.fixture
def cheap_scrypt(monkeypatch):
    monkeypatch.setattr(commands, "encrypt_bytes", lambda data, password, armor: make_age(data, password))


def run(command, monkeypatch, *argv):
    monkeypatch.setenv("PASS", PASSWORD)
    command([str(word) for word in argv])
    assert "PASS" not in os.environ


def as_program(name):
    code = (
        "import sys; from shardtune.errors import exit_on_user_error; from shardtune.files import commands\n"
        f"with exit_on_user_error(): commands.{name}(sys.argv[1:])"
    )
    return [sys.executable, "-c", code]


@pytest.mark.parametrize("name", NAMES)
def test_fixtures_open_with_their_password_only(name):
    assert find_sources(str(FIXTURES / name))[0].protected and read_fields(FIXTURES / name) == ROWS
    with pytest.raises(WrongPassword, match=name):
        read(FIXTURES / name, password="other")
    with pytest.raises(UserError, match="--askpass"):
        read(FIXTURES / name, password=None)


@pytest.mark.parametrize("name", ["rows.jsonl.enc", "zipcrypto.zip"])
def test_formats_with_a_weak_check_still_refuse_every_wrong_password(name):
    for number in range(600):
        with pytest.raises(WrongPassword):
            verify(str(FIXTURES / name), str(number))


@pytest.mark.parametrize(("name", "step"), [("rows.jsonl.age", 29), ("aes.zip", 2), ("zipcrypto.zip", 2)])
def test_no_changed_byte_changes_the_rows(tmp_path, name, step):
    content, num_refused = (FIXTURES / name).read_bytes(), 0
    for at in range(0, len(content), step):
        changed = content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]
        try:
            assert read_fields(write(tmp_path / name, changed)) == ROWS  # a zip's dates, say, are not checked
            assert name.endswith(".zip")
        except UserError:
            num_refused += 1
    assert num_refused > len(content) / step / 2


def test_age_is_recognised_by_content_and_armor_may_be_untidy(tmp_path):
    body = base64.encodebytes(make_age(JSONL)).decode()
    armored = f"\n-----BEGIN AGE ENCRYPTED FILE-----\n{body}-----END AGE ENCRYPTED FILE-----\n\n".replace("\n", "\r\n")
    for name, content in (("a.jsonl", make_age(JSONL)), ("b.enc", make_age(JSONL)), ("c.age", armored)):
        assert read_fields(write(tmp_path / name, content)) == ROWS


def test_other_kinds_of_encryption_are_named(tmp_path):
    to_key = pyrage.encrypt(JSONL, [pyrage.x25519.Identity.generate().to_public()])
    for name, content, reason in (("a.age", to_key, "to a key"), ("b.enc", b"Salted__12345678", "openssl")):
        with pytest.raises(UserError, match=reason):
            read(write(tmp_path / name, content))


def write_aes_zip(path, names, content=JSONL):
    with pyzipper.AESZipFile(path, "w", encryption=pyzipper.WZ_AES) as archive:
        archive.setpassword(PASSWORD.encode())
        for name in names:
            archive.writestr(name, content)
    return path


def test_a_protected_zip_names_no_member_and_admits_no_open_one(tmp_path):
    path = write_aes_zip(tmp_path / "a.zip", ["secret1.jsonl", "secret2.jsonl"])
    assert read(path)[-1].where == f"{path}, file 2, line 3" and "2+2" not in repr(read(path))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("added.jsonl", JSONL)
    with pytest.raises(UserError, match="with and without"):
        read(path)


def test_checking_and_then_reading_runs_scrypt_once(tmp_path, monkeypatch):
    path = write(tmp_path / "a.jsonl.age", make_age(JSONL))
    verify(str(path), PASSWORD)
    with pytest.raises(WrongPassword):
        read(path, password="other")
    monkeypatch.setattr(age, "_unwrap_key", None)
    assert read_fields(path) == ROWS


@pytest.mark.parametrize("size", [0, 1, 2**16 - 1, 2**16, 2**16 + 1, 2**17])
def test_age_at_the_edges_of_its_chunks(size):
    plaintext = os.urandom(size)
    content = make_age(plaintext)
    armored = b"-----BEGIN AGE ENCRYPTED FILE-----\n%s-----END AGE ENCRYPTED FILE-----\n" % base64.encodebytes(content)
    assert pyrage.passphrase.decrypt(content, PASSWORD) == plaintext
    assert decrypt_bytes(content, PASSWORD, "a") == decrypt_bytes(armored, PASSWORD, "a") == plaintext
    last_chunk = (size - 1) % 2**16 + 17 if size else 16
    for changed in (content[:-1], content[:-last_chunk], content + b"\0", content + content[-last_chunk:]):
        with pytest.raises(UserError, match="damaged"):
            decrypt_bytes(changed, PASSWORD, "a")


@pytest.mark.parametrize("name", ["a.jsonl.age", "a.jsonl.enc", "a.zip", "a.parquet.age", "a.parquet.enc"])
def test_a_protected_file_is_never_held_whole(tmp_path, name):
    rows = [{"text": os.urandom(8000).hex()} for _ in range(750)]
    content, path = to_jsonl(rows).encode(), tmp_path / name
    if "parquet" in name:
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=20)
        content = path.read_bytes()
    if name == "a.zip":
        write_aes_zip(path, ["a.jsonl"], content)
    else:
        write(path, (make_age if name.endswith("age") else make_enc)(content))
    found = read_rows(find_sources(str(path))[0], FileOptions(), PASSWORD)
    importlib.import_module("shardtune.files.arrow_rows")
    tracemalloc.start()
    is_same = all(row.fields == expected for row, expected in zip(found, rows, strict=True))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert is_same and peak_bytes < 0.7 * len(content)


@pytest.mark.parametrize("name", NAMES)
def test_decrypt_writes_a_private_file_and_never_overwrites(tmp_path, monkeypatch, name):
    path = shutil.copy(FIXTURES / name, tmp_path)
    run(run_decrypt, monkeypatch, path)
    plain = tmp_path / "rows.jsonl"
    assert plain.read_bytes() == JSONL and plain.stat().st_mode & 0o777 == 0o600
    plain.write_text("mine")
    with pytest.raises(UserError, match="never overwritten"):
        run(run_decrypt, monkeypatch, path)
    assert plain.read_text() == "mine"


def test_decrypt_to_standard_output_and_of_several_members(tmp_path, monkeypatch, capsysbinary):
    run(run_decrypt, monkeypatch, FIXTURES / "rows.jsonl.age", "--output", "-")
    assert capsysbinary.readouterr().out == JSONL
    run(run_decrypt, monkeypatch, write_aes_zip(tmp_path / "a.zip", ["x.jsonl", "y.jsonl"]))
    assert read_fields(tmp_path / "a.plain.zip", password=None) == ROWS * 2


def test_encrypt_converts_enc_and_refuses_what_it_should(tmp_path, monkeypatch, cheap_scrypt):
    run(run_encrypt, monkeypatch, write(tmp_path / "a.jsonl.enc", make_enc(JSONL)))
    assert decrypt_bytes((tmp_path / "a.jsonl.age").read_bytes(), PASSWORD, "a") == JSONL
    for path, reason in (
        (write(tmp_path / "a.jsonl", "new"), "never overwritten"),
        (tmp_path / "a.jsonl.age", "already protected"),
        (tmp_path / "absent", "No such file"),
        (tmp_path, "not a file"),
    ):
        with pytest.raises(UserError, match=reason):
            run(run_encrypt, monkeypatch, path)


def test_encrypt_removes_what_does_not_read_back(tmp_path, monkeypatch):
    monkeypatch.setattr(commands, "encrypt_bytes", lambda data, password, armor: make_age(data, password)[:-1])
    with pytest.raises(UserError, match="did not read back"):
        run(run_encrypt, monkeypatch, write(tmp_path / "a.jsonl", JSONL))
    assert os.listdir(tmp_path) == ["a.jsonl"]


def test_encrypt_gives_up_after_three_mismatches(tmp_path):
    status, shown = type_into([*as_program("run_encrypt"), write(tmp_path / "a.jsonl", JSONL)], *"ababab")
    assert status == 1 and shown.count("passwords differ") == 3 and os.listdir(tmp_path) == ["a.jsonl"]


@needs_age
def test_the_age_program_opens_what_was_encrypted_at_a_terminal(tmp_path):
    path = write(tmp_path / "a.jsonl", JSONL)
    status, shown = type_into([*as_program("run_encrypt"), path], PASSWORD, PASSWORD)
    assert status == 0 and "verified" in shown and PASSWORD not in shown
    assert type_into(["age", "-d", "-o", tmp_path / "back", f"{path}.age"], PASSWORD)[0] == 0
    assert (tmp_path / "back").read_bytes() == JSONL


@needs_age
def test_decrypt_opens_what_the_age_program_wrote(tmp_path):
    argv = ["age", "-p", "-a", "-o", tmp_path / "a.jsonl.age", write(tmp_path / "plain", JSONL * 1000)]
    assert type_into(argv, PASSWORD, PASSWORD)[0] == 0
    assert type_into([*as_program("run_decrypt"), tmp_path / "a.jsonl.age"], PASSWORD)[0] == 0
    assert (tmp_path / "a.jsonl").read_bytes() == JSONL * 1000
