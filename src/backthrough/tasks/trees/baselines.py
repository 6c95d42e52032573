"""Baselines that ignore how a structure is put together."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse
from scipy.optimize import minimize
from scipy.sparse.linalg import splu
from torch import Tensor

from backthrough.structure import Forest
from backthrough.tasks import Arrays
from backthrough.tasks.shared.arrays import Floats

BASELINES = ("majority", "bag")

_PENALTIES = (10.0, 1.0, 0.1, 0.01)
_ITERATIONS = 60


class Bags:
    """Each node's bag of symbols, as a linear map: count / √size for each symbol, then ln size, then 1.

    The bags of a deep chain would take quadratic memory. So weights are summed up the DAG instead, which is
    to solve (I − children) · sums = own.
    """

    def __init__(self, forest: Forest) -> None:
        dag, shape = forest.dag, (forest.nodes, forest.nodes)
        self.sizes = np.minimum(dag.totals(1), 1e300)
        # Sums are carried as means over the subtree, which cannot overflow.
        parents, children = dag.parents(), dag.children
        whole = 1 + np.bincount(parents, self.sizes[children], forest.nodes)
        shares = sparse.csc_array((self.sizes[children] / whole[parents], (parents, children)), shape)
        self.upwards = splu(sparse.eye_array(*shape, format="csc") - shares, "NATURAL", diag_pivot_thresh=0)
        named = np.flatnonzero(dag.symbols >= 0)
        self.own = sparse.csr_array(
            (1 / whole[named], (named, dag.symbols[named])), (forest.nodes, len(forest.vocabulary))
        )
        self.sizes = np.minimum(self.sizes, 1e6)
        self.extra = np.stack([np.log(self.sizes), np.ones(forest.nodes)], 1)

    def times(self, weights: Floats) -> Floats:
        means = self.upwards.solve(self.own @ weights[:-2])
        product: Floats = np.sqrt(self.sizes)[:, None] * means + self.extra @ weights[-2:]
        return product

    def transposed_times(self, values: Floats) -> Floats:
        shares = self.upwards.solve(np.sqrt(self.sizes)[:, None] * values, trans="T")
        return np.concatenate([self.own.T @ shares, self.extra.T @ values])


@dataclass(frozen=True)
class Baseline:
    """With `weights`, a logistic regression on bags. With `shares`, the classes' shares in training."""

    fitted: Arrays

    def __call__(self, forest: Forest, nodes: Tensor) -> Tensor:
        if "weights" in self.fitted:
            return torch.from_numpy(Bags(forest).times(self.fitted["weights"]))[nodes]
        return torch.from_numpy(np.log(self.fitted["shares"])).expand(len(nodes), -1)


def majority(train: Forest) -> Baseline:
    counts = np.bincount(train.marks.codes, minlength=len(train.classes))
    return Baseline({"shares": counts / counts.sum()})


def bag_regressions(train: Forest, penalties: tuple[float, ...] = _PENALTIES) -> Iterator[Baseline]:
    """For each penalty λ, the minimum of Σ cross-entropy + λ/2 ‖w‖². The intercept is free."""
    bags, marks = Bags(train), train.marks
    shape = (len(train.vocabulary) + 2, len(train.classes))
    counts = np.zeros((train.nodes, shape[1]))
    np.add.at(counts, (marks.nodes, marks.codes), 1)
    totals = counts.sum(1, keepdims=True)
    penalised = (np.arange(shape[0]) < shape[0] - 1)[:, None]
    # Common and rare symbols differ vastly in curvature. Scaled alike, L-BFGS needs few steps.
    curvature = bags.transposed_times(totals / np.sqrt(bags.sizes)[:, None]) / 4
    curvature[-2:] = np.square(bags.extra).T @ totals / 4

    def objective(flat: Floats, penalty: float, scale: Floats) -> tuple[float, Floats]:
        weights = flat.reshape(shape) * scale
        log_chances = torch.from_numpy(bags.times(weights).T).log_softmax(0).numpy().T
        pull = penalty * penalised * weights
        gradient = bags.transposed_times(totals * np.exp(log_chances) - counts) + pull
        return float((pull * weights).sum() / 2 - (counts * log_chances).sum()), (gradient * scale).ravel()

    weights = np.zeros(shape)
    for penalty in penalties:
        scale = (curvature + penalty) ** -0.5
        limits = {"maxiter": _ITERATIONS, "ftol": 1e-7}
        found = minimize(
            objective, (weights / scale).ravel(), (penalty, scale), "L-BFGS-B", True, options=limits
        )
        weights = found.x.reshape(shape) * scale
        yield Baseline({"weights": weights})
