"""A step is held as a small graph over rows.

A node holds one sequence's part of a tensor as a flat row, and is computed alike for every sequence. Its axes show
only in the nests of the gathers and scatters that read it.
"""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import torch

from backthrough.engine.ir.nest import Nest
from backthrough.engine.ir.operations import Const, Gather, Operation, Pointwise, Product, Scatter, Unit

T = TypeVar("T")


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    graph: "Graph"
    index: int
    op: Operation
    width: int
    args: tuple["Node", ...]

    def __add__(self, other: "Operand") -> "Node":
        return self.graph.apply(Pointwise.ADD, self, other)

    def __sub__(self, other: "Operand") -> "Node":
        return self.graph.apply(Pointwise.SUB, self, other)

    def __rsub__(self, other: float) -> "Node":
        return self.graph.apply(Pointwise.SUB, other, self)

    def __mul__(self, other: "Operand") -> "Node":
        return self.graph.apply(Pointwise.MUL, self, other)

    def __truediv__(self, other: "Operand") -> "Node":
        return self.graph.apply(Pointwise.DIV, self, other)

    def __rtruediv__(self, other: float) -> "Node":
        return self.graph.apply(Pointwise.DIV, other, self)

    def __neg__(self) -> "Node":
        return self.graph.apply(Pointwise.NEG, self)

    def __lt__(self, other: "Operand") -> "Node":
        return self.graph.apply(Pointwise.LESS, self, other)

    def __le__(self, other: "Operand") -> "Node":
        return self.graph.apply(Pointwise.AT_MOST, self, other)

    def __gt__(self, other: "Operand") -> "Node":
        return self.graph.apply(Pointwise.LESS, other, self)

    def __ge__(self, other: "Operand") -> "Node":
        return self.graph.apply(Pointwise.AT_MOST, other, self)

    __radd__ = __add__
    __rmul__ = __mul__

    def equals(self, other: "Operand") -> "Node":
        return self.graph.apply(Pointwise.EQUAL, self, other)

    def select(self, if_true: "Operand", if_false: "Operand") -> "Node":
        return self.graph.apply(Pointwise.SELECT, self, if_true, if_false)


Operand = Node | float


class Graph:
    """A graph makes nodes. Equal nodes are one object, and a node's index is above those of its arguments."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[Any, ...], Node] = {}

    def node(self, op: Operation, width: int, args: tuple[Node, ...] = ()) -> Node:
        key = (repr(op) if isinstance(op, Const) else op, width, args)  # As numbers, 0.0 and −0.0 are equal.
        return self._nodes.setdefault(key, Node(self, len(self._nodes), op, width, args))

    def const(self, value: float, width: int) -> Node:
        return self.node(Const(float(value)), width)

    def gather(self, node: Node, nest: Nest) -> Node:
        if isinstance(node.op, Const):
            return self.node(node.op, nest.size)
        if nest == Nest.run(0, node.width):
            return node
        if isinstance(node.op, Gather) and node.op.nest.is_run:
            return self.gather(node.args[0], nest._replace(offset=nest.offset + node.op.nest.offset))
        return self.node(Gather(nest), nest.size, (node,))

    def scatter(self, width: int, terms: Sequence[tuple[Node, Nest]]) -> Node:
        nodes, nests = zip(*terms, strict=True)
        return nodes[0] if nests == (Nest.run(0, width),) else self.node(Scatter(nests), width, nodes)

    def make(self, op: Operation, width: int, args: Sequence[Node]) -> Node:
        """Make a node of any kind, as simply as its arguments allow."""
        if isinstance(op, Pointwise):
            return self.apply(op, *args)
        return self.gather(args[0], op.nest) if isinstance(op, Gather) else self.node(op, width, tuple(args))

    def apply(self, op: Pointwise, *operands: Operand) -> Node:
        width = next(operand.width for operand in operands if isinstance(operand, Node))
        args = tuple(arg if isinstance(arg, Node) else self.const(arg, width) for arg in operands)
        assert all(arg.width == width for arg in args)
        if op is Pointwise.ADD and (merged := self._merge(*args) or self._merge(*reversed(args))):
            return merged
        if op is Pointwise.MUL and args[1].op == Const(1):
            return args[0]
        return self.node(op, width, args)

    def _merge(self, left: Node, right: Node) -> Node | None:
        """Make W x + U h + b one product, so that the sum stays in registers, and a sum of scatters one scatter."""
        if isinstance(left.op, Scatter) and isinstance(right.op, Scatter):
            return self.node(Scatter(left.op.nests + right.op.nests), left.width, left.args + right.args)
        if not (isinstance(left.op, Product) and isinstance(right.op, Product | Unit)):
            return None
        extra = right.op if isinstance(right.op, Product) else Product((), (right.op.block,))
        both = Product(left.op.matrices + extra.matrices, left.op.biases + extra.biases)
        return self.node(both, left.width, left.args + right.args)


def needed(roots: Iterable[Node], given: Container[Node] = ()) -> list[Node]:
    """List the roots and all that they depend on, arguments first, looking no further back than `given`."""
    seen, pending = set(), list(roots)
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            pending.extend(() if node in given else node.args)
    return sorted(seen, key=lambda node: node.index)


def pieces(node: Node) -> list[tuple[int, Node]]:
    """List the parts of a plain concatenation, each with its first column. Any other node is its own only part."""
    *starts, end = accumulate((arg.width for arg in node.args), initial=0)
    parts = list(zip(starts, node.args, strict=True))
    joined = Scatter(tuple(Nest.run(start, part.width) for start, part in parts))
    return parts if node.op == joined and end == node.width else [(0, node)]


class Signature(NamedTuple):
    """A signature gives the widths of a step's arguments, in their order.

    An input is new at every step. A constant belongs to a sequence, as a dropout mask does. A state is handed on.
    """

    inputs: tuple[int, ...]
    constants: tuple[int, ...] = ()
    states: tuple[int, ...] = ()

    @property
    def names(self) -> list[str]:
        """These are the tensors that `Row` nodes read."""
        kinds = zip(("input", "constant", "state"), self, strict=True)
        return [f"{kind}{k}" for kind, widths in kinds for k in range(len(widths))]

    def split(self, items: Sequence[T]) -> tuple[Sequence[T], Sequence[T], Sequence[T], Sequence[T]]:
        """Cut a list with an item for each argument into the inputs', constants', states' and the rest."""
        a = len(self.inputs)
        b = a + len(self.constants)
        c = b + len(self.states)
        return items[:a], items[a:b], items[b:c], items[c:]


