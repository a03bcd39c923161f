"""Turn what the user typed (a file, folder, glob or Hub name) into sources, which notice if their files change."""

import collections
import dataclasses
import glob
import hashlib
import io
import json
import os
import re
from pathlib import Path
from typing import Any

from shardtune.errors import BAD_JSON, UserError, explain_errors, explain_os_errors
from shardtune.files.archives import HEAD_BYTES
from shardtune.files.encryption import find_protection
from shardtune.files.faults import FileChanged
from shardtune.files.file_names import drop_paperwork, is_data_name, pick_data_files, sort_naturally, split_name
from shardtune.options.names import is_local, suggest_path

_HUB_NAME = re.compile(r"(?P<prefix>hf://)?(?P<name>\w[\w.-]*/[\w.-]+)(#(?P<config>[^@]+))?(@(?P<split>[\w.-]+))?")

# Size and modification time. The inode and its change time are left out: network file systems renumber the one, and a
# chmod or a backup moves the other.
Stamp = tuple[int, int]


def take_stamp(file: str | int) -> Stamp | None:
    """Take a path or a descriptor. Return None if the file is gone."""
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


class SteadyFile(io.FileIO):
    """Raises FileChanged from any read after which the file no longer has this stamp."""

    def __init__(self, path: str, stamp: Stamp | None) -> None:
        if take_stamp(path) != stamp:
            raise FileChanged(path)
        super().__init__(path)
        self._stamp = stamp

    def readinto(self, buffer: Any) -> Any:
        try:
            return super().readinto(buffer)
        finally:  # over NFS, reading a file that was replaced fails
            if take_stamp(self.fileno()) != self._stamp:
                raise FileChanged(self.name)

    read, readall = io.RawIOBase.read, io.RawIOBase.readall  # type: ignore[assignment]  # these go through readinto


