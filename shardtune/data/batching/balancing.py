"""Count the tokens of any set of samples as a prefix tree, and bring such sets to given sizes by trading samples."""

import bisect
import dataclasses
import functools
import itertools

import numpy as np

from shardtune.data.batching.packing import Batching, Integers

_TOLERANCE, _MOST_SPREAD = 0.005, 0.03  # of the largest target: a part may exceed its own, and the lightest, by these
_MOST_TRADES = 12  # for each part
_PARTNERS = 12  # a part trades with this many of the lightest, and as many on each side, whose prefixes are closest
_MOST_OFFERED = 32  # of a part's samples, in one trade
_PRICE_OF_REPEATING = 1  # what a token that is no longer shared weighs, against a token of unevenness


@dataclasses.dataclass(frozen=True)
class Costs:
    """The token counts of samples in depth-first order. A part is a sorted array of places in that order."""

    lengths: Integers
    shared: Integers  # with the sample before; two samples share the minimum of the entries between them

    def count_tokens(self, part: Integers, batching: Batching = "tree") -> int:
        if batching == "padded":
            return len(part) * int(self.lengths[part].max())
        return int(self.lengths[part].sum() - self._share_within(part).sum())

    def cut_near(self, targets: Integers) -> list[Integers]:
        """Cut into one consecutive part for each target, with the largest excess as small as it can be."""
        shared, totals = [*self.shared.tolist(), 0], [0, *np.cumsum(self.lengths - self.shared).tolist()]

        def list_edges(excess: int) -> list[int]:
            edges = [0]
            for target in targets.tolist():
                start = edges[-1]
                edges.append(bisect.bisect(totals, totals[start] - shared[start] + target + excess, start + 1) - 1)
            return edges

        excesses = range(-int(targets.max()), totals[-1] + 1)
        least = bisect.bisect_left(excesses, len(self.lengths), key=lambda excess: list_edges(excess)[-1])
        return [np.arange(start, end) for start, end in itertools.pairwise(list_edges(excesses[least]))]

    def even_out(self, parts: list[Integers], targets: Integers) -> list[Integers]:
        """Let the part that most exceeds its target give away or swap a sample, for as long as that helps."""
        parts, offers = list(parts), [self._offer(part) for part in parts]
        excess = np.array([self.count_tokens(part) for part in parts]) - targets
        is_open, scale = np.ones(len(parts), dtype=np.bool_), targets.max()
        for _ in range(_MOST_TRADES * len(parts)):
            heavy = int(np.where(is_open, excess, excess.min()).argmax())
            if excess[heavy] <= min(_TOLERANCE * scale, excess.min() + _MOST_SPREAD * scale) or not is_open[heavy]:
                break
            is_partner = np.zeros_like(is_open)
            is_partner[max(0, heavy - _PARTNERS) : heavy + _PARTNERS + 1] = True
            is_partner[_list_least(excess, _PARTNERS)] = True
            partners = np.flatnonzero(is_partner & (excess < excess[heavy]))
            trade = self._find_trade(
                offers[heavy], [offers[part] for part in partners], excess[heavy] - excess[partners]
            )
            if trade is None:
                is_open[heavy] = False
                continue
            light, given, taken = partners[trade[0]], *trade[1:]
            for part, leaving, coming in ((heavy, given, taken), (light, taken, given)):
                members = np.sort(np.append(parts[part][parts[part] != leaving], coming))
                parts[part] = members[members < len(self.lengths)]
                offers[part], excess[part] = self._offer(parts[part]), self.count_tokens(parts[part]) - targets[part]
                is_open[part] = True
        return parts

    def _offer(self, part: Integers) -> Integers:
        """Return [3, samples]: places, lengths, and the tokens that each shares with the rest of the part.

        The last is an empty sample after all others. Swapping for it gives a sample away and takes none.
        """
        offer = np.zeros((3, len(part) + 1), dtype=np.int64)
        offer[0, :-1], offer[0, -1], offer[1, :-1] = part, len(self.lengths), self.lengths[part]
        offer[2, 1:-1] = self._share_within(part)
        offer[2, :-1] = np.maximum(offer[2, :-1], offer[2, 1:])
        return offer[:, :: -(1 + len(part) // _MOST_OFFERED)][:, ::-1]

    def _find_trade(self, heavy: Integers, lights: list[Integers], gaps: Integers) -> tuple[int, int, int] | None:
        """Return the partner, and the places given and taken, that most lower the larger excess of the two parts."""
        if not lights or heavy.shape[1] == 1:
            return None
        sizes = [offer.shape[1] for offer in lights]
        owners = np.repeat(np.arange(len(lights)), sizes)
        given, given_lengths, given_kept = heavy[:, :-1, None]
        taken, taken_lengths, taken_kept = np.concatenate(lights, axis=1)
        common = self._share_between(given, taken)  # [given, taken]
        # A newcomer shares with its closest member. If that is the one leaving, it shares what that one shared.
        in_heavy = np.where(common > given_kept, given_kept, common.max(0))
        closest = np.maximum.reduceat(common, np.cumsum(sizes) - sizes, axis=1)[:, owners]
        in_light = np.where(common > taken_kept, taken_kept, closest)
        heavy_change = (taken_lengths - in_heavy) - (given_lengths - given_kept)
        light_change = (given_lengths - in_light) - (taken_lengths - taken_kept)
        change = np.maximum(heavy_change, light_change - gaps[owners])
        scores = np.where(change < 0, change + _PRICE_OF_REPEATING * (heavy_change + light_change), np.inf)
        row, column = divmod(int(scores.argmin()), len(taken))
        return (owners[column], given[row, 0], taken[column]) if change[row, column] < 0 else None

    def _share_within(self, part: Integers) -> Integers:
        """Return how many tokens each member but the first shares with the member before it."""
        return np.minimum.reduceat(self.shared[: part[-1] + 1], part[:-1] + 1) if len(part) > 1 else part[:0]

    def _share_between(self, first: Integers, second: Integers) -> Integers:
        """Return how many tokens each pair of samples shares: a range minimum, looked up in a sparse table."""
        start, end = np.minimum(first, second) + 1, np.maximum(first, second) + 1
        level = np.frexp(end - start)[1] - 1  # two runs of 2**level entries cover those between them
        return np.minimum(self._minima[level, start], self._minima[level, end - (1 << level)])

    @functools.cached_property
    def _minima(self) -> Integers:
        """[level, place]: the least of the 2**level entries of `shared` from that place on."""
        levels = [np.append(self.shared, 0)]
        while (width := 1 << len(levels) - 1) < len(self.shared):
            levels.append(np.minimum(levels[-1], np.roll(levels[-1], -width)))
        return np.stack(levels)


def _list_least(values: Integers, count: int) -> Integers:
    """Return the places of the `count` least values. Ties go by place, so that every rank finds the same."""
    keys = values * len(values) + np.arange(len(values))
    return np.argpartition(keys, min(count, len(values)) - 1)[:count]
