"""Train a step of every causal language model in transformers, tiny, and compare it with the plain forward.

Then do the same on pictures for every image-text model, as images/FAMILY, with all weights training.

    python -m benchmarks.families [FAMILY ...] [--results FILE]

Each family's result is added to the file, and a family that is already there is run again only if it is named.
The exit status is 1 if any is wrong or crashes, or if under 85% share prefixes on text.
"""

import argparse
import collections
import contextlib
import io
import json
import re
import tempfile
import traceback
import warnings
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

import sft
from benchmarks import tiny_images
from benchmarks.harness import print_row, read_metrics, write_byte_tokenizer
from benchmarks.tiny_configs import build_config, build_tiny
from benchmarks.workloads import write_rows
from shardtune.data.processor import Processor
from shardtune.errors import UserError
from shardtune.files.faults import BadRow
from shardtune.model.load import choose_attention, require_encoded_images
from shardtune.model.parts import name_parameters
from shardtune.model.sharding import local_part

_TOLERANCE = 1e-4
_LEAST_SHARING = 0.85
_IMAGES = "images/"
_TEMPLATE = "{% for message in messages %}{{ message.content }}<eos>{% endfor %}"
_PROMPT = "Answer in a few words, and then stop there. "
ROWS = [
    _PROMPT + "Why is ice cold?",
    _PROMPT + "Why do cats purr so?",
    _PROMPT + "Name a tree.",
    "Unrelated text, " * 3,
]


def run_plainly(model: Any, tokenizer: Any) -> tuple[float, dict[str, torch.Tensor]]:
    """Return the mean loss and its gradients, from one row at a time."""
    losses = []
    for text in ROWS:
        ids = torch.tensor([*tokenizer.encode(text), tokenizer.eos_token_id])
        logits = model(input_ids=ids[None], use_cache=False).logits[0]
        losses.append(F.cross_entropy(logits[:-1].float(), ids[1:], reduction="none"))
    return differentiate(model, losses)


