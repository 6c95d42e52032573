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
from backthrough.tables.times.spacing import snap
from backthrough.tables.times.timeline import Timeline


def grid_for_every(line: Timeline, every: str, own: Grid | None) -> Grid:
    """Make the grid that --every asks for. A bare number is steps of the file's own grid."""
    terms = parse_duration(every, "--every", monthly=own is not None and own.unit == "months")
    units = {unit for _, unit in terms}
    if units == {""} and own is None and line.kind == "number":
        return Grid("number", max(1, round(terms[0][0] * 10**line.decimals)), decimals=line.decimals)
    if own is not None and not own.dated:
        return replace(own, unit="number", step=own.step * own.steps(every, "--every"))
    if units == {""} and own is not None and own.unit != "business days":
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


def resample(table: Table, line: Timeline, grid: Grid, own: Grid | None, has_target: np.ndarray) -> Placement:
    """Gather rows into longer steps. `own` is their own grid, and `has_target` marks the table's rows."""
    repeats, shifts = line.repeats(), None
    if line.offsets is not None and (grid.unit != "time" or grid.step > HOUR):
        # Days are the wall clock's. The rows stay in their true order, also through a repeated hour.
        shifts = np.diff(line.offsets, prepend=line.offsets[0]) * (np.diff(line.keys, prepend=-1) == 0)
        wall = pd.Series(line.at + line.offsets).groupby(line.keys).cummax().to_numpy()
        line = replace(line, at=wall, offsets=None, zone=None, zoned=False)
    ends = _bin_ends(line, grid, line.at)
    placement = Placement.of(table, line, grid, ends)
    if own is None or repeats.mean() > EVENTS:
        return placement  # events, such as sales: every row counts, and no step is known to lack one
    if repeats.any():
        placement.readings = np.cumsum(~repeats) - 1
        note_averaged(table, line, repeats)
    if own.unit == grid.unit or not grid.dated:
        placement.expected = np.full(placement.size, grid.step // own.step)
        if shifts is not None:  # a day of 23 hours is complete with 23 readings
            np.subtract.at(placement.expected, placement.slots, np.maximum(shifts, 0) // own.step)

    # The last interval is not over if another reading would still fall in it.
    last = (
        pd.Series(np.flatnonzero(has_target[line.rows]))
        .groupby(line.keys[has_target[line.rows]])
        .max()
        .to_numpy()
    )
    following = _next_reading(line.at[last], own)
    placement.unfinished = placement.slots[last][_bin_ends(line, grid, following) == ends[last]].tolist()
    if count := len(placement.unfinished):
        which = f" of {count:,} series" if len(last) > 1 else ""
        table.notes.append(f"Left out the last step{which}, as the file ends before it does.")
    return placement


def _bin_ends(line: Timeline, grid: Grid, at: Integers) -> Integers:
    """Find the end of each time's interval (t - step, t], so that no row sees a later one."""
    if grid.unit == "business days":
        return snap(replace(line, at=at), grid)[0]
    if grid.unit == "months":  # labelled by the last day, so that day's small hours belong to the next
        months = (-(-at // DAY)).view("M8[D]").astype("M8[M]").view(np.int64)
        return months // grid.step * grid.step + grid.step - 1
    phase = 3 * DAY if grid.unit == "time" and grid.step % (7 * DAY) == 0 else 0  # weeks end on Sunday
    if line.offsets is not None:
        phase -= int(line.offsets[0])  # whole local hours, also in India
    return -(-(at - phase) // grid.step) * grid.step + phase


def _next_reading(at: Integers, own: Grid) -> Integers:
    if own.unit == "business days":
        later = np.busday_offset(at.view("M8[us]").astype("M8[D]"), 1, "backward")
    elif own.unit == "months":
        later = at.view("M8[us]").astype("M8[M]") + own.step
    else:
        return at + own.step
    return np.asarray(later.astype("M8[us]").view(np.int64))
