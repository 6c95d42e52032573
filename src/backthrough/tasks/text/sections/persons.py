"""This section shows how well totals agree, and how to count them."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from backthrough.figures import Figure, Heatmap, Intervals, Section, Table
from backthrough.tasks.shared.classification import sum_by
from backthrough.tasks.text import counting
from backthrough.tasks.text.agreement import measures, rater_agreement
from backthrough.tasks.text.baselines import CHANCE
from backthrough.tasks.text.coded import Coded, first_seed
from backthrough.tasks.text.counting import CODES, MATCHED, PROBABILITIES
from backthrough.tasks.text.scales import Scale

_RATER_HEADINGS = ["Scale", "Raters", "Cases", "ICC", "Low", "High", "ICC beyond size"]
_COLUMNS = ["scale", "model", "icc", "low", "high"]
_USE = {
    CODES: "the columns that bear the categories' names",
    PROBABILITIES: "the columns whose names begin with `expected`",
}


def persons_section(coded: Coded, scales: Sequence[Scale]) -> Section | None:
    corpus, best, figures = coded.corpus, coded.results.best, list[Figure]()
    unit = "group" if corpus.grouped else "text"
    paragraphs = [
        f"ICC(2,1), the intraclass correlation, is the absolute agreement of raters on each {unit}'s total: 1 is "
        "perfect and 0 is none. Here a model is one rater and the given codes are the other."
    ]
    if corpus.grouped and best in coded.seeds:
        way = counting.recommended(coded)
        figures.append(_ways(coded, matched := coded.rule.threshold == "prevalence"))
        paragraphs += [
            f"Totals from {way} agreed better on validation data, so those are judged as usable or not. In the "
            f"totals that `predict` writes, they are {_USE[way]}."
            + " For codes that add up, give it `--threshold prevalence`."
            * (not matched),
            "Groups with more texts have larger totals whoever counts them, so even chance can have a high ICC. The "
            "ICC beyond size first takes from each total what an average group of that size would have.",
        ]
    if scales or corpus.grouped:
        figures += _models(coded, scales)
    if scales and best in coded.seeds:
        figures.append(_totals(coded, scales, unit))
    if corpus.ratings is not None:
        table = rater_agreement(corpus, measures(corpus.categories, scales)).set_axis(_RATER_HEADINGS, axis=1)
        note = f"On the texts that all of those raters coded, with a 95% interval. Cases are {unit}s."
        figures.append(Table(name="icc-raters", title="ICC between raters", note=note, data=table, digits=2))
    return Section(title=f"Scores by {unit}", paragraphs=paragraphs, figures=figures) if figures else None


def _ways(coded: Coded, matched: bool) -> Table:
    best, each = coded.results.best, measures(coded.corpus.categories, [])
    rows = []
    for model, way in dict.fromkeys(
        [(best, CODES), (best, CODES if matched else MATCHED), (best, PROBABILITIES), (CHANCE, PROBABILITIES)]
    ):
        table = counting.agreement(coded, model, way, each)
        rows.append(
            (model, way, table["counted"].sum() / table["given"].sum(), *table[["icc", "beyond_size"]].mean())
        )
    return Table(
        name="counting",
        title="Ways to count",
        note="The ratio pools all categories, and each ICC is their mean.",
        data=pd.DataFrame(
            rows, columns=["Model", "Totals from", "Counted ÷ given", "ICC", "ICC beyond size"]
        ),
        digits=2,
    )


def _models(coded: Coded, scales: Sequence[Scale]) -> list[Figure]:
    each = measures(coded.corpus.categories, scales)
    codes, summed = (
        pd.concat([counting.agreement(coded, model, way, each) for model in coded.seeds], ignore_index=True)
        for way in (CODES, PROBABILITIES)
    )
    every = Heatmap(
        name="icc",
        title="ICC of totals from codes",
        note=f"Each is over {len(set(coded.groups)):,} totals, from any folds together, and is a mean over seeds.",
        data=codes[_COLUMNS],
        x="model",
        y="scale",
        value="icc",
        digits=2,
    )
    expected = replace(
        every, name="icc-expected", title="ICC of totals from summed probabilities", data=summed[_COLUMNS]
    )
    both = pd.concat([codes, summed], ignore_index=True)
    both = both[both["scale"].isin([scale.name for scale in scales])]
    named = Intervals(
        name="icc-scales",
        title="ICC of the scales",
        note="With Shrout and Fleiss's 95% intervals, averaged over seeds.",
        data=both[_COLUMNS].assign(totals=both["scale"] + ", from " + both["way"]),
        x="icc",
        y="model",
        panel="totals",
        x_title="ICC(2,1)",
    )
    return [named, every, expected] if scales else [every, expected]


def _totals(coded: Coded, scales: Sequence[Scale], unit: str) -> Heatmap:
    best = coded.results.best
    sides = {"given": coded.truth, "predicted": coded.decisions[best][0]}
    pairs = pd.concat(
        pd.DataFrame(
            {"scale": scale.name}
            | {
                key: sum_by(scale.score(codes) * scale.is_known(coded.known), coded.groups)
                for key, codes in sides.items()
            }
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
        y_title=f"From the codes of {best}{first_seed(coded)}",
        value_title=f"{unit.capitalize()}s",
    )
