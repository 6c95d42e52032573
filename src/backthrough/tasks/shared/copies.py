"""A model that has trained on a copy of a case, or on a window that overlaps it, can look its answer up."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.cluster.hierarchy import DisjointSet

from backthrough.tasks.shared.arrays import Floats, Indices
from backthrough.tasks.shared.ragged import Ragged
from backthrough.tasks.shared.rescaled import Changes

Hashes = NDArray[np.uint64]

_BASE = 0x9E3779B97F4A7C15  # It is odd, so it has an inverse modulo 2⁶⁴.
_MARGIN = 10  # Chance gives a match in one data set of 2¹⁰.
_FEWEST_SHARED, _LEAST_SHARE = 4, 0.1  # Windows overlap if they share so many steps, and so much of one.
_MOST_TRIES = 2_000_000  # Where sequences begin alike, this many more pairs are tried at most.


@dataclass(frozen=True)
class Copies:
    content: Indices
    """Exact copies have one number."""
    overlaps: Indices
    """Each row is a pair of cases that share a stretch, the longest stretch first."""

    def blocks(self, groups: Indices | None, most: int) -> Indices:
        """Join the groups that copies or overlaps link, as long as a block holds at most `most` cases.

        Without that limit, one common answer such as "no idea" would chain all the persons together, and the
        windows of one long recording would be a single block.
        """
        groups = self.content if groups is None else groups
        copied = np.bincount(self.content)[self.content] > 1
        shared = pd.DataFrame({"content": self.content, "group": groups})[copied].drop_duplicates()
        shared = shared[shared.duplicated("content", keep=False)]
        nearest = self.overlaps[np.sort(np.unique(self.overlaps[:, 1], return_index=True)[1])]
        links = [*sorted(shared.groupby("content")["group"].unique(), key=len), *groups[nearest]]
        if not links:
            return groups
        sizes, blocks = np.bincount(groups), DisjointSet(range(groups.max() + 1))
        for linked in links:
            first, *rest = roots = {blocks[group] for group in linked}
            if (size := sizes[[*roots]].sum()) <= most:
                for other in rest:
                    blocks.merge(first, other)
                sizes[blocks[first]] = size
        return numbered(np.array([blocks[group] for group in groups]))

    def without(self, rows: Indices, others: Indices) -> Indices:
        """Leave out of `rows` the cases that are copies of `others`, or overlap them."""
        found = np.zeros(self.content.max() + 1, bool)
        found[self.content[others]] = True
        pairs = self.content[self.overlaps]
        found[pairs[found[pairs].any(1)]] = True
        return rows[~found[self.content[rows]]]


def numbered(keys: NDArray[np.generic]) -> Indices:
    """Number the distinct keys from 0, in the order in which they first come."""
    return np.asarray(pd.factorize(keys)[0], np.intp)


def hashed(rows: NDArray[np.generic]) -> Hashes:
    """Give each row a 64-bit hash. Two different rows all but never agree."""
    return np.asarray(pd.util.hash_pandas_object(pd.DataFrame(rows), index=False), np.uint64)


def surprise(symbols: NDArray[np.generic]) -> Floats:
    """Give each symbol's information in bits, from how often it comes."""
    codes = numbered(symbols)
    return np.asarray(np.log2(len(codes) / np.bincount(codes))[codes])


def beyond_chance(pairs: int) -> float:
    """Give the bits that a match must hold, if it is to be no accident among so many pairs."""
    return float(np.log2(pairs)) + _MARGIN


class Stretches:
    """Running sums give a hash of any stretch of rows, wherever it lies: Σ hash(rowᵢ) · baseⁱ, modulo 2⁶⁴."""

    def __init__(self, rows: Hashes) -> None:
        powers, self._inverses = (
            np.full(len(rows), base, np.uint64).cumprod() for base in (_BASE, pow(_BASE, -1, 2**64))
        )
        self._sums = np.concatenate([np.zeros(1, np.uint64), (rows * powers).cumsum()])

    def __call__(self, starts: Indices, lengths: Indices | int) -> Hashes:
        return np.asarray((self._sums[starts + lengths] - self._sums[starts]) * self._inverses[starts])


def copies_among(values: Floats, layout: Ragged) -> Copies:
    """Find the sequences that are copies, and those that begin with a stretch that another holds or ends in."""
    rows, starts, lengths = hashed(values + 0.0), layout.starts, layout.lengths
    stretch = Stretches(rows)
    content = numbered(stretch(starts, lengths))
    # A smooth signal's changes tell less than its values do, and a value that is held tells nothing.
    bits = np.minimum(surprise(rows), surprise(hashed(np.diff(values, axis=0, prepend=np.nan))))
    told = np.append(0, (bits * (rows != np.roll(rows, 1))).cumsum())
    needed = beyond_chance(len(rows) * len(lengths))
    span = max(_FEWEST_SHARED, int(needed * len(rows) / max(told[-1], 1) / 2))

    # Each row is tried as the place where another sequence begins, by a short stretch and then by all the rest.
    distinct = np.unique(content, return_index=True)[1]
    heads = distinct[lengths[distinct] >= span]
    heads = heads[np.argsort(stretch(starts[heads], span), kind="stable")]
    beginnings, first, alike = np.unique(stretch(starts[heads], span), return_index=True, return_counts=True)
    left = lengths[layout.owner] - layout.position
    places = np.flatnonzero(left >= span)
    found = pd.Index(beginnings).get_indexer(pd.Index(stretch(places, span)))
    places, found = places[found >= 0], found[found >= 0]
    # Several may begin alike, as the prefixes of one recording do.
    tries = Ragged(alike[found].clip(max=1 + _MOST_TRIES // max(int((alike[found] > 1).sum()), 1)))
    places, later = places[tries.owner], heads[first[found][tries.owner] + tries.position]
    # After these exact candidates come those that may each have been scaled.
    changes, count = Changes(values, layout), len(places)
    places, later = np.hstack([[places, later], changes.candidates(distinct)])
    earlier, shared = layout.owner[places], np.minimum(left[places], lengths[later])
    same = stretch(places, shared) == stretch(starts[later], shared)
    real = (
        (content[earlier] != content[later])
        & np.where(
            np.arange(len(places)) < count, same & (told[places + shared] - told[places] >= needed), ~same
        )
        & (shared >= _LEAST_SHARE * np.minimum(lengths[earlier], lengths[later]))
    )
    scaled = real & ~same
    real[scaled] = changes.agree(places[scaled], later[scaled], shared[scaled], needed)
    pairs = np.column_stack([earlier, later])[real]
    # Of two that begin together, the one whose place was tried comes second, so that each of them is joined to another.
    pairs = np.where(layout.position[places[real], None] == 0, pairs[:, ::-1], pairs)
    return Copies(content, pairs[np.argsort(-shared[real], kind="stable")])


def overlapping(spans: Indices) -> Indices:
    """Pair the clips that share samples, from each one's source, first sample and end. Neighbours come first."""
    starts, ends = spans[:, 0] * (spans[:, 2].max() + 1) + spans[:, 1:].T
    order = np.argsort(starts, kind="stable")
    later = Ragged(np.searchsorted(starts[order], ends[order]) - np.arange(1, len(order) + 1))
    pairs = order[np.column_stack([later.owner, later.owner + later.position + 1])]
    return np.asarray(pairs[np.argsort(later.position, kind="stable")])
