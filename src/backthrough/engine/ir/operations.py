"""A node of the graph performs one of these operations.

Code that looks at an operation matches on all of them and ends in `assert_never`, so mypy finds each place that a
new one must reach.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from backthrough.engine.ir.nest import Nest


class Block(NamedTuple):
    """A block is a part of a weight, given by its corner. A vector is one row. `transposed` means (in, out)."""

    weight: int
    row: int
    column: int
    transposed: bool = False

    def shifted(self, outputs: int = 0, inputs: int = 0) -> "Block":
        down, right = (inputs, outputs) if self.transposed else (outputs, inputs)
        return self._replace(row=self.row + down, column=self.column + right)

    def flipped(self) -> "Block":
        return self._replace(transposed=not self.transposed)


@dataclass(frozen=True)
class Row:
    """The node reads a sequence's row of an argument, such as "input0", "constant0" or "state1"."""

    tensor: str


@dataclass(frozen=True)
class Unit:
    """The node reads one weight a unit, the same for each row."""

    block: Block


@dataclass(frozen=True)
class Const:
    value: float


@dataclass(frozen=True)
class Product:
    """The node is Σ argument · matrixᵀ + Σ bias, with one matrix for each argument."""

    matrices: tuple[Block, ...]
    biases: tuple[Block, ...] = ()


@dataclass(frozen=True)
class Gather:
    """Column n of the node is the column of its argument that the nest names on turn n.

    Slices, transposes and broadcasts are all gathers.
    """

    nest: Nest


@dataclass(frozen=True)
class Scatter:
    """The node starts at zero, and column n of each argument is added where that argument's nest points on turn n.

    Sums along axes and concatenations are scatters. A scatter is the adjoint of a gather.
    """

    nests: tuple[Nest, ...]


@dataclass(frozen=True)
class Largest:
    """The node is a scatter of one argument that keeps the largest value in each column."""

    nest: Nest


class WithSlope(torch.autograd.Function):
    """The result is `value`, and its gradient also reaches x, multiplied by `slope`."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, x: Tensor, slope: Tensor) -> Tensor:
        ctx.save_for_backward(slope)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, gradient * ctx.saved_tensors[0], None


@dataclass(frozen=True)
class Rule:
    evaluate: Callable[..., Tensor]
    costly: bool = False  # The result is worth saving for the backward step.


class _InGraph(Protocol):
    @property
    def graph(self) -> Any: ...


N = TypeVar("N", bound=_InGraph)


class Pointwise(Enum):
    """The node works on each column alone. A mask is held as 0 or 1."""

    ADD = Rule(torch.add)
    SUB = Rule(torch.sub)
    MUL = Rule(torch.mul)
    NEG = Rule(torch.neg)
    DETACH = Rule(torch.detach)
    LESS = Rule(lambda a, b: (a < b).to(a.dtype))
    AT_MOST = Rule(lambda a, b: (a <= b).to(a.dtype))
    EQUAL = Rule(lambda a, b: (a == b).to(a.dtype))
    ROUND = Rule(torch.round)
    WITH_SLOPE = Rule(WithSlope.apply)
    SELECT = Rule(lambda c, a, b: torch.where(c != 0, a, b))
    DIV = Rule(torch.div, costly=True)
    SQRT = Rule(torch.sqrt, costly=True)
    SIGMOID = Rule(torch.sigmoid, costly=True)
    TANH = Rule(torch.tanh, costly=True)
    EXP = Rule(torch.exp, costly=True)
    EXPM1 = Rule(torch.expm1, costly=True)
    LOG = Rule(torch.log, costly=True)
    LOG1P = Rule(torch.log1p, costly=True)
    POW = Rule(torch.pow, costly=True)
    SIN = Rule(torch.sin, costly=True)
    COS = Rule(torch.cos, costly=True)
    ATAN = Rule(torch.atan, costly=True)
    ERF = Rule(torch.erf, costly=True)

    def __call__(self, *operands: N | float) -> N:
        """Make the node that applies this operation. At least one operand is a node."""
        node = next(operand for operand in operands if not isinstance(operand, int | float))
        made: N = node.graph.apply(self, *operands)
        return made

    def __repr__(self) -> str:
        return self.name


Operation = Row | Unit | Const | Product | Gather | Scatter | Largest | Pointwise
