"""Which model is best, and which differences the data supports."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from backthrough.errors import InputError
from backthrough.stats.contest import Comparison, Contender, Metric
from backthrough.stats.paired import ALPHA, Estimate, difference, holm, holm_intervals, mean_score


@dataclass(frozen=True)
class Verdict:
    metric: Metric
    contenders: Sequence[Contender]
    ranked: Sequence[Contender]  # Those with a score are here, in the order of validation.
    scores: dict[str, Estimate]  # on test data, in that order
    comparisons: list[Comparison]
    bar: str | None  # This is the strongest trivial baseline.
    gains: list[Comparison]  # Every model that is not trivial meets the bar, in a family of its own.

    @property
    def best(self) -> str:
        """The best on validation data may be a baseline."""
        return self.ranked[0].name

    @property
    def cells(self) -> list[Contender]:
        return [each for each in self.ranked if each.kind == "cell"]

    @property
    def rival(self) -> Contender | None:
        """A trained model faces the baseline with the best test score, and a baseline faces the best cell."""
        if not self.ranked[0].trained:
            return next(iter(self.cells), None)
        return _strongest([each for each in self.ranked if not each.trained], self.scores, self.metric)

    @property
    def learned(self) -> bool | None:
        """Some model is detectably better than the trivial ones. It is None if that could not be tested."""
        if not any(each.tested for each in self.gains):
            return None
        return any(self.beats_nothing(each.first) for each in self.gains)

    def beats_nothing(self, name: str) -> bool:
        """A win over the bar counts in either family, so that the verdict cannot contradict itself."""
        return any((each.second, each.winner) == (self.bar, name) for each in self.gains + self.comparisons)

    def between(self, one: str, other: str) -> Comparison:
        return next(each for each in self.comparisons if {each.first, each.second} == {one, other})

    def most_gain(self, test: Comparison) -> float:
        """Give the largest lead of a test's first model that its interval allows."""
        return test.high if self.metric.higher_is_better else -test.low

    def score(self, name: str, metric: Metric) -> float:
        """Give a test score as the report's table has it."""
        model = next(each for each in self.contenders if each.name == name)
        return model.test.get(metric.key, self.scores[name].value if metric == self.metric else math.nan)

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
    bar = _strongest([each for each in ranked if each.trivial], scores, metric)
    gains = _test([(each, bar) for each in ranked if not each.trivial], metric) if bar else []
    return Verdict(metric, contenders, ranked, scores, comparisons, bar.name if bar else None, gains)


def _strongest(models: Sequence[Contender], scores: dict[str, Estimate], metric: Metric) -> Contender | None:
    return min(models, key=lambda each: metric.loss(scores[each.name].value), default=None)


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
