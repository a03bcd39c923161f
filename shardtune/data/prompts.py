"""Find the rows that have the same prompt, from their tokens alone, so that frozen and protected data need no text.

Each reply has a prompt: all that stands before it. Rows belong together if any of their prompts is the same, unless
that is only a greeting. A row without a prompt, such as a text or a decision, goes by its first sequence.
"""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from shardtune.data.sample import LABEL, REPLY, START, TOKEN, FlaggedTokens, find_weights
from shardtune.data.store import Indices, Store

_LEAST_GREETING_SHARE, _MOST_VARIANTS = 0.1, 4
_Hashes = npt.NDArray[np.uint64]


class Groups(NamedTuple):
    """For each row of the input."""

    first: Indices  # the first row of its group
    is_greeting: npt.NDArray[np.bool_]  # it ends where many other conversations begin


def group_by_prompt(stores: list[Store], inputs: list[Indices], fraction: float) -> Groups:
    """`inputs` numbers, for each row of each store, the row of the input that it came from.

    An opening counts as a greeting if more than `fraction` of the distinct conversations have it, and over a tenth.
    """
    found = [_list_prompts(store, own) for store, own in zip(stores, inputs, strict=True)]
    rows = np.concatenate([own for own, _ in found])
    order = np.argsort(rows, kind="stable")
    distinct, prompts = np.unique(np.concatenate([hashes for _, hashes in found])[order], return_inverse=True)
    rows = rows[order]
    last_prompts = prompts[np.diff(rows, append=rows[-1] + 1) > 0]
    is_last = prompts == last_prompts[rows]

    # Copies count once, and so does a conversation that is given again after each of its turns.
    _, firsts = np.unique(last_prompts, return_index=True)
    conversations = firsts[~np.isin(last_prompts[firsts], prompts[~is_last])]
    pairs = np.unique((prompts * len(last_prompts) + rows)[np.isin(rows, conversations) & ~is_last])
    num_opened = np.bincount(pairs // len(last_prompts), minlength=len(distinct))
    limit = max(max(fraction, _LEAST_GREETING_SHARE) * len(conversations), _MOST_VARIANTS)
    is_greeting = num_opened > max(min(limit, len(conversations) / 2), 1)

    is_link = is_last | ~is_greeting[prompts]
    return Groups(_find_firsts(rows[is_link], prompts[is_link]), is_greeting[last_prompts])


def _find_firsts(rows: Indices, prompts: Indices) -> Indices:
    """Return for each row the first that it is linked to, through any chain of prompts."""
    firsts = np.arange(rows[-1] + 1)
    while True:
        by_prompt = np.full(prompts.max() + 1, len(firsts))
        np.minimum.at(by_prompt, prompts, firsts[rows])
        if (by_prompt[prompts] == firsts[rows]).all():
            return firsts
        np.minimum.at(firsts, rows, by_prompt[prompts])
        firsts = firsts[firsts]


def _list_prompts(store: Store, inputs: Indices) -> tuple[Indices, _Hashes]:
    """Return each prompt's row of the input, and its hash. A row's own are in order."""
    blocks = [_hash_block(tokens, starts, inputs[rows]) for rows, tokens, starts in store.read_blocks()]
    rows, hashes, sequence_rows, sequence_hashes = map(np.concatenate, zip(*blocks, strict=True))
    is_bare = ~np.isin(sequence_rows, rows)
    bare, firsts, places = np.unique(sequence_rows[is_bare], return_index=True, return_inverse=True)
    wholes = np.zeros(len(bare), np.uint64)  # which tell rows apart whose first sequence is a header that many have
    np.add.at(wholes, places, sequence_hashes[is_bare])
    return np.concatenate([rows, bare, bare]), np.concatenate([hashes, sequence_hashes[is_bare][firsts], wholes])


def _hash_block(tokens: FlaggedTokens, row_starts: Indices, rows: Indices) -> tuple[Indices, _Hashes, Indices, _Hashes]:
    """Return the rows and hashes of the prompts, and then those of the whole sequences."""
    rows = rows[np.searchsorted(row_starts, np.flatnonzero(tokens & START), side="right") - 1]  # of each sequence
    tokens = tokens[~find_weights(tokens)]
    starts = np.flatnonzero(tokens & START)
    lengths = np.diff(starts, append=len(tokens))
    places = np.arange(len(tokens)) - np.repeat(starts, lengths)
    # A hash is a sum of ids times a random factor for each place, so one running sum gives that of every prefix.
    factors = np.random.RandomState(0).randint(0, 2**64, lengths.max(), np.uint64)
    sums = np.zeros(len(tokens) + 1, np.uint64)
    np.cumsum(((tokens & TOKEN) + 1) * factors[places], out=sums[1:])
    is_reply = tokens & (LABEL | REPLY) == LABEL | REPLY
    replies = np.flatnonzero(is_reply[1:] & ~is_reply[:-1]) + 1
    replies = replies[places[replies] > 1]  # a first token is never a label, and so is no sign of a prompt
    sequences = np.searchsorted(starts, replies) - 1
    wholes = sums[starts + lengths] - sums[starts]
    # Scrambled, or their sum over a row would not notice two of its sequences exchanging their ends.
    return rows[sequences], sums[replies] - sums[starts[sequences]], rows, wholes * (wholes >> 32 | 1)
