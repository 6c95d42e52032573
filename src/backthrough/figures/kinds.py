"""The kinds of figure. Each is a tidy table and the names of the columns to draw.

Every string is plain text, never markup, so users' words can go anywhere.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import pandas as pd

_MOST_DIGITS = 330  # The least float has fewer decimals.


def check_name(name: str) -> None:
    """Refuse a figure's name that is more than the stem of a file's."""
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]*", name):
        raise ValueError(f"{name!r} cannot be the name of a figure's file")


def _column(**default: Any) -> Any:
    """A field that names a column of `data`."""
    return field(metadata={"column": True}, **default)


@dataclass(frozen=True, kw_only=True, eq=False)
class Figure:
    name: str  # of its CSV, unique in a run: lower-case letters, digits, - and _
    title: str
    note: str = ""  # a line on how to read it
    data: pd.DataFrame
    folded: bool = False  # closed until the reader opens it

    def __post_init__(self) -> None:
        check_name(self.name)
        if getattr(self, "digits", None) not in (None, *range(_MOST_DIGITS)):
            raise ValueError(f"figure {self.name!r} asks for an impossible number of decimals")
        for spec in fields(self):
            named = getattr(self, spec.name)
            if not spec.metadata.get("column") or named is None:
                continue
            for column in named if spec.default == () else [named]:
                if column not in self.data:
                    raise ValueError(f"figure {self.name!r} has no column {column!r} for {spec.name}")


@dataclass(frozen=True, kw_only=True, eq=False)
class Chart(Figure):
    x: str = _column()
    y: str = _column()
    x_title: str = ""  # with the unit, as in "Lag (h)"
    y_title: str = ""
    panel: str | None = _column(default=None)  # one small chart for each value
    shared_scale: bool = True  # whether the panels have one range of values


@dataclass(frozen=True, kw_only=True, eq=False)
class Lines(Chart):
    """A line for each value of `by`. A missing `y` breaks the line.

    A model's name in `by` gives that model's colour, and "observed" is drawn as hollow beads on a hairline.
    """

    by: str | None = _column(default=None)
    dash: str | None = _column(default=None)  # the first value is solid, later ones dashed
    low: str | None = _column(default=None)  # with `high`, a band
    high: str | None = _column(default=None)
    ringed: str | None = _column(default=None)  # booleans: a true one puts a ring on its point
    log_x: bool = False
    log_y: bool = False
    reference: float | None = None  # a horizontal rule


@dataclass(frozen=True, kw_only=True, eq=False)
class Points(Chart):
    by: str | None = _column(default=None)
    label: str | None = _column(default=None)  # shown on hover
    low: str | None = _column(default=None)  # with `high`, a whisker along y
    high: str | None = _column(default=None)
    log_x: bool = False
    log_y: bool = False
    reference: float | None = None  # a horizontal rule
    diagonal: bool = False  # a rule where y equals x


@dataclass(frozen=True, kw_only=True, eq=False)
class Bars(Chart):
    """Upright bars of height `y` over the categories in `x`, side by side for each `by`."""

    by: str | None = _column(default=None)
    reference: float | None = None  # a horizontal rule


@dataclass(frozen=True, kw_only=True, eq=False)
class Intervals(Chart):
    """A row for each name in `y`, top down: a dot at `x` on a whisker from `low` to `high`."""

    low: str = _column(default="low")
    high: str = _column(default="high")
    by: str | None = _column(default=None)  # gives the colour; by default `y` does
    filled: str | None = _column(default=None)  # booleans: a false one is drawn hollow
    reference: float | None = None  # a vertical rule


@dataclass(frozen=True, kw_only=True, eq=False)
class Heatmap(Chart):
    """A tile for each `x` and `y`. A missing `value` is left blank, never drawn as 0."""

    value: str = _column()
    value_title: str = ""
    centre: float | None = None  # if given, colours diverge from it
    digits: int | None = None  # if given, the report shows the values, as a shaded table
    counts: Sequence[str] = _column(
        default=()
    )  # With `digits`, these columns give the counts behind each row.


@dataclass(frozen=True, kw_only=True, eq=False)
class Table(Figure):
    """`data` as it stands, its column names as headings. A missing number shows as undefined."""

    digits: int | None = None  # decimals; by default chosen for each column
    file_only: bool = False  # The page then only names the CSV, so sending it does not send these rows.


@dataclass(frozen=True, kw_only=True, eq=False)
class Passages(Figure):
    """Texts with weighted words. `data` has a row a word, in reading order."""

    passage: str = _column(default="passage")  # which text the word belongs to
    heading: str = _column(default="heading")  # shown above the text
    word: str = _column(default="word")
    weight: str = _column(default="weight")  # signed or not; scaled within each text


@dataclass(frozen=True, kw_only=True, eq=False)
class Section:
    title: str
    paragraphs: Sequence[str] = ()  # here and in lists, `backticks` set a flag as code
    items: Sequence[str] = ()  # a list, such as advice or how the file was read
    figures: Sequence[Figure] = ()


@dataclass(frozen=True, kw_only=True, eq=False)
class Page:
    """All that a report shows."""

    title: str
    subtitle: str
    verdict: Sequence[str]  # sentences, the headline first
    findings: Sequence[str] = ()
    sources: dict[str, list[str]] = field(default_factory=dict)  # sentence -> the figures that it rests on
    models: dict[str, str]  # name -> kind, which settles the colours
    meanings: dict[str, str] = field(
        default_factory=dict
    )  # for models that are not what their name usually means
    command: str = ""  # what to type next
    sections: Sequence[Section]
    methods: str
    footer: str = ""
