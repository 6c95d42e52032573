"""Training, validation and test periods, in time order, and the windows that belong to each."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from backthrough.errors import InputError
from backthrough.settings.series import SeriesSettings
from backthrough.tables import Series
from backthrough.tasks.series.layout import Layout
from backthrough.tasks.series.panel import Flags, Panel, Rows
from backthrough.wording import counted, listed, quoted

TRAINING, VALIDATION = 0.70, 0.15
FEWEST_WINDOWS = 4
MOST_SCORED_VALUES = 2_500_000


@dataclass(frozen=True)
class Cuts:
    """For each series, the rows at which validation starts, the test starts and the test ends."""

    validation: Rows
    test: Rows
    end: Rows
    shared: bool  # whether they fall at the same times in all series

    def fold(self, index: int, folds: int) -> "Cuts":
        """A rolling origin: each fold tests the next part, and validation moves along before it."""
        length = self.end - self.test
        if 0 < length.max() < folds:
            raise InputError(f"--folds {folds:,} is more than the {length.max():,} rows of the test period.")
        shift, stop = length * index // folds, length * (index + 1) // folds
        return Cuts(self.validation + shift, self.test + shift, self.test + stop, self.shared)


@dataclass(frozen=True)
class Parts:
    """The origins of the windows in each period."""

    training: Rows
    validation: Rows
    test: Rows
    in_gaps: int  # windows left out because a gap lies in their inputs
    unobserved: int  # left out because their last target, or every one to forecast, is missing


def cut(panel: Panel, series: Sequence[Series], settings: SeriesSettings) -> Cuts:
    """Divide the rows that have a target, at the given dates or else 70/15/15.

    Series with calendar times are all cut at the same moments, so that none trains on another's
    future, unless most of them would then miss a period. Otherwise each is cut on its own.
    """
    given = [
        None if date is None else panel.starts + np.array([one.row_at(date, flag) for one in series], np.intp)
        for date, flag in (
            (settings.validation_from, "--validation-from"),
            (settings.test_from, "--test-from"),
        )
    ]
    validation, test = given
    if validation is not None and test is not None:
        if (validation >= test).all() and (validation < panel.ends).any() and (test > panel.starts).any():
            raise InputError("--validation-from must be earlier than --test-from.")
        return Cuts(validation, np.maximum(validation, test), panel.ends, shared=True)
    if panel.recipe.grid.dated:
        cuts = _complete(panel, validation, test, shared=True)
        whole = (cuts.validation > panel.starts) & (cuts.test < panel.ends)
        if whole.mean() >= 0.5 or validation is not None or test is not None:
            return cuts
    return _complete(panel, validation, test, shared=False)


def _complete(panel: Panel, validation: Rows | None, test: Rows | None, *, shared: bool) -> Cuts:
    observed = panel.observed

    def at(share: float, starts: Rows, ends: Rows) -> Rows:
        """In each series, the row after `share` of the observed rows between `starts` and `ends`."""
        rows = [start + np.flatnonzero(observed[start:end]) for start, end in zip(starts, ends, strict=True)]
        if not shared or not any(map(len, rows)):
            return np.array(
                [r[int(share * len(r))] if len(r) else s for r, s in zip(rows, starts, strict=True)]
            )
        times = panel.times.values
        ordered = np.sort(times[np.concatenate(rows)])
        moment = ordered[int(share * len(ordered))]
        spans = zip(starts, ends, strict=True)
        return np.array([start + np.searchsorted(times[start:end], moment) for start, end in spans])

    if test is not None:
        validation = at(TRAINING / (TRAINING + VALIDATION), panel.starts, test)
    elif validation is not None:
        test = at(VALIDATION / (1 - TRAINING), validation, panel.ends)
    else:
        validation = at(TRAINING, panel.starts, panel.ends)
        test = at(TRAINING + VALIDATION, panel.starts, panel.ends)
    return Cuts(validation, test, panel.ends, shared)


def divide(panel: Panel, layout: Layout, cuts: Cuts) -> Parts:
    """Give each window to the period that holds all of its targets. Its inputs may be earlier.

    A series without a training window has no scale, and is left out of every period.
    """
    rows, series = np.arange(len(panel)), panel.series_of
    _check_length(panel, layout)
    fits = (rows - panel.starts[series] + 1 >= layout.lookback) & (
        rows + layout.leads[-1] < panel.ends[series]
    )
    origins = np.flatnonzero(fits)
    whole = panel.history()[origins] >= layout.lookback
    if panel.recipe.known:
        given: Flags = np.asarray(~np.isnan(panel.known).any(axis=1))
        whole &= panel.ahead(given, origins, layout.leads) == len(layout.leads)
    any_target: Flags = np.asarray(~np.isnan(panel.truth).all(axis=1))
    scorable = panel.observed[origins] & (panel.ahead(any_target, origins, layout.leads) > 0)
    kept = origins[whole & scorable]

    own = series[kept]
    first, last = kept + layout.leads[0], kept + layout.leads[-1]
    training = last < cuts.validation[own]
    trained = np.isin(own, own[training])
    parts = Parts(
        kept[training],
        kept[trained & (first >= cuts.validation[own]) & (last < cuts.test[own])],
        kept[trained & (first >= cuts.test[own]) & (last < cuts.end[own])],
        in_gaps=int((~whole).sum()),
        unobserved=int((whole & ~scorable).sum()),
    )
    periods = {
        "training": (parts.training, panel.starts, cuts.validation),
        "validation": (parts.validation, cuts.validation, cuts.test),
        "test": (parts.test, cuts.test, cuts.end),
    }
    for name, (found, starts, ends) in periods.items():
        if len(found) < FEWEST_WINDOWS:
            raise InputError(_too_few(panel, layout, name, len(found), starts, ends))
    return parts


def _check_length(panel: Panel, layout: Layout) -> None:
    longest, span = int((panel.ends - panel.starts).max()), panel.recipe.grid.span
    if layout.lookback + layout.leads[-1] > longest:
        data = "the longest series" if len(panel.ids) > 1 else "the data"
        raise InputError(
            f"A lookback of {span(layout.lookback)} and a lead of {span(layout.leads[-1])} are longer "
            f"than {data}, which has {counted(longest, 'row')} ({panel.recipe.grid}). "
            "Shorten --lookback or the lead."
        )


def _too_few(panel: Panel, layout: Layout, name: str, found: int, starts: Rows, ends: Rows) -> str:
    """Why a period has too few windows: it is too short, or gaps break it up."""
    longest, leads = int((ends - starts).max()), layout.leads
    needed = FEWEST_WINDOWS + leads[-1] + (layout.lookback - 1 if name == "training" else -leads[0])
    problem = f"The {name} period gives {counted(found, 'window')}, and at least {FEWEST_WINDOWS} are needed."
    if longest == 0:
        extent = f"{panel.when(int(panel.times.argmin()))} to {panel.when(int(panel.times.argmax()))}"
        return f"The {name} period is empty. The data runs from {extent}: check --validation-from and --test-from."
    rows = np.arange(len(panel))
    near = (rows > starts[panel.series_of] - layout.lookback) & (rows < ends[panel.series_of])
    gaps = np.isnan(panel.values[near]).sum(axis=0)
    if longest < needed or not gaps.any():
        shorter = "--lookback or the lead" if name == "training" else "the horizon"
        return (
            f"{problem} It has {counted(longest, 'row')} and needs {needed:,}. Shorten {shorter}, "
            "or move --validation-from, --test-from or --folds."
        )
    worst = [f"{gaps[i]:,} in {quoted(panel.recipe.columns[i])}" for i in np.argsort(-gaps) if gaps[i]]
    return (
        f"{problem} No window may span a gap, and values are missing there: {listed(worst, 4)}. "
        "Shorten --lookback, resample with --every, or leave such columns out with --inputs."
    )


def sample(origins: Rows, most: int) -> Rows:
    """At most `most` origins, in order and the same every time. A stride could alias with a season."""
    if len(origins) <= most:
        return origins
    return np.sort(np.random.default_rng(0).choice(origins, most, replace=False))


def scored(origins: Rows, outputs: int) -> Rows:
    """The windows of a period that are scored: all, unless their forecasts would crowd memory."""
    return sample(origins, max(MOST_SCORED_VALUES // outputs, FEWEST_WINDOWS))
