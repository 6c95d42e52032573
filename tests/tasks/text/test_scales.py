import itertools

import numpy as np
import pandas as pd
import pytest

import backthrough as bt
from backthrough.settings.text import TextSettings
from backthrough.tasks.shared.classification import sum_by
from backthrough.tasks.text.agreement import icc, measures, rater_agreement
from backthrough.tasks.text.corpus import read_corpus
from backthrough.tasks.text.scales import read_scales

SUCCESS, FAILURE = {"NS", "IS", "ES", "P", "A+"}, {"NF", "IF", "EF", "C", "A-", "F"}
NAMES = sorted(SUCCESS | FAILURE)

# Shrout and Fleiss (1979), table 2: six targets and four judges.
RATINGS = [[9, 2, 5, 8], [6, 1, 3, 2], [8, 4, 6, 8], [7, 1, 2, 6], [10, 5, 6, 9], [6, 2, 4, 7]]


def test_icc_equals_shrout_and_fleisss_example():
    found = icc(RATINGS)
    assert round(found.value, 2) == 0.29
    targets, judges, error = 11.24, 32.49, 1.02  # their table 3
    assert found.value == pytest.approx(
        (targets - error) / (targets + 3 * error + 4 * (judges - error) / 6), abs=1e-3
    )
    assert (round(found.low, 3), round(found.high, 2)) == (0.019, 0.76)  # as R's psych::ICC prints them


def test_icc_counts_a_constant_offset_as_disagreement():
    scores = np.arange(10)
    assert icc(np.column_stack([scores, scores])).value == 1
    spread = scores.var(ddof=1)
    assert icc(np.column_stack([scores, scores + 4])).value == pytest.approx(spread / (spread + 4**2 / 2))
    assert np.isnan(icc(np.zeros((5, 2)))).all()
    assert np.isnan(icc([[1, 2]])).all()


def test_the_theme_rules_on_all_2048_codings():
    codes = np.array(list(itertools.product([False, True], repeat=11)))
    hope, fear = read_scales(["Heckhausen"], NAMES)
    found = np.column_stack(
        [hope.has_theme(codes), fear.has_theme(codes), hope.score(codes), fear.score(codes)]
    )
    assert len(found) == 2048
    for coding, points in zip(codes, found.tolist(), strict=True):
        story = set(itertools.compress(NAMES, coding))
        success = bool(story & {"NS", "ES"}) and story & FAILURE <= {"A-", "EF"}
        failure = bool(story & {"NF", "F"}) and story & SUCCESS <= {"IS"}
        assert points == [success, failure, len(story & SUCCESS) + success, len(story & FAILURE) + failure]
    assert found[:, :2].sum(0).tolist() == [3 * 2**5, 3 * 2**5]


def test_themes_are_settled_in_each_story_before_the_sum():
    stories = np.array([[name == code for name in NAMES] for code in ("NS", "F")])
    person = np.zeros(2, int)
    assert [sum_by(scale.score(stories), person).item() for scale in read_scales(["heckhausen"], NAMES)] == [
        2,
        2,
    ]


@pytest.mark.parametrize(("plus", "minus"), [("Apos", "Aneg"), ("a_plus", "a_minus"), ("A+", "A–")])
def test_the_affect_categories_may_be_spelled_without_signs(plus, minus):
    names = [{"A+": plus, "A-": minus}.get(name, name.lower()) for name in NAMES]
    assert read_scales(["heckhausen"], names) == read_scales(["heckhausen"], NAMES)


def test_a_scale_may_name_a_category_with_a_comma():
    (scale,) = read_scales(["safe = Health, safety, order"], ["joy", "Health, safety", "Order"])
    assert (scale.name, scale.members) == ("safe", [1, 2])


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("heckhausen", "lacks NS, IS"),
        ("x=a,c", "names 'c'"),
        ("a", "NAME=CATEGORY"),
        ("a=b", "already names"),
    ],
)
def test_a_wrong_scale_is_refused(spec, message):
    with pytest.raises(bt.InputError, match=message):
        read_scales([spec], ["a", "b"])


def test_raters_are_compared_on_each_persons_total():
    """Six persons wrote ten stories each, and four raters' totals are Shrout and Fleiss's ratings."""
    rows = [
        (f"story {story}", person, f"rater {rater}", int(story < total))
        for person, totals in enumerate(RATINGS)
        for rater, total in enumerate(totals)
        for story in range(10)
    ]
    frame = pd.DataFrame(
        [*rows, ("coded once", 0, "rater 0", 1)], columns=["text", "person", "rater", "hope"]
    )
    corpus = read_corpus(frame, TextSettings(text="text", group="person", rater="rater"))
    assert len(corpus.texts) == 61
    assert corpus.targets[:10].sum() == 6  # This is the mean of 9, 2, 5 and 8.
    (row,) = rater_agreement(corpus, measures(corpus.categories, [])).itertuples()
    assert (row.cases, round(row.icc, 2)) == (6, 0.29)
