"""Summarise metrics.jsonl: the headline metrics, how they moved, and curves.png."""

import collections
import io
import json
from typing import Any

from shardtune.errors import escape_controls
from shardtune.run.evaluation import has_suffix


def pick_headline(row: dict[str, Any]) -> dict[str, float]:
    """Return the evaluation's metrics that are worth a place in the terminal."""
    return {
        name: value
        for name, value in row.items()
        if name.startswith("eval_")
        and isinstance(value, float)
        and not name.endswith(("_chance_accuracy", "_chosen_reward", "_rejected_reward"))
        and has_suffix(name, "loss", "accuracy", "acceptance_length", "reward")
    }


def describe_changes(metrics_jsonl: bytes, exported_step: int | None = None) -> str:
    """Say how each headline metric moved from its first evaluation to its last, those before a resume included."""
    series = collections.defaultdict[str, dict[int, float]](dict)
    for row in (json.loads(line) for line in metrics_jsonl.splitlines() if b'"eval_' in line):
        for name, value in pick_headline(row).items():
            series[name][row["step"]] = value
    lines = []
    for name, values in series.items():
        first, last = min(values), max(values)
        if first < last:
            change = values[last] - values[first]
            verdict = "the same" if not change else "better" if (change < 0) == has_suffix(name, "loss") else "worse"
            line = f"{values[first]:.4f} at step {first} -> {values[last]:.4f} at step {last}, {verdict}"
            if exported_step in values and exported_step != last:
                line += f"; {values[exported_step]:.4f} at step {exported_step}, which is exported"
            lines.append(f"  {name:<{max(map(len, series))}}  {line}")
    if not lines and any(0 not in values for values in series.values()):
        return "One evaluation cannot show a change. --eval_on_start adds one before training."
    return "\n".join(["From the first evaluation to the last:", *lines]) if lines else ""


def draw_curves(metrics_jsonl: bytes) -> bytes:
    from matplotlib.figure import Figure  # slow to import, and only rank 0 needs it
    from matplotlib.ticker import MaxNLocator

    logged = (json.loads(line).items() for line in metrics_jsonl.splitlines())
    rows = [{name: value for name, value in row if isinstance(value, int | float)} for row in logged]
    rows.sort(key=lambda row: row["step"])  # the best step may have been evaluated again
    names = list(dict.fromkeys(name for row in rows for name in row))
    panels = {
        "reward": [name for name in names if "reward" in names and has_suffix(name, "reward")],
        "loss": sorted((name for name in names if has_suffix(name, "loss") and name != "balancing_loss"), key=len),
        "accuracy": sorted((name for name in names if has_suffix(name, "accuracy")), key=len),  # so the colours agree
        "acceptance": [name for name in names if has_suffix(name, "acceptance", "acceptance_length")],
        "learning rate": ["learning_rate"],
        "gradient norm": ["total_grad_norm"],
    }
    panels = {title: series for title, series in panels.items() if series}
    figure = Figure(figsize=(4.2 * len(panels), 3.4), layout="constrained")
    for axes, (title, series) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        for name in series:
            steps = [row["step"] for row in rows if name in row]
            values = [row[name] for row in rows if name in row]
            is_dotted = name.startswith("eval_") or len(steps) == 1
            axes.plot(steps, values, label=name, linewidth=1.2, marker="o" if is_dotted else "", markersize=3)
        axes.set(title=title, xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator(nbins=6, integer=True))
        axes.grid(alpha=0.3)
        if len(series) > 1:
            legend = axes.legend(axes.lines, list(map(escape_controls, series)), fontsize="small")
            legend.set_in_layout(False)  # a long name would squeeze the panel away
            for text in legend.get_texts():
                text.set(parse_math=False, usetex=False)  # a file's name may hold dollar signs
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110)
    return image.getvalue()
