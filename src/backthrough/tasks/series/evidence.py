"""How much a test period can show: the blocks of its windows, and a longer period where they would be too few."""

from dataclasses import replace

import numpy as np

from backthrough.errors import InputError
from backthrough.settings.series import SeriesSettings
from backthrough.stats import Blocks, Company, time_blocks
from backthrough.stats.periods import ENOUGH_SPANS, FEWEST_SERIES, FEWEST_SPANS, count_spans
from backthrough.tables import SeriesData
from backthrough.tasks.series.layout import WindowLayout
from backthrough.tasks.series.panel import Panel, Rows
from backthrough.tasks.series.splits import TRAINING, Cuts, Parts, cut, parts_of

SHARES = 0.65, 0.6, 0.55, 0.5  # Training may shrink to these, so that the test can grow.
ENOUGH_SERIES = 20  # So many independent series need no longer test.


def blocks_of(panel: Panel, layout: WindowLayout, origins: Rows, ends: Rows, folds: int = 1) -> Blocks:
    """Group test windows by stretches of time or, where those are few and the series move apart, by series.

    How much the series move together is measured on all their rows before `ends`, and again on the tested ones.
    """
    (steps, span), series = _overlap(panel, layout, origins), panel.series_of[origins]
    abreast = _abreast(steps, series)
    blocks = time_blocks(abreast if count_spans(abreast, span) >= ENOUGH_SPANS else steps, span)
    if len(blocks) < ENOUGH_SPANS and len(np.unique(series)) >= FEWEST_SERIES:
        blocks = _company(panel, layout, series, ends, origins).blocks(series, blocks)
    if not len(blocks) and folds >= ENOUGH_SPANS and layout.leads[0] <= 1:
        blocks = Blocks.of(np.zeros(len(origins)))  # No window reaches into another fold, so each is a block.
    return replace(blocks, rolling=True)


def training_share(found: SeriesData, settings: SeriesSettings) -> float:
    """Give training less than its usual share of the rows if the test would otherwise hold too few horizons.

    It keeps all of its series, half of its windows and two seasons. No value after its least share has a say.
    """
    layout = WindowLayout.of(settings, found)
    long = np.median([len(one) for one in found.series]) > 10 * ENOUGH_SPANS * layout.leads[-1]
    if long or settings.validation_from or settings.test_from:
        return TRAINING
    panel = Panel(found.series, found.recipe)
    every, early = np.arange(len(panel.ids)), cut(panel, found.series, settings, SHARES[-1]).validation
    if len(every) >= ENOUGH_SERIES and _company(panel, layout, every, early).worth >= ENOUGH_SERIES:
        return TRAINING

    def assets(cuts: Cuts, parts: Parts) -> list[float]:
        seasons = np.median(cuts.validation - panel.starts) > 2 * (layout.season or 0)
        own = panel.series_of[parts.training]
        whole = parts.training + layout.leads[-1] < cuts.validation[own]
        whole &= parts.training + 1 - panel.starts[own] >= layout.lookback
        return [len(np.unique(own)), float(whole.sum()), float(seasons)]

    chosen, most, least = TRAINING, FEWEST_SPANS - 1, None
    for share in TRAINING, *SHARES:
        cuts = cut(panel, found.series, settings, share)
        try:
            parts = parts_of(panel, layout, cuts, np.zeros(len(every), bool))
        except InputError:
            break
        least = np.multiply(assets(cuts, parts), [1, 0.5, 1]) if least is None else least
        if most >= ENOUGH_SPANS or (assets(cuts, parts) < least).any():
            break
        if (spans := count_spans(*_overlap(panel, layout, parts.test))) > most:
            chosen, most = share, spans
    return chosen


def _overlap(panel: Panel, layout: WindowLayout, origins: Rows) -> tuple[Rows, int]:
    """Give the windows' steps, and the most steps that one reaches ahead. Other series may have rows between."""
    last = np.minimum(origins + layout.leads[-1], panel.ends[panel.series_of[origins]] - 1)
    return panel.steps[origins], max(int((panel.steps[last] - panel.steps[origins]).max()), 1)


def _abreast(steps: Rows, series: Rows) -> Rows:
    """Let periods that share no time start together. End to end, a gap between series would pass for a drift."""
    firsts = np.flatnonzero(np.diff(series, prepend=-1))
    order = np.argsort(steps[firsts])
    starts, reached = steps[firsts][order], np.maximum.accumulate(np.maximum.reduceat(steps, firsts)[order])
    starts = starts[np.append(True, starts[1:] > reached[:-1])]
    return np.asarray(steps - starts[np.searchsorted(starts, steps, side="right") - 1])


def _company(
    panel: Panel, layout: WindowLayout, series: Rows, ends: Rows, origins: Rows | None = None
) -> Company:
    """Measure how these series' changes over a season, or else a step, move together, in the worst target."""
    lag, rows = layout.season or 1, np.flatnonzero(np.isin(panel.series_of, series))
    rows = rows[(rows - lag >= panel.starts[panel.series_of[rows]]) & (rows < ends[panel.series_of[rows]])]
    if not len(rows):
        return Company(1, 1.0, 1)
    own, (steps, span), measured = panel.series_of[rows], _overlap(panel, layout, rows), []
    first = ends.copy()
    if origins is not None:
        np.minimum.at(first, panel.series_of[origins], origins)
    for changes in np.nan_to_num(panel.truth[rows] - panel.truth[rows - lag]).T:
        size = np.bincount(own, np.abs(changes))[own] / np.bincount(own)[own]
        moves = changes / np.where(size > 0, size, 1), steps, own
        measured.append(Company.of(*moves, span).during(rows > first[own], *moves))
    return min(measured, key=lambda company: company.worth)
