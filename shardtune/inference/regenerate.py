"""The command `infer.py regenerate`: write a model's own replies to a dataset, in parts that survive a stop."""

import collections
import itertools
import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from shardtune.errors import BAD_JSON, UserError, explain_errors, explain_os_errors, say
from shardtune.files.atomic import open_atomically, write_atomically
from shardtune.files.encryption import decrypt_bytes, encrypt_bytes
from shardtune.files.password import obtain_password
from shardtune.files.sources import Source, find_sources, hash_source
from shardtune.files.vault import list_encrypted_models
from shardtune.inference.decoding import load_served_format
from shardtune.inference.regenerate_options import RegenerateOptions
from shardtune.inference.regenerate_rows import ChatReader
from shardtune.inference.rewards import Rewards
from shardtune.inference.rewriting import NOTES, Rewriter, load_sampler
from shardtune.options.parse import option_values, parse_command
from shardtune.world import World

_MAY_CHANGE = ("batch_size", "askpass", "password_file", "dataset", "output")
_VERSION = 2  # of the parts. Version 1 took a bare prompt or an image for a bad row, and its parts count rows so.
_IN_VERSION_1 = {"version": 1, "--reward": [], "--num_generations": 1, "--pairs": False}


def run_regenerate(argv: Sequence[str]) -> None:
    options = parse_command(RegenerateOptions, argv)
    sources = [source for item in options.dataset for source in find_sources(item)]
    is_protected = any(source.protected for source in sources) or bool(list_encrypted_models(options))
    output = check_output(options.output, is_protected)
    password = obtain_password(options, sources, World())
    key = password if is_protected else None
    folder, settings = output.with_name(f"{output.name}.parts"), _describe_run(sources, options)
    version = _check_begun(folder, settings)

    chat_format, counts = load_served_format(options, options), collections.Counter[str]()
    rewards = Rewards(options.reward, options.reward_weights, chat_format, is_protected) if options.reward else None
    reader = ChatReader(sources, chat_format, options, password, rewards, version != 1)
    num_rows, picture = 0, None
    for chat in reader.read(counts):  # finds a bad row before the model loads
        num_rows, picture = num_rows + 1, picture or next(iter(chat.pictures), None)
    rewriter = Rewriter(load_sampler(options, chat_format, picture), rewards, options, counts)

    parts = [folder / f"{number:06d}" for number in range(-(-num_rows // options.part_rows))]
    chats = reader.read(collections.Counter())
    with explain_os_errors(str(output), "write"):
        if version is None:
            folder.mkdir(exist_ok=True)
            write_atomically(folder / "settings.json", json.dumps(settings | {"version": _VERSION}).encode())
        for number, path in enumerate(tqdm(parts, unit=" parts", mininterval=5)):
            own = list(itertools.islice(chats, options.part_rows))
            if not path.exists():
                rows = rewriter.rewrite(own, number * options.part_rows)
                content = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()
                write_atomically(path, content if key is None else encrypt_bytes(content, key))
        num_written = _join_parts(parts, output, key)
        shutil.rmtree(folder)
    notes = "; ".join(f"{counts[name]:,} {note}" for name, note in NOTES.items() if counts[name])
    say(f"Wrote {num_written:,} rows to {output}." + (f" In this pass: {notes}." if notes else ""))
    if version == 1:
        say("An earlier version began these parts, and did not mark the replies that it cut.")


def check_output(name: str, is_protected: bool) -> Path:
    """Return the new file that --output names, which ends in .age exactly if the input or the model is encrypted."""
    output = Path(name.removesuffix(".age") + ".age" if is_protected else name).expanduser()
    if output.exists() or not output.parent.is_dir():
        raise UserError(f"{output} already exists, or its folder does not. Choose another --output.")
    if output.suffix == ".age" and not is_protected:
        raise UserError("--output ends in .age, but the input is not protected. Encrypt it first, or name a .jsonl.")
    return output


def _describe_run(sources: list[Source], options: RegenerateOptions) -> dict[str, Any]:
    """A reward's file is no part of it, since one that raises must be mended before the run can go on."""
    settings = {f"--{name}": value for name, value in option_values(options).items() if name not in _MAY_CHANGE}
    return settings | {"--dataset": [hash_source(source) for source in sources]}


def _check_begun(folder: Path, settings: dict[str, Any]) -> int | None:
    """Return the version of the finished parts, if there are any. Refuse those of other settings."""
    if not any(folder.glob("[0-9]*")):  # the settings may change until the first part is written
        return None
    with explain_errors(f"Cannot read {folder / 'settings.json'}", "Remove its folder to begin anew.", BAD_JSON):
        begun = _IN_VERSION_1 | json.loads((folder / "settings.json").read_text())
    if (version := begun.pop("version")) > _VERSION:
        raise UserError(f"{folder} was begun by a later version of shardtune. Use that, or remove that folder.")
    if changed := [name for name in begun if settings.get(name) != begun[name]]:
        raise UserError(f"{folder} was begun with another {changed[0]}. Change it back, or remove that folder.")
    return int(version)


def _join_parts(parts: list[Path], output: Path, key: str | None) -> int:
    """Return the number of rows."""
    with open_atomically(output) as whole:
        if key is not None:
            content = b"".join(decrypt_bytes(path.read_bytes(), key, str(path)) for path in parts)
            whole.write(encrypt_bytes(content, key))
            return content.count(b"\n")
        num_rows = 0
        for path in parts:
            whole.write(content := path.read_bytes())
            num_rows += content.count(b"\n")
        return num_rows
