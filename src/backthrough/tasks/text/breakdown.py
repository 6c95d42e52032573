"""The paper's tables: scores by category, by stratum, and by both; as coded, and after dichotomising sums.

Counts are summed over folds and averaged over seeds, so a category that some fold lacks still has its scores.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from backthrough.tasks.shared.arrays import Codes, Indices
from backthrough.tasks.shared.classification import outcomes, ranking, rates, sum_by
from backthrough.tasks.shared.thresholds import Rule
from backthrough.tasks.text.coded import Coded, array
from backthrough.tasks.text.scales import Scale

GIVEN, CASES = "Given", "Cases"  # These columns hold the counts behind the rates.
Keys = Mapping[str, Any]
View = Callable[[Codes], Codes]
"""From the codes of all test texts to the cases and columns that are scored."""


def by_category(coded: Coded, rule: Rule) -> pd.DataFrame:
    """With AUROC and average precision, which are means over the fits, as folds have scales of their own."""
    names = coded.corpus.categories
    areas = pd.concat(
        pd.DataFrame(
            ranking(coded.truth_of(fit), rule.probabilities(array(fit, "test")), coded.known_of(fit))
        ).assign(model=fit.name, category=names)
        for fit in coded.results.fits
    )
    counted = _scores(coded, lambda codes: codes, {"category": names})
    return counted.join(areas.groupby(["model", "category"]).mean(), on=["model", "category"])


def by_stratum(coded: Coded) -> pd.DataFrame:
    """All categories' decisions taken together."""
    return _each_stratum(coded, lambda codes, groups: codes.reshape(-1, 1), {})


def matrix(coded: Coded) -> pd.DataFrame:
    return _each_stratum(coded, lambda codes, groups: codes, {"category": coded.corpus.categories})


def dichotomised_by_category(coded: Coded) -> pd.DataFrame:
    """Whether any of a group's texts has the category."""
    return _scores(
        coded, lambda codes: sum_by(codes, coded.groups) > 0, {"category": coded.corpus.categories}
    )


def dichotomised_matrix(coded: Coded) -> pd.DataFrame:
    """Whether any of a group's texts in the stratum has the category."""
    names = coded.corpus.categories
    return _each_stratum(coded, lambda codes, groups: sum_by(codes, groups) > 0, {"category": names})


def dichotomised_scales(coded: Coded, scales: Sequence[Scale]) -> pd.DataFrame:
    """Whether a text has any point on the scale, by stratum."""

    def scored(codes: Codes, groups: Indices) -> Codes:
        return np.column_stack([scale.score(codes) > 0 for scale in scales])

    return _each_stratum(coded, scored, {"scale": [scale.name for scale in scales]})


def _each_stratum(coded: Coded, view: Callable[[Codes, Indices], Codes], keys: Keys) -> pd.DataFrame:
    def within(name: str, inside: Codes) -> pd.DataFrame:
        return _scores(
            coded, lambda codes: view(codes[inside], coded.groups[inside]), {"stratum": name, **keys}
        )

    return pd.concat([within(*stratum) for stratum in _strata(coded)], ignore_index=True)


def _strata(coded: Coded) -> Iterator[tuple[str, Codes]]:
    strata = coded.corpus.strata
    if strata is None:
        yield "all texts", np.ones(len(coded.rows), bool)
        return
    for number, name in enumerate(strata.categories):
        if (inside := strata.codes[coded.rows] == number).any():
            yield name, inside


def _scores(coded: Coded, view: View, keys: Keys) -> pd.DataFrame:
    # A sum is known to be above 0 if any part is, and to be 0 only if no part is unknown.
    truth = view(coded.truth)
    known = truth | ~view(~coded.known)
    frames = []
    for name, seeds in coded.decisions.items():
        counts = np.mean(
            [outcomes(truth, view(decisions & coded.known), known).sum(0) for decisions in seeds], axis=0
        )
        behind = {GIVEN: (truth & known).sum(0), CASES: known.sum(0)}
        frames.append(pd.DataFrame({"model": name, **keys, **rates(counts), **behind}))
    return pd.concat(frames, ignore_index=True)
