"""Whoever follows a refusal's advice about a flag gets the right series."""

import numpy as np
import pandas as pd
import pytest

from backthrough import InputError
from backthrough.tables import SeriesOptions, prepare_series

N = 48
ROWS = np.arange(N)
Y = 1000 + ROWS * 37 % 101 * 12.5
DAYS = pd.date_range("2023-01-02", periods=N)
WEEKLY = Y[:42].reshape(-1, 7)


def table(**columns):
    return pd.DataFrame(columns)


def text(frame, mark=","):
    return frame.to_csv(index=False, sep=mark, lineterminator="\n")


def twice(times, **more):
    return table(date=times.repeat(2), y=(Y[:, None] + [-1, 1]).ravel(), **more)


DAILY = table(date=DAYS, y=Y)
CLEAN = text(DAILY)
SITES = twice(DAYS, site=["a", "b"] * N)
SLOTS = table(date=DAYS[:2].repeat(24), k=ROWS % 24, y=Y)
WIDE = pd.DataFrame([Y], columns=range(1900, 1900 + N)).assign(name="a")
UNEVEN = table(date=DAYS[0] + pd.to_timedelta(np.resize([3, 27, 9, 22, 13, 17], N).cumsum(), "D"), y=5.5)
UNKNOWN_FORM = table(time=DAYS.strftime("%d_%m_%Y"), y=Y)
TWO_FORMS = table(date=[*DAYS[:40].strftime("%Y-%m-%d"), *DAYS[40:].strftime("%Y_%m_%d")], y=Y)
SPRING = table(time=pd.date_range("2024-03-30", periods=N, freq="h"), y=Y)
BURSTS = table(time=DAYS[ROWS // 24 * 2] + pd.to_timedelta(ROWS % 24 + 1, "s"), y=Y)

# Each case has the data, the flags that are refused, words of the refusal, the flags that it advises (None takes
# one away), and the values of the last series if they are not Y.
CASES = {
    "ragged": (text(DAILY.assign(**{"a,b": "a,b,c"}), "~"), {}, "--delimiter", {"delimiter": "~"}),
    "ragged title": ("y,x\n" + text(DAILY.assign(a="b", c="d")), {"header": 1}, "--header", {"header": 2}),
    "open quotation": ('"Title\n' + CLEAN, {}, "--header", {"header": 2}),
    "empty header": ("\n" + CLEAN, {"header": 1}, "(--header) holds nothing", {"header": 2}),
    "encoding": (text(DAILY.assign(a="Ѓ")).encode("cp1251"), {}, "--encoding", {"encoding": "cp1251"}),
    "no such encoding": (CLEAN, {"encoding": "windows"}, "Try utf-8", {"encoding": "utf-8"}),
    "comma": ("x\ty\na\t987\nb\t1,234\n", {}, "--decimal ,", {"decimal": ","}, [987, 1.234]),
    "thousands": ("x\ty\na\t987\nb\t1,234\n", {}, "--decimal .", {"decimal": "."}, [987, 1234]),
    "wrong decimal": (CLEAN, {"decimal": ","}, "not a number with --decimal", {"decimal": "."}),
    "words": (DAILY.assign(y=np.where(ROWS % 2, "dry", Y)), {}, "--missing", {"missing": "dry"}, Y[::2]),
    "no such target": (DAILY, {"target": "y (m)"}, "(--target)", {"target": "y"}),
    "two spellings": (DAILY.assign(ab=1, AB=Y), {"target": "Ab"}, "exact name", {"target": "AB"}),
    "day or month": (
        table(date=DAYS[:9].strftime("%d/%m/%Y"), y=Y[:9]),
        {},
        "--dates day-first",
        {"dates": "day-first"},
        Y[:9],
    ),
    "unknown form": (UNKNOWN_FORM, {}, "Give its format", {"dates": "%d_%m_%Y"}),
    "unknown form by rows": (UNKNOWN_FORM, {}, "--time none", {"time": "none"}),
    "another time": (UNKNOWN_FORM.assign(n=ROWS)[::-1], {}, "name the time with --time", {"time": "n"}),
    "terms": (table(term=[f"Lent {1900 + n}" for n in ROWS], y=Y), {}, "--time none", {"time": "none"}),
    "numbered weeks": (table(Week=[f"no. {n}" for n in ROWS], y=Y), {}, "--time none", {"time": "none"}),
    "two forms": (TWO_FORMS, {}, "--time none", {"time": "none"}),
    "wrong form": (UNKNOWN_FORM, {"dates": "%Y_%m_%d"}, "that form with --dates", {"dates": "%d_%m_%Y"}),
    "no such order": (DAILY, {"dates": "european"}, "--dates must be day-first", {"dates": "day-first"}),
    "no format": (UNKNOWN_FORM, {"dates": "%Q"}, "not a usable format", {"dates": "%d_%m_%Y"}),
    "fiscal weeks": (
        table(FY=2020, week=ROWS + 1, y=Y),
        {"dates": "fy-to-mar"},
        "Without it",
        {"dates": None},
    ),
    "years backwards": (
        table(year=2020 - ROWS // 4, part=4 - ROWS % 4, y=Y[::-1]),
        {},
        "Name its columns with --time",
        {"time": ("year", "part")},
    ),
    "two dates": (DAILY.assign(due=DAYS), {"time": ("date", "due")}, "two columns", {"time": "date"}),
    "no date": (
        SLOTS.rename(columns={"k": "hour"}).assign(minute=0),
        {"time": ("hour", "minute")},
        "holds a date or a year",
        {"time": ("date", "hour", "minute")},
    ),
    "no such zone": (DAILY, {"timezone": "CEST"}, "Europe/Berlin", {"timezone": "Europe/Berlin"}),
    "no summer time": (SPRING, {"timezone": "Europe/Berlin"}, "leave out --timezone", {"timezone": None}),
    "hours": (SLOTS, {}, "--time 'date' --time 'k'", {"time": ("date", "k")}),
    "numbered series": (SLOTS, {}, "name it with --id", {"id": "k"}, Y[23::24]),
    "series": (SITES, {}, "add --id 'site'", {"id": "site"}, Y + 1),
    "series averaged": (SITES, {"every": "1d"}, "add --id 'site'", {"id": "site"}, Y + 1),
    "empty id": (DAILY.assign(site=""), {"id": "site"}, "(--id) is empty", {"id": None}),
    "parts averaged": (twice(DAYS), {}, "--every 1d", {"every": "1d"}),
    "parts totalled": (twice(DAYS), {}, "--sum", {"every": "1d", "sum": "y"}, 2 * Y),
    "more time columns": (
        table(date=DAYS[0], a=ROWS // 12, b=ROWS % 12 * 5.0, y=Y),
        {},
        "name them all with --time",
        {"time": ("date", "a", "b")},
    ),
    "uneven": (UNEVEN, {}, "--every 1mo", {"every": "1mo"}, 5.5),
    "huge grid": (BURSTS, {}, "longer step with --every", {"every": "1min"}, Y.reshape(2, -1).mean(1)[:1]),
    "bare step": (UNEVEN, {"every": "2"}, "needs a unit", {"every": "1mo"}, 5.5),
    "step with a unit": (table(step=ROWS, y=Y), {"every": "1h"}, "Give a number of steps", {"every": "1"}),
    "no duration": (DAILY, {"every": "weekly"}, "7d", {"every": "7d"}, WEEKLY.mean(1)),
    "no step": (DAILY, {"every": "0d"}, "at least one step", {"every": "1d"}),
    "part of a step": (table(step=ROWS, y=Y), {"every": "1.2"}, "Try 1 step", {"every": "1 step"}),
    "too fine": (DAILY, {"every": "1h"}, "every 1d", {"every": "1d"}),
    "sum alone": (DAILY, {"sum": "y"}, "Add --every", {"every": "1w"}, WEEKLY.sum(1)),
    "zero averaged": (DAILY, {"absent": "zero", "every": "1w"}, "with --sum", {"sum": "y"}, WEEKLY.sum(1)),
    "wide": (WIDE, {}, "Add --wide", {"wide": True, "id": "name"}),
    "wide by rows": (
        pd.DataFrame(Y[:, None] + np.arange(5), columns=range(2001, 2006)),
        {"target": "2001"},
        "--time none",
        {"time": "none"},
    ),
    "wide under a preamble": (
        "".join(f"setting {n} is on\n" for n in range(450)) + text(WIDE),
        {"wide": True},
        "give that line with --header",
        {"header": 451},
    ),
    "not wide": (DAILY, {"wide": True}, "--wide needs", {"wide": None}),
    "name taken": (WIDE, {"wide": True, "target": "name"}, "a new name", {"target": "y"}),
    "two roles": (DAILY, {"known": "y"}, "both --target and --known", {"known": None}),
    "static alone": (SITES.assign(x=[3, 4] * N), {"static": "x"}, "needs --id", {"id": "site"}, Y + 1),
    "static target": (SITES, {"id": "site", "static": "y"}, "both --static", {"static": None}, Y + 1),
    "static changes": (
        SITES.assign(x=Y.repeat(2)),
        {"id": "site", "static": "x"},
        "give it with --inputs",
        {"static": None, "inputs": "x"},
        Y + 1,
    ),
    "useless input": (
        DAILY.assign(due=DAYS),
        {"inputs": "due", "time": "date"},
        "cannot be",
        {"inputs": None},
    ),
    "nothing to simulate from": (DAILY, {"history": False}, "--no-history needs", {"history": None}),
}


@pytest.mark.parametrize("name", CASES)
def test_the_advice_of_a_refusal_gives_the_right_result(saved, name):
    data, refused, words, advised, right = (*CASES[name], Y)[:5]
    path = saved(text(data) if isinstance(data, pd.DataFrame) else data)

    def prepared(flags):
        given = {key: value for key, value in ({"target": "y"} | flags).items() if value is not None}
        return prepare_series(path, SeriesOptions(**given)).series[-1]

    with pytest.raises(InputError) as refusal:
        prepared(refused)
    assert words in str(refusal.value)
    assert ("add --id" in str(refusal.value)) == ("add --id" in words)
    series = prepared(refused | advised)
    np.testing.assert_allclose(series.values[series.observed[:, 0], 0], right, rtol=1e-12)


def test_a_date_for_a_split_is_written_as_the_refusal_says():
    (series,) = prepare_series(DAILY, SeriesOptions(target="y")).series
    with pytest.raises(InputError, match="--test-from must be a date such as 2024-03-31"):
        series.row_at("9.1.2023", "--test-from")
    assert series.row_at("2023-01-09", "--test-from") == 7
