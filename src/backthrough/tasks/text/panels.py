"""Tables of scores are drawn as heat maps, with a panel for each score or model."""

from collections.abc import Sequence

import pandas as pd

from backthrough.figures import Heatmap
from backthrough.tasks.text.breakdown import CASES, GIVEN
from backthrough.tasks.text.coded import Coded, pooled

RATES = ("accuracy", "sensitivity", "specificity")
_LABELS = {"f1": "F1", "auroc": "AUROC", "average_precision": "average precision"}
_MEANINGS = {
    "prevalence": "Prevalence is the share of cases with a given code.",
    "auroc": "AUROC and average precision judge the ranking, whatever the threshold, and are means over fits.",
}


def panels(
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


def matrices(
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
    for score in ("prevalence", *RATES):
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
