"""Panels have odd series, young ones, attributes, and simulations without the target's past."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import backthrough as bt
from backthrough.settings import PredictOptions

pytestmark = pytest.mark.slow

SHOP = {"target": "sold", "id": "item", "lookback": 7, "horizon": 2}
QUICK = {"cells": "gru", "hidden": 8, "seeds": 1, "epochs": 1, "windows": 100, "quiet": True}


def test_a_late_launch_changes_no_forecast_of_the_other_series(cases, tmp_path):
    frame = pd.read_csv(cases / "late_launch.csv")
    run, others = (
        bt.compare_series(data, out=tmp_path / str(len(data)), **SHOP, **QUICK)
        for data in (frame, frame[frame["item"] != "new"])
    )
    assert others.scores["mase"]["ridge"] == pytest.approx(0.68, abs=0.005)
    assert any("'new'" in note for note in run.results["notes"])
    assert "new" in set(pd.read_csv(run.path / "figures/scores-by-series.csv")["Series"])
    for model in (run.best, "ridge"):
        forecast = run.predict(frame, model=model)
        pd.testing.assert_frame_equal(forecast[:6], others.predict(frame, model=model)[:6])
        assert forecast["sold"][0] == pytest.approx(53.6, abs=0.7)
        assert 50 < forecast["sold low"][0] < forecast["sold high"][0] < 58
        assert forecast["sold"][6:].between(350, 450).all()


@pytest.mark.parametrize(("wild_from", "scaled_on"), [(85, slice(1, 70)), (70, slice(70, 85))])
def test_a_series_that_goes_wild_counts_in_the_test_mase(task_of, wild_from, scaled_on):
    changes = np.random.default_rng(0).normal(size=(5, 100))
    changes[0, wild_from:] *= 60
    task = task_of(
        pd.DataFrame({"shop": np.arange(500) // 100, "y": changes.cumsum(1).ravel()}), id="shop", lead=1
    )
    scales = np.append(np.abs(changes[0, scaled_on]).mean(), np.abs(changes[1:, 1:70]).mean(axis=1))
    expected = np.mean(np.abs(changes[:, 85:]) / scales[:, None])
    assert task.fold(0).baseline("persistence").test["mase"] == pytest.approx(expected)
    assert any("over 10 times" in note and "'0'" in note for note in task.notes)


def test_mase_leaves_out_a_series_on_which_it_is_undefined(cases, task_of):
    frame = pd.read_csv(cases / "late_launch.csv")
    frame.loc[frame["item"] == "new", "sold"] = 5
    tasks = task_of(frame, **SHOP), task_of(frame[frame["item"] != "new"], **SHOP)
    every, others = (task.fold(0).baseline("seasonal") for task in tasks)
    assert every.test["mase"] == pytest.approx(others.test["mase"])
    assert every.test["mae"] == pytest.approx(0.75 * others.test["mae"])
    ours, theirs = (np.delete(each.fitted["bounds"], 3) for each in (every, others))  # The median is about 0.
    np.testing.assert_allclose(ours, theirs, rtol=0.1)
    assert any("undefined" in note and "'new'" in note for note in tasks[0].notes)


def test_a_young_series_is_forecast(cases, tmp_path):
    run = bt.compare_series(cases / "young_series.csv", out=tmp_path, **SHOP, **QUICK)
    for refit in (True, False):
        forecast = run.predict(cases / "young_series.csv", refit=refit)
        assert list(forecast["item"]) == ["a", "a", "b", "b", "young", "young"]
        assert forecast["sold"].between(35, 65).all()
        assert any("'tiny' has 5 rows" in note for note in forecast.attrs["notes"])


@pytest.mark.parametrize("model", ["gru", "ridge", "boosted"])
def test_an_unseen_series_is_its_own_scale(cases, task_of, saved, model):
    frame = pd.read_csv(cases / "young_series.csv")
    fold, one = task_of(frame, **SHOP).fold(0), frame[frame["item"] == "a"]
    new = pd.concat([one.assign(item="large", sold=1000 * one["sold"]), one.assign(item="small")])
    forecast = fold.preparation.predict(new, saved(fold, model), PredictOptions())
    values = forecast[["sold", "sold low", "sold high"]].to_numpy()
    np.testing.assert_allclose(values[:2], 1000 * values[2:], rtol=1e-5)
    assert any("never saw series 'large', 'small'" in note for note in forecast.attrs["notes"])


def test_a_category_that_training_never_saw_is_named(cases, task_of, saved):
    fold = task_of(
        cases / "unseen_category_train.csv", target="sold", known="event", lookback=7, horizon=7
    ).fold(0)
    forecast = fold.preparation.predict(cases / "unseen_category.csv", saved(fold, "ridge"), PredictOptions())
    assert len(forecast) == 7
    assert any("never" in note and "'strike'" in note for note in forecast.attrs["notes"])


def basins(areas, rows=200):
    """Make basins whose flow is their area times the rain of the last three days."""
    frames = []
    for area in areas:
        rain = pd.Series(np.random.default_rng(area).gamma(2, size=rows))
        flow = area * rain.rolling(3, min_periods=1).mean()
        times = pd.date_range("2020-01-01", periods=rows)
        frames.append(
            pd.DataFrame({"basin": f"b{area}", "day": times, "rain": rain, "area": area, "y": flow})
        )
    return pd.concat(frames, ignore_index=True)


SIMULATION = {"target": "y", "id": "basin", "lookback": 5, "lead": 0, "history": False}


def test_a_simulation_of_an_unseen_basin_needs_no_target(tmp_path):
    options = QUICK | {"epochs": 4, "windows": 1000, "learning_rate": 0.02, "weight_decay": 0.1}
    run = bt.compare_series(basins([2, 3, 5, 6]), static="area", out=tmp_path, **SIMULATION, **options)
    assert set(run.scores.index) == {"gru", "blend", "constant", "ridge", "boosted"}
    new = basins([4])
    simulated = run.predict(new.drop(columns="y"), model="gru")
    assert list(simulated["time"]) == list(new["day"][4:])
    assert np.mean((simulated["y"] - new["y"][4:].to_numpy()) ** 2) < 0.1 * new["y"].var()
    pd.testing.assert_frame_equal(run.predict(new.assign(y=-7.0), model="gru"), simulated)

    inputs = {"history": new[["rain", "area"]].to_numpy()[None, -5:], "series": np.array([-1])}
    inputs["clock"] = new["day"].to_numpy("M8[s]").astype(np.int64)[None, -5:]
    session = onnxruntime.InferenceSession(run.export(model="gru"))
    for number in -1, -3, 4, 7:
        (exported,) = session.run(["forecast"], inputs | {"series": np.array([number])})
        assert exported.item() == pytest.approx(simulated["y"].iloc[-1], rel=1e-5)


def test_an_input_that_is_constant_within_each_series_reaches_the_models(task_of):
    task = task_of(basins([2, 3, 5]), inputs=["area", "rain"], **SIMULATION | {"history": True, "lead": 1})
    assert task.panel.recipe.static == ("area",)
    fold = task.fold(0)
    levels = fold.windows.view(task.panel.starts + 10).steps()[
        :, -1, fold.preparation.input_names.index("area")
    ]
    assert levels[0] < levels[1] < levels[2]
    assert any("--static would use" in note for note in task_of(basins([2, 3]), **SIMULATION).notes)


def test_an_attribute_may_be_text_and_be_given_once_but_may_not_change(task_of):
    frame = basins([2, 3, 5]).assign(soil=None)
    frame.loc[[0, 250, 400], "soil"] = ["clay", "sand", "peat"]
    frame["area"] = frame["area"].where(frame.index % 200 == 9)
    panel = task_of(frame.astype({"soil": "string"}), static=["area", "soil"], **SIMULATION).panel
    assert panel.recipe.static == ("area", "soil = clay", "soil = peat", "soil = sand")
    np.testing.assert_array_equal(
        panel.values[:, 2:], np.repeat([[2, 1, 0, 0], [3, 0, 0, 1], [5, 0, 1, 0]], 200, 0)
    )
    with pytest.raises(bt.InputError, match=r"'rain' \(--static\) has 200 values in series 'b2'"):
        task_of(frame, static="rain", id="basin")


def test_text_that_is_constant_within_each_series_is_used_or_said_not_to_be(task_of):
    frame = basins([2, 3]).assign(soil=lambda f: np.where(f["area"] == 2, "clay", "sand"))
    assert task_of(frame, id="basin").panel.recipe.columns == ("y", "rain")
    frame.loc[399, "soil"] = "clay"  # The test period has no say in this.
    assert task_of(frame, id="basin", inputs="soil").panel.recipe.static == ("soil = sand",)


def test_a_series_that_only_moves_after_training_is_still_refitted(tmp_path):
    frame = pd.DataFrame({"y": np.append(np.zeros(75), np.arange(25.0))})
    run = bt.compare_series(frame, target="y", lookback=4, lead=1, out=tmp_path, **QUICK)
    assert np.isnan(run.scores["mase"]).all()
    assert run.predict(frame)["y"].item() == pytest.approx(25, abs=1.5)
