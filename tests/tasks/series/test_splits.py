import numpy as np
import pandas as pd
import pytest

from backthrough import InputError


def test_no_target_crosses_a_boundary(weather, task_of):
    parts = task_of(weather(1000), horizon=6).splits[0].parts
    assert list(parts.training) == list(range(23, 700 - 6))
    assert list(parts.validation) == list(range(699, 850 - 6))
    assert list(parts.test) == list(range(849, 1000 - 6))


def test_dates_set_the_periods(weather, task_of):
    task = task_of(weather(), validation_from="2024-01-15", test_from="2024-01-20 12:00")
    parts = task.splits[0].parts
    assert task.panel.times[parts.validation[0] + 3] == pd.Timestamp("2024-01-15")
    assert task.panel.times[parts.test[0] + 3] == pd.Timestamp("2024-01-20 12:00")
    assert "from 2024-01-20 12:00" in " ".join(task.notes)


def test_folds_tile_the_test_period_and_train_on_their_past(weather, task_of):
    parts = [split.parts for split in task_of(weather(1000), folds=3).splits]
    assert list(np.concatenate([part.test for part in parts]) + 3) == list(range(850, 1000))
    assert [part.training[-1] + 3 for part in parts] == [699, 749, 799]
    assert all(part.validation[-1] + 1 == part.test[0] for part in parts)


def test_a_filled_target_is_neither_a_truth_nor_an_origin(weather, task_of):
    frame = weather()
    frame.loc[560, "y"] = np.nan
    fold = task_of(frame, horizon=3).fold(0)
    assert 560 not in fold.test.origins
    assert {559, 561} <= set(fold.test.origins)
    assert np.isnan(fold.test.truth).sum() == 3


def test_series_on_one_calendar_are_cut_at_one_time(weather, task_of):
    frame = pd.concat([weather().assign(site="a"), weather(seed=1)[200:].assign(site="b")])
    task = task_of(frame, id="site")
    times, parts = task.panel.times, task.splits[0].parts
    assert times[parts.training].max() < times[parts.validation].min()
    assert set(task.panel.series_of[parts.test]) == {0, 1}
    for origins in (parts.training, parts.test):
        assert (task.panel.series_of[origins - 23] == task.panel.series_of[origins + 3]).all()


def test_series_that_never_overlap_are_each_cut_on_their_own(weather, task_of):
    task = task_of(weather(900).assign(trial=np.repeat(["a", "b", "c"], 300)), id="trial")
    assert list(task.cuts.test - task.panel.starts) == [255] * 3


def test_a_series_that_starts_after_training_is_left_out_by_name(weather, task_of):
    frames = [
        weather(seed=i)[start:].assign(site=name) for i, (name, start) in enumerate([("a", 0), ("b", 0)])
    ]
    task = task_of(pd.concat([*frames, weather()[520:].assign(site="late")]), id="site")
    assert task.fold(0).preparation.ids == ("a", "b")
    assert any("'late'" in note and "no training window" in note for note in task.notes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lookback": "700h"}, "longer than the data, which has 600 rows"),
        ({"lookback": 500, "season": 450}, "training period gives 0 windows.*Shorten --lookback"),
        ({"test_from": "2024-01-25 22:00"}, "test period gives 2 windows.*Move --validation-from"),
        ({"lead": 0}, "--no-history"),
        ({"quantiles": "0.5,90"}, "--quantiles must be between 0 and 1"),
        ({"static": "x"}, "needs --id"),
        ({"history": False, "inputs": []}, "needs other columns"),
        ({"horizon": 10**9}, "limit is 2,000"),
        ({"lead": 10**11}, "longer than the data"),
        ({"test_from": "2030-01-01"}, "test period is empty.*2024-01-01 to 2024-01-25 23:00"),
        ({"validation_from": "2024-01-20", "test_from": "2024-01-10"}, "must be earlier"),
        ({"folds": 10**9}, "--folds"),
        ({"horizon": 2, "lead": 2}, "not both"),
        ({"lead": None}, "how far ahead"),
        ({"interval": 90}, "between 0 and 1"),
        ({"target": "yy"}, "Did you mean 'y'"),
    ],
)
def test_refusals_name_the_cause(weather, task_of, options, message):
    with pytest.raises(InputError, match=message):
        task_of(weather(), **options)


def test_a_column_that_empties_the_test_period_is_named(weather, task_of):
    frame = weather()
    frame.loc[450:, "x"] = np.nan
    with pytest.raises(InputError, match=r"test period.*in 'x'.*--inputs"):
        task_of(frame)


def test_a_short_period_rolls_its_origin_and_scores_only_its_own_rows(weather, task_of):
    task = task_of(weather(), horizon=100)
    fold = task.fold(0)
    assert list(fold.validation.origins) == list(range(419, 509))
    assert list(fold.validation.observed.sum(axis=(1, 2))) == list(range(90, 0, -1))
    assert any("origin rolls" in note for note in task.notes)


def test_a_rolling_test_gives_each_lead_an_equal_say(task_of):
    outcome = (
        task_of(pd.DataFrame({"y": np.arange(60.0)}), lookback=4, horizon=9).fold(0).baseline("persistence")
    )
    by_series = outcome.arrays["by_series"][1] / outcome.arrays["by_series"][0]
    assert [outcome.score.value, outcome.test["mae"], outcome.test["mase"], *by_series] == pytest.approx(
        [5] * 4
    )


def test_twenty_rows_are_enough_for_three_periods(task_of):
    parts = task_of(pd.DataFrame({"y": np.arange(20.0) ** 2}), lookback=4, horizon=3).splits[0].parts
    assert [len(each) for each in (parts.training, parts.validation, parts.test)] == [10, 4, 4]


def test_a_target_that_is_constant_in_every_series_is_refused(weather, task_of):
    frame = pd.concat([weather(100).assign(site=site, y=site) for site in range(3)])
    with pytest.raises(InputError, match=r"does not change within any series.*compare sequences"):
        task_of(frame, id="site")


def test_a_season_that_outlasts_the_data_gives_no_baseline(task_of, cases):
    task = task_of(cases / "season_longer_than_data.csv", target="accel", lookback="2s", horizon="200ms")
    assert "seasonal" not in task.baselines
    assert any("no seasonal baseline" in note for note in task.notes)
