"""Blocks for cases that follow each other in time, whose errors overlap.

The test is Diebold and Mariano's with fixed-b critical values. Its variance is the mean square of the ν slowest
cosines in the differences of loss, which makes the statistic Student's t with ν degrees of freedom. Those cosines
span the same space as ν + 1 stretches of time with soft edges, so the jackknife over such stretches gives it.
"""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse, special

from backthrough.stats.scores import FEWEST_CASES, Blocks, Floats

FEWEST_SPANS = 4  # In fewer, one model can be ahead from start to end by luck.
ENOUGH_SPANS = 8  # With more, the critical value falls only slowly.
# Between close forecasts, a difference of absolute errors is only the error's sign, whose variance is least when its
# mean is far from 0. Widening by 1 + this / spans² held that case to 5% in simulation.
SIGN_ALLOWANCE = 8
MOST_COSINES = 8  # Faster ones would hide a lead that lasts for weeks, as one does on rivers.
COMPANY_COSINES = 60
FEWEST_SERIES = 5  # Series are blocks only if they are worth this many independent ones.
SURGE_CHANCE = 0.1  # So often, series that are no closer in the test period are taken to be.
_STRICT = 0.995  # Margins are compared at about the level of the first of Holm's tests.


def time_blocks(steps: ArrayLike, span: int = 1) -> Blocks:
    """Make blocks of cases that overlap when their `steps` are under `span` apart, of whatever series they are.

    There are none if the cases hold too few spans for a test.
    """
    period = _Period(steps, span)
    if period.spans < FEWEST_SPANS or period.length < FEWEST_CASES:
        return Blocks(period.index, np.empty((0, len(period.times))))
    count = min(period.spans - 1, math.isqrt(period.length), MOST_COSINES)
    kernel = _cosines(_middles(count + 1), count).T @ _cosines(period.times, count)
    allowance = 1 + SIGN_ALLOWANCE * (period.reach / period.length) ** 2
    widening = allowance * _shortfall(period.length, period.reach, count)
    name = f"{count + 1} stretches of time with soft edges, which gives a Diebold-Mariano test on {count} cosines"
    return Blocks(period.index, (1 + kernel) / (count + 1), widening, name)


def count_spans(steps: ArrayLike, span: int) -> int:
    """Count the cases that would fit into the period without overlapping."""
    return _Period(steps, span).spans


class _Period:
    """Time runs from 0 to 1 by the share of cases that have passed, so that a crowded stretch is a long one."""

    def __init__(self, steps: ArrayLike, span: int) -> None:
        distinct, self.index, counts = np.unique(np.asarray(steps), return_inverse=True, return_counts=True)
        passed = np.append(0, counts.cumsum()) / len(self.index)
        overlap = (passed[np.searchsorted(distinct, distinct + span)] - passed[:-1]).max()
        self.times: Floats = (passed[:-1] + passed[1:]) / 2
        self.length: int = round(len(self.index) / counts.max())
        self.reach: int = round(overlap * self.length)
        self.spans: int = (self.length + self.reach - 1) // self.reach


@dataclass(frozen=True)
class Company:
    """So many `series` move together so much that their mean is as steady as that of `worth` independent ones."""

    series: int
    worth: float
    freedom: int  # This many cosines measured it.

    @classmethod
    def of(cls, changes: Floats, steps: NDArray[np.intp], series: NDArray[np.intp], span: int) -> "Company":
        """Measure it from each series' `changes` at `steps`, over the slow movements that a mean error keeps.

        Series that move against each other have losses that move together, so squared correlations count too.
        """
        length, number = int(np.ptp(steps)) + 1, int(np.count_nonzero(np.bincount(series)))
        count = min(2 * length // span, length // 2, COMPANY_COSINES)
        if count < 2 or not changes.any():
            return cls(number, 1.0, 1)
        slow = (
            sparse.csr_array((changes, (series, steps - steps.min()))) @ _cosines(_middles(length), count).T
        )
        slow /= np.maximum(np.linalg.norm(slow, axis=0), 1e-300)
        pairs = ~np.eye(count, dtype=bool)
        squared = ((slow.T @ slow) ** 2)[pairs].sum() / max((slow.T**2 @ slow**2)[pairs].sum(), 1e-300)
        return cls(number, number / max(1.0, np.mean(slow.sum(axis=0) ** 2), squared), count)

    def during(
        self, tested: NDArray[np.bool_], changes: Floats, steps: NDArray[np.intp], series: NDArray[np.intp]
    ) -> "Company":
        """Count the series for less if their `tested` changes are more alike than usual, as in a common shock."""
        changes = changes - np.bincount(series, changes)[series] / np.bincount(series)[series]
        surge = _togetherness(changes[tested], steps[tested]) / _togetherness(changes, steps)
        count = len(np.unique(steps[tested]))
        if not count or surge * count <= special.chdtri(count, SURGE_CHANCE):
            return self
        return replace(self, worth=max(self.worth / surge, 1.0), freedom=min(self.freedom, count))

    def blocks(self, series: ArrayLike, in_time: Blocks) -> Blocks:
        """Make each case's series its block, if that gives a narrower interval than the blocks `in_time`."""
        by_series = Blocks.of(series)
        share = self.worth / self.series
        if min(self.worth, share * len(by_series)) < FEWEST_SERIES:
            return in_time
        # What series share is missing from their spread, and adds to the variance of their mean.
        shared = (self.series - 1) / (self.series - 1 / share) / share
        widening = math.sqrt(shared) * _critical(self.freedom) / _critical(math.inf)
        name = f"the series, which by their correlation counted as {self.worth:,.0f} independent ones"
        return min(replace(by_series, widening=widening, name=name), in_time, key=_margin)


def _togetherness(changes: Floats, steps: NDArray[np.intp]) -> float:
    """Give the variance of the sum at a step, as a multiple of that for independent series."""
    return max(float((np.bincount(steps, changes) ** 2).sum() / max(changes @ changes, 1e-300)), 1.0)


def _margin(blocks: Blocks) -> float:
    return blocks.widening * _critical(len(blocks) - 1) if len(blocks) else math.inf


def _critical(freedom: float) -> float:
    return float(special.stdtrit(freedom, _STRICT))


def _middles(count: int) -> Floats:
    return (np.arange(count) + 0.5) / count


def _cosines(times: Floats, count: int) -> Floats:
    """Give √2·cos(πjt) for j from 1 to `count`, at times from 0 to 1: (count, times)."""
    return np.asarray(math.sqrt(2) * np.cos(np.pi * np.outer(np.arange(1, count + 1), times)))


@lru_cache
def _shortfall(length: int, reach: int, count: int) -> float:
    """Give the factor by which the cosines understate the error of a mean of sums of `reach` independent shocks."""
    waves = np.vstack([np.ones(length), _cosines(_middles(length), count)])
    running = np.pad(waves, ((0, 0), (reach, reach))).cumsum(axis=1)
    mean, *cosines = ((running[:, reach:] - running[:, :-reach]) ** 2).sum(axis=1)
    return math.sqrt(mean / np.mean(cosines))
