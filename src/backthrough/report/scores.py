"""This section shows the scores, the measure that chose among the models, and the paired tests."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from backthrough.figures import Figure, Intervals, Section, Table
from backthrough.stats import Comparison, Metric, Verdict
from backthrough.stats.wording import decimals, figure

Models = Mapping[str, Mapping[str, Any]]  # They are as in results.json.


def scores_section(verdict: Verdict, metrics: Sequence[Metric], models: Models, pooling: str = "") -> Section:
    table = Table(
        name="results",
        title="Every score",
        note=f"Scores are on test data unless they say otherwise. {pooling} A model's score is the mean over "
        "its fits, and a dash marks what is undefined.".replace("  ", " "),
        data=score_table(metrics, models, verdict.best),
    )
    figures: list[Figure] = [_scores(verdict), table]
    if verdict.comparisons:
        figures += _differences(verdict, models)
    return Section(title="Scores", paragraphs=_choice(verdict, models), figures=figures)


def score_table(metrics: Sequence[Metric], models: Models, best: str) -> pd.DataFrame:
    """Lead with the deciding score, and put the models in its order on validation data."""
    main, *others = metrics
    names = sorted(
        models, key=lambda name: (name != best, main.loss(_score(models[name], "validation", main)))
    )

    def column(part: str, metric: Metric) -> list[float]:
        return [_score(models[name], part, metric) for name in names]

    test = column("test", main)
    digits = decimals(test[0])
    return pd.DataFrame(
        {
            "Model": names,
            f"Test {main.heading}": test,
            "95% interval": [_interval(models[name].get("interval"), digits) for name in names],
            f"Validation {main.heading}": column("validation", main),
            **{_capitalised(each.heading): column("test", each) for each in others},
        }
    )


def _capitalised(heading: str) -> str:
    """Leave an abbreviation such as sMAPE as it is written."""
    return heading[0].upper() + heading[1:] if heading[:2].islower() else heading


def _score(model: Mapping[str, Any], part: str, metric: Metric) -> float:
    value = model.get(part, {}).get(metric.key)
    return math.nan if value is None else float(value)


def _interval(ends: Sequence[float | None] | None, digits: int) -> str:
    if ends is None or any(end is None or math.isnan(end) for end in ends):
        return "–"
    return " to ".join(f"{end:z,.{digits}f}" for end in ends)


def _choice(verdict: Verdict, models: Models) -> list[str]:
    """Name the measure that chose the model, with its value for the first two."""
    metric = verdict.metric
    values = {name: figure(_score(models[name], "validation", metric)) for name in verdict.scores}
    if len(values) < 2:
        return []
    first, second, *_ = values
    # A baseline has one fit on each fold.
    folded = any(model["kind"] == "baseline" and model.get("fits", 1) > 1 for model in models.values())
    say = (
        "No fit saw its own test cases. But one fold's validation cases may be test cases of another, so the choice "
        "among close models may flatter the winner's test score a little."
        if folded
        else "Test data had no say in that, so the test scores are the ones to quote."
    )
    return [
        f"{first} was chosen by its validation {metric.label} of {values[first]}. Next came {second}, with "
        f"{values[second]}. {say}"
    ]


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


def _differences(verdict: Verdict, models: Models) -> list[Figure]:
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
