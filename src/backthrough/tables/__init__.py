"""This package reads users' tables, finds their columns, and turns them into regular series.

`files` gives cells as written, `read` makes numbers of them, `times` gives each row a time, and
`series` lays the rows on a grid.
"""

from backthrough.settings.reading import ReadOptions, SeriesOptions
from backthrough.tables.lookup import find_column, find_columns
from backthrough.tables.read import follow_choices, load_table, read_table, read_text
from backthrough.tables.series.holidays import with_holidays
from backthrough.tables.series.new_file import prepare_like
from backthrough.tables.series.prepare import prepare_series
from backthrough.tables.series.recipe import Recipe
from backthrough.tables.series.regular import Series, SeriesData
from backthrough.tables.table import Data, Table
from backthrough.tables.times.grid import Grid
from backthrough.tables.write import write_csv

__all__ = [
    "Data",
    "Grid",
    "ReadOptions",
    "Recipe",
    "Series",
    "SeriesData",
    "SeriesOptions",
    "Table",
    "find_column",
    "find_columns",
    "follow_choices",
    "load_table",
    "prepare_like",
    "prepare_series",
    "read_table",
    "read_text",
    "with_holidays",
    "write_csv",
]
