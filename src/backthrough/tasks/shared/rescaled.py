"""Windows that were each normalised share no value, but the changes in their overlap differ only by a factor."""

import numpy as np
from scipy.spatial import KDTree

from backthrough.tasks.shared.arrays import Codes, Floats, Indices
from backthrough.tasks.shared.ragged import Ragged

_SPAN = 12  # The shape of so many steps finds a candidate.
_NEAR, _NEAREST = 0.05, 4
_SAMPLED, _MOST_CHANNELS, _LAGS = 64, 8, 5
_TOLERANCE = 0.1  # Rounding may make this share of a window's noise.
_AT_ONCE = 2**15


class Changes:
    """The channel with the most distinct changes finds overlaps, and some others must bear them out."""

    def __init__(self, values: Floats, layout: Ragged) -> None:
        stride = -(-values.shape[1] // _MOST_CHANNELS)
        changes = np.nan_to_num(np.diff(values[:, ::stride].T, append=0), copy=False)
        changes[:, layout.is_last] = 0
        self.main, *self.others = sorted(changes, key=lambda each: -len(np.unique(each[:_AT_ONCE])))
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
        """Mark the pairs whose noise agrees too, over the `shared` steps, and holds the bits that are `needed`."""
        found = np.zeros(len(places), bool)
        for pairs in np.array_split(np.arange(len(places)), 1 + len(places) // _AT_ONCE):
            count = shared[pairs, None] - 1
            steps = np.arange(_SAMPLED) * np.maximum(count, _SAMPLED) // _SAMPLED
            inside, steps = steps < count, np.minimum(steps, count - 1)
            rows = np.stack([places[pairs], self.layout.starts[later[pairs]]])[..., None] + steps
            one, other = _unit(self.main[rows] * inside)
            noise = np.minimum(self.noise[self.layout.owner[places[pairs]]], self.noise[later[pairs]])
            good = np.linalg.norm(one - other, axis=1) < _TOLERANCE * noise
            # One spike would outweigh all the other steps, so most must agree by themselves.
            good &= 4 * (np.abs(one - other) > 0.2 * np.abs(one)).sum(1) <= inside.sum(1)
            good &= (self.bits[rows[1]] * inside * (other != 0)).sum(1) >= needed
            # The straight flanks of a saw agree by design.
            good &= 2 * (np.isclose(one[:, 1:], one[:, :-1]) & (one[:, 1:] != 0)).sum(1) < (one != 0).sum(1)
            for channel in self.others:
                one, other = _unit(channel[rows[:, good]] * inside[good])
                good[good] = np.linalg.norm(one - other, axis=1) < 0.5
            found[pairs] = good
        return found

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
