"""A step is held as a small graph over rows.

Each node is one run of columns, computed alike for every row of the batch. There is no slice and no
concatenation: a tensor is a tuple of nodes, side by side.
"""

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from backthrough.engine.ir.operations import Const, Operation, Pointwise, Product, Spread, Total, Unit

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

    def select(self, if_true: "Operand", if_false: "Operand") -> "Node":
        return self.graph.apply(Pointwise.SELECT, self, if_true, if_false)


Operand = Node | float
Value = tuple[Node, ...]


class Graph:
    """A graph makes nodes. Equal nodes are one object, and a node's index is above those of its arguments."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[Any, ...], Node] = {}

    def __len__(self) -> int:
        return len(self._nodes)

    def node(self, op: Operation, width: int, args: tuple[Node, ...] = ()) -> Node:
        key = (repr(op) if isinstance(op, Const) else op, width, args)  # As numbers, 0.0 and −0.0 are equal.
        return self._nodes.setdefault(key, Node(self, len(self._nodes), op, width, args))

    def const(self, value: float, width: int) -> Node:
        return self.node(Const(float(value)), width)

    def spread(self, node: Node, width: int) -> Node:
        if isinstance(node.op, Const):
            return self.node(node.op, width)
        return node if width == 1 else self.node(Spread(), width, (node,))

    def total(self, node: Node) -> Node:
        return node if node.width == 1 else self.node(Total(), 1, (node,))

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
        """Make W x + U h + b one product, so that the sum stays in registers."""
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


def columns(value: Value) -> Iterator[tuple[int, Node]]:
    """Yield each node of a value, with its first column."""
    start = 0
    for node in value:
        yield start, node
        start += node.width


def width_of(value: Value) -> int:
    return sum(node.width for node in value)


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
    """A program is one step. A state and its successor are cut at the same columns."""

    graph: Graph
    inputs: tuple[Value, ...]
    constants: tuple[Value, ...]
    states: tuple[Value, ...]
    new_states: tuple[Value, ...]
    outputs: tuple[Value, ...]
    weight_shapes: tuple[tuple[int, int], ...]
    # For each new state and output, these are the places among (*arguments, *weights) that its gradient reaches.
    gradient_paths: tuple[tuple[int, ...], ...]

    @cached_property
    def signature(self) -> Signature:
        return Signature(*(tuple(map(width_of, port)) for port in (self.inputs, self.constants, self.states)))

    @cached_property
    def output_widths(self) -> tuple[int, ...]:
        return tuple(map(width_of, self.outputs))

    @property
    def results(self) -> list[Node]:
        return [node for value in self.new_states + self.outputs for node in value]

    def text(self) -> str:
        """Write out all that the kernels depend on."""
        ports = (self.inputs, self.constants, self.states, self.new_states, self.outputs)
        nodes = needed(node for port in ports for value in port for node in value)
        number = {node: position for position, node in enumerate(nodes)}
        lines = [f"{n.op!r} {n.width} {[number[arg] for arg in n.args]}" for n in nodes]
        lines += [str([[number[node] for node in value] for value in port]) for port in ports]
        return "\n".join([*lines, str(self.weight_shapes), str(self.gradient_paths)])


class Unsupported(Exception):
    """The step cannot be compiled. The message completes "The step …"."""
