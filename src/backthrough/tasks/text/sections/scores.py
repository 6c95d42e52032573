"""The paper's tables, as heat maps."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from backthrough.figures import Heatmap, Section
from backthrough.tasks.shared import target_charts
from backthrough.tasks.shared.thresholds import Rule
from backthrough.tasks.text import breakdown
from backthrough.tasks.text.breakdown import CASES, GIVEN
from backthrough.tasks.text.coded import Coded, first_seed, pooled
from backthrough.tasks.text.scales import Scale
from backthrough.tasks.text.sections.errors_by_category import error_tables
from backthrough.tasks.text.sections.roc import roc_curves

_PAPER = ("accuracy", "sensitivity", "specificity")
_LABELS = {"f1": "F1", "auroc": "AUROC", "average_precision": "average precision"}
_MEANINGS = {
    "prevalence": "Prevalence is the share of cases with a given code.",
    "auroc": "AUROC and average precision judge the ranking, whatever the threshold, and are means over fits.",
}


def category_section(coded: Coded, rule: Rule) -> Section:
    table = breakdown.by_category(coded, rule)
    deciding = _panels(coded, "categories-f1", "F1 and precision", table, ("f1", "precision"))
    paper = _panels(
        coded, "categories", "Accuracy, sensitivity and specificity", table, ("prevalence", *_PAPER)
    )
    more = _panels(
        coded, "categories-more", "AUROC and kappa", table, ("auroc", "average_precision", "kappa")
    )
    opening = (
        "From here on, each model decides by the rule that it took from validation data. "
        "A dash marks a score that is undefined."
    )
    if len(coded.tests) > 1:
        opening += (
            " F1 here pools the folds, so its mean differs a little from the macro-F1, which averages them."
        )
    figures = [
        *error_tables(coded),
        deciding,
        paper,
        replace(more, folded=True),
        *confusion(coded),
        *roc_curves(coded, rule),
    ]
    return Section(title="By category", paragraphs=[opening], figures=figures)


def confusion(coded: Coded) -> list[Heatmap]:
    """Cross the given classes with those of the chosen model, if a text has at most one."""
    best = coded.results.best
    if coded.rule.choice == "any" or best not in coded.seeds:
        return []
    names, whole = [*coded.corpus.categories, "(no code)"], coded.known.all(1)
    given, found = (
        np.column_stack([each, ~each.any(1)])[whole].argmax(1)
        for each in (coded.truth, coded.decisions[best][0])
    )
    cases = pd.DataFrame({"model": f"{best}{first_seed(coded)}", "true": given, "predicted": found})
    return [target_charts.confusion(names, cases, "class")] if len(cases) else []


def stratum_section(coded: Coded) -> Section | None:
    if coded.corpus.strata is None:
        return None
    together = breakdown.by_stratum(coded)
    more = _panels(coded, "strata-more", "F1 and kappa", together, ("f1", "kappa"), rows="stratum")
    figures = [
        _panels(
            coded, "strata", "All categories together", together, ("prevalence", *_PAPER), rows="stratum"
        ),
        replace(more, folded=True),
        *_matrices(coded, "matrix", "by stratum and category", breakdown.matrix(coded)),
    ]
    return Section(title=f"By {coded.corpus.columns['stratum']}", figures=figures)


def dichotomised_section(coded: Coded, scales: Sequence[Scale]) -> Section | None:
    corpus, figures = coded.corpus, []
    if corpus.grouped:
        table = breakdown.dichotomised_by_category(coded)
        title = "Whether any of a group's texts has the category"
        figures.append(
            replace(_panels(coded, "dichotomised", title, table, ("prevalence", *_PAPER)), folded=True)
        )
    if corpus.strata is not None and pd.MultiIndex.from_arrays([corpus.groups, corpus.strata]).has_duplicates:
        figures += _matrices(
            coded, "dichotomised-matrix", "of that, by stratum", breakdown.dichotomised_matrix(coded)
        )
    if scales or corpus.strata is not None:
        every = Scale("any category", list(range(len(corpus.categories))))
        table = breakdown.dichotomised_scales(coded, scales or [every])
        figures += _matrices(
            coded, "dichotomised-scales", "of whether a text has any point", table, rows="scale"
        )
    if not figures:
        return None
    opening = "As in the paper, a sum counts as 1 if it is above 0. That makes rare categories commoner."
    return Section(title="After dichotomising sums", paragraphs=[opening], figures=figures)


def _panels(
    coded: Coded, name: str, title: str, table: pd.DataFrame, scores: Sequence[str], rows: str = "category"
) -> Heatmap:
    """A panel for each score, with a column for each model."""
    tidy = table.melt(["model", rows, GIVEN, CASES], list(scores), "score").replace({"score": _LABELS})
    counts = "Given counts the cases that have the code."
    if rows == "stratum":
        counts = "A case is one text in one category, and Given counts those that have the code."
    tidy.loc[tidy["score"] == "prevalence", "model"] = "given codes"
    return Heatmap(
        name=name,
        title=title,
        note=" ".join([counts, pooled(coded), *(_MEANINGS[score] for score in scores if score in _MEANINGS)]),
        data=tidy.drop_duplicates(["score", "model", rows]),
        x="model",
        y=rows,
        value="value",
        panel="score",
        counts=(GIVEN, CASES),
        digits=2,
    )


def _matrices(
    coded: Coded, name: str, ending: str, table: pd.DataFrame, rows: str = "category"
) -> list[Heatmap]:
    """A figure for each score, with a panel for each model and a column for each stratum."""
    counts = table.drop_duplicates(["stratum", rows]).melt(
        ["stratum", rows], [GIVEN, CASES], "count", "cases"
    )
    figures = [
        Heatmap(
            name=f"{name}-counts",
            title=f"Counts {ending}",
            note="The rates below rest on these. Given counts the cases that have the code.",
            data=counts,
            x="stratum",
            y=rows,
            value="cases",
            panel="count",
            shared_scale=False,
            digits=0,
            folded=True,
        )
    ]
    for score in ("prevalence", *_PAPER):
        keys = ["stratum", rows] if score == "prevalence" else ["model", "stratum", rows]
        figures.append(
            Heatmap(
                name=f"{name}-{score}",
                title=f"{score.capitalize()} {ending}",
                note=f"{_MEANINGS.get(score, '')} {pooled(coded)}".lstrip(),
                data=table.drop_duplicates(keys)[[*keys, score]],
                x="stratum",
                y=rows,
                value=score,
                panel="model" if "model" in keys else None,
                digits=2,
                folded=True,
            )
        )
    return figures
