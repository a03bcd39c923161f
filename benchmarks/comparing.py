"""The command line that the comparisons with TRL share."""

import argparse
import os
from collections.abc import Collection
from pathlib import Path

import datasets

from shardtune.model.load import quieten_transformers


def start_comparison(
    parser: argparse.ArgumentParser, candidates: Collection[str], trial_layers: int
) -> argparse.Namespace:
    """Parse a benchmark's own options and the shared ones. Keep the process quiet, and on the CPU."""
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--results", type=Path, help="a JSON file that keeps each finished run")
    parser.add_argument("--layers", type=int, help="use only so many layers of the model, and of any tower")
    parser.add_argument("--trial_layers", type=int, default=trial_layers)
    parser.add_argument("--best", choices=candidates, help="TRL's best settings, if an earlier run has found them")
    options = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    quieten_transformers()
    datasets.disable_progress_bars()
    return options
