"""Demand that is mostly nothing is forecast for its mean, and noise is known for what it is."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import backthrough as bt
from backthrough.tasks.series.forecasts import forecast

QUICK = {"cells": "gru", "hidden": 4, "seeds": 1, "epochs": 2, "windows": 512, "quiet": True, "jobs": 1}


def products(count=12, days=300):
    rng, chance = np.random.default_rng(0), np.linspace(0.08, 0.3, count)[:, None]
    sold = (rng.random((count, days)) < chance) * rng.integers(1, 6, (count, days))
    frame = pd.DataFrame({"item": np.arange(count).repeat(days), "y": sold.ravel()})
    return frame.assign(date=np.tile(pd.date_range("2023-01-01", periods=days), count)), 3 * chance.sum()


def test_only_zeros_that_no_season_foretells_make_a_series_intermittent(weather, task_of):
    frame, sold = weather(), np.random.default_rng(0).random(600) < 0.3
    for y, loss in (
        (frame["y"] * sold, "mse"),
        ((frame["y"] - 20).clip(0) * (frame["time"].dt.hour < 11), "huber"),
        ((frame["y"] - 20) * sold, "huber"),
        (frame["y"] * (sold | (frame.index < 425)), "huber"),  # Only training has a say.
    ):
        task = task_of(frame.assign(y=y))
        assert (task.settings.loss, task.main, "tsb" in task.baselines) == (
            (loss, "rmsse", True) if loss == "mse" else (loss, "mae", False)
        )
    assert task_of(frame.assign(y=frame["y"] * sold), loss="mae").main == "mae"


def test_returns_leave_demand_intermittent(task_of):
    frame, _ = products()
    frame.loc[::50, "y"] = -1
    assert task_of(frame, id="item").settings.loss == "mse"


def test_a_list_of_sales_is_not_taken_for_a_sensor_with_outages(task_of):
    frame, _ = products()
    sales = frame[frame["y"] > 0]
    for table in sales, sales.assign(y=sales["y"] * 2.99), frame.assign(y=sales["y"]):
        with pytest.raises(bt.InputError, match=r"never 0.*--absent zero.*--absent missing"):
            task_of(table, id="item")
    assert task_of(sales, id="item", absent="zero").intermittent
    assert not task_of(sales, id="item", absent="missing").intermittent
    assert not task_of(sales.assign(y=sales["y"] + 100), id="item").intermittent


def test_tsb_and_rmsse_follow_their_definitions(task_of, saved):
    frame, _ = products(2)
    task = task_of(frame, id="item", lookback=28, lead=2)
    fold, sold = task.fold(0), frame["y"].to_numpy(float)
    model, ours = saved(fold, "tsb"), fold.baseline("tsb")
    (alpha, beta), theirs, terms = model.fitted["smoothing"], [], []
    for origin in fold.test.origins:
        training = sold[origin // 300 * 300 : task.cuts.validation[origin // 300]]
        chance, size = np.mean(training > 0), training[training > 0].mean()
        for y in sold[origin - 27 : origin + 1]:
            chance, size = chance + beta * ((y > 0) - chance), size + alpha * (y - size) * (y > 0)
        theirs.append(chance * size)
        terms.append((chance * size - sold[origin + 2]) ** 2 / np.mean((training[7:] - training[:-7]) ** 2))
    np.testing.assert_allclose(forecast(model, fold.windows, fold.test.origins).ravel(), theirs)
    assert [ours.test["rmsse"], ours.score.value] == pytest.approx([np.sqrt(np.mean(terms))] * 2)


@pytest.mark.parametrize("name", ["tsb", "constant"])
def test_they_export_and_forecast_a_new_series(task_of, saved, name):
    frame, _ = products(3)
    fold = task_of(frame, id="item", lookback=28, horizon=2, calendar=False).fold(0)
    model, new = saved(fold, name), frame.tail(28).assign(item=9)
    session = onnxruntime.InferenceSession(fold.preparation.export(model)[0])
    (theirs,) = session.run(
        ["forecast"], {"history": new[["y"]].to_numpy(float)[None], "series": np.array([-1])}
    )
    ours = fold.preparation.predict(new, model, bt.settings.PredictOptions())["y"]
    np.testing.assert_allclose(theirs.ravel(), ours)
    assert ours[0] == pytest.approx(new["y"].mean(), rel=0.5 if name == "tsb" else 1e-9)


@pytest.mark.slow
def test_the_default_forecast_has_the_expected_total(tmp_path):
    frame, expected = products()
    run = bt.compare_series(
        frame, target="y", id="item", horizon=7, out=tmp_path, **QUICK | {"epochs": 10, "windows": 2000}
    )
    assert run.results["metrics"][0]["key"] == "rmsse"
    for model in run.best, "gru", "tsb":
        assert run.predict(frame, model=model)["y"].sum() == pytest.approx(7 * expected, rel=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("draw", ["normal", "exponential"])
def test_nothing_is_learned_from_white_noise(tmp_path, draw):
    noise = pd.DataFrame({"y": getattr(np.random.default_rng(0), draw)(size=3000)})
    run = bt.compare_series(noise, target="y", horizon=2, out=tmp_path, **QUICK)
    assert run.results["learned"] is False
    assert "--pretrained amazon/chronos-2" in run.results["advice"][-1]
