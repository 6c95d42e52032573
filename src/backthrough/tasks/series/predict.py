"""A saved model forecasts after a file's last row, or from every row of it."""

import numpy as np
import pandas as pd

from backthrough.settings import PredictOptions
from backthrough.tasks.series import quantiles
from backthrough.tasks.series.forecasts import Model, forecast
from backthrough.tasks.series.framing import UNSEEN, Framing
from backthrough.tasks.series.new_file import choose_origins, forecast_table, possible_origins, read_panel
from backthrough.tasks.series.panel import Flags, Rows
from backthrough.tasks.series.windows import Windows
from backthrough.wording import listed, quoted


def predict(framing: Framing, data: object, model: Model, options: PredictOptions) -> pd.DataFrame:
    """Make a row for each origin and lead. A simulation of the present has one for every row."""
    settings, layout = framing.settings, framing.layout
    panel, notes = read_panel(data, framing.recipe, layout, options)
    wanted = choose_origins(panel, layout, model.name, options.replay or layout.leads == (0,), notes)
    windows = Windows(panel, framing)
    new_from = panel.rows_after(framing.scaling.seen_until[windows.places])

    origins = np.union1d(wanted, _lately(windows, wanted, new_from))
    truth = windows.truth(origins)
    truth[origins + layout.leads[0] < new_from[panel.series_of[origins]]] = np.nan  # The model knew these.
    made = quantiles.Forecasts(origins, forecast(model, windows, origins), truth, windows.scale(origins))
    levels = (*quantiles.interval_ends(settings), *settings.quantiles)
    bounds, kept = quantiles.following(made, panel, framing, model.fitted, levels), np.isin(origins, wanted)
    words = ["low", "high", *(f"q{level:g}" for level in settings.quantiles)]
    columns = {"": made.values[kept]} | {word: bounds[kept, ..., i] for i, word in enumerate(words)}

    rows = wanted[:, None] + layout.leads
    seen = rows < new_from[panel.series_of[wanted], None]
    notes += [*_unseen_series(windows, wanted), *quantiles.too_few_errors(model.fitted, settings)]
    if options.replay:
        notes.append(_seen_rows(windows, rows, seen))
    replay = options.replay
    return forecast_table(panel, layout, wanted, columns, notes, replay=replay, seen=seen if replay else None)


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
