"""From a table to series: resampling, gaps, columns, many series, and doing it again for a new file."""

import json

import msgspec
import numpy as np
import pandas as pd
import pytest

from backthrough import InputError
from backthrough.tables import Recipe, SeriesOptions, prepare_like, prepare_series


def readings(rows=200, step="h", start="2024-01-01"):
    rng = np.random.default_rng(0)
    times = pd.date_range(start, periods=rows, freq=step, unit="us")
    return pd.DataFrame({"time": times, "y": rng.normal(size=rows), "rain": rng.random(rows)})


def prepared(frame, **options):
    return prepare_series(frame, SeriesOptions(**{"target": ("y",)} | options))


def note(found, words):
    (match,) = (note for note in found.notes if words in note)
    return match


@pytest.mark.parametrize(
    ("step", "every", "rule"),
    [("10min", "1h", "h"), ("10min", "3", "30min"), ("h", "1d", "D"), ("D", "1w", "W"), ("D", "1mo", "ME")],
)
def test_resampling_agrees_with_pandas(step, every, rule):
    frame = readings(400, step)
    (series,) = prepared(frame, every=every, sum=("rain",)).series
    expected = frame.resample(rule, on="time", closed="right", label="right").agg(
        {"y": "mean", "rain": "sum"}
    )
    assert series.times.equals(expected.index)
    np.testing.assert_allclose(series.values[1:-1], expected[1:-1])


def test_resampling_never_looks_ahead():
    frame = readings(200, "10min")
    moment = pd.Timestamp("2024-01-02 03:00")
    changed = frame.assign(y=frame["y"].where(frame["time"] <= moment, 50))
    before, after = (prepared(each, every="1h").series[0] for each in (frame, changed))
    assert (before.values[:, 0] == after.values[:, 0]).tolist() == (before.times <= moment).tolist()


def test_an_incomplete_total_or_last_step_is_not_observed():
    frame = readings(27, "10min", "2024-01-01 00:10").drop(8)
    (series,) = prepared(frame, every="1h", sum=("rain",), inputs=("rain",)).series
    assert series.observed[:, 0].tolist() == [True, True, True, True, False]
    assert series.observed[:, 1].tolist() == [True, False, True, True, False]


def test_daily_totals_follow_the_wall_clock():
    times = pd.date_range("2024-03-01 01:00", "2024-11-10", freq="h", tz="Europe/Berlin")
    (series,) = prepared(pd.DataFrame({"time": times.astype(str), "y": 1.0}), every="1d", sum=("y",)).series
    totals = pd.Series(series.values[:, 0], series.times)
    assert series.observed.all()
    assert totals[totals != 24].to_dict() == {pd.Timestamp("2024-04-01"): 23, pd.Timestamp("2024-10-28"): 25}


def test_events_are_totalled_even_when_they_look_alike():
    frame = pd.DataFrame({"date": np.repeat(pd.date_range("2024-01-01", periods=30), 3), "y": [1, 1, 5] * 30})
    assert (prepared(frame, every="1d", sum=("y",)).series[0].values == 7).all()


def test_gaps_are_filled_from_the_past_and_only_so_far():
    frame = readings()
    frame.loc[10:11, "rain"] = frame.loc[20, "y"] = np.nan
    found = prepared(frame.drop(range(50, 55)))
    (series,) = found.series
    expected = frame.set_index("time").mask(
        frame.set_index("time").index.isin(frame["time"][50:55])[:, None] | np.zeros((200, 2), bool)
    )
    np.testing.assert_array_equal(series.values, expected.ffill(limit=3))
    np.testing.assert_array_equal(series.observed, expected.notna())
    assert "for 5 steps, in 1 gap" in note(found, "No row exists")
    assert "4 in 'y', 5 in 'rain'" in note(found, "Carried")
    assert "2 in 'y', 2 in 'rain'" in note(found, "Missing for longer")


