"""Go once through the options that a user gave: give each its type, and say at once what is wrong with any."""

import dataclasses
import json
import math
import operator
import re
import shlex
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from shardtune.errors import UserError, suggest
from shardtune.options.config_file import TRUTH, Entry, name_program, parse_scalar, spell_convert
from shardtune.options.other_trainers import OTHER_MEANINGS, OTHER_VALUES, SCRIPT_OF, apply_rule, look_up
from shardtune.options.translations import NOTHING, Advice, unsupported

_SHORT_NAMES = {
    "model": "model_name_or_path",
    "output": "output_dir",
    "lr": "learning_rate",
    "epochs": "num_train_epochs",
}
_OTHER_DEFAULTS = "Defaults differ from other trainers', as in the batch and the schedule: see docs/migrating.md."
_BOUNDS = {"at least": operator.ge, "at most": operator.le, "above": operator.gt, "below": operator.lt}


class Review:
    """`fields` and `hints` are the command's options. Other trainers' are looked up only if it `knows_others`.

    The `convert` command, which `converts`, writes down the values that the advice leads to.
    """

    def __init__(
        self,
        entries: Sequence[Entry],
        fields: Mapping[str, dataclasses.Field[Any]],
        hints: Mapping[str, Any],
        knows_others: bool,
        converts: bool = False,
    ) -> None:
        self.mistakes: dict[Entry, str] = {}
        self.changes: dict[Entry, str] = {}  # what to do with another trainer's option
        self.defaults: dict[str, Any] = {}  # that TRL's options bring with them
        self.notes: list[str] = []
        self._fields, self._hints, self._knows_others = fields, hints, knows_others
        self._written = {entry.name: entry.value for entry in entries}
        self._is_foreign = converts or any(self._look_up(entry.name) for entry in entries)
        self._set: dict[tuple[bool, str], tuple[Any, Entry]] = {}  # by whether it is a flag, and by name
        self.advised: dict[Entry, Advice] = {}
        self._other_defaults = _OTHER_DEFAULTS
        if path := next((entry.path for entry in entries if entry.path and self._look_up(entry.name)), None):
            command = spell_convert(path)
            self._other_defaults = f"Defaults differ between trainers. `{command}` writes our config, with theirs."

        firsts: dict[tuple[str, str], Entry] = {}
        for entry in sorted(entries, key=lambda entry: entry.name not in fields):  # ours first, so that they stay
            if firsts.setdefault((entry.path, entry.name), entry) is not entry:
                self.mistakes[entry] = f"{entry.name} is set twice. Keep one."
            elif entry.name in fields:
                self._take_ours(entry)
            else:
                self._take_theirs(entry)
        # The advice is worded last, since it leaves out what other options already set.
        if self._is_foreign and (converts or self.advised or self.changes):
            for entry in sorted(firsts.values(), key=lambda entry: entry.name == "max_steps"):  # it sets the epochs
                self._compare_meanings(entry)
        for entry, advice in self.advised.items():
            self.changes[entry] = self._word_advice(entry, advice)
        if self._is_foreign:
            self.notes.append(self._other_defaults)

    @property
    def values(self) -> dict[str, Any]:
        """What the user set, as it will be once the changes are made. The command line wins."""
        return {name: self._set[is_flag, name][0] for is_flag, name in sorted(self._set)}

    def explain(self, then: UserError | None = None) -> UserError:
        """Return the one error. `then` is what would be wrong after the changes."""
        problems = {entry: f"{_spell_name(entry)}: {text}." for entry, text in self.changes.items()} | self.mistakes
        entries = sorted(problems, key=lambda entry: (not entry.path, entry.line))
        lines = [f"line {entry.line}: {problems[entry]}" if entry.path else problems[entry] for entry in entries]
        path = entries[0].path
        if len(lines) == 1 and not then and self._other_defaults == _OTHER_DEFAULTS:
            return UserError(f"{path}, {lines[0]}" if path else lines[0])
        title = f"Change these options of {path}:" if path else "Change these options:"
        lines = [title, *(f"  {line}" for line in lines)]
        if then:
            lines.append(f"After that: {then}")
        if self._is_foreign:
            lines.append(self._other_defaults)
        return UserError("\n".join(lines))

    def _look_up(self, name: str) -> tuple[str, Any] | None:
        return look_up(name) if self._knows_others and name not in self._fields else None

    def _convert(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Give the values their types, and leave out the options that this command lacks."""
        known = (name for name in settings if name in self._fields)
        return {name: convert_value(self._fields[name], self._hints[name], settings[name]) for name in known}

    def _take_ours(self, entry: Entry) -> None:
        try:
            value = convert_value(self._fields[entry.name], self._hints[entry.name], entry.value)
            self._set[not entry.path, entry.name] = value, entry
        except UserError as error:
            rule = OTHER_VALUES.get(entry.name) if self._knows_others else None
            if rule and (advice := apply_rule(rule, entry.value, self._written)):
                self._follow(entry, advice, is_trl=True)
            elif entry.value is None:
                self.changes[entry] = "has no value: delete it"
            else:
                self.mistakes[entry] = str(error)

    def _take_theirs(self, entry: Entry) -> None:
        found, value, prefix = self._look_up(entry.name), entry.value, "" if entry.path else "--"
        if not found and entry.name.startswith("no_") and value == "true":  # transformers' way to turn a switch off
            found, value = self._look_up(entry.name.removeprefix("no_")), "false"
        if found:
            trainer, rule = found
            advice = NOTHING if value is None else apply_rule(rule, value, self._written)
            self._follow(entry, advice or unsupported(), is_trl=trainer == "TRL")
        elif entry.name.lower() in ("pass", "password", "passphrase"):
            self.mistakes[entry] = "A password is never an option. Use --askpass, --password_file or the PASS variable."
        elif entry.name == "method":
            self.mistakes[entry] = f"Unknown option {prefix}method. To train a draft, run {name_program('draft')}."
        elif self._knows_others and entry.name in SCRIPT_OF:
            self._follow(entry, Advice({entry.name: value}))
        elif (hint := self._suggest(entry.name, prefix)) or not self._is_foreign:
            self.mistakes[entry] = f"Unknown option {prefix}{entry.name}.{hint or ' See --help.'}"
        else:
            self._follow(entry, NOTHING if value is None else unsupported())

    def _suggest(self, name: str, prefix: str) -> str:
        """Name only what a slip of the finger explains: a like name, or another number, is another option."""
        if _SHORT_NAMES.get(name) in self._fields:
            return f" Did you mean {prefix}{_SHORT_NAMES[name]}?"
        digits = re.findall(r"\d", name)
        return suggest(name, (own for own in self._fields if re.findall(r"\d", own) == digits), prefix, likeness=0.86)

    def _follow(self, entry: Entry, advice: Advice, is_trl: bool = False) -> None:
        """Set what the advice sets. Unless it is TRL's and exact, the user is to write that."""
        try:
            values = self._convert(advice.settings)
        except UserError as error:
            self.advised[entry] = unsupported(str(error).removesuffix("."))
            return
        lacking = advice.settings.keys() - values.keys()
        if lacking - SCRIPT_OF.keys():
            self.advised[entry] = unsupported()
            return
        is_taken, settings = is_trl and advice.is_exact and not lacking, dict(advice.settings)
        for name, value in values.items():
            earlier, other = self._set.setdefault((not entry.path, name), (value, entry))
            if other is entry:
                continue
            if earlier == value:
                del settings[name]
            elif earlier in (None, "auto"):
                self._set[not entry.path, name] = value, entry
                if not is_taken:
                    self.changes[other] = f"gives way to {_spell_name(entry)}: delete it"
            else:
                self.mistakes[entry] = f"{_spell_name(entry)} contradicts {_spell_name(other)}. Give one of them."
        if is_taken:
            self.defaults |= self._convert(advice.defaults)
            if advice.note:
                self.notes.append(advice.note)
        else:
            self.advised[entry] = dataclasses.replace(advice, settings=settings)

    def _compare_meanings(self, entry: Entry) -> None:
        rule, key = OTHER_MEANINGS.get(entry.name), (not entry.path, entry.name)
        if not rule or entry.value is None or self._set.get(key, (None, None))[1] is not entry:
            return
        if (advice := apply_rule(rule, entry.value, self._written)) and advice != Advice({entry.name: entry.value}):
            del self._set[key]
            self._follow(entry, advice)

    def _word_advice(self, entry: Entry, advice: Advice) -> str:
        """Say what to write, with those of the other trainer's defaults that no option replaces."""
        settings = dict(advice.settings)
        spoken_for = {*self._written, *(name for other in self.advised.values() for name in other.settings)}
        for name, value in advice.defaults.items():
            if name in self._fields and name not in self.values:
                settings[name] = value
                self._set[not entry.path, name] = self._convert({name: value})[name], entry
            elif name not in self._fields and name in SCRIPT_OF and name not in spoken_for:
                settings[name] = value
        text = advice.verdict or "changes nothing: delete it"
        if advice.template:
            settings["sample_format"] = "A_FILE_WITH_THE_TEMPLATE.jinja"
        if settings == {entry.name: entry.value}:
            text = "keep it"
        elif settings:
            text = "replace it with " + " and ".join(f"`{_spell(*item, entry)}`" for item in settings.items())
        for script in {SCRIPT_OF[name] for name in settings if name not in self._fields}:
            text += f", and run {name_program(script)}"
        return f"{text}. {advice.remark}" if advice.remark else text


def _spell_name(entry: Entry) -> str:
    return entry.name if entry.path else f"--{entry.name}"


def _spell(name: str, value: Any, like: Entry) -> str:
    """Write an option for the place where `like` stands."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    if not like.path:
        return f"--{name}" if text == "true" else f"--{name} {shlex.quote(text)}"
    is_plain = not isinstance(value, str) or re.fullmatch(r"[\w./][\w./#@,=+-]*", text)
    return f"{name}: {text if is_plain else json.dumps(text, ensure_ascii=False)}"


def list_alternatives(hint: Any) -> tuple[Any, ...]:
    return typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)


def name_type(hint: Any) -> str:
    names = {bool: "true|false", int: "INTEGER", float: "NUMBER", str: "TEXT", tuple: "A,B,...", dict: "KEY=VALUE,..."}
    return "|".join(
        "|".join(map(str, typing.get_args(kind)))
        if typing.get_origin(kind) is Literal
        else names[typing.get_origin(kind) or kind]
        for kind in list_alternatives(hint)
        if kind is not types.NoneType
    )


def convert_value(field: dataclasses.Field[Any], hint: Any, raw: Any) -> Any:
    kinds = list_alternatives(hint)
    if raw is None and types.NoneType in kinds:
        return None
    for kind in kinds:
        try:
            value = _convert_to(kind, raw)
        except (ValueError, KeyError):
            continue
        if type(value) in (int, float):
            _check_bounds(field, value)
        return value
    choices = [str(choice) for kind in kinds if typing.get_origin(kind) is Literal for choice in typing.get_args(kind)]
    raise UserError(f"--{field.name} takes {name_type(hint)}, not {raw!r}.{suggest(str(raw), choices, likeness=0.8)}")


def _convert_to(kind: Any, raw: Any) -> Any:
    origin = typing.get_origin(kind)
    if origin is dict:
        return raw if isinstance(raw, dict) else _parse_mapping(str(raw))
    if not isinstance(raw, str) or kind is types.NoneType:
        raise ValueError(raw)
    if origin is Literal:
        choices = {str(choice): choice for choice in typing.get_args(kind)}
        switch = {"true": "on", "false": "off"}.get(raw.lower(), raw)
        return choices[raw if raw in choices else switch]
    if origin is tuple:
        return tuple(part.strip() for part in raw.split(",") if part.strip())
    return TRUTH[raw.lower()] if kind is bool else kind(raw)


def _parse_mapping(text: str) -> dict[str, Any]:
    if text.lstrip().startswith("{"):
        return json.loads(text)
    pairs = (pair.split("=", 1) for pair in text.split(",") if pair.strip())
    return {key.strip(): parse_scalar(value.strip()) for key, value in pairs}


def _check_bounds(field: dataclasses.Field[Any], value: float) -> None:
    if not math.isfinite(value):
        raise UserError(f"--{field.name} must be finite, not {value}.")
    for words, holds in _BOUNDS.items():
        bound = field.metadata[words.replace(" ", "_")]
        if bound is not None and not holds(value, bound):
            raise UserError(f"--{field.name} must be {words} {bound}, not {value}.")
