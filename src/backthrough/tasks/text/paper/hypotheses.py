"""Gruber and Jockisch's (2020) claims about the GRU and the LSTM, tested on the user's data.

They tuned no threshold, so every decision here is made at a probability of ½.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from backthrough.stats import Estimate, Score, difference, holm, holm_intervals, score_cases, score_totals
from backthrough.stats.paired import ALPHA
from backthrough.tasks.shared.arrays import Codes, Floats, Indices, Logits
from backthrough.tasks.shared.classification import macro, outcomes, rates, ratio, sum_by
from backthrough.tasks.text.coded import Coded, array

SUPPORTED = "supported"
CONTRADICTED = "contradicted"
UNDECIDED = "no detectable difference"
UNTESTED = "not tested"
ACCURATE = "The GRU is more accurate where prevalence is below 0.5"
COMMON = "The LSTM is more accurate where prevalence is above 0.5"
SPECIFIC = "The GRU is more specific"
SENSITIVE = "The LSTM is more sensitive"
STILL_SENSITIVE = "The LSTM is more sensitive at equal specificity"

_QUALITIES = {
    ACCURATE: "accurate at low prevalence",
    COMMON: "accurate at high prevalence",
    SPECIFIC: "specific",
    SENSITIVE: "sensitive",
    STILL_SENSITIVE: "sensitive",
}
PAIRS = (("gru", "gru-cho"), ("lstm", "peephole"))


@dataclass(frozen=True)
class Tested:
    """One fit's logits for the test texts of its fold."""

    fold: int
    truth: Codes
    groups: Indices
    logits: Logits
    known: Codes | None = None

    def by_group(self) -> "Tested":
        """Make each group one case, with the highest logit among its known texts."""
        known = np.ones_like(self.truth) if self.known is None else self.known
        truth = sum_by(self.truth, self.groups) > 0
        logits = pd.DataFrame(np.where(known, self.logits, -np.inf)).groupby(self.groups).max().to_numpy()
        return Tested(
            self.fold, truth, np.arange(len(truth)), logits, truth | (sum_by(~known, self.groups) == 0)
        )


@dataclass(frozen=True)
class CellPair:
    names: tuple[str, str]
    gru: Sequence[Tested]
    lstm: Sequence[Tested]
    categories: list[str]
    prevalence: Floats

    @classmethod
    def of(cls, coded: Coded) -> Self | None:
        """None unless the run has both kinds of cell, on the same folds."""
        results, corpus = coded.results, coded.corpus
        gru, lstm = (next((name for name in kind if name in results.names), "") for kind in PAIRS)
        folds = {fit.fold for fit in results.of(gru)} & {fit.fold for fit in results.of(lstm)}
        if not folds:
            return None
        prevalence = ratio(corpus.codes.sum(0), corpus.known.sum(0))
        kept = np.arange(len(prevalence))
        if (
            len(kept) == 2 and (corpus.codes.sum(1) == 1)[corpus.known.all(1)].all()
        ):  # one's sensitivity is the other's specificity
            kept = kept[[prevalence.argmin()]]
        first, second = (
            [
                Tested(
                    fit.fold,
                    coded.truth_of(fit)[:, kept],
                    corpus.groups[coded.tests[fit.fold]],
                    array(fit, "test")[:, kept],
                    coded.known_of(fit)[:, kept],
                )
                for fit in results.of(name)
                if fit.fold in folds
            ]
            for name in (gru, lstm)
        )
        return cls((gru, lstm), first, second, [corpus.categories[c] for c in kept], prevalence[kept])

    def hypotheses(self) -> pd.DataFrame:
        """A row for each claim, with both scores and the GRU's less the LSTM's, as one family of tests."""
        claims: dict[str, tuple[int, Callable[[Tested], Score]]] = {
            ACCURATE: (1, _mean_rate("accuracy", self.prevalence < 0.5)),
            SPECIFIC: (1, _mean_rate("specificity")),
            SENSITIVE: (-1, _mean_rate("sensitivity")),
            STILL_SENSITIVE: (-1, self._sensitivity_at_equal_specificity()),
        }
        if (self.prevalence > 0.5).any():
            claims[COMMON] = (-1, _mean_rate("accuracy", self.prevalence > 0.5))
        rows, estimates = [], []
        for claim, (_, score) in claims.items():
            sides = [[score(fit) for fit in side] for side in (self.gru, self.lstm)]
            estimates.append(difference(*sides))
            if min(map(len, sides)) < 2:  # one seed on one split
                estimates[-1] = Estimate(estimates[-1].value, math.nan, math.nan)
            rows.append((claim, *map(_mean_over_folds, sides), estimates[-1].value))
        table = pd.DataFrame(rows, columns=["hypothesis", *self.names, "difference"])
        table[["low", "high"]] = holm_intervals(estimates)
        table["p"] = holm([estimate.p for estimate in estimates])
        agrees = table["difference"] * [sign for sign, _ in claims.values()] > 0
        cases = [table["p"].isna(), table["p"] >= ALPHA, agrees]
        return table.assign(result=np.select(cases, [UNTESTED, UNDECIDED, SUPPORTED], CONTRADICTED))

    def dichotomised(self) -> Self:
        """Let a group have a category if any of its texts does. The paper made categories common in this way."""
        gru, lstm = ([fit.by_group() for fit in side] for side in (self.gru, self.lstm))
        folds = {fit.fold: fit for fit in gru}.values()
        counts = np.sum([outcomes(fit.truth, fit.truth, fit.known).sum(0) for fit in folds], axis=0)
        return replace(self, gru=gru, lstm=lstm, prevalence=rates(counts)["prevalence"])

    def by_category(self) -> pd.DataFrame:
        """Give the GRU's scores less the LSTM's."""

        def scores(side: Sequence[Tested]) -> dict[str, Floats]:
            counts = np.zeros((4, len(self.categories)))
            for fit in side:
                each = outcomes(fit.truth, fit.logits > 0, fit.known)
                counts += each.sum(0) / sum(other.fold == fit.fold for other in side)
            return rates(counts)

        gru, lstm = scores(self.gru), scores(self.lstm)
        shared = {"category": self.categories, "prevalence": gru["prevalence"]}
        return pd.concat(
            pd.DataFrame(shared | {"score": key, "difference": gru[key] - lstm[key]})
            for key in ("accuracy", "sensitivity", "specificity")
        )

    def _sensitivity_at_equal_specificity(self) -> Callable[[Tested], Score]:
        """Both cells slide along their ROC curves to the mean of their specificities, category by category."""
        alarms: dict[int, list[Floats]] = {}
        for fit in (*self.gru, *self.lstm):
            specificity = rates(outcomes(fit.truth, fit.logits > 0, fit.known).sum(0))["specificity"]
            alarms.setdefault(fit.fold, []).append(1 - specificity)
        return lambda fit: sensitivity_at(fit, np.mean(alarms[fit.fold], axis=0))


