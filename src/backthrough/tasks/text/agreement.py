"""These measure agreement: the intraclass correlation on groups' totals, and alpha and kappa on single texts."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy import stats

from backthrough.stats.paired import ALPHA
from backthrough.tasks.shared.arrays import Codes, Floats, Indices
from backthrough.tasks.shared.classification import outcomes, rates, ratio
from backthrough.tasks.text.corpus import Corpus
from backthrough.tasks.text.raters import Ratings
from backthrough.tasks.text.scales import Scale

_PANELS = 10


class Correlation(NamedTuple):
    value: float
    low: float
    high: float


def icc(scores: ArrayLike) -> Correlation:
    """ICC(2,1) of (targets, judges) scores, with its 95% interval: Shrout and Fleiss (1979), case 2."""
    x = np.asarray(scores, np.float64)
    n, k = x.shape
    if min(n, k) < 2:
        return Correlation(math.nan, math.nan, math.nan)
    targets, judges = k * x.mean(1).var(ddof=1), n * x.mean(0).var(ddof=1)  # mean squares
    error = np.square(x - x.mean(0) - x.mean(1)[:, None] + x.mean()).sum() / ((n - 1) * (k - 1))
    if (whole := targets + (k - 1) * error + k * (judges - error) / n) <= 0:
        return Correlation(math.nan, math.nan, math.nan)
    value = float((targets - error) / whole)

    # Satterthwaite's degrees of freedom for the judges' and the error's mean squares together.
    a, b = k * value * judges, (n * (1 + (k - 1) * value) - k * value) * error
    if a + b <= 0:
        return Correlation(value, math.nan, math.nan)
    freedom = (a + b) ** 2 / (a**2 / (k - 1) + b**2 / ((n - 1) * (k - 1)))
    rest = k * judges + (k * n - k - n) * error
    ends = stats.f.ppf([1 - ALPHA / 2, ALPHA / 2], n - 1, freedom)
    with np.errstate(invalid="ignore"):
        low, high = n * (targets - ends * error) / (ends * rest + n * targets)
    return Correlation(value, float(low), float(high))


def measures(categories: Sequence[str], scales: Sequence[Scale]) -> list[Scale]:
    """List the scales, and then each category as a scale of its own."""
    return [*scales, *(Scale(name, [at]) for at, name in enumerate(categories))]


def totals(points: NDArray[Any], known: Codes, groups: Indices) -> Floats:
    """Sum (texts, judges) points over the known texts of each group that has any."""
    _, numbers = np.unique(groups[known], return_inverse=True)
    return np.column_stack([np.bincount(numbers, each) for each in points[known].T.astype(np.float64)])


def icc_beyond_size(points: NDArray[Any], known: Codes, groups: Indices) -> float:
    """Give the ICC of totals, less what the first judge's mean would give a group of that size.

    Large groups have large totals whoever counts them. Where all have one size, this is the plain ICC.
    """
    return icc(totals(points - points[known, 0].mean(), known, groups)).value if known.any() else math.nan


def icc_of_totals(truth: Codes, counted: NDArray[Any], known: Codes, groups: Indices) -> Floats:
    """Give each category's `icc_beyond_size` between the given codes and a model's codes or probabilities."""
    pairs = np.stack([truth, counted], axis=2).astype(np.float64)
    return np.array([icc_beyond_size(pairs[:, at], known[:, at], groups) for at in range(truth.shape[1])])


def krippendorff(ratings: Ratings) -> Floats:
    """Compute each category's alpha by text, from however many raters answered: 1 − (n − 1) o₀₁ / (n₀ n₁)."""
    yes, asked = ratings.votes()
    yes, no = yes * (asked > 1), (asked - yes) * (asked > 1)
    clashes = (yes * no / np.maximum(asked - 1, 1)).sum(0)
    return 1 - ratio((yes.sum(0) + no.sum(0) - 1) * clashes, yes.sum(0) * no.sum(0))


def rater_kappa(ratings: Ratings, among: Codes | None = None) -> Floats:
    """Compute each category's Cohen's kappa by text, over every pair of codings of the texts `among`.

    With more than two raters, each pair counts in the order of the raters' names.
    """
    frame = pd.DataFrame({"text": ratings.texts, "rater": ratings.raters}).reset_index()
    pairs = frame.merge(frame if among is None else frame[among[ratings.texts]], on="text")
    first, second = pairs.loc[pairs["rater_x"] < pairs["rater_y"], ["index_x", "index_y"]].to_numpy().T
    both = ratings.known[first] & ratings.known[second]
    return rates(outcomes(ratings.codes[first], ratings.codes[second], both).sum(0))["kappa"]


def rater_agreement(corpus: Corpus, scales: Sequence[Scale]) -> pd.DataFrame:
    """Give the ICC for the sets of raters that most often met, on the texts that all of them coded."""
    ratings = corpus.ratings
    assert ratings is not None
    row_of = {key: row for row, key in enumerate(zip(ratings.texts.tolist(), ratings.raters, strict=True))}
    panels = pd.Series(ratings.raters).groupby(ratings.texts).agg(frozenset)
    rows = []
    for panel, _ in Counter(each for each in panels if len(each) > 1).most_common(_PANELS):
        texts = np.flatnonzero([panel <= each for each in panels])
        groups, raters = corpus.groups[texts], sorted(panel)
        codings = [[row_of[text, rater] for text in texts] for rater in raters]
        for scale in scales:
            points = np.column_stack([scale.score(ratings.codes[each]) for each in codings])
            known = np.all([scale.is_known(ratings.known[each]) for each in codings], axis=0)
            summed = totals(points, known, groups)
            beyond = icc_beyond_size(points, known, groups)
            rows.append((scale.name, ", ".join(raters), len(summed), *icc(summed), beyond))
    return pd.DataFrame(rows, columns=["scale", "raters", "cases", "icc", "low", "high", "beyond_size"])
