"""Pieces are one sparse matrix, which is made dense a stretch at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from backthrough.tasks.events.corpus import Corpus, flags
from backthrough.tasks.events.steps import Inputs, Steps
from backthrough.tasks.shared.arrays import Indices


@dataclass(frozen=True)
class Rolls(Steps):
    matrix: Any
    """It has a row for each frame and then the blank one, and a column for each known event and then all others."""

    @classmethod
    def of(cls, corpus: Corpus, events: Sequence[str], *, open_ended: bool = False) -> Self:
        lengths, width = corpus.lengths + open_ended, len(events) + 1
        rows = (np.arange(corpus.size) + open_ended * corpus.owner).repeat(np.diff(corpus.on.indptr))
        on = flags(rows, corpus.codes(events), (int(lengths.sum()) + 1, width))
        return cls(lengths, width, int(np.count_nonzero(on.indices == len(events))), on.astype(np.float32))

    @property
    def input_width(self) -> int:
        return self.width

    @cached_property
    def compass(self) -> tuple[Indices, Indices]:
        """Give each piece's lowest column and its highest."""
        lowest, highest = np.full(len(self.lengths), self.width), np.full(len(self.lengths), -1)
        owners = self.owner.repeat(np.diff(self.matrix.indptr[:-1]))
        np.minimum.at(lowest, owners, self.matrix.indices)
        np.maximum.at(highest, owners, self.matrix.indices)
        return lowest, highest

    def inputs(self, rows: Tensor) -> Inputs:
        return (self.targets(rows),)

    def targets(self, rows: Tensor) -> Tensor:
        """Give the frames at `rows`, with one more axis for the events."""
        return torch.from_numpy(self.matrix[rows.numpy().ravel()].toarray()).view(*rows.shape, self.width)

    def buckets(self, size: int, rng: np.random.Generator) -> list[Indices]:
        """Make batches of like length. They differ from call to call, and come in any order."""
        order = np.argsort(self.lengths * rng.uniform(0.8, 1.25, len(self.lengths)), kind="stable")
        batches = np.array_split(order, -(-len(order) // size))
        return [batches[at] for at in rng.permutation(len(batches))]
