"""Training, validation and test periods, in time order, and the windows that belong to each.

The other tasks' `divide` deals out whole cases, and keeps those that overlap on one side. Every window of a series
overlaps the next, and may read an earlier period, so only the time of its targets can place it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from backthrough.errors import InputError
from backthrough.settings.series import SeriesSettings
from backthrough.tables import Series
from backthrough.tasks.series.gaps import has_history, lacks_known
from backthrough.tasks.series.layout import WindowLayout
from backthrough.tasks.series.oddities import mean_changes, odd_series
from backthrough.tasks.series.panel import Flags, Panel, Rows
from backthrough.tasks.shared.arrays import Floats
from backthrough.tasks.shared.splits import HELD_OUT
from backthrough.wording import counted, listed, quoted

TRAINING = 1 - 2 * HELD_OUT
FEWEST_WINDOWS = 4
ROLLING_BELOW = {"training": 30, "validation": 30, "test": FEWEST_WINDOWS}  # These count whole windows.
WHOLE_SERIES = 0.9  # Scores roll too if under this share of the series have a whole window.
MOST_SCORED_VALUES = 500_000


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

    def boundaries(self, panel: Panel) -> Rows:
        """List, in order, every row at which a period or a series ends."""
        return np.unique([self.validation, self.test, self.end, panel.ends])


@dataclass(frozen=True)
class Parts:
    """The origins of the windows in each period."""

    training: Rows
    validation: Rows
    test: Rows
    in_gaps: int  # windows left out because nothing can stand in for a gap in their inputs
    unobserved: int  # left out because their last target, or every one to forecast, is missing
    rolling: tuple[str, ...]  # These periods are short, so their last windows count with the leads that fit.


@dataclass(frozen=True)
class Split:
    """A split is one fold's periods and windows, and says which series each score can use."""

    cuts: Cuts
    parts: Parts
    scale: Floats  # (S, K) MASE's denominator, or NaN where it is undefined.
    test_scale: Floats  # (S, K) The same, but from the validation period for a series that is `odd`.
    rms: Floats  # (S, K) These two are the same for RMSSE.
    test_rms: Floats
    odd: Flags  # (S,) These took off in the validation period, and are only tested.
    odd_in_test: Flags  # (S,) These took off in the test period.
    most: tuple[int, int] | None = None  # A slow model has the time for so many validation and test windows.

    def scored(self, outputs: int) -> tuple[Rows, Rows]:
        """Give the validation and test windows that every model is scored on."""
        parts = scored(self.parts.validation, outputs), scored(self.parts.test, outputs)
        return (
            parts if self.most is None else (spread(parts[0], self.most[0]), spread(parts[1], self.most[1]))
        )

    @classmethod
    def of(cls, panel: Panel, layout: WindowLayout, cuts: Cuts) -> "Split":
        periods = list(pairwise((panel.starts, cuts.validation, cuts.test, cuts.end)))
        training, validation, test = (mean_changes(panel, layout, *rows) for rows in periods)
        roots = [mean_changes(panel, layout, *rows, power=2) for rows in periods[:2]]
        scale, rms = (np.where(training > 0, each, np.nan) for each in (training, roots[0]))
        odd = odd_series(scale, validation)
        anew = odd[:, None] & (validation > 0)
        test_scale, test_rms = np.where(anew, validation, scale), np.where(anew, roots[1], rms)
        parts = parts_of(panel, layout, cuts, odd)
        return cls(cuts, parts, scale, test_scale, rms, test_rms, odd, odd_series(test_scale, test))


def cut(panel: Panel, series: Sequence[Series], settings: SeriesSettings, training: float = TRAINING) -> Cuts:
    """Divide the rows that have a target at the given dates, or else give `training` its share and validation 15%.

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
        cuts = _complete(panel, validation, test, training, shared=True)
        whole = (cuts.validation > panel.starts) & (cuts.test < panel.ends)
        if whole.mean() >= 0.5 or validation is not None or test is not None:
            return cuts
    return _complete(panel, validation, test, training, shared=False)


def _complete(
    panel: Panel, validation: Rows | None, test: Rows | None, training: float, *, shared: bool
) -> Cuts:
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
        validation = at(TRAINING / (TRAINING + HELD_OUT), panel.starts, test)
    elif validation is not None:
        test = at(HELD_OUT / (1 - TRAINING), validation, panel.ends)
    else:
        # In a very short file, training gives up rows so that the other two periods have enough.
        room = (FEWEST_WINDOWS - 0.25) / max(int(observed.sum()), 4 * FEWEST_WINDOWS)
        validation = at(min(training, 1 - 2 * room), panel.starts, panel.ends)
        test = at(min(training + HELD_OUT, 1 - room), panel.starts, panel.ends)
    return Cuts(validation, test, panel.ends, shared)


def period_ends(boundaries: Rows, rows: Rows) -> Rows:
    """Give the row at which each row's period ends."""
    return boundaries[np.searchsorted(boundaries, rows, side="right")]


class Candidates(NamedTuple):
    origins: Rows  # A window from each has its inputs, and something to forecast in its period.
    whole: Flags  # All its leads lie in that period.
    series: Rows
    in_gaps: int
    unobserved: int

    def among(self, chosen: Flags, period: str) -> tuple[Rows, bool]:
        """Take the whole windows among those `chosen`. If they are few, take all, and say that they roll."""
        whole = chosen & self.whole
        rolls = bool(whole.sum() < min(ROLLING_BELOW[period], chosen.sum()))
        if period != "training":  # A few long series must not be scored in place of all.
            rolls |= len(np.unique(self.series[whole])) < WHOLE_SERIES * len(np.unique(self.series[chosen]))
        return self.origins[chosen if rolls else whole], rolls


