"""Each kind of calendar, layout and number is read in other spellings too."""

import json

import msgspec
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backthrough import InputError
from backthrough.settings import PredictOptions
from backthrough.tables import (
    Grid,
    ReadOptions,
    Recipe,
    SeriesOptions,
    load_table,
    prepare_like,
    prepare_series,
)
from backthrough.tasks.series.layout import WindowLayout
from backthrough.tasks.series.new_file import choose_origins, read_panel

N = 120
Y = (1000 + np.arange(N + 1) * 37 % 101 * 12.5)[:N]


def span(start, step, keep=lambda times: times == times):
    times = pd.date_range(start, periods=1500 if step in ("h", "D", "30min") else N + 1, freq=step, unit="us")
    return times[keep(times)][: N + 1]


def form(pattern, name="date"):
    return lambda times: {name: times.strftime(pattern)}


def quarters(pattern):
    return lambda times: {"Period": times.to_period("Q").strftime(pattern)}


def swapped(times):
    return {"date": np.where(times.day <= 12, times.strftime("%Y-%d-%m"), times.strftime("%d/%m/%Y"))}


def typical(times):
    return {
        "Year": np.array([1987, 2004, 1991, 1979])[times.month % 4],
        "Month": times.month,
        "Day": times.day,
    }


def epidemic_weeks(times):
    middle = times + pd.Timedelta("3D")
    return {"MMWR Year": middle.year, "MMWR Week": (middle.day_of_year - 1) // 7 + 1}


DAYS, WEEKS, QUARTERS = span("2023-01-01", "D"), span("2019-06-03", "W-MON"), span("1985-01-01", "QS")
ISO = form("%Y-%m-%d %H:%M")
# Each calendar has one time more than its file, which is the first to be forecast.
CALENDARS = {
    "days": (DAYS, ISO),
    "narrow spaces": (
        span("2023-01-01", "h"),
        lambda t: {"at": [f"{x:%b %d, %Y %I:%M}\u202f{x:%p}" for x in t]},
    ),
    "short years over 1969": (span("1964-01-01", "MS"), form("%b-%y")),
    "short years before 1969": (span("1948-11-01", "D"), form("%d.%m.%y")),
    "short years in parts": (span("1962-01-01", "MS"), lambda t: {"yr": t.year % 100, "mo": t.month}),
    "half swapped": (DAYS, swapped),
    "half swapped and saved again": (
        DAYS,
        lambda t: {"date": [x.strftime("%Y-%d-%m" if x.day < 13 else "%F") for x in t]},
    ),
    "2019-W23": (WEEKS, form("%G-W%V")),
    "Week 23, 2019": (WEEKS, form("Week %V, %G")),
    "KW 23/2019": (WEEKS, form("KW %V/%G", "Woche")),
    "201923": (WEEKS, form("%G%V", "yearweek")),
    "2019-23": (WEEKS, form("%G-%V", "period")),
    "2019 and W23": (WEEKS, lambda t: form("%G", "year")(t) | form("W%V", "wk")(t)),
    "weeks from Sunday": (span("2013-06-02", "W-SUN"), epidemic_weeks),
    "FY1985 Q1": (QUARTERS, quarters("FY%Y Q%q")),
    "1Q85": (QUARTERS, quarters("%qQ%y")),
    "1985 and Q1": (QUARTERS, lambda t: {"Fiscal Year": t.year, "Quarter": [f"Q{n}" for n in t.quarter]}),
    "H1 1960": (span("1960-01-01", "6MS"), lambda t: {"half": [f"H{x.month // 6 + 1} {x.year}" for x in t]}),
    "1900/01": (span("1900-01-01", "YS"), lambda t: {"Year": [f"{y}/{(y + 1) % 100:02}" for y in t.year]}),
    "fiscal years from April": (
        span("2009-04-01", "MS"),
        lambda t: {"FY": t.year + (t.month > 3), "Month": t.strftime("%b")},
    ),
    "15th and last": (span("2015-01-15", "SME"), form("%m/%d/%Y")),
    "dekads": (span("2019-01-01", "D", lambda t: t.day.isin([1, 11, 21])), form("%Y%m%d")),
    "typical year in parts": (span("2001-01-01", "D"), typical),
    "typical winter": (span("2001-11-01", "D"), lambda t: {"date": pd.to_datetime(pd.DataFrame(typical(t)))}),
    "never on Sunday": (span("2023-01-02", "D", lambda t: t.day_of_week < 6), form("%d %b %Y")),
    "three days a week": (span("2023-01-02", "D", lambda t: t.day_of_week.isin([0, 2, 4])), ISO),
    "mornings": (
        span("2023-03-01 00:30", "h", lambda t: t.hour.isin([9, 10, 11, 12]) & (t.day_of_week < 5)),
        ISO,
    ),
    "short Saturdays": (
        span(
            "2023-03-06",
            "h",
            lambda t: (t.hour >= 9) & (t.hour < np.array([14] * 5 + [11, 0])[t.day_of_week]),
        ),
        ISO,
    ),
    "1330 under any name": (
        span("2023-03-06", "30min"),
        lambda t: form("%F")(t) | {"slot": t.hour * 100 + t.minute},
    ),
}
NUMBERS = {
    "plain": lambda n, y: y,
    "accounting": lambda n, y: f" $ {y:,.2f} ",
    "euros": lambda n, y: f"{y:.2f} €".replace(".", ","),
    "flags": lambda n, y: f"{y}{['', ' p', '', '*', ' (e)'][n % 5]}",
    "thousands": lambda n, y: f"{y / 1000:.4f}K" if n % 3 else y,
}
LAYOUTS = {
    "plain": lambda text, mark: text,
    "title": lambda text, mark: "Made-up figures\n\n" + text,
    "long preamble": lambda text, mark: "".join(f"setting {n} is on\n" for n in range(450)) + text,
    "second table": lambda text, mark: text + f"\nSummary\nkind{mark}size\nmean{mark}3.5\nmost{mark}7\n",
}


def csv(frame, mark=",", **more):
    return frame.to_csv(index=False, sep=mark, lineterminator="\n", **more)


def prepared(data, **options):
    return prepare_series(data, SeriesOptions(**{"target": "y"} | options))


def check(series, times, y=Y):
    assert series.extended(1).times.tolist() == times.tolist()
    assert series.observed[:, 0].all()
    np.testing.assert_allclose(series.values[:, 0], y, rtol=1e-12)


def frame_of(calendar):
    times, write = CALENDARS[calendar]
    return pd.DataFrame(write(times[:N])).assign(y=Y)


@pytest.mark.parametrize("calendar", CALENDARS)
def test_calendars(saved, calendar):
    found = prepared(saved(csv(frame_of(calendar))))
    check(found.series[0], CALENDARS[calendar][0])
    assert msgspec.convert(json.loads(msgspec.json.encode(found.recipe)), Recipe) == found.recipe


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(
    *map(st.sampled_from, (list(CALENDARS), list(NUMBERS), list(LAYOUTS), ",;\t|", (1, -1))),
    st.sampled_from([(), ("shop",), ("shop", "item")]),
    st.booleans(),
)
def test_a_known_series_is_read_back_exactly_or_refused(
    tmp_path_factory, calendar, numbers, layout, mark, way, ids, wide
):
    frame = frame_of(calendar).assign(y=[NUMBERS[numbers](n, y) for n, y in enumerate(Y)])[::way]
    if wide := wide and frame.shape[1] == 2:  # Only a time in one column can become the names.
        frame = pd.DataFrame([frame["y"].tolist()], columns=frame.iloc[:, 0].tolist())
    frame = pd.concat([frame.assign(**dict.fromkeys(ids, name)) for name in "ab"[: 1 + bool(ids)]])
    path = tmp_path_factory.getbasetemp() / "known.txt"
    path.write_text(LAYOUTS[layout](csv(frame, mark), mark), encoding="utf-8")
    try:
        found = prepared(path, id=ids, wide=wide)
    except InputError as refusal:
        assert layout != "plain" and "--" in str(refusal)
    else:
        assert len(found.series) == 1 + bool(ids)
        for series in found.series:
            check(series, CALENDARS[calendar][0])


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1.200,50 €", "-   €", "(3,00) €", "7,25 €"], [1200.5, 0, -3, 7.25]),
        (["£-", "£5.50", "£-", "-£2.00", "£1,000.00"], [0, 5.5, 0, -2, 1000]),
        (["47.6", "48.1E", "3.0[p]", "5", "7 bep", ":"], [47.6, 48.1, 3, 5, 7, np.nan]),
        (["1,5", "2,5*", "3,25†", "4"], [1.5, 2.5, 3.25, 4]),
        (["$1.2bn", "$950m", "$12.5k", "$7"], [1.2e9, 9.5e8, 12_500, 7]),
        (["1,5 Mio.", "800 Tsd.", "2,25 Mrd."], [1.5e6, 8e5, 2.25e9]),
        (["273.5 K", "280.25 K", "290 K"], [273.5, 280.25, 290]),
        (["4K", "8K", "4K"], ["4K", "8K", "4K"]),
        (["1.5m", "2.5m", "3m"], ["1.5m", "2.5m", "3m"]),
    ],
)
def test_numbers(cells, values):
    np.testing.assert_array_equal(load_table(pd.DataFrame({"y": cells})).frame["y"].tolist(), values)


