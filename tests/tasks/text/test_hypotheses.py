import numpy as np
import pytest
from sklearn.metrics import roc_curve

from backthrough.tasks.text.paper import hypotheses
from backthrough.tasks.text.paper.hypotheses import CellPair, conclusions, sensitivity_at

PREVALENCE = np.array([0.1, 0.3])


def pair(seed, *, shift=0.0, skill=0.0, seeds=3, groups=30, size=40):
    """Two simulated cells. The LSTM's logits are higher by `shift`, and by `skill` more where they should be."""
    rng = np.random.default_rng(seed)
    group = np.repeat(np.arange(groups), size)
    truth = rng.random((len(group), 2)) < PREVALENCE
    shared = 1.5 * truth - 1.8 + rng.standard_normal(truth.shape)

    def cell(bonus):
        taste = 0.3 * rng.standard_normal(
            (2, groups, 2)
        )  # for each group's texts with and without a category
        own = shared + bonus + np.where(truth, taste[0, group], taste[1, group])
        return [
            hypotheses.Tested(
                0, truth, group, own + 0.3 * rng.standard_normal(truth.shape) + rng.normal(0, 0.03)
            )
            for _ in range(seeds)
        ]

    return CellPair(("gru", "lstm"), cell(0), cell(shift + skill * truth), ["rare", "common"], PREVALENCE)


def test_a_shifted_threshold_gives_the_papers_result_until_specificity_is_equal():
    table = pair(0, shift=1).hypotheses()
    assert table["result"].tolist() == ["supported"] * 3 + ["no detectable difference"]
    first, second = conclusions(table, ("gru", "lstm"))
    assert "gru is more specific" in first and "lstm is more sensitive" in first
    assert "shifted threshold" in second
    assert pair(0, shift=-1).hypotheses()["result"].tolist()[1:3] == ["contradicted"] * 2


def test_a_better_cell_stays_more_sensitive_at_equal_specificity():
    table = pair(0, shift=0.5, skill=0.7).hypotheses()
    assert table["result"].tolist()[1:] == ["supported"] * 3
    assert "shifted" not in conclusions(table, ("gru", "lstm"))[1]


def test_equal_cells_are_seldom_told_apart_although_a_groups_texts_are_alike():
    claims = [(pair(seed, seeds=2, groups=12).hypotheses()["p"] < 0.05).any() for seed in range(60)]
    assert np.mean(claims) <= 0.1


def test_one_seed_on_one_split_supports_no_claim():
    table = pair(0, shift=1, seeds=1).hypotheses()
    assert set(table["result"]) == {"not tested"}
    assert "two seeds or folds" in conclusions(table, ("gru", "lstm"))[0]


def test_sensitivity_at_a_specificity_lies_on_scikit_learns_roc_curve():
    fit = pair(1).gru[0]
    alarms, expected = np.array([40, 200]) / (~fit.truth).sum(0), []
    for truth, logits, rate in zip(fit.truth.T, fit.logits.T, alarms, strict=True):
        false, true, _ = roc_curve(truth, logits)
        expected.append(true[false <= rate + 1e-12].max())
    assert sensitivity_at(fit, alarms).value == pytest.approx(np.mean(expected))
