"""Share a loop's columns out among units that never read each other, such as channels or heads."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from backthrough.engine.ir.graph import Node
from backthrough.engine.ir.nest import Nest
from backthrough.engine.ir.operations import Gather, Largest, Pointwise, Product, Scatter
from backthrough.engine.layout import NONE, Integers

# A node's tile lists its columns, in an array of shape (units,), (units, n) or (units, m, n).
Tiles = dict[Node, Integers]


def share_out(nodes: Sequence[Node], carried: dict[Node, Node]) -> Tiles:
    """Give each of a loop's nodes a tile. Unless all units come out alike in size, there is only one."""
    owners = _owners(nodes, carried)
    units = 1 + max(int(owner.max()) for owner in owners.values())
    if any(np.ptp(np.bincount(owner, minlength=units)) for owner in owners.values()):
        units, owners = 1, {node: np.zeros(node.width, np.int64) for node in nodes}
    tiles = {}
    for node, owner in owners.items():
        shape = _shape(node.width, node.width // units, nodes)
        tiles[node] = np.argsort(owner, kind="stable").reshape(units, *shape)
    return tiles


def nests_of(node: Node) -> tuple[Nest, ...]:
    if isinstance(node.op, Scatter):
        return node.op.nests
    return (node.op.nest,) if isinstance(node.op, Gather | Largest) else ()


def turns_at(nest: Nest, width: int) -> Integers:
    """List, for each column, the turns on which the nest names it. Short lists are filled with NONE."""
    columns = nest.columns()
    order, counts = np.argsort(columns, kind="stable"), np.bincount(columns, minlength=width)
    turns = np.full((width, counts.max()), NONE)
    turns[np.arange(counts.max()) < counts[:, None]] = order
    return turns


def _owners(nodes: Sequence[Node], carried: dict[Node, Node]) -> dict[Node, Integers]:
    """Find the unit of each column. Columns that meet in any operation belong to the same one."""
    names: dict[Node, Integers] = {}
    links: list[tuple[Integers, Integers]] = []
    count = 0
    for node in nodes:
        inside = [names[arg] for arg in node.args if arg in names]
        if isinstance(node.op, Product):
            return {node: np.zeros(node.width, np.int64) for node in nodes}
        if isinstance(node.op, Gather):
            names[node] = inside[0][node.op.nest.columns()]
        elif isinstance(node.op, Pointwise):
            names[node] = inside[0]
            links += [(inside[0], other) for other in inside[1:]]
        else:
            names[node] = count + np.arange(node.width)
            count += node.width
            terms = zip(node.args, nests_of(node), strict=True)
            links += [(names[arg], names[node][nest.columns()]) for arg, nest in terms if arg in names]
    links += [(names[state], names[new]) for state, new in carried.items()]
    ends = np.concatenate(links, axis=1)
    _, owner = connected_components(coo_array((np.ones(ends.shape[1], bool), ends), (count, count)), False)
    return {node: owner[name] for node, name in names.items()}


def _shape(width: int, share: int, nodes: Sequence[Node]) -> tuple[int, ...]:
    """Hold a share as a matrix if the loop broadcasts to, or sums, rows of that width. Any shape would be right."""
    for nest in (nest for node in nodes for nest in nests_of(node) if nest.size == width):
        row = nest.innermost.size
        if row < share and share % row == 0:
            return share // row, row
    return (share,) if share > 1 else ()
