"""Each input is scrambled in turn, and then all history beyond more and more steps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from backthrough.stats import Estimate, holm_intervals, mean_score, score_totals
from backthrough.stats.paired import ALPHA
from backthrough.uses.scrambling import NOTHING, Sample, Scramble

NOTABLE = 0.01  # A smaller rise of the error is no use, however sure it is.
STEEP, CLIFF = 0.05, 3  # Where a rise of this size falls by this factor, the step at which it does is sought.
LITTLE = 0.1  # This share of the largest rise is left beyond the history that a model mostly uses.
ALIKE = 0.8  # Two inputs with this correlation move together.
SHARES = 1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4  # So much of the window is kept, after its last step alone.
ONE_LAG = 1 / 3  # A lag is named if it brings this share of its input's rise.
_LEAST = 1e-6  # An exact model is taken to have this share of its scrambled error, so that a rise is finite.


class Rise(NamedTuple):
    """The error grows by this share of itself. The ends are NaN if the cases allow no test."""

    value: float
    low: float
    high: float

    @property
    def shown(self) -> bool:
        return self.low > 0 and self.value >= NOTABLE


@dataclass(frozen=True)
class History:
    rises: dict[int, Rise]
    """With only so many last steps left as they were, the error rises by this much. The steps ascend."""
    length: int

    @property
    def needed(self) -> int:
        """Give the most steps that were shown to be too few, or 0."""
        return max((kept for kept, rise in self.rises.items() if rise.shown), default=0)

    @property
    def reach(self) -> int:
        """Give the fewest steps beyond which no use was found."""
        return min((kept for kept in self.rises if kept > self.needed), default=self.length)

    def outreaches(self, other: "History") -> bool:
        """Say whether this model uses history from which another gains clearly less, or nothing."""
        beyond = (kept for kept in self.rises.keys() & other.rises.keys() if kept >= other.reach)
        return any(
            self.rises[kept].shown and self.rises[kept].value > other.rises[kept].high for kept in beyond
        )

    @property
    def most(self) -> int:
        """Give the fewest steps that bring nearly all that history does, unless the reach is hardly more."""
        little = LITTLE * max(rise.value for rise in self.rises.values())
        large = max((kept for kept, rise in self.rises.items() if rise.value > little), default=0)
        return min(
            (kept for kept in self.rises if large < kept <= (1 - LITTLE) * self.reach), default=self.reach
        )


@dataclass(frozen=True)
class Use:
    model: str
    sample: Sample
    inputs: dict[str, Rise]
    """The largest rise comes first."""
    lag: int | None
    """The first of the `named` inputs acts mainly from so many steps before the last."""
    history: History
    twins: dict[str, str]
    """Some inputs have another that moves with them."""

    @property
    def named(self) -> list[str]:
        """List the inputs that were shown to be used, but for the target's own past."""
        return _named(self.inputs, self.sample)


def measure(model: str, sample: Sample) -> Use:
    rises, others = _Rises(sample), sample.scrambled_inputs()
    scrambles = others | {name: Scramble(tuple(columns)) for name, columns in sample.past.items()}
    found = zip(scrambles, rises.together(list(scrambles.values())), strict=True)
    inputs = dict(sorted(found, key=lambda each: -each[1].value))
    first = next(iter(_named(inputs, sample)), None)
    lag = rises.lag(scrambles[first]) if first and sample.lagged and inputs[first].value >= STEEP else None
    return Use(model, sample, inputs, lag, rises.history(), _twins(others, sample))


def _named(inputs: dict[str, Rise], sample: Sample) -> list[str]:
    return [name for name, rise in inputs.items() if rise.shown and name not in sample.past]


def _twins(inputs: dict[str, Scramble], sample: Sample) -> dict[str, str]:
    """Find for each input the one that moves most like it, if any does."""
    if sample.gaps is None:
        return {}
    gaps = np.nan_to_num(sample.gaps)
    unit = gaps / np.maximum(np.linalg.norm(gaps, axis=0), 1e-30)
    alike, twins = np.abs(unit.T @ unit), {}
    for name, own in inputs.items():
        rows = alike[[*(own.columns or ())]]
        likeness = {other: rows[:, each.columns].max() for other, each in inputs.items() if other != name}
        if likeness and likeness[twin := max(likeness, key=likeness.__getitem__)] >= ALIKE:
            twins[name] = twin
    return twins


def measure_history(sample: Sample) -> History:
    return _Rises(sample).history()


class _Rises:
    def __init__(self, sample: Sample) -> None:
        self.sample, self.errors = sample, cache(sample.errors)

    def estimate(self, scramble: Scramble) -> Estimate:
        """Estimate the logarithm of the ratio of the errors."""
        totals = np.column_stack([self.errors(scramble), self.errors(NOTHING)]).astype(np.float64)
        totals += _LEAST * totals.mean() or 1.0
        power = 0.5 if self.sample.squared else 1

        def log_ratio(total: np.ndarray) -> float:
            return power * math.log(total[0] / total[1]) if (total > 0).all() else math.nan

        return mean_score([score_totals(totals, log_ratio, self.sample.blocks)])

    def together(self, scrambles: Sequence[Scramble]) -> list[Rise]:
        """Widen the intervals by Holm's rule, as the scrambles are several chances of a false claim."""
        estimates = [self.estimate(scramble) for scramble in scrambles]
        return [_rise(each, ends) for each, ends in zip(estimates, holm_intervals(estimates), strict=True)]

    def history(self) -> History:
        sample, window = self.sample, self.sample.window
        tried = {1, window, sample.length // 2, *(math.ceil(share * window) for share in SHARES)}
        grid = sorted(kept for kept in tried if 0 < kept < sample.length)
        rises = dict(zip(grid, self.together([Scramble(None, kept) for kept in grid]), strict=True))
        gaps = list(pairwise([*grid, sample.length]))
        for near, far in gaps:
            rise, after = rises[near], rises[far].value if far in rises else 0
            if far > near + 1 and rise.shown and rise.value >= max(STEEP, CLIFF * after):
                estimate = self.estimate(Scramble(None, middle := (near + far) // 2))
                rises[middle] = _rise(estimate, estimate.interval(ALPHA / len(grid)))
                gaps += [(near, middle), (middle, far)]
        return History(dict(sorted(rises.items())), sample.length)

    def lag(self, scramble: Scramble) -> int | None:
        """Find by halves the step that, when it too is left as it was, takes away half of an input's rise."""
        whole, base = self.errors(scramble).sum(), self.errors(NOTHING).sum()

        def left(kept: int) -> float:
            if kept == self.sample.window:
                return 0
            return float((self.errors(scramble._replace(kept=kept)).sum() - base) / (whole - base))

        near, far = 0, self.sample.window
        while left(near) - left(far) >= ONE_LAG:
            if far == near + 1:
                return near or None
            middle = max(math.isqrt(near * far), near + 1)  # Most inputs act through their newest values.
            near, far = (middle, far) if left(middle) > 0.5 else (near, middle)
        return None


def _rise(estimate: Estimate, ends: tuple[float, float]) -> Rise:
    with np.errstate(over="ignore"):
        return Rise(*np.expm1([estimate.value, *ends]).tolist())
