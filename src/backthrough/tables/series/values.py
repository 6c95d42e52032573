"""The chosen columns become one array on the grid, with short gaps filled from the past."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from backthrough.tables.columns import Floats
from backthrough.tables.limits import check_shape
from backthrough.tables.notes import by_column
from backthrough.tables.series.holidays import with_holidays
from backthrough.tables.series.inputs import check_static, level_of
from backthrough.tables.series.placement import Placement
from backthrough.tables.series.recipe import Recipe, Source
from backthrough.tables.series.regular import SeriesData
from backthrough.tables.table import Table
from backthrough.wording import counted, quoted


def build_series(table: Table, recipe: Recipe, placement: Placement, ids: list[str] | None) -> SeriesData:
    """Put the recipe's columns on the grid, and fill their short gaps."""
    check_shape(placement.size, len(recipe.columns), f"The time grid of {table.name}")
    check_static(table, [source.name for source in recipe.sources if source.fixed], placement, ids)
    values = np.empty((placement.size, len(recipe.columns)))
    filled = np.zeros(values.shape, bool)
    steps = np.arange(placement.size)
    counts: dict[str, dict[str, int]] = {"short": {}, "held": {}, "left": {}}
    past = np.ones(placement.size, bool)
    position = 0
    for source in recipe.sources:
        for column in _encode(table, source):
            amount = source.summed or source.role == "target"
            placed = placement.put(column, summed=source.summed, known=source.role == "known", amount=amount)
            if source.fixed:  # An attribute may be given in just one row of its series.
                placed = np.repeat(np.fmax.reduceat(placed, placement.bounds[:-1]), np.diff(placement.bounds))
            age = placement.ages(placed)
            if (
                position == 0 and recipe.supplied and recipe.history
            ):  # rows that only hold the future are not gaps
                past = steps <= np.repeat(
                    np.maximum.reduceat(steps - age, placement.bounds[:-1]), np.diff(placement.bounds)
                )
            short, held = (age > 0) & (age <= recipe.fill_limit), (age > recipe.fill_limit) & source.held
            placed[short | held] = placed[(steps - age)[short | held]]
            values[:, position], filled[:, position] = placed, short | held
            position += 1
            if source.held:
                values[:, position] = held
                position += 1
            for kind, marks in (("short", short), ("held", held), ("left", np.isnan(placed))):
                count = int(np.count_nonzero(marks if source.role == "known" else marks & past))
                if count and (recipe.history or source.role != "target"):
                    counts[kind][source.name] = count
    _note_filling(table, recipe, counts)
    series = with_holidays(placement.series(ids, values, filled), recipe)
    return SeriesData(table.name, series, recipe, table.notes)


def _encode(table: Table, source: Source) -> Iterator[Floats]:
    column = table.frame[source.name]
    if source.levels is None:
        yield column.to_numpy(np.float64)
        return
    codes, cells = pd.factorize(column.fillna(""))
    levels = np.array([level_of(str(cell)) for cell in cells], object)
    other = ~np.isin(levels, [*source.levels, source.baseline or "", ""])[codes]
    if (len(source.levels) > 1 or source.baseline is not None) and (count := int(other.sum())):
        like = (
            "none of the usual ones" if source.baseline is None else f"if it were {quoted(source.baseline)}"
        )
        text = f"Encoded {counted(count, 'value')} that training never or seldom saw as {like}"
        table.notes.append(f"{text}, such as {table.cell(int(other.argmax()), source.name)}.")
    for level in source.levels:
        yield (levels == level)[codes].astype(np.float64)


def _note_filling(table: Table, recipe: Recipe, counts: dict[str, dict[str, int]]) -> None:
    sentences = {
        "short": f"Carried the last value forward over up to {recipe.fill_limit} missing steps: {{}}. "
        "A filled target is never trained on or scored.",
        "held": "Held inputs over longer gaps too, with a 0/1 input that says so: {}.",
        "left": "Missing for longer than that: {}.",
    }
    for kind, columns in counts.items():
        if columns:
            alike = len(columns) == len(recipe.sources) > 2 and len(set(columns.values())) == 1
            where = f"{next(iter(columns.values())):,} in every column" if alike else by_column(columns)
            table.notes.append(sentences[kind].format(where))
