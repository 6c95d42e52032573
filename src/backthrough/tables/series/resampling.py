"""Rows are gathered into longer steps, each of which sees only its past."""

from dataclasses import replace

import numpy as np
import pandas as pd

from backthrough.errors import InputError
from backthrough.tables.columns import Integers
from backthrough.tables.series.duplicates import EVENTS, note_averaged
from backthrough.tables.series.placement import Placement
from backthrough.tables.table import Table
from backthrough.tables.times.durations import DAY, HOUR, parse_duration
from backthrough.tables.times.grid import Grid
from backthrough.tables.times.spacing import close_times, snap
from backthrough.tables.times.timeline import Timeline


def grid_for_every(line: Timeline, every: str, own: Grid | None, absent: str | None) -> Grid:
    """Make the grid that --every asks for, without the times of the week that no row falls in."""
    grid = _asked_grid(line, every, Grid("time", own.tick) if own and own.unit == "week times" else own)
    if grid.unit != "time" or grid.step > DAY:
        return grid
    wall = line.on_wall_clock()
    return close_times(replace(wall, at=_bin_ends(wall, grid, wall.at)), grid, absent)


def _asked_grid(line: Timeline, every: str, own: Grid | None) -> Grid:
    """A bare number is steps of the file's own grid."""
    terms = parse_duration(every, "--every", monthly=own is not None and own.unit == "months")
    units = {unit for _, unit in terms}
    if units == {""} and own is None and line.kind == "number":
        return Grid("number", max(1, round(terms[0][0] * 10**line.decimals)), decimals=line.decimals)
    if own is not None and not own.dated:
        return replace(own, unit="number", step=own.step * own.steps(every, "--every"))
    if units == {""} and own is not None and own.unit in ("time", "months"):
        return replace(own, step=own.step * own.steps(every, "--every"), day=31)
    if "" in units or line.kind != "time":
        wanted = "a unit here, such as 1h or 1w" if line.kind == "time" else "to be a bare number here"
        raise InputError(f"--every {every} needs {wanted}.")
    if units <= {"mo", "q", "y"}:
        grid = Grid("months", Grid("months").steps(every, "--every"), day=31)
    else:
        grid = Grid("time", Grid("time").steps(every, "--every"))
    if own is not None and own.unit == "business days" and grid == Grid("time", DAY):
        return own
    if own is not None and (grid.seconds or 0) < (own.seconds or 0):
        raise InputError(
            f"--every {every} is finer than the data, which comes {own}. Values are never invented."
        )
    return grid


def resample(
    table: Table, line: Timeline, grid: Grid, own: Grid | None, absent: str | None, has_target: np.ndarray
) -> Placement:
    """Gather rows into longer steps. `own` is their own grid, and `has_target` marks the table's rows."""
    repeats, shifts = line.repeats(), None
    if line.offsets is not None and (grid.unit != "time" or grid.step > HOUR):
        # Days are the wall clock's. The rows stay in their true order, also through a repeated hour.
        shifts = np.diff(line.offsets, prepend=line.offsets[0]) * (np.diff(line.keys, prepend=-1) == 0)
        wall = pd.Series(line.at + line.offsets).groupby(line.keys).cummax().to_numpy()
        line = replace(line, at=wall, offsets=None, zone=None, zoned=False)
    ends = _bin_ends(line, grid, line.at)
    placement = Placement.of(table, line, grid, ends, absent, has_target)
    if own is None or repeats.mean() > EVENTS:
        placement.expected = int(absent == "missing")
        return placement  # events, such as sales: every row counts, and no step is known to lack one
    if repeats.any():
        placement.readings = np.cumsum(~repeats) - 1
        note_averaged(table, line, repeats, totalled=True)
    placement.expected = np.full(placement.size, int(absent != "zero"))
    # A month, or a week of business days, may have a holiday, so its total lacks nothing without that day.
    holidays = (own.unit == "business days" != grid.unit) or (grid.unit == "months" and not len(own.month))
    if absent in (None, "missing") and not holidays:
        placement.expected = np.maximum(_readings_per_step(placement, own), 1)
        if shifts is not None and own.unit == "time":  # a day of 23 hours is complete with 23 readings
            np.subtract.at(placement.expected, placement.slots, np.maximum(shifts, 0) // own.step)
    else:  # The first total is still too low if the file starts inside its interval.
        first = line.bounds()[:-1]
        late = _bin_ends(line, grid, _neighbour(line, own, -1))[first] == ends[first]
        placement.expected[placement.slots[first][late]] = len(line.at) + 1

    # The last interval is not over if another reading would still fall in it.
    last = (
        pd.Series(np.flatnonzero(has_target[line.rows]))
        .groupby(line.keys[has_target[line.rows]])
        .max()
        .to_numpy()
    )
    following = _neighbour(line, own, 1)[last]
    placement.unfinished = placement.slots[last][_bin_ends(line, grid, following) == ends[last]].tolist()
    if placement.zeros is not None:  # Every series then ends with the file.
        over = _bin_ends(line, grid, following.max(keepdims=True)) > ends[last].max()
        placement.unfinished = np.flatnonzero((placement.coordinates() == ends[last].max()) & ~over).tolist()
    if count := len(placement.unfinished):
        which = f" of {count:,} series" if len(last) > 1 else ""
        table.notes.append(f"Left out the last step{which}, as the file ends before it does.")
    return placement


def _bin_ends(line: Timeline, grid: Grid, at: Integers) -> Integers:
    """Find the end of each time's interval (t - step, t], so that no row sees a later one."""
    if grid.unit == "business days":
        return grid.first_from(at // DAY * DAY)
    if grid.unit == "week times":
        return grid.first_from(at)
    if grid.unit == "months":  # labelled by the last day, so that day's small hours belong to the next
        months = (-(-at // DAY)).view("M8[D]").astype("M8[M]").view(np.int64)
        return months // grid.step * grid.step + grid.step - 1
    phase = 3 * DAY if grid.unit == "time" and grid.step % (7 * DAY) == 0 else 0  # weeks end on Sunday
    if line.offsets is not None:
        phase -= int(line.offsets[0])  # whole local hours, also in India
    return -(-(at - phase) // grid.step) * grid.step + phase


def _readings_per_step(placement: Placement, own: Grid) -> Integers:
    """Count the steps of the file's own grid in each interval."""
    grid = placement.grid
    if not grid.dated or (own.unit == grid.unit != "week times"):
        return np.full(placement.size, grid.step // own.step)
    ends = grid.times(placement.coordinates())
    starts = ends - grid.tick if len(grid.week) else grid.times(placement.coordinates() - grid.step)
    return (own.first_from(ends + 1) - own.first_from(starts + 1)) // own.step


def _neighbour(line: Timeline, own: Grid, direction: int) -> Integers:
    """Find when the reading after each row's would come, or the one before."""
    if own.unit == "time" or not own.dated:
        return line.at + direction * own.step
    return own.times(snap(line, own)[0] + direction * own.step)
