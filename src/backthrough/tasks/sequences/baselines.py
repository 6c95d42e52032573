"""The baselines are a constant, linear models on features, and boosted trees. Each gives what a network gives."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import optimize
from torch import Tensor
from torch.nn.functional import one_hot, pad

from backthrough.tasks import Arrays, Baseline, Shapes
from backthrough.tasks.sequences import features
from backthrough.tasks.sequences.network import errors
from backthrough.tasks.sequences.steps import Steps
from backthrough.tasks.shared.arrays import Floats, Indices, Logits
from backthrough.tasks.shared.boosted_trees import BoostedTrees, own_threads, tree_outputs
from backthrough.training.repeatable import one_thread

MOST_CASES = 100_000  # A baseline is fitted to at most so many, drawn at random.
MOST_ROCKET_VALUES, MOST_VALUES = 100_000_000, 10_000_000  # These bound its cases times its features.
RIDGES = 10.0, 1.0, 0.1, 0.01, 1e-3, 1e-4  # A penalty is such a share of the number of features or of cases.
STRENGTHS = 0.01, 0.1, 1.0, 10.0  # These are a logistic regression's C.
MOST_TREES, PATIENCE = 300, 20
_VALUES_AT_ONCE = 2**22


class Labelled(NamedTuple):
    """A part of a fold has scaled steps, and each case's class, its number in standard units, or NaN."""

    steps: Steps
    truth: Logits


class _Cases(NamedTuple):
    x: Logits
    y: Logits


class Job(NamedTuple):
    width: int  # of a step
    outputs: int  # There is one for a number, and otherwise one for each class.
    each_step: bool


SequenceBaseline = Baseline[Job, Labelled, Callable[[Steps], Logits]]


class Regression:
    """This adds to a bias what weights or trees make of each case's features. A `constant` reads none."""

    def __init__(self, job: Job, fitted: Arrays, *, constant: bool = False) -> None:
        self.job, self.fitted, self.constant = job, fitted, constant
        self.bias = torch.tensor(fitted["bias"], dtype=torch.float32)
        self.trees = None if constant or "weights" in fitted else BoostedTrees.restore(fitted)

    def __call__(self, steps: Steps, cases: Indices | None = None) -> Logits:
        if cases is None:
            cases = np.arange(len(steps.values if self.job.each_step else steps.lengths))
        if self.constant:
            return np.tile(self.bias.numpy(), (len(cases), 1))
        describe = features.describer(steps, self.job.each_step, self.fitted)
        return np.concatenate(
            [self.outputs(torch.from_numpy(describe(each))) for each in _pieces(cases, describe)]
        )

    def outputs(self, x: Tensor) -> Tensor:
        added = (
            tree_outputs(x, self.trees)
            if self.trees
            else x.double() @ torch.tensor(self.fitted["weights"]).double()
        )
        return (self.bias + pad(added, (len(self.bias) - added.shape[1], 0))).float()


