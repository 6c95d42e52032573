"""ROC curves: sensitivity at fixed rates of false alarms, averaged over fits."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
from sklearn.metrics import roc_curve

from backthrough.figures import Lines
from backthrough.tasks.shared.thresholds import Rule
from backthrough.tasks.text.baselines import TRIVIAL
from backthrough.tasks.text.coded import Coded, array

_ALARMS = np.linspace(0, 1, 41) ** 2  # closer together where the curves bend
_PANELS = 30


def roc_curves(coded: Coded, rule: Rule) -> list[Lines]:
    names = coded.corpus.categories
    frames = [
        frame for name in coded.results.names if name not in TRIVIAL for frame in _curves(coded, rule, name)
    ]
    if not frames:
        return []
    each = pd.concat(frames, ignore_index=True)
    mean = Lines(
        name="roc",
        title="ROC curves",
        note="Means over categories. Higher is better; a threshold only moves a model along its curve.",
        data=each.groupby(["model", "false_alarms"], sort=False, as_index=False)[["sensitivity"]].mean(),
        x="false_alarms",
        y="sensitivity",
        by="model",
        x_title="1 − specificity",
        y_title="Sensitivity",
    )
    commonest = [names[c] for c in np.argsort(-coded.truth.sum(0), kind="stable")[:_PANELS]]
    panels = replace(
        mean,
        name="roc-categories",
        title="ROC curves by category",
        note="Higher is better." + f" These are the {_PANELS} commonest categories." * (len(names) > _PANELS),
        data=each[each["category"].isin(commonest)],
        panel="category",
        folded=True,
    )
    return [mean, panels] if len(names) > 1 else [mean]


def _curves(coded: Coded, rule: Rule, model: str) -> Iterator[pd.DataFrame]:
    names = coded.corpus.categories
    sums, counts = np.zeros((len(names), len(_ALARMS))), np.zeros(len(names))
    for fit in coded.results.of(model):
        truth, scores = coded.truth_of(fit), rule.probabilities(array(fit, "test"))
        known = coded.known_of(fit)
        for category in np.flatnonzero(truth.any(0) & (known & ~truth).any(0)):
            given = known[:, category]
            alarms, found, _ = roc_curve(
                truth[given, category], scores[given, category], drop_intermediate=False
            )
            sums[category] += np.interp(_ALARMS, alarms, found)
            counts[category] += 1
    for category in np.flatnonzero(counts):
        points = {"false_alarms": _ALARMS, "sensitivity": sums[category] / counts[category]}
        yield pd.DataFrame({"model": model, "category": names[category], **points})
