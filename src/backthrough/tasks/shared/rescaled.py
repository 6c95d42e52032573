"""Windows that were each normalised share no value, but the changes in their overlap differ only by a factor."""

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from backthrough.tasks.shared.arrays import Codes, Floats, Indices
from backthrough.tasks.shared.ragged import Ragged

_SPAN = 12  # The shape of so many steps finds a candidate.
_NEAR, _NEAREST = 0.05, 4
_SAMPLED, _MOST_CHANNELS, _LAGS = 64, 8, 5
_TOLERANCE = 0.1  # Rounding may make this share of a window's noise.
_MATCH, _NEAR_MISS = 2, 6  # These are multiples of the error that rounding usually makes.
_FINEST = 1e-5  # Values may have been written with six digits.
_AT_ONCE = 2**15


class _Channel:
    def __init__(self, values: Floats, layout: Ragged) -> None:
        self.changes = np.nan_to_num(np.diff(values, append=0), copy=False)
        self.changes[layout.is_last] = 0
        # The least gap between the largest values shows to what they were rounded, be it in decimals or in bits.
        sizes = np.nan_to_num(np.abs(values), copy=False)
        largest = np.unique(sizes[:: 1 + len(sizes) // 2**20])
        largest = largest[-max(len(largest) // 10, 100) :]
        gaps = np.diff(largest)
        grid = gaps.min() if len(gaps := gaps[gaps > 1e-12 * largest[-1]]) else 0
        self.grids = np.maximum(grid, _FINEST * np.maximum.reduceat(sizes, layout.starts)).clip(min=1e-100)

    def compared(self, rows: Indices, inside: Codes, owners: Indices) -> tuple[Floats, Floats, Floats]:
        """Give both sides' changes at a length of 1, and how far apart rounding would usually put them."""
        changes = self.changes[rows] * inside
        grids = self.grids[owners] / np.linalg.norm(changes, axis=2).clip(min=1e-100)
        one, other = _unit(changes)
        # Each end of a change has an error of variance grid² / 12.
        return one, other, np.hypot(*grids) * np.sqrt(inside.sum(1) / 6)


class Changes:
    """The channel with the most distinct changes finds overlaps, and some others must bear them out."""

    def __init__(self, values: Floats, layout: Ragged) -> None:
        distinct = [len(np.unique(each)) for each in np.diff(values[:_AT_ONCE], axis=0).T]
        chosen = np.argsort(np.negative(distinct), kind="stable")[:_MOST_CHANNELS]
        self.channels = [_Channel(values[:, at], layout) for at in chosen]
        self.main = self.channels[0].changes
        self.layout, self.noise = layout, _noise(self.main, layout)
        # A symbol is the ratio of two changes. Each change is in two symbols, so each has half of the information.
        symbols = (np.arctan2(self.main, np.roll(self.main, 1)) * 40).round().astype(np.intp) + 128
        self.bits = np.log2(len(symbols) / np.bincount(symbols)[symbols]) / 2

    def candidates(self, heads: Indices) -> tuple[Indices, Indices]:
        """Pair the rows with those of the sequences `heads` that begin in the same shape."""
        layout, found = self.layout, [np.empty((2, 0), np.intp)]
        heads = heads[(layout.lengths[heads] >= _SPAN) & (self.noise[heads] > 1e-5)]
        shapes = self._shapes(layout.starts[heads])
        heads, shapes = heads[shapes.any(1)], shapes[shapes.any(1)]
        # Equal shapes would slow the tree down. The first stands for them, and the others find it.
        firsts = np.unique(shapes.round(4), axis=0, return_index=True)[1]
        tree, heads = KDTree(shapes[firsts]), heads[firsts]
        rows = np.flatnonzero(layout.lengths[layout.owner] - layout.position >= _SPAN)
        for places in np.array_split(rows, -(-len(rows) // _AT_ONCE)) if len(heads) else ():
            apart, nearest = tree.query(self._shapes(places), _NEAREST, eps=0.5, distance_upper_bound=_NEAR)
            near = apart < 2 * _TOLERANCE * self.noise[layout.owner[places], None]
            found.append(np.stack([places[near.nonzero()[0]], heads[nearest[near]]]))
        places, later = np.hstack(found)
        return places, later

    def agree(self, places: Indices, later: Indices, shared: Indices, needed: float) -> Codes:
        """Mark the pairs that differ only by rounding over the `shared` steps, and hold the bits that are `needed`.

        Curves of one formula can do that too. But they also have near misses, or match again a period later.
        """
        apart, count = np.empty(len(places)), len(self.layout.lengths)
        for some in np.array_split(np.arange(len(places)), 1 + len(places) // _AT_ONCE):
            apart[some] = self._apart(places[some], later[some], shared[some], needed)
        near = apart < _NEAR_MISS
        found = apart < _MATCH
        found[near] &= ~pd.Index((self.layout.owner[places] * count + later)[near]).duplicated(keep=False)
        sure = 2 * np.bincount(later, found, count) > np.bincount(later, near, count)
        return np.asarray(found & sure[later])

    def _apart(self, places: Indices, later: Indices, shared: Indices, needed: float) -> Floats:
        """Give each pair's difference in rounding errors, or infinity if its agreement would show nothing."""
        count, owners = shared[:, None] - 1, np.stack([self.layout.owner[places], later])
        steps = np.arange(_SAMPLED) * np.maximum(count, _SAMPLED) // _SAMPLED
        inside, steps = steps < count, np.minimum(steps, count - 1)
        rows = np.stack([places, self.layout.starts[later]])[..., None] + steps
        one, other, rounding = self.channels[0].compared(rows, inside, owners)
        difference = np.linalg.norm(one - other, axis=1)
        good = difference < _TOLERANCE * self.noise[owners].min(0)
        # One spike would outweigh all the other steps, so most must agree by themselves.
        good &= 4 * (np.abs(one - other) > 0.2 * np.abs(one)).sum(1) <= inside.sum(1)
        good &= (self.bits[rows[1]] * inside * (other != 0)).sum(1) >= needed
        # The straight flanks of a saw agree by design.
        good &= 2 * (np.isclose(one[:, 1:], one[:, :-1]) & (one[:, 1:] != 0)).sum(1) < (one != 0).sum(1)
        apart, together = difference / rounding, self.layout.position[places] == 0
        for channel in self.channels[1:]:
            one, other, rounding = channel.compared(rows[:, good], inside[good], owners[:, good])
            # A channel may be derived in each window. But trials that begin together may share only a stimulus.
            most = np.where(together[good], np.minimum(_NEAR_MISS * rounding, 0.5), 0.5)
            good[good] = np.linalg.norm(one - other, axis=1) < most
        return np.where(good, apart, np.inf)

    def _shapes(self, rows: Indices) -> Floats:
        return _unit(self.main[rows[:, None] + np.arange(_SPAN - 1)])


def _unit(x: Floats) -> Floats:
    return np.asarray(x / np.linalg.norm(x, axis=-1, keepdims=True).clip(min=1e-300))


def _noise(changes: Floats, layout: Ragged) -> Floats:
    """Give the share of each sequence's changes that no linear rule predicts. Two clean sine waves agree by design."""
    scaled = changes / np.maximum.reduceat(np.abs(changes), layout.starts).clip(min=1e-300)[layout.owner]
    whole = layout.lengths[layout.owner] - layout.position > _LAGS
    lagged = np.lib.stride_tricks.sliding_window_view(np.pad(scaled, (0, _LAGS - 1)), _LAGS).T
    gram = [[np.add.reduceat(one * other * whole, layout.starts) for one in lagged] for other in lagged]
    sizes = np.linalg.eigvalsh(np.transpose(gram)).clip(min=0)
    return np.asarray(np.sqrt(sizes[:, 0] / sizes.mean(1).clip(min=1e-300)))
