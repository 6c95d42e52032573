"""A preview describes a table to someone who has not yet said what it is for."""

import numpy as np
import pandas as pd

from backthrough.errors import InputError
from backthrough.settings.reading import SeriesOptions
from backthrough.tables.codes import mask_codes
from backthrough.tables.columns import is_text
from backthrough.tables.series.prepare import load_for_series, prepare_table
from backthrough.tables.series.recipe import Recipe
from backthrough.tables.table import Data, Table
from backthrough.tables.times.stamps import holds_dates
from backthrough.wording import counted, listed, quoted


def understand(data: Data, options: SeriesOptions) -> tuple[Table, Recipe | None, str | None]:
    """Return the table, with the recipe for its series or else what stands in the way of one.

    A table of texts or terms is not taken for a series unless a flag says that it is one.
    """
    table = load_for_series(data, options)
    if not (
        options.target
        or options.time
        or options.id
        or options.every
        or options.wide
        or _could_be_series(table.frame)
    ):
        mask_codes(table, table.frame.columns)
        return table, None, None
    try:
        return table, prepare_table(table, options).recipe, None
    except InputError as refusal:
        return table, None, str(refusal)


def describe_columns(table: Table, recipe: Recipe | None) -> pd.DataFrame:
    """Write one row of text for each column: what it holds, and what a model would do with it."""
    frame = table.frame
    rows = [(name, *_describe(frame[name]), f"{int(frame[name].isna().sum()):,}") for name in frame.columns]
    described = pd.DataFrame(rows, columns=["Column", "Holds", "Values", "Missing"])
    if recipe is not None:
        uses: dict[str, str] = {source.name: source.role for source in recipe.sources}
        uses |= dict.fromkeys(recipe.time, "time") | dict.fromkeys(recipe.id_columns, "id")
        described["Use"] = [uses.get(name, "set aside") for name in frame.columns]
    return described


def _could_be_series(frame: pd.DataFrame) -> bool:
    """Measurements take many values. Labels take few, and come beside long texts."""
    columns = [frame[name].dropna() for name in frame.columns]
    numbers = [column for column in columns if column.dtype.kind in "iuf"]
    texts = [column for column in columns if is_text(column) and not holds_dates(column)]
    if any(column.str.len().mean() > 15 and column.nunique() > len(column) / 2 for column in texts):
        return any(np.any(column % 1) for column in numbers) and any(map(holds_dates, columns))
    return bool(numbers)


def _describe(column: pd.Series) -> tuple[str, str]:
    present = column.dropna()
    if present.empty:
        return "nothing", ""
    if column.dtype.kind in "iuf":
        return "numbers", f"{present.min():.10g} to {present.max():.10g}"
    if holds_dates(column):
        return "dates", f"{present.iloc[0]} ... {present.iloc[-1]}"
    if column.dtype == object:
        return "lists", quoted(present.iloc[0], 40)
    counts = present.value_counts()
    if len(counts) <= 4:
        return "text", listed(quoted(value, 20) for value in counts.index)
    return "text", f"{counted(len(counts), 'different value')}, such as {quoted(counts.index[0], 30)}"
