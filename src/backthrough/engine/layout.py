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
        order = (-given).argsort(kind="stable").astype(np.int64, copy=False)
        counts = (descending := given[order]).tolist()  # On so few numbers, Python is faster than NumPy.
        if batch and not 0 <= min(counts) <= max(counts) <= steps:
            raise InputError(f"lengths must lie in 0 to {steps}, but run from {min(counts)} to {max(counts)}")
        return Layout(steps, batch, sum(counts), descending, order)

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
    starts: Integers  # the first of each node's edges, and then their number
    children: Integers  # each edge's
    parents: Integers
    inputs: Integers  # each node's row of x
    input_rows: int
    arity: int  # the most children that a node has
    inner_inputs: bool  # Some node above the first level has a row of x.

    @staticmethod
    def checked(
        bounds: ArrayLike, counts: ArrayLike, children: ArrayLike, inputs: ArrayLike, input_rows: int
    ) -> "Levels":
        """`children` lists those of the first node, the second and so on, and `counts` says how many each has."""
        bounds, counts, children, rows = (
            np.array(each, np.int64, order="C") for each in (bounds, counts, children, inputs)
        )
        if rows.ndim != 1 or children.ndim != 1 or counts.shape != rows.shape:
            raise InputError("Every node needs one count of children and one input.")
        if bounds.ndim != 1 or len(bounds) < 2 or bounds[0] or bounds[-1] != len(rows):
            raise InputError(f"The levels must run from 0 to the number of nodes, {len(rows)}.")
        if (bounds[1:] < bounds[:-1]).any():
            raise InputError("The levels must be in order.")
        # Read without its sign, a negative number is too large.
        arity, starts = int(counts.view(np.uint64).max(initial=0)), np.zeros(len(rows) + 1, np.int64)
        counts.cumsum(out=starts[1:])
        if arity > len(children) or starts[-1] != len(children):
            raise InputError(f"The counts must add up to the {len(children)} children.")
        parents = np.arange(len(rows)).repeat(counts)
        level_starts = bounds[:-1].repeat(bounds[1:] - bounds[:-1])
        if (children.view(np.uint64) >= level_starts[parents].view(np.uint64)).any():
            raise InputError("Every child must be a node of an earlier level.")
        if (rows - NONE).view(np.uint64).max(initial=0) > input_rows:
            raise InputError(f"Every node's input must be one of the {input_rows} rows of x.")
        inner_inputs = bool(rows[bounds[1] :].max(initial=NONE) > NONE)
        return Levels(bounds, starts, children, parents, rows, input_rows, arity, inner_inputs)

    @property
    def nodes(self) -> int:
        return len(self.inputs)

    @property
    def leaves(self) -> int:
        return int(self.bounds[1])

    @property
    def edges(self) -> int:
        return len(self.children)

    @property
    def addresses(self) -> list[int]:
        """These are where the five arrays lie, in their order."""
        arrays = self.bounds, self.starts, self.children, self.parents, self.inputs
        return [array.ctypes.data for array in arrays]

    def in_places(self, values: Integers, arity: int, absent: int = NONE) -> Integers:
        """Arrange a value for each edge as (nodes, arity)."""
        table = np.full((self.nodes, arity), absent)
        table[self.parents, np.arange(self.edges) - self.starts[self.parents]] = values
        return table
