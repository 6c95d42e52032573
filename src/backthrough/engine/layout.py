"""These types say how a batch lies in its tensors: as sequences, padded or packed, or as a DAG in levels."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from backthrough.errors import InputError

Integers = NDArray[np.int64]
NONE = -1  # This stands in place of a child or a row of the input, and reads as zeros.


class Layout(NamedTuple):
    """Padded tensors are (T, B, width), and packed ones (Σ lengths, width).

    The kernels trust these numbers, so they come only from the two checked constructors, and are private copies.
    """

    steps: int
    batch: int
    rows: int  # steps taken, over all sequences
    lengths: Integers | None = None  # descending
    order: Integers | None = None  # the sequence that has each of those lengths
    offsets: Integers | None = None  # packed: the row at which each time begins
    reverse: bool = False  # Each sequence is run from its end.

    @staticmethod
    def padded(steps: int, batch: int, lengths: Tensor | None = None) -> "Layout":
        if lengths is None:
            return Layout(steps, batch, steps * batch)
        given = np.array(lengths.tolist(), np.int64)
        if given.shape != (batch,):
            raise InputError(f"lengths must have shape ({batch},), one for each sequence, not {given.shape}")
        if batch and not 0 <= given.min() <= given.max() <= steps:
            raise InputError(f"lengths must lie in 0 to {steps}, but run from {given.min()} to {given.max()}")
        order = np.argsort(-given, kind="stable").astype(np.int64)
        return Layout(steps, batch, int(given.sum()), given[order], order)

    @staticmethod
    def packed(rows: int, batch_sizes: Tensor) -> "Layout":
        sizes = np.array(batch_sizes.tolist(), np.int64)
        if (
            sizes.ndim != 1
            or not sizes.size
            or sizes[-1] < 0
            or (np.diff(sizes) > 0).any()
            or sizes.sum() != rows
        ):
            raise InputError(f"batch_sizes must descend and add up to the packed data's {rows} rows")
        lengths = np.searchsorted(-sizes, -np.arange(sizes[0])).astype(np.int64)
        return Layout(len(sizes), int(sizes[0]), rows, lengths, None, np.cumsum(sizes) - sizes)

    @property
    def shape(self) -> tuple[int, ...]:
        """A tensor in this layout has this shape, and then its width."""
        return (self.steps, self.batch) if self.offsets is None else (self.rows,)

    def lengths_in_order(self) -> Tensor | None:
        if self.lengths is None:
            return None
        return torch.from_numpy(self.lengths if self.order is None else self.lengths[np.argsort(self.order)])

    def pad(self, tensor: Tensor) -> Tensor:
        if self.offsets is None:
            return tensor
        padded = tensor.new_zeros(self.steps, self.batch, tensor.shape[-1])
        return padded.index_put(self._positions(tensor.device), tensor)

    def unpad(self, tensor: Tensor) -> Tensor:
        return tensor if self.offsets is None else tensor[self._positions(tensor.device)]

    def _positions(self, device: torch.device) -> tuple[Tensor, ...]:
        assert self.lengths is not None
        live = np.arange(self.steps)[:, None] < self.lengths
        return tuple(torch.from_numpy(index).to(device) for index in live.nonzero())


@dataclass(frozen=True, eq=False)
class Levels:
    """Nodes are numbered level by level. The first holds the leaves, and a child lies in an earlier one.

    The kernels trust these numbers, so they come only from `checked`, and are private copies.
    """

    bounds: Integers  # the node at which each level begins, and then the number of nodes
    children: Integers  # (nodes, arity)
    inputs: Integers  # each node's row of x
    input_rows: int

    @staticmethod
    def checked(bounds: ArrayLike, children: ArrayLike, inputs: ArrayLike, input_rows: int) -> "Levels":
        edges, below, rows = (np.array(each, np.int64, order="C") for each in (bounds, children, inputs))
        if rows.ndim != 1 or below.ndim != 2 or len(below) != len(rows):
            raise InputError("Every node needs one row of children and one input.")
        if edges.ndim != 1 or len(edges) < 2 or edges[0] or edges[-1] != len(rows):
            raise InputError(f"The levels must run from 0 to the number of nodes, {len(rows)}.")
        if ((edges < 0) | (edges > len(rows))).any() or (np.diff(edges) < 0).any():
            raise InputError("The levels must be in order.")
        level_starts = np.repeat(edges[:-1], np.diff(edges) * below.shape[1])
        if below.min(initial=NONE) < NONE or (below.ravel() >= level_starts).any():
            raise InputError("Every child must be a node of an earlier level.")
        if rows.min(initial=NONE) < NONE or rows.max(initial=NONE) >= input_rows:
            raise InputError(f"Every node's input must be one of the {input_rows} rows of x.")
        return Levels(edges, below, rows, input_rows)

    @property
    def nodes(self) -> int:
        return len(self.inputs)

    @property
    def arity(self) -> int:
        return int(self.children.shape[1])
