"""One fit's test score, with how much it depends on each block of test cases.

Cases that are not independent (neighbours in time, texts of one person, frames of one piece) share
a block. Leaving out one block at a time, the jackknife, then gives the variance of any smooth
metric, whether or not it is a mean over cases.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]

# More groups than this are dealt into as many blocks: that costs next to no degrees of freedom,
# and bounds both the work and what a run stores.
MOST_BLOCKS = 100
FEWEST_CASES = 6  # Of five cases, one model wins all by luck more often than once in twenty.


@dataclass(frozen=True)
class Score:
    """Plain numbers, so `Score(**asdict(score))` survives JSON."""

    value: float
    without: list[float]  # the value with each block left out; a lone NaN if the cases allow no test
    fold: int = 0  # fits of one fold were scored on the same cases and blocks
    rolling: bool = False  # The folds follow each other in time.


@dataclass(frozen=True)
class Blocks:
    """Each case is at one of P places, and each of G blocks holds a share of every place."""

    index: NDArray[np.intp]  # (cases,)
    shares: Floats  # (G, P)
    widening: float = 1.0  # The jackknife's error is too small by this factor.
    name: str = ""  # A methods paragraph says this of blocks that are not plain groups.
    rolling: bool = False  # Other folds hold the times before and after these.

    @classmethod
    def of(cls, labels: ArrayLike) -> "Blocks":
        """Make a block of the cases that share a label."""
        distinct, index = np.unique(labels, return_inverse=True)
        count = min(len(distinct), MOST_BLOCKS)
        # Neighbours stay together: rows that follow each other in a file are often alike.
        return cls(index * count // len(distinct), np.eye(count))

    def __len__(self) -> int:
        return len(self.shares)

    def score(self, value: float, without: Iterable[float], fold: int) -> Score:
        """`without` gives the metric with each block left out, and is read only if that can tell something."""
        if len(self.index) < FEWEST_CASES or not len(self):
            return Score(value, [math.nan], fold, self.rolling)
        left = map(float, without) if len(self) > 1 else ()
        widened = [each + (self.widening - 1) * (each - value) for each in left]
        return Score(value, widened, fold, self.rolling)


def score_losses(losses: ArrayLike, blocks: Blocks | ArrayLike | None = None, *, fold: int = 0) -> Score:
    """The mean of a loss, or of hits, with one entry a case. Without `blocks`, cases stand alone."""
    values = np.asarray(losses, dtype=np.float64)
    totals = np.stack([values, np.ones_like(values)], axis=1)
    return score_totals(totals, lambda total: total[0] / total[1], blocks, fold=fold)


def score_totals(
    totals: ArrayLike,
    metric: Callable[[Floats], float],
    blocks: Blocks | ArrayLike | None = None,
    *,
    fold: int = 0,
) -> Score:
    """A metric of sums over cases, such as macro-F1 from counts, or NLL a frame.

    `totals` is (cases, ...), and `metric` is given its sum over the cases that are kept.
    """
    values = np.asarray(totals)
    if not isinstance(blocks, Blocks):
        blocks = Blocks.of(np.arange(len(values)) if blocks is None else blocks)
    if blocks.index.shape != values.shape[:1]:
        raise ValueError(f"{len(values)} cases need one block each, not an array of {blocks.index.shape}")
    places = blocks.shares.shape[1]
    sums = np.stack(
        [np.bincount(blocks.index, each, places) for each in values.reshape(len(values), -1).T], 1
    )
    whole = sums.sum(0).reshape(values.shape[1:])
    parts = (blocks.shares @ sums).reshape(-1, *whole.shape)
    return blocks.score(float(metric(whole)), (metric(each) for each in whole - parts), fold)


def score_cases(metric: Callable[[NDArray[np.bool_]], float], blocks: ArrayLike, *, fold: int = 0) -> Score:
    """Any metric, such as AUROC. It is given a mask of the cases to keep, once for each block."""
    dealt = Blocks.of(blocks)
    value = float(metric(np.ones(len(dealt.index), dtype=bool)))
    return dealt.score(value, (metric(dealt.index != block) for block in range(len(dealt))), fold)
