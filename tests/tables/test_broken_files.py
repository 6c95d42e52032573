"""A broken or oversized file gets a message with the place, or a counted repair."""

import contextlib
import gzip
import io
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import backthrough as bt
from backthrough.tables import SeriesOptions, limits, load_table, prepare_series
from backthrough.tables.notes import Repair

FRAME = pd.DataFrame(
    {"time": pd.date_range("2024-01-01", periods=40, freq="h"), "a": np.arange(40) * 1.25, "b": 10.25}
)
TEXT = FRAME.to_csv(index=False, float_format="%.2f", lineterminator="\n")


def workbook(corner=None):
    book = openpyxl.Workbook()
    book.active.append(["a", "b"])
    if corner:
        book.active[corner] = 1
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


def archive(*names):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as zipped:
        for name in names:
            zipped.writestr(name, TEXT)
    return buffer.getvalue()


BROKEN = {
    "empty": (b"", "is empty"),
    "blank": (b" \n\n,,\n", "is empty"),
    "comments": (b"# no data\n", "only comment lines"),
    "header alone": (b"time,level\n", "no rows of data"),
    "noise": (np.random.default_rng(0).bytes(5000), "binary"),
    "control bytes": (bytes(range(32)) * 50, "binary"),
    "web page": (b"<!DOCTYPE html>\n<p>Not found</p>\n", "web page"),
    "cut gzip": (gzip.compress(TEXT.encode())[:-40], "cut off"),
    "cut zip": (archive("a.csv")[:-40], "cut off"),
    "cut workbook": (workbook()[:-200], "cut off"),
    "cut parquet": (FRAME.to_parquet()[:-200], "cut-off"),
    "cut json": (b'{"a": 1}\n{"a": 2}\n{"a', "Line 3 .* cut off"),
    "json by column": (FRAME.to_json(date_format="iso").encode(), "one nested JSON object"),
    "cut spss": (b"$FL2@(#) SPSS DATA FILE", "cut-off"),
    "cut quotation": (b'text,y\nfine,1\n"it was, then', "Line 3 .* cut off"),
    "two tables": (archive("a.csv", "b.csv"), "several files: 'a.csv', 'b.csv'"),
    "unquoted separator": (b"text,y\nfine,1\nwell, no,0\nyes,1\n", "Line 3 .* 3 cells"),
    "unquoted decimal commas": (b"t,y\n2024-01-01,1,5\n2024-01-02,2,5\n", "Line 2 .* 3 cells"),
    "too many columns": (
        b"a," * 5001 + b"z\n" + b"1," * 5001 + b"2\n",
        "5,002 columns, and the limit is 5,000",
    ),
    "a cell in the far corner": (workbook("XFD1048576"), "limit"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_refused_with_its_cause(saved, name):
    content, message = BROKEN[name]
    with pytest.raises(bt.InputError, match=message):
        bt.read_table(saved(content))


def test_a_path_that_is_no_file(tmp_path):
    with pytest.raises(bt.InputError, match="no file"):
        bt.read_table(tmp_path / "absent.csv")
    with pytest.raises(bt.InputError, match="is a folder"):
        bt.read_table(tmp_path)


@pytest.mark.parametrize("content", [TEXT.encode(), gzip.compress(TEXT.encode())], ids=["plain", "gzip"])
def test_the_size_limit_applies_unpacked(saved, monkeypatch, content):
    monkeypatch.setattr(limits, "MAX_BYTES", len(TEXT) - 1)
    with pytest.raises(bt.InputError, match="larger than the limit"):
        bt.read_table(saved(content))


@pytest.mark.parametrize("word", ["ERR", "about 3", "#DIV/0!", "<0.1", "1.2.3"])
@pytest.mark.parametrize("row", [0, 7, 39])
def test_a_stray_word_is_missing_and_named(saved, word, row):
    path = saved(TEXT.replace(f",{1.25 * row:.2f},", f",{word},", 1))
    with pytest.warns(UserWarning, match=rf"1 cell that is not a number.*line {row + 2}, column 'a'"):
        read = bt.read_table(path)
    np.testing.assert_array_equal(read["a"], FRAME["a"].mask(FRAME.index == row))


@pytest.mark.parametrize("lost", [7, 9, 15, 25])
def test_a_last_line_that_is_cut_off_is_dropped_and_counted(saved, lost):
    table = load_table(saved(TEXT[:-lost]))
    assert table.frame["a"].tolist() == FRAME["a"][:39].tolist()
    assert any(note.startswith("Dropped 1 line") and "line 41" in note for note in table.notes)


@pytest.mark.parametrize("lost", [3, 4, 5])
def test_a_last_value_that_may_have_lost_whole_digits_is_refused(saved, lost):
    with pytest.raises(bt.InputError, match=r"may be cut off.*line 41"):
        load_table(saved(TEXT[:-lost]))


def test_a_last_value_with_fewer_decimals_is_kept(saved):
    lone = "level\n" + "".join(f"{10 + at / 7:.2f}\n" for at in range(20)) + "12.5"
    assert load_table(saved(lone)).frame["level"].tolist()[19:] == [12.71, 12.5]
    assert load_table(saved(TEXT[:-2])).frame["b"].tolist()[38:] == [10.25, 10.2]


def test_rows_that_only_look_faulty_are_kept(saved):
    rated = load_table(saved("id,text,grade\n1,fine,good\n2,awful,bad\n3,so so,average\n"))
    assert rated.frame["grade"].tolist() == ["good", "bad", "average"]
    remarked = TEXT.replace("b\n", "b,remark\n").replace("25\n", "25,checked\n").replace(",checked", "", 1)
    assert load_table(saved(remarked)).frame["a"].tolist() == FRAME["a"].tolist()


def test_a_row_that_lost_a_cell_is_not_shifted(saved):
    table = load_table(saved(TEXT.replace(",5.00,", ",", 1)))
    assert table.frame["a"].tolist() == FRAME["a"].drop(4).tolist()
    assert any(isinstance(note, Repair) and "line 6" in note for note in table.notes)


@pytest.mark.parametrize("year", ["2204", "2014", "0224"])
def test_a_mistyped_year_is_named(saved, year):
    path = saved(TEXT.replace("2024-01-01 09", f"{year}-01-01 09"))
    with pytest.raises(bt.InputError, match=rf"'{year}-01-01 09:00:00' \(line 11, column 'time'\).*mistyped"):
        prepare_series(path, SeriesOptions(target=("a",)))


def test_a_grid_past_the_limit_is_refused_before_it_is_made():
    frame = pd.DataFrame({"step": [*range(20), *range(10**12, 10**12 + 20)], "y": np.arange(40.0)})
    with pytest.raises(bt.InputError, match=r"1,000,000,000,020 steps.*row 20 and row 21"):
        prepare_series(frame, SeriesOptions(target=("y",)))


PIECES = [
    "time",
    "y",
    "id",
    "year",
    "hour",
    "2024-01-02",
    "03/04/24",
    " 10:00",
    "Z",
    "1",
    "2.5",
    "-9999",
    "1e400",
]
PIECES += ["NA", "x", "é", ",", ",", ";", "\t", " ", '"', "#", "\n", "\n", "\n"]


@given(st.lists(st.sampled_from(PIECES), max_size=40).map("".join), st.sampled_from(["", "time,y\n", "y\n"]))
@settings(max_examples=120)
def test_any_text_gives_series_or_a_refusal(tmp_path_factory, text, header):
    (path := tmp_path_factory.getbasetemp() / "any.csv").write_text(header + text, encoding="utf-8")
    with contextlib.suppress(bt.InputError):
        found = prepare_series(path, SeriesOptions(target=("y",)))
        assert found.series[0].observed[0, 0]
        assert not np.isinf(found.series[0].values).any()


@pytest.mark.parametrize("start", ["2024-01-01", "2023-12-20"])
def test_one_mistyped_year_among_days_is_no_typical_year(saved, start):
    rows = "".join(f"{at},{k}\n" for k, at in enumerate(pd.date_range(start, periods=600, freq="h")))
    with pytest.raises(bt.InputError, match=r"'2204-01-09 00:00:00'.*mistyped"):
        prepare_series(
            saved("time,y\n" + rows.replace("2024-01-09", "2204-01-09", 1)), SeriesOptions(target=("y",))
        )


def test_last_years_number_on_two_new_years_days_is_no_fiscal_year(saved):
    rows = "".join(f"{at.date()},{k}\n" for k, at in enumerate(pd.date_range("2021-06-01", "2023-06-01")))
    rows = rows.replace("2022-01-02", "2021-01-02").replace("2023-01-02", "2022-01-02")
    (series,) = prepare_series(saved("time,y\n" + rows), SeriesOptions(target=("y",))).series
    assert (series.times[-1], series.values[-1, 0]) == (pd.Timestamp("2023-06-01"), 730)
