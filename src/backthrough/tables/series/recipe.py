"""A recipe records how a table became series, so that another can be prepared alike."""

import csv
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from backthrough.settings.reading import ReadOptions
from backthrough.tables.times.grid import Grid


@dataclass(frozen=True)
class Source:
    """A source is one column of the file, and says how it becomes columns of `Series.values`."""

    name: str
    role: Literal["target", "input", "static", "known"]
    levels: tuple[str, ...] | None = None  # for text: one 0/1 column each
    summed: bool = False  # totalled, not averaged, by --every
    held: bool = False  # carried over long gaps too, beside a 0/1 column that says when
    codes: tuple[float, ...] = ()  # the numbers that meant 'missing'
    real: tuple[float, ...] = ()  # the usual codes that are not to be guessed as such in a new file
    fixed: bool = False  # The user called it static, so it must have one value in each series.
    baseline: str | None = None  # Text of two values has one column, and this value is its 0.

    @property
    def columns(self) -> tuple[str, ...]:
        if self.levels is not None:
            return tuple(f"{self.name} = {level}" for level in self.levels)
        return (self.name, f"{self.name} is stale") if self.held else (self.name,)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A recipe holds everything needed to prepare another file exactly as the training file was."""

    grid: Grid
    resampled: bool
    time: tuple[str, ...]
    time_parts: tuple[str, ...]  # what each of those columns holds, such as 'date' and 'hour'
    dates: str | None
    timezone: str | None
    id: str | tuple[str, ...] | None
    missing: tuple[str, ...]
    fill_limit: int  # steps
    sources: tuple[Source, ...]  # targets, then inputs, attributes and known inputs
    history: bool = True  # The models read the targets' past. A simulation does not.
    wide: bool = False
    absent: Literal["missing", "zero", "closed"] | None = None
    readings: Grid | None = None  # the file's own grid, if it was resampled
    choices: ReadOptions = field(default_factory=ReadOptions)  # how its cells were read
    holidays: str | None = None  # The last known column counts those of this place.
    timed: bool = False  # The file's rows had times of day, and not only dates.

    @cached_property
    def id_columns(self) -> tuple[str, ...]:
        return (self.id,) if isinstance(self.id, str) else self.id or ()

    def id_cells(self, series: str) -> list[str]:
        """Part a series' name, such as north/tea, into its cell in each of `id_columns`."""
        return next(csv.reader([series], delimiter="/")) if self.id_columns[1:] else [series]

    @cached_property
    def targets(self) -> tuple[str, ...]:
        return self._columns("target")

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        return self._columns("input")

    @cached_property
    def static(self) -> tuple[str, ...]:
        return self._columns("static")

    @cached_property
    def known(self) -> tuple[str, ...]:
        return self.supplied + (() if self.holidays is None else (f"holidays in {self.holidays}",))

    @cached_property
    def supplied(self) -> tuple[str, ...]:
        """Name the known inputs that a file must give."""
        return self._columns("known")

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """Name the columns of `Series.values`: targets, past inputs, attributes, then known inputs."""
        return self.targets + self.inputs + self.static + self.known

    @cached_property
    def read(self) -> tuple[str, ...]:
        """Name the columns that the models read, which are the last of `columns`."""
        return self.columns[0 if self.history else len(self.targets) :]

    def _columns(self, role: str) -> tuple[str, ...]:
        return tuple(name for source in self.sources if source.role == role for name in source.columns)
