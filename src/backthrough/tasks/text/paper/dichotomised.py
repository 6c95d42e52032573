"""The paper scores sums as 1 if they are above 0, which makes rare categories commoner."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from backthrough.figures import Section
from backthrough.tasks.shared.arrays import Codes, Indices
from backthrough.tasks.shared.classification import sum_by
from backthrough.tasks.text.breakdown import each_stratum, scores_of
from backthrough.tasks.text.coded import Coded
from backthrough.tasks.text.panels import RATES, matrices, panels
from backthrough.tasks.text.scales import Scale


def dichotomised_section(coded: Coded, scales: Sequence[Scale]) -> Section | None:
    corpus, figures = coded.corpus, []
    if corpus.grouped:
        table = _by_category(coded)
        title = "Whether any of a group's texts has the category"
        figures.append(
            replace(panels(coded, "dichotomised", title, table, ("prevalence", *RATES)), folded=True)
        )
    if corpus.strata is not None and pd.MultiIndex.from_arrays([corpus.groups, corpus.strata]).has_duplicates:
        figures += matrices(coded, "dichotomised-matrix", "of that, by stratum", _matrix(coded))
    if scales or corpus.strata is not None:
        every = Scale("any category", list(range(len(corpus.categories))))
        table = _scales(coded, scales or [every])
        figures += matrices(
            coded, "dichotomised-scales", "of whether a text has any point", table, rows="scale"
        )
    if not figures:
        return None
    opening = "As in the paper, a sum counts as 1 if it is above 0. That makes rare categories commoner."
    return Section(title="After dichotomising sums", paragraphs=[opening], figures=figures)


def _by_category(coded: Coded) -> pd.DataFrame:
    """Whether any of a group's texts has the category."""
    return scores_of(
        coded, lambda codes: sum_by(codes, coded.groups) > 0, {"category": coded.corpus.categories}
    )


def _matrix(coded: Coded) -> pd.DataFrame:
    """Whether any of a group's texts in the stratum has the category."""
    names = coded.corpus.categories
    return each_stratum(coded, lambda codes, groups: sum_by(codes, groups) > 0, {"category": names})


def _scales(coded: Coded, scales: Sequence[Scale]) -> pd.DataFrame:
    """Whether a text has any point on the scale, by stratum."""

    def scored(codes: Codes, groups: Indices) -> Codes:
        return np.column_stack([scale.score(codes) > 0 for scale in scales])

    return each_stratum(coded, scored, {"scale": [scale.name for scale in scales]})
