"""Turn a chat or a text into labelled sequences that fit `--max_length`."""

import collections
import contextlib
import copy
import functools
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from shardtune.data.album import mark_pictures
from shardtune.data.encoder import NO_WEIGHTS, Encoder
from shardtune.data.pictures import Picture
from shardtune.data.processor import Processor
from shardtune.data.sample import LABEL, START, find_weights, flag_label, write_pictures, write_weights
from shardtune.data.sequences import PieceFinder, Turn, fit_sequences, join_turns, list_weights
from shardtune.data.tally import Counts, count_losses, take_first_tokens
from shardtune.data.template import (
    Message,
    Template,
    TemplateFailure,
    Tools,
    cut_preformatted,
    drop_end,
    is_rendered,
    join_rendered,
)
from shardtune.data.text import TextEncoder
from shardtune.data.turns import TurnCutter
from shardtune.errors import UserError
from shardtune.files.conversations import Conversation, Exchange
from shardtune.files.faults import BadRow, collect_notes, notify
from shardtune.files.image_rows import NO_TURN, Found, ImageSource, collect_images, take_image_column
from shardtune.files.layouts import WeightedText, to_record
from shardtune.files.parts import Segments
from shardtune.files.rows import Home, Row
from shardtune.files.values import report_unused
from shardtune.options.data import NO_LIMIT, DataOptions

_Record = Conversation | WeightedText | Segments


