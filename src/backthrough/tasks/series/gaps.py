"""Stand-ins for the values that a file lacks, so that a window can span a gap. None is ever a truth.

    stand-in = the latest real value at the same point of the season + the departure from such values at the gap's edges

A forecast starts only from a row that has every target, so both edges of a target's gap lie in its past, and the
departure is interpolated between them. Another column may still be missing then, so it has only the earlier edge.
"""

from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from backthrough.tasks.series.layout import WindowLayout
from backthrough.tasks.series.panel import Flags, Panel, Rows
from backthrough.tasks.shared.arrays import Floats

AT_REST = 1e-3  # A column whose least value is zero rests there under this share of its greatest.

_FILLED: WeakKeyDictionary[Panel, dict[int | None, Floats]] = WeakKeyDictionary()


def has_history(panel: Panel, layout: WindowLayout) -> Flags:
    """Mark the rows (N,) that have enough behind them for a window."""
    if layout.fewest is None:
        return panel.history() >= layout.lookback
    rows = np.arange(len(panel))
    enough = rows + 1 - panel.firsts[panel.series_of] >= layout.fewest
    for column in panel.read.T[np.isnan(panel.read).any(axis=0)]:
        enough &= rows - _last_present(column) < longest_gap(layout)
    return enough


def lacks_known(panel: Panel, layout: WindowLayout) -> Flags:
    """Mark the rows (N,) that cannot be forecast for want of a known input. An outage of the past is no such row."""
    lacking = np.asarray(np.isnan(panel.known).any(axis=1))
    return lacking if layout.fewest is None else lacking & (panel.observed | _after_the_end(panel))


def longest_gap(layout: WindowLayout) -> int:
    """A column that has had no value for so many rows has stopped, and nothing stands in for it."""
    return max(layout.lookback, 2 * (layout.season or 0))


def filled(panel: Panel, layout: WindowLayout) -> Floats:
    """Give the panel's values (N, C) with stand-ins in the gaps that the reader has left."""
    if layout.fewest is None:
        return panel.values
    if layout.season not in (made := _FILLED.setdefault(panel, {})):
        made[layout.season] = _filled(panel, layout.season)
    return made[layout.season]


def _filled(panel: Panel, season: int | None) -> Floats:
    gappy = np.flatnonzero(np.isnan(panel.values)[~_after_the_end(panel)].any(axis=0))
    values = panel.values.copy() if len(gappy) else panel.values
    phases = panel.series_of * (season or 1) + np.arange(len(panel)) % (season or 1)
    for column in gappy:
        target = int(column) < len(panel.recipe.targets)
        real = panel.truth[:, column] if target else panel.values[:, column]
        stand_in = _bridged(real, panel, both_edges=target)
        if season:
            so_far = pd.Series(stand_in).groupby(panel.series_of)
            earlier = pd.Series(real).groupby(phases).ffill().groupby(phases).shift().to_numpy()
            departure = real - np.where(np.isnan(earlier), real, earlier)
            seasonal = earlier + _bridged(departure, panel, both_edges=target)
            # Solar power must stay at zero at night, however dull or bright the day on which a gap began.
            seasonal[(np.abs(earlier) <= AT_REST * so_far.cummax().to_numpy()) & (so_far.cummin() == 0)] = 0
            seasonal = seasonal.clip(so_far.cummin().to_numpy(), so_far.cummax().to_numpy())
            stand_in = np.where(np.isnan(seasonal), stand_in, seasonal)
        # The reader carries a value into the first rows of every gap. That holds only where it reached the end.
        gap = _last_present(real) + 1
        long = np.bincount(gap, np.isnan(values[:, column]))[gap] > 0
        np.copyto(values[:, column], stand_in, where=long & np.isnan(real))
    return values


def padded_rows(origins: Rows, firsts: Rows, steps: int, season: int | None) -> tuple[Rows, Rows]:
    """Give the last `steps` rows (B, T) up to each origin, and how far each lies before its series' first row.

    The first season, or else the first row, stands in for those.
    """
    rows, firsts = origins[:, None] + np.arange(1 - steps, 1), firsts[:, None]
    early = np.maximum(firsts - rows, 0)
    if early[:, 0].any():
        rows = np.where(early > 0, np.minimum(firsts + -early % (season or 1), origins[:, None]), rows)
    return rows, early


def _after_the_end(panel: Panel) -> Flags:
    """Mark the rows that follow their series' last targets."""
    rows = np.arange(len(panel))
    return np.asarray(
        rows > np.maximum.reduceat(np.where(panel.observed, rows, -1), panel.starts)[panel.series_of]
    )


def _last_present(values: Floats) -> Rows:
    return np.maximum.accumulate(np.where(np.isnan(values), -1, np.arange(len(values))))


def _bridged(values: Floats, panel: Panel, *, both_edges: bool) -> Floats:
    """Carry the last value over each gap of a series or, with `both_edges`, draw a line to the next."""
    rows, present, before = np.arange(len(values)), ~np.isnan(values), _last_present(values)
    result = np.where(before >= panel.starts[panel.series_of], values[before], np.nan)
    if both_edges:
        after = np.minimum.accumulate(np.where(present, rows, len(rows))[::-1])[::-1]
        at = np.flatnonzero(~present & (after < panel.ends[panel.series_of]))
        result[at] += (values[after[at]] - result[at]) * (at - before[at]) / (after[at] - before[at])
    return result
