"""Means and paired differences, with the noise of training added to the noise of the test set."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from backthrough.stats.scores import Floats, Score

ALPHA = 0.05
# A search picks its winner by the scores of single fits, most of them short, so another search would pick another.
# This many seeds' variances stand for that luck. It was set by simulation, in which 1 let 7.2% of claims be false.
SEARCH_NOISE = 1.5
_ROUNDING = 1e-6

_Component = tuple[float, int]  # a variance and its degrees of freedom


@dataclass(frozen=True)
class Estimate:
    """A value with Student's t around it. `error` is NaN when the data cannot give one."""

    value: float
    error: float
    freedom: float

    def interval(self, alpha: float = ALPHA) -> tuple[float, float]:
        margin = self.error * float(special.stdtrit(self.freedom, 1 - alpha / 2))
        return self.value - margin, self.value + margin

    @property
    def p(self) -> float:
        """Two-sided, against a true value of zero."""
        if self.error == 0:
            return float(self.value == 0)
        return float(2 * special.stdtr(self.freedom, -abs(self.value) / self.error))


def mean_score(scores: Sequence[Score]) -> Estimate:
    """One model's score: the mean over seeds, then over folds."""
    folds = list(_by_fold(scores).values())
    values = np.array([_value(fold) for fold in folds])
    noise = [_block_variance(_without(fold)) for fold in folds] + _seed_variances(folds)
    return _combine(values, noise, between_folds=_lacks_seeds(folds), rolling=_rolls(folds))


def difference(first: Sequence[Score], second: Sequence[Score], *, searched: bool = False) -> Estimate:
    """`first` less `second`, paired on blocks, over the folds that both have.

    Seeds are not paired: one seed draws unrelated weights for two cells. With one fit on one split
    the error covers the test cases alone, which is right for a baseline and too small for a cell.
    If both were `searched`, it also covers the luck of their searches, which all of a fold's seeds share.
    """
    ours, theirs = _by_fold(first), _by_fold(second)
    shared = sorted(ours.keys() & theirs.keys())
    if not shared:
        return Estimate(math.nan, math.nan, math.nan)
    left, right = [ours[fold] for fold in shared], [theirs[fold] for fold in shared]
    gaps = [_gap(a, b) for a, b in zip(left, right, strict=True)]
    values = np.array([value for value, _ in gaps])
    noise = [_block_variance(without) for _, without in gaps]
    shared_luck = SEARCH_NOISE if searched else 0.0
    noise += _seed_variances(left, shared_luck) + _seed_variances(right, shared_luck)
    estimate = _combine(values, noise, between_folds=_lacks_seeds(left + right), rolling=_rolls(left))
    return _within_sign_test(estimate, np.concatenate([_own_values(*gap) for gap in gaps]))


