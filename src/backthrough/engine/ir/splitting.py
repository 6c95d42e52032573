"""Push slices down to the weights, so that `linear(x).chunk(4)` becomes four products, each in whole vectors."""

from collections import defaultdict
from itertools import pairwise
from typing import assert_never

from backthrough.engine.ir.graph import Graph, Node, Program
from backthrough.engine.ir.nest import Nest
from backthrough.engine.ir.operations import (
    Const,
    Gather,
    Largest,
    Operation,
    Pointwise,
    Product,
    Row,
    Scatter,
    Unit,
)

Part = tuple[int, int]  # A part has a first column and a width.

_FEW_PARTS, _NARROW = 8, 8  # Many narrow parts would leave most lanes idle.


def split_sliced(program: Program) -> Program:
    """Compute a node part by part where it is only ever read in parts that do not overlap."""
    asked = defaultdict[Node, set[Part]](set, {node: {(0, node.width)} for node in program.results})
    parts: dict[Node, list[Part]] = {}
    for node in reversed(program.nodes):
        wanted = sorted(asked[node])
        parts[node] = wanted if _narrowed(node.op, 0, 1) and _are_worth_it(wanted) else [(0, node.width)]
        for arg in node.args:
            asked[arg].update(_part_of(arg, node, part) for part in parts[node])

    graph = Graph()
    made: dict[tuple[Node, Part], Node] = {}

    def find(node: Node, part: Part) -> Node:
        return made.get((node, part)) or graph.gather(made[node, (0, node.width)], Nest.run(*part))

    for node in program.nodes:
        for start, width in parts[node]:
            args = [find(arg, _part_of(arg, node, (start, width))) for arg in node.args]
            if _is_slice(node.op):
                made[node, (start, width)] = args[0]
            else:
                made[node, (start, width)] = graph.make(
                    _narrowed(node.op, start, width) or node.op, width, args
                )
    return program.moved(graph, lambda node: made[node, (0, node.width)])


def _is_slice(op: Operation) -> bool:
    return isinstance(op, Gather) and op.nest.is_run


def _part_of(arg: Node, node: Node, part: Part) -> Part:
    """Find the part of an argument that this part of the node reads."""
    if isinstance(node.op, Gather) and node.op.nest.is_run:
        return node.op.nest.offset + part[0], part[1]
    return part if isinstance(node.op, Pointwise) else (0, arg.width)


def _narrowed(op: Operation, start: int, width: int) -> Operation | None:
    """Return the operation that computes only these columns, if there is one."""
    match op:
        case Pointwise() | Const():
            return op
        case Unit(block):
            return Unit(block.shifted(start))
        case Product(matrices, biases):
            return Product(*(tuple(block.shifted(start) for block in each) for each in (matrices, biases)))
        case Gather(nest):
            stride = nest.innermost.stride
            return (
                Gather(Nest.of(nest.offset + start * stride, [(width, stride)]))
                if len(nest.axes) < 2
                else None
            )
        case Row() | Scatter() | Largest():
            return None
        case _:
            assert_never(op)


def _are_worth_it(parts: list[Part]) -> bool:
    apart = all(start + width <= after for (start, width), (after, _) in pairwise(parts))
    return apart and (len(parts) <= _FEW_PARTS or min(width for _, width in parts) >= _NARROW)
