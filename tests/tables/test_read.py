"""A file as people save it reads as the clean one does."""

import bz2
import gzip
import io
import json
import lzma
import subprocess
import sys
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import backthrough as bt
from backthrough.tables import ReadOptions, find_column, find_columns, load_table, read_text, write_csv
from backthrough.tables.files import delimited

HEADER = "time,level,T (°C),site\n"
ROWS = (
    "2024-03-12 22:00,1234.5,-3.5,Zürich\n"
    "2024-03-12 23:00,987.25,0.0,Zürich\n"
    "2024-03-13 00:00,12000.125,4.0,Bern\n"
    "2024-03-13 01:00,1236.0,10.5,Bern\n"
)
CLEAN = HEADER + ROWS
EXPECTED = pd.DataFrame(
    {
        "time": pd.date_range("2024-03-12 22:00", periods=4, freq="h", unit="us"),
        "level": [1234.5, 987.25, 12000.125, 1236.0],
        "T (°C)": [-3.5, 0.0, 4.0, 10.5],
        "site": ["Zürich", "Zürich", "Bern", "Bern"],
    }
)
JSON_LINES = EXPECTED.to_json(orient="records", lines=True, date_format="iso")
SEMICOLONS = CLEAN.replace(",", ";")
EUROPEAN = SEMICOLONS.replace(".", ",")


