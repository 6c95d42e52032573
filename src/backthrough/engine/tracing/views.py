"""A traced tensor is held as a strided view of one node. Moving its axes computes nothing."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from backthrough.engine.ir.graph import Node, Unsupported
from backthrough.engine.ir.nest import Nest, dense_strides
from backthrough.engine.ir.operations import Const, Largest

Shape = tuple[int, ...]


class AcrossBatch(Unsupported):
    def __init__(self) -> None:
        super().__init__("works across the batch")


class Batch(NamedTuple):
    """This says where the sequences lie in a tensor. They may share their axis, as in (B·heads, d)."""

    axis: int
    inner: int = 1  # Each sequence has this many places in a row along the axis.

    def shifted(self, axes: int) -> "Batch":
        return Batch(self.axis + axes, self.inner)


@dataclass(frozen=True)
class View:
    """A view holds one sequence's part of a tensor. Without a `batch`, every sequence has the whole tensor."""

    node: Node
    offset: int
    shape: Shape
    strides: Shape
    batch: Batch | None

    @staticmethod
    def dense(node: Node, shape: Sequence[int], batch: Batch | None) -> "View":
        return View(node, 0, tuple(shape), dense_strides(shape), batch)

    @property
    def nest(self) -> Nest:
        return Nest.of(self.offset, zip(self.shape, self.strides, strict=True))

    def flat(self) -> Node:
        return self.node.graph.gather(self.node, self.nest)

    def filled(self, value: float, dim: int, size: int) -> "View":
        """Make a constant that differs in shape from this view only along one axis."""
        shape = _with(self.shape, self.own_axis(dim), size)
        return View.dense(self.node.graph.const(value, math.prod(shape)), shape, self.batch)

    def own_axis(self, dim: int) -> int:
        """Check that an axis lies within a sequence, and count it from the front."""
        if not self.shape:
            raise Unsupported("works along an axis of a tensor that has none")
        if self.batch and self.batch.axis == dim % len(self.shape):
            raise AcrossBatch
        return dim % len(self.shape)

    def reshape(self, shape: Sequence[int], batch: Batch | None) -> "View":
        assert math.prod(shape) == self.nest.size, "A rule gave another size than PyTorch did."
        strides = self.nest.strides_for(shape)
        if strides is None:
            return View.dense(self.flat(), shape, batch)
        return View(self.node, self.offset, tuple(shape), strides, batch)

    def reshape_whole(self, whole: Shape, sequences: int) -> "View":
        """Take the shape that PyTorch sees, and find the axis that the sequences end up in."""
        if self.batch is None:
            return self.reshape(whole, None)
        if whole == _with(self.shape, self.batch.axis, self.shape[self.batch.axis] * sequences):
            return self
        inside = self.batch.inner * math.prod(self.shape[self.batch.axis + 1 :])
        places = [
            Batch(axis, inside // tail)
            for axis, tail in enumerate(dense_strides(whole))
            if inside % tail == 0 and whole[axis] % (sequences * inside // tail) == 0
        ]
        if not places:
            raise AcrossBatch
        # A batch of one fits in several places. An axis to itself is what a larger batch would have.
        batch = min(places, key=lambda place: whole[place.axis] != sequences)
        return self.reshape(own_shape(whole, batch, sequences), batch)

    def permute(self, order: Sequence[int]) -> "View":
        order = [axis % len(order) for axis in order]
        shape, strides = (tuple(old[axis] for axis in order) for old in (self.shape, self.strides))
        batch = self.batch and self.batch._replace(axis=order.index(self.batch.axis))
        return View(self.node, self.offset, shape, strides, batch)

    def take(self, dim: int, indices: range) -> "View":
        axis = self.own_axis(dim)
        stride = self.strides[axis]
        return replace(
            self,
            offset=self.offset + indices.start * stride,
            shape=_with(self.shape, axis, len(indices)),
            strides=_with(self.strides, axis, stride * indices.step),
        )

    def unsqueeze(self, axis: int) -> "View":
        shape, strides = ((*old[:axis], 1, *old[axis:]) for old in (self.shape, self.strides))
        return View(
            self.node, self.offset, shape, strides, self.batch and self.batch.shifted(axis <= self.batch.axis)
        )

    def broadcast(self, shape: Sequence[int], batch: Batch | None) -> "View":
        strides = [stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True)]
        return View(
            self.node, self.offset, tuple(shape), (*[0] * (len(shape) - len(strides)), *strides), batch
        )

    def map(self, formula: Callable[..., Node], *others: Any) -> "View":
        return pointwise(formula, self, *others)

    def sum(self, dims: Collection[int]) -> "View":
        """Add up along these axes, which are left with a size of one."""
        shape, nest = self._reduced(dims)
        return View.dense(self.node.graph.scatter(math.prod(shape), [(self.flat(), nest)]), shape, self.batch)

    def largest(self, dims: Collection[int]) -> "View":
        shape, nest = self._reduced(dims)
        return View.dense(
            self.node.graph.node(Largest(nest), math.prod(shape), (self.flat(),)), shape, self.batch
        )

    def _reduced(self, dims: Collection[int]) -> tuple[Shape, Nest]:
        axes = {self.own_axis(dim) for dim in dims}
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(self.shape))
        strides = (0 if axis in axes else stride for axis, stride in enumerate(dense_strides(shape)))
        return shape, Nest.of(0, zip(self.shape, strides, strict=True))


def own_shape(whole: Sequence[int], batch: Batch | None, sequences: int) -> Shape:
    """Give the shape of one sequence's part of a tensor."""
    return tuple(whole) if batch is None else _with(whole, batch.axis, whole[batch.axis] // sequences)


def pointwise(formula: Callable[..., Node], *operands: Any) -> View:
    """Apply a formula to views that broadcast, and agree on where the batch is. Other operands are passed on."""
    views = [operand for operand in operands if isinstance(operand, View)]
    shape = np.broadcast_shapes(*(view.shape for view in views))
    batch = next((view.batch.shifted(len(shape) - len(view.shape)) for view in views if view.batch), None)
    nodes = [each.broadcast(shape, batch).flat() if isinstance(each, View) else each for each in operands]
    return View.dense(formula(*nodes), shape, batch)


def joined(parts: Sequence[View], dim: int) -> View:
    """Concatenate views along an axis."""
    first, axis = parts[0], parts[0].own_axis(dim)
    *starts, size = accumulate((part.shape[axis] for part in parts), initial=0)
    shape = _with(first.shape, axis, size)
    strides = dense_strides(shape)
    terms = [
        (part.flat(), Nest.of(start * strides[axis], zip(part.shape, strides, strict=True)))
        for start, part in zip(starts, parts, strict=True)
        if part.shape[axis]
    ]
    terms = [term for term in terms if term[0].op != Const(0)] or terms
    return View.dense(first.node.graph.scatter(math.prod(shape), terms), shape, first.batch)


def _with(values: Sequence[int], index: int, value: int) -> Shape:
    return (*values[:index], value, *values[index + 1 :])
