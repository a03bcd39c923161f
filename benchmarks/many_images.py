"""Measure the host's memory while rows with 1,000 and with 10,000 distinct images are opened, and then read.

    python -m benchmarks.many_images

Each figure is from a process of its own: its resident memory above what it held with the processor loaded. `peak` is
over tokenising, and `held` is after opening the cache and reading every row and its image.
"""

import argparse
import io
import json
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pyzipper
from PIL import Image

from benchmarks.harness import print_row, run_apart
from shardtune.data.dataset import SupervisedDataset
from shardtune.data.load import load_datasets
from shardtune.data.tokenizer import ChatFormat, load_chat_format
from shardtune.options.data import DatasetOptions
from shardtune.options.parse import parse_options
from shardtune.world import World

PASSWORD = "benchmark"
KINDS = ("files", "parquet", "encrypted zip")
chat_formats: list[ChatFormat] = []  # which forks inherit


def draw(number: int) -> bytes:
    """28 KB that do not compress."""
    pixels = np.random.default_rng(number).integers(0, 256, (96, 96, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "BMP")
    return file.getvalue()


def write_data(kind: str, count: int, folder: Path) -> Path:
    rows = [{"image": f"{number}.bmp", "question": "What is it?", "answer": "Noise."} for number in range(count)]
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    if kind == "files":
        for number in range(count):
            (folder / f"{number}.bmp").write_bytes(draw(number))
        (path := folder / "rows.jsonl").write_text(lines)
    elif kind == "parquet":  # in one row group, which is the worst case
        table = pa.Table.from_pylist([row | {"image": {"bytes": draw(number)}} for number, row in enumerate(rows)])
        pq.write_table(table, path := folder / "rows.parquet")
    else:
        with pyzipper.AESZipFile(path := folder / "rows.zip", "w", encryption=pyzipper.WZ_AES) as archive:
            archive.setpassword(PASSWORD.encode())
            archive.writestr("rows.jsonl", lines)
            for number in range(count):
                archive.writestr(f"{number}.bmp", draw(number))
    return path


def read_megabytes(name: str) -> float:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[name].split()[0]) / 1000


def measure(options: DatasetOptions, is_cached: bool) -> float:
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = read_megabytes("VmRSS")
    rows, _ = load_datasets(options, chat_formats[0], PASSWORD, World())
    assert isinstance(rows, SupervisedDataset)
    if not is_cached:
        return read_megabytes("VmHWM") - before
    for row in range(len(rows)):
        rows.samples(row)[0].pictures[0].open()
    return read_megabytes("VmRSS") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--counts", type=int, nargs="+", default=[1_000, 10_000])
    parser.add_argument("--kinds", nargs="+", default=KINDS, choices=KINDS)
    arguments = parser.parse_args()
    flags = ["--num_proc", "1", "--processor_kwargs", "do_image_splitting=false"]
    chat_formats.append(load_chat_format(arguments.model, parse_options(DatasetOptions, [*flags, "--train_dataset=."])))
    chat_formats[0].processor.lay_out(96, 96)
    assert chat_formats[0].cache_key  # computed once, before the forks
    print_row("images in", "images", "peak, MB", "held, MB", is_header=True)
    for kind in arguments.kinds:
        for count in arguments.counts:
            with tempfile.TemporaryDirectory() as folder:
                path = run_apart(write_data, kind, count, Path(folder))
                options = parse_options(DatasetOptions, [*flags, f"--train_dataset={path}", f"--cache_dir={folder}/c"])
                peak, held = (run_apart(measure, options, is_cached) for is_cached in (False, True))
            print_row(kind, f"{count:,}", round(peak), round(held))


if __name__ == "__main__":
    main()
