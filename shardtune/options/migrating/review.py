"""Go through all the options that a user gave, take those that work, and say at once what is wrong with the others."""

import dataclasses
import json
import re
import shlex
from collections.abc import Callable, Collection, Sequence
from typing import Any

from shardtune.errors import UserError, suggest
from shardtune.options.config_file import TRUTH, Entry, name_program
from shardtune.options.migrating import table
from shardtune.options.migrating.advice import Advice, unsupported

_SCRIPT_OF = {name: script for script, names in table.SCRIPT_OPTIONS.items() for name in names.split()}
_SHORT_NAMES = {
    "model": "model_name_or_path",
    "output": "output_dir",
    "lr": "learning_rate",
    "epochs": "num_train_epochs",
}
_OTHER_DEFAULTS = "Defaults differ from other trainers', as in the batch and the schedule: see docs/migrating.md."
_DELETE = "changes nothing: delete it"


class Review:
    """`names` are the command's options, and `convert(name, value)` gives a value its type or raises UserError.

    Other trainers' options are looked up only if the command `knows_other_trainers`.
    """

    def __init__(
        self,
        entries: Sequence[Entry],
        names: Collection[str],
        convert: Callable[[str, Any], Any],
        knows_other_trainers: bool,
    ) -> None:
        self.mistakes: dict[Entry, str] = {}
        self.changes: dict[Entry, str] = {}  # what to do with another trainer's option
        self.defaults: dict[str, Any] = {}  # that TRL's options bring with them
        self.notes: list[str] = []
        self._names, self._convert, self._knows_others = names, convert, knows_other_trainers
        self._written = {entry.name: entry.value for entry in entries}
        self._is_foreign = any(self._look_up(entry) for entry in entries)
        self._set: dict[tuple[bool, str], tuple[Any, Entry]] = {}  # by whether it is a flag, and by name
        self._advised: dict[Entry, Advice] = {}
        self._cautions: list[str] = []

        firsts: dict[tuple[str, str], Entry] = {}
        for entry in entries:
            if firsts.setdefault((entry.path, entry.name), entry) is not entry:
                self.mistakes[entry] = f"{entry.name} is set twice. Keep one."
        for entry in sorted(firsts.values(), key=lambda entry: entry.name not in names):  # ours first, so they stay
            (self._take_ours if entry.name in names else self._take_theirs)(entry)
        for entry in firsts.values() if self._is_foreign and (self._advised or self.changes) else ():
            self._compare_meanings(entry)
        for entry, advice in self._advised.items():
            self._spell_advice(entry, advice)
        self.notes += [_OTHER_DEFAULTS] * self._is_foreign

    @property
    def values(self) -> dict[str, Any]:
        """What the user set, as it will be once the changes are made. The command line wins."""
        return {name: self._set[is_flag, name][0] for is_flag, name in sorted(self._set)}

    def explain(self, then: UserError | None = None) -> UserError:
        """Return the one error. `then` is what would be wrong after the changes."""
        problems = {entry: f"{_spell_name(entry)}: {text}." for entry, text in self.changes.items()} | self.mistakes
        entries = sorted(problems, key=lambda entry: (not entry.path, entry.line))
        if len(entries) == 1 and not then and not self._cautions:
            return UserError(
                f"{entries[0].path}, line {entries[0].line}: " * bool(entries[0].path) + problems[entries[0]]
            )
        lines = [f"Change these options{f' of {entries[0].path}' * bool(entries[0].path)}:"]
        lines += [f"  {f'line {entry.line}: ' * bool(entry.path)}{problems[entry]}" for entry in entries]
        lines += [f"After that: {then}"] * bool(then) + self._cautions
        lines += [_OTHER_DEFAULTS] * self._is_foreign
        return UserError("\n".join(lines))

    def _look_up(self, entry: Entry) -> tuple[Any, bool] | None:
        return table.look_up(entry.name) if self._knows_others and entry.name not in self._names else None

    def _take_ours(self, entry: Entry) -> None:
        try:
            self._set[not entry.path, entry.name] = self._convert(entry.name, entry.value), entry
        except UserError as error:
            how = table.OTHER_VALUES.get(entry.name) if self._knows_others else None
            if how and (advice := table.translate(how, entry.value, self._written)):
                self._follow(entry, advice, is_trl=True)
            elif entry.value is None:
                self.changes[entry] = "has no value: delete it"
            else:
                self.mistakes[entry] = str(error)

    def _take_theirs(self, entry: Entry) -> None:
        found, value = self._look_up(entry), entry.value
        if not found and entry.name.startswith("no_") and value == "true":  # transformers' way to turn a switch off
            found, value = self._look_up(Entry(entry.name[3:], value)), "false"
        if found:
            advice = Advice() if value is None else table.translate(found[0], value, self._written)
            return self._follow(entry, advice or unsupported(), is_trl=found[1])
        prefix = "" if entry.path else "--"
        if entry.name.lower() in ("pass", "password", "passphrase"):
            self.mistakes[entry] = "A password is never an option. Use --askpass, --password_file or the PASS variable."
        elif entry.name == "method":
            self.mistakes[entry] = f"Unknown option {prefix}method. To train a draft, run {name_program('draft')}."
        elif self._knows_others and entry.name in _SCRIPT_OF:
            self._follow(entry, Advice({entry.name: value}), is_trl=False)
        elif (hint := self._suggest(entry.name, prefix)) or not self._is_foreign:
            self.mistakes[entry] = f"Unknown option {prefix}{entry.name}.{hint or ' See --help.'}"
        else:
            self._follow(entry, Advice() if value is None else unsupported(), is_trl=False)

    def _suggest(self, name: str, prefix: str) -> str:
        """Name only what a slip of the finger explains: a like name, or another number, is another option."""
        if _SHORT_NAMES.get(name) in self._names:
            return f" Did you mean {prefix}{_SHORT_NAMES[name]}?"
        digits = re.findall(r"\d", name)
        return suggest(name, (own for own in self._names if re.findall(r"\d", own) == digits), prefix, likeness=0.86)

    def _follow(self, entry: Entry, advice: Advice, is_trl: bool) -> None:
        """Set what the advice sets. Unless it is TRL's and exact, the user is to write that."""
        wanted = {name: value for name, value in advice.settings.items() if name in self._names}
        try:
            values = {name: self._convert(name, value) for name, value in wanted.items()}
        except UserError as error:
            return self._follow(entry, unsupported(str(error).removesuffix(".")), is_trl)
        if advice.settings.keys() - wanted.keys() - _SCRIPT_OF.keys():
            return self._follow(entry, unsupported(), is_trl)
        is_taken, settings = is_trl and advice.is_exact and wanted == advice.settings, dict(advice.settings)
        for name, value in values.items():
            earlier, other = self._set.setdefault((not entry.path, name), (value, entry))
            if other is entry:
                continue
            if earlier in (None, "auto") and earlier != value:
                self._set[not entry.path, name] = value, entry
                if not is_taken:
                    self.changes[other] = f"gives way to {_spell_name(entry)}: delete it"
            elif earlier == value:
                del settings[name]
            else:
                self.mistakes[entry] = f"{_spell_name(entry)} contradicts {_spell_name(other)}. Give one of them."
        if is_taken:
            self.defaults |= {
                name: self._convert(name, v) for name, v in advice.defaults.items() if name in self._names
            }
            self.notes += filter(None, [advice.note])
        else:
            self._advised[entry] = dataclasses.replace(advice, settings=settings)

    def _compare_meanings(self, entry: Entry) -> None:
        how, key = table.OTHER_MEANINGS.get(entry.name), (not entry.path, entry.name)
        if not how or key not in self._set or not TRUTH.get(str(entry.value).lower(), entry.value):
            return
        if isinstance(how, str):
            self._cautions.append(f"Here {_spell_name(entry)} {how}.")
        elif (advice := table.translate(how, entry.value, self._written)) and not advice.is_exact:
            del self._set[key]
            self._follow(entry, advice, is_trl=False)

    def _spell_advice(self, entry: Entry, advice: Advice) -> None:
        settings = dict(advice.settings)
        for name, value in advice.defaults.items():
            if name in self._names and name not in self.values:
                settings[name], self._set[not entry.path, name] = value, (self._convert(name, value), entry)
            elif name not in self._names and name in _SCRIPT_OF and not self._is_advised(name):
                settings[name] = value
        text = advice.verdict or _DELETE
        if settings == {entry.name: entry.value}:
            text = "keep it"
        elif settings:
            text = "replace it with " + " and ".join(f"`{_spell(*item, entry)}`" for item in settings.items())
        for script in {_SCRIPT_OF[name] for name in settings if name not in self._names}:
            text += f", and run {name_program(script)}"
        self.changes[entry] = text + f". {advice.remark}" * bool(advice.remark)

    def _is_advised(self, name: str) -> bool:
        return name in self._written or any(name in advice.settings for advice in self._advised.values())


def _spell_name(entry: Entry) -> str:
    return entry.name if entry.path else f"--{entry.name}"


def _spell(name: str, value: Any, like: Entry) -> str:
    """Write an option for the place where `like` stands."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    if not like.path:
        return f"--{name}" if text == "true" else f"--{name} {shlex.quote(text)}"
    is_plain = not isinstance(value, str) or re.fullmatch(r"[\w./][\w./#@,=+-]*", text)
    return f"{name}: {text if is_plain else json.dumps(text, ensure_ascii=False)}"