@dataclasses.dataclass(frozen=True)
class Source:
    """One file, or one split of a `datasets` dataset, as it was when it was found."""

    name: str  # the stem, without the suffixes of format, compression and encryption
    path: str  # as shown to users
    protected: bool = False
    shards: tuple[str, ...] = ()  # a dataset's Arrow files
    sheet: str | None = None  # of a workbook, if only one is read
    stamps: dict[str, Stamp | None] = dataclasses.field(default_factory=dict, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        self.stamps.update((path, take_stamp(path)) for path in self.files)

    @property
    def files(self) -> tuple[str, ...]:
        return self.shards or (self.path,)

    def open(self, path: str, buffer_bytes: int = HEAD_BYTES) -> "io.BufferedReader[Any]":
        """Open one of `files`. Reading raises FileChanged once it has been written to."""
        return io.BufferedReader(SteadyFile(path, self.stamps[path]), buffer_bytes)

    def require_unchanged(self) -> None:
        for path in self.files:
            if take_stamp(path) != self.stamps[path]:
                raise FileChanged(path)


def find_sources(spec: str) -> list[Source]:
    """Expand one item of a comma-separated list, in an order that is the same on every machine."""
    path = os.path.expanduser(spec)
    if os.path.exists(path):
        return _expand(path)
    book, _, sheet = path.rpartition("@")
    if sheet and os.path.isfile(book):
        return [dataclasses.replace(file, name=f"{file.name}_{sheet}", sheet=sheet) for file in _expand(book)]
    hub = _HUB_NAME.fullmatch(spec)
    if hub and (hub["prefix"] or not (is_data_name(hub["name"]) or is_local(hub["name"]))):
        return [_fetch_from_hub(spec, hub["name"], hub["config"], hub["split"])]
    if "://" in spec:
        raise UserError(f"{spec} is neither a local path nor a Hub name (OWNER/NAME#CONFIG@SPLIT). Download it first.")
    if not re.search(r"[*?\[]", path):
        hint = suggest_path(path) or " Check the path."
        raise UserError(f"{spec or 'An empty path'} does not exist.{hint}")
    matches = sort_naturally(glob.glob(path, recursive=True))
    if not matches:
        raise UserError(f"No file matches {spec}. Check the pattern and the working folder.")
    if path.endswith("**"):  # this matches a folder and then all that is in it
        matches = [match for match in matches if os.path.isdir(match)][:1]
    matches = drop_paperwork(matches, spec) or matches
    _refuse_twins(matches, spec)
    return list(dict.fromkeys(source for match in matches for source in _expand(match)))


def name_sources(sources: list[Source]) -> list[str]:
    """Name each source by its stem. Where stems clash, add folders (a_val, b_val) or, failing that, numbers."""
    names = [source.name for source in sources]
    for stem in set(names):
        clashing = [index for index, source in enumerate(sources) if source.name == stem]
        folders = [Path(os.path.abspath(sources[index].path)).parent.parts[1:] for index in clashing]
        depth = 0
        while len({folder[max(len(folder) - depth, 0) :] for folder in folders}) < len(set(folders)):
            depth += 1
        for index, folder in zip(clashing, folders, strict=True):
            names[index] = "_".join((*folder[max(len(folder) - depth, 0) :], stem))
    counts = collections.Counter(names)
    for index, name in enumerate(names):
        if counts[name] > 1:
            names[index] = next(new for n in range(1, len(names) + 1) if (new := f"{name}_{n}") not in names)
    return names


def hash_source(source: Source) -> str:
    """Return the SHA-256 of the stored bytes: of the ciphertext, for a protected file. A sheet's name counts."""
    digest = hashlib.sha256((source.sheet or "").encode())
    for path in source.files:
        with explain_os_errors(path), source.open(path) as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _expand(path: str) -> list[Source]:
    if os.path.isfile(path):
        return [Source(split_name(path)[0], path, find_protection(path) is not None)]
    if not os.path.isdir(path):
        raise UserError(f"{path} is a pipe, a device or a broken link. Data is read more than once: give a file.")
    if _is_saved_dataset(path):
        return [_open_saved_dataset(path)]
    found = []
    for folder, subfolders, names in os.walk(path, onerror=_refuse_folder, followlinks=True):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        if _is_saved_dataset(folder):
            raise UserError(f"{folder} is a saved dataset inside the folder {path}. Name it by itself.")
        for name in subfolders:
            if Path(folder).resolve().is_relative_to(Path(folder, name).resolve()):
                raise UserError(f"{os.path.join(folder, name)} links to a folder above it. Remove it, or use a glob.")
        found += [os.path.relpath(os.path.join(folder, name), path) for name in names]
    picked = pick_data_files(found, path)
    _refuse_twins(picked, path)
    return [source for name in picked for source in _expand(os.path.join(path, name))]


def _refuse_twins(names: list[str], where: str) -> None:
    """`encrypt` leaves the original beside its result."""
    present = set(names)
    for name in names:
        if name.lower().endswith((".age", ".enc")) and name[:-4] in present:
            raise UserError(f"{where} holds both {name[:-4]} and {name}, so rows would count twice. Remove one.")


def _refuse_folder(error: OSError) -> None:
    raise UserError(f"Cannot read {error.filename}: {error.strerror}.")


def _is_saved_dataset(path: str) -> bool:
    has = {name for name in ("dataset_dict.json", "state.json", "dataset_info.json") if Path(path, name).is_file()}
    return "dataset_dict.json" in has or len(has) == 2


def _open_saved_dataset(path: str) -> Source:
    """Read the layout of `save_to_disk` directly: it needs only Arrow."""
    folder = Path(path)
    name = Path(os.path.abspath(path)).name
    with explain_errors(f"{path} is not a whole saved dataset", "Save it again.", BAD_JSON):
        if (folder / "dataset_dict.json").is_file():
            splits = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
            split = _choose_split(splits, None, path, f"{folder}/SPLIT")
            folder, name = folder / split, f"{name}_{split}"
        entries = json.loads((folder / "state.json").read_bytes())["_data_files"]
        shards = tuple(str(folder / entry["filename"]) for entry in entries)
    if not shards:
        raise UserError(f"{folder} holds no rows. Check the path.")
    return Source(name, str(folder), shards=shards)


def _choose_split(splits: list[str], wanted: str | None, where: str, form: str) -> str:
    split = wanted or (splits[0] if len(splits) == 1 else "train")
    if split not in splits:
        raise UserError(f"{where} has no split {split}, only {', '.join(splits)}. Name one, as in {form}.")
    return split


def _fetch_from_hub(spec: str, name: str, config: str | None, split: str | None) -> Source:
    try:
        import datasets
    except ImportError:
        raise UserError(f"{spec} is no local file. To read it from the Hub, run: pip install datasets") from None
    fix = "Check the path, or the name: OWNER/NAME#CONFIG@SPLIT."
    with explain_errors(f"{spec} is no local file, and loading it from the Hub failed", fix):
        splits = datasets.load_dataset(name, config, keep_in_memory=False)
    whole = f"{name}#{config}" if config else name
    split = _choose_split(list(splits), split, whole, f"{whole}@SPLIT")
    shards = tuple(entry["filename"] for entry in splits[split].cache_files)
    return Source("_".join(filter(None, (name.split("/")[1], config, split))), f"{whole}@{split}", shards=shards)
