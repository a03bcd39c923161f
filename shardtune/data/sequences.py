"""Tokenise a row's turns into labelled, weighted sequences, and cut those at `--max_length`."""

import collections
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from shardtune.data.sample import LABEL, PICTURE, REPLY, START, TOKEN, flag_label
from shardtune.data.template import Message, TemplateFailure, Tools
from shardtune.data.text import TextEncoder, count_common
from shardtune.data.turns import TurnCutter, shorten_history
from shardtune.files.faults import BadRow
from shardtune.options.data import DataOptions

Changes = list[tuple[int, float]]  # from which character on each weight holds; the first is at 0

_SENTINEL = "\udbfc"  # a lone surrogate, which no valid string holds
_LEAD = re.compile(r"(?:\s|</?think>)*")  # templates strip and look for these, so a sentinel stays inside them
_LOST = (
    "the chat template rewrites message {} so that its marked parts cannot be found. Give the whole message one "
    "weight, or use another template, such as --sample_format chatml."
)


class Turn(NamedTuple):
    """What the model is served and what it must write, with their weights where those are not 0 and 1."""

    context: str
    reply: str
    context_weights: Changes | None = None
    reply_weights: Changes | None = None


class PieceFinder:
    """Finds the weighted pieces of one chat's messages in whatever the template has made of them.

    A twin of each message gets a sentinel at each piece. If it renders to the same text, they show where each is.
    `messages` are as they were before `TurnCutter.prepare`.
    """

    def __init__(self, cutter: TurnCutter, messages: list[Message], tools: Tools) -> None:
        self._cutter, self._raw = cutter, messages
        self._sentinels: list[tuple[float, str, str]] = []  # each one's weight, and the text that it stepped over
        self._plain, self._tools = cutter.prepare(messages, tools)
        self._twins = cutter.prepare([self._mark(m) if "pieces" in m else m for m in messages], None)[0]

    def weigh(self, turns: Iterable[Turn], indices: list[int], skips_prompts: bool) -> Iterator[Turn]:
        """Give weights to the turns, whose replies are the messages at `indices`."""
        for (context, reply, *_), previous, index in zip(turns, [-1, *indices], indices, strict=False):
            prompts = None if skips_prompts else self._weigh_prompts(previous, index, context)
            yield Turn(context, reply, prompts, self._weigh_reply(previous, index, reply))

    def _weigh_prompts(self, previous: int, index: int, context: str) -> Changes:
        """Return the weights of a context, in which the prompts after message `previous` may be marked as trained."""
        new = range(previous + 1, index)
        marked = [at for at in new if "pieces" in self._raw[at] and self._raw[at]["role"] != "assistant"]
        if not marked:
            return [(0, 0.0)]
        twins = [self._twins[at] if at in marked else self._plain[at] for at in new]
        for history in (shorten_history(self._plain, previous, previous + 1), self._plain[: previous + 1]):
            twin = self._cutter.template.render(history + twins, self._tools, prompt=True)
            text, changes = self._read(twin[max(twin.find(_SENTINEL), 0) :])
            if changes and context.endswith(text):
                return [(0, 0.0), *((len(context) - len(text) + at, weight) for at, weight in changes)]
        raise BadRow(_LOST.format(marked[0] + 1))

    def _weigh_reply(self, previous: int, index: int, reply: str) -> Changes:
        """What the template writes before the first piece goes with that piece."""
        message = self._raw[index]
        if "pieces" not in message:
            return [(0, message.get("weight", 1.0))]
        thoughts, texts, end_weight = message["pieces"]
        if self._cutter.reasoning_mode == "drop":
            thoughts = []
        elif not thoughts:
            thoughts = [(message.get("reasoning_content", ""), end_weight)]
        first = next((weight for text, weight in thoughts + texts if text.strip()), end_weight)
        for history in (shorten_history(self._plain, previous, index), self._plain[:index]):
            try:
                text, changes = self._read(self._cutter.cut_reply(history, self._twins[index], self._tools)[1])
            except TemplateFailure:
                continue
            names = [call["function"]["name"] for call in message.get("tool_calls", ())]
            if text == reply and all(name in text[changes[-1][0] if changes else 0 :] for name in names):
                return [(0, first), *changes] if changes else [(0, end_weight)]
        raise BadRow(_LOST.format(index + 1))

    def _mark(self, message: Message) -> Message:
        thoughts, texts, end_weight = message["pieces"]
        twin, last_key, last_weight = dict(message), None, None
        for key, pieces in (("reasoning_content", thoughts), ("content", texts)):
            marked = []
            for text, weight in pieces:
                lead = _LEAD.match(text)[0]  # type: ignore[index]
                if lead != text:
                    text, last_key = lead + self._add(weight, lead, "") + text[len(lead) :], key
                elif lead.strip() and last_weight not in (None, weight):
                    raise BadRow("a part is only a <think> tag, with a weight of its own. Join it to its neighbour.")
                marked.append(text)
                last_weight = weight if text.strip() else last_weight
            if marked:
                twin[key] = "".join(marked)
        if last_key:
            core = twin[last_key].rstrip().removesuffix("</think>").rstrip()
            trail = twin[last_key][len(core) :]
            is_cut_off = not end_weight and "</think>" in trail  # so reasoning that was cut does not teach its end
            twin[last_key] = core + self._add(end_weight, "", "" if is_cut_off else trail) + trail
        return twin

    def _add(self, weight: float, before: str, after: str) -> str:
        self._sentinels.append((weight, before, after))
        return f"{_SENTINEL}{len(self._sentinels) - 1}{_SENTINEL}"

    def _read(self, twin: str) -> tuple[str, Changes]:
        """Return a rendered twin without its sentinels, and where they were."""
        bits = twin.split(_SENTINEL)
        text, changes, at = "".join(bits[::2]), [], 0
        for bit, number in zip(bits[::2], bits[1::2], strict=False):
            at += len(bit)
            weight, before, after = self._sentinels[int(number)]
            shift = count_common(after, text[at : at + len(after)]) - count_common(before[::-1], bit[::-1])
            changes.append((at + shift, weight))
        return text, changes


