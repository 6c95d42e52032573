"""These options say how a file is read. Every command and function that reads one inherits them."""

from dataclasses import dataclass
from typing import Literal

from backthrough.settings.options import Options, column, duration, option


@dataclass(frozen=True, kw_only=True)
class ReadOptions(Options):
    """These options settle what a file cannot say about itself."""

    missing: tuple[str, ...] = option((), 'Further values that mean "missing", as in --missing=-200.')
    dates: str | None = option(
        None, "How dates are written, where it is open: day-first, month-first or a format such as %d%m%Y."
    )
    encoding: str | None = option(
        None, "The file's text encoding, if it is not UTF-8, UTF-16 or Windows-1252.", placeholder="NAME"
    )
    decimal: Literal[".", ","] | None = option(None, "The decimal mark, where the file leaves it open.")
    sheet: str | None = option(None, "The sheet of a workbook.", placeholder="NAME")


@dataclass(frozen=True, kw_only=True)
class SeriesOptions(ReadOptions):
    """These options turn a table into series."""

    target: tuple[str, ...] = column((), "The column, or columns, to forecast.")
    time: tuple[str, ...] = column((), "The column, or columns, that give the time, if they are not found.")
    id: str | None = column(None, "The column that tells the series of one file apart.")
    inputs: tuple[str, ...] | None = column(
        None, "The columns to use beside the target's own history; by default all that are usable."
    )
    known: tuple[str, ...] = column(
        (), "Columns whose future values are known, such as a weather forecast or a holiday flag."
    )
    static: tuple[str, ...] = column(
        (), "Attributes that do not change within a series, such as a basin's area."
    )
    history: bool = option(
        True, "Let the models read the target's own past. Without it they simulate it from the other columns."
    )
    every: str | None = duration(None, "Resample to this step, such as 1h.")
    sum: tuple[str, ...] = column((), "Columns that --every totals and does not average, such as rain.")
    timezone: str | None = option(
        None, "The zone of the file's clock, such as Europe/Berlin.", placeholder="NAME"
    )
