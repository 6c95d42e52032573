"""Sequences lie end to end, with a row for each step."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from backthrough.tasks.shared.arrays import Indices
from backthrough.tasks.shared.ragged import Ragged

BLANK = -1  # This row is padding, and the input before a sequence begins.

Inputs = tuple[Tensor, ...]


@dataclass(frozen=True)
class Histories(Ragged):
    """Each step is predicted from those before it."""

    lengths: Indices

    def earlier(self, steps: int) -> Indices:
        """Give the row so many steps before each row."""
        return np.where(self.position >= steps, np.arange(self.size) - steps, BLANK)

    def stretch(self, members: Indices, steps: Indices) -> tuple[Tensor, Tensor]:
        """Give the rows that some sequences read at `steps`, and those that they predict, each (B, T)."""
        targets = np.where(steps < self.lengths[members, None], self.starts[members, None] + steps, BLANK)
        inputs = np.where((steps > 0) & (targets != BLANK), targets - 1, BLANK)
        return torch.from_numpy(inputs), torch.from_numpy(targets)


@dataclass(frozen=True)
class Steps(Histories, ABC):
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
