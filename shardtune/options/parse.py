"""Fill a dataclass of options from its defaults, a flat YAML file and the command line, in that order."""

import argparse
import copy
import dataclasses
import functools
import inspect
import itertools
import json
import os
import re
import shlex
import sys
import typing
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NoReturn, Self, TypeVar

from shardtune.errors import UserError, exit_on_user_error, explain_errors, say_once, suggest
from shardtune.options.config_file import SCRIPTS, TRUTH, Entry, adapt_commands, name_program, read_config_or_preset
from shardtune.options.hub_adapters import name_adapter
from shardtune.options.review import Review, list_alternatives, name_type

# If only the last of these counted, the others would be lost in silence.
_CUMULATIVE = ("where", "skip_rows", "image", "reward", "reward_weights")


def option(
    default: Any, help: str, *,
    at_least: float | None = None, at_most: float | None = None, above: float | None = None, below: float | None = None,
) -> Any:  # fmt: skip
    """Declare a field of an Options class.

    Its type may be bool, int, float, str, a Literal, tuple[str, ...] (by commas or spaces), dict[str, Any]
    (JSON or key=value pairs), or a union of those and None. A default of dataclasses.MISSING makes it required.
    """
    metadata = {"help": help, "at_least": at_least, "at_most": at_most, "above": above, "below": below}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(kw_only=True)
class Options:
    """The base of every group of options. A script's options inherit from the groups that it uses."""

    omitted: ClassVar[tuple[str, ...]] = ()  # inherited options that make no sense here, and keep their defaults
    rivals: ClassVar[tuple[tuple[str, str], ...]] = ()  # one on the command line unsets the other in a config file
    decided_by: ClassVar[dict[str, str]] = {}  # likewise, but one way: the value on the command line unsets the key
    varying_defaults: ClassVar[dict[str, str]] = {}  # words for those that `check` decides
    first_in_help: ClassVar[tuple[str, ...]] = ()  # after the required ones; by default, those of the class itself
    knows_other_trainers: ClassVar[bool] = False  # whether it takes TRL's names, and explains axolotl's
    command_name: ClassVar[str] = ""  # these two are for `parse_command`
    positional_name: ClassVar[str] = ""

    given: frozenset[str] = frozenset()  # the names that the user set, in the config file or on the command line
    config_file: str | None = None  # what --config named, which is one of the run's inputs
    notes: list[str] = dataclasses.field(default_factory=list)  # from check: what the user set to no effect

    def __setattr__(self, name: str, value: Any) -> None:
        if vars(self).get("_is_frozen"):
            raise dataclasses.FrozenInstanceError(f"Options are frozen. Use options.replace({name}=...) for a copy.")
        super().__setattr__(name, value)

    def replace(self, **changes: Any) -> Self:
        """Return a frozen copy with some values changed."""
        if unknown := changes.keys() - vars(self).keys():
            raise TypeError(f"{type(self).__name__} has no {min(unknown)}.")
        changed = copy.copy(self)
        vars(changed).update(changes, _is_frozen=True)
        return changed

    def check(self) -> None:
        """Refuse combinations that make no sense, and fill in what follows from the rest, before they are frozen.

        An override calls super().check() first.
        """

    def check_with_torch(self) -> None:
        """Follows `check`, with what takes seconds to import. The shardtune command runs `check` before any of that."""


O = TypeVar("O", bound=Options)  # noqa: E741


def declared_fields(cls: type[Options]) -> dict[str, dataclasses.Field[Any]]:
    fields = (field for field in dataclasses.fields(cls) if "help" in field.metadata)
    return {field.name: field for field in fields if field.name not in cls.omitted}


# As a decorator, this would make mypy refuse each caller's class as unhashable.
declared_fields = functools.cache(declared_fields)  # type: ignore[assignment]


def option_values(options: Options) -> dict[str, Any]:
    """Return the options as they read back from JSON, with an adapter from the Hub by its name."""
    values = {name: name_adapter(getattr(options, name)) for name in declared_fields(type(options))}
    return json.loads(json.dumps(values))


