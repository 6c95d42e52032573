import numpy as np
import pandas as pd
import pytest

import backthrough as bt
from backthrough.settings import PredictOptions

pytest.importorskip("holidays")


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
    ],
)
def test_a_row_counts_the_holidays_among_its_days(task_of, step, place, counts):
    times = pd.date_range(end="2024-12-31", periods=60 if step in ("MS", "QE") else 900, freq=step)
    panel = task_of(table(times), holidays=place, lookback=4).panel
    assert {day: panel.known[times.get_loc(pd.Timestamp(day)), 0] for day in counts} == counts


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
