"""Agreement on each person's totals."""

from collections.abc import Sequence

import pandas as pd

from backthrough.figures import Figure, Heatmap, Intervals, Section, Table
from backthrough.tasks.shared.classification import sum_by
from backthrough.tasks.text.agreement import measures, model_agreement, rater_agreement
from backthrough.tasks.text.coded import Coded
from backthrough.tasks.text.scales import Scale

_RATER_HEADINGS = ["Scale", "Raters", "Cases", "ICC", "Low", "High"]


def persons_section(coded: Coded, scales: Sequence[Scale]) -> Section | None:
    corpus, figures = coded.corpus, list[Figure]()
    unit = "group" if corpus.grouped else "text"
    if scales or corpus.grouped:
        figures += _models(coded, scales)
    if scales and coded.results.best in coded.decisions:
        figures.append(_totals(coded, scales, unit))
    if corpus.ratings is not None:
        table = rater_agreement(corpus, measures(corpus.categories, scales)).set_axis(_RATER_HEADINGS, axis=1)
        note = f"On the texts that all of those raters coded, with a 95% interval. Cases are {unit}s."
        figures.append(Table(name="icc-raters", title="ICC between raters", note=note, data=table, digits=2))
    opening = (
        f"ICC(2,1) is the absolute agreement of raters on each {unit}'s total. Here a model is one rater and "
        "the given codes are the other."
    )
    caveat = " Where groups differ in size, their totals agree partly for that reason alone." * corpus.grouped
    return (
        Section(title=f"Scores by {unit}", paragraphs=[opening + caveat], figures=figures)
        if figures
        else None
    )


def _models(coded: Coded, scales: Sequence[Scale]) -> list[Figure]:
    table = model_agreement(coded, measures(coded.corpus.categories, scales))
    every = Heatmap(
        name="icc",
        title="ICC with the given codes",
        note="1 is perfect agreement, and 0 is none.",
        data=table,
        x="model",
        y="scale",
        value="icc",
        digits=2,
    )
    named = Intervals(
        name="icc-scales",
        title="ICC of the scales",
        note="With Shrout and Fleiss's 95% intervals, averaged over seeds.",
        data=table[table["scale"].isin([scale.name for scale in scales])],
        x="icc",
        y="model",
        panel="scale",
        x_title="ICC(2,1)",
    )
    return [named, every] if scales else [every]


def _totals(coded: Coded, scales: Sequence[Scale], unit: str) -> Heatmap:
    best = coded.results.best
    sides = {"given": coded.truth, "predicted": coded.decisions[best][0]}
    pairs = pd.concat(
        pd.DataFrame(
            {"scale": scale.name} | {k: sum_by(scale.score(v), coded.groups) for k, v in sides.items()}
        )
        for scale in scales
    )
    return Heatmap(
        name="totals",
        title=f"Each {unit}'s total",
        note=f"How many {unit}s have each pair of totals. Perfect agreement would fill only the diagonal.",
        data=pairs.groupby(list(pairs.columns), sort=False).size().reset_index(name="count"),
        x="given",
        y="predicted",
        value="count",
        panel="scale",
        x_title="From the given codes",
        y_title=f"From {best}",
        value_title=f"{unit.capitalize()}s",
    )
