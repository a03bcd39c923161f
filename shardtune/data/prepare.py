"""Tokenise sources in parallel into a store, unless the cache has it."""

import collections
import contextlib
import gc
import itertools
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import IO

import numpy as np
from tqdm import tqdm

from shardtune import __version__
from shardtune.data.album import Album, AlbumWriter, Copies
from shardtune.data.cache import cache_encrypted, cache_plainly, hold_in_memory, locate_cache
from shardtune.data.encoder import Encoder
from shardtune.data.sample import FlaggedTokens
from shardtune.data.store import VERSION, Mapping, Store, StoreWriter, split_by_size, trim_heap
from shardtune.data.tally import Tally, count_represented
from shardtune.data.tokenizer import RowFormat, hash_json
from shardtune.errors import UserError, escape_controls
from shardtune.files.encryption import derive_secret, verify_members
from shardtune.files.faults import FileChanged, collect_notes, notify
from shardtune.files.image_sources import ImageReader
from shardtune.files.rows import read_every_row
from shardtune.files.sources import Source, hash_source
from shardtune.options.conditions import EXCLUDED
from shardtune.options.data import DataOptions, describe_options
from shardtune.world import count_cores

_CHUNK_BYTES, _IMAGE_BYTES = 1 << 17, 1 << 11
_MIN_PARALLEL_CHUNKS = 4
_MAX_PROCESSES = 16

_Chunk = list[tuple[int, bytes]]  # rows with their numbers, pickled so that their size is known
_Encoded = tuple[FlaggedTokens, list[int], list[int], Tally, list[bytes]]  # tokens, row lengths, origins, pictures
_worker_encoder: list[Encoder] = []  # filled in worker processes only


def prepare_store(
    sources: list[Source],
    hashes: list[str],
    options: DataOptions,
    row_format: RowFormat,
    password: str | None,
    shows_bar: bool,
) -> tuple[Mapping, bool]:
    """Return the tokenised sources, and whether the cache had them. `hashes` are of their content."""
    encoder = row_format.make_encoder(options, sources)
    protected = [source.path for source in sources if source.protected]
    copies, places = find_copies(sources, options, password), _list_places(sources, options.image_folder)
    reader = ImageReader(options.image_folder, password if protected else None)
    if options.takes_images:
        encoder.album = AlbumWriter(row_format.processor, reader, copies)

    def is_current(tokens: Mapping) -> bool:
        store = Store(tokens)
        if store.tally.counts["bad_images"]:  # which may have been mended
            return False
        if store.tally.counts["unseen_images"] and options.takes_images and row_format.processor.exists:
            return False
        if not store.album_lines:
            return True
        is_alike = options.takes_images and row_format.processor.exists and store.places == places
        return is_alike and Album(store.album_lines, row_format.processor, copies).is_current()

    def write(file: IO[bytes]) -> None:
        num_proc = options.num_proc or min(count_cores(), _MAX_PROCESSES)
        try:
            with contextlib.closing(reader):
                _write_store(file, sources, encoder, password, num_proc, shows_bar)
        except UserError:  # a bad row may be only the symptom
            _require_hashes(sources, hashes)
            for path in protected:
                verify_members(path, password)
            raise
        _require_hashes(sources, hashes)

    suffixes = [Path(source.path).suffixes for source in sources]  # they can decide how the bytes are read
    settings = [describe_options(options), options.measures_every_cut]
    settings += [options.find_own(source.path) for source in sources]
    key = hash_json([VERSION, _hash_code(), row_format.cache_key, settings, encoder.key, hashes, suffixes])
    if copies.secret:
        return cache_encrypted(copies.folder, key, copies.secret, write, is_current)
    if encoder.protected:  # a plain table that takes a protected one's labels
        return hold_in_memory(write), False
    return cache_plainly(copies.folder, key, write, is_current)


def find_copies(sources: list[Source], options: DataOptions, password: str | None) -> Copies:
    """Return where the cache keeps the images that these sources hold, with the secret if any is protected."""
    protected = next((source.path for source in sources if source.protected), None)
    return Copies(locate_cache(options.cache_dir), derive_secret(protected, password) if protected else None)


def _list_places(sources: list[Source], image_folder: str | None) -> list[str]:
    """Return all that decides which file the relative path of an image means."""
    paths = [source.files[0] for source in sources] + ([image_folder] if image_folder else [])
    return [os.path.abspath(os.path.expanduser(path)) for path in paths]


def _require_hashes(sources: list[Source], hashes: list[str]) -> None:
    """A file's size and time can miss a change, and the cache would then give its tokens to every later run."""
    for source, before in zip(sources, hashes, strict=True):
        if hash_source(source) != before:
            raise FileChanged(source.path)


