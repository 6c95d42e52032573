"""These rules compute along a tensor's axes, with PyTorch's values and gradients at the ties and zeros.

Each takes its operator's arguments, under ATen's names, with a view in place of each tensor. A reduced axis keeps a
size of one, and the caller reshapes the result to the shape that PyTorch gave.
"""

import math
from collections.abc import Callable, Sequence
from operator import add, mul, neg, sub, truediv
from typing import Any

from backthrough.engine.ir.graph import Node, Unsupported
from backthrough.engine.ir.operations import Pointwise
from backthrough.engine.tracing.formulas import FORMULAS
from backthrough.engine.tracing.moves import padded
from backthrough.engine.tracing.views import View

Dims = int | Sequence[int] | None


def _axes(x: View, dim: Dims) -> Sequence[int]:
    return [dim] if isinstance(dim, int) else dim or range(len(x.shape))


def _count(x: View, dim: Dims) -> int:
    return math.prod(x.shape[x.own_axis(axis)] for axis in _axes(x, dim))


def _sum(x: View, dim: Dims = None, *_: Any, **__: Any) -> View:
    return x.sum(_axes(x, dim))


def _mean(x: View, dim: Dims = None, *_: Any, **__: Any) -> View:
    return _sum(x, dim).map(truediv, _count(x, dim))


def _amax(x: View, dim: Dims = None, *_: Any) -> View:
    return x.largest(_axes(x, dim))


def _amin(x: View, dim: Dims = None, *_: Any) -> View:
    return _amax(x.map(neg), dim).map(neg)


def _cumsum(x: View, dim: int, **_: Any) -> View:
    # Adding copies that are shifted by 1, 2, 4 and so on takes log₂ n passes, each in whole vectors.
    for power in range((_count(x, dim) - 1).bit_length()):
        x = x.map(add, padded(x, dim, 1 << power, -(1 << power)))
    return x


def _first_extreme(extreme: Callable[..., View]) -> Callable[..., View]:
    """Make `max` or `min`. Along an axis, they give all of the gradient to the first of a tie."""

    def rule(x: View, dim: int | None = None, keepdim: bool = False) -> View:
        if dim is None:
            return extreme(x)
        tied = x.map(lambda x, best: x.equals(x).select(x.equals(best), 1), extreme(x, dim))
        first = x.map(lambda x, tied, rank: (tied * rank.equals(1)).select(x, 0), tied, _cumsum(tied, dim))
        return _sum(first, dim)

    return rule


def _lowered(x: View, dim: Dims) -> tuple[View, View]:
    """Subtract the largest finite value, so that no exponential overflows. Return that value too."""
    top = _amax(x.map(Pointwise.DETACH), dim).map(
        lambda top: (FORMULAS["abs"](top) < math.inf).select(top, 0)
    )
    return x.map(sub, top), top


def _logsumexp(x: View, dim: Dims, *_: Any) -> View:
    rest, top = _lowered(x, dim)
    return _sum(rest.map(Pointwise.EXP), dim).map(Pointwise.LOG).map(add, top)


def _softmax(x: View, dim: int, *_: Any) -> View:
    weights = x.map(sub, _amax(x.map(Pointwise.DETACH), dim)).map(Pointwise.EXP)
    return weights.map(mul, _sum(weights, dim).map(FORMULAS["reciprocal"]))


def _log_softmax(x: View, dim: int, *_: Any) -> View:
    rest = x.map(sub, _amax(x.map(Pointwise.DETACH), dim))
    return rest.map(sub, _sum(rest.map(Pointwise.EXP), dim).map(Pointwise.LOG))


def _root(total: Node, order: float = 2) -> Node:
    # A norm or a deviation of zero passes on no gradient, where a plain root would pass on 0 · ∞.
    zero = total.equals(0)
    return zero.select(0, FORMULAS["pow"](zero.select(1, total), 1 / order))


def _norm(x: View, ord: float | None = 2, dim: Dims = None, *_: Any, **__: Any) -> View:
    if ord in (2, None):
        return _sum(x.map(mul, x), dim).map(_root)
    if ord is None or ord < 1:
        raise Unsupported(f"takes a norm of order {ord}")
    size = x.map(FORMULAS["abs"])
    if ord < math.inf:
        return _sum(size.map(FORMULAS["pow"], ord), dim).map(_root, ord)
    # A NaN goes round the maximum, which would give its whole row a gradient of NaN.
    largest = _amax(size.map(lambda each: each.equals(each).select(each, 0)), dim)
    return largest.map(add, _sum(size.map(lambda each: each.equals(each).select(0, math.nan)), dim))


def _centred(x: View, dim: Dims) -> View:
    rough = x.map(sub, _mean(x, dim))
    # The mean of what is left is the first mean's rounding error. With it gone, a constant row is exactly zero.
    return rough.map(sub, _mean(rough, dim).map(Pointwise.DETACH))


def _variance(x: View, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False) -> View:
    centred, count = _centred(x, dim), _count(x, dim) - (1 if correction is None else correction)
    return _sum(centred.map(mul, centred), dim).map(truediv, max(count, 0))


def _standardised(x: View, dim: Dims, eps: float) -> View:
    return _centred(x, dim).map(
        mul, _variance(x, dim, correction=0).map(lambda v: 1 / Pointwise.SQRT(v + eps))
    )


def _affine(x: View, weight: View | None, bias: View | None) -> View:
    x = x.map(mul, weight) if weight else x
    return x.map(add, bias) if bias else x


def _layer_norm(x: View, shape: Sequence[int], weight: View | None, bias: View | None, eps: float) -> View:
    return _affine(_standardised(x, range(-len(shape), 0), eps), weight, bias)


def _group_norm(x: View, weight: View | None, bias: View | None, *sizes: Any) -> View:
    (_, channels, places, groups, eps), rows = sizes, x.shape[0]
    for dim in range(1, len(x.shape)):
        x.own_axis(dim)
    x = _standardised(x.reshape([rows, groups, channels // groups * places], x.batch), 2, eps)
    return _affine(
        x.reshape([rows, channels, places], x.batch), *(each and each.unsqueeze(1) for each in (weight, bias))
    )


def _glu(x: View, dim: int = -1) -> View:
    half = x.shape[dim] // 2
    return x.take(dim, range(half)).map(mul, x.take(dim, range(half, 2 * half)).map(Pointwise.SIGMOID))


# These give a result of type bool.
MASK_REDUCTIONS: dict[str, Callable[..., View | list[View]]] = {
    **dict.fromkeys(("any", "amax", "max"), lambda x, *args: _amax(x.map(lambda x: x.select(1, 0)), *args)),
    **dict.fromkeys(("all", "amin", "min"), lambda x, *args: _amin(x.map(lambda x: x.select(1, 0)), *args)),
}

REDUCTIONS: dict[str, Callable[..., View | list[View]]] = {
    "sum": _sum,
    "mean": _mean,
    "amax": _amax,
    "amin": _amin,
    "max": _first_extreme(_amax),
    "min": _first_extreme(_amin),
    "cumsum": _cumsum,
    "logsumexp": _logsumexp,
    "_softmax": _softmax,
    "_log_softmax": _log_softmax,
    **dict.fromkeys(("norm", "linalg_vector_norm"), _norm),
    "var": _variance,
    "std": lambda x, *args, **options: _variance(x, *args, **options).map(_root),
    "var_mean": lambda x, *args, **options: [_variance(x, *args, **options), _mean(x, *args)],
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "glu": _glu,
}
