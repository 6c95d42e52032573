"""These scores compare a model's codes with the given ones. What is undefined is NaN, never 0.

Where a function takes `known`, the codes that it marks as false were never given, and count for nothing.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from backthrough.stats import Metric
from backthrough.tasks.shared.arrays import Codes, Floats

_LABELS = {
    "macro_f1": "macro-F1",
    "auroc": "AUROC",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "precision": "precision",
    "accuracy": "accuracy",
    "average_precision": "average precision",
    "kappa": "kappa",
}
METRICS = {key: Metric(key, label, higher_is_better=True) for key, label in _LABELS.items()}


def sides(truth: Codes, known: Codes | None = None) -> tuple[Codes, Codes]:
    """Mark the cases that have each category, and those that lack it."""
    return (truth, ~truth) if known is None else (truth & known, ~truth & known)


def outcomes(truth: Codes, decisions: Codes, known: Codes | None = None) -> Codes:
    """Mark the true positives, false positives, false negatives and true negatives: (cases, 4, categories)."""
    has, lacks = sides(truth, known)
    return np.stack([has & decisions, lacks & decisions, has & ~decisions, lacks & ~decisions], axis=1)


def rates(counts: NDArray[Any]) -> dict[str, Floats]:
    """Score each category, from `outcomes` summed over cases."""
    tp, fp, fn, tn = counts.astype(np.float64)
    cases = tp + fp + fn + tn
    return {
        "prevalence": ratio(tp + fn, cases),
        "accuracy": ratio(tp + tn, cases),
        "sensitivity": ratio(tp, tp + fn),
        "specificity": ratio(tn, tn + fp),
        "precision": ratio(tp, tp + fp),
        "f1": ratio(2 * tp, 2 * tp + fp + fn),
        "kappa": ratio(2 * (tp * tn - fp * fn), (tp + fp) * (fp + tn) + (tp + fn) * (fn + tn)),
    }


def ranking(truth: Codes, scores: NDArray[Any], known: Codes | None = None) -> dict[str, Floats]:
    """Compute each category's AUROC and average precision, which need no threshold.

    These are scikit-learn's numbers. Its checks of the arguments took a twentieth of a comparison of texts.
    """
    auroc, precision = np.full((2, truth.shape[1]), np.nan)
    present, absent = sides(truth, known)
    for category in np.flatnonzero(present.any(0) & np.isfinite(scores).all(0)):
        given = present[:, category] | absent[:, category]
        has, score = truth[given, category], scores[given, category]
        _, ties = np.unique(
            -score, return_inverse=True
        )  # Cases of one score are called together, highest first.
        hits, calls = np.bincount(ties, has), np.bincount(ties)
        found = hits.cumsum()
        auroc[category] = ratio((calls - hits) @ (found - hits / 2), found[-1] * (len(has) - found[-1]))
        precision[category] = hits @ (found / calls.cumsum()) / found[-1]
    return {"auroc": auroc, "average_precision": precision}


def summary(
    truth: Codes, decisions: Codes, scores: NDArray[Any], known: Codes | None = None
) -> dict[str, float]:
    """Average every score over the categories that have it."""
    counts = outcomes(truth, decisions, known).sum(0)
    each = rates(counts) | ranking(truth, scores, known)
    keys = "auroc", "average_precision", "sensitivity", "specificity", "precision"
    means = {key: macro(each[key]) for key in keys}
    kappa = macro(each["kappa"][(each["prevalence"] > 0) & (each["prevalence"] < 1)])
    return {"macro_f1": macro_f1(counts), **means, "accuracy": macro(each["accuracy"]), "kappa": kappa}


def macro_f1(counts: NDArray[Any]) -> float:
    """Average F1 over the categories that some case has, which are the same for every model."""
    tp, fp, fn, _ = counts
    return macro(ratio(2 * tp, 2 * tp + fp + fn)[tp + fn > 0])


def sum_by(values: NDArray[Any], keys: NDArray[Any]) -> NDArray[np.int64]:
    """Sum counts or points over the cases of each key, in the order of the keys."""
    order = np.argsort(keys, kind="stable")
    _, starts = np.unique(keys[order], return_index=True)
    return np.add.reduceat(values[order], starts, axis=0, dtype=np.int64)


def macro(values: Floats) -> float:
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if len(defined) else math.nan


def ratio(top: Any, bottom: Any) -> Floats:
    quotient: Floats = np.divide(top, np.where(bottom == 0, np.nan, bottom))
    return quotient
