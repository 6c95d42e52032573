import numpy as np
import pandas as pd
import pytest
import torch

import backthrough as bt
from backthrough.tasks.series.model import inputs_of
from backthrough.tasks.series.naive import Anchor
from backthrough.tasks.series.view import View
from backthrough.tasks.series.windows import Windows


def test_a_window_depends_on_its_own_rows_and_its_precedents_alone(weather, task_of):
    fold = task_of(weather(jagged=True), lookback=30).fold(0)
    assert fold.preparation.seasonal_columns == [0]
    frame = weather(jagged=True)
    frame.loc[~frame.index.isin(range(471, 501)), ["x", "y"]] += 100
    other = Windows(task_of(frame, lookback=30).panel, fold.preparation)
    ours, theirs = (windows.view(np.array([500])) for windows in (fold.windows, other))
    assert torch.equal(ours.steps(), theirs.steps())
    assert not torch.equal(ours.ahead(), theirs.ahead())
    theirs = View(fold.preparation, theirs.batch._replace(lessons=ours.batch.lessons), unseen=False)
    assert torch.equal(ours.ahead(), theirs.ahead())


def test_the_head_gets_the_same_phase_of_each_earlier_season(weather, task_of):
    frame = weather(jagged=True)
    view, y = task_of(frame, lookback=72, lead=30).fold(0).windows.view(np.array([300])), frame["y"]
    guessed = view.forecast(view.ahead()[..., :5].transpose(1, 2)).ravel()
    np.testing.assert_allclose(guessed, [y[300], y[229:301].mean(), y[282], y[258], y[234]])


def test_the_unit_follows_the_window_as_a_series_grows(task_of):
    y = np.exp(np.arange(1000) / 200) * (2 + np.resize([0, 1, 0, -1], 1000))
    early, late = (
        task_of(pd.DataFrame({"y": y}), lead=1).fold(0).windows.scale(np.array([695, 995])).unit.ravel()
    )
    assert 0.7 * np.exp(1.5) < late / early < np.exp(1.5)


def test_scales_come_from_the_training_rows_of_each_series(weather, task_of):
    small = weather(1000).assign(site="small")
    large = small.assign(site="large", y=small["y"] * 1000)
    fold = task_of(pd.concat([small, large]), id="site").fold(0)
    scaling, at = fold.preparation.scaling, fold.preparation.ids.index("small")
    assert scaling.centre[at, 0] == pytest.approx(small["y"][:700].mean())
    assert scaling.spread[1 - at, 0] == pytest.approx(large["y"][:700].std(ddof=0))
    for first, second in inputs_of(fold.windows.view(np.array([800, 1800])), "cpu"):
        torch.testing.assert_close(first, second)


@pytest.mark.parametrize("anchor", Anchor)
def test_the_cell_corrects_the_naive_forecast_that_suits_the_data(task_of, anchor):
    noise = np.random.default_rng(0).normal(size=2000)
    y = {Anchor.LAST: noise.cumsum(), Anchor.SEASONAL: noise + 9 * (np.arange(2000) % 8), Anchor.MEAN: noise}
    fold = task_of(pd.DataFrame({"y": y[anchor]}), season=8).fold(0)
    assert fold.preparation.scaling.anchors.item() == anchor


@pytest.mark.parametrize(("turn", "anchor"), [(0, Anchor.LAST), (np.pi, Anchor.SEASONAL)])
def test_the_last_value_is_corrected_only_if_the_daily_profile_lasts(weather, task_of, turn, anchor):
    frame = weather(2000)
    phase = np.arange(2000) * np.pi / 12 + np.linspace(0, turn, 2000)
    fold = task_of(frame.assign(y=9 * np.sin(phase) + frame["x"]), lead=6, inputs=[]).fold(0)
    assert fold.preparation.scaling.anchors.item() == anchor


def test_training_shifts_the_levels_that_drift_and_nothing_else(weather, task_of):
    frame = weather(4000).assign(slow=np.arange(4000) + np.random.default_rng(1).normal(size=4000))
    fold, seen = task_of(frame, jitter=2, batch_size=2000).fold(0), []
    model, batch = fold.new_model("gru", 4), fold.training[:2000]
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    with bt.reference(), torch.no_grad():
        next(fold.losses(model, batch))
    shift = seen[0] - fold.windows.view(batch).steps()
    assert shift.std(dim=1).max() < 1e-5  # one shift for a whole window
    y, x, slow, *others = shift[:, 0].std(dim=0)
    assert max(y, x) < 0.2
    assert slow == pytest.approx(2, rel=0.1)  # a ramp's stretches differ by its whole spread
    assert not any(others)


def test_calendar_inputs_need_whole_turns_in_training(weather, task_of):
    assert task_of(weather(600)).fold(0).preparation.periods == ("time of day",)
    assert task_of(weather(600), calendar=False).fold(0).preparation.periods == ()
    daily = weather(600).assign(time=pd.date_range("2020-01-01", periods=600))
    assert task_of(daily).fold(0).preparation.periods == ("day of week", "time of year")
    apart = [
        weather(100).assign(time=pd.date_range(year, periods=100), site=year) for year in ("2020", "2022")
    ]
    assert task_of(pd.concat(apart), id="site", lookback=7).fold(0).preparation.periods == ("day of week",)
    assert task_of(pd.concat(apart), lookback=7).fold(0).preparation.periods == ("day of week",)


def test_an_epoch_is_bounded_and_each_draws_afresh(weather, task_of):
    fold, rng = task_of(weather(), windows=100).fold(0), np.random.default_rng(0)
    first, second = (set(np.concatenate(fold.batches(rng))) for _ in range(2))
    assert len(first) == len(second) == 100
    assert first != second


def test_truncation_scores_the_forecast_from_every_step(weather, task_of):
    frame, batch = weather().assign(y=lambda f: f["x"].cumsum()), np.array([50, 300])
    whole, cut = (task_of(frame, lookback=12, loss="mae", jitter=0, truncate=k).fold(0) for k in (12, 4))
    model, windows = whole.new_model("gru", 4).eval(), whole.windows
    with bt.reference():
        (loss,) = whole.losses(model, batch)
        chunks = list(cut.losses(model, batch))
        x, errors = windows.view(batch).steps(), []
        for t in range(1, 13):  # The state has read t steps, and the head has a whole window of its own.
            view = windows.view(batch - 12 + t)
            forecast = view.forecast(model(x[:, :t], inputs_of(view, "cpu")[1])).detach().numpy()
            errors.append(forecast - windows.truth(batch - 12 + t))
    scaling = whole.preparation.scaling
    assert loss.item() == pytest.approx(
        np.abs(errors).mean() / scaling.change[0, 0] / scaling.gain.item(), rel=1e-5
    )
    assert len(chunks) == 3
    assert sum(chunks).item() / 3 == pytest.approx(loss.item(), rel=1e-5)
    for chunk in chunks:  # each has a graph of its own
        chunk.backward()
