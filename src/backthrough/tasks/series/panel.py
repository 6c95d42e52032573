"""All the series of a file end to end, so that one row number names a window in any of them."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from backthrough.tables import Recipe, Series
from backthrough.tasks.shared.arrays import Floats

Rows = NDArray[np.intp]
Flags = NDArray[np.bool_]


class Panel:
    """Series `s` has the rows from `starts[s]` up to `ends[s]`."""

    def __init__(self, series: Sequence[Series], recipe: Recipe) -> None:
        lengths = np.array([len(one) for one in series], dtype=np.intp)
        targets = len(recipe.targets)
        self.recipe = recipe
        self.ids = [one.id for one in series]
        self.ends: Rows = np.cumsum(lengths)
        self.starts: Rows = self.ends - lengths
        self.series_of: Rows = np.repeat(np.arange(len(series)), lengths)
        self.values: Floats = np.concatenate([one.values for one in series])
        """(N, C), NaN in gaps that were not filled."""
        self.truth: Floats = np.concatenate(
            [np.where(one.observed[:, :targets], one.values[:, :targets], np.nan) for one in series]
        )
        """(N, K), NaN wherever the file had no value."""
        self.times = _join([one.times for one in series])
        self.clock: NDArray[np.int64] | None = None
        """(N,) seconds since 1970 on the local clock."""
        if recipe.grid.dated:
            clocks = [np.asarray(one.clock, dtype="M8[s]") for one in series]
            self.clock = np.concatenate(clocks).view(np.int64)

    @cached_property
    def remembered(self) -> dict[int, Floats]:
        """Hold a pretrained model's forecasts (L, K) by origin. Folds, workers and refits get them with the panel."""
        return {}

    def __len__(self) -> int:
        return len(self.values)

    @property
    def known(self) -> Floats:
        """The columns that are known in advance."""
        return self.values[:, len(self.recipe.columns) - len(self.recipe.known) :]

    @property
    def observed(self) -> Flags:
        """(N,): whether the file itself gives every target."""
        return np.asarray(~np.isnan(self.truth).any(axis=1))

    @property
    def read(self) -> Floats:
        """Give the columns that the models read. A simulation reads no target."""
        return self.values[:, len(self.recipe.columns) - len(self.recipe.read) :]

    @cached_property
    def moments(self) -> Floats:
        """Give each row's time (N,) as a number that means the same in another file."""
        times = self.times.values
        return np.asarray(
            times.astype("M8[us]").view(np.int64) if self.recipe.grid.dated else times, np.float64
        )

    @cached_property
    def steps(self) -> Rows:
        """Number the rows (N,) by their time. Series that have no time column are taken to end together."""
        from_end = np.arange(len(self)) - self.ends[self.series_of]
        return np.unique(from_end if self.recipe.grid.unit == "rows" else self.moments, return_inverse=True)[
            1
        ]

    @cached_property
    def firsts(self) -> Rows:
        """Find each series' first row by which every column that is read has had a value, or else its end."""
        firsts, rows = self.starts, np.arange(len(self))
        for column in self.read.T[np.isnan(self.read[self.starts]).any(axis=0)]:
            own = np.minimum.reduceat(np.where(np.isnan(column), len(self), rows), self.starts)
            firsts = np.maximum(firsts, own)
        return np.minimum(firsts, self.ends)

    def rows_after(self, moments: Floats) -> Rows:
        """Find each series' first row that is later than its entry of `moments`, or else its end."""
        return self.starts + np.add.reduceat(self.moments <= moments[self.series_of], self.starts)

    def history(self) -> Rows:
        """(N,): how many rows of its series, up to and with each row, follow the last gap."""
        rows = np.arange(len(self))
        after_gap = np.where(np.isnan(self.read).any(axis=1), rows + 1, 0)
        return rows + 1 - np.maximum.accumulate(np.maximum(after_gap, self.starts[self.series_of]))

    def ahead(self, flags: Flags, origins: Rows, leads: Sequence[int], ends: Rows | None = None) -> Rows:
        """Count, for each origin, the leads at which `flags` holds. Rows from `ends` on do not count."""
        count, limit = np.zeros(len(origins), dtype=np.intp), len(self) if ends is None else ends
        for lead in leads:
            count += flags.take(origins + lead, mode="clip") & (origins + lead < limit)
        return count

    def when(self, row: int) -> str:
        """A row's time, for a message."""
        time = self.times[row]
        if not isinstance(time, pd.Timestamp):
            return f"step {time}"
        return f"{time:%Y-%m-%d %H:%M:%S}".removesuffix(":00").removesuffix(" 00:00")


def mean_of_present(values: Floats, axis: int = 0) -> Floats:
    """The mean of what is not NaN, and NaN without a warning where that is nothing."""
    with np.errstate(invalid="ignore"):
        return np.asarray(np.nansum(values, axis=axis) / (~np.isnan(values)).sum(axis=axis))


def _join(times: list[pd.Index]) -> pd.Index:
    """One index. Series with different UTC offsets all get the first one's."""
    zone = getattr(times[0], "tz", None)
    if zone is not None:
        times = [pd.DatetimeIndex(index).tz_convert(zone) for index in times]
    joined: pd.Index = times[0].append(times[1:])
    return joined
