"""Time sft.py and TRL's SFTTrainer on questions about pictures, alternately, on the CPU in one process each.

    make bench DATA=FOLDER
    python -m benchmarks.images FOLDER --pictures 32 --steps 2 --repeats 1 --results results.json

Both train a LoRA on the text model, in fp32, with one tile a picture, and the same labels and rows in each step.
sft.py starts with an empty cache, and runs two whole epochs. TRL keeps nothing from one step to the next, so it runs
only the first --steps, and the two are compared by the row. With fewer --pictures, more of a step's rows share one,
which favours sft.py: the table says how many. With --results, a command that was stopped goes on where it was.
On two cores, the second command takes about eight minutes, and each repeat of the whole file about twenty.
"""

import argparse
import contextlib
import dataclasses
import io
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import peft
import torch
import transformers
from trl import SFTConfig, SFTTrainer

from benchmarks.against_trl import (
    BATCH,
    LEAN,
    RANK,
    SEED,
    Job,
    Result,
    Runs,
    require_same_loss,
    run_ours,
    time_trainer,
    with_head_on_labels,
)
from benchmarks.comparing import start_comparison
from benchmarks.harness import print_row
from benchmarks.workloads import write_rows
from shardtune.model.load import override_config

Row = dict[str, str]
ONE_TILE = {"do_image_splitting": False, "size": {"longest_edge": 512}}
# It refuses packing and padding-free batches of images, and the rows are all about as long.
CANDIDATES = {f"batch {size}": LEAN | {"per_device_train_batch_size": size} for size in (1, 2, 4)}


class ImageJob(Job):
    @property
    def overrides(self) -> dict[str, int]:
        names = ("text_config.num_hidden_layers", "vision_config.num_hidden_layers")
        return dict.fromkeys(names, self.num_layers) if self.num_layers else {}

    def load_for_trl(self) -> Any:
        config = override_config(transformers.AutoConfig.from_pretrained(self.model), self.overrides)
        return transformers.AutoModelForImageTextToText.from_pretrained(self.model, config=config, dtype=torch.float32)

    def list_steps(self, epoch: int = 0) -> list[list[Row]]:
        """Return the rows of each step, as sft.py shuffles them."""
        rows = [json.loads(line) for line in self.rows.read_bytes().splitlines()]
        rows = [rows[number] for number in np.random.RandomState([SEED, epoch]).permutation(len(rows))]
        return [rows[start : start + self.batch] for start in range(0, len(rows), self.batch)]


def read_questions(data: Path) -> list[list[Row]]:
    """Return each picture's rows. The pictures are shuffled, since the file's first have more questions than most."""
    folder, by_picture = (data / "vqa_rad").resolve(), dict[str, list[Row]]()
    for row in map(json.loads, (folder / "questions.jsonl").read_bytes().splitlines()):
        own = {"image": str(folder / row["image"]), "question": row["question"], "answer": str(row["answer"])}
        by_picture.setdefault(row["image"], []).append(own)
    groups = list(by_picture.values())
    return [groups[number] for number in np.random.RandomState(SEED).permutation(len(groups))]


def run_sft(job: Job, settings: dict[str, Any]) -> Result:
    with tempfile.TemporaryDirectory() as cache:
        return run_ours(job, {"processor_kwargs": ONE_TILE, "cache_dir": cache} | settings)


