import itertools

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import cohen_kappa_score

import backthrough as bt
from backthrough.tasks.text.agreement import icc, icc_beyond_size, krippendorff, rater_kappa, totals
from backthrough.tasks.text.raters import Ratings


def ratings(**by_rater):
    """Each rater's answers in one category, with NaN for none."""
    answers = np.array([*by_rater.values()], float)
    texts, raters = (
        np.tile(np.arange(answers.shape[1]), len(answers)),
        np.repeat([*by_rater], answers.shape[1]),
    )
    return Ratings(texts, raters.tolist(), answers.reshape(-1, 1) == 1, np.isfinite(answers.reshape(-1, 1)))


@pytest.mark.parametrize(
    ("rule", "codes"),
    [
        ("majority", [1, 1, 0, 0, 1]),
        ("agreed", [1, None, None, 0, 1]),
        ("any", [1, 1, 1, 0, 1]),
        ("all", [1, 0, 0, 0, 1]),
        ("first", [1, 0, 1, 0, 1]),
        ("Cem", [1, 1, 0, 0, None]),
    ],
)
def test_the_rules_for_the_truth(rule, codes):
    given = ratings(anna=[1, 0, 1, 0, np.nan], ben=[1, 1, 0, 0, 1], cem=[1, 1, 0, 0, np.nan])
    truth = given.truth(rule, "abcde")
    assert np.where(truth.known, truth.codes, None)[:, 0].tolist() == codes
    assert truth.targets[:, 0] == pytest.approx(codes if rule in ("any", "all") else [1, 2 / 3, 1 / 3, 0, 1])
    with pytest.raises(bt.InputError, match="or one of the raters"):
        given.truth("dora", "abcde")


def test_neither_rater_wins_the_ties_whichever_comes_first():
    words, yes, no = [f"text {number}" for number in range(400)], np.ones(400), np.zeros(400)
    codes = ratings(anna=yes, ben=no).truth("majority", words).codes
    assert 0.42 < codes.mean() < 0.58
    assert np.array_equal(ratings(ben=no, anna=yes).truth("majority", words).codes, codes)


def test_three_raters_with_three_classes_still_give_a_text_one():
    given = Ratings(
        np.repeat([0, 1], 3), [*"abcabc"], np.eye(3, dtype=bool)[[0, 1, 2, 2, 1, 2]], np.ones((6, 3), bool)
    )
    codes = given.truth("majority", "xy").codes
    assert (codes.sum(1).tolist(), codes[1].argmax()) == ([1, 1], 2)


def test_alpha_and_kappa_follow_their_definitions():
    rng = np.random.default_rng(0)
    answers = ((rng.random(60) < 0.3) ^ (rng.random((3, 60)) < 0.15)).astype(float)
    assert rater_kappa(ratings(a=answers[0], b=answers[1]))[0] == pytest.approx(
        cohen_kappa_score(*answers[:2])
    )

    answers[rng.random(answers.shape) < 0.3] = np.nan
    units = [unit for each in answers.T if len(unit := each[~np.isnan(each)]) > 1]
    pooled = np.concatenate(units)
    observed = sum(a != b for unit in units for a, b in itertools.permutations(unit, 2) if len(unit) == 2)
    observed += (
        sum(a != b for unit in units for a, b in itertools.permutations(unit, 2) if len(unit) == 3) / 2
    )
    expected = np.mean([a != b for a, b in itertools.permutations(pooled, 2)])
    alpha = krippendorff(ratings(**dict(zip("abc", answers, strict=True))))[0]
    assert alpha == pytest.approx(1 - observed / len(pooled) / expected)


def test_group_sizes_alone_give_a_high_icc_but_none_beyond_size():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(300), rng.integers(1, 60, 300))
    points, known = (rng.random((len(groups), 2)) < 0.3).astype(float), np.ones(len(groups), bool)
    assert icc(totals(points, known, groups)).value > 0.7
    assert abs(icc_beyond_size(points, known, groups)) < 0.15
    even = np.arange(len(groups)) % 2000
    known[len(groups) // 2000 * 2000 :] = False
    assert icc_beyond_size(points, known, even) == pytest.approx(icc(totals(points, known, even)).value)


def test_the_verdict_sets_the_model_beside_the_raters(stories, quick, tmp_path):
    slips = np.random.default_rng(0).random((2, len(stories))) < 0.1
    anna, ben = stories["hope"].to_numpy() ^ slips
    frame = stories[["story", "person"]].assign(anna=anna, ben=ben)
    run = bt.compare_text(frame, **quick, rater="anna,ben", group="person", threshold="f1", out=tmp_path)
    (row,) = pd.read_csv(run.path / "figures/usability.csv").to_dict("records")
    assert row["Raters' kappa"] == pytest.approx(cohen_kappa_score(anna, ben))
    assert f"kappa with each other is {cohen_kappa_score(anna, ben):.2f}" in " ".join(run.results["findings"])
    # Each rater errs on their own, so a model that is right agrees with either more than they do with each other.
    assert row["Kappa with one rater"] > row["Raters' kappa"]
    assert "does as well as they do in 1 of 1 category" in " ".join(run.results["findings"])
