"""Logits become probabilities and codes, by thresholds that validation data sets."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy import special

from backthrough.stats import score_totals
from backthrough.tasks import Arrays, Outcome
from backthrough.tasks.shared.arrays import Codes, Floats, Indices, Logits
from backthrough.tasks.shared.classification import macro_f1, outcomes, summary

Choice = Literal["any", "one", "one or none"]
"""A choice says how many categories a case can have."""

_CANDIDATES = 120
_BLUR = 0.3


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

    @classmethod
    def of(cls, choice: Choice, sensitivity: float | None, specificity: float | None) -> "Rule":
        """A required sensitivity or specificity can only be met category by category."""
        return cls("any" if sensitivity or specificity else choice, sensitivity, specificity)

    def validate(self, truth: Codes, logits: Logits, fitted: Arrays, *, tuned: bool = True) -> Outcome:
        """Set the thresholds on the validation cases, unless they are not `tuned`, and score those cases."""
        thresholds = self.thresholds(truth, logits) if tuned else np.zeros(truth.shape[1])
        scores = self._scores(truth, self.decide(logits, thresholds), logits)
        return Outcome(validation=scores, fitted=fitted | {"thresholds": thresholds})

    def score_test(self, truth: Codes, logits: Logits, groups: Indices, validated: Outcome) -> Outcome:
        """Score the test cases at the thresholds that `validate` set, with their groups as blocks."""
        arrays = validated.arrays | {"logits": logits}
        if not len(truth):
            return replace(validated, arrays=arrays)
        decisions = self.decide(logits, validated.fitted["thresholds"])
        return replace(
            validated,
            test=self._scores(truth, decisions, logits),
            score=score_totals(outcomes(truth, decisions), macro_f1, groups),
            arrays=arrays | {"decisions": decisions},
        )

    def _scores(self, truth: Codes, decisions: Codes, logits: Logits) -> dict[str, float]:
        scores = summary(truth, decisions, self.probabilities(logits))
        if self.choice == "one":  # Accuracy is then the share of cases in the right class.
            scores["accuracy"] = float((truth == decisions).all(1).mean())
        return scores

    def thresholds(self, truth: Codes, logits: Logits) -> Floats:
        """Choose a logit for each category. It is 0, a probability of ½, if the cases are all alike."""
        found = np.zeros(truth.shape[1])
        for category in np.flatnonzero(truth.any(0) & ~truth.all(0)):
            has, scores = truth[:, category], logits[:, category].astype(np.float64)
            if self.sensitivity is not None:
                found[category] = -_clearing(-scores[has], -scores, self.sensitivity)
            elif self.specificity is not None:
                found[category] = _clearing(scores[~has], scores, self.specificity)
            elif self.choice != "one":
                found[category] = _best_f1(has, scores)
        return found

    def decide(self, logits: Logits, thresholds: Floats) -> Codes:
        margins = logits - thresholds
        if self.choice == "any":
            return margins > 0
        leading: Codes = np.arange(margins.shape[1]) == margins.argmax(1)[:, None]
        return leading if self.choice == "one" else leading & (margins > 0)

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
    """Find the peak of F1 with every score blurred a little, as the raw peak is mostly luck in a rare category."""
    candidates = np.linspace(scores[has].min() - 1, scores[has].max(), _CANDIDATES)
    blur = _BLUR * min(1.0, float(scores.std())) or 1.0
    called = special.expit((scores - candidates[:, None]) / blur)
    return float(candidates[np.argmax(called[:, has].sum(1) / (called.sum(1) + has.sum()))])
