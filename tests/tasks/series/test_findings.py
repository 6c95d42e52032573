from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from backthrough.tasks import Fit, Outcome, Results
from backthrough.tasks.series import charts
from backthrough.tasks.series.metrics import Scorer

LEVELS = np.array([0.05, 0.25, 0.5, 0.75, 0.9])


def results_of(**outcomes):
    fits = [
        Fit(name=name, kind="baseline", fold=0, seed=None, outcome=each) for name, each in outcomes.items()
    ]
    return Results(fits=tuple(fits), best=fits[0].name, load=None)


@pytest.mark.parametrize(("believed", "right"), [(1, True), (4, False)])
def test_ties_neither_spoil_true_quantiles_nor_save_false_ones(believed, right):
    """Every other value is a certain zero, as at night, and the rest are small counts."""
    day = np.arange(4000) % 2
    truth = day * np.random.default_rng(0).poisson(1, len(day))
    quantiles = day[:, None] * stats.poisson.ppf(LEVELS, believed)
    below = Scorer.below(SimpleNamespace(truth=truth, observed=truth >= 0), quantiles)
    chart = charts._calibration(LEVELS, results_of(gru=Outcome(validation={}, arrays={"below": below})))
    drawn = chart.data.query("model == 'gru'")["below"].to_numpy() / 100
    assert drawn == pytest.approx(LEVELS if right else stats.poisson.cdf(quantiles[1] - 1, 1), abs=0.03)


@pytest.mark.parametrize(
    ("smape", "floor", "cause"), [(90, 0, "true zero"), (90, 1, "small values"), (35, 0, "")]
)
def test_a_winners_bad_smape_is_explained(weather, task_of, smape, floor, cause):
    frame = weather().assign(y=lambda each: (each["y"] - each["y"].median()).clip(0) + floor)
    scores = {"gru": smape, "seasonal": 30}
    results = results_of(
        **{name: Outcome(validation={}, test={"smape": each}) for name, each in scores.items()}
    )
    said = " ".join(task_of(frame).description._smape(results))
    assert "is 90%, against 30% for seasonal" in said and cause in said if cause else not said
