"""Forecasts from a saved model: after a file's last row, or from every row of it."""

from typing import Any

import numpy as np
import pandas as pd

from backthrough.errors import InputError
from backthrough.settings import PredictOptions
from backthrough.tables import prepare_like
from backthrough.tasks import SavedModel
from backthrough.tasks.series.baselines import forecast_baseline
from backthrough.tasks.series.framing import Framing
from backthrough.tasks.series.intervals import interval
from backthrough.tasks.series.layout import Layout
from backthrough.tasks.series.model import Forecaster
from backthrough.tasks.series.panel import Panel, Rows
from backthrough.tasks.series.windows import Windows
from backthrough.tasks.shared.arrays import Floats
from backthrough.wording import counted, listed, quoted

MOST_FORECASTS = 50_000_000


def predict(
    framing: Framing, data: Any, model: SavedModel[Forecaster], options: PredictOptions
) -> pd.DataFrame:
    """A row for each origin and lead."""
    recipe, layout = framing.recipe, framing.layout
    found = prepare_like(data, recipe, options)
    notes = list(map(str, found.notes))

    trained = set(framing.ids)
    layout.check_room(sum(one.id in trained for one in found.series), len(recipe.columns))
    series = [one.extended(layout.leads[-1]) for one in found.series if one.id in trained]
    if strangers := [quoted(one.id) for one in found.series if one.id not in trained]:
        problem = f"The run was not trained on series {listed(strangers)}, and has no scale for them."
        if not series:
            raise InputError(f"{problem} It knows {listed(map(quoted, framing.ids))}.")
        notes.append(f"{problem} They get no forecast.")
    panel = Panel(series, recipe)
    origins = (_every_origin if options.replay else _last_origins)(panel, layout, notes)

    windows = framing.windows(panel)
    forecast = forecast_with(model, windows, origins)
    if model.name == "seasonal" and (panel.history()[origins] < (layout.season or 0)).any():
        notes.append("Where the file has no value a season earlier, the last value stands in for it.")
    low, high = interval(windows, origins, forecast, model.fitted)

    starts, leads = np.repeat(origins, len(layout.leads)), np.tile(layout.leads, len(origins))
    columns: dict[str, Any] = {}

    def add(name: str, values: Any) -> None:
        while name in columns or name in (*recipe.targets, recipe.id):  # the user's names come first
            name += "_"
        columns[name] = values

    if recipe.id is not None:
        columns[recipe.id] = pd.Index(panel.ids)[panel.series_of[starts]]
    if options.replay:
        add("origin", panel.times[starts])
    add("time", panel.times[starts + leads])
    add("lead", leads)
    for k, target in enumerate(recipe.targets):
        columns[target] = forecast[..., k].ravel()
        add(f"{target} low", low[..., k].ravel())
        add(f"{target} high", high[..., k].ravel())
        if options.replay:
            add(f"{target} observed", panel.truth[starts + leads, k])
    frame = pd.DataFrame(columns)
    frame.attrs["notes"] = notes
    return frame


def forecast_with(model: SavedModel[Forecaster], windows: Windows, origins: Rows) -> Floats:
    """Forecast (B, L, K) values in the data's units with a model of any kind."""
    if model.network is not None:
        return windows.forecast(model.network, origins)
    return forecast_baseline(model.name, model.fitted, windows, origins)


def _every_origin(panel: Panel, layout: Layout, notes: list[str]) -> Rows:
    candidates = np.flatnonzero(panel.observed)
    origins = candidates[panel.history()[candidates] >= layout.lookback]
    if panel.recipe.known:
        given = np.asarray(~np.isnan(panel.known).any(axis=1))
        origins = origins[panel.ahead(given, origins, layout.leads) == len(layout.leads)]
    if not len(origins):
        return _last_origins(panel, layout, notes)  # it says what is wrong
    if (count := len(origins) * len(layout.leads) * len(panel.recipe.targets)) > MOST_FORECASTS:
        raise InputError(
            f"Replaying this file would give {count:,} forecasts, and the limit is {MOST_FORECASTS:,}. "
            "Replay a part of it at a time."
        )
    if skipped := len(candidates) - len(origins):
        lacks = " or the known inputs after them" if panel.recipe.known else ""
        notes.append(f"No forecast starts from {counted(skipped, 'row')} without a whole lookback{lacks}.")
    return origins


def _last_origins(panel: Panel, layout: Layout, notes: list[str]) -> Rows:
    """Each series' last row with a target. A series that cannot be forecast is named, with the cause."""
    observed = panel.observed
    origins, problems, early = [], [], []
    for name, start, end in zip(panel.ids, panel.starts, panel.ends, strict=True):
        rows = start + np.flatnonzero(observed[start:end])
        subject = "The file" if name is None else f"Series {quoted(name)}"
        problem = (
            _why_no_forecast(panel, layout, start, rows[-1]) if len(rows) else "has no value of the target."
        )
        if problem is not None:
            problems.append(f"{subject} {problem}")
            continue
        origins.append(rows[-1])
        if rows[-1] < end - layout.leads[-1] - 1 and not panel.recipe.known:
            early.append(
                f"{subject} has no target after {panel.when(rows[-1])}, so the forecast starts there."
            )
    if not origins:
        raise InputError(problems[0])
    if problems:
        notes.append(
            f"{counted(len(problems), 'series', 'series')} got no forecast. {' '.join(problems[:3])}"
        )
    notes += early[:3]
    return np.array(origins)


def _why_no_forecast(panel: Panel, layout: Layout, start: int, origin: int) -> str | None:
    recipe, first = panel.recipe, origin + 1 - layout.lookback
    needs = f"the model reads the last {recipe.grid.span(layout.lookback)}"
    if first < start:
        return f"has {counted(origin + 1 - start, 'row')}, but {needs}: {counted(layout.lookback, 'row')}."
    if len(gaps := np.argwhere(np.isnan(panel.values[first : origin + 1]))):
        row, column = gaps[gaps[:, 0].argmax()]
        return (
            f"has no {quoted(recipe.columns[column])} at {panel.when(first + row)}, "
            f"in a gap that cannot be filled, and {needs}."
        )
    future = origin + np.array(layout.leads)
    if len(gaps := np.argwhere(np.isnan(panel.known[future]))):
        row, column = gaps[0]
        return (
            f"has no {quoted(recipe.known[column])} at {panel.when(future[row])}. That column is known in "
            f"advance: add rows up to {panel.when(future[-1])} that give it and leave the target empty."
        )
    return None