def _samples(job: Job, fitted: Arrays, train: Labelled, held: Labelled, most: int) -> list[_Cases]:
    return [
        _sample(features.describer(part.steps, job.each_step, fitted), part.truth, job.outputs, values)
        for part, values in ((train, most), (held, most // 4))
    ]


def _fit_summary(job: Job, train: Labelled, validation: Labelled) -> Arrays:
    cases, held = _samples(job, {}, train, validation, MOST_VALUES)
    return _linear(cases, held, _logistic(cases) if job.outputs > 1 else _ridge(cases, held, 1))


def _fit_rocket(job: Job, train: Labelled, validation: Labelled) -> Arrays:
    kernels = features.draw_rocket(train.steps, MOST_ROCKET_VALUES // len(train.truth))
    cases, held = _samples(job, kernels, train, validation, MOST_ROCKET_VALUES)
    return kernels | _linear(cases, held, _ridge(cases, held, job.outputs))


def _linear(cases: _Cases, held: _Cases, tried: Iterator[tuple[Floats, Floats]]) -> Arrays:
    """Put the cases in standard units before any model is `tried`. The best one's weights then take those in."""
    centre, spread = cases.x.mean(0, dtype=np.float64), cases.x.std(0)
    factor = np.divide(1, spread, where=spread > 1e-6, out=np.zeros_like(spread))
    for x in (cases.x, held.x):
        x -= centre.astype(np.float32)
        x *= factor
    weights, bias = min(
        tried, key=lambda model: _loss(held.x @ model[0].astype(np.float32) + model[1], held.y)
    )
    weights = weights.astype(np.float64) * factor[:, None]
    return {"weights": weights, "bias": bias - centre @ weights}


def base_outputs(truth: Logits, outputs: int) -> Floats:
    """Give the log of each class's share, or the mean, which is 0 in standard units."""
    if outputs == 1:
        return np.zeros(1)
    counts = np.bincount(truth[np.isfinite(truth)].astype(np.intp), minlength=outputs)
    return np.asarray(np.log(counts / counts.sum()))


def _pieces(cases: Indices, describe: features.Features) -> list[Indices]:
    return np.array_split(
        cases, min(len(cases), 1 + len(cases) * describe(cases[:1]).size // _VALUES_AT_ONCE)
    )


def _sample(describe: features.Features, truth: Logits, outputs: int, most_values: int) -> _Cases:
    """Describe the cases that have a target, or as many as there is room for, with at least one of each class."""
    cases = np.flatnonzero(np.isfinite(truth))
    if len(cases) > (room := min(MOST_CASES, max(most_values // describe(cases[:1]).size, 1))):
        firsts = cases[np.unique(truth[cases], return_index=True)[1]] if outputs > 1 else cases[:0]
        cases = np.union1d(np.random.default_rng(0).choice(cases, room, replace=False), firsts)
    return _Cases(np.concatenate([describe(piece) for piece in _pieces(cases, describe)]), truth[cases])


def _loss(outputs: Floats, truth: Logits) -> float:
    return errors(torch.from_numpy(outputs), torch.from_numpy(truth)).mean().item()


def _logistic(cases: _Cases) -> Iterator[tuple[Floats, Floats]]:
    from sklearn.exceptions import ConvergenceWarning  # `predict` does without these imports.
    from sklearn.linear_model import LogisticRegression

    model = LogisticRegression(max_iter=200, warm_start=True)
    for strength in STRENGTHS:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning), one_thread():
            model.set_params(C=strength).fit(cases.x, cases.y)
        first = len(model.classes_) - len(model.coef_)  # Of two classes, the first has a logit of 0.
        yield np.pad(model.coef_.T, ((0, 0), (first, 0))), np.pad(model.intercept_, (first, 0))


def _ridge(cases: _Cases, held: _Cases, outputs: int) -> Iterator[tuple[Floats, Floats]]:
    """Solve for each penalty, in the space of the cases or of the features, whichever is smaller.

    Classes are fitted as 0 or 1, and the outputs are then stretched into logits on the validation cases.
    """
    x, y = torch.from_numpy(cases.x), torch.from_numpy(cases.y)
    y = y[:, None] if outputs == 1 else one_hot(y.long(), outputs).float()
    mean, dual = y.mean(0), len(x) < x.shape[1]
    gram, right = (x @ x.T, y - mean) if dual else (x.T @ x, x.T @ (y - mean))
    diagonal = gram.diagonal().clone()
    for share in RIDGES:
        gram.diagonal().copy_(diagonal + share * max(x.shape))
        factor, failed = torch.linalg.cholesky_ex(gram)
        if failed:  # The penalty is lost in the rounding.
            return
        solved = torch.cholesky_solve(right, factor)
        weights, bias = (x.T @ solved if dual else solved).numpy(), mean.numpy()
        stretch = _stretch(held.x @ weights + bias, held.y) if outputs > 1 else 1.0
        yield stretch * weights, stretch * bias


def _stretch(scores: Floats, truth: Logits) -> float:
    """Fit the inverse temperature. As in Platt's scaling, n right answers promise no more than (n + 1) / (n + 2)."""
    doubt = 1 / (len(truth) + 2)

    def loss(stretch: float) -> float:
        logs = torch.from_numpy(stretch * scores).log_softmax(1).numpy()
        return float(
            -(1 - doubt) * logs[np.arange(len(truth)), truth.astype(np.intp)].mean() - doubt * logs.mean()
        )

    return float(optimize.minimize_scalar(loss, bounds=(0.01, 100), method="bounded").x)


def _fit_boosted(job: Job, train: Labelled, validation: Labelled) -> Arrays:
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    (cases, held), outputs = _samples(job, {}, train, validation, MOST_VALUES), job.outputs
    model: Any = (HistGradientBoostingRegressor if outputs == 1 else HistGradientBoostingClassifier)(
        max_iter=MOST_TREES,
        max_leaf_nodes=int(np.clip(len(cases.x) // 1000, 4, 31)),
        min_samples_leaf=int(np.clip(len(cases.x) // 20, 2, 50)),
        l2_regularization=1.0,
        max_bins=63,
        max_features=0.3,
        early_stopping=True,
        n_iter_no_change=PATIENCE,
        random_state=0,
    )
    with own_threads():
        model.fit(cases.x, cases.y, X_val=held.x, y_val=held.y)
    count = int(np.argmax(model.validation_score_[1:])) + 1
    return BoostedTrees.of([model], [count]).arrays() | {"bias": np.zeros(outputs)}


def _linear_shapes(job: Job) -> Shapes:
    return {"weights": (None, job.outputs), "bias": (job.outputs,)}


def _constant(name: str, phrase: str, *, for_classes: bool) -> SequenceBaseline:
    return Baseline(
        name=name,
        phrase=phrase,
        fit=lambda job, train, held: {"bias": base_outputs(train.truth, job.outputs)},
        predictor=partial(Regression, constant=True),
        shapes=_linear_shapes,
        suits=lambda job: (job.outputs > 1) == for_classes,
        trivial=True,
    )


BASELINES: list[SequenceBaseline] = [
    _constant("majority", "the commonest class", for_classes=True),
    _constant("mean", "the training mean", for_classes=False),
    Baseline(
        name="summary",
        phrase="a linear model on the inputs' means and spreads, with its penalty chosen on validation data",
        fit=_fit_summary,
        predictor=Regression,
        shapes=_linear_shapes,
    ),
    Baseline(
        name="boosted",
        phrase="gradient-boosted trees on the same features",
        fit=_fit_boosted,
        predictor=Regression,
        # Two classes share one set of trees, which gives the second one's log odds.
        shapes=lambda job: {"bias": (job.outputs,)} | BoostedTrees.shapes(job.outputs - (job.outputs == 2)),
        suits=lambda job: job.each_step,
    ),
    Baseline(
        name="rocket",
        phrase="penalised least squares on the random convolutions of MiniRocket, after Dempster et al. 2021",
        fit=_fit_rocket,
        predictor=Regression,
        shapes=lambda job: _linear_shapes(job) | features.rocket_shapes(job.width),
        suits=lambda job: not job.each_step,
    ),
]
