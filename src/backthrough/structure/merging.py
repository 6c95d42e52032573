"""Build a forest from the leaves up, making each distinct subtree once."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from backthrough.engine.layout import NONE
from backthrough.structure.dag import Dag, Targets, starts_of
from backthrough.structure.forest import Forest, encode_classes


class Merger:
    """A node is known by its symbol and its children. Targets play no part in that."""

    def __init__(self) -> None:
        self.heights: list[int] = []
        self._nodes: dict[tuple[str | None, tuple[int, ...]], int] = {}
        self._roots: list[int] = []
        self._target_nodes: list[int] = []
        self._targets: list[str] = []
        self._target_ends: list[int] = []

    def node(self, symbol: str | None, children: Sequence[int] = ()) -> int:
        heights = self.heights
        node = self._nodes.setdefault((symbol, tuple(children)), len(heights))
        if node == len(heights):
            heights.append(1 + max(map(heights.__getitem__, children)) if children else 0)
        return node

    def mark(self, node: int, target: str) -> None:
        """Give a target to this occurrence of a node, in the structure that is being read."""
        self._target_nodes.append(node)
        self._targets.append(target)

    @property
    def structures(self) -> int:
        """This many have been finished."""
        return len(self._roots)

    def finish_structure(self, root: int) -> None:
        self._roots.append(root)
        self._target_ends.append(len(self._targets))

    def forest(self) -> Forest:
        vocabulary = sorted({symbol for symbol, _ in self._nodes if symbol is not None})
        places: dict[str | None, int] = {symbol: place for place, symbol in enumerate(vocabulary)}
        symbols = np.array([places.get(symbol, NONE) for symbol, _ in self._nodes], np.int64)
        counts = np.array([len(below) for _, below in self._nodes], np.int64)
        children = np.fromiter(chain.from_iterable(below for _, below in self._nodes), np.int64)
        heights, roots = np.array(self.heights, np.int64), np.array(self._roots, np.int64)
        dag, number = Dag(symbols, starts_of(counts), children, heights, roots).in_order()
        classes, codes = encode_classes(self._targets)
        marks = Targets.of(np.diff([0, *self._target_ends]), number[self._target_nodes], codes)
        return Forest(tuple(vocabulary), classes, dag, marks)
