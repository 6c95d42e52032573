"""These formulas solve small linear systems, one column at a time. The chain rule differentiates the elimination."""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backthrough.engine.ir.graph import Unsupported
from backthrough.engine.tracing.checks import require
from backthrough.engine.tracing.rewrites.choices import first_extreme, picked, places

_MOST_ROWS = 16
# PyTorch calls a matrix singular if its own rounding leaves a pivot of zero. Within so many roundings, it decides.
_ROUNDINGS = 128
_SINGULAR = "meets a matrix that is singular, or nearly so"


class _Elimination(NamedTuple):
    solution: Tensor
    pivots: list[
        Tensor
    ]  # Each has its sign changed if rows were swapped, so their product is the determinant.


def _rows(a: Tensor) -> Tensor:
    if a.shape[-1] > _MOST_ROWS:
        raise Unsupported(f"factors a matrix of more than {_MOST_ROWS} rows")
    return places(a.shape[-1], a)


def _noise(size: Tensor) -> Tensor:
    return size.detach() * (_ROUNDINGS * torch.finfo(size.dtype).eps)


def _no_failure(like: Tensor) -> Tensor:
    """Make LAPACK's code for success. It must seem to follow the data, as the code that it stands for does."""
    return (like != like).int()


def _eliminate(a: Tensor, b: Tensor | None = None) -> _Elimination:
    """Run Gauss–Jordan on [a | b], with the largest pivot that is left in each column. A finished column is dropped."""
    rows, pivots, floors = _rows(a), [], _noise(a.abs().amax(-2))
    if b is not None:
        batch = torch.broadcast_tensors(a[..., 0, 0], b[..., 0, 0])[0].shape
        a = torch.cat([each.expand(*batch, -1, -1) for each in (a, b)], -1)
    for k in range(len(rows)):
        is_last, here = k == len(rows) - 1, (rows == k)[:, None]
        if is_last:
            row, pivot = a[..., k, :], a[..., k, 0]
        else:
            largest = first_extreme(a[..., 0].abs().masked_fill(rows < k, -1))
            chosen = largest[..., None] == rows
            row = picked(chosen[..., None], a, -2)
            pivot = torch.where(largest == k, row[..., 0], -row[..., 0])
            a = torch.where(chosen[..., None], a[..., k : k + 1, :], a)
        require(pivot.abs() > floors[..., k], _SINGULAR)
        pivots.append(pivot)
        if a.shape[-1] > 1:
            scaled = (row[..., 1:] / row[..., :1])[..., None, :]
            a = torch.where(here, scaled, a[..., 1:] - a[..., :1] * scaled)
    return _Elimination(a, pivots)


def _inverse(a: Tensor, check_errors: bool = False) -> list[Tensor]:
    solution, pivots = _eliminate(a, torch.eye(a.shape[-1], dtype=a.dtype, device=a.device))
    return [solution, _no_failure(pivots[0])]


def _solve(a: Tensor, b: Tensor, left: bool = True, check_errors: bool = False) -> list[Tensor | None]:
    if b.dim() == 1 or (b.dim() == a.dim() - 1 and b.shape == a.shape[:-1]):
        b = b[..., None]
    solution, pivots = _eliminate(a, b) if left else _eliminate(a.mT, b.mT)
    info = _no_failure(pivots[0]) if pivots[0].shape == a.shape[:-2] else None
    return [solution if left else solution.mT, None, None, info]


def _signed_log_determinant(a: Tensor) -> list[Tensor]:
    pivots = torch.stack(_eliminate(a).pivots, -1)
    return [reduce(torch.mul, pivots.detach().sign().unbind(-1)), pivots.abs().log().sum(-1)]


def _cholesky(a: Tensor, upper: bool = False, check_errors: bool = False) -> list[Tensor]:
    # The values come from one triangle, and the gradient is shared with the other, as in PyTorch.
    a, mean = (a.mT if upper else a).detach(), (a + a.mT) / 2
    a = a + (mean - mean.detach())
    rows, columns, floors = _rows(a), [], _noise(a.diagonal(0, -2, -1).abs())
    for k in range(len(rows)):
        require(a[..., k, 0] > floors[..., k], "meets a matrix that is not positive definite, or barely so")
        column = a[..., 0].masked_fill(rows < k, 0) / a[..., k, :1].sqrt()
        columns.append(column)
        if k < len(rows) - 1:
            a = a[..., 1:] - column[..., None] * column[..., None, k + 1 :]
    return [torch.stack(columns, -2 if upper else -1), _no_failure(a[..., -1, 0])]


def _solve_triangular(
    a: Tensor, b: Tensor, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    if not left:
        return _solve_triangular(a.mT, b.mT, not upper, True, unitriangular).mT
    rows, solved = _rows(a), {}
    for k in range(len(rows))[:: -1 if upper else 1]:
        solved[k] = b[..., k, :] if unitriangular else b[..., k, :] / a[..., k, k, None]
        b = (
            b
            - a[..., k].masked_fill(rows >= k if upper else rows <= k, 0)[..., None] * solved[k][..., None, :]
        )
    whole = torch.broadcast_tensors(b[..., 0, :], *(solved[k] for k in sorted(solved)))[1:]
    solution = torch.stack(whole, -2)
    require(solution.isfinite(), _SINGULAR)
    return solution


def _solve_by_factor(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.mT if upper else factor
    # PyTorch reads one triangle of the factor, but gives both the gradient of L Lᵀ x = b.
    require(lower.triu(1) == 0, "hands cholesky_solve a factor that is not triangular")
    # Forming L Lᵀ would square the factor's condition number, and lose twice the digits.
    return _eliminate(lower.mT, _eliminate(lower, b).solution).solution


REWRITES: dict[str, Callable[..., Any]] = {
    "linalg_inv_ex": _inverse,
    "_linalg_solve_ex": _solve,
    "_linalg_det": lambda a: reduce(torch.mul, _eliminate(a).pivots),
    "_linalg_slogdet": _signed_log_determinant,
    "linalg_cholesky_ex": _cholesky,
    "linalg_solve_triangular": _solve_triangular,
    "cholesky_solve": _solve_by_factor,
}
