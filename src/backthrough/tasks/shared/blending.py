"""The blend of a category is a logistic regression on the cells' logits."""

from collections.abc import Sequence

import numpy as np
from scipy import optimize, special

from backthrough.tasks.shared.arrays import Codes, Floats, Logits

_PRIOR = 30.0  # This is the precision of a Gaussian round equal weights, which a rare category keeps.


def fit_blend(truth: Codes, members: Sequence[Logits]) -> Floats:
    """Fit a weight for each member, and then a bias: (categories, members + 1)."""
    start = np.append(np.full(len(members), 1 / len(members)), 0)

    def loss(weights: Floats, x: Floats, y: Codes) -> tuple[float, Floats]:
        z, away = x @ weights, weights - start
        value = np.logaddexp(0, z).sum() - z[y].sum() + _PRIOR / 2 * away @ away
        return value, (special.expit(z) - y) @ x + _PRIOR * away

    def fit(category: int) -> Floats:
        x = np.column_stack([*(each[:, category] for each in members), np.ones(len(truth))])
        return np.asarray(optimize.minimize(loss, start, (x, truth[:, category]), "L-BFGS-B", jac=True).x)

    return np.stack([fit(category) for category in range(truth.shape[1])])


def blended(weights: Floats, members: Sequence[Logits]) -> Logits:
    return np.asarray(
        np.einsum("mtc,cm->tc", np.stack(members), weights[:, :-1]) + weights[:, -1], np.float32
    )
