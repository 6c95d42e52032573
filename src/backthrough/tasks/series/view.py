"""A view turns windows in the data's units into what the models read.

It is written once, in PyTorch, and sees nothing but the window and the preprocessing. Training, `predict` and the
ONNX file all run this code. Inside, time is the last axis, so that every operation runs along memory, and
what is as large as the window is changed in place where it can be, as fresh memory costs more than the sums.
"""

import math
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from backthrough.tasks.series.calendar import PERIODS
from backthrough.tasks.series.naive import Anchor, seasonal_lags
from backthrough.tasks.series.panel import Rows
from backthrough.tasks.series.precedents import Lessons, consult, offsets
from backthrough.tasks.series.preprocessing import SCALES, Preprocessing, pooled_columns

KNEE = 3.0
MOST_SEASONS = 7
WINDOW_SHARE = 0.7  # A long window has this much say in the unit, and its series' training rows the rest.
SERIES_CHANGES = 8  # In a short window, those rows count as this many of its changes.
QUIET, NEARLY_QUIET = 0.02, 0.2  # These are shares of a target's usual change.


class Batch(NamedTuple):
    """These are the inputs of an exported model too."""

    history: Tensor  # (B, T, columns that are read), float64
    clock: Tensor | None  # (B, T) Seconds since 1970 on the local clock.
    known: Tensor | None  # (B, L, known columns)
    series: Tensor | None  # (B,) Places in the preprocessing; None if it has one series and this is it.
    missing: Tensor | None = None  # (B, T) These rows have stand-ins for their targets.
    lessons: Tensor | None = None  # (B, G, L) What the precedents teach. An export works it out itself.


class TargetScale(NamedTuple):
    """Each of these is (B, 1, K), but the last."""

    unit: Tensor  # A correction of 1 has this size.
    floor: Tensor
    centre: Tensor
    spread: Tensor
    low: Tensor
    high: Tensor
    signs: Tensor  # (B, L, K, J) Each is large where errors are likely to be.

    def level(self, forecast: Tensor) -> Tensor:
        """Express a forecast in deviations from its series' mean, held within the training range."""
        return (forecast.maximum(self.low).minimum(self.high) - self.centre) / self.spread


class Base(NamedTuple):
    """A model corrects a first forecast (B, L, K), in units (B, 1, K) and between a floor and a ceiling."""

    anchor: Tensor
    unit: Tensor
    floor: Tensor
    ceiling: Tensor

    def corrected(self, correction: Tensor) -> Tensor:
        return self.held(self.anchor + correction.double() * self.unit)

    def held(self, forecast: Tensor) -> Tensor:
        return forecast.maximum(self.floor).minimum(self.ceiling)


def soften(z: Tensor) -> Tensor:
    """Stay near z within `KNEE` deviations and grow like its logarithm beyond, so that no gate saturates."""
    return z.abs().div_(KNEE).add_(1).log_().mul_(KNEE).mul_(z.sign())


