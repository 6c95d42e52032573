"""A timeline puts the rows of a table in the order of their series and times."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from backthrough.tables.columns import Integers


@dataclass(frozen=True)
class Timeline:
    """A timeline holds the rows that have a time, sorted by series and then by time."""

    kind: Literal["time", "number", "rows"]
    rows: Integers  # of the table
    keys: Integers  # which series
    at: Integers  # microseconds (UTC if there are offsets), or the number times 10**decimals
    offsets: Integers | None = None
    zone: str | None = None
    zoned: bool = False
    decimals: int = 0
    dates: str | None = None  # as --dates, with the guesses that another file should follow

    def select(self, which: np.ndarray) -> "Timeline":
        offsets = None if self.offsets is None else self.offsets[which]
        return replace(self, rows=self.rows[which], keys=self.keys[which], at=self.at[which], offsets=offsets)

    def sorted(self) -> "Timeline":
        return self.select(np.lexsort((self.at, self.keys)))

    def on_wall_clock(self) -> "Timeline":
        if self.offsets is None:
            return self
        return replace(self, at=self.at + self.offsets, offsets=None, zone=None, zoned=False).sorted()

    def gaps(self) -> Integers:
        """Return the intervals between successive different times within each series."""
        gaps = np.diff(self.at)[np.diff(self.keys) == 0]
        return np.asarray(gaps[gaps > 0])

    def usual_gap(self) -> int:
        """Return the median interval, or 0 if there is none."""
        return int(np.median(gaps)) if len(gaps := self.gaps()) else 0

    def repeats(self) -> np.ndarray:
        """Tell whether each row has the time of the row before it."""
        return np.append(False, (np.diff(self.at) == 0) & (np.diff(self.keys) == 0))

    def bounds(self) -> Integers:
        """Find where each series starts, and where the last ends."""
        return np.append(np.flatnonzero(np.diff(self.keys, prepend=-1)), len(self.keys))