def candidates(panel: Panel, layout: WindowLayout, boundaries: Rows) -> Candidates:
    """Find the windows that can be trained on or scored. Each belongs to the period of its first lead."""
    rows, series, leads = np.arange(len(panel)), panel.series_of, layout.leads
    fewest = layout.fewest or layout.lookback
    fits = (rows - panel.starts[series] + 1 >= fewest) & (rows + leads[0] < panel.ends[series])
    origins = np.flatnonzero(fits)
    ends = period_ends(boundaries, origins + leads[0])
    gapless = has_history(panel, layout)[origins]
    if panel.recipe.known:
        gapless &= panel.ahead(lacks_known(panel, layout), origins, leads, ends) == 0
    scorable = panel.ahead(np.asarray(~np.isnan(panel.truth).all(axis=1)), origins, leads, ends) > 0
    if panel.recipe.history:
        scorable &= panel.observed[origins]
        gapless |= ~panel.observed[origins]  # Those windows count as unobserved.
    kept, whole = gapless & scorable, origins + leads[-1] < ends
    lost = int((whole & ~gapless).sum()), int((whole & gapless & ~scorable).sum())
    return Candidates(origins[kept], whole[kept], series[origins[kept]], *lost)


def parts_of(panel: Panel, layout: WindowLayout, cuts: Cuts, odd: Flags) -> Parts:
    """Give each window to the period that holds its targets. Its inputs may be earlier.

    A series that has no training window is in no period, and one that is `odd` is only tested.
    """
    _check_length(panel, layout)
    found = candidates(panel, layout, cuts.boundaries(panel))
    own, first = found.series, found.origins + layout.leads[0]
    periods = {
        "training": (panel.starts, cuts.validation),
        "validation": (cuts.validation, cuts.test),
        "test": (cuts.test, cuts.end),
    }
    included, origins, rolling = ~odd[own], [], []
    for name, (starts, ends) in periods.items():
        if name == "test":
            included = included | odd[own]
        chosen, rolls = found.among(included & (first >= starts[own]) & (first < ends[own]), name)
        if len(chosen) < FEWEST_WINDOWS:
            raise InputError(_too_few(panel, layout, name, len(chosen), starts, ends))
        if name == "training":
            included = np.isin(own, panel.series_of[chosen])
        origins.append(chosen)
        if rolls:
            rolling.append(name)
    training, validation, test = origins
    return Parts(training, validation, test, found.in_gaps, found.unobserved, tuple(rolling))


def _check_length(panel: Panel, layout: WindowLayout) -> None:
    longest, span = int((panel.ends - panel.starts).max()), panel.recipe.grid.span
    if layout.lookback + layout.leads[-1] > longest:
        data = "the longest series" if len(panel.ids) > 1 else "the data"
        raise InputError(
            f"A lookback of {span(layout.lookback)} and a lead of {span(layout.leads[-1])} are longer "
            f"than {data}, which has {counted(longest, 'row')} ({panel.recipe.grid}). "
            "Shorten --lookback or the lead."
        )


def _too_few(panel: Panel, layout: WindowLayout, name: str, found: int, starts: Rows, ends: Rows) -> str:
    """Why a period has too few windows: it is too short, or gaps break it up."""
    longest, leads = int((ends - starts).max()), layout.leads
    needed = FEWEST_WINDOWS + ((layout.fewest or layout.lookback) - 1 + leads[0] if name == "training" else 0)
    problem = f"The {name} period gives {counted(found, 'window')}, and at least {FEWEST_WINDOWS} are needed."
    if longest == 0:
        extent = f"{panel.when(int(panel.times.argmin()))} to {panel.when(int(panel.times.argmax()))}"
        return f"The {name} period is empty. The data runs from {extent}: check --validation-from and --test-from."
    rows = np.arange(len(panel))
    near = (rows > starts[panel.series_of] - layout.lookback) & (rows < ends[panel.series_of])
    gaps = np.isnan(panel.values[near]).sum(axis=0)
    if longest < needed or not gaps.any():
        remedy = "Shorten --lookback or the lead, or move" if name == "training" else "Move"
        return (
            f"{problem} It has {counted(longest, 'row')} and needs {needed:,}. "
            f"{remedy} --validation-from, --test-from or --folds."
        )
    worst = [f"{gaps[i]:,} in {quoted(panel.recipe.columns[i])}" for i in np.argsort(-gaps) if gaps[i]]
    return (
        f"{problem} Too many values are missing there: {listed(worst, 4)}. "
        "Resample with --every, or leave such columns out with --inputs. "
        "If nothing happened in the gaps, add --absent closed or --absent zero."
    )


def sample(origins: Rows, most: int) -> Rows:
    """At most `most` origins, in order and the same every time. A stride could alias with a season."""
    if len(origins) <= most:
        return origins
    return np.sort(np.random.default_rng(0).choice(origins, most, replace=False))


def spread(origins: Rows, most: int) -> Rows:
    """Draw one origin from each of `most` equal stretches, so that a small sample covers all series and times."""
    if len(origins) <= most:
        return origins
    edges = np.arange(most + 1) * len(origins) // most
    return origins[np.random.default_rng(0).integers(edges[:-1], edges[1:])]


def scored(origins: Rows, outputs: int) -> Rows:
    """The windows of a period that are scored: all, unless their forecasts would be very many."""
    return sample(origins, max(MOST_SCORED_VALUES // outputs, FEWEST_WINDOWS))
