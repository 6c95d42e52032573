"""These options say how a file is read. Every command and function that reads one inherits them."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from backthrough.errors import InputError
from backthrough.settings.options import Options, column, duration, option

_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";", "none": "\0"}


@dataclass(frozen=True, kw_only=True)
class ReadOptions(Options):
    """These options settle what a file cannot say about itself."""

    missing: tuple[str, ...] = option(
        (),
        'Further values that mean "missing", as in --missing=-200; as-written to guess no code such as -99.',
    )
    dates: str | None = option(
        None,
        "How dates are written, where it is open: day-first, month-first, year-first, weeks, sunday-weeks "
        "or a format such as %d%m%Y; from-1900 for two-digit years; fy-from-apr or fy-to-mar for fiscal years; "
        "as-written to try no other reading.",
    )
    encoding: str | None = option(
        None, "The file's text encoding, if it is not UTF-8, UTF-16 or Windows-1252.", placeholder="NAME"
    )
    decimal: Literal[".", ","] | None = option(None, "The decimal mark, where the file leaves it open.")
    sheet: str | None = option(None, "The sheet of a workbook.", placeholder="NAME")
    header: str | None = option(
        None, "The line that holds the column names, counted from 1, or none.", placeholder="LINE"
    )
    delimiter: str | None = option(
        None, "What separates the cells: a mark such as ; or ::, or tab, space or none.", placeholder="MARK"
    )

    @property
    def cell_mark(self) -> str | None:
        """Give the character that `delimiter` names. For none it is NUL, which decoded text never holds."""
        return _DELIMITER_NAMES.get((self.delimiter or "").lower(), self.delimiter)

    def check(self) -> None:
        super().check()
        if self.header is not None and not re.fullmatch("none|[1-9][0-9]{0,8}", self.header):
            raise InputError(f"--header must be a line's number, from 1, or none, not {self.header!r}.")
        if self.cell_mark is not None and not re.fullmatch(r'[^\w"\\\r\n]{1,3}', self.cell_mark):
            raise InputError(
                f"--delimiter must be a mark such as ; or ::, tab, space or none, not {self.delimiter!r}."
            )


@dataclass(frozen=True, kw_only=True)
class SeriesOptions(ReadOptions):
    """These options turn a table into series."""

    target: tuple[str, ...] = column((), "The column, or columns, to forecast.")
    time: tuple[str, ...] = column((), "The column, or columns, that give the time, if they are not found.")
    id: tuple[str, ...] = column((), "The column, or columns, that tell the series of one file apart.")
    wide: bool = option(False, "The time runs across the columns, and --target gives the values a name.")
    absent: Literal["missing", "zero", "closed"] | None = option(
        None,
        "What a step without a row means. By default it is missing, unless its time of the week never occurs.",
    )
    inputs: tuple[str, ...] | None = column(
        None, "The columns to use beside the target's own history; by default all that are usable."
    )
    known: tuple[str, ...] = column(
        (), "Columns whose future values are known, such as a weather forecast or a holiday flag."
    )
    holidays: str | None = option(
        None, "Add a country's public holidays as a known input, such as DE, or DE-BY.", placeholder="COUNTRY"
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

    def check(self) -> None:
        super().check()
        if self.wide and self.target[1:]:
            raise InputError("With --wide the table holds one kind of value, so give one --target.")

    def to_dict(self) -> dict[str, Any]:
        """Programs that were written for one `id` find it as they did: a name, or None."""
        return super().to_dict() | ({} if self.id[1:] else {"id": next(iter(self.id), None)})
