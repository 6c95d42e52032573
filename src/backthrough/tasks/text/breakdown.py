"""Scores are broken down by category, by stratum, and by both.

Counts are summed over folds and averaged over seeds, so a category that some fold lacks still has its scores.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from backthrough.tasks.shared.arrays import Codes, Indices
from backthrough.tasks.shared.classification import outcomes, ranking, rates
from backthrough.tasks.shared.thresholds import Rule
from backthrough.tasks.text.coded import Coded, array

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
    counted = scores_of(coded, lambda codes: codes, {"category": names})
    return counted.join(areas.groupby(["model", "category"]).mean(), on=["model", "category"])


def by_stratum(coded: Coded) -> pd.DataFrame:
    """All categories' decisions taken together."""
    return each_stratum(coded, lambda codes, groups: codes.reshape(-1, 1), {})


def matrix(coded: Coded) -> pd.DataFrame:
    return each_stratum(coded, lambda codes, groups: codes, {"category": coded.corpus.categories})


def each_stratum(coded: Coded, view: Callable[[Codes, Indices], Codes], keys: Keys) -> pd.DataFrame:
    def within(name: str, inside: Codes) -> pd.DataFrame:
        return scores_of(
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


def scores_of(coded: Coded, view: View, keys: Keys) -> pd.DataFrame:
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