def zipped(**members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, text in members.items():
            archive.writestr(name.replace("_", "."), text)
    return buffer.getvalue()


def quote_all(text, separator=","):
    return "".join(separator.join(f'"{c}"' for c in line.split(",")) + "\n" for line in text.splitlines())


VARIANTS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": SEMICOLONS,
    "decimal commas": EUROPEAN,
    "thousands points": EUROPEAN.replace("1234,5", "1.234,5").replace("12000", "12.000"),
    "thousands spaces": EUROPEAN.replace("1234,5", "1\u00a0234,5").replace("12000", "12 000"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"').replace("12000.125", '"12,000.125"'),
    "both marks": SEMICOLONS.replace("987.25", "987,25"),
    "typographic minus": CLEAN.replace("-3.5", "−3.5"),
    "negative in brackets": CLEAN.replace("-3.5", "(3.5)"),
    "trailing minus": CLEAN.replace("-3.5", "3.5-"),
    "full-width digits": CLEAN.replace("10.5", "１０．５"),
    "exponent": CLEAN.replace("1234.5", "+1.2345E+03"),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac": CLEAN.replace("\n", "\r"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "separate accents": CLEAN.replace("ü", "u\u0308", 1),
    "no final line end": CLEAN.rstrip(),
    "padded": CLEAN.replace(",", "  ,  "),
    "quoted": quote_all(CLEAN),
    "quoted and padded": quote_all(CLEAN, " , "),
    "title": "River levels, March\n\n" + CLEAN,
    "title with separators": "River levels,,,\n,,,\n" + CLEAN,
    "title over semicolons": "Pegel, Stand März\n" + EUROPEAN,
    "export details": "Station,1234\nExported,2024-04-01\nRows,4\n\n" + CLEAN,
    "details as a table": "lat,lon,height,zone,source,version\n47.3,8.5,408,1,model,2\n" + CLEAN,
    "comments": '# a "gauge, of 6\n#\n' + HEADER + ROWS.replace("Bern\n", "Bern\n# cleaned\n", 1),
    "commented header": "# River\n# " + CLEAN,
    "aligned": CLEAN.replace(",", "    "),
    "spaces": CLEAN.replace("T (°C)", '"T (°C)"').replace(",", " ").replace(" 2", "T2").replace("3 0", "3T0"),
    "colour codes in a title": "\x1b[31mLevels\x1b[0m\n" + CLEAN,
    "json in a code fence": f"```json\n{JSON_LINES}```\n",
    "commas aligned by tabs": CLEAN.replace(",", ",\t"),
    "a tab after each line": CLEAN.replace("\n", "\t\n"),
    "semicolons after each line": CLEAN.replace("\n", ";;\n"),
    "each line quoted": "".join(f'"{line}"\n' for line in CLEAN.splitlines()),
    "sep line": "sep=;\n" + SEMICOLONS,
    "units": HEADER + ",mm,°C,\n" + ROWS,
    "units and statistics": HEADER + "TS,mm,Deg C,name\n,Avg,Smp,\n" + ROWS,
    "group names": "When,Water,,Where\n" + CLEAN,
    "empty rows": HEADER + "\n" + ROWS.replace("Zürich\n", "Zürich\n  \n,,,\n") + "\n,,,\n",
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "separator after the data only": HEADER + ROWS.replace("\n", ",\n"),
    "totals": CLEAN + "Total,15457.875,11,\n",
    "footnote": CLEAN + "\nSource: the cantonal office\n",
    "joined files": CLEAN.replace("2024-03-13 00:00", HEADER + "2024-03-13 00:00"),
    "markdown": "```\n|time|level|T (°C)|site|\n|---|--:|--:|---|\n"
    + "".join(f"|{line.replace(',', '|')}|\n" for line in ROWS.splitlines())
    + "```\n",
    "day first": CLEAN.replace("2024-03-12", "12/03/2024").replace("2024-03-13", "13/03/2024"),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zip": zipped(data_csv=CLEAN, README_txt="About", _DS_Store=""),
    "json lines": JSON_LINES,
    "json list": EXPECTED.to_json(orient="records", indent=1, date_format="iso"),
    "parquet": EXPECTED.set_index("time").to_parquet(),
}


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.filterwarnings("error")
def test_a_saved_file_reads_as_the_clean_one(saved, name):
    pd.testing.assert_frame_equal(bt.read_table(saved(VARIANTS[name])), EXPECTED)


def test_a_workbook_is_read_from_its_largest_sheet(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Data")
    for row in [
        ["Levels"],
        [],
        list(EXPECTED.columns),
        *EXPECTED.itertuples(index=False),
        ["Total", 15457.9],
    ]:
        sheet.append([None, *row])
    book.create_sheet("Other").append(["a", "b"])
    book["Other"].append([1, "x"])
    book.save(path := tmp_path / "book.xlsx")
    pd.testing.assert_frame_equal(bt.read_table(path), EXPECTED)
    assert load_table(path).where(0) == "row 4"
    assert bt.read_table(path, sheet="other").to_dict("list") == {"a": [1], "b": ["x"]}
    with pytest.raises(bt.InputError, match=r"no sheet 'Dat'.*'Data'"):
        bt.read_table(path, sheet="Dat")


def test_in_a_workbook_only_text_can_have_thousands_points(tmp_path):
    frame = pd.DataFrame({"typed": ["0,5", "1,5"], "text": ["987", "1.234"], "real": [987, 1.234]})
    frame.to_excel(path := tmp_path / "book.xlsx", index=False)
    assert bt.read_table(path, decimal=",").iloc[1].tolist() == [1.5, 1234, 1.234]
    with pytest.raises(bt.InputError, match=r"'1.234' \(row 3, column 'text'\)"):
        bt.read_table(path)


def test_spss_user_missing_values_are_missing(tmp_path):
    frame = pd.DataFrame({"story": ["NA", "Er träumt"], "code": [1.0, 9.0]})
    pyreadstat.write_sav(frame, path := tmp_path / "coded.sav", missing_ranges={"code": [9.0]})
    pd.testing.assert_frame_equal(bt.read_table(path, text=["story"]), frame.assign(code=[1.0, np.nan]))


def test_columns_separated_by_spaces_under_a_commented_header(saved):
    frame = bt.read_table(saved("#YY  MM  WSPD\n#yr  mo  m/s\n2024 01   3.5 \n2024 02  11.0\n"))
    assert frame.to_dict("list") == {"YY": [2024, 2024], "MM": [1, 2], "WSPD": [3.5, 11.0]}


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("1,2.5\n3,4.5\n5,6\n", {"column 1": [1, 3, 5], "column 2": [2.5, 4.5, 6]}),
        (",a\n0,5\n1,7\n", {"column 1": [0, 1], "a": [5, 7]}),
        ("t y\n2024-01-01 10:00 1\n", {"t": [pd.Timestamp("2024-01-01 10:00")], "y": [1]}),
        ("a b\n1,5 2,5\n3,5 4\n", {"a": [1.5, 3.5], "b": [2.5, 4]}),
        ('"a" "b"\n"1" 5 7\n"2" 6 9\n', {"row": [1, 2], "a": [5, 6], "b": [7, 9]}),
        ("n,a|b\n1,p|q\n2,r|s\n", {"n": [1, 2], "a|b": ["p|q", "r|s"]}),
        ("level\n1,5\n2,25\n3\n", {"level": [1.5, 2.25, 3]}),
        ("text,1,2\nyes,0,1\nno,0,0\n", {"text": ["yes", "no"], "1": [0, 0], "2": [1, 0]}),
        ("#,text\n1,a\n2,#b\n", {"#": [1, 2], "text": ["a", "#b"]}),
        ("text,y\n#tag,0\nb,1\n", {"text": ["#tag", "b"], "y": [0, 1]}),
        (
            "text\nhello, you\nfine\nyes, and no\nok then\n",
            {"text": ["hello, you", "fine", "yes, and no", "ok then"]},
        ),
        ("a,b\nx,joy;fear\ny,joy;love\n", {"a": ["x", "y"], "b": ["joy;fear", "joy;love"]}),
        ("T, C;rain, mm\n1,5;2,5\n3,5;4,5\n", {"T, C": [1.5, 3.5], "rain, mm": [2.5, 4.5]}),
        ('price,load\n"$1,200.50",5 kW\n$3,7 kW\n', {"price": [1200.5, 3], "load": [5, 7]}),
        ("n,size\n1,5 big\n2,x 6\n3,7 or 8\n", {"n": [1, 2, 3], "size": ["5 big", "x 6", "7 or 8"]}),
        ("a,ok\n1,TRUE\n2,false\n", {"a": [1, 2], "ok": [True, False]}),
        (
            "t\tlabels\na\t1,2,7\nb\t3\nc\t4,5\nd\t2,3,4\n",
            {"t": list("abcd"), "labels": ["1,2,7", "3", "4,5", "2,3,4"]},
        ),
        ('t\ty\n"Hi" he said\t1\n"Oh\t0\n', {"t": ['"Hi" he said', '"Oh'], "y": [1, 0]}),
        ('t\ty\n"Oh\t1\nno\t0\na 6"\t1\n', {"t": ['"Oh', "no", 'a 6"'], "y": [1, 0, 1]}),
        ('t,y\n"a \\"b\\", c",1\nd,0\n', {"t": ['a "b", c', "d"], "y": [1, 0]}),
    ],
)
def test_small_tables_that_invite_a_misreading(saved, text, columns):
    assert bt.read_table(saved(text)).to_dict("list") == columns


