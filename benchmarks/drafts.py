"""Train drafts on GSM8K for SmolLM2, and measure them on held-out questions.

    python -m benchmarks.drafts FOLDER OUTPUT_FOLDER
    python -m benchmarks.drafts FOLDER OUTPUT_FOLDER --target HuggingFaceTB/SmolLM2-360M-Instruct --runs distilled
    python -m benchmarks.drafts FOLDER OUTPUT_FOLDER --peer    # beside speculators, in `make interop`'s environment

The target rewrites the answers and its states are dumped, once for all runs. A repeated command keeps those and every
finished draft, and only measures again. Decoding is always in fp32, so that greedy text must equal the target's.
"""

import argparse
import contextlib
import importlib
import io
import json
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

import draft
import infer
from benchmarks.harness import print_row, read_metrics, run_apart
from benchmarks.workloads import read_workload, write_rows
from shardtune.data.batching.packing import pack
from shardtune.data.load import load_datasets
from shardtune.drafts.decode import cut_prompt, summarise_rounds
from shardtune.drafts.export import load_draft
from shardtune.drafts.loss import Mix, Teacher, score_prediction
from shardtune.drafts.options import DraftOptions
from shardtune.drafts.rows import DraftBatch, Rows, list_samples
from shardtune.drafts.target import load_served_target, load_target_format
from shardtune.drafts.teachers.dump import Dumps
from shardtune.options.parse import parse_options, spell_options
from shardtune.world import World

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOOKAHEAD, DECODED_TOKENS = 3, 64
BLOCKS = {"block_size": 4, "num_anchors": 32, "draft_layers": 2, "taps": "2,15,27"}
RECIPE = {
    "global_batch_size": 2, "learning_rate": 1e-3, "lr_scheduler_type": "linear", "warmup_ratio": 0.05,
    "acceptance_steps": 0, "save_steps": 0, "report_to": "none", "overwrite_output_dir": True,
}  # fmt: skip
# Far smaller than the methods' defaults, which are for GPUs and hundreds of thousands of rows.
RUNS: dict[str, dict[str, Any]] = {
    "eagle3": {"num_draft_positions": 3, "draft_vocab_size": 4096},
    "dflash": BLOCKS,
    "domino": BLOCKS | {"draft_config": {"gru_hidden_dim": 256, "emb_dim": 64}},
    "eagle": {},
    "medusa": {},
    "standalone": {"method": "standalone", "draft_model_path": "distilbert/distilgpt2", "swap_vocabulary": True,
                   "losses": "soft_ce", "learning_rate": 3e-4},
    "dflash_lora": {"block_size": 4, "lora_dropout": 0, "num_train_epochs": 1},
    "distilled": {"method": "standalone", "draft_model_path": SMALL, "losses": "tvd_ce", "learning_rate": 5e-5,
                  "num_train_epochs": 1, "freeze_embeddings": True},
}  # fmt: skip


# With --peer, both sides get these, which are speculators' ways. Its hard labels are the target's likeliest tokens.
BESIDE_PEER: dict[str, dict[str, Any]] = {
    "eagle3": {"taps": BLOCKS["taps"], "freeze_embeddings": True, "draft_config": {"norm_before_residual": True}},
    "dflash": {"losses": "argmax_ce", "loss_decay_gamma": 2.5},
}


def run_timed(function: Any, *words: str, **settings: Any) -> float:
    started = time.perf_counter()
    run_apart(function, [*words, *spell_options(settings)])
    return (time.perf_counter() - started) / 60


def speculate(settings: dict[str, Any]) -> dict[str, Any]:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        infer.main(["speculate", "--json", *spell_options(settings)])
    return json.loads(output.getvalue())


@torch.no_grad()
def measure_acceptance(options: DraftOptions, held_out: Path, peer: Path | None) -> float:
    """Return the acceptance length of the run's draft, or of the `peer` in its place, on a dump of greedy replies.

    Greedy decoding would write those very replies, so the training pass tells what each round accepts.
    """
    from benchmarks.draft_peer import become_peer

    options = options.replace(train_dataset=(str(held_out),), dtype="fp32")
    target, dumps, world = load_served_target(options), Dumps([held_out]), World()
    own = load_draft(f"{options.output_dir}/final", target)
    own.num_positions, own.settings = LOOKAHEAD, own.settings.replace(num_anchors=None)
    dumps.connect(target, own.taps)
    if peer:
        become_peer(own, torch.load(peer)["weights"])
    rounds = []
    for sample in list_samples(load_datasets(options, load_target_format(options), None, world)[0]):
        rows = Rows(DraftBatch(**vars(pack([sample], "packed")), step=0, progress=1.0), world)
        states = {name: value.float() for name, value in dumps.fetch([sample])[0].items()}
        teacher = Teacher(states, target, rows, Mix({}))
        (guesses,) = own.predict(rows, teacher)
        is_right = np.zeros((len(sample), LOOKAHEAD + 1), dtype=bool)  # by the place of a round's first guess
        is_right[guesses.labels - guesses.depths, guesses.depths] = score_prediction(guesses, teacher)[2]
        place = len(cut_prompt(sample)) + 1
        while place < len(sample):
            rounds.append(int(is_right[place].argmin()))
            place += rounds[-1] + 1
    return summarise_rounds(rounds, LOOKAHEAD)[0]


