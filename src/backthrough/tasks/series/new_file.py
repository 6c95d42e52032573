"""A new file becomes a panel and the rows to forecast from, and the forecasts become a table."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd

from backthrough.errors import InputError
from backthrough.settings.reading import ReadOptions
from backthrough.tables import Recipe, prepare_like, with_holidays
from backthrough.tasks.series.gaps import has_history, lacks_known, longest_gap
from backthrough.tasks.series.layout import WindowLayout
from backthrough.tasks.series.panel import Flags, Panel, Rows
from backthrough.tasks.shared.arrays import Floats
from backthrough.wording import counted, listed, quoted

MOST_FORECASTS = 50_000_000
MOST_NAMED = 3  # The notes go into so many series' troubles, and count the rest.


def read_panel(
    data: Any,
    recipe: Recipe,
    layout: WindowLayout,
    options: ReadOptions,
    *,
    only: Collection[str | None] | None = None,
) -> tuple[Panel, list[str]]:
    """Read a file as the training file was, with empty rows for the future. Keep `only` these series."""
    found = prepare_like(data, recipe, options)
    notes, series = list(map(str, found.notes)), found.series
    if only is not None and (strangers := [quoted(one.id) for one in series if one.id not in only]):
        problem = f"The run was not trained on series {listed(strangers)}, and has no scale for them."
        if not (series := [one for one in series if one.id in only]):
            raise InputError(f"{problem} It knows {listed(map(quoted, only))}.")
        notes.append(f"{problem} They get no forecast.")
    layout.check_room(len(series), len(recipe.columns))
    return Panel(with_holidays((one.extended(layout.leads[-1]) for one in series), recipe), recipe), notes


def choose_origins(panel: Panel, layout: WindowLayout, model: str, every: bool, notes: list[str]) -> Rows:
    """Choose `every` row that a forecast can start from, or else each series' last."""
    origins = (_every_origin if every else _last_origins)(panel, layout, notes)
    rows = origins + 1 - panel.firsts[panel.series_of[origins]]
    if model == "seasonal" and (rows < (layout.season or 0)).any():
        notes.append("Where the file has no value a season earlier, the last value stands in for it.")
    if partial := int(np.count_nonzero(panel.history()[origins] < layout.lookback)):
        which = (
            "The forecast reads" if len(origins) == 1 else f"{partial:,} of the {len(origins):,} origins read"
        )
        notes.append(
            f"{which} stand-ins for values that the file lacks within the last "
            f"{panel.recipe.grid.span(layout.lookback)}, and may miss by more than usual."
        )
    return origins


def forecast_table(
    panel: Panel,
    layout: WindowLayout,
    origins: Rows,
    values: Mapping[str, Floats],
    notes: list[str],
    *,
    replay: bool,
    seen: Flags | None = None,
) -> pd.DataFrame:
    """Make a row for each origin and lead. `values` are (B, L, K), by the word after the target's name."""
    recipe = panel.recipe
    starts, leads = np.repeat(origins, len(layout.leads)), np.tile(layout.leads, len(origins))
    columns: dict[str, Any] = {}

    def add(name: str, cells: Any) -> None:
        while name in (*columns, *recipe.targets, *recipe.id_columns):
            name += "_"  # The user's names come first.
        columns[name] = cells

    cells = (recipe.id_cells(name or "") for name in panel.ids)
    for name, ids in zip(recipe.id_columns, zip(*cells, strict=True), strict=False):
        columns[name] = pd.Index(ids)[panel.series_of[starts]]
    if replay:
        add("origin", panel.times[starts])
    add("time", panel.times[starts + leads])
    add("lead", leads)
    for k, target in enumerate(recipe.targets):
        columns[target] = values[""][..., k].ravel()
        for word in filter(None, values):
            add(f"{target} {word}", values[word][..., k].ravel())
        if replay:
            add(f"{target} observed", panel.truth[starts + leads, k])
    if seen is not None:
        add("seen", seen.ravel())
    frame = pd.DataFrame(columns)
    frame.attrs["notes"] = notes
    return frame


def possible_origins(panel: Panel, layout: WindowLayout) -> Rows:
    """List the rows from which a forecast can start."""
    origins = np.flatnonzero(_present(panel) & has_history(panel, layout))
    if panel.recipe.known:
        given = ~lacks_known(panel, layout)
        origins = origins[panel.ahead(given, origins, layout.leads) == len(layout.leads)]
    return origins


