"""Simplify a step whose inputs are partly zero. A leaf then pays nothing for its missing children."""

from collections.abc import Container
from functools import reduce
from operator import add
from typing import assert_never

from backthrough.engine.ir.graph import Graph, Node, Program
from backthrough.engine.ir.operations import Const, Gather, Largest, Pointwise, Product, Row, Scatter, Unit


def with_zero_inputs(program: Program, zeros: Container[int]) -> Program:
    """Return the same step, with a constant zero in place of each of those inputs."""
    gone = {node for k, node in enumerate(program.inputs) if k in zeros}
    return program.rebuilt(
        lambda graph, node, args: (
            graph.const(0, node.width) if node in gone else _simplified(graph, node, args)
        )
    )


def _simplified(graph: Graph, node: Node, args: list[Node]) -> Node:
    kept = [k for k, arg in enumerate(args) if arg.op != Const(0)]
    has_zero, zero = len(kept) < len(args), graph.const(0, node.width)
    match node.op:
        case Product(matrices, biases):
            if kept:
                product = Product(tuple(matrices[k] for k in kept), biases)
                return graph.node(product, node.width, tuple(args[k] for k in kept))
            units = [graph.node(Unit(bias), node.width) for bias in biases]
            return reduce(add, units) if units else zero
        case Scatter(nests):
            return graph.scatter(node.width, [(args[k], nests[k]) for k in kept]) if kept else zero
        case Pointwise.MUL if has_zero:
            return zero
        case Pointwise.ADD if has_zero:
            return args[kept[0] if kept else 0]
        case Row() | Unit() | Const() | Gather() | Largest() | Pointwise():
            return graph.make(node.op, node.width, args)
        case _:
            assert_never(node.op)