def train_beside(settings: dict[str, Any], held_out: Path) -> list[tuple[float, float, float]]:
    """Return the seconds, peak GiB and acceptance length of a finished run, and then of the peer's."""
    from benchmarks.draft_peer import train_peer

    options, folder = parse_options(DraftOptions, spell_options(settings)), settings["output_dir"]
    if not (saved := folder.with_name(f"{folder.name}_peer.pt")).exists():
        run_apart(train_peer, options, folder / "final", saved)
    logged, theirs = read_metrics(folder), torch.load(saved, mmap=True)  # or the next fork would hold it
    ours = {"seconds": sum(row["step_seconds"] for row in logged), "peak_bytes": logged[-1]["peak_memory_bytes"]}
    return [
        (costs["seconds"], costs["peak_bytes"] / 2**30, run_apart(measure_acceptance, options, held_out, peer))
        for costs, peer in ((ours, None), (theirs, saved))
    ]


def print_comparison(results: dict[str, np.ndarray]) -> None:
    """Each array is [seeds, trainers, what `train_beside` measures]."""
    print_row("draft", "trainer", "seconds", "speed", "peak GiB", "acceptance length", "over the seeds", is_header=True)
    for name, found in results.items():
        (seconds, peaks, _), lengths = np.median(found, axis=0).T, found[:, :, 2].T
        for side, trainer in enumerate(("shardtune", "speculators")):
            costs = (f"{seconds[side]:.1f}", f"{seconds[1] / seconds[side]:.2f}", f"{peaks[side]:.2f}")
            spread = f"{lengths[side].min():.2f} to {lengths[side].max():.2f}"
            print_row(name, trainer, *costs, f"{lengths[side].mean():.2f}", spread)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with gsm8k_train.jsonl")
    parser.add_argument("output", type=Path)
    parser.add_argument("--target", default=SMALL)
    parser.add_argument("--runs", default=",".join(list(RUNS)[:-1]))
    parser.add_argument(
        "--peer", action="store_true", help="train eagle3 and dflash beside speculators, in place of --runs"
    )
    parser.add_argument("--seeds", type=int, default=3, help="with --peer: runs of each side")
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--reply_tokens", type=int, default=128)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--prompts", type=int, default=16)
    parser.add_argument("--dtype", default="auto", help="for all but decoding; bf16 is faster on some processors")
    options = parser.parse_args()
    folder, rows = options.output, read_workload("unrelated", options.data)
    folder.mkdir(parents=True, exist_ok=True)
    target = {"model_name_or_path": options.target, "dtype": options.dtype}

    def answer_and_dump(questions: Path, prefix: str = "") -> tuple[Path, Path]:
        own, dump = folder / f"{prefix}own.jsonl", folder / f"{prefix}dump"
        if not own.exists():
            settings = {"dataset": questions, "output": own, "max_new_tokens": options.reply_tokens}
            print(f"Regenerating took {run_timed(infer.main, 'regenerate', **target, **settings):.1f} minutes.")
        settings = {"train_dataset": own, "eval_fraction": 0, "taps": BLOCKS["taps"], "output_dir": dump}
        print(f"Dumping took {run_timed(infer.main, 'dump', **target, **settings):.1f} minutes.")
        return own, dump

    own, dump = answer_and_dump(write_rows(rows[: options.rows], folder / "train.jsonl"))
    held_out = write_rows(rows[-options.prompts :], folder / "held_out.jsonl")
    decoding = target | {"dataset": held_out, "dtype": "fp32", "lookahead": LOOKAHEAD, "max_new_tokens": DECODED_TOKENS}

    def report(name: str, path: object, minutes: float) -> None:
        found = run_apart(speculate, decoding | {"draft_model_path": path})
        figures = (f"{found['acceptance_length']:.2f}", f"{found['speedup']:.2f}", f"{minutes:.1f}")
        print_row(name, *figures, found["num_rounds"], found["identical"])

    def train(name: str, changes: dict[str, Any]) -> dict[str, Any]:
        settings: dict[str, Any] = target | RECIPE | {"method": name, "num_train_epochs": options.epochs}
        settings["output_dir"] = folder / name
        settings |= {"train_dataset": own if name == "dflash_lora" else dump} | RUNS[name] | changes
        if not (settings["output_dir"] / "final").exists():
            run_timed(draft.main, **settings)
        return settings

    if options.peer:
        importlib.import_module("benchmarks.draft_peer")  # now, so that both sides' memory includes its imports
        unseen, results = answer_and_dump(held_out, "held_out_")[1], {}
        for name, changes in BESIDE_PEER.items():
            seeds = ({"seed": seed, "output_dir": folder / f"{name}_{seed}"} for seed in range(options.seeds))
            results[name] = np.array([train_beside(train(name, changes | seed), unseen) for seed in seeds])
        return print_comparison(results)
    print_row("draft", "acceptance length", "speed-up", "minutes of training", "rounds", "identical", is_header=True)
    for name in options.runs.split(","):
        train(name, {})
        report(name, folder / name / "final", sum(row["step_seconds"] for row in read_metrics(folder / name)) / 60)
        if name == "distilled":
            report("undistilled", SMALL, 0)


if __name__ == "__main__":
    main()
