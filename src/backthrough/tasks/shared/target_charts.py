"""These charts set a model's classes or numbers against the true ones."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from backthrough.figures import Heatmap, Points
from backthrough.tasks import Fit, Results
from backthrough.tasks.shared.targets import Classes, Numbers
from backthrough.training.problem import N

MOST_SHOWN, _MOST_POINTS = 20, 2000


def handed_over(results: Results[N]) -> list[Fit]:
    """Give the chosen model's fit of each fold: with the seed that `predict` takes, or else its first."""
    fits = sorted(results.of(results.best), key=lambda fit: fit.seed != results.seed)
    return sorted({fit.fold: fit for fit in reversed(fits)}.values(), key=lambda fit: fit.fold)


def against_truth(target: Classes | Numbers, cases: pd.DataFrame, name: str) -> Heatmap | Points:
    """Chart the `true` and `predicted` of some cases. A further column, `case`, may name them."""
    if isinstance(target, Classes):
        return confusion(target.names, cases, name)
    shown = cases.iloc[:: -(-len(cases) // _MOST_POINTS)]
    return Points(
        name="predicted-against-true",
        title="Predicted against true",
        note="Right predictions lie on the diagonal. A flatter cloud means that the model shrinks towards the mean."
        + f" Of {len(cases):,} cases, {len(shown):,} are shown." * (len(shown) < len(cases)),
        data=shown,
        x="true",
        y="predicted",
        by="model",
        label="case" if "case" in cases else None,
        diagonal=True,
        x_title=f"True {name}",
        y_title="Predicted",
    )


def confusion(classes: Sequence[str], cases: pd.DataFrame, name: str) -> Heatmap:
    counts = np.zeros((len(classes), len(classes)), np.int64)
    np.add.at(counts, (cases["true"].astype(int), cases["predicted"]), 1)
    met = counts.sum(0) + counts.sum(1)
    worst = np.argsort(2 * counts.diagonal() - met, kind="stable")
    shown = np.sort(worst[met[worst] > 0][:MOST_SHOWN]).tolist()
    return Heatmap(
        name="confusion",
        title=f"Confusion matrix of {cases['model'].iloc[0]}",
        note="A row counts the test cases of one true class by what they were taken for, so the diagonal is right. "
        "One seed gave these answers, so they need not match a score, which is a mean over seeds."
        + f" The {len(shown)} classes with the most mistakes are shown."
        * (len(shown) < int(np.count_nonzero(met))),
        data=pd.DataFrame(
            [(classes[true], classes[said], counts[true, said]) for true in shown for said in shown],
            columns=["true", "predicted", "cases"],
        ),
        x="predicted",
        y="true",
        value="cases",
        digits=0,
        x_title=f"Predicted {name}",
        y_title=f"True {name}",
    )
