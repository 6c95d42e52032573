"""A category is blended by a logistic regression on the members' logits, and a number by a weighted mean."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import scipy  # It imports `optimize` on first use, which a series never comes to.
from numpy.typing import ArrayLike, NDArray
from scipy import special

from backthrough.stats.wording import listed
from backthrough.tasks import Fit, Outcome, Results
from backthrough.tasks.shared.arrays import Codes, Floats, Indices, Logits
from backthrough.training.repeatable import one_thread

_PRIOR = 30.0  # This is the precision of a Gaussian round the weights that a fit starts from.
_GROUPS, _PICKS, _LEAST_SHARE, _MOST_VALUES = 4, 12, 0.08, 200_000

_Weights = TypeVar("_Weights")
_Number = TypeVar("_Number", bound=np.floating)


def cross_fit(
    fit: Callable[[Indices], _Weights],
    apply: Callable[[_Weights, Indices], NDArray[_Number]],
    blocks: ArrayLike,
) -> tuple[_Weights, NDArray[_Number]]:
    """Give the weights of all the validation cases, and each case's output from weights that never saw it.

    A blend competes, and is calibrated, with those outputs. `fit` and `apply` are given the numbers of some
    cases. Cases that are not independent share an entry of `blocks`, and are left out together.
    """
    parts = _quarters(blocks)
    outputs = np.concatenate([apply(fit(kept), left_out) for kept, left_out in parts])
    order = np.concatenate([left_out for _, left_out in parts])
    return fit(np.arange(len(order))), outputs[np.argsort(order)]


def _quarters(blocks: ArrayLike) -> list[tuple[Indices, Indices]]:
    """List the cases that are kept and left out, for each quarter of the blocks. A lone block is cut up."""
    distinct, rank = np.unique(blocks, return_inverse=True)
    if len(distinct) == 1:
        distinct = rank = np.arange(len(rank))
    quarter = rank * min(_GROUPS, len(distinct)) // len(distinct)
    return [
        (np.flatnonzero((quarter != at) | (len(rank) == 1)), np.flatnonzero(quarter == at))
        for at in range(quarter.max() + 1)
    ]


def fit_blend(truth: Codes | Floats, members: Sequence[Logits], known: Codes | None = None) -> Floats:
    """Fit a weight for each member, and then a bias: (categories, members + 1).

    One set of weights is first fitted to all the categories. A rare category then stays near those.
    """
    x = np.stack([*members, np.ones(truth.shape)], axis=2)
    given = np.ones(truth.shape, bool) if known is None else known

    def fit(x: Floats, y: Codes | Floats, start: Floats, prior: float) -> Floats:
        def loss(weights: Floats) -> tuple[float, Floats]:
            z, away = x @ weights, weights - start
            value = np.logaddexp(0, z).sum() - z @ y + prior / 2 * away @ away
            return value, (special.expit(z) - y) @ x + prior * away

        return np.asarray(scipy.optimize.minimize(loss, start, method="L-BFGS-B", jac=True).x)

    with one_thread():
        common = fit(x[given], truth[given], np.append(np.full(len(members), 1 / len(members)), 0), _PRIOR)
        return np.stack([fit(x[rows, c], truth[rows, c], common, _PRIOR) for c, rows in enumerate(given.T)])


def blended(weights: Floats, members: Sequence[Logits]) -> Logits:
    return np.asarray(
        np.einsum("mtc,cm->tc", np.stack(members), weights[:, :-1]) + weights[:, -1], np.float32
    )


def choose_shares(
    terms: Floats, blocks: Indices, loss: Callable[[Floats], Floats], prior: Floats | None = None
) -> Floats:
    """Weigh M models' `terms` (M, cases, ...) so that the `loss` of their mean has the least sum.

    The terms may be signed errors, with `np.abs` or `np.square`, or the probabilities of the true classes.
    Models are picked greedily, with replacement, once for each quarter of `blocks` that is left out. The mean of
    those shares (M,) is steadier than any one. A `prior` sets a part of them, and they fill the rest.
    """
    stride = -(-terms[0].size // _MOST_VALUES)
    chosen = []
    for kept, _ in _quarters(blocks):
        own = terms[:, kept[::stride]].reshape(len(terms), -1)
        total, picks = np.zeros(own.shape[1]), np.zeros(len(terms))
        for count in range(1, _PICKS + 1):
            best = loss((total + own) / count).sum(axis=1).argmin()
            total += own[best]
            picks[best] += 1
        chosen.append(picks / _PICKS)
    shares = np.mean(chosen, axis=0)
    if prior is not None:
        shares = prior + (1 - prior.sum()) * shares
    shares[shares < min(_LEAST_SHARE, shares.max())] = 0  # Each member costs a refit, and time in `predict`.
    return np.asarray(shares / shares.sum())


def log_loss(chances: Floats) -> Floats:
    """Give −log p. A class that no member knows costs every blend the same."""
    return np.asarray(-np.log(chances.clip(min=1e-12)))


def of_used(outcome: Outcome, members: Sequence[Fit]) -> Outcome:
    """Name a blend's members, and drop those that have no share."""
    fitted = outcome.fitted
    if "shares" in fitted:
        members = [fit for fit, share in zip(members, fitted["shares"], strict=True) if share]
        fitted = fitted | {"shares": fitted["shares"][fitted["shares"] > 0]}
    # A blend of one model must not beat that model.
    validation = (
        members[0].outcome.validation if members[0].outcome and not members[1:] else outcome.validation
    )
    names = tuple((fit.name, fit.seed) for fit in members)
    return replace(outcome, validation=validation, fitted=fitted, members=names)


def blend_methods(results: Results[Any], how: str = "a weighted mean of the predictions") -> str:
    if not results.blended:
        return ""
    return (
        f" The blend was {how} of {listed(results.blended)}. It was fitted on validation data, and scored there on "
        "cases that its weights had not seen."
    )
