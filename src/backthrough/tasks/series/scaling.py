"""Every scale and choice of the preprocessing is taken from the rows that its models train on."""

from dataclasses import replace

import numpy as np

from backthrough.errors import InputError
from backthrough.settings.series import SeriesSettings
from backthrough.tasks.series.anchors import choose_anchors
from backthrough.tasks.series.calendar import usable_periods, waves
from backthrough.tasks.series.layout import WindowLayout
from backthrough.tasks.series.naive import Anchor
from backthrough.tasks.series.panel import Panel, Rows, mean_of_present
from backthrough.tasks.series.preprocessing import (
    SCALES,
    Preprocessing,
    Scaling,
    lag_of_change,
    pooled_columns,
)
from backthrough.tasks.series.splits import Cuts, sample
from backthrough.tasks.series.windows import Windows
from backthrough.tasks.shared.arrays import Floats

MOST_WINDOWS, MOST_VALUES = 20_000, 500_000  # The naive forecasts are compared on so many.
EARLY_SHARE = 0.7
FEWEST_ZEROS, MOST_LOST = 20, 0.002  # The second is a share of the total of a target that rests.
MARKED_FROM = (
    0.02  # With a smaller share of stand-ins in its training windows, a cell cannot learn their mark.
)


def fit_preprocessing(
    panel: Panel, layout: WindowLayout, cuts: Cuts, training: Rows, settings: SeriesSettings
) -> Preprocessing:
    """Frame the series that have one of the `training` origins, by their rows before validation."""
    series, shape = np.unique(panel.series_of[training]), (len(layout.leads), len(panel.recipe.targets))
    periods = usable_periods(panel, training) if settings.calendar else ()
    origins = sample(training, min(MOST_VALUES // (shape[0] * shape[1]) + 1, MOST_WINDOWS))

    def windows(anchors: Rows) -> Windows:
        scaling = _scaling(panel, layout, series, cuts.validation, cuts.test, anchors, np.ones(shape))
        preprocessing = Preprocessing(
            settings, panel.recipe, layout, periods, tuple(panel.ids[s] for s in series), scaling
        )
        return Windows(panel, preprocessing, cuts.boundaries(panel))

    found = windows(np.full(shape, Anchor.MEAN))
    if panel.recipe.history:
        found = windows(_anchors(found, origins, cuts.validation))
    errors = np.concatenate([found.corrections(found.view(piece), piece) for piece in found.pieces(origins)])
    gain = np.nan_to_num(mean_of_present(np.abs(errors)), nan=1.0)
    missing = found.batch(sample(origins, found.at_once)).missing
    return replace(
        found.preprocessing,
        scaling=replace(found.preprocessing.scaling, gain=gain),
        resting=_resting(found, origins),
        marks_gaps=missing is not None and float(missing.float().mean()) >= MARKED_FROM,
    )


def rescaled(preprocessing: Preprocessing, panel: Panel) -> Preprocessing:
    """Keep the preprocessing's choices, and take its scales from all the rows of every series that fills a window."""
    rows = preprocessing.layout.fewest or preprocessing.layout.lookback
    long_enough = panel.ends - panel.starts >= rows + preprocessing.layout.leads[0]
    series = np.flatnonzero(long_enough & (np.add.reduceat(panel.observed, panel.starts) > 1))
    if not len(series):
        raise InputError(f"No series of the file is long enough for a window of {rows:,} rows and a lead.")
    old = preprocessing.scaling
    scaling = _scaling(panel, preprocessing.layout, series, panel.ends, panel.ends, old.anchors, old.gain)
    return replace(preprocessing, ids=tuple(panel.ids[s] for s in series), scaling=scaling)


def _scaling(
    panel: Panel, layout: WindowLayout, series: Rows, ends: Rows, seen: Rows, anchors: Rows, gain: Floats
) -> Scaling:
    recipe, targets, lag = panel.recipe, len(panel.recipe.targets), lag_of_change(layout, anchors)
    spans = [slice(panel.starts[s], ends[s]) for s in series]
    own = dict(
        zip(SCALES, np.stack([_describe(panel.values[span], lag) for span in spans], axis=1), strict=True)
    )
    pooled = pooled_columns(recipe)
    shared = pooled.copy()
    # With no attribute to tell its series apart, a simulation needs each one's own scale for the target.
    shared[:targets] &= bool(recipe.static)
    tables = {}
    for name, together in _together(own).items():
        table = np.where(shared | np.isnan(own[name]), together, own[name])
        other = np.where(pooled, together, {"low": -np.inf, "high": np.inf}.get(name, together))
        if name in ("spread", "step", "change"):
            # A column that never moved gets the least scale that any has.
            table = np.where(table > 1e-13 * np.abs(own["centre"]), table, np.inf)
            least = np.nan_to_num(table.min(axis=0), posinf=1.0)
            table = np.where(np.isinf(table), least, table)
            other = np.where(pooled & (together > 0), other, least)
        tables[name] = np.vstack([table, other])

    last_value = np.maximum.accumulate(np.where(np.isnan(panel.truth).all(axis=1), 0, np.arange(len(panel))))
    trained, validated = (
        np.append(panel.moments[last_value[rows[series] - 1]], -np.inf) for rows in (ends, seen)
    )
    never_negative = ~(own["low"][:, :targets] < 0).any(axis=0)
    return Scaling(
        **tables,
        trained_until=trained,
        seen_until=validated,
        anchors=anchors,
        gain=gain,
        never_negative=never_negative,
    )


def _describe(values: Floats, lag: int) -> Floats:
    """Give the `SCALES` (6, C) of one series. It goes by columns, so a large file is never copied whole."""
    result = np.empty((len(SCALES), values.shape[1]))
    size = max(MOST_VALUES // len(values), 1)
    for start in range(0, values.shape[1], size):
        part = np.ascontiguousarray(values[:, start : start + size].T)
        centre = mean_of_present(part, 1)
        result[:, start : start + size] = (
            centre,
            np.sqrt(mean_of_present((part - centre[:, None]) ** 2, 1)),
            np.fmin.reduce(part, axis=1),
            np.fmax.reduce(part, axis=1),
            np.sqrt(mean_of_present(np.diff(part) ** 2, 1)),
            mean_of_present(np.abs(part[:, lag:] - part[:, :-lag]), 1),
        )
    return result


def _together(own: dict[str, Floats]) -> dict[str, Floats]:
    """Describe all series as one, each with the same weight."""
    centre = mean_of_present(own["centre"])
    together = {
        "centre": centre,
        "spread": np.sqrt(mean_of_present(own["spread"] ** 2 + (own["centre"] - centre) ** 2)),
        "low": np.fmin.reduce(own["low"]),
        "high": np.fmax.reduce(own["high"]),
        "step": np.sqrt(mean_of_present(own["step"] ** 2)),
        "change": mean_of_present(own["change"]),
    }
    return {name: np.nan_to_num(values) for name, values in together.items()}


def _resting(windows: Windows, origins: Rows) -> tuple[bool, ...]:
    """Find the targets that mostly stayed at exactly zero where they had been quiet, and lost next to nothing there."""
    preprocessing = windows.preprocessing
    if not (preprocessing.recipe.history and preprocessing.layout.season_in_sight):
        return ()
    truth = np.abs(windows.truth(origins))
    if not (truth == 0).any():
        return ()
    quiet = np.concatenate(
        [windows.view(piece).quiet.transpose(1, 2).numpy() for piece in windows.pieces(origins)]
    )
    zeros, others = (np.sum(quiet & each, axis=(0, 1)) for each in (truth == 0, truth > 0))
    lost, total = (np.nansum(each, axis=(0, 1)) for each in (truth * quiet, truth))
    return tuple(((zeros > others + FEWEST_ZEROS) & (lost < MOST_LOST * total)).tolist())


def _anchors(windows: Windows, origins: Rows, ends: Rows) -> Rows:
    panel, preprocessing = windows.panel, windows.preprocessing
    series, scaling = panel.series_of[origins], preprocessing.scaling
    own = windows.places[series], slice(len(panel.recipe.targets))
    level = (windows.naive.values[origins] - scaling.centre[own]) / scaling.spread[own]
    present = [np.ones((len(origins), 1)), level]
    if panel.clock is not None:
        present += [waves(panel.clock[origins] * harmonic, preprocessing.periods) for harmonic in (1, 2, 3)]
    early = origins - panel.starts[series] < EARLY_SHARE * (ends - panel.starts)[series]
    truth = windows.truth(origins)
    return choose_anchors(
        panel,
        preprocessing.layout,
        origins,
        truth,
        scaling.change[own],
        np.hstack(present),
        early,
        2 if preprocessing.settings.loss == "mse" else 1,
    )
