"""The installed command. It stands above the scripts, and nothing imports it."""

import ast
import functools
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from shardtune import __version__
from shardtune.decisions.options import DecideOptions, FreezeDecisionsOptions, InspectDecisionsOptions, ScoreOptions
from shardtune.distillation.options import DistillOptions
from shardtune.drafts.options import DraftOptions, DumpOptions, SpeculateOptions, choose_dump_options
from shardtune.errors import UserError, explain_os_errors
from shardtune.files.other_configs import run_convert
from shardtune.grpo.options import GrpoOptions, InspectPromptsOptions
from shardtune.inference.options import ChatOptions, EvaluateOptions, MergeOptions
from shardtune.inference.regenerate_options import RegenerateOptions
from shardtune.options.config_file import SCRIPTS, adapt_commands, find_folder, find_script, list_presets
from shardtune.options.data import FreezeOptions
from shardtune.options.files import DecryptOptions, EncryptOptions
from shardtune.options.parse import Options, find_flag, parse_command, read_options, run_command
from shardtune.options.training import InspectRunOptions, TrainingOptions
from shardtune.preferences.options import FreezePairsOptions, InspectPairsOptions, PreferenceOptions

# The options of each script, or of each of its commands. Their modules import neither torch nor transformers.
SCRIPT_OPTIONS: dict[str, type[Options]] = {
    "sft": TrainingOptions,
    "dpo": PreferenceOptions,
    "grpo": GrpoOptions,
    "distill": DistillOptions,
    "draft": DraftOptions,
    "decide": DecideOptions,
}
COMMAND_OPTIONS: dict[str, list[type[Options]]] = {
    "infer": [
        ChatOptions, EvaluateOptions, MergeOptions, ScoreOptions, SpeculateOptions, RegenerateOptions, DumpOptions,
    ],
    "mydataset": [InspectRunOptions, FreezeOptions, EncryptOptions, DecryptOptions],
}  # fmt: skip
_FOR_OTHER_ROWS: dict[str, dict[type[Options], type[Options]]] = {
    "--decisions": {InspectRunOptions: InspectDecisionsOptions, FreezeOptions: FreezeDecisionsOptions},
    "--preferences": {InspectRunOptions: InspectPairsOptions, FreezeOptions: FreezePairsOptions},
    "--prompts": {InspectRunOptions: InspectPromptsOptions},
}

_HELP = """Fine-tune language models with PyTorch FSDP2.

    shardtune sft --config demo       fine-tune; on several ranks, torchrun --nproc-per-node 8 -m sft ...
    shardtune dpo --config dpo_demo   tune on preferences
    shardtune grpo ...                train on its own replies, scored by --reward
    shardtune distill ...             teach a small model from a large one
    shardtune draft ...               train a draft model for speculative decoding
    shardtune decide ...              train a scorer that picks among options
    shardtune infer COMMAND ...       chat, evaluate, merge, score, speculate, regenerate, dump
    shardtune data COMMAND ...        inspect, freeze, encrypt, decrypt
    shardtune launch HOW sft ...      torchrun with time to save when stopped: one_node, multi_node, elastic, slurm
    shardtune convert THEIRS.yml      write a config from axolotl's, LLaMA-Factory's or TRL's
    shardtune presets [NAME]          list the names that --config takes, or print one
    shardtune --version

Each takes --help."""
_LAUNCH_HELP = """Run a training script under torchrun, with time to save when it is stopped.

    shardtune launch one_node sft --config lora_8b --train_dataset chats.jsonl
    NNODES=2 NODE_RANK=0 MASTER_ADDR=node0 shardtune launch multi_node sft --config run.yaml
    NNODES=2:4 MASTER_ADDR=node0 shardtune launch elastic sft --config run.yaml
    shardtune launch slurm --nodes 4 --gpus-per-node 8 --time 12:00:00 sft --config run.yaml

NPROC sets the ranks on a node (default: one per GPU)."""


