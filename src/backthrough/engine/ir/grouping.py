"""Take several sequences as one row, so that a state of a few numbers can fill a vector."""

from backthrough.engine.ir.graph import Graph, Node, Program
from backthrough.engine.ir.nest import Nest
from backthrough.engine.ir.operations import Gather, Largest, Product, Scatter, Unit


def grouped(program: Program, size: int) -> Program:
    """Return the program whose every column is `size` columns, one for each sequence. It must have no product."""

    def widened(nest: Nest) -> Nest:
        return Nest.of(
            nest.offset * size, [*((turns, stride * size) for turns, stride in nest.axes), (size, 1)]
        )

    def make(graph: Graph, node: Node, args: list[Node]) -> Node:
        op = node.op
        assert not isinstance(op, Product)
        if isinstance(op, Unit):
            return graph.gather(graph.node(op, node.width), Nest.of(0, [(node.width, 1), (size, 0)]))
        if isinstance(op, Gather | Largest):
            op = type(op)(widened(op.nest))
        elif isinstance(op, Scatter):
            op = Scatter(tuple(map(widened, op.nests)))
        return graph.make(op, node.width * size, args)

    return program.rebuilt(make)
