import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import mean_pinball_loss

from backthrough.settings import PredictOptions

REPLAY = PredictOptions(replay=True)


def test_intervals_hold_their_share_and_widen_where_errors_do(task_of, saved):
    daylight = np.maximum(np.sin(np.arange(8_000) * np.pi / 12), 0).round(3)
    frame = pd.DataFrame({"y": daylight * np.random.default_rng(0).uniform(0.6, 1.4, len(daylight))})
    fold = task_of(frame, season=24, interval=0.8).fold(0)
    test = fold.preparation.predict(frame, saved(fold, "ridge"), REPLAY).query("not seen").dropna()
    coverage = fold.baseline("ridge").test["coverage"]
    assert coverage == pytest.approx(test["y observed"].between(test["y low"], test["y high"]).mean())
    assert 0.77 < coverage < 0.9  # Exact zeros at night count as inside.
    assert test["y low"].min() == 0
    width, light = test["y high"] - test["y low"], daylight[test.index + 26]
    assert width[light == 0].mean() < 0.2 * width[light == 1].mean()


def test_intervals_are_calibrated_at_every_lead(task_of):
    y = np.random.default_rng(0).normal(size=40_000).cumsum()
    outcome = task_of(pd.DataFrame({"y": y}), horizon=4).fold(0).baseline("persistence")
    count, *_, inside, width = outcome.arrays["by_lead"][..., 0]
    np.testing.assert_allclose(inside / count, 0.9, atol=0.025)
    np.testing.assert_allclose(width / count, 2 * 1.645 * np.sqrt([1, 2, 3, 4]), rtol=0.07)


def test_the_band_follows_errors_that_the_window_does_not_show(task_of):
    """In the test period y stops following x, but moves just as much."""
    x, noise = np.random.default_rng(0).normal(size=(2, 6000))
    mixed = np.where(np.arange(6000) < 5100, 0.1, 0.4)
    frame = pd.DataFrame({"y": np.sqrt(1 - mixed**2) * x + mixed * noise, "x": x})
    assert task_of(frame, known="x", lead=1).fold(0).baseline("ridge").test["coverage"] > 0.78  # It was 0.32.


def test_the_band_is_wide_at_the_hours_that_have_lately_been_noisy(task_of, saved):
    """The noisy hours move round the clock, and have the same level as the others."""
    t = np.arange(6000)
    noisy = (t % 24 - t // 1200 * 6) % 24 < 6
    frame = pd.DataFrame({"y": np.random.default_rng(0).normal(0, np.where(noisy, 3, 0.5))})
    fold = task_of(frame, season=24, lookback=168, lead=1).fold(0)
    test = fold.preparation.predict(frame, saved(fold, "ridge"), REPLAY).query("5400 <= time < 6000")
    width, loud = test["y high"] - test["y low"], noisy[test["time"]]
    assert width[loud].mean() > 3 * width[~loud].mean()
    assert test["y observed"].between(test["y low"], test["y high"])[loud].mean() > 0.8


@pytest.mark.parametrize("name", ["persistence", "seasonal", "gru"])
def test_a_forecast_that_is_always_too_low_still_lies_in_its_interval(task_of, saved, name):
    frame = pd.DataFrame({"y": np.arange(600) + np.random.default_rng(0).normal(0, 0.05, 600)})
    fold = task_of(frame, season=12, horizon=3, interval=0.5).fold(0)
    made = fold.preparation.predict(frame, saved(fold, name), REPLAY)
    assert made["y"].between(made["y low"], made["y high"]).all()


def test_a_band_uses_no_value_from_after_its_origin(weather, task_of, saved):
    fold = task_of(weather(), horizon=5).fold(0)
    model = saved(fold, "ridge")
    replay = fold.preparation.predict(weather(), model, REPLAY)
    alone = fold.preparation.predict(weather()[:590], model, PredictOptions())
    same = replay[replay["origin"] == weather()["time"][589]]
    np.testing.assert_allclose(same[["y", "y low", "y high"]], alone[["y", "y low", "y high"]])


def test_quantiles_never_cross_and_are_scored_by_pinball_loss(task_of, saved):
    frame, levels = pd.DataFrame({"y": np.random.default_rng(0).gamma(2, size=6000)}), (0.02, 0.3, 0.5, 0.9)
    fold = task_of(frame, quantiles="0.9,0.02,0.5,0.3", lead=1).fold(0)
    test = fold.preparation.predict(frame, saved(fold, "ridge"), REPLAY).query("not seen").dropna()
    ordered = test[["y q0.02", "y low", "y q0.3", "y q0.5", "y q0.9", "y high"]]
    assert (np.diff(ordered) >= 0).all()
    losses = [mean_pinball_loss(test["y observed"], test[f"y q{q}"], alpha=q) for q in levels]
    assert fold.baseline("ridge").test["pinball"] == pytest.approx(np.mean(losses))
    np.testing.assert_allclose(
        [(test["y observed"] < test[f"y q{q}"]).mean() for q in levels], levels, atol=0.04
    )


@pytest.mark.parametrize(
    ("rows", "interval", "outer"), [(18, False, False), (19, True, False), (99, True, True)]
)
def test_a_level_is_given_only_if_ranks_can_set_it(weather, task_of, saved, rows, interval, outer):
    frame = weather()
    dates = {"validation_from": str(frame["time"][400]), "test_from": str(frame["time"][400 + rows])}
    fold = task_of(frame, quantiles=(0.5, 0.99), **dates).fold(0)
    forecast = fold.preparation.predict(frame, saved(fold, "ridge"), PredictOptions())
    given = forecast.iloc[0][["y", "y q0.5", "y low", "y high", "y q0.99"]].notna()
    assert given.tolist() == [True, True, interval, interval, outer]
    notes = " ".join(forecast.attrs["notes"])
    assert ("a 90% interval takes 19" in notes, "the quantile 0.99 takes 99" in notes) == (
        not interval,
        not outer,
    )
    assert np.isfinite(fold.baseline("ridge").test["coverage"]) == interval
