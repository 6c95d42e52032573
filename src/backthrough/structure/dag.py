"""The arrays behind a forest, and the walks over them. Each walk takes a whole level at a time."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from backthrough.engine.layout import NONE, Integers

UNSEEN = -2  # in place of a symbol that the vocabulary lacks


class Dag(NamedTuple):
    """Nodes are numbered in the order of their heights, so children come before their parents."""

    symbols: Integers  # into the vocabulary; or NONE, or UNSEEN
    children: Integers  # (nodes, arity), filled up with NONE
    heights: Integers  # 0 at a leaf
    roots: Integers

    def bounds(self) -> Integers:
        """The node at which each level begins, and then the number of nodes."""
        return np.searchsorted(self.heights, np.arange(self.heights.max(initial=0) + 2))

    def select(self, nodes: Integers, roots: Integers) -> tuple["Dag", Integers]:
        """Those nodes in that order, and the new number of each of them. NONE stays NONE."""
        number = np.empty(len(self.heights) + 1, np.int64)
        number[nodes], number[NONE] = np.arange(len(nodes)), NONE
        children = number[self.children.take(nodes, 0)]
        return Dag(self.symbols[nodes], children, self.heights[nodes], number[roots]), number

    def in_order(self) -> tuple["Dag", Integers]:
        """`select`, to put nodes that are in any order into that of their heights."""
        return self.select(np.argsort(self.heights, kind="stable"), self.roots)

    def below(self, roots: Integers) -> Integers:
        """The nodes that the roots reach, in order."""
        fresh = np.ones(len(self.heights) + 1, bool)
        fresh[NONE] = False
        last = np.empty(len(fresh), np.int32)
        found, front = [roots[:0]], roots
        while len(front):
            order = np.arange(len(front))
            last[front] = order
            front = front[last[front] == order]  # each once, without a sort
            fresh[front] = False
            found.append(front)
            front = self.children.take(front, 0).ravel()
            front = front[fresh[front]]
        return np.sort(np.concatenate(found))

    def totals(self, values: ArrayLike) -> NDArray[np.float64]:
        """For each node, the sum of the nodes' values over the tree that it stands for."""
        sums = np.append(np.broadcast_to(values, len(self.heights)), 0).astype(np.float64)
        with np.errstate(over="ignore"):
            for start, stop in pairwise(self.bounds()):
                sums[start:stop] += sums[self.children[start:stop]].sum(1)
        return sums[:-1]

    def occurrences(self) -> Iterator[tuple[Integers, Integers]]:
        """Each occurrence's node and its structure, a depth at a time from the roots."""
        nodes, owners = self.roots, np.arange(len(self.roots))
        while len(nodes):
            yield nodes, owners
            children = self.children[nodes]
            nodes, owners = children[children != NONE], owners[np.nonzero(children != NONE)[0]]


class Targets(NamedTuple):
    """Targets belong to occurrences, so one node may have several. They are in the structures' order."""

    counts: Integers  # for each structure
    starts: Integers
    nodes: Integers
    codes: Integers  # into the classes

    @staticmethod
    def of(counts: ArrayLike, nodes: ArrayLike, codes: ArrayLike) -> "Targets":
        counts, nodes, codes = (np.asarray(each, np.int64) for each in (counts, nodes, codes))
        return Targets(counts, np.cumsum(counts) - counts, nodes, codes)

    def owners(self) -> Integers:
        """Each target's structure."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    def select(self, structures: Integers | slice, number: Integers) -> "Targets":
        counts = self.counts[structures]
        starts = np.cumsum(counts) - counts
        kept = np.arange(counts.sum()) + np.repeat(self.starts[structures] - starts, counts)
        return Targets(counts, starts, number[self.nodes[kept]], self.codes[kept])
