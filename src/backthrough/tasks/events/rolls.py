"""Pieces as one sparse matrix, made dense a stretch at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from backthrough.tasks.events.reading import Piece
from backthrough.tasks.shared.arrays import Indices

BLANK = -1  # the row of no events: padding, and the input before a piece begins


@dataclass(frozen=True)
class Rolls:
    """A row for each frame of each piece in turn, then the blank one.

    There is a column for each known event, and a last one for all others.
    """

    matrix: Any
    lengths: Indices

    @classmethod
    def of(cls, pieces: Sequence[Piece], events: Sequence[str]) -> Self:
        column = {event: at for at, event in enumerate(events)}
        frames = [frame for piece in pieces for frame in piece] + [[]]
        rows = np.repeat(np.arange(len(frames)), [len(frame) for frame in frames])
        columns = np.array(
            [column.get(event, len(events)) for frame in frames for event in frame], dtype=np.intp
        )
        # Booleans, so that an event named twice in a frame is still on just once.
        on = sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), (len(frames), len(events) + 1))
        return cls(on.astype(np.float32), np.array([len(piece) for piece in pieces], dtype=np.intp))

    @property
    def frames(self) -> int:
        return int(self.lengths.sum())

    @property
    def width(self) -> int:
        return int(self.matrix.shape[1])

    @property
    def starts(self) -> Indices:
        return np.cumsum(self.lengths) - self.lengths

    @property
    def piece(self) -> Indices:
        """Each frame's piece."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    @property
    def position(self) -> Indices:
        """How many frames of its piece come before each frame."""
        return np.arange(self.frames) - np.repeat(self.starts, self.lengths)

    @property
    def unknown(self) -> int:
        """The frames that hold an event with no column of its own."""
        return int(self.matrix[:, [-1]].sum())

    def rows(self, pieces: Indices, length: int | None = None) -> tuple[Tensor, Tensor]:
        """The rows of some pieces' inputs and targets, each (B, T), padded or cut to `length`."""
        steps = np.arange(length or self.lengths[pieces].max())
        targets = np.where(steps < self.lengths[pieces, None], self.starts[pieces, None] + steps, BLANK)
        inputs = np.where((steps > 0) & (targets != BLANK), targets - 1, BLANK)
        return torch.from_numpy(inputs), torch.from_numpy(targets)

    def dense(self, rows: Tensor) -> Tensor:
        """The frames at `rows`, with one more axis for the events."""
        return torch.from_numpy(self.matrix[rows.numpy().ravel()].toarray()).view(*rows.shape, self.width)

    def buckets(self, size: int, rng: np.random.Generator | None = None) -> list[Indices]:
        """Batches of pieces of like length. With `rng` they differ from call to call, in any order."""
        jitter = rng.uniform(0.8, 1.25, len(self.lengths)) if rng else 1
        order = np.argsort(self.lengths * jitter, kind="stable")
        batches = np.array_split(order, -(-len(order) // size))
        return [batches[at] for at in rng.permutation(len(batches))] if rng else batches
