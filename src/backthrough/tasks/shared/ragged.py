"""Sequences of any lengths lie end to end, with a row for each step."""

from functools import cached_property

import numpy as np

from backthrough.tasks.shared.arrays import Codes, Indices


class Ragged:
    """This knows which rows belong to which sequence. A subclass holds the rows themselves."""

    def __init__(self, lengths: Indices) -> None:
        self.lengths = lengths

    @property
    def size(self) -> int:
        return int(self.lengths.sum())

    @cached_property
    def starts(self) -> Indices:
        return np.cumsum(self.lengths) - self.lengths

    @cached_property
    def owner(self) -> Indices:
        """Give each row's sequence."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    @cached_property
    def position(self) -> Indices:
        """Count the steps of its sequence that come before each row."""
        return np.arange(self.size) - np.repeat(self.starts, self.lengths)

    @property
    def is_last(self) -> Codes:
        """Mark the last row of each sequence."""
        return np.asarray(self.position == self.lengths[self.owner] - 1)

    def rows_of(self, sequences: Indices) -> Indices:
        """List the rows of some sequences, in their order."""
        lengths = self.lengths[sequences]
        return np.repeat(self.starts[sequences], lengths) + Ragged(lengths).position
