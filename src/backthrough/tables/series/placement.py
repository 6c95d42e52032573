"""The rows of a table are laid on a grid."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from backthrough.errors import InputError
from backthrough.tables.columns import Floats, Integers
from backthrough.tables.limits import MAX_ROWS
from backthrough.tables.series.duplicates import note_averaged
from backthrough.tables.series.recipe import Source
from backthrough.tables.series.regular import Series
from backthrough.tables.table import Table
from backthrough.tables.times.grid import Grid
from backthrough.tables.times.spacing import OFF_GRID, clock_for, snap
from backthrough.tables.times.timeline import Timeline
from backthrough.wording import counted, listed, quoted

_SPARSE = 50  # steps of the grid for each row of the file


@dataclass
class Placement:
    """A placement says where each row goes on the grid, with all series end to end."""

    line: Timeline
    grid: Grid
    slots: Integers  # for each row of `line`
    bounds: Integers  # of each series, in slots
    starts: Integers  # each series' first coordinate
    readings: Integers | None = None  # numbers the rows, alike where they repeat one reading
    expected: Integers | int = 0  # readings in a complete total
    unfinished: list[int] = field(default_factory=list)  # slots whose interval is not over
    skips: Integers | None = None  # for each slot, the closed steps before it in its series
    zeros: np.ndarray | None = None  # marks the slots without a row, where that means none of an amount

    @classmethod
    def of(
        cls,
        table: Table,
        line: Timeline,
        grid: Grid,
        coordinates: Integers,
        absent: str | None,
        has_target: np.ndarray,
    ) -> "Placement":
        """Give each series a slot for every step, or with --absent closed for every step that has a row."""
        edges = line.bounds()
        starts, ends, counts = coordinates[edges[:-1]], coordinates[edges[1:] - 1], np.diff(edges)
        steps = (coordinates - np.repeat(starts, counts)) // grid.step
        if absent == "closed":
            new = (np.diff(steps, prepend=-1) != 0) | (np.diff(line.keys, prepend=-1) != 0)
            slots = np.cumsum(new) - 1
            bounds = np.append(slots[edges[:-1]], slots[-1] + 1)
            return cls(
                line, grid, slots, bounds, starts, skips=(steps - slots + np.repeat(bounds[:-1], counts))[new]
            )
        now = coordinates[has_target[line.rows]].max()
        if (
            absent == "zero" and grid.unit != "rows"
        ):  # An item that has not sold lately goes on to the file's end.
            ends = np.maximum(ends, now)
        lengths = (ends - starts) // grid.step + 1
        _check_size(table, line, grid, int(lengths.sum(dtype=np.float64)))
        bounds = np.append(0, np.cumsum(lengths))
        placement = cls(line, grid, steps + np.repeat(bounds[:-1], counts), bounds, starts)
        if absent == "zero":
            rowless = np.bincount(placement.slots, minlength=placement.size) == 0
            placement.zeros = rowless & (placement.coordinates() <= now)
        return placement

    def coordinates(self) -> Integers:
        """Give each slot's coordinate."""
        steps = np.arange(self.size) + (0 if self.skips is None else self.skips)
        return (
            np.repeat(self.starts - self.bounds[:-1] * self.grid.step, np.diff(self.bounds))
            + steps * self.grid.step
        )

    @property
    def size(self) -> int:
        return int(self.bounds[-1])

    def put(
        self, column: Floats, *, summed: bool = False, known: bool = False, amount: bool = False
    ) -> Floats:
        """Put a column on the grid: each slot gets the mean or the total of its rows, or else NaN.

        With --absent zero, an `amount` is 0 where there is no row.
        """
        values, slots = column[self.line.rows], self.slots
        if self.readings is not None:
            values = (
                np.asarray(np.bincount(self.readings, values), np.float64)
                if summed
                else _combine(values, self.readings, int(self.readings[-1]) + 1)
            )
            slots = slots[np.diff(self.readings, prepend=-1) > 0]
        placed = _combine(values, slots, self.size)
        if summed:  # a total with a reading absent would be too low
            counts = np.bincount(slots[~np.isnan(values)], minlength=self.size)
            complete = counts >= np.maximum(self.expected, np.bincount(slots, minlength=self.size))
            placed = np.where(complete, np.bincount(slots, np.nan_to_num(values), self.size), np.nan)
        if amount and self.zeros is not None:
            placed[self.zeros] = 0
        if not known:
            placed[self.unfinished] = np.nan
        return placed

    def ages(self, placed: Floats) -> Integers:
        """Count the steps since the series' last value: 0 where there is one, -1 before the first."""
        steps = np.arange(self.size)
        latest = np.maximum.accumulate(np.where(np.isnan(placed), -1, steps))
        return np.where(latest >= np.repeat(self.bounds[:-1], np.diff(self.bounds)), steps - latest, -1)

    def outlines(self) -> list[Series]:
        """Make the series without any columns, for their times."""
        return self.series(None, np.empty((self.size, 0)), np.empty((self.size, 0), bool))

    def series(self, ids: Sequence[str] | None, values: Floats, filled: np.ndarray) -> list[Series]:
        """Cut (size, C) arrays into a view for each series."""
        line = self.line
        offsets = None
        if line.offsets is not None:
            offsets = line.offsets[np.searchsorted(self.slots, np.arange(self.size), side="right") - 1]
        spans = map(slice, self.bounds[:-1], self.bounds[1:])
        return [
            Series(
                None if ids is None else ids[key],
                values[span],
                filled[span],
                self.grid,
                int(start),
                None if offsets is None else offsets[span],
                line.zone,
                line.zoned,
                None if self.skips is None else self.skips[span],
            )
            for key, span, start in zip(line.keys[line.bounds()[:-1]], spans, self.starts, strict=True)
        ]


