"""Sequences lie end to end, with a row for each step."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from backthrough.tasks.shared.arrays import Codes, Indices

BLANK = -1  # This row is padding, and the input before a sequence begins.

Inputs = tuple[Tensor, ...]


@dataclass(frozen=True)
class Layout:
    """A layout knows which rows belong to which sequence."""

    lengths: Indices

    @property
    def size(self) -> int:
        return int(self.lengths.sum())

    @cached_property
    def starts(self) -> Indices:
        return np.cumsum(self.lengths) - self.lengths

    @property
    def owner(self) -> Indices:
        """Give each row's sequence."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    @property
    def position(self) -> Indices:
        """Count the steps of its sequence that come before each row."""
        return np.arange(self.size) - np.repeat(self.starts, self.lengths)

    @property
    def is_last(self) -> Codes:
        """Mark the last row of each sequence."""
        return np.asarray(self.position == self.lengths[self.owner] - 1)

    def earlier(self, steps: int) -> Indices:
        """Give the row so many steps before each row."""
        return np.where(self.position >= steps, np.arange(self.size) - steps, BLANK)

    def rows_of(self, members: Indices) -> Indices:
        """List the rows of some sequences, in their order."""
        lengths = self.lengths[members]
        return np.repeat(self.starts[members], lengths) + Layout(lengths).position

    def stretch(self, members: Indices, steps: Indices) -> tuple[Tensor, Tensor]:
        """Give the rows that some sequences read at `steps`, and those that they predict, each (B, T)."""
        targets = np.where(steps < self.lengths[members, None], self.starts[members, None] + steps, BLANK)
        inputs = np.where((steps > 0) & (targets != BLANK), targets - 1, BLANK)
        return torch.from_numpy(inputs), torch.from_numpy(targets)


@dataclass(frozen=True)
class Steps(Layout, ABC):
    """Steps are sequences in a run's own codes, which become tensors a stretch at a time."""

    width: int
    """A model gives this many probabilities at each step."""
    unknown: int
    """This many steps hold an event that the run does not know."""

    @property
    @abstractmethod
    def input_width(self) -> int:
        """Say about how many numbers one step's input takes."""

    @abstractmethod
    def inputs(self, rows: Tensor) -> Inputs:
        """Give what a model reads at `rows`."""

    @abstractmethod
    def targets(self, rows: Tensor) -> Tensor:
        """Give what happened at `rows`."""