def _hash_code() -> str:
    """Any change to the code that reads or labels rows makes a new cache entry."""
    package = Path(__file__).parent.parent
    parts = ("data", "files", "decisions", "drafts", "drafts/teachers", "grpo")
    paths = sorted(path for part in parts for path in package.glob(f"{part}/*.py"))
    paths.append(package / "options/conditions.py")
    return hash_json([__version__, *(path.read_text(encoding="utf-8") for path in paths)])


def _write_store(
    file: IO[bytes], sources: list[Source], encoder: Encoder, password: str | None, num_proc: int, shows_bar: bool
) -> None:
    writer, tally = StoreWriter(file), Tally(paths=[source.path for source in sources])
    rows = _pickle_rows(sources, encoder.options, password)
    chunks, album = split_by_size(enumerate(rows), _weigh_row, _CHUNK_BYTES), set[bytes]()
    hidden = not (shows_bar and sys.stderr.isatty())
    bar = tqdm(desc=f"tokenising {escape_controls(sources[0].name)}", unit=" rows", leave=False, disable=hidden)
    try:
        with bar, collect_notes(tally.notes, tally.private_notes):
            for tokens, lengths, origins, counted, lines in _encode_chunks(chunks, encoder, num_proc):
                writer.add(tokens, lengths, origins)
                tally.add(counted)
                album.update(lines)
                bar.update(counted.counts["read"])
    except UserError:
        for note in tally.list_notes(encoder.options.where):  # a wrong guess may be the cause
            notify(note)
        raise
    writer.finish(tally, album, _list_places(sources, encoder.options.image_folder))


def _weigh_row(numbered: tuple[int, bytes]) -> int:
    """A row that names an image is short, and yet takes as long as a long text."""
    return len(numbered[1]) + (_IMAGE_BYTES if b"image" in numbered[1] else 0)


def _pickle_rows(sources: list[Source], options: DataOptions, password: str | None) -> Iterator[bytes]:
    for source in sources:
        for row in read_every_row(source, options, password):
            yield pickle.dumps(row)
            if row.error not in (None, EXCLUDED) and not options.skip_bad_rows:
                return  # it ends the run, and the next may be far away


def _encode_chunks(chunks: Iterator[_Chunk], encoder: Encoder, num_proc: int) -> Iterable[_Encoded]:
    """Yield results in order, with few chunks in flight so that memory stays bounded."""
    head = list(itertools.islice(chunks, _MIN_PARALLEL_CHUNKS))
    chunks = itertools.chain(head, chunks)
    if num_proc < 2 or len(head) < _MIN_PARALLEL_CHUNKS or multiprocessing.current_process().daemon:
        yield from (_encode_chunk(chunk, encoder) for chunk in chunks)
        return
    yield _encode_chunk(next(chunks), encoder)  # a file of the wrong layout fails before any worker starts
    # Forked workers inherit the encoder and start at once. Rows reach them through pipes, never through files.
    pool = ProcessPoolExecutor(num_proc, multiprocessing.get_context("fork"), _start_worker, (encoder, os.getpid()))
    pending: collections.deque[Future[_Encoded]] = collections.deque()
    try:
        with _lighten_heap():
            for chunk in chunks:
                pending.append(pool.submit(_encode_in_worker, chunk))
                if len(pending) > 2 * num_proc:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
    except BrokenProcessPool:
        raise UserError("A tokenising process was killed, perhaps for lack of memory. Lower --num_proc.") from None
    finally:
        pool.shutdown(cancel_futures=True)


@contextlib.contextmanager
def _lighten_heap() -> Iterator[None]:
    """Forked workers share this process's heap, and each page that any of them writes to is copied."""
    trim_heap()  # of what loading the tokenizer left free
    was_frozen = gc.get_freeze_count() > 0
    gc.freeze()  # a collection writes to every object
    try:
        yield
    finally:
        if not was_frozen:
            gc.unfreeze()


def _start_worker(encoder: Encoder, parent: int) -> None:
    def end_with_parent() -> None:  # an orphan would wait for work forever
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=end_with_parent, daemon=True).start()
    _worker_encoder.append(encoder)


def _encode_in_worker(chunk: _Chunk) -> _Encoded:
    with ThreadPoolExecutor(1) as thread:  # it allocates from an arena of its own, not from the shared heap's gaps
        return thread.submit(_encode_chunk, chunk, _worker_encoder[0]).result()


def _encode_chunk(chunk: _Chunk, encoder: Encoder) -> _Encoded:
    tally = Tally()
    tokens: list[int] = []
    lengths, origins = [], []
    with collect_notes(tally.notes, tally.private_notes):
        for origin, row in chunk:
            neighbours = (pickle.loads(other) for _, other in chunk)
            num_represented = 1 if encoder.options.measures_every_cut else count_represented(origin)
            for piece in encoder.encode_row(pickle.loads(row), tally, neighbours, num_represented):
                tokens += piece
                lengths.append(len(piece))
                origins.append(origin)
    album_lines = encoder.album.take_lines() if encoder.album else []
    return np.array(tokens, dtype=np.uint32), lengths, origins, tally, album_lines