def parse_options(
    cls: type[O], argv: Sequence[Any] | None, description: str | None = None, positional: Sequence[str] = ()
) -> O:
    """Build and check `cls`. The fields named in `positional` need no flag."""
    say_once.cache_clear()  # a process may hold several runs
    options = read_options(cls, argv, description, positional)
    options.check_with_torch()
    return options


def parse_command(cls: type[O], argv: Sequence[str], parse: Callable[..., O] = parse_options) -> O:
    """Parse the options of a command of infer.py or mydataset.py. The docstring of `cls` is the command's help."""
    return parse(cls, argv, cls.__doc__, cls.positional_name.split())


def read_options(
    cls: type[O], argv: Sequence[Any] | None, description: str | None = None, positional: Sequence[str] = ()
) -> O:
    """Do all of `parse_options` that needs no torch."""
    fields = declared_fields(cls)
    words = _normalise_flags(argv)
    positional = [name for name in positional if not any(word.split("=")[0] == f"--{name}" for word in words)]
    flags = _read_flags(cls, words, description, positional)
    config = flags.pop("config", None)
    entries = [] if config is None else read_config_or_preset(config)
    beaten = {*flags, *(name for pair in cls.rivals if flags.keys() & pair for name in pair)}
    beaten |= {name for name, flag in cls.decided_by.items() if flag in flags}
    entries = [entry for entry in entries if entry.name not in beaten] + [Entry(*flag) for flag in flags.items()]
    review = Review(entries, fields, typing.get_type_hints(cls), cls.knows_other_trainers)
    if review.mistakes:
        raise review.explain()
    values = review.defaults | review.values
    try:
        if missing := [name for name in fields if name not in values and _is_required(fields[name])]:
            spelling = missing[0].upper() if missing[0] in positional else f"--{missing[0]}"
            raise UserError(f"{spelling} is required: {fields[missing[0]].metadata['help']}")
        options = cls(given=frozenset(review.values), config_file=config, notes=review.notes, **values)
        options.check()
    except UserError as error:
        raise review.explain(then=error) if review.changes else error from None
    if review.changes:
        raise review.explain()
    return options.replace()  # which is frozen


def _is_required(field: dataclasses.Field[Any]) -> bool:
    return field.default is field.default_factory is dataclasses.MISSING