CLEAN = csv(frame_of("days")).replace(" 00:00", "")
BODY = CLEAN.partition("\n")[2]


@pytest.mark.parametrize(
    "text",
    [
        *(write(CLEAN, ",") for write in LAYOUTS.values()),
        CLEAN + "site,height,depth\n7,300,2\n8,310,3\n",
        CLEAN + "\nBy year\ndate,y\n2022,5\n2023,7\n",
        "".join(f"limits {n}{',1.5' * (4 + n)}\n" for n in range(9)) + CLEAN,
        "date x y\n" + BODY.replace(",", "\t7\t"),
        "Two words\n" + CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " ", 50).replace(",", "\t"),
        CLEAN.replace("2023-02-01", "\ndate,y\n2023-02-01"),
        CLEAN.replace("2023-01-01", "1970-01-01,\n2023-01-01"),
        CLEAN.replace("2023-01-01", "2000-01-01,-9999\n2023-01-01"),
    ],
    ids=range(13),
)
def test_layouts(saved, text):
    check(prepared(saved(text)).series[0], DAYS)


def test_the_time_of_stacked_tables_may_be_in_any_unnamed_column(saved):
    months = csv(pd.DataFrame({"y": Y, "x": 1.5, "": MONTHS[:N].strftime("%Y%m")}))
    check(prepared(saved(months + "\n,,By year\ny,x,\n4.5,1.5,2009\n5.5,1.5,2010\n")).series[0], MONTHS)


