"""Where the scripts and their presets are, and what a user types to run them: a checkout and an install differ."""

import re
import shlex
from pathlib import Path

# By command.
SCRIPTS = {name: name for name in ("sft", "dpo", "distill", "draft", "decide", "infer")} | {"data": "mydataset"}
_PACKAGE = Path(__file__).resolve().parent
_IS_INSTALLED = (_PACKAGE / "configs").is_dir()  # a wheel holds the checkout's folders inside the package


def find_script(name: str) -> Path:
    return _PACKAGE.parent / f"{name}.py"


def find_folder(name: str) -> Path:
    """Return configs, examples or launch."""
    return (_PACKAGE if _IS_INSTALLED else _PACKAGE.parent) / name


def list_presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(find_folder("configs").glob("*.yaml"))}


def shorten(path: Path) -> str:
    """Return the path from the working folder, if it lies within that."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def name_program(script: str) -> str:
    """Return the words that run a script from the working folder."""
    if _IS_INSTALLED:
        return f"shardtune {next(command for command, name in SCRIPTS.items() if name == script)}"
    return f"python {shlex.quote(shorten(find_script(script)))}"


def adapt_commands(text: str) -> str:
    """Rewrite help that shows commands as they are typed in a checkout."""
    scripts = "|".join(SCRIPTS.values())
    if _IS_INSTALLED:
        text = re.sub(rf"(torchrun .*)\b({scripts})\.py", r"\1-m \2", text)
    return re.sub(rf"python ({scripts})\.py", lambda match: name_program(match[1]), text)


def spell_command(command: str, model: Path) -> str:
    """Return what a user types to run a command of infer.py on a model."""
    return f"{name_program('infer')} {command} --model_name_or_path {shlex.quote(str(model))}"
