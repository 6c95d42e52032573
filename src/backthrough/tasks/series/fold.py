"""One split of the series: its batches, its loss, and its scores."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from backthrough.flow import Probe
from backthrough.settings.series import SeriesSettings
from backthrough.stats import time_blocks
from backthrough.tasks import Arrays, Outcome, SavedModel
from backthrough.tasks.series.baselines import fit_ridge
from backthrough.tasks.series.calendar import usable_periods
from backthrough.tasks.series.intervals import calibrate, interval
from backthrough.tasks.series.layout import Layout, time_unit
from backthrough.tasks.series.metrics import METRICS, Main, Scorer
from backthrough.tasks.series.model import Forecaster
from backthrough.tasks.series.naive import Anchor
from backthrough.tasks.series.panel import Panel, Rows
from backthrough.tasks.series.predict import forecast_with
from backthrough.tasks.series.preparation import SeriesPreparation
from backthrough.tasks.series.scaling import fit_scaling
from backthrough.tasks.series.splits import Cuts, Parts, sample, scored
from backthrough.tasks.shared.arrays import Floats
from backthrough.tasks.shared.layers import SequenceFold
from backthrough.training.problem import device_of
from backthrough.training.truncation import truncated

LOSSES: dict[str, Callable[..., Tensor]] = {
    "mae": functional.l1_loss,
    "mse": functional.mse_loss,
    "huber": functional.smooth_l1_loss,  # squared up to the naive forecast's mean error
}
EPOCH_WINDOWS = 2_000, 50_000
STOPPING_VALUES = 400_000  # of validation data, looked at after each epoch
STOPPING_WINDOWS = 8_192
PROBE_WINDOWS = 32
SERIES_AS_BLOCKS = 8


class SeriesFold(SequenceFold[SeriesSettings, Forecaster, Rows]):
    preparation: SeriesPreparation

    def __init__(
        self, panel: Panel, layout: Layout, cuts: Cuts, parts: Parts, settings: SeriesSettings, main: Main
    ) -> None:
        windows = epoch_windows(len(parts.training), settings)
        settings = replace(settings, windows=windows, batch_size=settings.batch_size or _batch_size(windows))
        self.settings, self.layout, self.steps = settings, layout, layout.lookback
        self.preparation = _prepare(panel, layout, cuts, parts.training, settings)
        self.windows = self.preparation.windows(panel)
        self.training = parts.training
        self.drift = self.windows.drift(self.training)
        outputs = len(layout.leads) * len(panel.recipe.targets)
        self.validation = Scorer(self.windows, scored(parts.validation, outputs), main)
        stopping = sample(self.validation.origins, min(STOPPING_WINDOWS, STOPPING_VALUES // outputs + 1))
        self.stopping = Scorer(self.windows, stopping, main)
        self.test = Scorer(self.windows, scored(parts.test, outputs), main)
        self.blocks = _blocks(panel, layout, cuts, self.test.origins)

    def batches(self, rng: np.random.Generator) -> Sequence[Rows]:
        count, size = self.settings.windows, self.settings.batch_size
        assert count is not None and size is not None
        passes = [rng.permutation(self.training) for _ in range(math.ceil(count / len(self.training)))]
        return np.array_split(np.concatenate(passes)[:count], math.ceil(count / size))

    def losses(self, model: Forecaster, batch: Rows) -> Iterator[Tensor]:
        # With each window's levels shifted at random, a slow input cannot serve as a date to learn by heart.
        shift = torch.randn(len(batch), 1, len(self.drift)) * (self.settings.jitter * self.drift)
        if self.settings.truncate is not None:
            step = partial(self._chunk, model, batch, shift)
            yield from truncated(step, torch.arange(self.steps)[None], every=self.settings.truncate)
            return
        device, x = device_of(model), self.windows.inputs(batch, self.steps).add_(shift)
        output = model(x.to(device), self.windows.known_inputs(batch, device))
        yield self._loss(self.windows.corrections(batch, self.steps), output).mean()

    def _chunk(
        self, model: Forecaster, origins: Rows, shift: Tensor, state: Any, positions: Tensor
    ) -> tuple[Tensor, Any]:
        """The loss (B, t) of a forecast from each of these positions in the windows, and the new state."""
        windows, device, seen = self.windows, device_of(model), positions[0].numpy() + 1
        rows = origins[:, None] - self.steps + seen
        x = windows.inputs(rows[:, -1], len(seen), earlier=int(seen[0]) - 1).add_(shift)
        output, state = model.steps(x.to(device), windows.known_inputs(rows.ravel(), device), state)
        seen = np.tile(seen, len(origins))
        wanted = windows.corrections(rows.ravel(), seen)
        wanted[np.isnan(windows.known(rows.ravel())).any(axis=2)] = np.nan
        if self.layout.season:  # a seasonal anchor is not in sight from a window's first steps
            unseen = (seen < self.layout.season)[:, None, None] & (windows.scaling.anchors == Anchor.SEASONAL)
            wanted[unseen] = np.nan
        return self._loss(wanted, output).view(rows.shape), state

    def _loss(self, wanted: Floats, output: Tensor) -> Tensor:
        """(B,), whose mean is the mean over the values that have a truth."""
        observed = ~np.isnan(wanted)
        weight = observed * (len(wanted) / max(observed.sum(), 1))
        goal, weights = (torch.from_numpy(a).to(output) for a in (np.where(observed, wanted, 0.0), weight))
        return (LOSSES[self.settings.loss](output, goal, reduction="none") * weights).sum((1, 2))

    def validation_loss(self, model: Forecaster) -> float:
        return self.stopping.value(self.windows.forecast(model, self.stopping.origins))

    def fit_baseline(self, name: str) -> Arrays:
        if name != "ridge":
            return {}
        return fit_ridge(self.windows, self.training, self.stopping.origins, self.stopping.value)

    def validate(self, model: SavedModel[Forecaster]) -> Outcome:
        values = forecast_with(model, self.windows, self.validation.origins)
        bounds = calibrate(self.windows, self.validation.origins, values, self.settings.interval)
        return Outcome(validation=self.validation.summary(values), fitted=model.fitted | bounds)

    def score_test(self, model: SavedModel[Forecaster], validated: Outcome) -> Outcome:
        test = self.test
        values = forecast_with(model, self.windows, test.origins)
        low, high = interval(self.windows, test.origins, values, validated.fitted)
        by_lead, shown, summary = test.by_lead(values, low, high), test.excerpt(), test.summary(values)
        targets = range(values.shape[2])
        each = [test.summary(values, k) for k in targets] if len(targets) > 1 else [summary]
        arrays: Arrays = {
            "by_lead": by_lead,
            "by_series": test.by_series(values, len(self.preparation.ids)),
            "by_target": np.array([[scores[key] for key in METRICS] for scores in each]),
            "excerpt_origins": test.origins[shown],
            "excerpt": np.stack([values[shown, -1], low[shown, -1], high[shown, -1]]),
        }
        return replace(
            validated,
            test=summary | {"coverage": float(by_lead[4].sum() / by_lead[0].sum())},
            score=test.score(values, self.blocks),
            arrays=arrays,
        )

    def probe(self) -> Probe:
        windows, origins = self.windows, sample(self.validation.origins, PROBE_WINDOWS)

        def ablate(model: Any, steps: int) -> float:
            return self.stopping.value(windows.forecast(model, self.stopping.origins, steps))

        known, wanted = (
            windows.known_inputs(origins, torch.device("cpu")),
            windows.corrections(origins, self.steps),
        )
        step, unit = time_unit(windows.panel.recipe.grid)
        return Probe(
            inputs=(windows.inputs(origins, self.steps), *([] if known is None else [known])),
            loss=lambda output: self._loss(wanted, output).mean(),
            input_names=windows.features.names,
            ablate=ablate,
            error_name=METRICS[self.stopping.main].label,
            step=step,
            unit=unit,
            length_flag="--lookback",
        )


def epoch_windows(available: int, settings: SeriesSettings) -> int:
    """Small data is passed over several times in an epoch, and large data is sampled afresh."""
    return settings.windows or int(np.clip(available, *EPOCH_WINDOWS))


def _batch_size(windows: int) -> int:
    """Small data gets small batches, so that an epoch still has a few hundred updates."""
    return int(np.clip(2 ** np.floor(np.log2(windows / 200)), 16, 128))


def _prepare(
    panel: Panel, layout: Layout, cuts: Cuts, training: Rows, settings: SeriesSettings
) -> SeriesPreparation:
    trained, step = np.unique(panel.series_of[training]), panel.recipe.grid.seconds
    periods: tuple[str, ...] = ()
    if settings.calendar and step is not None and panel.clock is not None:
        periods = usable_periods(step, float(np.ptp(panel.clock[training])))
    scaling = fit_scaling(panel, layout, cuts.validation, training, periods)
    return SeriesPreparation(
        settings, panel.recipe, layout, periods, tuple(panel.ids[s] for s in trained), scaling
    )


def _blocks(panel: Panel, layout: Layout, cuts: Cuts, origins: Rows) -> Rows:
    """Groups of test windows whose errors are close to independent: stretches of time, or series."""
    series, span = panel.series_of[origins], layout.lookback + layout.leads[-1]
    if cuts.shared:
        return time_blocks(panel.times.values[origins], span)
    if len(np.unique(series)) >= SERIES_AS_BLOCKS:
        return series
    return time_blocks(origins - cuts.test[series], span)