def test_an_input_with_long_gaps_is_held_and_flagged():
    frame = readings()
    frame.loc[40:59, "rain"] = np.nan
    found = prepared(frame)
    assert found.recipe.columns == ("y", "rain", "rain is stale")
    np.testing.assert_array_equal(found.series[0].values[:, 1], frame["rain"].ffill())
    assert np.flatnonzero(found.series[0].values[:, 2]).tolist() == list(range(43, 60))


def test_without_a_time_column_a_row_of_empty_cells_is_a_step(saved):
    (series,) = prepared(saved("y,x\n1,5\n,\n3,4\n\n4,9\n")).series
    assert series.observed[:, 0].tolist() == [True, False, True, True]


def cluttered():
    return readings().assign(
        site=7,
        record=range(200),
        spare=[1.0, 2.0] + [np.nan] * 198,
        remark=[f"note {n}" for n in range(200)],
        y_flag=["P", "A"] * 100,
        issued="2023-12-31",
        sky=["Clear", "rain", "clear ", "snow"] * 50,
        holiday=["x", None, None, None] * 50,
        door=[True, False] * 100,
    )


def test_columns_are_encoded_or_set_aside_and_each_is_named():
    found = prepared(cluttered())
    assert found.recipe.inputs == ("rain", "sky = clear", "sky = rain", "sky = snow", "holiday = x", "door")
    assert found.series[0].values[:3, 2:].tolist() == [[1, 0, 0, 1, 1], [0, 1, 0, 0, 0], [1, 0, 0, 0, 1]]
    reasons = {"site": "constant", "record": "counters", "spare": "mostly empty", "remark": "free text"}
    for name, reason in (reasons | {"y_flag": "quality flags", "issued": "other dates"}).items():
        assert repr(name) in note(found, f"as {reason}")


def test_named_inputs_are_kept_and_the_target_always_is():
    assert prepared(cluttered(), inputs=("RECORD",), known=("site",)).recipe.columns == (
        "y",
        "record",
        "site",
    )


def test_later_values_do_not_change_the_recipe():
    frame = cluttered()
    changed = frame.copy()
    changed.loc[140:, ["site", "record", "spare"]] = np.random.default_rng(1).integers(0, 50, (60, 3))
    changed.loc[140:, ["sky", "rain"]] = ["hail", np.nan]
    assert prepared(changed).recipe == prepared(frame).recipe


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": ("sky",)}, r"must hold numbers, but 'Clear' \(row 1, column 'sky'\)"),
        ({"known": ("y",)}, "both --target and --known"),
        ({"inputs": ("remark",)}, r"'remark' \(--inputs\) cannot be an input"),
        ({"sum": ("rain",)}, "Add --every"),
        ({"every": "10min"}, "finer than the data"),
        ({"timezone": "Mars/Olympus"}, "is unknown"),
        ({"dates": "european"}, "--dates must be"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(InputError, match=message):
        prepared(cluttered(), **options)


def test_many_series_are_sorted_naturally_and_never_fill_each_other():
    second = readings(50, start="2024-01-02")
    second.loc[0, "rain"] = np.nan
    frame = pd.concat([second.assign(site="S10"), readings().assign(site="S2")]).sample(
        frac=1, random_state=0
    )
    with pytest.raises(InputError, match="add --id 'site'"):
        prepared(frame)
    first, last = prepared(frame, id="site").series
    assert (first.id, len(first), last.id) == ("S2", 200, "S10")
    np.testing.assert_array_equal(last.values, second[["y", "rain"]])


def test_missing_codes_spare_the_time():
    frame = pd.DataFrame({"step": range(30), "y": [2.0, 0, 3] * 10})
    (series,) = prepared(frame, missing=("0",)).series
    assert (len(series), series.observed.sum()) == (30, 20)


def test_a_short_new_file_is_prepared_as_the_training_file_was(saved):
    frame = cluttered().assign(
        time=pd.date_range("2023-12-25", periods=200, freq="h").strftime("%m/%d/%Y %H:%M")
    )
    frame.loc[[5, 6, 197], "rain"] = 999
    frame.loc[196, "y"] = -200
    found = prepared(frame, missing=(-200,))
    recipe = msgspec.convert(json.loads(msgspec.json.encode(found.recipe)), Recipe)
    assert recipe == found.recipe
    # Five rows of 01/02/2024, in other columns' order and case, without what was set aside.
    tail = frame[-5:].drop(columns=["remark", "spare"]).iloc[:, ::-1].rename(columns=str.upper)
    (series,) = prepare_like(saved(tail.to_csv(index=False, sep=";", decimal=",")), recipe).series
    np.testing.assert_array_equal(series.values, found.series[0].values[-5:])
    assert series.times.equals(found.series[0].times[-5:])


def test_future_rows_supply_the_known_inputs():
    frame = readings(240, "10min", "2024-01-01 00:10")
    recipe = prepared(frame, known=("rain",), every="1h").recipe
    frame.loc[200:, "y"] = np.nan  # two readings into an hour
    (series,) = prepare_like(frame[180:], recipe).series
    assert series.observed[:, 0].tolist() == [True] * 3 + [False] * 7
    np.testing.assert_allclose(
        series.values[:, 1], frame["rain"][180:].to_numpy().reshape(-1, 6).mean(axis=1)
    )


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (readings().rename(columns={"rain": "rainfall"}), "no column 'rain'.*Did you mean 'rainfall'"),
        (readings().drop(columns="time"), "no column 'time'"),
        (readings(step="10min"), "come every 10min, but the run was trained on rows every 1h"),
        (readings().assign(rain="wet"), "must hold numbers"),
    ],
)
def test_a_new_file_that_does_not_fit_is_refused(frame, message):
    with pytest.raises(InputError, match=message):
        prepare_like(frame, prepared(readings()).recipe)