@dataclass(frozen=True, eq=False)
class Program:
    """A program is one step, from its arguments to its new states and outputs."""

    graph: Graph
    inputs: tuple[Node, ...]
    constants: tuple[Node, ...]
    states: tuple[Node, ...]
    new_states: tuple[Node, ...]
    outputs: tuple[Node, ...]
    weight_shapes: tuple[tuple[int, int], ...]
    # For each new state and output, these are the places among (*arguments, *weights) that its gradient reaches.
    gradient_paths: tuple[tuple[int, ...], ...]
    dtype: torch.dtype = torch.float32  # Every node, argument and weight is held in it.

    @property
    def _ports(self) -> tuple[tuple[Node, ...], ...]:
        return self.inputs, self.constants, self.states, self.new_states, self.outputs

    @cached_property
    def signature(self) -> Signature:
        return Signature(*(tuple(node.width for node in port) for port in self._ports[:3]))

    @cached_property
    def output_widths(self) -> tuple[int, ...]:
        return tuple(node.width for node in self.outputs)

    @property
    def results(self) -> tuple[Node, ...]:
        return self.new_states + self.outputs

    @cached_property
    def nodes(self) -> list[Node]:
        """These are the arguments and all that the results need, arguments first."""
        return needed(node for port in self._ports for node in port)

    def moved(self, graph: Graph, find: Callable[[Node], Node]) -> "Program":
        """Return the program whose ports are the nodes of another graph that `find` gives for these."""
        names = "inputs", "constants", "states", "new_states", "outputs"
        ports: dict[str, Any] = {name: tuple(map(find, getattr(self, name))) for name in names}
        return replace(self, graph=graph, **ports)

    def rebuilt(self, make: Callable[[Graph, Node, list[Node]], Node]) -> "Program":
        """Copy the program to a new graph. `make(graph, node, new arguments)` gives each node's counterpart."""
        graph, new = Graph(), dict[Node, Node]()
        for node in self.nodes:
            new[node] = make(graph, node, [new[arg] for arg in node.args])
        return self.moved(graph, new.__getitem__)

    def text(self) -> str:
        """Write out all that the kernels depend on."""
        nodes = self.nodes
        number = {node: position for position, node in enumerate(nodes)}
        lines = [f"{n.op!r} {n.width} {[number[arg] for arg in n.args]}" for n in nodes]
        lines += [str([number[node] for node in port]) for port in self._ports]
        return "\n".join([*lines, str(self.weight_shapes), str(self.gradient_paths), str(self.dtype)])


class Unsupported(Exception):
    """The step cannot be compiled. The message completes "The step …"."""
