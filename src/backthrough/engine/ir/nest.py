"""Strided index maps. They give a flat row its axes."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Axis(NamedTuple):
    size: int
    stride: int


class Nest(NamedTuple):
    """A nest is a set of nested loops, outermost first. Their n-th turn names the column offset + Σ index · stride.

    A stride of 0 repeats a column, which is how a value is broadcast, or an axis summed.
    """

    offset: int
    axes: tuple[Axis, ...]

    @staticmethod
    def of(offset: int, axes: Iterable[tuple[int, int]]) -> "Nest":
        """Make the shortest nest with these turns, so that equal maps are equal nests."""
        merged: list[Axis] = []
        for size, stride in axes:
            if merged and merged[-1].stride == size * stride:
                merged[-1] = Axis(merged[-1].size * size, stride)
            elif size != 1:
                merged.append(Axis(size, stride))
        return Nest(offset, tuple(merged))

    @staticmethod
    def run(start: int, width: int) -> "Nest":
        return Nest.of(start, [(width, 1)])

    @property
    def size(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    @property
    def innermost(self) -> Axis:
        return self.axes[-1] if self.axes else Axis(1, 0)

    @property
    def is_run(self) -> bool:
        return self == Nest.run(self.offset, self.size)

    def peel(self, size: int) -> tuple[int, "Nest"]:
        """Take `size` turns off the innermost axis. Return their stride, and the nest over such groups."""
        whole, stride = self.innermost
        assert whole % size == 0
        return stride, Nest.of(self.offset, [*self.axes[:-1], (whole // size, stride * size)])

    def strides_for(self, shape: Sequence[int]) -> tuple[int, ...] | None:
        """Return the strides with which loops of this shape take the same turns, if there are any."""
        strides, rest = [], self
        for size in reversed(shape):
            if rest.innermost.size % size:
                return None
            stride, rest = rest.peel(size)
            strides.append(stride)
        return tuple(reversed(strides))

    def columns(self) -> NDArray[np.int64]:
        """List the column of each turn."""
        columns = np.array([self.offset], np.int64)
        for size, stride in self.axes:
            columns = (columns[:, None] + stride * np.arange(size)).ravel()
        return columns


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
