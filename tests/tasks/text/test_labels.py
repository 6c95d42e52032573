import numpy as np
import pandas as pd
import pytest

import backthrough as bt
from backthrough.settings.text import TextSettings
from backthrough.tasks.text.corpus import read_corpus

TEXTS = ["Er übt.", "NA", "", "=1+1", "他很高兴"]
CODES = [[1, 0], [1, 1], [0, 0], [0, 1], [1, 0]]


def read(data, **options):
    return read_corpus(data, TextSettings(text="text", **options))


def saved(tmp_path, columns, **options):
    path = tmp_path / "coded.csv"
    pd.DataFrame({"id": range(1, 6), "text": TEXTS, **columns}).to_csv(path, index=False, **options)
    return path


@pytest.mark.parametrize(
    ("no", "yes"),
    [
        (0, 1),
        ("0.0", "1.0"),
        (",00", "1,00"),
        ("0.000000000000000000e+00", "1.000000000000000000e+00"),
        ("0,00E+00", "1,00E+00"),
        ("０", "１"),
        ("No", "YES"),
        ("", "x"),
        ("nein", "ja"),
        (False, True),
        ("", 1),
    ],
)
@pytest.mark.parametrize("sep", [",", ";"])
def test_columns_of_marks_are_found(tmp_path, no, yes, sep):
    marks = np.array([no, yes], object)[np.array(CODES)]
    corpus = read(saved(tmp_path, {"sex": list("fmffm"), "anger": marks[:, 0], "joy": marks[:, 1]}, sep=sep))
    assert (corpus.texts, corpus.categories, corpus.codes.tolist()) == (TEXTS, ["anger", "joy"], CODES)
    assert any("none that vary, in 'id', 'sex'" in note for note in corpus.notes)


@pytest.mark.parametrize(
    ("cells", "names"),
    [
        (["anger", "anger;joy", "", "joy", "anger"], ["anger", "joy"]),
        (["anger", "joy, Anger. ", "-", "joy,", "anger"], ["anger", "joy"]),
        (["a, b", "a, b | c", "-", "c", "a, b"], ["a, b", "c"]),
        (["2", "2,10", "", "10", "2"], ["2", "10"]),
        ([["anger"], ["anger", "joy"], [], ["joy"], ["anger"]], ["anger", "joy"]),
    ],
)
def test_one_column_of_names(tmp_path, cells, names):
    for data in (saved(tmp_path, {"codes": cells}), pd.DataFrame({"text": TEXTS, "codes": cells})):
        corpus = read(data, labels="codes")
        assert (corpus.categories, corpus.codes.tolist()) == (names, CODES)


@pytest.mark.parametrize(
    ("cells", "names", "classes"),
    [
        ([0, 1, 2, 1, 0], ["0", "1", "2"], [0, 1, 2, 1, 0]),
        ([1, 2, 2, 1, 1], ["1", "2"], [0, 1, 1, 0, 0]),
        (["yes", "no", "maybe", "no", "yes"], ["maybe", "no", "yes"], [2, 1, 0, 1, 2]),
        (["Health, safety", "Pay", "Pay", "pay", "Pay"], ["Health, safety", "Pay"], [0, 1, 1, 1, 1]),
    ],
)
def test_one_column_of_classes(tmp_path, cells, names, classes):
    corpus = read(saved(tmp_path, {"class": cells}), labels="class")
    expected = np.eye(len(names))[classes] * [[bool(text)] for text in TEXTS]  # An empty text has no code.
    assert (corpus.categories, corpus.codes.tolist()) == (names, expected.tolist())


def test_a_rare_third_class_beside_0_and_1_is_a_class():
    frame = pd.DataFrame({"text": "word", "class": [0] * 50 + [1] * 50 + [2] * 3})
    assert read(frame, labels="class").codes.sum(0).tolist() == [50, 50, 3]


def test_a_category_can_be_ignored(tmp_path):
    path = saved(tmp_path, {"codes": ["a", "a;b", "c", "b", "a"], "x": [0, 1, 0, 1, 1], "y": [1, 0, 0, 0, 0]})
    assert read(path, labels="codes", ignore="C").codes.tolist() == CODES
    assert read(path, ignore="x").categories == ["y"]
    for options in ({"ignore": "z"}, {"labels": "codes", "ignore": "e"}):
        with pytest.raises(bt.InputError, match="neither a column nor a category"):
            read(path, **options)


def test_spss_and_excel_give_the_same(tmp_path):
    pyreadstat = pytest.importorskip("pyreadstat")
    frame = pd.DataFrame(CODES, columns=["anger", "joy"], dtype=float).assign(text=TEXTS)
    frame.loc[0, "joy"] = np.nan
    pyreadstat.write_sav(frame, tmp_path / "coded.sav")
    frame.replace("=1+1", "1+1").to_excel(tmp_path / "coded.xlsx", index=False)
    assert read(tmp_path / "coded.sav").texts == TEXTS
    for name in ("coded.sav", "coded.xlsx"):
        corpus = read(tmp_path / name)
        assert (corpus.categories, corpus.codes.tolist()) == (["anger", "joy"], CODES)
        assert corpus.known[0].tolist() == [True, False]


def test_a_slip_in_a_column_of_marks_is_named_and_not_passed_over():
    frame = pd.DataFrame({"text": "word", "anger": [0, 1] * 20, "joy": ["0", "1"] * 19 + ["l", "1"]})
    with pytest.raises(bt.InputError, match=r"'l' \(row 39, column 'joy'\) is not a code"):
        read(frame)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"mood": list("abcde")}, {}, "give their column with --labels"),
        ({"a": [1, 2, 1, 2, 1], "b": [2, 2, 1, 1, 1]}, {"labels": ["a", "b"]}, r"'2' \(line 3, column 'a'\)"),
        ({"a": [0, 1, 0, 1, 0]}, {"labels": "text"}, "another role"),
        (
            {"a": [0, 1, 0, 1, 0], "who": ["p", "", "NA", "#N/A", "r"]},
            {"group": "who"},
            "empty in 2 rows, first at line 3",
        ),
        ({"a": [0, 1, 0, 1, 0], "by": list("ppqqq")}, {"rater": "by"}, "two raters"),
    ],
)
def test_refusals_name_the_cause(tmp_path, columns, options, message):
    with pytest.raises(bt.InputError, match=message):
        read(saved(tmp_path, columns), **options)


def test_free_text_is_not_taken_for_classes():
    frame = pd.DataFrame({"text": "word", "remark": [f"remark {number}" for number in range(300)]})
    with pytest.raises(bt.InputError, match="300 categories, and the limit is 200"):
        read(frame, labels="remark")