class View:
    """With `unseen`, some windows may be of series that training never saw. Those are their own scale."""

    def __init__(self, preprocessing: Preprocessing, batch: Batch, *, unseen: bool) -> None:
        self.preprocessing, self.batch, self.layout, recipe = (
            preprocessing,
            batch,
            preprocessing.layout,
            preprocessing.recipe,
        )
        self.unseen = unseen
        self.values = batch.history.transpose(1, 2).contiguous()  # (B, C, T)
        self.length, self.targets = self.values.shape[2], len(recipe.targets)
        self.zero = self.values[:, :1, :1] * 0  # Adding this gives a constant the batch's axis.
        # Any number that no series has stands for one that training never saw, as −1 does.
        seen = len(getattr(preprocessing.scaling, SCALES[0])) - 1
        self.series = (
            None if batch.series is None else batch.series.where(batch.series < seen, -1).clamp_min(-1)
        )
        scales = {
            name: self.own_rows(torch.from_numpy(getattr(preprocessing.scaling, name)[..., None]))
            for name in SCALES
        }
        if unseen and recipe.history and self.series is not None:
            own = (self.series < 0)[:, None, None] & torch.from_numpy(~pooled_columns(recipe))[:, None]
            scales |= {
                name: scale.where(own, scales[name]) for name, scale in self._own_scales(scales).items()
            }
        unread = len(recipe.columns) - len(recipe.read)
        self.of_targets = {name: scale[:, : self.targets] + self.zero for name, scale in scales.items()}
        self.centre, self.spread, self.low, self.high, self.step, self.change = (
            scales[name][:, unread:] for name in SCALES
        )

    def plain(self) -> "View":
        """View the same windows without their precedents."""
        return View(self.preprocessing, self.batch._replace(lessons=None), unseen=self.unseen)

    def own_rows(self, table: Tensor) -> Tensor:
        """Take each window's row from a table that has one for each series, and a last one for any other."""
        series = self.series
        return table[:1] if series is None else table.index_select(0, series.remainder(len(table)))

    @cached_property
    def scale(self) -> TargetScale:
        own = (self.of_targets[name].transpose(1, 2) for name in ("centre", "spread", "low", "high"))
        centre, spread, low, high = own
        return TargetScale(self.unit, self.floor, centre, spread, low, high, self._signs())

    @property
    def unit(self) -> Tensor:
        return self._unit.transpose(1, 2)

    @cached_property
    def floor(self) -> Tensor:
        """Give the least forecast (B, 1, K). A negative value in the window shows that there is none after all."""
        floor = (
            torch.from_numpy(np.where(self.preprocessing.scaling.never_negative, 0.0, -np.inf))[:, None]
            + self.zero
        )
        if self.preprocessing.recipe.history:
            floor = floor.where(self._past.amin(2, keepdim=True) >= 0, -math.inf)
        return floor.transpose(1, 2)

    @property
    def weight(self) -> Tensor:
        """Give the size (B, 1, K) of the window's unit in its series' own, which is what a score counts in."""
        return self.unit / self.series_unit

    @property
    def series_unit(self) -> Tensor:
        return self.of_targets["change" if self.preprocessing.recipe.history else "spread"].transpose(1, 2)

    def naive(self, anchor: Anchor) -> Tensor:
        """Give a naive forecast (B, K, L). A simulation has only its series' mean."""
        if not self.preprocessing.recipe.history:
            value = self.of_targets["centre"]
        elif anchor is Anchor.SEASONAL:
            value = self.at(self._past, seasonal_lags(self.layout))
        else:
            value = self._past[:, :, -1:] if anchor is Anchor.LAST else self._past.mean(2, keepdim=True)
        return self._for_each_lead(value)

    @cached_property
    def lessons(self) -> Lessons | None:
        return None if self.batch.lessons is None else Lessons.of(self.batch.lessons, self.targets)

    @cached_property
    def anchor(self) -> Tensor:
        """Give the forecast (B, K, L) that is corrected: the naive one, and the precedents' as far as it is trusted."""
        return self._chosen_naive if self.lessons is None else self._chosen_naive + self._advice

    @cached_property
    def _advice(self) -> Tensor:
        """Give how far (B, K, L) the precedents move the naive forecast."""
        assert self.lessons is not None
        return (self._past[:, :, -1:] + self.lessons.change - self._chosen_naive) * self.lessons.trust

    @cached_property
    def _chosen_naive(self) -> Tensor:
        anchors = self.preprocessing.scaling.anchors.T
        first, *others = map(Anchor, np.unique(anchors))
        result = self.naive(first)
        for anchor in others:
            result = self.naive(anchor).where(torch.from_numpy(anchors == anchor), result)
        return result

    def forecast(self, correction: Tensor) -> Tensor:
        """Apply corrections (B, L, K), in units, and give the forecast in the data's units."""
        return self.base.corrected(correction)

    @cached_property
    def base(self) -> Base:
        ceiling = self.zero + math.inf
        if any(resting := self.preprocessing.resting):
            ceiling = self.zero.where(self.quiet & torch.tensor(resting)[:, None], math.inf).transpose(1, 2)
        return Base(self.anchor.transpose(1, 2), self.unit, self.floor, ceiling)

    @property
    def quiet(self) -> Tensor:
        """Mark the leads (B, K, L) at whose phase a target was about zero in every season, like the sun at night."""
        change = self.of_targets["change"]
        largest = reduce(Tensor.maximum, map(Tensor.abs, self._same_phase(self._past)))
        return (largest < QUIET * change) & (self.anchor.abs() < NEARLY_QUIET * change)

    def steps(self) -> Tensor:
        """Give what a cell reads (B, T, F): levels, changes, changes over a season, the calendar and gaps.

        A level is held within its training range, so a series that drifts away never shows the cell a level
        that it has not seen. A change that would reach back before the window is 0.
        """
        preprocessing, values = self.preprocessing, self.values
        parts = [self.levels(values)]
        for columns, lag, scale in (
            (preprocessing.moving_columns, 1, self.step),
            (preprocessing.seasonal_columns, self.layout.season or 1, self.change),
        ):
            if columns:
                now = _rows(values, columns)
                earlier = torch.cat([now[:, :, :lag], now[:, :, :-lag]], 2)
                parts.append((now - earlier).div_(_rows(scale, columns)))
        x = soften(torch.cat([part.float() for part in parts], 1))
        if self.batch.clock is not None:
            x = torch.cat([x, self._phases(self.batch.clock).float().sin_()], 1)
        if preprocessing.marks_gaps:
            missing = self.batch.missing
            x = torch.cat([x, x[:, :1] * 0 if missing is None else missing[:, None].to(x)], 1)
        return x.transpose(1, 2)

    def levels(self, values: Tensor) -> Tensor:
        """Standardise (B, C, n) values of all the columns, held within their training range."""
        return values.maximum(self.low).minimum(self.high).sub_(self.centre).div_(self.spread)

    def waves(self, clock: Tensor) -> Tensor:
        """Turn (B, n) times into the sines, and then the cosines, of each period's phase: (B, 2·periods, n)."""
        return self._phases(clock).sin()

    def ahead(self) -> Tensor:
        """Give what bears on each lead directly (B, L, G), so that no state has to remember it.

        The `guesses` come first, so that a head can weigh them.
        """
        leads, static = torch.tensor(self.layout.leads), self.preprocessing.recipe.static
        parts = [*self.guesses, *self._known(), leads.double() / max(self.layout.leads[-1], 1) + self.zero]
        if self.batch.clock is not None:
            seconds = (leads.double() * (self.preprocessing.recipe.grid.seconds or 0)).round().long()
            parts.append(self.waves(self.batch.clock[:, -1:] + seconds))
        if self.preprocessing.recipe.history:
            against = self.of_targets["change"], self.of_targets["spread"]
            parts += [(self._unit / scale + 0.01).log() for scale in against]
        if (lessons := self.lessons) is not None:
            parts += [lessons.trust, (lessons.spread / self._unit + 0.1).log() * lessons.trust]
            if count := lessons.known.shape[1]:
                parts.append(lessons.known / self.change[:, -count:] * lessons.trust[:, :1])
        if static:
            columns = [self.preprocessing.recipe.read.index(name) for name in static]
            parts.append(_rows(self.levels(self.values[:, :, -1:]), columns))
        return torch.cat([self._for_each_lead(part) for part in parts], 1).transpose(1, 2)

    @cached_property
    def guesses(self) -> list[Tensor]:
        """List corrections (B, K, L or 1), in units, that the targets' own past suggests."""
        if not self.preprocessing.recipe.history:
            return []
        past, season = self._past, self.layout.season_in_sight
        values = [self.naive(Anchor.LAST), self.naive(Anchor.MEAN)]
        lags, changes = [1, 2, 3], []
        if season:
            phases, latest = self._same_phase(past), seasonal_lags(self.layout)
            values += [*phases, sum(phases[1:], phases[0]) / len(phases)]
            values += [self.at(past, np.maximum(latest + shift, 0)) for shift in (-1, 1)]
            means = [self._mean(past, n * season, season) for n in range(len(phases))]
            values.append(means[0])
            changes += [means[0] - earlier for earlier in means[1:]]
            lags += [n * season for n in range(1, len(phases) + 1)]
        changes += [
            past[:, :, -1:] - self.at(past, np.array([lag])) for lag in lags if lag < self.layout.lookback
        ]
        if self.lessons is not None:
            changes += [self._advice, self.lessons.surprise * self.lessons.trust]
        return [part / self._unit for part in (*(value - self.anchor for value in values), *changes)]

    def at(self, values: Tensor, lags: Rows) -> Tensor:
        """Take the values so many rows before the origin. If the window is cut short, the same phase of the
        last season stands in for a row that is out of sight, or else the last row."""
        lags = np.where(lags < self.length, lags, lags % (self.layout.season or 1))
        return values.index_select(
            2, torch.from_numpy(self.length - 1 - np.where(lags < self.length, lags, 0))
        )

    def _signs(self) -> Tensor:
        """List sizes (B, L, K, J) that errors may grow with, in the usual errors of the anchor at each lead."""
        unit = self._unit
        usual = unit * torch.from_numpy(np.maximum(self.preprocessing.scaling.gain.T, 1e-9))
        signs = [self.series_unit.transpose(1, 2) / unit]
        if self.preprocessing.recipe.history:
            past, lag = self._past, self.preprocessing.lag
            latest = np.arange(-(-lag // 8))
            changes = (self.at(past, latest) - self.at(past, latest + lag)).abs().mean(2, keepdim=True)
            disagreement = sum((guess.abs() for guess in self.guesses), self.zero) / len(self.guesses)
            signs += [changes / unit, disagreement * unit / usual]
            if self.layout.season_in_sight:
                phases = self._same_phase(past)
                mean = sum(phases[1:], phases[0]) / len(phases)
                scatter = sum(((phase - mean).abs() for phase in phases), self.zero) / len(phases)
                signs += [scatter / usual, (self.anchor - phases[0]).abs() / usual]
            if (lessons := self.lessons) is not None:
                signs += [(lessons.spread / usual - 1) * lessons.trust + 1, lessons.surprise.abs() / usual]
        return torch.cat(
            [self._for_each_lead(sign).transpose(1, 2)[:, :, :, None] for sign in signs], 3
        ).float()

    def _phases(self, clock: Tensor) -> Tensor:
        lengths = torch.tensor([PERIODS[name] for name in self.preprocessing.periods])[:, None]
        phase = clock[:, None].remainder(lengths).double() * (2 * math.pi / lengths.double())
        return torch.cat([phase, phase + math.pi / 2], 1)

    def _known(self) -> list[Tensor]:
        """Set each known input against its values now, over the window, and in earlier seasons."""
        if self.batch.known is None:
            return []
        count = self.batch.known.shape[2]
        future, past = self.batch.known.transpose(1, 2), self.values[:, -count:]
        spread, change = self.spread[:, -count:], self.change[:, -count:]
        usual = past.mean(2, keepdim=True) if self.preprocessing.recipe.history else self.centre[:, -count:]
        parts = [(future - past[:, :, -1:]) / spread, (future - usual) / spread]
        if self.layout.season_in_sight:
            phases = self._same_phase(past)
            earlier = phases[0], phases[-1], sum(phases[1:], phases[0]) / len(phases)
            parts += [(future - values) / change for values in earlier[: 3 if phases[1:] else 1]]
        return parts

    def _same_phase(self, values: Tensor) -> list[Tensor]:
        """Take the values (B, C, L) at each lead's phase in the latest seasons, newest first."""
        season, latest = self.layout.season or 1, seasonal_lags(self.layout)
        return [
            self.at(values, latest + n * season)
            for n in range(min(self.layout.lookback // season, MOST_SEASONS))
        ]

    def _mean(self, values: Tensor, lag: int, count: int) -> Tensor:
        """Average `count` rows that end `lag` rows before the origin, or the last ones that are in sight."""
        end = self.length - lag if lag + count <= self.length else self.length
        return values[:, :, max(end - count, 0) : end].mean(2, keepdim=True)

    @cached_property
    def _past(self) -> Tensor:
        return self.values[:, : self.targets]

    @cached_property
    def _unit(self) -> Tensor:
        """Give the targets' mean change (B, K, 1), mostly in this window, so that it follows growth."""
        lag, own = self.preprocessing.lag, self.of_targets
        if not self.preprocessing.recipe.history:
            return own["spread"]
        if (count := self.length - lag) < 1:
            return own["change"]
        share = min(WINDOW_SHARE, count / (count + SERIES_CHANGES))
        changes = (self._past[:, :, lag:] - self._past[:, :, :-lag]).abs()
        if (missing := self.batch.missing) is not None:  # Stand-ins move less than real values do.
            changes = own["change"].where((missing[:, lag:] | missing[:, :-lag])[:, None], changes)
        return changes.mean(2, keepdim=True) * share + own["change"] * (1 - share)

    def _own_scales(self, least: dict[str, Tensor]) -> dict[str, Tensor]:
        """Describe each window as training describes a series. A flat one gets the `least` trained scale."""
        values, centre = self.values, self.values.mean(2, keepdim=True)
        scales = {"spread": _root_mean_square(values - centre)}
        if self.length > self.preprocessing.lag:
            scales["step"] = _root_mean_square(values[:, :, 1:] - values[:, :, :-1])
            scales["change"] = _mean_change(values, self.preprocessing.lag)
        rounding = centre.abs() * 1e-13
        return {"centre": centre} | {name: s.where(s > rounding, least[name]) for name, s in scales.items()}

    def _for_each_lead(self, values: Tensor) -> Tensor:
        return values.expand(-1, -1, len(self.layout.leads))


def head_widths(preprocessing: Preprocessing) -> tuple[int, int]:
    """Count the features of `View.ahead`, and the guesses among them, by viewing an empty batch."""
    recipe, layout = preprocessing.recipe, preprocessing.layout
    with torch.device("cpu"):
        history = torch.zeros(0, 1, len(recipe.read), dtype=torch.float64)
        known = history.new_zeros(0, len(layout.leads), len(recipe.known)) if recipe.known else None
        clock = torch.zeros(0, 1, dtype=torch.int64) if preprocessing.periods else None
        rows = history.new_zeros(0, len(recipe.targets) + len(recipe.known), *offsets(layout).shape)
        lessons = consult(layout, rows, len(recipe.targets)) if layout.precedents else None
        view = View(preprocessing, Batch(history, clock, known, None, lessons=lessons), unseen=False)
        return view.ahead().shape[2], len(view.guesses)


def _rows(values: Tensor, columns: list[int]) -> Tensor:
    return values if len(columns) == values.shape[1] else values.index_select(1, torch.tensor(columns))


def _mean_change(values: Tensor, lag: int) -> Tensor:
    return (values[:, :, lag:] - values[:, :, :-lag]).abs().mean(2, keepdim=True)


def _root_mean_square(values: Tensor) -> Tensor:
    return (values * values).mean(2, keepdim=True).sqrt()
