"""Finding the time, in every form, and the grid that it lies on."""

import numpy as np
import pandas as pd
import pytest

from backthrough import InputError
from backthrough.tables import Grid, SeriesOptions, prepare_series
from backthrough.tables.times.durations import HOUR, MINUTE

HOURS = pd.date_range("2024-03-12 20:00", periods=60, freq="h", unit="us")
Y = np.arange(60) ** 1.5


def series_of(columns, y=Y, **options):
    found = prepare_series(pd.DataFrame({**columns, "y": y}), SeriesOptions(target=("y",), **options))
    return found.series[0]


def written(form, times=HOURS):
    return times.strftime(form).tolist()


FORMS = [
    "%Y-%m-%dT%H:%M:%S", "%Y/%m/%d %H:%M", "%d.%m.%Y %H:%M:%S", "%d/%m/%y %H:%M", "%m/%d/%Y %I:%M %p",
    "%d %b %Y %H:%M", "%d-%b-%y %H:%M", "%B %d, %Y %I %p", "%a %b %d %H:%M:%S %Y", "%Y%m%d %H:%M",
    "%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%dT%H%M%S", "%Y-%m-%d %H", "%Y-%m-%d %H:%M:%S.%f", "%d. März %Y %H:%M",
    "%Y年%m月%d日 %H:%M", "%Y%m%d:%H%M",
]  # fmt: skip
PARTS = {"Year": HOURS.year, "Month": HOURS.month, "Day": HOURS.day}
LAYOUTS = {form: {"date": written(form)} for form in FORMS} | {
    "typed": {"when": HOURS},
    "intervals": {"MTU": written("%d.%m.%Y %H:00 - %d.%m.%Y %H:59")},
    "date and time": {"Date": written("%d/%m/%Y"), "Time": written("%H:%M:%S")},
    "date and time with dots": {"Date": written("%d/%m/%Y"), "Time": written("%H.%M.%S")},
    "start and end": {"Datum": written("%d.%m.%Y"), "Anfang": written("%H:00"), "Ende": written("%H:59")},
    "date and hour": {"dteday": written("%Y-%m-%d"), "hr": HOURS.hour},
    "date and 1330": {"date": written("%Y%m%d"), "time": HOURS.hour * 100},
    "hour ending 24": {
        "date": written("%Y-%m-%d", HOURS - pd.Timedelta("1h")),
        "HE": (HOURS.hour - 1) % 24 + 1,
    },
    "parts": {"No": range(60), **PARTS, "Hour": HOURS.hour},
    "month by name": {**PARTS, "Month": written("%B"), "Hour": HOURS.hour},
    "buoy": {"YY": 24, "MM": HOURS.month, "DD": HOURS.day, "hh": HOURS.hour, "mm": 0},
    "day of year": {"year": 2024, "doy": HOURS.day_of_year, "hour": HOURS.hour},
    "unix seconds": {"timestamp": HOURS.asi8 // 10**6},
    "unix milliseconds": {"time": HOURS.asi8 // 1000},
    "spreadsheet serial": {"time": ((HOURS - pd.Timestamp("1899-12-30")) / pd.Timedelta("1D")).round(6)},
    "beside another date": {"issued": "2024-01-01", "valid": written("%Y-%m-%d %H:%M")},
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_time_is_found_without_flags(name):
    series = series_of(LAYOUTS[name])
    assert series.times.equals(HOURS)
    np.testing.assert_array_equal(series.values, Y[:, None])


def test_time_names_other_columns():
    assert series_of({"d": written("%Y-%m-%d"), "slot": HOURS.hour}, time=("d", "slot")).times.equals(HOURS)
    parts = {"a": 2024, "b": HOURS.month, "c": HOURS.day, "d": HOURS.hour}
    assert series_of(parts, time=("a", "b", "c", "d")).times.equals(HOURS)
    halves = pd.date_range("2024-03-12 00:30", periods=60, freq="30min", unit="us")
    periods = {"d": ["2024-03-12"] * 48 + ["2024-03-13"] * 12, "period": np.arange(60) % 48 + 1}
    assert series_of(periods, time=("d", "period")).times.equals(halves)


def test_an_unknown_form_is_refused_until_it_is_given():
    columns = {"time": written("%Hh %d_%m_%Y")}
    with pytest.raises(InputError, match=r"row 1, column 'time'.*--dates"):
        series_of(columns)
    assert series_of(columns, dates="%Hh %d_%m_%Y").times.equals(HOURS)
    assert series_of(columns, time=("none",)).grid == Grid("rows")


def test_day_and_month_that_are_truly_ambiguous_need_the_flag():
    columns, y = {"date": [f"{n:02}/01/2024" for n in range(1, 13)]}, Y[:12]
    with pytest.raises(InputError, match="--dates day-first or --dates month-first"):
        series_of(columns, y)
    assert series_of(columns, y, dates="day-first").times[-1] == pd.Timestamp("2024-01-12")
    assert series_of(columns, y, dates="month-first").times[-1] == pd.Timestamp("2024-12-01")


@pytest.mark.parametrize("form", ["%d/%m/%Y %H:%M", "%m/%d/%Y %H:%M", "%d/%m/%y %H:%M"])
@pytest.mark.parametrize("step", ["h", "MS"])
def test_even_spacing_settles_day_and_month(form, step):
    times = pd.date_range("2019-02-01", periods=60, freq=step, unit="us")
    assert series_of({"date": written(form, times)}).times.equals(times)


def test_a_file_that_mixes_the_two_orders_is_refused():
    days = pd.date_range("2024-01-01", periods=60)
    with pytest.raises(InputError, match="no readable time"):
        series_of({"date": written("%d/%m/%Y", days[:31]) + written("%m/%d/%Y", days[31:])})


@pytest.mark.parametrize(
    ("step", "form", "season"),
    [
        ("10min", "%Y-%m-%d %H:%M", 144),
        ("D", "%Y-%m-%d", 7),
        ("B", "%Y-%m-%d", 5),
        ("W", "%Y-%m-%d", 52),
        ("28D", "%Y-%m-%d", 13),
        ("MS", "%Y-%m", 12),
        ("MS", "%b-%y", 12),
        ("MS", "%Y%m", 12),
        ("ME", "%Y-%m-%d", 12),
        ("QE", "%Y-%m-%d", 4),
        ("YS", "%Y", None),
    ],
)
def test_calendar_steps_have_no_gaps_and_go_on_into_the_future(step, form, season):
    times = pd.date_range("1999-01-01", periods=65, freq=step, unit="us")
    series = series_of({"date": written(form, times[:60])})
    assert series.observed.all()
    assert series.extended(5).times.equals(times)
    assert series.grid.season == season


@pytest.mark.parametrize("first", [622, 1598, 1797, 2298])
def test_years_in_parts_reach_beyond_nanosecond_times(first):
    months = np.datetime64(f"{first:04}-01") + np.arange(60)
    series = series_of({"year": first + np.arange(60) // 12, "month": np.arange(60) % 12 + 1})
    np.testing.assert_array_equal(series.times, months)


def test_a_typed_column_keeps_its_zone_for_the_future():
    local = pd.date_range("2024-03-28 00:00", periods=120, freq="h", tz="Europe/Berlin", unit="us")
    assert series_of({"time": local[:60]}).extended(60).clock.equals(local.tz_localize(None))


def test_quarters_by_name():
    quarters = pd.period_range("2001Q1", periods=60, freq="Q")
    for column in (quarters, quarters.astype(str), quarters.strftime("Q%q %Y")):
        assert series_of({"period": column}).times.tolist() == quarters.to_timestamp().tolist()


@pytest.mark.parametrize("name", ["step", "t", "Time (s)"])
@pytest.mark.parametrize("step", [1, 5, 0.1, 1 / 256])
def test_numbered_steps(name, step):
    numbers = np.round(10 + np.arange(61) * step, 4)
    series = series_of({name: np.delete(numbers, 30)})
    np.testing.assert_allclose(series.times, numbers, atol=2e-4)
    assert np.flatnonzero(~series.observed).tolist() == [30]


def test_a_temperature_called_t_is_not_the_time():
    series = series_of({"T": np.sin(np.arange(60) / 3).round(1)})
    assert (series.grid, series.clock, series.values.shape) == (Grid("rows"), None, (60, 2))


def test_a_clock_alone_runs_past_midnight():
    assert series_of({"time": written("%H:%M")}).values[:, 0].tolist() == Y.tolist()


@pytest.mark.parametrize(
    "order", [np.arange(60)[::-1], np.random.default_rng(0).permutation(60), [*range(60), 3, 4]]
)
def test_the_order_of_rows_and_exact_duplicates_do_not_matter(order):
    assert series_of({"time": HOURS[order]}, Y[order]).values[:, 0].tolist() == Y.tolist()


def test_rows_with_one_time_and_other_values_are_averaged():
    assert series_of({"time": HOURS[[*range(60), 4]]}, [*Y, 10]).values[4, 0] == (8 + 10) / 2


@pytest.mark.parametrize("start", ["2024-03-09 12:00", "2024-11-02 12:00"])
@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize("style", ["offset", "abbreviation", "column", "typed", "bare", "named"])
def test_a_clock_change_is_neither_a_gap_nor_a_duplicate(start, direction, style):
    local = pd.date_range(start, periods=60, freq="h", tz="America/Chicago", unit="us")
    bare = written("%Y-%m-%d %H:%M", local)
    columns = {
        "offset": {"time": local.astype(str)},
        "abbreviation": {"time": written("%m/%d/%Y %H:%M %Z", local)},
        "column": {"time": bare, "tz_cd": written("%Z", local)},
        "typed": {"time": local},
    }.get(style, {"time": bare})
    options = {"timezone": "America/Chicago"} if style == "named" else {}
    series = series_of({k: v[::direction] for k, v in columns.items()}, Y[::direction], **options)
    assert series.values[:, 0].tolist() == Y.tolist()
    assert series.clock.equals(local.tz_localize(None))
    assert series.times.tolist() == (local.tz_localize(None) if style == "bare" else local).tolist()


def test_local_midnights_are_a_day_apart_across_a_clock_change():
    days = pd.date_range("2024-03-01", periods=60, tz="Europe/Berlin", unit="us")
    assert series_of({"time": days.astype(str)}).times.equals(days.tz_localize(None))


def test_jitter_is_snapped_and_an_irregular_file_is_refused():
    seconds = pd.to_timedelta(np.random.default_rng(0).integers(-40, 40, 60), "s")
    assert series_of({"time": HOURS + seconds}).times.equals(HOURS)
    with pytest.raises(InputError, match=r"not evenly spaced.*--every 2h"):
        series_of({"time": HOURS + seconds * 45})


@pytest.mark.parametrize(
    ("grid", "duration", "steps"),
    [
        (Grid("time", HOUR), "120h", 120),
        (Grid("time", HOUR), "5 days", 120),
        (Grid("time", 15 * MINUTE), "1h30min", 6),
        (Grid("time", 15 * MINUTE), "0.5H", 2),
        (Grid("time", 15 * MINUTE), "30m", 2),
        (Grid("business days"), "2w", 10),
        (Grid("months", 3), "2y", 8),
        (Grid("months"), "6m", 6),
        (Grid("number", 5), 48, 48),
    ],
)
def test_durations(grid, duration, steps):
    assert grid.steps(duration) == steps
    assert grid.steps(grid.span(steps)) == steps


@pytest.mark.parametrize(
    ("grid", "duration", "message"),
    [
        (Grid("time", HOUR), "100min", "not a whole number of steps .* Try 2h"),
        (Grid("time", HOUR), "0", "at least one step"),
        (Grid("time", HOUR), "-3h", "not a duration"),
        (Grid("time", HOUR), "1mo", "cannot be counted"),
        (Grid("rows"), "12h", "Give a number of steps"),
    ],
)
def test_durations_that_do_not_fit(grid, duration, message):
    with pytest.raises(InputError, match=f"--lead .*{message}"):
        grid.steps(duration, "--lead")