def test_the_raw_jena_download(data):
    found = prepared(data / "series/jena_raw_2017b.zip", target=("T (degC)",), every="1h")
    raw = pd.read_csv(data / "series/jena_raw_2017b.zip", encoding="latin-1", index_col=0)
    counts = (raw == -9999).sum()
    assert counts.any()
    assert all(f"{count} in {name!r}" in note(found, "-9999") for name, count in counts[counts > 0].items())
    hourly = raw.mask(raw == -9999).groupby(np.arange(len(raw)) // 6).mean().ffill()
    np.testing.assert_allclose(found.series[0].values, hourly[list(found.recipe.columns)], atol=1e-9)
    assert found.series[0].times[-1] == pd.Timestamp("2018-01-01")


def test_the_raw_usgs_download(data):
    found = prepared(data / "series/river_usgs_raw.txt", target=("07_00065",))
    raw = pd.read_csv(data / "series/river_usgs_raw.txt", sep="\t", comment="#")[1:]
    (series,) = found.series
    observed = series.observed[:, 0]
    assert series.values[observed, 0].tolist() == raw["07_00065"].astype(float).tolist()
    assert series.clock[observed].tolist() == pd.to_datetime(raw["datetime"]).tolist()
    assert len(series) == len(raw) + 4  # an hour in February; the change to summer time adds none


@pytest.mark.parametrize(("reach", "kept"), [(120, True), (70, True), (10, False)])
def test_a_short_new_file_keeps_a_code_that_is_within_reach_of_the_training_values(reach, kept):
    days = pd.date_range("2024-01-01", periods=200)
    frame = pd.DataFrame({"date": days, "y": np.random.default_rng(0).uniform(-reach, reach, 200)})
    recipe = prepare_series(frame, SeriesOptions(target="y")).recipe
    recipe = msgspec.json.decode(msgspec.json.encode(recipe), type=Recipe)
    new = pd.DataFrame({"date": days[:6], "y": [3, -99, 5, -9999, 4, 2]})
    (series,) = prepare_like(new, recipe).series
    assert series.values[:, 0].tolist() == [3, -99 if kept else 3, 5, 5, 4, 2]
