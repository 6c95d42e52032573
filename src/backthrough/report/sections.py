"""The sections that every task's report has."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from backthrough.figures import Figure, Intervals, Lines, Section, Table
from backthrough.stats import Comparison, Metric, Verdict
from backthrough.stats.wording import decimals

STATISTICS = (
    "The best model was chosen on validation data alone. Test scores are means over fits. The variance of a "
    "paired difference is the variance over seeds (over folds, where each had one seed) plus the jackknife "
    "variance over blocks of test cases. Intervals use Student's t with Satterthwaite's degrees of freedom. "
    "Every pair of trained models, and the best of them and the best cell against each baseline, formed one family of "
    "two-sided tests at the 5% level, with Holm's correction."
)

_COSTS = {"hidden": "Units", "weights": "Weights", "epochs": "Epochs", "seconds": "Seconds"}


def scores_section(
    verdict: Verdict, metrics: Sequence[Metric], models: Mapping[str, Mapping[str, Any]]
) -> Section:
    figures: list[Figure] = [_scores(verdict), _table(verdict, metrics, models)]
    if verdict.comparisons:
        figures += _differences(verdict, models)
    return Section(title="Scores", figures=figures)


def training_section(
    history: pd.DataFrame, loss_name: str, models: Mapping[str, Mapping[str, Any]]
) -> Section:
    if history.empty:
        return Section(title="Training")
    parts = {"validation": f"Validation {loss_name}", "train": "Training loss"}
    curves = Lines(
        name="learning",
        title="Learning curves",
        note="Lines are means over fits, and bands their range. Each fit keeps its best epoch on validation "
        "data. If that curve still falls at its end, try more `--epochs`; if it rises, the model overfits.",
        data=pd.concat(_curves(history, column).assign(part=part) for column, part in parts.items()),
        x="epoch",
        y="loss",
        by="model",
        low="low",
        high="high",
        panel="part",
        shared_scale=False,
        x_title="Epoch",
    )
    return Section(title="Training", figures=[curves, _costs(models)])


def _curves(history: pd.DataFrame, column: str) -> pd.DataFrame:
    epochs = history.astype({column: float}).groupby(["model", "epoch"], sort=False)[column]
    curves = epochs.agg(["mean", "min", "max"]).set_axis(["loss", "low", "high"], axis=1)
    return curves.reset_index()


def _direction(metric: Metric) -> str:
    return "higher" if metric.higher_is_better else "lower"


def _scores(verdict: Verdict) -> Intervals:
    metric = verdict.metric
    rows = [(name, score.value, *verdict.interval(name)) for name, score in verdict.scores.items()]
    return Intervals(
        name="scores",
        title=f"Test {metric.label}, {_direction(metric)} is better",
        note="Models are in the order of their validation scores, with 95% intervals. A hard test case is "
        "hard for all of them, so two intervals can overlap where the paired difference below is clear.",
        data=pd.DataFrame(rows, columns=["model", "score", "low", "high"]),
        x="score",
        y="model",
        x_title=f"Test {metric.heading}",
    )


def _table(verdict: Verdict, metrics: Sequence[Metric], models: Mapping[str, Mapping[str, Any]]) -> Table:
    names = list(dict.fromkeys([*verdict.scores, *models]))
    scores = {
        each.heading[0].upper() + each.heading[1:]: [models[name]["test"].get(each.key) for name in names]
        for each in metrics
    }
    return Table(
        name="results",
        title="Every test score",
        note="Means over fits. A dash marks what is undefined.",
        data=pd.DataFrame(scores, pd.Index(names, name="Model"), dtype=float).reset_index(),
    )


def _costs(models: Mapping[str, Mapping[str, Any]]) -> Table:
    costs = {label: [model.get(key) for model in models.values()] for key, label in _COSTS.items()}
    data = pd.DataFrame(costs, pd.Index(list(models), name="Model"), dtype=float)
    return Table(
        name="costs",
        title="Size and cost of a fit",
        note="Weights do not count embeddings. Epochs and seconds are means over fits.",
        data=data.dropna(axis=1, how="all").round(1).reset_index(),
    )


def _differences(verdict: Verdict, models: Mapping[str, Mapping[str, Any]]) -> list[Figure]:
    metric = verdict.metric
    trained = "trained models" if any(model["kind"] == "blend" for model in models.values()) else "cells"
    data = pd.DataFrame(
        {
            "pair": f"{each.first} − {each.second}",
            "difference": each.difference,
            "low": each.low,
            "high": each.high,
            "p": each.p,
            "detected": each.winner is not None,
            "kind": "Against baselines"
            if models[each.second]["kind"] == "baseline"
            else f"Between {trained}",
        }
        for each in verdict.comparisons
    )
    side = "right" if metric.higher_is_better else "left"
    chart = Intervals(
        name="differences",
        title="Is the difference real?",
        note=f"A dot to the {side} of zero favours the first model. It is filled when its 95% interval, "
        "widened for the number of comparisons, excludes zero. A dot with no interval could not be tested.",
        data=data,
        x="difference",
        y="pair",
        filled="detected",
        reference=0,
        panel="kind",
        shared_scale=False,
        x_title=f"Difference in test {metric.heading}",
    )
    tests = data.drop(columns=["detected", "kind", "p"]).rename(columns=str.capitalize)
    tests.insert(1, "Finding", [_finding(each) for each in verdict.comparisons])
    table = Table(
        name="tests",
        title="The paired tests in numbers",
        note="Intervals and p-values are after Holm's correction.",
        data=tests.assign(p=[_p_value(each.p) for each in verdict.comparisons]),
        digits=decimals(verdict.scores[verdict.comparisons[0].first].value) + 1,
        folded=True,
    )
    return [chart, table]


def _p_value(p: float) -> str:
    return "–" if math.isnan(p) else "< 0.001" if p < 0.001 else f"{p:.3f}"


def _finding(comparison: Comparison) -> str:
    if comparison.winner:
        return f"{comparison.winner} is better"
    return "no detectable difference" if comparison.tested else "not tested"