@pytest.mark.parametrize(
    "top",
    [
        "id,Why?\n,Open-Ended Response\n",
        'id,Q1\nYour number,Why?\n"{""ImportId"":""id""}","{""ImportId"":""QID1""}"\n',
        "ResponseId,Q1\nResponse Id,Why?\n",
    ],
)
def test_a_surveys_extra_rows_are_skipped(saved, top):
    assert load_table(saved(top + "R_a,too slow\nR_b,fine\nR_c,broke\n")).frame.shape == (3, 2)


@pytest.mark.parametrize(
    ("times", "names"),
    [
        (DAYS, DAYS.strftime("%m/%d/%y")),
        (QUARTERS, QUARTERS.to_period("Q").astype(str)),
        (span("1900-01-01", "YS"), [f"{year} [YR{year}]" for year in range(1900, 2021)]),
        (pd.Index(range(1, N + 2)), [f"d_{n}" for n in range(1, N + 2)]),
    ],
)
def test_time_across_the_columns(saved, times, names):
    frame = pd.DataFrame([Y, 2 * Y], columns=names[:N]).assign(
        shop=["a/b", "a"], item=["c", "b/c"], total=[1, 2]
    )
    for data in (frame, saved(csv(frame))):
        found = prepared(data, wide=True, id=("shop", "item"))
        by_id = {tuple(found.recipe.id_cells(series.id)): series for series in found.series}
        check(by_id["a/b", "c"], times)
        check(by_id["a", "b/c"], times, 2 * Y)
        assert found.recipe.columns == ("y",)


