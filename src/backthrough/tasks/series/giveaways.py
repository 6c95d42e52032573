"""An input gives a series away if it holds, in any units, what the target will be some steps later."""

from dataclasses import replace

import numpy as np

from backthrough.errors import InputError
from backthrough.tables import SeriesData
from backthrough.tasks.series.layout import WindowLayout
from backthrough.tasks.series.panel import Panel, Rows
from backthrough.tasks.series.splits import sample
from backthrough.tasks.shared.giveaways import set_aside, tells_number

_MOST_SHIFTS, _ROWS = 1000, 1000


def without_giveaways(
    found: SeriesData, panel: Panel, layout: WindowLayout, ends: Rows, notes: list[str]
) -> SeriesData:
    """Set aside such inputs, judging by the rows before each series' `ends`. Without any, `found` comes back."""
    recipe = found.recipe
    told = [
        name for name in _telling(panel, layout, ends) if any(each.name == name for each in recipe.sources)
    ]
    if not told:
        return found
    kept = np.isin(recipe.columns, set_aside(recipe.columns, told, notes))
    recipe = replace(recipe, sources=tuple(each for each in recipe.sources if each.name not in told))
    if not (recipe.history or recipe.inputs or recipe.known):
        raise InputError(f"No input is left. {notes[-1]}")
    series = [
        replace(each, values=each.values[:, kept], filled=each.filled[:, kept]) for each in found.series
    ]
    return replace(found, series=series, recipe=recipe)


def _telling(panel: Panel, layout: WindowLayout, ends: Rows) -> list[str]:
    """Compare changes, as any two trends agree. Each input is tried at the shift at which it agrees best."""
    targets, inputs, own = len(panel.recipe.targets), panel.recipe.inputs, panel.series_of
    every = np.arange(len(panel))
    rows = sample(every[(every > panel.starts[own]) & (every < ends[own])], _ROWS)
    later = rows[:, None] + np.arange(min(layout.lookback + layout.leads[-1], _MOST_SHIFTS))
    inside, later = later < ends[own[rows], None], later.clip(max=len(panel) - 1)
    x = (panel.values[rows] - panel.values[rows - 1])[:, targets : targets + len(inputs)]
    found = []
    for truth in panel.truth.T:
        y = np.where(inside, truth[later] - truth[later - 1], np.nan)
        a, b = np.nan_to_num(x).T, np.nan_to_num(y)
        sizes = np.sqrt((a**2 @ np.isfinite(y)) * (np.isfinite(x).T @ b**2))
        # The first of equals is taken, so that a copy of a periodic target does not seem to run ahead of it.
        shifts = np.divide(np.abs(a @ b), sizes, where=sizes > 0, out=np.zeros_like(sizes)).round(6).argmax(1)
        found += [
            name
            for name, changes, shift in zip(inputs, x.T, shifts, strict=True)
            if (shift > 0 or layout.leads[0] == 0) and tells_number(changes, y[:, shift])
        ]
    return list(dict.fromkeys(found))
