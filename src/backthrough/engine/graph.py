"""A step as a small graph over rows.

Each node is one run of columns, computed alike for every row of the batch. There is no slice and no
concatenation: a tensor is a tuple of nodes, side by side.
"""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple


class Block(NamedTuple):
    """Where a part of a weight starts. A vector is one row. `transposed` means that it is stored (in, out)."""

    weight: int
    row: int
    column: int
    transposed: bool = False

    def shifted(self, outputs: int = 0, inputs: int = 0) -> "Block":
        down, right = (inputs, outputs) if self.transposed else (outputs, inputs)
        return self._replace(row=self.row + down, column=self.column + right)

    def flipped(self) -> "Block":
        return self._replace(transposed=not self.transposed)


class Affine(NamedTuple):
    """Σ operand · matrixᵀ + Σ bias, with one matrix for each operand."""

    matrices: tuple[Block, ...]
    biases: tuple[Block, ...] = ()


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """`op` is a name in `primitives.POINTWISE` or one of these, with its `detail`:

    row      (tensor's name, first column): part of an input or a state
    unit     Block: per-unit weights, the same for each row
    const    a float
    product  Affine, over the operands in `args`
    total    the sum over a row's columns, of width 1
    spread   a value of width 1, repeated
    """

    graph: "Graph"
    index: int
    op: str
    width: int
    args: tuple["Node", ...]
    detail: Any

    def __add__(self, other: "Operand") -> "Node":
        return self.graph.apply("add", self, other)

    def __sub__(self, other: "Operand") -> "Node":
        return self.graph.apply("sub", self, other)

    def __rsub__(self, other: float) -> "Node":
        return self.graph.apply("sub", other, self)

    def __mul__(self, other: "Operand") -> "Node":
        return self.graph.apply("mul", self, other)

    def __truediv__(self, other: "Operand") -> "Node":
        return self.graph.apply("div", self, other)

    def __rtruediv__(self, other: float) -> "Node":
        return self.graph.apply("div", other, self)

    def __neg__(self) -> "Node":
        return self.graph.apply("neg", self)

    def __lt__(self, other: "Operand") -> "Node":
        return self.graph.apply("less", self, other)

    def __le__(self, other: "Operand") -> "Node":
        return self.graph.apply("at_most", self, other)

    def __gt__(self, other: "Operand") -> "Node":
        return self.graph.apply("less", other, self)

    def __ge__(self, other: "Operand") -> "Node":
        return self.graph.apply("at_most", other, self)

    __radd__ = __add__
    __rmul__ = __mul__

    def then(self, op: str) -> "Node":
        return self.graph.apply(op, self)

    def select(self, if_true: "Operand", if_false: "Operand") -> "Node":
        return self.graph.apply("select", self, if_true, if_false)


Operand = Node | float
Value = tuple[Node, ...]


class Graph:
    """Makes nodes. Equal nodes are one object, and a node's index is above those of its arguments."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[Any, ...], Node] = {}

    def __len__(self) -> int:
        return len(self._nodes)

    def node(self, op: str, width: int, args: tuple[Node, ...] = (), detail: Any = None) -> Node:
        key = (op, width, args, repr(detail))
        return self._nodes.setdefault(key, Node(self, len(self._nodes), op, width, args, detail))

    def const(self, value: float, width: int) -> Node:
        return self.node("const", width, detail=float(value))

    def spread(self, node: Node, width: int) -> Node:
        if node.op == "const":
            return self.const(node.detail, width)
        return node if width == 1 else self.node("spread", width, (node,))

    def total(self, node: Node) -> Node:
        return node if node.width == 1 else self.node("total", 1, (node,))

    def apply(self, op: str, *operands: Operand) -> Node:
        width = next(operand.width for operand in operands if isinstance(operand, Node))
        args = tuple(arg if isinstance(arg, Node) else self.const(arg, width) for arg in operands)
        assert all(arg.width == width for arg in args)
        if op == "add" and (merged := self._merge(*args) or self._merge(*reversed(args))):
            return merged
        if op == "mul" and args[1].op == "const" and args[1].detail == 1:
            return args[0]
        return self.node(op, width, args)

    def _merge(self, left: Node, right: Node) -> Node | None:
        """W x + U h + b as one product, so that the sum stays in registers."""
        if left.op != "product" or right.op not in ("product", "unit"):
            return None
        extra = right.detail if right.op == "product" else Affine((), (right.detail,))
        both = Affine(left.detail.matrices + extra.matrices, left.detail.biases + extra.biases)
        return self.node("product", left.width, left.args + right.args, both)


def needed(roots: Iterable[Node], given: Container[Node] = ()) -> list[Node]:
    """The roots and all that they depend on, arguments first, looking no further back than `given`."""
    seen, pending = set(), list(roots)
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            pending.extend(() if node in given else node.args)
    return sorted(seen, key=lambda node: node.index)


def columns(value: Value) -> Iterator[tuple[int, Node]]:
    """Each node of a value, with its first column."""
    start = 0
    for node in value:
        yield start, node
        start += node.width


def width_of(value: Value) -> int:
    return sum(node.width for node in value)


@dataclass(frozen=True, eq=False)
class Program:
    """One step. A state and its successor are cut at the same columns."""

    graph: Graph
    inputs: tuple[Value, ...]
    states: tuple[Value, ...]
    new_states: tuple[Value, ...]
    outputs: tuple[Value, ...]
    weight_shapes: tuple[tuple[int, int], ...]
    # For each new state and output, the places among (*inputs, *states, *weights) that its gradient reaches.
    gradient_paths: tuple[tuple[int, ...], ...]

    @property
    def results(self) -> list[Node]:
        return [node for value in self.new_states + self.outputs for node in value]

    def text(self) -> str:
        """All that the generated code depends on."""
        ports = (self.inputs, self.states, self.new_states, self.outputs)
        nodes = needed(node for port in ports for value in port for node in value)
        number = {node: position for position, node in enumerate(nodes)}
        lines = [f"{n.op} {n.width} {[number[arg] for arg in n.args]} {n.detail!r}" for n in nodes]
        lines += [str([[number[node] for node in value] for value in port]) for port in ports]
        return "\n".join([*lines, str(self.weight_shapes), str(self.gradient_paths)])


class Unsupported(Exception):
    """The step cannot be compiled. The message completes "The step …"."""
