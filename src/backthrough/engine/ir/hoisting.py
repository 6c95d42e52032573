"""Separate the products with a step's inputs from those with its state, so that they can be made before it."""

from backthrough.engine.ir.graph import Graph, Node, Program
from backthrough.engine.ir.operations import Pointwise, Product


def with_input_products(program: Program) -> tuple[Program, list[Node]]:
    """Return the program with W x + U h + b as (W x + b) + U h, and its products that read only inputs."""

    def make(graph: Graph, node: Node, args: list[Node]) -> Node:
        early = [arg in program.inputs for arg in node.args]
        if not isinstance(node.op, Product) or all(early) or not any(early):
            return graph.node(node.op, node.width, tuple(args))
        halves = []
        for is_input, biases in (True, node.op.biases), (False, ()):
            own = [k for k, each in enumerate(early) if each == is_input]
            product = Product(tuple(node.op.matrices[k] for k in own), biases)
            halves.append(graph.node(product, node.width, tuple(args[k] for k in own)))
        return graph.node(Pointwise.ADD, node.width, tuple(halves))

    apart = program.rebuilt(make)
    products = [node for node in apart.nodes if isinstance(node.op, Product)]
    return apart, [node for node in products if set(node.args) <= set(apart.inputs)]
