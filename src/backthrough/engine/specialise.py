"""A step with some of its inputs known to be zero. A leaf then pays nothing for its missing children."""

from collections.abc import Container, Sequence
from dataclasses import replace
from functools import reduce
from operator import add

from backthrough.engine.graph import Affine, Graph, Node, Program, Value, needed
from backthrough.engine.primitives import POINTWISE


def with_zero_inputs(program: Program, zeros: Container[int]) -> Program:
    """The same step, with those inputs left empty and never read."""
    graph = Graph()
    gone = {node for k, value in enumerate(program.inputs) if k in zeros for node in value}
    given = [node for value in program.inputs + program.states for node in value]
    new: dict[Node, Node] = {}
    for node in needed([*given, *program.results]):
        args = tuple(new[arg] for arg in node.args)
        new[node] = graph.const(0, node.width) if node in gone else _simplified(graph, node, args)

    def rebuilt(values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(tuple(new[node] for node in value) for value in values)

    inputs = rebuilt([() if k in zeros else value for k, value in enumerate(program.inputs)])
    ports = map(rebuilt, (program.states, program.new_states, program.outputs))
    return replace(
        program, graph=graph, inputs=inputs, states=next(ports), new_states=next(ports), outputs=next(ports)
    )


def _simplified(graph: Graph, node: Node, args: tuple[Node, ...]) -> Node:
    kept = [k for k, arg in enumerate(args) if not (arg.op == "const" and arg.detail == 0)]
    if node.op == "product":
        matrices, biases = node.detail
        if kept:
            affine = Affine(tuple(matrices[k] for k in kept), biases)
            return graph.node("product", node.width, tuple(args[k] for k in kept), affine)
        units = [graph.node("unit", node.width, detail=bias) for bias in biases]
        return reduce(add, units) if units else graph.const(0, node.width)
    if len(kept) < len(args):
        if node.op in ("mul", "total", "spread"):
            return graph.const(0, node.width)
        if node.op == "add":
            return args[kept[0] if kept else 0]
    if node.op in POINTWISE:
        return graph.apply(node.op, *args)
    return graph.node(node.op, node.width, args, node.detail)
