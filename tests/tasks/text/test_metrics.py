import numpy as np
import pytest
from sklearn import metrics as sk

from backthrough.tasks.shared.blending import blended, fit_blend
from backthrough.tasks.shared.classification import outcomes, ranking, rates, sum_by, summary
from backthrough.tasks.shared.thresholds import Rule


def cases(seed, texts=300):
    """Scores are rounded, so that many are tied."""
    rng = np.random.default_rng(seed)
    truth = rng.random((texts, 4)) < [0.03, 0.2, 0.5, 0.9]
    scores = (truth + rng.standard_normal(truth.shape)).round(1).astype(np.float32)
    return truth, scores > 0.7, scores


@pytest.mark.parametrize("seed", range(3))
def test_scores_equal_scikit_learns(seed):
    truth, decisions, scores = cases(seed)
    ours = rates(outcomes(truth, decisions).sum(0)) | ranking(truth, scores)
    theirs = {
        "accuracy": (sk.accuracy_score, decisions),
        "sensitivity": (sk.recall_score, decisions),
        "specificity": (lambda *pair: sk.recall_score(*pair, pos_label=False), decisions),
        "precision": (sk.precision_score, decisions),
        "f1": (sk.f1_score, decisions),
        "kappa": (sk.cohen_kappa_score, decisions),
        "auroc": (sk.roc_auc_score, scores),
        "average_precision": (sk.average_precision_score, scores),
    }
    means = summary(truth, decisions, scores)
    for key, (score, given) in theirs.items():
        expected = [score(*pair) for pair in zip(truth.T, given.T, strict=True)]
        assert ours[key] == pytest.approx(expected, abs=1e-12)
        assert means["macro_f1" if key == "f1" else key] == pytest.approx(np.mean(expected), abs=1e-12)


def test_what_is_undefined_is_nan_and_no_part_of_a_mean():
    truth, decisions, scores = cases(0)
    truth[:, 0] = decisions[:, 0] = False
    each = rates(outcomes(truth, decisions).sum(0)) | ranking(truth, scores)
    undefined = {key for key, values in each.items() if np.isnan(values[0])}
    assert undefined == {"sensitivity", "precision", "f1", "kappa", "auroc", "average_precision"}

    expected = sk.f1_score(truth[:, 1:], decisions[:, 1:], average="macro")
    assert summary(truth, decisions, scores)["macro_f1"] == pytest.approx(expected)
    decisions[0, 0] = True  # every model is averaged over the same categories
    assert summary(truth, decisions, scores)["macro_f1"] == pytest.approx(expected)


def test_sums_by_key_do_not_overflow_or_saturate():
    keys = np.array([7, 2, 7] * 200)
    assert sum_by(np.ones((600, 1), bool), keys).tolist() == [[200], [400]]


@pytest.mark.parametrize("share", [0.5, 0.9, 1.0])
@pytest.mark.parametrize("aim", ["sensitivity", "specificity"])
def test_a_required_rate_is_reached_and_the_other_is_the_best_possible(aim, share):
    truth, _, logits = cases(1)
    rule = Rule("any", **{aim: share})
    reached = rates(outcomes(truth, rule.decide(logits, rule.thresholds(truth, logits))).sum(0))
    for category in range(4):
        alarms, found, _ = sk.roc_curve(truth[:, category], logits[:, category], drop_intermediate=False)
        curve = {"sensitivity": found, "specificity": 1 - alarms}
        (other,) = curve.keys() - {aim}
        assert reached[aim][category] >= share
        assert reached[other][category] == pytest.approx(curve[other][curve[aim] >= share - 1e-12].max())


def test_the_threshold_for_f1_is_half_the_best_f1_when_probabilities_are_true():
    """Calling one more text raises F1 just when its probability is above F1 / 2."""
    rng = np.random.default_rng(0)
    logits = rng.normal(-3, 2, (20_000, 1)).astype(np.float32)
    truth = rng.random(logits.shape) < 1 / (1 + np.exp(-logits))
    (threshold,) = Rule("any").thresholds(truth, logits)
    precision, recall, _ = sk.precision_recall_curve(truth, logits)
    best = np.max(2 * precision * recall / (precision + recall))
    assert 1 / (1 + np.exp(-threshold)) == pytest.approx(best / 2, abs=0.03)
    assert sk.f1_score(truth, logits > threshold) > best - 0.005


def test_classes_exclude_each_other():
    logits, zeros = np.array([[2, 1, -1], [-3, -2, -4]], np.float32), np.zeros(3)
    assert Rule("any").decide(logits, zeros).tolist() == [[1, 1, 0], [0, 0, 0]]
    assert Rule("one or none").decide(logits, zeros).tolist() == [[1, 0, 0], [0, 0, 0]]
    assert Rule("one").decide(logits, zeros).tolist() == [[1, 0, 0], [0, 1, 0]]
    assert Rule("one").probabilities(logits).sum(1) == pytest.approx(1)


def test_the_blend_trusts_in_each_category_the_member_that_knows_it():
    rng = np.random.default_rng(0)
    true, noise = rng.normal(0, 2, (2, 4000, 2)).astype(np.float32)
    truth = rng.random(true.shape) < 1 / (1 + np.exp(-true))
    members = [np.where([True, False], true, noise), np.where([False, True], true, noise)]
    weights = fit_blend(truth, members)
    assert weights == pytest.approx(np.array([[1, 0, 0], [0, 1, 0]]), abs=0.1)
    assert np.abs(blended(weights, members) - true).mean() < 0.2
