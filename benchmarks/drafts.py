"""Train drafts on GSM8K for SmolLM2, and measure them on held-out questions.

    python -m benchmarks.drafts FOLDER OUTPUT_FOLDER
    python -m benchmarks.drafts FOLDER OUTPUT_FOLDER --target HuggingFaceTB/SmolLM2-360M-Instruct --runs distilled
    python -m benchmarks.drafts FOLDER OUTPUT_FOLDER --peer    # beside speculators, in `make interop`'s environment

The target rewrites the answers and its states are dumped, once for all runs. A repeated command keeps those and every
finished draft, and only measures again. Decoding is always in fp32, so that greedy text must equal the target's.
"""

import argparse
import contextlib
import dataclasses
import importlib
import io
import json
import time
from pathlib import Path
from typing import Any

import torch

import draft
import infer
from benchmarks.harness import print_row, read_metrics, run_apart
from benchmarks.workloads import read_workload, write_rows
from shardtune.cli import parse_options, spell_options
from shardtune.data.load import load_datasets
from shardtune.drafts.decode import Decoder, cut_prompt, summarise_rounds
from shardtune.drafts.export import load_draft
from shardtune.drafts.options import DraftOptions
from shardtune.drafts.plan import list_samples
from shardtune.drafts.target import load_served_target, load_target_format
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


# With --peer, both sides get these. speculators' hard labels are the target's likeliest tokens.
BESIDE_PEER: dict[str, dict[str, Any]] = {
    "eagle3": {"taps": BLOCKS["taps"]},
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


def measure_acceptance(options: DraftOptions, held_out: Path, peer: Path | None) -> tuple[float, int]:
    """Return the acceptance length of the run's draft, or of the `peer` in its place, and the number of rounds."""
    from benchmarks.draft_peer import become_peer

    options = dataclasses.replace(options, train_dataset=(str(held_out),), dtype="fp32")
    chat_format, target = load_target_format(options), load_served_target(options)
    own = load_draft(f"{options.output_dir}/final", target)
    if peer:
        become_peer(own, torch.load(peer)["weights"])
    decoder = Decoder(target, chat_format.stop_token_ids, DECODED_TOKENS)
    prompts = map(cut_prompt, list_samples(load_datasets(options, chat_format, None, World())[0]))
    rounds = [count for prompt in prompts for count in decoder.decode(prompt, own, LOOKAHEAD)[1]]
    return summarise_rounds(rounds, LOOKAHEAD)[0], len(rounds)


def compare_with_peer(runs: dict[str, dict[str, Any]], held_out: Path) -> None:
    from benchmarks.draft_peer import train_peer

    table = []
    for name, settings in runs.items():
        options, folder = parse_options(DraftOptions, spell_options(settings)), settings["output_dir"]
        if not (saved := folder.with_name(f"{name}_peer.pt")).exists():
            run_apart(train_peer, options, folder / "final", saved)
        logged, theirs = read_metrics(folder), torch.load(saved, mmap=True)  # or the next fork would hold it
        ours = {"seconds": sum(row["step_seconds"] for row in logged), "peak_bytes": logged[-1]["peak_memory_bytes"]}
        for trainer, result, peer in (("shardtune", ours, None), ("speculators", theirs, saved)):
            length, num_rounds = run_apart(measure_acceptance, options, held_out, peer)
            costs = (
                f"{result['seconds']:.1f}",
                f"{theirs['seconds'] / result['seconds']:.2f}",
                f"{result['peak_bytes'] / 2**30:.2f}",
            )
            table.append((name, trainer, len(logged), *costs, f"{length:.2f}", num_rounds))
    print_row(
        "draft", "trainer", "steps", "seconds", "speed", "peak GiB", "acceptance length", "rounds", is_header=True
    )
    for row in table:
        print_row(*row)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with gsm8k_train.jsonl")
    parser.add_argument("output", type=Path)
    parser.add_argument("--target", default=SMALL)
    parser.add_argument("--runs", default=",".join(list(RUNS)[:-1]))
    parser.add_argument(
        "--peer", action="store_true", help="train eagle3 and dflash beside speculators, in place of --runs"
    )
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--reply_tokens", type=int, default=128)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--prompts", type=int, default=16)
    parser.add_argument("--dtype", default="auto", help="for all but decoding; bf16 is faster on some processors")
    options = parser.parse_args()
    folder, rows = options.output, read_workload("unrelated", options.data)
    folder.mkdir(parents=True, exist_ok=True)
    own, dump = folder / "own.jsonl", folder / "dump"
    target = {"model_name_or_path": options.target, "dtype": options.dtype}
    if not own.exists():
        questions = write_rows(rows[: options.rows], folder / "train.jsonl")
        settings = {"dataset": questions, "output": own, "max_new_tokens": options.reply_tokens}
        print(f"Regenerating took {run_timed(infer.main, 'regenerate', **target, **settings):.1f} minutes.")
    settings = {"train_dataset": own, "eval_fraction": 0, "taps": BLOCKS["taps"], "output_dir": dump}
    print(f"Dumping took {run_timed(infer.main, 'dump', **target, **settings):.1f} minutes.")
    held_out = write_rows(rows[-options.prompts :], folder / "held_out.jsonl")
    decoding = target | {"dataset": held_out, "dtype": "fp32", "lookahead": LOOKAHEAD, "max_new_tokens": DECODED_TOKENS}

    def report(name: str, path: object, minutes: float) -> None:
        found = run_apart(speculate, decoding | {"draft_model_path": path})
        figures = (f"{found['acceptance_length']:.2f}", f"{found['speedup']:.2f}", f"{minutes:.1f}")
        print_row(name, *figures, found["num_rounds"], found["identical"])

    def train(name: str, changes: dict[str, Any]) -> dict[str, Any]:
        settings = target | RECIPE | {"method": name, "num_train_epochs": options.epochs, "output_dir": folder / name}
        settings |= {"train_dataset": own if name == "dflash_lora" else dump} | RUNS[name] | changes
        if not (folder / name / "final").exists():
            run_timed(draft.main, **settings)
        return settings

    if options.peer:
        importlib.import_module("benchmarks.draft_peer")  # now, so that both sides' memory includes its imports
        return compare_with_peer({name: train(name, changes) for name, changes in BESIDE_PEER.items()}, held_out)
    print_row("draft", "acceptance length", "speed-up", "minutes of training", "rounds", "identical", is_header=True)
    for name in options.runs.split(","):
        train(name, {})
        report(name, folder / name / "final", sum(row["step_seconds"] for row in read_metrics(folder / name)) / 60)
        if name == "distilled":
            report("undistilled", SMALL, 0)


if __name__ == "__main__":
    main()