def place(table: Table, line: Timeline, grid: Grid, absent: str | None, has_target: np.ndarray) -> Placement:
    """Place rows that are regular already."""
    line = clock_for(line, grid)
    coordinates, near = snap(line, grid)
    if len(between := line.rows[~near]) > max(1, OFF_GRID * len(near)):
        count, first = counted(len(between), "row"), table.where(int(between[0]))
        raise InputError(f"{count} of {table.name}, first at {first}, are not {grid}.")
    table.note_rows(between, "Dropped {} between the steps" + " or at closed times" * bool(len(grid.week)))
    moved = int(np.count_nonzero(near & (np.abs(coordinates - line.at) > grid.step / 1000)))
    if moved and grid.unit in ("time", "number"):
        table.notes.append(f"Moved {counted(moved, 'time')} to the nearest step.")
    placement = Placement.of(table, line.select(near), grid, coordinates[near], absent, has_target)
    note_averaged(table, placement.line, np.diff(placement.slots, prepend=-1) == 0)
    return placement


def _check_size(table: Table, line: Timeline, grid: Grid, size: int) -> None:
    if size > MAX_ROWS or size > max(100_000, _SPARSE * len(line.at)):
        widest = int((np.diff(line.at) * (np.diff(line.keys) == 0)).argmax())
        raise InputError(
            f"The {len(line.at):,} rows of {table.name} would make a grid of {size:,} steps ({grid}). "
            f"The limit is {MAX_ROWS:,} steps, and {_SPARSE} for each row. The longest gap is between "
            f"{table.where(int(line.rows[widest]))} and {table.where(int(line.rows[widest + 1]))}: "
            "check those times, or choose a longer step with --every."
        )


def _combine(values: Floats, groups: Integers, size: int) -> Floats:
    """Take the mean of each group's values, NaN where it has none."""
    present = ~np.isnan(values)
    counts = np.bincount(groups[present], minlength=size)
    return np.bincount(groups[present], values[present], size) / np.where(counts, counts, np.nan)


def note_grid(
    table: Table, placement: Placement, ids: list[str] | None, sources: Sequence[Source], resampled: bool
) -> None:
    grid, notes = placement.grid, table.notes
    if resampled:
        totals = listed(quoted(source.name) for source in sources if source.summed)
        how = "the mean" + f" (for {totals}, the total)" * bool(totals)
        rows = counted(len(placement.slots), "row")
        notes.append(f"Resampled {rows}: each step is {how} of the {grid.span(1)} up to its time.")
    extent = f"{counted(placement.size, 'step')}, {grid}"
    if ids is not None:
        extent = f"{len(placement.starts):,} series with {extent.replace(', ', ' in all, ', 1)}"
    elif grid.unit != "rows":
        first, last = placement.outlines()[0].times[[0, -1]].astype(str)
        extent += f", from {first} to {last}"
    notes.append(f"That makes {extent}.")
    holes = np.diff(placement.slots) - 1
    if grid.unit == "week times":
        notes.append(
            "The other times of the week never occur, so they are closed; --absent missing keeps them."
        )
    if placement.skips is not None:
        closed = int(placement.skips[placement.bounds[1:] - 1].sum())
        notes.append(f"Took {counted(closed, 'step')} without a row as closed.")
    elif placement.zeros is not None:
        notes.append(f"Took {counted(int(placement.zeros.sum()), 'step')} without a row as zero.")
    elif absent := int(holes[holes > 0].sum()):
        after = table.where(int(placement.line.rows[holes.argmax()]))
        text = (
            f"No row exists for {counted(absent, 'step')}, in {counted(int((holes > 0).sum()), 'gap')}; "
            f"the longest is {grid.span(int(holes.max()))}, after {after}. "
            "If nothing happened then, add --absent zero or --absent closed."
        )
        notes.append(text)