def test_a_named_column_shows_the_header_where_everything_is_words(saved):
    table = load_table(saved("Source,survey\n\ntext,label\na,pos\nb,neg\n"), text=["text"])
    assert table.frame.to_dict("list") == {"text": ["a", "b"], "label": ["pos", "neg"]}


def test_a_named_lone_column_keeps_its_commas(saved):
    assert load_table(saved("Term\nf(a,b)\ng(b,c)\n"), text=["term"]).frame["Term"].tolist() == [
        "f(a,b)",
        "g(b,c)",
    ]
    assert load_table(saved("Term\nterm,y\nf,1\n"), text=["term"]).frame.shape == (1, 2)


def test_a_cell_may_be_longer_than_the_sample_that_shows_the_separator(saved):
    term = "f(a," * 300_000
    assert load_table(saved(f'term,y\n"{term}",1\n'), text=["term"]).frame.values.tolist() == [[term, 1]]


def test_lines_keep_their_numbers_past_the_last_quotation_and_across_blocks(saved, monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 20)
    rows = "".join(f"x,{line}\n" for line in range(5, 60))
    table = load_table(saved(f'text,line\n"a\nb",2\n\n{rows}'))
    assert table.lines.tolist() == table.frame["line"].tolist() == [2, *range(5, 60)]


