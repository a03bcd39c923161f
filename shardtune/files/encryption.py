"""Recognise protected files and decrypt them as they are read: age, zip with a password, and the older .enc."""

import codecs
import functools
import hashlib
import io
import os
import re
import zipfile
from collections.abc import Callable
from typing import IO, Any, Literal

from shardtune.errors import UserError, explain_os_errors
from shardtune.files.age import CHUNK_BYTES, ChunkReader, WrongPassword, is_age, open_age
from shardtune.files.archives import HEAD_BYTES, ExpandingReader, find_container, open_member, open_zip
from shardtune.files.faults import MAX_MEMORY_BYTES, FileChanged
from shardtune.options.config_file import name_program

Protection = Literal["age", "zip", "enc"]
Plaintexts = dict[str, Callable[[], "io.BufferedReader[Any]"]]  # what opens each file inside, by its name

_ENC_NONCE_BYTES = 12
_FOREIGN = {b"Salted__": "openssl", b"-----BEGIN PGP MESSAGE": "gpg", b"\x8c\x0d\x04": "gpg"}
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]")


def find_protection(path: str) -> Protection | None:
    """Tell how a file is protected: by its content, except for .enc, which has no signature."""
    with explain_os_errors(path), open(path, "rb") as file:
        head = file.read(1024)
        if is_age(head):
            return "age"
        for signature, program in _FOREIGN.items():
            if head.startswith(signature):
                fix = f"Decrypt it, then use `{name_program('mydataset')} encrypt`."
                raise UserError(f"{path} was encrypted by {program}. {fix}")
        if find_container(head) == "zip":
            with open_zip(file, path) as archive:
                return "zip" if any(member.flag_bits & 1 for member in archive.infolist()) else None
    if path.lower().endswith(".age"):
        raise UserError(f"{path} does not begin as an age file does. Copy it again, or rename it if it is plain.")
    return "enc" if path.lower().endswith(".enc") else None


def encrypt_bytes(data: bytes, password: str, armor: bool = False) -> bytes:
    """Return an age file."""
    import pyrage  # plain files need none of the cipher packages, which a host without a network may lack

    return bytes(pyrage.passphrase.encrypt(data, password, armored=armor))


def decrypt_bytes(data: bytes, password: str, where: str) -> bytes:
    """Open an age file, binary or armored. `where` names it in errors."""
    return open_age(io.BytesIO(data), password, where)[0].readall()


def open_protected(file: IO[bytes], path: str, password: str | None) -> Plaintexts:
    """Return what the open file at `path` holds: one file, or a zip's members."""
    password, protection = _require(password, path), find_protection(path)
    if protection == "zip":
        return _open_members(file, password, path)
    if protection is None:
        raise UserError(f"{path} is not protected: it is no age file, zip with a password or .enc file.")
    plaintext = open_age(file, password, path)[0] if protection == "age" else _open_enc(file, password, path)
    return {re.sub(r"(?i)\.(age|enc)$", "", os.path.basename(path)): lambda: io.BufferedReader(plaintext, HEAD_BYTES)}


def verify(path: str, password: str) -> None:
    """Raise unless the password opens the file. Damage further in is found by reading it."""
    with explain_os_errors(path), open(path, "rb") as file:
        any(open_inner().peek() for open_inner in open_protected(file, path, password).values())


def verify_members(path: str, password: str | None) -> None:
    """A zip's member is authenticated only at its end, so a bad row before that may be damage. Raise if it is."""
    if find_protection(path) == "zip":
        with explain_os_errors(path), open(path, "rb") as file:
            for open_inner in open_protected(file, path, password).values():
                inner = open_inner()
                while inner.read(HEAD_BYTES):
                    pass


