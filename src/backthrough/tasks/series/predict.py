"""A saved model forecasts after a file's last row, or from every row of it."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from backthrough.settings import PredictOptions
from backthrough.tasks.series import quantiles
from backthrough.tasks.series.forecasts import Model, far_reading, forecast, window_model
from backthrough.tasks.series.new_file import choose_origins, forecast_table, possible_origins, read_panel
from backthrough.tasks.series.panel import Flags, Panel, Rows
from backthrough.tasks.series.preprocessing import UNSEEN, Preprocessing
from backthrough.tasks.series.pretrained import Chronos
from backthrough.tasks.series.smoothing import period_of
from backthrough.tasks.series.view import Batch, View
from backthrough.tasks.series.windows import Windows
from backthrough.wording import counted, listed, quoted

SETTLING_SEASONS, SETTLING_ROWS = 4, 20  # `ets` needs the longer of these to leave its first state behind.


def predict(
    preprocessing: Preprocessing, data: object, model: Model, options: PredictOptions, slow: Chronos | None
) -> pd.DataFrame:
    """Make a row for each origin and lead. A simulation of the present has one for every row.

    If the model holds a `slow` one, no forecast is made only to learn of its recent errors.
    """
    settings, layout = preprocessing.settings, preprocessing.layout
    panel, notes = read_panel(data, preprocessing.recipe, layout, options)
    wanted = choose_origins(panel, layout, model.name, options.replay or layout.leads == (0,), notes)
    windows = Windows(panel, preprocessing)
    new_from = panel.rows_after(preprocessing.scaling.seen_until[windows.places])

    if slow and options.replay:
        slow.check_replay(windows, wanted)
    origins = wanted if slow else np.union1d(wanted, _lately(windows, wanted, new_from))
    truth = windows.truth(origins)
    truth[origins + layout.leads[0] < new_from[panel.series_of[origins]]] = np.nan  # The model knew these.
    made = quantiles.Forecasts(origins, forecast(model, windows, origins), truth, windows.scale(origins))
    levels = (*quantiles.interval_ends(settings), *settings.quantiles)
    bounds, kept = (
        quantiles.following(made, panel, preprocessing, model.fitted, levels),
        np.isin(origins, wanted),
    )
    words = ["low", "high", *(f"q{level:g}" for level in settings.quantiles)]
    columns = {"": made.values[kept]} | {word: bounds[kept, ..., i] for i, word in enumerate(words)}

    rows = wanted[:, None] + layout.leads
    seen = rows < new_from[panel.series_of[wanted], None]
    notes += _unseen_series(windows, wanted) + _too_short_for_ets(model, windows, wanted)
    notes += _few_precedents(model, windows, wanted)
    notes += quantiles.too_few_errors(model.fitted, settings, "those columns are empty")
    if options.replay:
        notes.append(_seen_rows(windows, rows, seen))
    replay = options.replay
    return forecast_table(panel, layout, wanted, columns, notes, replay=replay, seen=seen if replay else None)


def window_outputs(
    preprocessing: Preprocessing, model: Model, batch: Batch, given: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Give what an exported file gives. It cannot know of new errors, so its intervals keep their last widths."""
    view, settings = View(preprocessing, batch, unseen=True), preprocessing.settings
    values = window_model(model, given)(view)
    recent = view.own_rows(torch.from_numpy(model.fitted["width_recent"])[:, None])

    def at(*levels: float) -> Tensor:
        bounds = quantiles.bounds_at(model.fitted, settings, levels)
        return quantiles.quantiles(model.fitted, bounds, values, view.scale, recent)

    low, high = (at(end).flatten(2) for end in quantiles.interval_ends(settings))
    outputs = {"forecast": values, "low": low, "high": high}
    return outputs | {"quantiles": at(*settings.quantiles)} if settings.quantiles else outputs


def _lately(windows: Windows, wanted: Rows, new_from: Rows) -> Rows:
    """List the origins whose errors are new to the model, and came due shortly before the wanted ones."""
    panel, layout = windows.panel, windows.layout
    if not (span := quantiles.memory(panel, layout)):
        return wanted
    first = np.full(len(panel.ids), len(panel) + span + layout.leads[-1])
    np.minimum.at(first, panel.series_of[wanted], wanted)
    origins = possible_origins(panel, layout)
    own = panel.series_of[origins]
    recent = (origins + layout.leads[-1] > first[own] - span) & (origins < first[own])
    return origins.compress(recent & (origins + layout.leads[0] >= new_from[own]))


def _unseen_series(windows: Windows, origins: Rows) -> list[str]:
    panel = windows.panel
    names = [quoted(panel.ids[s]) for s in np.unique(panel.series_of[origins]) if windows.places[s] == UNSEEN]
    how = "by their own last rows" if panel.recipe.history else "like all the training series together"
    return [f"The model never saw series {listed(names)}, so they are scaled {how}."] if names else []


def _few_precedents(model: Model, windows: Windows, origins: Rows) -> list[str]:
    """Say if a series is cut so short that it has under half of the precedents that the model can read."""
    panel, layout = windows.panel, windows.layout
    trained = any(
        each.kind == "cell" or each.name in ("ridge", "boosted") for each in (model, *model.members)
    )
    rows = _rows_behind(panel, origins)
    if not (trained and layout.precedents and (2 * rows[rows > 0] < layout.reach).any()):
        return []
    return [
        f"The model learns from the last {panel.recipe.grid.span(layout.reach)} of a series how it behaves now, and "
        f"got as few as {counted(int(rows[rows > 0].min()), 'row')}. Earlier rows would improve the forecast."
    ]


def _rows_behind(panel: Panel, origins: Rows) -> Rows:
    """Count each series' rows up to its last origin, or give 0 if it has none."""
    rows = np.zeros(len(panel.ids), np.intp)
    np.maximum.at(rows, panel.series_of[origins], origins + 1 - panel.starts[panel.series_of[origins]])
    return rows


def _too_short_for_ets(model: Model, windows: Windows, origins: Rows) -> list[str]:
    """Say if `ets` gets only a few rows, as when a file is cut to the lookback that suits every other model."""
    panel, ets = windows.panel, next((m for m in far_reading(model) if m.name == "ets"), None)
    if ets is None:
        return []
    rows = _rows_behind(panel, origins)
    enough = max(SETTLING_SEASONS * period_of(ets.fitted, windows.layout), SETTLING_ROWS)
    if not len(short := np.flatnonzero((rows > 0) & (rows < enough))):
        return []
    where = f" of series {listed(quoted(panel.ids[s]) for s in short)}" if panel.recipe.id_columns else ""
    return [
        f"{'ets' if ets is model else 'The blend holds ets, which'} reads a series from its first row, and the "
        f"file has under {enough:,} rows{where}. Give earlier rows too if you have them."
    ]


def _seen_rows(windows: Windows, rows: Rows, seen: Flags) -> str:
    panel = windows.panel
    if not seen.any():
        return "The model has seen none of the rows that are forecast, so these errors are fair."
    last = panel.when(rows[seen][panel.moments[rows[seen]].argmax()])
    proviso = "If this is the file that it was made from, the" if panel.recipe.grid.unit == "rows" else "The"
    return (
        f"{proviso} model has seen the rows up to {last} in training or validation. The column `seen` marks "
        f"those {int(seen.sum()):,} of the {seen.size:,} forecasts, whose errors are smaller than new ones will be."
    )