def test_an_empty_line_in_a_lone_column_is_a_missing_value(saved):
    np.testing.assert_array_equal(bt.read_table(saved("y\n1\n\n3\n\n"))["y"], [1, np.nan, 3])


def test_texts_stay_as_written(saved):
    texts = ["NA", "None", "", "007", 'She said "no",\nthen left', "f(X,g(a,Y))", "-9999", "=1+1"]
    path = saved(pd.DataFrame({"Story": texts, "code": range(8)}).to_csv(index=False))
    table = load_table(path, text=["story"])
    assert table.frame["Story"].tolist() == texts
    assert table.where(5) == "line 8"
    assert bt.read_table(path)["Story"][:2].tolist() == ["NA", "None"]


CELL = st.text("ab 1,;|\t\"'\n#é-", max_size=12).map(str.strip)


@given(st.lists(st.tuples(CELL, st.floats(-900, 900), CELL), min_size=1, max_size=8), st.sampled_from(",;\t"))
@settings(max_examples=50)
def test_what_pandas_writes_comes_back(tmp_path_factory, rows, separator):
    frame = pd.DataFrame(rows, columns=["text", "value", "more"])
    frame.to_csv(path := tmp_path_factory.getbasetemp() / "written.csv", sep=separator, index=False)
    read = load_table(path, ReadOptions(decimal="."), text=["text", "more"]).frame
    assert read.to_dict("list") == frame.to_dict("list")


def test_missing_codes_count_only_where_they_stand_apart():
    frame = pd.DataFrame(
        {
            "temperature": [3.5, -9999, -99.9, 4],
            "pressure": [998.0, 999.0, 999.9, 1001],
            "direction": [10, 999, 350, 999],
            "gas": [2.5, -200, 3, np.inf],
            "rain": ["0", "M", "n/a", "1"],
        }
    )
    read = bt.read_table(frame, missing=["-200,M"])
    assert read.isna().sum().tolist() == [2, 0, 2, 2, 2]
    assert "Took -9999 as missing: 1 in 'temperature'." in read.attrs["notes"]
    assert frame["temperature"][1] == -9999  # the caller's frame is untouched


@pytest.mark.parametrize(
    ("others", "code", "times", "real"),
    [
        (np.linspace(-70, 900, 40), -99, 1, True),
        (np.arange(-70, 900), -99, 2, True),
        (np.random.default_rng(0).normal(20, 35, 200).round(), -99, 1, True),
        (np.linspace(-700, 9000, 30), -999, 1, True),
        ([-60, 20, 300], -99, 1, True),
        ([199, 249, 299] * 5, 999, 4, True),
        (np.arange(-30, 110), -99, 1, False),  # degrees Fahrenheit
        (np.linspace(-70, 900, 40), -99, 9, False),
        (np.linspace(-3, 90_000, 40), -9999, 1, False),
        (np.linspace(0, 3000, 40), -99, 1, False),
    ],
)
def test_a_usual_code_in_the_tail_of_the_other_values_is_real(others, code, times, real):
    frame = pd.DataFrame({"y": [*others, *[code] * times]})
    assert bt.read_table(frame)["y"].isna().sum() == (0 if real else times)
    assert bt.read_table(frame, missing="as-written")["y"].tolist() == frame["y"].tolist()


def test_an_unknown_code_is_kept_and_pointed_out():
    read = bt.read_table(pd.DataFrame({"gas": [*np.linspace(1, 9, 30), -200, -200, -200]}))
    assert read["gas"].min() == -200
    assert any("--missing=-200" in note for note in read.attrs["notes"])


