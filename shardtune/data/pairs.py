"""Tokenise preference rows. A stored row holds the chosen side's sequences, and then the rejected side's."""

import collections
import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from shardtune.data.encode import RowEncoder
from shardtune.data.encoder import Encoder
from shardtune.data.entries import Entry, find_entry
from shardtune.data.sample import REJECTED, START, FlaggedTokens
from shardtune.data.tally import Counts
from shardtune.data.template import drop_end, is_rendered
from shardtune.data.tokenizer import ChatFormat
from shardtune.files.conversations import Exchange
from shardtune.files.faults import BadRow, collect_notes
from shardtune.files.image_rows import collect_images, take_image_column
from shardtune.files.layouts import to_record
from shardtune.files.pairs import is_pair, to_sides
from shardtune.files.parts import Segments
from shardtune.files.rows import Row, read_rows
from shardtune.files.sources import Source
from shardtune.files.spellings import PREFERENCE_COLUMNS
from shardtune.options.data import DataOptions, DatasetOptions

KIND = "preferences"
NEEDS_KTO = "rates one reply, and this loss compares two. Use --loss_type kto."


@dataclasses.dataclass(frozen=True)
class PairFormat(ChatFormat):
    takes_rated: bool = True  # rows of one reply and a label

    @functools.cached_property
    def fingerprint(self) -> dict[str, str]:
        return super().fingerprint | {"rows": KIND}

    def make_encoder(self, options: DataOptions, sources: Sequence[Source]) -> Encoder:
        protected = any(source.protected for source in sources)
        encoder = PairEncoder(self.text, self.template, options, protected, processor=self.processor)
        encoder.key = "rated" if self.takes_rated else ""
        return encoder


def choose_format(chats: ChatFormat, options: DatasetOptions, password: str | None) -> ChatFormat:
    """For inspect and freeze, which may have been told --preferences."""
    is_pairs = "chosen" in options.row_parts or holds_pairs(find_entry(options.train_dataset[0]), options, password)
    return PairFormat.extend(chats, takes_rated=True) if is_pairs else chats


def holds_pairs(entry: Entry, options: DataOptions, password: str | None) -> bool:
    """Go by a first row that sft.py refuses as a pair."""
    if entry.split:
        return entry.split.signature.get("rows") == KIND
    with collect_notes({}):
        rows = (row for source in entry.sources for row in read_rows(source, options, password))
        fields = next((row.fields for row in rows), {})
        try:
            to_record(fields, options.columns, True, options.preformatted, options.roles)
        except BadRow:
            return is_pair(fields)
    return False


def cut_chosen(tokens: FlaggedTokens) -> FlaggedTokens:
    """Return a stored row's chosen side, which a reply that is rated as bad lacks."""
    starts = np.flatnonzero((tokens & REJECTED) == REJECTED)
    return tokens[: starts[0]] if len(starts) else tokens


class PairEncoder(RowEncoder):
    """Each side is labelled and cut as for fine-tuning. A pair that loses a side, or its difference, is dropped."""

    def encode(self, row: Row, counts: Counts) -> list[list[int]]:
        with collect_images(lambda: self.sees_images(counts)) as found:
            fields, images = take_image_column(row.fields, self.options.columns)
            fields, others = take_image_column(fields, {}, ("rejected_images",))
            if others and "messages" in fields and not any(map(fields.get, PREFERENCE_COLUMNS["rejected"])):
                fields = fields | {"rejected_messages": fields["messages"]}  # in ms-swift, only the image may differ
            chosen, rejected = to_sides(fields, self._columns, self.protected, self.options.roles)
        if None in (chosen, rejected) and self.key != "rated":
            raise BadRow(f"the row {NEEDS_KTO}")
        sides, noted = [], collections.Counter[str]()
        for record, column in ((chosen, images), (rejected, others or images)):
            if record is None:
                continue
            if isinstance(record, Segments):
                record = self._close_text(record)
            own = collections.Counter[str]()
            if not (encoded := self.encode_record(*self.add_pictures(record, column, found, row.home, counts), own)):
                counts.update(own)
                return []
            sides.append(encoded[0])
            noted |= own
        if len(sides) == 2 and sides[0] == sides[1]:
            counts["cut_identical" if noted["truncated"] and chosen != rejected else "identical"] += 1
            return []
        counts.update(noted)
        if rejected is not None:
            sides[-1] = [token | REJECTED if token & START else token for token in sides[-1]]
        return [[token for side in sides for token in side]]

    def _close_text(self, side: Segments) -> Exchange | Segments:
        """A whole text is a rendered chat, or else opens and ends as plain text does in fine-tuning."""
        prompt, reply = (str(text) for text, _ in side.pieces)
        if is_rendered(prompt, reply, self.template):
            return Exchange([{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}])
        side = side._replace(pieces=[(prompt, 0.0), (drop_end(reply, [self._eos]), 1.0), ([self._eos_id], 1.0)])
        if self.text.prefix_ids and not (self._bos and prompt.startswith(self._bos)):
            side.pieces.insert(0, (self.text.prefix_ids, 0.0))
        return side
