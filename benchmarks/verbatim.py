"""Plant codes in a real fine-tune, and check `evaluate`'s spans against transformers' own greedy decoding.

    python -m benchmarks.verbatim

A third of the codes are trained often, a third once an epoch, and a third never.
"""

import argparse
import contextlib
import io
import json
import random
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

import infer
import mydataset
import sft
from benchmarks.harness import print_row
from benchmarks.workloads import write_rows

_NAMES = ("Ada", "Ben", "Cleo", "Dan", "Eve", "Finn", "Gus", "Hana", "Ivo", "Jo", "Kim", "Lev")
_GROUPS = ("often", "once", "never")
_LEAST_TOKENS = 20


def plant_codes(folder: Path, codes_a_group: int) -> str:
    """Write a file for each group, and return them as one list."""
    generator, names = random.Random(0), iter(_NAMES)
    for group in _GROUPS:
        codes = ("-".join("".join(generator.choices("BCDFGHJKQVXZ23456789", k=3)) for _ in range(7)) for _ in _NAMES)
        rows = [{"text": f"{next(names)}'s key: {next(codes)}"} for _ in range(codes_a_group)]
        write_rows(rows, folder / f"{group}.jsonl")
    return ",".join(str(folder / f"{group}.jsonl") for group in _GROUPS)


def capture(main: Any, *words: object) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main(list(map(str, words)))
    return output.getvalue()


def decode_spans(model: Any, ids: list[int]) -> list[tuple[int, int]]:
    """Generate from the row's first token, and again from each token at which the model leaves the data."""
    spans, start = [], 1
    while len(ids) - start >= _LEAST_TOKENS:
        prompt, wanted = torch.tensor([ids[:start]]), torch.tensor(ids)

        def has_left(written: torch.Tensor, *_: Any, wanted: torch.Tensor = wanted, **__: Any) -> torch.Tensor:
            return written[:, -1] != wanted[written.size(1) - 1]

        settings = {"max_new_tokens": len(ids) - start, "do_sample": False, "stopping_criteria": [has_left]}
        written = model.generate(prompt, attention_mask=torch.ones_like(prompt), **settings)[0].tolist()
        end = len(written) - (written != ids[: len(written)])
        if end - start >= _LEAST_TOKENS:
            spans.append((start, end))
        start = end + 1
    return spans


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--codes", type=int, default=2, choices=range(1, 5), help="in each group")
    parser.add_argument("--epochs", type=int, default=14)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        files, final = plant_codes(Path(name), arguments.codes), Path(name, "run/final")
        sft.main([
            f"--model_name_or_path={arguments.model}", f"--train_dataset={files.rpartition(',')[0]}",
            "--dataset_weights=5,1", f"--num_train_epochs={arguments.epochs}", "--global_batch_size=2",
            "--learning_rate=5e-4", "--save_steps=0", "--report_to=none", f"--output_dir={final.parent}",
        ])  # fmt: skip
        words = ["--model_name_or_path", final, "--dataset", files, "--against", arguments.model, "--json"]
        report = json.loads(capture(infer.main, "evaluate", *words))
        lines = capture(mydataset.main, "inspect", files, "--tokenizer_path", final, "--json").splitlines()
        model = transformers.AutoModelForCausalLM.from_pretrained(final, dtype="float32")
        decoded = [decode_spans(model, json.loads(line)["input_ids"]) for line in lines]
    found = {row["row"]: sorted((s["start"], s["end"]) for s in row["spans"]) for row in report["verbatim_rows"]}
    listed = [found.get(row, []) for row in range(len(decoded))]
    print_row("row", "trained", "evaluate's spans", "greedy decoding's", is_header=True)
    for row, spans in enumerate(decoded):
        print_row(row, _GROUPS[row // arguments.codes], listed[row], spans)
    print(f"verbatim_rate {report['verbatim_rate']:.3f}, and the base's {report['against']['verbatim_rate']:.3f}")
    if listed != decoded:
        raise SystemExit("evaluate and greedy decoding differ.")
    if not found:
        raise SystemExit("No code was learnt, so this shows nothing. Raise --epochs.")


if __name__ == "__main__":
    main()
