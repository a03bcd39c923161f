"""Measure a node's memory and work while its ranks open an encrypted file, and again from the cache.

    torchrun --nproc-per-node 8 -m benchmarks.protected_data chats.jsonl.age --password_file FILE

It takes the data options of training. Memory is the anonymous proportional set size of the ranks and their children,
above what they held with the tokenizer loaded. Files in memory count once, whole, even while nobody maps them.
"""

import contextlib
import os
import re
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

import sft
from benchmarks.harness import print_row
from shardtune.data.load import ask_password, load_datasets
from shardtune.data.tokenizer import load_chat_format
from shardtune.options.data import DatasetOptions
from shardtune.options.parse import parse_options
from shardtune.world import World


def measure_bytes(ranks: list[int]) -> int:
    num_bytes, in_memory = 0, {}
    for pid in [*ranks, *(child.pid for child in psutil.Process().children())]:
        with contextlib.suppress(OSError, KeyError):  # a worker has just ended
            sizes = dict(re.findall(r"(\w+): +(\d+) kB", Path(f"/proc/{pid}/smaps_rollup").read_text()))
            num_bytes += 1024 * int(sizes["Pss_Anon"])
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if os.readlink(link).startswith("/memfd:"):
                in_memory[link.stat().st_ino] = link.stat().st_size
    return num_bytes + sum(in_memory.values())


@contextlib.contextmanager
def report(name: str, world: World) -> Iterator[None]:
    """Print the block's peak, what it keeps, and all ranks' CPU time without that of the measuring."""
    ranks, is_done, sizes, own_seconds = world.gather(os.getpid()), threading.Event(), [], []

    def watch() -> None:
        while world.is_main and not is_done.wait(0.3):
            sizes.append(measure_bytes(ranks))
        own_seconds.append(time.thread_time())

    baseline = world.broadcast(measure_bytes(ranks) if world.is_main else 0)
    started, watcher = sum(os.times()[:4]), threading.Thread(target=watch, daemon=True)
    watcher.start()
    yield
    is_done.set()
    watcher.join()
    seconds = sum(world.gather(sum(os.times()[:4]) - started - own_seconds[0]))
    if world.is_main:
        sizes.append(measure_bytes(ranks))
        print_row(name, f"{(max(sizes) - baseline) / 1e6:.0f}", f"{(sizes[-1] - baseline) / 1e6:.0f}", f"{seconds:.1f}")


def main() -> None:
    options = parse_options(DatasetOptions, None, __doc__, ["train_dataset"])
    with sft.init_distributed() as world, tempfile.TemporaryDirectory() as folder:
        options = options.replace(cache_dir=world.broadcast(folder))
        chat_format = load_chat_format(options.tokenizer_path or "HuggingFaceTB/SmolLM2-135M-Instruct", options)
        assert chat_format.cache_key  # hashing the tokenizer belongs to the baseline
        if world.is_main:
            print_row("phase", "peak, MB", "kept, MB", "CPU seconds", is_header=True)
        with report("checking the password", world):
            password = ask_password(options, world)
        kept = []
        for name in ("first start", "restart"):
            with report(name, world):
                kept.append(load_datasets(options, chat_format, password, world))
        world.gather(None)


if __name__ == "__main__":
    main()
