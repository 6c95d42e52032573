"""The paper's tables, as heat maps."""

from dataclasses import replace

import numpy as np
import pandas as pd

from backthrough.figures import Heatmap, Section
from backthrough.tasks.shared import target_charts
from backthrough.tasks.shared.thresholds import Rule
from backthrough.tasks.text import breakdown
from backthrough.tasks.text.coded import Coded, first_seed
from backthrough.tasks.text.panels import RATES, matrices, panels
from backthrough.tasks.text.sections.errors_by_category import error_tables
from backthrough.tasks.text.sections.roc import roc_curves


def category_section(coded: Coded, rule: Rule) -> Section:
    table = breakdown.by_category(coded, rule)
    deciding = panels(coded, "categories-f1", "F1 and precision", table, ("f1", "precision"))
    paper = panels(
        coded, "categories", "Accuracy, sensitivity and specificity", table, ("prevalence", *RATES)
    )
    more = panels(coded, "categories-more", "AUROC and kappa", table, ("auroc", "average_precision", "kappa"))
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
    more = panels(coded, "strata-more", "F1 and kappa", together, ("f1", "kappa"), rows="stratum")
    figures = [
        panels(coded, "strata", "All categories together", together, ("prevalence", *RATES), rows="stratum"),
        replace(more, folded=True),
        *matrices(coded, "matrix", "by stratum and category", breakdown.matrix(coded)),
    ]
    return Section(title=f"By {coded.corpus.columns['stratum']}", figures=figures)
