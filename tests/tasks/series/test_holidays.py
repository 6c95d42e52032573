import numpy as np
import pandas as pd
import pytest

import backthrough as bt
from backthrough.settings import PredictOptions

holidays = pytest.importorskip("holidays")


def table(times):
    return pd.DataFrame({"time": times, "y": np.random.default_rng(0).normal(100, 1, len(times))})


@pytest.mark.parametrize(
    ("step", "place", "counts"),
    [
        ("D", "de", {"2024-03-28": 0, "2024-03-29": 1, "2024-04-01": 1, "2024-01-06": 0}),
        ("D", "DE-by", {"2024-01-06": 1}),
        ("6h", "US", {"2024-07-03 18:00": 0, "2024-07-04": 1, "2024-07-04 18:00": 1, "2024-07-05": 0}),
        ("W-MON", "DE", {"2023-12-18": 0, "2023-12-25": 2}),
        ("MS", "DE", {"2023-03-01": 0, "2023-04-01": 2, "2024-03-01": 1, "2024-04-01": 1}),
        ("QE", "DE", {"2023-03-31": 1, "2024-03-31": 2, "2023-09-30": 0}),
        ("SMS", "US", {"2022-05-01": 0, "2022-05-15": 1, "2024-01-01": 1, "2024-01-15": 1}),
        ("SME", "US", {"2021-05-31": 1, "2021-06-15": 0, "2024-01-15": 2, "2024-01-31": 0}),
    ],
)
def test_a_row_counts_the_holidays_among_its_days(task_of, step, place, counts):
    times = pd.date_range(end="2024-12-31", periods=60 if step in ("MS", "QE") else 900, freq=step)
    panel = task_of(table(times), holidays=place, lookback=4).panel
    assert {day: panel.known[times.get_loc(pd.Timestamp(day)), 0] for day in counts} == counts


@pytest.mark.parametrize(
    ("step", "every"),
    [("D", "1w"), ("D", "1mo"), ("D", "1d"), ("3h", "6h"), ("6h", "1d"), ("6h", "1w"), ("6h", "1mo")],
)
def test_a_resampled_row_counts_the_holidays_of_its_readings(task_of, step, every):
    frame = table(pd.date_range("2019-01-03", "2022-12-20", freq=step))
    # A reading at midnight closes the day before.
    during = frame["time"] - pd.Timedelta(hours=int(step != "D"))
    frame["y"] = during.dt.date.map(holidays.country_holidays("DE", "BB").__contains__) + 1.0
    panel = task_of(frame, holidays="DE-BB", every=every, lookback=4).panel
    np.testing.assert_array_equal(panel.known[1:-1, 0] > 0, panel.truth[1:-1, 0] > 1)


@pytest.mark.parametrize(
    ("times", "note"),
    [
        (pd.date_range("1989-01-01", periods=1200), "No holidays of DE are known for 1989"),
        (pd.date_range("2020-01-05", periods=200, freq="W"), "that start on its date"),
        (pd.date_range("2020-01-05", periods=200, freq="h", tz="UTC").astype(str), "--timezone"),
        (pd.date_range("2020-01-05", periods=200, freq="h", tz="Europe/Berlin"), None),
    ],
)
def test_what_a_file_cannot_show_is_said(task_of, times, note):
    notes = [each for each in task_of(table(times), holidays="DE").notes if "holidays" in each]
    assert [note in each for each in notes] == [True] * bool(note)


def test_a_forecast_knows_of_a_holiday_after_the_file_ends(task_of, saved):
    frame = table(pd.date_range("2019-01-01", "2024-03-26"))
    frame["y"] -= 50 * task_of(frame, holidays="DE").panel.known[:, 0]
    fold = task_of(frame, holidays="DE", horizon=7).fold(0)
    found = fold.preparation.predict(frame, saved(fold, "ridge"), PredictOptions())
    np.testing.assert_allclose(found["y"], [100, 100, 50, 100, 100, 50, 100], atol=2)  # Easter


@pytest.mark.parametrize(
    ("place", "dated", "message"),
    [("Germany", True, "ISO code"), ("DE-XX", True, "regions are BB, BE"), ("DE", False, "needs dates")],
)
def test_refusals(weather, task_of, place, dated, message):
    with pytest.raises(bt.InputError, match=message):
        task_of(weather() if dated else weather().drop(columns="time"), holidays=place)
