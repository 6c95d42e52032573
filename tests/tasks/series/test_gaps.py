"""Windows span a sensor's outages and the start of a short series."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch

import backthrough as bt
from backthrough.settings import PredictOptions
from backthrough.tasks.series.layout import default_lookback
from backthrough.tasks.series.model import inputs_of
from backthrough.tasks.series.windows import Windows


def with_outages(frame, share=0.05):
    rng, lost = np.random.default_rng(0), np.zeros(len(frame), bool)
    while lost.mean() < share:
        start = rng.integers(24, len(frame) - 48)
        lost[start : start + rng.integers(1, 25)] = True
    return frame[~lost]


def test_an_outage_costs_only_the_windows_that_end_or_have_all_their_leads_in_it(weather, task_of):
    task = task_of(weather().drop(index=range(200, 260)))
    assert set(task.splits[0].parts.training) == {*range(23, 197), *range(260, task.cuts.validation[0] - 3)}


@pytest.mark.parametrize("gap", [5, 24, 60])
def test_stand_ins_follow_the_season_and_the_trend(task_of, gap):
    y = np.resize(np.random.default_rng(0).normal(0, 5, 24), 600) + np.arange(600) / 1000
    y[:2] = -50, 50  # No stand-in leaves the range so far.
    frame = pd.DataFrame({"y": y, "time": pd.date_range("2024-01-01", periods=600, freq="h")})
    batch = (
        task_of(frame.drop(index=range(200, 200 + gap)), lookback=96).fold(0).windows.batch(np.array([270]))
    )
    np.testing.assert_allclose(batch.history[0, :, 0], y[175:271], atol=0.03)
    assert batch.missing[0, 28 : 25 + gap].all()
    assert not batch.missing[0, 25 + gap :].any()


def test_a_short_gap_is_carried_over_whatever_other_gaps_the_file_has(weather, task_of):
    frame = weather()
    windows = task_of(frame.drop(index=[100, 101, *range(560, 570)])).fold(0).windows
    assert (
        windows.batch(np.array([102])).history[0, -4:, 0].tolist() == frame["y"][[99, 99, 99, 102]].tolist()
    )


def test_a_cell_that_is_told_of_gaps_exports(weather, task_of, saved):
    fold, recent = task_of(with_outages(weather(1500)), calendar=False).fold(0), weather().tail(24)
    model = saved(fold, "gru")
    assert fold.preparation.marks_gaps
    session = onnxruntime.InferenceSession(fold.preparation.export(model)[0])
    (theirs,) = session.run(["forecast"], {"history": recent[["y", "x"]].to_numpy()[None]})
    with torch.no_grad():
        assert theirs.item() == pytest.approx(
            fold.preparation.predict(recent, model, PredictOptions())["y"][0]
        )


@pytest.mark.parametrize("name", ["gru", "ridge", "boosted"])
def test_an_export_pads_a_short_history_as_predict_does(weather, task_of, saved, name):
    fold = task_of(with_outages(weather(900, jagged=True)), lookback=72).fold(0)
    model = saved(fold, name)
    session = onnxruntime.InferenceSession(fold.preparation.export(model)[0])
    for rows in 24, 41, 71:
        recent = weather(jagged=True).tail(rows)
        given = {
            "history": recent[["y", "x"]].to_numpy(),
            "clock": recent["time"].to_numpy("M8[s]").view("i8"),
        }
        theirs = session.run(None, {key: np.stack([each] * 2) for key, each in given.items()})
        with torch.no_grad():
            ours = fold.preparation.predict(recent, model, PredictOptions())[["y", "y low", "y high"]]
        np.testing.assert_allclose(np.array(theirs)[:, 1].ravel(), ours.iloc[0], atol=1e-4)


def test_no_stand_in_knows_what_came_after_the_origin(weather, task_of):
    frame = weather()
    frame.loc[480:492, "y"], frame.loc[490:510, "x"] = np.nan, np.nan
    fold = task_of(frame, lookback=30).fold(0)
    frame.loc[494:, ["x", "y"]] += 100
    other = Windows(task_of(frame, lookback=30).panel, fold.preparation)
    ours, theirs = (inputs_of(each.view(np.array([493])), "cpu") for each in (fold.windows, other))
    assert all(map(torch.equal, ours, theirs))


@pytest.mark.parametrize("name", ["ridge", "gru"])
def test_predict_answers_from_every_row_of_a_file_with_outages(weather, task_of, saved, name):
    frame = with_outages(weather(1500))
    fold = task_of(frame, lookback=72, horizon=6, known="x").fold(0)
    assert fold.preparation.input_names[-1] == "missing rows"
    with torch.no_grad():
        found = fold.preparation.predict(frame, saved(fold, name), PredictOptions(replay=True))
    assert list(found["origin"].unique()) == list(frame["time"][23:-6])
    assert np.isfinite(found[["y", "y low", "y high"]]).all(axis=None)
    assert any("stand-ins" in note for note in found.attrs["notes"])


def test_outages_cost_little_accuracy(weather, task_of):
    whole, broken = (
        task_of(frame, lookback=72, horizon=24, inputs=[]).fold(0).baseline("ridge").test["mae"]
        for frame in (weather(3000, jagged=True), with_outages(weather(3000, jagged=True)))
    )
    assert broken < 1.1 * whole


def test_an_input_that_has_stopped_is_not_made_up(weather, task_of, saved):
    fold, frame = task_of(weather()).fold(0), weather()
    frame.loc[500:, "x"] = np.nan
    with pytest.raises(bt.InputError, match="has had no 'x' since before 2024-01-24, which is too long"):
        fold.preparation.predict(frame, saved(fold, "ridge"), PredictOptions())


def test_a_series_shorter_than_the_lookback_trains_and_repeats_its_first_season(weather, task_of):
    frames = [
        weather(rows, seed).assign(site=seed).drop(columns="time") for seed, rows in enumerate([600, 80])
    ]
    fold = task_of(pd.concat(frames), id="site", lookback=96, season=24).fold(0)
    assert list(fold.training[fold.training >= 600]) == list(range(600 + 31, 600 + 53))
    batch, y = fold.windows.batch(np.array([631])), frames[1]["y"].to_numpy()
    np.testing.assert_array_equal(batch.history[0, :, 0], [*y[8:24], *y[:24], *y[:24], *y[:32]])
    assert batch.missing[0].tolist() == [True] * 64 + [False] * 32


@pytest.mark.parametrize(
    ("season", "lead", "rows", "lookback"),
    [
        (24, 24, 20_000, 168),
        (144, 6, 50_000, 288),
        (86_400, 10, 10**6, 336),
        (7, 28, 1000, 56),
        (12, 12, 144, 36),
        (12, 12, 36, 12),
        (12, 3, 20, 5),
        (None, 1, 1000, 48),
    ],
)
def test_the_default_lookback(season, lead, rows, lookback):
    assert default_lookback(season, lead, rows) == lookback