def holm(p_values: ArrayLike) -> Floats:
    """Holm's adjusted p-values. An undefined one stays so, and is no part of the family."""
    p = np.asarray(p_values, dtype=np.float64)
    order = np.argsort(p)[: np.count_nonzero(~np.isnan(p))]
    adjusted = np.full_like(p, np.nan)
    adjusted[order] = np.maximum.accumulate(p[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted


def holm_intervals(estimates: Sequence[Estimate], alpha: float = ALPHA) -> list[tuple[float, float]]:
    """Intervals at the level of each one's Holm test: they exclude zero just when it rejects."""
    intervals = [(math.nan, math.nan)] * len(estimates)
    tested = sorted((each.p, at) for at, each in enumerate(estimates) if not math.isnan(each.p))
    remaining = len(tested)
    for p, at in tested:
        intervals[at] = estimates[at].interval(alpha / remaining)
        if p * remaining < alpha:
            remaining -= 1
    return intervals


def _by_fold(scores: Iterable[Score]) -> dict[int, list[Score]]:
    folds: dict[int, list[Score]] = {}
    for score in scores:
        if math.isfinite(score.value):
            folds.setdefault(score.fold, []).append(score)
    return folds


def _value(seeds: Sequence[Score]) -> float:
    return float(np.mean([score.value for score in seeds]))


def _without(seeds: Sequence[Score]) -> Floats:
    return np.asarray(np.mean([score.without for score in seeds], axis=0), dtype=np.float64)


def _gap(first: Sequence[Score], second: Sequence[Score]) -> tuple[float, Floats]:
    """Give the difference, and the same without each block. Rounding, as in a blend of one model, is none."""
    value, without = _value(first) - _value(second), _without(first) - _without(second)
    if (np.abs([value, *without]) <= _ROUNDING * abs(_value(first))).all():
        return 0.0, np.zeros_like(without)
    return value, without


def _lacks_seeds(folds: Sequence[Sequence[Score]]) -> bool:
    return all(len(seeds) == 1 for seeds in folds)


def _rolls(folds: Sequence[Sequence[Score]]) -> bool:
    return any(seeds[0].rolling for seeds in folds)


def _block_variance(without: Floats) -> _Component:
    """The jackknife: (G - 1)/G · Σ (θ without block g - their mean)²."""
    if len(without) == 1:  # The cases allow no test.
        return math.inf, 1
    defined = without[np.isfinite(without)]
    if len(defined) < 2:
        return math.nan, 1
    return float((len(defined) - 1) * defined.var()), len(defined) - 1


def _own_values(value: float, without: Floats) -> Floats:
    """Give the jackknife's pseudo-values, which for a mean over equal blocks are the blocks' own means."""
    return len(without) * value - (len(without) - 1) * without if len(without) else np.array([value])


def _within_sign_test(estimate: Estimate, by_block: Floats) -> Estimate:
    """Widen the error to the exact sign test's if the blocks that differ all do so by one amount, as hits can.

    Their spread then says nothing, and only how many of them each model wins.
    """
    rounding = _ROUNDING * np.abs(by_block).max()
    differing = by_block[np.abs(by_block) > rounding]
    if not len(differing) or np.ptp(np.abs(differing)) > rounding or math.isnan(estimate.error):
        return estimate
    lost = min(np.count_nonzero(differing > 0), np.count_nonzero(differing < 0))
    tail = np.clip(special.bdtr(lost, len(differing), 0.5), 1e-15, 0.25)
    least = abs(estimate.value / float(special.stdtrit(estimate.freedom, tail)))
    return replace(estimate, error=max(estimate.error, least))


def _seed_variances(folds: Sequence[Sequence[Score]], shared_luck: float = 0.0) -> list[_Component]:
    """The variance of each fold's mean over seeds, pooled so that a lone seed has one too."""
    freedom = sum(len(seeds) - 1 for seeds in folds)
    if not freedom:
        return []
    squares = sum((score.value - _value(seeds)) ** 2 for seeds in folds for score in seeds)
    return [(squares / freedom * sum(1 / len(seeds) + shared_luck for seeds in folds), freedom)]


def _combine(values: Floats, noise: list[_Component], *, between_folds: bool, rolling: bool) -> Estimate:
    """The mean of the folds' values. `noise` holds the parts of the variance of their sum."""
    count = len(values)
    if not count:
        return Estimate(math.nan, math.nan, math.nan)
    # A fold that holds one block, such as one person, has no variance of its own.
    if (between_folds or any(math.isnan(part) for part, _ in noise)) and count > 1:
        # With one fit a fold, their spread stands in for the seeds'. It holds the test cases' noise
        # a second time, which about matches Nadeau and Bengio's allowance for shared training data.
        noise = [part for part in noise if not math.isnan(part[0])]
        noise.append((count * float(values.var(ddof=1)), count - 1))
    elif rolling and count > 1:
        # A fold's blocks cannot see a lead that lasts all through it. That shows in the spread between folds.
        unexplained = count * float(values.var(ddof=1)) - sum(part for part, _ in noise)
        noise = [*noise, (max(unexplained, 0.0), count - 1)]
    variance = sum(part for part, _ in noise)
    if not math.isfinite(variance):
        return Estimate(float(values.mean()), math.nan, math.nan)
    if variance == 0:
        return Estimate(float(values.mean()), 0.0, float(sum(freedom for _, freedom in noise)))
    satterthwaite = 1 / sum((part / variance) ** 2 / freedom for part, freedom in noise)
    return Estimate(float(values.mean()), math.sqrt(variance) / count, satterthwaite)
