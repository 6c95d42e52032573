"""Made-up files in the shapes of real downloads each give their known result."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import backthrough as bt
from backthrough.cli import main
from backthrough.tables import ReadOptions, SeriesOptions, load_table, prepare_like, prepare_series

CASES = Path(__file__).with_name("cases")
QUICK = {"cells": "gru", "hidden": 4, "seeds": 1, "epochs": 1, "windows": 50, "refit": False, "quiet": True}


def prepared(name, target, **options):
    return prepare_series(CASES / name, SeriesOptions(target=target, **options))


@pytest.mark.parametrize(
    ("name", "target", "options", "steps", "first", "following"),
    [
        ("two_digit_years.csv", "flow", {}, 1826, "1966-01-01", "1971-01-01"),
        ("year_and_week.csv", "units", {}, 260, "2018-01-01", "2022-12-26"),
        ("year_and_week.csv", "units", {"time": "year,week"}, 260, "2018-01-01", "2022-12-26"),
        ("half_swapped_dates.xlsx", "y", {}, 365, "2022-01-01", "2023-01-01"),
        ("semi_monthly.csv", "y", {}, 150, "2015-01-01", "2021-04-01"),
        ("fiscal_quarters_newest_first.csv", "Sale", {}, 80, "2001-01-01", "2021-01-01"),
        ("blank_spring_hour.csv.xz", "Load [MW]", {}, 5329, "2022-03-24", "2022-11-01 01:00"),
        (
            "blank_spring_hour.csv.xz",
            "Load [MW]",
            {"timezone": "Europe/Berlin"},
            5329,
            "2022-03-24",
            "2022-11-01 01:00",
        ),
        ("typical_year.csv", "temp", {}, 365, "2001-01-01", "2002-01-01"),
        ("year_doy_hhmm.csv", "Beam", {}, 600, "2020-06-10", "2020-06-10 10:00"),
        ("stray_first_record.dat", "Air_Avg", {}, 400, "2023-04-01", "2023-04-03 18:40"),
        ("accounting_zero.csv", "net", {}, 300, "2023-01-01", "2023-10-28"),
        ("flagged_values.csv", "value", {}, 120, "2012-01-01", "2022-01-01"),
        ("volume_suffix.csv", "Vol.", {}, 300, "2022-01-01", "2022-10-28"),
        ("stacked_tables.csv", "Market", {}, 360, "1990-01-01", "2020-01-01"),
        ("stacked_tables.csv", "Market", {"header": 364}, 30, "1990-01-01", "2020-01-01"),
        ("spaces_and_tabs.txt", "tmax(C)", {}, 400, "2005-01-01", "2006-02-05"),
        ("trading_hours.csv", "price", {}, 840, "2023-01-02 10:00", "2023-06-19 10:00"),
        ("long_market_holiday.csv", "close", {"absent": "closed"}, 544, "2022-01-03", "2024-02-26"),
    ],
)
def test_every_step_is_there_in_the_files_own_order(name, target, options, steps, first, following):
    found = prepared(name, target, **options)
    (series,) = found.series
    assert (len(series), series.observed[:, 0].all()) == (steps, True)
    assert series.extended(1).clock[[0, -1]].tolist() == [pd.Timestamp(first), pd.Timestamp(following)]
    written = load_table(CASES / name, ReadOptions(header=options.get("header"))).frame[target].dropna()
    assert series.values[:, 0].tolist() == written.tolist()[:: -1 if "newest" in name else 1]
    (again,) = prepare_like(CASES / name, found.recipe).series
    assert again.times.equals(series.times)


@pytest.mark.parametrize(
    ("name", "target", "measure", "value"),
    [
        ("accounting_zero.csv", "net", np.mean, 705.53),
        ("volume_suffix.csv", "Vol.", np.mean, 634_561.1),
        ("stacked_tables.csv", "Market", np.mean, 0.1819),
        ("flagged_values.csv", "value", lambda values: values[-1], 47.6),
    ],
)
def test_the_numbers_are_right(name, target, measure, value):
    assert measure(load_table(CASES / name).frame[target].to_numpy()) == pytest.approx(value, rel=3e-4)


def test_a_total_is_never_averaged():
    (series,) = prepared("sum_averages_duplicates.csv", "tickets", every="1d", sum="tickets").series
    assert (len(series), series.values[6, 0], series.values.sum()) == (200, 98, 10_950)


def test_days_without_sales_are_zero():
    flags = {"sum": "sold", "absent": "zero"}
    (days,) = prepared("days_without_sales.csv", "sold", every="1d", **flags).series
    assert (len(days), days.values.sum(), days.observed.all()) == (600, 684, True)
    (weeks,) = prepared("days_without_sales.csv", "sold", every="1w", **flags).series
    assert weeks.observed[:, 0].tolist() == [False, *[True] * 85, False]  # The file cuts two weeks short.
    assert weeks.values[1:-1, 0].tolist() == days.values[2:597].reshape(-1, 7).sum(axis=1).tolist()


def test_a_first_row_never_becomes_the_names_in_silence(capsys):
    path = CASES / "headerless_text.tsv"
    assert main(["preview", str(path)]) == 0
    assert "--header none" in capsys.readouterr().out
    assert main(["preview", str(path), "--header", "none"]) == 0
    assert "Found 150 rows" in capsys.readouterr().out
    assert load_table(path, text=["column 2"]).frame.shape == (150, 2)


def test_preambles_and_the_extra_rows_of_a_survey_are_skipped():
    survey = load_table(CASES / "qualtrics_all_text.csv", text=["Q1", "Q2"]).frame
    assert (len(survey), set(survey["Q2"])) == (150, {"Yes", "No"})
    weather = load_table(CASES / "epw.epw")
    assert (weather.frame.shape, weather.frame["column 7"][0]) == ((240, 35), 5.1)
    assert "Skipped 8 lines above the table." in weather.notes
    assert list(load_table(CASES / "spaces_and_tabs.txt").frame)[3:5] == ["Hr", "prcp(mm/day)"]


def test_years_across_the_columns():
    with pytest.raises(bt.InputError, match="Add --wide"):
        prepared("one_column_a_year.csv", "people", id="Country Code")
    found = prepared("one_column_a_year.csv", "people", id="Country Code", wide=True)
    rows = pd.read_csv(CASES / "one_column_a_year.csv", skiprows=4).loc[:, "1960":"2023"].to_numpy()
    for each in (found, prepare_like(CASES / "one_column_a_year.csv", found.recipe)):
        assert [series.values[:, 0].tolist() for series in each.series] == rows.tolist()
        assert each.series[7].times.year.tolist() == list(range(1960, 2024))


def test_two_id_columns_come_back_in_the_forecast(tmp_path):
    path = CASES / "two_id_columns.csv"
    for flags in ({}, {"id": "store"}, {"id": "store", "every": "1d"}):
        with pytest.raises(bt.InputError, match=r"add --id 'store' --id 'item'\.$"):
            prepared(path.name, "sold", **flags)
    run = bt.compare_series(
        path, target="sold", id=["store", "item"], lookback=7, horizon=1, out=tmp_path, **QUICK
    )
    forecast = bt.load(run.path).predict(path, model="persistence").set_index(["store", "item"])["sold"]
    assert forecast.to_dict() == pytest.approx(
        pd.read_csv(path).groupby(["store", "item"])["sold"].last().to_dict()
    )


@pytest.mark.parametrize(
    ("name", "target", "options", "times"),
    [
        (
            "trading_hours.csv",
            "price",
            {"lookback": 14, "horizon": 2},
            ["2023-06-19 10:00", "2023-06-19 11:00"],
        ),
        (
            "long_market_holiday.csv",
            "close",
            {"lookback": 20, "horizon": 1, "absent": "closed"},
            ["2024-02-26"],
        ),
    ],
)
def test_no_forecast_falls_on_a_closed_time(tmp_path, name, target, options, times):
    bt.compare_series(CASES / name, target=target, out=tmp_path, **options, **QUICK)
    recent = pd.read_csv(CASES / name).tail(20)
    assert bt.load(tmp_path).predict(recent)["time"].tolist() == pd.to_datetime(times).tolist()


def test_a_real_minus_99_is_kept():
    (series,) = prepared("real_minus_99.csv", "net_change").series
    assert series.observed.all() and series.values[:, 0].mean() == pytest.approx(18.625)
