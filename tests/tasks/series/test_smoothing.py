import numpy as np
import pandas as pd
import pytest
from statsmodels.tsa.exponential_smoothing.ets import ETSModel

from backthrough.tasks.series.smoothing import first_state, forecast_smoothing

T = np.arange(120)


def one_form(weights, *, logged, seasonal):
    return {
        "smoothing": np.array([[weights]]),
        "logged": np.array([[logged]]),
        "seasonal": np.array([[seasonal]]),
        "power": 1,
    }


@pytest.mark.parametrize("logged", [False, True])
def test_the_forecast_agrees_with_statsmodels_where_the_weights_are_high_from_the_start(task_of, logged):
    rng = np.random.default_rng(0)
    series = [50 + T / 3 + 8 * np.sin(T * np.pi / 6) + rng.normal(size=120).cumsum() for _ in range(2)]
    series[0] = series[0][:100]
    task = task_of(
        pd.concat(pd.DataFrame({"y": y, "id": i}) for i, y in enumerate(series)),
        id="id",
        season=12,
        horizon=11,
    )
    weights = [0.4, 0.05, 0.35, 0.9]
    fitted = one_form(weights, logged=logged, seasonal=True)
    ours = forecast_smoothing(fitted, task.panel, task.layout, np.array([79, 209]), np.zeros((2, 11, 1)))
    for mine, y in zip(ours, (series[0][:80], series[1][:110]), strict=True):
        y = np.log(y) if logged else y
        level, trend, season = first_state(y, 12)
        start = {"initial_level": level, "initial_trend": trend, "initial_seasonal": season}
        shape = {"trend": "add", "damped_trend": True, "seasonal": "add", "seasonal_periods": 12}
        theirs = (
            ETSModel(pd.Series(y), initialization_method="known", **shape, **start)
            .smooth(weights)
            .forecast(11)
        )
        np.testing.assert_allclose(mine[:, 0], np.exp(theirs) if logged else theirs, rtol=1e-8)


@pytest.mark.parametrize("grows", [False, True])
def test_logarithms_are_chosen_where_the_season_grows_with_the_level(task_of, grows):
    y = 3 + T / 40 + 0.3 * np.sin(T * np.pi / 6) + np.random.default_rng(0).normal(0, 0.003, 120)
    y[50] = np.nan
    outcome = (
        task_of(pd.DataFrame({"y": np.exp(y) if grows else y}), season=12, horizon=6).fold(0).baseline("ets")
    )
    assert outcome.test["smape"] < 1


def test_a_series_on_logarithms_that_falls_to_zero_is_not_forecast_to_grow(task_of):
    y = np.exp(3 + T / 40 + 0.3 * np.sin(T * np.pi / 6)) * (T < 100)
    fold = task_of(pd.DataFrame({"y": y}), season=12, horizon=1).fold(0)
    fitted = fold.fit_baseline("ets")
    forecast = fold.preparation.baseline("ets").predictor(fold.preparation.job, fitted)
    assert forecast(fold.windows, np.arange(112, 119)).mean() < 0.1 * y[99]


def test_each_series_of_a_panel_gets_the_form_that_suits_it(task_of):
    noise = np.random.default_rng(0).normal(size=(3, 120))
    laws = [50 + noise[0], 50 + noise[1].cumsum(), 50 + T / 2 + 9 * np.sin(T * np.pi / 6) + noise[2]]
    task = task_of(
        pd.concat(pd.DataFrame({"y": y, "id": i}) for i, y in enumerate(laws)), id="id", season=12, horizon=6
    )
    best = [np.full(6, 50), np.full(6, laws[1][-1]), 110 + T[:6] / 2 + 9 * np.sin(T[:6] * np.pi / 6)]
    np.testing.assert_allclose(
        forecast_after(task, task.fold(0).fit_baseline("ets")), np.ravel(best), atol=1.2
    )


def monthly(rng, count):
    return (
        100
        + 0.3 * T[:count]
        + 10 * np.sin(T[:count] * np.pi / 6 + rng.uniform(0, 6))
        + rng.normal(0, 2, count)
    )


def forecast_after(task, fitted):
    naive = np.zeros((len(task.panel.ids), len(task.layout.leads), 1))
    return forecast_smoothing(fitted, task.panel, task.layout, task.panel.ends - 1, naive).ravel()


def test_with_weights_of_zero_it_is_the_least_squares_line_through_all_the_rows(task_of):
    y = 0.3 * T + np.random.default_rng(0).normal(0, 2, 120)
    fitted = one_form([0, 0, 0, 1.0], logged=False, seasonal=False)
    line = np.polyval(np.polyfit(T, y, 1), 120 + T[:12])
    np.testing.assert_allclose(
        forecast_after(task_of(pd.DataFrame({"y": y}), horizon=12), fitted), line, atol=0.1
    )


def test_the_first_rows_of_a_long_file_hardly_matter(task_of):
    y = monthly(np.random.default_rng(2), 120)
    tasks = [task_of(pd.DataFrame({"y": y[at:]}), season=12, lookback=12, lead=6) for at in range(6)]
    fitted = tasks[0].fold(0).fit_baseline("ets")
    assert np.ptp([forecast_after(task, fitted) for task in tasks]) < 0.8


@pytest.mark.slow
def test_on_four_years_of_months_it_is_as_good_as_statsmodels(task_of):
    rng, errors = np.random.default_rng(0), []
    form = {"trend": "add", "seasonal": "add", "seasonal_periods": 12}
    for _ in range(12):
        past, future = np.split(monthly(rng, 60), [48])
        task = task_of(pd.DataFrame({"y": past}), season=12, lookback=12, horizon=12)
        weights = ETSModel(past[:33], **form).fit(disp=False).params
        theirs = ETSModel(past, **form).smooth(weights).forecast(12)
        errors.append([forecast_after(task, task.fold(0).fit_baseline("ets")) - future, theirs - future])
    ours, theirs = np.abs(errors).mean(axis=(0, 2))
    assert ours < 1.15 * theirs


def test_it_runs_only_on_short_series(weather, task_of):
    assert "ets" in task_of(weather(500)).baselines
    assert "ets" not in task_of(weather(501)).baselines
