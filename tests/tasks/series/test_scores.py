import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from backthrough.tasks.series import ridge as ridge_module
from backthrough.tasks.series import windows
from backthrough.tasks.series.forecasts import forecast


@pytest.mark.parametrize("lead", [1, 5, 12])
@pytest.mark.parametrize("start", [0, 1e9])
def test_persistence_misses_a_ramp_by_the_lead_exactly(task_of, lead, start):
    fold = task_of(pd.DataFrame({"y": start + np.arange(400.0)}), lead=lead).fold(0)
    scores = fold.baseline("persistence").test
    assert (scores["mae"], scores["rmse"], scores["mase"]) == (lead, lead, lead)
    assert fold.baseline("ridge").test["mae"] < 1e-6


@pytest.mark.parametrize("lookback", [3, 30])
def test_the_seasonal_forecast_repeats_the_last_season_at_any_lookback(task_of, lookback):
    y = np.tile([3.0, 1, 4, 1, 5, 9, 2], 60) + np.arange(420)
    outcome = (
        task_of(pd.DataFrame({"y": y}), season=7, lookback=lookback, horizon=16).fold(0).baseline("seasonal")
    )
    count, total = outcome.arrays["by_lead"][:2, :, 0]
    assert list(total / count) == [7] * 7 + [14] * 7 + [21] * 2


def test_metrics_agree_with_scikit_learn(weather, task_of):
    y = weather(1000)["y"].to_numpy()
    truth, last = y[850:], y[847:-3]
    top = truth >= np.quantile(truth, 0.95)
    outcome = task_of(weather(1000)).fold(0).baseline("persistence")
    mae = metrics.mean_absolute_error(truth, last)
    expected = {
        "mae": mae,
        "rmse": metrics.root_mean_squared_error(truth, last),
        "mase": mae / metrics.mean_absolute_error(y[24:700], y[:676]),
        "nse": metrics.r2_score(truth, last),
        "peak_mae": metrics.mean_absolute_error(truth[top], last[top]),
        "smape": 200 * np.mean(np.abs(last - truth) / (last + truth)),
        "bias": 100 * (last.sum() / truth.sum() - 1),
        "kge": 1
        - np.linalg.norm(
            np.array([np.corrcoef(truth, last)[0, 1], last.std() / truth.std(), last.mean() / truth.mean()])
            - 1
        ),
    }
    assert {key: outcome.test[key] for key in expected} == pytest.approx(expected)
    assert outcome.score.value == pytest.approx(mae)


@pytest.mark.parametrize("holes", [False, True])
def test_ridge_agrees_with_scikit_learn(weather, task_of, saved, monkeypatch, holes):
    monkeypatch.setattr(ridge_module, "PENALTIES", np.array([0.01]))
    monkeypatch.setattr(windows, "VALUES_AT_ONCE", 1000)
    frame = weather()
    if holes:  # few windows have all six truths
        frame.loc[5::7, "y"] = np.nan
    fold = task_of(frame, lookback=5, horizon=6, calendar=False, season=1).fold(0)
    ours = forecast(saved(fold, "ridge"), fold.windows, fold.test.origins)

    values = frame[["y", "x"]].ffill().to_numpy()

    def design(origins):
        earlier = (values[np.maximum(origins - lag, 0)] for lag in range(1, 5))
        return np.hstack([values[origins], *(each - values[origins] for each in earlier)])

    change = frame["y"].to_numpy()[fold.training + 2] - values[fold.training, 0]
    has = ~np.isnan(change)
    ridge = make_pipeline(StandardScaler(), Ridge(0.01 * has.sum())).fit(
        design(fold.training[has]), change[has]
    )
    theirs = values[fold.test.origins, 0] + ridge.predict(design(fold.test.origins))
    np.testing.assert_allclose(ours[:, 1, 0], theirs, atol=1e-8)


def test_ridge_on_a_wide_window_keeps_its_recent_lags(weather, task_of, monkeypatch):
    monkeypatch.setattr(ridge_module, "MOST_INPUTS", 40)
    outcome = task_of(weather(1500), lookback=200, lead=1).fold(0).baseline("ridge")
    assert len(outcome.fitted["weights"]) <= 40 + 4 + 1  # The calendar and the precedents add these.
    assert outcome.test["mae"] < 0.1  # the noise alone gives 0.08


def test_bias_shows_a_forecast_that_is_too_low_on_sparse_sales(task_of):
    y = np.random.default_rng(0).poisson(0.3, 600).astype(float)
    test = task_of(pd.DataFrame({"y": y})).fold(0).test
    scores = test.summary(np.zeros_like(test.truth))
    assert scores["bias"] == -100
    assert scores["smape"] == pytest.approx(200 * np.mean(y[510:] > 0))


def test_boosted_trees_find_what_a_line_cannot(weather, task_of):
    frame = weather(1500).assign(
        y=lambda f: 5 * f["x"].abs() + 0.1 * np.random.default_rng(1).normal(size=1500)
    )
    fold = task_of(frame, lookback=6, known="x", inputs=[], history=False, lead=0).fold(0)
    assert fold.baseline("boosted").test["mae"] < 0.2 * fold.baseline("ridge").test["mae"]


def test_a_target_that_was_never_negative_is_forecast_so_only_once_it_has_been(task_of, saved):
    y = np.append(np.resize(np.linspace(50, 1, 50), 1000), [-1.0, -2, -3])
    fold = task_of(pd.DataFrame({"y": y}), lookback=10, lead=5).fold(0)
    model = saved(fold, "ridge")
    model.fitted["intercept"] -= 100
    before, after = forecast(model, fold.windows, np.array([999, 1002])).ravel()
    assert before == 0 > after


def test_persistence_on_jena(data, task_of):
    task = task_of(data / "series/jena_hourly.csv.gz", target="T (degC)", lookback="120h", lead="12h")
    assert task.fold(0).baseline("persistence").test["mae"] == pytest.approx(4.23, abs=0.05)
