"""A node of the graph performs one of these operations.

Code that looks at an operation matches on all of them and ends in `assert_never`, so mypy finds each place that a
new one must reach.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from backthrough.engine.ir.nest import Nest

if TYPE_CHECKING:
    from backthrough.engine.ir.graph import Node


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


def _chain_power(g: "Node", y: "Node", a: "Node", b: "Node") -> tuple["Node", "Node"]:
    # The slope in a is b·aᵇ⁻¹. At a = 0, y / a cannot give that power, and PyTorch takes the slope in b as zero.
    zero = a.equals(0)
    lowered = zero.select((b > 1).select(0, b.equals(1).select(1, math.inf)), y / a)
    return g * b.equals(0).select(0, b * lowered), g * zero.select(b >= 0, 0).select(0, y * Pointwise.LOG(a))


@dataclass(frozen=True)
class Rule:
    """`chain(g, y, *arguments)` gives each argument's gradient, or None, from the gradient g of the result y."""

    evaluate: Callable[..., Tensor]
    chain: Callable[..., tuple["Node | None", ...]]
    costly: bool = False  # The result is worth saving for the backward step.


class Pointwise(Enum):
    """The node works on each column alone. A mask is held as 0 or 1."""

    ADD = Rule(torch.add, lambda g, y, a, b: (g, g))
    SUB = Rule(torch.sub, lambda g, y, a, b: (g, -g))
    MUL = Rule(torch.mul, lambda g, y, a, b: (g * b, g * a))
    NEG = Rule(torch.neg, lambda g, y, a: (-g,))
    DETACH = Rule(torch.detach, lambda g, y, a: (None,))
    LESS = Rule(lambda a, b: (a < b).to(a.dtype), lambda g, y, a, b: (None, None))
    AT_MOST = Rule(lambda a, b: (a <= b).to(a.dtype), lambda g, y, a, b: (None, None))
    EQUAL = Rule(lambda a, b: (a == b).to(a.dtype), lambda g, y, a, b: (None, None))
    ROUND = Rule(torch.round, lambda g, y, a: (None,))
    WITH_SLOPE = Rule(WithSlope.apply, lambda g, y, value, x, slope: (g, g * slope, None))
    SELECT = Rule(
        lambda c, a, b: torch.where(c != 0, a, b),
        lambda g, y, c, a, b: (None, c.select(g, 0), c.select(0, g)),
    )
    DIV = Rule(torch.div, lambda g, y, a, b: (g / b, -(g / b) * y), costly=True)
    SQRT = Rule(torch.sqrt, lambda g, y, a: (g / (2 * y),), costly=True)
    SIGMOID = Rule(torch.sigmoid, lambda g, y, a: (g * (y * (1 - y)),), costly=True)
    TANH = Rule(torch.tanh, lambda g, y, a: (g * (1 - y * y),), costly=True)
    EXP = Rule(torch.exp, lambda g, y, a: (g * y,), costly=True)
    EXPM1 = Rule(torch.expm1, lambda g, y, a: (g * Pointwise.EXP(a),), costly=True)
    LOG = Rule(torch.log, lambda g, y, a: (g / a,), costly=True)
    LOG1P = Rule(torch.log1p, lambda g, y, a: (g / (1 + a),), costly=True)
    POW = Rule(torch.pow, _chain_power, costly=True)
    SIN = Rule(torch.sin, lambda g, y, a: (g * Pointwise.COS(a),), costly=True)
    COS = Rule(torch.cos, lambda g, y, a: (-g * Pointwise.SIN(a),), costly=True)
    ATAN = Rule(torch.atan, lambda g, y, a: (g / (1 + a * a),), costly=True)
    ERF = Rule(
        torch.erf, lambda g, y, a: (g * Pointwise.EXP(-(a * a)) * (2 / math.sqrt(math.pi)),), costly=True
    )

    def __call__(self, *operands: "Node | float") -> "Node":
        """Make the node that applies this operation. At least one operand is a node."""
        node = next(operand for operand in operands if not isinstance(operand, int | float))
        return node.graph.apply(self, *operands)

    def __repr__(self) -> str:
        return self.name


Operation = Row | Unit | Const | Product | Gather | Scatter | Largest | Pointwise