@pytest.mark.parametrize(("decimal", "expected"), [(".", 1234), (",", 1.234)])
def test_an_ambiguous_comma_needs_the_flag(saved, decimal, expected):
    path = saved("a\tb\nx\t987\ny\t1,234\n")
    with pytest.raises(bt.InputError, match=r"'1,234' \(line 3, column 'b'\).*--decimal"):
        bt.read_table(path)
    assert bt.read_table(path, decimal=decimal)["b"].tolist() == [987, expected]


def test_other_columns_settle_an_ambiguous_point(saved):
    assert bt.read_table(saved("a;b\n0,5;987\n1,5;1.234\n"))["b"].tolist() == [987, 1234]


def test_the_recorded_choices_settle_a_file_that_is_too_short_to_show_them(saved):
    chosen = load_table(saved(EUROPEAN.encode("cp1252")), ReadOptions(missing=("M",))).choices
    assert chosen == ReadOptions(missing=("M",), encoding="CP1252", decimal=",", delimiter=";")
    short = saved("a;b\nx;987\ny;1,234\n")
    with pytest.raises(bt.InputError, match="--decimal"):
        load_table(short)
    assert load_table(short, chosen).frame["b"].tolist() == [987, 1.234]


def test_another_encoding_by_name(saved):
    path = saved("город,n\nТверь,1\n".encode("cp1251"))
    assert bt.read_table(path, encoding="cp1251").to_dict("list") == {"город": ["Тверь"], "n": [1]}
    with pytest.raises(bt.InputError, match="not in utf-8"):
        bt.read_table(path, encoding="utf-8")
    assert read_text(path, "cp1251") == "город,n\nТверь,1\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", ["–3,5 €\n" * 50, "°C,µg/m³\n1,2\n", "1,x\n" * 5000 + "2,é\n"], ids=len)
def test_symbols_do_not_mislead_the_choice_of_encoding(saved, text, encoding):
    assert read_text(saved(text.encode(encoding))) == text


def test_nested_json_fields_and_lists(saved):
    records = [{"a": {"b": 1}, "tags": ["x", "y"]}, {"a": {"b": "2"}, "tags": []}]
    frame = bt.read_table(saved("\n".join(map(json.dumps, records))))
    assert frame.to_dict("list") == {"tags": [["x", "y"], []], "a.b": [1, 2]}


def test_columns_are_found_in_any_case_or_the_nearest_is_suggested():
    columns = ["Date Time", "T (degC)", "Tdew (degC)", "rain, mm"]
    assert find_columns(columns, ["date_time,t (DEGC)", "Rain, mm"]) == ["Date Time", "T (degC)", "rain, mm"]
    for typed in ("T", "T(degC)"):
        with pytest.raises(bt.InputError, match=r"\(--target\). Did you mean 'T \(degC\)'"):
            find_column(columns, typed, "--target")
    with pytest.raises(bt.InputError, match="could be any of 'ab', 'AB'"):
        find_column(["ab", "AB"], "Ab")


def test_written_text_cannot_run_in_a_spreadsheet(tmp_path):
    write_csv(
        pd.DataFrame({"=name": ["=1+1", "@x", "é\rb"], "n": [-1.5, 2, 3]}), path := tmp_path / "out.csv"
    )
    assert path.read_bytes().decode() == "\ufeff'=name,n\r\n'=1+1,-1.5\r\n'@x,2.0\r\n\"é\rb\",3.0\r\n"


def test_reading_does_not_import_torch():
    code = "import sys, backthrough; backthrough.read_table; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("name", ["text/values.csv.gz", "trees/listops.csv.gz"])
def test_public_tables_agree_with_pandas(data, name):
    expected = pd.read_csv(data / name).map(lambda cell: cell.strip() if isinstance(cell, str) else cell)
    pd.testing.assert_frame_equal(bt.read_table(data / name), expected)
