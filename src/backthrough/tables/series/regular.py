"""Windows are cut from these regular numeric series."""

from dataclasses import dataclass, replace
from datetime import timedelta, timezone

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from backthrough.errors import InputError
from backthrough.tables.columns import Integers
from backthrough.tables.series.recipe import Recipe
from backthrough.tables.times.grid import Grid


@dataclass(frozen=True)
class Series:
    """A series has a row for every step of the grid, from its first time to its last.

    `values` is (T, C) in the data's units. NaN marks what is missing and was not filled.
    `filled` marks values carried forward over a short gap: they may be inputs, but
    are never a truth to train on or score against.
    """

    id: str | None
    values: NDArray[np.float64]
    filled: NDArray[np.bool_]
    grid: Grid
    start: int  # the first row's coordinate
    offsets: Integers | None = None  # (T,) microseconds from the coordinate to the wall clock
    zone: str | None = None  # the named zone that gives the offsets instead, future ones too
    zoned: bool = False  # whether coordinates are known to be UTC
    skips: Integers | None = None  # (T,) how many closed steps of the grid lie before each row

    def __len__(self) -> int:
        return len(self.values)

    @property
    def observed(self) -> NDArray[np.bool_]:
        """Mark the values that are the file's own, as (T, C)."""
        return ~(self.filled | np.isnan(self.values))

    @property
    def times(self) -> pd.Index:
        """Give each row's time or number, to show. A file with UTC offsets gets its latest offset."""
        if not self.zoned:
            return self._labels() if self.zone is None else self._in_zone(self.zone).tz_localize(None)
        latest = 0 if self.offsets is None else int(self.offsets[-1])
        return self._in_zone(self.zone or timezone(timedelta(microseconds=latest)))

    @property
    def clock(self) -> pd.DatetimeIndex | None:
        """Give each row's local wall-clock time, for calendar inputs, or None without calendar times."""
        if not self.grid.dated:
            return None
        if self.zone is not None:
            return self._in_zone(self.zone).tz_localize(None)
        return pd.DatetimeIndex(self._labels(0 if self.offsets is None else self.offsets))

    def row_at(self, when: str | float, flag: str = "") -> int:
        """Find the first row at or after a date (or a number, for numbered rows); T if there is none."""
        clock = self.clock
        try:
            if clock is None:
                return int(np.searchsorted(self.times, float(when)))
            moment = pd.to_datetime(str(when), format="ISO8601")
        except ValueError:
            wanted = "a date such as 2024-03-31" if self.grid.dated else "a number"
            raise InputError(f"{flag} must be {wanted} here, not {when!r}.".strip()) from None
        if moment.tzinfo is not None and self.zoned:
            return int(self.times.searchsorted(moment))
        later = np.flatnonzero(clock >= moment.tz_localize(None))
        return int(later[0]) if len(later) else len(self)

    def extended(self, steps: int) -> "Series":
        """Return the series with `steps` more rows, all missing, so that the future has times."""
        rows = (0, steps), (0, 0)
        return replace(
            self,
            values=np.pad(self.values, rows, constant_values=np.nan),
            filled=np.pad(self.filled, rows),
            offsets=None if self.offsets is None else np.pad(self.offsets, rows[0], mode="edge"),
            skips=None if self.skips is None else np.pad(self.skips, rows[0], mode="edge"),
        )

    def _labels(self, shift: Integers | int = 0) -> pd.Index:
        steps = np.arange(len(self), dtype=np.int64) + (0 if self.skips is None else self.skips)
        return self.grid.labels(self.start + self.grid.step * steps + shift)

    def _in_zone(self, zone: str | timezone) -> pd.DatetimeIndex:
        return pd.DatetimeIndex(self._labels(), tz="UTC").tz_convert(zone)


@dataclass(frozen=True)
class SeriesData:
    """These are all the series of one table. Their columns are `recipe.columns`."""

    name: str
    series: list[Series]
    recipe: Recipe
    notes: list[str]
