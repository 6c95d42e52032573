from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import backthrough as bt
from backthrough.settings.text import TextSettings
from backthrough.tasks.text.corpus import read_corpus

CASES = Path(__file__).with_name("cases")
CODES = [[1, 0, 0], [1, 1, 0], [0, 0, 0], [0, 1, 1]]


def read(columns, **options):
    data = columns
    if isinstance(columns, dict):
        data = pd.DataFrame(columns).assign(text=lambda frame: [f"text {row}" for row in frame.index])
    return read_corpus(data, TextSettings(text="text", **options))


def answers(corpus):
    """The codes, with None for an unknown one."""
    return np.where(corpus.known, corpus.codes, None).tolist()


def test_the_stored_cases(tmp_path):
    slots = read(CASES / "label_slots.csv", labels="code1,code2,code3")
    assert dict(zip(slots.categories, slots.codes.sum(0), strict=True)) == {
        "broken": 57,
        "late": 73,
        "price": 58,
    }
    pd.read_json(CASES / "multi_hot_labels.jsonl", lines=True).to_csv(tmp_path / "lists.csv", index=False)
    for path in (CASES / "multi_hot_labels.jsonl", tmp_path / "lists.csv"):
        lists = read(path, labels="label")
        assert lists.categories == ["label[0]", "label[1]", "label[2]"]
        assert np.array_equal(lists.codes, slots.codes[:, [1, 2, 0]])


@pytest.mark.parametrize(
    "write",
    [
        list,
        str,
        np.array,
        lambda codes: str(np.array(codes)),
        lambda codes: str(np.array(codes, float)),
        lambda codes: str([*map(float, codes)]),
        lambda codes: str([*map(bool, codes)]),
        lambda codes: str(tuple(codes)),
        lambda codes: ";".join(map(str, codes)),
    ],
)
def test_lists_with_a_place_for_each_category(write):
    assert answers(read({"label": [*map(write, CODES)]}, labels="label")) == CODES


def test_lists_of_class_numbers_and_ragged_lists():
    assert answers(read({"label": [[0], [0, 1], [], [1]]}, labels="label")) == [
        [1, 0],
        [1, 1],
        [0, 0],
        [0, 1],
    ]
    with pytest.raises(bt.InputError, match=r"row 3, column 'label'\) is not a list of 3 codes"):
        read({"label": ["[0, 1, 0]", "[1, 1, 0]", "[0, 1]"]}, labels="label")
    with pytest.raises(bt.InputError, match=r"row 17, column 'label'\) is not a list of 3 codes"):
        read({"label": [*CODES * 4, [0, 2, 0]]}, labels="label")
    for gap in ([0, None, 1], "[0, None, 1]", "[0, nan, 1]"):
        assert answers(read({"label": [*CODES, gap]}, labels="label"))[-1] == [0, None, 1]


@pytest.mark.parametrize("filler", ["", "NONE", "-", "0"])
@pytest.mark.parametrize("names", ["abc", "123"])
def test_a_first_and_a_second_code(names, filler):
    a, b, c = names
    slots = {"first": [a, b, filler, c, a, c, a], "second": [filler, a, filler, b, filler, filler, filler]}
    assert answers(read(slots, labels="first,second"))[:4] == CODES


@pytest.mark.parametrize(
    "columns",
    [
        {"a": ["x1", "x2", "x1", "x3"], "b": ["x1", "x2", "x2", "x3"]},  # two raters
        {"a": ["pay", "work", "pay", "work"], "b": ["good", "bad", "bad", "good"]},  # two questions
        {"a": [2, 0, 3, 0, 0, 1], "b": [0, 2, 0, 0, 3, 0]},  # two ratings
    ],
)
def test_other_columns_are_not_taken_for_a_first_and_a_second_code(columns):
    with pytest.raises(bt.InputError, match=r"is not a code.*--rater A,B"):
        read(columns, labels="a,b")


@pytest.mark.parametrize("no", ["not_present", "Not present", "absent"])
def test_present_and_not(no):
    assert answers(read({"a": ["present", no, "Present"]})) == [[1], [0], [1]]


def test_na_is_unknown_and_a_row_of_it_is_not_yet_coded():
    corpus = read({"a": ["1", "0", "NA", "NA", "", "0"], "b": ["NA", "1", "0", "NA", "", ""]})
    assert answers(corpus) == [[1, None], [0, 1], [None, 0], [0, None]]
    assert corpus.uncoded.to_dict("list") == {"row": [4, 5], "text": ["text 3", "text 4"]}
    assert answers(read({"a": ["x", "", "NA"], "b": ["1", "NA", "1"]})) == [[1, 1], [0, 0], [None, 1]]
    assert read({"class": ["a", "NA", "b", ""]}, labels="class").texts == ["text 0", "text 2", "text 3"]


def test_raters_in_columns_give_what_raters_in_rows_do():
    classes = {"anna": ["pay", "work", "pay", "none", ""], "ben": ["pay", "pay", "", "work", ""]}
    marks = {
        "pay_anna": [1, 0, 1, 0, None],
        "work_anna": [0, 1, 0, 0, None],
        "Ben: pay": [1, 1, None, 0, None],
        "work (ben)": [0, 0, None, 1, None],
    }
    rows = pd.DataFrame(
        [(0, "anna", 1, 0), (0, "ben", 1, 0), (1, "ben", 1, 0), (1, "anna", 0, 1),
         (2, "anna", 1, 0), (3, "anna", 0, 0), (3, "ben", 0, 1)],
        columns=["text", "by", "pay", "work"],
    ).assign(text=lambda frame: "text " + frame["text"].astype(str))  # fmt: skip
    expected = read(rows, rater="by")
    assert expected.targets.tolist() == [[1, 0], [0.5, 0.5], [1, 0], [0, 0.5]]
    for columns in (classes, marks):
        corpus = read(columns, rater="anna,ben")
        assert (corpus.categories, corpus.targets.tolist()) == (["pay", "work"], expected.targets.tolist())
        assert (answers(corpus), len(corpus.uncoded)) == (answers(expected), 1)
    assert read({"anna": [1, 0, 1], "ben": [1, 0, 0]}, rater="anna,ben").targets.tolist() == [[1], [0], [0.5]]
    with pytest.raises(bt.InputError, match="'ben' has none for 'work'"):
        read({name: marks[name] for name in [*marks][:3]}, rater="anna,ben")
