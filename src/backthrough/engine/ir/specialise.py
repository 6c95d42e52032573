"""Simplify a step whose inputs are partly zero. A leaf then pays nothing for its missing children."""

from collections.abc import Container, Sequence
from functools import reduce
from operator import add
from typing import assert_never

from backthrough.engine.ir.graph import Graph, Node, Program, Value, needed
from backthrough.engine.ir.operations import Const, Pointwise, Product, Row, Spread, Total, Unit


def with_zero_inputs(program: Program, zeros: Container[int]) -> Program:
    """Return the step with those inputs left empty and never read."""
    graph = Graph()
    gone = {node for k, value in enumerate(program.inputs) if k in zeros for node in value}
    given = [node for value in program.inputs + program.constants + program.states for node in value]
    new: dict[Node, Node] = {}
    for node in needed([*given, *program.results]):
        args = tuple(new[arg] for arg in node.args)
        new[node] = graph.const(0, node.width) if node in gone else _simplified(graph, node, args)

    def rebuilt(values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(tuple(new[node] for node in value) for value in values)

    inputs = rebuilt([() if k in zeros else value for k, value in enumerate(program.inputs)])
    ports = map(rebuilt, (program.constants, program.states, program.new_states, program.outputs))
    constants, states, new_states, outputs = ports
    shapes, paths = program.weight_shapes, program.gradient_paths
    return Program(graph, inputs, constants, states, new_states, outputs, shapes, paths)


def _simplified(graph: Graph, node: Node, args: tuple[Node, ...]) -> Node:
    kept = [k for k, arg in enumerate(args) if arg.op != Const(0)]
    has_zero = len(kept) < len(args)
    match node.op:
        case Product(matrices, biases):
            if kept:
                product = Product(tuple(matrices[k] for k in kept), biases)
                return graph.node(product, node.width, tuple(args[k] for k in kept))
            units = [graph.node(Unit(bias), node.width) for bias in biases]
            return reduce(add, units) if units else graph.const(0, node.width)
        case Pointwise.MUL | Total() | Spread() if has_zero:
            return graph.const(0, node.width)
        case Pointwise.ADD if has_zero:
            return args[kept[0] if kept else 0]
        case Pointwise():
            return graph.apply(node.op, *args)
        case Row() | Unit() | Const() | Total() | Spread():
            return graph.node(node.op, node.width, args)
        case _:
            assert_never(node.op)
