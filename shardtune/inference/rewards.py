"""Score groups of replies with the built-in rewards and with users' functions, which are called as TRL calls them."""

import collections
import contextlib
import copy
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shardtune.data.reward_rows import RewardRow
from shardtune.data.tokenizer import ChatFormat
from shardtune.data.turns import TurnCutter
from shardtune.errors import UserError, say_once
from shardtune.files.faults import BadRow
from shardtune.inference.answers import make_judge
from shardtune.inference.calls import choose_reader
from shardtune.inference.decoding import Reply
from shardtune.inference.reward_options import BUILT_IN
from shardtune.inference.user_functions import call_function, describe_failure, load_functions

Groups = Sequence[Sequence[Reply]]  # of one size, one for each row


@dataclasses.dataclass(frozen=True)
class TrainerState:
    """What a reward gets as `trainer_state`: the run's progress, under transformers' names."""

    global_step: int = 0  # the steps that are done
    max_steps: int = 1
    epoch: float = 0.0


class Scores(NamedTuple):
    total: np.ndarray  # [rows, replies]: the weighted sum; NaN where no reward applies
    by_reward: dict[str, np.ndarray]  # the same for each reward, unweighted
    metrics: dict[str, float]  # the mean of what the functions gave to `log_metric`


class _Fault(Exception):
    """What a reward did wrong, in words that quote no protected text."""


class Rewards:
    """`names` and `weights` are those of --reward and --reward_weights. Creating it runs the users' files.

    Set `is_protected` if the model's weights are: its replies are then kept out of errors, as a protected row is.
    """

    def __init__(
        self, names: Sequence[str], weights: Sequence[str | float], chat_format: ChatFormat, is_protected: bool = False
    ) -> None:
        functions = load_functions([name for name in names if name not in BUILT_IN])
        short = [name.rpartition(":")[2] for name in names]
        self.names = [own if short.count(own) == 1 else name for own, name in zip(short, names, strict=True)]
        self.weights = np.array([float(weight) for weight in weights] or [1.0] * len(names))
        self._functions = {own: functions[name] for own, name in zip(self.names, names, strict=True) if ":" in name}
        self._chat_format, self._columns = chat_format, dict[str, None]()
        self._is_protected = is_protected
        self._reader = choose_reader(TurnCutter(chat_format.text, chat_format.template, "template"))

    def check(self, row: RewardRow) -> None:
        """Raise BadRow if a built-in reward cannot score the row, and note its columns: other rows get them as None."""
        self._columns |= dict.fromkeys(row.columns)
        for name in self.names:
            if name not in self._functions:
                make_judge(name, row.answer, self._reader)

    def score(self, rows: Sequence[RewardRow], groups: Groups, state: TrainerState | None = None) -> Scores:
        """Raises UserError, on this rank alone. A function gets all the replies in one call."""
        if not rows:
            return Scores(np.empty((0, 0)), {name: np.empty((0, 0)) for name in self.names}, {})
        logged = collections.defaultdict[str, list[float]](list)
        helpers = {
            "trainer_state": state or TrainerState(),
            "log_metric": lambda name, value: logged[name].append(float(value)),
            "log_extra": lambda *_, **__: say_once("note: what a reward gives to log_extra is not logged."),
        }
        by_reward = {name: self._score_one(name, rows, groups, helpers) for name in self.names}
        values = np.stack(list(by_reward.values()), -1)
        total = np.where(np.isnan(values).all(-1), np.nan, np.nansum(values * self.weights, -1))
        return Scores(total, by_reward, {name: float(np.mean(values)) for name, values in logged.items()})

    def _score_one(self, name: str, rows: Sequence[RewardRow], groups: Groups, helpers: dict[str, Any]) -> np.ndarray:
        try:
            values = self._call(name, rows, groups, helpers)
        except _Fault as fault:
            if len(rows) == 1:
                raise UserError(f"{rows[0].where}: the reward {name} {fault}") from None
            for row, group in zip(rows, groups, strict=True):  # one call for each row shows which is at fault
                self._score_one(name, [row], [group], helpers)
            where = f"{rows[0].where} and the {len(rows) - 1:,} rows scored with it, though none of them alone"
            raise UserError(f"{where}: the reward {name} {fault}") from None
        owners = [row for row, group in zip(rows, groups, strict=True) for _ in group]
        numbers = [_to_number(value, name, row) for value, row in zip(values, owners, strict=True)]
        return np.array(numbers).reshape(len(rows), -1)

    def _call(self, name: str, rows: Sequence[RewardRow], groups: Groups, helpers: dict[str, Any]) -> list[Any]:
        if name not in self._functions:
            try:
                judges = [make_judge(name, row.answer, self._reader) for row in rows]
            except BadRow as error:
                raise _Fault(f"cannot score it: {error}") from None
            return [judge(reply) for judge, group in zip(judges, groups, strict=True) for reply in group]
        arguments = self._list_arguments(rows, groups)
        try:
            values = call_function(self._functions[name], arguments | helpers)
            values = list(values) if np.iterable(values) and not isinstance(values, str | dict) else None
        except (Exception, SystemExit) as error:  # a reward may run a reply's code, which may call exit()
            raise _Fault(describe_failure(error, self._is_protected or any(row.protected for row in rows))) from None
        if values is None or len(values) != sum(map(len, groups)):
            count = "no list" if values is None else f"{len(values):,} values"
            raise _Fault(f"returned {count} for {sum(map(len, groups)):,} completions. Return one number for each.")
        return values

    def _list_arguments(self, rows: Sequence[RewardRow], groups: Groups) -> dict[str, list[Any]]:
        """Return lists with an item for each reply. Each is a copy, since a reward may change it."""
        items = [(row, reply) for row, group in zip(rows, groups, strict=True) for reply in group]
        self._columns |= {name: None for row in rows for name in row.columns}
        return {name: [copy.deepcopy(row.columns.get(name)) for row, _ in items] for name in self._columns} | {
            "prompts": [copy.deepcopy(row.prompt) for row, _ in items],
            "completions": [self._spell(reply, isinstance(row.prompt, str)) for row, reply in items],
            "completion_ids": [list(reply.token_ids) for _, reply in items],
        }

    def _spell(self, reply: Reply, is_plain: bool) -> Any:
        """Return a text without special tokens, or a list of one message, parsed if the tokenizer knows how."""
        tokenizer, template = self._chat_format.tokenizer, self._chat_format.template
        text = tokenizer.decode(reply.token_ids, skip_special_tokens=True)
        for stop in template.stops:
            text = text.partition(stop)[0]
        if is_plain:
            return text
        if tokenizer.response_template is not None:
            with contextlib.suppress(ValueError, TypeError):  # a malformed call stays text
                parsed = tokenizer.parse_response(list(reply.token_ids), prefix=template.generation_prompt)
                return [{**parsed, "content": (parsed.get("content") or "").removesuffix(tokenizer.eos_token)}]
        return [{"role": "assistant", "content": text}]


def _to_number(value: Any, name: str, row: RewardRow) -> float:
    if value is None:
        return math.nan
    try:
        number = None if isinstance(value, str) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        number = None
    if number is None or not abs(number) <= float(np.finfo(np.float32).max):
        shown = f"a value of type {type(value).__name__}" if number is None else number
        fix = "Return a finite number, or None where it does not apply."
        raise UserError(f"{row.where}: the reward {name} returned {shown}. {fix}")
    return number
