"""These functions score answers, which are probabilities (cases, classes) or numbers (cases, 1)."""

import math

import numpy as np

from backthrough.stats import Metric, Score, score_losses, score_totals
from backthrough.tasks import Arrays
from backthrough.tasks.shared import classification
from backthrough.tasks.shared.arrays import Floats, Indices

FOR_CLASSES = tuple(classification.METRICS[key] for key in ("accuracy", "macro_f1", "auroc", "kappa"))
FOR_NUMBERS = (
    Metric("rmse", "RMSE"),
    Metric("mae", "MAE"),
    Metric("r2", "R²", higher_is_better=True),
)


def loss_name(classes: list[str]) -> str:
    return "cross-entropy" if classes else "scaled squared error"


def of(truth: Floats, answers: Floats, fitted: Arrays) -> dict[str, float]:
    if (count := answers.shape[1]) > 1:
        has, called = (np.arange(count) == codes[:, None] for codes in (truth, answers.argmax(1)))
        accuracy, chance = float((has & called).sum() / len(truth)), has.mean(0) @ called.mean(0)
        return {
            "accuracy": accuracy,
            "macro_f1": classification.macro_f1(classification.outcomes(has, called).sum(0)),
            "auroc": classification.macro(classification.ranking(has, answers)["auroc"]),
            "kappa": float(classification.ratio(accuracy - chance, 1 - chance)),
        }
    misses, (low, high) = truth - answers[:, 0], fitted["misses"]
    squared = float(np.mean(misses**2))
    return {
        "rmse": math.sqrt(squared),
        "mae": float(np.abs(misses).mean()),
        "r2": float(1 - classification.ratio(squared, truth.var())),
        "coverage": math.nan if np.isnan(low) else float(np.mean((low <= misses) & (misses <= high))),
    }


def with_blocks(truth: Floats, answers: Floats, blocks: Indices) -> Score:
    """Give the first metric, for the paired tests."""
    if answers.shape[1] > 1:
        return score_losses(answers.argmax(1) == truth, blocks)
    totals = np.column_stack([(truth - answers[:, 0]) ** 2, np.ones(len(truth))])
    return score_totals(totals, lambda total: math.sqrt(max(total[0], 0) / total[1]), blocks)


def interval(misses: Floats, share: float) -> Floats:
    """Give what to add to a prediction for each end of its interval, by split conformal ranks of truth − prediction.

    Too few cases have no rank that holds the share, and then there is no interval.
    """
    rank = math.ceil((len(misses) + 1) * (1 + share) / 2 - 1e-9)
    if rank > len(misses):
        return np.full(2, np.nan)
    return np.sort(misses)[[-rank, rank - 1]]


def for_charts(truth: Floats, answers: Floats) -> Arrays:
    """Keep each case's prediction, and how badly it missed: by the error, or by the probability not on the truth."""
    if answers.shape[1] == 1:
        return {"predicted": answers[:, 0], "missed": np.abs(truth - answers[:, 0]).astype(np.float32)}
    right = answers[np.arange(len(truth)), truth.astype(np.intp)]
    return {"predicted": answers.argmax(1).astype(np.int16), "missed": (1 - right).astype(np.float32)}