def test_rows_without_an_id_do_not_hide_the_time_and_a_slip_in_an_id_is_pointed_out():
    frame = pd.DataFrame({"year": np.tile(2020 - np.arange(N), 2), "shop": np.repeat(["a", ""], N)})
    frame.loc[N, "shop"] = "A."
    found = prepared(frame.assign(y=np.tile(Y[::-1], 2)), id="shop")
    check(found.series[1], span("1901-01-01", "YS"))
    assert any("only in spelling: 'A.' and 'a'" in note for note in found.notes)


def test_an_item_that_has_not_sold_lately_is_zero_up_to_the_files_end():
    frame = pd.DataFrame({"date": DAYS[[0, 1, 5, 9, 0, 3, 4]], "item": list("aaaabbb"), "y": 2})
    first, second = prepared(frame, id="item", absent="zero").series
    assert first.values[:, 0].tolist() == [2, 2, 0, 0, 0, 2, 0, 0, 0, 2]
    assert second.values[:, 0].tolist() == [2, 0, 0, 2, 2, 0, 0, 0, 0, 0]


def test_closed_times_are_counted_in_durations_and_totals_and_can_be_opened():
    frame = frame_of("mornings")
    grid = prepared(frame).recipe.grid
    assert (grid.season, grid.steps("2d"), grid.steps("1w"), grid.steps(grid.span(9))) == (4, 8, 20, 9)
    found = prepared(frame, every="1d", sum="y")
    assert found.series[0].values[:, 0].tolist() == Y.reshape(-1, 4).sum(axis=1).tolist()
    assert (
        prepare_like(frame[-8:], found.recipe).series[0].values.tolist()
        == found.series[0].values[-2:].tolist()
    )
    assert prepared(frame, absent="missing").recipe.grid.unit == "time"


def test_rows_that_are_absent_by_chance_close_nothing():
    hours = span("2023-01-01", "h", lambda t: np.random.default_rng(0).random(len(t)) < 0.2)
    assert prepared(pd.DataFrame({"time": hours[:N], "y": Y}), every="1h").recipe.grid.unit == "time"


def test_an_empty_row_in_the_hour_that_never_was():
    local = pd.date_range("2024-03-09", "2024-11-05", freq="h", tz="America/Denver", unit="us").tz_localize(
        None
    )
    y = np.resize(Y, len(local))
    frame = pd.DataFrame(
        {"time": local.insert(26, pd.Timestamp("2024-03-10 02:00")), "y": np.insert(y, 26, np.nan)}
    )
    for zone in (None, "America/Denver"):
        assert prepared(frame, timezone=zone).series[0].values[:, 0].tolist() == y.tolist()


def by_fiscal_year(times, named):
    return {"FY": times.year + named + (times.month > 3), "Month": times.strftime("%b")}


MONTHS, CENTURY = span("2009-04-01", "MS"), span("1920-01-01", "MS")
BACKWARDS = span("2001-01-01", "D").map(lambda day: day.replace(year=2005 - day.month))


