"""Time the preparation of a chat file, and measure its heap, against TRL's SFTTrainer on the same file.

    python benchmarks/prepare_data.py
    python benchmarks/prepare_data.py --rows 5000,20000 --repeats 3

Needs Linux, trl and datasets. Each measurement is a new process with an empty cache; the two programs alternate.
Both get the SmolLM2 tokenizer and the same number of processes, and imports are not timed. The heap is the peak
anonymous memory of the process and its workers, summed, so pages that they share count several times.
"""

import argparse
import contextlib
import importlib.metadata
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

_WORDS = "the of order parcel refund account card late where when please thanks sent today cannot open bank".split()  # noqa: SIM905
_MAX_LENGTH = 1024


def write_chats(path: Path, num_rows: int) -> None:
    generator = random.Random(0)
    with path.open("w") as file:
        for row in range(num_rows):
            question, answer = (" ".join(generator.choices(_WORDS, k=generator.randint(4, 12))) for _ in range(2))
            messages = [{"role": "user", "content": f"{question} {row}?"}, {"role": "assistant", "content": answer}]
            file.write(json.dumps({"messages": messages}) + "\n")


def time_shardtune(path: str, tokenizer_path: str, folder: str, num_proc: int) -> dict[str, float]:
    from transformers import AutoTokenizer

    from shardtune.data.load import load_datasets
    from shardtune.data.tokenizer import make_chat_format
    from shardtune.options.data import DatasetOptions
    from shardtune.world import World

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_path)
    options = DatasetOptions(
        train_dataset=(path,), eval_fraction=0.01, max_length=_MAX_LENGTH, cache_dir=folder, num_proc=num_proc
    )
    seconds = {}
    for run in ("seconds", "cached_seconds"):
        start = time.perf_counter()
        load_datasets(options, make_chat_format(tokenizer, options), None, World())
        seconds[run] = time.perf_counter() - start
    return seconds


def time_trl(path: str, tokenizer_path: str, folder: str, num_proc: int) -> dict[str, float]:
    """TRL's defaults label every token, which is less work than finding the replies."""
    from datasets import load_dataset
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    trl = importlib.import_module("trl")
    tokenizer, trainer = AutoTokenizer.from_pretrained(tokenizer_path), trl.SFTTrainer
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))
    config = trl.SFTConfig(
        folder, max_length=_MAX_LENGTH, dataset_num_proc=num_proc, use_cpu=True, bf16=False, report_to="none"
    )
    start = time.perf_counter()
    dataset = load_dataset("json", data_files=path, split="train", cache_dir=folder)
    trainer(model, config, train_dataset=dataset, processing_class=tokenizer)
    return {"seconds": time.perf_counter() - start}


PROGRAMS = {"shardtune": time_shardtune, "trl": time_trl}


def measure_heap_bytes(pid: int) -> int:
    """Return the anonymous memory of a process and its workers. Mapped files are not in it."""
    total = 0
    with contextlib.suppress(OSError, IndexError):  # it has just ended
        total += int(Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0]) * 1024
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            total += sum(measure_heap_bytes(int(child)) for child in children.read_text().split())
    return total


def measure(program: str, path: Path, arguments: argparse.Namespace) -> dict[str, float]:
    with tempfile.TemporaryDirectory(dir=path.parent) as folder, tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, __file__, "--tokenizer_path", arguments.tokenizer_path]
        command += ["--num_proc", str(arguments.num_proc), "--measure", program, str(path), folder]
        process, peak_bytes = subprocess.Popen(command, stdout=log, stderr=log), 0
        while process.poll() is None:
            peak_bytes = max(peak_bytes, measure_heap_bytes(process.pid))
            time.sleep(0.02)
        if process.returncode:
            log.seek(0)
            raise SystemExit(f"{program} failed:\n{log.read()[-3000:]}")
        return json.loads(Path(folder, "result.json").read_text()) | {"heap_bytes": peak_bytes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", default="100000,1000000", help="file sizes, comma-separated")
    parser.add_argument("--repeats", type=int, default=1, help="the median is reported")
    parser.add_argument("--tokenizer_path", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--num_proc", type=int, default=len(os.sched_getaffinity(0)), help="for both programs")
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        program, path, folder = arguments.measure
        result = PROGRAMS[program](path, arguments.tokenizer_path, folder, arguments.num_proc)
        Path(folder, "result.json").write_text(json.dumps(result))
        return

    versions = (f"{name} {importlib.metadata.version(name)}" for name in ("transformers", "trl", "datasets"))
    print(f"{arguments.num_proc} processes; {', '.join(versions)}\n")
    print("| rows | program | seconds | µs a row | second run, s | peak heap, MB |\n|---|---|---|---|---|---|")
    sizes, heap_bytes = sorted(map(int, arguments.rows.split(","))), {}
    with tempfile.TemporaryDirectory() as folder:
        for num_rows in sizes:
            write_chats(path := Path(folder, "chats.jsonl"), num_rows)
            runs = [{name: measure(name, path, arguments) for name in PROGRAMS} for _ in range(arguments.repeats)]
            for name in PROGRAMS:
                result = {key: statistics.median(run[name][key] for run in runs) for key in runs[0][name]}
                seconds, heap_bytes[name, num_rows] = result["seconds"], result["heap_bytes"]
                cached = f"{result['cached_seconds']:.1f}" if "cached_seconds" in result else ""
                figures = (
                    f"{seconds:.1f} | {seconds / num_rows * 1e6:.0f} | {cached} | {result['heap_bytes'] / 1e6:.0f}"
                )
                print(f"| {num_rows:,} | {name} | {figures} |", flush=True)
    if sizes[-1] > sizes[0]:
        for name in PROGRAMS:
            growth = (heap_bytes[name, sizes[-1]] - heap_bytes[name, sizes[0]]) / (sizes[-1] - sizes[0])
            print(f"\n{name}: the peak heap grows by {growth:.0f} bytes a row")


if __name__ == "__main__":
    main()
