"""A fold is one split of the series. It fits the baselines and the blend, and scores every model."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch

from backthrough.flow import Probe
from backthrough.settings.series import SeriesSettings
from backthrough.tasks import Arrays, Fit, Outcome
from backthrough.tasks.series import quantiles
from backthrough.tasks.series.baselines import Training, Validation
from backthrough.tasks.series.evidence import blocks_of
from backthrough.tasks.series.examples import Examples
from backthrough.tasks.series.forecasts import Model, forecast
from backthrough.tasks.series.layout import WindowLayout, time_unit
from backthrough.tasks.series.metrics import METRICS, PINBALL, Main, Scorer
from backthrough.tasks.series.model import Forecaster, inputs_of
from backthrough.tasks.series.panel import Panel, Rows
from backthrough.tasks.series.preparation import SeriesPreparation
from backthrough.tasks.series.pretrained import Chronos
from backthrough.tasks.series.scaling import fit_preprocessing
from backthrough.tasks.series.scrambling import sample_of, sampled_origins
from backthrough.tasks.series.splits import Split, sample, scored
from backthrough.tasks.series.training import (
    WindowProblem,
    batch_size,
    epoch_windows,
    goal,
    training_examples,
)
from backthrough.tasks.series.view import Base
from backthrough.tasks.series.windows import Windows
from backthrough.tasks.shared.arrays import Floats
from backthrough.tasks.shared.blending import choose_shares, cross_fit
from backthrough.tasks.shared.layers import SequenceFold
from backthrough.training.problem import device_of
from backthrough.uses import Sample

STOPPING_VALUES = 120_000  # So many values of validation data are looked at after each epoch.
STOPPING_WINDOWS = 8_192
PROBE_WINDOWS = 32
MERIT_POWER, PRIOR_HORIZONS = 4, 50  # With so many horizons to validate on, half of a blend goes by error⁻⁴.


class SeriesFold(WindowProblem, SequenceFold[SeriesSettings, Forecaster, Rows]):
    preparation: SeriesPreparation

    def __init__(
        self,
        panel: Panel,
        layout: WindowLayout,
        split: Split,
        settings: SeriesSettings,
        main: Main,
        pretrained: Chronos | None,
    ) -> None:
        cuts, parts = split.cuts, split.parts
        count = epoch_windows(len(parts.training), len(layout.leads), settings)
        size = settings.batch_size or batch_size(count, len(layout.leads))
        self.settings = replace(settings, windows=count, batch_size=size)
        self.layout, self.steps, self.cuts, self.training = layout, layout.lookback, cuts, parts.training
        self.scales = split.scale, split.rms
        self.preparation = SeriesPreparation.of(
            fit_preprocessing(panel, layout, cuts, parts.training, self.settings), pretrained
        )
        self.windows = windows = Windows(panel, self.preparation, cuts.boundaries(panel))
        self.examples = training_examples(windows, self.training)
        outputs = len(layout.leads) * len(panel.recipe.targets)
        validation, test = split.scored(outputs)
        self.validation = Scorer(windows, validation, main, *self.scales)
        stopping = sample(
            scored(parts.validation, outputs), min(STOPPING_WINDOWS, STOPPING_VALUES // outputs + 1)
        )
        self.stopping = Scorer(windows, stopping, main, *self.scales)
        self.watched = Examples(windows, stopping, lambda view, _: [*inputs_of(view), *view.base])
        self.test = Scorer(
            windows, test, main, split.test_scale, split.test_rms, rolling="test" in parts.rolling
        )
        self.blocks = blocks_of(panel, layout, self.test.origins, cuts.end, settings.folds)

    def validation_loss(self, model: Forecaster) -> float:
        device, pieces = device_of(model), map(self.watched.at, self.windows.pieces(self.stopping.origins))
        forecasts = [
            Base(*base).corrected(model(x.to(device), ahead.to(device)).cpu()) for x, ahead, *base in pieces
        ]
        return self.stopping.value(torch.cat(forecasts).numpy())

    def fit_baseline(self, name: str) -> Arrays:
        windows, stopping = self.windows, self.stopping
        held = Validation(
            stopping.origins, stopping.value, stopping.origins[stopping.counted.any(axis=(1, 2))]
        )
        train = Training(windows, self.training, self.cuts.validation)
        return self.preparation.baseline(name).fit(self.preparation.job, train, held)

    def validate(self, model: Model) -> Outcome:
        return self._validated(model.fitted, forecast(model, self.windows, self.validation.origins))

    def score_test(self, model: Model, validated: Outcome) -> Outcome:
        return self._tested(validated, forecast(model, self.windows, self.test.origins))

    def blend(self, members: Sequence[Fit], load: Callable[[Fit], Model]) -> Outcome:
        """Weigh the mean of each cell's seeds, and the baselines, by their errors on validation data."""
        if not self.layout.season_in_sight:  # A blend should need no more rows than its cells do.
            members = [fit for fit in members if fit.name != "seasonal"]
        names = list(dict.fromkeys(fit.name for fit in members))
        groups = [[fit for fit in members if fit.name == name] for name in names]

        def means(scorer: Scorer, part: str) -> Floats:
            kept = ([fit.outcome.arrays[part] for fit in group if fit.outcome] for group in groups)
            return np.stack([np.mean(each, axis=0, dtype=np.float64) for each in kept]) + self._start(scorer)

        validation, values = self.validation, means(self.validation, "validation")
        # A case is one lead of one window. Cases are left out by the row that they forecast, not by origin.
        origins, leads = np.nonzero(validation.counted.any(axis=2))
        rows = validation.origins[origins] + np.array(self.layout.leads)[leads]
        when = self.windows.panel.steps[rows]
        residuals = np.stack([validation.residuals(each)[origins, leads] for each in values])
        loss, scored_values = np.square if validation.squared else np.abs, values[:, origins, leads]
        informed = np.isin(names, [fit.name for fit in self.informed(members)])

        def choose(cases: Rows) -> Floats:
            """Few horizons cannot tell which errors cancel, so each model's own error then sets more of its share."""
            errors = loss(residuals[:, cases]).mean(axis=(1, 2)) ** (0.5 if validation.squared else 1)
            least = max(errors[informed].min(), 1e-300)
            merit = informed * (least / errors.clip(least)) ** MERIT_POWER
            horizons = len(np.unique(rows[cases])) / max(self.layout.leads[-1], 1)
            prior = merit / merit.sum() * PRIOR_HORIZONS / (PRIOR_HORIZONS + horizons)
            return choose_shares(residuals[:, cases], when[cases], loss, prior)

        shares, held_out = cross_fit(
            choose,
            lambda shares, cases: np.tensordot(shares, scored_values[:, cases], 1),
            when,
        )
        blended = np.tensordot(shares, values, 1)
        blended[origins, leads] = held_out
        used = [(fit, share / len(g)) for g, share in zip(groups, shares, strict=True) for fit in g if share]
        fitted = {"shares": np.array([share for _, share in used])}
        validated = self._validated(fitted, blended)
        if len(used) == 1 and (only := used[0][0].outcome):  # It must not beat its one member by rounding.
            validated = replace(validated, validation=only.validation)
        outcome = self._tested(validated, np.tensordot(shares, means(self.test, "test"), 1))
        return replace(outcome, members=tuple((fit.name, fit.seed) for fit, _ in used))

    def probe(self) -> Probe:
        origins = sample(self.validation.origins, PROBE_WINDOWS)
        view = self.windows.view(origins)
        wanted = goal(self.windows, view, origins)
        step, unit = time_unit(self.windows.panel.recipe.grid)
        return Probe(
            inputs=inputs_of(view),
            loss=lambda output: self.loss(*wanted, output),
            input_names=self.preparation.input_names,
            step=step,
            unit=unit,
        )

    def sample(self, model: Model) -> Sample | None:
        windows, every = self.windows, self.validation.origins
        origins = sampled_origins(windows, every[self.validation.counted.any(axis=(1, 2))])
        scorer = Scorer(windows, origins, self.validation.main, *self.scales)
        blocks = blocks_of(windows.panel, self.layout, origins, self.cuts.test)
        return sample_of(model, scorer, blocks, [every, np.union1d(self.training, every)])

    def _validated(self, fitted: Arrays, values: Floats) -> Outcome:
        validation = self.validation
        return Outcome(
            validation=validation.summary(values),
            fitted=fitted
            | quantiles.calibrate(validation.with_truth(values), self.windows.panel, self.preparation),
            arrays={"validation": (values - self._start(validation)).astype(np.float32)},
        )

    def _tested(self, validated: Outcome, values: Floats) -> Outcome:
        test, settings, fitted = self.test, self.settings, validated.fitted
        made, levels = replace(test.with_truth(values), truth=test.truth), quantiles.levels_of(settings)
        every = quantiles.following(made, self.windows.panel, self.preparation, fitted, levels)
        low, high = (every[..., levels.index(end)] for end in quantiles.interval_ends(settings))
        by_lead, summary = test.by_lead(values, low, high), test.summary(values)
        shown, lead = test.excerpt()
        targets = range(values.shape[2])
        each = [test.summary(values, k) for k in targets] if len(targets) > 1 else [summary]
        arrays: Arrays = {
            "test": (values - self._start(test)).astype(np.float32),
            "by_lead": by_lead,
            "by_series": test.by_series(values),
            "by_target": np.array([[scores[key] for key in METRICS] for scores in each]),
            "below": test.below(every),
            "excerpt_origins": test.origins[shown],
            "excerpt_lead": np.array(self.layout.leads)[lead],
            "excerpt": np.stack([values[shown, lead], low[shown, lead], high[shown, lead]]),
        }
        scores = summary | {"coverage": float(by_lead[-2].sum() / by_lead[0].sum())}
        if asked := settings.quantiles:
            scores[PINBALL.key] = test.pinball(every[..., [*map(levels.index, asked)]], asked)
        score = test.score(values, self.blocks)
        return replace(validated, test=scores, score=score, arrays=validated.arrays | arrays)

    def _start(self, scorer: Scorer) -> Floats:
        """Give the last values (B, 1, K). Forecasts are kept less these, as float32 would blur a high level."""
        return np.nan_to_num(self.windows.naive.values[scorer.origins][:, None])
