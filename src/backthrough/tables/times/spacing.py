"""This module finds the grid that a timeline lies on, and each row's place on it."""

from dataclasses import replace

import numpy as np
import pandas as pd

from backthrough.tables.columns import Integers
from backthrough.tables.times.durations import DAY, HOUR, MINUTE, SECOND, WEEK
from backthrough.tables.times.grid import Grid
from backthrough.tables.times.timeline import Timeline

OFF_GRID = 0.05  # the share of rows that may lie between the steps, to be dropped
_TOLERANCE = 0.2  # of a step: a reading this close to a step is a logger's jitter
_ROUND_STEPS = np.array(
    [n * SECOND // 1000 for n in (1, 2, 5, 10, 20, 50, 100, 200, 250, 500)]
    + [n * unit for unit in (SECOND, MINUTE) for n in (1, 2, 3, 4, 5, 6, 10, 12, 15, 20, 30)]
    + [n * HOUR for n in (1, 2, 3, 4, 6, 8, 12, 24, 168)]
)


def infer_grid(line: Timeline, absent: str | None = None) -> Grid | None:
    """Find the grid that nearly all rows lie on; None if they are irregular or too few to tell."""
    if line.kind == "rows":
        return Grid("rows")
    if not len(gaps := line.gaps()):
        return None
    if line.kind == "time" and (calendar := _calendar_grid(line.on_wall_clock())):
        return calendar
    median = np.median(gaps)
    near = gaps[np.abs(gaps - median) <= median / 4]
    rounded = _ROUND_STEPS[np.abs(np.log(_ROUND_STEPS / median)).argmin()]
    # The commonest gap if the rows keep to it exactly. A jittery clock aims at a round step or a steady rate.
    usual, mean = _mode(gaps), round(near.mean() if len(near) else median)
    if absent == "zero" and not (gaps % gaps.min()).any():  # Most steps may then have no row.
        usual = int(gaps.min())
    if line.kind == "time" and mean > DAY:  # No calendar has steps of 15.2 days.
        mean = round(mean / DAY) * DAY
    exact = np.mean(gaps % usual == 0) >= 1 - OFF_GRID
    steps = [usual] * bool(exact) + ([int(rounded), mean] if line.kind == "time" else [mean]) + [usual]
    grids = [Grid(line.kind, step, decimals=line.decimals) for step in dict.fromkeys(steps)]
    for grid in grids:
        if np.mean(snap(clock_for(line, grid), grid)[1]) >= 1 - OFF_GRID:
            return grid
    # Monday, Wednesday and Friday are uneven until the other days are closed.
    grid = close_times(line, Grid(line.kind, int(np.gcd.reduce(gaps))), absent)
    if grid.unit != "week times":
        return None
    return grid if np.mean(replace(line, at=snap(line.on_wall_clock(), grid)[0]).gaps() == 1) >= 0.8 else None


def close_times(line: Timeline, grid: Grid, absent: str | None) -> Grid:
    """Close the times of the week that never occur, unless chance could have left them without rows."""
    step = grid.step
    if absent == "missing" or grid.unit != "time" or step < MINUTE or DAY % step:
        return grid
    if len(line.at) > 1 and line.gaps().max(initial=0) <= step:
        return grid
    at, near = snap(line.on_wall_clock(), grid)
    at = np.unique(at[near])
    if len(at) < 10 or np.ptp(at % step):
        return grid
    # Each array is (day, time of day). A time's chances are the weeks in which the file passes it.
    times = np.arange(at[0] % step, WEEK, step).reshape(7, -1)
    seen = np.bincount(at % WEEK // step, minlength=times.size).reshape(7, -1)
    chances = (at[-1] - times) // WEEK - (at[0] - times - 1) // WEEK
    absence = 1 - len(at) / (chances[seen > 0].sum() + 1)

    def never(axis: int | tuple[()], fewest: int) -> np.ndarray:
        found, tries = (each.sum(axis, keepdims=True) for each in (seen, chances))
        return np.asarray((found == 0) & (tries >= fewest) & (absence**tries * found.size < 0.02))

    closed = never((), 3) | never(0, 3)
    if (
        closed.any() and not seen[2:4].any() and chances[2:4].all()
    ):  # Beside closed nights, one weekend tells.
        closed[2:4] = True
    opens = tuple(times[~closed].tolist())
    return Grid("week times", opens=opens, tick=step) if closed.any() else grid


def suggest_every(line: Timeline) -> str:
    """Suggest a value for --every that leaves few steps empty."""
    wide = int(np.quantile(line.gaps(), 0.9))
    if line.kind == "time" and wide > 7 * DAY:
        return f"{max(1, round(wide / DAY / 30.4))}mo"
    if line.kind != "time":
        return f"{wide / 10**line.decimals:.2g}"
    return Grid(
        "time", int(_ROUND_STEPS[min(int(np.searchsorted(_ROUND_STEPS, wide)), len(_ROUND_STEPS) - 1)])
    ).span(1)


def clock_for(line: Timeline, grid: Grid) -> Timeline:
    """Count in elapsed time, unless the steps follow the wall clock: a day may have 23 hours."""
    if line.offsets is None or (grid.unit == "time" and grid.step <= HOUR):
        return line
    wall = line.on_wall_clock()
    if grid.unit != "time" or np.count_nonzero(wall.gaps() % grid.step) < np.count_nonzero(
        line.gaps() % grid.step
    ):
        return wall
    return line


def snap(line: Timeline, grid: Grid) -> tuple[Integers, np.ndarray]:
    """Find each row's nearest coordinate on the grid, and whether it is near enough."""
    at = line.at
    if grid.unit in ("business days", "week times", "month days"):
        timed = grid.unit == "week times"
        at, reach = (at, round(_TOLERANCE * grid.tick)) if timed else (at // DAY * DAY, 0)
        nearest = grid.first_from(at - reach)
        return nearest, grid.times(nearest) <= at + reach
    if grid.unit == "months":
        at = at.view("M8[us]").astype("M8[M]").view(np.int64)
    bounds = line.bounds()
    remainders = at % grid.step
    phases = np.repeat(remainders[bounds[:-1]], np.diff(bounds))
    for series in np.unique(np.searchsorted(bounds, np.flatnonzero(remainders != phases), side="right") - 1):
        rows = slice(bounds[series], bounds[series + 1])
        phases[rows] = _phase(remainders[rows], grid)
    nearest = (at - phases + grid.step // 2) // grid.step * grid.step + phases
    return nearest, np.abs(at - nearest) <= _TOLERANCE * grid.step * (grid.unit != "months")


def _calendar_grid(line: Timeline) -> Grid | None:
    gaps = line.gaps()
    if not len(gaps):
        return None
    days = round(np.median(gaps) / DAY, 1)
    times = pd.DatetimeIndex(line.at.view("M8[us]"))
    if days == 1 and np.mean(times.day_of_week >= 5) < 0.01 and np.any(np.round(gaps / DAY) >= 3):
        return Grid("business days")
    if days >= 28 and (np.any(gaps % (7 * DAY)) or days > 300 or _mode(gaps) == 28 * DAY != gaps.max()):
        months = replace(line, at=times.to_numpy().astype("M8[M]").view(np.int64))
        if len(months.gaps()) and len(months.gaps()) >= 0.98 * len(gaps):
            day = 31 if np.mean(times.days_in_month - times.day <= 3) > 0.9 else _mode(times.day.to_numpy())
            return Grid("months", _mode(months.gaps()), day=day)
    if 4 <= days < 28 and np.any(gaps % gaps.min()):
        # A short month's last day stands for the latest day that other months have.
        day_of_month = times.day.to_numpy()
        opens, counts = np.unique(
            np.where(times.is_month_end, day_of_month.max(), day_of_month), return_counts=True
        )
        opens = opens[counts > counts.max() / 2]
        grid = Grid("month days", opens=tuple(opens.tolist()))
        if len(opens) * days < 45 and counts.max() > 2 and np.mean(snap(line, grid)[1]) >= 1 - OFF_GRID / 2:
            return grid
    return None


def _phase(remainders: Integers, grid: Grid) -> int:
    usual, step = _mode(remainders), grid.step
    if np.mean(remainders == usual) >= 0.5:
        return usual
    # Jitter: the mean direction on the circle, rounded so that 09:59:58 and 10:00:03 give 10:00.
    turn = np.angle(np.exp(2j * np.pi * remainders / step).sum()) / (2 * np.pi)
    if grid.unit != "time":
        return round(float(turn) * step) % step
    return 0 if abs(turn) < 0.1 else round(turn * 12) * step // 12 % step


def _mode(values: Integers) -> int:
    distinct, counts = np.unique(values, return_counts=True)
    return int(distinct[counts.argmax()])
