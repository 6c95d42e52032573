"""Whole comparisons, through the public interface."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch

import backthrough as bt
from backthrough.cli import main
from backthrough.runs import refit
from backthrough.settings import PredictOptions

pytestmark = pytest.mark.slow

QUICK = {"target": "y", "lookback": "24h", "cells": "gru", "hidden": 8, "seeds": 1}
QUICK |= {"epochs": 3, "windows": 1000, "learning_rate": 0.03}


@pytest.fixture(scope="module")
def run(weather, tmp_path_factory):
    return bt.compare_series(weather(), horizon="3h", out=tmp_path_factory.mktemp("run"), **QUICK)


def test_a_cell_learns_what_the_naive_forecasts_cannot(run):
    mae = run.scores["mae"]
    assert mae["gru"] < 0.8 * min(mae["persistence"], mae["seasonal"])


def test_the_test_period_changes_no_weight_scale_or_choice(run, weather, tmp_path):
    frame = weather()
    frame.loc[510:, ["x", "y"]] = np.random.default_rng(1).normal(500, 100, (90, 2))
    other = bt.compare_series(frame, horizon="3h", out=tmp_path, **QUICK)
    assert other.best == run.best
    judged = [each.network(refit=False).state_dict() for each in (run, other)]
    torch.testing.assert_close(*judged, rtol=0, atol=0)
    for name in run.scores.index:
        assert other.scores["mae"][name] > 10 * run.scores["mae"][name]
        # Every weight, scale, penalty, tree, share of the blend and interval goes into these.
        ours, theirs = (
            each.predict(weather(), model=name, replay=True, refit=False) for each in (run, other)
        )
        pd.testing.assert_frame_equal(ours, theirs, check_exact=True)


@pytest.mark.parametrize("model", ["gru", "persistence", "seasonal", "ridge", "boosted", "blend"])
def test_a_reloaded_model_reproduces_its_test_scores(run, weather, model):
    replay = bt.load(run.path).predict(weather(), model=model, replay=True, refit=False)
    test = replay[replay["origin"].between(*weather()["time"][[509, 596]])]
    scores = run.results["models"][model]["test"]
    assert (test["y"] - test["y observed"]).abs().mean() == pytest.approx(scores["mae"], rel=1e-5)
    assert test["y observed"].between(test["y low"], test["y high"]).mean() == pytest.approx(
        scores["coverage"]
    )


def test_the_forecast_follows_the_last_row_and_matches_columns_by_name(run, weather):
    recent = weather()[["x", "y", "time"]].rename(columns={"y": "Y"}).assign(note="ignored")
    forecast = run.predict(recent, model="gru")
    assert list(forecast) == ["time", "lead", "y", "y low", "y high"]
    assert list(forecast["time"]) == list(pd.date_range("2024-01-26", periods=3, freq="h"))
    np.testing.assert_allclose(
        forecast["y"], run.predict(weather(), model="gru", replay=True)["y"][-3:], atol=1e-5
    )
    assert (run.predict(recent, model="persistence")["y"] == recent["Y"].iloc[-1]).all()


def test_the_exported_model_gives_the_same_forecast(run, weather):
    recent, session = weather().tail(24), onnxruntime.InferenceSession(run.export())
    clock = recent["time"].to_numpy("M8[s]").astype(np.int64)
    (theirs,) = session.run(
        ["forecast"], {"history": recent[["y", "x"]].to_numpy()[None], "clock": clock[None]}
    )
    np.testing.assert_allclose(theirs.ravel(), run.predict(recent)["y"], rtol=0, atol=1e-4)


def test_predict_says_why_it_cannot(run, weather):
    with pytest.raises(bt.InputError, match="has 10 rows, but the model needs the last 24h"):
        run.predict(weather().tail(10))
    with pytest.raises(bt.InputError, match="'x'"):
        run.predict(weather().drop(columns="x"))


def test_known_inputs_reach_the_forecast_and_must_be_given(weather, tmp_path):
    frame = weather().assign(y=lambda f: 3 * f["x"])
    run = bt.compare_series(frame, lead=2, known="x", out=tmp_path, **QUICK)
    assert run.scores["mae"][["gru", "ridge"]].max() < 0.2 * run.scores["mae"]["persistence"]
    with pytest.raises(bt.InputError, match="add rows up to 2024-01-26 01:00"):
        run.predict(frame)
    forecast = run.predict(frame.assign(y=frame["y"][:-2]), model="ridge")
    assert not any("starts there" in note for note in forecast.attrs["notes"])
    stale = run.predict(frame.assign(y=frame["y"][:-30])).attrs["notes"]
    assert any(
        "no target after 2024-01-24 17:00, so the forecast starts there, 30 rows" in note for note in stale
    )
    assert forecast["time"].item() == frame["time"].iloc[-1]
    assert forecast["y"].item() == pytest.approx(frame["y"].iloc[-1], abs=1e-3)


def test_a_level_that_leaves_its_training_range_does_not_lose_to_persistence(weather, tmp_path):
    frame = weather().assign(y=lambda f: 1e6 + (0.5 + 0.2 * f["x"].shift(3, fill_value=0)).cumsum())
    mae = bt.compare_series(frame, lead=3, out=tmp_path, **QUICK).scores["mae"]
    assert mae["gru"] < 0.25 * mae["persistence"]


def test_many_series_targets_and_folds(weather, tmp_path):
    frame = pd.concat(
        [weather(seed=i).assign(site=f"<{i}>", y=lambda f, i=i: f["y"] * 100**i) for i in range(2)]
    )
    options = QUICK | {"target": ["y", "x"], "epochs": 1, "id": "site", "folds": 2, "lead": "1h,3h"}
    run = bt.compare_series(frame, out=tmp_path, **options)
    assert run.results["metrics"][0]["key"] == "mase"
    by_series = pd.read_csv(run.path / "figures/scores-by-series.csv")
    assert by_series["ridge"].mean() == pytest.approx(run.scores["mase"]["ridge"], rel=0.01)

    forecast = run.predict(pd.concat([frame, weather().assign(site="new")]), model="gru")
    assert list(forecast["site"]) == ["<0>", "<0>", "<1>", "<1>", "new", "new"]
    assert forecast["y"][2] / forecast["y"][0] == pytest.approx(100, rel=0.3)
    assert any("'new'" in note for note in forecast.attrs["notes"])


def test_the_blend_is_the_weighted_mean_of_its_members(weather, tmp_path):
    frame = weather(300).drop(columns="x")
    run = bt.compare_series(frame, lead=2, out=tmp_path, **QUICK | {"seeds": 2, "epochs": 1})
    blend = run._store.load("blend", refit=False)
    shares = blend.fitted["shares"]
    members = [run.predict(frame, model=m.name, seed=m.seed, refit=False)["y"].item() for m in blend.members]
    assert len(members) > 1
    assert shares.sum() == pytest.approx(1)
    assert run.predict(frame, model="blend", refit=False)["y"].item() == pytest.approx(shares @ members)
    assert [key for key in run.results["fits"] if key[0] == "blend"] == [["blend", 0, None]]


def test_a_replay_says_which_rows_the_model_has_seen(run, weather):
    for refitted, rows in ((False, 510), (True, 600)):
        replay = run.predict(weather(700), replay=True, refit=refitted)
        last = weather()["time"][rows - 1]
        assert list(replay["seen"]) == list(replay["time"] <= last)
        assert any(f"seen the rows up to {last:%Y-%m-%d %H:%M}" in note for note in replay.attrs["notes"])


def test_no_refit_hands_over_the_judged_model(run, weather, tmp_path):
    other = bt.compare_series(weather(), horizon="3h", refit=False, out=tmp_path, **QUICK)
    pd.testing.assert_frame_equal(other.scores, run.scores)
    pd.testing.assert_frame_equal(other.predict(weather()), run.predict(weather(), refit=False))
    assert not np.allclose(other.predict(weather())["y"], run.predict(weather())["y"])


def turning(weather, rows, turn):
    """Make a table in which `y` follows `x` more than twice as strongly from row `turn` on."""
    frame = weather(rows)
    frame.loc[turn:, "y"] += 1.5 * frame["x"].shift(3)[turn:]
    return frame


def test_the_refit_learns_from_the_rows_after_training(weather, tmp_path):
    frame = turning(weather, 900, 420)
    run = bt.compare_series(frame[:600], horizon="3h", out=tmp_path, **QUICK)
    for model in (run.best, "gru"):
        judged, refitted = (
            run.predict(frame, model=model, replay=True, refit=r)[-800:] for r in (False, True)
        )
        errors = [(each["y"] - each["y observed"]).abs().mean() for each in (judged, refitted)]
        assert errors[1] < 0.95 * errors[0]


def test_an_update_refits_and_recalibrates_in_a_new_folder(run, weather, tmp_path, capsys):
    frame, before = turning(weather, 2300, 600), run.predict(weather())
    frame[:2000].to_csv(tmp_path / "newer.csv", index=False)
    assert main(["update", str(run.path), str(tmp_path / "newer.csv"), "--out", str(tmp_path / "new")]) == 0
    assert "all 2,000 rows" in " ".join(capsys.readouterr().out.split())
    updated = bt.load(tmp_path / "new")
    old, new = (each.predict(frame[2000:], replay=True).dropna() for each in (run, updated))
    assert (new["y"] - new["y observed"]).abs().mean() < 0.6 * (old["y"] - old["y observed"]).abs().mean()
    assert new["y observed"].between(new["y low"], new["y high"]).mean() > 0.85
    pd.testing.assert_frame_equal(updated.scores, run.scores)
    pd.testing.assert_frame_equal(bt.load(run.path).predict(weather()), before)
    assert "an update with newer.csv" in updated.report.read_text("utf-8")

    with pytest.raises(bt.InputError, match="already holds a run"):
        run.update(frame, out=updated.path)
    with pytest.raises(bt.InputError, match="never changes the run"):
        run.update(frame, out=run.path, overwrite=True)
    with pytest.raises(bt.InputError, match="0 windows after the rows"):
        run.update(frame[:300], out=tmp_path / "older")
    assert not (tmp_path / "older").exists()


def test_an_update_trains_on_with_the_settings_that_a_search_chose(weather, tmp_path, monkeypatch):
    options = QUICK | {"tune": 4, "epochs": 2, "windows": 200}
    del options["learning_rate"]
    run = bt.compare_series(weather(), lead=3, out=tmp_path / "run", **options)
    (winner,) = run.results["search"]["winners"]["gru"]
    assert winner["learning_rate"] != run.settings["learning_rate"]
    used, train = [], refit.train

    def spy(problem, model, rng):
        used.append((problem.settings.learning_rate, problem.settings.weight_decay, model.dropout.p))
        return train(problem, model, rng)

    monkeypatch.setattr(refit, "train", spy)
    updated = bt.load(run.update(weather(900), out=tmp_path / "new").path)
    assert used == [(winner["learning_rate"] / 2, winner["weight_decay"], winner["dropout"])]
    assert updated.results["search"] == run.results["search"]
    for refitted in (False, True):
        old, new = (each.predict(weather(900), model="gru", refit=refitted) for each in (run, updated))
        assert old.equals(new) != refitted


def test_the_bias_of_a_small_target_is_not_hidden_by_a_large_one(weather, tmp_path):
    sparse = np.random.default_rng(0).poisson(0.2, 600)
    frame = weather().assign(y=lambda f: 1000 * f["y"], sold=sparse)
    options = QUICK | {"target": ["y", "sold"], "loss": "mae", "epochs": 1, "windows": 200, "refit": False}
    run = bt.compare_series(frame, lead=1, out=tmp_path, **options)
    assert abs(run.scores["bias"][run.best]) < 5
    assert any("less than the true values of 'sold'" in each for each in run.results["findings"])


def test_every_stale_series_is_named_or_counted(weather, task_of, saved):
    frame = pd.concat([weather(200, seed).assign(site=seed) for seed in range(5)])
    fold = task_of(frame, id="site", known="x").fold(0)
    stale = frame.assign(y=frame["y"].where(frame.index < 190))
    notes = " ".join(
        fold.preparation.predict(stale, saved(fold, "persistence"), PredictOptions()).attrs["notes"]
    )
    assert notes.count("so the forecast starts there") == 3 and "holds for 2 more series" in notes


def test_a_short_series_gets_an_answer_and_is_told_what_it_is_too_short_for(tmp_path):
    t = np.arange(84)
    y = np.exp(t / 60) * (100 + 20 * np.sin(t * np.pi / 6)) * np.random.default_rng(0).normal(1, 0.01, 84)
    frame = pd.DataFrame({"month": pd.date_range("2010-01-01", periods=84, freq="MS"), "y": y})
    run = bt.compare_series(frame[:72], horizon=12, out=tmp_path, **QUICK | {"lookback": 12, "windows": 100})
    assert np.abs(run.predict(frame[:72])["y"] / y[72:] - 1).mean() < 0.03
    findings = " ".join(run.results["findings"])
    assert "too little data for a cell" in findings
    assert "a 90% interval takes 19" in findings

    inputs = {
        "history": y[None, :72, None],
        "clock": frame["month"].to_numpy("M8[s]").astype(np.int64)[None, :72],
    }
    for model in run.best, "ets":
        session = onnxruntime.InferenceSession(run.export(model=model))
        taken = {each.name: inputs[each.name] for each in session.get_inputs()}
        exported, low, high = session.run(None, taken)[:3]
        refitted = model in [key[0] for key in run.results["refits"]]
        assert (np.isfinite([low, high]) == refitted).all()  # A refit has the errors of 22 rows, and not 11.
        np.testing.assert_allclose(exported.ravel(), run.predict(frame[:72], model=model)["y"], rtol=1e-5)