class RowEncoder(Encoder):
    """For chats and plain text."""

    _is_measuring = False

    def __init__(
        self,
        text: TextEncoder,
        template: Template,
        options: DataOptions,
        protected: bool,
        takes_weights: bool = False,
        processor: Processor | None = None,
    ) -> None:
        super().__init__(options, protected)
        self.text, self.template, self.cutter = text, template, TurnCutter(text, template, options.reasoning)
        self.takes_weights, self.key = takes_weights, "weights" if takes_weights else ""
        self._processor = processor or Processor("")
        self._columns = {part: column for part, column in options.columns.items() if part != "images"}
        self._bos: str | None = text.tokenizer.bos_token
        self._eos: str = text.tokenizer.eos_token
        self._eos_id: int = text.tokenizer.eos_token_id
        self._make_cutter = functools.lru_cache(maxsize=64)(self._make_cutter_uncached)

    def encode(self, row: Row, counts: Counts) -> list[list[int]]:
        options = self.options
        with collect_images(lambda: self.sees_images(counts)) as found:
            fields, images = take_image_column(row.fields, options.columns)
            parsed = to_record(fields, self._columns, self.protected, options.preformatted, options.roles)
        record = WeightedText(parsed, 1.0) if isinstance(parsed, str) else parsed
        return self.encode_record(*self.add_pictures(record, images, found, row.home, counts), counts)

    def sees_images(self, counts: Counts) -> bool:
        """Asked once a row has an image. One that is passed over is counted, so that the cache knows of it."""
        if self.album is None or not self._processor.exists:
            counts["unseen_images"] += 1
        return self._processor.exists

    def add_pictures(
        self, record: _Record, column: list[ImageSource] | None, found: Found, home: Home, counts: Counts
    ) -> tuple[_Record, list[Picture]]:
        """Return the record with its pictures' marks in its messages, and those pictures in order."""
        if (column is None and not found.numbers) or not record.weight:
            return record, []
        if isinstance(record, Conversation) and len(record.messages) > 1 and not self.find_rendered(record):
            messages, pictures = mark_pictures(record.messages, column, found, home, self.album, counts)
            return record._replace(messages=messages), pictures
        if column or found.numbers:
            raise BadRow(NO_TURN)
        return record, []

    def encode_record(self, record: _Record, pictures: Sequence[Picture], counts: Counts) -> list[list[int]]:
        if not record.weight:
            counts["unwanted"] += 1
            return []
        if isinstance(record, WeightedText) and self.options.preformatted:
            rows = self._encode_preformatted(record.text, counts)
        elif isinstance(record, WeightedText):
            rows = self._encode_text(record.text, counts)
        elif isinstance(record, Segments):
            rows = self._encode_segments(record, counts)
        elif rendered := self.find_rendered(record):
            rows = self._encode_preformatted(rendered[0], counts, reply_start=rendered[1])
        else:
            with self.explain_template():
                rows = self._encode_conversation(record, pictures, counts)
        if record.weight != 1 or any(max(tokens) >> 32 for tokens in rows):
            rows = [write_weights(tokens, record.weight) for tokens in rows]
            if num_weights := sum(int(find_weights(np.array(tokens, np.uint32)).sum()) for tokens in rows):
                if not self.takes_weights:
                    raise BadRow(f"the row has {NO_WEIGHTS}")
                counts["weights"] += num_weights
        return rows

    @contextlib.contextmanager
    def explain_template(self) -> Iterator[None]:
        try:
            yield
        except TemplateFailure as error:
            reason = f" ({error})" if str(error) in self.template.source else ""  # else it may quote the row
            fix = "Fix the row, or choose another --sample_format."
            raise BadRow(f"the chat template fails on this row{reason}. {fix}") from None

    def measure_cut(self, row: Row, kept: list[list[int]], num_represented: int, counts: Counts) -> None:
        counts["unmeasured"] += not num_represented
        if num_represented and self.options.max_length < NO_LIMIT:
            whole = copy.copy(self)
            whole.options = self.options.replace(max_length=NO_LIMIT, overlong="truncate")
            whole._is_measuring = True
            with contextlib.suppress(BadRow), collect_notes({}):  # a fault past the cut does no harm
                count_losses(whole.encode(row, collections.Counter()), kept, num_represented, counts)

    def _fit(self, sequences: Iterable[list[int]], counts: Counts) -> list[list[int]]:
        return fit_sequences(take_first_tokens(sequences) if self._is_measuring else sequences, self.options, counts)

    def _encode_segments(self, record: Segments, counts: Counts) -> list[list[int]]:
        tokens, limit = list[int](), self.options.max_length
        for piece, weight in record.pieces:
            if len(tokens) > limit:
                break
            if isinstance(piece, str):
                piece = self.text.encode(self.text.clip(piece, limit))
            elif min(piece) < 0 or max(piece) >= self.text.vocabulary_size:
                raise BadRow("a token id is not in this tokenizer. Use the one that made the input_ids.")
            flags = flag_label(weight)
            tokens += [token | flags for token in piece]
        self._check_no_mask([weight for _, weight in record.pieces])
        return self._fit([tokens], counts)

    def _check_no_mask(self, weights: Iterable[float]) -> None:
        if self.options.no_mask and (others := set(weights) - {1}):
            if others != {0}:
                raise BadRow("parts of the row have weights of their own, which --no_mask would undo. Drop --no_mask.")
            notify("--no_mask trains every token, also those that a row marks as not trained.")

    def _encode_text(self, text: str, counts: Counts) -> list[list[int]]:
        """Each token is a label exactly once: a later piece starts with BOS, or else with the token before it."""
        prefix, ids = self.text.prefix_ids, self.text.encode(drop_end(text, [self._eos]))
        if ids[: len(prefix)] != prefix:
            ids = prefix + ids
        ids += self.text.suffix_ids
        while ids[-1:] == [self._eos_id]:
            ids.pop()
        ids.append(self._eos_id)
        step, tokens = self.options.max_length - 1, [token | LABEL for token in ids]
        pieces = [
            [(prefix[0] if prefix else ids[start - 1]) | START, *tokens[start : start + step]]
            for start in range(1, len(ids), step)
        ]
        counts["split"] += len(pieces) > 1
        counts["unlabelled"] += not pieces
        return pieces

    def find_rendered(self, chat: Conversation) -> tuple[str, int] | None:
        """If a row's texts have been through the template already, return them joined, and where the reply begins."""
        if not isinstance(chat, Exchange):
            return None
        prompt = next((message["content"] for message in reversed(chat.messages) if message["role"] == "user"), "")
        reply = chat.messages[-1]["content"]
        if is_rendered(prompt, reply, self.template):
            reply = reply.removeprefix(prompt)
        elif prompt.strip() in reply and is_rendered(reply, "", self.template):  # the reply is the whole chat
            start = cut_preformatted(reply, self.template)[-1][0]
            prompt, reply = reply[:start], reply[start:]
        else:
            return None
        if chat.tools or [message.keys() for message in chat.messages] != [{"role", "content"}] * 2:
            raise BadRow(
                "its prompt is already rendered, so the row's other turns, tools, reasoning or marks have no place. "
                "Give it as messages, or name those columns in --ignore_columns."
            )
        notify("rows that the chat template has already rendered are not rendered again.")
        return join_rendered(prompt, reply, self.template, self._eos)

    def _encode_preformatted(self, text: str, counts: Counts, reply_start: int = 0) -> list[list[int]]:
        if self._bos and self.template.starts_with_bos and not text.startswith(self._bos):
            text, reply_start = self._bos + text, reply_start + len(self._bos)
        spans = [(max(at, reply_start), end) for at, end in cut_preformatted(text, self.template) if end > reply_start]
        end = spans[-1][1]
        if end == len(text) and not text.endswith((*self.template.stops, *self.template.history_ends)):
            if self.template.missing_end:
                text, spans[-1] = text + self.template.missing_end, (spans[-1][0], end + len(self.template.missing_end))
            else:
                counts["unclosed"] += 1
        kept = spans[-1:] if self.options.last_turn_only else spans
        turns: Iterable[Turn] = (Turn(text[:start], text[start:end]) for start, end in kept)
        if text[spans[-1][1] :].removeprefix(self.template.trailer).strip():
            if self.options.no_mask:
                turns = itertools.chain(turns, [Turn(text.rstrip(), "")])
            else:
                counts["trailing"] += 1
        return self._fit(join_turns(turns, self.text, self.options, lambda _: True), counts)

    def _encode_conversation(
        self, record: Conversation, pictures: Sequence[Picture], counts: Counts
    ) -> list[list[int]]:
        options, raw = self.options, record.messages
        if isinstance(record, Exchange) and "pieces" not in raw[-1]:
            raw = [*raw[:-1], raw[-1] | {"content": drop_end(raw[-1]["content"], [*self.template.stops, self._eos])}]
        if len(raw) == 1 and raw[0].keys() == {"role", "content"} and raw[0]["content"].strip() and not options.no_mask:
            notify("a chat that is one assistant message is trained as plain text.")
            return self._encode_text(raw[0]["content"], counts)
        indices = [
            index
            for index, message in enumerate(raw)
            if index and message["role"] == "assistant" and (options.no_mask or message.get("weight") != 0)
        ]
        if options.last_turn_only:
            indices = indices[-1:]
        if not indices and not options.no_mask:
            counts["unlabelled"] += 1
            return []
        cutter = self.find_cutter(record)
        if not cutter.template.shows_names and any("name" in m and m["role"] != "tool" for m in raw):
            report_unused("message key", "name", self.protected)
        messages, tools = cutter.prepare(raw, record.tools)
        turns: Iterable[Turn] = itertools.starmap(Turn, cutter.cut(messages, tools, indices))
        self._check_no_mask(list_weights(raw))
        if not options.no_mask and any(message.get("weight") or "pieces" in message for message in raw):
            turns = PieceFinder(cutter, raw, record.tools).weigh(turns, indices, options.last_turn_only)
        first_untrained = indices[-1] + 1 if indices else 0
        has_rest = first_untrained < len(messages)
        if has_rest and options.no_mask:  # rendered only if it is reached
            rest = (Turn(cutter.render_whole(messages, tools, start), "") for start in [first_untrained])
            turns = itertools.chain(turns, rest)
        is_last_that_fits = functools.partial(self._is_last_that_fits, cutter, messages, tools, indices)
        sequences = join_turns(turns, self.text, options, is_last_that_fits)
        if pictures:
            sequences = (write_pictures(tokens, pictures) for tokens in sequences)
        rows = self._fit(sequences, counts)
        if rows and not options.no_mask:
            counts["trailing"] += has_rest
            counts["opening"] += messages[0]["role"] == "assistant"
        return rows

    def _is_last_that_fits(
        self, cutter: TurnCutter, messages: list[Message], tools: Tools, indices: list[int], number: int
    ) -> bool:
        """Only dropped reasoning makes a later context shorter than an earlier one."""
        if len(indices) < 2 or not any("reasoning_content" in m or "</think>" in m["content"] for m in messages):
            return True
        if number + 1 >= len(indices):
            return False
        limit = self.options.max_length
        shortest = cutter.render_shortest(messages[: indices[number + 1]], tools)
        return len(self.text.encode(self.text.clip(shortest, limit))) > limit

    def find_cutter(self, chat: Conversation) -> TurnCutter:
        if isinstance(chat, Exchange) and is_rendered(chat.messages[0]["content"], "", self.template):
            raise BadRow("its prompt is already rendered, and would be rendered twice. Give it as messages.")
        return self._make_cutter(json.dumps(chat.template_kwargs)) if chat.template_kwargs else self.cutter

    def _make_cutter_uncached(self, kwargs_json: str) -> TurnCutter:
        """A row's own template arguments win over --template_kwargs."""
        kwargs, words = json.loads(kwargs_json), set(re.findall(r"\w+", self.template.source))
        for name in kwargs:
            if name in ("messages", "tools", "add_generation_prompt"):
                raise BadRow(f"its chat_template_kwargs set {name}, which the row itself decides. Remove it.")
            if name not in words:
                report_unused("template argument", name, self.protected)
        kwargs = self.options.template_kwargs | self.cutter.quote_prompt(kwargs)
        try:
            return TurnCutter(self.text, Template(self.text.tokenizer, self.text.added, kwargs), self.options.reasoning)
        except (UserError, TemplateFailure):
            raise BadRow("the chat template fails with the row's chat_template_kwargs. Correct them.") from None