@pytest.mark.parametrize(
    ("times", "columns", "dates"),
    [
        (CENTURY, form("%b-%y"), "from-1900"),
        (CENTURY, form("%d/%m/%y"), "day-first, from-1920"),
        (CENTURY, form("%y_%m"), "%y_%m from-1850"),
        (span("2070-01-01", "MS"), form("%y_%m"), "from-2000,%y_%m"),
        (CENTURY, lambda t: {"yr": t.year % 100, "mo": t.month}, "from-1900"),
        (MONTHS, lambda t: by_fiscal_year(t, -1), "fy-from-apr"),
        (MONTHS, lambda t: by_fiscal_year(t, 0), "fy-to-mar"),
        (span("1984-10-01", "QS"), lambda t: quarters("Q%q FY%y")(QUARTERS[:N]), "fy-to-sep"),
        (span("1985-07-01", "QS"), lambda t: CALENDARS["1985 and Q1"][1](QUARTERS[:N]), "fy-from-jul"),
        (span("1900-04-01", "YS-APR"), CALENDARS["1900/01"][1], "fy-from-apr"),
    ],
    ids=range(10),
)
def test_a_guess_about_the_years_has_a_flag_that_a_new_file_follows(times, columns, dates):
    frame = pd.DataFrame(columns(times[:N])).assign(y=Y)
    if "%" not in dates:
        assert any("--dates f" in note for note in prepared(frame).notes)
    found = prepared(frame, dates=dates)
    check(found.series[0], times)
    check(prepare_like(frame[-3:], found.recipe).series[0], times[-4:], Y[-3:])


def test_a_new_file_that_is_too_short_to_show_its_fiscal_year_follows_the_guess():
    frame = frame_of("fiscal years from April")
    check(prepare_like(frame[-12:-6], prepared(frame).recipe).series[0], MONTHS[-13:-6], Y[-12:-6])


def test_dates_as_written_are_never_mended():
    frame = pd.DataFrame({"date": BACKWARDS[:N], "y": Y})
    assert any("typical year" in note and "--dates as-written" in note for note in prepared(frame).notes)
    found = prepared(frame, dates="as-written")
    for (series,) in (found.series, prepare_like(frame, found.recipe).series):
        kept = series.observed[:, 0]
        assert dict(zip(series.times[kept], series.values[kept, 0], strict=True)) == dict(frame.to_numpy())


def test_a_model_that_bridges_no_gap_refuses_a_holiday_unless_it_is_closed_or_zero():
    frame, layout = frame_of("days").drop(range(N - 9, N - 3)), WindowLayout(7, (1,), None)

    def origins(**options):
        panel, notes = read_panel(frame, prepared(frame, **options).recipe, layout, PredictOptions())
        return panel.times[choose_origins(panel, layout, "ridge", False, notes) + 1].tolist()

    with pytest.raises(InputError, match="would forecast through such a gap"):
        origins()
    assert origins(absent="closed") == origins(absent="zero") == [DAYS[N]]


def test_a_new_file_follows_the_training_files_choices_unless_it_was_saved_otherwise(saved):
    rows = "".join(f"{day:%F}~Уфа~{y:.2f}\n".replace(".", ",") for day, y in zip(DAYS, Y, strict=False))
    path = saved(('"Title\ndate~site~y\n' + rows).encode("cp1251"))
    recipe = prepared(path, id="site", header=2, delimiter="~", encoding="cp1251").recipe
    alike = '"Title\ndate~site~y\n2024-01-01~Уфа~1.234\n2024-01-02~Уфа~987\n'
    for content in (
        alike.encode("cp1251"),
        alike,
        "date,site,y\n2024-01-01,Уфа,1234.0\n2024-01-02,Уфа,987\n",
    ):
        (series,) = prepare_like(saved(content), recipe).series
        assert (series.id, series.values[:, 0].tolist()) == ("Уфа", [1234, 987])


@pytest.mark.parametrize("opens", [[], [5, 5], [9, 1], [-1], [10**30]])
def test_a_stored_grid_is_checked(opens):
    with pytest.raises(msgspec.ValidationError):
        msgspec.convert({"unit": "week times", "opens": opens}, Grid)


@pytest.mark.parametrize(
    "option", [{"header": "0"}, {"header": "top"}, {"delimiter": "ab"}, {"delimiter": '"'}]
)
def test_a_wrong_header_or_delimiter_is_refused(option):
    with pytest.raises(InputError, match="must be"):
        ReadOptions(**option)
