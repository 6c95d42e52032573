"""`transitions` is a smoothed table of what followed the last symbol, and the last two.

A symbol is an event of a log, or a whole frame. After a context that was seen n times, with k distinct successors,

    p(y) = (count(y) − d + (s + d·k) · p′(y)) / (n + s),

where p′ is the same with one symbol less of context, and at last a base rate. A successor that was not seen has
only the term in p′. The discount d and the strength s are chosen for each length on validation data.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from backthrough.tasks import Arrays, Shapes
from backthrough.tasks.events.steps import Histories
from backthrough.tasks.shared.arrays import Floats, Indices

SHAPES: Shapes = {
    "after_none": (None, 2),
    "after_one": (None, 3),
    "after_two": (None, 4),
    "smoothing": (None, 2),
}
"""A row of counts holds a context, a successor and how often that followed."""

_COUNTS = "after_none", "after_one", "after_two"
_DISCOUNTS = 0, 0.4, 0.7, 0.9
_STRENGTHS = 0.5, 4, 32, 256, 1e6  # The last leaves that length of context unused.


@dataclass(frozen=True)
class _Level:
    """A level has a row for each context of one length, and a last, empty one for all others."""

    length: int
    keys: Indices
    shares: Any
    leftover: Floats

    @classmethod
    def of(cls, counts: Indices, symbols: int) -> Self:
        keys, rows = np.unique(_keys(counts[:, :-2], symbols), return_inverse=True)
        entries = counts[:, -1].astype(np.float64), (rows, counts[:, -2])
        shares = sparse.csr_array(entries, (len(keys) + 1, symbols))
        return cls(counts.shape[1] - 2, keys, shares, np.ones(len(keys) + 1))

    def smoothed(self, discount: float, strength: float) -> Self:
        """Turn counts into shares."""
        shares, totals = self.shares.copy(), self.shares.sum(1) + strength
        successors = np.diff(shares.indptr)
        shares.data = (shares.data - discount) / totals.repeat(successors)
        return replace(self, shares=shares, leftover=(strength + discount * successors) / totals)

    def share(self, rows: Indices, successors: Indices) -> Floats:
        """Look shares up by bisection, where SciPy would scan a row that may have thousands."""
        wanted = rows * self.shares.shape[1] + successors
        at = np.searchsorted(self._cells, wanted).clip(max=len(self._cells) - 1)
        return np.where(self._cells[at] == wanted, self.shares.data[at], 0)

    @cached_property
    def _cells(self) -> Indices:
        seen = self.shares.tocoo()
        return np.asarray(seen.row.astype(np.int64) * self.shares.shape[1] + seen.col)

    def rows(self, keys: Indices) -> Indices:
        at = np.searchsorted(self.keys, keys)
        return np.where(self.keys.take(at, mode="clip") == keys, at, len(self.keys))


@dataclass(frozen=True)
class Transitions:
    """Contexts are (N, 2): the symbol before last, and the last. With no levels, the base rate is all there is."""

    symbols: int
    levels: Sequence[_Level] = ()

    @classmethod
    def restore(cls, fitted: Arrays, symbols: int) -> Self:
        levels = zip([name for name in _COUNTS if name in fitted], fitted["smoothing"], strict=True)
        return cls(symbols, [_Level.of(fitted[name], symbols).smoothed(*how) for name, how in levels])

    def through(self, members: Any) -> Self:
        """Give the table of the events in the next symbol, from a sparse matrix of symbols by events."""
        return replace(self, levels=[replace(each, shares=each.shares @ members) for each in self.levels])

    def spread(self, contexts: Indices, base: NDArray[Any]) -> NDArray[Any]:
        """Give the probability of every successor, from base rates of the shape (N, width) and in their type."""
        chances = base.copy()
        for level, rows in self._found(contexts):
            chances *= level.leftover[rows, None].astype(base.dtype)
            seen = level.shares[rows].tocoo()
            chances[seen.row, seen.col] += seen.data.astype(base.dtype)
        return chances

    def log_chance(self, contexts: Indices, successors: Indices, log_base: Floats) -> Floats:
        """Give the log-probability of one successor to each context."""
        for level, rows in self._found(contexts):
            with np.errstate(divide="ignore"):
                seen = np.log(level.share(rows, successors))
            log_base = np.logaddexp(seen, np.log(level.leftover[rows]) + log_base)
        return log_base

    def shortlists(self, log_base: Floats, count: int) -> list[Any]:
        """Mark, for each level, the `count` likeliest of the successors that it has seen after each context.

        A level scales down all that it has not seen. So the likeliest of all are on these lists, or are the commonest.
        """
        found = []
        for depth, level in enumerate(self.levels, 1):
            seen = level.shares.tocoo()
            contexts = level.keys[seen.row, None] // self.symbols ** np.arange(level.length) % self.symbols
            shorter = Transitions(self.symbols, self.levels[:depth])
            chances = shorter.log_chance(
                np.pad(contexts, ((0, 0), (2 - level.length, 0))), seen.col, log_base[seen.col]
            )
            kept = np.lexsort((-chances, seen.row))[
                np.arange(seen.nnz) - level.shares.indptr[seen.row] < count
            ]
            found.append(sparse.csr_array((np.ones(len(kept)), (seen.row[kept], seen.col[kept])), seen.shape))
        return found

    def likeliest(
        self, contexts: Indices, log_base: Floats, commonest: Indices, shortlists: list[Any]
    ) -> Indices:
        """Rank as many successors to each context as `commonest` holds."""
        every = np.arange(len(contexts))
        listed = (
            each[rows].tocoo() for each, (_, rows) in zip(shortlists, self._found(contexts), strict=True)
        )
        cells = [
            every[:, None] * self.symbols + commonest,
            *(every[e.row] * self.symbols + e.col for e in listed),
        ]
        rows, codes = np.divmod(np.unique(np.concatenate(cells, axis=None)), self.symbols)
        order = np.lexsort((-self.log_chance(contexts[rows], codes, log_base[codes]), rows))
        return np.asarray(codes[order][np.searchsorted(rows, every)[:, None] + np.arange(len(commonest))])

    def _found(self, contexts: Indices) -> list[tuple[_Level, Indices]]:
        return [
            (level, level.rows(_keys(contexts[:, 2 - level.length :], self.symbols))) for level in self.levels
        ]


def contexts_of(layout: Histories, symbols: Indices) -> Indices:
    """Give each row's context. `symbols` has an entry for each row, and a last one for the time before the start."""
    return np.stack([symbols[layout.earlier(2)], symbols[layout.earlier(1)]], 1)


def fit(
    contexts: Indices,
    successors: Indices,
    symbols: int,
    loss: Callable[[Transitions], float],
    shortest: int = 1,
) -> Arrays:
    """Count what followed what, and smooth each level in turn as `loss` prefers.

    `shortest` is 0 if the base rate is not already that of whole symbols.
    """
    fitted: Arrays = {}
    levels: list[_Level] = []
    chosen = []
    for length, name in enumerate(_COUNTS[shortest:], shortest):
        seen = np.column_stack([contexts[:, 2 - length :], successors])
        fitted[name] = np.column_stack(np.unique(seen, axis=0, return_counts=True)).astype(np.int64)
        level = _Level.of(fitted[name], symbols)
        tried = list(product(_DISCOUNTS, _STRENGTHS))
        chosen.append(
            tried[np.argmin([loss(Transitions(symbols, [*levels, level.smoothed(*x)])) for x in tried])]
        )
        levels.append(level.smoothed(*chosen[-1]))
    return fitted | {"smoothing": np.array(chosen, np.float64)}


def _keys(contexts: Indices, symbols: int) -> Indices:
    return np.asarray(contexts @ symbols ** np.arange(contexts.shape[1], dtype=np.int64))
