"""Get the password on rank 0, hand it to the other ranks encrypted, and check it against the protected files."""

import codecs
import getpass
import json
import os
import select
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from shardtune.errors import UserError, explain_os_errors, say
from shardtune.files.age import WrongPassword, known_keys
from shardtune.files.encryption import find_protection, verify
from shardtune.files.sources import Source
from shardtune.files.vault import list_encrypted_inputs, open_key
from shardtune.options.config_file import name_program
from shardtune.options.files import PasswordOptions

if TYPE_CHECKING:  # it brings torch, which `encrypt` need not wait for
    from shardtune.world import World

NUM_TRIES = 3
_MAX_PASSWORD_BYTES = 4096
_PIPE_WAIT_SECONDS = 1.0
_OTHER_WAYS = "Use --password_file FILE or the PASS variable, or run from a terminal."


def will_prompt(options: PasswordOptions, sources: Sequence[Source]) -> bool:
    """Whether `obtain_password` would ask. Call it before that, which removes PASS, and trust rank 0's answer."""
    supplied = options.password_file or os.environ.get("PASS")
    return options.askpass or (not supplied and bool(_list_locked(options, sources) or _asks_to_encrypt(options)))


def obtain_password(options: PasswordOptions, sources: Sequence[Source], world: "World") -> str | None:
    """Return the password, if one was given or is needed, once it has opened all that is encrypted.

    That is each protected source, and each encrypted model that the options name. A `world` is asked only once.
    Every rank must call this. Only rank 0's options, environment and terminal count, and a node's first rank checks.
    """
    paths = _list_locked(options, sources)
    prompts = world.password is None and will_prompt(options, sources)
    variable = os.environ.pop("PASS", None)
    num_tries = world.broadcast(NUM_TRIES if prompts and has_terminal() else 1)
    for tries_left in reversed(range(num_tries)):
        password, mistake = world.password, None
        with world.together():
            if world.is_main and prompts and int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)):
                raise UserError("Nobody would be there to type the password after a restart. Use --password_file.")
            if world.is_main and password is None and (prompts or options.password_file or variable):
                is_new = not paths and _asks_to_encrypt(options)
                purpose = "--encrypt_weights" if is_new else next(iter(paths), None)
                password = read_password(options.askpass, options.password_file, variable, purpose)
                if is_new and prompts and has_terminal() and prompt("The same password again: ") != password:
                    mistake = "The two passwords differ."
        password = share_secret(password, world)
        with world.together():
            if world.local_rank == 0:
                mistake = mistake or _try_password(password, paths)
        mistake = world.find_failure(mistake)
        if mistake is None:
            break
        if not tries_left:
            raise UserError(mistake)
        if world.is_main:
            say(f"{mistake} Try again.")
    if password is not None:  # so that no other rank runs scrypt
        known_keys.update(json.loads(share_secret(json.dumps(known_keys), world) or ""))
    for path in paths:
        if os.path.isdir(path):
            open_key(Path(path), password)
        elif world.is_main:
            warn_if_unchecked(path)
    world.password = password
    return password


def warn_if_unchecked(path: str) -> None:
    if find_protection(path) == "enc":
        fix = f"Re-encrypt it as age: {name_program('mydataset')} encrypt {path}"
        say(f"note: {path} has no integrity check, so a change to it can go unnoticed. {fix}")


def _list_locked(options: PasswordOptions, sources: Sequence[Source]) -> list[str]:
    files = [source.path for source in sources if source.protected]
    return list(dict.fromkeys([*files, *map(str, list_encrypted_inputs(options))]))


def _asks_to_encrypt(options: PasswordOptions) -> bool:
    writes_nothing = getattr(options, "estimate", False) or options.command_name.startswith("inspect")
    return bool(getattr(options, "encrypt_weights", None)) and not writes_nothing


def _try_password(password: str | None, paths: list[str]) -> str | None:
    """Return the message for a wrong password, or None if it opens every file and folder."""
    for path in paths:
        if password is None:
            raise UserError(f"{path} is protected here, but not on the first node. Use the same files.")
        try:
            if os.path.isdir(path):
                open_key(Path(path), password)
            else:
                verify(path, password)
        except WrongPassword as error:
            return str(error) if path == paths[0] else f"{error} All protected files need the same one."
    return None


def has_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def read_password(askpass: bool, password_file: str | None, variable: str | None, path: str | None) -> str:
    """Take the password from --askpass, --password_file, PASS (`variable`) or a prompt, in that order."""
    if password_file:
        unnamed = "the file that --password_file names"  # the name may be the password, given by mistake
        with explain_os_errors(unnamed), open(os.path.expanduser(password_file), "rb") as file:
            return _decode(file.read(_MAX_PASSWORD_BYTES + 1), f"--password_file {password_file}")
    if variable and not askpass:
        return _decode(os.fsencode(variable), "PASS")
    if has_terminal():
        return prompt(f"Password for {path}: " if path else "Password: ")
    if not askpass:
        raise UserError(f"{path} needs a password, and there is no terminal to ask at. {_OTHER_WAYS}")
    return _decode(_read_piped_line(), "Standard input")


def prompt(question: str) -> str:
    """Ask at the terminal, without echo."""
    try:
        for _ in range(NUM_TRIES):
            if answer := getpass.getpass(question):
                return _decode(os.fsencode(answer), "What was typed")
    except UnicodeError:
        raise UserError("The terminal sent something other than UTF-8. Use --password_file.") from None
    except EOFError:
        print(file=sys.stderr)
    raise UserError("No password was typed. Type one, or use --password_file FILE or the PASS variable.")


def _read_piped_line() -> bytes:
    """Take a password that is piped in, but never wait on a pipe that a scheduler merely left open."""
    line = b""
    try:
        descriptor = sys.stdin.fileno()
        while not line.endswith(b"\n") and len(line) <= _MAX_PASSWORD_BYTES:
            ready = select.select([descriptor], [], [], _PIPE_WAIT_SECONDS)[0]
            if not ready or not (byte := os.read(descriptor, 1)):
                break
            line += byte
    except (AttributeError, OSError, ValueError):  # standard input is closed
        line = b""
    if not line:
        raise UserError(f"--askpass cannot ask: standard input is no terminal, and nothing is piped in. {_OTHER_WAYS}")
    return line


def _decode(content: bytes, where: str) -> str:
    """Return the first line. Spaces belong to the password; a byte-order mark and the line end do not."""
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        password = content.decode("utf-16" if wide else "utf-8-sig").partition("\n")[0].removesuffix("\r")
    except UnicodeError:
        raise UserError(f"{where} is not UTF-8 text. Give the password as UTF-8.") from None
    if not password or len(password.encode()) > _MAX_PASSWORD_BYTES:
        raise UserError(f"{where} must hold the password on its first line, in 1 to {_MAX_PASSWORD_BYTES} bytes.")
    return password


def share_secret(secret: str | None, world: "World") -> str | None:
    """Send rank 0's line to every rank, encrypted to keys that are made for this one message."""
    if world.size == 1 or not world.broadcast(secret is not None):
        return secret
    import pyrage

    identity = pyrage.x25519.Identity.generate()
    public_keys = world.gather(str(identity.to_public()))
    sealed = None
    if world.is_main and secret is not None:
        recipients = [pyrage.x25519.Recipient.from_str(key) for key in public_keys]
        sealed = pyrage.encrypt(secret.encode().ljust(_MAX_PASSWORD_BYTES, b"\n"), recipients)  # hides its length
    return pyrage.decrypt(world.broadcast(sealed), [identity]).rstrip(b"\n").decode()
