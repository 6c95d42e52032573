import json
from dataclasses import replace

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from sklearn.linear_model import Ridge

from backthrough.settings import PredictOptions
from backthrough.tasks.series import precedents

ROWS = 1200


def shifting(seed=0):
    """The day's shape and the effect of `x` are both turned over just as training ends."""
    rng, t = np.random.default_rng(seed), np.arange(ROWS * 2)
    x, sign = rng.normal(size=len(t)), np.where(t < 0.55 * len(t), 1, -1)
    y = 50 + sign * (np.resize(rng.normal(0, 3, 24), len(t)) + 2 * x) + rng.normal(0, 0.3, len(t))
    return pd.DataFrame({"time": pd.date_range("2024-01-01", periods=len(t), freq="h"), "y": y, "x": x})


def lessons(task, origins):
    layout = replace(task.layout, precedents=precedents.MOST)
    return precedents.lessons_at(task.panel, layout, np.array(origins)).numpy()


def test_the_regression_is_scikit_learns():
    rng = np.random.default_rng(0)
    x, y, weight = rng.normal(size=(30, 9)), rng.normal(size=(30, 4)), rng.uniform(size=(30, 1))
    theirs = y - Ridge(0.7, fit_intercept=False).fit(x, y, weight[:, 0]).predict(x)
    ours = precedents._residuals(*(torch.from_numpy(each)[None, None] for each in (x, y, weight)), 0.7)
    np.testing.assert_allclose(ours[0, 0], theirs, atol=1e-12)


def test_a_forecast_follows_a_law_that_training_never_saw(task_of, monkeypatch):
    def error():
        task = task_of(shifting(), horizon=6, known="x", validation_from="2024-02-25", test_from="2024-04-04")
        return task.fold(0).baseline("ridge").test["mae"]

    followed = error()
    monkeypatch.setattr(precedents, "FEWEST", 1000)
    assert followed < 0.6 and error() > 2  # The noise alone costs 0.24.


@pytest.mark.parametrize("horizon", [3, 24, 40])
def test_nothing_after_the_origin_or_of_another_series_is_read(weather, task_of, horizon):
    def at(first, later):
        frame = weather(ROWS)
        frame.loc[501:, "y"] += later
        both = pd.concat([weather(ROWS, first).assign(id="a"), frame.assign(id="b")])
        return lessons(task_of(both, id="id", horizon=horizon, known="x"), [ROWS + 500, ROWS + 501])

    one, other = at(1, 0), at(2, 9)
    np.testing.assert_array_equal(one[0], other[0])
    assert np.abs(one[1] - other[1]).max() > 1


def test_they_are_consulted_only_where_they_help(weather, task_of):
    walk = pd.DataFrame({"y": np.random.default_rng(0).normal(size=ROWS).cumsum()})
    assert task_of(walk, season=24).layout.precedents == 0 < task_of(weather(ROWS)).layout.precedents
    years = weather(15_000)
    assert task_of(years).layout.precedents == 0 < task_of(years, horizon=6).layout.precedents


def test_units_and_levels_do_not_matter(weather, task_of):
    frame = weather(ROWS)
    moved = frame.assign(y=frame["y"] * 1e-6 + 3, x=frame["x"] * 50 - 1e4)
    one, other = (lessons(task_of(each, horizon=5, known="x"), [40, 300, 1100]) for each in (frame, moved))
    np.testing.assert_allclose(other / np.array([1e-6, 1e-6, 1, 1e-6, 50])[:, None], one, atol=1e-4)


def test_a_precedent_in_a_gap_counts_for_nothing_and_an_exact_season_is_repeated(task_of):
    y = np.resize(np.random.default_rng(0).normal(size=12), 600)
    gappy = np.where((np.arange(600) // 30 == 8), np.nan, y)
    whole, broken = (
        lessons(task_of(pd.DataFrame({"y": each}), season=12, horizon=4), [20, 400]) for each in (y, gappy)
    )
    for change, spread, _, _ in whole[1], broken[1]:
        np.testing.assert_allclose(change, y[401:405] - y[400], atol=1e-6)
        np.testing.assert_allclose(spread, 0, atol=1e-6)
    assert whole[0, 2, 0] == 0 < broken[1, 2, 0] < whole[1, 2, 0] < 1


@pytest.mark.parametrize("name", ["gru", "ridge", "boosted"])
def test_an_export_reads_as_many_rows_as_it_is_given(weather, task_of, saved, name):
    frame = weather(ROWS)
    frame.loc[700:730, "y"] = np.nan
    fold = task_of(frame, lead="1,7,30", known="x").fold(0)
    model, forecasts = saved(fold, name), []
    session = onnxruntime.InferenceSession(fold.preparation.export(model)[0])
    assert json.loads(session.get_modelmeta().custom_metadata_map["reach"]) == 43 * 24 + 1
    for rows in 24, 200, 1100:
        past, future = frame[1100 - rows : 1100], frame[1100:1130]
        ours = fold.preparation.predict(pd.concat([past, future.assign(y=np.nan)]), model, PredictOptions())
        inputs = {
            "history": past[["y", "x"]].to_numpy()[None],
            "clock": past["time"].to_numpy("M8[s]").astype(np.int64)[None],
            "known": future[["x"]].to_numpy()[None, [0, 6, 29]],
        }
        forecasts.append(session.run(["forecast"], inputs)[0].ravel())
        np.testing.assert_allclose(forecasts[-1], ours["y"], atol=1e-4)
        assert any("Earlier rows would" in note for note in ours.attrs["notes"]) == (rows < 500)
    assert np.abs(np.diff(forecasts, axis=0)).max(axis=1).min() > 1e-3


@pytest.mark.parametrize("name", ["gru", "ridge", "boosted"])
def test_what_rests_at_zero_is_forecast_to_and_nothing_is_below_it(task_of, saved, name):
    rng, daylight = np.random.default_rng(0), np.maximum(np.sin(np.arange(ROWS) * np.pi / 12), 0).round(3)
    sales = rng.poisson(3, ROWS) * (rng.uniform(size=ROWS) < 0.1)
    frame = pd.DataFrame({"sun": daylight * rng.uniform(0.3, 1.4, ROWS), "sales": sales})
    frame.loc[[1085, 1109], "sun"], frame.loc[1086:1108, "sun"] = (
        1.4,
        np.nan,
    )  # An outage parts two bright days.
    fold = task_of(frame, target=["sun", "sales"], season=24, lookback=48, lead=1, loss="mse").fold(0)
    assert fold.preparation.resting == (True, False)
    made = fold.preparation.predict(frame, saved(fold, name), PredictOptions(replay=True)).query("not seen")
    night = daylight[made["time"] % ROWS] == 0
    assert (made["sun"][night] == 0).all() and (made["sun"][~night] > 0).mean() > 0.95
    assert made[["sun", "sun low", "sales", "sales low"]].min().min() == 0 and made["sales"].mean() > 0.1
