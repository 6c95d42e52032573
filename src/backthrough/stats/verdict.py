"""Which model is best, and which differences the data supports."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from backthrough.errors import InputError
from backthrough.stats.contest import Comparison, Contender, Metric
from backthrough.stats.paired import ALPHA, Estimate, difference, holm, holm_intervals, mean_score
from backthrough.stats.wording import describe, no_gain


@dataclass(frozen=True)
class Verdict:
    metric: Metric
    best: str  # on validation data; it may be a baseline
    sentences: list[str]  # the headline first
    scores: dict[str, Estimate]  # on test data, in the order of validation
    comparisons: list[Comparison]
    learned: bool | None = None
    """Some model is detectably better than the trivial ones. It is None if that could not be tested."""

    @property
    def text(self) -> str:
        return " ".join(self.sentences)

    def interval(self, name: str) -> tuple[float, float]:
        """A model's 95% interval, cut to what a score can be: a loss from 0 up, or a share from 0 to 1."""
        if self.scores[name].error == 0:
            # A test set without a miss does not show that there are none, so a width of zero would mislead.
            return math.nan, math.nan
        low, high = np.clip(self.scores[name].interval(), 0, 1 if self.metric.higher_is_better else None)
        return float(low), float(high)


def judge(contenders: Sequence[Contender], metric: Metric) -> Verdict:
    """Rank on validation data, then test every pair of trained models, and the first of them
    and the first cell against every baseline, as one family.

    Testing only the leader's pairs would flatter it: lucky seeds on validation data are lucky on
    test data too.
    """
    scores = {each.name: mean_score(each.scores) for each in contenders}
    ranked = sorted(
        (each for each in contenders if math.isfinite(scores[each.name].value)),
        key=lambda each: (metric.loss(each.validation), each.cost),
    )
    if not ranked:
        raise InputError(f"No model has a test {metric.label}, so there is nothing to compare.")
    trained = [each for each in ranked if each.trained]
    baselines = [each for each in ranked if not each.trained]
    cells = [each for each in trained if each.kind == "cell"]
    leaders = trained[:1] if trained[:1] == cells[:1] else [*trained[:1], *cells[:1]]
    pairs = [*itertools.combinations(trained, 2), *itertools.product(leaders, baselines)]
    comparisons = _test(pairs, metric)
    scores = {each.name: scores[each.name] for each in ranked}
    sentences = describe(ranked, scores, comparisons, metric) + _divergence(contenders)
    learned = None
    trivial, real = ([each for each in ranked if each.trivial is wanted] for wanted in (True, False))
    if trivial and real:
        # Every real model meets the strongest trivial one, in a family of its own. A win among the tests already
        # made counts too, so that the verdict cannot contradict itself.
        bar = min(trivial, key=lambda each: metric.loss(scores[each.name].value))
        tests = _test([(each, bar) for each in real], metric)
        tests += [each for each in comparisons if each.second == bar.name]
        if any(each.tested for each in tests):
            learned = any(each.winner == each.first for each in tests)
        if not learned:
            sentences.insert(0, no_gain(tests, scores, metric))
    return Verdict(metric, ranked[0].name, sentences, scores, comparisons, learned)


def _test(pairs: Sequence[tuple[Contender, Contender]], metric: Metric) -> list[Comparison]:
    estimates = [_difference(first, second) for first, second in pairs]
    adjusted = holm([estimate.p for estimate in estimates])
    comparisons = []
    for (first, second), estimate, (low, high), p in zip(
        pairs, estimates, holm_intervals(estimates), adjusted, strict=True
    ):
        ahead = first if metric.loss(estimate.value) < 0 else second
        winner = ahead.name if p < ALPHA else None
        comparisons.append(Comparison(first.name, second.name, estimate.value, low, high, float(p), winner))
    return comparisons


def _difference(first: Contender, second: Contender) -> Estimate:
    estimate = difference(first.scores, second.scores, searched=first.searched and second.searched)
    if second.trained and not (first.repeated and second.repeated):
        return Estimate(estimate.value, math.nan, math.nan)  # the seeds' noise is unknown
    return estimate


def _divergence(contenders: Sequence[Contender]) -> list[str]:
    return [
        f"{each.name} diverged in {each.diverged} of {max(each.diverged, len(each.scores))} fits"
        + (
            ", each of which is scored as a trivial model would be."
            if each.scores
            else ", so it has no score."
        )
        for each in contenders
        if each.diverged
    ]