@with_head_on_labels
def run_sft_trainer(job: ImageJob, settings: dict[str, Any]) -> Result:
    processor: Any = transformers.AutoProcessor.from_pretrained(job.model, **ONE_TILE)

    def render(row: Row) -> Row:
        """From messages, TRL would also train on the newline after the turn's end."""
        question = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": row["question"]}]}
        answer = {"role": "assistant", "content": [{"type": "text", "text": row["answer"]}]}
        prompt = processor.apply_chat_template([question], add_generation_prompt=True)
        completion = processor.apply_chat_template([question, answer]).removeprefix(prompt).removesuffix("\n")
        return {"image": row["image"], "prompt": prompt, "completion": completion}

    rows = datasets.Dataset.from_list([render(row) for step in job.list_steps() for row in step])
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        adapter = peft.LoraConfig(r=RANK, lora_alpha=32, target_modules=r".*\.text_model\..*_proj")
        trainer = SFTTrainer(
            job.load_for_trl(), SFTConfig(folder, **job.configure_trl(settings)), processing_class=processor,
            train_dataset=rows.cast_column("image", datasets.Image()), peft_config=adapter,
        )  # fmt: skip
        return time_trainer(trainer, job, time.perf_counter())


def find_best(job: Job, stored: Runs) -> str:
    fitting = {name: own for name, own in CANDIDATES.items() if job.batch % own["per_device_train_batch_size"] == 0}
    seconds = {name: stored.take(run_sft_trainer, job, settings).seconds for name, settings in fitting.items()}
    print("TRL's trial seconds:", {name: round(value, 1) for name, value in seconds.items()}, file=sys.stderr)
    return min(seconds, key=seconds.__getitem__)


def compare(job: ImageJob, epochs: list[str], best: str, num_steps: int, num_repeats: int, stored: Runs) -> None:
    """Print a line for each of the `epochs`, which are named."""
    ours, theirs, steps = [], [], job.list_steps()
    for repeat in range(num_repeats):
        ours.append(stored.take(run_sft, job, {"num_train_epochs": len(epochs)}, repeat))
        settings = CANDIDATES[best] | {"max_steps": min(num_steps, len(steps))}
        theirs.append(stored.take(run_sft_trainer, job, settings, repeat))
        require_same_loss(ours[-1], theirs[-1], best, 1)  # the adapters start from different random numbers
    num_rows = sum(map(len, steps))
    their_pace = statistics.median(run.seconds for run in theirs) / sum(map(len, steps[:num_steps]))
    peaks = [f"{statistics.median(run.peak_bytes for run in side) / 2**30:.2f}" for side in (ours, theirs)]
    for epoch, name in enumerate(epochs):
        pace = (
            statistics.median(np.reshape(run.step_seconds, (len(epochs), -1))[epoch].sum() for run in ours) / num_rows
        )
        sharing = num_rows / sum(len({row["image"] for row in step}) for step in job.list_steps(epoch))
        cells = (sharing, pace, their_pace, their_pace / pace)
        print_row(name, num_rows, *(f"{cell:.2f}" for cell in cells), *peaks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds vqa_rad/")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--pictures", type=int, help="in the epochs, with all their questions (default: the file's)")
    parser.add_argument("--steps", type=int, default=3, help="of TRL, and of both with one question a picture")
    parser.add_argument("--batch", type=int, default=BATCH, help="rows in a step")
    options = start_comparison(parser, CANDIDATES, trial_layers=1)
    groups, stored = read_questions(options.data), Runs(options.results)
    with tempfile.TemporaryDirectory() as folder:
        job = ImageJob(options.model, Path(folder) / "rows.jsonl", "auto", True, options.layers, options.batch)
        write_rows([rows[0] for rows in groups[: job.batch]], job.rows)
        best = options.best or find_best(dataclasses.replace(job, num_layers=options.trial_layers), stored)
        titles = ("rows", "rows a picture in a step", "seconds a row", f"TRL's, {best}", "speed", "peak GiB", "TRL's")
        print_row("case", *titles, is_header=True)
        write_rows([rows[0] for rows in groups[: options.steps * job.batch]], job.rows)
        compare(job, ["one question a picture"], best, options.steps, options.repeats, stored)
        chosen = groups[: options.pictures]
        write_rows([row for rows in chosen for row in rows], job.rows)
        first = f"{statistics.mean(map(len, chosen)):.1f} questions a picture, first epoch"
        compare(job, [first, "second epoch"], best, options.steps, options.repeats, stored)


if __name__ == "__main__":
    main()