def _build_parser(cls: type[Options], description: str | None, positional: Sequence[str]) -> argparse.ArgumentParser:
    fields, hints = declared_fields(cls), typing.get_type_hints(cls)
    script = Path(sys.argv[0])
    program = name_program(script.stem) if script.stem in SCRIPTS.values() else script.name
    parser = _Parser(
        prog=f"{program} {cls.command_name}".strip(),
        description=description and adapt_commands(inspect.cleandoc(description)),
        usage=" ".join(["%(prog)s", *(name.upper() for name in positional), "[options]"]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
        add_help=False,
    )
    main, others = parser.add_argument_group("main options"), parser.add_argument_group("other options")
    required = [name for name in fields if _is_required(fields[name])]
    first = [name for name in (*required, *(cls.first_in_help or inspect.get_annotations(cls))) if name in fields]
    (main if cls.first_in_help else others).add_argument(
        "--config", metavar="FILE|PRESET", help="a flat YAML file of these options; the command line wins"
    )
    for name in dict.fromkeys([*first, *fields]):
        group, text = main if name in first else others, fields[name].metadata["help"]
        if default := describe_default(cls, name):
            text += f" (default: {default})"
        text = text.replace("%", "%%")
        kinds = [typing.get_origin(kind) or kind for kind in list_alternatives(hints[name])]
        if name in positional:
            main.add_argument(name, nargs="?", metavar=name.upper(), help=text)
        elif bool in kinds or name == "activation_checkpointing":  # which is a switch in transformers
            group.add_argument(f"--{name}", metavar=name_type(hints[name]), help=text, nargs="?", const="true")
        elif tuple in kinds and not positional:  # or the list would take FILE
            action = "extend" if name in _CUMULATIVE else "store"
            group.add_argument(f"--{name}", metavar=("A", "B"), help=text, nargs="+", action=action)
        else:
            action = "append" if name in _CUMULATIVE else "store"
            group.add_argument(f"--{name}", metavar=name_type(hints[name]), help=text, action=action)
    others.add_argument("-h", "--help", action="help", help="show this")
    return parser


def _read_flags(
    cls: type[Options], words: list[str], description: str | None, positional: Sequence[str]
) -> dict[str, str]:
    """Return the command line's values by name, those of unknown flags too."""
    parser, hints = _build_parser(cls, description, positional), typing.get_type_hints(cls)
    known = {*declared_fields(cls), "config", "help"}
    for flag in dict.fromkeys(word.split("=")[0] for word in words if re.match(r"--\w+(=|$)", word)):
        if flag[2:] not in known:
            parser.add_argument(flag, nargs="?" if positional else "*", help=argparse.SUPPRESS)
    if positional:
        for place, (word, following) in enumerate(itertools.pairwise(words.copy())):
            if word.startswith("--") and hints.get(word[2:]) is bool and following.lower() not in TRUTH:
                words[place] += "=true"  # or the switch would take FILE for its value
    namespace, strays = parser.parse_known_args(words)
    if strays:  # never echoed: it may be a password
        raise UserError("An argument belongs to no option. Join several values with commas, and quote globs.")
    return {
        name: value if isinstance(value, str) else ",".join(value or ["true"])
        for name, value in vars(namespace).items()
    }


def is_given(name: str, argv: Sequence[str]) -> bool:
    """Tell whether the command line or its config file sets an option, before the rest is parsed."""
    flag, config = find_flag(name, argv), find_flag("config", argv)
    entries = read_config_or_preset(config) if config else []
    return flag is not None or any(entry.name == name and entry.value is not None for entry in entries)


def find_flag(name: str, argv: Sequence[str]) -> str | None:
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument(f"--{name}")
    return getattr(parser.parse_known_args(_normalise_flags(argv))[0], name)


def run_command(
    commands: Mapping[str, Callable[[Sequence[str]], None]], argv: Sequence[Any] | None, description: str | None
) -> None:
    """Call the command that the first argument names, with the others."""
    with exit_on_user_error():
        name, *arguments = _list_words(argv) or ["--help"]
        if name in ("-h", "--help"):
            print(adapt_commands(description or ""))
        elif name in commands:
            commands[name](arguments)
        else:
            raise UserError(f"Start with a command: {', '.join(commands)}.{suggest(name, commands)}")


def spell_options(values: dict[str, Any]) -> list[str]:
    """Return keyword arguments as a command line, so that a Python caller gets the same checks."""
    return [f"--{name}={_spell_word(value)}" for name, value in values.items() if value is not None]


def _list_words(argv: Sequence[Any] | None) -> list[str]:
    """Return the arguments of a `main` as a shell would have given them."""
    if isinstance(argv, str):
        with explain_errors("The arguments cannot be split", "Give them as a list.", (ValueError,)):
            return shlex.split(argv)
    return [_spell_word(word) for word in (sys.argv[1:] if argv is None else argv)]


def _spell_word(value: Any) -> str:
    if isinstance(value, dict):
        return json.dumps(value, default=_spell_word)
    if isinstance(value, list | tuple):
        return ",".join(map(_spell_word, value))
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, str | typing.SupportsFloat):
        return str(value)
    raise UserError(
        f"An argument is of the type {type(value).__name__}. Give text, a number, a path, or a list or dict of such. "
        "Save a model or a dataset first, and give its path."
    )


def repeat_options(options: Options, *names: str) -> list[str]:
    """Return the words that give another command those of these options that are set and not at their defaults."""
    words = []
    for name, field in declared_fields(type(options)).items():
        if name in names and (value := getattr(options, name)) and value != field.default:
            words += [f"--{name}"] if value is True else [f"--{name}", _spell_word(value)]
    return words


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


def _normalise_flags(argv: Sequence[Any] | None) -> list[str]:
    words = []
    for word in _list_words(argv):
        if word.startswith("--"):
            flag, equals, value = word[2:].partition("=")
            word = f"--{flag.replace('-', '_')}{equals}{value}"
        words.append(word)
    return words


def describe_default(cls: type[Options], name: str) -> str:
    """Return nothing for an option that is off, empty or required."""
    default = declared_fields(cls)[name].default
    is_silent = default is False or default in (dataclasses.MISSING, None, ())
    return cls.varying_defaults.get(name) or ("" if is_silent else str(default))
