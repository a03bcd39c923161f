"""Rows that need no chat template: texts marked one by one, or token ids with their labels and masks."""

import itertools
from typing import Any, NamedTuple

from shardtune.files.faults import BadRow, collect_notes
from shardtune.files.spellings import TOKEN_MASKS, spell_key
from shardtune.files.values import Fields, is_switch, to_structure, to_text

Piece = tuple[str | list[int], float]  # a text or its token ids, and its weight


class Segments(NamedTuple):
    pieces: list[Piece]
    weight: float  # of the whole row


def read_segments(raw: Any, protected: bool) -> list[Piece]:
    segments = to_structure(raw, "the segments")
    pieces: list[Piece] = []
    for fields in (Fields(item, "a segment") for item in (segments if isinstance(segments, list) else [None])):
        if is_switch(fields.left.get("label")):  # 0 and 1 too, which on a message may be a class
            fields.left["train"] = fields.left.pop("label")
        if (weight := fields.take_weight()) is None:
            raise BadRow('a segment does not say if it is trained. Write it as {"label": true, "text": "..."}.')
        pieces.append((to_text(fields.take("body"), "a segment's text"), weight))
        fields.report("segment key", protected)
    return pieces


def refuse_marks_beside_text(unused: dict[str, Any]) -> None:
    """Refuse to train a row's text whole if segments or token labels beside it mark only parts."""
    for key, value in unused.items():
        if (name := spell_key(key)) not in ("segments", "input_ids"):
            continue
        try:
            with collect_notes({}):
                pieces = read_segments(value, True) if name == "segments" else take_token_ids(value, dict(unused))
        except BadRow:  # such as the timed segments of a transcript
            continue
        if any(weight != 1 for _, weight in pieces):
            raise BadRow(
                f"its {name} mark parts that its text would train alike. Obey them with --ignore_columns text, or "
                "train all of it with --columns text=text."
            )


def take_token_ids(raw: Any, unused: dict[str, Any]) -> list[Piece]:
    """A token is trained unless its label is -100 or a mask is 0. Padding is left out."""
    lists = {spell_key(key): unused.pop(key) for key in list(unused) if spell_key(key) in ("labels", *TOKEN_MASKS)}
    lists = {name: to_structure(value, f"the {name}") for name, value in (lists | {"input_ids": raw}).items()}
    ids = lists["input_ids"]
    for name, values in reversed(lists.items()):
        if not isinstance(values, list) or len(values) != len(ids) or not all(isinstance(v, int) for v in values):
            raise BadRow(f"the {name} must be a list of whole numbers, one for each token.")
    if any(label not in (-100, token) for label, token in zip(lists.get("labels", ids), ids, strict=True)):
        raise BadRow("a label is neither its own token's id nor -100. Give the labels unshifted.")
    masks = [lists[name] for name in TOKEN_MASKS if name in lists]
    if not set(itertools.chain(*masks)) <= {0, 1}:
        raise BadRow("a mask of the tokens holds other values than 0 and 1. Give each sequence a row of its own.")
    is_trained = map(all, zip((label != -100 for label in lists.get("labels", ids)), *masks, strict=True))
    tokens = itertools.compress(zip(ids, is_trained, strict=True), lists.get("attention_mask", itertools.repeat(1)))
    return [([token for token, _ in run], float(mark)) for mark, run in itertools.groupby(tokens, lambda t: t[1])]
