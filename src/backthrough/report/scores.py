"""This section shows the scores, the measure that chose among the models, and the paired tests."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from backthrough.figures import Figure, Intervals, Section, Table
from backthrough.stats import Comparison, Metric, Verdict
from backthrough.stats.wording import GAINS, SCORES, TESTS, decimals, figure, saving
from backthrough.wording import Sentence

Models = Mapping[str, Mapping[str, Any]]  # They are as in results.json.
_HELD = Metric("coverage", "coverage")


def scores_section(
    verdict: Verdict, measure: Metric | None, metrics: Sequence[Metric], models: Models, pooling: str = ""
) -> Section:
    """`measure` is the score by which the verdict sets the chosen model against doing nothing."""
    models = {
        name: models[name] for name in (*verdict.scores, *models)
    }  # Ties stay as the verdict broke them.
    data, measure = score_table(metrics, models, verdict.best), measure or verdict.metric
    if verdict.bar and not measure.higher_is_better:
        errors = {name: _score(model, "test", measure) for name, model in models.items()}
        saved = [saving(errors[name], errors[verdict.bar]) for name in data["Model"]]
        data.insert(4, f"{measure.label} saved on {verdict.bar} (%)", saved)
    if any("coverage" in model["test"] for model in models.values()):
        data["Inside the prediction interval (%)"] = [
            100 * _score(models[name], "test", _HELD) for name in data["Model"]
        ]
    table = Table(
        name=SCORES,
        title="Every score",
        note=f"Scores are on test data unless they say otherwise. {pooling} A model's score is the mean over "
        "its fits, and a dash marks what is undefined.".replace("  ", " "),
        data=data,
    )
    figures: list[Figure] = [_scores(verdict), table]
    if verdict.comparisons:
        figures += [
            _differences(verdict, models),
            _tests(verdict, verdict.comparisons, TESTS, "The paired tests in numbers"),
        ]
    if verdict.gains:
        figures.append(_tests(verdict, verdict.gains, GAINS, "Was anything learned?"))
    return Section(title="Scores", paragraphs=[*_choice(verdict, models), *_lead(verdict)], figures=figures)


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
    chosen = f"{first} was chosen by its validation {metric.label} of {values[first]}."
    return [Sentence(f"{chosen} Next came {second}, with {values[second]}. {say}", SCORES)]


def _lead(verdict: Verdict) -> list[str]:
    """Give the interval behind what the verdict says of the rival, or of the bar if nothing passed that."""
    if verdict.learned is False:
        test, table = verdict.gains[0], GAINS
    elif verdict.rival:
        test, table = verdict.between(verdict.best, verdict.rival.name), TESTS
    else:
        return []
    if not test.tested:
        return []
    sign = math.copysign(1, test.difference)
    ahead, behind = (test.first, test.second)[:: 1 if verdict.metric.loss(test.difference) <= 0 else -1]
    low, size, high = (
        f"{each:z,.{_digits(verdict)}f}"
        for each in sorted(sign * each for each in (test.low, test.difference, test.high))
    )
    return [
        Sentence(
            f"In test {verdict.metric.label}, {ahead} leads {behind} by {size}. The 95% interval of that lead is {low} "
            f"to {high}, so it {'is unlikely to' if test.winner else 'could'} be luck.",
            table,
        )
    ]


def _digits(verdict: Verdict) -> int:
    return decimals(verdict.scores[verdict.best].value) + 1


def _direction(metric: Metric) -> str:
    return "higher" if metric.higher_is_better else "lower"


def _scores(verdict: Verdict) -> Intervals:
    metric = verdict.metric
    rows = [(name, score.value, *verdict.interval(name)) for name, score in verdict.scores.items()]
    return Intervals(
        name="scores",
        title=f"Test {metric.label}, {_direction(metric)} is better",
        note="Models are in the order of their validation scores, with 95% intervals. Whether two of them "
        "differ is shown by the paired test below, and not by whether these overlap: it allows for cases that are "
        "hard for both, and for the number of comparisons.",
        data=pd.DataFrame(rows, columns=["model", "score", "low", "high"]),
        x="score",
        y="model",
        x_title=f"Test {metric.heading}",
    )


def _differences(verdict: Verdict, models: Models) -> Intervals:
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
    return Intervals(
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
        x_title=f"Difference in {metric.label}",
    )


def _tests(verdict: Verdict, tests: Sequence[Comparison], name: str, title: str) -> Table:
    rows = [
        (
            f"{each.first} − {each.second}",
            _finding(each),
            each.difference,
            each.low,
            each.high,
            _p_value(each.p),
        )
        for each in tests
    ]
    return Table(
        name=name,
        title=title,
        note="The 95% intervals and the p-values allow for the number of these tests, by Holm's method.",
        data=pd.DataFrame(rows, columns=["Pair", "Finding", "Difference", "Low", "High", "p"]),
        digits=_digits(verdict),
        folded=True,
    )


def _p_value(p: float) -> str:
    return "–" if math.isnan(p) else "< 0.001" if p < 0.001 else f"{p:.3f}"


def _finding(comparison: Comparison) -> str:
    if comparison.winner:
        return f"{comparison.winner} is better"
    return "no detectable difference" if comparison.tested else "not tested"
