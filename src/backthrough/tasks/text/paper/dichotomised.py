"""The paper scores sums as 1 if they are above 0, which makes rare categories commoner."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from backthrough.figures import Section
from backthrough.tasks.shared.classification import sum_by
from backthrough.tasks.text.breakdown import each_stratum, scores_of
from backthrough.tasks.text.coded import Coded
from backthrough.tasks.text.panels import RATES, matrices, panels
from backthrough.tasks.text.scales import Scale


def dichotomised_section(coded: Coded, scales: Sequence[Scale]) -> Section | None:
    corpus, names, figures = coded.corpus, {"category": coded.corpus.categories}, []
    if corpus.grouped:
        table = scores_of(coded, lambda codes: sum_by(codes, coded.groups) > 0, names)
        title = "Whether any of a group's texts has the category"
        figures.append(
            replace(panels(coded, "dichotomised", title, table, ("prevalence", *RATES)), folded=True)
        )
    if corpus.strata is not None and pd.MultiIndex.from_arrays([corpus.groups, corpus.strata]).has_duplicates:
        table = each_stratum(coded, lambda codes, groups: sum_by(codes, groups) > 0, names)
        figures += matrices(coded, "dichotomised-matrix", "of that, by stratum", table)
    if scales or corpus.strata is not None:
        sums = scales or [Scale("any category", list(range(len(corpus.categories))))]
        table = each_stratum(
            coded,
            lambda codes, groups: np.column_stack([scale.score(codes) > 0 for scale in sums]),
            {"scale": [scale.name for scale in sums]},
        )
        figures += matrices(
            coded, "dichotomised-scales", "of whether a text has any point", table, rows="scale"
        )
    if not figures:
        return None
    opening = "As in the paper, a sum counts as 1 if it is above 0. That makes rare categories commoner."
    return Section(title="After dichotomising sums", paragraphs=[opening], figures=figures)