def list_weights(messages: list[Message]) -> Iterator[float]:
    for message in messages:
        if "pieces" in message and message["role"] == "assistant":
            thoughts, texts, end_weight = message["pieces"]
            yield from (end_weight, *(weight for _, weight in thoughts + texts))
        yield message.get("weight", 1.0)


def weigh_tokens(encoder: TextEncoder, before: str, text: str, ids: list[int], changes: Changes) -> list[float]:
    """Return a weight for each of `ids`, the tokens of `text` after `before`. One that spans two gets the smaller."""
    weights, current = [changes[0][1]] * len(ids), changes[0][1]
    for at, weight in changes[1:]:
        at = max(at, 0)
        if weight == current or at >= len(text):
            continue
        at -= text[:at].endswith(" ") and not text[at].isspace()  # a space belongs to the word after it
        head = encoder.extend(before, text[:at]) if before else encoder.encode(text[:at])
        head = encoder.encode_apart(text[:at]) if head is None else head
        first = last = count_common(head, ids)
        if first < len(head):
            last = max(len(ids) - count_common(encoder.encode_apart(text[at:])[::-1], ids[::-1]), first + 1)
        weights[first:] = [min(old, weight) for old in weights[first:last]] + [weight] * (len(ids) - last)
        current = weight
    return weights


def join_turns(
    turns: Iterable[Turn], text: TextEncoder, options: DataOptions, is_last_that_fits: Callable[[int], bool]
) -> Iterator[list[int]]:
    """Yield sequences. A turn extends the one before if its served context starts with those very tokens."""
    limit = options.max_length
    tokens: list[int] = []
    seen, num_over = "", 0  # the text of `tokens`, if tokenising it whole would give them
    for number, (context, reply, context_weights, reply_weights) in enumerate(turns):
        seen = seen if context.startswith(seen) else ""
        if not seen or len(tokens) <= limit:
            more = text.extend(seen, new := text.clip(context[len(seen) :], limit)) if seen else None
            if more is None:
                if tokens:
                    yield tokens
                tokens, seen, more = [], "", text.encode_context(new := text.clip(context, limit))
            if context_weights and len(context_weights) > 1:
                changes = [(at - len(seen), weight) for at, weight in context_weights]
                weights = weigh_tokens(text, seen, new, more, changes)
                more = [token | flag_label(weight) & ~REPLY for token, weight in zip(more, weights, strict=True)]
            tokens += more
            seen = context
        if len(tokens) <= limit:
            joint = text.extend(context, new := text.clip(reply, limit))
            more, seen = (text.encode_apart(new), "") if joint is None else (joint, context + reply)
            if reply_weights:
                weights = weigh_tokens(text, context, new, more, reply_weights)
                tokens += [token | flag_label(weight) for token, weight in zip(more, weights, strict=True)]
            else:
                tokens += [token | LABEL | REPLY for token in more]
        num_over += len(tokens) > limit
        is_due = len(tokens) > limit and num_over.bit_count() == 1  # asking costs as much as a turn
        if is_due and (options.overlong == "drop" or is_last_that_fits(number)):
            break
    yield tokens


def fit_sequences(
    sequences: Iterable[list[int]], options: DataOptions, counts: collections.Counter[str]
) -> list[list[int]]:
    """Cut each sequence at --max_length and after its last label. Return them as one row, or none if dropped.

    No token of a picture is a label, and so no sequence ends inside one.
    """
    row: list[int] = []
    previous: list[int] = []
    truncated = False
    for tokens in sequences:
        truncated |= len(tokens) > options.max_length
        tokens = tokens[: options.max_length]
        if options.no_mask:  # what an earlier sequence has trained is not trained again
            ids = [token & TOKEN for token in tokens]
            shared = count_common(previous, ids)
            tokens[shared:], previous = [token if token & PICTURE else token | LABEL for token in tokens[shared:]], ids
        end = len(tokens)
        while end > 1 and not tokens[end - 1] & LABEL:
            end -= 1
        if end > 1:
            row += [tokens[0] & TOKEN | START, *tokens[1:end]]
    minimum = options.min_completion_tokens
    if truncated and options.overlong == "drop":
        counts["overlong"] += 1
    elif not row:
        counts["cut_away" if truncated else "unlabelled"] += 1
    elif minimum > 1 and sum(bool(token & REPLY) for token in row) < minimum:
        counts["short"] += 1
    else:
        counts["truncated"] += truncated
        return [row]
    return []
