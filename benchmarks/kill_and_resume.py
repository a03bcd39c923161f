"""Kill ranks and launchers at seeded random moments, damage files, resume, and compare with an unbroken run.

    python -m benchmarks.kill_and_resume --kills 200

Two ranks fine-tune a tiny random model with dropout, saving every third step. Half of the kills wait for a
checkpoint to be half written. After most kills a file is damaged, as a rule in the newest checkpoint. A run must end
identical to the unbroken one, or with a clear error and its folder as it was. Needs Linux.
"""

import argparse
import collections
import contextlib
import dataclasses
import json
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from subprocess import DEVNULL, Popen

import psutil
import torch
import transformers

from benchmarks.harness import read_metrics, write_byte_tokenizer
from shardtune.options.parse import spell_options
from shardtune.run.checkpoints.disk import list_checkpoints

ROOT = Path(__file__).resolve().parent.parent
VICTIMS = ("rank 0", "rank 1", "launcher")
DAMAGE = ("flipped bit", "zeros", "cut short", "removed")


@dataclasses.dataclass(frozen=True)
class Kill:
    victim: str
    is_in_save: bool  # a half-written checkpoint was on the disk at that moment


@dataclasses.dataclass
class Report:
    kills: list[Kill] = dataclasses.field(default_factory=list)
    damage: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    refusals: list[str] = dataclasses.field(default_factory=list)
    num_runs: int = 0
    num_identical: int = 0


class Refused(Exception):
    """The run would not start, and said why."""


def write_model(folder: Path) -> None:
    write_byte_tokenizer(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=257, attention_dropout=0.1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def launch(model: Path, output: Path, num_steps: int) -> Popen[bytes]:
    options = {
        "model_name_or_path": model, "train_dataset": ROOT / "examples/captain_train.jsonl", "output_dir": output,
        "cache_dir": model.parent / "cache", "max_steps": num_steps, "num_train_epochs": 99, "global_batch_size": 5,
        "save_steps": 3, "save_total_limit": 3, "learning_rate": 1e-3, "lr_scheduler_type": "cosine",
        "report_to": "none", "resume": True,
    }  # fmt: skip
    command = [ROOT / "launch/one_node.sh", ROOT / "sft.py", *spell_options(options)]
    variables = os.environ | {"NPROC": "2", "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with (model.parent / "log").open("wb") as log:
        return Popen(list(map(str, command)), env=variables, stdin=DEVNULL, stdout=log, stderr=log)


def read_files(output: Path) -> dict[Path, bytes]:
    return {path: path.read_bytes() for path in output.rglob("*") if path.is_file()}


def explain_end(model: Path, output: Path, before: dict[Path, bytes]) -> Exception:
    log = (model.parent / "log").read_text()
    errors = [line for line in log.splitlines() if line.startswith("error: ")]
    if len(errors) == 1 and "damaged" in errors[0] and "Traceback" not in log and read_files(output) == before:
        return Refused(errors[0])
    return RuntimeError(f"The run ended too soon:\n{log}")


def damage(path: Path, kind: str, generator: random.Random) -> None:
    content = bytearray(path.read_bytes())
    place = generator.randrange(len(content))
    if kind == "flipped bit":
        content[place] ^= 1 << generator.randrange(8)
    elif kind == "zeros":
        content[place : place + 4096] = bytes(len(content[place : place + 4096]))
    path.unlink()
    if kind != "removed":
        path.write_bytes(content[:place] if kind == "cut short" else content)


def damage_once(model: Path, output: Path, generator: random.Random) -> str:
    newest = [path / "state" for path in list_checkpoints(output).values()][:-1][:1]  # unless it is the only one
    folders = generator.choices([newest, [output], [model.parent / "cache"], []], weights=[6, 2, 1, 1])[0]
    files = sorted(path for folder in folders for path in folder.rglob("*") if path.is_file() and path.stat().st_size)
    if not files:
        return "none"
    damage(generator.choice(files), kind := generator.choices(DAMAGE, weights=[4, 4, 1, 1])[0], generator)
    return kind


def read_result(model: Path, output: Path, num_steps: int) -> tuple[bytes, list[float]]:
    """Run to the end, and return the exported weights and every step's loss."""
    before = read_files(output)
    if launch(model, output, num_steps).wait() != 0:
        raise explain_end(model, output, before)
    losses = [row["loss"] for row in read_metrics(output)]
    return (output / "final/model.safetensors").read_bytes(), losses


def list_ranks(launcher_pid: int) -> list[psutil.Process]:
    """torchrun starts them in order."""
    return sorted(psutil.Process(launcher_pid).children(), key=lambda child: (child.create_time(), child.pid))


def kill_once(model: Path, output: Path, num_steps: int, victim: str, generator: random.Random) -> Kill:
    progress = output / "progress.json"
    progress.unlink(missing_ok=True)
    before, launcher = read_files(output), launch(model, output, num_steps)

    def wait_for(condition: Callable[[], object]) -> None:
        while not condition():
            if launcher.poll() is not None:
                raise explain_end(model, output, before)
            time.sleep(0.002)

    def read_step() -> int:
        return json.loads(progress.read_text())["step"]

    def is_saving() -> bool:
        return any(output.glob(".step_*.partial"))

    wait_for(progress.exists)
    ranks = {f"rank {rank}": child for rank, child in enumerate(list_ranks(launcher.pid))}
    step = read_step() + generator.randrange(6)
    wait_for(lambda: read_step() >= step)
    if generator.random() < 0.5:
        wait_for(is_saving)
    time.sleep(generator.uniform(0, 0.1))
    kill = Kill(victim, is_saving())
    ranks.get(victim, launcher).kill()
    launcher.wait()
    for rank in ranks.values():  # the others must end by themselves
        with contextlib.suppress(psutil.NoSuchProcess):
            deadline = time.monotonic() + 60
            while rank.status() != psutil.STATUS_ZOMBIE:
                if time.monotonic() > deadline:
                    rank.kill()
                    raise RuntimeError(f"A rank outlived the kill of {victim} by a minute.")
                time.sleep(0.05)
    return kill


def run_trials(
    folder: Path, num_kills: int, kills_per_run: int, seed: int, steps_per_kill: int = 8, damages: bool = True
) -> Report:
    generator, report, num_steps = random.Random(seed), Report(), steps_per_kill * kills_per_run
    write_model(model := folder / "model")
    expected = read_result(model, folder / "unbroken", num_steps)
    while len(report.kills) < num_kills:
        output = folder / f"run_{report.num_runs}"
        report.num_runs += 1
        try:
            for _ in range(min(kills_per_run, num_kills - len(report.kills))):
                report.kills.append(kill_once(model, output, num_steps, VICTIMS[len(report.kills) % 3], generator))
                report.damage[damage_once(model, output, generator) if damages else "none"] += 1
            report.num_identical += read_result(model, output, num_steps) == expected
        except Refused as refusal:
            report.refusals.append(str(refusal))
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--kills_per_run", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        report = run_trials(Path(folder), options.kills, options.kills_per_run, options.seed)
    victims = dict(collections.Counter(kill.victim for kill in report.kills))
    print(f"{len(report.kills)} kills {victims}, {sum(kill.is_in_save for kill in report.kills)} inside a save.")
    print(f"Damage after them: {dict(report.damage)}.")
    print(f"{report.num_identical} of {report.num_runs} runs ended with the unbroken run's weights and losses.")
    print(f"{len(report.refusals)} were refused, with nothing overwritten.", *report.refusals, sep="\n")
    sys.exit(report.num_identical + len(report.refusals) != report.num_runs)


if __name__ == "__main__":
    main()
