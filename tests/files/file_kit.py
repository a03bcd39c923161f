"""What the tests of file reading share."""

import base64
import hashlib
import hmac
import io
import json
import os
from pathlib import Path

import pexpect
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from shardtune.files.rows import read_every_row, read_rows
from shardtune.files.sources import find_sources
from shardtune.options.files import FileOptions

ROOT = Path(__file__).parents[2]
FIXTURES = Path(__file__).parent / "fixtures"  # each holds ROWS as JSONL, under PASSWORD
PASSWORD = "sésame ouvre-toi"
ROWS = [
    {"question": "Où est le café ?", "answer": "À gauche, après l'église."},
    {"question": 'Say "hi"; twice', "answer": "hi\nhi"},
    {"question": "2+2", "answer": "4"},
]


def to_jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


JSONL = to_jsonl(ROWS).encode()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(path, start=0, password=PASSWORD, **options):
    (source,) = find_sources(str(path))
    if start:  # as a stream resumes
        return list(read_every_row(source, FileOptions(**options), password, start))
    return list(read_rows(source, FileOptions(**options), password))


def read_fields(path, **options):
    rows = read(path, **options)
    assert [row.error for row in rows] == [None] * len(rows)
    return [row.fields for row in rows]


def type_into(argv, *answers):
    """Run a program in a real terminal, answer its prompts, and return its status and all that it showed."""
    child = pexpect.spawn(argv[0], [str(word) for word in argv[1:]], encoding="utf-8", timeout=60, cwd=ROOT)
    child.logfile_read = shown = io.StringIO()
    for answer in answers:
        child.expect(r"(Password for .*|again|passphrase.*): ")
        child.waitnoecho()
        child.sendline(answer)
    child.expect(pexpect.EOF)
    child.close()
    return child.exitstatus, shown.getvalue()


def make_enc(plaintext, password=PASSWORD):
    key, nonce = hashlib.sha256(password.encode() + b"mysalt").digest(), bytes(range(12))
    return nonce + Cipher(algorithms.ChaCha20(key, bytes(4) + nonce), None).encryptor().update(plaintext)


def make_age(plaintext, password=PASSWORD):
    """An age file with a tiny work factor: the real one costs seconds a file."""

    def encode(data):
        return base64.b64encode(data).rstrip(b"=")

    def derive(salt, label):
        return HKDF(hashes.SHA256(), 32, salt, label).derive(file_key)

    file_key, salt, nonce = os.urandom(16), os.urandom(16), os.urandom(16)
    key = hashlib.scrypt(password.encode(), salt=b"age-encryption.org/v1/scrypt" + salt, n=4, r=8, p=1, dklen=32)
    wrapped = ChaCha20Poly1305(key).encrypt(bytes(12), file_key, None)
    header = b"age-encryption.org/v1\n-> scrypt %s 2\n%s\n---" % (encode(salt), encode(wrapped))
    mac = hmac.digest(derive(b"", b"header"), header, "sha256")
    cipher = ChaCha20Poly1305(derive(nonce, b"payload"))
    chunks = [plaintext[start : start + 2**16] for start in range(0, len(plaintext) or 1, 2**16)]
    payload = b"".join(
        cipher.encrypt(number.to_bytes(11, "big") + bytes([number == len(chunks) - 1]), chunk, None)
        for number, chunk in enumerate(chunks)
    )
    return header + b" " + encode(mac) + b"\n" + nonce + payload
