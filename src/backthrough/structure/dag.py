"""These arrays lie behind a forest. Each walk over them takes a whole level at a time."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from backthrough.engine.layout import Integers

UNSEEN = -2  # in place of a symbol that the vocabulary lacks


def starts_of(counts: Integers) -> Integers:
    """Lay lists of these lengths end to end. Return where each begins, and then where the last one ends."""
    starts = np.zeros(len(counts) + 1, np.int64)
    counts.cumsum(out=starts[1:])
    return starts


def gather_lists(starts: Integers, chosen: Integers) -> tuple[Integers, Integers]:
    """Choose among lists that lie end to end. Return their new starts, and the old places of their items."""
    firsts = starts[chosen]
    counts = starts[1:][chosen] - firsts
    new = starts_of(counts)
    return new, np.arange(new[-1]) + (firsts - new[:-1]).repeat(counts)


def distinct(values: Integers) -> Integers:
    """Do as `np.unique` does, in a fraction of its time on a batch."""
    ordered, new = np.sort(values), np.ones(len(values), bool)
    np.not_equal(ordered[1:], ordered[:-1], out=new[1:])
    return ordered.compress(new)


class Dag(NamedTuple):
    """Nodes are numbered in the order of their heights, so children come before their parents."""

    symbols: Integers  # into the vocabulary; or NONE, or UNSEEN
    starts: Integers  # Node n has `children[starts[n] : starts[n + 1]]`.
    children: Integers
    heights: Integers  # 0 at a leaf, and above those of a node's children
    roots: Integers

    def counts(self) -> Integers:
        """Count each node's children."""
        return self.starts[1:] - self.starts[:-1]

    def parents(self) -> Integers:
        """Give the parent of each of `children`."""
        return np.arange(len(self.heights)).repeat(self.counts())

    def bounds(self) -> Integers:
        """Find the node at which each level begins, and then the number of nodes."""
        return self.heights.searchsorted(np.arange(self.heights[-1] + 2 if len(self.heights) else 2))

    def select(self, nodes: Integers, roots: Integers) -> tuple["Dag", Integers]:
        """Return those nodes in that order, and the new number of each of them."""
        number = np.empty(len(self.heights), np.int64)
        number[nodes] = np.arange(len(nodes))
        starts, edges = gather_lists(self.starts, nodes)
        children = number[self.children[edges]]
        return Dag(self.symbols[nodes], starts, children, self.heights[nodes], number[roots]), number

    def in_order(self) -> tuple["Dag", Integers]:
        """Put nodes that are in any order into that of their heights, as `select` does."""
        return self.select(np.argsort(self.heights, kind="stable"), self.roots)

    def below(self, roots: Integers) -> Integers:
        """Find the nodes that the roots reach, in order."""
        fresh = np.ones(len(self.heights), bool)
        found, front = [roots[:0]], roots
        while len(front):
            found.append(front := distinct(front))
            fresh[front] = False
            front = self.children[gather_lists(self.starts, front)[1]]
            front = front[fresh[front]]
        return np.sort(np.concatenate(found))

    def totals(self, values: ArrayLike) -> NDArray[np.float64]:
        """For each node, sum the nodes' values over the tree that it stands for."""
        sums = np.broadcast_to(values, len(self.heights)).astype(np.float64)
        with np.errstate(over="ignore"):
            for start, stop in pairwise(self.bounds()[1:]):
                edges = self.starts[start : stop + 1]
                below = sums[self.children[edges[0] : edges[-1]]]
                sums[start:stop] += np.add.reduceat(below, edges[:-1] - edges[0])
        return sums

    def occurrences(self) -> Iterator[tuple[Integers, Integers]]:
        """Yield each occurrence's node and its structure, a depth at a time from the roots."""
        nodes, owners = self.roots, np.arange(len(self.roots))
        while len(nodes):
            yield nodes, owners
            starts, edges = gather_lists(self.starts, nodes)
            nodes, owners = self.children[edges], owners.repeat(starts[1:] - starts[:-1])


class Targets(NamedTuple):
    """Targets belong to occurrences, so one node may have several. They are in the structures' order."""

    starts: Integers  # for each structure, and then their number
    nodes: Integers
    codes: Integers  # into the classes

    @staticmethod
    def of(counts: ArrayLike, nodes: ArrayLike, codes: ArrayLike) -> "Targets":
        counts, nodes, codes = (np.asarray(each, np.int64) for each in (counts, nodes, codes))
        return Targets(starts_of(counts), nodes, codes)

    def counts(self) -> Integers:
        """Count each structure's targets."""
        return np.diff(self.starts)

    def owners(self) -> Integers:
        """Give each target's structure."""
        return np.arange(len(self.starts) - 1).repeat(self.counts())

    def select(self, structures: Integers, number: Integers) -> "Targets":
        starts, kept = gather_lists(self.starts, structures)
        return Targets(starts, number[self.nodes[kept]], self.codes[kept])
