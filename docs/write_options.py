"""Write the tables of docs/options.md and docs/migrating.md from the code: `make docs`."""

import sys
import textwrap
import typing
from pathlib import Path

PAGE = Path(__file__).with_name("options.md")
MIGRATING = PAGE.with_name("migrating.md")
MARK = "<!-- `make docs` writes the rest. -->\n"
sys.path.insert(0, str(PAGE.parent.parent))


def render() -> str:
    from shardtune.decisions.options import DecideOptions, ScoreOptions
    from shardtune.distillation.options import DistillOptions
    from shardtune.drafts.options import DraftOptions, DumpOptions, SpeculateOptions
    from shardtune.inference.options import ChatOptions, EvaluateOptions, MergeOptions, RegenerateOptions
    from shardtune.options.data import DatasetOptions, FreezeOptions, InspectOptions
    from shardtune.options.files import DecryptOptions, EncryptOptions
    from shardtune.options.model import ModelOptions
    from shardtune.options.parse import declared_fields, describe_default, name_type
    from shardtune.options.training import TrainingOptions
    from shardtune.preferences.options import PreferenceOptions

    data, model = declared_fields(DatasetOptions), declared_fields(ModelOptions)
    training, chat = declared_fields(TrainingOptions), declared_fields(ChatOptions)
    sections = [
        ("sft.py: the model", TrainingOptions, list(model)),
        ("sft.py: the data", TrainingOptions, [name for name in data if name not in model]),
        ("sft.py: the run", TrainingOptions, [name for name in training if name not in data | model]),
        ("infer.py chat", ChatOptions, list(chat)),
    ]
    others = {
        "dpo.py": PreferenceOptions, "distill.py": DistillOptions, "draft.py": DraftOptions, "decide.py": DecideOptions,
        "infer.py evaluate": EvaluateOptions, "infer.py merge": MergeOptions, "infer.py score": ScoreOptions,
        "infer.py speculate": SpeculateOptions, "infer.py regenerate": RegenerateOptions, "infer.py dump": DumpOptions,
        "mydataset.py inspect": InspectOptions, "mydataset.py freeze": FreezeOptions,
        "mydataset.py encrypt": EncryptOptions, "mydataset.py decrypt": DecryptOptions,
    }  # fmt: skip

    def describe(cls: typing.Any, name: str) -> tuple[str, ...]:
        spelling, default = "`FILE`" if name == "file" else f"`--{name}`", describe_default(cls, name)
        default = f"`{default}`" if default and name not in cls.varying_defaults else default
        kind = name_type(typing.get_type_hints(cls)[name])
        return spelling, kind, default, declared_fields(cls)[name].metadata["help"]

    for title, cls in others.items():
        above = (TrainingOptions,) if issubclass(cls, TrainingOptions) else (TrainingOptions, ChatOptions)
        known = {describe(earlier, name) for earlier in above for name in declared_fields(earlier)}
        sections.append((title, cls, [name for name in declared_fields(cls) if describe(cls, name) not in known]))
    lines = []
    for title, cls, names in sections:
        lines += [f"\n## {title}\n", "| option | takes | default | meaning |", "|---|---|---|---|"]
        for cells in (describe(cls, name) for name in names):
            lines.append("| " + " | ".join(cell.replace("|", ", ").replace("<", "&lt;") for cell in cells) + " |")
        if title in others and issubclass(cls, TrainingOptions):
            lines.append(
                f"\nIt also takes sft.py's options, except {', '.join(f'`--{name}`' for name in cls.omitted)}."
            )
        elif title in others:
            shared = (f"`--{name}`" for name in declared_fields(cls) if name not in names)
            lines.append(f"\nIt also takes, as above: {', '.join(shared)}.")
    return PAGE.read_text().partition(MARK)[0] + MARK + "\n".join(lines) + "\n"


def render_migrating() -> str:
    from shardtune.options.migrating import table

    def quote(names: typing.Iterable[str], prefix: str = "") -> str:
        return ", ".join(f"`{prefix}{name}`" for name in " ".join(names).split())

    def quote_row(row: table.Row) -> str:
        return quote([*row.trl, *row.axolotl, *row.factory])

    scripts = {name: f" ({script}.py)" for script, names in table.SCRIPT_OPTIONS.items() for name in names.split()}
    meanings = (f"`{name}` {text}." for name, text in table.OTHER_MEANINGS.items() if isinstance(text, str))
    lines = [""]
    for text in (
        f"**The same name, another meaning.** {' '.join(meanings)}",
        f"**Not supported:** {quote_row(table.UNSUPPORTED)}, and any name that is neither here nor ours.",
    ):
        lines += [textwrap.fill(text, 120, break_on_hyphens=False), ""]
    lines += ["| TRL | axolotl | LLaMA-Factory | shardtune |", "|---|---|---|---|"]
    for ours, *theirs in table.COUNTERPARTS:
        lines.append(f"| {' | '.join(map(quote, theirs))} | {quote([ours])}{scripts.get(ours.split()[0], '')} |")
    return MIGRATING.read_text().partition(MARK)[0] + MARK + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
    MIGRATING.write_text(render_migrating())
