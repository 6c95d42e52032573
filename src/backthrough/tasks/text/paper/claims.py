"""The paper's hypotheses."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from backthrough.figures import Figure, Intervals, Points, Section, Table
from backthrough.tasks.text.paper.hypotheses import CONTRADICTED, PAIRS, SUPPORTED, CellPair, conclusions

_SCORES = [
    "accuracy",
    "specificity",
    "sensitivity",
    "sensitivity at equal specificity",
    "accuracy where common",
]
_TITLE = "Is the GRU more specific, and the LSTM more sensitive?"
_OPENING = (
    "Gruber and Jockisch (2020) found so in motive coding. They tuned no threshold, so in this section both "
    "cells decide at a probability of 0.5. A cell that only says yes more readily is more sensitive and less "
    "specific, and any threshold could do as much. The fourth test rules that out: it moves both cells to "
    "the same specificity in each category. Scores are means over categories. The verdict goes by macro-F1 at "
    "tuned thresholds, so it may find two cells level that differ here."
)


def claims_section(pair: CellPair, *, grouped: bool) -> Section:
    table, axis = pair.hypotheses(), " less ".join(pair.names)
    differences = table[["difference", "low", "high"]].assign(
        score=_SCORES[: len(table)], detected=table["result"].isin([SUPPORTED, CONTRADICTED])
    )
    tests = Table(
        name="hypotheses",
        title="The hypotheses",
        note=f"The difference is {axis}. Its 95% interval and p allow for the choice of test "
        f"{'groups' if grouped else 'texts'} and for training's noise, and are corrected for these tests.",
        data=_shown(table, pair),
        digits=4,
    )
    points = Points(
        name="difference-by-prevalence",
        title="The difference by prevalence",
        note="A point for each category. The paper expects specificity above the line, sensitivity below "
        "it, and accuracy above it up to a prevalence of 0.5 and below it from there on.",
        data=pair.by_category(),
        x="prevalence",
        y="difference",
        label="category",
        panel="score",
        shared_scale=False,
        reference=0,
        x_title="Prevalence",
        y_title=axis,
    )
    figures: list[Figure] = [
        tests,
        Intervals(
            name="hypotheses-differences",
            title="The differences",
            note="A dot is hollow unless its interval excludes zero.",
            data=differences,
            x="difference",
            y="score",
            filled="detected",
            reference=0,
            x_title=axis,
        ),
        points,
    ]
    if grouped:
        summed, ending = pair.dichotomised(), "after dichotomising each group's sums"
        again = _shown(summed.hypotheses(), pair)
        figures += [
            replace(
                tests,
                name="hypotheses-dichotomised",
                title=f"The hypotheses {ending}",
                data=again,
                folded=True,
            ),
            replace(
                points,
                name="difference-dichotomised",
                title=f"The difference {ending}",
                data=summed.by_category(),
                folded=True,
            ),
        ]
    return Section(title=_TITLE, paragraphs=[_OPENING, *conclusions(table, pair.names)], figures=figures)


def absent_claims(cells: Sequence[str]) -> Section:
    """Say why a run with these scored `cells` cannot answer the question."""
    lacking = " or ".join(kind[0] for kind in PAIRS if not set(kind) & set(cells))
    reason = f"it has no score for {lacking}" if lacking else "the two have scores on no common fold"
    return Section(
        title=_TITLE, paragraphs=[f"This run cannot tell, as {reason}. `--cells gru,lstm` compares the two."]
    )


def _shown(table: pd.DataFrame, pair: CellPair) -> pd.DataFrame:
    shown = table[["hypothesis", "result", *pair.names, "difference", "low", "high", "p"]]
    return shown.rename(columns=lambda name: name if name in (*pair.names, "p") else name.capitalize())