def run_script(name: str, argv: Sequence[str]) -> None:
    spec = importlib.util.find_spec(name)
    answer_early(Path(spec.origin) if spec and spec.origin else find_script(name), argv)
    importlib.import_module(name).main(argv)


def answer_early(script: Path, argv: Sequence[str]) -> None:
    """Exit with the help, or raise a mistake in the options, without the seconds that the script's imports take."""
    sys.argv[0] = str(script)  # which --help goes by
    config = Path(find_flag("config", argv) or "")
    if config.is_fifo() or config.is_char_device():  # it can be read only once
        return
    source = script.read_text("utf-8")
    description = ast.get_docstring(ast.parse(source), clean=False)
    if script.stem in COMMAND_OPTIONS:
        if not argv and script.stem == "mydataset":
            argv = [""]  # it takes a missing command for a mistake
        commands = {cls.command_name: functools.partial(_read_command, cls) for cls in COMMAND_OPTIONS[script.stem]}
        run_command(commands, argv, description)
        if not argv or argv[0] not in commands:  # the help was printed
            raise SystemExit(0)
    elif (cls := SCRIPT_OPTIONS.get(script.stem)) and _parses_with(cls, source):
        read_options(cls, argv, description)


def _parses_with(cls: type[Options], source: str) -> bool:
    """An edited script may have options of its own, which no table knows. It then answers for itself."""
    return bool(re.search(rf"\b{cls.__name__}, argv", source)) and f"class {cls.__name__}" not in source


def _read_command(cls: type[Options], argv: Sequence[str]) -> None:
    if cls is DumpOptions:
        cls = choose_dump_options(argv)
    for flag, classes in _FOR_OTHER_ROWS.items():
        if flag in argv and cls in classes:
            cls, argv = classes[cls], [word for word in argv if word != flag]
    parse_command(cls, argv, read_options)


def launch(how: str, argv: Sequence[str]) -> None:
    """Become a script of launch/. For Slurm, what precedes the command is sbatch's."""
    place = next((place for place, word in enumerate(argv) if word in SCRIPT_OPTIONS), None)
    if place is None and {"-h", "--help"} & set(argv):
        return print(_LAUNCH_HELP)
    if place is None or (place and how != "slurm"):
        raise UserError(f"Name one of {', '.join(SCRIPT_OPTIONS)} after {how}, and then its options.")
    answer_early(find_script(argv[place]), argv[place + 1 :])  # not after a wait in the queue
    folder = find_folder("launch")
    runner = ["sbatch", *argv[:place]] if how == "slurm" else ["bash"]
    words = [*runner, str(folder / f"{how}.sh"), str(find_script(argv[place])), *argv[place + 1 :]]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    with explain_os_errors(words[0], "run", "Launch from a machine that has it."):
        os.execvpe(words[0], words, os.environ | {"PATH": path, "LAUNCH_DIR": str(folder)})


def print_presets(argv: Sequence[str]) -> None:
    texts = {name: adapt_commands(path.read_text("utf-8")) for name, path in list_presets().items()}
    if not argv or argv[0] in ("-h", "--help"):
        print("\n".join(f"{name:<14}{text.splitlines()[0].removeprefix('# ')}" for name, text in texts.items()))
    elif argv[0] in texts:
        print(texts[argv[0]], end="")
    else:
        raise UserError(f"{argv[0]} is none of the presets: {', '.join(texts)}.")


def main(argv: Sequence[object] | None = None) -> None:
    launchers = {how: functools.partial(launch, how) for how in ("one_node", "multi_node", "elastic", "slurm")}
    commands: dict[str, Callable[[Sequence[str]], None]] = {
        **{command: functools.partial(run_script, name) for command, name in SCRIPTS.items()},
        "launch": functools.partial(run_command, launchers, description=_LAUNCH_HELP),
        "convert": functools.partial(run_convert, SCRIPT_OPTIONS),
        "presets": print_presets,
        "--version": lambda _: print(__version__),
    }
    run_command(commands, argv, _HELP)


if __name__ == "__main__":
    main()
