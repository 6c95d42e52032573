"""The baselines ignore how a structure is put together."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from scipy.optimize import minimize
from scipy.sparse.linalg import splu
from torch import Tensor

from backthrough.structure import Forest
from backthrough.tasks import Arrays, Baseline
from backthrough.tasks.shared.arrays import Floats
from backthrough.tasks.shared.targets import Classes, Numbers

_PENALTIES = (10.0, 1.0, 0.1, 0.01)
_POWERS = (1.0, 0.5, 0.0)  # A number may follow the counts, their means, or something between.
_FOR_CLASSES = 0.5
_ITERATIONS = 60


class Job(NamedTuple):
    symbols: int
    target: Classes | Numbers


Model = Callable[[Forest, Tensor], Tensor]
"""A model gives a row of outputs for each of a forest's nodes that it is asked about."""


class Bags:
    """Each node's bag is a linear map. It has count / size · size^power for each symbol, then ln size, then 1.

    The bags of a deep chain would take quadratic memory. So weights are summed up the DAG instead, which is
    to solve (I − children) · sums = own.
    """

    def __init__(self, forest: Forest, symbols: int, power: float) -> None:
        dag, shape = forest.dag, (forest.nodes, forest.nodes)
        self.sizes = np.minimum(dag.totals(1), 1e300)
        # Sums are carried as means over the subtree, which cannot overflow.
        parents, children = dag.parents(), dag.children
        whole = 1 + np.bincount(parents, self.sizes[children], forest.nodes)
        shares = sparse.csc_array((self.sizes[children] / whole[parents], (parents, children)), shape)
        self.upwards = splu(sparse.eye_array(*shape, format="csc") - shares, "NATURAL", diag_pivot_thresh=0)
        named = np.flatnonzero((dag.symbols >= 0) & (dag.symbols < symbols))
        self.own = sparse.csr_array((1 / whole[named], (named, dag.symbols[named])), (forest.nodes, symbols))
        self.sizes = np.minimum(self.sizes, 1e6)
        self.factors = (self.sizes**power)[:, None]
        self.extra = np.stack([np.log(self.sizes), np.ones(forest.nodes)], 1)

    def times(self, weights: Floats) -> Floats:
        means = self.upwards.solve(self.own @ weights[:-2])
        product: Floats = self.factors * means + self.extra @ weights[-2:]
        return product

    def transposed_times(self, values: Floats) -> Floats:
        shares = self.upwards.solve(self.factors * values, trans="T")
        return np.concatenate([self.own.T @ shares, self.extra.T @ values])


def _bag(job: Job, fitted: Arrays) -> Model:
    weights, power = fitted["weights"], float(fitted["power"][0]) if "power" in fitted else _FOR_CLASSES
    return lambda forest, nodes: torch.from_numpy(Bags(forest, job.symbols, power).times(weights))[nodes]


def _fit_bag(job: Job, train: Forest, held: Forest) -> Arrays:
    """Choose the penalty, and for numbers the scaling of the counts, by the score that decides the verdict."""
    target, numbers = job.target, isinstance(job.target, Numbers)

    def loss(fitted: Arrays) -> float:
        predicted = target.predicted(_bag(job, fitted)(held, held.target_nodes).numpy())
        return target.metrics[0].loss(target.pooled(held.marks.codes, predicted))

    powers = _POWERS if numbers else (_FOR_CLASSES,)
    return min(
        (each for power in powers for each in bag_regressions(train, numbers=numbers, power=power)), key=loss
    )


def _constant(outputs: Floats) -> Model:
    return lambda forest, nodes: torch.tensor(outputs).expand(len(nodes), -1)


def bag_regressions(
    train: Forest,
    penalties: tuple[float, ...] = _PENALTIES,
    *,
    numbers: bool = False,
    power: float = _FOR_CLASSES,
) -> Iterator[Arrays]:
    """For each penalty λ, minimise Σ loss + λ/2 ‖w‖². The loss is the cross-entropy, or half the squared error."""
    bags, marks = Bags(train, len(train.vocabulary), power), train.marks
    shape = (len(train.vocabulary) + 2, 1 if numbers else len(train.classes))
    totals, sums = np.bincount(marks.nodes, minlength=train.nodes)[:, None], np.zeros((train.nodes, shape[1]))
    if numbers:
        np.add.at(sums[:, 0], marks.nodes, marks.codes)
    else:
        np.add.at(sums, (marks.nodes, marks.codes), 1)
    penalised = (np.arange(shape[0]) < shape[0] - 1)[:, None]  # The intercept is free.
    # Common and rare symbols differ vastly in curvature. Scaled alike, L-BFGS needs few steps.
    curvature = bags.transposed_times(totals * bags.factors / bags.sizes[:, None])
    curvature[-2:] = np.square(bags.extra).T @ totals
    curvature /= 1 if numbers else 4

    def loss(outputs: Floats) -> tuple[float, Floats]:
        """Give the loss, and its slope in each node's outputs."""
        if numbers:
            return float(np.square(outputs[marks.nodes, 0] - marks.codes).sum() / 2), totals * outputs - sums
        log_chances = torch.from_numpy(outputs.T).log_softmax(0).numpy().T
        return float(-(sums * log_chances).sum()), totals * np.exp(log_chances) - sums

    def objective(flat: Floats, penalty: float, scale: Floats) -> tuple[float, Floats]:
        weights = flat.reshape(shape) * scale
        (value, slopes), pull = loss(bags.times(weights)), penalty * penalised * weights
        return value + float((pull * weights).sum()) / 2, (
            (bags.transposed_times(slopes) + pull) * scale
        ).ravel()

    weights = np.zeros(shape)
    for penalty in penalties:
        scale = (curvature + penalty) ** -0.5
        limits = {"maxiter": _ITERATIONS, "ftol": 1e-7}
        found = minimize(
            objective, (weights / scale).ravel(), (penalty, scale), "L-BFGS-B", True, options=limits
        )
        weights = found.x.reshape(shape) * scale
        yield {"weights": weights, "power": np.array([power])}


BASELINES: list[Baseline[Job, Forest, Model]] = [
    Baseline(
        name="majority",
        phrase="the commonest class",
        fit=lambda job, train, held: {"shares": np.bincount(train.marks.codes) / len(train.marks.codes)},
        predictor=lambda job, fitted: _constant(np.log(fitted["shares"])),
        shapes=lambda job: {"shares": (job.target.outputs,)},
        suits=lambda job: isinstance(job.target, Classes),
        trivial=True,
    ),
    Baseline(
        name="mean",
        phrase="the training mean",
        fit=lambda job, train, held: {"mean": train.marks.codes.mean(keepdims=True)},
        predictor=lambda job, fitted: _constant(fitted["mean"]),
        shapes=lambda job: {"mean": (1,)},
        suits=lambda job: isinstance(job.target, Numbers),
        trivial=True,
    ),
    Baseline(
        name="bag",
        phrase="a penalised regression on the counts of the symbols under a node, tuned on validation data",
        fit=_fit_bag,
        predictor=_bag,
        shapes=lambda job: {"weights": (job.symbols + 2, job.target.outputs), "power": (1,)},
    ),
]