def _present(panel: Panel) -> Flags:
    """Mark the rows that have every target or, for a simulation, every input."""
    return panel.observed if panel.recipe.history else np.asarray(~np.isnan(panel.read).any(axis=1))


def _every_origin(panel: Panel, layout: WindowLayout, notes: list[str]) -> Rows:
    origins = possible_origins(panel, layout)
    if not len(origins):
        return _last_origins(panel, layout, notes)  # it says what is wrong
    if (count := len(origins) * len(layout.leads) * len(panel.recipe.targets)) > MOST_FORECASTS:
        raise InputError(
            f"Replaying this file would give {count:,} forecasts, and the limit is {MOST_FORECASTS:,}. "
            "Replay a part of it at a time."
        )
    if skipped := int(_present(panel).sum()) - len(origins):
        lacks = " or the known inputs after them" if panel.recipe.supplied else ""
        notes.append(f"No forecast starts from {counted(skipped, 'row')} without enough history{lacks}.")
    return origins


def _last_origins(panel: Panel, layout: WindowLayout, notes: list[str]) -> Rows:
    """Find each series' last row with a target. A series that cannot be forecast is named, with the cause."""
    observed, what = _present(panel), "target" if panel.recipe.history else "inputs"
    # Rows that only supply known inputs may reach as far as the last lead.
    supplied = layout.leads[-1] if panel.recipe.supplied else 0
    origins, problems, early, enough = [], [], [], has_history(panel, layout)
    for name, start, end in zip(panel.ids, panel.starts, panel.ends, strict=True):
        last = end - layout.leads[-1] - 1
        rows = start + np.flatnonzero(
            observed[start : end if panel.recipe.history else max(last + 1 - supplied, start)]
        )
        subject = "The file" if name is None else f"Series {quoted(name)}"
        problem = (
            _why_no_forecast(panel, layout, start, rows[-1], enough[rows[-1]])
            if len(rows)
            else f"has no value of the {what}."
        )
        if problem is not None:
            problems.append(f"{subject} {problem}")
            continue
        origins.append(rows[-1])
        if rows[-1] + supplied < last:
            early.append(
                f"{subject} has no {what} after {panel.when(rows[-1])}, so the forecast starts there, "
                f"{counted(last - rows[-1], 'row')} before its end."
            )
    if not origins:
        raise InputError(problems[0])
    if problems:
        notes.append(
            f"{counted(len(problems), 'series', 'series')} got no forecast. {' '.join(problems[:MOST_NAMED])}"
        )
    notes += early[:MOST_NAMED]
    if more := len(early[MOST_NAMED:]):
        notes.append(f"The same holds for {counted(more, 'more series', 'more series')}.")
    return np.array(origins)


def _why_no_forecast(panel: Panel, layout: WindowLayout, start: int, origin: int, enough: bool) -> str | None:
    recipe, fewest = panel.recipe, layout.fewest or layout.lookback
    needs = f"the model needs the last {recipe.grid.span(fewest)}"
    if origin + 1 - start < fewest:
        return f"has {counted(origin + 1 - start, 'row')}, but {needs}: {counted(fewest, 'row')}."
    if not enough:
        first = max(origin + 1 - (longest_gap(layout) if layout.fewest else fewest), start)
        missing = np.isnan(panel.read[first : origin + 1])
        if layout.fewest and (stopped := missing.all(axis=0)).any():
            return (
                f"has had no {quoted(recipe.read[stopped.argmax()])} since before {panel.when(first)}, which is too "
                "long to bridge. Supply it, or compare again without it (--inputs)."
            )
        gaps = np.argwhere(missing)
        row, column = gaps[gaps[:, 0].argmax()]
        again = " A new comparison would forecast through such a gap." * (
            recipe.history and not layout.fewest
        )
        return f"has no {quoted(recipe.read[column])} at {panel.when(first + row)}, and {needs}.{again}"
    future = origin + np.array(layout.leads)
    if len(gaps := np.argwhere(np.isnan(panel.known[future]))):
        row, column = gaps[0]
        return (
            f"has no {quoted(recipe.known[column])} at {panel.when(future[row])}. That column is known in "
            f"advance: add rows up to {panel.when(future[-1])} that give it and leave the target empty."
        )
    return None
