"""The separator is the mark under which the file looks most like a table."""

from pathlib import Path

import pytest

import backthrough as bt
from backthrough.tables import ReadOptions, load_table

CASES = Path(__file__).with_name("cases")
MARKS = ["\t", ";", ",", "|", "::"]


def test_a_short_table_under_a_long_preamble():
    for text in ([], ["temp"]):
        table = load_table(CASES / "tab_preamble.csv", text=text)
        assert table.frame.shape == (10, 4) and "Skipped 28 lines above the table." in table.notes


@pytest.mark.parametrize("above", MARKS)
@pytest.mark.parametrize("mark", [*MARKS, " "])
def test_any_preamble_over_any_table(saved, above, mark):
    preamble = "".join(f"Setting_{at}{above}{at * 1.5}\n" for at in range(40))
    rows = "".join(mark.join([f"2024-06-{day:02}", "1.5", str(day), "ok"]) + "\n" for day in range(1, 13))
    frame = bt.read_table(saved(f"{preamble}\n{mark.join(['date', 'wind', 'temp', 'state'])}\n{rows}"))
    assert frame["temp"].tolist() == [*range(1, 13)]


@pytest.mark.parametrize("inner", [";", ",", "|", ", ", " "])
@pytest.mark.parametrize("mark", MARKS)
def test_another_mark_in_every_row_does_not_win(saved, inner, mark):
    if inner.strip() != mark:
        frame = bt.read_table(saved(f"text{mark}codes\n" + f"it came late{mark}joy{inner}fear\n" * 30))
        assert frame.iloc[-1].to_dict() == {"text": "it came late", "codes": f"joy{inner}fear"}


@pytest.mark.parametrize(
    ("text", "last"),
    [
        ("level\n" + "1 234,5\n" * 9, [1234.5]),
        ("a b\n" + "100 200\n" * 9, [100, 200]),
        ("name\n" + "room 12\n" * 9, ["room 12"]),
        ("name value\n" + "room 12\n" * 9, ["room", 12]),
        ("room name\tvalue\n" + "room 12\t3\n" * 9, ["room 12", 3]),
        ("Title\nRows,9\na,b\n" + "12,345\n" * 9, [12, 345]),
        ("a;b\n" + "1;2\n" * 9 + "\nSource: one, two\nSee also three, four\n", [1, 2]),
        ('a::b\n1::"std::sort"\n2::"std::find"\n', [2, "std::find"]),
    ],
)
def test_close_calls(saved, text, last):
    assert bt.read_table(saved(text)).iloc[-1].tolist() == last


def test_a_delimiter_of_several_marks(saved):
    assert load_table(saved("a~|~b\n1~|~x|y\n"), ReadOptions(delimiter="~|~")).frame.values.tolist() == [
        [1, "x|y"]
    ]


def test_no_break_spaces_are_spaces(saved):
    values = bt.read_table(CASES / "no_break_spaces.csv")["conso"]
    assert (values.count(), values.min(), values.max()) == (200, 345.3, 1875.24)
    assert bt.read_table(saved("a;b\nx;€\u00a01\u202f200,5\ny;€\u00a03,5\n"))["b"].tolist() == [1200.5, 3.5]


@pytest.mark.parametrize("rows", [3, 300])
@pytest.mark.parametrize(
    ("mark", "cell"),
    [
        ("\t", "12,5 kW"),
        ("\t", "(a:0.1,b:0.2,(c:1,d:2));"),
        (",", "1;2;3;4"),
        (",", '"' + "cold, and slow\n" * 7 + '"'),
        (",", '"' + "cold; and\tslow\n" * 300 + '"'),
    ],
    ids=["unit", "newick", "codes", "lines", "pages"],
)
def test_names_over_rows_of_their_width_win_whatever_the_cells_hold(saved, mark, cell, rows):
    content = f"key{mark}body\n" + "".join(f"{at}{mark}{cell}\n" for at in range(rows))
    table = load_table(saved(content))
    assert table.frame.columns.tolist() == ["key", "body"] and table.frame["key"].tolist() == [*range(rows)]
