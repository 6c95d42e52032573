"""Agreement on persons' scores: the intraclass correlation, between a model and people or among raters."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats

from backthrough.stats.paired import ALPHA
from backthrough.tasks.shared.arrays import Codes
from backthrough.tasks.shared.classification import macro, sum_by
from backthrough.tasks.text.coded import Coded
from backthrough.tasks.text.corpus import Corpus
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
    """The scales, then each category as a scale of its own."""
    return [*scales, *(Scale(name, [at]) for at, name in enumerate(categories))]


def model_agreement(coded: Coded, scales: Sequence[Scale]) -> pd.DataFrame:
    """Each model against the file's codes, on each group's totals. The figures are means over seeds."""
    truth, groups = coded.truth, coded.groups
    rows = []
    for scale in scales:
        human = sum_by(scale.score(truth), groups)
        for name, seeds in coded.decisions.items():
            found = [icc(np.column_stack([human, sum_by(scale.score(codes), groups)])) for codes in seeds]
            rows.append((scale.name, name, *map(macro, np.array(found).T)))
    return pd.DataFrame(rows, columns=["scale", "model", "icc", "low", "high"])


def rater_agreement(corpus: Corpus, scales: Sequence[Scale]) -> pd.DataFrame:
    """For the sets of raters that most often met, the ICC on the texts that all of them coded."""
    ratings = corpus.ratings
    assert ratings is not None
    row_of = {key: row for row, key in enumerate(zip(ratings.texts.tolist(), ratings.raters, strict=True))}
    panels = pd.Series(ratings.raters).groupby(ratings.texts).agg(frozenset)
    rows = []
    for panel, _ in Counter(each for each in panels if len(each) > 1).most_common(_PANELS):
        texts = np.flatnonzero([panel <= each for each in panels])
        groups, raters = corpus.groups[texts], sorted(panel)
        codes: list[Codes] = [ratings.codes[[row_of[text, rater] for text in texts]] for rater in raters]
        for scale in scales:
            totals = np.column_stack([sum_by(scale.score(each), groups) for each in codes])
            rows.append((scale.name, ", ".join(raters), len(totals), *icc(totals)))
    return pd.DataFrame(rows, columns=["scale", "raters", "cases", "icc", "low", "high"])