def sensitivity_at(fit: Tested, alarms: Floats) -> Score:
    """Mean sensitivity at each category's given rate of false alarms, found anew whenever a block is left out."""
    order = np.argsort(-fit.logits.T, axis=1, kind="stable")
    ranked = np.take_along_axis(fit.truth.T, order, axis=1)
    given = True if fit.known is None else np.take_along_axis(fit.known.T, order, axis=1)

    def metric(keep: Codes) -> float:
        kept = keep[order] & given
        positive, before = kept & ranked, np.cumsum(kept & ~ranked, axis=1, dtype=np.int32)
        category, rank = np.nonzero(positive)
        # A text counts in part if the last false alarm before it is only in part allowed.
        found = np.clip((alarms * before[:, -1])[category] + 1 - before[category, rank], 0, 1)
        return macro(ratio(np.bincount(category, found, len(ranked)), positive.sum(1)))

    return replace(score_cases(metric, fit.groups), fold=fit.fold)


def _mean_rate(key: str, among: Codes | slice = slice(None)) -> Callable[[Tested], Score]:
    def score(fit: Tested) -> Score:
        counts = outcomes(fit.truth, fit.logits > 0, fit.known)
        return score_totals(counts, lambda total: macro(rates(total)[key][among]), fit.groups, fold=fit.fold)

    return score


def _mean_over_folds(scores: Sequence[Score]) -> float:
    return float(pd.Series([s.value for s in scores]).groupby([s.fold for s in scores]).mean().mean())


def conclusions(table: pd.DataFrame, names: tuple[str, str]) -> list[str]:
    """The table of `CellPair.hypotheses` in sentences."""
    gru, lstm = names
    rows = table.set_index("hypothesis")
    if (rows["result"] == UNTESTED).all():
        return [f"Testing whether {gru} is more specific and {lstm} more sensitive takes two seeds or folds."]

    def found(claim: str) -> str | None:
        if rows["result"][claim] not in (SUPPORTED, CONTRADICTED):
            return None
        gap = float(rows["difference"][claim])
        return f"{gru if gap > 0 else lstm} is more {_QUALITIES[claim]} (by {abs(gap):.2g})"

    claims = [
        claim
        for claim in (SPECIFIC, SENSITIVE, ACCURATE, COMMON)
        if rows["result"].get(claim, UNTESTED) != UNTESTED
    ]
    clauses = [clause for claim in claims if (clause := found(claim))]
    if tied := [_QUALITIES[claim] for claim in claims if not found(claim)]:
        clauses.append(f"neither is detectably more {' or '.join(tied)}")
    sentences = [f"With {gru} and {lstm} both deciding at 0.5, {', and '.join(clauses)}."]
    if rows["result"][STILL_SENSITIVE] != UNTESTED:
        cause = ", so a shifted threshold can explain the difference" if found(SENSITIVE) else ""
        clause = found(STILL_SENSITIVE) or f"neither is detectably more sensitive{cause}"
        sentences.append(f"At equal specificity {clause}.")
    return sentences


def describe_hypotheses(pair: CellPair | None) -> str:
    """Tell of the tests between the GRU and the LSTM, if any could be made."""
    if pair is None or min(len(pair.gru), len(pair.lstm)) < 2:
        return ""
    return (
        f" Gruber and Jockisch's (2020) hypotheses on {' and '.join(pair.names)} were examined at a threshold of 0.5, "
        "as a separate family of tests."
    )
