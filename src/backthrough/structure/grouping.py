"""A cell with a few places for children reads a wider node as a balanced tree of groups."""

from dataclasses import replace
from typing import TypeVar

import numpy as np

from backthrough.engine.layout import NONE, Integers
from backthrough.errors import InputError
from backthrough.structure.dag import Dag, gather_lists, starts_of
from backthrough.structure.forest import Forest

F = TypeVar("F", bound=Forest)


def grouped(forest: F, arity: int) -> tuple[F, Integers]:
    """Return the forest with at most `arity` children to a node, and the new number of each node.

    A wider node's children are put, in order, under nodes that have no symbol, and those again until few are left.
    """
    if arity < 2:
        raise InputError(
            f"A node has {forest.arity:,} children, and groups of {arity} cannot make them fewer."
        )
    dag = forest.dag
    symbols, heights, starts, children = dag.symbols, dag.heights, dag.starts, dag.children
    turns, turn = np.full(forest.nodes, np.iinfo(np.int64).max), 0
    while len(wide := np.flatnonzero((counts := np.diff(starts)) > arity)):
        groups = -(-counts[wide] // arity)
        owners, first = wide.repeat(groups), starts_of(groups)
        # Group k of g begins k/g of the way through its owner's children.
        k, g, total = np.arange(first[-1]) - first[:-1].repeat(groups), groups.repeat(groups), counts[owners]
        sizes = (k + 1) * total // g - k * total // g
        moved = children[gather_lists(starts, wide)[1]]
        # Each wide node takes its groups in place of its children. Both kinds of list lie in one pool.
        lists = np.arange(len(counts))
        lists[wide] = len(counts) + np.arange(len(wide))
        kept, places = gather_lists(np.concatenate([starts, starts[-1] + first[1:]]), lists)
        pool = np.concatenate([children, len(counts) + np.arange(len(owners))])
        starts, children = (
            np.concatenate([kept, kept[-1] + sizes.cumsum()]),
            np.concatenate([pool[places], moved]),
        )
        symbols = np.concatenate([symbols, np.full(len(owners), NONE)])
        heights = np.concatenate([heights, heights[owners]])
        turns, turn = np.concatenate([turns, np.full(len(owners), turn)]), turn + 1
    if not turn:
        return forest, np.arange(forest.nodes)
    # Groups come in levels of their own, just before their owners'.
    levels = np.unique(heights * (turn + 1) + np.minimum(turns, turn), return_inverse=True)[1]
    new, number = Dag(symbols, starts, children, levels, dag.roots).in_order()
    marks = forest.marks._replace(nodes=number[forest.marks.nodes])
    return replace(forest, dag=new, marks=marks), number[: forest.nodes]