def unlock(path: str, password: str | None) -> list[tuple[str, bytes]]:
    """Return the name and the whole plaintext of each file that a protected one holds."""
    files, num_left = [], MAX_MEMORY_BYTES
    with explain_os_errors(path), open(path, "rb") as file:
        for name, open_inner in open_protected(file, path, password).items():
            inner, plaintext = open_inner(), io.BytesIO()
            while block := inner.read(HEAD_BYTES):
                if (num_left := num_left - plaintext.write(block)) < 0:
                    raise UserError(f"{path} holds over the limit of {MAX_MEMORY_BYTES >> 30} GiB. Split it.")
            files.append((name, plaintext.getvalue()))
    return files


def derive_secret(path: str, password: str | None) -> bytes:
    """Return a key for what is made from this file. It takes the file and its password, and is no shortcut to either.

    An age file has a random key of its own. The others' first bytes, which hold their nonce or salt, salt scrypt.
    """
    password = _require(password, path)
    with explain_os_errors(path), open(path, "rb") as file:
        if find_protection(path) == "age":
            return open_age(file, password, path)[1]
        return hashlib.scrypt(password.encode(), salt=file.read(HEAD_BYTES), n=2**14, r=8, p=5, dklen=32)


def _require(password: str | None, path: str) -> str:
    if password is None:
        raise UserError(f"{path} is protected. Give its password with --askpass, --password_file or PASS.")
    return password


def _open_members(file: IO[bytes], password: str, path: str) -> Plaintexts:
    archive = open_zip(file, path)
    members: list[zipfile.ZipInfo] = [member for member in archive.infolist() if not member.is_dir()]
    if not all(member.flag_bits & 1 or not member.file_size for member in members):  # anyone could have added it
        raise UserError(f"{path} holds files both with and without a password. Zip them again, all with it.")
    archive.setpassword(password.encode())

    def open_inner(member: zipfile.ZipInfo) -> "io.BufferedReader[Any]":
        try:  # one wrong password in 256 passes ZipCrypto's first check, and then looks like damage or gives noise
            raw = ExpandingReader(open_member(archive, member), "zip", lambda: member.file_size, path)
            inner = io.BufferedReader(raw, HEAD_BYTES)
            head = inner.peek()
            if len(head) == member.file_size or member.compress_type != zipfile.ZIP_STORED or _looks_like_data(head):
                return inner
        except (MemoryError, FileChanged):
            raise
        except Exception:
            pass
        raise WrongPassword(f"Wrong password for {path}, or the file was changed.")

    return {member.filename: functools.partial(open_inner, member) for member in members}


def _open_enc(file: IO[bytes], password: str, path: str) -> ChunkReader:
    from cryptography.hazmat.primitives.ciphers import Cipher, algorithms

    key, nonce = hashlib.sha256(password.encode() + b"mysalt").digest(), file.read(_ENC_NONCE_BYTES)
    size = file.seek(0, io.SEEK_END) - _ENC_NONCE_BYTES
    if size <= 0:
        raise UserError(f"{path} is too short to be an .enc file. Copy it again.")

    def read_chunk(number: int) -> bytes:
        file.seek(_ENC_NONCE_BYTES + number * CHUNK_BYTES)
        counter = (number * CHUNK_BYTES // 64).to_bytes(4, "little")  # of ChaCha20's blocks
        return Cipher(algorithms.ChaCha20(key, counter + nonce), None).decryptor().update(file.read(CHUNK_BYTES))

    if not _looks_like_data(ChunkReader(size, read_chunk).read(HEAD_BYTES)):
        raise WrongPassword(f"Wrong password for {path}, or the file was changed.")
    return ChunkReader(size, read_chunk)


def _looks_like_data(head: bytes) -> bool:
    """The format has no check of its own, but a wrong key gives noise, of which a tenth is control bytes."""
    if find_container(head):
        return True
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return head.count(0) > len(head) // 50
    if len(head) >= 1000:
        return len(_CONTROL_BYTE.findall(head)) < len(head) // 50
    is_utf8 = "\ufffd" not in head.decode(errors="replace")
    return not _CONTROL_BYTE.search(head) and (is_utf8 or len(head) >= 128)
