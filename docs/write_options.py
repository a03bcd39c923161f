"""Write the tables of docs/options.md from the options' declarations: `make docs`."""

import dataclasses
import sys
import typing
from pathlib import Path

PAGE = Path(__file__).with_name("options.md")
MARK = "<!-- `make docs` writes the rest. -->\n"
sys.path.insert(0, str(PAGE.parent.parent))


def render() -> str:
    from infer import ChatOptions
    from shardtune.cli import declared_fields, name_type
    from shardtune.data.options import DatasetOptions
    from shardtune.decisions.commands import ScoreOptions
    from shardtune.decisions.options import DecideOptions
    from shardtune.drafts.options import DraftOptions
    from shardtune.drafts.speculate import SpeculateOptions
    from shardtune.drafts.teachers.command import DumpOptions
    from shardtune.models.options import ModelOptions
    from shardtune.run.options import TrainingOptions
    from shardtune.serving.regenerate import RegenerateOptions

    data, model = declared_fields(DatasetOptions), declared_fields(ModelOptions)
    training, chat = declared_fields(TrainingOptions), declared_fields(ChatOptions)
    sections = [
        ("sft.py: the model", TrainingOptions, list(model)),
        ("sft.py: the data", TrainingOptions, [name for name in data if name not in model]),
        ("sft.py: the run", TrainingOptions, [name for name in training if name not in data | model]),
        ("infer.py chat", ChatOptions, list(chat)),
    ]
    others = {
        "draft.py": DraftOptions, "decide.py": DecideOptions, "infer.py score": ScoreOptions,
        "infer.py speculate": SpeculateOptions, "infer.py regenerate": RegenerateOptions, "infer.py dump": DumpOptions,
    }  # fmt: skip
    known = {(name, field.metadata["help"]) for fields in (training, chat) for name, field in fields.items()}
    for title, cls in others.items():
        own = [name for name, field in declared_fields(cls).items() if (name, field.metadata["help"]) not in known]
        sections.append((title, cls, own))
    lines = []
    for title, cls, names in sections:
        lines += [f"\n## {title}\n", "| option | takes | default | meaning |", "|---|---|---|---|"]
        fields, hints = declared_fields(cls), typing.get_type_hints(cls)
        for name in names:
            default = fields[name].default
            is_shown = default not in (None, (), dataclasses.MISSING) and default is not False
            cells = [f"`--{name}`", name_type(hints[name]), f"`{default}`" * is_shown, fields[name].metadata["help"]]
            lines.append("| " + " | ".join(cell.replace("|", ", ").replace("<", "&lt;") for cell in cells) + " |")
        if cls in (DraftOptions, DecideOptions):
            lines.append(
                f"\nIt also takes sft.py's options, except {', '.join(f'`--{name}`' for name in cls.omitted)}."
            )
        elif title in others:
            shared = (f"`--{name}`" for name in fields if name not in names)
            lines.append(f"\nIt also takes, as above: {', '.join(shared)}.")
    return PAGE.read_text().partition(MARK)[0] + MARK + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
