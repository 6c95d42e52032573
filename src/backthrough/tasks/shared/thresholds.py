"""Logits become probabilities and codes, by thresholds that validation data sets."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import special

from backthrough.tasks.shared.arrays import Codes, Floats, Logits
from backthrough.tasks.shared.classification import sides

Choice = Literal["any", "one", "one or none"]
"""A choice says how many categories a case can have."""

Threshold = Literal["f1", "prevalence"] | float
"""Thresholds aim at the best F1, or at as many codes as were given, or are one probability."""

_SWEEPS = 10
_CANDIDATES = 120
_BLUR = 0.3
_PRIOR_CASES = 100


def choice_of(codes: Codes) -> Choice:
    counts = codes.sum(1)
    if codes.shape[1] == 1 or counts.max() > 1:
        return "any"
    return "one" if counts.min() == 1 else "one or none"


@dataclass(frozen=True)
class Rule:
    choice: Choice
    sensitivity: float | None = None
    specificity: float | None = None
    threshold: Threshold = "f1"

    @classmethod
    def of(
        cls, choice: Choice, sensitivity: float | None, specificity: float | None, threshold: Threshold = "f1"
    ) -> "Rule":
        """A required sensitivity or specificity can only be met category by category."""
        return cls("any" if sensitivity or specificity else choice, sensitivity, specificity, threshold)

    def thresholds(self, truth: Codes, logits: Logits, known: Codes | None = None) -> Floats:
        """Choose a logit for each category. It is 0, a probability of ½, if the cases are all alike."""
        found, (present, absent) = np.zeros(truth.shape[1]), sides(truth, known)
        matched = self.threshold == "prevalence"
        # Where categories compete, each one's threshold moves the others' counts.
        for _ in range(_SWEEPS if matched and self.choice != "any" else 1):
            for category in np.flatnonzero(present.any(0) & absent.any(0)):
                given = present[:, category] | absent[:, category]
                has, scores = truth[given, category], logits[given, category].astype(np.float64)
                if self.sensitivity is not None:
                    found[category] = -_clearing(-scores[has], -scores, self.sensitivity)
                elif self.specificity is not None:
                    found[category] = _clearing(scores[~has], scores, self.specificity)
                elif matched:
                    leads = scores - self._to_beat(logits[given] - found, int(category))
                    found[category] = _clearing(leads, leads, 1 - has.mean())
                elif self.threshold == "f1" and self.choice != "one":
                    found[category] = _best_f1(has, scores)
        return found

    def _to_beat(self, margins: Floats, category: int) -> Floats | float:
        """Give the margin over its threshold that a category needs in order to be chosen."""
        if self.choice == "any":
            return 0.0
        floor = -np.inf if self.choice == "one" else 0.0
        return np.asarray(np.delete(margins, category, axis=1).max(1, initial=floor))

    def decide(self, logits: Logits, thresholds: Floats) -> Codes:
        fixed = not isinstance(self.threshold, str)
        margins = self.probabilities(logits) - float(self.threshold) if fixed else logits - thresholds
        if self.choice == "any":
            return margins > 0
        leading: Codes = np.arange(margins.shape[1]) == margins.argmax(1)[:, None]
        return leading if self.choice == "one" and not fixed else leading & (margins > 0)

    def probabilities(self, logits: Logits) -> Floats:
        """Classes share a probability of 1."""
        logs = special.log_expit(logits.astype(np.float64))
        return np.asarray(special.softmax(logs, axis=1) if self.choice == "one" else np.exp(logs))


def _clearing(own: Floats, scores: Floats, share: float) -> float:
    """Find the lowest threshold with `share` of `own` below it, halfway to the next of all the scores."""
    last = np.sort(own)[math.ceil(share * len(own) - 1e-9) - 1]
    above = scores[scores > last]
    return float(last + above.min()) / 2 if len(above) else float(last) + 1


def _best_f1(has: Codes, scores: Floats) -> float:
    """Find the peak of F1 with every score blurred a little, as the raw peak is mostly luck in a rare category.

    The model's own probabilities say where that peak is to be expected. They stand in for a share of the codes,
    which is larger the fewer cases have the category, and vanishes as the codes become separable.
    """
    blur = _BLUR * min(1.0, float(scores.std())) or 1.0

    def peak(truth: Codes | Floats, low: float, high: float) -> tuple[float, float]:
        candidates = np.linspace(low - 1, high, _CANDIDATES)
        called = special.expit((scores - candidates[:, None]) / blur)
        f1 = 2 * called @ truth / (called.sum(1) + truth.sum())
        return float(candidates[f1.argmax()]), float(f1.max())

    _, reached = peak(has, scores[has].min(), scores[has].max())
    trust = _PRIOR_CASES / (_PRIOR_CASES + has.sum()) * min(1.0, 2 * (1 - reached))
    return peak((1 - trust) * has + trust * special.expit(scores), scores.min(), scores.max())[0]