def differentiate(model: Any, losses: list[torch.Tensor]) -> tuple[float, dict[str, torch.Tensor]]:
    loss = torch.cat(losses).mean()
    loss.backward()
    return loss.item(), {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def is_causal(model: Any) -> bool:
    """Whether a token's logits are the same without the tokens after it."""
    ids = torch.arange(20, 40)[None]
    with torch.no_grad():
        short, long = (model(input_ids=part, use_cache=False).logits[0, :10] for part in (ids[:, :10], ids))
    return bool((short - long).norm() <= _TOLERANCE * long.norm())


def train(folder: Path, rows: list[dict[str, Any]], more_words: str) -> tuple[Any, float, dict[str, torch.Tensor]]:
    """Run sft.py for one step. Return its path, loss and gradients."""
    build_optimizer, gradients = sft.build_optimizer, {}
    objectives: list[Any] = []

    def record(*_: Any) -> None:
        weights: Any = name_parameters(objectives[0].model).items()
        gradients.update({name: local_part(weight.grad) for name, weight in weights if weight.grad is not None})

    def build_watched(model: Any, options: Any) -> torch.optim.Optimizer:
        objectives.append(model)
        optimizer = build_optimizer(model, options)
        optimizer.register_step_pre_hook(record)
        return optimizer

    write_rows(rows, folder / "rows.jsonl")
    words = f"--model_name_or_path {folder}/model --train_dataset {folder}/rows.jsonl --output_dir {folder}/run"
    words += f" --max_steps 1 --global_batch_size {len(rows)} --max_grad_norm 0 --save_steps 0 --dtype fp32"
    words += f" --report_to none --cpu_threads 1 {more_words}"
    no_curves = mock.patch("shardtune.run.log.draw_curves", return_value=b"")  # they take longer than the step
    with mock.patch.object(sft, "build_optimizer", build_watched), no_curves, tiny_images.lend_pixtral():
        sft.main(words.split())
    return objectives[0].fast_path, read_metrics(folder / "run")[0]["loss"], gradients


def prepare_text(family: str, folder: Path) -> tuple[Any, list[Any], float, dict[str, torch.Tensor]]:
    """Write the model, and return it with its rows and the plain forward's loss and gradients."""
    model = build_tiny(family)
    model.save_pretrained(folder / "model")
    if type(model.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:  # only the whole config loads it
        build_config(family).save_pretrained(folder / "model")
    write_byte_tokenizer(folder / "model")
    (folder / "model/chat_template.jinja").write_text(_TEMPLATE)  # or a run would add tokens for its own
    model = type(model).from_pretrained(folder / "model", attn_implementation=choose_attention(model.config))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "model")
    return model, [{"txt": text} for text in ROWS], *run_plainly(model, tokenizer)


def prepare_images(family: str, folder: Path) -> tuple[Any, list[Any], float, dict[str, torch.Tensor]]:
    """Leave out the row of two pictures where a run would refuse it."""
    config = transformers.CONFIG_MAPPING[family]
    require_encoded_images(transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[config], family)  # as a run would
    processor = tiny_images.save_tiny(family, folder / "model")
    tiny_images.save_pictures(folder)
    model = tiny_images.load_plainly(folder / "model")
    takes_two = Processor.wrap(processor).takes_each_alone
    rows = [row for row in tiny_images.ROWS if takes_two or len(row[1]) < 2]
    losses = tiny_images.compute_losses(model, processor, rows)
    return model, [tiny_images.write_row(*row) for row in rows], *differentiate(model, losses)


def check(family: str) -> tuple[str, str]:
    """Return the outcome, and the reason for it."""
    with tempfile.TemporaryDirectory() as name, contextlib.redirect_stdout(io.StringIO()) as output:
        folder, has_images = Path(name), family.startswith(_IMAGES)
        prepare, words = prepare_text, "--max_length 128 --micro_batch_tokens 272"
        if has_images:
            prepare, words = prepare_images, f"--max_length 8192 --unfrozen_parameters .* --cache_dir {folder}/cache"
        try:
            model, rows, expected_loss, expected = prepare(family.removeprefix(_IMAGES), folder)
        except (UserError, BadRow) as refusal:  # a processor that does not load lacks a package, or was built badly
            return "not built" if str(refusal).startswith("Cannot load") else "refused", str(refusal)
        except Exception as error:
            return "not built", " ".join(f"{type(error).__name__}: {error}".split())[:200]
        try:
            with contextlib.redirect_stderr(output):
                path, loss, gradients = train(folder, rows, words)
        except SystemExit:
            is_right = "Traceback" not in output.getvalue() and (has_images or not is_causal(model))
            return "refused" if is_right else "crashed", output.getvalue().strip().splitlines()[-1]
        except Exception:
            return "crashed", " ".join(traceback.format_exc().splitlines()[-4:])
    errors = [float((gradients.get(name, 0) - gradient).norm()) for name, gradient in expected.items()]
    gradient_error = np.linalg.norm(errors) / np.linalg.norm([float(value.norm()) for value in expected.values()])
    if not (abs(loss / expected_loss - 1) <= _TOLERANCE and gradient_error <= _TOLERANCE):
        return "wrong", f"{path}: loss {loss:.6f} for {expected_loss:.6f}, gradient off by {gradient_error:.1e}"
    reasons = re.findall(r"(?:Turned off|Using) [^:]*: (.*)", output.getvalue())
    if has_images and len(rows) < len(tiny_images.ROWS):
        reasons.append("Rows of several images are refused.")
    return "folded" if path.folded else path.batching, " ".join(dict.fromkeys(reasons))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*")
    parser.add_argument("--results", type=Path, default=Path("outputs/families.json"))
    options = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    options.results.parent.mkdir(parents=True, exist_ok=True)
    results = json.loads(options.results.read_text()) if options.results.exists() else {}
    print_row("family", "path", "why", is_header=True)
    with_images = [_IMAGES + family for family in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES]
    for family in options.families or [*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *with_images]:
        if options.families or family not in results:
            results[family] = check(family)
            options.results.write_text(json.dumps(results, indent=1))
        print_row(family, *results[family])
    counts = collections.Counter(outcome for family, (outcome, _) in results.items() if not family.startswith(_IMAGES))
    on_images = collections.Counter(outcome for outcome, _ in results.values()) - counts
    num_built, num_sharing = counts.total() - counts["not built"], counts["tree"] + counts["folded"]
    print(f"\n{', '.join(f'{count} {outcome}' for outcome, count in counts.most_common())}.")
    print(f"Of the {num_built} built with transformers {transformers.__version__}, {num_sharing} share prefixes.")
    print(f"On images: {', '.join(f'{count} {outcome}' for outcome, count in on_images.most_common()) or 'none'}.")
    counts += on_images
    raise SystemExit(bool(counts["wrong"] or counts["crashed"] or num_sharing < _LEAST_SHARING * num_built))


if __name__ == "__main__":
    main()
